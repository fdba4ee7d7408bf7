//! Exchanges, queues and bindings.

use std::time::Duration;

use tickmq_core::ErrorKind::{self, *};
use tickmq_core::amqp::{
    Array, BrokerError, ExchangeKind, LeaderLocator, Message, Overflow, Requeue, Target, Value,
};
use tickmq_core::{Fate, Result};
use tickmq_suite::{Outcome, Runtime, scenarios, unique};

use crate::brokers::Broker;
use crate::fixtures::*;

scenarios!([model, rabbitmq]:
    each_kind_of_exchange_routes_by_its_rule,
    exchanges_feed_exchanges_until_unbound,
    queues_are_inspected_purged_and_deleted,
    queue_arguments_take_effect,
    a_refusal_is_typed_and_the_connection_lives,
    what_rabbitmq_answers_with_a_hang_up_disturbs_no_consumer,
);

scenarios!([rabbitmq] on [smol]:
    no_bad_argument_costs_the_connection,
    the_broker_knows_the_arguments_whose_effect_is_hard_to_see,
);

/// It compares only the arguments that it knows, when a queue is declared again.
async fn the_broker_knows_the_arguments_whose_effect_is_hard_to_see(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let client = broker.connect(rt).await?;
    let quorum = |name: &str| {
        let queue = client.declare_queue(name).quorum().consumer_timeout(Duration::from_secs(90));
        queue.dead_letter_exchange("").overflow(Overflow::RejectPublish)
    };
    let name = quorum(&unique("queue")).await?.name;
    fails(quorum(&name).dead_letter_at_least_once().await, Conflict, "x-dead-letter-strategy");
    fails(
        quorum(&name).leader_locator(LeaderLocator::Balanced).await,
        Conflict,
        "x-queue-leader-locator",
    );
    let listed = broker.node().ctl(&["list_queues", "name", "arguments"]);
    assert!(
        listed.lines().any(|it| it.contains(&name) && it.contains(r#""x-consumer-timeout",90000"#))
    );

    let (exchange, queue) = (unique("exchange"), client.temporary_queue().await?.name);
    client.declare_exchange(&exchange, ExchangeKind::Headers).await?;
    client.bind_queue(&queue, &exchange).argument("a", 1).argument("b", 2).match_any().await?;
    let producer = client.producer(Target::exchange(&exchange)).await?;
    producer.send(Message::new("one of two").header("b", 2)).await?.await?;
    assert_eq!(
        (producer.target(), drain(&client, &queue).await?),
        (&*exchange, vec!["one of two".to_owned()])
    );
    Ok(client.close().await?)
}

async fn no_bad_argument_costs_the_connection(rt: Runtime, broker: Broker) -> Outcome {
    let client = broker.connect(rt).await?;
    let (queue, stream) =
        (queue_with(&client, &[]).await?, client.declare_queue(unique("s")).stream().await?.name);
    let long = "é".repeat(200);
    let values = [
        Value::Void,
        (-1).into(),
        "odd".into(),
        long.as_str().into(),
        Array::from_iter([1]).into(),
    ];
    let mut lost = Vec::new();
    let mut note = |what: &str, value: &Value<'_>, error: Option<tickmq_core::Error>| {
        if client.statistics().recoveries > lost.len() as u64 {
            lost.push(format!("{what} = {:.30}: {error:?}", format!("{value:?}")));
        }
    };
    for value in &values {
        for name in [
            "x-queue-type",
            "x-overflow",
            "x-expires",
            "x-max-priority",
            "x-dead-letter-exchange",
            "x-dead-letter-routing-key",
            "x-queue-leader-locator",
            "x-max-age",
            "x-single-active-consumer",
        ] {
            note(
                name,
                value,
                client.declare_queue(unique("q")).argument(name, value.clone()).await.err(),
            );
        }
        let declare = client.declare_exchange(unique("x"), ExchangeKind::Direct);
        note(
            "alternate-exchange",
            value,
            declare.argument("alternate-exchange", value.clone()).await.err(),
        );
        note(
            "x-match",
            value,
            client.bind_queue(&queue, "amq.headers").argument("x-match", value.clone()).await.err(),
        );
        for (source, name) in [
            (&queue, "x-priority"),
            (&stream, "x-stream-offset"),
            (&stream, "x-stream-filter"),
            (&stream, "x-stream-match-unfiltered"),
        ] {
            note(name, value, client.consumer(source).argument(name, value.clone()).await.err());
        }
        let kind = ExchangeKind::Plugin(format!("{:.120}", value.as_str().unwrap_or_default()));
        note("the kind", value, client.declare_exchange(unique("x"), kind).await.err());
    }
    assert!(lost.is_empty(), "{lost:#?}");
    Ok(client.close().await?)
}

async fn each_kind_of_exchange_routes_by_its_rule(rt: Runtime, broker: Broker) -> Outcome {
    let client = broker.connect(rt).await?;
    let keys = ["a", "a.b", "a.b.c", "*"];
    for (kind, pattern, expected) in [
        (ExchangeKind::Direct, "*", &keys[3..]),
        (ExchangeKind::Fanout, "ignored", &keys[..]),
        (ExchangeKind::Topic, "a.*", &keys[1..2]),
        (ExchangeKind::Topic, "a.#", &keys[..3]),
        (ExchangeKind::Headers, "ignored", &keys[2..3]),
    ] {
        let (exchange, queue) = (unique("exchange"), client.temporary_queue().await?.name);
        client.declare_exchange(&exchange, kind).auto_delete(true).await?;
        client.bind_queue(&queue, &exchange).routing_key(pattern).argument("length", 5u8).await?;
        let producer = client.producer(Target::exchange(&exchange)).mandatory(false).await?;
        producer
            .send_batch(keys.map(|key| keyed(key).header("length", key.len() as i64)))
            .await
            .await?;
        assert_eq!(drain(&client, &queue).await?, expected, "{pattern}");
    }
    Ok(client.close().await?)
}

async fn exchanges_feed_exchanges_until_unbound(rt: Runtime, broker: Broker) -> Outcome {
    let client = broker.connect(rt).await?;
    let [front, back, spare] = ["front", "back", "spare"].map(unique);
    let [routed, unrouted] =
        [client.temporary_queue().await?.name, client.temporary_queue().await?.name];
    client.declare_exchange(&spare, ExchangeKind::Fanout).await?;
    client.declare_exchange(&front, ExchangeKind::Direct).alternate_exchange(&spare).await?;
    client.declare_exchange(&back, ExchangeKind::Fanout).internal(true).await?;
    client.bind_exchange(&back, &front).routing_key("k").await?;
    client.bind_queue(&routed, &back).await?;
    client.bind_queue(&unrouted, &spare).await?;

    let producer = client.producer(Target::exchange(&front)).await?;
    let copied = keyed("copied").header("CC", Array::from_iter(["k"]));
    producer.send_batch([keyed("k"), keyed("other"), copied]).await.await?;
    fails(client.delete_exchange(&front).if_unused().await, Rejected, "in use");
    client.unbind_exchange(&back, &front).routing_key("k").await?;
    producer.send(keyed("k")).await?.await?;
    assert_eq!(drain(&client, &routed).await?, ["k", "copied"]);
    assert_eq!(drain(&client, &unrouted).await?, ["other", "k"]);

    client.unbind_queue(&unrouted, &spare).await?;
    fails(producer.send(keyed("k")).await?.await, Unroutable, &front);
    client.check_exchange(&front).await?;
    client.delete_exchange(&front).await?;
    fails(client.check_exchange(&front).await, NotFound, &front);
    Ok(client.close().await?)
}

async fn queues_are_inspected_purged_and_deleted(rt: Runtime, broker: Broker) -> Outcome {
    let client = broker.connect(rt).await?;
    let queue = queue_with(&client, &["one", "two"]).await?;
    assert_eq!(client.inspect_queue(&queue).await?.messages, 2);
    fails(client.delete_queue(&queue).if_empty().await, Rejected, "not empty");
    assert_eq!(client.purge_queue(&queue).await?, 2);

    let consumer = client.consumer(&queue).await?;
    assert_eq!(client.declare_queue(&queue).await?.consumers, 1);
    fails(client.delete_queue(&queue).if_unused().await, Rejected, "in use");
    consumer.close().await?;
    send_all(&client, &queue, &["three"]).await?;
    assert_eq!(client.delete_queue(&queue).await?, 1);
    assert_eq!(client.delete_queue(&queue).await?, 0);
    Ok(client.close().await?)
}

async fn queue_arguments_take_effect(rt: Runtime, broker: Broker) -> Outcome {
    let client = broker.connect(rt).await?;
    let graveyard = queue_with(&client, &[]).await?;
    let mut dead = client.consumer(&graveyard).await?;
    let new_queue = || {
        client
            .declare_queue(unique("queue"))
            .dead_letter_exchange("")
            .dead_letter_routing_key(&graveyard)
    };
    let mut assert_died = async |body: &str, reason: &str| -> Outcome {
        let delivery = next(&mut dead).await?;
        let headers = delivery.properties()?.headers.unwrap_or_default();
        assert_eq!(
            (&*text(&delivery), headers.get("x-first-death-reason")),
            (body, Some(reason.into()))
        );
        Ok(())
    };

    let brief = new_queue().message_ttl(Duration::from_millis(1)).await?.name;
    send_all(&client, &brief, &["old"]).await?;
    assert_died("old", "expired").await?;

    let short = new_queue().classic().max_length(1).await?.name;
    send_all(&client, &short, &["pushed out", "refused"]).await?;
    assert_died("pushed out", "maxlen").await?;
    client.get(&short).await?.unwrap().reject(Requeue::No);
    assert_died("refused", "rejected").await?;

    let quorum = new_queue().quorum().delivery_limit(Some(1)).await?.name;
    send_all(&client, &quorum, &["poison"]).await?;
    let mut consumer = client.consumer(&quorum).await?;
    next(&mut consumer).await?.reject(Requeue::Yes);
    next(&mut consumer).await?.reject(Requeue::Yes);
    assert_died("poison", "delivery_limit").await?;

    let full = new_queue()
        .max_length_bytes(4)
        .overflow(Overflow::RejectPublish)
        .max_priority(3)
        .await?
        .name;
    let producer = client.producer(&full).await?;
    producer.send_batch([Message::new("lo"), Message::new("hi").priority(3)]).await.await?;
    assert_eq!(
        fails(producer.send("no").await?.await, Rejected, "full").fate(),
        Some(Fate::Rejected)
    );
    assert_eq!(drain(&client, &full).await?, ["hi", "lo"]);
    Ok(client.close().await?)
}

async fn a_refusal_is_typed_and_the_connection_lives(rt: Runtime, broker: Broker) -> Outcome {
    let (client, other) = (broker.connect(rt).await?, broker.connect(rt).await?);
    let (queue, theirs) =
        (queue_with(&client, &["kept"]).await?, other.temporary_queue().await?.name);
    let held = client.get(&queue).await?.unwrap();
    let declare = |name: &str| client.declare_queue(name);
    let refusals: [(Result<()>, ErrorKind, &str); 15] = [
        (declare(&"n".repeat(256)).await.map(drop), InvalidInput, "255 bytes"),
        (declare("two\nlines").await.map(drop), InvalidInput, "line break"),
        (declare("amq.mine").await.map(drop), AccessRefused, "amq.mine"),
        (declare(&queue).max_length(1).await.map(drop), Conflict, "inequivalent"),
        (declare("q").argument("x-message-ttl", "soon").await.map(drop), Rejected, "x-message-ttl"),
        (declare("q").argument("ratio", f64::NAN).await.map(drop), InvalidInput, "NaN"),
        (declare("q").argument("big", "x".repeat(200_000)).await.map(drop), TooLarge, "131072"),
        (client.purge_queue("").await.map(drop), InvalidInput, "empty"),
        (client.inspect_queue(&theirs).await.map(drop), Conflict, "exclusive"),
        (client.bind_queue(&queue, "nowhere").await, NotFound, "nowhere"),
        (
            client.bind_queue(&queue, "amq.direct").routing_key("k".repeat(256)).await,
            InvalidInput,
            "routing key",
        ),
        (client.declare_exchange("x", ExchangeKind::Plugin("odd".into())).await, Rejected, "odd"),
        (client.consumer("nowhere").await.map(drop), NotFound, "nowhere"),
        (
            client.consumer(&queue).argument("x-stream-offset", "soon").await.map(drop),
            InvalidInput,
            "first, last",
        ),
        (client.get("nowhere").await.map(drop), NotFound, "nowhere"),
    ];
    for (result, kind, words) in refusals {
        fails(result, kind, words);
    }
    let missing = client.inspect_queue("nowhere").await.unwrap_err();
    assert_eq!(missing.detail::<BrokerError>().map(|said| said.code), Some(BrokerError::NOT_FOUND));
    assert_eq!(missing.endpoint().map(|it| it.port()), Some(broker.port()));

    let producer = client.producer(&queue).await?;
    let message = || Message::new("refused");
    for (message, kind, words) in [
        (message().header("big", "x".repeat(200_000)), TooLarge, "headers"),
        (message().header("n".repeat(256), 1), InvalidInput, "255 bytes"),
        (message().header("CC", Value::from("one key")), InvalidInput, "arrays"),
        (message().message_id("i".repeat(256)), InvalidInput, "message id"),
        (message().routing_key("k".repeat(256)), InvalidInput, "routing key"),
    ] {
        assert_eq!(fails(producer.send(message).await, kind, words).fate(), Some(Fate::NotSent));
    }
    producer.send("fine").await?.await?;
    held.ack();
    assert_eq!(drain(&client, &queue).await?, ["fine"]);
    assert_eq!(client.statistics().recoveries, 0);
    Ok(client.close().await?)
}

async fn what_rabbitmq_answers_with_a_hang_up_disturbs_no_consumer(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let (client, other) = (broker.connect(rt).await?, broker.connect(rt).await?);
    let quorum = other.declare_queue(unique("quorum")).quorum().await?.name;
    let stream = other.declare_queue(unique("stream")).stream().await?.name;
    let mut consumer = client.consumer(queue_with(&client, &["held"]).await?).await?;
    let held = next(&mut consumer).await?;

    fails(client.delete_queue(&quorum).if_empty().await, Unsupported, "if-empty");
    fails(client.purge_queue(&stream).await, Unsupported, "purge");
    fails(client.get(&stream).await, Unsupported, "basic.get");
    fails(client.consumer(&stream).no_ack().await, Unsupported, "acknowledgement");
    client.inspect_queue("é".repeat(127)).await.unwrap_err();
    client.consumer("é".repeat(127)).await.unwrap_err();

    assert_eq!(held.ack(), tickmq_core::amqp::Settlement::Accepted);
    assert_eq!(client.statistics().recoveries, 0);
    Ok(client.close().await?)
}
