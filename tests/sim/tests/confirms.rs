//! When confirms are read: at once, unless the sender has outrun the broker. The models of the other
//! two protocols confirm whole batches, which leaves no reads to save.

use std::time::Duration;

use tickmq_core::{ErrorKind, Statistics};
use tickmq_sim::{Fault, Network, simulate};

const MILLI: Duration = Duration::from_millis(1);
const NAME: &str = "orders";

/// Carries 16 MB a second, in many reads.
const NARROW: Network =
    Network { latency: MILLI..=MILLI, buffer_bytes: 16 << 10, ..Network::STEADY };

/// The tests of one protocol. `$create` makes [`NAME`].
macro_rules! confirms {
    ($protocol:ident $(, $create:ident)?) => {
        mod $protocol {
            use tickmq_core::$protocol::{Client, Config, Producer};
            use tickmq_sim::$protocol::Cluster;
            use tickmq_sim::{Broker, Outcome, Sim};

            use super::*;

            async fn start(sim: &Sim) -> Outcome<(Broker<Cluster>, Client, Producer)> {
                sim.set_network(NARROW);
                let broker = sim.start(Cluster::new(1));
                let client = sim.connect(Config::from_url(&broker.url())?).await?;
                $(client.$create(NAME).await?;)?
                let producer = client.producer(NAME).await?;
                producer.send("first").await?.await?;
                Ok((broker, client, producer))
            }

            #[test]
            fn a_flood_is_confirmed_in_few_reads_and_the_send_after_it_at_once() {
                simulate(0..1, async |sim| {
                    let (_broker, client, producer) = start(&sim).await?;
                    let (began, before) = (sim.elapsed(), client.statistics());
                    for _ in 0..10_000 {
                        producer.send(&[7; 2000]).await?;
                    }
                    producer.flush().await?;
                    let (took, after) = (sim.elapsed() - began, client.statistics());
                    let bytes = after.bytes_written - before.bytes_written;
                    let on_the_wire = MILLI * (bytes / NARROW.buffer_bytes as u64) as u32;
                    assert!(took < on_the_wire + 10 * MILLI, "{took:?} for {on_the_wire:?}");
                    assert!(after.reads < after.writes / 3, "{after:?}");

                    let began = sim.elapsed();
                    producer.send("last").await?.await?;
                    assert!(sim.elapsed() - began < 5 * MILLI);
                    Ok(())
                });
            }

            #[test]
            fn a_flood_outlasts_a_pause_and_a_reset_at_any_moment() {
                simulate(0..10, async |sim| {
                    let (broker, client, producer) = start(&sim).await?;
                    let confirms = producer.send_batch(vec![&[7; 2000]; 3000]).await;
                    sim.sleep_up_to(100 * MILLI).await;
                    broker.inject(Fault::Freeze(0));
                    sim.sleep_up_to(100 * MILLI).await;
                    broker.heal_all();
                    sim.sleep_up_to(100 * MILLI).await;
                    broker.reset_connections();
                    // Disque adds no job twice, so those that were on their way have no known fate.
                    if let Err(error) = confirms.await {
                        assert_eq!(error.kind(), ErrorKind::ConnectionLost);
                    }
                    producer.send("last").await?.await?;
                    let Statistics { confirmed, failed, resent, .. } = client.statistics();
                    assert_eq!(confirmed + failed, 3002);
                    assert!(failed + resent > 0 && sim.elapsed() < 2000 * MILLI);
                    Ok(())
                });
            }

            #[test]
            fn a_sender_with_room_to_spare_hears_of_each_confirm_at_once_however_long_they_take() {
                simulate(0..1, async |sim| {
                    let (_broker, _client, producer) = start(&sim).await?;
                    let far = 20 * MILLI;
                    sim.set_network(Network { latency: far..=far, buffer_bytes: 8 << 20, ..NARROW });
                    let mut waits = Vec::new();
                    for _ in 0..2000 {
                        let (clock, sent_at) = (sim.clone(), sim.elapsed());
                        let confirm = producer.send(&[7; 16_000]).await?;
                        waits.push(sim.spawn(async move { confirm.await.map(|()| clock.elapsed() - sent_at) }));
                        sim.sleep(MILLI / 10).await;
                    }
                    let mut total = Duration::ZERO;
                    for wait in waits {
                        total += wait.await?;
                    }
                    assert!(total / 2000 < 2 * far + 3 * MILLI, "{:?} on average", total / 2000);
                    Ok(())
                });
            }
        }
    };
}

confirms!(amqp, declare_queue);
confirms!(disque);
