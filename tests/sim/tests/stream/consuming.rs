//! Consumers: where they start and resume, their credit, and their memory.

use tickmq_core::stream::wire::PublishEntry;
use tickmq_core::stream::{Compression, CreditPolicy, Filter, Message, Offset};
use tickmq_sim::stream::Cluster;
use tickmq_sim::{Fault, Network, Sim, check, simulate};

use crate::fixtures::*;

#[test]
fn a_consumer_at_next_that_has_had_nothing_gets_what_was_written_while_it_was_away() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        match sim.seed() % 3 {
            0 => {}
            1 => append(&broker, ["old", "older"]),
            // The stream ends in a chunk that is never delivered.
            _ => client.store_offset(STREAM, "someone", 0).await?,
        }
        sim.sleep(SECOND).await;
        let mut consumer = client.consumer(STREAM).start(Offset::Next).await?;
        broker.inject(Fault::HalfOpen(subscriber(&broker)));
        append(&broker, ["missed"]);
        assert_eq!(take(&sim, &mut consumer, 1).await?, ["missed"]);
        Ok(())
    });
}

#[test]
fn a_consumer_at_a_timestamp_resumes_after_its_last_message() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        append(&broker, ["early"]);
        sim.sleep(SECOND).await;
        let now = broker.with(|_, host| host.unix_time().as_millis() as i64);
        append(&broker, ["first"]);
        let mut consumer = client.consumer(STREAM).start(Offset::Timestamp(now)).await?;
        assert_eq!(take(&sim, &mut consumer, 1).await?, ["first"]);
        broker.reset_connections();
        append(&broker, ["second"]);
        assert_eq!(take(&sim, &mut consumer, 1).await?, ["second"]);
        Ok(())
    });
}

#[test]
fn a_consumer_that_retention_has_overtaken_goes_on_from_the_oldest_message() {
    Sim::new(0).run(async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        let mut consumer = from_first(&client).await?;
        append(&broker, ["read"]);
        take(&sim, &mut consumer, 1).await?;
        broker.inject(Fault::Crash(0));
        append(&broker, ["expired"]);
        append(&broker, ["kept"]);
        broker.with(|cluster, _| cluster.expire(STREAM, 2));
        broker.heal_all();
        assert_eq!(next(&sim, &mut consumer).await?.offset(), 2);
        Ok(())
    });
}

#[test]
fn a_stored_offset_of_zero_resumes_at_one() {
    Sim::new(0).run(async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        append(&broker, numbers(0..3));
        client.store_offset(STREAM, "billing", 0).await?;
        assert_eq!(next(&sim, &mut from_first(&client).name("billing").await?).await?.offset(), 1);
        Ok(())
    });
}

#[test]
fn no_credit_policy_stalls_on_a_live_stream_despite_the_half_credit_threshold() {
    use CreditPolicy::{Adaptive, EachChunk, EveryChunks, Timer};
    for policy in [Adaptive, EachChunk, EveryChunks(10), EveryChunks(99), Timer(SECOND)] {
        simulate(0..3, async |sim| {
            let (broker, client) = connect(&sim, Cluster::new(1)).await?;
            let initial = [1, 2, 10][sim.seed() as usize % 3];
            let mut consumer = from_first(&client).credit(policy).initial_credit(initial).await?;
            for body in numbers(0..25) {
                append(&broker, [&body]);
                assert_eq!(take(&sim, &mut consumer, 1).await?, [body]);
            }
            Ok(())
        });
    }
}

#[test]
fn one_manual_credit_brings_exactly_one_chunk() {
    Sim::new(0).run(async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        numbers(0..20).iter().for_each(|body| append(&broker, [body]));
        let mut consumer = from_first(&client).credit(CreditPolicy::Manual).await?;
        take(&sim, &mut consumer, 10).await?;
        consumer.grant_credit(1);
        assert_eq!(take(&sim, &mut consumer, 1).await?, ["10"]);
        assert!(sim.timeout(5 * SECOND, consumer.next()).await.is_none());
        Ok(())
    });
}

#[test]
fn a_consumer_that_stops_reading_holds_little_and_delays_nobody() {
    Sim::new(0).run(async |sim| {
        sim.set_network(Network::STEADY);
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        let mut stopped = from_first(&client).await?;
        (0..300).for_each(|_| append(&broker, [vec![0; 100_000]]));
        next(&sim, &mut stopped).await?;
        sim.sleep(60 * SECOND).await;
        check::within_bound("bytes read", client.statistics().bytes_read, 9 << 20)?;

        let mut other = client.consumer(STREAM).await?;
        client.producer(STREAM).await?.send("through").await?.await?;
        assert_eq!(take(&sim, &mut other, 1).await?, ["through"]);
        Ok(())
    });
}

#[test]
fn memory_stays_bounded_when_tiny_chunks_are_followed_by_huge_ones() {
    const BOUND: usize = 3 << 20;
    simulate(0..2, async |sim| {
        sim.set_network(Network::STEADY);
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        let builder = from_first(&client).max_buffered_bytes(BOUND);
        let builder =
            if sim.seed() % 2 == 0 { builder } else { builder.name("group").single_active() };
        let mut consumer = builder.await?;
        let bound = (BOUND + (1 << 20)) as u64 + 1000;
        sim.always(move || {
            check::within_bound("unread bytes", client.statistics().unread_bytes, bound)
        });
        (0..2000).for_each(|_| append(&broker, ["."]));
        take(&sim, &mut consumer, 2000).await?;
        assert!(consumer.credit_target() > 1000);

        (0..10).for_each(|_| append(&broker, [vec![0; 1 << 20]]));
        for offset in 2000..2010 {
            sim.sleep(SECOND).await;
            assert_eq!(next(&sim, &mut consumer).await?.offset(), offset);
        }
        Ok(())
    });
}

#[test]
fn a_filter_reports_the_true_offsets_of_what_it_keeps() {
    simulate(SEEDS, async |sim| {
        let (_, client) = connect(&sim, Cluster::new(1).max_chunk_entries(2)).await?;
        let producer = client.producer(STREAM).filter_by_property("colour").await?;
        let message =
            |n| Message::new("").property("colour", if n % 5 == 4 { "red" } else { "blue" });
        producer.send_batch((0..15).map(message)).await.await?;
        let filter = Filter::by_property("colour", ["red"]);
        let mut consumer = from_first(&client).filter(filter).initial_credit(1).await?;
        for offset in [4, 9, 14] {
            assert_eq!(next(&sim, &mut consumer).await?.offset(), offset);
        }
        Ok(())
    });
}

#[test]
fn another_clients_batches_read_like_plain_messages_from_any_offset() {
    use Compression::{Gzip, Lz4, Snappy, Zstd};
    Sim::new(0).run(async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        let mut entries = Vec::new();
        for (bodies, codec) in
            numbers(0..15).chunks(3).zip([Compression::None, Gzip, Snappy, Lz4, Zstd])
        {
            let entry = |body| PublishEntry::message(0, &Message::new(body).to_bytes()).entry;
            let plain = bodies.iter().map(entry).collect::<Vec<_>>().concat();
            entries.push(batch(codec, 3, plain.len(), &codec.compress(&plain)?));
        }
        broker.with(|cluster, host| cluster.append_entries(host, STREAM, &entries));
        for start in 0..15 {
            let mut consumer = client.consumer(STREAM).start(Offset::At(start as u64)).await?;
            assert_eq!(take(&sim, &mut consumer, 15 - start).await?, numbers(start..15));
        }
        Ok(())
    });
}
