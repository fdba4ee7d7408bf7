//! Bytes on their way in and out.

#[cfg(any(feature = "stream", feature = "amqp"))]
mod backlog;
mod body;
mod pool;
mod read_buffer;
mod reader;
mod write_queue;

#[cfg(any(feature = "stream", feature = "amqp"))]
pub(crate) use backlog::Backlog;
pub use body::Body;
pub use read_buffer::ReadBuffer;
pub use reader::{Malformed, Reader};
pub use write_queue::WriteQueue;
