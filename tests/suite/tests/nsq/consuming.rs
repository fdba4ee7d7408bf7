//! Deliveries, their settlement, and the sharing of slots.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use tickmq_core::nsq::{Abandoned, AutoTouch, Client, Config, Consumer};
use tickmq_core::{Backoff, ErrorKind, Settlement};
use tickmq_suite::{Outcome, Runtime, scenarios, unique};

use crate::brokers::Broker;
use crate::{CHANNEL, MILLISECOND, SECOND, finish, next, numbered};

scenarios!([model, nsqd]:
    each_channel_gets_every_message,
    a_close_requeues_what_is_held,
    max_in_flight_can_pause_and_resume_and_tells_of_starvation,
    one_slot_serves_two_nsqd,
    a_failure_backs_off_and_the_message_comes_again,
    no_message_is_given_up_unless_asked_and_then_it_is_handed_over,
    discovery_finds_each_nsqd_as_the_topic_appears_there,
);
scenarios!([model, nsqd] on [tokio_current]:
    a_late_finish_is_counted_and_the_connection_lives,
    touched_messages_outlive_their_timeout,
    a_dropped_delivery_comes_again,
    a_sample_is_a_part_and_the_rest_is_gone,
    an_ephemeral_topic_is_discovered_like_any_other,
);

/// A client of one nsqd, after it has published `count` messages there.
async fn filled(rt: Runtime, config: Config, topic: &str, count: usize) -> Outcome<Client> {
    let client = rt.connect(config).await?;
    client.producer(topic).await?.send_batch(numbered(count)).await.await?;
    Ok(client)
}

async fn each_channel_gets_every_message(rt: Runtime, broker: Broker) -> Outcome {
    let (client, topic) = (rt.connect(broker.both()).await?, unique("channels"));
    let mut tasks = Vec::new();
    for channel in [CHANNEL, "audit"] {
        let mut consumer = client.consumer(&topic, channel).await?;
        tasks.push(rt.spawn(async move { finish(&mut consumer, 300).await }));
    }
    client.producer(&topic).await?.send_batch(numbered(300)).await.await?;
    for task in tasks {
        assert_eq!(task.await?, numbered(300));
    }
    Ok(client.close().await?)
}

async fn a_close_requeues_what_is_held(rt: Runtime, broker: Broker) -> Outcome {
    let topic = unique("requeued");
    let client = filled(rt, broker.only(0), &topic, 2000).await?;
    let mut consumer = client.consumer(&topic, CHANNEL).await?;
    finish(&mut consumer, 10).await?;
    let held = next(&mut consumer).await?;
    consumer.control().close().await?;
    assert_eq!(held.finish(), Settlement::Stale);
    assert!(consumer.next().await.is_none());
    assert_eq!(broker.backlog(&topic).1, 0);
    rt.until(async || broker.backlog(&topic) == (1990, 0)).await;
    Ok(client.close().await?)
}

async fn max_in_flight_can_pause_and_resume_and_tells_of_starvation(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let topic = unique("paused");
    let client = filled(rt, broker.only(0), &topic, 10).await?;
    let mut consumer = client.consumer(&topic, CHANNEL).max_in_flight(0).await?;
    let control = consumer.control().clone();
    let mut held = Vec::new();
    for slots in [3, 0] {
        let waited = consumer.next_timeout(100 * MILLISECOND).await.unwrap();
        assert_eq!(waited.unwrap_err().kind(), ErrorKind::Timeout);
        assert_eq!(control.is_starved(), slots == 0);
        control.set_max_in_flight(slots);
        for _ in 0..slots {
            held.push(next(&mut consumer).await?);
        }
    }
    assert_eq!(broker.backlog(&topic), (7, 3));
    control.set_max_in_flight(100);
    finish(&mut consumer, 7).await?;
    let statistics = control.statistics().unwrap();
    assert_eq!((statistics.delivered, statistics.finished, statistics.in_flight), (10, 7, 3));
    Ok(client.close().await?)
}

async fn one_slot_serves_two_nsqd(rt: Runtime, broker: Broker) -> Outcome {
    let topic = unique("turns");
    for node in 0..2 {
        filled(rt, broker.only(node), &topic, 2000).await?;
    }
    let client = rt.connect(broker.both()).await?;
    let mut consumer =
        client.consumer(&topic, CHANNEL).max_in_flight(1).longest_turn(200 * MILLISECOND).await?;
    let mut served = BTreeSet::new();
    for _ in 0..1000 {
        let delivery = next(&mut consumer).await?;
        served.insert(delivery.nsqd().clone());
        rt.sleep(2 * MILLISECOND).await;
        delivery.finish();
        if served.len() == 2 {
            return Ok(client.close().await?);
        }
    }
    panic!("only {served:?} was served");
}

async fn a_failure_backs_off_and_the_message_comes_again(rt: Runtime, broker: Broker) -> Outcome {
    let topic = unique("backoff");
    let client = filled(rt, broker.only(0), &topic, 1).await?;
    let pauses = Backoff { initial: 400 * MILLISECOND, max: SECOND };
    let mut consumer =
        client.consumer(&topic, CHANNEL).max_in_flight(1).failure_backoff(pauses).await?;
    let (first, start) = (next(&mut consumer).await?, Instant::now());
    let id = first.id();
    first.requeue_after(Duration::ZERO);
    let is_backing_off =
        |consumer: &Consumer| consumer.control().statistics().unwrap().is_backing_off;
    assert!(is_backing_off(&consumer));
    let second = next(&mut consumer).await?;
    assert!(start.elapsed() >= 200 * MILLISECOND);
    assert_eq!((second.id(), second.attempts()), (id, 2));
    second.finish();
    assert!(!is_backing_off(&consumer));
    Ok(client.close().await?)
}

async fn no_message_is_given_up_unless_asked_and_then_it_is_handed_over(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let topic = unique("attempts");
    let client = filled(rt, broker.only(0), &topic, 1).await?;
    let mut patient = client.consumer(&topic, CHANNEL).max_in_flight(1).await?;
    for attempt in 1..=20 {
        let delivery = next(&mut patient).await?;
        assert_eq!(delivery.attempts(), attempt);
        delivery.postpone(Duration::ZERO);
    }
    patient.close().await?;

    let mut strict = client.consumer(&topic, CHANNEL).max_attempts(5).await?;
    let error = strict.next().await.unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::BadMessage);
    assert_eq!(error.detail::<Abandoned>().unwrap().body, "000000");
    client.producer(&topic).await?.send("next").await?;
    assert_eq!(finish(&mut strict, 1).await?, ["next"]);
    client.close().await?;
    assert_eq!(broker.backlog(&topic), (0, 0));
    Ok(())
}

async fn discovery_finds_each_nsqd_as_the_topic_appears_there(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let config = Config::from_url(&broker.lookupd_url())?.lookupd_interval(100 * MILLISECOND);
    let (client, topic) = (rt.connect(config).await?, unique("discovered"));
    let mut consumer = client.consumer(&topic, CHANNEL).await?;
    for node in 0..2 {
        filled(rt, broker.only(node), &topic, 1).await?;
        let delivery = next(&mut consumer).await?;
        assert_eq!(*delivery.nsqd(), broker.endpoint(node));
        delivery.finish();
    }
    client.producer(&topic).await?.send("through a listed nsqd").await?.await?;
    assert_eq!(finish(&mut consumer, 1).await?, ["through a listed nsqd"]);
    Ok(client.close().await?)
}

async fn a_late_finish_is_counted_and_the_connection_lives(rt: Runtime, broker: Broker) -> Outcome {
    let topic = unique("late");
    let client = filled(rt, broker.only(0), &topic, 1).await?;
    let mut consumer = client.consumer(&topic, CHANNEL).message_timeout(SECOND).await?;
    let (first, second) = (next(&mut consumer).await?, next(&mut consumer).await?);
    assert_eq!((second.id(), second.attempts()), (first.id(), 2));
    assert_eq!([first.finish(), second.finish()], [Settlement::Accepted; 2]);
    rt.until(async || consumer.control().statistics().unwrap().late == 1).await;
    client.producer(&topic).await?.send("alive").await?.await?;
    assert_eq!(finish(&mut consumer, 1).await?, ["alive"]);
    assert_eq!(client.statistics().recoveries, 0);
    Ok(client.close().await?)
}

async fn touched_messages_outlive_their_timeout(rt: Runtime, broker: Broker) -> Outcome {
    let (client, topic) = (rt.connect(broker.only(0).heartbeat(SECOND)).await?, unique("touched"));
    let open = |channel, mode| {
        client.consumer(&topic, channel).message_timeout(2 * SECOND).auto_touch(mode)
    };
    let mut by_hand = open("by-hand", AutoTouch::Never).await?;
    let mut automatic = open("automatic", AutoTouch::All).await?;
    let mut untouched = open("untouched", AutoTouch::Never).await?;
    client.producer(&topic).await?.send("slow").await?;
    let held = [next(&mut by_hand).await?, next(&mut automatic).await?];
    // The second redelivery elsewhere shows that nsqd has had time to time these out.
    let mut redeliveries = Vec::new();
    while redeliveries.len() < 3 {
        assert_eq!(held[0].touch(), Settlement::Accepted);
        redeliveries.extend(untouched.next_timeout(200 * MILLISECOND).await.unwrap());
    }
    for consumer in [&by_hand, &automatic] {
        assert_eq!(consumer.control().statistics().unwrap().delivered, 1);
    }
    assert_eq!(client.statistics().recoveries, 0);
    Ok(client.close().await?)
}

async fn a_dropped_delivery_comes_again(rt: Runtime, broker: Broker) -> Outcome {
    let topic = unique("dropped");
    let client = filled(rt, broker.only(0), &topic, 1).await?;
    let mut consumer = client.consumer(&topic, CHANNEL).await?;
    drop(next(&mut consumer).await?);
    let again = next(&mut consumer).await?;
    drop(consumer);
    assert_eq!(again.attempts(), 2);
    assert_eq!(again.finish(), Settlement::Accepted, "a delivery keeps its consumer open");
    client.close().await?;
    assert_eq!(broker.backlog(&topic), (0, 0));
    Ok(())
}

async fn an_ephemeral_topic_is_discovered_like_any_other(rt: Runtime, broker: Broker) -> Outcome {
    let config = Config::from_url(&broker.lookupd_url())?;
    let (client, topic) = (rt.connect(config).await?, unique("brief") + "#ephemeral");
    client.producer(&topic).await?.send("fleeting").await?.await?;
    let mut consumer = client.consumer(&topic, "tap#ephemeral").await?;
    assert_eq!(finish(&mut consumer, 1).await?, ["fleeting"]);
    Ok(client.close().await?)
}

async fn a_sample_is_a_part_and_the_rest_is_gone(rt: Runtime, broker: Broker) -> Outcome {
    let topic = unique("sampled");
    let client = filled(rt, broker.only(0), &topic, 1000).await?;
    let unbuffered = client.consumer(&topic, CHANNEL).output_buffer_bytes(0);
    let mut consumer = unbuffered.lossy_sample_rate(20).await?;
    finish(&mut consumer, 100).await?;
    rt.until(async || broker.backlog(&topic).0 == 0).await;
    assert!(broker.backlog(&topic).1 < 300);
    Ok(client.close().await?)
}

scenarios!([model, nsqd] on [tokio_current]: messages_that_timed_out_unread_are_passed_over);

async fn messages_that_timed_out_unread_are_passed_over(rt: Runtime, broker: Broker) -> Outcome {
    let topic = unique("stale");
    let client = filled(rt, broker.only(0), &topic, 3).await?;
    let opening = client.consumer(&topic, CHANNEL).message_timeout(SECOND);
    let mut consumer = opening.auto_touch(AutoTouch::Never).await?;
    rt.until(async || client.statistics().delivered > 3).await;
    assert!(next(&mut consumer).await?.attempts() > 1);
    assert!(consumer.control().statistics().unwrap().stale >= 3);
    Ok(client.close().await?)
}
