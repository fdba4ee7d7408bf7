//! Sending and flushing, the same for every protocol's producer.

use std::future::poll_fn;
use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::ledger::Ledger;
use super::{Confirm, Core, Handle, Operation, Router, Sleep};
use crate::machine::ProducerId;
use crate::time::Time;
use crate::window::Ticket;
use crate::{Error, ErrorKind, Fate, Result};

/// The handle's side of one producer. Dropping it has the machine drain and close the producer.
#[derive(Debug)]
pub struct Sender<R: Router> {
    handle: Handle<R>,
    id: ProducerId,
    timeout: Duration,
    close: fn(&mut Core<R>, Time, ProducerId),
    /// Each send that waits for room holds a clone.
    queue: Arc<()>,
}

/// The deadline of a send that found no room. It costs nothing until then.
#[derive(Debug, Default)]
pub struct RoomWait {
    waiting: Option<(Sleep, Arc<()>)>,
    has_given_way: bool,
    bytes: usize,
}

impl RoomWait {
    /// For a message of about `bytes`, so that a task that sends large ones yields sooner.
    #[inline]
    pub fn for_bytes(bytes: usize) -> Self {
        Self { bytes, ..Self::default() }
    }
}

impl<R: Router> Sender<R> {
    /// Starts to track the sends of a producer that has made none yet.
    pub fn new(
        handle: Handle<R>,
        id: ProducerId,
        timeout: Duration,
        close: fn(&mut Core<R>, Time, ProducerId),
    ) -> Self {
        handle.with(|core| core.ledgers.insert(id, Ledger::default()));
        Self { handle, id, timeout, close, queue: Arc::default() }
    }

    /// The client.
    pub fn handle(&self) -> &Handle<R> {
        &self.handle
    }

    /// The producer's id in the machine.
    #[inline]
    pub fn id(&self) -> ProducerId {
        self.id
    }

    /// Tries to send one message. `publish` gives its ticket, or `None` while there is no room.
    #[inline]
    pub fn poll_send(
        &self,
        cx: &mut Context<'_>,
        wait: &mut RoomWait,
        publish: impl FnOnce(&mut R::Machine) -> Result<Option<Ticket>>,
    ) -> Poll<Result<Confirm>> {
        self.poll_with_room(cx, wait, |machine, ledger| {
            Ok(publish(machine)?.map(|ticket| ledger.issue(ticket)))
        })
    }

    /// Sends messages until `confirms` holds `count`, many under one lock. `publish` is given each
    /// message's index. A message that is refused fails alone, in its confirm.
    pub fn poll_send_batch(
        &self,
        cx: &mut Context<'_>,
        wait: &mut RoomWait,
        confirms: &mut Vec<Confirm>,
        count: usize,
        mut publish: impl FnMut(&mut R::Machine, usize) -> Result<Option<Ticket>>,
    ) -> Poll<()> {
        /// Keeps the driver from waiting long for the lock.
        const SENDS_PER_LOCK: usize = 256;
        confirms.reserve(count - confirms.len());
        while confirms.len() < count {
            let before = confirms.len();
            let step = ready!(self.poll_with_room(cx, wait, |machine, ledger| {
                for index in before..count.min(before + SENDS_PER_LOCK) {
                    confirms.push(match publish(machine, index) {
                        Ok(Some(ticket)) => ledger.issue(ticket),
                        Ok(None) => break,
                        Err(error) => ledger.refuse(error.with_fate(Fate::NotSent)),
                    });
                }
                Ok((confirms.len() > before).then_some(()))
            }));
            *wait = RoomWait::default();
            if let Err(error) = step {
                confirms.resize_with(count, || self.refuse(error.clone()));
            }
        }
        Poll::Ready(())
    }

    /// The confirm of a message that is not sent, for where `send` itself cannot fail.
    pub fn refuse(&self, error: Error) -> Confirm {
        self.handle.with(|core| ledger(core, self.id).refuse(error.with_fate(Fate::NotSent)))
    }

    /// Waits for the outcome of every send so far, and reports the failures that nobody has seen.
    pub fn flush(self: &Arc<Self>) -> Operation<()> {
        let sender = self.clone();
        Operation::new(async move {
            let (end, earlier_reports) = sender.handle.with(|core| {
                let ledger = ledger(core, sender.id);
                (ledger.next_ticket(), ledger.reports())
            });
            poll_fn(|cx| {
                sender.handle.with(|core| {
                    let ledger = ledger(core, sender.id);
                    if ledger.is_settled_below(end) {
                        return Poll::Ready(ledger.report(earlier_reports));
                    }
                    ledger.waiters.register(cx.waker());
                    Poll::Pending
                })
            })
            .await
        })
    }

    /// Has the machine refuse further sends, those that wait for room too, and then flushes.
    pub fn close(self: &Arc<Self>) -> Operation<()> {
        let sender = self.clone();
        Operation::new(async move {
            sender.handle.with_now(|core, now| {
                (sender.close)(core, now, sender.id);
                core.wake_senders(sender.id);
            });
            sender.flush().await
        })
    }

    #[inline]
    fn poll_with_room<T>(
        &self,
        cx: &mut Context<'_>,
        wait: &mut RoomWait,
        attempt: impl FnOnce(&mut R::Machine, &mut Ledger) -> Result<Option<T>>,
    ) -> Poll<Result<T>> {
        // A task that sends flat out would otherwise take all the room, each time there is some.
        if Arc::strong_count(&self.queue) > 1 && !mem::replace(&mut wait.has_given_way, true) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let attempted = self.handle.with(|core| {
            let ledger = core.ledgers.get_mut(&self.id).expect(LEDGER_OUTLIVES_SENDER);
            if !ledger.budget.spend_on(wait.bytes) {
                core.wakes.add(cx.waker().clone());
                return Poll::Pending;
            }
            let attempted = attempt(&mut core.machine, ledger);
            if matches!(attempted, Ok(None)) {
                ledger.budget.refill();
                ledger.waiters.register(cx.waker());
            }
            Poll::Ready(attempted)
        });
        match ready!(attempted) {
            Ok(Some(sent)) => Poll::Ready(Ok(sent)),
            Ok(None) => self.poll_deadline(cx, wait).map(Err),
            Err(error) => Poll::Ready(Err(error.with_fate(Fate::NotSent))),
        }
    }

    #[cold]
    fn poll_deadline(&self, cx: &mut Context<'_>, wait: &mut RoomWait) -> Poll<Error> {
        let start = || (self.handle.sleep(self.timeout), self.queue.clone());
        let (sleep, _) = wait.waiting.get_or_insert_with(start);
        wait.has_given_way = true;
        ready!(Pin::new(sleep).poll(cx));
        let message = format!("no room for {:?}: the broker is not confirming", self.timeout);
        Poll::Ready(Error::new(ErrorKind::Timeout, message).with_fate(Fate::NotSent))
    }
}

impl<R: Router> Drop for Sender<R> {
    fn drop(&mut self) {
        self.handle.with_now(|core, now| {
            ledger(core, self.id).is_dropped = true;
            core.retire_if_done(self.id);
            (self.close)(core, now, self.id);
        });
    }
}

const LEDGER_OUTLIVES_SENDER: &str = "a ledger is kept until its sender is dropped";

fn ledger<R: Router>(core: &mut Core<R>, id: ProducerId) -> &mut Ledger {
    core.ledgers.get_mut(&id).expect(LEDGER_OUTLIVES_SENDER)
}
