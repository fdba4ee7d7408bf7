//! The future of every call that is not made once a message.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use crate::{Error, Result};

/// A call to the broker that starts when first polled, and ends by its deadline.
///
/// # Cancel safety
///
/// Once polled, the request may reach the broker even if this is dropped. Its reply is then
/// discarded, and whatever it opened is closed.
#[must_use = "futures do nothing unless awaited"]
pub struct Operation<T>(Pin<Box<dyn Future<Output = Result<T>> + Send>>);

impl<T> Operation<T> {
    /// Wraps `future`.
    pub fn new(future: impl Future<Output = Result<T>> + Send + 'static) -> Self {
        Self(Box::pin(future))
    }
}

impl Operation<()> {
    /// Runs `operations` side by side. Its error is the first, counting the failed sends of all.
    pub fn all(mut operations: Vec<Self>) -> Self {
        let mut failure: Option<Error> = None;
        Self::new(poll_fn(move |cx| {
            operations.retain_mut(|operation| {
                let Poll::Ready(result) = Pin::new(operation).poll(cx) else { return true };
                if let Err(error) = result {
                    let count =
                        error.failed_sends() + failure.as_ref().map_or(0, Error::failed_sends);
                    failure = Some(failure.take().unwrap_or(error).with_failed_sends(count));
                }
                false
            });
            if operations.is_empty() {
                Poll::Ready(failure.take().map_or(Ok(()), Err))
            } else {
                Poll::Pending
            }
        }))
    }
}

impl<T> Future for Operation<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        self.0.as_mut().poll(cx)
    }
}

impl<T> fmt::Debug for Operation<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").finish_non_exhaustive()
    }
}
