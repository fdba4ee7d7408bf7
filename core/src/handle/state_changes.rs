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

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Watcher(u64);

impl StateChanges {
    pub(super) fn new(keeper: Arc<dyn StateKeeper>, watcher: Watcher) -> Self {
        Self { keeper, watcher }
    }

    /// Sets how many unread changes the client keeps for all its watchers: 4,096 by default. A lost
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

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<StateChange>> {
        self.keeper.poll_change(cx, self.watcher)
    }
}

// The next change may never come, and until then a waker would keep its task in memory.
impl Drop for StateChanges {
    fn drop(&mut self) {
        self.keeper.forget(self.watcher);
    }
}

impl fmt::Debug for StateChanges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StateChanges").finish_non_exhaustive()
    }
}

/// Hides the protocol from [`StateChanges`].
pub(super) trait StateKeeper: Send + Sync {
    fn poll_change(&self, cx: &mut Context<'_>, watcher: Watcher) -> Poll<Option<StateChange>>;
    fn forget(&self, watcher: Watcher);
    fn keep(&self, changes: usize);
}

impl<R: Router> StateKeeper for Shared<R> {
    fn poll_change(&self, cx: &mut Context<'_>, watcher: Watcher) -> Poll<Option<StateChange>> {
        self.with(|core| core.states.poll_change(cx, watcher))
    }

    fn forget(&self, watcher: Watcher) {
        self.with(|core| core.states.readers.remove(&watcher));
    }

    fn keep(&self, changes: usize) {
        self.with(|core| core.states.max_changes = Some(changes));
    }
}

/// The changes that some watcher has yet to read. Each reads at its own pace.
#[derive(Debug, Default)]
pub(super) struct StateLog {
    changes: VecDeque<StateChange>,
    max_changes: Option<usize>,
    dropped: u64,
    readers: BTreeMap<Watcher, Reader>,
    last_watcher: u64,
    has_ended: bool,
}

#[derive(Debug)]
struct Reader {
    position: u64,
    waker: Option<Waker>,
}

impl StateLog {
    pub(super) fn push(&mut self, change: StateChange, wakes: &mut Wakes) {
        #[cfg(feature = "tracing")]
        wakes.trace(change.clone());
        let slowest = self.readers.values().map(|reader| reader.position).min();
        while (slowest.is_none_or(|slowest| self.dropped < slowest)
            || self.changes.len() >= self.max_changes.unwrap_or(DEFAULT_MAX_CHANGES))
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
        let (watcher, position) =
            (Watcher(self.last_watcher), self.dropped + self.changes.len() as u64);
        self.readers.insert(watcher, Reader { position, waker: None });
        watcher
    }

    fn poll_change(&mut self, cx: &mut Context<'_>, watcher: Watcher) -> Poll<Option<StateChange>> {
        let reader = self.readers.get_mut(&watcher).expect("a reader is kept until it is dropped");
        reader.position = self.dropped.max(reader.position);
        let change = self.changes.get((reader.position - self.dropped) as usize);
        if change.is_none() && !self.has_ended {
            reader.waker = Some(cx.waker().clone());
            return Poll::Pending;
        }
        reader.position += u64::from(change.is_some());
        Poll::Ready(change.cloned())
    }

    fn notify(&mut self, wakes: &mut Wakes) {
        self.readers.values_mut().for_each(|reader| wakes.add(reader.waker.take()));
    }
}
