//! What a model can do to the world: send, close, set timers and read the clock.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use fastrand::Rng;
use tickmq_core::Endpoint;
use tickmq_core::bytes::{Bytes, BytesMut};
use tickmq_core::link::Link;
use tickmq_core::machine::Layer;
use tickmq_core::time::{Time, Timers};

use super::{Direction, Listener, NodeState, Peer};

/// A model's connections, timers, clock and randomness. `T` tells its timers apart.
///
/// Anything done to a connection that has ended is ignored.
pub struct Host<T> {
    pub(super) now: Time,
    pub(super) rng: Rng,
    pub(super) started_at: Duration,
    pub(super) listeners: Vec<(Listener, Endpoint)>,
    pub(super) nodes: Vec<(NodeState, Timers<T>)>,
    pub(super) cluster_timers: Timers<T>,
    pub(super) connections: BTreeMap<Peer, Connection>,
    /// `None` where no trace is kept.
    pub(super) records: Option<Vec<Record>>,
    pub(super) discarded: BytesMut,
}

pub(super) struct Connection {
    pub(super) listener: Listener,
    pub(super) node: usize,
    pub(super) phase: Phase,
    pub(super) link: Link,
    /// What the model has sent in this step, since its last upgrade.
    pub(super) out: BytesMut,
    /// Each with what was sent before it.
    pub(super) upgrades: Vec<(Bytes, Upgrade)>,
    /// A copy of the bytes that the model has seen and not taken, for the trace.
    pub(super) seen: BytesMut,
    pub(super) unsent_bytes: usize,
    pub(super) has_input: bool,
    pub(super) is_paused: bool,
    /// The socket is gone, and the model has yet to be told.
    pub(super) is_hung_up: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// In the listen queue.
    Queued,
    Open,
    /// The model has closed it and has yet to be called back.
    Closing,
    /// Only its last bytes are left.
    Draining,
}

pub(super) enum Upgrade {
    Compression(Layer),
    #[cfg(feature = "tls")]
    Tls(std::sync::Arc<rustls::ServerConfig>),
}

/// Something for the trace.
#[derive(Debug)]
pub(crate) enum Record {
    Note(String),
    Connection { peer: Peer, node: usize, listener: Listener, kind: RecordKind, bytes: Bytes },
}

#[derive(Debug, Clone, Copy, Hash)]
pub(crate) enum RecordKind {
    Accepted,
    Frames(Direction),
    ClosedByBroker,
    Lost,
}

impl<T: Ord + Copy> Host<T> {
    /// The time since the broker, or the simulation, began.
    pub fn now(&self) -> Time {
        self.now
    }

    /// The wall clock, as the time since 1970. A simulation always begins at the same instant.
    pub fn unix_time(&self) -> Duration {
        self.started_at + (self.now - Time::ZERO)
    }

    /// The only randomness that a model may use.
    pub fn rng(&mut self) -> &mut Rng {
        &mut self.rng
    }

    /// Where clients reach `listener`.
    ///
    /// # Panics
    ///
    /// If it is not one of the model's listeners.
    pub fn endpoint(&self, listener: Listener) -> &Endpoint {
        let found = self.listeners.iter().find(|(known, _)| *known == listener);
        &found.expect("the listener is one of the model's").1
    }

    /// Whether `node` is neither crashed nor frozen.
    pub fn is_up(&self, node: usize) -> bool {
        self.nodes[node].0 == NodeState::Up
    }

    /// Sets or cancels a timer that waits while `node` is frozen and is lost when it crashes.
    pub fn set_timer(&mut self, node: usize, timer: T, deadline: impl Into<Option<Time>>) {
        if let (NodeState::Up | NodeState::Frozen, timers) = &mut self.nodes[node] {
            timers.set(timer, deadline);
        }
    }

    /// Sets or cancels a timer that belongs to no node, such as the end of an election.
    pub fn set_cluster_timer(&mut self, timer: T, deadline: impl Into<Option<Time>>) {
        self.cluster_timers.set(timer, deadline);
    }

    /// Where to append frames for `peer`.
    pub fn out(&mut self, peer: Peer) -> &mut BytesMut {
        self.discarded.clear();
        match self.connections.get_mut(&peer) {
            Some(connection) if connection.phase == Phase::Open => &mut connection.out,
            _ => &mut self.discarded,
        }
    }

    /// Appends `bytes` for `peer`.
    pub fn send(&mut self, peer: Peer, bytes: &[u8]) {
        self.out(peer).extend_from_slice(bytes);
    }

    /// How much is waiting for room in the socket to `peer`.
    pub fn unsent_bytes(&self, peer: Peer) -> usize {
        self.connections.get(&peer).map_or(0, |known| known.unsent_bytes + known.out.len())
    }

    /// Stops or resumes reading from `peer`. Its writes block once the socket's buffer is full.
    pub fn set_paused(&mut self, peer: Peer, is_paused: bool) {
        self.edit(peer, |connection| connection.is_paused = is_paused);
    }

    /// Ends the connection after what has been sent.
    pub fn close(&mut self, peer: Peer) {
        self.edit(peer, |connection| connection.phase = Phase::Closing);
    }

    /// Makes `peer` share the fate of `node`, as when a load balancer has passed it on.
    pub fn forward(&mut self, peer: Peer, node: usize) {
        self.edit(peer, |connection| connection.node = node);
    }

    /// Compresses both directions from here on, with [`Layer::Snappy`] or [`Layer::Deflate`].
    pub fn compress(&mut self, peer: Peer, layer: Layer) {
        self.upgrade(peer, Upgrade::Compression(layer));
    }

    /// Serves TLS from here on. Its keys are random, so use a certificate whose signatures have
    /// one length (Ed25519 or RSA) where runs must repeat exactly.
    #[cfg(feature = "tls")]
    pub fn accept_tls(&mut self, peer: Peer, config: std::sync::Arc<rustls::ServerConfig>) {
        self.upgrade(peer, Upgrade::Tls(config));
    }

    /// Adds a line to the trace. It is formatted at once, so keep it for rare events.
    pub fn note(&mut self, text: impl fmt::Display) {
        if let Some(records) = &mut self.records {
            records.push(Record::Note(text.to_string()));
        }
    }

    fn upgrade(&mut self, peer: Peer, upgrade: Upgrade) {
        self.edit(peer, |known| known.upgrades.push((known.out.split().freeze(), upgrade)));
    }

    fn edit(&mut self, peer: Peer, change: impl FnOnce(&mut Connection)) {
        if let Some(open) = self.connections.get_mut(&peer).filter(|it| it.phase == Phase::Open) {
            change(open);
        }
    }
}

impl<T> fmt::Debug for Host<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Host").field("now", &self.now).finish_non_exhaustive()
    }
}

impl Connection {
    pub(super) fn new(listener: Listener) -> Self {
        Self {
            listener,
            node: listener.node,
            phase: Phase::Queued,
            link: Link::default(),
            out: BytesMut::new(),
            upgrades: Vec::new(),
            seen: BytesMut::new(),
            unsent_bytes: 0,
            has_input: false,
            is_paused: false,
            is_hung_up: false,
        }
    }

    pub(super) fn record(&self, peer: Peer, kind: RecordKind, bytes: Bytes) -> Record {
        Record::Connection { peer, node: self.node, listener: self.listener, kind, bytes }
    }
}
