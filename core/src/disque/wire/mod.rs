//! Disque's commands and replies, to and from RESP2 bytes, in both directions.
//!
//! ```
//! use tickmq_core::buffer::WriteQueue;
//! use tickmq_core::bytes::{Buf, BytesMut};
//! use tickmq_core::disque::wire::{Command, Framer};
//!
//! let mut out = WriteQueue::default();
//! Command::QueueLen("mail".into()).encode(&mut out);
//! assert_eq!(out.chunk(), b"*2\r\n$4\r\nQLEN\r\n$4\r\nmail\r\n");
//!
//! let frame = Framer::new(1024).split(&mut BytesMut::from(":3\r\n"))?.expect("a whole reply");
//! assert_eq!(frame.parse::<u64>()?, 3);
//! # Ok::<(), tickmq_core::Error>(())
//! ```

mod command;
mod error;
mod id;
mod job;
mod options;
mod parse;
mod replies;
mod resp;
mod value;

pub use command::{Command, IdVerb, RawCommand};
pub(super) use command::{encode_add_job, encode_ids};
pub use error::{ErrorCode, ServerError};
pub use id::{JobId, NodeId, NodePrefix};
pub use job::{BadJob, Counters, Job};
pub(super) use job::{JobsReader, JobsStep};
pub(super) use options::add_option_setters;
pub use options::{AddOptions, FetchOptions, JobFilter, QueueFilter, ScanOptions};
pub use replies::{Hello, HelloNode, Info, JobInfo, JobState, Page, Pause, QueueInfo, ServerTime};
pub(super) use resp::{DEFAULT_MAX_NESTING, Scanner, Stop};
pub use resp::{Frame, Framer, MAX_BULK_BYTES};
pub use value::{Reply, Value};
