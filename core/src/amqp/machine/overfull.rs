//! Consumers with more unread than their bounds allow: their connection is left unread, or they
//! give their deliveries back.

use std::time::Duration;

use super::channel::{Call, Step};
use super::consumer::{Consumer, Phase};
use super::link::{Link, Side};
use super::record::Record;
use super::subscription::Subscription;
use super::{ClientMachine, Timer};
use crate::machine::ConsumerId;
use crate::time::Time;
use crate::{Error, ErrorKind, State};

/// RabbitMQ closes a connection, and so deletes its exclusive queues, when a write has been stuck for
/// 30 s. A stall is noticed within two of these.
const PAUSE_PERIOD: Duration = Duration::from_secs(10);
/// If this much is read in a period, the broker's writes get through: twice its largest message.
const FLOWING_BYTES: u64 = 32 << 20;

/// What overfull consumers do to one connection.
#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Congestion {
    overfull: usize,
    /// The bytes received when the current [`PAUSE_PERIOD`] began.
    watched_from: Option<u64>,
    has_lasted: bool,
    /// When a delivery last came that was being given back. Replies are behind all of those.
    pub(super) discarded_at: Option<Time>,
}

impl Consumer {
    pub(super) fn is_overfull(&self) -> bool {
        self.subscription.as_ref().is_some_and(|s| self.unread.bytes() > s.options.max_unread_bytes)
    }

    fn is_past_hard_bound(&self) -> bool {
        let is_past = |s: &Subscription| self.unread.bytes() > s.options.max_buffered_bytes;
        self.is_overfull() && self.subscription.as_ref().is_some_and(is_past)
    }

    /// Whether it is past its hard bound, and would lose nothing by starting again.
    fn is_to_be_shed(&self, record: &Record) -> bool {
        let can_start_again = |it: &Subscription| it.can_lower_prefetch(record);
        self.phase == Phase::Ready
            && self.is_past_hard_bound()
            && self.subscription.as_ref().is_some_and(can_start_again)
    }
}

impl ClientMachine {
    /// Says that the application has taken `bytes` of the consumer's deliveries.
    #[inline]
    pub fn release(&mut self, id: ConsumerId, bytes: usize) {
        let Some(consumer) = self.consumers.get_mut(&id) else { return };
        let (was_overfull, was_past) = (consumer.is_overfull(), consumer.is_past_hard_bound());
        consumer.unread.release(bytes);
        let side = consumer.lane.side;
        if was_overfull && !consumer.is_overfull() {
            self.note_overfull(side, false);
        } else if was_past && !consumer.is_past_hard_bound() {
            self.timers.set(Timer::Reads(side), Time::ZERO);
        }
    }

    /// Counts a consumer that has gone over its bound of unread bytes, or back under it.
    pub(super) fn note_overfull(&mut self, side: Side, is_overfull: bool) {
        let Congestion { overfull, has_lasted, .. } = &mut self.link(side).congestion;
        *overfull = if is_overfull { *overfull + 1 } else { *overfull - 1 };
        *has_lasted &= *overfull > 0;
        self.timers.set(Timer::Reads(side), Time::ZERO);
    }

    pub(super) fn pace_reads(&mut self, now: Time, side: Side) {
        let link = self.link(side);
        let mut must_pause = link.congestion.overfull > 0 && link.is_open();
        if must_pause && !link.congestion.has_lasted && link.congestion.watched_from.is_none() {
            link.congestion.watched_from = Some(link.received_bytes);
            self.timers.set(Timer::LongPause(side), now + PAUSE_PERIOD);
        }
        if must_pause && self.must_read_on(side) {
            self.shed_full_consumers(now, side);
            must_pause = self.feeds_full_consumer(side);
        }
        self.pause_reads(now, side, must_pause);
    }

    pub(super) fn on_long_pause(&mut self, now: Time, side: Side) {
        let Link { congestion, received_bytes, .. } = self.link(side);
        let is_stalled = |from| *received_bytes < from + FLOWING_BYTES;
        congestion.has_lasted =
            congestion.watched_from.take().is_some_and(is_stalled) && congestion.overfull > 0;
        self.pace_reads(now, side);
    }

    /// Whether the broker is about to give up on a write, or an overfull consumer's handler may be
    /// waiting for something that lies behind its own deliveries, and so would never take them.
    fn must_read_on(&self, side: Side) -> bool {
        let has_lasted = self.links[side as usize].congestion.has_lasted;
        // Sends wait for the replies that restore things.
        side == Side::Main && !self.replay.is_restored
            || (has_lasted || self.awaits_reply(side) || self.awaits_outcome(side))
                && !self.has_unbounded_backlog(side)
    }

    /// Whether `side` may bring more to a consumer that is past its hard bound.
    fn feeds_full_consumer(&self, side: Side) -> bool {
        let mut fed =
            self.consumers.values().filter(|it| it.lane.side == side && it.phase == Phase::Ready);
        fed.any(Consumer::is_past_hard_bound)
    }

    /// Whether `side` has an overfull consumer that no prefetch holds back.
    fn has_unbounded_backlog(&self, side: Side) -> bool {
        let overfull =
            self.consumers.values().filter(|it| it.lane.side == side && it.is_overfull());
        overfull
            .flat_map(|it| &it.subscription)
            .any(|it| it.options.no_ack || it.options.prefetch == 0)
    }

    /// Each consumer that is past its hard bound gives its deliveries back, if it can, and starts
    /// again with a prefetch that fits.
    fn shed_full_consumers(&mut self, now: Time, side: Side) {
        while let Some((&id, _)) = (self.consumers.iter())
            .find(|(_, it)| it.lane.side == side && it.is_to_be_shed(&self.record))
        {
            self.shed(now, id);
        }
    }

    fn shed(&mut self, now: Time, id: ConsumerId) {
        let Some(consumer) = self.consumers.get_mut(&id) else { return };
        consumer.phase = Phase::Shedding;
        let (lane, subject) = (consumer.lane, consumer.subject());
        let (Some(subscription), Some(subject)) = (&mut consumer.subscription, subject) else {
            return;
        };
        let options = &mut subscription.options;
        // Low enough that once is enough, since a quorum queue counts every return. No lower, since
        // a handler may wait for a whole batch before it settles any.
        let room = options.max_unread_bytes.max(options.max_buffered_bytes / 2) as u64;
        let held = consumer.acks.held_count().min(options.prefetch.into());
        let prefetch = (held * room / consumer.unread.bytes() as u64).max(1) as u16;
        options.prefetch = prefetch;
        let message = format!("it passed max_buffered_bytes, so its prefetch is now {prefetch}");
        let cause = Error::new(ErrorKind::Unavailable, message);
        if subscription.needs_new_channel(&self.record) {
            return self.restart_channel(now, lane, cause);
        }
        let methods = subscription.restart(now, id, &self.record);
        self.channel(lane).waiting.extend(methods.map(Step::Setup).map(Call::internal));
        self.statistics.recoveries += 1;
        self.announce(subject, State::Recovering(cause.at(&self.endpoint(lane.side))));
        self.advance(now, lane);
    }
}
