//! One consumer's messages, and how its `max_in_flight` is shared among its connections.

use std::time::Duration;

use super::context::{Chore, Context, Timer};
use super::feed::{Feed, Progress, Turn};
use super::held::Entry;
use super::throttle::Throttle;
use super::{ConsumerStatistics, Deliveries, Event, Receipt, Verdict};
use crate::machine::{ConnId, ConsumerId};
use crate::nsq::ConsumerOptions;
use crate::nsq::config::millis;
use crate::nsq::wire::{Command, Envelope, Messages};
use crate::time::Time;
use crate::{Error, Result, Settlement};

/// An idle turn lasts this many ticks, since the first may come just after the slot did.
const TICKS_PER_IDLE_TURN: u32 = 2;
const MIN_TURN_TICK: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub(super) struct Flow {
    id: ConsumerId,
    pub(super) options: ConsumerOptions,
    /// While slots are too few, those in front have them and the others queue.
    feeds: Vec<Feed>,
    /// Connections that are being left.
    draining: Vec<Feed>,
    throttle: Throttle,
    /// The slots that the application has shown that it can work through in time.
    manageable: usize,
    unread_messages: usize,
    unread_bytes: usize,
    is_backlogged: bool,
    /// A connection is below its share until messages held elsewhere are settled.
    is_short: bool,
    is_taking_turns: bool,
    progress: Progress,
    stale_below: u64,
    counts: ConsumerStatistics,
}

impl Flow {
    pub(super) fn new(id: ConsumerId, options: ConsumerOptions) -> Self {
        Self {
            id,
            options,
            feeds: Vec::new(),
            draining: Vec::new(),
            throttle: Throttle::Open,
            manageable: usize::MAX,
            unread_messages: 0,
            unread_bytes: 0,
            is_backlogged: false,
            is_short: false,
            is_taking_turns: false,
            progress: Progress::default(),
            stale_below: 0,
            counts: ConsumerStatistics::default(),
        }
    }

    pub(super) fn add(&mut self, cx: &mut Context, feed: Feed) {
        self.feeds.push(feed);
        self.rebalance(cx);
    }

    /// Forgets a connection. Its messages stay with nsqd until their timeout.
    pub(super) fn remove(&mut self, cx: &mut Context, conn: ConnId) -> Option<Feed> {
        let feed = take(&mut self.feeds, conn).or_else(|| take(&mut self.draining, conn))?;
        feed.cancel_timers(cx);
        self.rebalance(cx);
        Some(feed)
    }

    /// Retires a connection that is subscribed, and drops one that is not yet.
    pub(super) fn leave(&mut self, cx: &mut Context, now: Time, conn: ConnId) {
        let Some(mut feed) = take(&mut self.feeds, conn) else { return cx.hang_up(conn) };
        feed.retire(cx, now);
        self.draining.push(feed);
    }

    /// Waits no longer for the application to settle the messages of retired connections.
    pub(super) fn drain_all(&mut self, cx: &mut Context, now: Time) {
        self.draining.iter_mut().for_each(|feed| feed.start_drain(cx, now));
    }

    pub(super) fn draining(&mut self, conn: ConnId) -> Option<&mut Feed> {
        find(&mut self.draining, conn)
    }

    pub(super) fn any_draining(&self) -> Option<ConnId> {
        self.draining.first().map(|feed| feed.conn)
    }

    pub(super) fn on_messages(
        &mut self,
        cx: &mut Context,
        now: Time,
        conn: ConnId,
        messages: Messages,
    ) {
        let Some(feed) = find(&mut self.feeds, conn) else {
            if let Some(feed) = self.draining(conn) {
                messages.envelopes().for_each(|envelope| feed.give_back(cx, envelope.id));
            }
            return;
        };
        let first = self.counts.delivered;
        for (serial, envelope) in (first..).zip(messages.envelopes()) {
            feed.held.push(serial, envelope, now);
        }
        feed.note_read(cx, now, messages.len());
        feed.start_touching(cx, now, self.progress);
        // RDY 0 should have stopped nsqd well before this. Pausing also holds up heartbeats.
        if self.unread_bytes / 3 > self.options.max_unread_bytes && !feed.is_paused {
            feed.is_paused = true;
            cx.set_listening(now, conn, false);
        }
        self.counts.delivered += messages.len() as u64;
        cx.totals.delivered += messages.len() as u64;
        let next = Receipt { consumer: self.id, conn, serial: first };
        let deliveries = Deliveries { messages, next, nsqd: feed.nsqd.clone() };
        self.hand_over(cx, Ok(deliveries));
    }

    /// Leaves a message that cannot be read to another consumer, or to a higher limit.
    pub(super) fn on_oversized(
        &mut self,
        cx: &mut Context,
        conn: ConnId,
        envelope: Envelope,
        error: Error,
    ) {
        if let Some(feed) = self.draining(conn) {
            return feed.give_back(cx, envelope.id);
        }
        let delay_ms = millis(self.options.requeue_delay_after(envelope.attempts)) as u64;
        cx.send(conn, &Command::Req { id: envelope.id, delay_ms });
        self.hand_over(cx, Err(error));
    }

    pub(super) fn note_late(&mut self) {
        self.counts.late += 1;
    }

    pub(super) fn note_taken(&mut self, cx: &mut Context, taken: &Result<Deliveries>) {
        let (messages, bytes) = weigh(taken);
        self.unread_messages = self.unread_messages.saturating_sub(messages);
        self.unread_bytes = self.unread_bytes.saturating_sub(bytes);
        if self.is_backlogged
            && self.unread_bytes <= self.options.max_unread_bytes / 2
            && self.unread_messages <= self.options.max_in_flight / 2
        {
            self.is_backlogged = false;
            self.rebalance(cx);
            if self.feeds.iter().any(|feed| feed.is_paused) {
                self.set_timer(cx, Chore::Resume, Time::ZERO);
            }
        }
    }

    pub(super) fn resume(&mut self, cx: &mut Context, now: Time) {
        self.feeds.iter_mut().for_each(|feed| feed.resume(cx, now));
    }

    #[inline]
    pub(super) fn settle(
        &mut self,
        cx: &mut Context,
        receipt: Receipt,
        verdict: Verdict,
    ) -> Settlement {
        let Some(entry) = self.release(receipt) else { return Settlement::Stale };
        // RDY goes first, or nsqd would refill the slot that this frees.
        let throttle = self.throttle.after(verdict, self.options.failure_backoff);
        if throttle != self.throttle {
            self.throttle = throttle;
            self.set_timer(cx, Chore::Backoff, Time::ZERO);
            self.rebalance(cx);
        }
        // It was settled before it needed a touch, so there is time for more.
        if self.manageable < self.options.max_in_flight && entry.since == entry.delivered {
            self.manageable += 1;
            self.rebalance(cx);
        }
        let delay = match verdict {
            Verdict::Finish => None,
            Verdict::Requeue(None) => Some(self.options.requeue_delay_after(entry.attempts)),
            Verdict::Requeue(Some(delay)) | Verdict::Postpone(delay) => Some(delay),
        };
        if let Some(delay) = delay {
            self.counts.requeued += 1;
            cx.send(receipt.conn, &Command::Req { id: entry.id, delay_ms: millis(delay) as u64 });
        } else {
            self.counts.finished += 1;
            self.holder(receipt.conn).into_iter().for_each(|feed| feed.finish(cx, entry.id));
        }
        self.use_freed_slot(cx);
        Settlement::Accepted
    }

    pub(super) fn discard(&mut self, cx: &mut Context, now: Time, receipt: Receipt) {
        if let Some(entry) = self.release(receipt) {
            self.counts.stale += 1;
            // Each time a message is passed over it spends an attempt, so no free slot is refilled.
            self.manageable = self.in_flight().min(self.manageable).max(1);
            self.rebalance(cx);
            self.holder(receipt.conn).into_iter().for_each(|feed| feed.discard(cx, now, &entry));
            self.use_freed_slot(cx);
        }
    }

    pub(super) fn touch(&mut self, cx: &mut Context, receipt: Receipt) -> Settlement {
        let entry = self.holder(receipt.conn).and_then(|feed| feed.held.get_mut(receipt.serial));
        let Some(entry) = entry else { return Settlement::Stale };
        cx.send(receipt.conn, &Command::Touch(entry.id));
        Settlement::Accepted
    }

    pub(super) fn auto_touch(&mut self, cx: &mut Context, now: Time, conn: ConnId) {
        if let Some(feed) = find(&mut self.feeds, conn)
            && let Some(serial) = feed.touch(cx, now, self.options.auto_touch, self.progress)
            && serial >= self.stale_below
        {
            self.stale_below = serial + 1;
            cx.output.emit(Event::Stale(self.id, self.stale_below));
        }
    }

    pub(super) fn stop_gathering(&mut self, cx: &mut Context, conn: ConnId) {
        self.holder(conn).into_iter().for_each(|feed| feed.stop_gathering(cx));
    }

    pub(super) fn on_backoff_timer(&mut self, cx: &mut Context, now: Time) {
        let backoff = self.options.failure_backoff;
        let pause = backoff.and_then(|backoff| self.throttle.on_timer(backoff, &mut cx.rng));
        self.set_timer(cx, Chore::Backoff, pause.map(|pause| now + pause));
        self.rebalance(cx);
    }

    /// Sends each connection that has had its turn to the back of the queue.
    pub(super) fn on_turn_timer(&mut self, cx: &mut Context, now: Time) {
        let period = (self.options.idle_turn / TICKS_PER_IDLE_TURN).max(MIN_TURN_TICK);
        let longest = self.options.longest_turn;
        let is_over = |feed: &mut Feed| {
            if feed.rdy == 0 {
                return false;
            }
            let Turn { ticks, idle_ticks } = &mut feed.turn;
            (*ticks, *idle_ticks) = (*ticks + 1, *idle_ticks + u32::from(feed.held.len() == 0));
            *idle_ticks >= TICKS_PER_IDLE_TURN || period.saturating_mul(*ticks) >= longest
        };
        if self.is_scarce() {
            let mut done: Vec<_> = self.feeds.extract_if(.., is_over).collect();
            done.iter_mut().for_each(|feed| feed.turn = Turn::default());
            self.feeds.append(&mut done);
            self.set_timer(cx, Chore::Turn, now + period);
        } else {
            self.is_taking_turns = false;
        }
        self.rebalance(cx);
    }

    /// Gives each connection its share, as far as the messages still held elsewhere allow.
    pub(super) fn rebalance(&mut self, cx: &mut Context) {
        let (slots, count) = (self.slots(), self.feeds.len());
        let share = |at: usize, feed: &Feed| {
            (slots / count + usize::from(at < slots % count)).min(feed.max_rdy)
        };
        for (at, feed) in self.feeds.iter_mut().enumerate() {
            feed.set_rdy(cx, feed.rdy.min(share(at, feed)));
        }
        let occupied = self.feeds.iter().map(Feed::occupied).sum();
        let mut free = self.options.max_in_flight.saturating_sub(occupied);
        self.is_short = false;
        for (at, feed) in self.feeds.iter_mut().enumerate() {
            let (share, before) = (share(at, feed), feed.occupied());
            feed.set_rdy(cx, share.min(before.saturating_add(free)));
            free -= feed.occupied() - before;
            self.is_short |= feed.rdy < share;
        }
        if self.is_scarce() && !self.is_taking_turns {
            self.is_taking_turns = true;
            self.set_timer(cx, Chore::Turn, Time::ZERO);
        }
    }

    pub(super) fn unread_bytes(&self) -> usize {
        self.unread_bytes
    }

    pub(super) fn statistics(&self) -> ConsumerStatistics {
        ConsumerStatistics {
            in_flight: self.in_flight(),
            connections: self.feeds.len(),
            is_backing_off: self.throttle != Throttle::Open,
            is_starved: self.feeds.iter().any(Feed::is_starved),
            ..self.counts
        }
    }

    fn hand_over(&mut self, cx: &mut Context, deliveries: Result<Deliveries>) {
        let (messages, bytes) = weigh(&deliveries);
        self.unread_messages += messages;
        self.unread_bytes += bytes;
        cx.output.emit(Event::Deliveries(self.id, deliveries));
        // The count can pass the window too, since nsqd refills the slots of messages that time out.
        if !self.is_backlogged
            && (self.unread_bytes > self.options.max_unread_bytes
                || self.unread_messages > self.options.max_in_flight)
        {
            self.is_backlogged = true;
            self.rebalance(cx);
        }
    }

    #[inline]
    fn release(&mut self, receipt: Receipt) -> Option<Entry> {
        self.progress.settled += 1;
        self.progress.at_hand = self.progress.at_hand.max(receipt.serial + 1);
        self.holder(receipt.conn)?.held.take(receipt.serial)
    }

    #[inline]
    fn use_freed_slot(&mut self, cx: &mut Context) {
        if self.is_short {
            self.rebalance(cx);
        }
        self.draining.iter_mut().for_each(|feed| feed.drain_if_settled(cx));
    }

    #[inline]
    fn holder(&mut self, conn: ConnId) -> Option<&mut Feed> {
        find(&mut self.feeds, conn).or_else(|| find(&mut self.draining, conn))
    }

    fn slots(&self) -> usize {
        let window = self.options.max_in_flight.min(self.manageable);
        if self.is_backlogged { 0 } else { self.throttle.slots(window) }
    }

    fn in_flight(&self) -> usize {
        self.feeds.iter().map(|feed| feed.held.len()).sum()
    }

    fn is_scarce(&self) -> bool {
        (1..self.feeds.len()).contains(&self.slots())
    }

    fn set_timer(&self, cx: &mut Context, chore: Chore, at: impl Into<Option<Time>>) {
        cx.timers.set(Timer::Consumer(self.id, chore), at);
    }
}

/// The messages and bytes that the application has yet to read in `deliveries`.
fn weigh(deliveries: &Result<Deliveries>) -> (usize, usize) {
    deliveries.as_ref().map_or((1, 0), |batch| (batch.len(), batch.messages.bytes()))
}

#[inline]
fn find(feeds: &mut [Feed], conn: ConnId) -> Option<&mut Feed> {
    feeds.iter_mut().find(|feed| feed.conn == conn)
}

fn take(feeds: &mut Vec<Feed>, conn: ConnId) -> Option<Feed> {
    Some(feeds.remove(feeds.iter().position(|feed| feed.conn == conn)?))
}
