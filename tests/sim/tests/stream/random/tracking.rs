//! A named consumer that is restarted again and again: it may repeat messages, and never skip one.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use tickmq_core::stream::{Client, Delivery, Offset};
use tickmq_sim::check::{self, Violation};
use tickmq_sim::stream::Stored;
use tickmq_sim::{Outcome, Sim};

use super::stage::{BUSY_TIME, END, Pace, RECOVERY_TIME, Stage, one_in, pick};
use super::writer::Writer;
use crate::fixtures::{MILLISECOND, SECOND, STREAM};

const NAME: &str = "billing";

/// The offsets that have been marked done, and the deliveries that have yet to be.
#[derive(Default)]
struct Desk {
    done: BTreeSet<u64>,
    held: Vec<Delivery>,
    /// The offsets that were ever delivered and are not done.
    open: BTreeSet<u64>,
    has_seen_end: bool,
}

pub async fn run(stage: Stage) -> Outcome {
    let Stage { sim, broker, .. } = &stage;
    let (client, writer) = (stage.connect().await?, Writer::new(sim, 0));
    let desk = Rc::new(RefCell::new(Desk::default()));
    let (watched, cluster) = (desk.clone(), broker.clone());
    sim.always(move || {
        let stored = cluster.with(|cluster, _| cluster.stored_offset(STREAM, NAME));
        let first_open =
            watched.borrow().open.first().copied().filter(|&open| Some(open) <= stored);
        first_open.map_or(Ok(()), |open| Err(Violation::Lost(format!("at {open}, stored as done"))))
    });
    let writing = sim.spawn(writer.run(stage.clone(), client.clone()));
    let reading = sim.spawn(read(stage.clone(), client, desk.clone()));
    broker.chaos(stage.chaos.clone()).await;

    let sends = check::progress(sim, "publishing", 3 * RECOVERY_TIME, writing).await??;
    let log = stage.finish(STREAM);
    writer.check(&stage, &sends, &log)?;
    check::progress(sim, "consuming", RECOVERY_TIME, reading).await??;
    let is_missed = |message: &&Stored| !desk.borrow().done.contains(&message.offset);
    if let Some(missed) = log.iter().find(is_missed) {
        return Err(Violation::Lost(format!("at {}", missed.offset)).into());
    }
    Ok(())
}

async fn read(stage: Stage, client: Client, desk: Rc<RefCell<Desk>>) -> Outcome {
    let sim = &stage.sim;
    let (pace, is_tidy) = (Pace::new(sim), one_in(sim, 2));
    let (every, interval) = (pick(sim, [1, 10, 10_000]), pick(sim, [50 * MILLISECOND, 5 * SECOND]));
    while !desk.borrow().has_seen_end {
        let open = || {
            let builder = pace.apply(client.consumer(STREAM)).name(NAME);
            builder.start(Offset::First).store_every(every, interval)
        };
        let mut consumer = stage.persist(open).await?;
        let is_last_run = sim.elapsed() > BUSY_TIME;
        let end = sim.elapsed()
            + if is_last_run {
                10 * RECOVERY_TIME
            } else {
                pick(sim, [10, 300, 900]) * MILLISECOND
            };
        while let Some(item) = sim.timeout(end.saturating_sub(sim.elapsed()), consumer.next()).await
        {
            let delivery = item.ok_or("the consumer has ended")??;
            desk.borrow_mut().take(sim, delivery, is_tidy && stage.is_calm())?;
            if desk.borrow().has_seen_end || sim.elapsed() > end {
                break;
            }
            pace.handle(sim, &consumer).await;
        }
        if is_tidy || desk.borrow().has_seen_end {
            desk.borrow_mut().finish(sim, 0);
            consumer
                .close()
                .await
                .or_else(|error| (!stage.is_calm()).then_some(()).ok_or(error))?;
        }
        desk.borrow_mut().held.clear();
    }
    Ok(())
}

impl Desk {
    fn take(&mut self, sim: &Sim, delivery: Delivery, must_be_new: bool) -> Outcome {
        let offset = delivery.offset();
        if !self.done.contains(&offset) {
            self.open.insert(offset);
        } else if must_be_new {
            return Err(Violation::Duplicate(format!("at {offset}")).into());
        }
        self.has_seen_end = delivery.body() == END;
        self.held.push(delivery);
        self.finish(sim, pick(sim, [0, 0, 3]));
        Ok(())
    }

    /// Marks deliveries done, in any order, until `kept` are left.
    fn finish(&mut self, sim: &Sim, kept: usize) {
        while self.held.len() > kept {
            let delivery = self.held.swap_remove(sim.rng().usize(..self.held.len()));
            delivery.done();
            self.open.remove(&delivery.offset());
            self.done.insert(delivery.offset());
        }
    }
}
