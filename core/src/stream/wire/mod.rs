//! Stream frames to and from bytes, in both directions.
//!
//! ```
//! # use tickmq_core::{buffer::WriteQueue, bytes::{BufMut, BytesMut}, stream::wire::*};
//! let frame = ClientFrame::Credit { subscription: 0, credit: 10 };
//! let mut out = WriteQueue::default();
//! frame.encode(&mut out)?;
//!
//! let mut bytes = BytesMut::new();
//! bytes.put(out);
//! let whole = split_frame(&mut bytes, 1024)?.unwrap();
//! assert_eq!(ClientFrame::decode(whole)?, frame);
//! # Ok::<(), tickmq_core::Error>(())
//! ```

mod chunk;
mod code;
mod compression;
mod field;
mod frame;
mod publish;
mod request;

pub use chunk::{ChunkHeader, Entry, StoredChunk, SubEntry};
pub use code::Code;
pub use compression::Compression;
pub use field::{Challenge, Map};
pub use frame::{ClientFrame, ServerFrame, Tune, split_frame};
pub use publish::{Publish, PublishEntry, PublishingIds};
pub use request::{Broker, CommandVersion, Offset, Reply, Request, Response, StreamMetadata};
