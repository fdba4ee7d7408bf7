//! A counted reference to a running client.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::shared::DriverState;
use super::{Core, Operation, Router, Shared, Sleep, StateChanges};
use crate::Statistics;
use crate::machine::Machine;
use crate::time::Time;

/// Keeps a client running. When the last clone is dropped, the machine starts a graceful close.
pub struct Handle<R: Router> {
    shared: Arc<Shared<R>>,
    _keep_open: Option<Arc<CloseOnDrop<R>>>,
}

struct CloseOnDrop<R: Router>(Arc<Shared<R>>);

impl<R: Router> Handle<R> {
    pub(crate) fn new(shared: Arc<Shared<R>>) -> Self {
        Self { _keep_open: Some(Arc::new(CloseOnDrop(shared.clone()))), shared }
    }

    /// A handle that does not keep the client running.
    #[must_use]
    pub fn weak(&self) -> Self {
        Self { shared: self.shared.clone(), _keep_open: None }
    }

    /// Runs `step` under the lock, routes the events that it causes, and wakes whom they concern.
    #[inline]
    pub fn with<T>(&self, step: impl FnOnce(&mut Core<R>) -> T) -> T {
        self.shared.with(step)
    }

    /// As [`Handle::with`], for a step that needs the time. Too slow for once a message.
    pub fn with_now<T>(&self, step: impl FnOnce(&mut Core<R>, Time) -> T) -> T {
        let now = self.now();
        self.with(|core| step(core, now))
    }

    /// The time on the driver's clock.
    pub fn now(&self) -> Time {
        self.shared.now()
    }

    /// A timer on the driver's clock.
    pub fn sleep(&self, duration: Duration) -> Sleep {
        Sleep::new(self.shared.clone(), duration)
    }

    /// The changes of state from now on.
    pub fn state_changes(&self) -> StateChanges {
        StateChanges::new(self.shared.clone(), self.with(|core| core.states.watch()))
    }

    /// The client's counters.
    pub fn statistics(&self) -> Statistics {
        self.shared.traffic.added_to(self.with(|core| core.machine.statistics()))
    }

    /// Closes the machine, waits for the driver to end, and reports sends that failed unseen.
    pub fn close(&self) -> Operation<()> {
        let handle = self.clone();
        Operation::new(async move {
            handle.with_now(|core, now| core.machine.close(now));
            poll_fn(|cx| {
                handle.with(|core| {
                    if !matches!(core.driver, DriverState::Stopped) {
                        core.awaiting_stop.register(cx.waker());
                        return Poll::Pending;
                    }
                    let mut failures = core.orphans.take_failures();
                    core.ledgers
                        .values()
                        .for_each(|ledger| failures.absorb(ledger.take_failures()));
                    Poll::Ready(failures.into_result())
                })
            })
            .await
        })
    }
}

impl<R: Router> Clone for Handle<R> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), _keep_open: self._keep_open.clone() }
    }
}

impl<R: Router> fmt::Debug for Handle<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").finish_non_exhaustive()
    }
}

impl<R: Router> Drop for CloseOnDrop<R> {
    fn drop(&mut self) {
        let now = self.0.now();
        self.0.with(|core| core.machine.close(now));
    }
}
