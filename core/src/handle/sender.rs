//! Opening, flushing and closing, the same for every protocol's producer.

use std::collections::BTreeMap;
use std::future::{poll_fn, ready};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::ledger::Ledger;
use super::{Core, Handle, Operation, Router};
use crate::machine::ProducerId;
use crate::time::Time;
use crate::{Error, Fate, Result, SendLimits};

/// The handle's side of one producer. Dropping it has the machine drain and close the producer.
#[derive(Debug)]
pub struct Sender<R: Router> {
    handle: Handle<R>,
    id: ProducerId,
    subject: String,
    close: fn(&mut Core<R>, Time, ProducerId),
    pub(super) timeout: Duration,
    /// Each send that waits for room holds a clone, so that others can tell without the lock.
    pub(super) turns: Arc<()>,
}

impl<R: Router> Sender<R> {
    /// Starts to track the sends of a producer that has made none yet. Errors name `subject`.
    pub fn new(
        handle: Handle<R>,
        id: ProducerId,
        subject: String,
        limits: SendLimits,
        close: fn(&mut Core<R>, Time, ProducerId),
    ) -> Self {
        handle.with(|core| core.ledgers.insert(id, Ledger::new(&limits)));
        Self { handle, id, subject, close, timeout: limits.timeout, turns: Arc::default() }
    }

    /// The client.
    #[inline]
    pub fn handle(&self) -> &Handle<R> {
        &self.handle
    }

    /// The producer's id in the machine.
    #[inline]
    pub fn id(&self) -> ProducerId {
        self.id
    }

    /// The stream, queue, exchange or topic.
    pub fn subject(&self) -> &str {
        &self.subject
    }

    /// Waits for the outcome of every send so far, and reports the failures that nobody has seen.
    pub fn flush(self: &Arc<Self>) -> Operation<()> {
        let sender = self.clone();
        Operation::new(async move {
            let (end, earlier_reports) =
                sender.with_ledger(|ledger| (ledger.next_ticket(), ledger.reports()));
            poll_fn(|cx| {
                sender.with_ledger(|ledger| {
                    if ledger.is_settled_below(end) {
                        return Poll::Ready(ledger.report(earlier_reports));
                    }
                    ledger.flushes.entry(end).or_default().register(cx.waker());
                    Poll::Pending
                })
            })
            .await
        })
    }

    /// Has the machine refuse further sends, those that wait for room too, and then flushes.
    pub fn close(self: &Arc<Self>) -> Operation<()> {
        let close = self.close;
        self.close_with(move |core, now, id| {
            close(core, now, id);
            ready(Ok(()))
        })
    }

    /// As [`close`](Self::close), where `close` gives a reply of the broker's to wait for as well.
    pub fn close_with<T: Send, F: Future<Output = Result<T>> + Send>(
        self: &Arc<Self>,
        close: impl FnOnce(&mut Core<R>, Time, ProducerId) -> F + Send + 'static,
    ) -> Operation<()> {
        let sender = self.clone();
        Operation::new(async move {
            let reply = sender.handle.with_now(|core, now| {
                core.wake_senders(sender.id);
                close(core, now, sender.id)
            });
            reply.await.and(sender.flush().await)
        })
    }

    pub(super) fn with_ledger<T>(&self, step: impl FnOnce(&mut Ledger) -> T) -> T {
        self.handle.with(|core| step(ledger(&mut core.ledgers, self.id)))
    }

    #[cold]
    pub(super) fn not_sent(&self, error: Error) -> Error {
        let is_named = error.subject().is_some();
        if is_named { error } else { error.about(&self.subject) }.with_fate(Fate::NotSent)
    }
}

impl<R: Router> Drop for Sender<R> {
    fn drop(&mut self) {
        self.handle.with_now(|core, now| {
            ledger(&mut core.ledgers, self.id).is_dropped = true;
            core.retire_if_done(self.id);
            (self.close)(core, now, self.id);
        });
    }
}

#[inline]
pub(super) fn ledger(ledgers: &mut BTreeMap<ProducerId, Ledger>, id: ProducerId) -> &mut Ledger {
    ledgers.get_mut(&id).expect("a ledger is kept until its sender is dropped")
}
