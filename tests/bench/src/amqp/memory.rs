//! The whole-client machine with no socket, so that no broker hides its cost.

use std::time::Duration;

use tickmq_core::Endpoint;
use tickmq_core::amqp::wire::{Frame, FrameKind, Method};
use tickmq_core::amqp::{
    ClientMachine, Config, ConsumerOptions, Event, Message, ProducerOptions, Properties, Receipt,
    Table, Verdict,
};
use tickmq_core::buffer::{ReadBuffer, WriteQueue};
use tickmq_core::bytes::Buf;
use tickmq_core::machine::{Action, ConnId, Input, Machine};
use tickmq_core::time::Time;

use super::ours;
use crate::harness::{Cell, Result, Sample, Size, TICKMQ, Trial};

const NOW: Time = Time::ZERO;
/// How many messages one write or read carries.
const BURST: u64 = 200;
const CHANNEL: u16 = 2;

/// The benchmarks in memory.
pub fn cells() -> Vec<Cell> {
    let cell = |name| Cell::matrix(format!("amqp machine: {name}"), 5_000_000, Size::Bytes(100));
    vec![
        cell("publish 100 B").plain(TICKMQ, |trial| publish(trial, |body| Message::new(body))),
        cell("publish with properties").plain(TICKMQ, |trial| publish(trial, ours::described)),
        cell("consume and acknowledge 100 B").plain(TICKMQ, consume),
    ]
}

fn publish(trial: &Trial, message: impl Fn(&[u8]) -> Message<'_>) -> Result<Sample> {
    let mut rig = Rig::new()?;
    let (producer, _) = rig.machine.open_producer(NOW, ProducerOptions::new("queue"))?;
    rig.set_up()?;
    let (mut bodies, meter, mut sent, mut confirmed) = (trial.bodies(), trial.meter(), 0, 0);
    while confirmed < trial.messages {
        for _ in 0..BURST.min(trial.messages - sent) {
            rig.machine.publish(producer, &mut message(bodies.next_body()))?.ok_or("no room")?;
            sent += 1;
        }
        rig.discard_output();
        rig.say(CHANNEL, &Method::BasicAck { delivery_tag: sent, multiple: true })?;
        while let Some(Event::Settled(_, settled)) = rig.machine.poll_event() {
            confirmed = settled.outcome.map(|()| settled.tickets.end.0)?;
        }
    }
    Ok(meter.stop())
}

fn consume(trial: &Trial) -> Result<Sample> {
    const TAG_AT: usize = 13;
    let mut rig = Rig::new()?;
    rig.machine.open_consumer(NOW, ConsumerOptions::new("queue"))?;
    rig.set_up()?;
    let (mut frames, body) = (Vec::new(), trial.bodies().next_body().to_vec());
    let (consumer_tag, exchange, routing_key) = ("c".into(), "".into(), "queue".into());
    Method::BasicDeliver {
        consumer_tag,
        delivery_tag: 0,
        redelivered: false,
        exchange,
        routing_key,
    }
    .encode(CHANNEL, &mut frames)?;
    Properties::default().encode(CHANNEL, body.len(), &mut frames)?;
    let body_at = frames.len() + 7;
    Frame::encode(FrameKind::Body, CHANNEL, &mut frames, |out| {
        out.extend_from_slice(&body);
        Ok(())
    })?;
    let (mut check, meter, mut numbers) = (trial.check(), trial.meter(), 0..trial.messages);
    while check.wants_more() {
        for number in numbers.by_ref().take(BURST as usize) {
            frames[TAG_AT..TAG_AT + 8].copy_from_slice(&(number + 1).to_be_bytes());
            frames[body_at..body_at + 8].copy_from_slice(&number.to_le_bytes());
            rig.input.put_slice(&frames);
        }
        rig.machine.receive(NOW, rig.conn, rig.input.filled());
        while let Some(Event::Delivered { consumer, generation, batch }) = rig.machine.poll_event()
        {
            rig.machine.release(consumer, batch.size());
            for (tag, message) in batch {
                check.body(message.body())?;
                rig.machine.settle(Receipt { consumer, generation, tag }, Verdict::Ack);
            }
        }
        rig.discard_output();
    }
    Ok(meter.stop())
}

/// A machine, and just enough of a broker to open its channels.
struct Rig {
    machine: ClientMachine,
    /// The connection used last.
    conn: ConnId,
    input: ReadBuffer,
    out: WriteQueue,
    frame: Vec<u8>,
}

impl Rig {
    fn new() -> Result<Self> {
        let config = Config::new(Endpoint::new("memory", 5672)).heartbeat(Duration::ZERO);
        let (input, out, frame) = Default::default();
        let mut rig = Self {
            machine: ClientMachine::new(config, 1, NOW)?,
            conn: ConnId(0),
            input,
            out,
            frame,
        };
        rig.set_up().map(|()| rig)
    }

    /// Agrees to whatever the machine asks, until it asks no more.
    fn set_up(&mut self) -> Result {
        while let Some(action) = self.machine.poll_action() {
            match action {
                Action::Connect(conn, _) => self.machine.handle(NOW, Input::Connected(conn)),
                Action::Transmit(conn) => {
                    self.conn = conn;
                    self.machine.transmit(NOW, conn, &mut self.out);
                    let sent = self.out.copy_to_bytes(self.out.len());
                    self.answer(&sent)?;
                }
                other => return Err(format!("unexpected {other:?}").into()),
            }
        }
        while self.machine.poll_event().is_some() {}
        Ok(())
    }

    fn answer(&mut self, mut sent: &[u8]) -> Result {
        if sent.starts_with(b"AMQP") {
            let (server_properties, mechanisms, locales) = (Table::new(), b"PLAIN", b"en_US");
            let start = Method::ConnectionStart {
                version_major: 0,
                version_minor: 9,
                server_properties,
                mechanisms,
                locales,
            };
            return self.say(0, &start);
        }
        while let Some(frame) = Frame::peek(sent, |_| usize::MAX)? {
            sent = &sent[frame.size()..];
            let reply = match Method::decode(frame.payload)? {
                Method::ConnectionStartOk { .. } => {
                    Method::ConnectionTune { channel_max: 0, frame_max: 0, heartbeat: 0 }
                }
                Method::ConnectionOpen { .. } => Method::ConnectionOpenOk,
                Method::ChannelOpen => Method::ChannelOpenOk,
                Method::ConfirmSelect { .. } => Method::ConfirmSelectOk,
                Method::BasicQos { .. } => Method::BasicQosOk,
                Method::BasicConsume { consumer_tag, .. } => {
                    Method::BasicConsumeOk { consumer_tag }
                }
                _ => continue,
            };
            self.say(frame.channel, &reply)?;
        }
        Ok(())
    }

    fn say(&mut self, channel: u16, method: &Method<'_>) -> Result {
        self.frame.clear();
        method.encode(channel, &mut self.frame)?;
        self.input.put_slice(&self.frame);
        self.machine.receive(NOW, self.conn, self.input.filled());
        Ok(())
    }

    fn discard_output(&mut self) {
        while self.machine.poll_action().is_some() {
            self.machine.transmit(NOW, self.conn, &mut self.out);
            self.out.advance(self.out.len());
        }
    }
}
