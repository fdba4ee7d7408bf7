//! NSQ frames and commands: whatever decodes encodes to the same, and the batch path agrees.

#![no_main]

use tickmq_core::bytes::BytesMut;
use tickmq_core::nsq::wire::{Command, Frame, Messages, SizeLimits};
use tickmq_fuzz::written;

const MAX_BYTES: usize = 2048;
const SIZES: SizeLimits = SizeLimits { max_message_bytes: 1 << 10, max_body_bytes: 1 << 20 };

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut batch = Messages::split_from(&mut BytesMut::from(input), MAX_BYTES).unwrap_or_default();
    let (mut rest, mut only_messages) = (input, true);
    while let Ok(Some((frame, len))) = Frame::decode(rest, MAX_BYTES) {
        assert!(matches!(Frame::decode(&rest[..len - 1], MAX_BYTES), Ok(None)));
        let encoded = written(|out| frame.encode(out));
        let (again, _) = Frame::decode(&encoded, usize::MAX).unwrap().unwrap();
        assert_eq!(again, frame);
        match frame {
            Frame::Message(envelope, body) if only_messages => {
                assert_eq!(batch.next(), Some((envelope, body.to_vec().into())));
            }
            Frame::Error(error) => (only_messages, _) = (false, error.message_id()),
            _ => only_messages = false,
        }
        rest = &rest[len..];
    }
    assert_eq!(batch.len(), 0);

    if let Ok(Some((command, _))) = Command::decode(input, SIZES) {
        let encoded = written(|out| command.encode(out));
        assert_eq!(Command::decode(&encoded, SIZES), Ok(Some((command, encoded.len()))));
    }
});
