//! Consumers with more unread than their bounds allow.

use super::channel::{Call, Step};
use super::consumer::{Consumer, Phase};
use super::link::Side;
use super::record::Record;
use super::subscription::Subscription;
use super::{ClientMachine, Timer};
use crate::machine::ConsumerId;
use crate::time::Time;
use crate::{Error, ErrorKind, State};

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

    /// Whether `side` may bring more to a consumer that is past its hard bound.
    pub(super) fn feeds_full_consumer(&self, side: Side) -> bool {
        let mut fed =
            self.consumers.values().filter(|it| it.lane.side == side && it.phase == Phase::Ready);
        fed.any(Consumer::is_past_hard_bound)
    }

    /// Whether `side` has an overfull consumer that no prefetch holds back.
    pub(super) fn has_unbounded_backlog(&self, side: Side) -> bool {
        let overfull =
            self.consumers.values().filter(|it| it.lane.side == side && it.is_overfull());
        overfull
            .flat_map(|it| &it.subscription)
            .any(|it| it.options.no_ack || it.options.prefetch == 0)
    }

    /// Makes way for a reply: each consumer that is past its hard bound gives its deliveries back,
    /// if it can, and starts again with a prefetch that fits.
    pub(super) fn shed_full_consumers(&mut self, now: Time, side: Side) {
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
        let excess = consumer.unread.bytes().div_ceil(options.max_unread_bytes.max(1));
        // By what has come, so that once is enough: a quorum queue counts every return.
        let held = consumer.acks.held_count().min(options.prefetch.into());
        let prefetch = (held / excess as u64).max(1) as u16;
        options.prefetch = prefetch;
        let methods = subscription.restart(now, id, &self.record);
        self.channel(lane).waiting.extend(methods.map(Step::Setup).map(Call::internal));

        self.statistics.recoveries += 1;
        let message = format!("it passed max_buffered_bytes, so its prefetch is now {prefetch}");
        let cause = Error::new(ErrorKind::Unavailable, message).at(&self.endpoint(lane.side));
        self.announce(subject, State::Recovering(cause));
        self.advance(now, lane);
    }
}
