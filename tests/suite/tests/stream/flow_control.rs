//! Credit: no setting stalls, and none lets the broker run away.

use std::time::Duration;

use tickmq_core::stream::CreditPolicy::{Adaptive, EachChunk, EveryChunks, Manual, Timer};
use tickmq_suite::{Outcome, Runtime, scenarios};

use crate::brokers::Broker;
use crate::fixture::{Fixture, MOMENT, expect, expect_silence, padded};

scenarios!([model, rabbitmq]:
    no_credit_setting_stalls_on_a_backlog_or_a_live_stream,
    manual_credit_gives_exactly_the_chunks_granted,
    the_window_adapts_to_the_size_of_chunks_unless_pinned,
);
scenarios!([model, rabbitmq] on [tokio_current, blocking]:
    unread_bytes_stay_bounded_when_chunks_suddenly_grow,
);

async fn no_credit_setting_stalls_on_a_backlog_or_a_live_stream(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    it.publish_apart(0..25).await?;
    let mut consumers = Vec::new();
    for policy in
        [Adaptive, EachChunk, EveryChunks(10), EveryChunks(99), Timer(Duration::from_millis(1))]
    {
        for credit in [1, 2, 10, 32_767] {
            consumers
                .push(it.consumer().credit(policy).initial_credit(credit).window_bytes(0).await?);
        }
    }
    consumers.push(it.consumer().max_unread_bytes(0).await?);
    let reading = consumers
        .into_iter()
        .map(|mut consumer| rt.spawn(async move { expect(&mut consumer, 0..50).await }));
    let reading = Vec::from_iter(reading);
    it.publish_apart(25..50).await?;
    for task in reading {
        task.await?;
    }
    Ok(())
}

async fn manual_credit_gives_exactly_the_chunks_granted(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    it.publish_apart(0..15).await?;
    let mut consumer = it.consumer().credit(Manual).initial_credit(10).await?;
    expect(&mut consumer, 0..10).await?;
    expect_silence(&mut consumer).await;
    // The broker would sit on a grant this small if it knew of the initial ten.
    consumer.grant_credit(1);
    expect(&mut consumer, [10]).await?;
    expect_silence(&mut consumer).await;
    Ok(())
}

async fn the_window_adapts_to_the_size_of_chunks_unless_pinned(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    let (mut adaptive, mut pinned) = (it.consumer().await?, it.consumer().window_bytes(0).await?);
    assert_eq!(adaptive.credit_target(), 10);
    it.producer().await?.send(padded(0, 100_000)).await?.await?;
    expect(&mut adaptive, [0]).await?;
    expect(&mut pinned, [0]).await?;
    // 8 MiB in chunks of 100 kB.
    assert_eq!((adaptive.credit_target(), pinned.credit_target()), (84, 10));
    Ok(())
}

async fn unread_bytes_stay_bounded_when_chunks_suddenly_grow(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    const BOUND: u64 = 2 << 20;
    const LARGE: usize = 1_000_000;
    let it = Fixture::new(rt, &broker).await?;
    let mut consumer = it.consumer().max_buffered_bytes(BOUND as usize).await?;
    it.publish_apart(0..200).await?;
    expect(&mut consumer, 0..200).await?;
    assert_eq!(consumer.credit_target(), 32_767);

    let producer = it.producer().await?;
    for number in 200..212 {
        producer.send(padded(number, LARGE)).await?.await?;
    }
    rt.sleep(MOMENT).await;
    for number in 200..212 {
        let unread = it.client.statistics().unread_bytes;
        assert!(unread <= BOUND + LARGE as u64 + 1024, "{unread} bytes are unread");
        expect(&mut consumer, [number]).await?;
    }
    Ok(())
}
