//! The futures that give a send its outcome.

use std::ops::Range;
use std::pin::Pin;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};
use std::{fmt, vec};

use super::ledger::Failures;
use super::{Wakes, lock};
use crate::{Error, Result};

/// The outcome of one send: `Ok` once the broker has confirmed it, or an error with its
/// [`fate`](Error::fate). It always comes, at the send timeout if not before.
///
/// Dropping it does not stop the send. A failure that nobody saw is reported by the producer's
/// next `flush` or `close`.
pub struct Confirm {
    block: Arc<Block>,
    /// Its slot, and [`Self::HAS_WAITED`]. With two fields it moves in registers; a third would
    /// have every send copy it through memory, and stall on that.
    place: u16,
}

impl Confirm {
    const HAS_WAITED: u16 = 1 << 15;

    #[inline]
    pub(super) fn new(block: Arc<Block>, slot: usize) -> Self {
        Self { block, place: slot as u16 }
    }

    /// Whether the outcome is known, so that awaiting it will not wait.
    #[inline]
    pub fn is_settled(&self) -> bool {
        self.block.is_settled(self.slot().into())
    }

    #[inline]
    fn slot(&self) -> u16 {
        self.place & !Self::HAS_WAITED
    }

    /// Leaves a waker, unless the outcome came meanwhile.
    #[cold]
    fn wait(&mut self, waker: &Waker) -> Poll<()> {
        let wakers = &mut lock(&self.block.state).wakers;
        if self.is_settled() {
            return Poll::Ready(());
        }
        let is_mine = |(slot, _): &&mut (u16, Waker)| *slot == self.slot();
        let has_waited = self.place & Self::HAS_WAITED != 0;
        match has_waited.then(|| wakers.iter_mut().find(is_mine)).flatten() {
            Some((_, known)) => known.clone_from(waker),
            None => wakers.push((self.slot(), waker.clone())),
        }
        self.place |= Self::HAS_WAITED;
        Poll::Pending
    }
}

impl Future for Confirm {
    type Output = Result<()>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if !self.is_settled() {
            ready!(self.wait(cx.waker()));
        }
        let has_failures = self.block.has_failures.load(Relaxed);
        Poll::Ready(if has_failures { self.block.outcome(self.slot().into()) } else { Ok(()) })
    }
}

impl fmt::Debug for Confirm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Confirm").field("is_settled", &self.is_settled()).finish()
    }
}

/// The outcomes of several sends. Await it for all of them, or iterate for each one's [`Confirm`].
///
/// Awaiting waits for every outcome. Its error is the first failure, with the number that failed.
#[derive(Debug, Default)]
pub struct Confirms {
    pending: vec::IntoIter<Confirm>,
    failures: Failures,
}

impl From<Vec<Confirm>> for Confirms {
    fn from(confirms: Vec<Confirm>) -> Self {
        Self { pending: confirms.into_iter(), failures: Failures::default() }
    }
}

impl IntoIterator for Confirms {
    type Item = Confirm;
    type IntoIter = vec::IntoIter<Confirm>;

    fn into_iter(self) -> Self::IntoIter {
        self.pending
    }
}

impl Future for Confirms {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        // No failure counts as seen until all are, in case this future is dropped half-way.
        for confirm in self.pending.as_mut_slice().iter_mut().rev() {
            if !confirm.is_settled() {
                ready!(confirm.wait(cx.waker()));
            }
        }
        while let Some(mut confirm) = self.pending.next() {
            if let Poll::Ready(Err(error)) = Pin::new(&mut confirm).poll(cx) {
                self.failures.add(1, &error);
            }
        }
        Poll::Ready(std::mem::take(&mut self.failures).into_result())
    }
}

/// The outcome slots of consecutive sends, shared by their confirms.
#[derive(Debug)]
pub(super) struct Block {
    settled: [AtomicU64; Self::SLOTS / 64],
    has_failures: AtomicBool,
    state: Mutex<BlockState>,
    unreported: Arc<Mutex<Failures>>,
}

#[derive(Debug, Default)]
struct BlockState {
    wakers: Vec<(u16, Waker)>,
    /// Each with the round of reports that counts it.
    failures: Vec<(Range<usize>, Error, u64)>,
}

impl Block {
    pub(super) const SLOTS: usize = 1024;

    pub(super) fn new(unreported: Arc<Mutex<Failures>>) -> Self {
        let (settled, has_failures, state) = Default::default();
        Self { settled, has_failures, state, unreported }
    }

    pub(super) fn reset(&mut self) {
        self.settled = Default::default();
        *self.has_failures.get_mut() = false;
        lock(&self.state).failures.clear();
    }

    pub(super) fn settle(&self, slots: Range<usize>, outcome: &Result<()>, wakes: &mut Wakes) {
        let mut state = lock(&self.state);
        if let Err(error) = outcome {
            let round = lock(&self.unreported).add(slots.len() as u64, error);
            state.failures.push((slots.clone(), error.clone(), round));
            self.has_failures.store(true, Relaxed);
        }
        let words = self.settled[..slots.end.div_ceil(64)].iter().enumerate();
        for (word, bits) in words.skip(slots.start / 64) {
            let low = slots.start.saturating_sub(word * 64);
            let high = (slots.end - word * 64).min(64);
            bits.fetch_or((u64::MAX >> (64 - (high - low))) << low, Release);
        }
        let settled = state.wakers.extract_if(.., |(slot, _)| slots.contains(&usize::from(*slot)));
        settled.for_each(|(_, waker)| wakes.add(waker));
    }

    /// The number of slots before the first that has no outcome.
    pub(super) fn settled_prefix(&self) -> usize {
        let words = self.settled.iter().map(|word| word.load(Relaxed).trailing_ones() as usize);
        let open = words.enumerate().find(|&(_, ones)| ones < 64);
        open.map_or(Self::SLOTS, |(word, ones)| word * 64 + ones)
    }

    #[inline]
    fn is_settled(&self, slot: usize) -> bool {
        self.settled[slot / 64 % self.settled.len()].load(Acquire) >> (slot % 64) & 1 == 1
    }

    #[cold]
    fn outcome(&self, slot: usize) -> Result<()> {
        let state = lock(&self.state);
        let Some((_, error, round)) = state.failures.iter().find(|(s, ..)| s.contains(&slot))
        else {
            return Ok(());
        };
        lock(&self.unreported).note_seen(*round, error);
        Err(error.clone())
    }
}
