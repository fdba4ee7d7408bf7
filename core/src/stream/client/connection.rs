//! The handle of one low-level connection.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_core::Stream;

use crate::driver::{self, Connect, Io, Task};
use crate::handle::{Core, Handle, Replies, Router, Waiters, receiver_methods};
use crate::machine::RequestId;
use crate::setters::setters;
use crate::stream::wire::{ClientFrame, Request, Response, ServerFrame};
use crate::stream::{Config, ConnectionMachine, ConnectionMachineEvent, ServerInfo};
use crate::time::Time;
use crate::{Error, ErrorKind, Operation, Result};

const OPENING: RequestId = RequestId(0);

/// A [`Config`] for which an adapter's `connect` gives a low-level [`RawConnection`].
#[derive(Debug, Clone)]
#[must_use]
pub struct RawConfig {
    config: Config,
    max_queued_bytes: usize,
}

impl RawConfig {
    setters! {
        /// Bounds each direction's queue, give or take one frame or read: 16 MiB by default. Past
        /// it `send` waits, or reading pauses.
        max_queued_bytes: usize,
    }
}

impl Config {
    /// Makes `connect` give one low-level [`RawConnection`] instead of a client.
    pub fn raw(self) -> RawConfig {
        RawConfig { config: self, max_queued_bytes: 16 << 20 }
    }
}

/// One connection, for those who choose ids, grant credit and answer the broker themselves.
///
/// As a `Stream` it yields the frames that the broker sends unasked. Clones share that queue.
/// While more than [`RawConfig::max_queued_bytes`] of it is unread, nothing more is read, replies
/// included. It repairs nothing.
///
/// ```
/// # use tickmq_core::stream::{RawConnection, wire::*};
/// # async fn run(mut connection: RawConnection) -> tickmq_core::Result<()> {
/// let (stream, offset, properties) = ("orders".into(), Offset::First, Map::new());
/// let subscribe = Request::Subscribe { subscription: 0, stream, offset, credit: 1, properties };
/// connection.request(subscribe).await?.code.check()?;
/// while let Some(frame) = connection.next().await {
///     if let ServerFrame::Deliver { subscription, .. } = frame? {
///         connection.send(ClientFrame::Credit { subscription, credit: 1 }).await?;
///     }
/// }
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct RawConnection {
    handle: Handle<ConnectionRouter>,
    server: ServerInfo,
    timeout: Duration,
}

impl Connect for RawConfig {
    type Client = RawConnection;

    fn launch<I: Io>(self, io: I, _seed: u64) -> Result<(Task, Operation<RawConnection>)> {
        let Self { config, max_queued_bytes } = self;
        let timeout = config.request_timeout;
        let mut router = ConnectionRouter { max_queued_bytes, ..ConnectionRouter::default() };
        let opened = router.opening.expect(OPENING);
        let (task, handle) =
            driver::launch(ConnectionMachine::new(config, io.clock()())?, router, io);
        Ok((
            task,
            Operation::new(
                async move { Ok(RawConnection { server: opened.await?, handle, timeout }) },
            ),
        ))
    }
}

impl RawConnection {
    /// What the handshake told of the broker.
    pub fn server(&self) -> &ServerInfo {
        &self.server
    }

    /// Sends a command and gives its response, whatever the code.
    pub fn request(&self, request: Request) -> Operation<Response> {
        let handle = self.handle.clone();
        Operation::new(async move {
            handle
                .with_now(|core, now| {
                    core.machine.request(now, request).map(|id| core.router.replies.expect(id))
                })?
                .await
        })
    }

    /// Queues a frame that gets no response, such as Publish or Credit, once there is room.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped before it is ready, the frame is not sent.
    pub async fn send(&self, frame: ClientFrame) -> Result<()> {
        let mut patience = self.handle.sleep(self.timeout);
        poll_fn(|cx| {
            let sent = self.handle.with(|core| {
                if core.machine.queued_bytes() <= core.router.max_queued_bytes {
                    return Some(core.machine.send(&frame));
                }
                core.router.senders.register(cx.waker());
                None
            });
            let stalled = |()| Err(Error::new(ErrorKind::Timeout, "the broker is not reading"));
            sent.map_or_else(|| Pin::new(&mut patience).poll(cx).map(stalled), Poll::Ready)
        })
        .await
    }

    receiver_methods!();

    /// Sends Close and waits for the connection to end.
    pub fn close(&self) -> Operation<()> {
        self.handle.close()
    }

    fn handle(&self) -> &Handle<ConnectionRouter> {
        &self.handle
    }
}

impl Stream for RawConnection {
    type Item = Result<ServerFrame>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.handle.with_now(|core, now| ConnectionRouter::poll_pushed(core, now, cx.waker()))
    }
}

#[derive(Debug, Default)]
struct ConnectionRouter {
    opening: Replies<ServerInfo>,
    replies: Replies<Response>,
    pushed: VecDeque<Result<ServerFrame>>,
    pushed_bytes: usize,
    max_queued_bytes: usize,
    is_paused: bool,
    has_ended: bool,
    readers: Waiters,
    senders: Waiters,
}

impl ConnectionRouter {
    fn poll_pushed(
        core: &mut Core<Self>,
        now: Time,
        waker: &Waker,
    ) -> Poll<Option<Result<ServerFrame>>> {
        let router = &mut core.router;
        let next = router.pushed.pop_front();
        if next.is_none() && !router.has_ended {
            router.readers.register(waker);
            return Poll::Pending;
        }
        router.pushed_bytes -= next.iter().flatten().map(cost).sum::<usize>();
        if router.pushed_bytes <= router.max_queued_bytes / 2
            && std::mem::take(&mut router.is_paused)
        {
            core.machine.set_listening(now, true);
        }
        Poll::Ready(next)
    }
}

impl Router for ConnectionRouter {
    type Machine = ConnectionMachine;

    fn route(core: &mut Core<Self>, event: ConnectionMachineEvent) {
        let Core { machine, router, wakes, .. } = core;
        match event {
            ConnectionMachineEvent::Opened(server) => {
                router.opening.resolve(OPENING, Ok(server), wakes)
            }
            ConnectionMachineEvent::Answered(request, answer) => {
                router.replies.resolve(request, answer, wakes)
            }
            ConnectionMachineEvent::Transmitted => router.senders.notify(wakes),
            ConnectionMachineEvent::Pushed(frame) => {
                router.pushed_bytes += cost(&frame);
                router.pushed.push_back(Ok(frame));
                router.readers.notify(wakes);
                if router.pushed_bytes > router.max_queued_bytes
                    && !std::mem::replace(&mut router.is_paused, true)
                {
                    // The time matters only when reading resumes.
                    machine.set_listening(Time::ZERO, false);
                }
            }
            ConnectionMachineEvent::Closed(cause) => {
                router.opening.resolve(OPENING, Err(cause.clone()), wakes);
                router.pushed.extend((cause.kind() != ErrorKind::Closed).then_some(Err(cause)));
                router.has_ended = true;
                router.readers.notify(wakes);
                router.senders.notify(wakes);
            }
        }
    }
}

/// About how much memory a frame holds.
fn cost(frame: &ServerFrame) -> usize {
    size_of::<ServerFrame>()
        + match frame {
            ServerFrame::Deliver { chunk, .. } => chunk.data.len(),
            ServerFrame::PublishConfirm { ids, .. } => ids.iter().count() * 8,
            ServerFrame::PublishError { errors, .. } => size_of_val(&errors[..]),
            _ => 0,
        }
}
