//! Deliveries and their settlement.

use std::time::Duration;

use tickmq_core::ErrorKind::*;
use tickmq_core::amqp::{Message, Offset, Requeue, Settlement, Table};
use tickmq_suite::{Flow, Outcome, Runtime, scenarios, unique};

use crate::brokers::Broker;
use crate::fixtures::*;

scenarios!([model, rabbitmq]:
    only_acknowledged_messages_leave_the_queue,
    the_prefetch_bounds_unsettled_deliveries,
    a_refused_message_is_requeued_or_dropped,
    unsettled_messages_are_redelivered_on_request,
    a_cancelled_consumer_ends_after_what_was_on_its_way,
    a_dropped_consumer_requeues_what_it_had_not_handed_out,
    consumers_can_be_exclusive_single_or_preferred,
    a_stream_queue_is_read_from_any_offset,
    a_deleted_queue_is_reported_to_its_consumer_and_its_producer,
    a_delivery_over_the_limit_ends_its_consumer_and_is_kept,
    headers_nest_as_deep_as_configured_and_hide_no_offset,
);
scenarios!([model, rabbitmq] on [blocking]:
    bytes_that_come_one_at_a_time_mean_the_same,
    headers_over_the_limit_end_their_consumer_and_no_other,
    a_slow_handler_costs_no_heartbeat,
);

async fn only_acknowledged_messages_leave_the_queue(rt: Runtime, broker: Broker) -> Outcome {
    let client = broker.connect(rt).await?;
    let queue = queue_with(&client, &["1", "2", "3", "4", "5", "6"]).await?;
    let mut consumer = client.consumer(&queue).await?;
    let mut deliveries = Vec::new();
    while deliveries.len() < 6 {
        deliveries.extend(consumer.next_many(6).await);
    }
    let kept = deliveries.remove(2)?;
    drop(deliveries.remove(3));
    for delivery in deliveries.into_iter().rev() {
        assert_eq!(delivery?.ack(), Settlement::Accepted);
    }
    consumer.close().await?;
    assert_eq!(kept.ack(), Settlement::Stale);

    let mut consumer = client.consumer(&queue).await?;
    assert!(next(&mut consumer).await?.is_redelivered());
    assert_eq!(receive(&mut consumer, 1).await?, ["5"]);
    client.close().await?;
    assert!(consumer.next().await.is_none());
    let client = broker.connect(rt).await?;
    until_it_holds(rt, &client, &queue, 1).await;
    assert_eq!(drain(&client, &queue).await?, ["3"]);
    Ok(())
}

async fn the_prefetch_bounds_unsettled_deliveries(rt: Runtime, broker: Broker) -> Outcome {
    let client = broker.connect(rt).await?;
    let queue = queue_with(&client, &["body"; 300]).await?;
    let mut narrow = client.consumer(&queue).prefetch(1).await?;
    let first = next(&mut narrow).await?;
    assert_quiet(&mut narrow).await;
    first.ack();
    let _second = next(&mut narrow).await?;

    let _usual = client.consumer(&queue).await?;
    until_it_holds(rt, &client, &queue, 300 - 2 - 256).await;
    Ok(client.close().await?)
}

async fn a_refused_message_is_requeued_or_dropped(rt: Runtime, broker: Broker) -> Outcome {
    let client = broker.connect(rt).await?;
    let queue = queue_with(&client, &["nacked", "rejected", "dropped", "acked"]).await?;
    let mut consumer = client.consumer(&queue).await?;
    let mut take = async || next(&mut consumer).await;
    let (nacked, rejected, dropped, acked) =
        (take().await?, take().await?, take().await?, take().await?);
    acked.ack();
    nacked.nack(Requeue::Yes);
    rejected.reject(Requeue::Yes);
    dropped.nack(Requeue::No);
    assert_eq!(receive(&mut consumer, 2).await?, ["nacked", "rejected"]);
    consumer.close().await?;
    assert_eq!(client.inspect_queue(&queue).await?.messages, 0);
    Ok(client.close().await?)
}

async fn unsettled_messages_are_redelivered_on_request(rt: Runtime, broker: Broker) -> Outcome {
    let client = broker.connect(rt).await?;
    let mut consumer = client.consumer(queue_with(&client, &["1", "2", "3"]).await?).await?;
    receive(&mut consumer, 1).await?;
    let held = next(&mut consumer).await?;
    consumer.redeliver().await?;
    assert_eq!(held.ack(), Settlement::Stale);
    let mut again = receive(&mut consumer, 2).await?;
    again.sort();
    assert_eq!(again, ["2", "3"]);
    assert_quiet(&mut consumer).await;
    Ok(client.close().await?)
}

async fn a_cancelled_consumer_ends_after_what_was_on_its_way(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let client = broker.connect(rt).await?;
    let queue = queue_with(&client, &["1", "2", "3"]).await?;
    let mut consumer = client.consumer(&queue).tag("mine").prefetch(2).await?;
    until_it_holds(rt, &client, &queue, 1).await;
    consumer.cancel();
    let (first, second) = (next(&mut consumer).await?, next(&mut consumer).await?);
    assert!(consumer.next().await.is_none());
    assert_eq!([first.ack(), second.ack()], [Settlement::Accepted; 2]);
    consumer.close().await?;
    assert_eq!(drain(&client, &queue).await?, ["3"]);
    Ok(client.close().await?)
}

async fn a_dropped_consumer_requeues_what_it_had_not_handed_out(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let client = broker.connect(rt).await?;
    let queue = queue_with(&client, &["in hand", "2", "3"]).await?;
    let in_hand = next(&mut client.consumer(&queue).await?).await?;
    until_it_holds(rt, &client, &queue, 2).await;
    assert_eq!(in_hand.ack(), Settlement::Accepted);
    client.close().await?;
    assert_eq!(drain(&broker.connect(rt).await?, &queue).await?, ["2", "3"]);
    Ok(())
}

async fn consumers_can_be_exclusive_single_or_preferred(rt: Runtime, broker: Broker) -> Outcome {
    let client = broker.connect(rt).await?;
    let queue = queue_with(&client, &[]).await?;
    let only = client.consumer(&queue).exclusive().await?;
    fails(client.consumer(&queue).await, Conflict, "exclusive use");
    only.close().await?;

    let _spare = client.consumer(&queue).await?;
    let mut preferred = client.consumer(&queue).priority(5).await?;
    send_all(&client, &queue, &["1", "2"]).await?;
    assert_eq!(receive(&mut preferred, 2).await?, ["1", "2"]);

    let queue = client.declare_queue(unique("single")).single_active_consumer().await?.name;
    let (mut active, mut standby) =
        (client.consumer(&queue).await?, client.consumer(&queue).await?);
    send_all(&client, &queue, &["1", "2", "3"]).await?;
    assert_eq!(receive(&mut active, 2).await?, ["1", "2"]);
    active.close().await?;
    assert_eq!(receive(&mut standby, 1).await?, ["3"]);
    Ok(client.close().await?)
}

async fn a_stream_queue_is_read_from_any_offset(rt: Runtime, broker: Broker) -> Outcome {
    let client = broker.connect(rt).await?;
    let stream = client.declare_queue(unique("stream")).stream().max_age(Duration::from_hours(1));
    let stream =
        stream.max_segment_bytes(1 << 20).filter_bytes(32).initial_cluster_size(1).await?.name;
    send_all(&client, &stream, &["0", "1"]).await?;
    send_all(&client, &stream, &["2"]).await?;
    let hour = Duration::from_hours(1);
    for (start, first) in [
        (Offset::First, 0),
        (Offset::At(1), 1),
        (Offset::Last, 2),
        (Offset::Timestamp(1000), 0),
        (Offset::Age(hour), 0),
    ] {
        let delivery = next(&mut client.consumer(&stream).start(start).await?).await?;
        assert_eq!((text(&delivery), delivery.stream_offset()), (first.to_string(), Some(first)));
    }
    let mut latest =
        client.consumer(&stream).start(Offset::Next).filter(["eu"]).match_unfiltered().await?;
    send_all(&client, &stream, &["3"]).await?;
    assert_eq!(receive(&mut latest, 1).await?, ["3"]);
    fails(client.get(&stream).await, Unsupported, "only by a consumer");
    Ok(client.close().await?)
}

async fn a_deleted_queue_is_reported_to_its_consumer_and_its_producer(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let client = broker.connect(rt).await?;
    let queue = queue_with(&client, &[]).await?;
    let (producer, mut consumer) = (client.producer(&queue).await?, client.consumer(&queue).await?);
    broker.connect(rt).await?.delete_queue(&queue).await?;
    fails(consumer.next().await.unwrap(), NotFound, "the queue was deleted");
    assert!(consumer.next().await.is_none());
    fails(producer.send("late").await?.await, Unroutable, "has been deleted");
    fails(client.inspect_queue(&queue).await, NotFound, &queue);
    Ok(client.close().await?)
}

async fn a_delivery_over_the_limit_ends_its_consumer_and_is_kept(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let (sender, client) =
        (broker.connect(rt).await?, rt.connect(broker.config().max_message_bytes(10)).await?);
    let queue = queue_with(&sender, &[]).await?;
    let mut consumer = client.consumer(&queue).await?;
    send_all(&sender, &queue, &["eleven bytes"]).await?;
    fails(consumer.next().await.unwrap(), TooLarge, "max_message_bytes");
    until_it_holds(rt, &client, &queue, 1).await;
    fails(client.get(&queue).await, TooLarge, "max_message_bytes");
    fails(
        client.producer(&queue).await?.send("eleven bytes").await,
        TooLarge,
        "max_message_bytes (10)",
    );
    Ok(client.close().await?)
}

async fn bytes_that_come_one_at_a_time_mean_the_same(rt: Runtime, broker: Broker) -> Outcome {
    let (proxy, config) = broker.behind_proxy();
    proxy.trickle(Flow::ToClient);
    let client = rt.connect(config).await?;
    let mut consumer = client.consumer(queue_with(&client, &["one", "", "three"]).await?).await?;
    assert_eq!(receive(&mut consumer, 3).await?, ["one", "", "three"]);
    Ok(client.close().await?)
}

async fn a_slow_handler_costs_no_heartbeat(rt: Runtime, broker: Broker) -> Outcome {
    let client = rt.connect(broker.config().heartbeat(Duration::from_secs(1))).await?;
    let mut consumer = client.consumer(queue_with(&client, &["slow"]).await?).await?;
    let delivery = next(&mut consumer).await?;
    std::thread::sleep(Duration::from_secs(10));
    assert_eq!((delivery.ack(), client.statistics().recoveries), (Settlement::Accepted, 0));
    Ok(client.close().await?)
}

async fn headers_nest_as_deep_as_configured_and_hide_no_offset(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let (usual, roomy) =
        (broker.connect(rt).await?, rt.connect(broker.config().max_nesting(121)).await?);
    let stream = usual.declare_queue(unique("stream")).stream().await?.name;
    let deep = (1..120).fold(Table::new(), |inner, _| Table::new().with("k", inner));
    usual.producer(&stream).await?.send(Message::new("deep").header("x-deep", deep)).await?.await?;

    let refused = next(&mut usual.consumer(&stream).start(Offset::First).await?).await?;
    fails(refused.properties(), BadMessage, "max_nesting");
    assert_eq!(refused.stream_offset(), Some(0));
    let taken = next(&mut roomy.consumer(&stream).start(Offset::First).await?).await?;
    assert!(taken.detach().properties()?.header("x-deep").is_some());
    Ok(())
}

async fn headers_over_the_limit_end_their_consumer_and_no_other(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let narrow = broker.config().frame_max(8192).max_header_bytes(10_000);
    let (sender, client) = (broker.connect(rt).await?, rt.connect(narrow).await?);
    let (queue, calm) = (queue_with(&sender, &[]).await?, queue_with(&sender, &[]).await?);
    let (mut consumer, mut other) = (client.consumer(&queue).await?, client.consumer(&calm).await?);
    let message = Message::new("").header("long", "x".repeat(20_000));
    sender.producer(&queue).await?.send(message).await?.await?;
    fails(
        consumer.next_timeout(Duration::from_secs(5)).await.unwrap(),
        TooLarge,
        "max_header_bytes",
    );
    until_it_holds(rt, &sender, &queue, 1).await;
    send_all(&sender, &calm, &["goes on"]).await?;
    assert_eq!(receive(&mut other, 1).await?, ["goes on"]);
    Ok(client.close().await?)
}

scenarios!([rabbitmq] on [tokio_current, blocking]: a_close_costs_a_quorum_queue_no_acknowledgement);

async fn a_close_costs_a_quorum_queue_no_acknowledgement(rt: Runtime, broker: Broker) -> Outcome {
    let observer = broker.connect(rt).await?;
    for closes_client in [false, true] {
        let client = broker.connect(rt).await?;
        let queue = client.declare_queue(unique("quorum")).quorum().await?.name;
        send_all(&client, &queue, &["job"; 250]).await?;
        let (mut consumer, mut held) = (client.consumer(&queue).await?, Vec::new());
        while held.len() < 250 {
            held.push(next(&mut consumer).await?);
        }
        // With the first unsettled, each ack is a frame, and the channel falls behind the queue.
        held.drain(1..).for_each(|delivery| _ = delivery.ack());
        if closes_client { client.close() } else { consumer.close() }.await?;
        rt.until(async || observer.inspect_queue(&queue).await.is_ok_and(|it| it.messages > 0))
            .await;
        assert_eq!(observer.inspect_queue(&queue).await?.messages, 1);
    }
    Ok(observer.close().await?)
}
