//! Carries the machine's events to the handles that wait for them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;

use crate::Result;
use crate::handle::{Core, Replies, Router};
use crate::machine::ConsumerId;
use crate::nsq::{ClientMachine, Deliveries, Event};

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
    /// Shared, so that the consumer can drop its current batch without taking the lock.
    pub(super) has_ended: Arc<AtomicBool>,
}

impl Router for NsqRouter {
    type Machine = ClientMachine;

    fn route(core: &mut Core<Self>, event: Event) {
        match event {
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
                    inbox.has_ended.store(true, Ordering::Relaxed);
                    core.wakes.add(inbox.reader.take());
                }
            }
            Event::Late(..) => {}
            Event::State(change) => core.announce(change),
        }
    }
}
