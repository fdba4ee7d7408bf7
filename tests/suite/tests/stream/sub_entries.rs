//! Sub-entry batches, with every codec.

use tickmq_core::ErrorKind::BadMessage;
use tickmq_core::bytes::BytesMut;
use tickmq_core::stream::Compression::{self, Gzip, Lz4, Snappy, Zstd};
use tickmq_core::stream::Offset;
use tickmq_core::stream::wire::SubEntry;
use tickmq_suite::{Flow, Outcome, Runtime, scenarios};

use crate::brokers::Broker;
use crate::fixture::{Fixture, expect, fails, next, padded, publish_entry, send};

scenarios!([model, rabbitmq]:
    batches_read_like_plain_messages_also_from_an_offset_inside,
    a_named_producer_resends_batches_without_loss_or_duplicates,
    a_batch_that_inflates_past_the_limit_or_is_garbage_is_one_error,
);

async fn batches_read_like_plain_messages_also_from_an_offset_inside(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    for (first, codec) in (0..).step_by(100).zip([Compression::None, Gzip, Snappy, Lz4, Zstd]) {
        let producer = it.producer().sub_entries_of(40, codec).await?;
        let before = it.client.statistics().bytes_written;
        producer.send_batch((first..first + 100).map(|number| padded(number, 200))).await.await?;
        let written = it.client.statistics().bytes_written - before;
        assert_eq!(written < 10_000, codec != Compression::None, "{codec:?} wrote {written} bytes");

        let mut inside = it.consumer().start(Offset::At(first + 57)).await?;
        assert_eq!(next(&mut inside).await?.offset(), first + 57);
        expect(&mut inside, first + 58..first + 100).await?;
    }
    assert_eq!(it.stored().await?, Vec::from_iter(0..500));
    Ok(())
}

async fn a_named_producer_resends_batches_without_loss_or_duplicates(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let direct = Fixture::new(rt, &broker).await?;
    let (proxy, config) = broker.behind_proxy();
    let producer =
        direct.through(rt, config).await?.producer().name("once").sub_entries(Lz4).await?;
    proxy.hold(Flow::ToClient);
    send(&producer, 0..30).await?;
    expect(&mut direct.consumer().await?, [0]).await?;
    // One batch with these and the ones before would store those twice.
    proxy.refuse();
    proxy.cut();
    send(&producer, 30..60).await?;
    proxy.heal();
    producer.close().await?;
    assert_eq!(direct.stored().await?, Vec::from_iter(0..60));
    Ok(())
}

async fn a_batch_that_inflates_past_the_limit_or_is_garbage_is_one_error(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let it = Fixture::with(rt, broker.config().max_inflated_bytes(10_000)).await?;
    let mut writer = it.raw_publisher(rt, broker.config()).await?;
    let zeros = Gzip.compress(&[0; 50_000])?;
    let batches = [(50_000, &zeros[..]), (100, &zeros[..]), (100, b"not gzip")];
    for (claimed_bytes, stored) in batches {
        let mut entry = BytesMut::new();
        SubEntry::new(Gzip, 2, claimed_bytes).put(stored.len(), &mut entry);
        entry.extend_from_slice(stored);
        publish_entry(&mut writer, 0, entry.freeze()).await?;
    }
    it.publish([6]).await?;

    let mut consumer = it.consumer().await?;
    for _ in batches {
        fails(BadMessage, next(&mut consumer).await);
    }
    assert_eq!(next(&mut consumer).await?.offset(), 6);
    Ok(())
}
