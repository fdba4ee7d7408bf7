//! NSQ: producers that gather sends into MPUB, and consumers of every nsqd that has a topic.
//!
//! Applications pass a [`Config`] to an adapter's `connect` and get a `Client`. To run the same
//! client in an event loop of your own use [`ClientMachine`], and to send raw commands use
//! [`Connection`].

pub mod wire;

#[cfg(feature = "client")]
mod client;
mod config;
mod connection;
mod machine;
mod message;
mod options;

#[cfg(feature = "client")]
pub use client::{
    Client, Consumer, ConsumerBuilder, ConsumerControl, Delivery, Producer, ProducerBuilder,
    SendAtomic, SendBatch, Sending,
};
pub use config::{Compression, Config};
pub use connection::{Connection, ConnectionEvent};
pub use machine::{
    ClientMachine, ConsumerStatistics, Deliveries, Event, Receipt, Received, Source, Verdict,
};
pub use message::{Abandoned, Message};
pub use options::{AutoTouch, ConsumerOptions};
pub use wire::{ErrorCode, MessageId, ServerError};

pub use crate::Settlement;
