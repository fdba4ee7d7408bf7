//! Producers: outcomes, back-pressure, frame limits and deduplication.

use tickmq_core::stream::wire::ServerFrame;
use tickmq_core::stream::{Code, Compression};
use tickmq_core::{ErrorKind, Fate, SendLimits, State};
use tickmq_sim::model::Direction;
use tickmq_sim::stream::Cluster;
use tickmq_sim::{Fault, Sim, check, simulate};

use crate::fixtures::*;

#[test]
fn under_a_disk_alarm_sends_wait_within_their_bound_and_consumers_go_on() {
    simulate(0..3, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1).heartbeat_seconds(1)).await?;
        let limits = SendLimits { max_bytes: 500_000, ..SendLimits::default() };
        let producer = client.producer(STREAM).limits(limits).await?;
        let (mut consumer, mut changes) = (from_first(&client).await?, client.state_changes());
        let watched = client.clone();
        sim.always(move || {
            check::within_bound("unconfirmed", watched.statistics().unconfirmed_bytes, 511_000)
        });
        broker.with(|cluster, host| cluster.set_disk_alarm(host, true));
        let flood =
            sim.spawn(async move { producer.send_batch(vec![vec![7; 10_000]; 100]).await.await });

        reach(&sim, &mut changes, 4 * SECOND, |state| matches!(state, State::Blocked(_))).await?;
        sim.sleep(10 * SECOND).await;
        append(&broker, ["from elsewhere"]);
        assert_eq!(take(&sim, &mut consumer, 1).await?, ["from elsewhere"]);
        assert!(!flood.is_finished());
        broker.heal_all();
        flood.await?;
        assert_eq!((stored(&broker).len(), client.statistics().recoveries), (101, 0));
        Ok(())
    });
}

#[test]
fn a_producer_that_opens_under_a_disk_alarm_waits_and_then_says_that_a_retry_can_help() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        broker.with(|cluster, host| cluster.set_disk_alarm(host, true));
        let error = client.producer(STREAM).await.unwrap_err();
        assert!(error.is_retryable() && error.to_string().contains("disk alarm"), "{error}");
        let opening = sim.spawn(client.producer(STREAM).into_future());
        sim.sleep(3 * SECOND).await;
        broker.heal_all();
        Ok(opening.await.map(drop)?)
    });
}

#[test]
fn closing_or_dropping_straight_after_1000_sends_stores_them_all() {
    simulate(0..4, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        let producer = client.producer(STREAM).await?;
        producer.send_batch(numbers(0..1000)).await;
        if sim.seed() % 2 == 0 {
            client.close().await?;
        } else {
            drop((client, producer));
            check::eventually(&sim, "the drain", SECOND, || broker.connections().is_empty())
                .await?;
        }
        assert_eq!(stored(&broker), numbers(0..1000));
        Ok(())
    });
}

#[test]
fn a_close_that_cannot_drain_counts_the_rest() {
    simulate(0..4, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        let producer = client.producer(STREAM).await?;
        broker.inject(Fault::Freeze(0));
        producer.send_batch(numbers(0..1000)).await;
        let closed = check::progress(&sim, "closing", 35 * SECOND, producer.close()).await?;
        assert_eq!(closed.unwrap_err().failed_sends(), 1000);
        Ok(())
    });
}

#[test]
fn a_named_producer_that_runs_three_times_stores_three_messages() {
    Sim::new(0).run(async |sim| {
        let (broker, config) = start(&sim, Cluster::new(1))?;
        for body in numbers(0..3) {
            let client = sim.connect(config.clone()).await?;
            client.producer(STREAM).name("shop").await?.send(body).await?.await?;
        }
        assert_eq!(stored(&broker), numbers(0..3));
        Ok(())
    });
}

#[test]
fn a_reopened_named_producer_does_not_reuse_ids_that_may_still_be_on_their_way() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        let limits = SendLimits { timeout: SECOND, ..SendLimits::default() };
        let first = client.producer(STREAM).name("shop").limits(limits).await?;
        broker.inject(Fault::Stall(publisher(&broker), Direction::ToBroker));
        assert_eq!(first.send("late").await?.await.unwrap_err().fate(), Some(Fate::Unknown));
        first.close().await?;

        let second = client.producer(STREAM).name("shop").await?;
        broker.heal_all();
        sim.sleep(SECOND).await;
        second.send("new").await?.await?;
        assert_eq!(stored(&broker), ["late", "new"]);
        Ok(())
    });
}

#[test]
fn a_named_super_stream_producer_that_restarts_loses_no_new_message() {
    Sim::new(0).run(async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(3)).await?;
        client.create_super_stream("invoices", 3).await?;
        for run in [numbers(0..20), numbers(20..40)] {
            let producer = client.super_producer("invoices").name("billing").await?;
            for body in run {
                producer.send(&body, &body).await?;
            }
            producer.close().await?;
        }
        let count = |n| broker.with(|cluster, _| cluster.bodies(&format!("invoices-{n}")).len());
        assert_eq!((0..3).map(count).sum::<usize>(), 40);
        Ok(())
    });
}

#[test]
fn the_same_id_in_flight_twice_gets_two_outcomes() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        let producer = client.producer(STREAM).name("shop").await?;
        let first = producer.send("first").id(7).await?;
        sim.sleep_up_to(MILLISECOND).await;
        producer.send("second").id(7).await?.await?;
        first.await?;
        assert_eq!(stored(&broker), ["first"]);
        Ok(())
    });
}

#[test]
fn a_confirm_is_never_taken_to_cover_earlier_ids() {
    Sim::new(0).run(async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        let producer = client.producer(STREAM).name("shop").await?;
        let peer = publisher(&broker);
        broker.inject(Fault::Stall(peer, Direction::ToBroker));
        let confirms: Vec<_> = producer.send_batch(numbers(0..3)).await.into_iter().collect();
        sim.sleep(SECOND).await;
        let ids = [3, 3, 99].into_iter().collect();
        forge(&broker, peer, &ServerFrame::PublishConfirm { publisher: 0, ids })?;
        let errors = vec![(2, Code::PRECONDITION_FAILED)];
        forge(&broker, peer, &ServerFrame::PublishError { publisher: 0, errors })?;
        sim.sleep(SECOND).await;
        let [first, second, third] = <[_; 3]>::try_from(confirms).expect("three were sent");
        assert!(!first.is_settled());
        assert_eq!(second.await.unwrap_err().fate(), Some(Fate::Rejected));
        Ok(third.await?)
    });
}

#[test]
fn frames_are_split_to_frame_max_and_a_message_too_large_fails_alone() {
    simulate(0..3, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1).frame_max(1024)).await?;
        let builder = client.producer(STREAM);
        let producer = match sim.seed() % 3 {
            0 => builder.await?,
            1 => builder.filter_by(|_| Some("a long filter value".to_owned())).await?,
            _ => builder.sub_entries(Compression::None).await?,
        };
        let confirms = producer.send_batch(["x"; 140]).await;
        let refused = producer.send(vec![0; 1024]).await.unwrap_err();
        assert_eq!((refused.kind(), refused.fate()), (ErrorKind::TooLarge, Some(Fate::NotSent)));
        confirms.await?;
        assert_eq!(stored(&broker).len(), 140);
        Ok(())
    });
}

#[test]
fn resent_sub_entries_keep_their_boundaries_and_so_are_stored_once() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        let producer = client.producer(STREAM).name("shop").sub_entries(Compression::None).await?;
        broker.inject(Fault::Stall(publisher(&broker), Direction::ToClient));
        for burst in numbers(0..30).chunks(3) {
            producer.send_batch(burst).await;
            sim.sleep(20 * MILLISECOND).await;
        }
        broker.suffer(Fault::Crash(0), SECOND).await;
        producer.flush().await?;
        assert!(client.statistics().resent > 0);
        assert_eq!(stored(&broker), numbers(0..30));
        Ok(())
    });
}

#[test]
fn a_window_above_the_brokers_50000_entries_is_paced_by_the_socket() {
    Sim::new(0).run(async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1).max_write_delay(SECOND)).await?;
        let limits = SendLimits { max_messages: 100_000, ..SendLimits::default() };
        client.producer(STREAM).limits(limits).await?.send_batch(vec![""; 80_000]).await.await?;
        assert_eq!(broker.with(|cluster, _| cluster.messages(STREAM).len()), 80_000);
        Ok(())
    });
}

#[test]
fn names_and_options_that_would_trap_the_broker_never_reach_it() {
    Sim::new(0).run(async |sim| {
        let (_, client) = connect(&sim, Cluster::new(1)).await?;
        let long = "n".repeat(256);
        let errors = [
            client.create_stream("two\nlines").await.unwrap_err(),
            client.create_stream(&long[..234]).await.unwrap_err(),
            client.create_stream("brief").max_age(std::time::Duration::ZERO).await.unwrap_err(),
            client.producer(STREAM).name(&long).await.unwrap_err(),
            from_first(&client).name(&long).await.unwrap_err(),
            client.store_offset(STREAM, &long, 0).await.unwrap_err(),
            from_first(&client).initial_credit(32_768).await.unwrap_err(),
            client
                .producer(STREAM)
                .sub_entries(Compression::None)
                .filter_by_property("k")
                .await
                .unwrap_err(),
        ];
        assert_eq!(errors.map(|error| error.kind()), [ErrorKind::InvalidInput; 8]);
        Ok(())
    });
}
