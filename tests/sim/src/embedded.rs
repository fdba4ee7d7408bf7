//! A model broker on real loopback sockets.

use std::collections::BTreeMap;
use std::io::{self, IoSlice, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::{Instant, SystemTime};
use std::{fmt, thread};

use fastrand::Rng;
use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Registry, Token};
use tickmq_core::Endpoint;
use tickmq_core::bytes::Buf;
use tickmq_core::driver::ZeroedReads;
use tickmq_core::handle::lock;
use tickmq_core::time::Time;

use crate::model::{Breach, Host, Listener, Model, NodeState, Peer, Serve, Server};

/// Stands for the waker and every listener. A connection's token is its [`Peer`].
const CONTROL: Token = Token(0);

/// An in-memory broker on free ports of 127.0.0.1, served by a thread until this is dropped.
///
/// # Panics
///
/// When dropped, if a client broke the protocol and [`Embedded::take_breach`] was not told of it.
pub struct Embedded<M: Model> {
    state: Arc<Mutex<State<M>>>,
    waker: mio::Waker,
    thread: Option<thread::JoinHandle<()>>,
}

struct State<M: Model> {
    server: Server<M>,
    origin: Instant,
    registry: Registry,
    listeners: BTreeMap<Listener, TcpListener>,
    sockets: BTreeMap<Peer, Socket>,
    is_stopping: bool,
}

struct Socket {
    stream: TcpStream,
    reads: ZeroedReads,
    /// mio reports edges, so this stays set until a read would block.
    is_readable: bool,
}

impl<M: Model> Embedded<M> {
    /// Binds the model's ports and starts its nodes.
    pub fn start(model: M) -> io::Result<Self> {
        let poll = mio::Poll::new()?;
        let registry = poll.registry().try_clone()?;
        let (mut listeners, mut endpoints) = (BTreeMap::new(), Vec::new());
        for listener in model.listeners() {
            let socket = bind(&registry, 0)?;
            endpoints.push((listener, Endpoint::new("127.0.0.1", socket.local_addr()?.port())));
            listeners.insert(listener, socket);
        }
        let unix_time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let mut server = Server::new(model, endpoints, Rng::with_seed(0), unix_time);
        server.start(Time::ZERO);
        let waker = mio::Waker::new(&registry, CONTROL)?;
        let (origin, sockets) = (Instant::now(), BTreeMap::new());
        let state = State { server, origin, registry, listeners, sockets, is_stopping: false };
        let state = Arc::new(Mutex::new(state));
        let served = state.clone();
        let builder = thread::Builder::new().name("tickmq-embedded".to_owned());
        let thread = Some(builder.spawn(move || serve(poll, &served))?);
        Ok(Self { state, waker, thread })
    }

    /// The URL for a client.
    pub fn url(&self) -> String {
        lock(&self.state).server.url()
    }

    /// The address of a node's first listener.
    pub fn endpoint(&self, node: usize) -> Endpoint {
        lock(&self.state).server.endpoint(node)
    }

    /// Reads or changes the model.
    pub fn with<T>(&self, step: impl FnOnce(&mut M, &mut Host<M::Timer>) -> T) -> T {
        self.control(|state, now| state.server.with(now, step))
    }

    /// Kills a node: its connections end and its ports close.
    pub fn crash(&self, node: usize) {
        self.control(|state, now| {
            state.server.set_node_state(now, node, NodeState::Crashed);
            state.listeners.retain(|listener, _| listener.node != node);
            state.sockets.retain(|&peer, _| state.server.node_of(peer).is_some());
        });
    }

    /// Starts a crashed node on its old ports, which fails if another program has taken one.
    pub fn restart(&self, node: usize) -> io::Result<()> {
        // An outgoing connection, or a child process that is just starting, can hold one briefly.
        for _ in 0..500 {
            match self.try_restart(node) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                    std::thread::sleep(std::time::Duration::from_millis(20));
                }
                result => return result,
            }
        }
        self.try_restart(node)
    }

    fn try_restart(&self, node: usize) -> io::Result<()> {
        self.control(|state, now| {
            for (listener, endpoint) in state.server.listeners() {
                if listener.node == node && !state.listeners.contains_key(listener) {
                    state.listeners.insert(*listener, bind(&state.registry, endpoint.port())?);
                }
            }
            state.server.set_node_state(now, node, NodeState::Up);
            Ok(())
        })
    }

    /// Stops a node as SIGSTOP does: its sockets stay open and nothing is answered.
    pub fn freeze(&self, node: usize) {
        self.control(|state, now| state.server.set_node_state(now, node, NodeState::Frozen));
    }

    /// Lets a frozen node run again.
    pub fn thaw(&self, node: usize) {
        self.control(|state, now| {
            if state.server.node_state(node) == NodeState::Frozen {
                state.server.set_node_state(now, node, NodeState::Up);
            }
        });
    }

    /// The first breach of the protocol since the last call. Its connection was closed.
    pub fn take_breach(&self) -> Option<Breach> {
        lock(&self.state).server.take_breach()
    }

    fn control<T>(&self, step: impl FnOnce(&mut State<M>, Time) -> T) -> T {
        let mut state = lock(&self.state);
        let now = state.now();
        let result = step(&mut state, now);
        self.waker.wake().expect("the descriptor lives as long as this waker");
        result
    }
}

impl<M: Model> Drop for Embedded<M> {
    fn drop(&mut self) {
        self.control(|state, _| state.is_stopping = true);
        let has_panicked = self.thread.take().is_some_and(|thread| thread.join().is_err());
        if !thread::panicking() {
            assert!(!has_panicked, "the embedded broker panicked");
            if let Some(breach) = self.take_breach() {
                panic!("{breach}");
            }
        }
    }
}

impl<M: Model> fmt::Debug for Embedded<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Embedded").field(&self.endpoint(0)).finish()
    }
}

fn bind(registry: &Registry, port: u16) -> io::Result<TcpListener> {
    let mut listener = TcpListener::bind(SocketAddr::from((Ipv4Addr::LOCALHOST, port)))?;
    registry.register(&mut listener, CONTROL, Interest::READABLE)?;
    Ok(listener)
}

fn serve<M: Model>(mut poll: mio::Poll, state: &Mutex<State<M>>) {
    let mut events = Events::with_capacity(64);
    loop {
        let mut state = lock(state);
        if state.is_stopping {
            return;
        }
        for event in &events {
            match state.sockets.get_mut(&Peer(event.token().0 as u64)) {
                Some(socket) => socket.is_readable = true,
                None => state.accept(),
            }
        }
        let now = state.now();
        let is_busy = state.server.step(now) | state.move_bytes();
        let deadline = if is_busy { Some(now) } else { state.server.deadline() };
        drop(state);
        if let Err(error) = poll.poll(&mut events, deadline.map(|deadline| deadline - now)) {
            assert_eq!(error.kind(), io::ErrorKind::Interrupted, "cannot poll: {error}");
        }
    }
}

impl<M: Model> State<M> {
    fn now(&self) -> Time {
        Time::ZERO + self.origin.elapsed()
    }

    fn accept(&mut self) {
        for (&listener, socket) in &self.listeners {
            while let Ok((mut stream, _)) = socket.accept() {
                let peer = self.server.connect(listener);
                let interest = Interest::READABLE | Interest::WRITABLE;
                let token = Token(peer.0 as usize);
                let registered = self.registry.register(&mut stream, token, interest);
                if registered.and_then(|()| stream.set_nodelay(true)).is_err() {
                    self.server.hang_up(peer);
                    continue;
                }
                let reads = ZeroedReads::default();
                self.sockets.insert(peer, Socket { stream, reads, is_readable: true });
            }
        }
    }

    /// Gives each socket one write and one read, and says whether anything happened.
    fn move_bytes(&mut self) -> bool {
        let mut is_busy = false;
        self.sockets.retain(|&peer, socket| {
            let exchanged = socket.exchange(&mut self.server, peer);
            is_busy |= *exchanged.as_ref().unwrap_or(&true);
            if exchanged.is_err() {
                self.server.hang_up(peer);
            }
            exchanged.is_ok() && self.server.node_of(peer).is_some()
        });
        is_busy
    }
}

impl Socket {
    fn exchange(&mut self, server: &mut dyn Serve, peer: Peer) -> io::Result<bool> {
        let mut has_moved = false;
        if let Some(queue) = server.output(peer) {
            let mut slices = [IoSlice::new(&[]); 64];
            let count = queue.chunks_vectored(&mut slices);
            if let Poll::Ready(written) = poll(self.stream.write_vectored(&slices[..count])) {
                queue.advance(written?);
                has_moved = true;
            }
        }
        if self.is_readable
            && let Some(buffer) = server.input(peer)
        {
            match self.reads.read_into(buffer, |space| poll(self.stream.read(space)))? {
                Poll::Ready(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Poll::Ready(_) => has_moved = true,
                Poll::Pending => self.is_readable = false,
            }
        }
        Ok(has_moved)
    }
}

fn poll(result: io::Result<usize>) -> Poll<io::Result<usize>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Poll::Pending,
        result => Poll::Ready(result),
    }
}
