//! One socket of a driver, from dialling on.

use std::io::{self, IoSlice};
use std::task::{Context, Poll, ready};

use bytes::Buf;

use super::rest::Rests;
use super::{Dialing, Socket};
use crate::handle::{News, Traffic};
use crate::link::Link;
use crate::time::Time;
use crate::{Error, ErrorKind, Result};

pub(super) enum SocketState<S> {
    /// Since this time.
    Dialing(Dialing<S>, Time),
    Open(Box<Open<S>>),
}

pub(super) struct Open<S> {
    socket: S,
    pub(super) link: Link,
    pub(super) wants_transmit: bool,
    pub(super) is_paused: bool,
    /// The link holds bytes that the machine should see before anything more is read.
    pub(super) has_backlog: bool,
    is_write_blocked: bool,
    rests: Rests,
}

impl<S: Socket> SocketState<S> {
    /// Whether the socket has just opened.
    pub(super) fn poll_dial(&mut self, cx: &mut Context<'_>) -> Result<bool> {
        let Self::Dialing(dialing, since) = self else { return Ok(false) };
        let Poll::Ready(dialed) = dialing.as_mut().poll(cx) else { return Ok(false) };
        let socket = dialed.map_err(|error| {
            Error::from_cause(ErrorKind::Connect, error).context("cannot connect")
        })?;
        *self = Self::Open(Box::new(Open {
            socket,
            link: Link::default(),
            wants_transmit: false,
            is_paused: false,
            has_backlog: false,
            is_write_blocked: false,
            rests: Rests::new(*since),
        }));
        Ok(true)
    }

    /// Whether the machine has bytes for a socket that could take them.
    pub(super) fn is_waiting(&self) -> bool {
        matches!(self, Self::Open(open) if open.wants_transmit && !open.is_write_blocked)
    }

    /// When to read a socket whose bytes wake nothing.
    pub(super) fn rest_end(&self) -> Option<Time> {
        if let Self::Open(open) = self { open.rests.end() } else { None }
    }
}

impl<S: Socket> Open<S> {
    /// Reads once. The end of the stream is an error, since the machine did not ask for it.
    pub(super) fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Result<usize>> {
        Poll::Ready(match ready!(self.socket.poll_read(cx, self.link.for_reading())) {
            Ok(0) => Err(Error::new(ErrorKind::ConnectionLost, "the peer closed the connection")),
            read => read.map_err(lost),
        })
    }

    pub(super) fn is_resting(&self, now: Time) -> bool {
        self.rests.is_too_early(now)
    }

    /// Starts a rest, goes on to the next, or listens again, by what the reads of a turn brought.
    /// Returns whether it must be read once more, to leave a waker.
    pub(super) fn rest_after(&mut self, now: Time, news: News) -> Result<bool> {
        let was_muted = self.rests.end().is_some();
        self.rests.note(now, news, self.is_write_blocked);
        match (was_muted, self.rests.end().is_some()) {
            (false, true) if !self.socket.try_mute() => self.rests.start_over(),
            (true, false) => return self.socket.unmute().map(|()| true).map_err(lost),
            _ => {}
        }
        Ok(false)
    }

    /// Writes until the link is empty.
    pub(super) fn poll_flush(
        &mut self,
        cx: &mut Context<'_>,
        traffic: &Traffic,
    ) -> Poll<Result<()>> {
        let queue = self.link.encode()?;
        self.is_write_blocked = true;
        while !queue.is_empty() {
            let mut slices = [IoSlice::new(&[]); 128];
            let count = queue.chunks_vectored(&mut slices);
            let written = match ready!(self.socket.poll_write(cx, &slices[..count])) {
                // The peer may have said why it hung up, in bytes that the runtime has yet to notice.
                // Reading them ends with an error too.
                Err(error) if is_hang_up(&error) && !self.is_paused => return Poll::Pending,
                Err(error) => return Poll::Ready(Err(lost(error))),
                Ok(0) => return Poll::Ready(Err(lost(io::ErrorKind::WriteZero.into()))),
                Ok(written) => written,
            };
            traffic.note_write(written);
            queue.advance(written);
        }
        self.is_write_blocked = false;
        Poll::Ready(Ok(()))
    }
}

fn is_hang_up(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset};
    matches!(error.kind(), BrokenPipe | ConnectionAborted | ConnectionReset)
}

fn lost(error: io::Error) -> Error {
    Error::from_cause(ErrorKind::ConnectionLost, error).context("the connection was lost")
}
