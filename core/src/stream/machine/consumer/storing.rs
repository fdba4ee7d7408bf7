//! When a named consumer stores its offset.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::{Consumer, ConsumerTimer, Life, Purpose};
use crate::Result;
use crate::stream::Tracking;
use crate::stream::delivery::Progress;
use crate::stream::machine::network::{Network, Question};
use crate::time::Time;

#[derive(Debug, Default)]
pub(super) struct Storing {
    /// What the broker is known to have.
    stored: Option<u64>,
    /// One store at a time, so that an older one cannot land after a newer.
    is_under_way: bool,
    taken_since_store: u64,
}

impl Storing {
    pub(super) fn restart(&mut self, stored: Option<u64>) {
        (self.stored, self.taken_since_store) = (stored, 0);
    }
}

impl Consumer {
    /// Starts to watch a chunk that the application takes, if anything depends on its marks.
    pub(super) fn track(
        &mut self,
        now: Time,
        offsets: Range<u64>,
        stored_bytes: usize,
        net: &mut Network,
    ) -> Option<Arc<Progress>> {
        match self.automatic_tracking() {
            Some((_, interval)) if self.is_live() => {
                self.store_if_batch_is_full(now, net);
                self.storing.taken_since_store += offsets.end - offsets.start;
                net.timers.set_no_later(self.timer(ConsumerTimer::Store), now + interval);
            }
            None if self.group.is_none() => return None,
            _ => {}
        }
        Some(self.tracker.track(offsets, stored_bytes))
    }

    pub(super) fn tick_storing(&mut self, now: Time, net: &mut Network) {
        if let Some((_, interval)) = self.automatic_tracking().filter(|_| self.may_store())
            && (self.store(now, net) || self.tracker.has_open_chunks())
        {
            net.timers.set(self.timer(ConsumerTimer::Store), now + interval);
        }
    }

    /// Stores the offset if it has moved. Returns whether a store is under way.
    pub(super) fn store(&mut self, now: Time, net: &mut Network) -> bool {
        if !self.storing.is_under_way
            && self.may_store()
            && let Some(offset) =
                self.tracker.done_through().filter(|&done| Some(done) != self.storing.stored)
            && let Some(reference) = self.options.name.clone()
        {
            (self.storing.is_under_way, self.storing.taken_since_store) = (true, 0);
            let question =
                Question::Store { reference, stream: self.reading.stream.clone(), offset };
            net.ask_for_consumer(now, self.id, Purpose::Store(offset), question);
        }
        self.storing.is_under_way
    }

    /// A failure matters only to a close or a hand-over. Otherwise the timer tries again.
    pub(super) fn stored(&mut self, now: Time, offset: u64, result: Result<()>, net: &mut Network) {
        self.storing.is_under_way = false;
        if result.is_ok() {
            self.storing.stored = Some(offset);
        }
        if !matches!(self.life, Life::Closing(_)) {
            self.handover_stored(now, result.is_ok(), net);
            // The next batch may have filled while this store was under way.
            if result.is_ok() {
                self.store_if_batch_is_full(now, net);
            }
            return;
        }
        if result.is_err() || !self.store(now, net) {
            self.finish_closing(
                now,
                result.map_err(|error| error.context("the offset is not stored")),
                net,
            );
        }
    }

    pub(super) fn automatic_tracking(&self) -> Option<(u64, Duration)> {
        /// Each store can cost the stream a chunk.
        const SHORTEST: Duration = Duration::from_millis(1);
        match (&self.options.name, self.options.tracking) {
            (Some(_), Tracking::Automatic { every_messages, interval }) => {
                Some((every_messages, interval.max(SHORTEST)))
            }
            _ => None,
        }
    }

    fn store_if_batch_is_full(&mut self, now: Time, net: &mut Network) {
        let Some((every_messages, _)) = self.automatic_tracking() else { return };
        if self.storing.taken_since_store >= every_messages && !self.storing.is_under_way {
            // Also if nothing is done yet: looking costs a pass over all that is held.
            self.storing.taken_since_store = 0;
            self.store(now, net);
        }
    }

    /// A member that has lost its role could overwrite its successor's offset.
    fn may_store(&self) -> bool {
        self.automatic_tracking().is_some()
            && self.group.as_ref().is_none_or(|group| group.owns_offset())
    }
}
