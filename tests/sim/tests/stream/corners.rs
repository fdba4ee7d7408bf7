//! Recovery where two rare things meet.

use std::future::ready;

use futures_lite::future::zip;
use tickmq_core::stream::{Offset, Resume};
use tickmq_core::{ErrorKind, Fate, SendLimits};
use tickmq_sim::model::Direction;
use tickmq_sim::stream::Cluster;
use tickmq_sim::{Fault, Network, check, simulate};

use crate::fixtures::{MILLISECOND, SECOND, STREAM, append, connect, next, numbers, stored, take};

#[test]
fn dropping_a_failed_producer_does_not_disturb_the_one_that_is_opening_under_its_name() {
    simulate(0..5, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        client.create_stream("other").await?;
        let _keeps_the_connection_open = client.producer("other").await?;
        let failed = client.producer(STREAM).name("import").await?;
        client.delete_stream(STREAM).await?;
        sim.sleep(SECOND).await;
        client.create_stream(STREAM).await?;

        let opening = client.producer(STREAM).name("import").into_future();
        let (opened, ()) = zip(opening, async { drop(failed) }).await;
        let producer = opened?;
        producer.send("one").await?.await?;
        assert_eq!(broker.with(|cluster, _| cluster.publishers(STREAM).len()), 1);
        assert_eq!(client.statistics().recoveries, 1, "only the deletion interrupted anything");
        Ok(())
    });
}

#[test]
fn a_reopened_producer_loses_nothing_to_late_messages_of_the_last_one() {
    simulate(0..5, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        let limits = SendLimits { timeout: SECOND, ..SendLimits::default() };
        let first = client.producer(STREAM).name("import").limits(limits).await?;
        let (peer, _) = broker.with(|cluster, _| cluster.publishers(STREAM))[0];
        broker.inject(Fault::Stall(peer, Direction::ToBroker));
        first.send("late").await?;
        assert_eq!(first.close().await.unwrap_err().fate(), Some(Fate::Unknown));

        client.producer(STREAM).name("import").await?.close().await?;
        let second = client.producer(STREAM).name("import").await?;
        broker.heal_all();
        sim.sleep(100 * MILLISECOND).await;
        second.send("new").await?.await?;
        assert_eq!(stored(&broker), ["late", "new"]);
        Ok(())
    });
}

#[test]
fn an_import_that_met_a_long_outage_is_complete_once_it_is_run_again() {
    simulate(0..5, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        let rows = numbers(1..7);
        let import = async || {
            let producer = client.producer(STREAM).name("import").await?;
            let stored = producer.last_publishing_id().unwrap_or(0);
            for (id, row) in (1..).zip(&rows).skip(stored as usize) {
                producer.send(row).id(id).await?;
                sim.sleep(10 * SECOND).await;
            }
            producer.close().await
        };
        let outage = async {
            sim.sleep(5 * SECOND).await;
            broker.suffer(Fault::Crash(0), 40 * SECOND).await;
        };
        assert!(zip(import(), outage).await.0.is_err());
        import().await?;
        assert_eq!(stored(&broker), rows);
        Ok(())
    });
}

#[test]
fn an_update_is_answered_although_its_partition_has_moved_meanwhile() {
    simulate(0..5, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        client.create_super_stream("invoices", 2).await?;
        let group = client.super_consumer("invoices").name("ledger");
        let mut consumer = group.on_update(|_| ready(Resume::Stored)).await?;
        sim.sleep(SECOND).await;
        let bystander = || broker.with(|cluster, _| cluster.subscriptions("invoices-1"));
        let before = bystander();

        broker.with(|cluster, host| cluster.restart_leader(host, "invoices-0"));
        sim.sleep(SECOND).await;
        assert!(sim.timeout(150 * SECOND, consumer.next()).await.is_none());
        assert_eq!(bystander(), before, "the broker dropped the connection");
        Ok(())
    });
}

#[test]
fn a_moment_of_nonsense_on_either_side_of_a_long_outage_does_not_end_a_consumer() {
    simulate(0..5, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        let mut consumer = client.consumer(STREAM).await?;
        let garble = async || {
            broker.with(|cluster, host| {
                let (peer, _) = cluster.subscriptions(STREAM)[0];
                host.send(peer, &[0, 0, 0, 1, 0]);
            });
            while consumer.is_active() {
                sim.sleep(MILLISECOND).await;
            }
        };
        garble().await;
        broker.suffer(Fault::Crash(0), 30 * SECOND).await;
        while !consumer.is_active() {
            sim.sleep(10 * MILLISECOND).await;
        }
        garble().await;

        append(&broker, ["one"]);
        assert_eq!(take(&sim, &mut consumer, 1).await?, ["one"]);
        Ok(())
    });
}

#[test]
fn asking_for_the_last_id_during_an_election_costs_no_connection() {
    simulate(0..5, async |sim| {
        sim.set_network(Network::STEADY);
        let (broker, client) = connect(&sim, Cluster::new(3)).await?;
        broker.with(|cluster, host| cluster.restart_leader(host, STREAM));
        assert_eq!(client.last_publishing_id(STREAM, "import").await?, None);
        assert_eq!(client.statistics().recoveries, 0);
        Ok(())
    });
}

#[test]
fn a_stream_that_is_deleted_and_created_again_at_once_ends_its_consumer() {
    for new_chunk in [&["a"][..], &["a", "b"], &["a", "b", "c"]] {
        simulate(0..3, async |sim| {
            let (broker, client) = connect(&sim, Cluster::new(1)).await?;
            append(&broker, ["one", "two"]);
            let mut consumer = client.consumer(STREAM).start(Offset::First).await?;
            take(&sim, &mut consumer, 2).await?;

            broker.with(|cluster, host| cluster.delete_stream(host, STREAM));
            broker.with(|cluster, host| cluster.create_stream(host, STREAM));
            sim.sleep(SECOND).await;
            append(&broker, new_chunk);
            let last = check::progress(&sim, "the error", SECOND, consumer.next()).await?;
            assert_eq!(last.unwrap().unwrap_err().kind(), ErrorKind::NotFound);
            Ok(())
        });
    }
}

#[test]
fn a_consumer_that_resumed_at_the_end_notices_a_new_stream_of_the_same_name() {
    simulate(0..3, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        append(&broker, ["one", "two"]);
        client.store_offset(STREAM, "billing", 1).await?;
        let mut consumer = client.consumer(STREAM).name("billing").await?;
        sim.sleep(SECOND).await;

        broker.with(|cluster, host| cluster.delete_stream(host, STREAM));
        broker.with(|cluster, host| cluster.create_stream(host, STREAM));
        sim.sleep(SECOND).await;
        append(&broker, ["a"]);
        let last = check::progress(&sim, "the error", SECOND, consumer.next()).await?;
        assert_eq!(last.unwrap().unwrap_err().kind(), ErrorKind::NotFound);
        Ok(())
    });
}

#[test]
fn a_slow_consumer_of_tiny_chunks_with_a_small_buffer_keeps_its_connection() {
    simulate(0..3, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        (0..500).for_each(|_| append(&broker, ["x"]));
        let consumer = client.consumer(STREAM).start(Offset::First).max_buffered_bytes(16 << 10);
        let mut consumer = consumer.await?;
        let subscriptions = || broker.with(|cluster, _| cluster.subscriptions(STREAM));
        let before = subscriptions();
        for _ in 0..500 {
            next(&sim, &mut consumer).await?;
            sim.sleep(10 * MILLISECOND).await;
        }
        assert_eq!(subscriptions(), before);
        Ok(())
    });
}
