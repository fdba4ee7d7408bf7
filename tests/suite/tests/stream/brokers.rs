//! The brokers that scenarios run on, with the same controls for the model and the real one.

use std::sync::{Arc, LazyLock};

use smol::lock::{Mutex, MutexGuard};
use tickmq_core::Endpoint;
use tickmq_core::stream::Config;
use tickmq_sim::Embedded;
use tickmq_sim::stream::Cluster;
use tickmq_suite::rabbitmq::{Alarm, Node};
use tickmq_suite::{Proxy, Runtime, is_listening};

/// One node or three.
#[derive(Clone)]
pub enum Broker {
    Model(Arc<Embedded<Cluster>>),
    Real { nodes: &'static [Node], _turn: Option<Arc<MutexGuard<'static, ()>>> },
}

pub fn model() -> Broker {
    embedded(1)
}

pub fn model_cluster() -> Broker {
    embedded(3)
}

/// The node that scenarios share, and so must not disturb.
pub fn rabbitmq() -> Broker {
    Broker::Real { nodes: std::slice::from_ref(Node::shared()), _turn: None }
}

/// A node that one scenario at a time may kill, freeze or alarm.
pub fn rabbitmq_alone() -> Broker {
    static NODE: LazyLock<[Node; 1]> = LazyLock::new(|| [Node::start()]);
    in_turn(&NODE)
}

/// Three nodes that one scenario at a time may disturb.
pub fn rabbitmq_cluster() -> Broker {
    static NODES: LazyLock<[Node; 3]> = LazyLock::new(Node::start_cluster);
    in_turn(&NODES)
}

fn embedded(nodes: usize) -> Broker {
    Broker::Model(Arc::new(Embedded::start(Cluster::new(nodes)).expect("loopback ports")))
}

/// All take turns under one lock, so that none times an outage while another boots a node.
fn in_turn<const N: usize>(nodes: &'static LazyLock<[Node; N]>) -> Broker {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = Some(Arc::new(TURN.lock_blocking()));
    for node in nodes.iter() {
        node.thaw();
        if !is_listening(node.ports.stream) {
            node.restart();
        }
    }
    Broker::Real { nodes: &**nodes, _turn }
}

impl Broker {
    pub fn endpoint(&self, node: usize) -> Endpoint {
        match self {
            Self::Model(model) => model.endpoint(node),
            Self::Real { nodes, .. } => Endpoint::new("127.0.0.1", nodes[node].ports.stream),
        }
    }

    /// The node of a cluster that advertises `endpoint`.
    pub fn node_at(&self, endpoint: &Endpoint) -> usize {
        (0..3).find(|&node| self.endpoint(node) == *endpoint).expect("a node of this cluster")
    }

    pub fn url(&self) -> String {
        format!("rabbitmq-stream://{}", self.endpoint(0))
    }

    pub fn config(&self) -> Config {
        Config::new(self.endpoint(0))
    }

    /// A proxy, and settings that send every connection through it.
    pub fn behind_proxy(&self) -> (Proxy, Config) {
        let proxy = Proxy::to(self.endpoint(0).port());
        let entrance = proxy.endpoint();
        let config = Config::new(proxy.endpoint()).map_address(move |_| entrance.clone());
        (proxy, config)
    }

    /// The first real node, for what the model lacks.
    pub fn node(&self) -> &'static Node {
        let Self::Real { nodes, .. } = self else { panic!("this scenario needs RabbitMQ") };
        &nodes[0]
    }

    pub fn kill(&self, node: usize) {
        match self {
            Self::Model(model) => model.crash(node),
            Self::Real { nodes, .. } => nodes[node].kill(),
        }
    }

    pub async fn restart(&self, rt: Runtime, node: usize) {
        match *self {
            Self::Model(ref model) => model.restart(node).expect("the node's old ports"),
            Self::Real { nodes, .. } => rt.unblock(move || nodes[node].restart()).await,
        }
    }

    pub fn freeze(&self) {
        match self {
            Self::Model(model) => model.freeze(0),
            Self::Real { nodes, .. } => nodes[0].freeze(),
        }
    }

    pub fn thaw(&self) {
        match self {
            Self::Model(model) => model.thaw(0),
            Self::Real { nodes, .. } => nodes[0].thaw(),
        }
    }

    pub async fn set_disk_alarm(&self, rt: Runtime, is_on: bool) {
        match *self {
            Self::Model(ref model) => model.with(|model, host| model.set_disk_alarm(host, is_on)),
            Self::Real { nodes, .. } => {
                let set = if is_on { Node::raise } else { Node::clear };
                rt.unblock(move || set(&nodes[0], Alarm::Disk)).await;
            }
        }
    }
}
