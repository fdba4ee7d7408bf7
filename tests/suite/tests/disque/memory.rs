//! Allocations and memory, each measured in a process of its own.

use tickmq_blocking::Wait;
use tickmq_core::bytes::Bytes;
use tickmq_core::disque::{Client, Config};
use tickmq_suite::disque::Node;
use tickmq_suite::memory::{CountingAllocator, allocations, in_own_process, peak_resident_bytes};
use tickmq_suite::{Outcome, Runtime};

use crate::{brokers, seconds};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn with_client(url: &str, work: impl AsyncFnOnce(Client) -> Outcome) {
    let rt = Runtime::TokioCurrent;
    let Ok(()) = rt.block_on(async { work(rt.connect(Config::from_url(url)?).await?).await });
}

#[test]
fn a_job_costs_no_allocation_to_add_fetch_or_acknowledge() {
    const JOBS: u64 = 10_000;
    let start = || {
        let broker = brokers::model();
        let url = broker.url();
        (broker, url)
    };
    in_own_process(start, |url| {
        with_client(url, async |client| {
            let (producer, mut consumer) =
                (client.producer("q").await?, client.consumer("q").await?);
            let before = allocations();
            for _ in 0..JOBS {
                producer.send(&[7; 100]).await?;
            }
            producer.flush().await?;
            for _ in 0..JOBS {
                consumer.next().await.unwrap()?.ack()?;
            }
            let spent = allocations() - before;
            assert!(spent < JOBS / 10, "{spent} allocations");
            Ok(())
        });
    });
}

#[test]
#[ignore = "needs a real broker: use tests/run"]
fn disque_server_with_500_mb_waiting_does_not_swell_a_stalled_consumer() {
    let fill = || {
        let node = Node::start("");
        let client = tickmq_blocking::connect(Config::new(node.endpoint.clone())).wait().unwrap();
        // The small jobs come first, so that the consumer asks for many of the large at once.
        let producer = client.producer("q").wait().unwrap();
        for body in [Bytes::from("x"), Bytes::from(vec![7; 100_000])] {
            producer.send_batch(vec![body; 5000]).wait().wait().unwrap();
        }
        let url = format!("disque://{}", node.endpoint);
        (node, url)
    };
    in_own_process(fill, |url| {
        with_client(url, async |client| {
            let mut consumer = client.consumer("q").await?;
            while consumer.next().await.unwrap()?.body().len() == 1 {}
            Runtime::TokioCurrent.sleep(seconds(1)).await;
            client.add_job("other", "work goes on").await?;
            assert!(peak_resident_bytes() < 64 << 20, "{} bytes", peak_resident_bytes());
            Ok(())
        });
    });
}
