//! Finding the right node, and following a stream as it moves or goes.

use tickmq_core::stream::Config;
use tickmq_core::{Endpoint, ErrorKind};
use tickmq_sim::stream::Cluster;
use tickmq_sim::{Fault, Sim, check, simulate};

use crate::fixtures::*;

#[test]
fn producers_go_to_the_leader_and_consumers_to_a_replica_also_behind_a_load_balancer() {
    simulate(SEEDS, async |sim| {
        let is_balanced = sim.seed() % 2 == 0;
        let cluster = if is_balanced { Cluster::new(3).load_balancer() } else { Cluster::new(3) };
        let (broker, config) = start(&sim, cluster)?;
        let client = sim.connect(if is_balanced { config.load_balancer() } else { config }).await?;
        let _open = (client.producer(STREAM).await?, from_first(&client).await?);
        broker.with(|cluster, _| {
            assert_eq!(Some(cluster.publishers(STREAM)[0].1), cluster.leader(STREAM));
            assert_ne!(Some(cluster.subscriptions(STREAM)[0].1), cluster.leader(STREAM));
        });
        Ok(())
    });
}

#[test]
fn work_resumes_within_two_seconds_of_an_election_and_the_stream_is_never_missing() {
    simulate(0..40, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(3)).await?;
        let producer = client.producer(STREAM).name("shop").await?;
        let mut consumer = from_first(&client).await?;
        let confirms = producer.send_batch(numbers(0..10)).await;
        sim.sleep_up_to(5 * MILLISECOND).await;
        // The leader is also the client's only seed address.
        broker.inject(Fault::Crash(0));
        let asked = sim.spawn(client.query_offset(STREAM, "nobody"));
        let opened = sim.spawn(client.producer(STREAM).into_future());
        let has_leader = || broker.with(|cluster, _| cluster.leader(STREAM)).is_some();
        check::eventually(&sim, "the election", SECOND, has_leader).await?;
        let resumed = async {
            confirms.await?;
            producer.send("10").await?.await?;
            take(&sim, &mut consumer, 11).await
        };
        assert_eq!(check::progress(&sim, "resuming", 2 * SECOND, resumed).await??, numbers(0..11));
        assert_eq!(asked.await?, None);
        Ok(opened.await.map(drop)?)
    });
}

#[test]
fn a_stream_without_a_quorum_is_unavailable_and_not_missing() {
    Sim::new(0).run(async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(3)).await?;
        [1, 2].into_iter().for_each(|node| broker.inject(Fault::Crash(node)));
        broker.with(|cluster, host| cluster.restart_leader(host, STREAM));
        assert_eq!(
            client.producer(STREAM).name("shop").await.unwrap_err().kind(),
            ErrorKind::Unavailable
        );
        assert_eq!(from_first(&client).await.unwrap_err().kind(), ErrorKind::Unavailable);
        assert!(client.last_publishing_id(STREAM, "shop").await.unwrap_err().is_retryable());
        Ok(())
    });
}

#[test]
fn a_restarted_replica_costs_its_consumer_nothing() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(3)).await?;
        let mut consumer = from_first(&client).await?;
        append(&broker, numbers(0..3));
        broker.with(|cluster, host| {
            cluster.restart_replica(host, STREAM, cluster.subscriptions(STREAM)[0].1)
        });
        append(&broker, numbers(3..6));
        assert_eq!(take(&sim, &mut consumer, 6).await?, numbers(0..6));
        Ok(())
    });
}

#[test]
fn a_single_broker_that_advertises_an_unreachable_name_works_at_the_defaults() {
    simulate(0..3, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1).advertised_host("4f2a9c")).await?;
        let (producer, mut consumer) = (client.producer(STREAM).await?, from_first(&client).await?);
        broker.suffer(Fault::Crash(0), SECOND).await;
        producer.send("one").await?.await?;
        assert_eq!(take(&sim, &mut consumer, 1).await?, ["one"]);
        Ok(())
    });
}

#[test]
fn a_dead_seed_address_is_passed_over() {
    simulate(SEEDS, async |sim| {
        let (broker, _) = start(&sim, Cluster::new(3))?;
        broker.inject(Fault::Crash(1));
        let dead = Config::new(broker.endpoint(1)).endpoint(Endpoint::new("nowhere", 5552));
        let client = sim.connect(dead.endpoint(broker.endpoint(2))).await?;
        Ok(client.producer(STREAM).await?.send("one").await?.await?)
    });
}

#[test]
fn more_than_256_producers_and_consumers_survive_an_election() {
    Sim::new(0).run(async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        let mut open = Vec::new();
        for _ in 0..260 {
            open.push((client.producer(STREAM).await?, from_first(&client).await?));
        }
        broker.with(|cluster, host| cluster.restart_leader(host, STREAM));
        sim.sleep(5 * SECOND).await;
        let attached =
            |cluster: &Cluster| [cluster.publishers(STREAM), cluster.subscriptions(STREAM)];
        let [publishers, subscriptions] = broker.with(|cluster, _| attached(cluster));
        assert_eq!((publishers.len(), subscriptions.len()), (260, 260));
        assert!(publishers.iter().all(|connection| !subscriptions.contains(connection)));
        Ok(())
    });
}

#[test]
fn deleting_the_stream_ends_its_producer_and_consumer_with_an_error_that_says_so() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(3)).await?;
        // A filtering producer goes on writing to an id that the broker has dropped.
        let producer = client.producer(STREAM).filter_by_property("colour").await?;
        let mut consumer = from_first(&client).name("billing").await?;
        broker.with(|cluster, host| cluster.delete_stream(host, STREAM));
        assert_eq!(producer.send("too late").await?.await.unwrap_err().kind(), ErrorKind::NotFound);
        assert_eq!(next_error(&sim, &mut consumer).await?.kind(), ErrorKind::NotFound);
        assert!(consumer.next().await.is_none());
        Ok(())
    });
}

#[test]
fn a_stream_that_is_deleted_and_created_again_does_not_look_like_a_stall() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        let mut consumer = from_first(&client).await?;
        append(&broker, numbers(0..5));
        append(&broker, numbers(5..10));
        take(&sim, &mut consumer, 10).await?;
        broker.with(|cluster, host| {
            cluster.delete_stream(host, STREAM);
            cluster.create_stream(host, STREAM);
        });
        sim.sleep(SECOND).await;
        append(&broker, ["reborn"]);
        assert_eq!(next_error(&sim, &mut consumer).await?.kind(), ErrorKind::NotFound);
        Ok(())
    });
}

#[test]
fn a_forbidden_stream_is_refused_at_once() {
    Sim::new(0).run(async |sim| {
        let (_, client) = connect(&sim, Cluster::new(1).forbid(STREAM)).await?;
        assert_eq!(client.producer(STREAM).await.unwrap_err().kind(), ErrorKind::AccessRefused);
        assert_eq!(from_first(&client).await.unwrap_err().kind(), ErrorKind::AccessRefused);
        assert!(sim.elapsed() < SECOND);
        Ok(())
    });
}
