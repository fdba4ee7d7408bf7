//! Consumers that are sent more than they take.

use std::time::Duration;

use tickmq_core::Fate;
use tickmq_core::amqp::{Client, Consumer, ConsumerBuilder, Settlement};
use tickmq_suite::{Outcome, Runtime, scenarios, unique};

use crate::brokers::Broker;
use crate::fixtures::*;

scenarios!([model, rabbitmq]:
    an_overfull_consumer_pauses_reading_and_catches_up,
    the_hard_bound_costs_no_auto_delete_queue_that_another_client_declared,
);
scenarios!([model, rabbitmq] on [blocking]:
    an_overfull_consumer_holds_up_no_reply_that_its_handler_awaits,
    a_quorum_queue_delivers_each_message_once_through_the_hard_bound,
    an_exclusive_consumer_of_its_own_queue_makes_way_too,
    the_next_single_active_consumer_gets_the_oldest_message_first,
    the_hard_bound_breaks_only_the_transaction_that_is_open,
);
scenarios!([rabbitmq] on [blocking]: a_handler_that_outlasts_the_brokers_write_costs_no_queue);

const COUNT: usize = 200;

async fn an_overfull_consumer_pauses_reading_and_catches_up(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let client = broker.connect(rt).await?;
    let body = "x".repeat(10_000);
    let queue = queue_with(&client, &[body.as_str(); 300]).await?;
    let mut consumer = client.consumer(&queue).no_ack().max_unread_bytes(50_000).await?;
    rt.until(async || client.statistics().unread_bytes > 50_000).await;
    rt.sleep(QUIET).await;
    assert!(client.statistics().unread_bytes < 1 << 20);
    assert_eq!(
        drain(&client, &queue_with(&client, &["others go on"]).await?).await?,
        ["others go on"]
    );
    assert!(receive(&mut consumer, 300).await?.iter().all(|received| *received == body));
    Ok(client.close().await?)
}

async fn an_overfull_consumer_holds_up_no_reply_that_its_handler_awaits(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let (client, body) = (broker.connect(rt).await?, "x".repeat(10_000));
    let sink = queue_with(&client, &[]).await?;
    let producer = client.producer(&sink).await?;
    for is_transactional in [false, true] {
        let queue = queue_with(&client, &[body.as_str(); 100]).await?;
        let builder = client.consumer(&queue).max_unread_bytes(1);
        let mut consumer = if is_transactional { builder.transactional() } else { builder }.await?;
        let delivery = next(&mut consumer).await?;
        rt.until(async || client.statistics().unread_bytes > 0).await;
        client.inspect_queue(&sink).await?;
        producer.send("result").await?.await?;
        delivery.ack();
        if is_transactional {
            consumer.transaction().commit().await?;
        }
        consumer.close().await?;
    }
    Ok(client.close().await?)
}

async fn the_hard_bound_costs_no_auto_delete_queue_that_another_client_declared(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let (owner, client) = (broker.connect(rt).await?, broker.connect(rt).await?);
    let queue = owner.declare_queue(unique("queue")).auto_delete(true).await?.name;
    let mut consumer = overfill(&client, &queue, client.consumer(&queue).tag("worker")).await?;
    make_way(rt, &client, &queue).await;
    take_in_order(&client, &queue, &mut consumer).await
}

async fn a_quorum_queue_delivers_each_message_once_through_the_hard_bound(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let client = broker.connect(rt).await?;
    let queue = client.declare_queue(unique("queue")).quorum().await?.name;
    let mut consumer = overfill(&client, &queue, client.consumer(&queue)).await?;
    make_way(rt, &client, &queue).await;
    let mut numbers = take_all(&client, &queue, &mut consumer).await?;
    // RabbitMQ 3 keeps no order when a quorum queue takes messages back.
    if broker.is_rabbitmq_3() {
        numbers.sort();
    }
    assert_eq!(numbers, Vec::from_iter(0..COUNT));
    Ok(())
}

async fn an_exclusive_consumer_of_its_own_queue_makes_way_too(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let client = broker.connect(rt).await?;
    let queue = queue_with(&client, &[]).await?;
    let mut consumer = overfill(&client, &queue, client.consumer(&queue).exclusive()).await?;
    make_way(rt, &client, &queue).await;
    take_in_order(&client, &queue, &mut consumer).await
}

async fn the_next_single_active_consumer_gets_the_oldest_message_first(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let (client, other) = (broker.connect(rt).await?, broker.connect(rt).await?);
    let queue = client.declare_queue(unique("queue")).single_active_consumer().await?.name;
    let _first = overfill(&client, &queue, client.consumer(&queue)).await?;
    let mut standby = other.consumer(&queue).prefetch(5).await?;
    make_way(rt, &client, &queue).await;
    assert_eq!(receive(&mut standby, COUNT).await?, Vec::from_iter((0..COUNT).map(numbered)));
    Ok(())
}

async fn a_handler_that_outlasts_the_brokers_write_costs_no_queue(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let client = broker.connect(rt).await?;
    let queue = client.temporary_queue().await?.name;
    // More than the sockets hold, so that the broker's write is stuck until it is read.
    send_all(&client, &queue, &["x".repeat(200_000).as_str(); COUNT]).await?;
    let mut consumer = client.consumer(&queue).max_unread_bytes(100_000).await?;
    let slow = next(&mut consumer).await?;
    rt.sleep(Duration::from_secs(35)).await;
    assert_eq!(slow.ack(), Settlement::Accepted);
    receive(&mut consumer, COUNT - 1).await?;
    assert_eq!(client.statistics().recoveries, 0);
    Ok(client.close().await?)
}

async fn the_hard_bound_breaks_only_the_transaction_that_is_open(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let client = broker.connect(rt).await?;
    let queue = queue_with(&client, &[]).await?;
    let mut consumer = overfill(&client, &queue, client.consumer(&queue).transactional()).await?;
    let (transaction, mut committed, mut broken) = (consumer.transaction(), 0, 0);
    while committed < COUNT {
        let delivery = next(&mut consumer).await?;
        assert_eq!(text(&delivery).trim(), committed.to_string());
        delivery.ack();
        match transaction.commit().await {
            Ok(()) => committed += 1,
            Err(error) => {
                assert_eq!((error.fate(), broken), (Some(Fate::NotSent), 0), "{error}");
                broken += 1;
            }
        }
    }
    assert_eq!(client.statistics().recoveries, 1);
    consumer.close().await?;
    assert!(drain(&client, &queue).await?.is_empty());
    Ok(client.close().await?)
}

fn numbered(number: usize) -> String {
    format!("{number:20000}")
}

/// Fills `queue`, and starts a consumer whose hard bound is a tenth of that.
async fn overfill(client: &Client, queue: &str, builder: ConsumerBuilder) -> Outcome<Consumer> {
    client.producer(queue).await?.send_batch((0..COUNT).map(numbered)).await.await?;
    Ok(builder.prefetch(150).max_unread_bytes(100_000).max_buffered_bytes(400_000).await?)
}

/// Has replies fall due until the consumer has given its deliveries back.
async fn make_way(rt: Runtime, client: &Client, queue: &str) {
    rt.until(async || {
        let has_begun = client.statistics().recoveries > 0;
        let ready = client.inspect_queue(queue).await.unwrap().messages;
        has_begun && ready as usize >= COUNT - 10
    })
    .await;
}

async fn take_in_order(client: &Client, queue: &str, consumer: &mut Consumer) -> Outcome {
    assert_eq!(take_all(client, queue, consumer).await?, Vec::from_iter(0..COUNT));
    Ok(())
}

/// The numbers of the messages as they come, from a consumer that has started again once.
async fn take_all(client: &Client, queue: &str, consumer: &mut Consumer) -> Outcome<Vec<usize>> {
    let mut numbers = Vec::new();
    for _ in 0..COUNT {
        let delivery = next(consumer).await?;
        numbers.push(text(&delivery).trim().parse()?);
        assert_eq!(delivery.ack(), Settlement::Accepted);
    }
    assert_quiet(consumer).await;
    assert_eq!(client.inspect_queue(queue).await?.consumers, 1);
    assert_eq!(client.statistics().recoveries, 1);
    client.close().await?;
    Ok(numbers)
}
