//! One producer's record of which sends have their outcome.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use super::backlog::Backlog;
use super::confirm::Block;
use super::{Budget, Confirm, Line, Waiters, Wakes, lock};
use crate::window::{Settled, Ticket};
use crate::{Error, Result, SendLimits};

const SLOTS: u64 = Block::SLOTS as u64;

#[derive(Debug, Default)]
pub(super) struct Ledger {
    /// From the block of the oldest send without an outcome.
    blocks: VecDeque<Arc<Block>>,
    first_ticket: u64,
    next_ticket: u64,
    settled: u64,
    max_messages: u64,
    /// How many sends the window held when it last had no room, while they stay of about that size.
    full_at: Option<u64>,
    spare: Option<Arc<Block>>,
    unreported: Arc<Mutex<Failures>>,
    /// The latest failure that a flush reported, with the number of such reports.
    report: Option<(Error, u64)>,
    /// Sends that wait for room.
    pub(super) senders: Line,
    /// By the ticket after the last send that each waits for.
    pub(super) flushes: BTreeMap<Ticket, Waiters>,
    pub(super) budget: Budget,
    pub(super) backlog: Backlog,
    pub(super) is_dropped: bool,
}

impl Ledger {
    pub(super) fn new(limits: &SendLimits) -> Self {
        Self { max_messages: limits.max_messages as u64, ..Self::default() }
    }

    /// The confirm of the next send. Tickets come in order and without gaps.
    #[inline]
    pub(super) fn issue(&mut self, ticket: Ticket) -> Confirm {
        debug_assert_eq!(ticket.0, self.next_ticket);
        self.next_ticket += 1;
        let slot = (ticket.0 % SLOTS) as usize;
        let block = match self.blocks.back() {
            Some(block) if slot > 0 => block.clone(),
            _ => self.start_block(),
        };
        Confirm::new(block, slot)
    }

    /// A confirm that has already failed.
    pub(super) fn refuse(&self, error: Error) -> Confirm {
        let block = Block::new(self.unreported.clone());
        block.settle(0..1, &Err(error), &mut Wakes::default());
        Confirm::new(Arc::new(block), 0)
    }

    pub(super) fn settle(&mut self, Settled { tickets, outcome }: Settled, wakes: &mut Wakes) {
        let (mut next, end) = (tickets.start.0, tickets.end.0);
        self.settled += end - next;
        while next < end {
            let (slot, count) = (next % SLOTS, (end - next).min(SLOTS - next % SLOTS));
            let block = &self.blocks[((next - self.first_ticket) / SLOTS) as usize];
            block.settle(slot as usize..(slot + count) as usize, &outcome, wakes);
            next += count;
        }
        while let Some(full) = self.blocks.pop_front_if(|it| it.settled_prefix() == Block::SLOTS) {
            self.spare = Some(full);
            self.first_ticket += SLOTS;
        }
        let (settled_end, awaited) = (self.settled_end(), self.awaited());
        self.full_at.take_if(|&mut full_at| awaited == 0 || awaited > 2 * full_at);
        while let Some(flushes) = self.flushes.first_entry().filter(|it| *it.key() <= settled_end) {
            flushes.remove().notify(wakes);
        }
        self.senders.call((tickets.end.0 - tickets.start.0) as usize, wakes);
        if settled_end == self.next_ticket() {
            self.backlog.stop_pacing();
        }
    }

    pub(super) fn next_ticket(&self) -> Ticket {
        Ticket(self.next_ticket)
    }

    /// The number of sends without an outcome.
    pub(super) fn awaited(&self) -> u64 {
        self.next_ticket - self.settled
    }

    pub(super) fn note_full_window(&mut self) {
        self.full_at = Some(self.awaited());
        self.backlog.note_full_window();
    }

    /// Whether over half of the window is free, whichever of its limits counts.
    pub(super) fn has_much_room(&self) -> bool {
        self.awaited() < self.full_at.unwrap_or(self.max_messages) / 2
    }

    pub(super) fn is_settled_below(&self, end: Ticket) -> bool {
        self.settled_end() >= end
    }

    /// Whether no handle and no open send is left.
    pub(super) fn is_done(&self) -> bool {
        self.is_dropped && self.is_settled_below(self.next_ticket())
    }

    /// The failures since the last call that no confirm has shown to the application.
    pub(super) fn take_failures(&self) -> Failures {
        Failures::take(&self.unreported)
    }

    /// How many flushes have failed.
    pub(super) fn reports(&self) -> u64 {
        self.report.as_ref().map_or(0, |&(_, count)| count)
    }

    /// The result of a flush that began after `earlier_reports`. What another flush has reported
    /// since then may be about this one's sends, so it fails too.
    pub(super) fn report(&mut self, earlier_reports: u64) -> Result<()> {
        if let Err(error) = self.take_failures().into_result() {
            self.report = Some((error, self.reports() + 1));
        }
        let latest = self.report.as_ref().filter(|&&(_, count)| count > earlier_reports);
        latest.map_or(Ok(()), |(error, _)| Err(error.clone()))
    }

    /// The oldest send without an outcome, or the next.
    fn settled_end(&self) -> Ticket {
        let prefix = self.blocks.front().map_or(0, |block| block.settled_prefix());
        Ticket(self.first_ticket + prefix as u64)
    }

    #[cold]
    fn start_block(&mut self) -> Arc<Block> {
        let reused = self.spare.take().and_then(|mut block| {
            Arc::get_mut(&mut block)?.reset();
            Some(block)
        });
        let block = reused.unwrap_or_else(|| Arc::new(Block::new(self.unreported.clone())));
        self.blocks.push_back(block.clone());
        block
    }
}

/// The unreported failures of producers that were dropped, for the client's `close`.
#[derive(Debug, Default)]
pub(super) struct Orphans {
    /// Those that a confirm, which is still held, may yet show.
    watched: Vec<Arc<Mutex<Failures>>>,
    unwatched: Failures,
}

impl Orphans {
    pub(super) fn adopt(&mut self, Ledger { unreported, blocks, spare, .. }: Ledger) {
        drop((blocks, spare));
        if !lock(&unreported).causes.is_empty() {
            self.watched.push(unreported);
            for failures in self.watched.extract_if(.., |it| Arc::strong_count(it) == 1) {
                self.unwatched.absorb(Failures::take(&failures));
            }
        }
    }

    pub(super) fn take_failures(&mut self) -> Failures {
        let Self { watched, mut unwatched } = std::mem::take(self);
        watched.iter().for_each(|failures| unwatched.absorb(Failures::take(failures)));
        unwatched
    }
}

/// A count of failed sends, by cause.
#[derive(Debug, Default)]
pub(super) struct Failures {
    /// Oldest first. The last stands for all further causes too, which bounds the list.
    causes: Vec<(Error, u64)>,
    /// Tells these failures from those that an earlier flush has reported.
    round: u64,
}

impl Failures {
    const MAX_CAUSES: usize = 16;

    /// Counts failed sends, and returns the round that counts them.
    pub(super) fn add(&mut self, count: u64, error: &Error) -> u64 {
        match self.place_of(error) {
            Some(at) => self.causes[at].1 += count,
            None => self.causes.push((error.clone(), count)),
        }
        self.round
    }

    pub(super) fn note_seen(&mut self, round: u64, error: &Error) {
        if let Some(at) = self.place_of(error).filter(|_| round == self.round) {
            self.causes[at].1 = self.causes[at].1.saturating_sub(1);
        }
    }

    pub(super) fn absorb(&mut self, other: Self) {
        other.causes.iter().for_each(|(error, count)| _ = self.add(*count, error));
    }

    pub(super) fn into_result(self) -> Result<()> {
        let total = self.causes.iter().map(|(_, count)| count).sum();
        let first = self.causes.into_iter().find(|&(_, count)| count > 0);
        first.map_or(Ok(()), |(error, _)| Err(error.with_failed_sends(total)))
    }

    /// Starts a new round.
    fn take(shared: &Mutex<Self>) -> Self {
        let mut failures = lock(shared);
        let next = Self { round: failures.round + 1, ..Self::default() };
        std::mem::replace(&mut failures, next)
    }

    fn place_of(&self, error: &Error) -> Option<usize> {
        let class = |error: &Error| (error.kind(), error.fate());
        let same = self.causes.iter().position(|(known, _)| class(known) == class(error));
        same.or((self.causes.len() == Self::MAX_CAUSES).then_some(Self::MAX_CAUSES - 1))
    }
}
