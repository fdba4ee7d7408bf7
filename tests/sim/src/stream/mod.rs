//! A model of a RabbitMQ cluster with the stream plugin.
//!
//! It keeps the real server's traps: the hidden half-credit threshold, confirms that overtake each
//! other, tracking chunks that take offsets, a MetadataUpdate that does not say what it removed.
//! Where the real server hangs up on a client's mistake or silently misbehaves, the model reports a
//! [`Breach`].

mod connection;
mod control;
mod groups;
mod handshake;
mod log;
mod publishing;
mod settings;
mod subscriptions;
mod topology;

use std::collections::BTreeMap;

use tickmq_core::Endpoint;
use tickmq_core::bytes::BytesMut;
use tickmq_core::stream::wire::{ClientFrame, ServerFrame, split_frame};

use self::connection::Connection;
pub use self::control::Defect;
use self::groups::Group;
pub use self::log::Stored;
use self::settings::Settings;
use self::topology::{Stream, StreamId};
use crate::model::{self, Breach, Direction, Listener, Model, Peer};

const PORT: u16 = 5552;

type Host = model::Host<Timer>;

/// A cluster that knows the user `guest`, with the password `guest`, and the virtual host `/`.
///
/// A confirmed message survives every crash. One that is not yet confirmed may or may not.
///
/// ```
/// use tickmq_sim::{Embedded, stream::Cluster};
///
/// let broker = Embedded::start(Cluster::new(1))?;
/// broker.with(|cluster, host| {
///     cluster.create_stream(host, "orders");
///     cluster.append(host, "orders", ["one", "two"]);
///     assert_eq!(cluster.bodies("orders"), ["one", "two"]);
/// });
/// assert!(broker.url().starts_with("rabbitmq-stream://"));
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct Cluster {
    settings: Settings,
    connections: BTreeMap<Peer, Connection>,
    streams: BTreeMap<StreamId, Stream>,
    names: BTreeMap<String, StreamId>,
    /// Each super stream's partitions, with their binding keys.
    super_streams: BTreeMap<String, Vec<(String, String)>>,
    groups: BTreeMap<(StreamId, String), Group>,
    has_disk_alarm: bool,
    defect: Option<Defect>,
    /// Numbers streams and publishers.
    last_id: u64,
    /// Where the load balancer sent the last connection.
    last_balanced: usize,
}

/// One of the model's timers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timer(Due);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Due {
    Write(StreamId),
    Election(StreamId),
    /// The others give up on a frozen node.
    Suspicion(usize),
    Heartbeat(Peer),
    /// A step of the handshake, the answer to a Close, or a new token is overdue.
    Eviction(Peer),
    /// The answer to a ConsumerUpdate is overdue.
    Unanswered(Peer, u32),
    Refusal(Peer),
}

impl Cluster {
    /// A cluster of `nodes` nodes, or of one if that is zero, that acts as RabbitMQ 4.2.5.
    pub fn new(nodes: usize) -> Self {
        Self {
            settings: Settings::new(nodes.max(1)),
            connections: BTreeMap::new(),
            streams: BTreeMap::new(),
            names: BTreeMap::new(),
            super_streams: BTreeMap::new(),
            groups: BTreeMap::new(),
            has_disk_alarm: false,
            defect: None,
            last_id: 0,
            last_balanced: 0,
        }
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn connection(&mut self, peer: Peer) -> &mut Connection {
        self.connections.get_mut(&peer).expect("kept from `accept` until `closed`")
    }

    fn stream(&mut self, id: StreamId) -> &mut Stream {
        self.streams.get_mut(&id).expect("deleting a stream removes all that refers to it")
    }
}

impl Model for Cluster {
    const NAME: &'static str = "rabbit";
    type Timer = Timer;

    fn listeners(&self) -> Vec<Listener> {
        let count = self.settings.nodes + usize::from(self.settings.has_load_balancer);
        (0..count).map(|node| Listener { node, port: PORT }).collect()
    }

    fn url(&self, endpoints: &[Endpoint]) -> String {
        let entry = if self.settings.has_load_balancer { self.settings.nodes } else { 0 };
        let tls = if self.settings.has_tls() { "+tls" } else { "" };
        format!("rabbitmq-stream{tls}://guest:guest@{}", endpoints[entry])
    }

    fn started(&mut self, host: &mut Host, _: usize) {
        self.resume_streams(host);
    }

    fn accept(&mut self, host: &mut Host, peer: Peer, listener: Listener) {
        self.admit(host, peer, listener.node);
    }

    fn receive(&mut self, host: &mut Host, peer: Peer, bytes: &mut BytesMut) -> Result<(), Breach> {
        let connection = self.connection(peer);
        connection.silent_checks = 0;
        let Some(frame) = split_frame(bytes, connection.frame_max)? else { return Ok(()) };
        self.take_frame(host, peer, ClientFrame::decode(frame)?, !bytes.is_empty())
    }

    fn closed(&mut self, host: &mut Host, peer: Peer) {
        self.connections.remove(&peer);
        self.leave_groups(host, |member| member.peer == peer);
    }

    fn drained(&mut self, host: &mut Host, peer: Peer) {
        self.resume_deliveries(host, peer);
    }

    fn timer(&mut self, host: &mut Host, Timer(due): Timer) {
        match due {
            Due::Write(stream) => self.write(host, stream),
            Due::Election(stream) => self.elect(host, stream),
            Due::Suspicion(node) => self.lose_node(host, node),
            Due::Heartbeat(peer) => self.check_heartbeat(host, peer),
            Due::Eviction(peer) | Due::Unanswered(peer, _) => host.close(peer),
            Due::Refusal(peer) => self.finish_refusal(host, peer),
        }
    }

    fn crashed(&mut self, host: &mut Host, node: usize) {
        host.set_cluster_timer(Timer(Due::Suspicion(node)), None);
        self.lose_node(host, node);
    }

    fn frozen(&mut self, host: &mut Host, node: usize) {
        host.set_cluster_timer(Timer(Due::Suspicion(node)), host.now() + topology::SUSPICION_TIME);
    }

    fn thawed(&mut self, host: &mut Host, node: usize) {
        host.set_cluster_timer(Timer(Due::Suspicion(node)), None);
        self.resume_streams(host);
    }

    fn disturb(&mut self, host: &mut Host) {
        self.cause_trouble(host);
    }

    fn calm(&mut self, host: &mut Host) {
        self.set_disk_alarm(host, false);
    }

    fn describe(_: Listener, direction: Direction, mut bytes: BytesMut) -> Vec<String> {
        let mut lines = Vec::new();
        while let Ok(Some(frame)) = split_frame(&mut bytes, usize::MAX) {
            let line = match direction {
                Direction::ToBroker => ClientFrame::decode(frame).map(describe_client_frame),
                Direction::ToClient => ServerFrame::decode(frame).map(describe_server_frame),
            };
            lines.push(line.unwrap_or_else(|malformed| malformed.to_string()));
        }
        lines.extend((!bytes.is_empty()).then(|| format!("{} bytes of no frame", bytes.len())));
        lines
    }
}

fn describe_client_frame(frame: ClientFrame) -> String {
    match frame {
        ClientFrame::Request { correlation, request } => format!("[{correlation}] {request:?}"),
        ClientFrame::Publish(publish) => {
            let ids = publish.entries.iter().map(|entry| entry.id);
            let ids: tickmq_core::stream::wire::PublishingIds = ids.collect();
            format!("Publish {{ publisher: {}, ids: {ids:?} }}", publish.publisher)
        }
        other => format!("{other:?}"),
    }
}

fn describe_server_frame(frame: ServerFrame) -> String {
    match frame {
        ServerFrame::Response { correlation, response } => match response.code.check() {
            Ok(()) => format!("[{correlation}] OK {:?}", response.reply),
            Err(_) => format!("[{correlation}] {}", response.code),
        },
        ServerFrame::Deliver { subscription, chunk, .. } => {
            let offsets = chunk.header.first_offset..chunk.header.end_offset();
            format!("Deliver {{ subscription: {subscription}, offsets: {offsets:?} }}")
        }
        other => format!("{other:?}"),
    }
}

impl std::fmt::Debug for Cluster {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Cluster").field("streams", &self.names.keys()).finish_non_exhaustive()
    }
}
