//! Every call, in any order, given up at any moment, while streams come and go.
//!
//! Each call must end by its deadline, and a client that is closed or dropped must leave nothing.

use std::time::Duration;

use tickmq_core::stream::{Client, Consumer, Filter, Offset, Producer, Resume};
use tickmq_core::{ErrorKind, Result, SendLimits};
use tickmq_sim::check::{self, Sends};
use tickmq_sim::{Outcome, Sim};

use super::stage::{BUSY_TIME, Pace, RECOVERY_TIME, Stage, WANTED, one_in, pick};
use crate::fixtures::{MILLISECOND, SECOND, STREAM};

const STREAMS: [&str; 3] = [STREAM, "invoices-0", "invoices-1"];
const SEND_TIMEOUT: Duration = Duration::from_secs(3);
/// The longest call is a few requests in a row, of up to 10 s each.
const CALL_TIME: Duration = Duration::from_secs(35);
const STEPS: u32 = 30;

#[derive(Default)]
struct Actor {
    producers: Vec<Producer>,
    consumers: Vec<Consumer>,
    sends: Sends,
}

pub async fn run(stage: Stage) -> Outcome {
    let Stage { sim, broker, .. } = &stage;
    let client = sim.connect(stage.config.clone().recovery(!one_in(sim, 8))).await?;
    client.create_super_stream("invoices", 2).await?;
    let act = |_| sim.spawn(Actor::default().run(sim.clone(), client.clone()));
    let actors: Vec<_> = (0..3).map(act).collect();
    let (cluster, chaos) = (broker.clone(), stage.chaos.clone());
    let faults = sim.spawn(async move { cluster.chaos(chaos).await });

    let is_closed_early = one_in(sim, 3);
    if is_closed_early {
        sim.sleep_up_to(BUSY_TIME).await;
        call(sim, client.close()).await?;
    }
    for actor in actors {
        actor.await?;
    }
    faults.await;
    if !is_closed_early {
        // Only the connection for requests may stay.
        let is_tidy = || broker.connections().len() <= 1;
        check::eventually(sim, "freeing what was dropped", RECOVERY_TIME, is_tidy).await?;
    }
    drop(client);
    let is_gone = || broker.connections().is_empty();
    Ok(check::eventually(sim, "the client's end", RECOVERY_TIME, is_gone).await?)
}

/// Waits for a call, or gives it up early. It may fail, but not as if the broker were at fault.
async fn call<T>(sim: &Sim, call: impl IntoFuture<Output = Result<T>>) -> Outcome<Option<T>> {
    let result = match one_in(sim, 5) {
        true => sim.timeout(pick(sim, [0, 1, 5, 50]) * MILLISECOND, call).await,
        false => Some(check::progress(sim, "a call", CALL_TIME, call).await?),
    };
    match result.transpose() {
        Err(error) if matches!(error.kind(), ErrorKind::Protocol | ErrorKind::BadMessage) => {
            Err(error.into())
        }
        result => Ok(result.ok().flatten()),
    }
}

impl Actor {
    async fn run(mut self, sim: Sim, client: Client) -> Outcome {
        for _ in 0..STEPS {
            sim.sleep_up_to(BUSY_TIME * 2 / STEPS).await;
            match sim.rng().u8(..10) {
                0..=3 => self.produce(&sim, &client).await?,
                4..=7 => self.consume(&sim, &client).await?,
                _ => manage(&sim, &client).await?,
            }
        }
        drop((self.producers, self.consumers));
        Ok(self.sends.settle(&sim, SEND_TIMEOUT + 2 * SECOND).await?)
    }

    async fn produce(&mut self, sim: &Sim, client: &Client) -> Outcome {
        let Some(producer) = self.producers.pop().filter(|_| !one_in(sim, 6)) else {
            let limits =
                SendLimits { max_messages: 4, timeout: SEND_TIMEOUT, ..Default::default() };
            let builder = client.producer(pick(sim, STREAMS)).limits(limits);
            let builder = if one_in(sim, 2) { builder.name("shop") } else { builder };
            self.producers.extend(call(sim, builder).await?);
            return Ok(());
        };
        for _ in 0..pick(sim, [1, 6]) {
            let body = sim.rng().u64(..).to_string();
            if let Some(confirm) = call(sim, producer.send(&body)).await? {
                self.sends.record(body, Ok(confirm));
            }
        }
        match sim.rng().u8(..6) {
            0 => _ = call(sim, producer.close()).await?,
            1 => _ = call(sim, producer.flush()).await?,
            _ => {}
        }
        self.producers.push(producer);
        Ok(())
    }

    async fn consume(&mut self, sim: &Sim, client: &Client) -> Outcome {
        sim.rng().shuffle(&mut self.consumers);
        let Some(mut consumer) = self.consumers.pop_if(|_| !one_in(sim, 3)) else {
            let builder = match one_in(sim, 3) {
                true => client.super_consumer("invoices"),
                false => client.consumer(pick(sim, STREAMS)),
            };
            let builder =
                Pace::new(sim).apply(builder).start(pick(sim, [Offset::First, Offset::Next]));
            let resume =
                pick(sim, [Resume::Stored, Resume::Subscription, Resume::At(Offset::Last)]);
            let builder = match sim.rng().u8(..6) {
                0 => builder.filter(Filter::by_property("colour", [WANTED]).match_unfiltered()),
                1 => builder.name("billing").store_every(1, SECOND),
                2 | 3 => builder.name("group").handover_timeout(SECOND),
                4 => builder.name("group").on_update(move |_| async move { resume }),
                _ => builder,
            };
            self.consumers.extend(call(sim, builder).await?);
            return Ok(());
        };
        for _ in 0..pick(sim, [1, 5]) {
            let next = async { consumer.next_timeout(10 * MILLISECOND).await.transpose() };
            if let Some(delivery) = call(sim, next).await?.flatten().filter(|_| !one_in(sim, 9)) {
                delivery.done();
            }
        }
        match sim.rng().u8(..6) {
            0 => _ = call(sim, consumer.close()).await?,
            1 => drop(consumer),
            _ => self.consumers.push(consumer),
        }
        Ok(())
    }
}

async fn manage(sim: &Sim, client: &Client) -> Outcome {
    let stream = pick(sim, STREAMS);
    match sim.rng().u8(..10) {
        0 => _ = call(sim, client.delete_stream(stream)).await?,
        1..=3 => _ = call(sim, client.create_stream(stream)).await?,
        4 => _ = call(sim, client.stream_statistics(stream)).await?,
        5 => _ = call(sim, client.store_offset(stream, "billing", 1)).await?,
        6 => _ = call(sim, client.query_offset(stream, "billing")).await?,
        7 => _ = call(sim, client.last_publishing_id(stream, "shop")).await?,
        8 => _ = call(sim, client.update_secret(pick(sim, ["guest", "guest", "wrong"]))).await?,
        _ => _ = call(sim, client.metadata(stream)).await?,
    }
    Ok(())
}
