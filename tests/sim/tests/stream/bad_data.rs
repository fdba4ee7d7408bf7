//! Frames, chunks and messages that are not what they claim.

use std::assert_matches;

use tickmq_core::bytes::Bytes;
use tickmq_core::stream::message::{List, Value};
use tickmq_core::stream::wire::{ChunkHeader, PublishEntry, ServerFrame, StoredChunk};
use tickmq_core::stream::{Compression, Filter, Message};
use tickmq_core::{Error, ErrorKind};
use tickmq_sim::stream::Cluster;
use tickmq_sim::{Outcome, Sim, check};

use crate::fixtures::*;

/// Stores `entry` before a good message, and returns the one error that a consumer gets for it.
async fn error_for(sim: &Sim, entry: PublishEntry) -> Outcome<Error> {
    let (broker, client) = connect(sim, Cluster::new(1)).await?;
    let good = PublishEntry::message(0, &Message::new("good").to_bytes());
    broker.with(|cluster, host| cluster.append_entries(host, STREAM, &[entry, good]));
    let mut consumer = from_first(&client).await?;
    let error = next_error(sim, &mut consumer).await?;
    assert_eq!(take(sim, &mut consumer, 1).await?, ["good"]);
    Ok(error)
}

#[test]
fn a_message_that_is_not_amqp_is_one_error_with_its_offset_and_bytes() {
    Sim::new(0).run(async |sim| {
        let error = error_for(&sim, PublishEntry::message(0, b"plain text")).await?;
        let bad = error.detail::<tickmq_core::stream::BadMessage>().ok_or("it has no detail")?;
        assert_eq!((bad.offsets.clone(), &bad.bytes[..]), (0..1, &b"plain text"[..]));
        Ok(())
    });
}

#[test]
fn a_batch_that_lies_about_its_size_or_count_is_one_error() -> Outcome {
    let zeros = Compression::Zstd.compress(&vec![0; 32 << 20])?;
    let lies = [
        batch(Compression::Zstd, 1, 100, &zeros),
        batch(Compression::Zstd, 1, u32::MAX as usize, &zeros),
        batch(Compression::Gzip, 1, 100, b"not gzip"),
        batch(Compression::None, u16::MAX, 4, &[0x7f, 0xff, 0xff, 0xff]),
    ];
    for lie in lies {
        Sim::new(0).run(async |sim| {
            assert_eq!(error_for(&sim, lie).await?.kind(), ErrorKind::BadMessage);
            Ok(())
        });
    }
    Ok(())
}

#[test]
fn a_value_nested_absurdly_deep_is_an_error_and_not_a_stack_overflow() {
    Sim::new(0).run(async |sim| {
        let depth = 64_000;
        let described = [&[0, 0x53, 0x77][..], &vec![0; depth], &vec![0x40; depth + 1]].concat();
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        let entry = PublishEntry::message(0, &described);
        broker.with(|cluster, host| cluster.append_entries(host, STREAM, &[entry]));
        let delivery = next(&sim, &mut from_first(&client).await?).await?;
        assert_eq!(delivery.message().value().unwrap_err().kind(), ErrorKind::BadMessage);
        Ok(())
    });
}

#[test]
fn deliveries_and_filters_read_within_the_configured_nesting() {
    Sim::new(0).run(async |sim| {
        let (_broker, config) = start(&sim, Cluster::new(1))?;
        let client = sim.connect(config.clone().max_nesting(100)).await?;
        let deep = (0..100).fold(Value::Null, |inner, _| List::from_iter([inner]).into());
        let producer = client.producer(STREAM).filter_by(|_| Some("deep".into())).await?;
        producer.send(Message::from_value(deep.clone())).await?.await?;

        let is_readable = Filter::new(["deep"], |message| message.value().is_ok());
        let delivery = next(&sim, &mut from_first(&client).filter(is_readable).await?).await?;
        assert_eq!(delivery.message().value()?, Some(deep));

        let delivery = next(&sim, &mut from_first(&sim.connect(config).await?).await?).await?;
        assert!(delivery.message().value().unwrap_err().to_string().contains("max_nesting"));
        Ok(())
    });
}

#[test]
fn the_frame_limit_holds_during_the_handshake_too() {
    Sim::new(0).run(async |sim| {
        let (_broker, config) = start(&sim, Cluster::new(1))?;
        let error = sim.connect(config.max_frame_bytes(10)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TooLarge);
        assert!(error.to_string().contains("max_frame_bytes"), "{error}");
        Ok(())
    });
}

#[test]
fn an_absurd_length_or_count_in_a_frame_is_a_quick_error() {
    let frames: [&[u8]; 3] = [
        b"\xff\xff\xff\xff",
        // A confirm of two billion ids, and a MetadataUpdate whose name overruns it.
        b"\0\0\0\x09\0\x03\0\x01\0\x7f\xff\xff\xff",
        b"\0\0\0\x08\0\x10\0\x01\0\x06\x7f\xff",
    ];
    for frame in frames {
        Sim::new(0).run(async |sim| {
            let (broker, config) = start(&sim, Cluster::new(1))?;
            let mut consumer = from_first(&sim.connect(config.recovery(false)).await?).await?;
            let peer = subscriber(&broker);
            broker.with(|_, host| host.send(peer, frame));
            let error = check::progress(&sim, "the error", SECOND, next_error(&sim, &mut consumer))
                .await??;
            assert_matches!(error.kind(), ErrorKind::Protocol | ErrorKind::TooLarge, "{error}");
            Ok(())
        });
    }
}

fn deliver(header: ChunkHeader, data: Bytes) -> ServerFrame {
    let header = ChunkHeader { data_len: data.len() as u32, ..header };
    ServerFrame::Deliver {
        subscription: 0,
        committed_chunk_id: None,
        chunk: StoredChunk { header, data },
    }
}

#[test]
fn a_chunk_that_claims_billions_of_messages_ends_the_consumer() {
    Sim::new(0).run(async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        let mut consumer = from_first(&client).name("tracked").await?;
        let header = ChunkHeader { entries: 1, records: u32::MAX, ..ChunkHeader::default() };
        forge(&broker, subscriber(&broker), &deliver(header, Bytes::new()))?;
        assert_eq!(next_error(&sim, &mut consumer).await?.kind(), ErrorKind::Protocol);
        Ok(())
    });
}

#[test]
fn offsets_are_tracked_past_false_counts_and_through_extreme_compression() {
    Sim::new(0).run(async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        let plain = PublishEntry::message(0, &Message::new("same").to_bytes()).entry.repeat(5000);
        let dense =
            batch(Compression::Zstd, 5000, plain.len(), &Compression::Zstd.compress(&plain)?);
        let entries = [batch(Compression::None, u16::MAX, 0, &[]), dense];
        broker.with(|cluster, host| cluster.append_entries(host, STREAM, &entries));

        let mut consumer = from_first(&client).name("tracked").await?;
        assert_eq!(next_error(&sim, &mut consumer).await?.kind(), ErrorKind::BadMessage);
        take(&sim, &mut consumer, 4000).await?;
        let unmarked = next(&sim, &mut consumer).await?.offset();
        take(&sim, &mut consumer, 999).await?;
        consumer.close().await?;
        assert_eq!(unmarked, u64::from(u16::MAX) + 4000);
        assert_eq!(client.query_offset(STREAM, "tracked").await?, Some(unmarked - 1));
        Ok(())
    });
}

#[test]
fn a_chunk_that_is_corrupted_on_its_way_is_reported_and_fetched_again() {
    Sim::new(0).run(async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        let mut consumer = from_first(&client).await?;
        let header = ChunkHeader { entries: 1, records: 1, crc: 1, ..ChunkHeader::default() };
        forge(&broker, subscriber(&broker), &deliver(header, Bytes::from_static(b"\0\0\0\x01x")))?;
        append(&broker, ["intact"]);
        append(&broker, ["after"]);
        assert_eq!(next_error(&sim, &mut consumer).await?.kind(), ErrorKind::BadMessage);
        assert_eq!(take(&sim, &mut consumer, 2).await?, ["intact", "after"]);
        Ok(())
    });
}
