//! AMQP 0-9-1 frames, methods and properties: whatever decodes encodes to the same.

#![no_main]

use tickmq_core::amqp::wire::{ContentHeader, FRAME_OVERHEAD, Frame, Method, Properties};
use tickmq_fuzz::show;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut rest = input;
    while let Ok(Some(frame)) = Frame::peek(rest, |_| 4096) {
        let (bytes, after) = rest.split_at(frame.size());
        assert!(matches!(Frame::peek(&bytes[..bytes.len() - 1], |_| 4096), Ok(None)));
        check(frame.payload);
        rest = after;
    }
    // Without its envelope, a payload survives mutations that change its length.
    check(input.get(FRAME_OVERHEAD - 1..).unwrap_or_default());
});

fn check(payload: &[u8]) {
    if let Ok(method) = Method::decode(payload) {
        show(&method);
        let mut encoded = Vec::new();
        method.encode(1, &mut encoded).unwrap();
        assert_eq!(Method::decode(only_payload(&encoded)), Ok(method));
    }
    if let Ok(header) = ContentHeader::decode(payload)
        && let Ok(properties) = Properties::decode(header.properties)
    {
        show(&properties);
        let mut encoded = Vec::new();
        properties.encode(1, header.body_size as usize, &mut encoded).unwrap();
        let again = ContentHeader::decode(only_payload(&encoded)).unwrap();
        assert_eq!(again.body_size, header.body_size);
        assert_eq!(Properties::decode(again.properties), Ok(properties));
    }
}

fn only_payload(encoded: &[u8]) -> &[u8] {
    let frame = Frame::peek(encoded, |_| usize::MAX).unwrap().unwrap();
    assert_eq!(frame.size(), encoded.len());
    frame.payload
}
