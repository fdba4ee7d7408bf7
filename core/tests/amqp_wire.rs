//! The AMQP codec against frames captured from RabbitMQ, and against seeded random ones.

#![cfg(feature = "amqp")]

mod support;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use support::{Captured, capture, captures_of};
use tickmq_core::ErrorKind;
use tickmq_core::amqp::wire::*;
use tickmq_core::buffer::WriteQueue;
use tickmq_core::bytes::{Buf, Bytes};

fn frame_of(bytes: &[u8]) -> Frame<'_> {
    let frame = Frame::peek(bytes, |_| usize::MAX).unwrap().unwrap();
    assert_eq!(frame.size(), bytes.len());
    frame
}

fn properties_of(bytes: &[u8]) -> Properties<'_> {
    Properties::decode(ContentHeader::decode(frame_of(bytes).payload).unwrap().properties).unwrap()
}

/// Checks the method's name, and each of its plain fields, against the capture's comment.
fn assert_as_annotated(method: &Method<'_>, annotation: &str) {
    const RESERVED: [&str; 7] = [
        "ticket",
        "capabilities",
        "insist",
        "known-hosts",
        "out-of-band",
        "channel-id",
        "cluster-id",
    ];
    let decoded = format!("{method:?}").replace(": true", ": 1").replace(": false", ": 0");
    let mut words = annotation.split('{').next().unwrap().split(' ').skip(1);
    let name = words.next().unwrap().replace(['.', '-'], "");
    assert_eq!(decoded.split(' ').next().unwrap().to_lowercase(), name);
    for (field, value) in words.filter_map(|word| word.split_once('=')) {
        let ours = match field {
            "nowait" => "no_wait".to_owned(),
            "type" => "kind".to_owned(),
            // The tail of a reply text.
            "prefetch_size!" => continue,
            _ if RESERVED.contains(&field) || field == "new-secret" || value.is_empty() => continue,
            _ => field.trim_start_matches("reply-").trim_end_matches("-id").replace('-', "_"),
        };
        let end = if value.starts_with('"') { "" } else { "," };
        let expected = format!(" {ours}: {value}{end}");
        assert!(decoded.replace(" }", ",").contains(&expected), "{expected} is not in {decoded}");
    }
}

#[test]
fn every_captured_frame_decodes_as_annotated_and_encodes_to_the_same_bytes() {
    let lines = captures_of("amqp").into_iter().flat_map(|name| capture(&name));
    let mut count = 0;
    for Captured { bytes, comments, .. } in lines.filter(|line| !line.bytes.starts_with(b"AMQP")) {
        let (Frame { kind, channel, payload }, mut encoded) = (frame_of(&bytes), Vec::new());
        match kind {
            FrameKind::Method => {
                let method = Method::decode(payload).unwrap();
                assert_as_annotated(&method, comments.last().unwrap());
                method.encode(channel, &mut encoded).unwrap();
            }
            FrameKind::Header => {
                let body_size = ContentHeader::decode(payload).unwrap().body_size as usize;
                properties_of(&bytes).encode(channel, body_size, &mut encoded).unwrap();
            }
            FrameKind::Body => {
                let mut out = WriteQueue::default();
                write_body(channel, payload.into(), 1 << 17, &mut out);
                encoded = out.copy_to_bytes(out.len()).into();
            }
            FrameKind::Heartbeat => encoded = HEARTBEAT.into(),
        }
        assert_eq!(encoded, bytes, "{comments:?}");
        assert!(
            (0..bytes.len())
                .all(|cut| Frame::peek(&bytes[..cut], |_| usize::MAX).unwrap().is_none())
        );
        count += 1;
    }
    assert_eq!(count, 300);
}

#[test]
fn every_header_type_that_rabbitmq_delivered_reads_as_it_was_published() {
    let lines = capture("amqp/deliver-all-types.txt");
    let header = lines.iter().find(|line| !line.from_client && line.bytes[0] == 2).unwrap();
    let properties = properties_of(&header.bytes);
    assert_eq!(format!("{properties:?}").matches("Some(").count(), 14);
    let headers = properties.headers.unwrap();
    let nested = Table::new().with("k", 1i64);
    let array =
        [1.into(), "a".into(), false.into(), Value::Void, Array::default().into(), nested.into()];
    for (name, value) in [
        ("t-bool", Value::Bool(true)),
        ("b-i8", Value::I8(-2)),
        ("B-u8", Value::U8(254)),
        ("s-i16", Value::I16(-300)),
        ("u-u16", Value::U16(65_000)),
        ("I-i32", Value::I32(-70_000)),
        ("i-u32", Value::U32(4_000_000_000)),
        ("l-i64", Value::I64(-5_000_000_000)),
        ("D-decimal", Value::Decimal { scale: 2, value: 12_345 }),
        ("A-array", Array::from_iter::<[Value<'_>; 6]>(array).into()),
    ] {
        assert_eq!(headers.get(name), Some(value), "{name}");
    }
    // Writing the decoded values gives the bytes that the broker wrote.
    assert_eq!(Table::from_iter(headers.iter()), headers);
}

#[test]
fn absurd_sizes_and_depths_fail_at_once() {
    let huge = Frame::peek(&[3, 0, 1, 0xff, 0xff, 0xff, 0xff], |_| 1 << 17).unwrap_err();
    assert_eq!(huge.kind(), ErrorKind::Protocol);
    assert!(Frame::peek(b"H", |_| 1 << 17).is_err());
    assert!(Frame::peek(&[8, 0, 0, 0, 0, 0, 0, 0], |_| 1 << 17).is_err());
    assert!(Table::decode(b"\x01kS\xff\xff\xff\xff").is_err());
    assert!(Table::decode(b"\x01kU\x00\x01").is_err());

    let nested = |depth: usize| {
        let level = |inside: usize| [&b"\x00F"[..], &(inside as u32 * 6).to_be_bytes()].concat();
        (0..depth - 1).rev().flat_map(level).collect::<Vec<_>>()
    };
    assert!(Table::decode(&nested(DEFAULT_MAX_NESTING)).is_ok());
    assert!(Table::decode(&nested(100_000)).is_err());

    let deeper = nested(DEFAULT_MAX_NESTING + 1);
    let properties = [&[0x20, 0][..], &(deeper.len() as u32).to_be_bytes(), &deeper].concat();
    assert!(Properties::decode(&properties).is_err());
    assert!(Properties::decode_within(&properties, DEFAULT_MAX_NESTING + 1).is_ok());
}

#[test]
fn setting_a_name_again_replaces_its_value() {
    let mut table = Table::new().with("a", 1).with("b", 2).with("a", "three");
    assert_eq!(format!("{table:?}"), r#"{"b": I32(2), "a": Text("three")}"#);
    table.remove("b");
    assert_eq!(table, Table::new().with("a", "three"));
}

#[test]
fn debug_output_hides_credentials() {
    let method =
        Method::ConnectionUpdateSecret { new_secret: Hidden(b"hunter2"), reason: "".into() };
    let mut bytes = Vec::new();
    method.encode(0, &mut bytes).unwrap();
    let shown = format!("{method:?} {:?}", frame_of(&bytes));
    assert!(!shown.contains("hunter2") && !shown.contains("104, 117"), "{shown}");
}

fn any_value() -> impl Strategy<Value = Value<'static>> {
    let leaf = prop_oneof![
        Just(Value::Void),
        any::<bool>().prop_map(Value::from),
        any::<i8>().prop_map(Value::from),
        any::<u16>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        proptest::num::f64::NORMAL.prop_map(Value::from),
        any::<(u8, u32)>().prop_map(|(scale, value)| Value::Decimal { scale, value }),
        any::<u64>().prop_map(Value::Timestamp),
        vec(any::<u8>(), 0..300).prop_map(|bytes| Value::Text(bytes.into())),
    ];
    leaf.prop_recursive(3, 16, 4, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(|values| Array::from_iter(values).into()),
            vec((any::<[u8; 2]>(), inner), 0..4)
                .prop_map(|entries| Table::from_iter(entries).into()),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_name_and_argument_stay_data_or_are_refused(
        name in vec(any::<u8>(), 0..300),
        value in any_value(),
        [passive, durable, exclusive, auto_delete, no_wait] in any::<[bool; 5]>(),
    ) {
        let (queue, arguments) = (Text::from(&name), Table::new().with("k", value.clone()));
        prop_assert_eq!(arguments.get("k"), Some(value));
        let method = Method::QueueDeclare { queue, passive, durable, exclusive, auto_delete, no_wait, arguments };
        let mut bytes = Vec::new();
        match method.encode(7, &mut bytes) {
            Ok(()) => prop_assert_eq!(Method::decode(frame_of(&bytes).payload).unwrap(), method),
            Err(_) => prop_assert!(name.len() > 255 && bytes.is_empty()),
        }
    }

    #[test]
    fn a_body_is_split_the_same_way_whether_borrowed_or_shared(size in 0..20_000usize, frame_max in 4096..9000u32) {
        let body = Bytes::from_iter((0..size).map(|at| at as u8));
        let [borrowed, shared] = [(&body[..]).into(), body.clone().into()].map(|body| {
            let mut out = WriteQueue::default();
            write_body(1, body, frame_max, &mut out);
            out.copy_to_bytes(out.len())
        });
        prop_assert_eq!(&borrowed, &shared);
        let (mut rest, mut joined) = (&shared[..], Vec::new());
        while let Some(frame) = Frame::peek(rest, |_| frame_max as usize).unwrap() {
            prop_assert!(!frame.payload.is_empty());
            joined.extend_from_slice(frame.payload);
            rest = &rest[frame.size()..];
        }
        prop_assert_eq!(joined, body);
    }

    #[test]
    fn damaged_properties_fail_or_can_be_written_back(damage in vec((any::<usize>(), any::<u8>()), 1..4)) {
        let lines = capture("amqp/deliver-all-types.txt");
        let mut bytes = lines.into_iter().find(|line| line.bytes[0] == 2).unwrap().bytes.split_off(19);
        let len = bytes.len();
        damage.into_iter().for_each(|(at, byte)| bytes[at % len] = byte);
        if let Ok(properties) = Properties::decode(&bytes) {
            let mut written = Vec::new();
            properties.encode(1, 0, &mut written).unwrap();
            prop_assert_eq!(format!("{:?}", properties_of(&written)), format!("{properties:?}"));
        }
    }
}
