//! A producer of any kind that sends in bursts, and the checks on what it sent.

use std::time::Duration;

use tickmq_core::SendLimits;
use tickmq_core::stream::{Client, Compression, Message, ProducerBuilder};
use tickmq_sim::check::{self, Sends};
use tickmq_sim::stream::Stored;
use tickmq_sim::{Outcome, Sim};

use super::stage::{BUSY_TIME, Stage, WANTED, one_in, pick};
use crate::fixtures::{MILLISECOND, SECOND, STREAM};

/// A send timeout that outlasts every fault, so that each message must be confirmed.
const PATIENT: Duration = Duration::from_secs(200);
const BURSTS: u32 = 8;
const MAX_MESSAGE_BYTES: usize = 1000;

#[derive(Clone, Copy)]
pub struct Writer {
    number: usize,
    kind: Kind,
    is_named: bool,
    pub limits: SendLimits,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Plain,
    OwnIds,
    Filtered,
    SubEntries(u16, Compression),
}

impl Writer {
    pub fn new(sim: &Sim, number: usize) -> Self {
        use Compression::{Gzip, Lz4, Snappy, Zstd};
        let codec = pick(sim, [Gzip, Snappy, Lz4, Zstd]);
        let codec = if one_in(sim, 6) { codec } else { Compression::None };
        let sub_entries = Kind::SubEntries(pick(sim, [2, 1000]), codec);
        let kind = pick(sim, [Kind::Plain, Kind::OwnIds, Kind::Filtered, sub_entries, sub_entries]);
        let limits = SendLimits {
            max_messages: pick(sim, [1, 7, 10_000, 10_000]),
            max_bytes: pick(sim, [2000, 16 << 20]),
            timeout: pick(sim, [2 * SECOND, PATIENT, PATIENT]),
        };
        Self { number, kind, is_named: kind == Kind::OwnIds || one_in(sim, 2), limits }
    }

    pub fn max_unconfirmed_bytes(&self) -> u64 {
        (self.limits.max_bytes + MAX_MESSAGE_BYTES) as u64
    }

    /// Publishes to [`STREAM`], and returns once every send has its outcome.
    pub async fn run(self, stage: Stage, client: Client) -> Outcome<Sends> {
        let open = || stage.persist(|| self.configure(client.producer(STREAM)));
        let mut producer = open().await?;
        let mut sends = Sends::default();
        let sim = &stage.sim;
        self.each_message(sim, async |id, message| {
            if one_in(sim, 20) {
                // Its error would only repeat the failures that the sends will show.
                _ = producer.close().await;
                producer = open().await.expect("a producer opens once the faults are over");
            }
            let sending = producer.send(&message);
            let sending = if self.kind == Kind::OwnIds { sending.id(id * 3) } else { sending };
            // A send that is given up while it waits for room must leave no trace.
            let patience = if one_in(sim, 10) { MILLISECOND } else { 2 * PATIENT };
            let given_up = || Err(tickmq_core::Error::invalid("given up"));
            sends.record(
                message.body(),
                sim.timeout(patience, sending).await.unwrap_or_else(given_up),
            );
        })
        .await;
        // Dropping a producer drains it as closing does.
        let closed = if one_in(sim, 2) { Some(producer.close()) } else { None };
        drop(producer);
        let closed = closed.map(|closing| sim.spawn(closing));
        self.settle(&stage, &mut sends).await?;
        if let Some(closed) = closed {
            let result = check::progress(sim, "closing a producer", SECOND, closed).await?;
            result.or_else(|error| sends.failures().next().map(drop).ok_or(error))?;
        }
        Ok(sends)
    }

    pub fn configure<R>(&self, builder: ProducerBuilder<R>) -> ProducerBuilder<R> {
        let builder = match self.kind {
            Kind::Plain | Kind::OwnIds => builder,
            Kind::Filtered => builder.filter_by_property("colour"),
            Kind::SubEntries(most, compression) => builder.sub_entries_of(most, compression),
        };
        let builder = builder.limits(self.limits);
        if self.is_named { builder.name(format!("writer {}", self.number)) } else { builder }
    }

    pub async fn each_message(&self, sim: &Sim, mut send: impl AsyncFnMut(u64, Message<'static>)) {
        let (mut rng, mut id) = (sim.rng(), 0);
        for _ in 0..BURSTS {
            sim.sleep_up_to(BUSY_TIME * 2 / BURSTS).await;
            for _ in 0..rng.u8(1..10) {
                id += 1;
                let mut body = format!("{}:{id} ", self.number).into_bytes();
                body.resize(if rng.u8(..8) == 0 { 900 } else { 16 }, b'.');
                let message = match self.kind {
                    Kind::Filtered => {
                        Message::new(body).property("colour", pick(sim, [WANTED, "blue"]))
                    }
                    _ => Message::new(body),
                };
                send(id, message).await;
            }
        }
    }

    pub async fn settle(&self, stage: &Stage, sends: &mut Sends) -> Outcome {
        sends.settle(&stage.sim, self.limits.timeout + 2 * SECOND).await?;
        match sends.failures().next() {
            Some(error) if self.limits.timeout == PATIENT || stage.is_calm() => {
                Err(error.clone().into())
            }
            _ => Ok(()),
        }
    }

    pub fn check(&self, stage: &Stage, sends: &Sends, log: &[Stored]) -> Outcome {
        let bodies: Vec<_> = log.iter().map(Stored::body).collect();
        sends.nothing_lost(&bodies)?;
        sends.order_kept(&bodies)?;
        if self.is_named || stage.is_calm() {
            sends.at_most_once(&bodies)?;
        }
        Ok(())
    }
}
