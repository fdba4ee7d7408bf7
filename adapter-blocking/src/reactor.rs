//! The loop of a client's thread: poll the driver, then wait on mio.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicU8, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use mio::net::TcpStream;
use mio::{Events, Interest, Registry, Token};
use tickmq_core::Endpoint;
use tickmq_core::driver::{Clock, Dialing, Io, Task};
use tickmq_core::handle::lock;
use tickmq_core::time::Time;

use crate::socket::{MioSocket, Readiness};

const WAKE_TOKEN: Token = Token(0);
pub(crate) const BOTH_WAYS: Interest = Interest::READABLE.add(Interest::WRITABLE);

pub(crate) struct Reactor {
    poll: mio::Poll,
    signal: Arc<Signal>,
    sources: Arc<Sources>,
}

/// What the driver waits for. There is one task, so any of them simply has it polled.
pub(crate) struct Sources {
    pub(crate) registry: Registry,
    sockets: Mutex<BTreeMap<Token, Arc<Readiness>>>,
    last_token: AtomicUsize,
    deadline: Mutex<Option<Instant>>,
}

pub(crate) struct MioIo {
    origin: Instant,
    sources: Arc<Sources>,
}

impl Reactor {
    pub(crate) fn new() -> io::Result<(Self, MioIo)> {
        let poll = mio::Poll::new()?;
        let waker = mio::Waker::new(poll.registry(), WAKE_TOKEN)?;
        let signal = Arc::new(Signal { waker, state: AtomicU8::new(Signal::RUNNING) });
        let sources = Arc::new(Sources {
            registry: poll.registry().try_clone()?,
            sockets: Mutex::default(),
            last_token: AtomicUsize::new(WAKE_TOKEN.0),
            deadline: Mutex::default(),
        });
        let io = MioIo { origin: Instant::now(), sources: sources.clone() };
        Ok((Self { poll, signal, sources }, io))
    }

    pub(crate) fn run(mut self, mut driver: Task) {
        let waker = Waker::from(self.signal.clone());
        let mut events = Events::with_capacity(64);
        while driver.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
            let deadline = lock(&self.sources.deadline).take();
            let timeout = match self.signal.try_sleep() {
                true => deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())),
                false => Some(Duration::ZERO),
            };
            let polled = self.poll.poll(&mut events, timeout);
            self.signal.state.swap(Signal::RUNNING, AcqRel);
            if polled.is_err_and(|error| error.kind() != io::ErrorKind::Interrupted) {
                // Dropping the driver fails every waiting call.
                return;
            }
            let sockets = lock(&self.sources.sockets);
            for event in &events {
                if let Some(readiness) = sockets.get(&event.token()) {
                    readiness.note(event);
                }
            }
        }
    }
}

impl Sources {
    pub(crate) fn register(&self, stream: &mut TcpStream) -> io::Result<(Token, Arc<Readiness>)> {
        let token = Token(self.last_token.fetch_add(1, AcqRel) + 1);
        self.registry.register(stream, token, BOTH_WAYS)?;
        Ok((token, lock(&self.sockets).entry(token).or_default().clone()))
    }

    pub(crate) fn forget(&self, token: Token) {
        lock(&self.sockets).remove(&token);
    }
}

impl Io for MioIo {
    type Socket = MioSocket;

    fn clock(&self) -> Clock {
        let origin = self.origin;
        Arc::new(move || Time::ZERO + origin.elapsed())
    }

    fn dial(&mut self, endpoint: &Endpoint) -> Dialing<MioSocket> {
        Box::pin(MioSocket::connect(self.sources.clone(), endpoint.clone()))
    }

    fn poll_timer(&mut self, _: &mut Context<'_>, deadline: Time) -> Poll<()> {
        let deadline = self.origin + (deadline - Time::ZERO);
        if deadline <= Instant::now() {
            return Poll::Ready(());
        }
        *lock(&self.sources.deadline) = Some(deadline);
        Poll::Pending
    }
}

/// Wakes the thread, with a system call only if it sleeps.
struct Signal {
    waker: mio::Waker,
    state: AtomicU8,
}

impl Signal {
    const RUNNING: u8 = 0;
    const WOKEN: u8 = 1;
    const SLEEPING: u8 = 2;

    fn try_sleep(&self) -> bool {
        self.state.compare_exchange(Self::RUNNING, Self::SLEEPING, Release, Acquire).is_ok()
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.swap(Self::WOKEN, AcqRel) == Self::SLEEPING {
            self.waker.wake().expect("the descriptor lives as long as this waker");
        }
    }
}
