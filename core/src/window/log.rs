//! An append-only run of bytes, addressed by position and released from the front.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;

use crate::buffer::WriteQueue;

#[derive(Debug, Default)]
pub(super) struct Log {
    /// Each segment with the position of its end.
    sealed: VecDeque<(Bytes, u64)>,
    sealed_end: u64,
    tail: WriteQueue,
}

impl Log {
    #[inline]
    pub(super) fn tail(&mut self) -> &mut WriteQueue {
        &mut self.tail
    }

    #[inline]
    pub(super) fn end(&self) -> u64 {
        self.sealed_end + self.tail.len() as u64
    }

    /// Appends the bytes at `range` to `out`, by reference where they are large.
    pub(super) fn copy(&mut self, mut range: Range<u64>, out: &mut WriteQueue) {
        self.seal_through(range.end);
        let first = self.sealed.partition_point(|&(_, end)| end <= range.start);
        for (segment, end) in self.sealed.range(first..) {
            if range.is_empty() {
                break;
            }
            let (start, stop) = (end - segment.len() as u64, range.end.min(*end));
            out.put_shared(segment.slice((range.start - start) as usize..(stop - start) as usize));
            range.start = stop;
        }
    }

    /// Drops the segments that end at or before `position`.
    pub(super) fn release(&mut self, position: u64) {
        self.seal_through(position);
        // A binary search would miss the cache at each step, for the sake of a few segments.
        let released = self.sealed.iter().take_while(|&&(_, end)| end <= position).count();
        self.sealed.drain(..released);
    }

    /// Gives the pooled segments of an empty log back to the allocator.
    pub(super) fn release_memory(&mut self) {
        *self = Self { sealed_end: self.end(), ..Self::default() };
    }

    fn seal_through(&mut self, position: u64) {
        while self.sealed_end < position
            && let Some(segment) = self.tail.pop_segment()
        {
            self.sealed_end += segment.len() as u64;
            self.sealed.push_back((segment, self.sealed_end));
        }
    }
}
