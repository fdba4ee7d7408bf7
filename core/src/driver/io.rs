//! What the driver needs from a runtime.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::BytesMut;

use crate::Endpoint;
use crate::time::Time;

/// The most to read at once, so that it is still in the cache when it is decoded.
pub const READ_BYTES: usize = 256 << 10;

/// A monotonic clock that any thread may read.
pub type Clock = Arc<dyn Fn() -> Time + Send + Sync>;

/// A connection being resolved and opened. Dropping it gives the attempt up.
pub type Dialing<S> = Pin<Box<dyn Future<Output = io::Result<S>> + Send>>;

/// A runtime's sockets and timer, for one driver.
pub trait Io: Send + Unpin + 'static {
    /// An open TCP connection.
    type Socket: Socket;

    /// The clock by which deadlines are given.
    fn clock(&self) -> Clock;

    /// Resolves `endpoint` and connects to it, with Nagle's algorithm off.
    fn dial(&mut self, endpoint: &Endpoint) -> Dialing<Self::Socket>;

    /// Ready once the clock has reached `deadline`, which replaces any earlier one.
    fn poll_timer(&mut self, cx: &mut Context<'_>, deadline: Time) -> Poll<()>;

    /// Has the driver polled again after other tasks have had their turn.
    fn yield_now(&mut self, cx: &mut Context<'_>) {
        cx.waker().wake_by_ref();
    }
}

/// A non-blocking byte stream. Dropping it closes it.
pub trait Socket: Send + Unpin + 'static {
    /// Appends up to [`READ_BYTES`] to `buffer`, within its spare capacity. Zero bytes mean the end of the stream.
    fn poll_read(&mut self, cx: &mut Context<'_>, buffer: &mut BytesMut)
    -> Poll<io::Result<usize>>;

    /// Writes some of `slices`. Once this finds the connection broken or reset, reads must give
    /// what is left and then end.
    fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>>;

    /// Has arriving bytes wake nothing, though a read still finds them: the driver will read by the
    /// clock. It needs a timer that is good to a millisecond. Declining costs only CPU.
    fn try_mute(&mut self) -> bool {
        false
    }

    /// Ends the muting. Reads must then give what came meanwhile.
    fn unmute(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Serves [`Socket::poll_read`] from a reader that needs initialised memory.
///
/// It zeroes only about as much as recent reads have filled.
#[derive(Debug, Default)]
pub struct ZeroedReads {
    recent_bytes: usize,
    is_drained: bool,
}

impl ZeroedReads {
    /// Lets `read` fill some of the spare capacity of `buffer`.
    pub fn read_into(
        &mut self,
        buffer: &mut BytesMut,
        read: impl FnOnce(&mut [u8]) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let start = buffer.len();
        let offered = (self.recent_bytes * 2).clamp(4 << 10, READ_BYTES);
        buffer.resize(buffer.capacity().min(start + offered), 0);
        let result = read(&mut buffer[start..]);
        let count = if let Poll::Ready(Ok(count)) = result { count } else { 0 };
        self.is_drained = count > 0 && start + count < buffer.len();
        buffer.truncate(start + count);
        self.recent_bytes = count.max(self.recent_bytes / 2);
        result
    }

    /// Serves a [muted](Socket::try_mute) socket, with a `read` that does not block.
    pub fn try_read(
        &mut self,
        buffer: &mut BytesMut,
        read: impl FnOnce(&mut [u8]) -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        if self.take_drained() {
            return Poll::Pending;
        }
        self.read_into(buffer, |space| match read(space) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Poll::Pending,
            result => Poll::Ready(result),
        })
    }

    /// Says, once, that the last read left space unused, so that the socket was empty then.
    pub fn take_drained(&mut self) -> bool {
        std::mem::take(&mut self.is_drained)
    }
}
