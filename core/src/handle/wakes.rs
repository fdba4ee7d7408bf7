//! Wakers, gathered under a lock and woken after it.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::task::Waker;

/// Tasks to wake once the lock is released.
#[derive(Debug, Default)]
pub struct Wakes {
    /// Most steps wake one task, which then costs no allocation.
    first: Option<Waker>,
    rest: Vec<Waker>,
    to_drop: Vec<Box<dyn Leftover>>,
    /// A subscriber is the application's code, so it too runs after the lock.
    #[cfg(feature = "tracing")]
    to_trace: Vec<crate::StateChange>,
}

trait Leftover: Debug + Send {}

impl<T: Debug + Send> Leftover for T {}

impl Wakes {
    /// Adds a task, if there is one.
    pub fn add(&mut self, waker: impl Into<Option<Waker>>) {
        match (&self.first, waker.into()) {
            (None, waker) => self.first = waker,
            (Some(first), Some(waker)) if !first.will_wake(&waker) => self.rest.push(waker),
            _ => {}
        }
    }

    /// Drops something of the application's after the lock, since it may own a handle.
    pub fn drop_later(&mut self, leftover: impl Debug + Send + 'static) {
        self.to_drop.push(Box::new(leftover));
    }

    #[cfg(feature = "tracing")]
    pub(super) fn trace(&mut self, change: crate::StateChange) {
        self.to_trace.push(change);
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        #[cfg(feature = "tracing")]
        if !self.to_trace.is_empty() {
            return false;
        }
        self.first.is_none() && self.to_drop.is_empty()
    }

    pub(super) fn wake(self) {
        #[cfg(feature = "tracing")]
        for change in self.to_trace {
            use crate::State::{Closed, Connected, Standby};
            match change.state {
                Connected(_) | Standby | Closed(None) => {
                    tracing::info!(target: "tickmq", "{change}")
                }
                _ => tracing::warn!(target: "tickmq", "{change}"),
            }
        }
        self.first.into_iter().chain(self.rest).for_each(Waker::wake);
    }
}

/// Tasks that wait for the same change.
#[derive(Debug, Default)]
pub struct Waiters(Vec<Waker>);

impl Waiters {
    /// Adds a task. Only the latest few are checked for it, since a spare wake-up is harmless.
    pub fn register(&mut self, waker: &Waker) {
        if !self.0.iter().rev().take(16).any(|known| known.will_wake(waker)) {
            self.0.push(waker.clone());
        }
    }

    /// Moves every task to `wakes`.
    pub fn notify(&mut self, wakes: &mut Wakes) {
        self.0.drain(..).for_each(|waker| wakes.add(waker));
    }
}

/// Tasks that wait for room, to be woken in order and a few at a time. Waking all of them for
/// each bit of room would take the square of their number.
#[derive(Debug, Default)]
pub struct Line {
    wakers: BTreeMap<Place, Waker>,
    last_place: u64,
}

/// A task's rank in a [`Line`], which it keeps if it is woken in vain.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place(u64);

impl Line {
    /// Adds a task at the `place` that it had, or else at the end.
    pub fn join(&mut self, place: Option<Place>, waker: &Waker, wakes: &mut Wakes) -> Place {
        self.last_place += 1;
        let place = place.unwrap_or(Place(self.last_place));
        // The last waker of a task may own its future, which must not be dropped under the lock.
        wakes.add(self.wakers.insert(place, waker.clone()).filter(|old| !old.will_wake(waker)));
        place
    }

    /// Removes a task. The next is woken, since this one may not have used all the room.
    pub fn leave(&mut self, place: Place, wakes: &mut Wakes) {
        wakes.add(self.wakers.remove(&place));
        self.call(1, wakes);
    }

    /// Wakes up to `count` tasks from the front.
    pub fn call(&mut self, count: usize, wakes: &mut Wakes) {
        let first = std::iter::from_fn(|| self.wakers.pop_first());
        first.take(count).for_each(|(_, waker)| wakes.add(waker));
    }
}
