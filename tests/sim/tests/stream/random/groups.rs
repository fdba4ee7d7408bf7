//! Members of a single active consumer group come and go while a super stream is written.
//!
//! Together they must process every message of every partition, in order.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use tickmq_core::stream::{Client, Offset, Resume, RoutedConfirm, Routing, hash_partition};
use tickmq_sim::check::{self, Sends};
use tickmq_sim::{Outcome, random_duration};

use super::stage::{BUSY_TIME, END, Pace, RECOVERY_TIME, Stage, one_in, pick};
use super::writer::Writer;
use crate::fixtures::{MILLISECOND, SECOND};

const SUPER_STREAM: &str = "invoices";

/// The offsets that the group has processed, by partition, and how many partitions have ended.
#[derive(Default)]
struct Processed {
    offsets: BTreeMap<String, Vec<u64>>,
    ended: BTreeSet<String>,
}

pub async fn run(stage: Stage) -> Outcome {
    let Stage { sim, broker, .. } = &stage;
    let (client, writer, count) =
        (stage.connect().await?, Writer::new(sim, 0), pick(sim, [1, 2, 3]));
    client.create_super_stream(SUPER_STREAM, count).await?;
    let partitions = client.partitions(SUPER_STREAM).await?;
    let processed = Rc::new(RefCell::new(Processed::default()));
    for number in 0..pick(sim, [2, 3]) {
        let (stage, client, processed) = (stage.clone(), client.clone(), processed.clone());
        let stay = if number == 0 { None } else { Some(BUSY_TIME) };
        sim.spawn(async move {
            let worked = member(&stage, client, stay, &processed).await;
            worked.unwrap_or_else(|error| stage.sim.fail(error));
        });
    }
    let writing = sim.spawn(write(stage.clone(), client, writer, count.into()));
    broker.chaos(stage.chaos.clone()).await;

    let sent = check::progress(sim, "publishing", 3 * RECOVERY_TIME, writing).await??;
    let logs: Vec<_> = partitions.iter().map(|partition| stage.finish(partition)).collect();
    let has_ended = || processed.borrow().ended.len() == partitions.len();
    check::eventually(sim, "consuming", RECOVERY_TIME, has_ended).await?;
    for ((partition, log), sends) in partitions.iter().zip(logs).zip(sent) {
        writer.check(&stage, &sends, &log)?;
        let expected: Vec<_> = log.iter().map(|message| message.offset.to_string()).collect();
        let (processed, mut seen) = (processed.borrow(), BTreeSet::new());
        let last = log.last().map(|end| end.offset);
        let offsets = processed.offsets[partition].iter().filter(|&&offset| Some(offset) <= last);
        let counted = offsets.filter(|&&offset| seen.insert(offset) || stage.is_calm());
        check::same_sequence(&expected, &counted.map(u64::to_string).collect::<Vec<_>>())?;
    }
    Ok(())
}

/// Returns what was sent to each partition.
async fn write(stage: Stage, client: Client, writer: Writer, count: usize) -> Outcome<Vec<Sends>> {
    let is_hashed = one_in(&stage.sim, 2);
    let routing = if is_hashed { Routing::Hash } else { Routing::Key };
    let open = || writer.configure(client.super_producer(SUPER_STREAM)).routing(routing.clone());
    let producer = stage.persist(open).await?;
    let mut sent: Vec<_> = (0..count).map(|_| Sends::default()).collect();
    let send = async |id: u64, message: tickmq_core::stream::Message<'static>| {
        let key = if is_hashed { id } else { id % count as u64 };
        let partition =
            if is_hashed { hash_partition(&key.to_string(), count) } else { key as usize };
        let confirm = producer.send(&key.to_string(), &message).await.map(|routed| match routed {
            RoutedConfirm::One(confirm) => confirm,
            RoutedConfirm::Several(_) => panic!("the key {key} has one partition"),
        });
        sent[partition].record(message.body(), confirm);
    };
    writer.each_message(&stage.sim, send).await;
    for sends in &mut sent {
        writer.settle(&stage, sends).await?;
    }
    Ok(sent)
}

/// Joins the group and, if it has a `stay`, leaves within that time and joins again for good.
async fn member(
    stage: &Stage,
    shared: Client,
    stay: Option<Duration>,
    processed: &RefCell<Processed>,
) -> Outcome {
    let (sim, pace) = (&stage.sim, Pace::new(&stage.sim));
    sim.sleep_up_to(BUSY_TIME / 2).await;
    let client = if one_in(sim, 2) { shared } else { stage.connect().await? };
    let (is_told, every) = (one_in(sim, 3), pick(sim, [3, 10_000]));
    let open = || {
        let builder = pace.apply(client.super_consumer(SUPER_STREAM)).name("accounts");
        let builder = builder.start(Offset::First).store_every(every, SECOND).single_active();
        if is_told { builder.on_update(|_| async { Resume::Stored }) } else { builder }
    };
    let first_stay = stay.map(|stay| random_duration(&mut sim.rng(), &(MILLISECOND..=stay)));
    for stay in first_stay.into_iter().chain([100 * RECOVERY_TIME]) {
        let mut consumer = stage.persist(open).await?;
        let end = sim.elapsed() + stay;
        while let Some(item) = sim.timeout(end.saturating_sub(sim.elapsed()), consumer.next()).await
        {
            let delivery = item.ok_or("the consumer has ended")??;
            pace.handle(sim, &consumer).await;
            let mut processed = processed.borrow_mut();
            let partition = delivery.stream().to_owned();
            processed.ended.extend((delivery.body() == END).then(|| partition.clone()));
            processed.offsets.entry(partition).or_default().push(delivery.offset());
            delivery.done();
        }
        consumer.close().await.or_else(|error| (!stage.is_calm()).then_some(()).ok_or(error))?;
        sim.sleep_up_to(BUSY_TIME / 4).await;
    }
    Ok(())
}
