//! Which of a channel's deliveries are unsettled, and the fewest frames that acknowledge the rest.

use std::collections::VecDeque;
use std::ops::Range;

use super::{Requeue, Verdict};
use crate::amqp::wire::Method;

#[derive(Debug, Default)]
pub(super) struct Acks {
    /// The tags that the application has not settled, in order.
    held: VecDeque<Range<u64>>,
    /// The tags that it has acknowledged since the last write.
    acked: Vec<Range<u64>>,
    next_tag: u64,
}

impl Acks {
    /// Adds new deliveries. Fails if their tags are not above all earlier ones.
    pub(super) fn hold(&mut self, tags: Range<u64>) -> bool {
        // Tag 0 with `multiple` would acknowledge everything.
        if tags.start < self.next_tag.max(1) || tags.is_empty() {
            return false;
        }
        self.next_tag = tags.end;
        match self.held.back_mut() {
            Some(last) if last.end == tags.start => last.end = tags.end,
            _ => self.held.push_back(tags),
        }
        true
    }

    pub(super) fn has_had_deliveries(&self) -> bool {
        self.next_tag > 0
    }

    /// How many deliveries the application has not settled.
    pub(super) fn held_count(&self) -> u64 {
        self.held.iter().map(|run| run.end - run.start).sum()
    }

    pub(super) fn holds_nothing(&self) -> bool {
        self.held.is_empty() && self.acked.is_empty()
    }

    /// Takes `tag` out of the unsettled ones, and says whether it was among them.
    #[inline]
    pub(super) fn release(&mut self, tag: u64) -> bool {
        let at = self.held.partition_point(|run| run.end <= tag);
        let Some(run) = self.held.get_mut(at).filter(|run| run.start <= tag) else { return false };
        match (run.start == tag, run.end == tag + 1) {
            (true, true) => _ = self.held.remove(at),
            (true, false) => run.start += 1,
            (false, true) => run.end -= 1,
            (false, false) => {
                let after = tag + 1..std::mem::replace(&mut run.end, tag);
                self.held.insert(at + 1, after);
            }
        }
        true
    }

    /// Queues the acknowledgement of a released tag, and says whether it is the first to wait.
    #[inline]
    pub(super) fn ack(&mut self, tag: u64) -> bool {
        let is_first = self.acked.is_empty();
        match self.acked.last_mut() {
            Some(last) if last.end == tag => last.end += 1,
            _ => self.acked.push(tag..tag + 1),
        }
        is_first
    }

    /// Sends one `multiple` ack for the tags below every unsettled one, and the others one by one.
    ///
    /// Nacks must have been sent already, or the `multiple` ack would cover their messages.
    pub(super) fn drain(&mut self, mut send: impl FnMut(&Method<'_>)) {
        let oldest_held = self.held.front().map_or(u64::MAX, |run| run.start);
        let (below, above) =
            (|r: &&Range<u64>| r.start < oldest_held, |r: &Range<u64>| r.start > oldest_held);
        // The tag that it names must be one that the broker still counts as unsettled.
        if let Some(end) = self.acked.iter().filter(below).map(|run| run.end).max() {
            send(&Method::BasicAck { delivery_tag: end - 1, multiple: true });
        }
        self.acked
            .drain(..)
            .filter(above)
            .flatten()
            .for_each(|tag| send(&Verdict::Ack.method(tag)));
    }
}

impl Verdict {
    /// The method that settles `delivery_tag` alone.
    pub(super) fn method(self, delivery_tag: u64) -> Method<'static> {
        match self {
            Self::Ack => Method::BasicAck { delivery_tag, multiple: false },
            Self::Nack(then) => {
                Method::BasicNack { delivery_tag, multiple: false, requeue: then == Requeue::Yes }
            }
            Self::Reject(then) => {
                Method::BasicReject { delivery_tag, requeue: then == Requeue::Yes }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn acks_in_order_go_out_as_one() {
        let (mut acks, mut sent) = (Acks::default(), Vec::new());
        assert!(acks.hold(1..101));
        (1..=60).for_each(|tag| _ = acks.release(tag) && acks.ack(tag));
        acks.drain(|method| sent.push(format!("{method:?}")));
        assert_eq!(sent, ["BasicAck { delivery_tag: 60, multiple: true }"]);
    }

    #[test]
    fn in_any_order_the_broker_learns_of_exactly_the_acknowledged_tags() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut acks, mut at_broker) = (Acks::default(), BTreeSet::from_iter(1..60));
            let mut unsettled = Vec::from_iter(1..60);
            assert!(acks.hold(1..30) && acks.hold(30..60) && !acks.hold(59..61));
            while !unsettled.is_empty() {
                let spread = rng.usize(1..=unsettled.len());
                let tag = unsettled.remove(rng.usize(..spread) * rng.usize(..2));
                assert!(acks.release(tag) && !acks.release(tag));
                let is_nack = rng.u8(..5) == 0;
                let _ = if is_nack { at_broker.remove(&tag) } else { acks.ack(tag) };
                if rng.u8(..4) == 0 || unsettled.is_empty() {
                    acks.drain(|method| {
                        let &Method::BasicAck { delivery_tag, multiple } = method else { panic!() };
                        assert!(at_broker.remove(&delivery_tag), "seed {seed}: unknown tag");
                        at_broker.retain(|&tag| !multiple || tag > delivery_tag);
                    });
                    assert!(at_broker.iter().eq(&unsettled), "seed {seed}");
                }
            }
        }
    }
}
