//! Producers and consumers on several nsqd, under faults drawn from the seed.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use tickmq_core::bytes::Bytes;
use tickmq_core::nsq::wire::SizeLimits;
use tickmq_core::nsq::{AutoTouch, Client, Compression, Consumer, Delivery, Message, Producer};
use tickmq_core::{Backoff, SendLimits};
use tickmq_sim::check::{self, Sends, eventually, progress};
use tickmq_sim::nsq::Cluster;
use tickmq_sim::{Broker, Chaos, Outcome, Rng, Sim, simulate};

use crate::{CHANNEL, MILLISECOND, SECOND, TOPIC, backlog, config, discovery};

const MAX_MESSAGE_BYTES: usize = 300;

/// The bodies that a handler has said are done.
type Done = Rc<RefCell<BTreeSet<Bytes>>>;

#[test]
fn nothing_is_lost_and_work_resumes_whatever_goes_wrong() {
    simulate(0..250, scenario);
}

#[test]
fn a_seed_repeats_exactly() {
    let hash = |seed| Sim::new(seed).run(scenario).trace_hash;
    assert_eq!([1, 2, 3].map(hash), [1, 2, 3].map(hash));
    assert_ne!(hash(1), hash(2));
}

async fn scenario(sim: Sim) -> Outcome {
    let mut rng = sim.rng();
    let (broker, client) = start(&sim, &mut rng).await?;
    let done = Done::default();
    let mut controls = Vec::new();
    for _ in 0..rng.usize(1..=2) {
        let consumer = open_consumer(&client, &mut rng).await?;
        controls.push(consumer.control().clone());
        sim.spawn(consume(sim.clone(), consumer, done.clone()));
    }
    let limits = SendLimits {
        max_messages: pick(&mut rng, [1, 5, 10_000]),
        timeout: pick(&mut rng, [1, 30]) * SECOND,
        ..SendLimits::default()
    };
    let producer = client.producer(TOPIC).limits(limits).await?;
    let tasks = [producer.clone(), client.producer(TOPIC).limits(limits).await?]
        .into_iter()
        .enumerate()
        .map(|(number, producer)| sim.spawn(produce(sim.clone(), producer, number)));
    let tasks: Vec<_> = tasks.collect();
    let watched = client.clone();
    sim.always(move || {
        let unconfirmed = watched.statistics().unconfirmed;
        check::within_bound("unconfirmed", unconfirmed, 2 * limits.max_messages as u64)
    });

    // Meanwhile the application changes its mind, or gives up altogether.
    let quits = rng.u8(..6) == 0;
    let meddler = sim.spawn({
        let (sim, client, control) = (sim.clone(), client.clone(), controls[0].clone());
        let slots = pick(&mut rng, [1, 3, 50]);
        async move {
            sim.sleep_up_to(2 * SECOND).await;
            control.set_max_in_flight(0);
            sim.sleep_up_to(SECOND).await;
            control.set_max_in_flight(slots);
            !quits || sim.timeout(40 * SECOND, client.close()).await.is_some()
        }
    });
    broker.chaos(Chaos::default()).await;
    assert!(meddler.await, "the close did not end");

    let mut all = Vec::new();
    for task in tasks {
        let mut sends = progress(&sim, "producing", 120 * SECOND, task).await?;
        sends.settle(&sim, 35 * SECOND).await?;
        all.push(sends);
    }
    check::outcomes_add_up(client.statistics(), &all)?;
    if !quits {
        // Every connection that died unnoticed has been found out by now.
        sim.sleep(12 * SECOND).await;
        producer.send("after the faults").await?.await?;
        eventually(&sim, "an empty channel", 600 * SECOND, || backlog(&broker) == (0, 0)).await?;
    }
    let (published, finished) =
        broker.with(|cluster, _| (cluster.published(TOPIC), cluster.finished(TOPIC, CHANNEL)));
    all.iter().try_for_each(|sends| sends.nothing_lost(&published))?;
    assert!(finished.iter().all(|body| done.borrow().contains(body)), "finished without a word");
    if !quits {
        eventually(&sim, "every message handled", 60 * SECOND, || {
            published.iter().all(|body| done.borrow().contains(body))
        })
        .await?;
        close_in_mid_flow(&sim, &broker, &client).await?;
    }
    Ok(())
}

async fn start(sim: &Sim, rng: &mut Rng) -> tickmq_core::Result<(Broker<Cluster>, Client)> {
    let (lookupd, has_auth) = (rng.usize(..=2), rng.u8(..4) == 0);
    let sizes = SizeLimits {
        max_message_bytes: MAX_MESSAGE_BYTES,
        max_body_bytes: pick(rng, [700, 5 << 20]),
    };
    let cluster = Cluster::new(rng.usize(2..=4)).lookupd(lookupd).sizes(sizes);
    let cluster = cluster.max_rdy_count(pick(rng, [2, 2500, 2500]));
    let broker = sim.start(if has_auth { cluster.auth("sesame", TOPIC) } else { cluster });
    let config = if lookupd > 0 { discovery(&broker) } else { config(&broker) };
    let config = config.secret("sesame").heartbeat(pick(rng, [1, 2, 5]) * SECOND).compression(
        match rng.u8(..16) {
            0 => Compression::Snappy,
            1 => Compression::Deflate(1),
            _ => Compression::None,
        },
    );
    let config = config.connect_timeout(2 * SECOND).request_timeout(pick(rng, [1, 10]) * SECOND);
    Ok((broker, sim.connect(config).await?))
}

async fn open_consumer(client: &Client, rng: &mut Rng) -> tickmq_core::Result<Consumer> {
    let pauses = Backoff { initial: 50 * MILLISECOND, max: SECOND };
    client
        .consumer(TOPIC, CHANNEL)
        .max_in_flight(pick(rng, [1, 2, 5, 100]))
        .max_unread_bytes(pick(rng, [100, 8 << 20]))
        .message_timeout(pick(rng, [2, 5]) * SECOND)
        .auto_touch(pick(rng, [AutoTouch::Never, AutoTouch::Queued, AutoTouch::All]))
        .requeue_delay(20 * MILLISECOND)
        .failure_backoff(rng.bool().then_some(pauses))
        .await
}

async fn produce(sim: Sim, producer: Producer, number: usize) -> Sends {
    let (mut rng, mut sends) = (sim.rng(), Sends::default());
    for at in 0..rng.usize(5..20) {
        let mut body = format!("{number}-{at} ").into_bytes();
        body.resize(
            if rng.u8(..25) == 0 { MAX_MESSAGE_BYTES + 1 } else { rng.usize(8..200) },
            b'.',
        );
        let sent = match rng.u8(..10) {
            0 => producer.send(Message::new(&body).delay(200 * MILLISECOND)).await,
            1 => producer.send_atomic([format!("with {number}-{at}").as_bytes(), &body]).await,
            _ => producer.send(&body).await,
        };
        sends.record(body, sent);
        if rng.u8(..3) == 0 {
            sim.sleep_up_to(SECOND).await;
        }
    }
    sends
}

async fn consume(sim: Sim, mut consumer: Consumer, done: Done) {
    let mut rng = sim.rng();
    while let Some(delivery) = consumer.next().await {
        match delivery {
            Ok(delivery) if rng.bool() => handle(sim.clone(), delivery, done.clone()).await,
            Ok(delivery) => drop(sim.spawn(handle(sim.clone(), delivery, done.clone()))),
            Err(error) => sim.fail(error),
        }
    }
}

async fn handle(sim: Sim, delivery: Delivery, done: Done) {
    let mut rng = sim.rng();
    sim.sleep_up_to(if rng.u8(..40) == 0 { 6 * SECOND } else { 5 * MILLISECOND }).await;
    match rng.u8(..24) {
        0 => _ = delivery.requeue(),
        1 => _ = delivery.postpone(50 * MILLISECOND),
        2 => _ = delivery.touch(),
        _ => {
            done.borrow_mut().insert(Bytes::copy_from_slice(delivery.body()));
            delivery.finish();
        }
    }
}

/// On a healthy network a close leaves no message in flight and no connection open.
async fn close_in_mid_flow(sim: &Sim, broker: &Broker<Cluster>, client: &Client) -> Outcome {
    broker
        .with(|cluster, host| (0..40).for_each(|at| cluster.publish(host, at % 2, TOPIC, "last")));
    sim.sleep_up_to(60 * MILLISECOND).await;
    progress(sim, "closing", SECOND, client.close()).await??;
    assert_eq!(backlog(broker).1, 0, "messages were left in flight");
    Ok(eventually(sim, "no connection", SECOND, || broker.connections().is_empty()).await?)
}

fn pick<T, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    rng.choice(choices).unwrap()
}
