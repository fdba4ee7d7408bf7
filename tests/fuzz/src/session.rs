//! One client machine between an application and its peers, all three steered by the input.

use std::collections::{BTreeMap, VecDeque};
use std::sync::LazyLock;
use std::time::Duration;

use tickmq_core::bytes::BytesMut;
use tickmq_core::machine::{Action, ConnId, Input, Machine, RequestId};
use tickmq_core::time::Time;
use tickmq_core::{Endpoint, Error, ErrorKind, Result};

use crate::{Dice, Ledger, written};

/// More rounds than this with no time passing are an endless loop.
const MAX_ROUNDS: usize = 2_000;
/// Longer than all the timeouts that one operation can meet in a row.
const PATIENCE: Duration = Duration::from_mins(5);

static IS_TRACED: LazyLock<bool> = LazyLock::new(|| std::env::var_os("TICKMQ_TRACE").is_some());

macro_rules! trace {
    ($session:ident, $($what:tt)*) => {
        if *IS_TRACED {
            eprintln!("{:>9.3?} {}", $session.turn.now - Time::ZERO, format_args!($($what)*));
        }
    };
}

/// The user of one protocol's machine.
pub trait Application: Default {
    type Machine: Machine<Event: std::fmt::Debug>;
    type Peer: Peer;

    /// A machine whose settings depend on the bits of `variant`.
    fn machine(variant: u8) -> Self::Machine;

    /// Opens a producer and a consumer.
    fn open(&mut self, turn: &mut Turn<Self::Machine>);

    /// Gives any command, or `None` if it is refused or there is nothing to give it to.
    fn command(&mut self, dice: &mut Dice<'_>, turn: &mut Turn<Self::Machine>) -> Option<()>;

    /// Enters outcomes in the ledger, and reads what was delivered.
    fn note(&mut self, event: <Self::Machine as Machine>::Event, turn: &mut Turn<Self::Machine>);
}

/// The broker's end of one connection.
pub trait Peer {
    fn accept(endpoint: Endpoint) -> Self;

    /// Takes what the client wrote, which must be well-formed, and gives a healthy broker's replies.
    fn reply(&mut self, written: &[u8]) -> Vec<Vec<u8>>;

    /// Well-formed frames with any fields, at any time.
    fn invent(&mut self, dice: &mut Dice<'_>) -> Vec<u8>;
}

/// What an application acts on.
pub struct Turn<M> {
    pub machine: M,
    pub now: Time,
    pub ledger: Ledger,
}

impl<M> Turn<M> {
    /// Opens a producer or a consumer and, unless that is refused, puts it first among `ids`.
    pub fn keep<Id>(
        &mut self,
        ids: &mut Vec<Id>,
        open: impl FnOnce(&mut M, Time) -> Result<(Id, RequestId)>,
    ) {
        if let Ok((id, request)) = open(&mut self.machine, self.now) {
            ids.insert(0, id);
            self.ledger.ask(request);
        }
    }
}

/// A run loop with no sockets and no clock.
pub struct Session<A: Application> {
    pub application: A,
    pub turn: Turn<A::Machine>,
    wires: BTreeMap<ConnId, Wire<A::Peer>>,
    last_conn: Option<ConnId>,
}

struct Wire<P> {
    peer: P,
    is_connected: bool,
    is_paused: bool,
    wants_to_write: bool,
    /// A healthy broker's replies, not yet sent.
    replies: VecDeque<Vec<u8>>,
    /// Sent to the machine, and not yet taken by it.
    unread: BytesMut,
}

impl<A: Application> Session<A> {
    /// Plays `input`: a byte of settings, a byte that chooses the start and the end, then steps.
    pub fn fuzz(input: &[u8]) {
        let dice = &mut Dice::new(input);
        let (mut session, plot) = (Self::new(dice.byte()), dice.byte());
        if plot & 0b11 != 0b11 {
            session.converse();
            session.act(A::open);
            session.converse();
            assert!(session.turn.ledger.is_balanced(), "a healthy broker opens everything");
        }
        while !dice.rest().is_empty() {
            session.step(dice);
        }
        match plot >> 2 & 0b11 {
            0 | 1 => {}
            2 => session.outwait("an outcome", |turn| turn.ledger.is_balanced()),
            _ => {
                session.close();
                session.outwait("the close", |turn| turn.machine.is_finished());
            }
        }
        session.abort();
    }

    pub fn new(variant: u8) -> Self {
        let turn =
            Turn { machine: A::machine(variant), now: Time::ZERO, ledger: Ledger::default() };
        let mut session =
            Self { application: A::default(), turn, wires: BTreeMap::new(), last_conn: None };
        session.drain();
        session
    }

    /// Lets the application act, and carries out what follows.
    pub fn act<T>(&mut self, act: impl FnOnce(&mut A, &mut Turn<A::Machine>) -> T) -> T {
        let result = act(&mut self.application, &mut self.turn);
        self.drain();
        result
    }

    /// Lets healthy brokers accept and answer until nothing is left to say.
    pub fn converse(&mut self) {
        for _ in 0..MAX_ROUNDS {
            let mut is_quiet = true;
            for conn in self.conns() {
                is_quiet &= !self.write(conn);
                while let Some(reply) = self.next_reply(conn) {
                    self.send(conn, &reply);
                    is_quiet = false;
                }
            }
            if is_quiet {
                return self.tick();
            }
        }
        panic!("the client and a healthy broker talk for ever");
    }

    /// The connections, newest first.
    pub fn conns(&self) -> Vec<ConnId> {
        self.wires.keys().rev().copied().collect()
    }

    /// Sends `bytes` to the machine.
    pub fn send(&mut self, conn: ConnId, bytes: &[u8]) {
        self.connect(conn);
        trace!(self, "{conn:?} < {}", bytes.escape_ascii());
        if let Some(wire) = self.wires.get_mut(&conn) {
            wire.unread.extend_from_slice(bytes);
            self.read(conn);
            self.drain();
        }
    }

    fn step(&mut self, dice: &mut Dice<'_>) {
        let step = dice.below(32);
        match step {
            0..=15 => {
                if let Some(conn) = dice.any(&self.conns()) {
                    self.step_on(conn, step, dice);
                }
            }
            16..=23 => _ = self.act(|application, turn| application.command(dice, turn)),
            24..=27 => self.converse(),
            28 | 29 => self.pass(dice.duration()),
            30 => {
                let deadline = self.turn.machine.deadline().unwrap_or(self.turn.now);
                self.pass((deadline - self.turn.now).min(PATIENCE));
            }
            // Little can follow an end, so ends are rare.
            _ => match dice.below(16) {
                0 => self.abort(),
                1 | 2 => self.close(),
                _ => self.converse(),
            },
        }
    }

    fn step_on(&mut self, conn: ConnId, step: usize, dice: &mut Dice<'_>) {
        let mut bytes = match step {
            0 => dice.bytes().to_vec(),
            1..=7 => self.wires.get_mut(&conn).map_or(Vec::new(), |wire| wire.peer.invent(dice)),
            8..=12 => {
                self.write(conn);
                self.next_reply(conn).unwrap_or_default()
            }
            13 => {
                self.write(conn);
                Vec::new()
            }
            14 => return drop(self.next_reply(conn)),
            _ => {
                trace!(self, "{conn:?} is cut");
                self.wires.remove(&conn);
                let cause = Error::new(ErrorKind::ConnectionLost, "the connection was cut");
                return self.handle(Input::Closed(conn, cause));
            }
        };
        if matches!(step, 7 | 11 | 12) && !bytes.is_empty() {
            // Counted from the end, where the fields are.
            let at = bytes.len() - 1 - dice.below(bytes.len());
            bytes[at..].iter_mut().zip(dice.few_bytes()).for_each(|(old, new)| *old = *new);
        }
        let cut = if matches!(step, 6 | 10) { dice.below(bytes.len()) } else { 0 };
        for piece in [&bytes[..cut], &bytes[cut..]].into_iter().filter(|piece| !piece.is_empty()) {
            self.send(conn, piece);
        }
    }

    /// With every peer silent, lets time pass until `is_done`.
    fn outwait(&mut self, what: &str, is_done: impl Fn(&Turn<A::Machine>) -> bool) {
        let limit = self.turn.now + PATIENCE;
        while !is_done(&self.turn) {
            let Some(deadline) = self.turn.machine.deadline().filter(|&at| at <= limit) else {
                panic!("the wait for {what} has no end: {:?}", self.turn.ledger);
            };
            self.pass(deadline - self.turn.now);
        }
    }

    fn close(&mut self) {
        trace!(self, "close");
        self.act(|_, turn| turn.machine.close(turn.now));
    }

    fn abort(&mut self) {
        trace!(self, "abort");
        self.handle(Input::Abort(Error::closed("run loop")));
        let Turn { machine, ledger, .. } = &self.turn;
        assert!(machine.is_finished(), "an abort does not finish the machine");
        assert!(ledger.is_balanced(), "an abort leaves something open: {ledger:?}");
        let statistics = machine.statistics();
        assert_eq!((statistics.unconfirmed, statistics.unconfirmed_bytes), (0, 0));
    }

    fn pass(&mut self, time: Duration) {
        self.turn.now = self.turn.now + time;
        self.handle(Input::Tick);
        self.tick();
    }

    fn tick(&mut self) {
        for _ in 0..MAX_ROUNDS {
            let Turn { machine, now, .. } = &self.turn;
            if machine.is_finished() || machine.deadline().is_none_or(|deadline| deadline > *now) {
                return;
            }
            self.handle(Input::Tick);
        }
        panic!("the deadline is stuck in the past");
    }

    fn handle(&mut self, input: Input) {
        self.turn.machine.handle(self.turn.now, input);
        self.drain();
    }

    /// Whether the connection was still to be opened.
    fn connect(&mut self, conn: ConnId) -> bool {
        let Some(wire) = self.wires.get_mut(&conn).filter(|wire| !wire.is_connected) else {
            return false;
        };
        wire.is_connected = true;
        wire.replies.extend(wire.peer.reply(&[]));
        self.handle(Input::Connected(conn));
        true
    }

    /// Whether there was anything to do.
    fn write(&mut self, conn: ConnId) -> bool {
        let was_opened = self.connect(conn);
        let Some(wire) = self.wires.get_mut(&conn).filter(|wire| wire.wants_to_write) else {
            return was_opened;
        };
        wire.wants_to_write = false;
        let bytes = written(|out| self.turn.machine.transmit(self.turn.now, conn, out));
        trace!(self, "{conn:?} > {}", bytes[..bytes.len().min(300)].escape_ascii());
        wire.replies.extend(wire.peer.reply(&bytes));
        self.drain();
        true
    }

    fn next_reply(&mut self, conn: ConnId) -> Option<Vec<u8>> {
        self.wires.get_mut(&conn)?.replies.pop_front()
    }

    fn read(&mut self, conn: ConnId) {
        let is_readable = |wire: &&mut Wire<_>| !wire.is_paused && !wire.unread.is_empty();
        if let Some(wire) = self.wires.get_mut(&conn).filter(is_readable) {
            self.turn.machine.receive(self.turn.now, conn, &mut wire.unread);
        }
    }

    fn drain(&mut self) {
        for _ in 0..MAX_ROUNDS {
            let has_output = self.turn.machine.has_output();
            if let Some(action) = self.turn.machine.poll_action() {
                trace!(self, "{action:?}");
                self.carry_out(action);
            } else if let Some(event) = self.turn.machine.poll_event() {
                trace!(self, "{event:?}");
                self.application.note(event, &mut self.turn);
            } else {
                return assert!(!has_output, "has_output promises what no poll gives");
            }
            assert!(has_output, "has_output hides an action or an event");
        }
        panic!("the machine's output has no end");
    }

    fn carry_out(&mut self, action: Action) {
        let mut with_wire = |conn, change: fn(&mut Wire<A::Peer>)| {
            self.wires.get_mut(&conn).into_iter().for_each(change);
        };
        match action {
            Action::Connect(conn, endpoint) => {
                assert!(self.last_conn.replace(conn) < Some(conn), "{conn:?} is used twice");
                let wire = Wire {
                    peer: Peer::accept(endpoint),
                    is_connected: false,
                    is_paused: false,
                    wants_to_write: false,
                    replies: VecDeque::new(),
                    unread: BytesMut::new(),
                };
                self.wires.insert(conn, wire);
            }
            Action::Transmit(conn) => with_wire(conn, |wire| wire.wants_to_write = true),
            Action::PauseReads(conn) => with_wire(conn, |wire| wire.is_paused = true),
            Action::ResumeReads(conn) => {
                with_wire(conn, |wire| wire.is_paused = false);
                self.read(conn);
            }
            // Every layer here passes bytes unchanged.
            Action::Upgrade(conn, _) => self.read(conn),
            Action::Close(conn) => _ = self.wires.remove(&conn),
        }
    }
}
