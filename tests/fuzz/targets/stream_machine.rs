//! The Streams client machine, given any bytes, frames, commands, ticks and closes.

#![no_main]

use tickmq_fuzz::{Session, stream};

libfuzzer_sys::fuzz_target!(|input: &[u8]| Session::<stream::User>::fuzz(input));
