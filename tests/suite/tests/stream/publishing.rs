//! Sending, confirms, the window, and the ways that a producer ends.

use std::time::Duration;

use tickmq_core::ErrorKind::{Closed, Timeout, TooLarge};
use tickmq_core::bytes::Bytes;
use tickmq_core::{Fate, SendLimits};
use tickmq_suite::{Flow, Outcome, Runtime, scenarios};

use crate::brokers::Broker;
use crate::fixture::{Fixture, MOMENT, expect, fails, next, number, padded, send};

scenarios!([model, rabbitmq]:
    each_send_is_confirmed_and_stored_in_order,
    a_batch_has_a_confirm_for_each_message,
    close_straight_after_many_sends_stores_them_all,
    closing_the_client_drains_its_producers,
    dropping_every_handle_blocks_nothing_and_still_drains,
    tasks_that_share_a_producer_each_keep_their_order,
    frames_are_split_to_frame_max_and_a_message_too_large_fails_alone,
    empty_and_large_bodies_arrive_whole,
    a_full_window_makes_send_wait_and_a_cancelled_send_is_not_sent,
    close_counts_the_sends_that_were_never_confirmed,
    statistics_count_what_was_sent_and_received,
);

async fn each_send_is_confirmed_and_stored_in_order(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    let (producer, mut confirms) = (it.producer().await?, Vec::new());
    // More than one window.
    for number in 0..12_000 {
        confirms.push(producer.send(number.to_string()).await?);
    }
    for confirm in confirms {
        confirm.await?;
    }
    expect(&mut it.consumer().await?, 0..12_000).await
}

async fn a_batch_has_a_confirm_for_each_message(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture::with(rt, broker.config().frame_max(1024)).await?;
    let producer =
        it.producer().limits(SendLimits { max_messages: 2, ..Default::default() }).await?;
    let bodies = (0..5).map(|number| padded(number, if number == 2 { 2000 } else { 10 }));
    let mut outcomes = Vec::new();
    for confirm in producer.send_batch(bodies).await {
        outcomes.push(confirm.await.map_err(|error| error.kind()));
    }
    assert_eq!(outcomes, [Ok(()), Ok(()), Err(TooLarge), Ok(()), Ok(())]);
    producer.flush().await?;
    assert_eq!(it.stored().await?, [0, 1, 3, 4]);
    Ok(())
}

async fn close_straight_after_many_sends_stores_them_all(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    let producer = it.producer().await?;
    send(&producer, 0..1000).await?;
    producer.close().await?;
    assert_eq!(it.client.statistics().confirmed, 1000);
    assert_eq!(fails(Closed, producer.send("late").await).fate(), Some(Fate::NotSent));
    assert_eq!(it.stored().await?, Vec::from_iter(0..1000));
    Ok(())
}

async fn closing_the_client_drains_its_producers(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    let (producer, mut idle) = (it.producer().await?, it.consumer().await?);
    send(&producer, 0..1000).await?;
    it.client.close().await?;

    fails(Closed, producer.send("late").await);
    fails(Closed, it.client.metadata(&it.stream).await);
    while let Some(delivery) = idle.next().await {
        delivery?;
    }
    assert_eq!(it.through(rt, broker.config()).await?.stored().await?, Vec::from_iter(0..1000));
    Ok(())
}

async fn dropping_every_handle_blocks_nothing_and_still_drains(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let reader = Fixture::new(rt, &broker).await?;
    let writer = reader.through(rt, broker.config()).await?;
    let (producer, consumer) = (writer.producer().await?, writer.consumer().await?);
    let mut changes = writer.client.state_changes();
    send(&producer, 0..1000).await?;
    drop((writer, producer, consumer));

    while changes.next().await.is_some() {}
    assert_eq!(reader.stored().await?, Vec::from_iter(0..1000));
    Ok(())
}

async fn tasks_that_share_a_producer_each_keep_their_order(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    let producer =
        it.producer().limits(SendLimits { max_messages: 64, ..Default::default() }).await?;
    let tasks = [0, 1, 2, 3].map(|task| {
        let producer = producer.clone();
        rt.spawn(async move { send(&producer, task * 500..(task + 1) * 500).await })
    });
    for task in tasks {
        task.await?;
    }
    producer.flush().await?;

    let mut stored = it.stored().await?;
    stored.sort_by_key(|number| number / 500);
    assert_eq!(stored, Vec::from_iter(0..2000));
    Ok(())
}

async fn frames_are_split_to_frame_max_and_a_message_too_large_fails_alone(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let it = Fixture::with(rt, broker.config().frame_max(1024)).await?;
    let producer = it.producer().await?;
    let digits = || (0..70).map(|number| number % 10);
    let confirms = producer.send_batch(digits().map(|digit| digit.to_string())).await;
    let error = fails(TooLarge, producer.send(padded(7, 1024)).await);
    assert_eq!(error.fate(), Some(Fate::NotSent));
    producer.send("70").await?.await?;
    confirms.await?;
    assert_eq!(it.stored().await?, Vec::from_iter(digits().chain([70])));
    Ok(())
}

async fn empty_and_large_bodies_arrive_whole(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    let (producer, mut consumer) = (it.producer().await?, it.consumer().await?);
    for size in [0, 1, 255, 256, 70_000, 1_000_000] {
        let body = Bytes::from(Vec::from_iter((0..=250).cycle().take(size)));
        producer.send(body.clone()).await?;
        assert!(next(&mut consumer).await?.body() == body, "{size} bytes");
    }
    Ok(())
}

async fn a_full_window_makes_send_wait_and_a_cancelled_send_is_not_sent(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let by_count = SendLimits { max_messages: 3, ..Default::default() };
    let by_bytes = SendLimits { max_bytes: 2500, ..Default::default() };
    for limits in [by_count, by_bytes] {
        let (proxy, config) = broker.behind_proxy();
        let it = Fixture::with(rt, config).await?;
        let producer = it.producer().limits(limits).await?;
        proxy.hold(Flow::ToClient);
        for number in 0..3 {
            producer.send(padded(number, 1000)).await?;
        }
        assert!(rt.timeout(MOMENT, producer.send("99")).await.is_none(), "{limits:?}");
        proxy.heal();
        producer.send("3").await?.await?;
        assert_eq!(it.stored().await?, [0, 1, 2, 3]);
    }
    Ok(())
}

async fn close_counts_the_sends_that_were_never_confirmed(rt: Runtime, broker: Broker) -> Outcome {
    let (proxy, config) = broker.behind_proxy();
    let it = Fixture::with(rt, config).await?;
    let timeout = Duration::from_millis(200);
    let producer = it.producer().limits(SendLimits { timeout, ..Default::default() }).await?;
    proxy.hold(Flow::ToBroker);
    send(&producer, 0..1000).await?;
    let closing = rt.spawn(producer.close());
    rt.until(async || it.client.statistics().failed == 1000).await;
    proxy.heal();

    let error = fails(Timeout, closing.await);
    assert_eq!((error.failed_sends(), error.fate()), (1000, Some(Fate::Unknown)));
    Ok(())
}

async fn statistics_count_what_was_sent_and_received(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    let (producer, mut consumer) = (it.producer().await?, it.consumer().await?);
    producer.send_batch((0..100).map(|number| padded(number, 1000))).await.await?;
    while number(&next(&mut consumer).await?) < 99 {}

    let counts = it.client.statistics();
    assert_eq!((counts.confirmed, counts.delivered), (100, 100));
    assert_eq!(
        (counts.failed, counts.unconfirmed, counts.unread_bytes, counts.recoveries),
        (0, 0, 0, 0)
    );
    assert!(counts.bytes_written > 100_000 && counts.bytes_read > 100_000, "{counts:?}");
    assert!(counts.writes < 100, "messages were not batched: {counts:?}");
    Ok(())
}
