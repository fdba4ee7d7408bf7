//! Producers and consumers of one stream: each consumer must see exactly what is stored.

use tickmq_core::stream::message::MessageView;
use tickmq_core::stream::{Client, Consumer, Filter, Offset};
use tickmq_sim::stream::Stored;
use tickmq_sim::{Outcome, Sim, check};

use super::stage::{END, MAX_CHUNK_BYTES, Pace, RECOVERY_TIME, Stage, WANTED, one_in, pick};
use super::writer::Writer;
use crate::fixtures::{MILLISECOND, STREAM, append, numbers};

/// How many messages the stream holds at the start, in two chunks.
const EARLIER: usize = 6;

#[derive(Clone, Copy)]
struct Reader {
    pace: Pace,
    start: Offset,
    is_filtering: bool,
}

pub async fn run(stage: Stage) -> Outcome {
    let Stage { sim, broker, .. } = &stage;
    numbers(0..EARLIER).chunks(EARLIER / 2).for_each(|chunk| append(broker, chunk));
    let client = stage.connect().await?;
    let writers: Vec<_> =
        (0..pick(sim, [1, 1, 2])).map(|number| Writer::new(sim, number)).collect();
    let readers: Vec<_> = (0..pick(sim, [1, 1, 2])).map(|_| Reader::new(sim)).collect();
    watch_bounds(sim, &client, &writers, &readers);

    let mut reading = Vec::new();
    for &reader in &readers {
        let consumer = reader.open(&client).await?;
        reading.push(sim.spawn(reader.read(sim.clone(), consumer)));
    }
    let write = |writer: &Writer| sim.spawn(writer.run(stage.clone(), client.clone()));
    let writing: Vec<_> = writers.iter().map(write).collect();
    broker.chaos(stage.chaos.clone()).await;

    let mut sent = Vec::new();
    for task in writing {
        sent.push(check::progress(sim, "publishing", 3 * RECOVERY_TIME, task).await??);
    }
    let log = stage.finish(STREAM);
    writers.iter().zip(&sent).try_for_each(|(writer, sends)| writer.check(&stage, sends, &log))?;
    check::outcomes_add_up(client.statistics(), &sent)?;
    for (reader, task) in readers.iter().zip(reading) {
        let received = check::progress(sim, "consuming", RECOVERY_TIME, task).await??;
        let wanted = log.iter().filter(|message| reader.wants(message));
        let expected: Vec<_> =
            wanted.map(|message| label(message.offset, &message.body())).collect();
        check::same_sequence(&expected, &received)?;
    }
    // Its error would only repeat the failures that the sends have shown.
    _ = check::progress(sim, "closing the client", RECOVERY_TIME, client.close()).await?;
    Ok(())
}

fn watch_bounds(sim: &Sim, client: &Client, writers: &[Writer], readers: &[Reader]) {
    let messages = writers.iter().map(|writer| writer.limits.max_messages as u64).sum();
    let bytes = writers.iter().map(Writer::max_unconfirmed_bytes).sum();
    let unread =
        readers.iter().map(|it| MAX_CHUNK_BYTES.max(it.pace.max_buffered_bytes as u64)).sum();
    let client = client.clone();
    sim.always(move || {
        let now = client.statistics();
        check::within_bound("unconfirmed messages", now.unconfirmed, messages)?;
        check::within_bound("unconfirmed bytes", now.unconfirmed_bytes, bytes)?;
        check::within_bound("unread bytes", now.unread_bytes, unread)
    });
}

fn label(offset: u64, body: &[u8]) -> Vec<u8> {
    [offset.to_string().as_bytes(), body].join(&b'=')
}

impl Reader {
    fn new(sim: &Sim) -> Self {
        let pace = Pace::new(sim);
        let start = pick(sim, [Offset::First, Offset::Last, Offset::Next, Offset::At(4)]);
        // Under manual credit only deliveries earn more, and a filter can withhold them all.
        Self { pace, start, is_filtering: !pace.is_manual() && one_in(sim, 4) }
    }

    async fn open(self, client: &Client) -> Outcome<Consumer> {
        let mut builder = self.pace.apply(client.consumer(STREAM)).start(self.start);
        if self.is_filtering {
            builder = builder.filter(Filter::by_property("colour", [WANTED]));
        }
        Ok(builder.await?)
    }

    async fn read(self, sim: Sim, mut consumer: Consumer) -> Outcome<Vec<Vec<u8>>> {
        let mut received = Vec::new();
        loop {
            // A wait that is given up must lose nothing.
            let patience = if one_in(&sim, 10) { MILLISECOND } else { 10 * RECOVERY_TIME };
            let Some(item) = sim.timeout(patience, consumer.next()).await else { continue };
            let delivery = item.ok_or("the consumer has ended")??;
            received.push(label(delivery.offset(), delivery.body()));
            if delivery.body() == END {
                consumer.close().await?;
                return Ok(received);
            }
            self.pace.handle(&sim, &consumer).await;
        }
    }

    fn wants(&self, message: &Stored) -> bool {
        let first = match self.start {
            Offset::At(offset) => offset,
            Offset::Last => EARLIER as u64 / 2,
            Offset::Next => EARLIER as u64,
            _ => 0,
        };
        let has_colour = || {
            let colour = MessageView::parse(&message.encoded).and_then(|it| it.property("colour"));
            colour.is_ok_and(|colour| colour.is_some_and(|it| it.as_str() == Some(WANTED)))
        };
        message.offset >= first && (!self.is_filtering || has_colour())
    }
}
