//! Chunks as the broker stores and delivers them, and the entries inside.

use std::fmt;

use bytes::{BufMut, Bytes, BytesMut};

use super::Compression;
use super::field::{Field, record};
use crate::Result;
use crate::buffer::{Malformed, Reader};

const MAGIC_AND_VERSION: u8 = 0x50;
const SUB_ENTRY: u8 = 0x80;

/// A chunk, still packed and not yet checked.
#[derive(Clone, PartialEq, Eq)]
pub struct StoredChunk {
    /// Its header, which the checksum does not cover.
    pub header: ChunkHeader,
    /// Its entries, one after another.
    pub data: Bytes,
}

/// What the broker says about a chunk.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ChunkHeader {
    /// [`ChunkHeader::USER`] for messages. The others hold the broker's own records.
    pub chunk_type: u8,
    /// The number of entries.
    pub entries: u16,
    /// The number of messages once sub-entries are unpacked. Each takes one offset.
    pub records: u32,
    /// When the broker wrote the chunk, in milliseconds since the Unix epoch.
    pub timestamp_ms: i64,
    /// The generation of the leader that wrote it.
    pub epoch: u64,
    /// The offset of its first message, which is also the chunk's id.
    pub first_offset: u64,
    /// The CRC-32 of the entries.
    pub crc: u32,
    /// The size of the entries.
    pub data_len: u32,
    /// The size of a trailer on disk, which is usually not sent.
    pub trailer_len: u32,
    /// The size of a Bloom filter on disk, which is never sent.
    pub bloom_len: u8,
}
record!(ChunkHeader {
    chunk_type,
    entries,
    records,
    timestamp_ms,
    epoch,
    first_offset,
    crc,
    data_len,
    trailer_len,
    bloom_len
});

impl ChunkHeader {
    /// The type of a chunk of messages.
    pub const USER: u8 = 0;

    /// The offset after the chunk's last message.
    pub fn end_offset(&self) -> u64 {
        self.first_offset.saturating_add(self.records.into())
    }
}

impl StoredChunk {
    /// A chunk of `data`, with the header's checksum and length filled in.
    pub fn new(header: ChunkHeader, data: Bytes) -> Self {
        let (crc, data_len) = (crc32fast::hash(&data), data.len() as u32);
        Self { header: ChunkHeader { crc, data_len, ..header }, data }
    }

    /// Whether the entries match the checksum.
    pub fn is_intact(&self) -> bool {
        crc32fast::hash(&self.data) == self.header.crc
    }

    pub(super) fn put(&self, out: &mut BytesMut) -> Result<()> {
        out.put_u8(MAGIC_AND_VERSION);
        self.header.put(out)?;
        out.put_bytes(0, 3);
        out.put_slice(&self.data);
        Ok(())
    }

    pub(super) fn get(frame: &Bytes, reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        if reader.u8()? != MAGIC_AND_VERSION {
            return Err(Malformed("a chunk has an unknown magic number"));
        }
        let header = ChunkHeader::get(reader)?;
        reader.take(3)?;
        Ok(Self { header, data: frame.slice_ref(reader.take(header.data_len as usize)?) })
    }
}

impl fmt::Debug for StoredChunk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.header.fmt(f)
    }
}

/// One entry of a chunk or of a Publish frame.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Entry<'a> {
    /// One encoded message.
    Simple(&'a [u8]),
    /// Several messages. Once decompressed, the bytes are simple entries.
    Batch(SubEntry, &'a [u8]),
}

/// The header of a sub-entry batch. The broker checks none of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SubEntry {
    /// How the batch is compressed. See [`Compression::from_codec`].
    pub codec: u8,
    /// The number of messages.
    pub records: u16,
    /// The size once decompressed.
    pub uncompressed_len: u32,
}

impl<'a> Entry<'a> {
    /// Reads the next entry.
    #[inline]
    pub fn read(reader: &mut Reader<'a>) -> Result<Self, Malformed> {
        let start: [u8; 4] = reader.array()?;
        if start[0] & SUB_ENTRY == 0 {
            return reader.take(u32::from_be_bytes(start) as usize).map(Self::Simple);
        }
        let [codec, records @ .., high] = start;
        let [a, b, c] = reader.array()?;
        let header = SubEntry {
            codec: (codec & !SUB_ENTRY) >> 4,
            records: u16::from_be_bytes(records),
            uncompressed_len: u32::from_be_bytes([high, a, b, c]),
        };
        let len = reader.u32()?;
        Ok(Self::Batch(header, reader.take(len as usize)?))
    }

    /// The number of offsets that the entry takes.
    pub fn records(&self) -> u16 {
        match self {
            Self::Simple(_) => 1,
            Self::Batch(header, _) => header.records,
        }
    }
}

impl SubEntry {
    /// The size of the header on the wire.
    pub const BYTES: usize = 11;

    /// The header of `records` messages that were `uncompressed_len` bytes as simple entries.
    pub fn new(compression: Compression, records: u16, uncompressed_len: usize) -> Self {
        Self { codec: compression as u8, records, uncompressed_len: uncompressed_len as u32 }
    }

    /// Appends the header of a batch whose `stored_len` bytes the caller appends.
    pub fn put(&self, stored_len: usize, out: &mut BytesMut) {
        out.put_u8(SUB_ENTRY | self.codec << 4);
        out.put_u16(self.records);
        out.put_u32(self.uncompressed_len);
        out.put_u32(stored_len as u32);
    }
}
