//! The chunks that the application has yet to take.

use std::collections::VecDeque;

use bytes::Bytes;

use crate::stream::wire::StoredChunk;

/// What a chunk costs besides its entries: its frame's header and its place in the queue.
pub(super) const OVERHEAD_BYTES: usize = 160;
/// With more than this waiting, the application is falling behind.
const BACKLOG_CHUNKS: usize = 4;

#[derive(Debug, Default)]
pub(super) struct Inbox {
    /// Each with the first offset in it that is wanted.
    chunks: VecDeque<(StoredChunk, u64)>,
    bytes: usize,
}

impl Inbox {
    pub(super) fn chunks(&self) -> usize {
        self.chunks.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// An empty inbox takes any chunk, or a large one could never be read.
    pub(super) fn would_pass(&self, max_bytes: usize, chunk: &StoredChunk) -> bool {
        !self.chunks.is_empty() && self.bytes + cost(chunk) > max_bytes
    }

    pub(super) fn push(
        &mut self,
        mut chunk: StoredChunk,
        first_wanted: u64,
        is_shared: impl FnOnce() -> bool,
    ) {
        // A chunk keeps its whole read buffer alive, and other consumers' traffic fills most of that.
        if self.chunks.len() >= BACKLOG_CHUNKS && is_shared() {
            chunk.data = Bytes::copy_from_slice(&chunk.data);
        }
        self.bytes += cost(&chunk);
        self.chunks.push_back((chunk, first_wanted));
    }

    pub(super) fn pop(&mut self) -> Option<(StoredChunk, u64)> {
        self.chunks.pop_front().inspect(|(chunk, _)| self.bytes -= cost(chunk))
    }
}

fn cost(chunk: &StoredChunk) -> usize {
    chunk.data.len() + OVERHEAD_BYTES
}
