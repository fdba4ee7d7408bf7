//! Faults that need exact timing, or minutes of it.

use tickmq_core::amqp::{Config, Message};
use tickmq_core::{ErrorKind, Fate, State, Subject};
use tickmq_sim::amqp::Cluster;
use tickmq_sim::{Fault, check, simulate};

use crate::{MINUTE, SECOND, start, stored};

#[test]
fn acknowledgements_made_one_by_one_go_out_together() {
    simulate(0..3, async |sim| {
        let (broker, client) = start(&sim, Cluster::new(1), |config| config).await?;
        client.declare_queue("q").await?;
        client.producer("q").await?.send_batch(["body"; 100]).await.await?;
        let mut consumer = client.consumer("q").await?;
        sim.sleep(MINUTE).await;
        let mut deliveries = consumer.next_many(100).await;
        let unsettled = deliveries.remove(98)?;
        deliveries.into_iter().for_each(|delivery| _ = delivery.unwrap().ack());
        sim.sleep(SECOND).await;
        assert_eq!(
            (broker.with(|cluster, _| cluster.acks_received()), stored(&broker, "q").len()),
            (2, 1)
        );
        drop(unsettled);
        Ok(())
    });
}

#[test]
fn what_a_dead_connection_still_holds_is_waited_for() {
    simulate(0..10, async |sim| {
        let (broker, client) = start(&sim, Cluster::new(1), |config| config).await?;
        client.declare_queue("mine").exclusive(true).await?;
        client.declare_queue("shared").await?;
        let _consumers =
            (client.consumer("mine").await?, client.consumer("shared").exclusive().await?);
        let mut changes = client.state_changes();

        // The client gives the silent connection up, and the broker never hears of that.
        let old = broker.connections()[0];
        broker.inject(Fault::Stall(old, tickmq_sim::model::Direction::ToClient));
        sim.sleep(15 * SECOND).await;
        broker.inject(Fault::Stall(old, tickmq_sim::model::Direction::ToBroker));
        let (mut was_locked, mut resumed) = (false, 0);
        while resumed < 2 {
            let change = check::progress(&sim, "recovery", MINUTE, changes.next()).await?.unwrap();
            match (change.subject, change.state) {
                (Subject::Resource(_), State::Recovering(cause)) => {
                    was_locked |= cause.kind() == ErrorKind::Conflict
                }
                (Subject::Consumer(_), State::Connected(_)) => resumed += 1,
                (_, state) => assert!(!matches!(state, State::Closed(_)), "{state:?}"),
            }
        }
        assert!(was_locked);
        Ok(())
    });
}

#[test]
fn a_queue_whose_node_is_down_is_not_reported_as_deleted() {
    simulate(0..5, async |sim| {
        let (broker, client) = start(&sim, Cluster::new(3), |config| config).await?;
        client.declare_queue("q").await?;
        client.producer("q").await?.send("kept").await?.await?;
        let elsewhere = sim.connect(Config::new(broker.endpoint(1))).await?;
        let mut consumer = elsewhere.consumer("q").await?;
        consumer.next().await.unwrap()?;
        broker.inject(Fault::Crash(0));
        let patient =
            sim.connect(Config::new(broker.endpoint(1)).request_timeout(2 * MINUTE)).await?;
        assert_eq!(patient.inspect_queue("q").await.unwrap_err().kind(), ErrorKind::Unavailable);
        sim.sleep(5 * MINUTE).await;
        broker.heal(Fault::Crash(0));
        assert_eq!(consumer.next_timeout(10 * SECOND).await.unwrap()?.body(), b"kept");
        Ok(())
    });
}

#[test]
fn a_window_full_of_bad_messages_is_not_sent_again_for_each() {
    simulate(0..2, async |sim| {
        let (_broker, client) = start(&sim, Cluster::new(1), |config| config).await?;
        client.declare_queue("q").await?;
        let limits = tickmq_core::SendLimits { timeout: 60 * MINUTE, ..Default::default() };
        let producer = client.producer("q").limits(limits).await?;
        let forged = (0..200).map(|_| Message::new("body").user_id("forged"));
        let error = producer.send_batch(forged).await.await.unwrap_err();
        assert_eq!((error.failed_sends(), error.fate()), (200, Some(Fate::Rejected)));
        assert!(client.statistics().resent <= 200);
        Ok(())
    });
}

#[test]
fn messages_framed_for_another_broker_fail_instead_of_breaking_the_connection() {
    simulate(0..3, async |sim| {
        let (broker, client) = start(&sim, Cluster::new(1), |config| config).await?;
        client.declare_queue("q").await?;
        let producer = client.producer("q").await?;
        broker.inject(Fault::Crash(0));
        let large = producer.send(&[0; 20_000]).await?;
        broker.with(|cluster, _| cluster.set_frame_max(8192));
        broker.heal(Fault::Crash(0));
        assert_eq!(large.await.unwrap_err().kind(), ErrorKind::TooLarge);
        Ok(producer.send(&[0; 20_000]).await?.await?)
    });
}

#[test]
fn a_close_under_an_alarm_ends_and_counts_what_is_left() {
    simulate(0..3, async |sim| {
        let (broker, client) = start(&sim, Cluster::new(1), |config| config).await?;
        client.declare_queue("q").await?;
        broker.with(|cluster, host| cluster.set_disk_alarm(host, true));
        let producer = client.producer("q").await?;
        drop(producer.send_batch(["body"; 1000]).await);
        let error = check::progress(&sim, "the close", MINUTE, client.close()).await?.unwrap_err();
        assert_eq!(error.failed_sends(), 1000);
        assert!(error.to_string().contains("low on disk"), "{error}");
        Ok(())
    });
}

#[test]
fn a_renewed_secret_is_used_from_then_on_and_a_revoked_one_ends_the_client() {
    simulate(0..3, async |sim| {
        let (broker, client) = start(&sim, Cluster::new(1), |config| config).await?;
        client.declare_queue("q").await?;
        let (producer, mut consumer) = (client.producer("q").await?, client.consumer("q").await?);
        broker.with(|cluster, _| cluster.set_password("second"));
        client.update_secret("second").await?;
        assert_eq!(
            client.update_secret("wrong").await.unwrap_err().kind(),
            ErrorKind::Authentication
        );
        producer.send("body").await?.await?;
        consumer.next().await.unwrap()?;

        broker.with(|cluster, _| cluster.set_password("third"));
        broker.reset_connections();
        assert_eq!(consumer.next().await.unwrap().unwrap_err().kind(), ErrorKind::Authentication);
        Ok(())
    });
}

#[test]
fn channels_are_limited_and_reused_and_an_idle_one_for_get_is_closed() {
    simulate(0..2, async |sim| {
        let (broker, client) =
            start(&sim, Cluster::new(1), |config| config.max_channels(3)).await?;
        client.declare_queue("q").await?;
        let (first, _second) = (client.consumer("q").await?, client.consumer("q").await?);
        assert_eq!(client.consumer("q").await.unwrap_err().kind(), ErrorKind::TooLarge);
        first.close().await?;
        assert!(client.get("q").await?.is_none());
        sim.sleep(MINUTE).await;
        assert_eq!(broker.with(|cluster, _| cluster.channel_count()), 2);
        Ok(())
    });
}

#[test]
fn a_dropped_get_puts_its_message_back() {
    simulate(0..10, async |sim| {
        let (_broker, client) = start(&sim, Cluster::new(1), |config| config).await?;
        client.declare_queue("q").await?;
        client.producer("q").await?.send("body").await?.await?;
        for wait in [0, 5] {
            let mut get = client.get("q");
            assert!(futures_lite::future::poll_once(&mut get).await.is_none());
            sim.sleep(wait * SECOND).await;
            drop(get);
            sim.sleep(5 * SECOND).await;
            assert_eq!(client.inspect_queue("q").await?.messages, 1);
        }
        Ok(())
    });
}
