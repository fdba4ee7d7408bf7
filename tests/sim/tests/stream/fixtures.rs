//! What the scenarios share.

use std::time::Duration;

use tickmq_core::buffer::WriteQueue;
use tickmq_core::bytes::{BufMut, BytesMut};
use tickmq_core::stream::wire::{PublishEntry, ServerFrame, SubEntry};
use tickmq_core::stream::{
    Client, Compression, Config, Consumer, ConsumerBuilder, Delivery, Offset,
};
use tickmq_core::{Error, State, StateChanges};
use tickmq_sim::model::Peer;
use tickmq_sim::stream::Cluster;
use tickmq_sim::{Broker, Outcome, Sim, check};

pub const STREAM: &str = "orders";
pub const SECOND: Duration = Duration::from_secs(1);
pub const MILLISECOND: Duration = Duration::from_millis(1);

/// Starts `cluster` with [`STREAM`] on it.
pub fn start(sim: &Sim, cluster: Cluster) -> Outcome<(Broker<Cluster>, Config)> {
    let broker = sim.start(cluster);
    broker.with(|cluster, host| cluster.create_stream(host, STREAM));
    let config = Config::from_url(&broker.url())?;
    Ok((broker, config))
}

/// As [`start`], with a client at its defaults.
pub async fn connect(sim: &Sim, cluster: Cluster) -> Outcome<(Broker<Cluster>, Client)> {
    let (broker, config) = start(sim, cluster)?;
    Ok((broker, sim.connect(config).await?))
}

/// Writes one chunk, as another client would.
pub fn append(broker: &Broker<Cluster>, bodies: impl IntoIterator<Item = impl AsRef<[u8]>>) {
    broker.with(|cluster, host| cluster.append(host, STREAM, bodies));
}

pub fn stored(broker: &Broker<Cluster>) -> Vec<String> {
    broker.with(|cluster, _| cluster.bodies(STREAM)).iter().map(|body| text(body)).collect()
}

pub fn text(body: &[u8]) -> String {
    String::from_utf8_lossy(body).into_owned()
}

pub fn numbers(range: std::ops::Range<usize>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

pub async fn next(sim: &Sim, consumer: &mut Consumer) -> Outcome<Delivery> {
    let item = check::progress(sim, "the next delivery", 60 * SECOND, consumer.next()).await?;
    Ok(item.ok_or("the consumer has ended")??)
}

/// The next `count` bodies, each marked done.
pub async fn take(sim: &Sim, consumer: &mut Consumer, count: usize) -> Outcome<Vec<String>> {
    let mut bodies = Vec::new();
    for _ in 0..count {
        let delivery = next(sim, consumer).await?;
        bodies.push(text(delivery.body()));
        delivery.done();
    }
    Ok(bodies)
}

/// The error that `consumer` yields next.
pub async fn next_error(sim: &Sim, consumer: &mut Consumer) -> Outcome<Error> {
    let item = check::progress(sim, "an error", 60 * SECOND, consumer.next()).await?;
    Ok(item.ok_or("the consumer has ended")?.err().ok_or("a message came instead of an error")?)
}

/// Waits for a change to a state that `is_wanted`.
pub async fn reach(
    sim: &Sim,
    changes: &mut StateChanges,
    limit: Duration,
    is_wanted: impl Fn(&State) -> bool,
) -> Outcome {
    let waiting = futures_lite::StreamExt::find(changes, |change| is_wanted(&change.state));
    check::progress(sim, "a change of state", limit, waiting)
        .await?
        .ok_or("the client has ended")?;
    Ok(())
}

/// A consumer of [`STREAM`] from its first message.
pub fn from_first(client: &Client) -> ConsumerBuilder {
    client.consumer(STREAM).start(Offset::First)
}

/// A sub-entry that claims to inflate to `records` messages and `plain_len` bytes.
pub fn batch(
    compression: Compression,
    records: u16,
    plain_len: usize,
    packed: &[u8],
) -> PublishEntry {
    let mut entry = BytesMut::new();
    SubEntry::new(compression, records, plain_len).put(packed.len(), &mut entry);
    entry.extend_from_slice(packed);
    PublishEntry { id: 0, filter_value: None, entry: entry.freeze() }
}

/// Sends `frame` on a connection as if the broker had.
pub fn forge(broker: &Broker<Cluster>, peer: Peer, frame: &ServerFrame) -> Outcome {
    let mut out = WriteQueue::default();
    frame.encode(&mut out)?;
    broker.with(|_, host| host.out(peer).put(out));
    Ok(())
}

/// The connection of the first publisher.
pub fn publisher(broker: &Broker<Cluster>) -> Peer {
    broker.with(|cluster, _| cluster.publishers(STREAM))[0].0
}

/// The connection of the first subscription.
pub fn subscriber(broker: &Broker<Cluster>) -> Peer {
    broker.with(|cluster, _| cluster.subscriptions(STREAM))[0].0
}

/// The first connection of the first client, which carries its requests.
pub const LOCATOR: Peer = Peer(1);
/// Enough for a scripted scenario to meet each kind of network.
pub const SEEDS: std::ops::Range<u64> = 0..12;
