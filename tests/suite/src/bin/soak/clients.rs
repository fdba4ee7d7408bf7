//! The clients' process: one lane for each protocol on each runtime.

use std::io::{self, Read};
use std::process::{self, ExitCode};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use std::{panic, thread};

use tickmq_core::{Result, SendLimits, amqp, stream};
use tickmq_suite::memory::live_bytes;
use tickmq_suite::{Runtime, wait_until};

use crate::lane::{Lane, SEND_TIMEOUT, number_in};
use crate::usage::is_heap_flat;

const HEARTBEAT: Duration = Duration::from_secs(2);

/// Prints an empty line once all are ready, and works until standard input ends.
pub fn run(seed: u64, stream_url: &str, amqp_url: &str) -> ExitCode {
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        print(panic);
        process::exit(1)
    }));
    let (ready, is_over) = (AtomicUsize::new(0), AtomicBool::new(false));
    let mut rng = fastrand::Rng::with_seed(seed);
    let lanes = Runtime::ALL.map(|rt| {
        ["stream", "amqp"].map(|protocol| {
            (protocol, Lane::new(format!("{protocol}-{rt:?}"), rt, rng.fork(), &ready, &is_over))
        })
    });
    let heap_without_clients = live_bytes();
    let is_flat = thread::scope(|scope| {
        for (protocol, lane) in lanes.into_iter().flatten() {
            let thread = thread::Builder::new().name(lane.name.clone());
            let work = move || match protocol {
                "stream" => lane.rt.block_on(through_stream(&lane, stream_url)),
                _ => lane.rt.block_on(through_queue(&lane, amqp_url)),
            };
            let work = move || work().expect("the lane opens and closes");
            thread.spawn_scoped(scope, work).expect("a thread");
        }
        wait_until("every lane is open", || ready.load(Relaxed) == Runtime::ALL.len() * 2);
        println!();
        let watching = scope.spawn(|| is_heap_flat(heap_without_clients, &is_over));
        io::stdin().read_to_end(&mut Vec::new()).expect("standard input");
        is_over.store(true, Relaxed);
        watching.join().expect("the heap's samples")
    });
    if is_flat { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

async fn through_stream(lane: &Lane<'_>, url: &str) -> Result<()> {
    let client = lane.rt.connect(stream::Config::from_url(url)?.heartbeat(HEARTBEAT)).await?;
    let hour = Duration::from_hours(1);
    client.create_stream(&lane.name).max_age(hour).max_segment_bytes(10 << 20).await?;
    let producer = client.producer(&lane.name).name("soak").limits(limits()).await?;
    let mut consumer = client.consumer(&lane.name).name("soak").await?;
    let mut previous = None;
    let receive = async || {
        let delivery = consumer.next().await.expect("the consumer goes on")?;
        let number = number_in(delivery.body());
        assert!(previous.replace(number) < Some(number), "{number} is repeated or out of order");
        delivery.done();
        Ok(number)
    };
    let open_spares = async || {
        _ = client.producer(&lane.name).await;
        _ = client.consumer(&lane.name).await;
    };
    lane.work(async |body| producer.send(body).await, receive, open_spares).await;
    lane.report(client.statistics());
    client.close().await
}

async fn through_queue(lane: &Lane<'_>, url: &str) -> Result<()> {
    let client = lane.rt.connect(amqp::Config::from_url(url)?.heartbeat(HEARTBEAT)).await?;
    let queue = client.declare_queue(&lane.name);
    match lane.rt {
        Runtime::TokioMulti | Runtime::Blocking => queue.classic().await?,
        _ => queue.quorum().delivery_limit(None).await?,
    };
    let producer = client.producer(&*lane.name).limits(limits()).await?;
    let mut consumer = client.consumer(&lane.name).await?;
    let receive = async || {
        let delivery = consumer.next().await.expect("the consumer goes on")?;
        let number = number_in(delivery.body());
        delivery.ack();
        Ok(number)
    };
    let open_spares = async || {
        _ = client.producer(&*lane.name).await;
        _ = client.consumer(&lane.name).await;
    };
    lane.work(async |body| producer.send(body).await, receive, open_spares).await;
    lane.report(client.statistics());
    client.close().await
}

/// Small enough that outages fill the window and outlast the timeout.
fn limits() -> SendLimits {
    SendLimits { max_messages: 300, timeout: SEND_TIMEOUT, ..SendLimits::default() }
}
