//! The pool of connections: dialling, reading, writing and losing them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::BytesMut;

use super::locator::AskId;
use super::{Member, Network, NetworkTimer, Notice, Timer};
use crate::buffer::WriteQueue;
use crate::machine::{Action, ConnId, ConsumerId, ProducerId};
use crate::stream::config::Addressing;
use crate::stream::connection::{Connection, ConnectionEvent};
use crate::stream::wire::{ClientFrame, Code, Request, Response, ServerFrame};
use crate::time::Time;
use crate::{Endpoint, Error, ErrorKind, Result};

/// Ids are one byte.
const SEATS: usize = 256;
/// How often a load balancer is dialled for one node before backing off.
const MAX_REDIALS: u8 = 32;

#[derive(Debug)]
pub(super) struct Peer {
    pub(super) connection: Connection<Tag>,
    pub(super) duty: Duty,
    /// The advertised address of the node that it must reach. The locator takes any.
    pub(super) node: Option<Endpoint>,
    /// A seat stays taken, by nobody, until the broker agrees that it is free.
    pub(super) seats: BTreeMap<u8, Option<Member>>,
    /// Those who get a seat once it is open.
    pub(super) waiting: BTreeSet<Member>,
    /// The seats whose consumers can take no more for now.
    pub(super) paused_by: BTreeSet<u8>,
    /// It failed to answer in time, so nobody new is put on it.
    pub(super) is_suspect: bool,
    pub(super) secret_version: u32,
    due: VecDeque<ProducerId>,
    received_bytes: u64,
    last_slot: u8,
    redials: u8,
}

/// What a connection is for. The broker stops reading publishers' connections under load.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Duty {
    Locator,
    Producers,
    Consumers,
    /// Group members that are read together. They may pause it, so they share it with no others.
    Group(ConsumerId),
}

/// Whom a request's answer is for.
#[derive(Debug)]
pub(super) enum Tag {
    Ask(AskId),
    Member(Member, u8),
    Release(u8),
    Nobody,
}

impl Peer {
    /// Takes ids in turn, so that one just freed is not reused while a frame for it may be late.
    pub(super) fn take_seat(&mut self, member: Member) -> Option<u8> {
        let mut slots = (1..=SEATS).map(|step| self.last_slot.wrapping_add(step as u8));
        self.last_slot = slots.find(|slot| !self.seats.contains_key(slot))?;
        self.seats.insert(self.last_slot, Some(member));
        Some(self.last_slot)
    }

    pub(super) fn members(&self) -> impl Iterator<Item = Member> {
        self.seats.values().flatten().chain(&self.waiting).copied()
    }

    fn accepts(&self, duty: Duty, node: &Endpoint) -> bool {
        (self.duty, self.node.as_ref()) == (duty, Some(node))
            && (self.connection.is_open() || self.connection.is_opening())
            && !self.is_suspect
            && self.seats.len() + self.waiting.len() < SEATS
    }
}

impl Network {
    /// A connection with room for one more, open or on its way.
    pub(super) fn connection_to(&mut self, now: Time, duty: Duty, node: &Endpoint) -> ConnId {
        match self.peers.iter().find(|(_, peer)| peer.accepts(duty, node)) {
            Some((&conn, _)) => conn,
            None => {
                let address = self.address_of(node);
                self.dial(now, duty, Some(node.clone()), address)
            }
        }
    }

    pub(super) fn address_of(&mut self, node: &Endpoint) -> Endpoint {
        match &self.config.addressing {
            Addressing::Advertised => self.aliases.get(node).unwrap_or(node).clone(),
            Addressing::Mapped(map) => map(node),
            Addressing::LoadBalancer => self.config.endpoints
                [self.rng.u32(..) as usize % self.config.endpoints.len()]
            .clone(),
        }
    }

    pub(super) fn dial(
        &mut self,
        now: Time,
        duty: Duty,
        node: Option<Endpoint>,
        to: Endpoint,
    ) -> ConnId {
        let conn = self.output.connect(to.clone());
        let peer = Peer {
            connection: Connection::unchecked(&self.config, to, now),
            duty,
            node,
            seats: BTreeMap::new(),
            waiting: BTreeSet::new(),
            paused_by: BTreeSet::new(),
            is_suspect: false,
            secret_version: self.secrets.version,
            due: VecDeque::new(),
            received_bytes: 0,
            last_slot: u8::MAX,
            redials: 0,
        };
        self.peers.insert(conn, peer);
        self.tend(conn);
        conn
    }

    pub(crate) fn connected(&mut self, now: Time, conn: ConnId) {
        let Some(peer) = self.peers.get_mut(&conn) else { return };
        let started = peer.connection.connected().map(|tls| {
            tls.into_iter().for_each(|tls| self.output.act(Action::Upgrade(conn, tls)));
            None
        });
        self.follow(now, conn, started);
    }

    /// Reads one frame that matters. Returns whether to deliver notices and call again.
    pub(crate) fn receive(&mut self, now: Time, conn: ConnId, bytes: &mut BytesMut) -> bool {
        let Some(peer) = self.peers.get_mut(&conn) else { return false };
        let held = bytes.len();
        let incoming = peer.connection.receive(now, bytes);
        peer.received_bytes += (held - bytes.len()) as u64;
        self.follow(now, conn, incoming)
    }

    pub(crate) fn received_bytes(&self, conn: ConnId) -> u64 {
        self.peers.get(&conn).map_or(0, |peer| peer.received_bytes)
    }

    pub(crate) fn transmit(&mut self, now: Time, conn: ConnId, out: &mut WriteQueue) {
        let Some(peer) = self.peers.get_mut(&conn) else { return };
        if !peer.due.is_empty() {
            peer.connection.note_write(now);
        }
        if let Err(error) = peer.connection.transmit(now, out) {
            self.lose(now, conn, error);
        }
    }

    /// Has `producer` asked for its batch at the next transmit.
    pub(crate) fn schedule(&mut self, conn: ConnId, producer: ProducerId) {
        if let Some(peer) = self.peers.get_mut(&conn) {
            peer.due.push_back(producer);
            self.output.transmit(conn);
        }
    }

    pub(crate) fn next_due(&mut self, conn: ConnId) -> Option<ProducerId> {
        self.peers.get_mut(&conn).filter(|peer| peer.connection.is_open())?.due.pop_front()
    }

    /// Sends a small frame. If the connection is on its way out, a notice is about to say so.
    pub(crate) fn send(&mut self, conn: ConnId, frame: &ClientFrame) {
        if self.peers.get_mut(&conn).is_some_and(|peer| peer.connection.send(frame).is_ok()) {
            self.output.transmit(conn);
        }
    }

    pub(super) fn request(&mut self, now: Time, conn: ConnId, request: Request, tag: Tag) {
        let Some(peer) = self.peers.get_mut(&conn) else { return };
        match peer.connection.request(now, request, tag) {
            Ok(()) => self.tend(conn),
            Err((tag, error)) => self.take_answer(now, conn, tag, Err(error)),
        }
    }

    pub(super) fn tick_connection(&mut self, now: Time, conn: ConnId) {
        while let Some(peer) = self.peers.get_mut(&conn) {
            let incoming = peer.connection.tick(now);
            if !self.follow(now, conn, incoming) {
                break;
            }
        }
    }

    /// Closes a connection that nobody uses.
    pub(super) fn close_if_unused(&mut self, now: Time, conn: ConnId) {
        let unused = self.peers.get_mut(&conn).filter(|peer| peer.members().next().is_none());
        match unused.map(|peer| peer.connection.close(now)) {
            Some(true) => self.tend(conn),
            Some(false) => _ = self.remove(conn),
            None => {}
        }
    }

    pub(crate) fn lose(&mut self, now: Time, conn: ConnId, error: Error) {
        let Some(peer) = self.remove(conn) else { return };
        let mut cause = peer.connection.explain(error);
        if peer.duty == Duty::Locator {
            return self.lose_locator(now, conn, cause);
        }
        let is_stranger = |node| !self.config.endpoints.contains(node);
        if cause.kind() == ErrorKind::Connect && is_stranger(peer.connection.endpoint()) {
            cause = cause.context("a node is down, or needs Config::load_balancer or map_address");
        }
        let earlier = self.counters.recoveries;
        for member in peer.members() {
            self.retry(now, member, cause.clone());
        }
        // One connection is one interruption, however many it served.
        self.counters.recoveries = self.counters.recoveries.min(earlier + 1);
    }

    pub(super) fn remove(&mut self, conn: ConnId) -> Option<Peer> {
        let peer = self.peers.remove(&conn)?;
        self.set_timer(NetworkTimer::Connection(conn), None);
        self.output.act(Action::Close(conn));
        Some(peer)
    }

    pub(super) fn drop_connections(&mut self) {
        while let Some(&conn) = self.peers.keys().next() {
            self.remove(conn);
        }
    }

    /// Sees to a connection's timer and to what it has queued.
    fn tend(&mut self, conn: ConnId) {
        let Some(Peer { connection, .. }) = self.peers.get(&conn) else { return };
        if connection.wants_transmit() {
            self.output.transmit(conn);
        }
        if let Some(deadline) = connection.deadline() {
            self.timers.set_no_later(Timer::Network(NetworkTimer::Connection(conn)), deadline);
        }
    }

    /// Acts on what a connection told. Returns whether it told anything.
    fn follow(
        &mut self,
        now: Time,
        conn: ConnId,
        told: Result<Option<ConnectionEvent<Tag>>>,
    ) -> bool {
        match told {
            Ok(None) => {
                self.tend(conn);
                return false;
            }
            Ok(Some(ConnectionEvent::Opened)) => self.opened(now, conn),
            Ok(Some(ConnectionEvent::Answered(tag, answer))) => {
                self.take_answer(now, conn, tag, answer)
            }
            Ok(Some(ConnectionEvent::Pushed(frame))) => self.take_pushed(now, conn, frame),
            Err(error) => self.lose(now, conn, error),
        }
        true
    }

    fn opened(&mut self, now: Time, conn: ConnId) {
        let Some(peer) = self.peers.get_mut(&conn) else { return };
        let Some(node) = peer.node.clone() else { return self.locator_opened(now, conn) };
        let is_elsewhere =
            peer.connection.server().advertised.as_ref().is_some_and(|at| *at != node);
        let (duty, redials, waiting) = (peer.duty, peer.redials, peer.waiting.clone());
        // An alias that leads to another node was a load balancer's address.
        let may_redial = is_elsewhere
            && match self.config.addressing {
                Addressing::LoadBalancer => true,
                Addressing::Advertised => {
                    let is_alias = *peer.connection.endpoint() != node;
                    is_alias.then(|| self.aliases.remove(&node)).is_some()
                }
                Addressing::Mapped(_) => false,
            };
        if may_redial && redials == MAX_REDIALS {
            let message = format!("the load balancer never led to the node {node}");
            return self.lose(now, conn, Error::new(ErrorKind::Unavailable, message));
        }
        peer.waiting.clear();
        let mut next = conn;
        if may_redial {
            self.close_if_unused(now, conn);
            let address = self.address_of(&node);
            next = self.dial(now, duty, Some(node), address);
            self.peers.entry(next).and_modify(|peer| peer.redials = redials + 1);
        }
        self.send_secret_if_stale(now, next);
        waiting.into_iter().for_each(|member| self.seat(member, next));
    }

    fn take_answer(&mut self, now: Time, conn: ConnId, tag: Tag, answer: Result<Response>) {
        let Some(peer) = self.peers.get_mut(&conn) else { return };
        peer.is_suspect |= answer.as_ref().is_err_and(|error| error.kind() == ErrorKind::Timeout);
        match tag {
            Tag::Ask(ask) => self.ask_answered(now, conn, ask, answer),
            Tag::Member(member, slot) if peer.seats.get(&slot) == Some(&Some(member)) => {
                let endpoint = peer.connection.endpoint().clone();
                self.member_answered(now, member, &endpoint, answer);
            }
            // Any code will do: "no such id" is usual after a MetadataUpdate.
            Tag::Release(slot) if answer.is_ok() => _ = peer.seats.remove(&slot),
            Tag::Member(..) | Tag::Release(_) | Tag::Nobody => {}
        }
    }

    fn take_pushed(&mut self, now: Time, conn: ConnId, frame: ServerFrame) {
        let Some(peer) = self.peers.get(&conn) else { return };
        let slot = match &frame {
            ServerFrame::PublishConfirm { publisher: slot, .. }
            | ServerFrame::PublishError { publisher: slot, .. }
            | ServerFrame::Deliver { subscription: slot, .. }
            | ServerFrame::ConsumerUpdate { subscription: slot, .. } => slot,
            ServerFrame::MetadataUpdate { stream, .. } => {
                return self.stream_moved(now, conn, stream);
            }
            _ => return,
        };
        match (peer.seats.get(slot), frame) {
            (Some(&Some(member)), frame) => self.notices.push_back((member, Notice::Pushed(frame))),
            // The broker drops the connection unless even these are answered.
            (_, ServerFrame::ConsumerUpdate { correlation, .. }) => {
                let reply =
                    ClientFrame::ConsumerUpdateReply { correlation, code: Code::OK, offset: None };
                self.send(conn, &reply);
            }
            _ => {}
        }
    }
}
