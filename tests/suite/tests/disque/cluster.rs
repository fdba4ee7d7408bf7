//! Switching, leaving and killed nodes.

use std::collections::BTreeSet;

use tickmq_core::Endpoint;
use tickmq_core::disque::{Client, Config, ErrorCode};
use tickmq_suite::{Outcome, Runtime, scenarios};

use crate::brokers::Broker;
use crate::{millis, seconds};

scenarios!([model_cluster, disque_server_cluster]:
    a_consumer_moves_to_where_its_jobs_are_added,
    a_blocked_consumer_moves_off_a_leaving_node,
    work_goes_on_when_the_node_in_use_is_killed,
);
scenarios!([model_cluster, disque_server_cluster] on [smol]: two_addresses_of_one_node_count_as_one);

fn current(client: &Client) -> Option<Endpoint> {
    client.nodes().into_iter().find(|node| node.is_current).map(|node| node.endpoint)
}

async fn a_consumer_moves_to_where_its_jobs_are_added(rt: Runtime, broker: Broker) -> Outcome {
    let client = broker.connect(rt).await?;
    client.add_job("early", "x").replicate(1).await?;
    let early = client.get_job(["early"]).await?.remove(0);

    let producer = client.on_node(&broker.endpoint(2))?.producer("q").await?;
    producer.send_batch(["x"; 200]).await.await?;
    let mut consumer = client.consumer("q").prefetch(10).await?;
    while current(&client) != Some(broker.endpoint(2)) {
        consumer.next().await.unwrap()?.ack()?;
    }

    // Only the node that delivered this job has a copy.
    assert_eq!(early.working().await?, seconds(300));
    assert_eq!(client.nack([early.id()]).await?, 1);
    Ok(client.close().await?)
}

async fn a_blocked_consumer_moves_off_a_leaving_node(rt: Runtime, broker: Broker) -> Outcome {
    let client =
        rt.connect(broker.config().fetch_interval(seconds(60)).heartbeat(seconds(600))).await?;
    rt.until(async || client.statistics().connections == 3).await;
    let waiting = rt.spawn(client.get_job(["q"]).into_future());
    rt.until(async || client.statistics().connections == 4).await;
    client.command("CLUSTER", ["LEAVING", "yes"]).await?;
    rt.until(async || current(&client) != Some(broker.endpoint(0))).await;

    let id = client.add_job("q", "x").replicate(1).await?;
    assert_eq!(waiting.await?[0].id(), id);
    Ok(client.close().await?)
}

async fn work_goes_on_when_the_node_in_use_is_killed(rt: Runtime, broker: Broker) -> Outcome {
    let client = broker.connect(rt).await?;
    let producer = client
        .producer("q")
        .replicate(2)
        .retry(seconds(1))
        .timeout(millis(500))
        .resend(true)
        .await?;
    let mut consumer = client.consumer("q").await?;
    let (mut confirms, mut received) = (Vec::new(), BTreeSet::new());
    for number in 0..60 {
        confirms.push((number.to_string().into_bytes(), producer.send(number.to_string()).await?));
        if number == 20 {
            producer.flush().await?;
            let job = consumer.next().await.unwrap()?;
            broker.kill(0);
            received.insert(job.body().to_vec());
            job.ack()?;
        }
    }
    let mut confirmed = BTreeSet::new();
    for (body, confirm) in confirms {
        match confirm.await {
            Ok(()) => _ = confirmed.insert(body),
            // Until the others know of the death, they may try to make the copy there.
            Err(error) => assert_eq!(ErrorCode::of(&error), Some(ErrorCode::NoReplication)),
        }
    }
    assert!(confirmed.len() > 40);
    while !confirmed.is_subset(&received) {
        let job = consumer.next().await.unwrap()?;
        received.insert(job.body().to_vec());
        job.ack()?;
    }
    assert_ne!(current(&client).unwrap(), broker.endpoint(0));
    Ok(client.close().await?)
}

async fn two_addresses_of_one_node_count_as_one(rt: Runtime, broker: Broker) -> Outcome {
    let by_name = |node| Endpoint::new("localhost", broker.endpoint(node).port());
    let client = rt
        .connect(Config::new(by_name(0)).endpoint(by_name(1)).endpoint(broker.endpoint(1)))
        .await?;
    rt.until(async || {
        client.nodes().len() == 3 && client.nodes().iter().all(|node| node.is_connected)
    })
    .await;
    assert_eq!(BTreeSet::from_iter(client.nodes().iter().map(|node| node.id)).len(), 3);
    for address in [by_name(1), broker.endpoint(1)] {
        client.on_node(&address)?.hello().await?;
    }
    Ok(client.close().await?)
}
