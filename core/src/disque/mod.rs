//! Disque, the distributed job queue: every command, a typed job queue, and node switching.
//!
//! | For | Start at |
//! |---|---|
//! | Jobs of your own type | `Client::queue` |
//! | Many jobs, as fast as the node goes | `Client::producer` and `Client::consumer` |
//! | Disque's commands | `Client` |
//! | Addresses, passwords, limits | [`Config`] and [`Strategy`] |
//! | Your own event loop | [`ClientMachine`], or one [`Connection`] |

#[cfg(feature = "client")]
mod client;
mod config;
mod connection;
mod machine;
mod strategy;
pub mod wire;

#[cfg(feature = "client")]
pub use client::{
    AddJob, Client, Consumer, ConsumerBuilder, Cursor, Delivery, GetJob, Jobs, Json, MarshalError,
    Marshaler, Producer, ProducerBuilder, Pulled, Queue, Raw, Scan, ScanPage, SendBatch, Sending,
};
pub use config::Config;
use connection::Expect;
pub use connection::{Answer, Connection, ConnectionEvent, Greeting};
pub use machine::{
    ClientMachine, Event, Fetch, FetchLimits, Message, ProducerOptions, Response, Route, Source,
    Take,
};
pub use strategy::{ChooseNode, NodeStatus, Strategy};
pub use wire::{
    AddOptions, BadJob, Counters, ErrorCode, Hello, HelloNode, Info, Job, JobId, JobInfo, JobState,
    NodeId, Pause, QueueInfo, ServerError, Value,
};
