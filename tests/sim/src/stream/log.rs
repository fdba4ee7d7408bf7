//! What a stream stores: chunks, publishers' sequences and consumers' offsets.

use std::collections::{BTreeMap, BTreeSet};

use tickmq_core::buffer::Reader;
use tickmq_core::bytes::{Bytes, BytesMut};
use tickmq_core::stream::message::Layout;
use tickmq_core::stream::wire::{
    ChunkHeader, Compression, Entry, Offset, PublishEntry, StoredChunk,
};

const TRACKING: u8 = 1;

/// A message in a stream.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stored {
    /// Its offset.
    pub offset: u64,
    /// Its bytes as published.
    pub encoded: Bytes,
}

impl Stored {
    /// Its body, or all of it if it is not AMQP 1.0.
    pub fn body(&self) -> Bytes {
        let layout = Layout::scan(&self.encoded).unwrap_or(Layout::raw(self.encoded.len()));
        self.encoded.slice(layout.body_range())
    }
}

#[derive(Default)]
pub(super) struct Log {
    chunks: Vec<Chunk>,
    next_offset: u64,
    pub(super) sequences: BTreeMap<String, u64>,
    pub(super) offsets: BTreeMap<String, u64>,
}

pub(super) struct Chunk {
    pub(super) stored: StoredChunk,
    /// The empty string stands for messages with no value.
    pub(super) filter_values: BTreeSet<String>,
}

impl Log {
    /// Appends a chunk of `entries`, stamped as `header` is.
    pub(super) fn append(&mut self, header: ChunkHeader, entries: &[PublishEntry]) {
        let mut data = BytesMut::with_capacity(entries.iter().map(|it| it.entry.len()).sum());
        let (mut records, mut filter_values) = (0, BTreeSet::new());
        for PublishEntry { entry, filter_value, .. } in entries {
            data.extend_from_slice(entry);
            records += Entry::read(&mut Reader::new(entry)).map_or(1, |it| u32::from(it.records()));
            filter_values.insert(filter_value.clone().unwrap_or_default());
        }
        let bloom_len = if filter_values.iter().all(String::is_empty) { 0 } else { 16 };
        let header = ChunkHeader { entries: entries.len() as u16, records, bloom_len, ..header };
        self.push(header, data.freeze(), filter_values);
    }

    /// Stores a consumer's offset, in a chunk that takes an offset itself and is never delivered.
    pub(super) fn track(&mut self, header: ChunkHeader, reference: String, offset: u64) {
        self.offsets.insert(reference, offset);
        let header = ChunkHeader { chunk_type: TRACKING, entries: 1, records: 1, ..header };
        self.push(header, Bytes::new(), BTreeSet::new());
    }

    fn push(&mut self, header: ChunkHeader, data: Bytes, filter_values: BTreeSet<String>) {
        let stored =
            StoredChunk::new(ChunkHeader { first_offset: self.next_offset, ..header }, data);
        self.next_offset = stored.header.end_offset();
        self.chunks.push(Chunk { stored, filter_values });
    }

    /// Drops the chunks that lie wholly below `offset`.
    pub(super) fn expire(&mut self, offset: u64) {
        self.chunks.drain(..self.position(offset));
    }

    /// The id of the chunk at which a reader starts.
    pub(super) fn seek(&self, start: Offset) -> u64 {
        let chunk = match start {
            Offset::First => self.chunks.first(),
            Offset::Last => self.chunks.iter().rfind(|chunk| chunk.is_messages()),
            Offset::Next => None,
            Offset::At(offset) => self.chunks.get(self.position(offset)),
            Offset::Timestamp(ms) => {
                self.chunks.iter().find(|it| it.stored.header.timestamp_ms >= ms)
            }
        };
        chunk.map_or(self.next_offset, |chunk| chunk.stored.header.first_offset)
    }

    /// The chunks of messages from the one that holds `offset` on.
    pub(super) fn chunks_from(&self, offset: u64) -> impl Iterator<Item = &Chunk> {
        self.chunks[self.position(offset)..].iter().filter(|chunk| chunk.is_messages())
    }

    /// The ids of the first and last chunks, of any type.
    pub(super) fn chunk_ids(&self) -> Option<(u64, u64)> {
        let id = |chunk: &Chunk| chunk.stored.header.first_offset;
        self.chunks.first().map(id).zip(self.chunks.last().map(id))
    }

    pub(super) fn messages(&self) -> Vec<Stored> {
        let mut messages = Vec::new();
        for Chunk { stored, .. } in self.chunks_from(0) {
            let encoded = unpack(&stored.data).into_iter();
            let numbered = (stored.header.first_offset..).zip(encoded);
            messages.extend(numbered.map(|(offset, encoded)| Stored { offset, encoded }));
        }
        messages
    }

    fn position(&self, offset: u64) -> usize {
        self.chunks.partition_point(|chunk| chunk.stored.header.end_offset() <= offset)
    }
}

impl Chunk {
    fn is_messages(&self) -> bool {
        self.stored.header.chunk_type == ChunkHeader::USER
    }
}

fn unpack(data: &Bytes) -> Vec<Bytes> {
    let (mut reader, mut messages) = (Reader::new(data), Vec::new());
    while let Ok(entry) = Entry::read(&mut reader) {
        match entry {
            Entry::Simple(message) => messages.push(data.slice_ref(message)),
            Entry::Batch(header, packed) => {
                let codec = Compression::from_codec(header.codec).expect("a known codec");
                let plain = codec.decompress(packed, header.uncompressed_len as usize);
                messages.extend(unpack(&plain.expect("a stored batch can be read").into()));
            }
        }
    }
    messages
}
