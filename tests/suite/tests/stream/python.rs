//! Messages cross both ways with the Python clients: rstream, and pika over AMQP 0-9-1.

use tickmq_core::stream::{Compression, Message, Offset};
use tickmq_suite::programs::{Run, python};
use tickmq_suite::{Outcome, Runtime, scenarios};

use crate::brokers::Broker;
use crate::fixture::{Fixture, expect, next, number};

scenarios!([rabbitmq] on [blocking]:
    what_rstream_writes_is_read_its_batches_included,
    rstream_reads_what_is_written_gzip_batches_included,
    messages_cross_both_ways_with_pika,
);

fn other_client(command: &str, port: u16, stream: &str, count: &[&str]) -> String {
    let script = include_bytes!("other_clients.py");
    python().args(["-", command, &port.to_string(), stream]).args(count).run(script).success()
}

fn numbered(number: u64) -> Message<'static> {
    Message::new(number.to_string()).subject("Grüße").property("negative", -7)
}

async fn what_rstream_writes_is_read_its_batches_included(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    other_client("rstream_write", broker.node().ports.stream, &it.stream, &[]);
    let mut consumer = it.consumer().await?;
    for expected in 0..30 {
        let delivery = next(&mut consumer).await?;
        let message = delivery.message();
        assert_eq!((delivery.offset(), number(&delivery)), (expected, expected));
        assert_eq!(message.properties()?.subject, Some("Grüße"));
        assert_eq!(message.property("negative")?.and_then(|value| value.as_i64()), Some(-7));
    }
    expect(&mut it.consumer().start(Offset::At(25)).await?, 25..30).await
}

async fn rstream_reads_what_is_written_gzip_batches_included(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    let producers = [
        it.producer(),
        it.producer().sub_entries(Compression::None),
        it.producer().sub_entries(Compression::Gzip),
    ];
    for (first, producer) in [0, 10, 20].into_iter().zip(producers) {
        producer.await?.send_batch((first..first + 10).map(numbered)).await.await?;
    }
    let printed = other_client("rstream_read", broker.node().ports.stream, &it.stream, &["30"]);
    assert_eq!(printed, String::from_iter((0..30).map(|n| format!("{n} {n} Grüße -7\n"))));
    Ok(())
}

async fn messages_cross_both_ways_with_pika(rt: Runtime, broker: Broker) -> Outcome {
    let (it, port) = (Fixture::new(rt, &broker).await?, broker.node().ports.amqp);
    other_client("pika_write", port, &it.stream, &[]);
    let delivery = next(&mut it.consumer().await?).await?;
    assert_eq!(delivery.body(), b"from pika");
    assert_eq!(delivery.message().properties()?.content_type, Some("text/plain"));
    assert_eq!(delivery.message().property("negative")?.and_then(|value| value.as_i64()), Some(-7));

    let it = Fixture::new(rt, &broker).await?;
    it.producer().await?.send_batch([5, 6].map(numbered)).await.await?;
    assert_eq!(other_client("pika_read", port, &it.stream, &["2"]), "0 5 -7\n1 6 -7\n");
    Ok(())
}
