//! What the handles of every protocol are made of: the state they share with the driver, and
//! their futures.
//!
//! Applications meet only the futures. The rest is public for protocols built outside this crate.

mod backlog;
mod confirm;
mod ledger;
mod news;
mod operation;
mod receive;
mod reply;
mod room;
mod sender;
mod sending;
mod session;
mod shared;
mod sleep;
mod state_changes;
mod wakes;

pub use confirm::{Confirm, Confirms};
pub(crate) use news::News;
pub use operation::Operation;
pub use receive::{Budget, Next, NextMany, NextTimeout};
pub use reply::{Replies, Reply};
pub use sender::Sender;
pub use sending::{Outgoing, SendBatch, Sending};
pub use session::Handle;
pub use shared::{Core, Router};
pub(crate) use shared::{Shared, Traffic};
pub use sleep::Sleep;
pub use state_changes::StateChanges;
pub use wakes::{Line, Place, Waiters, Wakes};

#[allow(unused_imports, reason = "a build may have no protocol")]
pub(crate) use {receive::receiver_methods, sending::sender_methods};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks even after a panic elsewhere, so that waiting calls can still be told of it.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
