//! Sends and their outcomes.

use tickmq_core::ErrorKind::*;
use tickmq_core::amqp::{Array, ExchangeKind, Message, Table, Target, Value};
use tickmq_core::bytes::Bytes;
use tickmq_core::{Fate, Result};
use tickmq_suite::{Outcome, Runtime, scenarios, unique};

use crate::brokers::Broker;
use crate::fixtures::*;

scenarios!([model, rabbitmq]:
    every_property_and_header_type_arrives_as_written,
    bodies_of_every_size_arrive_whole,
    the_unroutable_sends_fail_and_no_others,
    a_message_that_closes_the_channel_fails_alone,
    a_missing_exchange_fails_its_sends_and_the_producer_stays_usable,
    each_safe_default_can_be_turned_off,
    close_straight_after_a_thousand_sends_stores_them_all,
    dropped_handles_drain_in_the_background,
    tasks_that_share_a_client_never_mix_their_frames,
);
scenarios!([model, rabbitmq] on [smol]:
    a_body_over_the_brokers_limit_fails_alone,
    a_message_that_closes_the_connection_fails_alone,
);

async fn every_property_and_header_type_arrives_as_written(rt: Runtime, broker: Broker) -> Outcome {
    let client = broker.connect(rt).await?;
    let queue = client.temporary_queue().await?.name;
    let exchange = unique("exchange");
    client.declare_exchange(&exchange, ExchangeKind::Fanout).await?;
    client.bind_queue(&queue, &exchange).await?;
    let message = Message::new("{}").routing_key(b"\xffkey").properties(every_property());
    client.producer(Target::exchange(&exchange)).await?.send(message).await?.await?;

    let delivery = next(&mut client.consumer(&queue).await?).await?.detach();
    assert_eq!(delivery.properties()?, every_property());
    assert_eq!(
        (delivery.exchange(), delivery.routing_key()),
        (exchange.as_str().into(), b"\xffkey".into())
    );
    assert_eq!((delivery.body_bytes(), delivery.is_redelivered()), ("{}".into(), false));
    Ok(client.close().await?)
}

async fn bodies_of_every_size_arrive_whole(rt: Runtime, broker: Broker) -> Outcome {
    let (wide, narrow) =
        (broker.connect(rt).await?, rt.connect(broker.config().frame_max(8192)).await?);
    let queue = queue_with(&wide, &[]).await?;
    let (producer, mut consumer) = (narrow.producer(&queue).await?, narrow.consumer(&queue).await?);
    for size in [0, 1, 4096, 8183, 8184, 8185, 2 * 8184, 300_000] {
        let body: Bytes = (0..size).map(|at| (at % 251) as u8).collect();
        producer.send_batch([Message::new(&body[..]), Message::new(body.clone())]).await.await?;
        for _ in 0..2 {
            assert!(next(&mut consumer).await?.body() == body, "{size} bytes");
        }
    }
    // RabbitMQ passes on a header that is larger than the receiver's frames.
    let long = "x".repeat(20_000);
    wide.producer(&queue).await?.send(Message::new("").header("long", &long)).await?.await?;
    let delivery = next(&mut consumer).await?;
    assert!(delivery.properties()?.headers.unwrap().get("long") == Some(Value::from(&long)));
    Ok(())
}

async fn the_unroutable_sends_fail_and_no_others(rt: Runtime, broker: Broker) -> Outcome {
    let client = broker.connect(rt).await?;
    let (exchange, queue) = (unique("exchange"), queue_with(&client, &[]).await?);
    client.declare_exchange(&exchange, ExchangeKind::Headers).await?;
    client.bind_queue(&queue, &exchange).argument("wanted", true).await?;
    let producer = client.producer(Target::exchange(&exchange)).await?;

    // Only a header tells these apart, and transient ones overtake the confirms of the others.
    let is_wanted = |number: usize| !number.is_multiple_of(3) && !number.is_multiple_of(7);
    let message = |number| {
        Message::new("same").header("wanted", is_wanted(number)).persistent(number % 5 > 0)
    };
    for (number, confirm) in
        producer.send_batch((0..500).map(message)).await.into_iter().enumerate()
    {
        match confirm.await {
            Ok(()) => assert!(is_wanted(number), "{number} was confirmed"),
            Err(error) => assert_eq!(
                (is_wanted(number), error.kind(), error.fate()),
                (false, Unroutable, Some(Fate::Rejected))
            ),
        }
    }

    let nowhere = client.producer(unique("nowhere")).await?;
    // The broker edits a message before it returns it, which must not hide whose it is.
    let keys = || Array::from_iter(["also-nowhere"]);
    let death = Table::new().with("reason", "expired").with("queue", "q").with("count", 1i64);
    let edited = Message::new("edited")
        .properties(every_property())
        .header("x-death", Array::from_iter([death]))
        .header("CC", keys())
        .header("BCC", keys())
        .header("unsorted", Table::new().with("z", 1).with("a", 2));
    fails(nowhere.send(edited).await?.await, Unroutable, "never declared");
    nowhere.send("unseen").await?;
    nowhere.send("unseen").await?;
    assert_eq!(fails(nowhere.flush().await, Unroutable, "never declared").failed_sends(), 2);
    Ok(client.close().await?)
}

/// Sends `poison` between two good messages, and gives its outcome.
async fn send_between_others(
    rt: Runtime,
    broker: &Broker,
    is_stream: bool,
    poison: Message<'_>,
) -> Outcome<Result<()>> {
    let client = broker.connect(rt).await?;
    let declare = client.declare_queue(unique("queue"));
    let queue = if is_stream { declare.stream() } else { declare }.await?.name;
    let mut consumer = client.consumer(&queue).await?;
    let producer = client.producer(&queue).await?;
    let mut confirms =
        producer.send_batch(["before".into(), poison, "after".into()]).await.into_iter();
    let [before, poison, after] = [(); 3].map(|()| confirms.next().unwrap());
    before.await?;
    after.await?;
    producer.send("later").await?.await?;

    let mut bodies = Vec::new();
    while bodies.last().is_none_or(|last| last != "later") {
        bodies.extend(receive(&mut consumer, 1).await?);
    }
    bodies.dedup();
    assert_eq!(bodies, ["before", "after", "later"]);
    Ok(poison.await)
}

async fn a_message_that_closes_the_channel_fails_alone(rt: Runtime, broker: Broker) -> Outcome {
    let outcome =
        send_between_others(rt, &broker, false, Message::new("forged").user_id("admin")).await?;
    assert_eq!(fails(outcome, Rejected, "user_id").fate(), Some(Fate::Rejected));
    Ok(())
}

async fn a_body_over_the_brokers_limit_fails_alone(rt: Runtime, broker: Broker) -> Outcome {
    let limit = if broker.is_rabbitmq_3() { 128 << 20 } else { 16 << 20 };
    let outcome = send_between_others(rt, &broker, false, vec![0; limit + 1].into()).await?;
    assert_eq!(fails(outcome, TooLarge, &limit.to_string()).fate(), Some(Fate::Rejected));
    Ok(())
}

async fn a_message_that_closes_the_connection_fails_alone(rt: Runtime, broker: Broker) -> Outcome {
    let decimal = Message::new("price").header("price", Value::Decimal { scale: 2, value: 950 });
    fails(send_between_others(rt, &broker, true, decimal).await?, Rejected, "541");
    Ok(())
}

async fn a_missing_exchange_fails_its_sends_and_the_producer_stays_usable(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let client = broker.connect(rt).await?;
    let (exchange, queue) = (unique("exchange"), queue_with(&client, &[]).await?);
    let producer = client.producer(Target::exchange(&exchange)).await?;
    assert_eq!(
        fails(producer.send("lone").await?.await, NotFound, &exchange).fate(),
        Some(Fate::Rejected)
    );
    assert_eq!(
        fails(producer.send_batch(["lost"; 50]).await.await, NotFound, &exchange).failed_sends(),
        50
    );

    client.declare_exchange(&exchange, ExchangeKind::Fanout).await?;
    client.bind_queue(&queue, &exchange).await?;
    producer.send("found").await?.await?;
    assert_eq!(drain(&client, &queue).await?, ["found"]);
    Ok(client.close().await?)
}

async fn each_safe_default_can_be_turned_off(rt: Runtime, broker: Broker) -> Outcome {
    let client = broker.connect(rt).await?;
    let queue = client.declare_queue(unique("queue")).durable(false).exclusive(true).await?.name;
    let mut consumer = client.consumer(&queue).no_ack().prefetch(0).await?;
    client.producer(&queue).await?.send("safe").await?.await?;
    assert_eq!(next(&mut consumer).await?.properties()?.delivery_mode, Some(2));

    let hasty = client.producer(&queue).confirms(false).persistent(false).await?;
    hasty.send("hasty").await?.await?;
    let delivery = next(&mut consumer).await?;
    assert_eq!(delivery.properties()?.delivery_mode, None);
    assert_eq!(delivery.ack(), tickmq_core::amqp::Settlement::NotNeeded);
    consumer.close().await?;
    assert_eq!(client.inspect_queue(&queue).await?.messages, 0);

    client.producer("nowhere").mandatory(false).await?.send("dropped").await?.await?;
    Ok(client.close().await?)
}

async fn close_straight_after_a_thousand_sends_stores_them_all(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let client = broker.connect(rt).await?;
    let queue = queue_with(&client, &[]).await?;
    let producer = client.producer(&queue).await?;
    for number in 0..1000 {
        producer.send(number.to_string()).await?;
    }
    client.close().await?;
    fails(producer.send("late").await, Closed, "client is closed");
    fails(client.inspect_queue(&queue).await, Closed, "client is closed");
    assert_eq!(broker.connect(rt).await?.inspect_queue(&queue).await?.messages, 1000);
    Ok(())
}

async fn dropped_handles_drain_in_the_background(rt: Runtime, broker: Broker) -> Outcome {
    let (client, watcher) = (broker.connect(rt).await?, broker.connect(rt).await?);
    let queue = queue_with(&client, &[]).await?;
    let confirms = client.producer(&queue).await?.send_batch(["body"; 100]).await;
    drop(client);
    confirms.await?;
    assert_eq!(watcher.inspect_queue(&queue).await?.messages, 100);
    Ok(())
}

async fn tasks_that_share_a_client_never_mix_their_frames(rt: Runtime, broker: Broker) -> Outcome {
    let client = rt.connect(broker.config().frame_max(8192)).await?;
    let queue = queue_with(&client, &[]).await?;
    let (producer, mut consumer) = (client.producer(&queue).await?, client.consumer(&queue).await?);
    let tasks = b"abcd".map(|letter| {
        let (client, producer, queue) = (client.clone(), producer.clone(), queue.clone());
        rt.spawn(async move {
            for _ in 0..10 {
                producer.send(vec![letter; 20_000]).await?;
                assert_eq!(client.declare_queue(&queue).await?.name, queue);
            }
            producer.flush().await
        })
    });
    for task in tasks {
        task.await?;
    }
    for body in receive(&mut consumer, 40).await? {
        assert!(body == body[..1].repeat(20_000));
    }
    Ok(client.close().await?)
}
