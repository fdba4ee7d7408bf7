//! Up to which offset the application has marked every message as done.

use std::ops::Range;
use std::sync::Arc;

use crate::stream::delivery::{Mark, Progress};

#[derive(Debug, Default)]
pub(super) struct Tracker {
    /// The chunks that were taken, in order. Neighbours that can no longer change are merged.
    spans: Vec<Span>,
    spans_after_review: usize,
}

#[derive(Debug)]
struct Span {
    /// `None` once no mark in it can change, or matter.
    progress: Option<Arc<Progress>>,
    /// From the first message that is neither done nor passed.
    open: Range<u64>,
    last_done: Option<u64>,
}

impl Tracker {
    /// A tracker for which everything up to `done` is done.
    pub(super) fn starting_after(done: Option<u64>) -> Self {
        Self {
            spans: vec![Span { progress: None, open: 0..0, last_done: done }],
            spans_after_review: 1,
        }
    }

    pub(super) fn track(&mut self, offsets: Range<u64>, stored_bytes: usize) -> Arc<Progress> {
        if self.spans.len() > self.spans_after_review * 2 + 16 {
            self.review();
        }
        let progress = Arc::new(Progress::new(offsets.clone(), stored_bytes));
        self.spans.push(Span { progress: Some(progress.clone()), open: offsets, last_done: None });
        progress
    }

    /// Forgets the chunk that was tracked last, none of which was handed out.
    pub(super) fn forget_last(&mut self) {
        self.spans.pop_if(|span| span.progress.is_some());
    }

    /// The last offset that is done, along with all before it.
    pub(super) fn done_through(&mut self) -> Option<u64> {
        self.review();
        let whole = self.spans.iter().take_while(|span| span.open.is_empty()).count();
        self.spans.iter().take(whole + 1).filter_map(|span| span.last_done).next_back()
    }

    /// Whether the application still has chunks whose marks may change.
    pub(super) fn has_open_chunks(&self) -> bool {
        self.spans.iter().any(|span| span.progress.is_some())
    }

    /// Whether the application holds a message that it has yet to mark.
    pub(super) fn has_held_messages(&mut self) -> bool {
        self.review();
        self.open_chunks()
            .flat_map(|(progress, open)| progress.runs(open))
            .any(|(mark, _)| mark == Mark::Held)
    }

    /// Takes back every message that was not handed out.
    pub(super) fn revoke(&mut self) {
        self.open_chunks().for_each(|(progress, open)| _ = progress.claim_all(open, Mark::Revoked));
    }

    fn open_chunks(&self) -> impl Iterator<Item = (&Progress, Range<u64>)> {
        self.spans.iter().filter_map(|span| Some((span.progress.as_deref()?, span.open.clone())))
    }

    fn review(&mut self) {
        self.spans.iter_mut().for_each(Span::review);
        self.spans.dedup_by(|later, earlier| {
            let are_final = later.progress.is_none() && earlier.progress.is_none();
            if are_final && earlier.open.is_empty() {
                (earlier.open, earlier.last_done) =
                    (later.open.clone(), later.last_done.or(earlier.last_done));
            }
            are_final
        });
        self.spans_after_review = self.spans.len();
    }
}

impl Span {
    fn review(&mut self) {
        let Some(progress) = &mut self.progress else { return };
        // Asked before the marks are read, so that a last mark cannot slip in between.
        let is_abandoned = Arc::get_mut(progress).is_some();
        for (mark, end) in progress.runs(self.open.clone()) {
            match mark {
                Mark::Done => self.last_done = Some(end - 1),
                Mark::Passed => {}
                Mark::Unread | Mark::Held | Mark::Revoked => break,
            }
            self.open.start = end;
        }
        if is_abandoned || self.open.is_empty() {
            self.progress = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_offset_waits_for_the_earliest_message_and_skips_those_passed() {
        let mut tracker = Tracker::default();
        let (first, second) = (tracker.track(0..2, 1), tracker.track(5..8, 0));
        second.claim(5, Mark::Passed);
        second.claim(6, Mark::Done);
        second.claim(7, Mark::Passed);
        first.claim(1, Mark::Done);
        assert_eq!(tracker.done_through(), None);
        first.claim(0, Mark::Done);
        assert_eq!(tracker.done_through(), Some(6));
    }

    #[test]
    fn a_message_dropped_unmarked_holds_the_offset_back_at_no_cost_in_memory() {
        let mut tracker = Tracker::default();
        tracker.track(0..2, 1).claim(0, Mark::Done);
        for offset in 2..1000 {
            tracker.track(offset..offset + 1, 1).claim(offset, Mark::Done);
        }
        assert_eq!((tracker.done_through(), tracker.spans.len()), (Some(0), 1));
    }
}
