//! How far the application has got with one chunk.

use std::iter;
use std::ops::Range;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

/// A mark for each message of a chunk, shared by its deliveries and the machine.
///
/// Deliveries write and the machine looks when it has a reason to, so `done` takes no lock.
#[derive(Debug)]
pub(crate) struct Progress {
    first_offset: u64,
    marks: Box<[AtomicU8]>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mark {
    Unread,
    /// Handed to the application.
    Held,
    Done,
    /// Filtered out, or reported as bad. It holds no later message back, and is not done either.
    Passed,
    /// Taken back before it was handed out, because another consumer takes over.
    Revoked,
}

impl Progress {
    pub(crate) fn new(offsets: Range<u64>) -> Self {
        let marks = iter::repeat_with(|| AtomicU8::new(Mark::Unread as u8));
        let count = (offsets.end - offsets.start) as usize;
        Self { first_offset: offsets.start, marks: marks.take(count).collect() }
    }

    pub(crate) fn is(&self, offset: u64, mark: Mark) -> bool {
        self.mark(offset).is_some_and(|current| current.load(Acquire) == mark as u8)
    }

    #[inline]
    pub(super) fn set(&self, offset: u64, mark: Mark) {
        if let Some(current) = self.mark(offset) {
            current.store(mark as u8, Release);
        }
    }

    /// Marks an unread message. Whoever loses the race for it gets `false`.
    #[inline]
    pub(crate) fn claim(&self, offset: u64, mark: Mark) -> bool {
        self.mark(offset).is_some_and(|current| {
            current.compare_exchange(Mark::Unread as u8, mark as u8, AcqRel, Acquire).is_ok()
        })
    }

    #[inline]
    fn mark(&self, offset: u64) -> Option<&AtomicU8> {
        self.marks.get(offset.wrapping_sub(self.first_offset) as usize)
    }
}
