//! tickmq on tokio, with either scheduler.
//!
//! This crate adds [`connect`] to `tickmq-core` and re-exports the rest. Each protocol is a feature
//! and a module: `stream` (a default), `amqp`, `nsq` and `disque`.

#![forbid(unsafe_code)]

#[cfg(target_os = "linux")]
mod muting;
mod socket;

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};

use tickmq_core::driver::{Clock, Connect, Dialing, Io};
use tickmq_core::time::Time;
pub use tickmq_core::*;
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep_until};

use self::socket::TokioSocket;

/// Connects with any protocol's `Config`, and runs the client as a task of the current runtime.
///
/// # Panics
///
/// When awaited outside a tokio runtime that has I/O and time enabled.
pub fn connect<C: Connect>(config: C) -> Operation<C::Client> {
    Operation::new(async move {
        let origin = Instant::now();
        let io = TokioIo { origin, timer: Box::pin(sleep_until(origin)) };
        let (driver, connected) = config.launch(io, fastrand::u64(..))?;
        tokio::spawn(driver);
        connected.await
    })
}

struct TokioIo {
    origin: Instant,
    timer: Pin<Box<Sleep>>,
}

impl Io for TokioIo {
    type Socket = TokioSocket;

    fn clock(&self) -> Clock {
        let origin = self.origin;
        Arc::new(move || Time::ZERO + origin.elapsed())
    }

    fn dial(&mut self, endpoint: &Endpoint) -> Dialing<TokioSocket> {
        let endpoint = endpoint.clone();
        Box::pin(async move {
            let stream = TcpStream::connect((endpoint.host(), endpoint.port())).await?;
            stream.set_nodelay(true)?;
            Ok(TokioSocket::new(stream))
        })
    }

    fn poll_timer(&mut self, cx: &mut Context<'_>, deadline: Time) -> Poll<()> {
        let deadline = self.origin + (deadline - Time::ZERO);
        if self.timer.deadline() != deadline {
            self.timer.as_mut().reset(deadline);
        }
        self.timer.as_mut().poll(cx)
    }

    // A plain wake would put the driver ahead of the future in `block_on` dozens of times over.
    fn yield_now(&mut self, cx: &mut Context<'_>) {
        let _ = pin!(tokio::task::yield_now()).poll(cx);
    }
}
