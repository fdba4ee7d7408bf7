//! Watching a client's state.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use futures_core::Stream;

use super::{Next, Router, Shared, Wakes};
use crate::StateChange;

const DEFAULT_MAX_CHANGES: usize = 4096;

/// The changes of a client's state, from when this was made until the client has ended.
///
/// It does not keep the client open. A reader that falls
/// [too far behind](Self::max_unread_changes) misses the oldest.
pub struct StateChanges {
    keeper: Arc<dyn StateKeeper>,
    watcher: Watcher,
}

#[derive(Debug)]
pub(super) struct Watcher {
    id: u64,
    position: u64,
}

impl StateChanges {
    pub(super) fn new(keeper: Arc<dyn StateKeeper>, watcher: Watcher) -> Self {
        Self { keeper, watcher }
    }

    /// Sets how many changes the client keeps for all its watchers: 4,096 by default. A lost
    /// connection makes two for each producer and consumer on it.
    #[must_use]
    pub fn max_unread_changes(self, changes: usize) -> Self {
        self.keeper.keep(changes);
        self
    }

    /// The next change, or `None` once the client has ended. Cancel-safe.
    #[allow(clippy::should_implement_trait, reason = "the asynchronous counterpart")]
    pub fn next(&mut self) -> Next<'_, Self> {
        Next::new(self)
    }
}

impl Stream for StateChanges {
    type Item = StateChange;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<StateChange>> {
        let Self { keeper, watcher } = &mut *self;
        keeper.poll_change(cx, watcher)
    }
}

// The next change may never come, and until then a waker would keep its task in memory.
impl Drop for StateChanges {
    fn drop(&mut self) {
        self.keeper.forget(&self.watcher);
    }
}

impl fmt::Debug for StateChanges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StateChanges").finish_non_exhaustive()
    }
}

/// Hides the protocol from [`StateChanges`].
pub(super) trait StateKeeper: Send + Sync {
    fn poll_change(&self, cx: &mut Context<'_>, watcher: &mut Watcher)
    -> Poll<Option<StateChange>>;
    fn forget(&self, watcher: &Watcher);
    fn keep(&self, changes: usize);
}

impl<R: Router> StateKeeper for Shared<R> {
    fn poll_change(
        &self,
        cx: &mut Context<'_>,
        watcher: &mut Watcher,
    ) -> Poll<Option<StateChange>> {
        let Watcher { id, position } = watcher;
        let polled = self.with(|core| {
            let log = &mut core.states;
            *position = log.dropped.max(*position);
            let change = log.changes.get((*position - log.dropped) as usize);
            if change.is_none() && !log.has_ended {
                log.wakers.insert(*id, cx.waker().clone());
                return Poll::Pending;
            }
            Poll::Ready(change.cloned())
        });
        *position += u64::from(matches!(polled, Poll::Ready(Some(_))));
        polled
    }

    fn forget(&self, watcher: &Watcher) {
        self.with(|core| core.states.wakers.remove(&watcher.id));
    }

    fn keep(&self, changes: usize) {
        self.with(|core| core.states.max_changes = Some(changes));
    }
}

/// The latest changes, which every watcher reads at its own pace.
#[derive(Debug, Default)]
pub(super) struct StateLog {
    changes: VecDeque<StateChange>,
    max_changes: Option<usize>,
    dropped: u64,
    wakers: BTreeMap<u64, Waker>,
    last_watcher: u64,
    has_ended: bool,
}

impl StateLog {
    pub(super) fn push(&mut self, change: StateChange, wakes: &mut Wakes) {
        #[cfg(feature = "tracing")]
        wakes.trace(change.clone());
        while self.changes.len() >= self.max_changes.unwrap_or(DEFAULT_MAX_CHANGES)
            && self.changes.pop_front().is_some()
        {
            self.dropped += 1;
        }
        self.changes.push_back(change);
        self.notify(wakes);
    }

    pub(super) fn end(&mut self, wakes: &mut Wakes) {
        self.has_ended = true;
        self.notify(wakes);
    }

    /// A watcher of the changes from now on.
    pub(super) fn watch(&mut self) -> Watcher {
        self.last_watcher += 1;
        Watcher { id: self.last_watcher, position: self.dropped + self.changes.len() as u64 }
    }

    fn notify(&mut self, wakes: &mut Wakes) {
        std::mem::take(&mut self.wakers).into_values().for_each(|waker| wakes.add(waker));
    }
}
