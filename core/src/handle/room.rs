//! How a send waits: for room in the window, for the socket, and for other tasks to have a turn.

use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::backlog::Backlog;
use super::ledger::Ledger;
use super::sender::ledger;
use super::{Handle, Place, Router, Sender, Sleep};
use crate::machine::ProducerId;
use crate::{Error, ErrorKind, Result};

/// A send waits out its timeout in naps that double from this, and looks for room after each. Its
/// turn would never come if a send ahead of it were neither polled nor dropped.
const FIRST_NAP: Duration = Duration::from_millis(250);

/// The waits of one send. It costs nothing unless the send has to wait.
#[derive(Debug)]
pub(super) struct RoomWait<R: Router> {
    waiting: Option<Waiting<R>>,
    has_given_way: bool,
}

#[derive(Debug)]
enum Waiting<R: Router> {
    /// For the socket to take the [`Backlog`].
    ForSocket { patience: Sleep },
    /// For outcomes to make room in the window.
    ForRoom { nap: Sleep, left: Duration, turn: Turn<R> },
}

/// What came of one step under the lock.
enum Step<T> {
    Done(Result<T>),
    NoRoom(Place),
    BehindSocket,
    OutOfBudget,
}

impl<R: Router> RoomWait<R> {
    pub(super) const NEW: Self = Self { waiting: None, has_given_way: false };

    /// Makes `attempt` to hand over about `bytes`. It gives `None` while there is no room.
    #[inline]
    pub(super) fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        sender: &Sender<R>,
        bytes: usize,
        attempt: impl FnOnce(&mut R::Machine, &mut Ledger) -> Result<Option<T>>,
    ) -> Poll<Result<T>> {
        // A task that sends flat out would otherwise take all the room, each time there is some.
        if Arc::strong_count(&sender.turns) > 1 && !mem::replace(&mut self.has_given_way, true) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let step = sender.handle().with(|core| {
            let ledger = ledger(&mut core.ledgers, sender.id());
            if ledger.backlog.is_long(core.transmits)
                && self.place().is_none()
                && ledger.backlog.admits_waiter(self.waiting.is_some())
            {
                ledger.budget.refill();
                core.awaiting_transmit.register(cx.waker());
                return Step::BehindSocket;
            }
            if !ledger.budget.spend_on(bytes) {
                core.wakes.add(cx.waker().clone());
                return Step::OutOfBudget;
            }
            if let Some(done) = attempt(&mut core.machine, ledger).transpose() {
                ledger.backlog.add(bytes);
                return Step::Done(done);
            }
            ledger.budget.refill();
            ledger.note_full_window();
            Step::NoRoom(ledger.senders.join(self.place(), cx.waker(), &mut core.wakes))
        });
        match step {
            Step::Done(done) => Poll::Ready(done.map_err(|error| sender.not_sent(error))),
            Step::NoRoom(place) => self.poll_deadline(cx, sender, place).map(Err),
            Step::BehindSocket => self.poll_patience(cx, sender),
            Step::OutOfBudget => Poll::Pending,
        }
    }

    fn place(&self) -> Option<Place> {
        let Some(Waiting::ForRoom { turn, .. }) = &self.waiting else { return None };
        Some(turn.place)
    }

    #[cold]
    fn poll_deadline(
        &mut self,
        cx: &mut Context<'_>,
        sender: &Sender<R>,
        place: Place,
    ) -> Poll<Error> {
        let Some(Waiting::ForRoom { nap, left, .. }) = &mut self.waiting else {
            let (handle, producer) = (sender.handle().clone(), sender.id());
            let nap = handle.sleep(FIRST_NAP.min(sender.timeout));
            let left = sender.timeout - nap.duration();
            let turn = Turn { handle, producer, place, _counted: sender.turns.clone() };
            (self.waiting, self.has_given_way) = (Some(Waiting::ForRoom { nap, left, turn }), true);
            return self.poll_deadline(cx, sender, place);
        };
        ready!(Pin::new(&mut *nap).poll(cx));
        if !left.is_zero() {
            *nap = sender.handle().sleep(nap.duration().saturating_mul(2).min(*left));
            *left -= nap.duration();
            return self.poll_deadline(cx, sender, place);
        }
        let message = format!("no room for {:?}: the broker is not confirming", sender.timeout);
        Poll::Ready(sender.not_sent(Error::new(ErrorKind::Timeout, message)))
    }

    /// Ends the pacing if the socket stalls. The send is never done here.
    #[cold]
    fn poll_patience<T>(&mut self, cx: &mut Context<'_>, sender: &Sender<R>) -> Poll<T> {
        let start = || Waiting::ForSocket { patience: sender.handle().sleep(Backlog::PATIENCE) };
        if let Waiting::ForSocket { patience } = self.waiting.get_or_insert_with(start) {
            ready!(Pin::new(patience).poll(cx));
            sender.with_ledger(|ledger| ledger.backlog.stop_pacing());
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

/// A send's place among those that wait for room, which it gives up when dropped.
#[derive(Debug)]
struct Turn<R: Router> {
    handle: Handle<R>,
    producer: ProducerId,
    place: Place,
    _counted: Arc<()>,
}

impl<R: Router> Drop for Turn<R> {
    fn drop(&mut self) {
        self.handle.with(|core| {
            if let Some(ledger) = core.ledgers.get_mut(&self.producer) {
                ledger.senders.leave(self.place, &mut core.wakes);
            }
        });
    }
}
