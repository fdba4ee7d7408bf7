//! Carrying the machine's events to the handles that wait for them.

use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};

use crate::amqp::{Answer, Batch, ClientMachine, Event, Generation, Receipt, Requeue, Verdict};
use crate::handle::{self, Core, Replies, Reply};
use crate::machine::{ConsumerId, RequestId};
use crate::time::Time;
use crate::{Error, Result};

pub(super) type Handle = handle::Handle<Router>;

#[derive(Debug, Default)]
pub struct Router {
    pub(super) replies: Replies<Answer>,
    pub(super) inboxes: BTreeMap<ConsumerId, Inbox>,
}

/// The deliveries that a consumer has yet to take.
#[derive(Debug, Default)]
pub(super) struct Inbox {
    pub(super) batches: VecDeque<(Generation, Batch)>,
    /// No more will come, for this reason.
    pub(super) end: Option<Option<Error>>,
    pub(super) waker: Option<Waker>,
    /// Deliveries of earlier generations are revoked. The consumer reads it without the lock.
    pub(super) oldest_valid: Arc<AtomicU64>,
}

impl handle::Router for Router {
    type Machine = ClientMachine;

    fn route(core: &mut Core<Self>, event: Event) {
        let Core { machine, router, wakes, .. } = core;
        match event {
            Event::Answered(request, answer) => router.replies.resolve(request, answer, wakes),
            Event::Settled(producer, settled) => core.settle(producer, settled),
            Event::Delivered { consumer, generation, batch } => {
                let Some(inbox) = router.inboxes.get_mut(&consumer) else {
                    machine.release(consumer, batch.size());
                    return put_back(machine, consumer, generation, &batch);
                };
                inbox.batches.push_back((generation, batch));
                wakes.add(inbox.waker.take());
            }
            Event::Revoked(consumer, generation) => {
                if let Some(inbox) = router.inboxes.get_mut(&consumer) {
                    inbox.oldest_valid.store(generation.0, Relaxed);
                    inbox.batches.drain(..).for_each(|(_, b)| machine.release(consumer, b.size()));
                }
            }
            Event::ConsumerEnded(consumer, cause) => {
                if let Some(inbox) = router.inboxes.get_mut(&consumer) {
                    inbox.end = Some(cause);
                    wakes.add(inbox.waker.take());
                }
            }
            Event::State(change) => core.announce(change),
        }
    }
}

/// Requeues deliveries that nobody will take.
pub(super) fn put_back(
    machine: &mut ClientMachine,
    consumer: ConsumerId,
    generation: Generation,
    batch: &Batch,
) {
    for tag in batch.tags() {
        machine.settle(Receipt { consumer, generation, tag }, Verdict::Nack(Requeue::Yes));
    }
}

/// The answer to a request. Dropped before it is taken, it puts back any message that it got.
#[derive(Debug)]
pub(super) struct Asked {
    handle: Handle,
    reply: Reply<Answer>,
    /// Until the answer has been taken.
    request: Option<RequestId>,
}

impl Asked {
    /// Gives the machine a command that it answers later.
    pub(super) fn new(
        handle: &Handle,
        command: impl FnOnce(&mut ClientMachine, Time) -> Result<RequestId>,
    ) -> Result<Self> {
        Self::with(handle, |core, now| Ok(((), command(&mut core.machine, now)?))).map(|(_, a)| a)
    }

    /// As [`Asked::new`], for a command that also gives something at once.
    pub(super) fn with<T>(
        handle: &Handle,
        command: impl FnOnce(&mut Core<Router>, Time) -> Result<(T, RequestId)>,
    ) -> Result<(T, Self)> {
        let (given, request, reply) = handle.with_now(|core, now| {
            command(core, now).map(|(given, id)| (given, id, core.router.replies.expect(id)))
        })?;
        Ok((given, Self { handle: handle.clone(), reply, request: Some(request) }))
    }
}

impl Future for Asked {
    type Output = Result<Answer>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Answer>> {
        let polled = Pin::new(&mut self.reply).poll(cx);
        self.request = self.request.filter(|_| polled.is_pending());
        polled
    }
}

impl Drop for Asked {
    fn drop(&mut self) {
        let Some(request) = self.request else { return };
        self.handle.with_now(|core, now| core.machine.withdraw(now, request));
        let answer = Pin::new(&mut self.reply).poll(&mut Context::from_waker(Waker::noop()));
        if let Poll::Ready(Ok(Answer::Got { receipt, .. })) = answer {
            self.handle.with(|core| core.machine.settle(receipt, Verdict::Nack(Requeue::Yes)));
        }
    }
}
