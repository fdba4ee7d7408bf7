//! Allocations and memory, each measured in a process of its own.

use std::time::Duration;

use tickmq_core::stream::Config;
use tickmq_suite::Runtime::{self, Blocking};
use tickmq_suite::memory::{allocations, assert_trickle_holds_little, in_own_process};
use tickmq_suite::{Outcome, run_scenario};

use crate::brokers::{self, Broker};
use crate::fixture::{Fixture, expect, next, padded};

#[test]
fn steady_traffic_allocates_less_than_once_in_a_hundred_messages_on_the_model() {
    count_allocations_on(brokers::model);
}

#[test]
#[ignore = "needs a real broker: use tests/run"]
fn steady_traffic_allocates_less_than_once_in_a_hundred_messages_on_rabbitmq() {
    count_allocations_on(brokers::rabbitmq);
}

#[test]
#[cfg(target_os = "linux")]
#[ignore = "needs a real broker: use tests/run"]
fn a_consumer_stalled_before_500_mb_of_1_kb_messages_stays_under_64_mb() {
    stall_before_500_mb(1000);
}

#[test]
#[cfg(target_os = "linux")]
#[ignore = "needs a real broker: use tests/run"]
fn a_consumer_stalled_before_500_mb_of_100_kb_messages_stays_under_64_mb() {
    stall_before_500_mb(100_000);
}

#[test]
fn small_unread_chunks_do_not_keep_a_busy_consumers_read_buffers() {
    let trickle = async |rt: Runtime, url: String| {
        let calm = Fixture::with(rt, Config::from_url(&url)?).await?;
        let busy = Fixture { stream: "busy".to_owned(), ..calm.clone() };
        busy.client.create_stream(&busy.stream).await?;
        let (to_calm, to_busy) = (calm.producer().await?, busy.producer().await?);
        let (mut idle, mut reader) = (calm.consumer().await?, busy.consumer().await?);
        assert_trickle_holds_little(async |body| {
            to_calm.send("7").await?.await?;
            to_busy.send(body).await?.await?;
            Ok(next(&mut reader).await.map(drop)?)
        })
        .await?;
        expect(&mut idle, [7; 128]).await
    };
    let prepare = || {
        let broker = brokers::model();
        (broker.clone(), broker.url())
    };
    in_own_process(prepare, |url| run_scenario(Runtime::TokioCurrent, url.to_owned(), trickle));
}

fn count_allocations_on(broker: fn() -> Broker) {
    let prepare = || {
        let broker = broker();
        (broker.clone(), broker.url())
    };
    in_own_process(prepare, |url| {
        for rt in Runtime::ALL {
            run_scenario(rt, url.to_owned(), count_allocations);
        }
    });
}

async fn count_allocations(rt: Runtime, url: String) -> Outcome {
    const COUNT: u64 = 30_000;
    let it = Fixture::with(rt, Config::from_url(&url)?).await?;
    let (producer, body) = (it.producer().await?, [7; 100]);
    let [mut publishing, mut consuming] = [0; 2];
    // The first round of each fills the pools.
    for _ in 0..2 {
        let before = allocations();
        for _ in 0..COUNT {
            producer.send(&body).await?;
        }
        producer.flush().await?;
        publishing = allocations() - before;
    }
    let mut consumer = it.consumer().window_bytes(1 << 20).await?;
    for _ in 0..2 {
        let before = allocations();
        for _ in 0..COUNT {
            assert_eq!(consumer.next().await.expect("an open consumer")?.body(), body);
        }
        consuming = allocations() - before;
    }
    println!("{rt:?}: {publishing} allocations to publish {COUNT}, {consuming} to consume them");
    assert!(publishing * 100 < COUNT && consuming * 100 < COUNT);
    Ok(it.client.close().await?)
}

#[cfg(target_os = "linux")]
fn stall_before_500_mb(message_bytes: usize) {
    let fill = async || {
        let broker = brokers::rabbitmq();
        let it = Fixture::new(Blocking, &broker).await?;
        let producer = it.producer().await?;
        for number in 0..500_000_000 / message_bytes {
            producer.send(padded(number as u64, message_bytes)).await?;
        }
        producer.close().await?;
        Outcome::Ok(((), format!("{} {}", broker.url(), it.stream)))
    };
    let stall = async move |rt: Runtime, input: String| {
        let (url, stream) = input.split_once(' ').expect("a URL and a stream");
        let other = Fixture::with(rt, Config::from_url(url)?).await?;
        let full = Fixture { stream: stream.to_owned(), ..other.clone() };
        let mut stalled = full.consumer().await?;
        expect(&mut stalled, [0]).await?;
        rt.sleep(Duration::from_secs(2)).await;

        other.publish(0..1000).await?;
        expect(&mut other.consumer().await?, 0..1000).await?;
        let peak = tickmq_suite::memory::peak_resident_bytes();
        println!("the process peaked at {peak} bytes");
        assert!(peak < 64_000_000);

        // More than it can have buffered.
        for _ in 1..40_000_000 / message_bytes {
            stalled.next().await.expect("an open consumer")?;
        }
        expect(&mut stalled, [(40_000_000 / message_bytes) as u64]).await?;
        Ok(full.client.delete_stream(stream).await?)
    };
    in_own_process(
        || Blocking.block_on(fill()).unwrap(),
        |input| run_scenario(Runtime::TokioCurrent, input.to_owned(), stall),
    );
}
