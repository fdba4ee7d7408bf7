//! A deterministic simulator for programs that use tickmq, and in-memory brokers.
//!
//! [`Sim`] runs tickmq's real driver and handles on one thread, with a virtual clock, a faulty
//! network and a model broker. Everything follows from one seed, so any failure can be replayed.
//! [`simulate`] runs a scenario on many seeds, and [`check`] says whether tickmq's promises held.
//!
//! [`Embedded`] serves the same models on real loopback sockets, for any runtime.

#![forbid(unsafe_code)]
#![warn(unreachable_pub)]

#[cfg(feature = "amqp")]
pub mod amqp;
pub mod check;
#[cfg(feature = "disque")]
pub mod disque;
pub mod model;
#[cfg(feature = "nsq")]
pub mod nsq;
#[cfg(feature = "stream")]
pub mod stream;

mod embedded;
mod sim;

pub use embedded::Embedded;
pub use fastrand::Rng;
pub use sim::{
    Broker, Chaos, Failure, Fault, JoinHandle, Network, Outcome, Report, Sim, Sleep,
    random_duration, simulate,
};
