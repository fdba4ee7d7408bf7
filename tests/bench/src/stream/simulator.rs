//! The simulator's own speed, with the real client against the model broker.

use std::time::Duration;

use tickmq_core::SendLimits;
use tickmq_core::stream::{Config, Offset};
use tickmq_sim::stream::Cluster;
use tickmq_sim::{Chaos, Network, Sim};

use crate::harness::{Cell, Result, Sample, Size, TICKMQ, Trial};

const MESSAGES_A_SEED: u64 = 100;

pub(super) fn cells() -> Vec<Cell> {
    let cell = |name, count| Cell::matrix(name, count, Size::Bytes(100));
    vec![
        cell("simulator: messages sent and received", 1_000_000).plain(TICKMQ, messages),
        cell("simulator: seeds of 100 messages and 4 faults", 500).plain(TICKMQ, seeds),
    ]
}

fn messages(trial: &Trial) -> Result<Sample> {
    let (sim, meter) = (Sim::new(0), trial.meter());
    sim.set_network(Network::STEADY);
    round_trip(sim, trial, None)?;
    Ok(meter.stop())
}

/// Each seed counts as one message of the trial.
fn seeds(trial: &Trial) -> Result<Sample> {
    let (work, meter) = (Trial { messages: MESSAGES_A_SEED, ..trial.clone() }, trial.meter());
    for seed in 0..trial.messages {
        round_trip(Sim::new(seed), &work, Some(Chaos::default()))?;
    }
    Ok(meter.stop())
}

/// Publishes under a name while `chaos` lasts, and reads each message back exactly once.
fn round_trip(sim: Sim, trial: &Trial, chaos: Option<Chaos>) -> Result {
    let ran = sim.try_run(async |sim| {
        let broker = sim.start(Cluster::new(3));
        let client = sim.connect(Config::from_url(&broker.url())?).await?;
        client.create_stream("bench").await?;
        let limits = SendLimits { timeout: Duration::from_secs(600), ..SendLimits::default() };
        let producer = client.producer("bench").name("bench").limits(limits).await?;
        let mut consumer = client.consumer("bench").start(Offset::First).await?;
        let pause = chaos.as_ref().map(|chaos| chaos.within / trial.messages as u32);
        let faults = chaos.map(|chaos| sim.spawn(async move { broker.chaos(chaos).await }));

        let (mut bodies, mut check) = (trial.bodies(), trial.check());
        for _ in 0..trial.messages {
            producer.send(bodies.next_body()).await?;
            if let Some(pause) = pause {
                sim.sleep(pause).await;
            }
        }
        producer.flush().await?;
        while check.wants_more() {
            let delivery = consumer.next().await.ok_or("the consumer ended")??;
            check.body(delivery.body()).map_err(|error| error.to_string())?;
        }
        if let Some(faults) = faults {
            faults.await;
        }
        Ok(())
    });
    Ok(ran.map(drop).map_err(|failure| failure.to_string())?)
}
