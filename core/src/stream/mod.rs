//! RabbitMQ Streams.
//!
//! Pass a [`Config`] to an adapter's `connect` for a `Client`, which opens producers and consumers
//! and repairs them when a connection or a node is lost. [`ClientMachine`] is the same client for
//! your own event loop. [`ConnectionMachine`], the [`Connection`] under it and [`wire`] are the
//! protocol with nothing on top.

pub mod message;
pub mod wire;

#[cfg(feature = "client")]
mod client;
mod config;
mod connection;
mod delivery;
mod machine;
mod options;
mod routing;

#[cfg(feature = "client")]
pub use client::{
    Client, Consumer, ConsumerBuilder, CreateStream, Producer, ProducerBuilder, RawConfig,
    RawConnection, RoutedConfirm, SendBatch, Sending, SuperProducer, Token,
};
pub use config::Config;
pub use connection::{
    Connection, ConnectionEvent, ConnectionMachine, ConnectionMachineEvent, Feature, ServerInfo,
};
pub use delivery::{BadMessage, Chunk, Delivery};
pub use machine::{
    Answer, ClientMachine, Command, ConsumerUpdate, Event, Item, Label, Permit, Resume,
    StreamStatistics, Topology,
};
pub use message::Message;
pub use options::{
    Batching, ConsumerOptions, CreditPolicy, Filter, FlowControl, Group, ProducerOptions,
    StreamOptions, Tracking,
};
pub use routing::{Routing, hash_partition};
pub use wire::{Code, Compression, Offset};

pub use crate::rabbitmq::LeaderLocator;
