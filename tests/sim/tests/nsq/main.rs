//! The NSQ client against its model servers, in virtual time.

mod chaos;
mod faults;

use std::time::Duration;

use tickmq_core::nsq::Config;
use tickmq_sim::Broker;
use tickmq_sim::nsq::Cluster;

const SECOND: Duration = Duration::from_secs(1);
const MILLISECOND: Duration = Duration::from_millis(1);
const TOPIC: &str = "jobs";
const CHANNEL: &str = "workers";

fn config(broker: &Broker<Cluster>) -> Config {
    Config::from_url(&broker.url()).unwrap()
}

fn discovery(broker: &Broker<Cluster>) -> Config {
    Config::from_url(&broker.with(|cluster, host| cluster.lookupd_url(host))).unwrap()
}

/// How many of the channel's messages wait, and how many are in flight.
fn backlog(broker: &Broker<Cluster>) -> (usize, usize) {
    broker.with(|cluster, _| (cluster.depth(TOPIC, CHANNEL), cluster.in_flight(TOPIC, CHANNEL)))
}
