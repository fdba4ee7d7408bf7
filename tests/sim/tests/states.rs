//! What all four protocols report alike: changes of state, recoveries, and a producer's close.

use std::time::Duration;

use futures_lite::future::poll_once;
use tickmq_core::{ErrorKind, Fate, SendLimits, State, StateChanges, Subject};
use tickmq_sim::{Fault, check, simulate};

const SECOND: Duration = Duration::from_secs(1);
const NAME: &str = "orders";

/// What has been said of the producer and of the consumer since the last call, repeats aside.
async fn news(changes: &mut StateChanges) -> [Vec<&'static str>; 2] {
    let mut said = [Vec::new(), Vec::new()];
    while let Some(Some(change)) = poll_once(changes.next()).await {
        let state = match change.state {
            State::Connected(_) => "connected",
            State::Recovering(_) => "recovering",
            State::Closed(None) => "closed",
            _ => "something else",
        };
        match change.subject {
            Subject::Producer(name) if name == NAME => said[0].push(state),
            Subject::Consumer(name) if name == NAME => said[1].push(state),
            _ => {}
        }
    }
    said.iter_mut().for_each(Vec::dedup);
    said
}

/// The tests of one protocol. `$create` makes [`NAME`], and `$source` is what a consumer is given.
macro_rules! alike {
    ($protocol:ident, $($create:ident)?, $($source:expr),+) => {
        mod $protocol {
            use tickmq_core::$protocol::{Client, Config};
            use tickmq_sim::$protocol::Cluster;
            use tickmq_sim::{Broker, Outcome, Sim};

            use super::*;

            async fn start(sim: &Sim) -> Outcome<(Broker<Cluster>, Client)> {
                let broker = sim.start(Cluster::new(1));
                let client = sim.connect(Config::from_url(&broker.url())?).await?;
                $(client.$create(NAME).await?;)?
                Ok((broker, client))
            }

            #[test]
            fn producers_and_consumers_tell_of_their_start_repair_and_end() {
                simulate(0..5, async |sim| {
                    let (broker, client) = start(&sim).await?;
                    let mut changes = client.state_changes();
                    let producer = client.producer(NAME).await?;
                    let consumer = client.consumer($($source),+).await?;
                    assert_eq!(news(&mut changes).await, [["connected"]; 2]);

                    let mut others = Vec::new();
                    for _ in 0..10 {
                        others.push(client.producer(NAME).await?);
                    }
                    news(&mut changes).await;
                    let connections = broker.connections().len() as u64;
                    broker.reset_connections();
                    sim.sleep(5 * SECOND).await;
                    assert_eq!(news(&mut changes).await, [["recovering", "connected"]; 2]);
                    assert!((1..=connections).contains(&client.statistics().recoveries));

                    producer.close().await?;
                    consumer.close().await?;
                    assert_eq!(news(&mut changes).await, [["closed"]; 2]);
                    Ok(())
                });
            }

            #[test]
            fn a_close_refuses_at_once_the_sends_that_wait_for_room() {
                simulate(0..5, async |sim| {
                    let (broker, client) = start(&sim).await?;
                    let limits = SendLimits { max_messages: 1, ..SendLimits::default() };
                    let producer = client.producer(NAME).limits(limits).await?;
                    broker.inject(Fault::Freeze(0));
                    producer.send("first").await?;
                    let other = producer.clone();
                    let waiting = sim.spawn(async move { other.send("second").await });
                    sim.sleep(SECOND).await;

                    let _closing = sim.spawn(producer.close());
                    let sent = check::progress(&sim, "the refusal", SECOND / 100, waiting).await?;
                    let error = sent.unwrap_err();
                    assert_eq!((error.kind(), error.fate()), (ErrorKind::Closed, Some(Fate::NotSent)));
                    Ok(())
                });
            }
        }
    };
}

alike!(stream, create_stream, NAME);
alike!(amqp, declare_queue, NAME);
alike!(nsq, , NAME, "workers");
alike!(disque, , NAME);
