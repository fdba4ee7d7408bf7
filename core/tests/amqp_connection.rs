//! The single-connection machine, fed what RabbitMQ really sent and what it should never send.

#![cfg(feature = "amqp")]

mod support;

use std::assert_matches;
use std::time::Duration;

use support::capture;
use tickmq_core::amqp::wire::{Frame, FrameKind, HEARTBEAT, Method, Properties};
use tickmq_core::amqp::{Config, Connection, ConnectionEvent, Message, Received, Target};
use tickmq_core::buffer::WriteQueue;
use tickmq_core::bytes::{Buf, BytesMut};
use tickmq_core::time::Time;
use tickmq_core::{ErrorKind, Result};

/// A connection with its unread bytes.
struct Rig(Connection, BytesMut);

impl Rig {
    fn new() -> Self {
        let config = Config::from_url("amqp://broker?heartbeat=2").unwrap();
        Self(Connection::new(&config, Time::ZERO).unwrap(), BytesMut::new())
    }

    /// A connection with channels 1 and 2 open.
    fn open() -> Self {
        let mut rig = Self::new();
        let said = from_broker("handshake");
        assert_matches!(rig.hear(&said[..3].concat()).unwrap()[..], [ConnectionEvent::Opened]);
        for channel in [1, 2] {
            rig.0.send(channel, &Method::ChannelOpen).unwrap();
            rig.hear(&method(channel, &Method::ChannelOpenOk)).unwrap();
        }
        rig.sent();
        rig
    }

    fn hear(&mut self, bytes: &[u8]) -> Result<Vec<ConnectionEvent>> {
        self.1.extend_from_slice(bytes);
        std::iter::from_fn(|| self.0.receive(Time::ZERO, &mut self.1).transpose()).collect()
    }

    fn deliveries(&mut self, bytes: &[u8]) -> Vec<Received> {
        let batches = self.hear(bytes).unwrap().into_iter().map(|incoming| match incoming {
            ConnectionEvent::Deliveries { batch, .. } => batch,
            other => panic!("{other:?}"),
        });
        batches.flatten().map(|(_, message)| message).collect()
    }

    fn sent(&mut self) -> Vec<u8> {
        let mut out = WriteQueue::default();
        self.0.transmit(Time::ZERO, &mut out);
        out.copy_to_bytes(out.len()).into()
    }
}

fn from_broker(name: &str) -> Vec<Vec<u8>> {
    let lines = capture(&format!("amqp/{name}.txt")).into_iter();
    lines.filter(|line| !line.from_client).map(|line| line.bytes).collect()
}

fn method(channel: u16, method: &Method<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    method.encode(channel, &mut bytes).unwrap();
    bytes
}

fn raw(kind: FrameKind, channel: u16, payload: &[u8]) -> Vec<u8> {
    let (channel, size) = (channel.to_be_bytes(), (payload.len() as u32).to_be_bytes());
    [&[kind as u8][..], &channel, &size, payload, &[0xce]].concat()
}

/// The method, header and body frames of a delivery.
fn delivery(channel: u16, delivery_tag: u64, body_size: usize, body: &[u8]) -> [Vec<u8>; 3] {
    let (consumer_tag, exchange, routing_key) = ("c".into(), "".into(), "q".into());
    let deliver = Method::BasicDeliver {
        consumer_tag,
        delivery_tag,
        redelivered: false,
        exchange,
        routing_key,
    };
    let mut header = Vec::new();
    Properties::default().encode(channel, body_size, &mut header).unwrap();
    [method(channel, &deliver), header, raw(FrameKind::Body, channel, body)]
}

fn refusal(channel: u16) -> Vec<u8> {
    method(channel, &Method::ChannelClose { code: 406, text: "no".into(), class: 0, method: 0 })
}

#[test]
fn the_handshake_answers_as_the_captured_client_did() {
    let lines = capture("amqp/handshake.txt");
    let (mut rig, said) = (Rig::new(), from_broker("handshake"));
    assert_eq!(rig.sent(), lines[0].bytes);
    rig.hear(&said[0]).unwrap();
    let start_ok = rig.sent();
    let start_ok =
        Method::decode(Frame::peek(&start_ok, |_| 4096).unwrap().unwrap().payload).unwrap();
    let Method::ConnectionStartOk { client_properties, response, .. } = start_ok else { panic!() };
    assert_eq!(response.0, b"\0guest\0guest");
    assert_eq!(
        format!("{:?}", client_properties.get("capabilities")).matches("Bool(true)").count(),
        6
    );
    rig.hear(&said[1]).unwrap();
    assert_eq!(rig.sent(), [&lines[4].bytes[..], &lines[5].bytes].concat());
    assert_eq!(rig.0.server_properties().get("version"), Some("4.2.5".into()));
}

#[test]
fn a_failed_handshake_names_its_cause() {
    let greeting = from_broker("handshake")[..2].concat();
    for (said, kind, words) in [
        (from_broker("auth-failure").concat(), ErrorKind::Authentication, "password"),
        (
            [greeting, from_broker("unknown-vhost").pop().unwrap()].concat(),
            ErrorKind::NotFound,
            "vhost",
        ),
        (
            from_broker("bad-protocol-header").concat(),
            ErrorKind::Protocol,
            "another protocol version",
        ),
        (b"HTTP/1.1 400 Bad Request\r\n".to_vec(), ErrorKind::Protocol, "right port"),
    ] {
        let error = Rig::new().hear(&said).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    }
}

#[test]
fn a_captured_delivery_is_the_same_in_one_read_and_byte_by_byte() {
    let said = from_broker("multi-frame-body")[2..6].concat();
    let body = Vec::from_iter((0..8200).map(|at| (at % 251) as u8));
    for step in [1, 7, said.len()] {
        let mut rig = Rig::open();
        let messages: Vec<_> = said.chunks(step).flat_map(|piece| rig.deliveries(piece)).collect();
        assert!(
            matches!(&messages[..], [only] if only.body() == body && only.routing_key() == "v.big")
        );
    }
}

#[test]
fn deliveries_that_lie_together_come_as_one_batch() {
    let said = (1..=50).flat_map(|tag| delivery(1, tag, 4, b"body")).collect::<Vec<_>>().concat();
    let heard = Rig::open().hear(&said).unwrap();
    assert!(
        matches!(&heard[..], [ConnectionEvent::Deliveries { batch, .. }] if batch.tags() == (1..51))
    );
}

#[test]
fn frames_of_other_channels_may_come_inside_a_message() {
    let ([a1, a2, a3], [b1, b2, b3]) = (delivery(1, 1, 3, b"one"), delivery(2, 1, 3, b"two"));
    let messages = Rig::open().deliveries(&[a1, b1, a2, HEARTBEAT.to_vec(), b2, b3, a3].concat());
    assert_eq!(Vec::from_iter(messages.iter().map(Received::body)), [b"two", b"one"]);
}

#[test]
fn unreadable_properties_concern_one_message() {
    let [deliver, _, body] = delivery(1, 1, 3, b"bad");
    let header = raw(FrameKind::Header, 1, b"\0\x3c\0\0\0\0\0\0\0\0\0\x03\x20\0\0\0\0\x03\x01kU");
    let messages = Rig::open()
        .deliveries(&[deliver, header, body, delivery(1, 2, 4, b"good").concat()].concat());
    assert_eq!(messages[0].properties().unwrap_err().kind(), ErrorKind::BadMessage);
    assert_eq!((messages[0].body(), messages[1].body()), (&b"bad"[..], &b"good"[..]));
}

#[test]
fn an_absurd_body_size_costs_only_its_channel() {
    let mut rig = Rig::open();
    assert!(rig.hear(&delivery(1, 1, usize::MAX, b"start").concat()).unwrap().is_empty());
    let heard = rig.hear(&method(1, &Method::ChannelCloseOk)).unwrap();
    assert!(
        matches!(&heard[..], [ConnectionEvent::ChannelClosed { cause: Some(e), .. }] if e.kind() == ErrorKind::TooLarge)
    );
    assert_eq!(rig.deliveries(&delivery(2, 1, 2, b"ok").concat()).len(), 1);
}

#[test]
fn a_broken_sequence_of_frames_is_a_protocol_error() {
    let [deliver, header, body] = delivery(1, 1, 2, b"too long");
    for frames in [
        vec![&body[..]],
        vec![&deliver, &deliver],
        vec![&deliver, &header, &body],
        vec![&method(1, &Method::BasicQosOk)],
        vec![&raw(FrameKind::Body, 0, b"")],
    ] {
        assert_eq!(Rig::open().hear(&frames.concat()).unwrap_err().kind(), ErrorKind::Protocol);
    }
}

#[test]
fn a_channel_takes_one_request_at_a_time_and_nothing_once_closed() {
    let mut rig = Rig::open();
    rig.0.send(1, &Method::TxSelect).unwrap();
    assert_eq!(rig.0.send(1, &Method::TxRollback).unwrap_err().kind(), ErrorKind::InvalidInput);
    rig.hear(&method(1, &Method::TxSelectOk)).unwrap();
    rig.0.send(1, &Method::TxCommit).unwrap();
    assert!(rig.0.publish(1, &Target::from("q"), Message::new(""), false).is_err());
    rig.sent();

    rig.hear(&refusal(1)).unwrap();
    let ack = Method::BasicAck { delivery_tag: 1, multiple: false };
    assert_eq!(rig.0.send(1, &ack).unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(rig.sent(), method(1, &Method::ChannelCloseOk));
}

#[test]
fn a_repeated_or_crossed_close_is_answered_once() {
    let mut rig = Rig::open();
    assert_eq!(rig.hear(&refusal(1)).unwrap().len(), 1);
    rig.0.send(1, &Method::ChannelOpen).unwrap();
    assert!(rig.hear(&refusal(1)).unwrap().is_empty());
    assert_eq!(
        rig.sent(),
        [method(1, &Method::ChannelCloseOk), method(1, &Method::ChannelOpen)].concat()
    );

    rig.0.close_channel(2);
    rig.sent();
    assert!(rig.hear(&[refusal(2), refusal(2)].concat()).unwrap().is_empty());
    assert!(rig.0.send(2, &Method::ChannelOpen).is_err());
    assert_eq!(rig.sent(), method(2, &Method::ChannelCloseOk));
    rig.hear(&method(2, &Method::ChannelCloseOk)).unwrap();
    rig.0.send(2, &Method::ChannelOpen).unwrap();
}

#[test]
fn the_brokers_cancel_is_not_answered_and_its_flow_is() {
    let mut rig = Rig::open();
    rig.hear(&method(1, &Method::BasicCancel { consumer_tag: "c".into(), no_wait: true })).unwrap();
    rig.hear(&method(1, &Method::ChannelFlow { active: false })).unwrap();
    assert_eq!(rig.sent(), method(1, &Method::ChannelFlowOk { active: false }));
    assert!(!rig.0.may_publish(1) && rig.0.may_publish(2));
}

#[test]
fn heartbeats_do_not_pile_up_and_silence_ends_the_connection() {
    let (mut rig, at) = (Rig::open(), |seconds| Time::ZERO + Duration::from_secs(seconds));
    (1..4).for_each(|second| rig.0.tick(at(second)).unwrap());
    assert_eq!(rig.sent(), HEARTBEAT);
    assert_eq!(rig.0.tick(at(4)).unwrap_err().kind(), ErrorKind::ConnectionLost);
}

#[test]
fn a_mechanism_that_the_broker_does_not_offer_is_named() {
    let config = Config::from_url("amqps://broker?auth_mechanism=external").unwrap();
    let mut rig = Rig(Connection::new(&config, Time::ZERO).unwrap(), BytesMut::new());
    let error = rig.hear(&from_broker("handshake")[0]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Authentication);
    assert!(error.to_string().contains("not EXTERNAL"), "{error}");
}
