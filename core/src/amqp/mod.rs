//! AMQP 0-9-1, as RabbitMQ speaks it: queues, exchanges and bindings.
//!
//! The defaults lose nothing. Queues are durable, messages are persistent and confirmed, one that
//! matches no queue fails its send, and a delivery is acknowledged only when the application says
//! so. A lost connection is repaired with everything that was declared, consumed or unconfirmed.
//!
//! ```no_run
//! # #[cfg(feature = "client")]
//! # async fn run(client: tickmq_core::amqp::Client) -> tickmq_core::Result<()> {
//! client.declare_queue("jobs").await?;
//!
//! let producer = client.producer("jobs").await?;
//! let confirm = producer.send("resize 7.png").await?;
//! confirm.await?;
//!
//! let mut consumer = client.consumer("jobs").await?;
//! while let Some(delivery) = consumer.next().await {
//!     let delivery = delivery?;
//!     println!("{:?}", delivery.body());
//!     delivery.ack();
//! }
//! # Ok(()) }
//! ```
//!
//! Under the handles lie [`ClientMachine`], the same client without I/O; [`Connection`], for raw
//! methods on one connection; and [`wire`], the frames.

pub mod wire;

mod broker_error;
#[cfg(feature = "client")]
mod client;
mod config;
mod connection;
mod machine;
mod message;
mod options;
mod received;
mod topology;

pub use broker_error::BrokerError;
#[cfg(feature = "client")]
pub use client::{
    BindingChange, Builder, Client, Consumer, ConsumerBuilder, Delivery, ExchangeDeletion,
    Producer, ProducerBuilder, QueueDeletion, Requester, RequesterOptions, SendBatch, Sending,
    Transaction,
};
pub use config::Config;
pub use connection::{Connection, ConnectionEvent, Reply, Tuning};
pub use machine::{Answer, ClientMachine, Event, Generation, Receipt, Requeue, Verdict};
pub use message::{Message, Target};
pub use options::{ConsumerOptions, Offset, ProducerOptions};
pub use received::{Batch, Received};
pub use topology::{
    Binding, Destination, Exchange, ExchangeKind, Overflow, Queue, QueueInfo, Request,
};
pub use wire::{Array, Properties, Table, Text, Value};

pub use crate::Settlement;
pub use crate::rabbitmq::LeaderLocator;
