//! A TCP proxy that cuts, holds up or corrupts the connections through it.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::{fmt, thread};

use tickmq_core::Endpoint;

/// Forwards a loopback port of its own to another. Dropping it cuts every connection.
pub struct Proxy {
    port: u16,
    shared: Arc<Shared>,
}

/// One direction of the connections through a [`Proxy`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flow {
    /// What clients send.
    ToBroker,
    /// What the broker sends.
    ToClient,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    sockets: Vec<TcpStream>,
    accepted: usize,
    /// How many connections had been accepted at the last cut.
    cut: usize,
    is_refusing: bool,
    is_dropped: bool,
    flows: [Treatment; 2],
}

#[derive(Default)]
struct Treatment {
    is_held: bool,
    is_trickled: bool,
    rewrite: Option<Rewrite>,
}

type Rewrite = Box<dyn FnMut(&mut Vec<u8>) + Send>;

impl Proxy {
    /// Starts a proxy in front of the loopback port `target`.
    pub fn to(target: u16) -> Self {
        Self::round_robin([target])
    }

    /// Starts a load balancer, which gives each connection to the next of `targets`.
    pub fn round_robin<const N: usize>(targets: [u16; N]) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("a loopback port");
        let port = listener.local_addr().expect("a bound socket").port();
        let shared = Arc::new(Shared::default());
        let proxy = Self { port, shared: Arc::clone(&shared) };
        thread::spawn(move || {
            let clients = listener.incoming().flatten().take_while(|_| !shared.state().is_dropped);
            for (client, target) in clients.zip(targets.into_iter().cycle()) {
                shared.admit(client, target);
            }
        });
        proxy
    }

    /// The port that clients dial.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The address that clients dial.
    pub fn endpoint(&self) -> Endpoint {
        Endpoint::new("127.0.0.1", self.port)
    }

    /// How many connections it has accepted, refused ones included.
    pub fn accepted(&self) -> usize {
        self.shared.state().accepted
    }

    /// Ends every open connection. What was held up is lost.
    pub fn cut(&self) {
        self.change(|state| {
            state.cut = state.accepted;
            state.sockets.drain(..).for_each(|socket| _ = socket.shutdown(Shutdown::Both));
        });
    }

    /// Hangs up on new connections until [`heal`](Self::heal).
    pub fn refuse(&self) {
        self.change(|state| state.is_refusing = true);
    }

    /// Stops passing bytes in one direction until [`heal`](Self::heal).
    pub fn hold(&self, flow: Flow) {
        self.change(|state| state.flows[flow as usize].is_held = true);
    }

    /// Passes one byte a segment in one direction until [`heal`](Self::heal).
    pub fn trickle(&self, flow: Flow) {
        self.change(|state| state.flows[flow as usize].is_trickled = true);
    }

    /// Lets `edit` see and change each read in one direction until [`heal`](Self::heal).
    pub fn rewrite(&self, flow: Flow, edit: impl FnMut(&mut Vec<u8>) + Send + 'static) {
        self.change(|state| state.flows[flow as usize].rewrite = Some(Box::new(edit)));
    }

    /// Goes back to forwarding everything as it is.
    pub fn heal(&self) {
        self.change(|state| (state.is_refusing, state.flows) = Default::default());
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.shared.state());
        self.shared.changed.notify_all();
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.change(|state| (state.is_dropped, state.is_refusing) = (true, true));
        self.cut();
        // Wakes the accepting thread.
        crate::is_listening(self.port);
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Proxy").field("port", &self.port).finish_non_exhaustive()
    }
}

impl Shared {
    fn admit(self: &Arc<Self>, client: TcpStream, target: u16) {
        let mut state = self.state();
        state.accepted += 1;
        if state.is_refusing {
            return;
        }
        let Ok(broker) = TcpStream::connect((Ipv4Addr::LOCALHOST, target)) else { return };
        let copy = |socket: &TcpStream| socket.try_clone().expect("a spare file descriptor");
        for (flow, from, to) in
            [(Flow::ToBroker, &client, &broker), (Flow::ToClient, &broker, &client)]
        {
            let (shared, number, from, to) =
                (Arc::clone(self), state.accepted, copy(from), copy(to));
            thread::spawn(move || shared.forward(number, flow, from, to));
        }
        state.sockets.extend([client, broker]);
    }

    fn forward(&self, number: usize, flow: Flow, mut from: TcpStream, mut to: TcpStream) {
        let _ = to.set_nodelay(true);
        let mut buffer = vec![0; 64 << 10];
        loop {
            let count = from.read(&mut buffer).unwrap_or(0);
            let is_held =
                |state: &mut State| state.flows[flow as usize].is_held && number > state.cut;
            let mut state = self.changed.wait_while(self.state(), is_held).unwrap();
            if count == 0 || number <= state.cut {
                break;
            }
            let mut bytes = buffer[..count].to_vec();
            let treatment = &mut state.flows[flow as usize];
            if let Some(edit) = &mut treatment.rewrite {
                edit(&mut bytes);
            }
            let segment = if treatment.is_trickled { 1 } else { usize::MAX };
            drop(state);
            if bytes.chunks(segment).any(|segment| to.write_all(segment).is_err()) {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Write);
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}
