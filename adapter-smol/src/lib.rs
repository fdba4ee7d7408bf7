//! tickmq on smol, and with the feature `async-std` on async-std.
//!
//! This crate adds [`connect`] to `tickmq-core` and re-exports the rest. Each protocol is a feature
//! and a module: `stream` (a default), `amqp`, `nsq` and `disque`.

#![forbid(unsafe_code)]

use std::io::{self, IoSlice, Read};
use std::net::TcpStream;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use smol::io::{AsyncRead, AsyncWrite};
use smol::{Async, Timer};
use tickmq_core::bytes::BytesMut;
use tickmq_core::driver::{Clock, Connect, Dialing, Io, Socket, Task, ZeroedReads};
use tickmq_core::time::Time;
pub use tickmq_core::*;

/// Connects with any protocol's `Config`, and runs the client on smol's global executor.
pub fn connect<C: Connect>(config: C) -> Operation<C::Client> {
    connect_with(config, |driver| smol::spawn(driver).detach())
}

/// As [`connect`], but hands the client's task to `spawn`, for an executor of your own.
pub fn connect_with<C: Connect>(
    config: C,
    spawn: impl FnOnce(Task) + Send + 'static,
) -> Operation<C::Client> {
    Operation::new(async move {
        let io = SmolIo {
            origin: Instant::now(),
            timer: Timer::never(),
            deadline: None,
            caller: thread::current().id(),
            pause: Timer::never(),
        };
        let (driver, connected) = config.launch(io, fastrand::u64(..))?;
        spawn(driver);
        connected.await
    })
}

/// tickmq on async-std, which shares smol's reactor.
#[cfg(feature = "async-std")]
pub mod async_std {
    use super::{Connect, Operation, connect_with};

    /// Connects with any protocol's `Config`, and runs the client as an async-std task.
    pub fn connect<C: Connect>(config: C) -> Operation<C::Client> {
        connect_with(config, |driver| drop(::async_std::task::spawn(driver)))
    }
}

struct SmolIo {
    origin: Instant,
    timer: Timer,
    /// What `timer` is set to, until it fires.
    deadline: Option<Time>,
    /// The thread that connected.
    caller: ThreadId,
    pause: Timer,
}

impl Io for SmolIo {
    type Socket = SmolSocket;

    fn clock(&self) -> Clock {
        let origin = self.origin;
        Arc::new(move || Time::ZERO + origin.elapsed())
    }

    fn dial(&mut self, endpoint: &Endpoint) -> Dialing<SmolSocket> {
        let endpoint = endpoint.clone();
        Box::pin(async move {
            let stream = smol::net::TcpStream::connect((endpoint.host(), endpoint.port())).await?;
            stream.set_nodelay(true)?;
            Ok(SmolSocket { stream: stream.into(), reads: ZeroedReads::default(), is_muted: false })
        })
    }

    fn poll_timer(&mut self, cx: &mut Context<'_>, deadline: Time) -> Poll<()> {
        if self.deadline.replace(deadline) != Some(deadline) {
            self.timer.set_at(self.origin + (deadline - Time::ZERO));
        }
        Pin::new(&mut self.timer).poll(cx).map(|_| self.deadline = None)
    }

    // An executor runs a woken task 200 times before the future that was passed to its `run`. When
    // that future is the caller's, the driver lets it go first by waiting for the reactor.
    fn yield_now(&mut self, cx: &mut Context<'_>) {
        if thread::current().id() == self.caller {
            // A pause that is over before the reactor looks at it costs no timer of the system's.
            for nanos in [500, 2000, 8000] {
                self.pause.set_after(Duration::from_nanos(nanos));
                if Pin::new(&mut self.pause).poll(cx).is_pending() {
                    return;
                }
            }
        }
        cx.waker().wake_by_ref();
    }
}

struct SmolSocket {
    stream: Arc<Async<TcpStream>>,
    reads: ZeroedReads,
    is_muted: bool,
}

impl Socket for SmolSocket {
    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut BytesMut,
    ) -> Poll<io::Result<usize>> {
        if self.is_muted {
            return self.reads.try_read(buffer, |space| self.stream.get_ref().read(space));
        }
        if self.reads.take_drained() {
            // This saves a read that would find nothing. The reactor also reports bytes that are
            // there already, so its older reports can go unheeded.
            loop {
                ready!(self.stream.poll_readable(cx))?;
            }
        }
        self.reads.read_into(buffer, |space| Pin::new(&mut &*self.stream).poll_read(cx, space))
    }

    fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut &*self.stream).poll_write_vectored(cx, slices)
    }

    fn try_mute(&mut self) -> bool {
        // The timers of Windows are too coarse.
        self.is_muted = cfg!(unix);
        self.is_muted
    }

    fn unmute(&mut self) -> io::Result<()> {
        self.is_muted = false;
        Ok(())
    }
}
