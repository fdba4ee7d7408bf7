//! A model Disque cluster.
//!
//! It has every job command, blocking, replication, retry timers, moving jobs between nodes on
//! demand, pauses and leaving nodes. The nodes share one table of jobs, so what they tell each
//! other arrives at once: a real cluster makes more duplicates after a fault than this does.

mod blocking;
mod commands;
mod control;
mod inspect;
mod store;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use tickmq_core::buffer::WriteQueue;
use tickmq_core::bytes::{BufMut, Bytes, BytesMut};
use tickmq_core::disque::wire::{Command, Framer, MAX_BULK_BYTES};
use tickmq_core::disque::{JobId, NodeId, ServerError, Value};
use tickmq_core::time::Time;
use tickmq_core::{Endpoint, Secret};

use self::blocking::Blocked;
use self::store::{Queue, Stored};
use crate::model::{Breach, Direction, Listener, Model, Peer};

const PORT: u16 = 7711;

type Host = crate::model::Host<Timer>;

/// A Disque cluster in memory, for [`Sim::start`](crate::Sim::start) or
/// [`Embedded::start`](crate::Embedded::start).
///
/// ```
/// use tickmq_core::disque::Config;
/// use tickmq_sim::{disque::Cluster, simulate};
///
/// simulate(0..3, async |sim| {
///     let broker = sim.start(Cluster::new(3));
///     let client = sim.connect(Config::from_url(&broker.url())?).await?;
///     client.add_job("mail", "hello").await?;
///     assert_eq!(broker.with(|cluster, _| cluster.unacknowledged()), ["hello"]);
///     Ok(())
/// });
/// ```
#[derive(Debug)]
pub struct Cluster {
    nodes: Vec<Node>,
    clients: BTreeMap<Peer, Client>,
    jobs: BTreeMap<JobId, Stored>,
    last_ctime: i64,
    /// The queues that a node has lately found empty.
    wanted: BTreeSet<(usize, Bytes)>,
    node_timeout: Duration,
    is_append_only: bool,
    added: Vec<Bytes>,
    lost: Vec<Bytes>,
}

#[derive(Debug)]
struct Node {
    id: NodeId,
    password: Option<Secret>,
    queues: BTreeMap<Bytes, Queue>,
    is_leaving: bool,
    is_out_of_memory: bool,
    /// Since when it has been crashed or frozen.
    down_since: Option<Time>,
    is_crashed: bool,
    /// How many of each command it has run.
    commands: BTreeMap<Vec<u8>, u64>,
}

#[derive(Debug)]
struct Client {
    node: usize,
    framer: Framer,
    is_authenticated: bool,
    name: Option<Bytes>,
    blocked: Option<Blocked>,
    /// What has arrived behind a blocked command.
    backlog: VecDeque<Value>,
}

/// The timers of a [`Cluster`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// A job is to be queued, or expires.
    Job(JobId),
    /// A blocked command times out.
    Unblock(Peer),
    /// Nodes hand jobs to those that want them.
    Import,
}

impl Cluster {
    /// A cluster of `nodes` nodes with no password. A single node gives an empty host in HELLO.
    ///
    /// # Panics
    ///
    /// Without a node.
    pub fn new(nodes: usize) -> Self {
        assert!(nodes > 0, "a cluster needs a node");
        let node = |number: usize| Node {
            id: format!("{:08x}", 0xd150_0000 + number).repeat(5).parse().expect("40 digits"),
            password: None,
            queues: BTreeMap::new(),
            is_leaving: false,
            is_out_of_memory: false,
            down_since: None,
            is_crashed: false,
            commands: BTreeMap::new(),
        };
        Self {
            nodes: (0..nodes).map(node).collect(),
            clients: BTreeMap::new(),
            jobs: BTreeMap::new(),
            last_ctime: 0,
            wanted: BTreeSet::new(),
            node_timeout: Duration::from_secs(15),
            is_append_only: false,
            added: Vec::new(),
            lost: Vec::new(),
        }
    }

    /// Runs a client's commands until one blocks.
    fn run_backlog(&mut self, host: &mut Host, peer: Peer) {
        while let Some(client) = self.clients.get_mut(&peer).filter(|it| it.blocked.is_none())
            && let Some(request) = client.backlog.pop_front()
        {
            if let Some(reply) = self.execute(host, peer, request).transpose() {
                send(host, peer, &reply.unwrap_or_else(Value::Error));
            }
        }
    }
}

impl Model for Cluster {
    const NAME: &'static str = "disque";
    type Timer = Timer;

    fn listeners(&self) -> Vec<Listener> {
        (0..self.nodes.len()).map(|node| Listener { node, port: PORT }).collect()
    }

    fn url(&self, endpoints: &[Endpoint]) -> String {
        format!("disque://{}", crate::model::host_list(endpoints))
    }

    fn started(&mut self, host: &mut Host, node: usize) {
        self.nodes[node].is_crashed = false;
        self.thawed(host, node);
    }

    fn accept(&mut self, _: &mut Host, peer: Peer, Listener { node, .. }: Listener) {
        let client = Client {
            node,
            framer: Framer::new(2 * MAX_BULK_BYTES),
            is_authenticated: self.nodes[node].password.is_none(),
            name: None,
            blocked: None,
            backlog: VecDeque::new(),
        };
        self.clients.insert(peer, client);
    }

    fn receive(&mut self, host: &mut Host, peer: Peer, bytes: &mut BytesMut) -> Result<(), Breach> {
        let client = self.clients.get_mut(&peer).expect("an accepted connection");
        while let Some(frame) = client.framer.split(bytes)? {
            let request = frame.value();
            let is_command = matches!(&request, Value::Array(words)
                if !words.is_empty() && words.iter().all(|word| matches!(word, Value::Bulk(_))));
            Breach::unless(is_command, "a command is a list of one or more bulk strings")?;
            client.backlog.push_back(request);
        }
        self.run_backlog(host, peer);
        self.serve_blocked(host);
        Ok(())
    }

    fn closed(&mut self, host: &mut Host, peer: Peer) {
        if let Some(client) = self.clients.remove(&peer) {
            host.set_timer(client.node, Timer::Unblock(peer), None);
            self.give_up(host, client.node, client.blocked);
        }
    }

    fn timer(&mut self, host: &mut Host, timer: Timer) {
        match timer {
            Timer::Job(id) => self.wake_job(host, id),
            Timer::Unblock(peer) => self.time_out(host, peer),
            Timer::Import => self.import(host),
        }
        self.serve_blocked(host);
    }

    fn crashed(&mut self, host: &mut Host, node: usize) {
        self.frozen(host, node);
        self.nodes[node].is_crashed = true;
        self.nodes[node].is_leaving = false;
        self.forget_memory(host, node);
    }

    fn frozen(&mut self, host: &mut Host, node: usize) {
        self.nodes[node].down_since.get_or_insert(host.now());
    }

    fn thawed(&mut self, host: &mut Host, node: usize) {
        self.nodes[node].down_since = None;
        self.serve_blocked(host);
    }

    fn disturb(&mut self, host: &mut Host) {
        let node = host.rng().usize(..self.nodes.len());
        match host.rng().u8(..3) {
            0 => self.set_out_of_memory(host, node, true),
            _ => self.set_leaving(host, node, true),
        }
    }

    fn calm(&mut self, host: &mut Host) {
        for node in 0..self.nodes.len() {
            self.set_out_of_memory(host, node, false);
            self.set_leaving(host, node, false);
        }
    }

    fn describe(_: Listener, direction: Direction, mut bytes: BytesMut) -> Vec<String> {
        let mut framer = Framer::new(usize::MAX);
        let frames = std::iter::from_fn(|| framer.split(&mut bytes).ok().flatten());
        let line = |value: Value| match direction {
            Direction::ToBroker => format!("{:?}", Command::parse(value)),
            Direction::ToClient => format!("{value:?}"),
        };
        frames.map(|frame| format!("{:.300}", line(frame.value()))).collect()
    }
}

fn send(host: &mut Host, peer: Peer, reply: &Value) {
    let mut out = WriteQueue::default();
    reply.encode(&mut out);
    host.out(peer).put(out);
}

fn refuse<T>(line: &str) -> Result<T, ServerError> {
    Err(ServerError::new(line))
}
