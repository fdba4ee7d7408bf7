//! Three nodes: placement, load balancers and the loss of a leader.

use std::time::{Duration, Instant};

use tickmq_core::stream::Config;
use tickmq_core::{Endpoint, State, Subject};
use tickmq_suite::{Outcome, Proxy, Runtime, scenarios, unique};

use crate::brokers::Broker;
use crate::fixture::{Fixture, change_to, expect};
use crate::outages::Traffic;

scenarios!([model_cluster]:
    producers_go_to_the_leader_and_consumers_to_a_replica,
    a_load_balancer_is_dialled_until_the_right_node_answers,
    work_resumes_within_two_seconds_of_an_election,
);

scenarios!([rabbitmq_cluster] on [tokio_multi]: placement_balancing_and_leader_loss_all_hold);

/// One real cluster serves all three, so the one that kills a node comes last.
async fn placement_balancing_and_leader_loss_all_hold(rt: Runtime, broker: Broker) -> Outcome {
    producers_go_to_the_leader_and_consumers_to_a_replica(rt, broker.clone()).await?;
    a_load_balancer_is_dialled_until_the_right_node_answers(rt, broker.clone()).await?;
    work_resumes_within_two_seconds_of_an_election(rt, broker).await
}

/// A stream on all three nodes, and the address of its leader.
async fn replicated(rt: Runtime, broker: &Broker) -> Outcome<(Fixture, Endpoint)> {
    let config = broker.config().endpoint(broker.endpoint(1)).endpoint(broker.endpoint(2));
    let it = Fixture { client: rt.connect(config).await?, stream: unique("stream") };
    it.client.create_stream(&it.stream).initial_cluster_size(3).await?;
    let topology = async || it.client.metadata(&it.stream).await.unwrap();
    rt.until(async || topology().await.replicas.len() == 2).await;
    let leader = topology().await.leader.expect("a leader");
    Ok((it, leader))
}

async fn producers_go_to_the_leader_and_consumers_to_a_replica(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let (it, leader) = replicated(rt, &broker).await?;
    let mut changes = it.client.state_changes();
    it.publish(0..100).await?;
    expect(&mut it.consumer().await?, 0..100).await?;

    for (subject, is_on_leader) in
        [(Subject::Producer(it.stream.clone()), true), (Subject::Consumer(it.stream), false)]
    {
        let change = change_to(&mut changes, |state| matches!(state, State::Connected(_))).await;
        assert_eq!(change.subject, subject);
        assert_eq!(
            matches!(&change.state, State::Connected(node) if *node == leader),
            is_on_leader,
            "{change}"
        );
    }
    Ok(())
}

async fn a_load_balancer_is_dialled_until_the_right_node_answers(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let (direct, leader) = replicated(rt, &broker).await?;
    let leader = broker.node_at(&leader);
    // The leader comes last.
    let balancer =
        Proxy::round_robin([1, 2, 3].map(|step| broker.endpoint((leader + step) % 3).port()));
    let it = direct.through(rt, Config::new(balancer.endpoint()).load_balancer()).await?;
    let producer = it.producer().await?;
    assert_eq!(balancer.accepted(), 3);

    producer.send("0").await?.await?;
    expect(&mut it.consumer().await?, [0]).await?;
    assert!(balancer.accepted() > 3);
    Ok(())
}

async fn work_resumes_within_two_seconds_of_an_election(rt: Runtime, broker: Broker) -> Outcome {
    let (it, leader) = replicated(rt, &broker).await?;
    let traffic = Traffic::start(rt, &it).await?;
    let mut consumers = [it.consumer().await?, it.consumer().name("tracked").await?];
    for consumer in &mut consumers {
        expect(consumer, 0..500).await?;
    }

    broker.kill(broker.node_at(&leader));
    rt.until(async || match it.client.metadata(&it.stream).await {
        Ok(topology) => topology.leader.is_some_and(|elected| elected != leader),
        Err(error) if error.is_retryable() => false,
        Err(error) => panic!("an election was reported as {error:?}"),
    })
    .await;
    let (elected, counts) = (Instant::now(), it.client.statistics());
    // This one cannot have been sent to the old leader.
    let fresh = counts.confirmed + counts.unconfirmed;
    for consumer in &mut consumers {
        expect(consumer, 500..=fresh).await?;
    }
    assert!(elected.elapsed() < Duration::from_secs(2), "resumed after {:?}", elected.elapsed());

    let count = traffic.stop().await?;
    for consumer in &mut consumers {
        expect(consumer, fresh + 1..count).await?;
    }
    assert_eq!(it.stored().await?, Vec::from_iter(0..count));
    Ok(())
}
