//! The sans-IO core of tickmq: every protocol decision, and no socket, thread or clock.
//!
//! Most programs depend on an adapter (`tickmq-tokio`, `tickmq-smol` or `tickmq-blocking`), which
//! re-exports this crate and adds `connect`. To run a client inside your own event loop, start at
//! [`machine`].

#![forbid(unsafe_code)]
#![warn(unreachable_pub)]

#[cfg(feature = "amqp")]
pub mod amqp;
#[cfg(feature = "disque")]
pub mod disque;
#[cfg(feature = "nsq")]
pub mod nsq;
#[cfg(feature = "stream")]
pub mod stream;

#[cfg(feature = "client")]
pub mod driver;
#[cfg(feature = "client")]
pub mod handle;

pub mod buffer;
pub mod heartbeat;
pub mod link;
pub mod machine;
pub mod time;
pub mod url;
pub mod window;

mod backoff;
mod endpoint;
mod error;
#[cfg(any(feature = "stream", feature = "amqp"))]
mod rabbitmq;
mod secret;
#[cfg(any(feature = "stream", feature = "amqp", feature = "nsq", feature = "disque"))]
mod setters;
mod settlement;
mod state;
mod statistics;
mod tls;

pub use backoff::Backoff;
pub use buffer::Body;
pub use bytes;
pub use endpoint::Endpoint;
pub use error::{Error, ErrorKind, Fate, Result};
#[cfg(feature = "client")]
pub use handle::{Confirm, Confirms, Operation, StateChanges};
pub use secret::Secret;
pub use settlement::Settlement;
pub use state::{State, StateChange, Subject};
pub use statistics::Statistics;
pub use tls::Tls;
pub use window::SendLimits;
