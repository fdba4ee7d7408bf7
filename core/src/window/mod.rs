//! The messages of one producer that have no outcome yet.
//!
//! Each is encoded once, into a log that serves the first write and any resend. The window bounds
//! them in count, bytes and time, and paces their batches.

mod log;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use self::log::Log;
use crate::buffer::WriteQueue;
use crate::time::Time;
use crate::{Error, Fate, Result, Statistics};

/// Where a protocol has no frame for it, this long without a confirm makes a producer "blocked".
pub const BLOCKED_AFTER: Duration = Duration::from_secs(2);

/// With this many batches unanswered, a small one waits for the next confirm.
const MAX_SMALL_BATCHES: usize = 4;
const FULL_BATCH_BYTES: u64 = 128 << 10;
/// Marks an entry of `Window::ends` whose message has its outcome.
const SETTLED: u64 = 1 << 63;

/// The bounds on a producer's unconfirmed messages.
///
/// ```
/// # use tickmq_core::SendLimits;
/// let one_at_a_time = SendLimits { max_messages: 1, ..SendLimits::default() };
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SendLimits {
    /// A send waits while this many messages are unconfirmed. 10,000 by default.
    pub max_messages: usize,
    /// A send waits while this many bytes are unconfirmed. 8 MiB by default.
    pub max_bytes: usize,
    /// How long a send may wait for room, and then for its confirm. 30 s by default.
    pub timeout: Duration,
}

impl SendLimits {
    /// Fails if no message could ever be sent.
    pub fn validate(&self) -> Result<()> {
        if self.max_messages == 0 || self.max_bytes == 0 || self.timeout.is_zero() {
            return Err(Error::invalid("every send limit must be above zero"));
        }
        Ok(())
    }
}

impl Default for SendLimits {
    fn default() -> Self {
        Self { max_messages: 10_000, max_bytes: 8 << 20, timeout: Duration::from_secs(30) }
    }
}

/// The number of a send among those of its producer, from 0. It is not an id on the wire.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub u64);

/// Consecutive tickets.
pub type Tickets = Range<Ticket>;

/// The one outcome of some consecutive sends.
#[derive(Debug, Clone)]
pub struct Settled {
    /// The sends.
    pub tickets: Tickets,
    /// Confirmed, or an error with its [`Fate`].
    pub outcome: Result<()>,
}

/// Consecutive messages to write together.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Run {
    /// The messages.
    pub tickets: Tickets,
    /// How many they are.
    pub count: usize,
    /// Their size as they were pushed.
    pub bytes: usize,
}

/// The unconfirmed messages of one producer, oldest first.
#[derive(Debug)]
pub struct Window {
    limits: SendLimits,
    log: Log,
    /// Where each message from `front` on ends in the log.
    ends: VecDeque<u64>,
    front: u64,
    front_position: u64,
    next_to_send: u64,
    next_to_send_position: u64,
    /// No message from here on has ever been written.
    never_sent: u64,
    /// The ticket after each batch whose last message has no outcome.
    batches: VecDeque<u64>,
    /// Every ticket below the second value was pushed by the time of the first.
    ages: VecDeque<(Time, u64)>,
    next_sweep: Option<Time>,
    confirmed: u64,
    failed: u64,
    resent: u64,
}

impl Window {
    /// An empty window.
    pub fn new(limits: SendLimits) -> Self {
        Self {
            limits,
            log: Log::default(),
            ends: VecDeque::new(),
            front: 0,
            front_position: 0,
            next_to_send: 0,
            next_to_send_position: 0,
            never_sent: 0,
            batches: VecDeque::new(),
            ages: VecDeque::new(),
            next_sweep: None,
            confirmed: 0,
            failed: 0,
            resent: 0,
        }
    }

    /// Its bounds.
    pub fn limits(&self) -> &SendLimits {
        &self.limits
    }

    /// From the oldest message without an outcome to the next that will be pushed.
    #[inline]
    pub fn tickets(&self) -> Tickets {
        Ticket(self.front)..Ticket(self.end())
    }

    /// Whether every message has its outcome.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// Those of `tickets` that are in the window and have no outcome.
    pub fn unsettled(&self, tickets: Tickets) -> impl DoubleEndedIterator<Item = Ticket> {
        (tickets.start.0.max(self.front)..tickets.end.0.min(self.end()))
            .filter(|&ticket| !is_settled(&self.ends[self.index(ticket)]))
            .map(Ticket)
    }

    /// Whether one more message may be pushed. It may take the bytes past their bound.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.ends.len() < self.limits.max_messages && self.bytes() < self.limits.max_bytes as u64
    }

    /// Adds the message that `encode` appends. Afterwards see to [`Window::start_clock`].
    #[inline]
    pub fn push(&mut self, encode: impl FnOnce(&mut WriteQueue)) -> Ticket {
        let ticket = Ticket(self.end());
        encode(self.log.tail());
        self.ends.push_back(self.log.end());
        ticket
    }

    /// Whether a sweep has just become due, because no clock was running for the messages.
    ///
    /// Sweeps tell the age of messages, so that no send has to read a clock.
    #[inline]
    pub fn start_clock(&mut self) -> bool {
        let was_stopped = self.next_sweep.is_none();
        self.next_sweep.get_or_insert(Time::ZERO);
        was_stopped
    }

    /// Whether to write now: there are unsent messages, and waiting would not be worth it.
    #[inline]
    pub fn is_batch_due(&self) -> bool {
        self.next_to_send < self.end()
            && (self.batches.len() < MAX_SMALL_BATCHES
                || self.log.end() - self.next_to_send_position >= FULL_BATCH_BYTES
                || !self.has_room() && self.is_much_unsent())
    }

    /// A full window that wrote what each confirm made room for would make a write for each.
    fn is_much_unsent(&self) -> bool {
        self.end() - self.next_to_send >= self.ends.len() as u64 / 16
    }

    /// The next message to be written, or pushed if none waits.
    pub fn next_to_send(&self) -> Ticket {
        Ticket(self.next_to_send)
    }

    /// Passes over messages that need no resend, and returns where the next run will start.
    pub fn skip_settled(&mut self) -> Ticket {
        let skipped = self.ends_from(self.next_to_send).take_while(is_settled).count();
        self.set_next_to_send(self.next_to_send + skipped as u64);
        self.next_to_send()
    }

    /// Takes the next unsent messages that fit the bounds, and always at least one.
    ///
    /// Pass the run to [`Window::write`], and follow the last with [`Window::end_batch`].
    pub fn next_run(&mut self, max_count: usize, max_bytes: usize) -> Option<Run> {
        self.skip_settled();
        let (first, start) = (self.next_to_send, self.next_to_send_position);
        self.ends_from(first).next()?;
        // A settled entry looks enormous, so the run also stops at one.
        let limit = start.saturating_add(max_bytes as u64).min(SETTLED - 1);
        let count =
            self.ends_from(first).take(max_count).take_while(|&e| e <= limit).count().max(1);
        let end = first + count as u64;
        self.set_next_to_send(end);
        self.resent += end.min(self.never_sent).saturating_sub(first);
        self.never_sent = self.never_sent.max(end);
        let bytes = (self.next_to_send_position - start) as usize;
        Some(Run { tickets: Ticket(first)..Ticket(end), count, bytes })
    }

    /// Appends the bytes of `tickets`, which must be in the window.
    pub fn write(&mut self, tickets: Tickets, out: &mut WriteQueue) {
        self.log.copy(self.position(tickets.start.0)..self.position(tickets.end.0), out);
    }

    /// Notes that the runs taken since the last call went out together.
    pub fn end_batch(&mut self) {
        if self.batches.back().map_or(self.front, |&last| last) < self.next_to_send {
            self.batches.push_back(self.next_to_send);
        }
    }

    /// Makes every message without an outcome unsent again, for a new connection.
    pub fn rewind(&mut self) {
        self.set_next_to_send(self.front);
        self.batches.clear();
    }

    /// Gives `outcome` to those of `tickets` that have none, and reports them.
    pub fn settle(
        &mut self,
        tickets: Tickets,
        outcome: &Result<()>,
        mut report: impl FnMut(Settled),
    ) {
        let (mut next, end) = (tickets.start.0, tickets.end.0.min(self.end()));
        loop {
            next = next.max(self.front);
            if next >= end {
                return;
            }
            let candidates = self.ends_from(next).take((end - next) as usize);
            let count = candidates.take_while(|end| !is_settled(end)).count() as u64;
            if count > 0 {
                *if outcome.is_ok() { &mut self.confirmed } else { &mut self.failed } += count;
                self.mark_settled(next..next + count);
                let tickets = Ticket(next)..Ticket(next + count);
                report(Settled { tickets, outcome: outcome.clone() });
            }
            next += count + 1;
        }
    }

    /// Fails every message below `end`, as not sent or, if it ever was, as outcome unknown.
    pub fn abandon(&mut self, end: Ticket, cause: &Error, mut report: impl FnMut(Settled)) {
        let unsent = Ticket(self.never_sent).min(end);
        let fail = |fate| Err(cause.clone().with_fate(fate));
        self.settle(Ticket(0)..unsent, &fail(Fate::Unknown), &mut report);
        self.settle(unsent..end, &fail(Fate::NotSent), &mut report);
    }

    /// When to call [`Window::sweep`].
    pub fn next_sweep(&self) -> Option<Time> {
        self.next_sweep
    }

    /// Ages the messages. Those below the returned ticket are overdue: abandon them.
    pub fn sweep(&mut self, now: Time) -> Option<Ticket> {
        let pushed_since = self.ages.back().is_none_or(|&(_, end)| end < self.end());
        self.ages.retain(|&(_, end)| end > self.front);
        if !pushed_since && self.is_empty() {
            self.next_sweep = None;
            self.log.release_memory();
            return None;
        }
        if pushed_since {
            self.ages.push_back((now, self.end()));
        }
        let period =
            (self.limits.timeout / 8).clamp(Duration::from_millis(1), Duration::from_secs(1));
        self.next_sweep = Some(now + period);
        let overdue =
            self.ages.iter().take_while(|&&(since, _)| now - since >= self.limits.timeout);
        overdue.last().map(|&(_, end)| Ticket(end))
    }

    /// How long the oldest message has waited, at least.
    pub fn oldest_age(&self, now: Time) -> Duration {
        let oldest = self.ages.iter().find(|&&(_, end)| end > self.front);
        oldest.map_or(Duration::ZERO, |&(since, _)| now - since)
    }

    /// Adds this window's counts to `total`.
    pub fn add_to(&self, total: &mut Statistics) {
        total.confirmed += self.confirmed;
        total.failed += self.failed;
        total.resent += self.resent;
        total.unconfirmed += self.end() - self.confirmed - self.failed;
        total.unconfirmed_bytes += self.bytes();
    }

    fn mark_settled(&mut self, tickets: Range<u64>) {
        let (start, end) = (self.index(tickets.start), self.index(tickets.end));
        if start > 0 {
            self.batches.retain(|&end| !tickets.contains(&(end - 1)));
            return self.ends.range_mut(start..end).for_each(|end| *end |= SETTLED);
        }
        let count = end + self.ends_from(tickets.end).take_while(is_settled).count();
        let front = self.front + count as u64;
        self.set_next_to_send(self.next_to_send.max(front));
        self.front_position = self.position(front);
        self.front = front;
        self.ends.drain(..count);
        self.log.release(self.front_position);
        self.batches.drain(..self.batches.partition_point(|&end| end <= front));
    }

    fn set_next_to_send(&mut self, ticket: u64) {
        (self.next_to_send, self.next_to_send_position) = (ticket, self.position(ticket));
    }

    /// Where the message `ticket` starts in the log.
    fn position(&self, ticket: u64) -> u64 {
        let previous = self.index(ticket).checked_sub(1);
        previous.map_or(self.front_position, |previous| self.ends[previous] & !SETTLED)
    }

    fn ends_from(&self, ticket: u64) -> impl Iterator<Item = u64> {
        self.ends.range(self.index(ticket)..).copied()
    }

    fn index(&self, ticket: u64) -> usize {
        (ticket - self.front) as usize
    }

    #[inline]
    fn end(&self) -> u64 {
        self.front + self.ends.len() as u64
    }

    #[inline]
    fn bytes(&self) -> u64 {
        self.log.end() - self.front_position
    }
}

fn is_settled(end: &u64) -> bool {
    end & SETTLED != 0
}
