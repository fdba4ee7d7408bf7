//! The servers that scenarios run on. Each scenario gets its own.

use tickmq_core::disque::{Client, Config};
use tickmq_core::{Endpoint, Operation};
use tickmq_sim::Embedded;
use tickmq_sim::disque::Cluster;
use tickmq_suite::Runtime;
use tickmq_suite::disque::Node;

use crate::millis;

/// What a single node asks for.
pub const PASSWORD: &str = "hunter2";

pub enum Broker {
    Model(Embedded<Cluster>, usize),
    Real(Vec<Node>),
}

pub fn model() -> Broker {
    Broker::Model(Embedded::start(Cluster::new(1).password(0, PASSWORD).append_only()).unwrap(), 1)
}

pub fn model_cluster() -> Broker {
    Broker::Model(Embedded::start(Cluster::new(3)).unwrap(), 3)
}

pub fn disque_server() -> Broker {
    Broker::Real(vec![Node::start(&format!(
        "requirepass {PASSWORD}\nappendonly yes\nappendfsync no"
    ))])
}

pub fn disque_server_cluster() -> Broker {
    Broker::Real(Node::start_cluster(3))
}

impl Broker {
    pub fn size(&self) -> usize {
        match self {
            Self::Model(_, size) => *size,
            Self::Real(nodes) => nodes.len(),
        }
    }

    pub fn endpoint(&self, node: usize) -> Endpoint {
        match self {
            Self::Model(cluster, _) => cluster.endpoint(node),
            Self::Real(nodes) => nodes[node].endpoint.clone(),
        }
    }

    /// Names the first node alone.
    pub fn url(&self) -> String {
        let password = if self.size() == 1 { PASSWORD } else { "" };
        format!("disque://:{password}@{}", self.endpoint(0))
    }

    /// With short fetches, so that closing is quick.
    pub fn config(&self) -> Config {
        Config::from_url(&self.url()).unwrap().fetch_interval(millis(100))
    }

    /// A client that uses the first node, once it is connected to all.
    pub fn connect(&self, rt: Runtime) -> Operation<Client> {
        let (connecting, size) = (rt.connect(self.config()), self.size());
        Operation::new(async move {
            let client = connecting.await?;
            while client.nodes().iter().filter(|node| node.is_eligible()).count() < size {
                rt.sleep(millis(5)).await;
            }
            Ok(client)
        })
    }

    pub fn kill(&self, node: usize) {
        match self {
            Self::Model(cluster, _) => cluster.crash(node),
            Self::Real(nodes) => nodes[node].process.kill(),
        }
    }

    pub fn restart(&self, node: usize) {
        match self {
            Self::Model(cluster, _) => cluster.restart(node).unwrap(),
            Self::Real(nodes) => nodes[node].restart(),
        }
    }

    pub fn set_frozen(&self, node: usize, is_frozen: bool) {
        match (self, is_frozen) {
            (Self::Model(cluster, _), true) => cluster.freeze(node),
            (Self::Model(cluster, _), false) => cluster.thaw(node),
            (Self::Real(nodes), true) => nodes[node].process.freeze(),
            (Self::Real(nodes), false) => nodes[node].process.thaw(),
        }
    }
}
