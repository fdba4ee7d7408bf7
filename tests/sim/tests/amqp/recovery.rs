//! What a recovery must not lose, repeat or get wrong.

use std::assert_matches;
use std::time::Duration;

use futures_lite::future::poll_once;
use tickmq_core::amqp::{Config, Message, Offset, Value};
use tickmq_core::{ErrorKind, Fate, State, Subject};
use tickmq_sim::amqp::Cluster;
use tickmq_sim::model::Direction;
use tickmq_sim::{Fault, check, simulate};

use crate::{MINUTE, SECOND, start};

#[test]
fn a_stream_consumer_that_started_at_an_age_misses_nothing_in_a_longer_outage() {
    simulate(0..3, async |sim| {
        let (broker, writer) = start(&sim, Cluster::new(2), |config| config).await?;
        writer.declare_queue("log").stream().await?;
        let reader = sim.connect(Config::new(broker.endpoint(1))).await?;
        let mut consumer = reader.consumer("log").start(Offset::Age(5 * SECOND)).await?;
        broker.inject(Fault::Crash(1));
        writer.producer("log").await?.send("meanwhile").await?.await?;
        sim.sleep(MINUTE).await;
        broker.heal(Fault::Crash(1));
        assert_eq!(consumer.next_timeout(MINUTE).await.unwrap()?.body(), b"meanwhile");
        Ok(())
    });
}

#[test]
fn a_stream_consumer_that_had_nothing_misses_nothing_when_it_is_slow_to_restart() {
    simulate(0..5, async |sim| {
        let (broker, writer) = start(&sim, Cluster::new(2), |config| config).await?;
        writer.declare_queue("log").stream().await?;
        let producer = writer.producer("log").await?;
        let reader = sim.connect(Config::new(broker.endpoint(1))).await?;
        let mut consumer = reader.consumer("log").start(Offset::Next).await?;
        broker.inject(Fault::Crash(1));
        producer.send("meanwhile").await?.await?;

        // The broker hears where to resume long after the client has worked that out.
        let channels = || broker.with(|cluster, _| cluster.channel_count());
        let before = channels();
        broker.heal(Fault::Crash(1));
        while channels() == before {
            sim.sleep(Duration::from_micros(50)).await;
        }
        let stall = Fault::Stall(*broker.connections().last().unwrap(), Direction::ToBroker);
        broker.inject(stall);
        sim.sleep(8 * SECOND).await;
        broker.heal(stall);
        assert_eq!(consumer.next_timeout(MINUTE).await.unwrap()?.body(), b"meanwhile");
        Ok(())
    });
}

#[test]
fn only_the_queue_whose_node_is_down_is_tried_again_and_its_return_is_told() {
    simulate(0..3, async |sim| {
        let (broker, client) = start(&sim, Cluster::new(2), |config| config).await?;
        client.declare_queue("homed").await?;
        client.declare_queue("replicated").quorum().await?;
        let mut changes = client.state_changes();
        // After a restart of the whole cluster, the broker refuses to declare such a queue.
        (0..2).for_each(|node| broker.inject(Fault::Crash(node)));
        broker.heal(Fault::Crash(1));
        sim.sleep(MINUTE).await;
        broker.with(|cluster, host| cluster.delete_queue(host, "replicated"));
        sim.sleep(MINUTE).await;
        broker.heal(Fault::Crash(0));
        sim.sleep(MINUTE).await;
        assert_eq!(broker.with(|cluster, _| cluster.queue_names()), ["homed"]);

        let mut states = Vec::new();
        while let Some(Some(change)) = poll_once(changes.next()).await {
            states.extend(matches!(change.subject, Subject::Resource(_)).then_some(change.state));
        }
        assert_matches!(states[..], [State::Recovering(_), State::Connected(_)]);
        Ok(())
    });
}

#[test]
fn a_queue_whose_node_was_killed_holds_up_no_other_work_and_costs_no_connection() {
    simulate(0..5, async |sim| {
        let (broker, client) = start(&sim, Cluster::new(3), |config| config).await?;
        client.declare_queue("homed").await?;
        client.declare_queue("replicated").quorum().await?;
        let (producer, mut consumer) =
            (client.producer("replicated").await?, client.consumer("replicated").await?);
        let mut stranded = client.consumer("homed").await?;
        broker.inject(Fault::Crash(0));
        producer.send("body").await?;
        assert_eq!(consumer.next_timeout(5 * SECOND).await.unwrap()?.body(), b"body");

        let recoveries = client.statistics().recoveries;
        for _ in 0..20 {
            assert_eq!(client.inspect_queue("homed").await.unwrap_err().kind(), ErrorKind::Timeout);
            client.inspect_queue("replicated").await?;
        }
        broker.heal(Fault::Crash(0));
        sim.sleep(5 * SECOND).await;
        client.producer("homed").await?.send("back").await?.await?;
        assert_eq!(stranded.next_timeout(5 * SECOND).await.unwrap()?.body(), b"back");
        assert_eq!(client.statistics().recoveries, recoveries);
        sim.sleep(SECOND).await;
        assert_eq!(broker.with(|cluster, _| cluster.channel_count()), 4);
        Ok(())
    });
}

#[test]
fn secrets_that_were_replaced_during_an_outage_are_never_sent() {
    simulate(0..3, async |sim| {
        let (broker, client) = start(&sim, Cluster::new(1), |config| config).await?;
        broker.inject(Fault::Crash(0));
        sim.sleep(5 * SECOND).await;
        for secret in ["second", "third"] {
            broker.with(|cluster, _| cluster.set_password(secret));
            assert_eq!(client.update_secret(secret).await.unwrap_err().kind(), ErrorKind::Timeout);
        }
        broker.heal(Fault::Crash(0));
        sim.sleep(MINUTE).await;
        assert_eq!((client.statistics().recoveries, client.statistics().connections), (1, 1));
        Ok(())
    });
}

#[test]
fn a_queue_whose_name_nobody_waited_for_is_deleted() {
    simulate(0..3, async |sim| {
        let (broker, client) = start(&sim, Cluster::new(1), |config| config).await?;
        client.declare_queue("q").await?;
        assert!(poll_once(client.temporary_queue().into_future()).await.is_none());
        for _ in 0..2 {
            sim.sleep(MINUTE).await;
            assert_eq!(broker.with(|cluster, _| cluster.queue_names()), ["q"]);
            broker.reset_connections();
        }
        Ok(())
    });
}

#[test]
fn a_commit_is_not_called_rejected_for_the_fault_of_another_channels_message() {
    simulate(0..3, async |sim| {
        let (_broker, client) = start(&sim, Cluster::new(1), |config| config).await?;
        client.declare_queue("log").stream().await?;
        let (producer, transaction) = (client.producer("log").await?, client.transaction().await?);
        let fatal = Message::new("").header("price", Value::Decimal { scale: 0, value: 1 });
        let _confirm = producer.send(fatal).await?;
        transaction.send("log", "innocent")?;
        assert_eq!(transaction.commit().await.unwrap_err().fate(), Some(Fate::Unknown));
        Ok(())
    });
}

#[test]
fn a_producer_and_a_consumer_tell_of_their_start_and_of_each_repair() {
    simulate(0..3, async |sim| {
        let (_broker, client) = start(&sim, Cluster::new(1), |config| config).await?;
        client.declare_queue("q").await?;
        let mut changes = client.state_changes();
        let (producer, _consumer) = (client.producer("q").await?, client.consumer("q").await?);
        producer.send(Message::new("").user_id("forged")).await?.await.unwrap_err();
        for expected in [
            r#"producer for "q" is at work"#,
            r#"consumer of "q" is at work"#,
            r#"producer for "q" is recovering"#,
            r#"producer for "q" is at work"#,
        ] {
            let change = check::progress(&sim, "a change", MINUTE, changes.next()).await?.unwrap();
            assert!(change.to_string().starts_with(expected), "{change}");
        }
        assert_eq!(client.statistics().recoveries, 1);
        Ok(())
    });
}
