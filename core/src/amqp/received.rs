//! Messages from the broker, as lazy views of the frames that carried them.

use std::fmt;
use std::ops::Range;

use bytes::Bytes;

use super::options::STREAM_OFFSET;
use super::wire::{ContentHeader, FRAME_OVERHEAD, Method, Properties, Text};
use crate::buffer::Malformed;
use crate::{Error, ErrorKind, Result};

/// A message from the broker. Its properties are parsed only when asked for.
///
/// It shares the buffer that it was read into. To keep it for long, [`detach`](Self::detach) it.
#[derive(Clone)]
pub struct Received {
    /// A method frame, a header frame and, unless the body is empty, one body frame.
    frames: Bytes,
    body_at: u32,
    max_nesting: u32,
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
        self.encoded_properties()
            .and_then(|bytes| Properties::decode_within(bytes, self.max_nesting as usize))
            .map_err(unreadable)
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
        self.skim().ok()?.header(STREAM_OFFSET)?.as_i64()?.try_into().ok()
    }

    /// The method that brought it: `BasicDeliver`, `BasicGetOk` or `BasicReturn`.
    pub fn method(&self) -> Method<'_> {
        Method::decode(payload(&self.frames[..frame_end(&self.frames, 0)]))
            .expect("the method was decoded when it arrived")
    }

    /// Copies the message out of the read buffer, which can then be reused.
    #[must_use]
    pub fn detach(self) -> Self {
        Self { frames: Bytes::copy_from_slice(&self.frames), ..self }
    }

    /// The properties, for the client's own use, which no other header may get in the way of.
    pub(super) fn skim(&self) -> Result<Properties<'_>> {
        self.encoded_properties().and_then(Properties::skim).map_err(unreadable)
    }

    /// Takes the first message off `frames`, which have been checked.
    #[inline]
    pub(super) fn split_from(frames: &mut Bytes, max_nesting: u32) -> Self {
        let header_at = frame_end(frames, 0);
        let body_at = frame_end(frames, header_at);
        let header = ContentHeader::decode(payload(&frames[header_at..body_at]));
        let has_body = header.is_ok_and(|header| header.body_size > 0);
        let end = if has_body { frame_end(frames, body_at) } else { body_at };
        Self { frames: frames.split_to(end), body_at: body_at as u32, max_nesting }
    }

    fn encoded_properties(&self) -> Result<&[u8], Malformed> {
        let header = &self.frames[frame_end(&self.frames, 0)..self.body_at as usize];
        ContentHeader::decode(payload(header)).map(|header| header.properties)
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
    max_nesting: u32,
}

impl Batch {
    pub(super) fn new(
        frames: Bytes,
        tags: Range<u64>,
        last_bytes: usize,
        max_nesting: u32,
    ) -> Self {
        Self { frames, tags, last_bytes, max_nesting }
    }

    /// The delivery tags that are left.
    pub fn tags(&self) -> Range<u64> {
        self.tags.clone()
    }

    /// The bytes that are left.
    pub fn size(&self) -> usize {
        self.frames.len()
    }

    pub(super) fn frames_mut(&mut self) -> &mut Bytes {
        &mut self.frames
    }

    /// The last delivery of a batch that is not empty.
    pub(super) fn newest(&self) -> Received {
        let mut frames = self.frames.slice(self.frames.len() - self.last_bytes..);
        Received::split_from(&mut frames, self.max_nesting)
    }
}

impl Iterator for Batch {
    type Item = (u64, Received);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        Some((self.tags.next()?, Received::split_from(&mut self.frames, self.max_nesting)))
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("tags", &self.tags).field("size", &self.size()).finish()
    }
}

fn unreadable(cause: Malformed) -> Error {
    Error::from_cause(ErrorKind::BadMessage, cause).context("unreadable properties")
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
