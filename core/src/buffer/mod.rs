//! Bytes on their way in and out.

mod body;
mod pool;
mod read_buffer;
mod reader;
mod write_queue;

pub use body::Body;
pub use read_buffer::ReadBuffer;
pub use reader::{Malformed, Reader};
pub use write_queue::WriteQueue;
