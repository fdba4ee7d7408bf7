//! RESP: framing does not depend on reads, and values, replies and commands encode to the same.

#![no_main]

use std::fmt::Debug;

use tickmq_core::bytes::BytesMut;
use tickmq_core::disque::wire::{
    Command, Frame, Framer, Hello, Info, Job, JobId, JobInfo, Page, QueueInfo, Reply, ServerTime,
    Value,
};
use tickmq_fuzz::{show, written};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let frames = split(input, usize::MAX);
    assert_eq!(split(input, 3), frames);
    for frame in frames {
        let value = frame.value();
        assert_eq!(only_value(&written(|out| value.encode(out))), value);
        if let Ok(command) = Command::parse(value) {
            let again = only_value(&written(|out| command.encode(out)));
            assert_eq!(Command::parse(again), Ok(command));
        }
        check::<Vec<Job>>(&frame);
        check::<Option<JobInfo>>(&frame);
        check::<QueueInfo>(&frame);
        check::<Page<JobId>>(&frame);
        // These keep less than they were sent, or have forms that no server writes.
        show((frame.parse::<Hello>(), frame.parse::<Info>(), frame.parse::<ServerTime>()));
        if let Ok(id) = frame.parse::<JobId>() {
            show((id.origin(), id.rough_ttl(), id.is_at_most_once()));
        }
    }
});

fn check<T: Reply + PartialEq + Debug>(frame: &Frame) {
    if let Ok(reply) = frame.parse::<T>() {
        let (value, again) = (reply.to_value(), T::from_value(reply.to_value()).unwrap());
        assert_eq!(again.to_value(), value);
    }
}

/// The frames before the first fault.
fn split(input: &[u8], read_bytes: usize) -> Vec<Frame> {
    let (mut framer, mut bytes, mut frames) = (Framer::new(1 << 20), BytesMut::new(), Vec::new());
    for read in input.chunks(read_bytes) {
        bytes.extend_from_slice(read);
        loop {
            match framer.split(&mut bytes) {
                Ok(Some(frame)) => frames.push(frame),
                Ok(None) => break,
                Err(_) => return frames,
            }
        }
    }
    frames
}

fn only_value(encoded: &[u8]) -> Value {
    let [frame] = &split(encoded, usize::MAX)[..] else { panic!("it is not one frame") };
    assert_eq!(frame.as_bytes(), encoded);
    frame.value()
}
