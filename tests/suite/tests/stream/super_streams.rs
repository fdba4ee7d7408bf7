//! Super streams: routing, deduplication for each partition, and groups over partitions.

use std::collections::BTreeMap;

use futures_lite::future;
use tickmq_core::ErrorKind::{Conflict, NotFound, Unroutable};
use tickmq_core::stream::{Client, Consumer, Offset, Routing};
use tickmq_suite::{Outcome, Runtime, scenarios, unique};

use crate::brokers::Broker;
use crate::fixture::{Fixture, expect_silence, fails, next, number};

scenarios!([model, rabbitmq]:
    a_super_stream_is_created_listed_and_deleted,
    keys_hash_to_the_partitions_that_the_java_client_picks,
    key_routing_follows_the_bindings,
    custom_routing_may_pick_several_partitions,
    a_named_producer_that_restarts_loses_no_new_message,
    a_group_shares_the_partitions_out_with_no_gap_and_no_duplicate,
);

async fn three_partitions(rt: Runtime, broker: &Broker) -> Outcome<(Client, String)> {
    let (client, name) = (rt.connect(broker.config()).await?, unique("super"));
    client.create_super_stream(&name, 3).await?;
    Ok((client, name))
}

/// What each partition holds.
async fn stored(client: &Client, name: &str) -> Outcome<Vec<Vec<u64>>> {
    let mut partitions = Vec::new();
    for stream in client.partitions(name).await? {
        partitions.push(Fixture { client: client.clone(), stream }.stored().await?);
    }
    Ok(partitions)
}

async fn a_super_stream_is_created_listed_and_deleted(rt: Runtime, broker: Broker) -> Outcome {
    let (client, name) = three_partitions(rt, &broker).await?;
    client.create_super_stream(&name, 3).await?;
    fails(Conflict, client.create_super_stream(&name, 5).await);
    assert_eq!(client.partitions(&name).await?, [0, 1, 2].map(|index| format!("{name}-{index}")));
    client.delete_super_stream(&name).await?;
    client.create_stream(format!("{name}-1")).await?;
    fails(Conflict, client.create_super_stream(&name, 3).await);
    fails(NotFound, client.metadata(format!("{name}-0")).await);
    fails(NotFound, client.super_producer(&name).await);
    fails(NotFound, client.super_consumer(&name).await);
    Ok(())
}

async fn keys_hash_to_the_partitions_that_the_java_client_picks(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let (client, name) = three_partitions(rt, &broker).await?;
    let producer = client.super_producer(&name).await?;
    // The hashes of the second, the third and the last are above 2^31.
    for (number, key) in (0..).zip(["hello1", "hello2", "customer-1001", "Grüße", ""]) {
        producer.send(key, number.to_string()).await?;
    }
    producer.flush().await?;
    assert_eq!(stored(&client, &name).await?, [vec![1], vec![0, 3, 4], vec![2]]);
    Ok(())
}

async fn key_routing_follows_the_bindings(rt: Runtime, broker: Broker) -> Outcome {
    let (client, name) = (rt.connect(broker.config()).await?, unique("super"));
    client.create_super_stream_with_keys(&name, ["emea", "apac"]).await?;
    assert_eq!(client.route(&name, "apac").await?, [format!("{name}-apac")]);
    let producer = client.super_producer(&name).routing(Routing::Key).await?;
    for (number, key) in (0..).zip(["apac", "emea", "apac"]) {
        producer.send(key, number.to_string()).await?.await?;
    }
    fails(Unroutable, producer.send("amer", "3").await);
    assert_eq!(stored(&client, &name).await?, [vec![1], vec![0, 2]]);
    Ok(())
}

async fn custom_routing_may_pick_several_partitions(rt: Runtime, broker: Broker) -> Outcome {
    let (client, name) = three_partitions(rt, &broker).await?;
    let digits =
        Routing::custom(|key, _, _| key.bytes().map(|digit| usize::from(digit - b'0')).collect());
    let producer = client.super_producer(&name).routing(digits).await?;
    producer.send("02", "7").await?.await?;
    producer.send("2", "8").await?.await?;
    fails(Unroutable, producer.send("3", "9").await);
    assert_eq!(stored(&client, &name).await?, [vec![7], vec![], vec![7, 8]]);
    Ok(())
}

async fn a_named_producer_that_restarts_loses_no_new_message(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let (client, name) = three_partitions(rt, &broker).await?;
    // The partitions' last ids end up far apart.
    for run in [
        vec![("hello1", 0), ("hello1", 1), ("hello1", 2), ("hello2", 3)],
        vec![("hello1", 4), ("hello2", 5)],
    ] {
        let producer = client.super_producer(&name).name("job").await?;
        for (key, number) in run {
            producer.send(key, number.to_string()).await?;
        }
        producer.close().await?;
    }
    assert_eq!(stored(&client, &name).await?, [vec![3, 5], vec![0, 1, 2, 4], vec![]]);
    Ok(())
}

async fn a_group_shares_the_partitions_out_with_no_gap_and_no_duplicate(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let (client, name) = three_partitions(rt, &broker).await?;
    let producer = client.super_producer(&name).await?;
    let publish = async |numbers: std::ops::Range<u64>| {
        for partition in producer.partitions() {
            partition
                .send_batch(numbers.clone().map(|number| number.to_string()))
                .await
                .await
                .unwrap();
        }
    };
    let join = |client: &Client| {
        client.super_consumer(&name).name("group").start(Offset::First).single_active()
    };
    // Takes from whichever member has something, and checks that each partition counts on by one.
    let mut expected = BTreeMap::<String, u64>::new();
    let mut take = async |count: usize, members: &mut [&mut Consumer]| {
        for _ in 0..count {
            let delivery = match members {
                [one, other] => future::or(next(one), next(other)).await,
                _ => next(members[0]).await,
            };
            let delivery = delivery.unwrap();
            let expected = expected.entry(delivery.stream().to_owned()).or_default();
            assert_eq!(number(&delivery), *expected, "in {}", delivery.stream());
            *expected += 1;
            delivery.done();
        }
    };

    publish(0..100).await;
    let mut first = join(&client).await?;
    take(150, &mut [&mut first]).await;
    let mut second = join(&rt.connect(broker.config()).await?).await?;
    take(150, &mut [&mut first, &mut second]).await;

    rt.until(async || second.is_active()).await;
    publish(100..200).await;
    take(100, &mut [&mut second]).await;
    expect_silence(&mut second).await;
    take(50, &mut [&mut first]).await;

    first.close().await?;
    take(150, &mut [&mut second]).await;
    expect_silence(&mut second).await;
    Ok(())
}
