//! What the publisher and the consumers share: connections, timers and output.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::Event;
use crate::machine::{Action, ConnId, ConsumerId, Output, ProducerId, RequestId};
use crate::nsq::wire::lookup::{AnswerReader, Query};
use crate::nsq::wire::{Command, ErrorCode, Identify, PublishHead};
use crate::nsq::{Config, Connection};
use crate::time::{Time, Timers};
use crate::window::Tickets;
use crate::{Endpoint, Error, ErrorKind, Result, State, StateChange, Statistics, Subject};

#[derive(Debug)]
pub(super) struct Context {
    pub(super) config: Config,
    pub(super) output: Output<Event>,
    pub(super) timers: Timers<Timer>,
    pub(super) rng: Rng,
    pub(super) peers: BTreeMap<ConnId, Peer>,
    pub(super) lookups: BTreeMap<ConnId, Lookup>,
    /// The counts that no living producer keeps.
    pub(super) totals: Statistics,
}

/// A connection to an nsqd.
#[derive(Debug)]
pub(super) struct Peer {
    pub(super) owner: Owner,
    /// Only publishes have a tag: a consumer's connection has one command out at a time.
    pub(super) connection: Connection<Option<Batch>>,
    pub(super) is_connected: bool,
}

/// A connection to an nsqlookupd, for one question.
#[derive(Debug)]
pub(super) struct Lookup {
    pub(super) owner: Owner,
    pub(super) endpoint: Endpoint,
    /// Until it is sent.
    pub(super) query: Option<Query>,
    pub(super) answer: AnswerReader,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Owner {
    Publisher,
    Consumer(ConsumerId),
}

/// The sends that one command carries.
#[derive(Debug, Clone)]
pub(super) struct Batch {
    pub(super) producer: ProducerId,
    pub(super) tickets: Tickets,
    pub(super) head: PublishHead,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    Connection(ConnId),
    Redial,
    Sweep(ProducerId),
    Consumer(ConsumerId, Chore),
}

/// Why a consumer wants the time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Chore {
    Redial,
    Poll,
    Turn,
    Backoff,
    Resume,
    Touch(ConnId),
    Flush(ConnId),
    Drain(ConnId),
    GiveUpClosing,
}

impl Context {
    pub(super) fn new(config: Config, seed: u64) -> Self {
        let (output, timers, peers, lookups, totals) = Default::default();
        Self { config, output, timers, rng: Rng::with_seed(seed), peers, lookups, totals }
    }

    pub(super) fn dial(
        &mut self,
        now: Time,
        owner: Owner,
        endpoint: Endpoint,
        identify: Identify,
    ) -> ConnId {
        let conn = self.output.connect(endpoint.clone());
        let connection = Connection::new(&self.config, identify, endpoint, now);
        self.timers.set(Timer::Connection(conn), connection.deadline());
        self.peers.insert(conn, Peer { owner, connection, is_connected: false });
        conn
    }

    /// Asks an nsqlookupd, unless `owner` is still waiting for that one.
    pub(super) fn ask(&mut self, now: Time, owner: Owner, endpoint: &Endpoint, query: Query) {
        if self.lookups.values().any(|open| open.owner == owner && open.endpoint == *endpoint) {
            return;
        }
        let conn = self.output.connect(endpoint.clone());
        self.timers.set(Timer::Connection(conn), now + self.config.connect_timeout);
        let (endpoint, answer) = (endpoint.clone(), AnswerReader::new(self.config.max_frame_bytes));
        self.lookups.insert(conn, Lookup { owner, endpoint, query: Some(query), answer });
    }

    pub(super) fn is_asking(&self, owner: Owner) -> bool {
        self.lookups.values().any(|lookup| lookup.owner == owner)
    }

    pub(super) fn stop_asking(&mut self, is_unwanted: impl Fn(&Lookup) -> bool) {
        while let Some((&conn, _)) = self.lookups.iter().find(|(_, lookup)| is_unwanted(lookup)) {
            self.hang_up(conn);
        }
    }

    /// Queues a command that has no reply.
    #[inline]
    pub(super) fn send(&mut self, conn: ConnId, command: &Command<'_>) {
        self.send_later(conn, command);
        self.flush(conn);
    }

    /// As [`send`](Self::send), but the command waits for the next write of its connection.
    #[inline]
    pub(super) fn send_later(&mut self, conn: ConnId, command: &Command<'_>) {
        if let Some(peer) = self.peers.get_mut(&conn) {
            peer.connection.send(command);
        }
    }

    #[inline]
    pub(super) fn flush(&mut self, conn: ConnId) {
        if self.peers.get(&conn).is_some_and(|peer| peer.connection.wants_transmit()) {
            self.output.transmit(conn);
        }
    }

    /// Queues a consumer's command that has a reply.
    pub(super) fn request(&mut self, conn: ConnId, command: &Command<'_>) {
        if let Some(peer) = self.peers.get_mut(&conn) {
            peer.connection.request(command, None);
            self.output.transmit(conn);
        }
    }

    pub(super) fn set_listening(&mut self, now: Time, conn: ConnId, is_listening: bool) {
        if let Some(peer) = self.peers.get_mut(&conn) {
            peer.connection.set_listening(now, is_listening);
            self.output.set_listening(conn, is_listening);
        }
    }

    /// Closes a connection without telling its owner.
    pub(super) fn hang_up(&mut self, conn: ConnId) {
        self.timers.set(Timer::Connection(conn), None);
        if self.peers.remove(&conn).is_some() || self.lookups.remove(&conn).is_some() {
            self.output.act(Action::Close(conn));
        }
    }

    /// The nsqd of a connection that is open.
    pub(super) fn nsqd(&self, conn: ConnId) -> Endpoint {
        self.peers[&conn].connection.endpoint().clone()
    }

    pub(super) fn no_answer(&self) -> Error {
        Error::new(
            ErrorKind::Timeout,
            format!("no answer within {:?}", self.config.request_timeout),
        )
    }

    pub(super) fn reply(&mut self, request: RequestId, result: Result<()>) {
        self.output.emit(Event::Reply(request, result));
    }

    pub(super) fn announce(&mut self, subject: Subject, state: State) {
        // Producers only echo the connection that they share.
        let is_news = !matches!(subject, Subject::Producer(_));
        self.totals.recoveries += u64::from(is_news && matches!(state, State::Recovering(_)));
        self.output.emit(Event::State(StateChange { subject, state }));
    }

    /// Whether a connection has worked long enough for its loss to start the back-off afresh.
    pub(super) fn has_lasted(&self, now: Time, since: Time) -> bool {
        now - since >= self.config.backoff.max
    }
}

/// Whether an nsqd that ended a handshake with `error` would do so again.
pub(super) fn is_final(error: &Error) -> bool {
    // nsqd says the same of a wrong secret and of an auth service that is down.
    let may_be_an_outage = ErrorCode::of(error) == Some(ErrorCode::AuthFailed);
    !(error.is_retryable() || error.kind() == ErrorKind::Protocol || may_be_an_outage)
}
