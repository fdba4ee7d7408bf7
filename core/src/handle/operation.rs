//! The future of every call that is not made once a message.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use crate::Result;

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
