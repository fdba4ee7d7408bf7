//! The AMQP client in the simulator: scripted faults, and faults drawn from the seed.

mod chaos;
mod overfull;
mod patience;
mod recovery;
mod scripted;

use std::time::Duration;

use tickmq_core::amqp::{Client, Config};
use tickmq_sim::amqp::Cluster;
use tickmq_sim::{Broker, Outcome, Sim};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_mins(1);

/// A broker, and a client of it whose settings `adjust` has had a say in.
async fn start(
    sim: &Sim,
    cluster: Cluster,
    adjust: impl FnOnce(Config) -> Config,
) -> Outcome<(Broker<Cluster>, Client)> {
    let broker = sim.start(cluster);
    let client = sim.connect(adjust(Config::from_url(&broker.url())?)).await?;
    Ok((broker, client))
}

fn stored(broker: &Broker<Cluster>, queue: &str) -> Vec<Vec<u8>> {
    broker.with(|cluster, _| cluster.bodies(queue))
}
