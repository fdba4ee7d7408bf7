//! Models of nsqd and nsqlookupd.
//!
//! They are stricter than the real ones: what only a faulty client does, such as a command in the
//! wrong state or an RDY above the limit, is a [`Breach`].

mod commands;
mod delivery;
mod handshake;
mod settings;
mod store;

use std::collections::BTreeMap;
use std::time::Duration;

use tickmq_core::Endpoint;
use tickmq_core::buffer::WriteQueue;
use tickmq_core::bytes::{Buf, BufMut, Bytes, BytesMut};
use tickmq_core::nsq::wire::lookup::{Query, encode_answer};
use tickmq_core::nsq::wire::{Command, Frame, MAGIC, Name};
use tickmq_core::time::Time;

use self::delivery::Subscriber;
use self::settings::Settings;
use self::store::{Channel, Topic};
use crate::model::{Breach, Direction, Listener, Model, Peer, host_list};

const NSQD_PORT: u16 = 4150;
const LOOKUPD_PORT: u16 = 4161;

type Host = crate::model::Host<Timer>;

/// Some nsqd, which are the first nodes, and some nsqlookupd, which come after them.
///
/// A crashed nsqd keeps its messages and requeues those in flight, as a real one does only when it
/// is stopped in good order; see [`volatile`](Self::volatile).
///
/// ```
/// use tickmq_core::nsq::Config;
/// use tickmq_sim::{nsq::Cluster, simulate};
///
/// simulate(0..3, async |sim| {
///     let broker = sim.start(Cluster::new(2));
///     let client = sim.connect(Config::from_url(&broker.url())?).await?;
///     client.producer("events").await?.send("hello").await?.await?;
///     assert_eq!(broker.with(|cluster, _| cluster.published("events")), ["hello"]);
///     Ok(())
/// });
/// ```
#[derive(Debug)]
pub struct Cluster {
    settings: Settings,
    nodes: Vec<Nsqd>,
    sessions: BTreeMap<Peer, Session>,
    /// Each connection to an nsqlookupd, with that one's number among them.
    askers: BTreeMap<Peer, usize>,
    scratch: WriteQueue,
}

#[derive(Debug, Default)]
struct Nsqd {
    topics: BTreeMap<Name, Topic>,
    next_scan: Option<Time>,
    is_down: bool,
    trouble: Option<Trouble>,
}

/// Something wrong with an nsqd that still runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trouble {
    /// Publishes fail, a batch half-way, as when its disk is full.
    FailingPublishes,
    /// It stops reading from connections that publish.
    StalledPublishes,
    /// No nsqlookupd lists it.
    Unlisted,
    /// Its auth service cannot be reached.
    AuthOutage,
}

/// One connection to an nsqd.
#[derive(Debug)]
struct Session {
    node: usize,
    stage: Stage,
    heartbeat: Option<Duration>,
    last_command: Time,
    has_tls: bool,
    is_authorized: bool,
    subscriber: Subscriber,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    BeforeMagic,
    New,
    Identified,
    Subscribed,
    Closing,
}

/// The timers of a [`Cluster`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// A connection's next heartbeat.
    Heartbeat(Peer),
    /// A connection's output buffer is written.
    Flush(Peer),
    /// A node's next message timeout or end of a delay.
    Scan(usize),
}

impl Cluster {
    /// So many nsqd at their defaults, and no nsqlookupd.
    pub fn new(nsqd: usize) -> Self {
        let (settings, sessions, askers, scratch) = Default::default();
        let nodes = (0..nsqd).map(|_| Nsqd::default()).collect();
        Self { settings, nodes, sessions, askers, scratch }
    }

    /// The URL of a client that finds every nsqd through nsqlookupd.
    pub fn lookupd_url(&self, host: &Host) -> String {
        let listeners = self.listeners().split_off(self.nodes.len());
        format!("nsqlookupd://{}", host_list(listeners.iter().map(|&it| host.endpoint(it))))
    }

    /// Every message that any nsqd has taken for `topic`, node by node.
    pub fn published(&self, topic: &str) -> Vec<Bytes> {
        self.topics(topic).flat_map(|topic| topic.published.clone()).collect()
    }

    /// Every message that has been finished on this channel.
    pub fn finished(&self, topic: &str, channel: &str) -> Vec<Bytes> {
        self.channels(topic, channel).flat_map(|channel| channel.finished.clone()).collect()
    }

    /// How many messages of this channel are in flight.
    pub fn in_flight(&self, topic: &str, channel: &str) -> usize {
        self.channels(topic, channel).map(|channel| channel.in_flight.len()).sum()
    }

    /// How many messages of this channel wait, for a consumer or for the end of a delay.
    pub fn depth(&self, topic: &str, channel: &str) -> usize {
        self.channels(topic, channel).map(|it| it.ready.len() + it.deferred.len()).sum()
    }

    /// Publishes on one nsqd, without a client.
    ///
    /// # Panics
    ///
    /// If `topic` is no valid name.
    pub fn publish(&mut self, host: &mut Host, node: usize, topic: &str, body: impl Into<Bytes>) {
        let topic = Name::new(topic).expect("a valid topic name");
        self.store(host, node, &topic, [body.into()], Duration::ZERO);
    }

    /// Deletes a topic everywhere, which closes its consumers' connections without a word.
    pub fn delete_topic(&mut self, host: &mut Host, topic: &str) {
        let channels = self.topics(topic).flat_map(|topic| topic.channels.values());
        channels.flat_map(|channel| &channel.subscribers).for_each(|&peer| host.close(peer));
        for nsqd in &mut self.nodes {
            nsqd.topics.retain(|name, _| name.as_str() != topic);
        }
    }

    /// Starts or ends a trouble of one nsqd.
    pub fn set_trouble(&mut self, host: &mut Host, node: usize, trouble: Option<Trouble>) {
        host.note(format_args!("nsqd {node} has the trouble {trouble:?}"));
        self.nodes[node].trouble = trouble;
        let sessions = self.sessions.iter().filter(|(_, session)| session.node == node);
        sessions.for_each(|(&peer, _)| host.set_paused(peer, false));
    }

    fn topics(&self, name: &str) -> impl Iterator<Item = &Topic> {
        let name = Name::new(name).ok();
        self.nodes.iter().filter_map(move |nsqd| nsqd.topics.get(name.as_ref()?))
    }

    fn channels(&self, topic: &str, name: &str) -> impl Iterator<Item = &Channel> {
        let name = Name::new(name).ok();
        self.topics(topic).filter_map(move |topic| topic.channels.get(name.as_ref()?))
    }

    fn session(&mut self, peer: Peer) -> &mut Session {
        self.sessions.get_mut(&peer).expect("only an open connection is served")
    }

    /// Sends a response or an error, which takes the buffered messages with it.
    fn respond(&mut self, host: &mut Host, peer: Peer, frame: &Frame<'_>) {
        self.flush(host, peer);
        frame.encode(&mut self.scratch);
        host.out(peer).put(&mut self.scratch);
    }

    /// Each nsqd registers with all nsqlookupd but one, so that no single answer is complete.
    fn answer(&mut self, host: &mut Host, peer: Peer, lookupd: usize, query: &Query) {
        let count = self.settings.lookupd;
        let is_listed = |&(node, nsqd): &(usize, &Nsqd)| {
            let has_topic = match query {
                Query::Topic(topic) => nsqd.topics.contains_key(topic),
                Query::Nodes => true,
            };
            let is_registered = count == 1 || node % count != lookupd;
            has_topic && is_registered && !nsqd.is_down && nsqd.trouble != Some(Trouble::Unlisted)
        };
        let address = |(node, _)| host.endpoint(Listener { node, port: NSQD_PORT }).clone();
        let listed: Vec<_> = self.nodes.iter().enumerate().filter(is_listed).map(address).collect();
        let is_known = !listed.is_empty() || *query == Query::Nodes;
        encode_answer(is_known.then_some(&listed), &mut self.scratch);
        host.out(peer).put(&mut self.scratch);
        host.close(peer);
    }

    fn beat(&mut self, host: &mut Host, peer: Peer) {
        let Some(&Session { node, heartbeat: Some(interval), last_command, .. }) =
            self.sessions.get(&peer)
        else {
            return;
        };
        if host.now() - last_command >= interval * 2 {
            return host.close(peer);
        }
        self.respond(host, peer, &Frame::Heartbeat);
        host.set_timer(node, Timer::Heartbeat(peer), host.now() + interval);
    }
}

impl Model for Cluster {
    const NAME: &'static str = "nsq";
    type Timer = Timer;

    fn listeners(&self) -> Vec<Listener> {
        let port = |node| if node < self.nodes.len() { NSQD_PORT } else { LOOKUPD_PORT };
        let nodes = 0..self.nodes.len() + self.settings.lookupd;
        nodes.map(|node| Listener { node, port: port(node) }).collect()
    }

    fn url(&self, endpoints: &[Endpoint]) -> String {
        format!("nsq://{}", host_list(&endpoints[..self.nodes.len()]))
    }

    fn started(&mut self, _: &mut Host, node: usize) {
        self.nodes.get_mut(node).into_iter().for_each(|nsqd| nsqd.is_down = false);
    }

    fn accept(&mut self, host: &mut Host, peer: Peer, Listener { node, .. }: Listener) {
        if let Some(lookupd) = node.checked_sub(self.nodes.len()) {
            self.askers.insert(peer, lookupd);
            return;
        }
        let interval = Duration::from_secs(30);
        host.set_timer(node, Timer::Heartbeat(peer), host.now() + interval);
        let session = Session {
            node,
            stage: Stage::BeforeMagic,
            heartbeat: Some(interval),
            last_command: host.now(),
            has_tls: false,
            is_authorized: false,
            subscriber: Subscriber::default(),
        };
        self.sessions.insert(peer, session);
    }

    fn receive(&mut self, host: &mut Host, peer: Peer, bytes: &mut BytesMut) -> Result<(), Breach> {
        if let Some(&lookupd) = self.askers.get(&peer) {
            if let Some(query) = Query::decode(bytes)? {
                bytes.clear();
                self.answer(host, peer, lookupd, &query);
            }
            return Ok(());
        }
        let session = self.session(peer);
        if session.stage != Stage::BeforeMagic {
            return self.run_command(host, peer, bytes);
        }
        if bytes.len() >= MAGIC.len() {
            Breach::unless(bytes.split_to(MAGIC.len()) == MAGIC[..], "the magic comes first")?;
            session.stage = Stage::New;
        }
        Ok(())
    }

    fn closed(&mut self, host: &mut Host, peer: Peer) {
        self.askers.remove(&peer);
        if let Some(session) = self.sessions.remove(&peer) {
            host.set_timer(session.node, Timer::Heartbeat(peer), None);
            self.unsubscribe(peer, &session);
        }
    }

    fn drained(&mut self, host: &mut Host, peer: Peer) {
        self.pump_channel_of(host, peer);
    }

    fn timer(&mut self, host: &mut Host, timer: Timer) {
        match timer {
            Timer::Heartbeat(peer) => self.beat(host, peer),
            Timer::Flush(peer) => self.flush(host, peer),
            Timer::Scan(node) => self.scan(host, node),
        }
    }

    fn crashed(&mut self, _: &mut Host, node: usize) {
        let Some(nsqd) = self.nodes.get_mut(node) else { return };
        (nsqd.is_down, nsqd.next_scan) = (true, None);
        nsqd.topics.values_mut().for_each(|topic| topic.restart(self.settings.is_volatile));
    }

    fn disturb(&mut self, host: &mut Host) {
        use Trouble::{AuthOutage, FailingPublishes, StalledPublishes, Unlisted};
        let node = host.rng().usize(..self.nodes.len());
        let trouble = host.rng().choice([FailingPublishes, StalledPublishes, Unlisted, AuthOutage]);
        self.set_trouble(host, node, trouble);
    }

    fn calm(&mut self, host: &mut Host) {
        (0..self.nodes.len()).for_each(|node| self.set_trouble(host, node, None));
    }

    fn describe(listener: Listener, direction: Direction, bytes: BytesMut) -> Vec<String> {
        if listener.port == LOOKUPD_PORT {
            let text = String::from_utf8_lossy(&bytes);
            let line = if direction == Direction::ToBroker {
                text.lines().next()
            } else {
                text.lines().last()
            };
            return line.map(str::to_owned).into_iter().collect();
        }
        let mut rest = &bytes[..];
        std::iter::from_fn(|| {
            let (line, len) = match direction {
                Direction::ToBroker => describe_command(rest)?,
                Direction::ToClient => describe_frame(rest)?,
            };
            rest.advance(len);
            Some(line)
        })
        .collect()
    }
}

fn describe_command(bytes: &[u8]) -> Option<(String, usize)> {
    let (command, len) = Command::decode(bytes, Default::default()).ok()??;
    let line = bytes.split(|&byte| byte == b'\n').next()?.escape_ascii();
    let text = match command {
        Command::Pub { body, .. } | Command::Dpub { body, .. } => format!("{line} {}", show(body)),
        Command::Mpub { bodies, .. } => format!("{line} {} from {}", bodies.len(), show(bodies[0])),
        _ => line.to_string(),
    };
    Some((text, len))
}

fn describe_frame(bytes: &[u8]) -> Option<(String, usize)> {
    let (frame, len) = Frame::decode(bytes, usize::MAX).ok()??;
    let text = match frame {
        Frame::Message(it, body) => format!("message {} #{} {}", it.id, it.attempts, show(body)),
        Frame::Json(json) => String::from_utf8_lossy(json).into_owned(),
        Frame::Error(error) => error.to_string(),
        other => format!("{other:?}"),
    };
    Some((text, len))
}

fn show(body: &[u8]) -> String {
    format!("\"{}\"", body[..body.len().min(24)].escape_ascii())
}
