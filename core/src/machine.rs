//! The contract between a protocol's machine and whatever does its I/O.
//!
//! A run loop repeats four steps:
//!
//! 1. Carry out each [`Action`] from [`Machine::poll_action`].
//! 2. Act on each event from [`Machine::poll_event`].
//! 3. Wait for a socket, or until [`Machine::deadline`].
//! 4. Pass what was read to [`Machine::receive`], and anything else to [`Machine::handle`].
//!
//! Commands such as "publish" are inherent methods of each machine. The same seed and inputs give
//! the same bytes and events. The `event_loop` example is a whole loop over a plain socket.

use std::collections::VecDeque;

use bytes::BytesMut;

use crate::buffer::WriteQueue;
use crate::time::Time;
use crate::{Endpoint, Error, Statistics, Tls};

/// A client of one protocol, with its I/O and its clock left to the caller.
pub trait Machine {
    /// What the application learns: confirms, deliveries, replies and changes of state.
    type Event;

    /// Takes note of something other than bytes.
    fn handle(&mut self, now: Time, input: Input);

    /// Takes whole frames off the front of `bytes` and leaves the rest for the next call.
    ///
    /// It stops after asking for an [`Action::Upgrade`], since the rest belongs to the new layer.
    fn receive(&mut self, now: Time, conn: ConnId, bytes: &mut BytesMut);

    /// Seals open batches and appends what `conn` has to send.
    ///
    /// Call it after an [`Action::Transmit`], once the earlier bytes are written. The later the
    /// call, the larger the batches.
    fn transmit(&mut self, now: Time, conn: ConnId, out: &mut WriteQueue);

    /// The next thing for the run loop to do.
    fn poll_action(&mut self) -> Option<Action>;

    /// The next thing for the application to know.
    fn poll_event(&mut self) -> Option<Self::Event>;

    /// Whether an action or an event is waiting. Cheap enough to ask after every command.
    fn has_output(&self) -> bool;

    /// When the next [`Input::Tick`] is due. Cheap enough to ask after every command.
    fn deadline(&self) -> Option<Time>;

    /// Starts a graceful end: drains what is unconfirmed, within its deadline, then disconnects.
    fn close(&mut self, now: Time);

    /// Whether the machine has ended. Its last actions and events may still be waiting.
    fn is_finished(&self) -> bool;

    /// The machine's counters. Those about sockets are the run loop's to fill in.
    fn statistics(&self) -> Statistics;
}

/// What the run loop tells a machine, bytes aside.
#[derive(Debug, Clone)]
pub enum Input {
    /// The deadline has come. An early tick is harmless.
    Tick,
    /// An [`Action::Connect`] succeeded.
    Connected(ConnId),
    /// The connection failed or ended, or never opened.
    Closed(ConnId, Error),
    /// The run loop is going away. Every open operation fails now and the machine finishes.
    Abort(Error),
}

/// What a machine asks of the run loop.
#[derive(Debug, Clone)]
pub enum Action {
    /// Resolve the endpoint and open a TCP connection. The machine keeps the deadline.
    Connect(ConnId, Endpoint),
    /// Call [`Machine::transmit`] when the connection can take more bytes.
    Transmit(ConnId),
    /// Pass all further bytes, both ways, through one more layer.
    Upgrade(ConnId, Layer),
    /// Leave the connection unread.
    PauseReads(ConnId),
    /// Read the connection again.
    ResumeReads(ConnId),
    /// Write what the socket takes at once, drop it, and say no more about it.
    Close(ConnId),
}

/// A transformation of a connection's bytes.
#[derive(Debug, Clone)]
pub enum Layer {
    /// TLS, verifying that the peer is the endpoint's host.
    Tls(Tls, Endpoint),
    /// The Snappy framing format.
    Snappy,
    /// Raw DEFLATE at a level from 1 to 9, flushed after each write.
    Deflate(u8),
}

/// Names one connection. A machine never uses an id twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnId(pub u64);

/// Pairs a command with the event that answers it. A machine never uses an id twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

/// Names one producer of a machine. It is not an id on the wire, and is never used twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProducerId(pub u64);

/// Names one consumer of a machine. It is not an id on the wire, and is never used twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConsumerId(pub u64);

/// The actions and events that a machine has yet to hand over, and the source of its ids.
#[derive(Debug)]
pub struct Output<E> {
    actions: VecDeque<Action>,
    events: VecDeque<E>,
    last_conn: u64,
    last_id: u64,
}

impl<E> Output<E> {
    /// Asks for a new connection.
    pub fn connect(&mut self, endpoint: Endpoint) -> ConnId {
        self.last_conn += 1;
        let conn = ConnId(self.last_conn);
        self.act(Action::Connect(conn, endpoint));
        conn
    }

    /// Asks for a call of [`Machine::transmit`], unless such a request is still waiting.
    #[inline]
    pub fn transmit(&mut self, conn: ConnId) {
        let is_same = |action: &Action| matches!(action, Action::Transmit(asked) if *asked == conn);
        if !self.actions.iter().rev().any(is_same) {
            self.act(Action::Transmit(conn));
        }
    }

    /// Asks for `conn` to be read again, or left unread.
    pub fn set_listening(&mut self, conn: ConnId, is_listening: bool) {
        self.act(if is_listening { Action::ResumeReads(conn) } else { Action::PauseReads(conn) });
    }

    /// Queues an action.
    pub fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    /// Queues an event.
    pub fn emit(&mut self, event: E) {
        self.events.push_back(event);
    }

    /// An id for a new request.
    pub fn next_request(&mut self) -> RequestId {
        RequestId(self.next_id())
    }

    /// An id for a new producer.
    pub fn next_producer(&mut self) -> ProducerId {
        ProducerId(self.next_id())
    }

    /// An id for a new consumer.
    pub fn next_consumer(&mut self) -> ConsumerId {
        ConsumerId(self.next_id())
    }

    /// The oldest action.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// The oldest event.
    pub fn poll_event(&mut self) -> Option<E> {
        self.events.pop_front()
    }

    /// Whether nothing is waiting.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.actions.is_empty() && self.events.is_empty()
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}

impl<E> Default for Output<E> {
    fn default() -> Self {
        Self { actions: VecDeque::new(), events: VecDeque::new(), last_conn: 0, last_id: 0 }
    }
}
