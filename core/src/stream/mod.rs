//! RabbitMQ Streams.

pub mod message;

pub mod wire;
