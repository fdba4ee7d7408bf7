//! Messages from the broker, as lazy views of the frames that carried them.

use std::fmt;
use std::ops::Range;

use bytes::Bytes;

use super::wire::{ContentHeader, FRAME_OVERHEAD, MAX_NESTING, Method, Properties, Text};
use crate::{Error, ErrorKind, Result};

/// A message from the broker. Its properties are parsed only when asked for.
///
/// It shares the buffer that it was read into. To keep it for long, [`detach`](Self::detach) it.
#[derive(Clone)]
pub struct Received {
    /// A method frame, a header frame and, unless the body is empty, one body frame.
    frames: Bytes,
    header_at: u32,
    body_at: u32,
}

impl Received {
    /// The body.
    #[inline]
    pub fn body(&self) -> &[u8] {
        payload(&self.frames[self.body_at as usize..])
    }

    /// The body, shared instead of borrowed.
    pub fn body_bytes(&self) -> Bytes {
        self.frames.slice_ref(self.body())
    }

    /// The properties and headers. An error concerns this message alone.
    pub fn properties(&self) -> Result<Properties<'_>> {
        self.properties_within(MAX_NESTING)
    }

    /// As [`properties`](Self::properties), with headers that may nest `max_nesting` deep in place
    /// of [`MAX_NESTING`]. Each level takes stack.
    pub fn properties_within(&self, max_nesting: usize) -> Result<Properties<'_>> {
        ContentHeader::decode(payload(&self.frames[self.header_at as usize..self.body_at as usize]))
            .and_then(|header| Properties::decode_within(header.properties, max_nesting))
            .map_err(|malformed| {
                Error::from_cause(ErrorKind::BadMessage, malformed).context("unreadable properties")
            })
    }

    /// The exchange that it was published to.
    pub fn exchange(&self) -> Text<'_> {
        self.route().0
    }

    /// The routing key that it was published with.
    pub fn routing_key(&self) -> Text<'_> {
        self.route().1
    }

    /// Whether it may have been delivered before, to this consumer or another.
    pub fn is_redelivered(&self) -> bool {
        matches!(
            self.method(),
            Method::BasicDeliver { redelivered: true, .. }
                | Method::BasicGetOk { redelivered: true, .. }
        )
    }

    /// Its offset, if it comes from a stream queue.
    pub fn stream_offset(&self) -> Option<u64> {
        self.properties().ok()?.headers?.get("x-stream-offset")?.as_i64()?.try_into().ok()
    }

    /// The method that brought it: `BasicDeliver`, `BasicGetOk` or `BasicReturn`.
    pub fn method(&self) -> Method<'_> {
        Method::decode(payload(&self.frames[..self.header_at as usize]))
            .expect("the method was decoded when it arrived")
    }

    /// Copies the message out of the read buffer, which can then be reused.
    #[must_use]
    pub fn detach(self) -> Self {
        Self { frames: Bytes::copy_from_slice(&self.frames), ..self }
    }

    /// Takes the first message off `frames`, which have been checked.
    #[inline]
    pub(super) fn split_from(frames: &mut Bytes) -> Self {
        let header_at = frame_end(frames, 0);
        let body_at = frame_end(frames, header_at);
        let header = ContentHeader::decode(payload(&frames[header_at..body_at]));
        let has_body = header.is_ok_and(|header| header.body_size > 0);
        let end = if has_body { frame_end(frames, body_at) } else { body_at };
        Self { frames: frames.split_to(end), header_at: header_at as u32, body_at: body_at as u32 }
    }

    fn route(&self) -> (Text<'_>, Text<'_>) {
        match self.method() {
            Method::BasicDeliver { exchange, routing_key, .. }
            | Method::BasicGetOk { exchange, routing_key, .. }
            | Method::BasicReturn { exchange, routing_key, .. }
            | Method::BasicPublish { exchange, routing_key, .. } => (exchange, routing_key),
            _ => unreachable!("no other method has content"),
        }
    }
}

impl fmt::Debug for Received {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Received");
        fields.field("method", &self.method()).field("body_bytes", &self.body().len()).finish()
    }
}

/// Deliveries of one channel with consecutive tags. Iterating gives each with its tag.
#[derive(Clone, Default)]
pub struct Batch {
    frames: Bytes,
    tags: Range<u64>,
    /// The size of the last delivery.
    last_bytes: usize,
}

impl Batch {
    pub(super) fn new(frames: Bytes, tags: Range<u64>, last_bytes: usize) -> Self {
        Self { frames, tags, last_bytes }
    }

    /// The delivery tags that are left.
    pub fn tags(&self) -> Range<u64> {
        self.tags.clone()
    }

    /// The bytes that are left.
    pub fn size(&self) -> usize {
        self.frames.len()
    }

    /// The last delivery of a batch that nothing has been taken from.
    pub(super) fn newest(&self) -> Received {
        Received::split_from(&mut self.frames.slice(self.frames.len() - self.last_bytes..))
    }
}

impl Iterator for Batch {
    type Item = (u64, Received);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        Some((self.tags.next()?, Received::split_from(&mut self.frames)))
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("tags", &self.tags).field("size", &self.size()).finish()
    }
}

#[inline]
fn frame_end(frames: &[u8], start: usize) -> usize {
    let size = frames[start + 3..].first_chunk().map_or(0, |size| u32::from_be_bytes(*size));
    start + size as usize + FRAME_OVERHEAD
}

/// The payload of `frame`, or nothing if there is no frame.
#[inline]
fn payload(frame: &[u8]) -> &[u8] {
    frame.get(FRAME_OVERHEAD - 1..frame.len().saturating_sub(1)).unwrap_or_default()
}
