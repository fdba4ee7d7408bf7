//! Servers that are killed, frozen or emptied under a client, and a client that stops reading.

use std::assert_matches;
use std::collections::BTreeSet;
use std::time::Instant;

use tickmq_core::nsq::Config;
use tickmq_core::{Backoff, ErrorKind, SendLimits, Settlement, State};
use tickmq_suite::memory::{CountingAllocator, allocations, in_own_process, peak_resident_bytes};
use tickmq_suite::{Outcome, Runtime, scenarios, unique};

use crate::brokers::{self, Broker};
use crate::{CHANNEL, MILLISECOND, SECOND, finish, next, numbered};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

scenarios!([model, nsqd_own]: producers_fail_over_and_consumers_return_when_an_nsqd_is_killed);
scenarios!([model, nsqd] on [tokio_multi]: a_deleted_topic_is_made_again_by_its_users);
scenarios!([model, nsqd_own] on [blocking]: a_frozen_nsqd_is_noticed_and_work_resumes_with_it);

async fn producers_fail_over_and_consumers_return_when_an_nsqd_is_killed(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let (client, topic) = (rt.connect(broker.both()).await?, unique("killed"));
    let mut consumer = client.consumer(&topic, CHANNEL).await?;
    let producer = client.producer(&topic).await?;
    producer.send("held").await?.await?;
    let held = next(&mut consumer).await?;

    // These reach the first nsqd's socket and no further.
    broker.set_frozen(0, true);
    let confirms = producer.send_batch(numbered(100)).await;
    rt.sleep(50 * MILLISECOND).await;
    broker.kill(0);
    confirms.await?;
    assert_eq!(finish(&mut consumer, 100).await?, numbered(100));
    rt.until(async || consumer.control().statistics().unwrap().connections == 1).await;
    assert_eq!(held.finish(), Settlement::Stale);

    let restarted = broker.clone();
    rt.unblock(move || restarted.restart(0)).await;
    broker.kill(1);
    producer.send("back").await?.await?;
    let mut seen = BTreeSet::new();
    while !seen.contains("back") {
        seen.extend(finish(&mut consumer, 1).await?);
    }
    Ok(client.close().await?)
}

async fn a_frozen_nsqd_is_noticed_and_work_resumes_with_it(rt: Runtime, broker: Broker) -> Outcome {
    let (client, topic) =
        (rt.connect(broker.only(0).heartbeat(2 * SECOND)).await?, unique("frozen"));
    let mut consumer = client.consumer(&topic, CHANNEL).await?;
    let limits = SendLimits { timeout: 2 * SECOND, ..SendLimits::default() };
    let (hasty, mut changes) =
        (client.producer(&topic).limits(limits).await?, client.state_changes());

    broker.set_frozen(0, true);
    let start = Instant::now();
    assert_eq!(hasty.send("lost?").await?.await.unwrap_err().kind(), ErrorKind::Timeout);
    while !matches!(changes.next().await.unwrap().state, State::Recovering(_)) {}
    assert!(start.elapsed() < 5 * SECOND);

    let confirm = client.producer(&topic).await?.send("thawed").await?;
    broker.set_frozen(0, false);
    confirm.await?;
    while finish(&mut consumer, 1).await? != ["thawed"] {}
    Ok(client.close().await?)
}

/// NSQ deletes with a bare close and creates on first use, so there is no error to end with.
async fn a_deleted_topic_is_made_again_by_its_users(rt: Runtime, broker: Broker) -> Outcome {
    // nsqd accepts a SUB to a topic that it is still deleting, and never delivers to it.
    let after_deletion = Backoff { initial: 4 * SECOND, max: 4 * SECOND };
    let client = rt.connect(broker.only(0).backoff(after_deletion)).await?;
    let topic = unique("deleted");
    let (producer, mut consumer) =
        (client.producer(&topic).await?, client.consumer(&topic, CHANNEL).await?);
    let mut changes = client.state_changes();
    broker.delete_topic(&topic);
    assert_matches!(changes.next().await.unwrap().state, State::Recovering(_));
    producer.send("again").await?.await?;
    assert_eq!(finish(&mut consumer, 1).await?, ["again"]);
    Ok(client.close().await?)
}

/// Runs `measure` in a process of its own, on a broker with `count` messages of `bytes` waiting.
fn measured(
    broker: fn() -> Broker,
    count: usize,
    bytes: usize,
    measure: impl AsyncFnOnce(Config) -> Outcome,
) {
    let rt = Runtime::TokioCurrent;
    let prepare = || {
        let (broker, body) = (broker(), vec![b'x'; bytes]);
        let Ok(()): Outcome = rt.block_on(async {
            let producer = rt.connect(broker.only(0)).await?.producer("waiting").await?;
            for _ in 0..count {
                producer.send(&body).await?;
            }
            Ok(producer.close().await?)
        });
        let url = format!("nsq://{}", broker.endpoint(0));
        (broker, url)
    };
    in_own_process(prepare, |url| {
        let Ok(()) = rt.block_on(measure(Config::from_url(url).unwrap()));
    });
}

async fn stop_reading(config: Config) -> Outcome {
    let rt = Runtime::TokioCurrent;
    let client = rt.connect(config).await?;
    let mut consumer = client.consumer("waiting", CHANNEL).max_in_flight(2500).await?;
    rt.until(async || client.statistics().unread_bytes > 8 << 20).await;
    rt.sleep(SECOND).await;
    client.producer("other").await?.send("goes on").await?.await?;
    assert!(peak_resident_bytes() < 64_000_000, "{}", peak_resident_bytes());
    finish(&mut consumer, 400).await?;
    Ok(client.close().await?)
}

#[test]
#[ignore = "needs a real broker: use tests/run"]
fn nsqd_with_250_mb_waiting_does_not_fill_a_consumer_that_stops_reading() {
    measured(brokers::nsqd, 2500, 100_000, stop_reading);
}

#[test]
fn sending_and_receiving_allocate_nothing_for_a_message() {
    const COUNT: u64 = 20_000;
    measured(brokers::model, 0, 0, async |config| {
        let client = Runtime::TokioCurrent.connect(config).await?;
        let (producer, before) = (client.producer("counted").await?, allocations());
        for _ in 0..COUNT {
            producer.send(&[b'x'; 100]).await?;
        }
        producer.flush().await?;
        let mut consumer = client.consumer("counted", CHANNEL).await?;
        for _ in 0..COUNT {
            consumer.next().await.unwrap()?.finish();
        }
        assert!(allocations() - before < 2 * COUNT / 100, "{}", allocations() - before);
        Ok(client.close().await?)
    });
}
