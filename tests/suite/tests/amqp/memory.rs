//! Allocations and memory, each counted in a process of its own.

use tickmq_core::amqp::{Client, Config};
use tickmq_core::bytes::Bytes;
use tickmq_suite::memory::{
    CountingAllocator, allocations, assert_trickle_holds_little, in_own_process,
    peak_resident_bytes,
};
use tickmq_suite::{Outcome, Runtime, run_scenario};

use crate::brokers::{self, Broker};
use crate::fixtures::*;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn measured(
    broker: fn() -> Broker,
    work: impl AsyncFnOnce(Runtime, Client) -> Outcome + Send + 'static,
) {
    let prepare = || {
        let broker = broker();
        let url = broker.url();
        (broker, url)
    };
    in_own_process(prepare, |url| {
        run_scenario(
            Runtime::TokioCurrent,
            Config::from_url(url).unwrap(),
            async move |rt, config| work(rt, rt.connect(config).await?).await,
        );
    });
}

#[test]
fn a_message_costs_no_allocation() {
    const COUNT: u64 = 10_000;
    measured(brokers::model, async |_, client| {
        let queue = queue_with(&client, &[]).await?;
        let (producer, mut consumer) =
            (client.producer(&queue).await?, client.consumer(&queue).await?);
        let before = allocations();
        for _ in 0..COUNT {
            producer.send(&[7; 100]).await?;
        }
        for _ in 0..COUNT {
            consumer.next().await.unwrap()?.ack();
        }
        producer.flush().await?;
        let count = allocations() - before;
        assert!(count < COUNT / 20, "{count} allocations");
        Ok(())
    });
}

#[test]
fn small_unread_messages_do_not_keep_a_busy_consumers_read_buffers() {
    measured(brokers::model, async |_, client| {
        let (calm, busy) = (queue_with(&client, &[]).await?, queue_with(&client, &[]).await?);
        let (to_calm, to_busy) = (client.producer(&calm).await?, client.producer(&busy).await?);
        let (mut idle, mut reader) = (client.consumer(&calm).await?, client.consumer(&busy).await?);
        assert_trickle_holds_little(async |body| {
            to_calm.send("small").await?.await?;
            to_busy.send(body).await?.await?;
            next(&mut reader).await?.ack();
            Ok(())
        })
        .await?;
        assert_eq!(receive(&mut idle, 128).await?, ["small"; 128]);
        Ok(())
    });
}

#[test]
#[ignore = "needs a real broker: use tests/run"]
fn a_consumer_that_stops_reading_holds_little_and_stops_no_other() {
    measured(brokers::rabbitmq, async |rt, client| {
        let mut stopped = Vec::new();
        // What is held does not depend on the backlog, so the small messages need not fill 500 MB.
        for (size, count) in [(100_000, 5_000), (1_000, 10_000)] {
            let queue = client.temporary_queue().await?.name;
            stopped.push(client.consumer(&queue).await?);
            let (producer, body) = (client.producer(&queue).await?, Bytes::from(vec![7; size]));
            for _ in 0..count {
                producer.send(body.clone()).await?;
            }
            producer.close().await?;
            until_it_holds(rt, &client, &queue, count - 256).await;
        }
        let mut other = client.consumer(queue_with(&client, &["goes on"]).await?).await?;
        assert_eq!(receive(&mut other, 1).await?, ["goes on"]);
        let peak = peak_resident_bytes();
        println!("peak: {} MB", peak / 1_000_000);
        assert!(peak < 64_000_000, "{peak}");
        Ok(client.close().await?)
    });
}
