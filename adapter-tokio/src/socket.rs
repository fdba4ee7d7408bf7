//! A TCP connection on tokio.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use tickmq_core::bytes::{BufMut, BytesMut};
use tickmq_core::driver::{READ_BYTES, Socket};
use tokio::io::{AsyncReadExt, AsyncWrite};
use tokio::net::TcpStream;

pub(crate) struct TokioSocket {
    stream: TcpStream,
    #[cfg(target_os = "linux")]
    muted: Option<tickmq_core::driver::ZeroedReads>,
}

impl TokioSocket {
    pub(crate) fn new(stream: TcpStream) -> Self {
        Self {
            stream,
            #[cfg(target_os = "linux")]
            muted: None,
        }
    }
}

impl Socket for TokioSocket {
    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut BytesMut,
    ) -> Poll<io::Result<usize>> {
        #[cfg(target_os = "linux")]
        if let Some(reads) = &mut self.muted {
            return reads.try_read(buffer, |space| Ok(nix::unistd::read(&self.stream, space)?));
        }
        let mut space = buffer.limit(READ_BYTES);
        pin!(self.stream.read_buf(&mut space)).poll(cx)
    }

    fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    // tokio's thread wakes for every arrival, whether or not a task waits, so the kernel is told to
    // keep small ones to itself. It reports what has gathered when the mark is lowered again.
    #[cfg(target_os = "linux")]
    fn set_muted(&mut self, is_muted: bool) -> io::Result<()> {
        use nix::sys::socket::setsockopt;
        use nix::{libc, setsockopt_impl, sockopt_impl};

        sockopt_impl!(LowWaterMark, SetOnly, libc::SOL_SOCKET, libc::SO_RCVLOWAT, usize);
        self.muted = is_muted.then(Default::default);
        Ok(setsockopt(&self.stream, LowWaterMark, &if is_muted { 48 << 10 } else { 1 })?)
    }
}
