//! The envelope around every method, content header and piece of a body.

use crate::buffer::{Body, Malformed, WriteQueue};
use crate::{Error, ErrorKind, Result};

/// What a client sends first.
pub const PROTOCOL_HEADER: &[u8; 8] = b"AMQP\x00\x00\x09\x01";
/// A whole heartbeat frame.
pub const HEARTBEAT: &[u8; 8] = &[8, 0, 0, 0, 0, 0, 0, END];
/// The bytes of a frame that are not payload.
pub const FRAME_OVERHEAD: usize = HEAD_BYTES + 1;

const HEAD_BYTES: usize = 7;
const END: u8 = 0xce;

/// What a frame carries.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FrameKind {
    /// A [`Method`](super::Method).
    Method = 1,
    /// A [`ContentHeader`](super::ContentHeader).
    Header = 2,
    /// A piece of a message's body.
    Body = 3,
    /// Nothing but a sign of life.
    Heartbeat = 8,
}

/// One frame, with its payload still encoded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Frame<'a> {
    /// What the payload is.
    pub kind: FrameKind,
    /// Its channel, or 0 for the connection itself.
    pub channel: u16,
    /// The payload.
    pub payload: &'a [u8],
}

impl<'a> Frame<'a> {
    /// The frame at the start of `bytes`, or `None` until all of it is there.
    ///
    /// A frame larger than `max_bytes` allows for its kind fails as soon as its size is known.
    #[inline]
    pub fn peek(
        bytes: &'a [u8],
        max_bytes: impl FnOnce(FrameKind) -> usize,
    ) -> Result<Option<Self>> {
        let kind = match bytes.first() {
            None => return Ok(None),
            Some(1) => FrameKind::Method,
            Some(2) => FrameKind::Header,
            Some(3) => FrameKind::Body,
            Some(8) => FrameKind::Heartbeat,
            Some(_) => return Err(Malformed("its type is unknown").into()),
        };
        let Some((&[_, c0, c1, s0, s1, s2, s3], rest)) = bytes.split_first_chunk() else {
            return Ok(None);
        };
        let (size, max_bytes) = (u32::from_be_bytes([s0, s1, s2, s3]) as usize, max_bytes(kind));
        if size > max_bytes.saturating_sub(FRAME_OVERHEAD) {
            return Err(oversized(size, max_bytes));
        }
        let channel = u16::from_be_bytes([c0, c1]);
        match rest.get(size) {
            None => Ok(None),
            Some(&END) => Ok(Some(Self { kind, channel, payload: &rest[..size] })),
            Some(_) => Err(Malformed("it does not end where its size says").into()),
        }
    }

    /// Its size on the wire.
    #[inline]
    pub fn size(&self) -> usize {
        self.payload.len() + FRAME_OVERHEAD
    }

    /// Appends a frame whose payload `fill` appends. If that fails, `out` is left as it was.
    #[inline]
    pub fn encode(
        kind: FrameKind,
        channel: u16,
        out: &mut Vec<u8>,
        fill: impl FnOnce(&mut Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        let start = out.len();
        out.extend_from_slice(&[0; HEAD_BYTES]);
        let size = fill(out).and_then(|()| {
            let too_large = |_| Error::new(ErrorKind::TooLarge, "a frame is larger than 4 GiB");
            u32::try_from(out.len() - start - HEAD_BYTES).map_err(too_large)
        });
        let size = size.inspect_err(|_| out.truncate(start))?;
        out[start..start + HEAD_BYTES].copy_from_slice(&head(kind, channel, size));
        out.push(END);
        Ok(())
    }
}

// The payload may hold a password.
impl std::fmt::Debug for Frame<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} frame of {} bytes on channel {}", self.kind, self.size(), self.channel)
    }
}

/// Appends `body` in frames of at most `frame_max` bytes. An empty body has no frame.
#[inline]
pub fn write_body(channel: u16, body: Body<'_>, frame_max: u32, out: &mut WriteQueue) {
    let piece_bytes = frame_max as usize - FRAME_OVERHEAD;
    let head = |piece: &[u8]| head(FrameKind::Body, channel, piece.len() as u32);
    if body.len() < WriteQueue::SHARE_FROM_BYTES || matches!(body, Body::Borrowed(_)) {
        for piece in body.chunks(piece_bytes) {
            let out = out.buffer(piece.len() + FRAME_OVERHEAD);
            out.extend_from_slice(&head(piece));
            out.extend_from_slice(piece);
            out.extend_from_slice(&[END]);
        }
        return;
    }
    let mut rest = body.into_bytes();
    while !rest.is_empty() {
        let piece = rest.split_to(piece_bytes.min(rest.len()));
        out.put_slice(&head(&piece));
        out.put_shared(piece);
        out.put_slice(&[END]);
    }
}

#[inline]
fn head(kind: FrameKind, channel: u16, size: u32) -> [u8; HEAD_BYTES] {
    let ([c0, c1], [s0, s1, s2, s3]) = (channel.to_be_bytes(), size.to_be_bytes());
    [kind as u8, c0, c1, s0, s1, s2, s3]
}

#[cold]
fn oversized(size: usize, max_bytes: usize) -> Error {
    let message = format!("the peer announced a frame of {size} bytes; the limit is {max_bytes}");
    Error::new(ErrorKind::Protocol, message)
}
