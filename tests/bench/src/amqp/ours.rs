//! tickmq through its handles, and the preparation of queues.

use std::time::Instant;

use tickmq_core::amqp::{Client, Config, Consumer, Message, Producer, Received, Target};
use tickmq_core::{Endpoint, Tls};
use tickmq_suite::Runtime;

use super::{Feature, HOST, PREFETCH};
use crate::harness::{Check, Load, Result, Sample, Trial};

pub(super) async fn publish(trial: &Trial, feature: Feature) -> Result<Sample> {
    let client = connect(trial, feature).await?;
    let (producer, mut meter) = (producer(&client, trial).await?, trial.meter());
    if feature == Feature::Properties {
        trial.publish(&mut meter, async |body| Ok(producer.send(described(body)).await?)).await?;
    } else {
        trial.publish(&mut meter, async |body| Ok(producer.send(body).await?)).await?;
    }
    finish(meter.stop(), client).await
}

pub(super) async fn publish_shared(trial: &Trial) -> Result<Sample> {
    let client = connect(trial, Feature::None).await?;
    let producer = producer(&client, trial).await?;
    finish(trial.publish_shared(async |body| producer.send(body).await).await?, client).await
}

pub(super) async fn consume(trial: &Trial, feature: Feature) -> Result<Sample> {
    let (client, meter) = (connect(trial, feature).await?, trial.meter());
    let mut consumer = client.consumer(&trial.name).prefetch(PREFETCH).await?;
    receive(&mut consumer, trial.check(), feature).await?;
    finish(meter.stop(), client).await
}

async fn receive(consumer: &mut Consumer, mut check: Check, feature: Feature) -> Result {
    while check.wants_more() {
        let delivery = consumer.next().await.ok_or("the consumer ended")??;
        if feature == Feature::Properties {
            read_properties(&delivery)?;
        }
        check.body(delivery.body())?;
        delivery.ack();
    }
    Ok(())
}

pub(super) async fn four_tasks(trial: &Trial) -> Result<Sample> {
    let client = connect(trial, Feature::None).await?;
    let (producer, meter) = (producer(&client, trial).await?, trial.meter());
    let tasks = [0, 1, 2, 3].map(|task| {
        let (producer, mut bodies) = (producer.clone(), trial.bodies());
        let share = (trial.messages + task) / 4;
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
    finish(meter.stop(), client).await
}

/// Sends each message through the next of 1,000 producers.
pub(super) async fn many_producers(trial: &Trial) -> Result<Sample> {
    let client = connect(trial, Feature::None).await?;
    let mut producers = Vec::new();
    for _ in 0..trial.messages.min(1000) {
        producers.push(producer(&client, trial).await?);
    }
    let (mut turns, mut meter) = (producers.iter().cycle(), trial.meter());
    let send = async |body: &[u8]| Ok(turns.next().ok_or("no producer")?.send(body).await?);
    trial.publish(&mut meter, send).await?;
    finish(meter.stop(), client).await
}

/// Asks and answers in one process, one request at a time.
pub(super) async fn request_and_reply(trial: &Trial) -> Result<Sample> {
    let client = connect(trial, Feature::None).await?;
    let mut requests = client.consumer(&trial.name).await?;
    let replies = client.producer(Target::exchange("")).persistent(false).confirms(false).await?;
    let serving = trial.runtime.spawn::<Result>(async move {
        while let Some(request) = requests.next().await.transpose()? {
            replies.send(Message::new(request.body()).in_reply_to(&request)?).await?;
            request.ack();
        }
        Ok(())
    });
    let requester = client.requester(&trial.name).await?;
    let (mut bodies, mut check, mut meter) = (trial.bodies(), trial.check(), trial.meter());
    while check.wants_more() {
        let asked_at = Instant::now();
        check.body(requester.request(bodies.next_body()).await?.body())?;
        meter.latency(asked_at.elapsed());
    }
    let sample = finish(meter.stop(), client).await;
    serving.await.and(sample)
}

/// Declares the trial's queue, and fills it if `is_filled`.
pub(super) fn prepare(trial: &Trial, feature: Feature, is_filled: bool) -> Result {
    let trial = Trial { load: Load::FlatOut, runtime: Runtime::TokioCurrent, ..trial.clone() };
    trial.runtime.block_on(async {
        let client = connect(&trial, Feature::None).await?;
        let declare = client.declare_queue(&trial.name);
        if feature == Feature::Quorum { declare.quorum() } else { declare }.await?;
        if is_filled {
            publish(&trial, feature).await?;
        }
        Ok(client.close().await?)
    })
}

/// Deletes the trial's queue, which must hold `messages`, the first of them in order if `is_ordered`.
pub(super) fn remove(trial: &Trial, messages: u64, is_ordered: bool) -> Result {
    let trial = Trial { runtime: Runtime::TokioCurrent, ..trial.clone() };
    trial.runtime.block_on(async {
        let client = connect(&trial, Feature::None).await?;
        let mut found = client.inspect_queue(&trial.name).await?.messages;
        // A queue's count can trail its last acknowledgements.
        for _ in 0..50 {
            if u64::from(found) == messages {
                break;
            }
            trial.runtime.sleep(std::time::Duration::from_millis(100)).await;
            found = client.inspect_queue(&trial.name).await?.messages;
        }
        if u64::from(found) != messages {
            return Err(format!("the queue holds {found} messages, not {messages}").into());
        }
        if is_ordered {
            // Reading all of them back would take longer than the trial did.
            let sampled = messages.min(20_000).min((20 << 20) / trial.size.mean().max(1) as u64);
            let mut consumer = client.consumer(&trial.name).await?;
            receive(&mut consumer, Check::in_order(trial.size, sampled), Feature::None).await?;
            consumer.close().await?;
        }
        client.delete_queue(&trial.name).await?;
        Ok(client.close().await?)
    })
}

#[inline]
pub(super) fn described(body: &[u8]) -> Message<'_> {
    let message = Message::new(body).message_id("order-1").content_type("application/json");
    message.header("region", "emea").header("attempt", 1)
}

pub(super) fn read_properties(message: &Received) -> Result {
    let properties = message.properties()?;
    let has_region = properties.headers.is_some_and(|headers| headers.get("region").is_some());
    Ok(properties.message_id.filter(|_| has_region).map(drop).ok_or("a property is missing")?)
}

async fn producer(client: &Client, trial: &Trial) -> Result<Producer> {
    Ok(client.producer(&trial.name).persistent(false).await?)
}

async fn connect(trial: &Trial, feature: Feature) -> Result<Client> {
    let config = match feature {
        Feature::Tls => Config::new(Endpoint::new(HOST, trial.server[1].parse()?))
            .tls(Tls::default().ca_pem(std::fs::read(&trial.server[2])?)),
        _ => Config::new(Endpoint::new(HOST, super::port(trial)?)),
    };
    Ok(trial.runtime.connect(config).await?)
}

async fn finish(sample: Sample, client: Client) -> Result<Sample> {
    let sample = sample.statistics(client.statistics());
    client.close().await?;
    Ok(sample)
}
