//! A broker that is killed, frozen or under an alarm.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tickmq_core::ErrorKind::Timeout;
use tickmq_core::{Fate, SendLimits, State};
use tickmq_suite::{Outcome, Runtime, Task, scenarios, unique};

use crate::brokers::Broker;
use crate::fixture::{Fixture, PATIENCE, change_to, expect, fails, padded, send};

scenarios!([model]:
    work_carries_on_through_a_kill_and_restart,
    a_freeze_is_noticed_within_five_seconds_and_work_resumes_after_it,
    an_alarm_makes_sends_wait_visibly_while_consumers_go_on,
);

/// Each on one runtime, since a real outage takes seconds and they cannot overlap.
mod real {
    use super::*;

    scenarios!([rabbitmq_alone] on [tokio_multi]: work_carries_on_through_a_kill_and_restart);
    scenarios!([rabbitmq_alone] on [smol]:
        a_freeze_is_noticed_within_five_seconds_and_work_resumes_after_it);
    scenarios!([rabbitmq_alone] on [tokio_current]:
        an_alarm_makes_sends_wait_visibly_while_consumers_go_on);
}

/// Publishes 0, 1, 2 and so on in the background.
pub struct Traffic {
    stop: Arc<AtomicBool>,
    task: Task<Outcome<u64>>,
}

impl Traffic {
    pub async fn start(rt: Runtime, it: &Fixture) -> Outcome<Self> {
        let limits = SendLimits { max_messages: 1000, timeout: PATIENCE, ..Default::default() };
        let producer = it.producer().name("traffic").limits(limits).await?;
        let stop = Arc::new(AtomicBool::new(false));
        let is_stopped = Arc::clone(&stop);
        let task = rt.spawn(async move {
            let mut count = 0;
            while !is_stopped.load(Relaxed) {
                send(&producer, count..count + 20).await?;
                count += 20;
                rt.sleep(Duration::from_millis(2)).await;
            }
            producer.close().await?;
            Ok(count)
        });
        Ok(Self { stop, task })
    }

    /// How many were sent, all of them confirmed.
    pub async fn stop(self) -> Outcome<u64> {
        self.stop.store(true, Relaxed);
        self.task.await
    }
}

async fn work_carries_on_through_a_kill_and_restart(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    let (traffic, mut consumer) = (Traffic::start(rt, &it).await?, it.consumer().await?);
    expect(&mut consumer, 0..500).await?;

    broker.kill(0);
    rt.until(async || it.client.statistics().unconfirmed == 1000).await;
    broker.restart(rt, 0).await;

    let count = traffic.stop().await?;
    expect(&mut consumer, 500..count).await?;
    assert_eq!(it.stored().await?, Vec::from_iter(0..count));
    Ok(())
}

async fn a_freeze_is_noticed_within_five_seconds_and_work_resumes_after_it(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let deadline = Duration::from_secs(3);
    let steady = Fixture::new(rt, &broker).await?;
    let config = broker.config().heartbeat(Duration::from_secs(2)).request_timeout(deadline);
    let it = steady.through(rt, config).await?;
    let (patient, mut consumer) = (it.producer().name("patient").await?, it.consumer().await?);
    let other = Fixture { stream: unique("stream"), ..it.clone() };
    steady.client.create_stream(&other.stream).await?;
    let hasty =
        other.producer().limits(SendLimits { timeout: deadline, ..Default::default() }).await?;
    let mut changes = it.client.state_changes();

    broker.freeze();
    let frozen = Instant::now();
    send(&patient, 0..100).await?;
    let (confirm, request) = (hasty.send("0").await?, rt.spawn(it.client.metadata(&it.stream)));
    assert_eq!(fails(Timeout, confirm.await).fate(), Some(Fate::Unknown));
    assert!(request.await.unwrap_err().is_retryable());
    change_to(&mut changes, |state| matches!(state, State::Recovering(_))).await;
    assert!(frozen.elapsed() < Duration::from_secs(5), "noticed after {:?}", frozen.elapsed());

    broker.thaw();
    patient.flush().await?;
    expect(&mut consumer, 0..100).await?;
    assert_eq!(steady.stored().await?, Vec::from_iter(0..100));
    Ok(())
}

async fn an_alarm_makes_sends_wait_visibly_while_consumers_go_on(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    const COUNT: u64 = 5000;
    let it = Fixture::new(rt, &broker).await?;
    let limits = SendLimits { max_bytes: 1 << 20, timeout: PATIENCE, ..Default::default() };
    let producer = it.producer().limits(limits).await?;
    it.publish(0..10).await?;
    let mut changes = it.client.state_changes();

    broker.set_disk_alarm(rt, true).await;
    let flooding: Task<Outcome> = rt.spawn(async move {
        for number in 10..COUNT {
            producer.send(padded(number, 1000)).await?;
        }
        Ok(producer.close().await?)
    });
    change_to(&mut changes, |state| matches!(state, State::Blocked(_))).await;
    let held = it.client.statistics().unconfirmed_bytes;
    assert!(held.abs_diff(1 << 20) < 2000, "{held} bytes are unconfirmed");
    let mut consumer = it.consumer().await?;
    expect(&mut consumer, 0..10).await?;

    broker.set_disk_alarm(rt, false).await;
    flooding.await?;
    expect(&mut consumer, 10..COUNT).await
}
