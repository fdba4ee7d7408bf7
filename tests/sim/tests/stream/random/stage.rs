//! The cluster, the client's settings and the faults of one seed.

use std::time::Duration;

use tickmq_core::Result;
use tickmq_core::stream::wire::PublishEntry;
use tickmq_core::stream::{Client, Config, Consumer, ConsumerBuilder, CreditPolicy, Message};
use tickmq_sim::stream::{Cluster, Stored};
use tickmq_sim::{Broker, Chaos, Outcome, Sim};

use crate::fixtures::{MILLISECOND, SECOND, start};

/// How long messages flow, and faults begin.
pub const BUSY_TIME: Duration = Duration::from_secs(2);
/// How soon after the last fault all work must be done: two heartbeats and two timeouts.
pub const RECOVERY_TIME: Duration = Duration::from_secs(45);
/// The last body of each stream, by which a reader knows that it has seen everything.
pub const END: &[u8] = b"end";
/// The filter value that filtering consumers ask for.
pub const WANTED: &str = "red";
/// Above any one chunk of these workloads.
pub const MAX_CHUNK_BYTES: u64 = 64 << 10;

#[derive(Clone)]
pub struct Stage {
    pub sim: Sim,
    pub broker: Broker<Cluster>,
    pub chaos: Chaos,
    pub config: Config,
}

impl Stage {
    pub fn new(sim: Sim) -> Outcome<Self> {
        let nodes = pick(&sim, [1, 3, 3]);
        let mut cluster = Cluster::new(nodes)
            .frame_max(pick(&sim, [1024, 4096, 1 << 20]))
            .max_chunk_entries(pick(&sim, [1, 3, 64]))
            .max_write_delay(pick(&sim, [1, 1, 80]) * MILLISECOND);
        let is_balanced = nodes > 1 && one_in(&sim, 8);
        if is_balanced {
            cluster = cluster.load_balancer();
        }
        if one_in(&sim, 4) {
            cluster = cluster.version(3, 13, 7);
        }
        let (broker, config) = start(&sim, cluster)?;
        // Finding one node through a load balancer can take more than a second of handshakes.
        let timeout = pick(&sim, [if is_balanced { 10 } else { 1 }, 10]) * SECOND;
        let config = config
            .heartbeat(pick(&sim, [1, 2, 10]) * SECOND)
            .connect_timeout(timeout)
            .request_timeout(timeout);
        let config = if is_balanced { config.load_balancer() } else { config };
        let faults = pick(&sim, [0, 1, 2, 4, 8, 16]);
        let longest = pick(&sim, [1, 8, 8, 90]) * SECOND;
        let chaos = Chaos { faults, within: BUSY_TIME, longest, crashes: true };
        Ok(Self { sim, broker, chaos, config })
    }

    /// Without faults nothing may be delivered twice.
    pub fn is_calm(&self) -> bool {
        self.chaos.faults == 0
    }

    pub async fn connect(&self) -> Outcome<Client> {
        self.persist(|| self.sim.connect(self.config.clone())).await
    }

    /// Repeats a call that a fault has failed, as an application would.
    pub async fn persist<T, F>(&self, call: impl Fn() -> F) -> Outcome<T>
    where
        F: IntoFuture<Output = Result<T>>,
    {
        loop {
            match call().await {
                Err(error) if error.is_retryable() && !self.is_calm() => self.sim.note(error),
                result => return Ok(result?),
            }
            self.sim.sleep(500 * MILLISECOND).await;
        }
    }

    /// Ends a stream with [`END`], and returns all that is in it.
    pub fn finish(&self, stream: &str) -> Vec<Stored> {
        let encoded = Message::new(END).property("colour", WANTED).to_bytes();
        let filter_value = Some(WANTED.to_owned());
        let entry = PublishEntry { filter_value, ..PublishEntry::message(0, &encoded) };
        self.broker.with(|cluster, host| {
            cluster.append_entries(host, stream, &[entry]);
            cluster.messages(stream)
        })
    }
}

/// How one consumer is paced.
#[derive(Clone, Copy)]
pub struct Pace {
    policy: CreditPolicy,
    initial_credit: u16,
    window_bytes: usize,
    pub max_buffered_bytes: usize,
    slowest: Duration,
}

impl Pace {
    pub fn new(sim: &Sim) -> Self {
        use CreditPolicy::{Adaptive, EachChunk, EveryChunks, Manual, Timer};
        let every = EveryChunks(pick(sim, [2, 10, 50]));
        Self {
            policy: pick(
                sim,
                [Adaptive, Adaptive, EachChunk, every, Timer(20 * MILLISECOND), Manual],
            ),
            initial_credit: pick(sim, [1, 2, 10, 32_767]),
            window_bytes: pick(sim, [0, 2000, 8 << 20]),
            max_buffered_bytes: pick(sim, [1000, 5000, 24 << 20]),
            slowest: pick(sim, [0, 0, 5, 60]) * MILLISECOND,
        }
    }

    pub fn apply(&self, builder: ConsumerBuilder) -> ConsumerBuilder {
        builder
            .credit(self.policy)
            .initial_credit(self.initial_credit)
            .window_bytes(self.window_bytes)
            .max_unread_bytes(self.max_buffered_bytes / 3)
            .max_buffered_bytes(self.max_buffered_bytes)
    }

    /// Takes the time that handling a message takes.
    pub async fn handle(&self, sim: &Sim, consumer: &Consumer) {
        if self.policy == CreditPolicy::Manual {
            consumer.grant_credit(1);
        }
        if !self.slowest.is_zero() {
            sim.sleep_up_to(self.slowest).await;
        }
    }

    pub fn is_manual(&self) -> bool {
        self.policy == CreditPolicy::Manual
    }
}

pub fn pick<T: Copy, const N: usize>(sim: &Sim, choices: [T; N]) -> T {
    choices[sim.rng().u32(..N as u32) as usize]
}

pub fn one_in(sim: &Sim, count: u32) -> bool {
    sim.rng().u32(..count) == 0
}
