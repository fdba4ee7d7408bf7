//! Producers and workers on three nodes, under faults drawn from the seed.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;

use tickmq_core::bytes::Bytes;
use tickmq_core::disque::{AddOptions, Client, Config, Delivery, NodeStatus, Strategy};
use tickmq_core::{Fate, SendLimits};
use tickmq_sim::check::{self, Sends};
use tickmq_sim::disque::Cluster;
use tickmq_sim::{Chaos, Outcome, Rng, Sim, simulate};

use crate::{millis, seconds};

const PREFETCH: usize = 8;

#[test]
fn no_confirmed_job_is_lost_and_every_add_has_one_true_outcome() {
    simulate(0..300, scenario);
}

#[test]
fn the_same_seed_gives_the_same_run() {
    for seed in 0..10 {
        let [first, second] = [(); 2].map(|()| Sim::new(seed).run(scenario).trace_hash);
        assert_eq!(first, second);
    }
}

/// What the workers have done.
#[derive(Default)]
struct Log {
    acknowledged: RefCell<BTreeSet<Bytes>>,
    at_most_once: RefCell<Vec<Bytes>>,
    is_over: Cell<bool>,
}

async fn scenario(sim: Sim) -> Outcome {
    let mut rng = sim.rng();
    let broker = sim.start(Cluster::new(3).node_timeout(seconds(rng.u64(1..=15))));
    let config = |rng: &mut Rng| -> tickmq_core::Result<Config> {
        let config = if rng.bool() {
            Config::from_url(&broker.url())?
        } else {
            Config::new(broker.endpoint(rng.usize(..3)))
        };
        Ok(config.heartbeat(seconds(rng.u64(1..=5))).strategy(any_strategy(rng)))
    };
    let adder = sim.connect(config(&mut rng)?).await?;
    let worker = if rng.bool() { adder.clone() } else { sim.connect(config(&mut rng)?).await? };
    let watched = worker.clone();
    sim.always(move || {
        check::within_bound(
            "unread bytes",
            watched.statistics().unread_bytes,
            2 * PREFETCH as u64 * 200,
        )
    });

    let log = Rc::new(Log::default());
    let workers = [true, false]
        .map(|streams| sim.spawn(work(sim.clone(), worker.clone(), log.clone(), streams)));
    let resend = rng.bool();
    let options = AddOptions::default()
        .retry(seconds(rng.u64(2..6)))
        .replicate(rng.u16(1..=3))
        .timeout(seconds(rng.u64(1..6)));
    let producing = sim.spawn(produce(sim.clone(), adder.clone(), options, resend));
    let adding = sim.spawn(add_singly(sim.clone(), adder.clone(), options, resend));
    broker.chaos(Chaos::default()).await;

    let (mut sends, singles) = (producing.await?, adding.await);
    sends.settle(&sim, seconds(40)).await?;
    let only_at_most_once = |left: Vec<Bytes>| left.iter().all(|body| body.starts_with(b"once"));
    check::eventually(&sim, "working off every job", seconds(90), || {
        only_at_most_once(broker.with(|cluster, _| cluster.unacknowledged()))
    })
    .await?;

    // Once healed, the same clients work as if nothing had happened.
    let add_last = async {
        while adder.add_job("q", "last").options(options).await.is_err() {
            sim.sleep(millis(500)).await;
        }
    };
    check::progress(&sim, "adding after the faults", seconds(60), add_last).await?;
    check::eventually(&sim, "the last job", seconds(60), || {
        log.acknowledged.borrow().contains(&b"last"[..])
    })
    .await?;
    log.is_over.set(true);
    for working in workers {
        check::progress(&sim, "stopping a worker", seconds(30), working).await??;
    }

    let (added, lost) = broker.with(|cluster, _| (cluster.added(), cluster.lost()));
    sends.nothing_lost(&added)?;
    if !resend {
        sends.at_most_once(&added)?;
        sends.order_kept(&added)?;
    }
    for (body, fate) in singles {
        let copies = added.iter().filter(|it| **it == body).count();
        match fate {
            None => assert!(copies > 0, "{body} was confirmed"),
            Some(Fate::Unknown) => {}
            Some(_) => assert_eq!(copies, 0, "{body} was {fate:?}"),
        }
        assert!(copies <= 1 || resend || body.starts_with("once"), "{body} was added twice");
    }
    let left = broker.with(|cluster, _| cluster.unacknowledged());
    for body in added.iter().filter(|body| !body.starts_with(b"once")) {
        let is_accounted =
            log.acknowledged.borrow().contains(body) || lost.contains(body) || left.contains(body);
        assert!(is_accounted, "{body:?} is gone, and no worker acknowledged it");
    }
    check::no_duplicates(&*log.at_most_once.borrow())?;
    assert_eq!(adder.statistics().unconfirmed, 0);
    for client in [adder, worker] {
        let _reported = check::progress(&sim, "closing", seconds(12), client.close()).await?;
        assert_eq!(client.statistics().connections, 0);
    }
    Ok(())
}

fn any_strategy(rng: &mut Rng) -> Strategy {
    match rng.u8(..4) {
        0 => Strategy::JobCount { margin: 0.05, min_sample: rng.u64(1..10) },
        1 => Strategy::Random,
        2 => Strategy::NeverSwitch,
        _ => Strategy::custom(|nodes: &[NodeStatus]| {
            (0..nodes.len()).min_by_key(|&at| nodes[at].latency)
        }),
    }
}

async fn produce(
    sim: Sim,
    client: Client,
    options: AddOptions,
    resend: bool,
) -> tickmq_core::Result<Sends> {
    let mut rng = sim.rng();
    let limits = SendLimits {
        max_messages: rng.usize(1..20),
        timeout: seconds(rng.u64(2..30)),
        ..SendLimits::default()
    };
    let producer = client.producer("q").options(options).limits(limits).resend(resend).await?;
    let mut sends = Sends::default();
    for number in 0..rng.u32(5..40) {
        let body = format!("sent {number}");
        sends.record(body.clone(), producer.send(&body).await);
        if rng.u8(..3) == 0 {
            sim.sleep_up_to(millis(400)).await;
        }
    }
    Ok(sends)
}

/// Each job's body, with its fate unless it was confirmed.
async fn add_singly(
    sim: Sim,
    client: Client,
    options: AddOptions,
    resend: bool,
) -> Vec<(String, Option<Fate>)> {
    let mut outcomes = Vec::new();
    for number in 0..6 {
        sim.sleep_up_to(millis(600)).await;
        let (kind, options) = match number % 2 {
            0 => ("single", options),
            _ => ("once", AddOptions::default().retry(seconds(0))),
        };
        let body = format!("{kind} {number}");
        let outcome =
            client.add_job("q", &body).options(options).resend(resend && kind == "single").await;
        outcomes.push((
            body,
            outcome.err().map(|error| error.fate().expect("a failed add has a fate")),
        ));
    }
    outcomes
}

/// Takes jobs from a stream or by single fetches, often giving up on either.
async fn work(sim: Sim, client: Client, log: Rc<Log>, streams: bool) -> tickmq_core::Result<()> {
    let mut rng = sim.rng();
    let mut consumer = client.consumer("q").prefetch(PREFETCH).await?;
    while !log.is_over.get() {
        let patience = millis(rng.u64(1..3000));
        let fetched = if streams {
            let next = sim.timeout(patience, consumer.next()).await;
            next.map(|job| job.expect("a consumer outlives every fault").map(|job| vec![job]))
        } else {
            let fetch =
                client.get_job(["none", "q"]).count(3).timeout(rng.bool().then_some(seconds(2)));
            sim.timeout(patience, fetch).await
        };
        match fetched {
            Some(Ok(jobs)) => settle(&client, &log, &mut rng, jobs).await?,
            Some(Err(error)) if streams || !error.is_retryable() => return Err(error),
            Some(Err(_)) => sim.sleep(patience).await,
            None => {}
        }
        if rng.u8(..20) == 0 {
            consumer = client.consumer("q").prefetch(PREFETCH).await?;
        }
    }
    Ok(())
}

async fn settle(
    client: &Client,
    log: &Log,
    rng: &mut Rng,
    jobs: Vec<Delivery>,
) -> tickmq_core::Result<()> {
    for job in jobs {
        let body = Bytes::copy_from_slice(job.body());
        if job.id().is_at_most_once() {
            log.at_most_once.borrow_mut().push(body.clone());
        }
        match rng.u8(..12) {
            0 => job.nack()?,
            1 => drop(job),
            choice => {
                log.acknowledged.borrow_mut().insert(body);
                match choice {
                    2 => _ = client.ack_job([job.id()]).await,
                    _ => job.ack()?,
                }
            }
        }
    }
    Ok(())
}
