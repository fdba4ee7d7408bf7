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
    muting: crate::muting::Muting,
}

impl TokioSocket {
    pub(crate) fn new(stream: TcpStream) -> Self {
        Self {
            stream,
            #[cfg(target_os = "linux")]
            muting: Default::default(),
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
        if let Some(read) = self.muting.read_past_tokio(&self.stream, buffer) {
            return read;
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

    #[cfg(target_os = "linux")]
    fn try_mute(&mut self) -> bool {
        self.muting.set(&self.stream, true).is_ok()
    }

    #[cfg(target_os = "linux")]
    fn unmute(&mut self) -> io::Result<()> {
        self.muting.set(&self.stream, false)
    }
}
