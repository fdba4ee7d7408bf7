//! Where a consumer starts, the ways to take from it, and what a delivery holds.

use std::time::{Duration, SystemTime};

use tickmq_core::ErrorKind;
use tickmq_core::stream::message::{List, Map, MessageId, Value};
use tickmq_core::stream::{BadMessage, Message, Offset};
use tickmq_suite::{Outcome, Runtime, scenarios};

use crate::brokers::Broker;
use crate::fixture::{Fixture, MOMENT, expect, expect_silence, fails, next, number, send};

scenarios!([model, rabbitmq]:
    a_consumer_starts_at_first_last_next_or_an_offset,
    a_consumer_starts_at_a_timestamp,
    chunks_and_lists_give_the_same_messages_as_next,
    a_timeout_or_a_cancelled_next_loses_nothing,
    properties_and_nested_values_arrive_as_written,
    raw_mode_passes_bodies_through,
    a_message_that_is_not_amqp_is_one_error_and_the_next_arrives,
    a_detached_delivery_outlives_its_client,
);
scenarios!([model, rabbitmq] on [tokio_multi]: more_than_256_producers_and_consumers_share_connections);

async fn a_consumer_starts_at_first_last_next_or_an_offset(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    it.publish(0..10).await?;
    it.publish([10]).await?;
    let mut consumers = Vec::new();
    for (start, first) in
        [(Offset::First, 0), (Offset::At(4), 4), (Offset::Last, 10), (Offset::Next, 11)]
    {
        consumers.push((it.consumer().start(start).await?, first));
    }
    it.publish([11]).await?;
    for (mut consumer, first) in consumers {
        assert_eq!(next(&mut consumer).await?.offset(), first);
        expect(&mut consumer, first + 1..12).await?;
    }
    Ok(())
}

async fn a_consumer_starts_at_a_timestamp(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    it.publish([0]).await?;
    rt.sleep(Duration::from_millis(5)).await;
    it.publish_apart(1..3).await?;

    let written = next(&mut it.consumer().start(Offset::At(1)).await?).await?.timestamp();
    let a_minute_ago = SystemTime::now() - Duration::from_mins(1);
    assert!(written.to_system_time() > Some(a_minute_ago), "{written:?}");
    expect(&mut it.consumer().start(Offset::Timestamp(written.0)).await?, 1..3).await
}

async fn chunks_and_lists_give_the_same_messages_as_next(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    it.publish(0..500).await?;
    it.publish(500..1000).await?;
    let (mut consumer, mut deliveries) = (it.consumer().await?, Vec::new());
    while deliveries.len() < 1000 {
        let some = consumer.next_many(7).await;
        assert!((1..=7).contains(&some.len()));
        deliveries.extend(some);
        if deliveries.len() < 1000 {
            let chunk = consumer.next_chunk().await.expect("an open consumer")?;
            assert_eq!(
                (chunk.offsets().start, chunk.stream()),
                (deliveries.len() as u64, &*it.stream)
            );
            deliveries.extend(chunk);
        }
    }
    for (expected, delivery) in (0..).zip(deliveries) {
        let delivery = delivery?;
        assert_eq!((delivery.offset(), number(&delivery)), (expected, expected));
    }
    Ok(())
}

async fn a_timeout_or_a_cancelled_next_loses_nothing(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    let mut consumer = it.consumer().await?;
    expect_silence(&mut consumer).await;
    assert!(rt.timeout(MOMENT, consumer.next()).await.is_none());

    let publishing = rt.spawn(async move { it.publish_apart(0..30).await });
    for expected in 0..30 {
        let delivery = loop {
            if let Some(delivery) = rt.timeout(Duration::from_micros(200), consumer.next()).await {
                break delivery.expect("an open consumer")?;
            }
        };
        assert_eq!(number(&delivery), expected);
    }
    publishing.await
}

async fn properties_and_nested_values_arrive_as_written(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    let nested = Value::Map(Map::from_iter([("long", Value::List(List::from_iter(0..300)))]));
    let message = Message::new("body").priority(9).message_id(7_u64).subject("Grüße");
    let message = message.property("small", -7).annotation("x-nested", nested.clone());
    it.producer().await?.send(message.footer("x-sum", 5_u8)).await?.await?;

    let delivery = next(&mut it.consumer().await?).await?;
    let message = delivery.message();
    assert_eq!((delivery.body(), message.header()?.priority), (&b"body"[..], 9));
    assert_eq!(message.properties()?.message_id, Some(MessageId::from(7_u64)));
    assert_eq!(message.properties()?.subject, Some("Grüße"));
    assert_eq!(message.property("small")?, Some(Value::Int(-7)));
    assert_eq!(message.annotation("x-nested")?, Some(nested));
    assert_eq!(message.footer()?.get("x-sum"), Some(Value::Ubyte(5)));
    Ok(())
}

async fn raw_mode_passes_bodies_through(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    let producer = it.producer().await?;
    producer.send_batch([Message::raw(b"\xff\x00"), Message::new("x")]).await.await?;
    let mut consumer = it.consumer().raw().await?;
    assert_eq!(next(&mut consumer).await?.body(), b"\xff\x00");
    assert_eq!(next(&mut consumer).await?.body(), b"\x00\x53\x75\xa0\x01x");
    Ok(())
}

async fn a_message_that_is_not_amqp_is_one_error_and_the_next_arrives(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    let producer = it.producer().await?;
    producer
        .send_batch([Message::new("0"), Message::raw("plain text"), Message::new("2")])
        .await
        .await?;

    let mut consumer = it.consumer().await?;
    expect(&mut consumer, [0]).await?;
    let error = fails(ErrorKind::BadMessage, next(&mut consumer).await);
    let bad = error.detail::<BadMessage>().expect("the message itself");
    assert_eq!((bad.offsets.clone(), &bad.bytes[..]), (1..2, &b"plain text"[..]));
    expect(&mut consumer, [2]).await
}

async fn a_detached_delivery_outlives_its_client(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    it.publish(0..3).await?;
    let kept = next(&mut it.consumer().start(Offset::At(1)).await?).await?.detach();
    it.client.close().await?;
    assert_eq!((kept.offset(), kept.body(), kept.stream()), (1, &b"1"[..], &*it.stream));
    Ok(())
}

async fn more_than_256_producers_and_consumers_share_connections(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    let (mut producers, mut consumers) = (Vec::new(), Vec::new());
    for _ in 0..260 {
        producers.push(it.producer().await?);
        consumers.push(it.consumer().await?);
    }
    // One for requests, two for producers and two for consumers.
    assert_eq!(it.client.statistics().connections, 5);

    for number in [0, 255, 256, 259] {
        send(&producers[number as usize], [number]).await?;
        producers[number as usize].flush().await?;
    }
    for consumer in &mut consumers {
        expect(consumer, [0, 255, 256, 259]).await?;
    }
    Ok(())
}
