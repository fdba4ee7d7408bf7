//! Chunks with a right checksum and any entries, read through `stream::Chunk`.
//!
//! The input is a byte of settings, the count of records in 16 bits, and the entries.

#![no_main]

use tickmq_core::bytes::BytesMut;
use tickmq_core::stream::wire::{ChunkHeader, ServerFrame, StoredChunk, SubEntry};
use tickmq_core::stream::{BadMessage, Compression, ConsumerOptions, Filter, Item, Offset};
use tickmq_fuzz::stream::{Broker, User};
use tickmq_fuzz::{Session, show};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [settings, high, low, ref entries @ ..] = *input else { return };
    let records = u16::from_be_bytes([high, low]);
    let is_set = |bit: u8| settings >> bit & 1 == 1;
    let options = ConsumerOptions {
        start: Offset::At(if is_set(0) { 2 } else { 0 }),
        name: is_set(1).then(|| "a".to_owned()),
        filter: is_set(2).then(|| Filter::by_property("region", ["emea"]).match_unfiltered()),
        is_raw: is_set(3),
        ..ConsumerOptions::default()
    };
    let plain = read(entries, records, &options);

    // Messages that read without a fault read the same from a batch, unless they hold one.
    let Some(compression) = Compression::from_codec(settings >> 4 & 7) else { return };
    let (packed, mut batch) = (compression.compress(entries).unwrap(), BytesMut::new());
    SubEntry::new(compression, records, entries.len()).put(packed.len(), &mut batch);
    batch.extend_from_slice(&packed);
    if let Some(batched) = read(&batch, records, &options) {
        assert_eq!(Some(batched), plain);
    }
});

/// The offset and body of each message, unless one was bad.
fn read(entries: &[u8], records: u16, options: &ConsumerOptions) -> Option<Vec<(u64, Vec<u8>)>> {
    let mut session = Session::<User>::new(0);
    let opened =
        session.act(|_, turn| turn.machine.open_consumers(turn.now, &["a".into()], options));
    let (consumer, _) = opened.unwrap()[0];
    session.converse();
    let header = ChunkHeader { records: records.into(), ..ChunkHeader::default() };
    let chunk = StoredChunk::new(header, entries.to_vec().into());
    let frame = ServerFrame::Deliver { subscription: 0, committed_chunk_id: None, chunk };
    session.send(session.conns()[0], &Broker::encode(&frame));

    let Some(Item::Chunk(chunk)) =
        session.act(|_, turn| turn.machine.next_item(turn.now, consumer))
    else {
        assert!(records <= 2, "a chunk with wanted messages did not arrive");
        return Some(Vec::new());
    };
    let (mut messages, mut is_sound, mut left) = (Vec::new(), true, chunk.offsets());
    for item in chunk {
        let offsets = match item {
            Ok(delivery) => {
                show(delivery.message());
                assert_eq!(delivery.clone().detach().body(), delivery.body_bytes());
                messages.push((delivery.offset(), delivery.body().to_vec()));
                delivery.offset()..delivery.offset() + 1
            }
            Err(error) => {
                is_sound = false;
                let offsets = &error.detail::<BadMessage>().unwrap().offsets;
                offsets.start.max(left.start)..offsets.end
            }
        };
        let skips = offsets.start > left.start && options.filter.is_none();
        assert!(left.contains(&offsets.start) && !skips, "{offsets:?} comes, of {left:?}");
        left.start = offsets.end;
    }
    assert!(left.is_empty() || options.filter.is_some(), "{left:?} are lost");
    is_sound.then_some(messages)
}
