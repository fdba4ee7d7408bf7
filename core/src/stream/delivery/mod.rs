//! Received messages, read in place from the chunk that they came in.

mod chunk;
mod progress;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

pub use self::chunk::{BadMessage, Chunk};
pub(super) use self::progress::{Mark, Progress};
use super::Filter;
use super::message::{Layout, MessageView, Nesting, Timestamp};

/// One received message. Cloning it copies nothing.
///
/// It points into the buffer that its chunk was read into, and keeps all of that alive. Call
/// [`detach`](Self::detach) on one that you keep for long.
#[derive(Clone)]
pub struct Delivery {
    source: Arc<Source>,
    offset: u64,
    // These widths leave no padding. See `BodyKind`.
    start: usize,
    len: u32,
    layout: Layout,
}

/// Bytes that messages lie in: a chunk, an inflated batch, or a copy of one message.
#[derive(Debug)]
struct Source {
    bytes: Bytes,
    timestamp: Timestamp,
    reading: Arc<Reading>,
    progress: Option<Arc<Progress>>,
}

/// How one consumer reads its chunks.
#[derive(Debug)]
pub(crate) struct Reading {
    pub(super) stream: String,
    pub(super) filter: Option<Filter>,
    pub(super) is_raw: bool,
    pub(super) max_inflated_bytes: usize,
    pub(super) nesting: Nesting,
}

impl Delivery {
    /// The payload.
    #[inline]
    pub fn body(&self) -> &[u8] {
        &self.source.bytes[self.body_range()]
    }

    /// The payload as `Bytes`, without a copy.
    pub fn body_bytes(&self) -> Bytes {
        self.source.bytes.slice(self.body_range())
    }

    /// The whole message, with its properties and other sections, each decoded when asked for.
    #[inline]
    pub fn message(&self) -> MessageView<'_> {
        MessageView::new(self.encoded(), self.layout).within(self.source.reading.nesting)
    }

    /// Its position in the stream. Offsets rise, with gaps.
    #[inline]
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// When the broker wrote its chunk.
    pub fn timestamp(&self) -> Timestamp {
        self.source.timestamp
    }

    /// The stream, or the partition of a super stream, that it came from.
    pub fn stream(&self) -> &str {
        &self.source.reading.stream
    }

    /// Marks it as processed, in any order and on any thread.
    ///
    /// A named consumer stores an offset only when that message and all before it are marked. So
    /// one that is dropped unmarked comes again, with all after it, when the consumer restarts.
    #[inline]
    pub fn done(&self) {
        if let Some(progress) = &self.source.progress {
            progress.set(self.offset, Mark::Done);
        }
    }

    /// The same delivery with its own copy of the bytes.
    #[must_use]
    pub fn detach(self) -> Self {
        let source = self.source.with_bytes(Bytes::copy_from_slice(self.encoded()));
        Self { source, start: 0, ..self }
    }

    /// Rebuilds what an outlined call returned. If that were returned as it is, the deliveries of
    /// the inlined path beside it would go through memory too, at a third of their cost.
    #[inline(always)]
    pub(super) fn in_registers(self) -> Self {
        let Self { source, offset, start, len, layout } = self;
        Self { source, offset, start, len, layout }
    }

    #[inline]
    fn encoded(&self) -> &[u8] {
        &self.source.bytes[self.start..self.start + self.len as usize]
    }

    #[inline]
    fn body_range(&self) -> Range<usize> {
        let (start, body) = (self.start, self.layout.body_range());
        start + body.start..start + body.end
    }
}

impl Source {
    fn with_bytes(&self, bytes: Bytes) -> Arc<Self> {
        let (reading, progress) = (self.reading.clone(), self.progress.clone());
        Arc::new(Self { bytes, timestamp: self.timestamp, reading, progress })
    }
}

impl fmt::Debug for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Delivery")
            .field("stream", &self.stream())
            .field("offset", &self.offset)
            .field("body_len", &self.body().len())
            .finish_non_exhaustive()
    }
}
