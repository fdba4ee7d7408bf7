//! The AMQP 1.0 message codec, against captures from RabbitMQ and seeded random messages.

#![cfg(feature = "stream")]

mod support;

use std::assert_matches;
use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use tickmq_core::ErrorKind;
use tickmq_core::buffer::WriteQueue;
use tickmq_core::bytes::Bytes;
use tickmq_core::stream::message::*;

/// The messages of a capture in which each chunk holds one.
fn captured(name: &str) -> Vec<Vec<u8>> {
    const DELIVER: [u8; 2] = [0, 8];
    const BEFORE_MESSAGE: usize = 9 + 48 + 4;
    let frames = support::capture(&format!("stream/{name}.txt")).into_iter().map(|line| line.bytes);
    frames.filter(|frame| frame[4..6] == DELIVER).map(|f| f[BEFORE_MESSAGE..].to_vec()).collect()
}

fn bytes(text: &str) -> Vec<u8> {
    hex::decode(text.replace(' ', "")).unwrap()
}

fn uuid() -> [u8; 16] {
    std::array::from_fn(|index| index as u8 * 0x11)
}

#[test]
fn every_fixed_field_reads_as_captured_and_is_written_the_same() {
    let encoded = &captured("deliver-amqp10-types")[0];
    let view = MessageView::parse(encoded).unwrap();
    let ttl = Duration::from_mins(1);
    let header = Header {
        durable: true,
        priority: 5,
        ttl: Some(ttl),
        first_acquirer: false,
        delivery_count: 2,
    };
    let properties = Properties {
        message_id: Some(uuid().into()),
        user_id: Some(b"guest"),
        to: Some("to"),
        subject: Some("subject"),
        reply_to: Some("reply"),
        correlation_id: Some(42.into()),
        content_type: Some("text/plain"),
        content_encoding: Some("utf-8"),
        absolute_expiry_time: Some(Timestamp(1_800_000_000_000)),
        creation_time: Some(Timestamp(1_700_000_000_123)),
        group_id: Some("group"),
        group_sequence: Some(9),
        reply_to_group_id: Some("reply-group"),
    };
    assert_eq!((view.header().unwrap(), view.properties().unwrap()), (header, properties));

    let with_header = Message::default()
        .delivery_count(2)
        .ttl(ttl)
        .durable(true)
        .first_acquirer(false)
        .priority(5);
    let with_properties = Message::default()
        .subject("subject")
        .message_id(uuid())
        .reply_to_group_id("reply-group")
        .user_id("guest")
        .to("to")
        .reply_to("reply")
        .correlation_id(42)
        .content_type("text/plain")
        .content_encoding("utf-8")
        .absolute_expiry_time(Timestamp(1_800_000_000_000))
        .creation_time(SystemTime::UNIX_EPOCH + Duration::from_millis(1_700_000_000_123))
        .group_id("group")
        .group_sequence(9);
    for message in [with_header, with_properties] {
        let ours = message.to_bytes();
        let section = ours.strip_suffix(&bytes("005375a000")[..]).unwrap();
        assert!(encoded.windows(section.len()).any(|theirs| theirs == section), "{message:?}");
    }
}

#[test]
fn every_scalar_type_reads_as_captured() {
    let encoded = &captured("deliver-amqp10-types")[0];
    let view = MessageView::parse(encoded).unwrap();
    let expected = [
        Value::Null,
        true.into(),
        false.into(),
        true.into(),
        u8::MAX.into(),
        u16::MAX.into(),
        0_u32.into(),
        255_u32.into(),
        u32::MAX.into(),
        0_u64.into(),
        255_u64.into(),
        u64::MAX.into(),
        i8::MIN.into(),
        i16::MIN.into(),
        (-1_i32).into(),
        i32::MIN.into(),
        (-2_i64).into(),
        i64::MIN.into(),
        1.5_f32.into(),
        (-2.25_f64).into(),
        Value::Decimal32(0x3280_0001_u32.to_be_bytes()),
        Value::Decimal64(0x31c0_0000_0000_0001_u64.to_be_bytes()),
        Value::Decimal128((0x3040_u128 << 112 | 1).to_be_bytes()),
        '\u{1F600}'.into(),
        Timestamp(1_700_000_000_123).into(),
        Value::Uuid(uuid()),
        b"\x00\xff".into(),
        b"\x00\xff".into(),
        "Grüße".into(),
        "wide".into(),
        Value::symbol("sym"),
        Value::symbol("sym"),
    ];
    let properties = view.application_properties().unwrap();
    assert_eq!(properties.iter().map(|(_, value)| value).collect::<Vec<_>>(), expected);
    assert_eq!(view.property("ulong").unwrap().unwrap().as_i64(), None);
    assert_eq!(view.property("short").unwrap().unwrap().as_i64(), Some(-32768));
    assert_eq!(view.property("absent").unwrap(), None);
}

#[test]
fn every_compound_type_reads_as_captured() {
    let encoded = &captured("deliver-amqp10-types")[0];
    let view = MessageView::parse(encoded).unwrap();
    let symbol = Value::symbol;
    let expected: [(Value, Value); 9] = [
        (symbol("x-list0"), List::default().into()),
        (symbol("x-list8"), List::from_iter([Value::from(1), "a".into()]).into()),
        (symbol("x-list32"), List::from_iter([Value::Null]).into()),
        (symbol("x-map8"), Map::from_iter([("k", "v")]).into()),
        (symbol("x-map32"), Map::from_iter([("k", true)]).into()),
        (symbol("x-array8"), Array::new([1, 2]).unwrap().into()),
        (symbol("x-array32"), Array::new([symbol("a"), symbol("b")]).unwrap().into()),
        (symbol("x-described"), Described::new(symbol("example:url"), "u").into()),
        (7_u64.into(), "ulong key".into()),
    ];
    assert_eq!(view.annotations().unwrap().iter().collect::<Vec<_>>(), expected);
    assert_eq!(view.delivery_annotations().unwrap().get("x-hop"), Some(1.into()));
    assert_eq!(view.footer().unwrap().get("x-sum"), Some(3_u32.into()));
}

#[test]
fn every_kind_of_body_and_descriptor_is_found() {
    let messages = captured("deliver-amqp10-types");
    let views: Vec<_> = messages.iter().map(|bytes| MessageView::parse(bytes).unwrap()).collect();
    let expected: [(_, &[u8]); 6] = [
        (BodyKind::StringValue, b"a value body"),
        (BodyKind::Sequence, &messages[2]),
        (BodyKind::Data, b"long descriptor"),
        (BodyKind::Data, b"symbolic descriptor"),
        (BodyKind::Data, b""),
        (BodyKind::Data, b"from rstream"),
    ];
    assert!(views[1..].iter().map(|view| (view.body_kind(), view.body())).eq(expected));
    assert_eq!(views[1].value().unwrap(), Some("a value body".into()));
    let sequences: Vec<_> = views[2].sequences().map(Result::unwrap).collect();
    assert_eq!(sequences, [List::from_iter([1]), List::default()]);
}

#[test]
fn joining_data_sections_gives_a_whole_body_and_keeps_the_rest() {
    let split = &captured("deliver-amqp10-types")[0];
    let layout = Layout::scan(split).unwrap();
    assert!(layout.is_split());
    let joined = layout.join_data(split);
    let (before, after) = (MessageView::new(split, layout), MessageView::parse(&joined).unwrap());
    assert!(before.data_sections().eq([b"part 1", b"part 2"]));
    assert_eq!((after.body_kind(), after.body()), (BodyKind::Data, &b"part 1part 2"[..]));
    assert_eq!(after.properties().unwrap(), before.properties().unwrap());
    assert_eq!(after.footer().unwrap(), before.footer().unwrap());
}

#[test]
fn messages_published_over_amqp_091_keep_their_properties() {
    for (name, reply_to) in
        [("deliver-from-amqp091", "/queues/replies"), ("deliver-from-amqp091-3.13", "replies")]
    {
        let [bare, full] = &captured(name)[..] else { panic!("two messages") };
        let (bare, full) = (MessageView::parse(bare).unwrap(), MessageView::parse(full).unwrap());
        assert_eq!((bare.body(), full.body()), (&b"bare"[..], &br#"{"n":1}"#[..]));
        assert_eq!(bare.header().unwrap().priority, 4);
        assert_eq!(bare.properties().unwrap(), Properties::default());
        assert_eq!(bare.annotation("x-routing-key").unwrap(), Some("legacy".into()));
        assert_eq!(full.header().unwrap().ttl, Some(Duration::from_mins(1)));
        assert_eq!(full.properties().unwrap().reply_to, Some(reply_to));
        assert_eq!(full.property("l").unwrap(), Some((1_i64 << 40).into()));
        assert_eq!(full.property("nil").unwrap(), Some(Value::Null));
    }
}

#[test]
fn a_received_message_can_be_sent_on_unchanged() {
    for encoded in ["deliver-amqp10-types", "deliver-from-amqp091"].into_iter().flat_map(captured) {
        let view = MessageView::parse(&encoded).unwrap();
        let copy = view.to_message().unwrap().to_bytes();
        let copy = MessageView::parse(&copy).unwrap();
        assert_eq!(
            format!("{copy:?}").split("body_len").next(),
            format!("{view:?}").split("body_len").next()
        );
        assert!(copy.data_sections().eq(view.data_sections()));
        assert!(copy.sequences().map(Result::unwrap).eq(view.sequences().map(Result::unwrap)));
        assert_eq!(copy.value().unwrap(), view.value().unwrap());
    }
}

#[test]
fn a_body_section_is_always_written() {
    assert_eq!(Message::new("").to_bytes(), bytes("005375a000"));
    assert_eq!(Message::from_data_sections([]).to_bytes(), bytes("005375a000"));
    assert_eq!(Message::from_value(Value::Null).to_bytes(), bytes("00537740"));
    assert_eq!(Message::from_sequences([]).to_bytes(), bytes("005376c00100"));
}

#[test]
fn a_raw_message_passes_through_and_has_no_sections() {
    let looks_like_a_header = bytes("005370c0020141");
    assert_eq!(Message::raw(&looks_like_a_header).to_bytes(), looks_like_a_header);
    let view = MessageView::new(&looks_like_a_header, Layout::raw(7));
    assert_eq!((view.body(), view.header().unwrap()), (view.encoded(), Header::default()));
}

#[test]
fn a_large_owned_body_is_sent_by_reference() {
    let body = Bytes::from(vec![7; 100_000]);
    let mut out = WriteQueue::default();
    Message::new(&body).subject("s").footer("x-f", 1).write_to(b"prefix", &mut out);
    let segments: Vec<_> = std::iter::from_fn(|| out.pop_segment()).collect();
    assert!(segments[0].starts_with(b"prefix"));
    assert_eq!(segments[1].as_ptr(), body.as_ptr());
    assert!(segments[2].starts_with(&bytes("005378")));
}

fn nested(depth: usize) -> Value<'static> {
    (0..depth).fold(Value::Null, |inner, _| List::from_iter([inner]).into())
}

#[test]
fn the_limits_on_received_values_can_be_set() {
    let deep = (0..65)
        .fold(vec![0x40], |inner, _| [&[0xc0, inner.len() as u8 + 1, 1], &inner[..]].concat());
    let wide = Nesting { max_depth: 65, max_zero_width_elements: 2000 };
    let two_thousand_nulls = bytes("f000000005000007d040");
    for (value, len) in [(deep, 1), (two_thousand_nulls, 2000)] {
        let encoded = [bytes("005377"), value].concat();
        let view = MessageView::parse(&encoded).unwrap();
        assert_eq!(view.value().unwrap_err().kind(), ErrorKind::BadMessage);
        match view.within(wide).value().unwrap() {
            Some(Value::List(list)) => assert_eq!(list.iter().count(), len),
            Some(Value::Array(array)) => assert_eq!(array.iter().count(), len),
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn what_the_format_forbids_fails_validation_with_the_reason() {
    let plain = || Message::new("body");
    let forbidden = [
        (plain().property("k", List::default()), "application property"),
        (plain().content_type("tëxt"), "ASCII"),
        (plain().annotation("x-kéy", 1), "ASCII"),
        (plain().footer("x-k", List::from_iter([Value::symbol("é")])), "ASCII"),
        (plain().annotation("x-k", Map::from_iter([("a", 1), ("a", 2)])), "repeats"),
        (plain().ttl(Duration::from_secs(50 * 86_400)), "ttl"),
        (Message::from_value(Described::new(Value::symbol("é"), 1)), "ASCII"),
        (Message::from_value(Array::described(Value::symbol("é"), [1]).unwrap()), "ASCII"),
        (Message::from_value(Array::new([Value::symbol("é")]).unwrap()), "ASCII"),
        (Message::raw("bytes").subject("s"), "raw"),
    ];
    for (message, reason) in forbidden {
        let error = message.reborrow().validate().unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidInput && error.to_string().contains(reason),
            "{error}"
        );
    }
    assert!(Array::new([Value::from(1), "a".into()]).is_err());
}

#[test]
fn a_value_to_send_may_nest_to_any_depth() {
    let nulls = Array::new(vec![Value::Null; 2000]).unwrap();
    let message = Message::from_value(nulls).annotation("x-deep", nested(20_000));
    message.validate().unwrap();
    assert_matches!(message.get_value(), Some(Value::Array(nulls)) if nulls.len() == 2000);
    assert_matches!(message.get_annotation("x-deep"), Some(Value::List(_)));
}

#[test]
fn a_message_gives_back_the_header_and_numbers_that_it_was_given() {
    let message = Message::default().priority(9).property("ratio", 0.5_f32);
    assert_eq!(message.get_header(), Header { priority: 9, ..Header::default() });
    assert_eq!(message.get_property("ratio").and_then(|ratio| ratio.as_f64()), Some(0.5));
}

#[test]
fn bytes_that_are_not_sections_are_a_bad_message() {
    let cases = [
        "",
        "68656c6c6f",
        "005375a00561",
        "005375a0016162",
        "005375b0ffffffff",
        "005375a10161",
        "005379a000",
        "00537045 00537045 005375a000",
        "005375a000 00537740",
        "00537740 00537740",
        "005375a000 00537045 005375a000",
    ];
    for case in cases {
        let error = MessageView::parse(&bytes(case)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::BadMessage, "{case}");
    }
}

#[test]
fn a_damaged_section_is_an_error_that_leaves_the_body_readable() {
    let encoded = bytes("005373c0020141 005374c10702a1016ba101ff 005375a00161");
    let view = MessageView::parse(&encoded).unwrap();
    assert_eq!(view.body(), b"a");
    assert!(
        view.properties().is_err() && view.property("k").is_err() && view.to_message().is_err()
    );
}

#[test]
fn counts_and_depth_are_bounded_by_more_than_the_senders_word() {
    let value_of = |value: Vec<u8>| {
        let encoded = [bytes("005377"), value].concat();
        MessageView::parse(&encoded).unwrap().value().map(drop)
    };
    value_of(bytes("f0 00000005 00000400 40")).unwrap();
    value_of(bytes("f0 00000005 ffffffff 40")).unwrap_err();
    value_of(bytes("d0 00000005 ffffffff 40")).unwrap_err();
    value_of(bytes("c1 02 01 40")).unwrap_err();
    value_of([vec![0; 100_000], vec![0x40; 100_001]].concat()).unwrap_err();
}

fn text(rng: &mut Rng) -> String {
    let len = rng.choice([0, 1, 7, 40, 254, 255, 256]).unwrap();
    (0..len).map(|_| rng.alphanumeric()).collect()
}

/// A value of the type numbered `kind`. Those from 21 up are compound.
fn value_of_kind(kind: u8, rng: &mut Rng, depth: u8) -> Value<'static> {
    let bits = rng.i64(..) >> rng.u32(..64);
    let count = rng.usize(..4);
    match kind {
        0 => Value::Null,
        1 => rng.bool().into(),
        2 => (bits as u8).into(),
        3 => (bits as u16).into(),
        4 => (bits as u32).into(),
        5 => (bits as u64).into(),
        6 => (bits as i8).into(),
        7 => (bits as i16).into(),
        8 => (bits as i32).into(),
        9 => bits.into(),
        10 => rng.f32().into(),
        11 => rng.f64().into(),
        12 => Value::Decimal32(rng.u32(..).to_be_bytes()),
        13 => Value::Decimal64(bits.to_be_bytes()),
        14 => Value::Decimal128(rng.u128(..).to_be_bytes()),
        15 => rng.char(..).into(),
        16 => Timestamp(bits).into(),
        17 => Value::Uuid(rng.u128(..).to_be_bytes()),
        18 => text(rng).into_bytes().into(),
        19 => (text(rng) + "ü").into(),
        20 => Value::symbol(text(rng)),
        21 => List::from_iter((0..count).map(|_| value(rng, depth - 1))).into(),
        22 => Map::from_iter((0..count as u64).map(|key| (key, value(rng, depth - 1)))).into(),
        23 => {
            let kind = rng.u8(..if depth > 1 { 24 } else { 21 });
            let elements: Vec<_> =
                (0..count).map(|_| value_of_kind(kind, rng, depth - 1)).collect();
            let array = match rng.bool() {
                true => Array::new(elements.clone()).unwrap(),
                false => Array::described(bits as u64, elements.clone()).unwrap(),
            };
            assert!(array.iter().eq(elements));
            array.into()
        }
        _ => Described::new(value(rng, depth - 1), value(rng, depth - 1)).into(),
    }
}

fn value(rng: &mut Rng, depth: u8) -> Value<'static> {
    value_of_kind(rng.u8(..if depth > 0 { 25 } else { 21 }), rng, depth)
}

type Setter = fn(Message<'static>, &str, Value<'static>) -> Message<'static>;
const MAP_SETTERS: [Setter; 4] = [
    |message, key, value| message.property(key, value),
    |message, key, value| message.annotation(key, value),
    |message, key, value| message.delivery_annotation(key, value),
    |message, key, value| message.footer(key, value),
];

/// What a random run of setters should leave.
#[derive(Default)]
struct Model {
    body: Vec<u8>,
    priority: Option<u8>,
    subject: Option<String>,
    group: Option<String>,
    maps: [BTreeMap<String, Value<'static>>; 4],
}

fn random_message(rng: &mut Rng) -> (Message<'static>, Model) {
    let body = vec![rng.u8(..); rng.choice([0, 100, 255, 256, 5000]).unwrap()];
    let (mut message, mut model) = (Message::new(body.clone()), Model { body, ..Model::default() });
    for _ in 0..rng.usize(..20) {
        message = match rng.usize(..7) {
            4 => message.priority(*model.priority.insert(rng.u8(..))),
            5 => message.subject(model.subject.insert(text(rng))),
            6 => message.group_id(model.group.insert(text(rng))),
            map => {
                let (key, value) = (format!("x-{}", rng.u8(..3)), value(rng, map as u8));
                model.maps[map].insert(key.clone(), value.clone());
                MAP_SETTERS[map](message, &key, value)
            }
        };
    }
    (message, model)
}

#[test]
fn setters_in_any_order_leave_the_last_value_of_each() {
    for seed in 0..1000 {
        let (message, model) = random_message(&mut Rng::with_seed(seed));
        message.validate().unwrap();
        let encoded = message.to_bytes();
        assert_eq!(encoded.len(), message.encoded_len(), "seed {seed}");
        let view = MessageView::parse(&encoded).unwrap();
        let properties = view.properties().unwrap();
        assert_eq!((view.body(), message.body()), (&model.body[..], &model.body[..]));
        assert_eq!(view.header().unwrap().priority, model.priority.unwrap_or(4), "seed {seed}");
        assert_eq!(properties.subject, model.subject.as_deref(), "seed {seed}");
        assert_eq!(properties.group_id, model.group.as_deref(), "seed {seed}");
        assert_eq!(message.get_properties(), properties, "seed {seed}");
        let maps = [
            (view.application_properties(), message.get_application_properties()),
            (view.annotations(), message.get_annotations()),
            (view.delivery_annotations(), message.get_delivery_annotations()),
            (view.footer(), message.get_footer()),
        ];
        for ((read, kept), expected) in maps.into_iter().zip(model.maps) {
            let read = read.unwrap();
            assert_eq!((&read, read.len()), (&kept, expected.len()), "seed {seed}");
            for (key, value) in expected {
                assert_eq!(read.get(&key).map(Value::into_owned), Some(value), "seed {seed}");
            }
        }
        assert_eq!(view.to_message().unwrap().to_bytes(), encoded, "seed {seed}");
    }
}

#[test]
fn damaged_bytes_give_an_error_or_a_message_that_can_be_edited_and_sent() {
    let mut survivors = 0;
    for seed in 0..3000 {
        let rng = &mut Rng::with_seed(seed);
        let mut encoded = random_message(rng).0.with_body("b").to_bytes().to_vec();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..encoded.len());
            encoded[at] = rng.u8(..);
        }
        let Ok(view) = MessageView::parse(&encoded) else { continue };
        assert!(!format!("{view:?}").is_empty());
        let Ok(message) = view.to_message() else { continue };
        let edited = message.group_id("g").property("p", 1).footer("x-0", 2).to_bytes();
        let edited = MessageView::parse(&edited).unwrap();
        assert_eq!(edited.properties().unwrap().group_id, Some("g"), "seed {seed}");
        assert_eq!(edited.property("p").unwrap(), Some(1.into()), "seed {seed}");
        assert_eq!(edited.footer().unwrap().get("x-0"), Some(2.into()), "seed {seed}");
        survivors += 1;
    }
    assert!(survivors > 300, "only {survivors} reached the checks");
}
