//! How fast the simulator runs, on its model of RabbitMQ Streams.

use std::time::Duration;

use tickmq_core::stream::{Config, Offset};
use tickmq_sim::stream::Cluster;
use tickmq_sim::{Chaos, Outcome, Sim};

use crate::harness::{Cell, Metric, Result, Sample, Size, TICKMQ, Trial};

const MESSAGES_A_SEED: u64 = 100;
const HOUR: Duration = Duration::from_hours(1);

/// A cell counts what its name starts with: seeds, messages or hours.
pub(crate) fn cells() -> Vec<Cell> {
    let cell = |name, count| Cell::matrix(format!("simulated {name}"), count, Size::Bytes(100));
    vec![
        cell("seeds, each of 100 messages and 4 faults", 2000).plain(TICKMQ, |trial| {
            run(trial, trial.messages, async |sim| pass_on(sim, trial, MESSAGES_A_SEED, 4).await)
        }),
        cell("messages, published and consumed", 500_000).plain(TICKMQ, |trial| {
            run(trial, 1, async |sim| pass_on(sim, trial, trial.messages, 0).await)
        }),
        cell("hours, idle with heartbeats", 100)
            .plain(TICKMQ, |trial| run(trial, trial.messages, idle))
            .target(Metric::Rate.at_least(1.0)),
    ]
}

fn run(trial: &Trial, seeds: u64, scenario: impl AsyncFn(Sim) -> Outcome) -> Result<Sample> {
    let meter = trial.meter();
    for seed in 0..seeds {
        Sim::new(seed).try_run(&scenario)?;
    }
    Ok(meter.stop())
}

/// Moves messages from a named producer to a consumer, through a cluster of three.
async fn pass_on(sim: Sim, trial: &Trial, messages: u64, faults: usize) -> Outcome {
    let broker = sim.start(Cluster::new(3));
    let client = sim.connect(Config::from_url(&broker.url())?).await?;
    client.create_stream("bench").await?;
    let producer = client.producer("bench").name("bench").await?;
    let mut consumer = client.consumer("bench").start(Offset::First).await?;
    let chaos = Chaos { faults, within: Duration::from_millis(5), ..Chaos::default() };
    sim.spawn(async move { broker.chaos(chaos).await });

    let trial = Trial { messages, ..trial.clone() };
    let (mut bodies, mut check) = (trial.bodies(), trial.check());
    let publishing = sim.spawn(async move {
        for _ in 0..messages {
            producer.send(bodies.next_body()).await?;
        }
        producer.close().await
    });
    while check.wants_more() {
        let delivery = consumer.next().await.ok_or("the consumer ended")??;
        check.body(delivery.body()).map_err(|error| error.to_string())?;
    }
    Ok(publishing.await?)
}

async fn idle(sim: Sim) -> Outcome {
    let broker = sim.start(Cluster::new(1));
    let client = sim.connect(Config::from_url(&broker.url())?).await?;
    client.create_stream("bench").await?;
    let _open = (client.producer("bench").await?, client.consumer("bench").await?);
    sim.sleep(HOUR).await;
    Ok(())
}
