//! The Publish frame, and the ids that confirm it.

use std::ops::RangeInclusive;
use std::{fmt, iter};

use bytes::{BufMut, Bytes, BytesMut};

use super::Entry;
use super::field::{Field, get_nullable_text, put_length};
use super::frame::PUBLISH;
use crate::Result;
use crate::buffer::{Malformed, Reader, WriteQueue};

/// Messages for one publisher.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Publish {
    /// 1, or 2 for entries with filter values.
    pub version: u16,
    /// The id from `DeclarePublisher`.
    pub publisher: u8,
    /// Each is confirmed on its own.
    pub entries: Vec<PublishEntry>,
}

/// One message or sub-entry batch in a [`Publish`] frame.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PublishEntry {
    /// What the confirm will name.
    pub id: u64,
    /// Written only in version 2, where `None` is null.
    pub filter_value: Option<String>,
    /// The entry as a chunk stores it, its length or batch header included. See [`Entry`].
    pub entry: Bytes,
}

impl Publish {
    /// The bytes of a frame that come before its entries, the size field included.
    pub const HEADER_BYTES: usize = 13;

    /// Appends the start of a frame whose `count` entries, of `bytes` in all, the caller appends.
    pub fn put_header(
        version: u16,
        publisher: u8,
        count: usize,
        bytes: usize,
        out: &mut WriteQueue,
    ) {
        let out = out.buffer(Self::HEADER_BYTES);
        out.put_u32((Self::HEADER_BYTES - 4 + bytes) as u32);
        out.put_u16(PUBLISH);
        out.put_u16(version);
        out.put_u8(publisher);
        out.put_u32(count as u32);
    }

    pub(super) fn put(&self, out: &mut BytesMut) -> Result<()> {
        self.publisher.put(out)?;
        put_length::<i32>(self.entries.len(), out)?;
        for PublishEntry { id, filter_value, entry } in &self.entries {
            id.put(out)?;
            if self.version == 2 {
                match filter_value {
                    Some(value) => value.put(out)?,
                    None => out.put_i16(-1),
                }
            }
            out.put_slice(entry);
        }
        Ok(())
    }

    pub(super) fn get(version: u16, frame: &Bytes, r: &mut Reader<'_>) -> Result<Self, Malformed> {
        let (publisher, count) = (r.u8()?, r.u32()?);
        let entries = (0..count).map(|_| {
            let id = r.u64()?;
            let filter_value = if version == 2 { get_nullable_text(r)? } else { None };
            let start = r.rest();
            Entry::read(r)?;
            let entry = frame.slice_ref(&start[..start.len() - r.rest().len()]);
            Ok(PublishEntry { id, filter_value, entry })
        });
        Ok(Self { version, publisher, entries: entries.collect::<Result<_, _>>()? })
    }
}

impl PublishEntry {
    /// One message that is already encoded.
    pub fn message(id: u64, encoded: &[u8]) -> Self {
        let entry = [&(encoded.len() as u32).to_be_bytes(), encoded].concat().into();
        Self { id, filter_value: None, entry }
    }
}

/// The ids of a confirm, read from the frame as they are needed.
#[derive(Clone, PartialEq, Eq)]
pub struct PublishingIds(Bytes);

impl PublishingIds {
    /// Each id, in wire order.
    pub fn iter(&self) -> impl Iterator<Item = u64> {
        self.0.as_chunks().0.iter().map(|id| u64::from_be_bytes(*id))
    }

    /// The same ids, with consecutive ones joined.
    pub fn runs(&self) -> impl Iterator<Item = RangeInclusive<u64>> {
        let mut rest: &[[u8; 8]] = self.0.as_chunks().0;
        iter::from_fn(move || {
            let first = u64::from_be_bytes(*rest.first()?);
            let follows = |&(id, expected): &(&[u8; 8], u64)| u64::from_be_bytes(*id) == expected;
            let count = rest.iter().zip(first..=u64::MAX).take_while(follows).count();
            rest = &rest[count..];
            Some(first..=first + (count as u64 - 1))
        })
    }

    pub(super) fn put(&self, out: &mut BytesMut) -> Result<()> {
        put_length::<i32>(self.0.len() / 8, out)?;
        out.put_slice(&self.0);
        Ok(())
    }

    pub(super) fn get(frame: &Bytes, reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        let bytes = (reader.u32()? as usize).saturating_mul(8);
        Ok(Self(frame.slice_ref(reader.take(bytes)?)))
    }
}

impl FromIterator<u64> for PublishingIds {
    fn from_iter<I: IntoIterator<Item = u64>>(ids: I) -> Self {
        Self(ids.into_iter().flat_map(u64::to_be_bytes).collect())
    }
}

impl fmt::Debug for PublishingIds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.runs()).finish()
    }
}
