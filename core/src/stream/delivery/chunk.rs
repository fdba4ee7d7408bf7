//! Checking, unpacking and filtering one chunk.

use std::ops::Range;
use std::sync::Arc;
use std::{fmt, mem};

use bytes::Bytes;

use super::{Delivery, Mark, Progress, Reading, Source};
use crate::buffer::Reader;
use crate::stream::message::{Layout, Timestamp};
use crate::stream::wire::{Compression, Entry, StoredChunk, SubEntry};
use crate::{Error, ErrorKind, Result};

/// The messages that the broker wrote together, as an iterator.
///
/// The checksum, decompression and filter all run in whoever iterates, and under no lock.
#[derive(Debug)]
pub struct Chunk {
    cursor: Cursor,
    /// Where the chunk goes on, while `cursor` is inside a sub-entry.
    outer: Option<Cursor>,
    next_offset: u64,
    wanted: Range<u64>,
    checksum: Checksum,
}

#[derive(Debug)]
struct Cursor {
    source: Arc<Source>,
    position: usize,
    end_offset: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Checksum {
    Expected(u32),
    Right,
    Wrong,
}

/// What could not be read. It is the [`detail`](Error::detail) of a
/// [`BadMessage`](ErrorKind::BadMessage) error from a consumer.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct BadMessage {
    /// One offset for a message, and more for a batch or a chunk.
    pub offsets: Range<u64>,
    /// The bytes as they came.
    pub bytes: Bytes,
    reason: String,
}

impl Chunk {
    /// The part of `stored` from `first_wanted` on.
    pub(crate) fn new(
        StoredChunk { header, data }: StoredChunk,
        first_wanted: u64,
        reading: Arc<Reading>,
        progress: Option<Arc<Progress>>,
    ) -> Self {
        let timestamp = Timestamp(header.timestamp_ms);
        let source = Arc::new(Source { bytes: data, timestamp, reading, progress });
        Self {
            cursor: Cursor { source, position: 0, end_offset: header.end_offset() },
            outer: None,
            next_offset: header.first_offset,
            wanted: first_wanted..header.end_offset(),
            checksum: Checksum::Expected(header.crc),
        }
    }

    /// The offsets of the messages that are left, before any filter.
    pub fn offsets(&self) -> Range<u64> {
        self.wanted.start.max(self.next_offset)..self.wanted.end
    }

    /// When the broker wrote it.
    pub fn timestamp(&self) -> Timestamp {
        self.cursor.source.timestamp
    }

    /// The stream, or the partition of a super stream, that it came from.
    pub fn stream(&self) -> &str {
        &self.cursor.source.reading.stream
    }

    /// Its size as the broker stores it.
    pub fn stored_bytes(&self) -> usize {
        self.outer.as_ref().unwrap_or(&self.cursor).source.bytes.len()
    }

    /// Checks the CRC, once. Iterating does so too, and a corrupt chunk then yields this error.
    pub fn verify(&mut self) -> Result<()> {
        let bytes = &self.cursor.source.bytes;
        if let Checksum::Expected(crc) = self.checksum {
            self.checksum =
                if crc32fast::hash(bytes) == crc { Checksum::Right } else { Checksum::Wrong };
        }
        match self.checksum {
            Checksum::Wrong => {
                Err(self.error(self.offsets(), bytes.clone(), "the chunk fails its CRC"))
            }
            _ => Ok(()),
        }
    }

    /// The short way for the usual message. It leaves anything else to `next_in_general`.
    #[inline(always)]
    fn next_plain(&mut self) -> Option<Delivery> {
        let Cursor { source, position, end_offset } = &mut self.cursor;
        let offset = self.next_offset;
        if !(self.wanted.start..*end_offset).contains(&offset) || self.checksum != Checksum::Right {
            return None;
        }
        let (len, rest) = source.bytes.get(*position..)?.split_first_chunk()?;
        // A sub-entry's first bit makes its "length" too large for any chunk.
        let encoded = rest.get(..usize::try_from(i32::from_be_bytes(*len)).ok()?)?;
        let layout = source.reading.scan(encoded).ok().filter(|layout| !layout.is_split())?;
        if source.reading.filter.is_some() || !source.claim(offset, Mark::Held) {
            return None;
        }
        let start = *position + 4;
        (*position, self.next_offset) = (start + encoded.len(), offset + 1);
        Some(Delivery { source: source.clone(), offset, start, len: encoded.len() as u32, layout })
    }

    #[inline(never)]
    fn next_in_general(&mut self) -> Option<Result<Delivery>> {
        loop {
            if self.next_offset >= self.cursor.end_offset {
                self.cursor = self.outer.take()?;
                continue;
            }
            let first = self.next_offset.max(self.wanted.start);
            match self
                .verify()
                .inspect_err(|_| self.next_offset = self.wanted.end)
                .and_then(|()| self.step())
            {
                Ok(None) => {}
                Ok(Some(delivery)) if self.cursor.source.claim(delivery.offset, Mark::Held) => {
                    return Some(Ok(delivery));
                }
                Err(error) if self.cursor.source.pass(first..self.next_offset) => {
                    return Some(Err(error));
                }
                // The rest was revoked.
                _ => (self.outer, self.next_offset) = (None, self.wanted.end),
            }
        }
    }

    /// Reads one entry, and moves `next_offset` past whatever it delivers, skips or fails on.
    fn step(&mut self) -> Result<Option<Delivery>> {
        let (source, first) = (self.cursor.source.clone(), self.next_offset);
        let left = self.cursor.end_offset - first;
        let mut reader = Reader::new(&source.bytes[self.cursor.position..]);
        let entry = Entry::read(&mut reader).ok().filter(|entry| match entry {
            Entry::Simple(_) => true,
            Entry::Batch(batch, _) => self.outer.is_none() && u64::from(batch.records) <= left,
        });
        let Some(entry) = entry else {
            self.next_offset = self.cursor.end_offset;
            let rest = source.bytes.slice(self.cursor.position..);
            return Err(self.error(
                first..self.next_offset,
                rest,
                "the entries do not match their count",
            ));
        };
        let end = source.bytes.len() - reader.rest().len();
        (self.cursor.position, self.next_offset) = (end, first + u64::from(entry.records()));
        if self.next_offset <= self.wanted.start.max(first) {
            return Ok(None);
        }
        let (Entry::Simple(bytes) | Entry::Batch(_, bytes)) = entry;
        let read = match entry {
            Entry::Simple(_) => source.clone().deliver(first, end - bytes.len()..end),
            Entry::Batch(batch, _) => source.inflate(batch, bytes).map(|source| {
                let inner = Cursor { source, position: 0, end_offset: self.next_offset };
                (self.outer, self.next_offset) =
                    (Some(mem::replace(&mut self.cursor, inner)), first);
                None
            }),
        };
        read.map_err(|why| self.error(first..self.next_offset, source.bytes.slice_ref(bytes), why))
    }

    fn error(&self, offsets: Range<u64>, bytes: Bytes, reason: impl fmt::Display) -> Error {
        let bad = BadMessage { offsets, bytes, reason: reason.to_string() };
        Error::from_cause(ErrorKind::BadMessage, bad).about(self.stream())
    }
}

impl Iterator for Chunk {
    type Item = Result<Delivery>;

    #[inline(always)]
    fn next(&mut self) -> Option<Result<Delivery>> {
        match self.next_plain() {
            Some(delivery) => Some(Ok(delivery)),
            None => Some(self.next_in_general()?.map(Delivery::in_registers)),
        }
    }
}

impl Source {
    #[inline]
    fn claim(&self, offset: u64, mark: Mark) -> bool {
        self.progress.as_ref().is_none_or(|progress| progress.claim(offset, mark))
    }

    fn pass(&self, offsets: Range<u64>) -> bool {
        self.progress.as_ref().is_none_or(|progress| progress.claim_all(offsets, Mark::Passed))
    }

    /// The message at `range`, unless the filter drops it.
    fn deliver(self: Arc<Self>, offset: u64, range: Range<usize>) -> Result<Option<Delivery>> {
        let encoded = &self.bytes[range.clone()];
        let layout = self.reading.scan(encoded).map_err(|why| {
            Error::new(ErrorKind::BadMessage, format!("it is not AMQP 1.0, as {why}; try `raw`"))
        })?;
        if layout.is_split() {
            let joined = layout.join_data(encoded);
            let whole = 0..joined.len();
            return self.with_bytes(joined.into()).deliver(offset, whole);
        }
        let (start, len) = (range.start, range.len() as u32);
        let delivery = Delivery { source: self, offset, start, len, layout };
        if let Some(filter) = &delivery.source.reading.filter
            && !filter.keeps(&delivery.message())?
        {
            delivery.source.claim(offset, Mark::Passed);
            return Ok(None);
        }
        Ok(Some(delivery))
    }

    fn inflate(&self, batch: SubEntry, packed: &[u8]) -> Result<Arc<Self>> {
        let (len, limit) = (batch.uncompressed_len as usize, self.reading.max_inflated_bytes);
        let bad = |why: String| Error::new(ErrorKind::BadMessage, why);
        Ok(self.with_bytes(match Compression::from_codec(batch.codec) {
            Some(Compression::None) => self.bytes.slice_ref(packed),
            Some(_) if len > limit => {
                return Err(bad(format!(
                    "the batch inflates to {len} bytes, over the limit of {limit}"
                )));
            }
            Some(codec) => {
                let plain = codec.decompress(packed, len);
                plain.map_err(|error| error.context(format_args!("a {codec:?} batch")))?.into()
            }
            None => return Err(bad(format!("the batch has the unknown codec {}", batch.codec))),
        }))
    }
}

impl Reading {
    #[inline(always)]
    fn scan(&self, encoded: &[u8]) -> Result<Layout, crate::buffer::Malformed> {
        if self.is_raw { Ok(Layout::raw(encoded.len())) } else { Layout::scan(encoded) }
    }
}

impl fmt::Display for BadMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.offsets.start, self.offsets.end.saturating_sub(1)) {
            (first, last) if first < last => {
                write!(f, "offsets {first} to {last}: {}", self.reason)
            }
            (first, _) => write!(f, "offset {first}: {}", self.reason),
        }
    }
}

impl std::error::Error for BadMessage {}
