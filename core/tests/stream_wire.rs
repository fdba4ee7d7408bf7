//! The stream codec against frames captured from real brokers, and against seeded random ones.

#![cfg(feature = "stream")]

mod support;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use support::{capture, captures_of};
use tickmq_core::ErrorKind;
use tickmq_core::buffer::WriteQueue;
use tickmq_core::bytes::{Buf, Bytes, BytesMut};
use tickmq_core::stream::wire::*;

fn body_of(frame: &[u8]) -> Bytes {
    let mut bytes = BytesMut::from(frame);
    let body = split_frame(&mut bytes, usize::MAX).unwrap().unwrap();
    assert!(bytes.is_empty());
    body
}

fn encoded(encode: impl FnOnce(&mut WriteQueue) -> tickmq_core::Result<()>) -> Bytes {
    let mut out = WriteQueue::default();
    encode(&mut out).unwrap();
    out.copy_to_bytes(out.len())
}

#[test]
fn every_captured_frame_decodes_as_annotated_and_encodes_to_the_same_bytes() {
    for name in captures_of("stream") {
        for line in capture(&name) {
            let (shown, again) = if line.from_client {
                let frame = ClientFrame::decode(body_of(&line.bytes)).unwrap();
                (format!("{frame:?}"), encoded(|out| frame.encode(out)))
            } else {
                let frame = ServerFrame::decode(body_of(&line.bytes)).unwrap();
                if let ServerFrame::Deliver { chunk, .. } = &frame {
                    assert!(chunk.is_intact(), "{name}: {chunk:?}");
                }
                (format!("{frame:?}"), encoded(|out| frame.encode(out)))
            };
            let mut annotations = line.comments.iter().filter(|text| !text.starts_with("NOTE"));
            let annotation = annotations.rfind(|text| text.contains(" v1") || text.contains(" v2"));
            let command = annotation.unwrap().split(' ').next().unwrap();
            assert!(shown.contains(command), "{name}: {command} decoded as {shown}");
            // The broker takes the client's Tune under either key, and both were captured.
            let skip = if command == "Tune" { 5 } else { 0 };
            assert_eq!(again[skip..], line.bytes[skip..], "{name}: {shown}");
        }
    }
}

#[test]
fn a_metadata_response_has_its_fields_in_the_right_places() {
    let frame = ServerFrame::decode(body_of(&capture("stream/publish.txt")[3].bytes)).unwrap();
    let stream = |name: &str, code, leader| StreamMetadata {
        stream: name.to_owned(),
        code,
        leader,
        replicas: vec![],
    };
    let reply = Reply::Metadata {
        brokers: vec![Broker { reference: 0, host: "127.0.0.1".to_owned(), port: 22001 }],
        streams: vec![
            stream("orders", Code::OK, 0),
            stream("missing", Code::STREAM_DOES_NOT_EXIST, 0xffff),
        ],
    };
    let response = Response { code: Code::OK, reply };
    assert_eq!(frame, ServerFrame::Response { correlation: 6, response });
}

#[test]
fn a_sasl_challenge_is_read_with_either_width_of_length() {
    for challenge in ["0002abcd", "00000002abcd"] {
        let body = hex::decode(format!("8013000100000003000a{challenge}")).unwrap();
        let Ok(ServerFrame::Response { response, .. }) = ServerFrame::decode(body.into()) else {
            panic!("{challenge} is not a response");
        };
        let challenge = Some(Challenge(vec![0xab, 0xcd]));
        assert_eq!(response.reply, Reply::SaslAuthenticate { challenge });
    }
}

#[test]
fn an_absurd_size_or_count_fails_at_once() {
    let error = split_frame(&mut BytesMut::from(&[0xff; 4][..]), 1 << 20).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TooLarge);
    for body in ["0003000100ffffffff", "0004000100ffffffff", "800f000100000001ffffffff"] {
        assert!(ServerFrame::decode(hex::decode(body).unwrap().into()).is_err());
    }
}

#[test]
fn a_name_too_long_for_its_length_field_is_refused_and_leaves_no_bytes() {
    let request = Request::Delete { stream: "x".repeat(40_000) };
    let mut out = WriteQueue::default();
    let error = ClientFrame::Request { correlation: 1, request }.encode(&mut out).unwrap_err();
    assert_eq!((error.kind(), out.len()), (ErrorKind::TooLarge, 0));
}

#[cfg(all(feature = "gzip", feature = "snappy", feature = "lz4", feature = "zstd"))]
#[test]
fn each_codec_reads_what_it_wrote_and_stops_at_the_stated_size() {
    let plain = b"tickmq ".repeat(30_000);
    for compression in (0..=4).filter_map(Compression::from_codec) {
        let packed = compression.compress(&plain).unwrap();
        assert_eq!(compression.decompress(&packed, plain.len()).unwrap(), plain);
        for wrong_len in [10, plain.len() + 1] {
            let error = compression.decompress(&packed, wrong_len).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::BadMessage, "{compression:?}");
        }
    }
}

fn any_offset() -> impl Strategy<Value = Offset> {
    prop_oneof![
        Just(Offset::First),
        Just(Offset::Last),
        Just(Offset::Next),
        any::<u64>().prop_map(Offset::At),
        any::<i64>().prop_map(Offset::Timestamp),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_name_stays_data(
        (correlation, subscription, credit) in any::<(u32, u8, u16)>(),
        stream in any::<String>(),
        offset in any_offset(),
        properties in vec(any::<(String, String)>(), 0..3),
    ) {
        let request = Request::Subscribe { subscription, stream, offset, credit, properties };
        let frame = ClientFrame::Request { correlation, request };
        prop_assert_eq!(ClientFrame::decode(body_of(&encoded(|out| frame.encode(out)))), Ok(frame));
    }

    #[test]
    fn runs_of_ids_cover_the_ids_in_order(ids in vec(prop_oneof![0..6_u64, u64::MAX - 2..], 0..30)) {
        let confirmed: PublishingIds = ids.iter().copied().collect();
        prop_assert_eq!(confirmed.runs().flatten().collect::<Vec<_>>(), ids);
    }

    #[test]
    fn a_frame_cut_short_is_an_error(line in 0..20_usize, keep in any::<prop::sample::Index>()) {
        let line = &capture("stream/publish.txt")[line];
        let cut = body_of(&line.bytes).slice(..keep.index(line.bytes.len() - 4));
        match line.from_client {
            true => prop_assert!(ClientFrame::decode(cut).is_err()),
            false => prop_assert!(ServerFrame::decode(cut).is_err()),
        }
    }
}

#[cfg(feature = "zstd")]
#[test]
fn zstd_takes_memory_for_what_comes_out_and_not_for_the_window_that_a_frame_names() {
    let with_a_window_of_1_gib = hex::decode("28b52ffd00a009000078").unwrap();
    assert_eq!(Compression::Zstd.decompress(&with_a_window_of_1_gib, 1).unwrap(), b"x");

    let zeros = vec![0; 1 << 20];
    let packed = Compression::Zstd.compress(&zeros).unwrap();
    assert_eq!(Compression::Zstd.decompress(&packed, zeros.len()).unwrap(), zeros);
}
