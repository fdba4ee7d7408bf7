//! tickmq through its handles, at its defaults.

use std::time::Duration;

use tickmq_core::stream::message::{Message, MessageView};
use tickmq_core::stream::{Client, Config, Filter, Offset};
use tickmq_core::{Endpoint, SendLimits, Tls};

use super::{Feature, HOST, REGIONS};
use crate::harness::{Result, Sample, Trial};

pub(super) async fn publish(trial: &Trial, feature: Feature) -> Result<Sample> {
    let client = connect(trial, feature).await?;
    let mut numbers = 0..;
    let mut number = || numbers.next().unwrap_or_default();
    let builder = client.producer(&trial.name);
    let builder = match feature {
        Feature::Deduplication => builder.name("bench"),
        Feature::Filter => builder.filter_by_property("region"),
        Feature::SubEntries(compression) => builder.sub_entries(compression),
        Feature::SuperStream => {
            let (producer, mut meter) = (client.super_producer(&trial.name).await?, trial.meter());
            let send = async |body: &[u8]| {
                let number = number();
                Ok(producer.send(feature.region(number), message(body, number, feature)).await?)
            };
            trial.publish(&mut meter, send).await?;
            return finish(meter.stop(), client).await;
        }
        _ => builder,
    };
    let (producer, mut meter) = (builder.await?, trial.meter());
    if matches!(feature, Feature::Properties | Feature::Filter) {
        let send = async |body: &[u8]| Ok(producer.send(message(body, number(), feature)).await?);
        trial.publish(&mut meter, send).await?;
    } else {
        trial.publish(&mut meter, async |body| Ok(producer.send(body).await?)).await?;
    }
    finish(meter.stop(), client).await
}

pub(super) async fn publish_shared(trial: &Trial) -> Result<Sample> {
    let client = connect(trial, Feature::None).await?;
    let producer = client.producer(&trial.name).await?;
    finish(trial.publish_shared(async |body| producer.send(body).await).await?, client).await
}

pub(super) async fn consume(trial: &Trial, feature: Feature) -> Result<Sample> {
    let client = connect(trial, feature).await?;
    let builder = client.consumer(&trial.name);
    let builder = match feature {
        Feature::SuperStream => client.super_consumer(&trial.name),
        Feature::Filter => builder.filter(Filter::by_property("region", [REGIONS[0]])),
        // A name of its own, or it would resume where the last round ended.
        Feature::OffsetTracking => builder.name(std::process::id().to_string()),
        _ => builder,
    };
    let mut consumer = builder.start(Offset::First).await?;
    let (mut check, meter) = (feature.check(trial), trial.meter());
    while check.wants_more() {
        let delivery = consumer.next().await.ok_or("the consumer ended")??;
        if feature == Feature::Properties {
            read_properties(delivery.message())?;
        }
        feature.receive(delivery.body(), &mut check)?;
        delivery.done();
    }
    finish(meter.stop(), client).await
}

pub(super) async fn four_tasks(trial: &Trial) -> Result<Sample> {
    let client = connect(trial, Feature::None).await?;
    let (producer, meter) = (client.producer(&trial.name).await?, trial.meter());
    let tasks = [(); 4].map(|()| {
        let (producer, mut bodies, share) = (producer.clone(), trial.bodies(), trial.messages / 4);
        trial.runtime.spawn(async move {
            for _ in 0..share {
                producer.send(bodies.next_body()).await?;
            }
            producer.flush().await
        })
    });
    for task in tasks {
        task.await?;
    }
    finish_confirmed(meter.stop(), client, trial.messages / 4 * 4).await
}

/// Sends 100 messages through each of `count` producers in turn.
pub(super) async fn many_producers(trial: &Trial, count: u64) -> Result<Sample> {
    let client = connect(trial, Feature::None).await?;
    let mut producers = Vec::new();
    for _ in 0..count.min(trial.messages) {
        producers.push(client.producer(&trial.name).await?);
    }
    let bursts = producers.iter().flat_map(|producer| std::iter::repeat_n(producer, 100));
    let (mut turns, mut meter) = (bursts.cycle(), trial.meter());
    let send = async |body: &[u8]| Ok(turns.next().ok_or("no producer")?.send(body).await?);
    trial.publish(&mut meter, send).await?;
    finish_confirmed(meter.stop(), client, trial.messages).await
}

/// Reads the whole stream with each of `count` consumers, a task for each.
pub(super) async fn many_consumers(trial: &Trial, count: u64) -> Result<Sample> {
    let client = connect(trial, Feature::None).await?;
    let (count, meter) = (count.min(trial.messages), trial.meter());
    let tasks = (0..count).map(|_| {
        let (builder, mut check) =
            (client.consumer(&trial.name).start(Offset::First), trial.check());
        trial.runtime.spawn::<Result<_>>(async move {
            let mut consumer = builder.await?;
            while check.wants_more() {
                check.body(consumer.next().await.ok_or("the consumer ended")??.body())?;
            }
            // An application would be waiting for more, which frees the last chunk.
            futures_lite::future::poll_once(consumer.next()).await;
            Ok(consumer)
        })
    });
    let mut consumers = Vec::new();
    for task in tasks.collect::<Vec<_>>() {
        consumers.push(task.await?);
    }
    finish(meter.stop().messages(count * trial.messages), client).await
}

/// Publishes with room for `max_messages`, leaving the confirms to `flush`.
pub(super) async fn with_window(trial: &Trial, max_messages: usize) -> Result<Sample> {
    let client = connect(trial, Feature::None).await?;
    let limits = SendLimits { max_messages, ..SendLimits::default() };
    let producer = client.producer(&trial.name).limits(limits).await?;
    let (mut bodies, meter) = (trial.bodies(), trial.meter());
    for _ in 0..trial.messages {
        producer.send(bodies.next_body()).await?;
    }
    producer.flush().await?;
    finish(meter.stop(), client).await
}

/// Holds a producer and a consumer open, for as many milliseconds as the trial has messages.
pub(super) async fn idle(trial: &Trial) -> Result<Sample> {
    let client = connect(trial, Feature::None).await?;
    let _handles = (client.producer(&trial.name).await?, client.consumer(&trial.name).await?);
    let meter = trial.meter();
    trial.runtime.sleep(Duration::from_millis(trial.messages)).await;
    let sample = meter.stop().messages(0);
    client.close().await?;
    Ok(sample)
}

#[inline]
pub(super) fn message(body: &[u8], number: u64, feature: Feature) -> Message<'_> {
    let message = Message::new(body);
    match feature {
        Feature::Properties => (message.message_id(number).content_type("application/json"))
            .property("region", feature.region(number))
            .property("attempt", 1),
        Feature::Filter | Feature::SuperStream => {
            message.property("region", feature.region(number))
        }
        _ => message,
    }
}

pub(super) fn read_properties(message: MessageView<'_>) -> Result {
    let (id, region) = (message.properties()?.message_id, message.property("region")?);
    Ok(id.and(region).map(drop).ok_or("a property is missing")?)
}

pub(super) fn config(trial: &Trial, feature: Feature) -> Result<Config> {
    let config = Config::new(Endpoint::new(HOST, feature.port(trial)?));
    Ok(match feature {
        Feature::Tls => config.tls(Tls::default().ca_pem(std::fs::read(super::authority(trial))?)),
        _ => config,
    })
}

async fn connect(trial: &Trial, feature: Feature) -> Result<Client> {
    Ok(trial.runtime.connect(config(trial, feature)?).await?)
}

async fn finish(sample: Sample, client: Client) -> Result<Sample> {
    let sample = sample.statistics(client.statistics());
    client.close().await?;
    Ok(sample)
}

/// For work whose order is free, so that the stream is not read back.
async fn finish_confirmed(sample: Sample, client: Client, expected: u64) -> Result<Sample> {
    match client.statistics().confirmed {
        confirmed if confirmed == expected => finish(sample, client).await,
        confirmed => Err(format!("{confirmed} of {expected} messages were confirmed").into()),
    }
}
