//! The Disque client on the model cluster, in virtual time.

mod chaos;
mod faults;
mod fetching;
mod nodes;

use std::time::Duration;

use tickmq_core::disque::{Client, Config};
use tickmq_core::{Endpoint, Result};
use tickmq_sim::disque::Cluster;
use tickmq_sim::{Broker, Sim};

const SEEDS: std::ops::Range<u64> = 0..10;

fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A cluster, and a client that starts on its first node and has discovered the others.
async fn start(
    sim: &Sim,
    nodes: usize,
    configure: impl FnOnce(Config) -> Config,
) -> Result<(Broker<Cluster>, Client)> {
    let broker = sim.start(Cluster::new(nodes));
    let client = sim.connect(configure(Config::new(broker.endpoint(0)))).await?;
    while client.nodes().iter().filter(|node| node.is_connected).count() < nodes {
        sim.sleep(millis(10)).await;
    }
    Ok((broker, client))
}

fn current(client: &Client) -> Option<Endpoint> {
    client.nodes().into_iter().find(|node| node.is_current).map(|node| node.endpoint)
}

/// Adds `count` jobs of `bytes` bytes to the queue `q` on `node`, as another client would.
fn fill(broker: &Broker<Cluster>, node: usize, count: usize, bytes: usize) {
    broker.with(|cluster, host| {
        (0..count).for_each(|_| _ = cluster.add(host, node, "q", vec![7; bytes]))
    });
}
