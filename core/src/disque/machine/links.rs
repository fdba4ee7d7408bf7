//! The life of each connection, and handing its replies to whom they concern.

use std::time::Duration;

use bytes::BytesMut;

use super::fetching::Fetching;
use super::nodes::NodeKey;
use super::{ClientMachine, Route, Timer};
use crate::buffer::WriteQueue;
use crate::disque::wire::Command;
use crate::disque::{Answer, Config, Connection, ConnectionEvent};
use crate::machine::{Action, ConnId, Layer, ProducerId, RequestId};
use crate::time::Time;
use crate::{Error, ErrorKind, State};

/// How long a connection is kept for the next fetch.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub(super) struct Link {
    pub(super) node: NodeKey,
    pub(super) role: Role,
    pub(super) connection: Connection<Tag>,
    pub(super) is_connected: bool,
    /// How many batches of acknowledgements it has yet to answer.
    pub(super) settlements: usize,
}

impl Link {
    /// Requests that time out make room for more while their bytes still wait here, so this needs
    /// a bound of its own.
    pub(super) fn is_backed_up(&self, config: &Config) -> bool {
        self.connection.unsent_bytes() >= config.max_request_bytes
    }
}

/// What a connection is for. All but the first are the node's *lanes*.
#[derive(Debug)]
pub(super) enum Role {
    Control,
    Adds,
    Fetch(Fetching),
    /// Free for a GETJOB.
    Idle,
    /// For one command that may block or spoil its connection.
    Single,
}

/// Whom a reply concerns.
#[derive(Debug, Clone, Copy)]
pub(super) enum Tag {
    Request(RequestId),
    Producer(ProducerId),
    Settlement(u64),
    Fetch,
}

impl ClientMachine {
    pub(super) fn open_link(&mut self, now: Time, node: NodeKey, role: Role) -> ConnId {
        let endpoint = &self.nodes[node].endpoint;
        let connection = Connection::new(&self.config, endpoint, now);
        let conn = self.output.connect(endpoint.clone());
        self.timers.set(Timer::Link(conn), connection.deadline());
        self.links
            .insert(conn, Link { node, role, connection, is_connected: false, settlements: 0 });
        conn
    }

    /// Opens a lane, unless the node is resting. [`Self::advance`] follows every rest.
    pub(super) fn open_lane(&mut self, now: Time, node: NodeKey, role: Role) -> Option<ConnId> {
        let most = self.config.max_fetches.saturating_add(self.nodes.len()).saturating_mul(2);
        if self.links.len() >= most && !matches!(role, Role::Adds) {
            // Idle lanes to other nodes must not keep this one waiting.
            let idle = self.nodes.find(|node| !node.idle.is_empty());
            match idle.map(|key| self.nodes[key].idle[0]) {
                Some(conn) => _ = self.remove_link(conn),
                None => self.rest(now, node),
            }
        }
        (!self.nodes[node].is_resting).then(|| self.open_link(now, node, role))
    }

    /// The connection for adding jobs by `route`, if it is ready.
    #[inline]
    pub(super) fn ready_adds_lane(&self, route: &Route) -> Option<ConnId> {
        let conn = self.nodes[self.nodes.resolve(route)?].adds?;
        self.links.get(&conn)?.connection.is_open().then_some(conn)
    }

    /// As [`Self::ready_adds_lane`], and opens it if need be.
    pub(super) fn adds_lane(&mut self, now: Time, route: &Route) -> Option<ConnId> {
        let node = self.nodes.resolve(route)?;
        if self.nodes[node].adds.is_none() {
            self.nodes[node].adds = self.open_lane(now, node, Role::Adds);
        }
        self.ready_adds_lane(route)
    }

    pub(super) fn take_idle_lane(&mut self, now: Time, node: NodeKey) -> Option<ConnId> {
        let Some(conn) = self.nodes[node].idle.pop() else {
            return self.open_lane(now, node, Role::Idle);
        };
        self.timers.set(Timer::Idle(conn), None);
        Some(conn)
    }

    /// Frees a lane for the next fetch, and returns what it was doing.
    pub(super) fn release_lane(&mut self, now: Time, conn: ConnId) -> Option<Role> {
        let link = self.links.get_mut(&conn)?;
        self.nodes[link.node].idle.push(conn);
        self.timers.set(Timer::Idle(conn), now + IDLE_TIMEOUT);
        Some(std::mem::replace(&mut link.role, Role::Idle))
    }

    pub(super) fn send(&mut self, now: Time, conn: ConnId, command: &Command, tag: Tag) {
        if let Some(link) = self.links.get_mut(&conn) {
            link.connection.send(now, command, tag);
            self.tend_link(conn);
        }
    }

    /// Sees to a connection's output and timer, after anything that may have changed them.
    pub(super) fn tend_link(&mut self, conn: ConnId) {
        let Some(link) = self.links.get(&conn) else { return };
        if link.is_connected && link.connection.wants_transmit() {
            self.output.transmit(conn);
        }
        if let Some(deadline) = link.connection.deadline() {
            self.timers.set_no_later(Timer::Link(conn), deadline);
        }
    }

    pub(super) fn on_connected(&mut self, conn: ConnId) {
        let Some(link) = self.links.get_mut(&conn) else { return };
        link.is_connected = true;
        if let Some(tls) = &self.config.tls {
            let layer = Layer::Tls(tls.clone(), self.nodes[link.node].endpoint.clone());
            self.output.act(Action::Upgrade(conn, layer));
        }
        self.tend_link(conn);
    }

    pub(super) fn tick_link(&mut self, now: Time, conn: ConnId) {
        match self.links.get_mut(&conn).map(|link| link.connection.tick(now)) {
            Some(Err(cause)) => self.lose_link(now, conn, cause),
            _ => self.tend_link(conn),
        }
    }

    pub(super) fn write_link(&mut self, now: Time, conn: ConnId, out: &mut WriteQueue) {
        match self.links.get(&conn).map(|link| &link.role) {
            Some(Role::Control) => self.write_settlements(now, conn),
            Some(Role::Adds) => self.write_batches(now, conn),
            _ => {}
        }
        if let Some(link) = self.links.get_mut(&conn) {
            let was_backed_up = link.is_backed_up(&self.config);
            link.connection.transmit(now, out);
            self.tend_link(conn);
            if was_backed_up {
                self.send_waiting_requests(now);
            }
        }
    }

    pub(super) fn read_link(&mut self, now: Time, conn: ConnId, bytes: &mut BytesMut) {
        while let Some(link) = self.links.get_mut(&conn) {
            let (node, is_control) = (link.node, matches!(link.role, Role::Control));
            match link.connection.receive(now, bytes) {
                Ok(Some(ConnectionEvent::Answer(tag, answer))) => {
                    self.on_answer(now, conn, node, tag, answer)
                }
                Ok(Some(ConnectionEvent::Opened(greeting))) if is_control => {
                    self.on_node_ready(now, node, &greeting);
                }
                Ok(Some(ConnectionEvent::Heartbeat(greeting))) if is_control => {
                    self.on_heartbeat(now, node, &greeting);
                }
                Ok(Some(ConnectionEvent::Opened(_))) => self.on_lane_ready(now, node),
                Ok(Some(ConnectionEvent::Heartbeat(_))) => {}
                Ok(None) => return self.tend_link(conn),
                Err(cause) => self.lose_link(now, conn, cause),
            }
        }
        bytes.clear();
    }

    pub(super) fn lose_link(&mut self, now: Time, conn: ConnId, cause: Error) {
        let Some(link) = self.links.get(&conn) else { return };
        let node = link.node;
        let cause = cause.at(&self.nodes[node].endpoint);
        let oldest = link.connection.unanswered().next();
        let (is_control, is_spare) =
            (matches!(link.role, Role::Control), matches!(link.role, Role::Idle | Role::Single));
        // Only the request whose reply could not be read would meet the same end again.
        if let Some(Tag::Request(request)) = oldest.filter(|_| is_bad_reply(&cause)) {
            self.on_response_lost(request, &cause);
        }
        if is_spare {
            return self.drop_link(now, conn, &cause);
        } else if is_control || is_refusal(&cause) || !self.config.recovery {
            return self.lose_node(now, node, conn, &cause);
        }
        self.rest(now, node);
        self.drop_link(now, conn, &cause);
        if self.nodes.current() == Some(node) && self.outage.replace(cause.clone()).is_none() {
            self.counts.recoveries += 1;
            self.announce_node_in_use(State::Recovering(cause));
        }
        self.timers.set(Timer::Advance, Time::ZERO);
    }

    pub(super) fn drop_links_of(&mut self, now: Time, node: NodeKey, cause: &Error) {
        let conns = self.links.iter().filter(|(_, link)| link.node == node).map(|(&conn, _)| conn);
        for conn in conns.collect::<Vec<_>>() {
            self.drop_link(now, conn, cause);
        }
    }

    /// Closes a connection without a word to those who wait for its replies.
    pub(super) fn remove_link(&mut self, conn: ConnId) -> Option<Link> {
        let link = self.links.remove(&conn)?;
        let node = &mut self.nodes[link.node];
        node.adds.take_if(|adds| *adds == conn);
        node.idle.retain(|&idle| idle != conn);
        self.orphans.remove(&conn);
        self.timers.set(Timer::Link(conn), None);
        self.timers.set(Timer::Idle(conn), None);
        self.output.act(Action::Close(conn));
        Some(link)
    }

    pub(super) fn end_rest(&mut self, now: Time, node: NodeKey) {
        self.nodes[node].is_resting = false;
        self.advance(now);
        // If nothing needed a new lane, no other sign of the repair will come.
        if self.links.values().all(|link| link.node != node || link.connection.is_open()) {
            self.end_outage(node);
        }
    }

    fn end_outage(&mut self, node: NodeKey) {
        if self.nodes.current() == Some(node) && self.outage.take().is_some() {
            self.announce_node_in_use(State::Connected(self.nodes[node].endpoint.clone()));
        }
    }

    fn rest(&mut self, now: Time, key: NodeKey) {
        let node = &mut self.nodes[key];
        if !std::mem::replace(&mut node.is_resting, true) {
            let delay = self.config.backoff.delay(node.lane_failures, &mut self.rng);
            node.lane_failures = node.lane_failures.saturating_add(1);
            self.timers.set(Timer::Rest(key), now + delay);
        }
    }

    fn on_lane_ready(&mut self, now: Time, node: NodeKey) {
        self.nodes[node].lane_failures = 0;
        self.end_outage(node);
        self.send_waiting_requests(now);
        self.offer_batches(now);
    }

    #[inline]
    fn on_answer(&mut self, now: Time, conn: ConnId, node: NodeKey, tag: Tag, answer: Answer) {
        if matches!(&answer, Answer::Refused(refusal) if refusal.tells_of_leaving()) {
            self.on_leaving(now, node);
        }
        match tag {
            Tag::Request(request) => self.on_response(now, node, request, answer),
            Tag::Producer(producer) => self.on_added(node, producer, answer),
            Tag::Settlement(batch) => self.on_settled(now, conn, batch, answer),
            Tag::Fetch => self.on_fetched(now, conn, node, answer),
        }
    }

    /// Closes a connection, and fails or takes back what it owed.
    pub(super) fn drop_link(&mut self, now: Time, conn: ConnId, cause: &Error) {
        let Some(link) = self.remove_link(conn) else { return };
        let kind = if is_bad_reply(cause) { ErrorKind::ConnectionLost } else { cause.kind() };
        let cause = &cause.clone().with_kind(kind);
        for tag in link.connection.unanswered() {
            match tag {
                Tag::Request(request) => self.on_response_lost(request, cause),
                Tag::Producer(producer) => self.on_adds_lost(producer, cause),
                Tag::Settlement(batch) => self.on_settlement_lost(batch, cause),
                Tag::Fetch => {}
            }
        }
        if let Role::Fetch(fetching) = link.role {
            self.on_fetch_lost(now, fetching);
        }
    }
}

/// Whether the node refused the password or failed verification, which it would do again.
pub(super) fn is_refusal(cause: &Error) -> bool {
    matches!(cause.kind(), ErrorKind::Authentication | ErrorKind::Tls)
}

fn is_bad_reply(cause: &Error) -> bool {
    matches!(cause.kind(), ErrorKind::TooLarge | ErrorKind::Protocol)
}
