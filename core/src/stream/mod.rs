//! RabbitMQ Streams.
