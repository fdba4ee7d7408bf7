//! Keeping small arrivals from waking tokio's thread, which they do whether or not a task waits.

use std::io;
use std::task::Poll;

use nix::sys::socket::setsockopt;
use nix::{libc, setsockopt_impl, sockopt_impl};
use tickmq_core::bytes::BytesMut;
use tickmq_core::driver::ZeroedReads;
use tokio::net::TcpStream;

/// More than a rest gathers, and little enough that the kernel leaves its buffer as it is.
const MUTED_BYTES: usize = 48 << 10;

sockopt_impl!(LowWaterMark, SetOnly, libc::SOL_SOCKET, libc::SO_RCVLOWAT, usize);

#[derive(Default)]
pub(crate) struct Muting {
    is_muted: bool,
    /// There while the socket may hold bytes that tokio has not heard of.
    reads: Option<ZeroedReads>,
}

impl Muting {
    pub(crate) fn set(&mut self, stream: &TcpStream, is_muted: bool) -> io::Result<()> {
        setsockopt(stream, LowWaterMark, &if is_muted { MUTED_BYTES } else { 1 })?;
        *self = Self { is_muted, reads: Some(ZeroedReads::default()) };
        Ok(())
    }

    /// Reads without asking tokio whether there is anything, or gives `None` if tokio knows.
    pub(crate) fn read_past_tokio(
        &mut self,
        stream: &TcpStream,
        buffer: &mut BytesMut,
    ) -> Option<Poll<io::Result<usize>>> {
        let reads = self.reads.as_mut()?;
        let read = reads.try_read(buffer, |space| Ok(nix::unistd::read(stream, space)?));
        if read.is_pending() && !self.is_muted {
            self.reads = None;
            return None;
        }
        Some(read)
    }
}
