//! A model of RabbitMQ's AMQP 0-9-1 side, with its quirks.
//!
//! It has the four exchange kinds, classic, quorum and stream queues, confirms that come out of
//! order and only once a message is on its disk, returns, transactions, direct reply-to, dead
//! letters, priorities, time to live and alarms. It has one user, `guest`, and one virtual host. It
//! leaves out `x-expires`, consumer timeouts, stream retention and stream filters.
//!
//! What RabbitMQ answers with a framing, channel or unknown-tag error is a [`Breach`] here.

mod consume;
mod declare;
mod publish;
mod queue;
mod routing;
mod session;
mod waiting;

use std::collections::BTreeMap;
use std::time::Duration;

use tickmq_core::Endpoint;
use tickmq_core::amqp::BrokerError;
use tickmq_core::amqp::wire::{ContentHeader, Frame, FrameKind, Method, MethodId, PROTOCOL_HEADER};
use tickmq_core::bytes::BytesMut;

use self::queue::Queue;
use self::routing::Exchange;
use self::session::Session;
use crate::model::{self, Breach, Direction, Listener, Model, Peer};

type Host = model::Host<Timer>;

/// RabbitMQ has no such limit. This one guards the stack.
const MAX_NESTING: usize = 1000;

/// A cluster of RabbitMQ nodes. A classic queue lives on the node that declared it. While that
/// is down, a channel that asks about the queue does nothing else for a minute, and then fails.
///
/// ```
/// use tickmq_core::amqp::Config;
/// use tickmq_sim::{amqp::Cluster, simulate};
///
/// simulate(0..3, async |sim| {
///     let broker = sim.start(Cluster::new(1));
///     let client = sim.connect(Config::from_url(&broker.url())?).await?;
///     client.declare_queue("jobs").await?;
///     let producer = client.producer("jobs").await?;
///     let confirm = producer.send("hello").await?;
///     broker.reset_connections();
///     confirm.await?;
///     assert_eq!(broker.with(|cluster, _| cluster.bodies("jobs"))[0], b"hello");
///     Ok(())
/// });
/// ```
#[derive(Debug)]
pub struct Cluster {
    nodes: usize,
    /// Those that have not crashed. A frozen one keeps what it holds in memory.
    live_nodes: usize,
    password: Vec<u8>,
    frame_max: u32,
    max_message_bytes: usize,
    has_alarm: bool,
    opens_to_refuse: u32,
    sessions: BTreeMap<Peer, Session>,
    exchanges: BTreeMap<String, Exchange>,
    queues: BTreeMap<String, Queue>,
    /// The source of generated names, and of the order of stored messages.
    last_id: u64,
    /// Every persistent message up to this id is on disk.
    synced_id: u64,
    is_syncing: bool,
    acks_received: u64,
    refused: Vec<Vec<u8>>,
}

/// The timers of a [`Cluster`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Timer {
    /// A connection's heartbeat.
    Heartbeat(Peer),
    /// The disks have written what they were given.
    Sync,
    /// A message's time to live is over.
    Expiry,
    /// A channel has waited long enough for a queue whose node is down.
    GiveUp(Peer, u16),
}

/// One channel of one connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct At {
    peer: Peer,
    channel: u16,
}

/// Why a method is not carried out.
#[derive(Debug)]
enum Refusal {
    Channel(u16, String),
    Connection(u16, String),
    /// The node of this queue is down, and the channel waits for it.
    Wait(String),
    Breach(Breach),
}

impl<E: Into<Breach>> From<E> for Refusal {
    fn from(breach: E) -> Self {
        Self::Breach(breach.into())
    }
}

impl Cluster {
    /// A cluster of `nodes`, with RabbitMQ's default limits.
    pub fn new(nodes: usize) -> Self {
        Self {
            nodes,
            live_nodes: 0,
            password: b"guest".to_vec(),
            frame_max: 128 << 10,
            max_message_bytes: 16 << 20,
            has_alarm: false,
            opens_to_refuse: 0,
            sessions: BTreeMap::new(),
            exchanges: Exchange::built_in(),
            queues: BTreeMap::new(),
            last_id: 0,
            synced_id: 0,
            is_syncing: false,
            acks_received: 0,
            refused: Vec::new(),
        }
    }

    /// Sets the largest body that it takes.
    #[must_use]
    pub fn max_message_bytes(self, max_message_bytes: usize) -> Self {
        Self { max_message_bytes, ..self }
    }

    /// Sets the frame size that it offers to new connections.
    pub fn set_frame_max(&mut self, bytes: u32) {
        self.frame_max = bytes;
    }

    /// Sets the password that logins and secret updates must give.
    pub fn set_password(&mut self, password: &str) {
        self.password = password.into();
    }

    /// Tells the next `count` connections that their virtual host is missing.
    pub fn refuse_virtual_host(&mut self, count: u32) {
        self.opens_to_refuse = count;
    }

    /// Raises or clears a disk alarm, under which it stops reading from any connection that
    /// publishes.
    pub fn set_disk_alarm(&mut self, host: &mut Host, has_alarm: bool) {
        self.has_alarm = has_alarm;
        if !has_alarm {
            self.sessions.iter_mut().for_each(|(&peer, session)| session.unblock(host, peer));
        }
    }

    /// Closes every connection, as an operator or a shutdown does.
    pub fn force_close(&mut self, host: &mut Host) {
        for peer in self.sessions.keys().copied().collect::<Vec<_>>() {
            let text =
                "CONNECTION_FORCED - broker forced connection closure with reason 'shutdown'";
            self.close_session(host, peer, BrokerError::CONNECTION_FORCED, text, MethodId(0, 0));
        }
    }

    /// The names of its queues.
    pub fn queue_names(&self) -> Vec<String> {
        self.queues.keys().cloned().collect()
    }

    /// The bodies that some queue did not take, being full or down.
    pub fn refused_bodies(&self) -> &[Vec<u8>] {
        &self.refused
    }

    /// The bodies in `queue`, oldest first, with those that are delivered and not yet settled.
    pub fn bodies(&self, queue: &str) -> Vec<Vec<u8>> {
        let channels = self.sessions.values().flat_map(|session| session.channels.values());
        let held = channels.flat_map(|channel| channel.unsettled.values());
        let held = held.filter(|held| held.queue == queue).filter_map(|held| held.entry.as_ref());
        let ready = self.queues.get(queue).into_iter().flat_map(|queue| queue.ready.values());
        let by_age: BTreeMap<_, _> = held.chain(ready).map(|entry| (entry.id, entry)).collect();
        by_age.values().map(|entry| entry.message.body.to_vec()).collect()
    }

    /// The prefetch of each of the consumers of `queue`.
    pub fn prefetches(&self, queue: &str) -> Vec<u16> {
        let consumers = self.queues.get(queue).into_iter().flat_map(|queue| &queue.consumers);
        consumers.map(|consumer| consumer.prefetch).collect()
    }

    /// How many channels are open.
    pub fn channel_count(&self) -> usize {
        self.sessions.values().map(|session| session.channels.len()).sum()
    }

    /// How many `basic.ack` frames it has received.
    pub fn acks_received(&self) -> u64 {
        self.acks_received
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}

impl Model for Cluster {
    const NAME: &'static str = "amqp";

    type Timer = Timer;

    fn listeners(&self) -> Vec<Listener> {
        (0..self.nodes).map(|node| Listener { node, port: 5672 }).collect()
    }

    fn url(&self, endpoints: &[Endpoint]) -> String {
        format!("amqp://guest:guest@{}", crate::model::host_list(endpoints))
    }

    fn started(&mut self, host: &mut Host, node: usize) {
        self.live_nodes += 1;
        let homed = self.queues.values_mut().filter(|queue| queue.home == Some(node));
        homed.for_each(|queue| (queue.is_down, queue.is_absent) = (false, false));
        self.wake_channels(host);
    }

    fn accept(&mut self, host: &mut Host, peer: Peer, listener: Listener) {
        self.sessions.insert(peer, Session::new(listener.node, host.now()));
    }

    fn receive(&mut self, host: &mut Host, peer: Peer, bytes: &mut BytesMut) -> Result<(), Breach> {
        self.take_frames(host, peer, bytes)?;
        self.dispatch(host);
        Ok(())
    }

    fn closed(&mut self, host: &mut Host, peer: Peer) {
        self.release_session(host, peer);
        if let Some(session) = self.sessions.remove(&peer) {
            host.set_timer(session.node, Timer::Heartbeat(peer), None);
        }
        self.dispatch(host);
    }

    fn drained(&mut self, host: &mut Host, _: Peer) {
        self.dispatch(host);
    }

    fn timer(&mut self, host: &mut Host, timer: Timer) {
        match timer {
            Timer::Heartbeat(peer) => self.beat(host, peer),
            Timer::Sync => self.sync(host),
            Timer::Expiry => {}
            Timer::GiveUp(peer, channel) => self.give_up(host, At { peer, channel }),
        }
        self.dispatch(host);
    }

    fn crashed(&mut self, host: &mut Host, node: usize) {
        self.lose_queues(host, node);
        self.nack_unsynced(host, node);
        self.live_nodes -= 1;
        if self.live_nodes == 0 {
            self.queues.values_mut().for_each(|queue| queue.is_absent = queue.is_down);
            let transient = self.exchanges.iter().filter(|(_, exchange)| !exchange.durable);
            for name in transient.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
                self.delete_exchange(&name);
            }
        }
    }

    fn disturb(&mut self, host: &mut Host) {
        let consumers = self
            .queues
            .values()
            .flat_map(|queue| queue.consumers.iter().map(move |it| (it, queue)));
        // Only a quorum queue cancels one consumer of several, and that is never auto-delete.
        let consumers =
            consumers.filter(|(_, queue)| !queue.auto_delete || queue.consumers.len() == 1);
        let consumers: Vec<_> = consumers.map(|(it, _)| (it.at, it.tag.clone())).collect();
        match (host.rng().u8(..4), host.rng().choice(consumers)) {
            (0, Some((at, _))) => self.time_consumer_out(host, at),
            (1, Some((at, tag))) => self.cancel_from_broker(host, at, &tag),
            (2, _) => self.force_close(host),
            _ => self.set_disk_alarm(host, true),
        }
        self.dispatch(host);
    }

    fn calm(&mut self, host: &mut Host) {
        self.set_disk_alarm(host, false);
    }

    fn describe(_: Listener, _: Direction, bytes: BytesMut) -> Vec<String> {
        let after_header = bytes.strip_prefix(PROTOCOL_HEADER);
        let mut lines = Vec::from_iter(after_header.map(|_| "protocol header".to_owned()));
        let mut rest = after_header.unwrap_or(&bytes);
        while let Ok(Some(frame)) = Frame::peek(rest, |_| usize::MAX) {
            let Frame { kind, channel, payload } = frame;
            let text = match kind {
                FrameKind::Method => Method::decode(payload).map(|method| format!("{method:?}")),
                FrameKind::Header => {
                    ContentHeader::decode(payload).map(|it| format!("header of {}", it.body_size))
                }
                FrameKind::Body => {
                    Ok(format!("body {}", payload[..payload.len().min(40)].escape_ascii()))
                }
                FrameKind::Heartbeat => Ok("heartbeat".to_owned()),
            };
            lines.push(format!("ch{channel} {}", text.unwrap_or_else(|error| error.to_string())));
            rest = &rest[frame.size()..];
        }
        lines
    }
}

/// Sends a method that the model made, which always fits.
fn send(host: &mut Host, at: At, method: &Method<'_>) {
    let mut frame = Vec::new();
    method.encode(at.channel, &mut frame).expect("the model's methods can be encoded");
    host.send(at.peer, &frame);
}

fn millis(number: i64) -> Duration {
    Duration::from_millis(number.max(0) as u64)
}
