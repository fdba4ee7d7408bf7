//! Single active consumers, and the timing traps of their hand-overs.

use std::future::pending;

use tickmq_core::stream::{Client, ConsumerBuilder, Offset, Resume};
use tickmq_sim::stream::Cluster;
use tickmq_sim::{Broker, Fault, Outcome, Sim, simulate};

use crate::fixtures::*;

/// The second partition, which passes to whoever joins second.
const PARTITION: &str = "invoices-1";

async fn partitioned(sim: &Sim) -> Outcome<(Broker<Cluster>, Client)> {
    let (broker, client) = connect(sim, Cluster::new(1)).await?;
    client.create_super_stream("invoices", 2).await?;
    let append = |chunk| broker.with(|cluster, host| cluster.append(host, PARTITION, chunk));
    numbers(0..60).chunks(4).for_each(append);
    Ok((broker, client))
}

fn member(client: &Client) -> ConsumerBuilder {
    client.super_consumer("invoices").name("accounts").start(Offset::First).single_active()
}

#[test]
fn a_clean_hand_over_with_messages_still_buffered_has_no_gap_and_no_duplicate() {
    simulate(SEEDS, async |sim| {
        let (_, client) = partitioned(&sim).await?;
        let mut first = member(&client).initial_credit(2).await?;
        assert_eq!(take(&sim, &mut first, 6).await?, numbers(0..6));
        let mut second = member(&client).await?;
        assert_eq!(take(&sim, &mut second, 11).await?, numbers(6..17));
        second.close().await?;
        // Its credit outlived the deactivation, and must not leave it stalled.
        assert_eq!(take(&sim, &mut first, 43).await?, numbers(17..60));
        Ok(())
    });
}

#[test]
fn a_hand_over_waits_for_the_message_in_hand() {
    simulate(SEEDS, async |sim| {
        let (_, client) = partitioned(&sim).await?;
        let mut first = member(&client).await?;
        let in_hand = next(&sim, &mut first).await?;
        let mut second = member(&client).await?;
        assert!(sim.timeout(5 * SECOND, second.next()).await.is_none());
        in_hand.done();
        assert_eq!(take(&sim, &mut second, 1).await?, ["1"]);
        Ok(())
    });
}

#[test]
fn a_handler_that_never_finishes_does_not_cost_the_connection() {
    Sim::new(0).run(async |sim| {
        let (_, client) = partitioned(&sim).await?;
        let mut first = member(&client).await?;
        let _in_hand = next(&sim, &mut first).await?;
        let mut second = member(&client).await?;
        assert_eq!(take(&sim, &mut second, 1).await?, ["0"]);
        sim.sleep(120 * SECOND).await;
        assert_eq!(client.statistics().recoveries, 0);
        Ok(())
    });
}

#[test]
fn closing_with_an_activation_pending_still_answers_it() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = partitioned(&sim).await?;
        let mut undecided = member(&client).on_update(|_| pending()).await?;
        assert!(sim.timeout(SECOND, undecided.next()).await.is_none());
        let mut successor = member(&client).await?;
        undecided.close().await?;
        assert_eq!(take(&sim, &mut successor, 60).await?, numbers(0..60));
        sim.sleep(SECOND).await;
        let before = broker.connections();
        sim.sleep(120 * SECOND).await;
        assert_eq!(broker.connections(), before);
        Ok(())
    });
}

#[test]
fn the_successor_of_a_lost_member_repeats_only_what_was_not_stored() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        append(&broker, numbers(0..10));
        let open = || from_first(&client).name("billing").single_active().store_every(1000, SECOND);
        let mut first = open().await?;
        let lost = subscriber(&broker);
        let mut second = open().await?;
        take(&sim, &mut first, 4).await?;
        sim.sleep(3 * SECOND / 2).await;
        take(&sim, &mut first, 2).await?;
        broker.inject(Fault::Reset(lost));
        assert_eq!(take(&sim, &mut second, 6).await?, numbers(4..10));
        Ok(())
    });
}

#[test]
fn an_activation_may_be_answered_with_any_offset_type() {
    let answers = [
        (Resume::Stored, "2"),
        (Resume::Subscription, "1"),
        (Resume::At(Offset::First), "0"),
        (Resume::At(Offset::Last), "4"),
        (Resume::At(Offset::Next), "new"),
        (Resume::At(Offset::At(3)), "3"),
        (Resume::At(Offset::Timestamp(0)), "0"),
    ];
    for (answer, expected) in answers {
        Sim::new(0).run(async |sim| {
            let (broker, client) = connect(&sim, Cluster::new(1)).await?;
            numbers(0..6).chunks(2).for_each(|chunk| append(&broker, chunk));
            client.store_offset(STREAM, "billing", 1).await?;
            let builder = client.consumer(STREAM).name("billing").start(Offset::At(1));
            let mut consumer = builder.on_update(move |_| async move { answer }).await?;
            let clock = sim.clone();
            sim.spawn(async move {
                clock.sleep(SECOND).await;
                append(&broker, ["new"]);
            });
            assert_eq!(take(&sim, &mut consumer, 1).await?, [expected], "{answer:?}");
            Ok(())
        });
    }
}
