//! Lost connections, with the broker alive.

use std::assert_matches;
use std::time::Duration;

use tickmq_core::ErrorKind::*;
use tickmq_core::amqp::{ExchangeKind, Message, Offset, Settlement, Target};
use tickmq_core::{Fate, State, Subject};
use tickmq_suite::{Flow, Outcome, Runtime, scenarios, unique};

use crate::brokers::Broker;
use crate::fixtures::*;

scenarios!([model, rabbitmq]:
    a_stale_acknowledgement_settles_nothing,
    unconfirmed_messages_are_sent_again,
    the_whole_topology_comes_back_after_losses_in_a_row,
    what_cannot_be_restored_is_reported_and_costs_nothing_else,
    what_was_deleted_or_forgotten_stays_away,
    a_stream_consumer_resumes_with_no_gap_or_duplicate,
    a_stream_that_was_created_again_ends_its_consumer,
    offsets_copied_into_a_queue_do_not_stop_its_consumer,
    a_late_answer_reaches_no_other_request_and_is_undone,
    without_recovery_a_loss_ends_everything_with_its_cause,
);

async fn a_stale_acknowledgement_settles_nothing(rt: Runtime, broker: Broker) -> Outcome {
    let (proxy, config) = broker.behind_proxy();
    let client = rt.connect(config).await?;
    let queue = queue_with(&client, &["consumed", "got"]).await?;
    let mut consumer = client.consumer(&queue).prefetch(1).await?;
    let (consumed, got) = (next(&mut consumer).await?, client.get(&queue).await?.unwrap());
    proxy.cut();

    // The new deliveries have the same tags as the old ones.
    let _again = next(&mut consumer).await?;
    until_it_holds(rt, &client, &queue, 1).await;
    let _got_again = client.get(&queue).await?.unwrap();
    assert_eq!([consumed.ack(), got.ack()], [Settlement::Stale; 2]);
    client.close().await?;
    until_it_holds(rt, &broker.connect(rt).await?, &queue, 2).await;
    Ok(())
}

async fn unconfirmed_messages_are_sent_again(rt: Runtime, broker: Broker) -> Outcome {
    let (proxy, config) = broker.behind_proxy();
    let client = rt.connect(config).await?;
    let queue = queue_with(&client, &[]).await?;
    let producer = client.producer(&queue).await?;
    proxy.hold(Flow::ToBroker);
    let held_up = producer.send("held up").await?;
    rt.sleep(QUIET).await;
    proxy.refuse();
    proxy.cut();
    let in_the_dark = producer.send("in the dark").await?;
    proxy.heal();
    held_up.await?;
    in_the_dark.await?;
    assert_eq!(drain(&client, &queue).await?, ["held up", "in the dark"]);
    assert!(client.statistics().resent >= 1);
    Ok(client.close().await?)
}

async fn the_whole_topology_comes_back_after_losses_in_a_row(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let (proxy, config) = broker.behind_proxy();
    let (client, other) = (rt.connect(config).await?, broker.connect(rt).await?);
    let [front, back, named] = ["front", "back", "named"].map(unique);
    for exchange in [&front, &back] {
        client.declare_exchange(exchange, ExchangeKind::Topic).auto_delete(true).await?;
    }
    client.bind_exchange(&back, &front).routing_key("#").await?;
    let generated = client.temporary_queue().await?.name;
    client.declare_queue(&named).auto_delete(true).await?;
    let mut consumers = Vec::new();
    for (queue, prefetch) in [(&generated, 1), (&named, 2)] {
        client.bind_queue(queue, &back).routing_key("k.*").await?;
        consumers.push((client.consumer(queue).prefetch(prefetch).await?, prefetch));
    }

    let (mut changes, mut renames) = (client.state_changes(), client.state_changes());
    for _ in 0..3 {
        proxy.cut();
        await_state(&mut changes, |who, is| {
            matches!((who, is), (Subject::Connection, State::Connected(_)))
        })
        .await;
    }
    let is_consumed =
        async |queue: &str| client.inspect_queue(queue).await.is_ok_and(|it| it.consumers == 1);
    rt.until(async || is_consumed(&generated).await && is_consumed(&named).await).await;
    let current = client.queue_name(&generated);
    assert_ne!(current, generated);
    await_state(&mut renames, |who, is| {
        *who == Subject::Resource(generated.clone())
            && matches!(is, State::Renamed(name) if *name == current)
    })
    .await;

    let producer = other.producer(Target::exchange(&front).routing_key("k.1")).await?;
    producer.send_batch(["body"; 3]).await.await?;
    for (consumer, prefetch) in &mut consumers {
        for _ in 0..*prefetch {
            next(consumer).await?;
        }
        assert_quiet(consumer).await;
    }
    client.producer(&generated).await?.send("by its first name").await?.await?;
    let transaction = client.transaction().await?;
    transaction.send(&generated, "by its first name")?;
    transaction.commit().await?;
    Ok(client.close().await?)
}

async fn what_cannot_be_restored_is_reported_and_costs_nothing_else(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let (proxy, config) = broker.behind_proxy();
    let (client, other) = (rt.connect(config).await?, broker.connect(rt).await?);
    let [changed, later] = ["a-changed", "b-later"].map(unique);
    for queue in [&changed, &later] {
        client.declare_queue(queue).await?;
        other.delete_queue(queue).await?;
    }
    other.declare_queue(&changed).max_length(1).await?;

    let mut changes = client.state_changes();
    proxy.cut();
    let state =
        await_state(&mut changes, |who, _| *who == Subject::Resource(changed.clone())).await;
    assert_matches!(&state, State::Closed(Some(error)) if error.kind() == Conflict);
    client.inspect_queue(&later).await?;
    Ok(client.close().await?)
}

async fn what_was_deleted_or_forgotten_stays_away(rt: Runtime, broker: Broker) -> Outcome {
    let (proxy, config) = broker.behind_proxy();
    let (client, other) = (rt.connect(config).await?, broker.connect(rt).await?);
    let queues = ["deleted", "forgotten", "opted-out", "auto-deleted"].map(unique);
    let ([deleted, forgotten, opted_out, auto_deleted], exchange) = (&queues, unique("exchange"));
    client.declare_queue(deleted).await?;
    client.delete_queue(deleted).await?;
    client.declare_queue(forgotten).await?;
    client.forget_queue(forgotten);
    client.declare_queue(opted_out).recover(false).await?;
    client.declare_queue(auto_deleted).auto_delete(true).await?;
    client.declare_exchange(&exchange, ExchangeKind::Fanout).auto_delete(true).await?;
    client.bind_queue(auto_deleted, &exchange).await?;
    client.consumer(auto_deleted).await?.close().await?;
    for queue in &queues {
        other.delete_queue(queue).await?;
    }

    let mut changes = client.state_changes();
    proxy.cut();
    await_state(&mut changes, |_, is| matches!(is, State::Connected(_))).await;
    for queue in &queues {
        fails(client.inspect_queue(queue).await, NotFound, queue);
    }
    fails(client.check_exchange(&exchange).await, NotFound, &exchange);
    Ok(client.close().await?)
}

async fn a_stream_consumer_resumes_with_no_gap_or_duplicate(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let (proxy, config) = broker.behind_proxy();
    let (client, other) = (rt.connect(config).await?, broker.connect(rt).await?);
    let stream = other.declare_queue(unique("stream")).stream().await?.name;
    let mut from_next = client.consumer(&stream).start(Offset::Next).await?;
    for bodies in [["0", "1"], ["2", "3"]] {
        proxy.refuse();
        proxy.cut();
        send_all(&other, &stream, &bodies).await?;
        proxy.heal();
        assert_eq!(receive(&mut from_next, 2).await?, bodies);
    }

    let mut from_first = client.consumer(&stream).start(Offset::First).prefetch(2).await?;
    assert_eq!(receive(&mut from_first, 1).await?, ["0"]);
    proxy.cut();
    send_all(&other, &stream, &["4"]).await?;
    assert_eq!(receive(&mut from_first, 4).await?, ["1", "2", "3", "4"]);

    // The message that is read again to recognise the stream must not use up the prefetch.
    let mut single = client.consumer(&stream).start(Offset::At(4)).prefetch(1).await?;
    assert_eq!(receive(&mut single, 1).await?, ["4"]);
    proxy.cut();
    send_all(&other, &stream, &["5"]).await?;
    assert_eq!(receive(&mut single, 1).await?, ["5"]);
    Ok(client.close().await?)
}

async fn a_stream_that_was_created_again_ends_its_consumer(rt: Runtime, broker: Broker) -> Outcome {
    let (proxy, config) = broker.behind_proxy();
    let (client, other) = (rt.connect(config).await?, broker.connect(rt).await?);
    let stream = other.declare_queue(unique("stream")).stream().await?.name;
    send_all(&other, &stream, &["old 0", "old 1"]).await?;
    let mut consumer = client.consumer(&stream).start(Offset::First).await?;
    receive(&mut consumer, 2).await?;
    proxy.refuse();
    proxy.cut();
    other.delete_queue(&stream).await?;
    other.declare_queue(&stream).stream().await?;
    send_all(&other, &stream, &["new 0"]).await?;
    let mut changes = client.state_changes();
    proxy.heal();
    await_state(&mut changes, |it, state| {
        matches!((it, state), (Subject::Consumer(_), State::Connected(_)))
    })
    .await;
    assert_quiet(&mut consumer).await;

    send_all(&other, &stream, &["new 1", "new 2"]).await?;
    fails(consumer.next().await.unwrap(), NotFound, "deleted and created again");
    assert!(consumer.next().await.is_none());
    Ok(client.close().await?)
}

async fn offsets_copied_into_a_queue_do_not_stop_its_consumer(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let (proxy, config) = broker.behind_proxy();
    let client = rt.connect(config).await?;
    let queue = queue_with(&client, &[]).await?;
    client
        .producer(&queue)
        .await?
        .send(Message::new("copied").header("x-stream-offset", 7i64))
        .await?
        .await?;
    let mut consumer = client.consumer(&queue).await?;
    next(&mut consumer).await?;
    proxy.cut();
    assert!(next(&mut consumer).await?.is_redelivered());
    Ok(client.close().await?)
}

async fn a_late_answer_reaches_no_other_request_and_is_undone(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let (proxy, config) = broker.behind_proxy();
    let client = rt.connect(config.request_timeout(Duration::from_secs(2))).await?;
    let (full, empty) = (queue_with(&client, &["1", "2"]).await?, queue_with(&client, &[]).await?);
    let _first = client.get(&full).await?;
    proxy.hold(Flow::ToClient);
    let (got, consumer) =
        (rt.spawn(client.get(&full)), rt.spawn(client.consumer(&empty).into_future()));
    fails(client.inspect_queue(&full).await, Timeout, &full);
    fails(got.await, Timeout, &full);
    fails(consumer.await, Timeout, "did not answer");
    proxy.heal();

    let info = client.inspect_queue(&empty).await?;
    assert_eq!((info.name, info.consumers), (empty, 0));
    until_it_holds(rt, &client, &full, 1).await;
    assert_eq!(client.statistics().recoveries, 0);
    Ok(client.close().await?)
}

async fn without_recovery_a_loss_ends_everything_with_its_cause(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let (proxy, config) = broker.behind_proxy();
    let client = rt.connect(config.recovery(false)).await?;
    let queue = queue_with(&client, &[]).await?;
    let (producer, mut consumer) = (client.producer(&queue).await?, client.consumer(&queue).await?);
    proxy.hold(Flow::ToBroker);
    let confirm = producer.send("in flight").await?;
    rt.sleep(QUIET).await;
    proxy.cut();
    assert_eq!(fails(confirm.await, ConnectionLost, &queue).fate(), Some(Fate::Unknown));
    fails(consumer.next().await.unwrap(), ConnectionLost, "connection");
    fails(producer.send("late").await, ConnectionLost, "connection");
    assert_eq!(proxy.accepted(), 2);
    Ok(())
}
