//! How far the application has got with one chunk.

use std::collections::BTreeMap;
use std::iter;
use std::ops::Range;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A mark for each message of a chunk, shared by its deliveries and the machine.
///
/// Deliveries write and the machine looks when it has a reason to, so `done` takes no lock.
#[derive(Debug)]
pub(crate) struct Progress {
    first_offset: u64,
    /// No more than the chunk has bits, since its count of messages is only the peer's word.
    marks: Box<[AtomicU8]>,
    /// The marks after those, which only a false count or extreme compression needs.
    rest: Mutex<Runs>,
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

/// The offsets at which the mark changes.
#[derive(Debug, Default)]
struct Runs(BTreeMap<u64, Mark>);

impl Progress {
    pub(crate) fn new(offsets: Range<u64>, stored_bytes: usize) -> Self {
        let marks = iter::repeat_with(|| AtomicU8::new(Mark::Unread as u8));
        let count = ((offsets.end - offsets.start) as usize).min(stored_bytes.saturating_mul(8));
        let marks = marks.take(count).collect();
        Self { first_offset: offsets.start, marks, rest: Mutex::default() }
    }

    /// The marks of `offsets` in order, each with the offset up to which it holds.
    pub(crate) fn runs(&self, mut offsets: Range<u64>) -> impl Iterator<Item = (Mark, u64)> {
        use Mark::{Done, Held, Passed, Revoked, Unread};
        iter::from_fn(move || {
            let offset = offsets.next()?;
            let (mark, end) = match self.mark(offset) {
                Some(mark) => {
                    ([Unread, Held, Done, Passed, Revoked][mark.load(Acquire) as usize], offset + 1)
                }
                None => self.rest().run_at(offset),
            };
            offsets.start = end.min(offsets.end);
            Some((mark, offsets.start))
        })
    }

    #[inline]
    pub(super) fn set(&self, offset: u64, mark: Mark) {
        match self.mark(offset) {
            Some(current) => current.store(mark as u8, Release),
            None => self.set_in_rest(offset, mark),
        }
    }

    /// Marks an unread message. Whoever loses the race for it gets `false`.
    #[inline]
    pub(crate) fn claim(&self, offset: u64, mark: Mark) -> bool {
        match self.mark(offset) {
            Some(current) => {
                current.compare_exchange(Mark::Unread as u8, mark as u8, AcqRel, Acquire).is_ok()
            }
            None => self.claim_in_rest(offset..offset + 1, mark),
        }
    }

    /// Marks those of `offsets` that are unread. Returns whether all were.
    pub(crate) fn claim_all(&self, offsets: Range<u64>, mark: Mark) -> bool {
        let rest = (self.first_offset + self.marks.len() as u64).max(offsets.start);
        let lost = (offsets.start..rest.min(offsets.end)).filter(|&at| !self.claim(at, mark));
        (lost.count() == 0) & self.claim_in_rest(rest..offsets.end, mark)
    }

    #[inline]
    fn mark(&self, offset: u64) -> Option<&AtomicU8> {
        self.marks.get(offset.wrapping_sub(self.first_offset) as usize)
    }

    #[cold]
    fn set_in_rest(&self, offset: u64, mark: Mark) {
        self.rest().fill(offset..offset + 1, mark);
    }

    #[cold]
    fn claim_in_rest(&self, mut offsets: Range<u64>, mark: Mark) -> bool {
        let (mut rest, mut were_unread) = (self.rest(), true);
        while !offsets.is_empty() {
            let (current, end) = rest.run_at(offsets.start);
            match current {
                Mark::Unread => rest.fill(offsets.start..end.min(offsets.end), mark),
                _ => were_unread = false,
            }
            offsets.start = end;
        }
        were_unread
    }

    fn rest(&self) -> MutexGuard<'_, Runs> {
        self.rest.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Runs {
    /// The mark at `offset`, and where another begins.
    fn run_at(&self, offset: u64) -> (Mark, u64) {
        let mark = self.0.range(..=offset).next_back().map_or(Mark::Unread, |(_, &mark)| mark);
        let later = self.0.range(offset..).find(|&(&start, _)| start > offset);
        (mark, later.map_or(u64::MAX, |(&start, _)| start))
    }

    /// Marks `offsets`, which lie within one run.
    fn fill(&mut self, offsets: Range<u64>, mark: Mark) {
        let (after, _) = self.run_at(offsets.end);
        for (start, mark) in [(offsets.start, mark), (offsets.end, after)] {
            self.0.remove(&start);
            if self.run_at(start).0 != mark {
                self.0.insert(start, mark);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_that_the_bytes_do_not_back_takes_no_memory() {
        let claimed = 0..u64::from(u32::MAX);
        let progress = Progress::new(claimed.clone(), 11);
        assert!(progress.claim_all(0..1 << 31, Mark::Passed));
        for offset in (1 << 31..).take(1000) {
            assert!(progress.claim(offset, Mark::Held));
            progress.set(offset, Mark::Done);
        }
        assert!(!progress.claim_all(claimed, Mark::Revoked));
        assert_eq!((progress.marks.len(), progress.rest().0.len()), (88, 4));
    }

    #[test]
    fn marks_mean_the_same_on_either_side_of_what_the_bytes_back() {
        let each = |progress: &Progress| {
            Vec::from_iter((5..45).map(|at| progress.runs(at..45).next().unwrap().0))
        };
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (backed, unbacked) =
                (Progress::new(5..45, 5), Progress::new(5..45, rng.usize(..3)));
            for _ in 0..30 {
                let (at, mark) = (rng.u64(5..42), [Mark::Held, Mark::Passed][rng.usize(..2)]);
                match rng.u8(..3) {
                    0 => assert_eq!(backed.claim(at, mark), unbacked.claim(at, mark)),
                    1 => assert_eq!(
                        backed.claim_all(at..at + 3, mark),
                        unbacked.claim_all(at..at + 3, mark)
                    ),
                    _ => [&backed, &unbacked].iter().for_each(|it| it.set(at, Mark::Done)),
                }
                assert_eq!(each(&backed), each(&unbacked), "seed {seed}");
            }
        }
    }
}
