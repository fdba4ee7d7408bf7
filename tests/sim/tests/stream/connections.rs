//! Opening, keeping and losing connections.

use std::sync::atomic::{AtomicU32, Ordering};

use tickmq_core::stream::{Code, Config, Token};
use tickmq_core::{Endpoint, ErrorKind, State};
use tickmq_sim::model::Direction;
use tickmq_sim::stream::Cluster;
use tickmq_sim::{Fault, Network, Sim, check, simulate};

use crate::fixtures::*;

#[test]
fn producing_and_consuming_carry_on_through_a_crash() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1).max_chunk_entries(5)).await?;
        let producer = client.producer(STREAM).name("shop").await?;
        let mut consumer = from_first(&client).await?;
        let confirms = producer.send_batch(numbers(0..200)).await;
        sim.sleep_up_to(10 * MILLISECOND).await;
        broker.suffer(Fault::Crash(0), 5 * SECOND).await;
        confirms.await?;
        assert_eq!(stored(&broker), numbers(0..200));
        assert_eq!(take(&sim, &mut consumer, 200).await?, numbers(0..200));
        Ok(())
    });
}

#[test]
fn a_frozen_broker_is_noticed_in_five_seconds_and_work_resumes_with_it() {
    simulate(SEEDS, async |sim| {
        let (broker, config) = start(&sim, Cluster::new(1))?;
        let client = sim.connect(config.heartbeat(2 * SECOND).request_timeout(3 * SECOND)).await?;
        let producer = client.producer(STREAM).await?;
        let mut changes = client.state_changes();
        sim.sleep_up_to(4 * SECOND).await;
        broker.inject(Fault::Freeze(0));
        reach(&sim, &mut changes, 5 * SECOND, |state| matches!(state, State::Recovering(_)))
            .await?;
        let confirm = producer.send("waits").await?;
        let asked = check::progress(&sim, "a request", 4 * SECOND, client.metadata(STREAM)).await?;
        assert!(asked.unwrap_err().is_retryable());
        broker.heal_all();
        Ok(check::progress(&sim, "the confirm", 3 * SECOND, confirm).await??)
    });
}

#[test]
fn a_half_open_connection_is_replaced_after_two_heartbeats() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1).heartbeat_seconds(2)).await?;
        let mut consumer = from_first(&client).await?;
        broker.inject(Fault::HalfOpen(subscriber(&broker)));
        append(&broker, ["unheard"]);
        check::progress(&sim, "the delivery", 5 * SECOND, next(&sim, &mut consumer)).await??;
        Ok(())
    });
}

#[test]
fn an_idle_hour_costs_no_connection() {
    Sim::new(0).run(async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        let _open = (client.producer(STREAM).await?, from_first(&client).await?);
        let before = broker.connections();
        sim.sleep(3600 * SECOND).await;
        assert_eq!((broker.connections(), client.statistics().recoveries), (before, 0));
        Ok(())
    });
}

#[test]
fn a_handler_that_takes_ten_heartbeats_keeps_its_connection_though_the_broker_sends_none() {
    simulate(0..3, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1).heartbeat_seconds(1)).await?;
        let mut consumer = from_first(&client).initial_credit(1000).await?;
        for number in numbers(0..40) {
            append(&broker, [number]);
            sim.sleep(SECOND / 4).await;
        }
        assert_eq!(take(&sim, &mut consumer, 40).await?, numbers(0..40));
        assert_eq!(client.statistics().recoveries, 0);
        Ok(())
    });
}

#[test]
fn a_first_connection_that_fails_names_its_cause_and_is_not_retried() {
    Sim::new(0).run(async |sim| {
        let (broker, config) = start(&sim, Cluster::new(1))?;
        let cases = [
            (config.clone().credentials("guest", "wrong"), ErrorKind::Authentication),
            (config.virtual_host("elsewhere"), ErrorKind::AccessRefused),
            (Config::new(Endpoint::new("rabbit0", 1)), ErrorKind::Connect),
            (Config::new(Endpoint::new("nowhere", 5552)), ErrorKind::Connect),
        ];
        for (config, kind) in cases {
            let refused =
                check::progress(&sim, "connecting", 4 * SECOND, sim.connect(config)).await?;
            assert_eq!(refused.unwrap_err().kind(), kind);
        }
        sim.sleep(SECOND).await;
        assert_eq!(broker.connections(), []);
        Ok(())
    });
}

#[test]
fn a_late_reply_reaches_no_other_request() {
    simulate(SEEDS, async |sim| {
        let (broker, config) = start(&sim, Cluster::new(1))?;
        let client = sim.connect(config.request_timeout(SECOND)).await?;
        client.store_offset(STREAM, "slow", 1).await?;
        client.store_offset(STREAM, "quick", 2).await?;
        broker.inject(Fault::Stall(LOCATOR, Direction::ToClient));
        assert!(client.query_offset(STREAM, "slow").await.unwrap_err().is_retryable());
        broker.heal_all();
        assert_eq!(client.query_offset(STREAM, "quick").await?, Some(2));
        Ok(())
    });
}

#[test]
fn bytes_one_at_a_time_or_all_in_one_read_give_the_same_result() {
    for max_read_bytes in [1, usize::MAX] {
        Sim::new(0).run(async |sim| {
            sim.set_network(Network { max_read_bytes, ..Network::STEADY });
            let (_, client) = connect(&sim, Cluster::new(1)).await?;
            client.producer(STREAM).await?.send_batch(numbers(0..20)).await.await?;
            // The first chunk, or the activation, follows the response to Subscribe at once.
            for builder in [from_first(&client), from_first(&client).name("group").single_active()]
            {
                assert_eq!(take(&sim, &mut builder.await?, 20).await?, numbers(0..20));
            }
            Ok(())
        });
    }
}

#[test]
fn a_close_from_the_broker_is_answered_and_repaired() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        let producer = client.producer(STREAM).await?;
        let peer = publisher(&broker);
        broker
            .with(|cluster, host| cluster.dismiss(host, peer, Code::INTERNAL_ERROR, "restarting"));
        check::progress(&sim, "the confirm", SECOND, producer.send("one").await?).await??;
        assert!(!broker.connections().contains(&peer));
        Ok(())
    });
}

#[test]
fn without_recovery_a_lost_connection_ends_every_wait() {
    simulate(SEEDS, async |sim| {
        let (broker, config) = start(&sim, Cluster::new(1))?;
        let client = sim.connect(config.recovery(false)).await?;
        let (producer, mut consumer) = (client.producer(STREAM).await?, from_first(&client).await?);
        let confirm = producer.send("cut off").await?;
        broker.inject(Fault::Crash(0));
        let outcome = check::progress(&sim, "the outcome", SECOND, confirm).await?;
        assert!(outcome.unwrap_err().fate().is_some());
        assert_eq!(next_error(&sim, &mut consumer).await?.kind(), ErrorKind::ConnectionLost);
        Ok(())
    });
}

#[test]
fn tokens_are_refreshed_before_they_expire_on_every_connection() {
    Sim::new(0).run(async |sim| {
        // A token is fetched every 40 s and lasts 60 s.
        let expiring =
            |cluster: Cluster, n: u32| cluster.token("app", &n.to_string(), (61 + 40 * n) * SECOND);
        let (broker, config) = start(&sim, (0..10).fold(Cluster::new(1), expiring))?;
        let fetched = AtomicU32::new(0);
        let fetch = move || {
            let secret = fetched.fetch_add(1, Ordering::Relaxed).to_string().into();
            async move { Ok::<_, String>(Token { secret, lifetime: 60 * SECOND }) }
        };
        let client = sim.connect(config.token_source("app", fetch)).await?;
        let _open = (client.producer(STREAM).await?, from_first(&client).await?);
        let before = broker.connections();
        sim.sleep(300 * SECOND).await;
        assert_eq!(broker.connections(), before);
        Ok(())
    });
}

#[test]
fn a_refused_secret_leaves_the_old_one_in_force() {
    simulate(SEEDS, async |sim| {
        let (_, client) = connect(&sim, Cluster::new(1)).await?;
        let producer = client.producer(STREAM).await?;
        assert_eq!(
            client.update_secret("wrong").await.unwrap_err().kind(),
            ErrorKind::Authentication
        );
        client.metadata(STREAM).await?;
        Ok(producer.send("still here").await?.await?)
    });
}

#[test]
fn a_secret_update_during_a_disk_alarm_succeeds_on_a_new_connection() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1).user("guest", "new")).await?;
        broker.with(|cluster, host| cluster.set_disk_alarm(host, true));
        Ok(client.update_secret("new").await?)
    });
}

#[test]
fn a_feature_that_an_old_broker_lacks_is_a_clear_error_and_the_rest_works() {
    Sim::new(0).run(async |sim| {
        let (_, client) = connect(&sim, Cluster::new(1).version(3, 9, 29)).await?;
        let filter = tickmq_core::stream::Filter::by_property("colour", ["red"]);
        let errors = [
            client.stream_statistics(STREAM).await.unwrap_err(),
            client.create_super_stream("invoices", 2).await.unwrap_err(),
            client.partitions("invoices").await.unwrap_err(),
            client.update_secret("guest").await.unwrap_err(),
            client.producer(STREAM).filter_by_property("colour").await.unwrap_err(),
            from_first(&client).filter(filter).await.unwrap_err(),
            from_first(&client).name("group").single_active().await.unwrap_err(),
        ];
        assert_eq!(errors.map(|error| error.kind()), [ErrorKind::Unsupported; 7]);
        let mut consumer = client.consumer(STREAM).await?;
        client.producer(STREAM).await?.send("plain").await?.await?;
        assert_eq!(take(&sim, &mut consumer, 1).await?, ["plain"]);
        Ok(())
    });
}
