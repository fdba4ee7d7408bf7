//! Seeded properties of the codec.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tickmq_core::bytes::BytesMut;
use tickmq_core::nsq::wire::lookup::Query;
use tickmq_core::nsq::wire::{Command, Envelope, Frame, MessageId, Messages, Name, SizeLimits};
use tickmq_core::{Endpoint, Secret};

use crate::script::{decode_answer, encoded};

fn name() -> impl Strategy<Value = Name> {
    "[.a-zA-Z0-9_-]{1,54}(#ephemeral)?".prop_map(|text| Name::new(&text).unwrap())
}

fn envelope() -> impl Strategy<Value = Envelope> {
    (any::<i64>(), any::<u16>(), "[!-~]{16}").prop_map(|(timestamp_nanos, attempts, id)| Envelope {
        timestamp_nanos,
        attempts,
        id: MessageId::new(id.as_bytes()).unwrap(),
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_command_reads_back_when_whole_and_not_before(
        (topic, channel, Envelope { id, .. }) in (name(), name(), envelope()),
        bodies in vec(vec(any::<u8>(), 1..40), 1..5),
        number: u64,
    ) {
        let body = &bodies[0][..];
        for command in [
            Command::Auth(body.to_vec().into()),
            Command::Sub { topic: topic.clone(), channel },
            Command::Pub { topic: topic.clone(), body },
            Command::Mpub { topic: topic.clone(), bodies: bodies.iter().map(|it| &it[..]).collect() },
            Command::Dpub { topic, delay_ms: number, body },
            Command::Rdy(number),
            Command::Fin(id),
            Command::Req { id, delay_ms: number },
            Command::Touch(id),
        ] {
            let bytes = encoded(|out| command.encode(out));
            let decode = |len| Command::decode(&bytes[..len], SizeLimits::default()).unwrap();
            prop_assert!((0..bytes.len()).all(|len| decode(len).is_none()));
            prop_assert_eq!(decode(bytes.len()), Some((command, bytes.len())));
        }
    }

    #[test]
    fn messages_come_out_the_same_however_the_reads_fall(
        sent in vec((envelope(), vec(any::<u8>(), 0..80)), 1..12),
        read_bytes in 1..300_usize,
    ) {
        let bytes = encoded(|out| sent.iter().for_each(|(it, body)| Frame::Message(*it, body).encode(out)));
        let (mut buffer, mut received) = (BytesMut::new(), Vec::new());
        for read in bytes.chunks(read_bytes) {
            buffer.extend_from_slice(read);
            let batch = Messages::split_from(&mut buffer, 200).unwrap_or_default();
            prop_assert_eq!(batch.len(), batch.envelopes().count());
            received.extend(batch.map(|(envelope, body)| (envelope, body.to_vec())));
        }
        prop_assert_eq!(received, sent);
    }

    #[test]
    fn a_name_is_refused_or_stays_one_word(text in "[a-c #\n\r\\x00é/.]{0,6}(#ephemeral)?") {
        if let Ok(topic) = Name::new(&text) {
            let command = Command::Sub { topic: topic.clone(), channel: topic };
            let bytes = encoded(|out| command.encode(out));
            let decoded = Command::decode(&bytes, SizeLimits::default());
            prop_assert_eq!(decoded, Ok(Some((command, bytes.len()))));
        }
    }

    #[test]
    fn a_token_or_host_adds_no_line_to_a_request(token: Vec<u8>, host in "[a\r\n:]{1,9}") {
        let (host, token) = (Endpoint::new(&host, 1), Secret::from(token));
        let request = encoded(|out| Query::Nodes.encode(&host, Some(&token), out));
        prop_assert_eq!(request.iter().filter(|&&byte| byte == b'\n').count(), 6);
    }

    #[test]
    fn no_damage_makes_a_decoder_panic_or_overrun(envelope in envelope(), at: usize, byte: u8) {
        let topic = Name::new("t").unwrap();
        for mut bytes in [
            encoded(|out| Frame::Message(envelope, b"body").encode(out)),
            encoded(|out| Command::Mpub { topic, bodies: vec![b"a", b"bc"] }.encode(out)),
            b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n".to_vec(),
        ] {
            let len = bytes.len();
            bytes[at % len] = byte;
            let frame = Frame::decode(&bytes, 1 << 20).ok().flatten().map(|(_, len)| len);
            let command = Command::decode(&bytes, SizeLimits::default()).ok().flatten();
            prop_assert!(frame.max(command.map(|(_, len)| len)) <= Some(len));
            prop_assert!(!matches!(decode_answer(&bytes, true), Ok(Some(_))));
        }
    }
}
