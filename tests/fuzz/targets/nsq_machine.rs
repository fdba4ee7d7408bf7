//! The NSQ client machine, given any bytes, frames, commands, ticks and closes.

#![no_main]

use tickmq_fuzz::{Session, nsq};

libfuzzer_sys::fuzz_target!(|input: &[u8]| Session::<nsq::User>::fuzz(input));
