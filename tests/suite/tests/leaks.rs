//! Reconnections, and handles that come and go, leave nothing behind in any protocol.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use tickmq_core::{Backoff, Endpoint};
use tickmq_sim::Embedded;
use tickmq_suite::memory::{CountingAllocator, in_own_process, live_bytes};
use tickmq_suite::{Outcome, Proxy, Runtime, run_scenario};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

const NAME: &str = "orders";
const MILLISECOND: Duration = Duration::from_millis(1);
const QUICK: Backoff = Backoff { initial: MILLISECOND, max: MILLISECOND };

/// A way to `port` whose connections are cut again and again, for as long as it is kept.
fn shaky_proxy(port: u16) -> Arc<Proxy> {
    let proxy = Arc::new(Proxy::to(port));
    let weak = Arc::downgrade(&proxy);
    thread::spawn(move || {
        // The long pause lets a busy machine get some work done.
        for pause in [10, 10, 10, 10, 10, 10, 10, 150].into_iter().cycle() {
            let Some(()) = weak.upgrade().map(|proxy| proxy.cut()) else { return };
            thread::sleep(pause * MILLISECOND);
        }
    });
    proxy
}

/// Repeats `round`, which gives the recoveries so far, and compares the heap's low points.
async fn assert_flat(mut round: impl AsyncFnMut() -> u64) {
    let mut lows = [usize::MAX; 4];
    for low in &mut lows {
        let (earlier, mut rounds) = (round().await, 0);
        while round().await < earlier + 100 || rounds < 50 {
            (*low, rounds) = (live_bytes().min(*low), rounds + 1);
        }
    }
    println!("the least in each hundred recoveries: {lows:?}");
    assert!(lows[3] < lows[1] + 10_000, "{lows:?}");
}

/// The test of one protocol. `$create` makes [`NAME`], and `$source` is what a consumer is given.
macro_rules! leaks_nothing {
    ($protocol:ident, $config:expr, [$($create:ident)?], [$($source:expr),+], $settle:ident) => {
        #[test]
        fn $protocol() {
            use tickmq_core::$protocol::Config;

            async fn churn(rt: Runtime, config: Config) -> Outcome {
                // A cut can fail any call, so each is tried until it succeeds.
                macro_rules! insist {
                    ($call:expr) => {
                        loop {
                            if let Ok(done) = $call.await {
                                break done;
                            }
                        }
                    };
                }
                let client = insist!(rt.connect(config.clone().backoff(QUICK)));
                $(insist!(client.$create(NAME));)?
                let producer = insist!(client.producer(NAME));
                let mut consumer = insist!(client.consumer($($source),+));
                assert_flat(async || {
                    _ = (client.producer(NAME).await, client.consumer($($source),+).await);
                    _ = producer.send_batch(["order"; 5]).await.await;
                    while let Some(Ok(delivery)) = consumer.next_timeout(MILLISECOND).await {
                        _ = delivery.$settle();
                    }
                    client.statistics().recoveries
                })
                .await;
                Ok(())
            }

            let prepare = || {
                let broker = Embedded::start(tickmq_sim::$protocol::Cluster::new(1)).unwrap();
                let proxy = shaky_proxy(broker.endpoint(0).port());
                let port = proxy.port().to_string();
                ((proxy, broker), port)
            };
            in_own_process(prepare, |port| {
                let entrance = Endpoint::new("127.0.0.1", port.parse().unwrap());
                run_scenario(Runtime::TokioCurrent, $config(entrance), churn);
            });
        }
    };
}

leaks_nothing!(stream, |at| Config::new(at).load_balancer(), [create_stream], [NAME], done);
leaks_nothing!(amqp, Config::new, [declare_queue], [NAME], ack);
leaks_nothing!(nsq, Config::new, [], [NAME, "workers"], finish);
leaks_nothing!(disque, Config::new, [], [NAME], ack);
