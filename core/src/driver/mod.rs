//! The one run loop, for any machine on any runtime.
//!
//! An adapter implements [`Io`] and spawns the task that [`Connect::launch`] returns.

mod io;
mod rest;
mod socket_state;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

pub use self::io::{Clock, Dialing, Io, READ_BYTES, Socket, ZeroedReads};
use self::socket_state::{Open, SocketState};
use crate::handle::{Core, Handle, News, Operation, Router, Shared};
use crate::machine::{Action, ConnId, Input, Machine};
use crate::time::Time;
use crate::{Endpoint, Error, ErrorKind, Result};

/// After this much on one socket the driver lets consumers run, while the bytes are in the cache.
const TURN_BYTES: usize = 256 << 10;

/// A client's driver, to be spawned. It ends when the client is closed or all handles are gone.
pub type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

/// A protocol's configuration, from which an adapter makes that protocol's client.
pub trait Connect: Send + 'static {
    /// The handle that the application gets.
    type Client: Send + 'static;

    /// Returns the driver, and an operation that gives the client once the driver has connected.
    fn launch<I: Io>(self, io: I, seed: u64) -> Result<(Task, Operation<Self::Client>)>;
}

/// Pairs a machine with a driver over `io`.
pub fn launch<R: Router, I: Io>(machine: R::Machine, router: R, io: I) -> (Task, Handle<R>) {
    let shared = Arc::new(Shared::new(machine, router, io.clock()));
    let driver = Driver {
        shared: shared.clone(),
        io,
        sockets: BTreeMap::new(),
        actions: VecDeque::new(),
        now: Time::ZERO,
        timer: None,
        has_more_to_do: false,
    };
    (Box::pin(driver), Handle::new(shared))
}

struct Driver<R: Router, I: Io> {
    shared: Arc<Shared<R>>,
    io: I,
    sockets: BTreeMap<ConnId, (Endpoint, SocketState<I::Socket>)>,
    actions: VecDeque<Action>,
    now: Time,
    /// What the runtime's timer is set to. It is only moved earlier, which saves most resets.
    timer: Option<Time>,
    /// A socket was left before it would block, so no wake-up is registered for it.
    has_more_to_do: bool,
}

impl<R: Router, I: Io> Future for Driver<R, I> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let driver = &mut *self;
        driver.has_more_to_do = false;
        loop {
            // Reading comes before ticking, so that a late turn does not mistake it for silence.
            driver.now = driver.shared.now();
            driver.for_each_socket(cx, Self::read);
            let now = driver.now;
            driver.with_core(cx, |core| core.tick(now));
            driver.for_each_socket(cx, Self::write);
            // A step on one socket can leave work on another that already had its turn.
            driver.has_more_to_do |= driver.sockets.values().any(|(_, socket)| socket.is_waiting());

            let rest_end = driver.sockets.values().filter_map(|(_, it)| it.rest_end()).min();
            let timer = rest_end.or(driver.timer);
            let Some(parked) = driver.shared.park(cx.waker(), timer) else {
                if driver.has_more_to_do {
                    break;
                }
                continue;
            };
            if parked.is_finished {
                return Poll::Ready(());
            }
            driver.timer = parked.until;
            if driver.timer.is_none_or(|until| driver.io.poll_timer(cx, until).is_pending()) {
                break;
            }
            driver.timer = None;
        }
        if driver.has_more_to_do {
            driver.io.yield_now(cx);
        }
        Poll::Pending
    }
}

impl<R: Router, I: Io> Driver<R, I> {
    fn for_each_socket(
        &mut self,
        cx: &mut Context<'_>,
        step: fn(&mut Self, &mut Context<'_>, ConnId) -> Result<()>,
    ) {
        let mut after = Bound::Unbounded;
        while let Some((&conn, _)) = self.sockets.range((after, Bound::Unbounded)).next() {
            if let Err(error) = step(self, cx, conn) {
                self.fail(cx, conn, error);
            }
            after = Bound::Excluded(conn);
        }
    }

    fn read(&mut self, cx: &mut Context<'_>, conn: ConnId) -> Result<()> {
        let now = self.now;
        if let Some((_, socket)) = self.sockets.get_mut(&conn)
            && socket.poll_dial(cx)?
        {
            self.with_core(cx, |core| core.machine.handle(now, Input::Connected(conn)));
        }
        let open = open_socket(&mut self.sockets, conn);
        if open.is_none_or(|open| open.is_resting(now)) {
            return Ok(());
        }
        let (mut turn_bytes, mut news) = (0, News::default());
        while let Some(open) = open_socket(&mut self.sockets, conn).filter(|open| !open.is_paused) {
            if turn_bytes >= TURN_BYTES {
                // What is left in the socket is not to wait for the end of a rest.
                (self.has_more_to_do, news.has_other) = (true, true);
                break;
            }
            if !open.has_backlog {
                let Poll::Ready(count) = open.poll_read(cx)? else { break };
                self.shared.traffic.note_read(count);
                turn_bytes += count;
                news.bytes += count;
            }
            open.has_backlog = open.link.decode()?;
            let bytes = open.link.received();
            let held = bytes.len();
            if held > 0 {
                let receive = |core: &mut Core<R>| core.receive(now, conn, bytes, &mut news);
                self.shared.drive(&mut self.actions, receive);
                // After a large frame its consumer runs first, which frees the buffer for the next.
                turn_bytes = turn_bytes.max(held - bytes.len());
                self.act(cx);
            }
        }
        if let Some(open) = open_socket(&mut self.sockets, conn) {
            self.has_more_to_do |= open.rest_after(now, news)?;
        }
        Ok(())
    }

    fn write(&mut self, cx: &mut Context<'_>, conn: ConnId) -> Result<()> {
        let now = self.now;
        let mut has_transmitted = false;
        while let Some(open) = open_socket(&mut self.sockets, conn) {
            match open.poll_flush(cx, &self.shared.traffic) {
                Poll::Ready(Ok(())) if open.wants_transmit && !has_transmitted => {}
                Poll::Ready(Err(error)) => return Err(error),
                _ => break,
            }
            (has_transmitted, open.wants_transmit) = (true, false);
            let out = open.link.for_transmit();
            self.shared.drive(&mut self.actions, |core| core.transmit(now, conn, out));
            self.act(cx);
        }
        Ok(())
    }

    fn fail(&mut self, cx: &mut Context<'_>, conn: ConnId, error: Error) {
        if let Some((endpoint, _)) = self.sockets.remove(&conn) {
            let (now, input) = (self.now, Input::Closed(conn, error.at(&endpoint)));
            self.with_core(cx, |core| core.machine.handle(now, input));
        }
    }

    fn with_core(&mut self, cx: &mut Context<'_>, step: impl FnOnce(&mut Core<R>)) {
        self.shared.drive(&mut self.actions, step);
        self.act(cx);
    }

    /// Carries out the actions that the last step under the lock left.
    fn act(&mut self, cx: &mut Context<'_>) {
        while let Some(action) = self.actions.pop_front() {
            let (Action::Connect(conn, _)
            | Action::Transmit(conn)
            | Action::Upgrade(conn, _)
            | Action::PauseReads(conn)
            | Action::ResumeReads(conn)
            | Action::Close(conn)) = action;
            match (action, open_socket(&mut self.sockets, conn)) {
                (Action::Connect(_, endpoint), _) => {
                    let dialing = SocketState::Dialing(self.io.dial(&endpoint), self.now);
                    self.sockets.insert(conn, (endpoint, dialing));
                    self.has_more_to_do = true;
                }
                (Action::Close(_), open) => {
                    if let Some(open) = open {
                        open.link.finish();
                        // Whatever happens to these last bytes, the machine has moved on.
                        let _ = open.poll_flush(cx, &self.shared.traffic);
                    }
                    self.sockets.remove(&conn);
                }
                (Action::Transmit(_), Some(open)) => open.wants_transmit = true,
                (Action::PauseReads(_), Some(open)) => open.is_paused = true,
                (Action::ResumeReads(_), Some(open)) => {
                    (open.is_paused, open.has_backlog, self.has_more_to_do) = (false, true, true);
                }
                (Action::Upgrade(_, layer), Some(open)) => match open.link.upgrade(&layer) {
                    Ok(()) => (open.has_backlog, self.has_more_to_do) = (true, true),
                    Err(error) => self.fail(cx, conn, error),
                },
                (_, None) => {}
            }
        }
    }
}

impl<R: Router, I: Io> Drop for Driver<R, I> {
    fn drop(&mut self) {
        self.sockets.clear();
        let cause = Error::new(ErrorKind::Closed, "the runtime that ran the client has shut down");
        self.shared.stop(self.now, cause);
    }
}

fn open_socket<S>(
    sockets: &mut BTreeMap<ConnId, (Endpoint, SocketState<S>)>,
    conn: ConnId,
) -> Option<&mut Open<S>> {
    match sockets.get_mut(&conn)? {
        (_, SocketState::Open(open)) => Some(open),
        (_, SocketState::Dialing(..)) => None,
    }
}
