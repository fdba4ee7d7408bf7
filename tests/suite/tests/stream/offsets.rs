//! Stored offsets, and tracking that never runs ahead of the application.

use std::time::Duration;

use tickmq_suite::{Outcome, Runtime, scenarios};

use crate::brokers::Broker;
use crate::fixture::{Fixture, expect, next};

const NEVER: Duration = Duration::from_hours(1);

scenarios!([model, rabbitmq]:
    a_stored_offset_of_zero_resumes_at_one,
    close_stores_the_offset_and_the_next_run_resumes_after_it,
    an_offset_is_stored_only_when_all_before_it_are_done,
    offsets_are_stored_in_batches_and_on_a_timer,
    closing_the_client_stores_its_consumers_offsets,
    manual_tracking_stores_nothing_by_itself,
);

async fn a_stored_offset_of_zero_resumes_at_one(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    it.publish(0..3).await?;
    assert_eq!(it.stored_offset("reader").await, None);
    it.client.store_offset(&it.stream, "reader", 0).await?;
    assert_eq!(it.stored_offset("reader").await, Some(0));
    expect(&mut it.consumer().name("reader").await?, 1..3).await
}

async fn close_stores_the_offset_and_the_next_run_resumes_after_it(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    // Each store takes an offset of its own, so later runs also cross those gaps.
    for first in [0, 10, 20] {
        it.publish(first * 2..first * 2 + 20).await?;
        let mut consumer = it.consumer().name("reader").await?;
        expect(&mut consumer, first..first + 10).await?;
        consumer.close().await?;
    }
    expect(&mut it.consumer().name("reader").await?, 30..60).await
}

async fn an_offset_is_stored_only_when_all_before_it_are_done(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    it.publish(0..6).await?;
    let (mut consumer, mut deliveries) = (it.consumer().name("reader").await?, Vec::new());
    for _ in 0..6 {
        deliveries.push(next(&mut consumer).await?);
    }
    rt.spawn(async move { [5, 1, 0, 4, 2].map(|index| deliveries[index].done()) }).await;
    consumer.close().await?;
    assert_eq!(it.stored_offset("reader").await, Some(2));
    Ok(())
}

async fn offsets_are_stored_in_batches_and_on_a_timer(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    it.publish_apart(0..30).await?;
    let mut by_count = it.consumer().name("count").store_every(10, NEVER).await?;
    expect(&mut by_count, 0..25).await?;
    rt.until(async || it.stored_offset("count").await >= Some(19)).await;
    assert!(it.stored_offset("count").await < Some(25));

    let mut by_time =
        it.consumer().name("time").store_every(1000, Duration::from_millis(20)).await?;
    expect(&mut by_time, 0..3).await?;
    rt.until(async || it.stored_offset("time").await == Some(2)).await;
    Ok(())
}

async fn closing_the_client_stores_its_consumers_offsets(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    it.publish(0..10).await?;
    let mut consumer = it.consumer().name("reader").await?;
    expect(&mut consumer, 0..4).await?;
    it.client.close().await?;
    assert_eq!(it.through(rt, broker.config()).await?.stored_offset("reader").await, Some(3));
    Ok(())
}

async fn manual_tracking_stores_nothing_by_itself(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    it.publish(0..10).await?;
    it.client.store_offset(&it.stream, "reader", 4).await?;
    let mut consumer = it.consumer().name("reader").manual_tracking().await?;
    expect(&mut consumer, 5..10).await?;
    consumer.close().await?;
    assert_eq!(it.stored_offset("reader").await, Some(4));
    Ok(())
}
