//! tokio-nsq on the same work.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_nsq::{
    NSQChannel, NSQConfigShared, NSQConsumerConfig, NSQConsumerConfigSources, NSQEvent,
    NSQProducer, NSQProducerConfig, NSQTopic,
};

use super::{CHANNEL, MAX_RDY};
use crate::harness::{Check, Result, Sample, Trial};

/// At its defaults each lone publish waits 250 ms for a timer, so few are timed.
pub(super) const SLOW_SAMPLES: u64 = 3;
/// Short enough that no throughput cell waits for that timer.
const FLUSH_INTERVAL: Duration = Duration::from_millis(10);
/// Its queues of commands and events hold 10,000, and it stalls for good once both are full.
const WINDOW: u64 = 5_000;

pub(super) async fn publish(trial: &Trial) -> Result<Sample> {
    let (mut producer, topic) = connect(trial, quick_flushes()).await?;
    let (mut bodies, meter) = (trial.bodies(), trial.meter());
    let window = WINDOW.min(trial.window() as u64).min(trial.messages);
    for sent in 0..trial.messages {
        if sent >= window {
            confirm(&mut producer).await?;
        }
        producer.publish(&topic, bodies.next_body().to_vec()).await?;
    }
    for _ in 0..window {
        confirm(&mut producer).await?;
    }
    Ok(meter.stop())
}

pub(super) async fn publish_one_at_a_time(trial: &Trial) -> Result<Sample> {
    let (mut producer, topic) = connect(trial, NSQConfigShared::new()).await?;
    let (mut bodies, mut meter) = (trial.bodies(), trial.meter());
    for _ in 0..SLOW_SAMPLES {
        let sent_at = Instant::now();
        producer.publish(&topic, bodies.next_body().to_vec()).await?;
        confirm(&mut producer).await?;
        meter.latency(sent_at.elapsed());
    }
    Ok(meter.stop().messages(SLOW_SAMPLES))
}

pub(super) async fn consume(trial: &Trial) -> Result<Sample> {
    let channel = NSQChannel::new(CHANNEL).ok_or("a bad channel name")?;
    let config = NSQConsumerConfig::new(topic(trial)?, channel)
        .set_max_in_flight(MAX_RDY)
        .set_shared(quick_flushes())
        .set_sources(NSQConsumerConfigSources::Daemons(vec![trial.server[0].clone()]));
    let mut check = Check::any_order(trial.size, trial.messages);
    let mut consumer = config.build();
    // It starts at RDY 1 and raises that on a timer, so the clock starts with the second message.
    let first = consumer.consume_filtered().await.ok_or("the consumer ended")?;
    check.body(&first.body)?;
    let mut meter = None;
    let mut first = Some(first);
    while check.wants_more() {
        let message = consumer.consume_filtered().await.ok_or("the consumer ended")?;
        if let Some(first) = first.take() {
            meter = Some(trial.meter());
            first.finish().await;
        }
        check.body(&message.body)?;
        message.finish().await;
    }
    if let Some(only) = first {
        only.finish().await;
    }
    let sample = meter.unwrap_or_else(|| trial.meter()).stop();
    // It has no close that would wait for the last FIN.
    trial.runtime.sleep(FLUSH_INTERVAL * 10).await;
    Ok(sample)
}

async fn connect(trial: &Trial, shared: NSQConfigShared) -> Result<(NSQProducer, Arc<NSQTopic>)> {
    let mut producer = NSQProducerConfig::new(&trial.server[0]).set_shared(shared).build();
    match producer.consume().await {
        Some(NSQEvent::Healthy()) => Ok((producer, topic(trial)?)),
        other => Err(format!("no connection: {other:?}").into()),
    }
}

async fn confirm(producer: &mut NSQProducer) -> Result {
    match producer.consume().await {
        Some(NSQEvent::Ok()) => Ok(()),
        other => Err(format!("no confirm: {other:?}").into()),
    }
}

fn quick_flushes() -> NSQConfigShared {
    NSQConfigShared::new().set_flush_interval(FLUSH_INTERVAL)
}

fn topic(trial: &Trial) -> Result<Arc<NSQTopic>> {
    Ok(NSQTopic::new(&trial.name).ok_or("a bad topic name")?)
}
