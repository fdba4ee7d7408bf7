//! The AMQP client machine, given any bytes, frames, commands, ticks and closes.

#![no_main]

use tickmq_fuzz::{Session, amqp};

libfuzzer_sys::fuzz_target!(|input: &[u8]| Session::<amqp::User>::fuzz(input));
