//! The chunks that the application has yet to take.

use std::collections::VecDeque;

use crate::buffer::Backlog;
use crate::stream::wire::StoredChunk;

/// What a chunk costs besides its entries: its frame's header and its place in the queue.
pub(super) const OVERHEAD_BYTES: usize = 160;

#[derive(Debug, Default)]
pub(super) struct Inbox {
    /// Each with the first offset in it that is wanted.
    chunks: VecDeque<(StoredChunk, u64)>,
    data: Backlog,
}

impl Inbox {
    pub(super) fn chunks(&self) -> usize {
        self.chunks.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.data.bytes() + self.chunks.len() * OVERHEAD_BYTES
    }

    /// An empty inbox takes any chunk, or a large one could never be read.
    pub(super) fn would_pass(&self, max_bytes: usize, chunk: &StoredChunk) -> bool {
        !self.chunks.is_empty() && self.bytes() + chunk.data.len() + OVERHEAD_BYTES > max_bytes
    }

    /// Adds a chunk that ended `position` bytes into its connection.
    pub(super) fn push(&mut self, mut chunk: StoredChunk, first_wanted: u64, position: u64) {
        self.data.push(&mut chunk.data, position);
        self.chunks.push_back((chunk, first_wanted));
    }

    pub(super) fn pop(&mut self) -> Option<(StoredChunk, u64)> {
        self.chunks.pop_front().inspect(|(chunk, _)| self.data.release(chunk.data.len()))
    }
}
