//! The Disque client machine, given any bytes, frames, commands, ticks and closes.

#![no_main]

use tickmq_fuzz::{Session, disque};

libfuzzer_sys::fuzz_target!(|input: &[u8]| Session::<disque::User>::fuzz(input));
