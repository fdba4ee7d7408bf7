//! The brokers that scenarios run on, behind one face.

use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use tickmq_core::amqp::{Client, Config};
use tickmq_core::{Endpoint, Operation};
use tickmq_sim::Embedded;
use tickmq_sim::amqp::Cluster;
use tickmq_suite::rabbitmq::{Alarm, Node};
use tickmq_suite::{Proxy, Runtime};

#[derive(Clone)]
pub enum Broker {
    Model(Arc<Embedded<Cluster>>),
    Real(&'static Node),
}

pub fn model() -> Broker {
    Broker::Model(Arc::new(Embedded::start(Cluster::new(1)).unwrap()))
}

pub fn rabbitmq() -> Broker {
    Broker::Real(Node::shared())
}

/// A broker that a scenario may kill, freeze or alarm, once it has called [`Broker::take_turn`].
pub fn own_rabbitmq() -> Broker {
    static NODE: LazyLock<Node> = LazyLock::new(Node::start);
    Broker::Real(&NODE)
}

/// Three nodes that are the scenario's own.
pub fn rabbitmq_cluster() -> [Node; 3] {
    Node::start_cluster()
}

impl Broker {
    pub fn port(&self) -> u16 {
        match self {
            Self::Model(model) => model.endpoint(0).port(),
            Self::Real(node) => node.ports.amqp,
        }
    }

    pub fn is_rabbitmq_3(&self) -> bool {
        matches!(self, Self::Real(node) if node.version().starts_with("3."))
    }

    pub fn url(&self) -> String {
        format!("amqp://127.0.0.1:{}", self.port())
    }

    pub fn config(&self) -> Config {
        Config::new(Endpoint::new("127.0.0.1", self.port()))
    }

    pub fn connect(&self, rt: Runtime) -> Operation<Client> {
        rt.connect(self.config())
    }

    /// A proxy in front of the broker, and the settings of a client behind it.
    pub fn behind_proxy(&self) -> (Proxy, Config) {
        let proxy = Proxy::to(self.port());
        let config = Config::new(proxy.endpoint());
        (proxy, config)
    }

    pub fn node(&self) -> &'static Node {
        let Self::Real(node) = self else { panic!("the scenario needs a real broker") };
        node
    }

    /// Keeps other scenarios from the node that [`own_rabbitmq`] gives.
    pub fn take_turn(&self) -> impl Sized + use<> {
        static TURN: Mutex<()> = Mutex::new(());
        struct Turn(
            #[allow(dead_code, reason = "held until dropped")] Option<MutexGuard<'static, ()>>,
        );
        let is_real = matches!(self, Self::Real(_));
        Turn(is_real.then(|| TURN.lock().unwrap_or_else(PoisonError::into_inner)))
    }

    /// Kills the broker as `kill -9` does, and starts it again.
    pub async fn restart(&self, rt: Runtime) {
        match *self {
            Self::Model(ref model) => {
                model.crash(0);
                model.restart(0).unwrap();
            }
            Self::Real(node) => rt.unblock(|| node.restart()).await,
        }
    }

    pub fn set_frozen(&self, is_frozen: bool) {
        match (self, is_frozen) {
            (Self::Model(model), true) => model.freeze(0),
            (Self::Model(model), false) => model.thaw(0),
            (Self::Real(node), true) => node.freeze(),
            (Self::Real(node), false) => node.thaw(),
        }
    }

    pub async fn set_alarm(&self, rt: Runtime, is_raised: bool) {
        match *self {
            Self::Model(ref model) => model.with(|it, host| it.set_disk_alarm(host, is_raised)),
            Self::Real(node) if is_raised => rt.unblock(|| node.raise(Alarm::Disk)).await,
            Self::Real(node) => rt.unblock(|| node.clear(Alarm::Disk)).await,
        }
    }
}
