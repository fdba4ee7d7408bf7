//! The ways to take from a consumer, the same for every protocol.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;

use super::Sleep;
use crate::{Error, ErrorKind, Result};

/// Gives a consumer that is a `Stream` of results its `next`, `next_timeout` and `next_many`.
/// The consumer must have a method `handle` that returns its [`Handle`](super::Handle).
#[allow(unused_macros, reason = "a build may have no protocol")]
macro_rules! receiver_methods {
    () => {
        /// The next item, or `None` once the consumer has ended.
        ///
        /// An error of the kind [`BadMessage`](crate::ErrorKind::BadMessage) concerns that item
        /// alone. If the consumer fails, it says why with one last error.
        ///
        /// # Cancel safety
        ///
        /// Dropping the future loses nothing.
        #[inline]
        #[allow(clippy::should_implement_trait, reason = "the asynchronous counterpart")]
        pub fn next(&mut self) -> $crate::handle::Next<'_, Self> {
            $crate::handle::Next::new(self)
        }

        /// As [`next`](Self::next), with an error of the kind
        /// [`Timeout`](crate::ErrorKind::Timeout) if nothing comes in time. The consumer goes on.
        pub fn next_timeout(
            &mut self,
            timeout: std::time::Duration,
        ) -> $crate::handle::NextTimeout<'_, Self> {
            $crate::handle::NextTimeout::new(self, timeout, |this, t| this.handle().sleep(t))
        }

        /// Waits for one item, then takes those that are already here, up to `max` in all. The
        /// list is empty once the consumer has ended. Cancel-safe.
        pub fn next_many(&mut self, max: usize) -> $crate::handle::NextMany<'_, Self> {
            $crate::handle::NextMany::new(self, max)
        }
    };
}
pub(crate) use receiver_methods;

/// The next item of a stream.
#[derive(Debug)]
#[must_use = "futures do nothing unless awaited"]
pub struct Next<'a, S>(&'a mut S);

impl<'a, S> Next<'a, S> {
    /// Waits on `stream`.
    #[inline]
    pub fn new(stream: &'a mut S) -> Self {
        Self(stream)
    }
}

impl<S: Stream + Unpin> Future for Next<'_, S> {
    type Output = Option<S::Item>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut *self.0).poll_next(cx)
    }
}

/// The next item of a stream, or a timeout.
#[derive(Debug)]
#[must_use = "futures do nothing unless awaited"]
pub struct NextTimeout<'a, S> {
    stream: &'a mut S,
    timeout: std::time::Duration,
    start_sleep: fn(&S, std::time::Duration) -> Sleep,
    sleep: Option<Sleep>,
}

impl<'a, S> NextTimeout<'a, S> {
    /// Waits on `stream`. `start_sleep` is called only if nothing is there yet.
    pub fn new(
        stream: &'a mut S,
        timeout: std::time::Duration,
        start_sleep: fn(&S, std::time::Duration) -> Sleep,
    ) -> Self {
        Self { stream, timeout, start_sleep, sleep: None }
    }
}

impl<T, S: Stream<Item = Result<T>> + Unpin> Future for NextTimeout<'_, S> {
    type Output = Option<Result<T>>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { stream, timeout, start_sleep, sleep } = &mut *self;
        if let Poll::Ready(item) = Pin::new(&mut **stream).poll_next(cx) {
            return Poll::Ready(item);
        }
        ready!(Pin::new(sleep.get_or_insert_with(|| start_sleep(stream, *timeout))).poll(cx));
        let message = format!("nothing arrived in {timeout:?}");
        Poll::Ready(Some(Err(Error::new(ErrorKind::Timeout, message))))
    }
}

/// One or more items of a stream.
#[derive(Debug)]
#[must_use = "futures do nothing unless awaited"]
pub struct NextMany<'a, S> {
    stream: &'a mut S,
    max: usize,
}

impl<'a, S> NextMany<'a, S> {
    /// Waits on `stream`. A `max` of zero counts as one.
    pub fn new(stream: &'a mut S, max: usize) -> Self {
        Self { stream, max }
    }
}

impl<S: Stream + Unpin> Future for NextMany<'_, S> {
    type Output = Vec<S::Item>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Some(first) = ready!(Pin::new(&mut *self.stream).poll_next(cx)) else {
            return Poll::Ready(Vec::new());
        };
        let mut items = Vec::with_capacity(self.max.min(1024));
        items.push(first);
        while items.len() < self.max
            && let Poll::Ready(Some(item)) = Pin::new(&mut *self.stream).poll_next(cx)
        {
            items.push(item);
        }
        Poll::Ready(items)
    }
}

/// Makes a task that never has to wait yield now and then, so that a driver on its thread runs.
#[derive(Debug, Default)]
pub struct Budget {
    spent: usize,
}

impl Budget {
    const STEPS: usize = 2048;
    /// Makes a turn about 512 KiB, which the driver can write while it is still in the cache.
    const BYTES_A_STEP: usize = 256;

    /// Counts one step. On `false`, wake the task and return `Pending` instead of taking it.
    #[inline]
    pub fn spend(&mut self) -> bool {
        self.spend_on(0)
    }

    /// As [`spend`](Self::spend), for a step that copies `bytes`.
    #[inline]
    pub fn spend_on(&mut self, bytes: usize) -> bool {
        let has_some = self.spent < Self::STEPS - 1;
        self.spent = if has_some { self.spent + 1 + bytes / Self::BYTES_A_STEP } else { 0 };
        has_some
    }

    /// Notes that the task waits anyway.
    #[inline]
    pub fn refill(&mut self) {
        self.spent = 0;
    }
}
