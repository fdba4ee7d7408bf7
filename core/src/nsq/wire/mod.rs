//! NSQ's bytes, in both directions: protocol V2 and nsqlookupd's HTTP.
//!
//! ```
//! use tickmq_core::buffer::WriteQueue;
//! use tickmq_core::bytes::Buf;
//! use tickmq_core::nsq::wire::{Command, Frame, Name};
//!
//! let mut out = WriteQueue::default();
//! Command::Pub { topic: Name::new("events")?, body: b"hi" }.encode(&mut out);
//! assert_eq!(out.chunk(), b"PUB events\n\0\0\0\x02hi");
//! assert_eq!(Frame::decode(b"\0\0\0\x06\0\0\0\0OK", 1024)?, Some((Frame::Ok, 10)));
//! # Ok::<(), tickmq_core::Error>(())
//! ```

mod command;
mod frame;
mod identify;
pub mod lookup;
mod name;
mod server_error;

pub(super) use command::PublishHead;
pub use command::{Command, MAGIC, SizeLimits, put_sized};
pub use frame::{Envelope, Frame, Messages};
pub use identify::{Identify, Identity, Negotiated};
pub use name::{MessageId, Name};
pub use server_error::{ErrorCode, ServerError};
