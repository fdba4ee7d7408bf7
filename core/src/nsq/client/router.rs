//! Carries the machine's events to the handles that wait for them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;

use crate::Result;
use crate::handle::{Core, Replies, Reply, Router};
use crate::machine::{ConsumerId, RequestId};
use crate::nsq::{ClientMachine, Deliveries, Event};

/// The machine's ids start above this one, which stands for the first connection.
const FIRST_CONNECTION: RequestId = RequestId(0);

#[derive(Debug, Default)]
pub struct NsqRouter {
    pub(super) replies: Replies<()>,
    pub(super) inboxes: BTreeMap<ConsumerId, Inbox>,
}

/// What one consumer has yet to take.
#[derive(Debug, Default)]
pub(super) struct Inbox {
    pub(super) waiting: VecDeque<Result<Deliveries>>,
    pub(super) reader: Option<Waker>,
    pub(super) has_ended: bool,
    /// Messages with a lower serial number are to be passed over. It is shared, so that the consumer
    /// can tell without taking the lock.
    pub(super) stale_below: Arc<AtomicU64>,
}

impl NsqRouter {
    pub(super) fn new() -> (Self, Reply<()>) {
        let mut router = Self::default();
        let connected = router.replies.expect(FIRST_CONNECTION);
        (router, connected)
    }
}

impl Router for NsqRouter {
    type Machine = ClientMachine;

    fn route(core: &mut Core<Self>, event: Event) {
        match event {
            Event::Connected(result) => {
                core.router.replies.resolve(FIRST_CONNECTION, result, &mut core.wakes);
            }
            Event::Reply(request, result) => {
                core.router.replies.resolve(request, result, &mut core.wakes);
            }
            Event::Settled(producer, settled) => core.settle(producer, settled),
            Event::Deliveries(consumer, deliveries) => {
                if let Some(inbox) = core.router.inboxes.get_mut(&consumer) {
                    inbox.waiting.push_back(deliveries);
                    core.wakes.add(inbox.reader.take());
                }
            }
            Event::ConsumerEnded(consumer, cause) => {
                if let Some(inbox) = core.router.inboxes.get_mut(&consumer) {
                    inbox.waiting = cause.into_iter().map(Err).collect();
                    inbox.has_ended = true;
                    inbox.stale_below.store(u64::MAX, Ordering::Relaxed);
                    core.wakes.add(inbox.reader.take());
                }
            }
            Event::Stale(consumer, below) => {
                if let Some(inbox) = core.router.inboxes.get(&consumer) {
                    inbox.stale_below.fetch_max(below, Ordering::Relaxed);
                }
            }
            Event::Late(..) => {}
            Event::State(change) => core.announce(change),
        }
    }
}
