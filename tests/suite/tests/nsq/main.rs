//! NSQ scenarios, on every runtime, on the models and on real nsqd and nsqlookupd.

mod brokers;
mod consuming;
mod examples;
mod faults;
mod publishing;
mod security;

use std::time::Duration;

use tickmq_core::Settlement;
use tickmq_core::nsq::{Consumer, Delivery};
use tickmq_suite::Outcome;

const SECOND: Duration = Duration::from_secs(1);
const MILLISECOND: Duration = Duration::from_millis(1);
const CHANNEL: &str = "workers";

async fn next(consumer: &mut Consumer) -> Outcome<Delivery> {
    Ok(consumer.next_timeout(30 * SECOND).await.expect("the consumer has ended")?)
}

/// Finishes `count` messages and gives their bodies, sorted, since NSQ keeps no order.
async fn finish(consumer: &mut Consumer, count: usize) -> Outcome<Vec<String>> {
    let mut bodies = Vec::new();
    for _ in 0..count {
        let delivery = next(consumer).await?;
        bodies.push(String::from_utf8_lossy(delivery.body()).into_owned());
        assert_eq!(delivery.finish(), Settlement::Accepted);
    }
    bodies.sort();
    Ok(bodies)
}

fn numbered(count: usize) -> Vec<String> {
    (0..count).map(|number| format!("{number:06}")).collect()
}
