//! Pairing a machine's answers with the futures that wait for them.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use super::{Wakes, lock};
use crate::Result;
use crate::machine::RequestId;

/// The requests that await an answer of the type `T`.
///
/// The machine answers every request, at its deadline if not before, so entries do not pile up.
#[derive(Debug)]
pub struct Replies<T>(BTreeMap<RequestId, Arc<Mutex<Slot<T>>>>);

/// The answer to one request.
#[derive(Debug)]
#[must_use = "futures do nothing unless awaited"]
pub struct Reply<T>(Arc<Mutex<Slot<T>>>);

#[derive(Debug)]
struct Slot<T> {
    answer: Option<Result<T>>,
    waker: Option<Waker>,
}

impl<T> Replies<T> {
    /// Starts to wait for the answer to `request`. Call it under the lock that made the request.
    pub fn expect(&mut self, request: RequestId) -> Reply<T> {
        let slot = Arc::new(Mutex::new(Slot { answer: None, waker: None }));
        self.0.insert(request, slot.clone());
        Reply(slot)
    }

    /// Hands `answer` to whoever waits for it, if anyone does.
    pub fn resolve(&mut self, request: RequestId, answer: Result<T>, wakes: &mut Wakes) {
        if let Some(slot) = self.0.remove(&request) {
            let mut slot = lock(&slot);
            slot.answer = Some(answer);
            wakes.add(slot.waker.take());
        }
    }
}

impl<T> Default for Replies<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Future for Reply<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        let mut slot = lock(&self.0);
        let Some(answer) = slot.answer.take() else {
            slot.waker = Some(cx.waker().clone());
            return Poll::Pending;
        };
        Poll::Ready(answer)
    }
}
