//! AMQP 0-9-1 on every runtime, on the model broker and on RabbitMQ.

#[cfg(feature = "stream")]
mod bridge;
mod brokers;
mod cluster;
mod consuming;
mod examples;
mod faults;
mod fixtures;
mod interop;
mod memory;
mod overfull;
mod publishing;
mod recovery;
mod requests;
mod security;
mod topology;
