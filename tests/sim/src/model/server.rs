//! Runs a model for any transport: the life of its nodes, connections and timers.

use std::any::Any;
use std::collections::BTreeMap;
use std::mem;
use std::ops::Bound;
use std::time::Duration;

use fastrand::Rng;
use tickmq_core::Endpoint;
use tickmq_core::buffer::WriteQueue;
use tickmq_core::bytes::{Bytes, BytesMut};
use tickmq_core::time::{Time, Timers};

use super::host::{Connection, Phase, Upgrade};
use super::{Breach, Direction, Host, Listener, Model, Peer, Record, RecordKind};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum NodeState {
    Up,
    Frozen,
    Crashed,
}

/// A server as its transport sees it, whatever the protocol.
///
/// A transport moves bytes and calls [`step`](Self::step) until neither has anything left to do.
pub(crate) trait Serve: Any + Send {
    fn listeners(&self) -> &[(Listener, Endpoint)];
    fn node_state(&self, node: usize) -> NodeState;
    fn set_node_state(&mut self, now: Time, node: usize, state: NodeState);
    fn connect(&mut self, listener: Listener) -> Peer;
    /// `None` once the server has let the connection go, which the transport must then close.
    fn node_of(&self, peer: Peer) -> Option<usize>;
    /// Where to append one read, unless the server is not reading.
    fn input(&mut self, peer: Peer) -> Option<&mut BytesMut>;
    fn output(&mut self, peer: Peer) -> Option<&mut WriteQueue>;
    fn hang_up(&mut self, peer: Peer);
    /// Lets the model act on all that has happened, and says whether it was called.
    fn step(&mut self, now: Time) -> bool;
    fn deadline(&self) -> Option<Time>;
    fn take_breach(&mut self) -> Option<Breach>;
    fn records(&mut self) -> Option<&mut Vec<Record>>;
}

pub(crate) struct Server<M: Model> {
    model: M,
    host: Host<M::Timer>,
    last_peer: u64,
    breach: Option<Breach>,
}

impl<M: Model> Server<M> {
    /// A server whose nodes have yet to be set up. `started_at` is the wall clock at time zero.
    pub(crate) fn new(
        model: M,
        listeners: Vec<(Listener, Endpoint)>,
        rng: Rng,
        started_at: Duration,
    ) -> Self {
        let count = listeners.iter().map(|(listener, _)| listener.node + 1).max().unwrap_or(0);
        let host = Host {
            now: Time::ZERO,
            rng,
            started_at,
            listeners,
            nodes: (0..count).map(|_| (NodeState::Up, Timers::default())).collect(),
            cluster_timers: Timers::default(),
            connections: BTreeMap::new(),
            records: None,
            discarded: BytesMut::new(),
        };
        Self { model, host, last_peer: 0, breach: None }
    }

    pub(crate) fn keep_records(&mut self) {
        self.host.records = Some(Vec::new());
    }

    pub(crate) fn start(&mut self, now: Time) {
        self.with(now, |model, host| (0..host.nodes.len()).for_each(|at| model.started(host, at)));
    }

    pub(crate) fn node_count(&self) -> usize {
        self.host.nodes.len()
    }

    pub(crate) fn url(&self) -> String {
        let endpoints: Vec<_> = self.host.listeners.iter().map(|(_, at)| at.clone()).collect();
        self.model.url(&endpoints)
    }

    /// The address of the first listener of `node`.
    pub(crate) fn endpoint(&self, node: usize) -> Endpoint {
        let found = self.host.listeners.iter().find(|(listener, _)| listener.node == node);
        found.expect("the broker has such a node").1.clone()
    }

    pub(crate) fn with<T>(
        &mut self,
        now: Time,
        step: impl FnOnce(&mut M, &mut Host<M::Timer>) -> T,
    ) -> T {
        self.host.now = now;
        step(&mut self.model, &mut self.host)
    }

    fn fire_timers(&mut self) -> bool {
        let now = self.host.now;
        let mut has_fired = false;
        while let Some(timer) = self.host.cluster_timers.pop_due(now).or_else(|| {
            let up = self.host.nodes.iter_mut().filter(|(state, _)| *state == NodeState::Up);
            up.into_iter().find_map(|(_, timers)| timers.pop_due(now))
        }) {
            self.model.timer(&mut self.host, timer);
            has_fired = true;
        }
        has_fired
    }

    /// Makes the next call that `peer` is owed, and says whether there was one.
    fn serve(&mut self, peer: Peer) -> bool {
        let Some(connection) = self.host.connections.get_mut(&peer) else { return false };
        if self.host.nodes[connection.node].0 != NodeState::Up {
            return false;
        }
        match connection.phase {
            Phase::Queued => {
                connection.phase = Phase::Open;
                let listener = connection.listener;
                self.record(peer, RecordKind::Accepted);
                self.model.accept(&mut self.host, peer, listener);
            }
            Phase::Open if connection.has_input && !connection.is_paused => {
                let received = self.receive(peer);
                self.fail_on(peer, received);
            }
            Phase::Open if connection.is_hung_up => self.forget(peer),
            Phase::Open if connection.unsent_bytes > 0 => {
                connection.unsent_bytes = connection.link.encode().map_or(0, |queue| queue.len());
                if connection.unsent_bytes > 0 {
                    return false;
                }
                self.model.drained(&mut self.host, peer);
            }
            Phase::Open => return false,
            Phase::Closing => {
                connection.phase = Phase::Draining;
                connection.link.finish();
                self.record(peer, RecordKind::ClosedByBroker);
                self.model.closed(&mut self.host, peer);
            }
            Phase::Draining => {
                let has_output = connection.link.encode().is_ok_and(|queue| !queue.is_empty());
                if has_output && !connection.is_hung_up {
                    return false;
                }
                self.host.connections.remove(&peer);
            }
        }
        true
    }

    fn receive(&mut self, peer: Peer) -> Result<(), Breach> {
        let is_traced = self.host.records.is_some();
        let connection = self.connection(peer);
        let Ok(has_backlog) = connection.link.decode() else {
            // A failed TLS handshake is a refusal, not a breach.
            connection.phase = Phase::Closing;
            return Ok(());
        };
        let mut bytes = mem::take(connection.link.received());
        if is_traced {
            connection.seen.extend_from_slice(&bytes[connection.seen.len()..]);
        }
        let offered = bytes.len();
        let result = match offered {
            0 => Ok(()),
            _ => self.model.receive(&mut self.host, peer, &mut bytes),
        };
        let taken = if result.is_ok() { offered - bytes.len() } else { offered };
        let connection = self.host.connections.get_mut(&peer).expect("only the server removes it");
        connection.has_input =
            has_backlog || (taken > 0 && taken < offered) || connection.is_paused;
        *connection.link.received() = bytes;
        if let Some(records) = self.host.records.as_mut().filter(|_| taken > 0) {
            let frames = connection.seen.split_to(taken).freeze();
            records.push(connection.record(peer, RecordKind::Frames(Direction::ToBroker), frames));
        }
        result
    }

    /// Moves what the model has sent into the links.
    fn flush(&mut self) {
        for (&peer, connection) in &mut self.host.connections {
            if connection.out.is_empty() && connection.upgrades.is_empty() {
                continue;
            }
            let upgrades = mem::take(&mut connection.upgrades).into_iter();
            let last = (connection.out.split().freeze(), None);
            for (bytes, upgrade) in upgrades.map(|(sent, next)| (sent, Some(next))).chain([last]) {
                if let Some(records) = self.host.records.as_mut().filter(|_| !bytes.is_empty()) {
                    let kind = RecordKind::Frames(Direction::ToClient);
                    records.push(connection.record(peer, kind, bytes.clone()));
                }
                connection.unsent_bytes += bytes.len();
                connection.link.for_transmit().put_shared(bytes);
                let upgraded = match upgrade {
                    None => continue,
                    Some(Upgrade::Compression(layer)) => connection.link.upgrade(&layer),
                    #[cfg(feature = "tls")]
                    Some(Upgrade::Tls(config)) => connection.link.accept_tls(config),
                };
                upgraded.expect("the model asks only for layers that this build has");
                connection.seen.clear();
                connection.has_input = true;
            }
        }
    }

    fn fail_on(&mut self, peer: Peer, result: Result<(), Breach>) {
        if let Err(breach) = result {
            self.breach.get_or_insert(breach);
            self.host.close(peer);
        }
    }

    fn forget(&mut self, peer: Peer) {
        self.record(peer, RecordKind::Lost);
        let connection = self.host.connections.remove(&peer);
        if connection.is_some_and(|gone| matches!(gone.phase, Phase::Open | Phase::Closing)) {
            self.model.closed(&mut self.host, peer);
        }
    }

    fn record(&mut self, peer: Peer, kind: RecordKind) {
        if let Some(records) = &mut self.host.records {
            records.push(self.host.connections[&peer].record(peer, kind, Bytes::new()));
        }
    }

    fn connection(&mut self, peer: Peer) -> &mut Connection {
        self.host.connections.get_mut(&peer).expect("only the server removes it")
    }
}

impl<M: Model> Serve for Server<M> {
    fn listeners(&self) -> &[(Listener, Endpoint)] {
        &self.host.listeners
    }

    fn node_state(&self, node: usize) -> NodeState {
        self.host.nodes[node].0
    }

    fn set_node_state(&mut self, now: Time, node: usize, state: NodeState) {
        use NodeState::{Crashed, Frozen, Up};
        self.host.now = now;
        let before = self.node_state(node);
        if before == state || (before, state) == (Crashed, Frozen) {
            return;
        }
        self.host.nodes[node].0 = state;
        match (before, state) {
            (_, Crashed) => {
                self.host.nodes[node].1 = Timers::default();
                let held = self.host.connections.iter().filter(|(_, held)| held.node == node);
                for peer in held.map(|(&peer, _)| peer).collect::<Vec<_>>() {
                    self.forget(peer);
                }
                self.model.crashed(&mut self.host, node);
            }
            (_, Frozen) => self.model.frozen(&mut self.host, node),
            (Frozen, Up) => self.model.thawed(&mut self.host, node),
            (_, Up) => self.model.started(&mut self.host, node),
        }
    }

    fn connect(&mut self, listener: Listener) -> Peer {
        self.last_peer += 1;
        self.host.connections.insert(Peer(self.last_peer), Connection::new(listener));
        Peer(self.last_peer)
    }

    fn node_of(&self, peer: Peer) -> Option<usize> {
        self.host.connections.get(&peer).map(|connection| connection.node)
    }

    fn input(&mut self, peer: Peer) -> Option<&mut BytesMut> {
        let connection = self.host.connections.get_mut(&peer)?;
        let is_up = self.host.nodes[connection.node].0 == NodeState::Up;
        (is_up && connection.phase == Phase::Open && !connection.is_paused).then(|| {
            connection.has_input = true;
            connection.link.for_reading()
        })
    }

    fn output(&mut self, peer: Peer) -> Option<&mut WriteQueue> {
        let connection = self.host.connections.get_mut(&peer)?;
        let is_up = self.host.nodes[connection.node].0 == NodeState::Up;
        connection.link.encode().ok().filter(|queue| is_up && !queue.is_empty())
    }

    fn hang_up(&mut self, peer: Peer) {
        if let Some(connection) = self.host.connections.get_mut(&peer) {
            connection.is_hung_up = true;
        }
    }

    fn step(&mut self, now: Time) -> bool {
        self.host.now = now;
        self.flush();
        let mut has_worked = false;
        let mut after = Bound::Unbounded;
        while let Some((&peer, _)) = self.host.connections.range((after, Bound::Unbounded)).next() {
            while self.serve(peer) {
                self.flush();
                has_worked = true;
            }
            after = Bound::Excluded(peer);
        }
        has_worked |= self.fire_timers();
        self.flush();
        has_worked
    }

    fn deadline(&self) -> Option<Time> {
        let up = self.host.nodes.iter().filter(|(state, _)| *state == NodeState::Up);
        let timers = up.map(|(_, timers)| timers).chain([&self.host.cluster_timers]);
        timers.filter_map(Timers::deadline).min()
    }

    fn take_breach(&mut self) -> Option<Breach> {
        self.breach.take()
    }

    fn records(&mut self) -> Option<&mut Vec<Record>> {
        self.host.records.as_mut()
    }
}
