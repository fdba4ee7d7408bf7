//! What the fuzz targets share: choices read from the input, and sessions of a client machine.

pub mod amqp;
pub mod disque;
pub mod nsq;
pub mod stream;

mod dice;
mod ledger;
mod session;

use std::fmt::Debug;
use std::hint::black_box;

use tickmq_core::buffer::WriteQueue;
use tickmq_core::bytes::Buf;

pub use dice::Dice;
pub use ledger::Ledger;
pub use session::{Application, Peer, Session, Turn};

/// The bytes that `write` appends.
pub fn written(write: impl FnOnce(&mut WriteQueue)) -> Vec<u8> {
    let mut out = WriteQueue::default();
    write(&mut out);
    out.copy_to_bytes(out.len()).into()
}

/// Formats `value`, which makes a lazy view decode all that it holds.
pub fn show(value: impl Debug) -> String {
    black_box(format!("{value:?}"))
}
