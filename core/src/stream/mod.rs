//! RabbitMQ Streams.

pub mod message;
