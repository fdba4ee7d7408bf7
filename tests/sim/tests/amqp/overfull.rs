//! Consumers that are sent more than they take, over seconds and minutes.

use std::time::Duration;

use tickmq_core::{ErrorKind, Settlement};
use tickmq_sim::amqp::Cluster;
use tickmq_sim::{Network, check, simulate};

use crate::{MINUTE, SECOND, start, stored};

#[test]
fn a_consumer_at_its_hard_bound_makes_way_for_replies_with_a_lower_prefetch() {
    simulate(0..3, async |sim| {
        let (broker, client) = start(&sim, Cluster::new(1), |config| config).await?;
        client.declare_queue("q").await?;
        client.producer("q").await?.send_batch([&[7; 20_000]; 300]).await.await?;
        let bounded = client.consumer("q").max_unread_bytes(50_000).max_buffered_bytes(400_000);
        let mut consumer = bounded.await?;
        sim.sleep(SECOND).await;
        for _ in 0..50 {
            client.inspect_queue("q").await?;
            check::within_bound("unread bytes", client.statistics().unread_bytes, 1_000_000)?;
        }

        let mut accepted = 0;
        while accepted < 300 {
            let delivery = consumer.next_timeout(SECOND).await.unwrap()?;
            client.inspect_queue("q").await?;
            accepted += usize::from(delivery.ack() == Settlement::Accepted);
        }
        consumer.close().await?;
        assert!(stored(&broker, "q").is_empty());
        assert_eq!(client.statistics().recoveries, 1);
        Ok(())
    });
}

#[test]
fn a_handler_that_settles_in_batches_can_still_fill_one_after_a_restart() {
    const BATCH: usize = 50;
    for stalls_before_acks in [true, false] {
        simulate(0..2, async |sim| {
            let (_broker, client) = start(&sim, Cluster::new(1), |config| config).await?;
            client.declare_queue("q").await?;
            client.producer("q").await?.send_batch([&[7; 10_000]; 300]).await.await?;
            // The defaults, to scale with bodies of 2 MiB.
            let bounded = client.consumer("q").max_unread_bytes(160_000);
            let mut consumer = bounded.max_buffered_bytes(1_280_000).await?;
            for round in 0..3 {
                let mut batch = Vec::new();
                for _ in 0..BATCH {
                    batch.push(consumer.next_timeout(SECOND).await.unwrap()?);
                }
                if !stalls_before_acks {
                    batch.drain(..).for_each(|delivery| _ = delivery.ack());
                }
                sim.sleep(MINUTE).await;
                batch.into_iter().for_each(|delivery| _ = delivery.ack());
                assert_eq!(client.statistics().recoveries, 1, "round {round}");
            }
            Ok(())
        });
    }
}

#[test]
fn a_reply_costs_neither_the_hard_bound_nor_the_queue_of_an_exclusive_consumer() {
    simulate(0..3, async |sim| {
        let (_broker, client) = start(&sim, Cluster::new(1), |config| config).await?;
        client.declare_queue("q").auto_delete(true).await?;
        client.producer("q").await?.send_batch([&[7; 20_000]; 200]).await.await?;
        let bounded = client.consumer("q").max_unread_bytes(1).max_buffered_bytes(100_000);
        let mut consumer = bounded.exclusive().await?;
        sim.sleep(SECOND).await;
        for _ in 0..50 {
            // The model answers ahead of most of its backlog, so the first ones may succeed.
            _ = client.inspect_queue("q").await;
        }
        check::within_bound("unread bytes", client.statistics().unread_bytes, 1_000_000)?;
        assert_eq!(client.inspect_queue("q").await.unwrap_err().kind(), ErrorKind::Timeout);

        for _ in 0..200 {
            consumer.next_timeout(SECOND).await.unwrap()?.ack();
        }
        assert_eq!(client.inspect_queue("q").await?.messages, 0);
        assert_eq!(client.statistics().recoveries, 0);
        Ok(())
    });
}

#[test]
fn a_consumer_that_stands_still_holds_up_the_others_for_seconds_only() {
    for (hard_bound, restarts) in [(10_000_000, 0), (400_000, 1)] {
        simulate(0..2, async |sim| {
            let (_broker, client) = start(&sim, Cluster::new(1), |config| config).await?;
            for queue in ["large", "other"] {
                client.declare_queue(queue).await?;
            }
            client.producer("large").await?.send_batch([&[7; 20_000]; 200]).await.await?;
            let mut other = client.consumer("other").await?;
            let bounded = client.consumer("large").max_unread_bytes(50_000);
            let _idle = bounded.max_buffered_bytes(hard_bound as usize).await?;
            sim.sleep(SECOND).await;
            client.producer("other").await?.send("behind").await?.await?;

            let early = other.next_timeout(5 * SECOND).await.unwrap();
            assert_eq!(early.unwrap_err().kind(), ErrorKind::Timeout);
            assert_eq!(other.next_timeout(10 * SECOND).await.unwrap()?.body(), b"behind");
            sim.sleep(MINUTE).await;
            check::within_bound("unread bytes", client.statistics().unread_bytes, hard_bound)?;
            assert_eq!(client.statistics().recoveries, restarts);
            Ok(())
        });
    }
}

#[test]
fn a_consumer_that_keeps_taking_stays_near_its_soft_bound() {
    simulate(0..1, async |sim| {
        sim.set_network(Network::STEADY);
        let (_broker, client) = start(&sim, Cluster::new(1), |config| config).await?;
        client.declare_queue("q").await?;
        let (producer, body) = (client.producer("q").await?, vec![7; 1 << 20]);
        producer.send_batch([&body; 60]).await.await?;
        let mut consumer = client.consumer("q").max_unread_bytes(2 << 20).await?;
        for _ in 0..60 {
            sim.sleep(SECOND / 4).await;
            check::within_bound("unread bytes", client.statistics().unread_bytes, 5 << 20)?;
            consumer.next().await.unwrap()?.ack();
        }
        Ok(())
    });
}

#[test]
fn a_backlog_that_is_slow_to_discard_is_not_taken_for_a_stall() {
    simulate(0..1, async |sim| {
        let latency = Duration::from_millis(300);
        let slow =
            Network { latency: latency..=latency, buffer_bytes: 16 << 10, ..Network::STEADY };
        sim.set_network(slow);
        let (_broker, client) =
            start(&sim, Cluster::new(1), |config| config.stall_timeout(2 * SECOND)).await?;
        client.declare_queue("q").await?;
        client.producer("q").await?.send_batch([&[7; 10_000]; 30]).await.await?;
        let bounded = client.consumer("q").max_unread_bytes(20_000).max_buffered_bytes(0);
        let _idle = bounded.await?;
        sim.sleep(MINUTE).await;
        assert_eq!(client.statistics().recoveries, 1);
        Ok(())
    });
}

#[test]
fn a_cancel_while_the_consumer_starts_again_leaves_its_last_deliveries_valid() {
    simulate(0..5, async |sim| {
        let (broker, client) = start(&sim, Cluster::new(1), |config| config).await?;
        client.declare_queue("q").await?;
        client.producer("q").await?.send_batch([&[7; 20_000]; 100]).await.await?;
        let bounded = client.consumer("q").max_unread_bytes(50_000).max_buffered_bytes(0);
        let mut consumer = bounded.await?;
        sim.sleep(SECOND).await;
        let asking = sim.spawn(client.inspect_queue("q"));
        while client.statistics().recoveries == 0 {
            sim.sleep(Duration::from_micros(10)).await;
        }
        consumer.cancel();
        asking.await?;
        sim.sleep(SECOND).await;
        let mut taken = 0;
        while let Some(delivery) = consumer.next().await {
            assert_eq!(delivery?.ack(), Settlement::Accepted);
            taken += 1;
        }
        assert!(taken > 0);
        assert_eq!(client.inspect_queue("q").await?.consumers, 0);
        consumer.close().await?;
        assert_eq!(stored(&broker, "q").len(), 100 - taken);
        Ok(())
    });
}
