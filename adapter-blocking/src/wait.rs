//! Blocking the calling thread on tickmq's futures and streams.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use futures_core::Stream;
use tickmq_core::handle::Next;
use tickmq_core::{Error, ErrorKind, Result};

/// The blocking counterpart of `.await`, for every operation and builder.
pub trait Wait: IntoFuture + Sized {
    /// Blocks until the result is there.
    #[inline]
    fn wait(self) -> Self::Output {
        let mut future = pin!(self.into_future());
        loop {
            match poll_on_this_thread(|cx| future.as_mut().poll(cx)) {
                Poll::Ready(output) => return output,
                Poll::Pending => thread::park(),
            }
        }
    }

    /// As [`wait`](Self::wait), but after `timeout` it drops the future and fails.
    fn wait_timeout(self, timeout: Duration) -> Result<Self::Output> {
        let mut future = pin!(self.into_future());
        let mut started = None;
        loop {
            if let Poll::Ready(output) = poll_on_this_thread(|cx| future.as_mut().poll(cx)) {
                return Ok(output);
            }
            let waited = started.map(|started: Instant| started.elapsed());
            if waited.is_some_and(|waited| waited >= timeout) {
                return Err(Error::new(ErrorKind::Timeout, format!("no result in {timeout:?}")));
            }
            started.get_or_insert_with(Instant::now);
            thread::park_timeout(timeout - waited.unwrap_or_default());
        }
    }
}

impl<F: IntoFuture> Wait for F {}

/// The blocking counterpart of a `Stream`, for every consumer.
pub trait Iterate: Stream + Unpin + Sized {
    /// An iterator that blocks for each item.
    fn iter(&mut self) -> Iter<'_, Self> {
        Iter(self)
    }
}

impl<S: Stream + Unpin> Iterate for S {}

/// The items of a consumer, from [`Iterate::iter`].
#[derive(Debug)]
pub struct Iter<'a, S>(&'a mut S);

impl<S: Stream + Unpin> Iterator for Iter<'_, S> {
    type Item = S::Item;

    #[inline]
    fn next(&mut self) -> Option<S::Item> {
        Next::new(self.0).wait()
    }
}

#[inline]
fn poll_on_this_thread<T>(poll: impl FnOnce(&mut Context<'_>) -> T) -> T {
    thread_local!(static UNPARK: Waker = Arc::new(Unpark(thread::current())).into());
    UNPARK.with(|waker| poll(&mut Context::from_waker(waker)))
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
