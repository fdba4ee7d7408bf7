//! Pacing a sender that has outrun its socket.

use std::time::Duration;

/// What a producer has been given since the driver last took bytes for a socket.
///
/// A sender that is faster than the socket keeps its window full of unwritten messages, which have
/// left the cache by the time the system copies them. It has to wait either way, so once it has
/// filled the window like that, it waits for the socket before each further batch.
/// Only a lone sender is paced: every transmit would wake all of a crowd, for a few of them to go.
#[derive(Debug, Default)]
pub(super) struct Backlog {
    bytes: usize,
    /// The driver's count of transmits when `bytes` was zero.
    transmits: u64,
    is_paced: bool,
    /// A send waits for the next transmit.
    is_awaited: bool,
}

impl Backlog {
    /// A socket that takes nothing for this long has stalled, and the window is there for that.
    pub(super) const PATIENCE: Duration = Duration::from_millis(100);
    const BATCH_BYTES: usize = 512 << 10;
    const OUTRUN_BYTES: usize = 1 << 20;

    /// Whether a send should wait for the driver's next transmit.
    #[inline]
    pub(super) fn is_long(&mut self, transmits: u64) -> bool {
        if self.transmits != transmits {
            (self.transmits, self.bytes, self.is_awaited) = (transmits, 0, false);
        }
        self.is_paced && self.bytes >= Self::BATCH_BYTES
    }

    /// Whether a send that found the backlog long is the only one, and so is to wait.
    pub(super) fn admits_waiter(&mut self, has_waited: bool) -> bool {
        let is_taken = std::mem::replace(&mut self.is_awaited, true);
        self.is_paced = has_waited || !is_taken;
        self.is_paced
    }

    #[inline]
    pub(super) fn add(&mut self, bytes: usize) {
        self.bytes = self.bytes.saturating_add(bytes);
    }

    pub(super) fn note_full_window(&mut self) {
        self.is_paced |= self.bytes >= Self::OUTRUN_BYTES;
    }

    /// Gives the sender its whole window again.
    pub(super) fn stop_pacing(&mut self) {
        self.is_paced = false;
    }
}
