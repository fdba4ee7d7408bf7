//! Wakers, gathered under a lock and woken after it.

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
