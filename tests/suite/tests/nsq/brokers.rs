//! Two nsqd and two nsqlookupd, real or modelled, behind one set of controls.

use std::sync::{Arc, LazyLock};

use tickmq_core::Endpoint;
use tickmq_core::nsq::Config;
use tickmq_core::nsq::wire::SizeLimits;
use tickmq_sim::Embedded;
use tickmq_sim::nsq::Cluster;
use tickmq_suite::certificates::Certificates;
use tickmq_suite::nsq::{Daemon, GRANTED, SECRET, auth_service};

/// Lower than the client believes, so that only nsqd can refuse some messages.
pub const MAX_MESSAGE_BYTES: usize = 500_000;

pub static CERTIFICATES: LazyLock<Certificates> = LazyLock::new(Certificates::generate);

#[derive(Clone)]
pub enum Broker {
    Model(Arc<Embedded<Cluster>>),
    /// The nsqd, then the nsqlookupd.
    Real(Arc<[Daemon]>),
}

pub fn model() -> Broker {
    embed(Cluster::new(2).lookupd(2).tls(CERTIFICATES.server_config(), false))
}

/// Demands TLS and AUTH.
pub fn model_cluster() -> Broker {
    embed(Cluster::new(1).tls(CERTIFICATES.server_config(), true).auth(SECRET, GRANTED))
}

/// Shared by all tests, so not to be disturbed.
pub fn nsqd() -> Broker {
    static SHARED: LazyLock<Broker> = LazyLock::new(|| start(&[]));
    SHARED.clone()
}

/// For one test. It keeps its messages on disk, so that they survive a kill.
pub fn nsqd_own() -> Broker {
    start(&["--mem-queue-size=0", "--sync-every=1"])
}

/// Demands TLS with a client certificate, and AUTH.
pub fn nsqd_secured() -> Broker {
    static SHARED: LazyLock<Broker> = LazyLock::new(|| {
        let flags = [
            "--tls-required=tcp-https".to_owned(),
            "--tls-client-auth-policy=require-verify".to_owned(),
            format!("--auth-http-address={}", auth_service()),
        ];
        Broker::Real([Daemon::nsqd(&CERTIFICATES, &flags)].into())
    });
    SHARED.clone()
}

fn embed(cluster: Cluster) -> Broker {
    let sizes = SizeLimits { max_message_bytes: MAX_MESSAGE_BYTES, ..SizeLimits::default() };
    Broker::Model(Arc::new(Embedded::start(cluster.sizes(sizes)).unwrap()))
}

/// Each nsqd registers with one nsqlookupd, so that only the union of both is complete.
fn start(flags: &[&str]) -> Broker {
    let lookupd = [Daemon::lookupd(), Daemon::lookupd()];
    let nsqd = lookupd.each_ref().map(|lookupd| {
        let mut flags: Vec<_> = flags.iter().map(|&flag| flag.to_owned()).collect();
        flags.push(format!("--lookupd-tcp-address={}", lookupd.tcp));
        flags.push(format!("--max-msg-size={MAX_MESSAGE_BYTES}"));
        let nsqd = Daemon::nsqd(&CERTIFICATES, &flags);
        lookupd.process.wait_until_ready(|| lookupd.call("GET /nodes").contains("tcp_port"));
        nsqd
    });
    Broker::Real(nsqd.into_iter().chain(lookupd).collect())
}

impl Broker {
    /// The TCP port of an nsqd (0 and 1), or the HTTP port of an nsqlookupd (2 and 3).
    pub fn endpoint(&self, node: usize) -> Endpoint {
        match self {
            Self::Model(model) => model.endpoint(node),
            Self::Real(daemons) if node < 2 => daemons[node].tcp.clone(),
            Self::Real(daemons) => daemons[node].http.clone(),
        }
    }

    pub fn only(&self, node: usize) -> Config {
        Config::new(self.endpoint(node))
    }

    pub fn both(&self) -> Config {
        self.only(0).nsqd(self.endpoint(1))
    }

    pub fn lookupd_url(&self) -> String {
        format!("nsqlookupd://{},{}", self.endpoint(2), self.endpoint(3))
    }

    /// How many messages of the channel wait, and how many are in flight.
    pub fn backlog(&self, topic: &str) -> (usize, usize) {
        match self {
            Self::Model(model) => model.with(|cluster, _| {
                (cluster.depth(topic, crate::CHANNEL), cluster.in_flight(topic, crate::CHANNEL))
            }),
            Self::Real(daemons) => daemons[..2].iter().fold((0, 0), |(waiting, flying), nsqd| {
                let channel = &nsqd.topic(topic)["channels"][0];
                let count = |key: &str| channel[key].as_u64().unwrap_or(0) as usize;
                (
                    waiting + count("depth") + count("deferred_count"),
                    flying + count("in_flight_count"),
                )
            }),
        }
    }

    pub fn delete_topic(&self, topic: &str) {
        match self {
            Self::Model(model) => model.with(|cluster, host| cluster.delete_topic(host, topic)),
            Self::Real(daemons) => {
                drop(daemons[0].call(&format!("POST /topic/delete?topic={topic}")))
            }
        }
    }

    pub fn kill(&self, node: usize) {
        match self {
            Self::Model(model) => model.crash(node),
            Self::Real(daemons) => daemons[node].process.kill(),
        }
    }

    pub fn restart(&self, node: usize) {
        match self {
            Self::Model(model) => model.restart(node).unwrap(),
            Self::Real(daemons) => daemons[node].restart(),
        }
    }

    pub fn set_frozen(&self, node: usize, is_frozen: bool) {
        match (self, is_frozen) {
            (Self::Model(model), true) => model.freeze(node),
            (Self::Model(model), false) => model.thaw(node),
            (Self::Real(daemons), true) => daemons[node].process.freeze(),
            (Self::Real(daemons), false) => daemons[node].process.thaw(),
        }
    }
}
