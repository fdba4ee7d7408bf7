//! Whole workloads under random faults. Once the faults end, every promise must have held.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use tickmq_core::amqp::{
    Client, Config, Consumer, Delivery, ExchangeKind, Message, Offset, Producer, Requeue, Target,
};
use tickmq_core::{Error, ErrorKind, Fate, SendLimits};
use tickmq_sim::amqp::Cluster;
use tickmq_sim::check::{self, Sends};
use tickmq_sim::{Broker, Chaos, Outcome, Sim, simulate};

use crate::{MINUTE, SECOND, start, stored};

const BUSY_TIME: Duration = Duration::from_secs(3);

type Bodies = Rc<RefCell<Vec<Vec<u8>>>>;

#[test]
fn no_confirmed_message_is_lost_and_none_is_settled_for_the_application() {
    simulate(0..150, work_queue);
}

#[test]
fn the_topology_and_its_consumers_come_back() {
    simulate(0..100, passing_topology);
}

#[test]
fn a_stream_consumer_sees_every_offset_once() {
    simulate(0..50, stream_queue);
}

#[test]
fn requests_get_their_own_replies_and_transactions_are_whole() {
    simulate(0..50, requests_and_transactions);
}

#[test]
fn a_consumer_makes_way_for_replies_through_any_fault() {
    simulate(0..40, overfull_queue);
}

#[test]
fn sends_wait_for_the_topology_even_when_a_consumer_is_overfull() {
    Sim::new(21_999).run(work_queue);
}

#[test]
fn a_consumer_between_two_channels_gets_its_queue_back_after_a_loss() {
    Sim::new(44_602).run(passing_topology);
}

#[test]
fn the_return_of_a_timed_out_message_displaces_no_other() {
    Sim::new(37_630).run(work_queue);
}

#[test]
fn the_same_seed_gives_the_same_run() {
    let hash = |seed| Sim::new(seed).run(work_queue).trace_hash;
    assert_eq!(hash(1), hash(1));
    assert_ne!(hash(1), hash(2));
}

async fn start_any(sim: &Sim) -> Outcome<(Broker<Cluster>, Client)> {
    let mut rng = sim.rng();
    let (heartbeat, frame_max) = (SECOND * rng.u32(1..=5), [8192, 131_072][rng.usize(..2)]);
    let cluster = Cluster::new([1, 3][rng.usize(..2)]).max_message_bytes(20_000);
    start(sim, cluster, |config: Config| config.heartbeat(heartbeat).frame_max(frame_max)).await
}

/// Closes the client, after which the broker must hold nothing for it.
async fn finish(sim: &Sim, broker: &Broker<Cluster>, client: Client) -> Outcome {
    check::progress(sim, "the close", MINUTE, client.close()).await??;
    let is_clean = || broker.with(|cluster, _| cluster.channel_count()) == 0;
    Ok(check::eventually(sim, "the end of every channel", MINUTE, is_clean).await?)
}

/// Sends `count` messages in bursts. With `is_wild`, some cannot be routed or close the channel.
async fn produce(
    sim: Sim,
    producer: Producer,
    name: usize,
    count: usize,
    is_wild: bool,
    may_lose_binding: bool,
) -> Outcome<Sends> {
    let (mut rng, mut sends, mut bad) = (sim.rng(), Sends::default(), BTreeSet::new());
    for number in 0..count {
        let mut body = format!("{name}-{number} ").into_bytes();
        let flaw = if is_wild { rng.u8(..40) } else { u8::MAX };
        body.resize(
            match flaw {
                0 => 20_001,
                3 => 9000,
                _ => body.len(),
            },
            b'.',
        );
        let message = match flaw {
            1 => Message::new(&body).routing_key("nowhere"),
            2 => Message::new(&body).user_id("forged"),
            _ => Message::new(&body).header("number", number as i64).header("from", name as i64),
        };
        let sent = producer.send(message).await;
        bad.extend((flaw < 3).then(|| body.clone()));
        sends.record(body, sent);
        if rng.u8(..5) == 0 {
            sim.sleep_up_to(BUSY_TIME * 10 / count as u32).await;
        }
    }
    sends.settle(&sim, MINUTE).await?;
    assert!(sends.confirmed().all(|body| !bad.contains(body)), "a bad message was confirmed");
    let blamed = sends.failures().filter(|error| error.kind() != ErrorKind::Timeout);
    let blamed = blamed.filter(|error| !error.to_string().contains("a queue refused it"));
    let is_unbound = |error: &&Error| error.to_string().contains(r#"routing key "job""#);
    let blamed = blamed.filter(|error| !(may_lose_binding && is_unbound(error)));
    assert!(blamed.count() <= bad.len(), "a good message was blamed");
    Ok(sends)
}

/// Settles deliveries out of order. Those with a 7 in their number it never acknowledges.
async fn work(sim: Sim, mut consumer: Consumer, seen: Bodies) {
    let mut rng = sim.rng();
    while let Some(delivery) = consumer.next().await {
        let delivery: Delivery = delivery.unwrap();
        seen.borrow_mut().push(delivery.body().to_vec());
        let (pause, is_nacked) =
            (sim.sleep_up_to(SECOND / [5, 1000][rng.usize(..2)]), rng.u8(..10) == 0);
        sim.spawn(async move {
            pause.await;
            match (is_kept(delivery.body()), is_nacked) {
                (true, _) => drop(delivery),
                (_, true) => _ = delivery.nack(Requeue::Yes),
                (_, false) => _ = delivery.ack(),
            }
        });
    }
}

fn is_kept(body: &[u8]) -> bool {
    body[2..].starts_with(b"7 ")
}

async fn work_queue(sim: Sim) -> Outcome {
    let (mut rng, (broker, client)) = (sim.rng(), start_any(&sim).await?);
    let (is_durable, is_quorum) = (rng.bool(), rng.bool());
    client.declare_exchange("work", ExchangeKind::Direct).durable(is_durable).await?;
    // A transient exchange goes when every node is down. If another node is back before that of a
    // classic queue, RabbitMQ with Mnesia refuses to bind the queue (`{absent, Q, nodedown}` in
    // `rabbit_db_binding`). Until it can, a message really has no route.
    let may_lose_binding = !is_durable && !is_quorum && broker.url().contains(',');
    for queue in ["jobs", "audit"] {
        let declare = client.declare_queue(queue);
        if is_quorum { declare.quorum().delivery_limit(None) } else { declare }.await?;
        client.bind_queue(queue, "work").routing_key("job").await?;
    }
    let seen = Bodies::default();
    for _ in 0..rng.usize(1..=2) {
        let consumer = client
            .consumer("jobs")
            .prefetch(rng.u16(3..20))
            .max_unread_bytes(rng.usize(100..20_000));
        sim.spawn(work(sim.clone(), consumer.await?, seen.clone()));
    }
    let timeout = [3, 30][rng.usize(..2)] * SECOND;
    let limits = SendLimits { max_messages: rng.usize(1..30), max_bytes: 30_000, timeout };
    let mut producers = Vec::new();
    for name in 0..rng.usize(1..=2) {
        let producer =
            client.producer(Target::exchange("work").routing_key("job")).limits(limits).await?;
        producers.push(sim.spawn(produce(sim.clone(), producer, name, 25, true, may_lose_binding)));
    }
    let watched = client.clone();
    sim.always(move || {
        check::within_bound("unconfirmed bytes", watched.statistics().unconfirmed_bytes, 2 * 51_000)
    });

    broker.chaos(Chaos::default()).await;
    let mut all = Vec::new();
    for producer in producers {
        all.push(check::progress(&sim, "the producer", 20 * MINUTE, producer).await??);
    }
    let is_worked_off = || stored(&broker, "jobs").iter().all(|body| is_kept(body));
    let kept_count = || stored(&broker, "jobs").iter().filter(|body| is_kept(body)).count();
    // Copies of the kept messages can fill a prefetch, which is the application's own doing.
    check::eventually(&sim, "the consumers", 2 * MINUTE, || is_worked_off() || kept_count() >= 3)
        .await?;
    check::outcomes_add_up(client.statistics(), &all)?;
    finish(&sim, &broker, client).await?;

    let (audit, left) = (stored(&broker, "audit"), stored(&broker, "jobs"));
    // If a nack is lost with its connection, the resent message follows those that were taken.
    let refused = broker.with(|cluster, _| cluster.refused_bodies().to_vec());
    let never_refused = Vec::from_iter(audit.iter().filter(|body| !refused.contains(body)));
    for sends in &all {
        sends.nothing_lost(&audit)?;
        sends.order_kept(&never_refused)?;
        for body in sends.confirmed() {
            let is_handled = !is_kept(body) && seen.borrow().iter().any(|it| it == body);
            assert!(
                is_handled || left.iter().any(|it| it == body),
                "{} is gone",
                body[..6].escape_ascii()
            );
        }
    }
    Ok(())
}

/// Replies fall due behind a backlog, while faults interrupt the consumer's restart at any step.
async fn overfull_queue(sim: Sim) -> Outcome {
    const COUNT: u8 = 60;
    let (mut rng, (broker, client)) = (sim.rng(), start_any(&sim).await?);
    let declare = client.declare_queue("jobs");
    if rng.bool() { declare.quorum().delivery_limit(None) } else { declare }.await?;
    let bodies = (0..COUNT).map(|number| vec![number; 5000]);
    client.producer("jobs").await?.send_batch(bodies).await.await?;
    let (worker, asker) = (sim.clone(), client.clone());
    let handled = sim.spawn(async move {
        let mut handled = BTreeSet::new();
        while handled.len() < COUNT.into() {
            let bounded = asker.consumer("jobs").max_unread_bytes(10_000).max_buffered_bytes(0);
            let Ok(mut consumer) = bounded.await else {
                worker.sleep(SECOND).await;
                continue;
            };
            for _ in 0..rng.usize(1..10).min(usize::from(COUNT) - handled.len()) {
                let delivery = consumer.next().await.unwrap().unwrap();
                _ = asker.inspect_queue("jobs").await;
                worker.sleep_up_to(BUSY_TIME / 30).await;
                handled.insert(delivery.body()[0]);
                delivery.ack();
            }
        }
    });

    broker.chaos(Chaos::default()).await;
    check::progress(&sim, "the consumer", 10 * MINUTE, handled).await?;
    finish(&sim, &broker, client).await
}

async fn passing_topology(sim: Sim) -> Outcome {
    let (mut rng, (broker, client)) = (sim.rng(), start_any(&sim).await?);
    for exchange in ["front", "back"] {
        client
            .declare_exchange(exchange, ExchangeKind::Fanout)
            .durable(false)
            .auto_delete(true)
            .await?;
    }
    client.bind_exchange("back", "front").await?;
    let queues = [
        client.temporary_queue().await?.name,
        client.declare_queue("exclusive").exclusive(true).await?.name,
        client.declare_queue("auto-delete").auto_delete(true).await?.name,
        client.declare_queue("").await?.name,
    ];
    let mut consumers = Vec::new();
    for (queue, prefetch) in queues.iter().zip(1..) {
        client.bind_queue(queue, "back").await?;
        let consumer = client.consumer(queue).prefetch(prefetch);
        consumers.push(if rng.bool() { consumer.exclusive() } else { consumer }.await?);
    }
    let producer = client.producer(Target::exchange("front")).await?;

    broker.chaos(Chaos { faults: 6, ..Chaos::default() }).await;
    sim.sleep(MINUTE).await;
    producer.send("after the storm").await?.await?;
    for ((queue, consumer), prefetch) in queues.iter().zip(&mut consumers).zip(1..) {
        let delivery = consumer.next_timeout(10 * SECOND).await.ok_or("a consumer ended")??;
        assert_eq!(delivery.body(), b"after the storm");
        let name = client.queue_name(queue);
        assert_eq!(broker.with(|cluster, _| cluster.prefetches(&name)), [prefetch]);
    }
    assert_eq!(broker.with(|cluster, _| cluster.queue_names()).len(), queues.len());
    finish(&sim, &broker, client).await
}

async fn stream_queue(sim: Sim) -> Outcome {
    let (mut rng, (broker, client)) = (sim.rng(), start_any(&sim).await?);
    client.declare_queue("log").stream().await?;
    let start = [Offset::First, Offset::Next][rng.usize(..2)];
    let mut consumer = client.consumer("log").start(start).prefetch(rng.u16(1..10)).await?;
    let seen = Bodies::default();
    let (reader, log) = (sim.clone(), seen.clone());
    sim.spawn(async move {
        while let Some(delivery) = consumer.next().await.transpose().unwrap() {
            log.borrow_mut().push(delivery.body().to_vec());
            reader.sleep_up_to(SECOND / 10).await;
            delivery.ack();
        }
    });
    let sending =
        sim.spawn(produce(sim.clone(), client.producer("log").await?, 0, 25, false, false));

    broker.chaos(Chaos::default()).await;
    let sends = check::progress(&sim, "the producer", 2 * MINUTE, sending).await??;
    let has_caught_up = || seen.borrow().len() >= stored(&broker, "log").len();
    check::eventually(&sim, "the consumer", MINUTE, has_caught_up).await?;
    check::same_sequence(&stored(&broker, "log"), &seen.borrow())?;
    sends.nothing_lost(&seen.borrow())?;
    finish(&sim, &broker, client).await
}

async fn requests_and_transactions(sim: Sim) -> Outcome {
    let (broker, client) = start_any(&sim).await?;
    for queue in ["echo", "left", "right"] {
        client.declare_queue(queue).quorum().delivery_limit(None).await?;
    }
    let (mut requests, replies) =
        (client.consumer("echo").await?, client.producer(Target::exchange("")).await?);
    sim.spawn(async move {
        while let Some(request) = requests.next().await.transpose().unwrap() {
            if let Ok(confirm) =
                replies.send(Message::new(request.body()).in_reply_to(&request).unwrap()).await
            {
                let _ = confirm.await;
            }
            request.ack();
        }
    });
    let (requester, transaction) = (client.requester("echo").await?, client.transaction().await?);
    let calls = Vec::from_iter((0..15).map(|number: u8| {
        let (pause, requester) = (sim.sleep_up_to(BUSY_TIME), requester.with_timeout(2 * SECOND));
        sim.spawn(async move {
            pause.await;
            match requester.request(&[number]).await {
                Ok(reply) => assert_eq!(reply.body(), [number]),
                Err(error) => assert!(error.is_retryable() && error.fate().is_some(), "{error:?}"),
            }
        })
    }));
    let committer = sim.clone();
    let commits = sim.spawn(async move {
        let mut fates = Vec::new();
        for number in 0..10u8 {
            committer.sleep_up_to(BUSY_TIME / 5).await;
            ["left", "right"]
                .into_iter()
                .for_each(|queue| transaction.send(queue, &[number]).unwrap());
            fates.push((vec![number], transaction.commit().await.map_err(|error| error.fate())));
        }
        fates
    });

    broker.chaos(Chaos::default()).await;
    for call in calls {
        check::progress(&sim, "a request", MINUTE, call).await?;
    }
    let fates = check::progress(&sim, "the commits", 3 * MINUTE, commits).await?;
    sim.sleep(MINUTE).await;
    assert_eq!(requester.request("last").await?.body(), b"last");
    let left = stored(&broker, "left");
    check::same_sequence(&left, &stored(&broker, "right"))?;
    check::no_duplicates(&left)?;
    for (body, fate) in fates {
        assert!(
            fate == Err(Some(Fate::Unknown)) || fate.is_ok() == left.contains(&body),
            "{body:?}: {fate:?}"
        );
    }
    finish(&sim, &broker, client).await
}
