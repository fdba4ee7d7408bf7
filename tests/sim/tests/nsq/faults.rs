//! Single faults that need control of the server, the network or the clock.

use std::collections::BTreeSet;

use tickmq_core::bytes::Bytes;
use tickmq_core::nsq::wire::SizeLimits;
use tickmq_core::nsq::{AutoTouch, Compression, Consumer, Source};
use tickmq_core::{ErrorKind, Fate, SendLimits, Settlement, State, StateChanges};
use tickmq_sim::check::{self, eventually, progress};
use tickmq_sim::nsq::{Cluster, Trouble};
use tickmq_sim::{Broker, Fault, Network, Sim, simulate};

use crate::{CHANNEL, MILLISECOND, SECOND, TOPIC, backlog, config, discovery};

fn fill(broker: &Broker<Cluster>, node: usize, count: usize, bytes: usize) {
    let body = Bytes::from(vec![b'x'; bytes]);
    broker.with(|cluster, host| {
        (0..count).for_each(|_| cluster.publish(host, node, TOPIC, body.clone()))
    });
}

async fn finish(sim: &Sim, consumer: &mut Consumer, count: usize) {
    for _ in 0..count {
        let next = progress(sim, "a delivery", 30 * SECOND, consumer.next()).await;
        assert_eq!(next.unwrap().unwrap().unwrap().finish(), Settlement::Accepted);
    }
}

async fn state(changes: &mut StateChanges, is_wanted: fn(&State) -> bool) {
    while !is_wanted(&changes.next().await.unwrap().state) {}
}

#[test]
fn one_slot_serves_two_busy_nsqd() {
    simulate(0..5, async |sim| {
        let broker = sim.start(Cluster::new(2));
        (0..2).for_each(|node| fill(&broker, node, 1000, 8));
        let client = sim.connect(config(&broker)).await?;
        let mut consumer = client.consumer(TOPIC, CHANNEL).max_in_flight(1).await?;
        let mut served = BTreeSet::new();
        while sim.elapsed() < 3 * SECOND {
            let delivery = consumer.next().await.unwrap()?;
            served.insert(delivery.nsqd().clone());
            sim.sleep(20 * MILLISECOND).await;
            delivery.finish();
        }
        assert_eq!(served.len(), 2);
        Ok(())
    });
}

#[test]
fn a_frozen_nsqd_is_noticed_within_five_seconds_and_work_resumes_with_it() {
    simulate(0..10, async |sim| {
        let broker = sim.start(Cluster::new(1));
        let client = sim.connect(config(&broker).heartbeat(2 * SECOND)).await?;
        let limits = SendLimits { timeout: 6 * SECOND, ..SendLimits::default() };
        let producer = client.producer(TOPIC).limits(limits).await?;
        let mut consumer = client.consumer(TOPIC, CHANNEL).await?;
        let mut changes = client.state_changes();

        broker.inject(Fault::Freeze(0));
        let confirm = producer.send("into the cold").await?;
        let noticed = state(&mut changes, |state| matches!(state, State::Recovering(_)));
        progress(&sim, "noticing", 5 * SECOND, noticed).await?;
        let error = progress(&sim, "the send", 4 * SECOND, confirm).await?.unwrap_err();
        assert_eq!((error.kind(), error.fate()), (ErrorKind::Timeout, Some(Fate::Unknown)));
        let opening = progress(&sim, "opening", 11 * SECOND, client.consumer(TOPIC, "other"));
        assert_eq!(opening.await?.unwrap_err().kind(), ErrorKind::Timeout);

        broker.heal(Fault::Freeze(0));
        producer.send("thawed").await?.await?;
        while consumer.next().await.unwrap()?.body() != b"thawed" {}
        Ok(())
    });
}

#[test]
fn while_nsqd_takes_no_publish_sends_wait_in_bounded_memory_and_consumers_go_on() {
    simulate(0..3, async |sim| {
        let broker = sim.start(Cluster::new(1));
        let client = sim.connect(config(&broker)).await?;
        let limits = SendLimits { max_bytes: 100_000, ..SendLimits::default() };
        let producer = client.producer("stalled").limits(limits).await?;
        let mut consumer = client.consumer(TOPIC, CHANNEL).await?;
        let (mut changes, watched) = (client.state_changes(), client.clone());
        sim.always(move || {
            check::within_bound("bytes", watched.statistics().unconfirmed_bytes, 101_004)
        });

        broker.with(|cluster, host| cluster.set_trouble(host, 0, Some(Trouble::StalledPublishes)));
        let sending = sim.spawn(async move {
            for _ in 0..1000 {
                producer.send(&[b'x'; 1000]).await?;
            }
            producer.close().await
        });
        let blocked = state(&mut changes, |state| matches!(state, State::Blocked(_)));
        progress(&sim, "the stall to show", 11 * SECOND, blocked).await?;
        fill(&broker, 0, 10, 8);
        finish(&sim, &mut consumer, 10).await;
        assert!(!sending.is_finished());

        broker.with(|cluster, host| cluster.set_trouble(host, 0, None));
        sending.await?;
        assert_eq!(broker.with(|cluster, _| cluster.published("stalled").len()), 1000);
        Ok(())
    });
}

#[test]
fn a_consumer_that_stops_reading_holds_little_however_many_timeouts_pass() {
    for (count, bytes) in [(5000, 100_000), (20_000, 1000)] {
        Sim::new(1).run(async |sim| {
            sim.set_network(Network::STEADY);
            let broker = sim.start(Cluster::new(1));
            fill(&broker, 0, count, bytes);
            let client = sim.connect(config(&broker)).await?;
            let watched = client.clone();
            sim.always(move || {
                check::within_bound("unread", watched.statistics().unread_bytes, 10 << 20)
            });
            let mut consumer = client.consumer(TOPIC, CHANNEL).await?;
            sim.sleep(1800 * SECOND).await;
            client.producer("other").await?.send("goes on").await?.await?;
            assert_eq!(client.statistics().recoveries, 0);
            assert!(client.statistics().delivered <= 2000);
            let unread = client.statistics().delivered as usize;
            finish(&sim, &mut consumer, unread + 50).await;
            Ok(())
        });
    }
}

#[test]
fn a_slow_handler_costs_no_connection_and_no_redelivery_of_the_messages_behind_it() {
    simulate(0..3, async |sim| {
        let broker = sim.start(Cluster::new(1));
        fill(&broker, 0, 50, 8);
        let client = sim.connect(config(&broker).heartbeat(SECOND)).await?;
        let mut consumer = client.consumer(TOPIC, CHANNEL).await?;
        for _ in 0..50 {
            let delivery = consumer.next().await.unwrap()?;
            sim.sleep(10 * SECOND).await;
            delivery.finish();
        }
        consumer.close().await?;
        let statistics = client.statistics();
        assert_eq!(
            (statistics.delivered, statistics.recoveries, backlog(&broker)),
            (50, 0, (0, 0))
        );
        Ok(())
    });
}

#[test]
fn large_messages_survive_short_writes_and_single_bytes_with_any_compression() {
    for compression in [Compression::None, Compression::Snappy, Compression::Deflate(6)] {
        for (bytes, max_read_bytes) in [(300_000, usize::MAX), (500, 1)] {
            simulate(0..2, async |sim| {
                let buffer_bytes = 4096;
                sim.set_network(Network {
                    split_chance: 0.7,
                    max_read_bytes,
                    buffer_bytes,
                    ..Network::STEADY
                });
                let broker = sim.start(Cluster::new(1).lookupd(1));
                let client = sim.connect(discovery(&broker).compression(compression)).await?;
                let mut rng = sim.rng();
                let body: Vec<u8> = (0..bytes).map(|_| rng.alphanumeric() as u8).collect();
                client.producer(TOPIC).await?.send(&body).await?.await?;
                let mut consumer = client.consumer(TOPIC, CHANNEL).await?;
                assert!(consumer.next().await.unwrap()?.body() == body);
                Ok(())
            });
        }
    }
}

#[test]
fn a_lone_message_waits_about_25_ms_at_most() {
    Sim::new(1).run(async |sim| {
        sim.set_network(Network::STEADY);
        let broker = sim.start(Cluster::new(1));
        let client = sim.connect(config(&broker)).await?;
        let mut consumer = client.consumer(TOPIC, CHANNEL).await?;
        let producer = client.producer(TOPIC).await?;
        progress(&sim, "the confirm", MILLISECOND, producer.send("lone").await?).await??;
        progress(&sim, "the delivery", 26 * MILLISECOND, consumer.next()).await?;
        Ok(())
    });
}

#[test]
fn an_outage_of_the_auth_service_is_waited_out() {
    simulate(0..5, async |sim| {
        let broker = sim.start(Cluster::new(1).auth("sesame", TOPIC));
        let client = sim.connect(config(&broker).secret("sesame")).await?;
        let (producer, mut consumer) =
            (client.producer(TOPIC).await?, client.consumer(TOPIC, CHANNEL).await?);
        broker.with(|cluster, host| cluster.set_trouble(host, 0, Some(Trouble::AuthOutage)));
        broker.reset_connections();
        let confirm = producer.send("patient").await?;
        sim.sleep(10 * SECOND).await;
        broker.with(|cluster, host| cluster.set_trouble(host, 0, None));
        confirm.await?;
        finish(&sim, &mut consumer, 1).await;
        Ok(())
    });
}

#[test]
fn without_recovery_a_lost_connection_ends_everything_with_its_cause() {
    simulate(0..5, async |sim| {
        let broker = sim.start(Cluster::new(2));
        let client = sim.connect(config(&broker).recovery(false)).await?;
        let (producer, mut consumer) =
            (client.producer(TOPIC).await?, client.consumer(TOPIC, CHANNEL).await?);
        broker.inject(Fault::Crash(0));
        assert_eq!(consumer.next().await.unwrap().unwrap_err().kind(), ErrorKind::ConnectionLost);
        assert!(consumer.next().await.is_none());
        sim.sleep(SECOND).await;
        assert_eq!(producer.send("late").await.unwrap_err().kind(), ErrorKind::ConnectionLost);
        Ok(())
    });
}

#[test]
fn an_nsqd_that_is_removed_is_left_once_its_messages_are_settled_and_until_it_is_added() {
    simulate(0..10, async |sim| {
        let broker = sim.start(Cluster::new(1).lookupd(1));
        fill(&broker, 0, 5, 8);
        let client = sim.connect(discovery(&broker)).await?;
        let mut consumer = client.consumer(TOPIC, CHANNEL).await?;
        let held = consumer.next().await.unwrap()?;
        sim.sleep(SECOND).await;
        consumer.control().remove_source(Source::Nsqd(broker.endpoint(0)));
        sim.sleep(SECOND).await;
        fill(&broker, 0, 5, 8);
        assert_eq!(held.finish(), Settlement::Accepted);
        finish(&sim, &mut consumer, 4).await;
        assert!(sim.timeout(40 * SECOND, consumer.next()).await.is_none());
        assert_eq!((backlog(&broker), client.statistics().connections), ((5, 0), 0));

        consumer.control().add_source(Source::Nsqd(broker.endpoint(0)));
        finish(&sim, &mut consumer, 5).await;
        Ok(eventually(&sim, "an empty channel", SECOND, || backlog(&broker) == (0, 0)).await?)
    });
}

#[test]
fn an_nsqd_that_is_no_longer_listed_is_still_emptied() {
    simulate(0..5, async |sim| {
        let broker = sim.start(Cluster::new(1).lookupd(1));
        fill(&broker, 0, 1, 8);
        let client = sim.connect(discovery(&broker)).await?;
        let mut consumer = client.consumer(TOPIC, CHANNEL).message_timeout(900 * SECOND).await?;
        broker.with(|cluster, host| cluster.set_trouble(host, 0, Some(Trouble::Unlisted)));
        sim.sleep(100 * SECOND).await;
        fill(&broker, 0, 1, 8);
        finish(&sim, &mut consumer, 2).await;
        Ok(())
    });
}

#[test]
fn a_producer_moves_on_from_an_nsqd_that_loses_its_memory() {
    simulate(0..5, async |sim| {
        let broker = sim.start(Cluster::new(2).volatile());
        let client = sim.connect(config(&broker)).await?;
        let producer = client.producer(TOPIC).await?;
        producer.send("only in memory").await?.await?;
        broker.inject(Fault::Crash(0));
        progress(&sim, "failing over", SECOND, producer.send("safe").await?).await??;
        broker.heal(Fault::Crash(0));
        let mut consumer = client.consumer(TOPIC, CHANNEL).await?;
        assert_eq!(consumer.next().await.unwrap()?.body(), b"safe");
        assert_eq!(backlog(&broker), (0, 1));
        Ok(())
    });
}

#[test]
fn a_failure_seen_after_its_producer_was_dropped_is_not_reported_again() {
    Sim::new(1).run(async |sim| {
        let sizes = SizeLimits { max_message_bytes: 1, ..SizeLimits::default() };
        let broker = sim.start(Cluster::new(1).sizes(sizes));
        let client = sim.connect(config(&broker)).await?;
        let seen = client.producer(TOPIC).await?.send("seen").await?;
        drop(client.producer(TOPIC).await?.send("unseen").await?);
        sim.sleep(SECOND).await;
        assert_eq!(seen.await.unwrap_err().fate(), Some(Fate::Rejected));
        assert_eq!(client.close().await.unwrap_err().failed_sends(), 1);
        Ok(())
    });
}

#[test]
fn a_first_message_that_takes_most_of_its_timeout_costs_those_behind_it_nothing() {
    Sim::new(1).run(async |sim| {
        let broker = sim.start(Cluster::new(1));
        fill(&broker, 0, 5, 8);
        let client = sim.connect(config(&broker)).await?;
        let mut consumer = client.consumer(TOPIC, CHANNEL).await?;
        for _ in 0..5 {
            let delivery = consumer.next().await.unwrap()?;
            sim.sleep(50 * SECOND).await;
            delivery.finish();
        }
        consumer.close().await?;
        assert_eq!((client.statistics().delivered, backlog(&broker)), (5, (0, 0)));
        Ok(())
    });
}

#[test]
fn a_handler_too_slow_for_its_window_wastes_no_work_on_messages_that_time_out() {
    for (mode, seconds) in [(AutoTouch::Queued, 10), (AutoTouch::Queued, 55), (AutoTouch::Never, 5)]
    {
        Sim::new(1).run(async |sim| {
            sim.set_time_limit(20_000 * SECOND);
            let broker = sim.start(Cluster::new(1));
            let count = 2500 / seconds as usize;
            fill(&broker, 0, count + 50, 8);
            let client = sim.connect(config(&broker).heartbeat(60 * SECOND)).await?;
            let opening = client.consumer(TOPIC, CHANNEL).max_in_flight(120).auto_touch(mode);
            let mut consumer = opening.await?;
            for _ in 0..count {
                let delivery = consumer.next().await.unwrap()?;
                sim.sleep(seconds * SECOND).await;
                delivery.finish();
            }
            assert!(sim.elapsed() < 2510 * SECOND, "the handler was left idle");
            consumer.close().await?;
            let finished = broker.with(|cluster, _| cluster.finished(TOPIC, CHANNEL).len());
            assert_eq!(finished, count, "{mode:?}, {seconds} s each");
            Ok(())
        });
    }
}

#[test]
fn a_slow_consumer_narrows_its_window_and_so_spends_few_attempts() {
    simulate(0..2, async |sim| {
        let broker = sim.start(Cluster::new(1));
        fill(&broker, 0, 500, 8);
        let client = sim.connect(config(&broker)).await?;
        let mut consumer = client.consumer(TOPIC, CHANNEL).max_attempts(3).await?;
        for _ in 0..500 {
            let delivery = consumer.next().await.unwrap()?;
            sim.sleep(10 * SECOND).await;
            delivery.finish();
        }
        check::within_bound("stale", consumer.control().statistics().unwrap().stale, 500)?;

        fill(&broker, 0, 3000, 8);
        finish(&sim, &mut consumer, 1500).await;
        sim.sleep(SECOND).await;
        assert_eq!(backlog(&broker), (500, 1000), "a quick consumer has its whole window again");
        Ok(())
    });
}
