//! Stream frames of both directions: whatever decodes encodes to the same frame.

#![no_main]

use tickmq_core::bytes::{Bytes, BytesMut};
use tickmq_core::stream::wire::{ClientFrame, ServerFrame, split_frame};
use tickmq_fuzz::{show, written};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut bytes = BytesMut::from(input);
    while let Ok(Some(frame)) = split_frame(&mut bytes, 1 << 20) {
        check(frame);
    }
    // Without its size, a frame survives mutations that change its length.
    check(Bytes::copy_from_slice(input.get(4..).unwrap_or_default()));
});

fn check(bytes: Bytes) {
    if let Ok(frame) = ClientFrame::decode(bytes.clone()) {
        let again = only_frame(&written(|out| frame.encode(out).unwrap()));
        assert_eq!(ClientFrame::decode(again), Ok(frame));
    }
    if let Ok(frame) = ServerFrame::decode(bytes) {
        if let ServerFrame::PublishConfirm { ids, .. } = &frame {
            assert!(ids.runs().flatten().eq(ids.iter()));
        }
        show(&frame);
        let again = only_frame(&written(|out| frame.encode(out).unwrap()));
        assert_eq!(ServerFrame::decode(again), Ok(frame));
    }
}

fn only_frame(encoded: &[u8]) -> Bytes {
    let mut bytes = BytesMut::from(encoded);
    let frame = split_frame(&mut bytes, usize::MAX).unwrap().unwrap();
    assert!(bytes.is_empty());
    frame
}
