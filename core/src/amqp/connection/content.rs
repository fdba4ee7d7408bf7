//! Turning frames into whole messages: in place when they lie together, or else piece by piece.

use bytes::{Bytes, BytesMut};

use crate::amqp::Batch;
use crate::amqp::wire::{ContentHeader, FRAME_OVERHEAD, Frame, FrameKind, Method};
use crate::buffer::Malformed;
use crate::{Error, ErrorKind, Result};

/// The highest tag that a range of tags can hold.
pub(super) const LAST_TAG: u64 = u64::MAX - 1;

/// The sizes that the broker must keep to.
#[derive(Debug, Clone, Copy)]
pub(super) struct Limits {
    pub(super) frame_bytes: u32,
    pub(super) header_bytes: u32,
    pub(super) body_bytes: u32,
    pub(super) nesting: u32,
}

impl Limits {
    /// The channel of the frame that `bytes` begin with, and the error, if it is too large a header.
    #[cold]
    pub(super) fn oversized_header(&self, bytes: &[u8]) -> Option<(u16, Error)> {
        let &[kind, c0, c1, s0, s1, s2, s3] = bytes.first_chunk()?;
        let (size, limit) = (u32::from_be_bytes([s0, s1, s2, s3]), self.max_header_frame());
        let message =
            format!("a message has {size} bytes of properties; max_header_bytes is {limit}");
        (kind == FrameKind::Header as u8 && size > limit - FRAME_OVERHEAD as u32)
            .then(|| (u16::from_be_bytes([c0, c1]), Error::new(ErrorKind::TooLarge, message)))
    }

    /// RabbitMQ passes a header on whole, whatever frame size this connection agreed on.
    #[inline]
    fn max_header_frame(&self) -> u32 {
        self.header_bytes.max(self.frame_bytes)
    }

    #[inline]
    pub(super) fn peek<'a>(&self, bytes: &'a [u8]) -> Result<Option<Frame<'a>>> {
        Frame::peek(bytes, |kind| match kind {
            FrameKind::Header => self.max_header_frame() as usize,
            _ => self.frame_bytes as usize,
        })
    }
}

/// What lies at the front of the bytes read.
pub(super) enum Front {
    /// Whole deliveries, now taken.
    Deliveries(Batch),
    /// The start of a delivery that may yet turn out to lie together.
    Partial,
    Other,
}

/// Takes every delivery at the front of `bytes` that is on `channel` and lies together.
pub(super) fn take_deliveries(bytes: &mut BytesMut, channel: u16, limits: &Limits) -> Front {
    let (mut tags, mut end, mut last_bytes) = (0..0, 0, 0);
    let stop = loop {
        match measure_delivery(&bytes[end..], channel, limits) {
            Ok((tag, size)) if end == 0 || tag == tags.end => {
                tags = if end == 0 { tag } else { tags.start }..tag + 1;
                (end, last_bytes) = (end + size, size);
            }
            Ok(_) => break Front::Other,
            Err(stop) => break stop,
        }
    };
    match end {
        0 => stop,
        _ => Front::Deliveries(Batch::new(
            bytes.split_to(end).freeze(),
            tags,
            last_bytes,
            limits.nesting,
        )),
    }
}

/// The tag and size of a delivery. Faults are left for the frame-by-frame path to report.
#[inline]
fn measure_delivery(bytes: &[u8], channel: u16, limits: &Limits) -> Result<(u64, usize), Front> {
    let mut size = 0;
    let mut next = |kind| match limits.peek(&bytes[size..]) {
        Ok(Some(frame)) if frame.kind == kind && frame.channel == channel => {
            size += frame.size();
            Ok(frame.payload)
        }
        Ok(None) => Err(Front::Partial),
        _ => Err(Front::Other),
    };
    let Ok(Method::BasicDeliver { delivery_tag: tag @ ..=LAST_TAG, .. }) =
        Method::decode(next(FrameKind::Method)?)
    else {
        return Err(Front::Other);
    };
    let header = ContentHeader::decode(next(FrameKind::Header)?).map_err(|_| Front::Other)?;
    let one_frame = (limits.frame_bytes - FRAME_OVERHEAD as u32).min(limits.body_bytes);
    if header.body_size > one_frame.into()
        || header.body_size > 0 && next(FrameKind::Body)?.len() as u64 != header.body_size
    {
        return Err(Front::Other);
    }
    Ok((tag, size))
}

/// A message whose frames are being gathered. It holds only what has really arrived.
#[derive(Debug)]
pub(super) struct Assembly {
    /// The method frame, then the header frame too.
    head: Vec<u8>,
    /// Known once the header has come.
    missing_bytes: Option<u64>,
    pieces: Vec<Bytes>,
}

impl Assembly {
    pub(super) fn new(method_frame: &[u8]) -> Self {
        Self { head: method_frame.to_vec(), missing_bytes: None, pieces: Vec::new() }
    }

    /// The size of what is still to come of the body, as the header announced it.
    pub(super) fn missing_bytes(&self) -> u64 {
        self.missing_bytes.unwrap_or(0)
    }

    /// Adds `frame`, which lies in `bytes`. The last gives the message, with one body frame.
    pub(super) fn add(&mut self, frame: Frame<'_>, bytes: &Bytes) -> Result<Option<Bytes>> {
        let missing_bytes = match (frame.kind, self.missing_bytes) {
            (FrameKind::Header, None) => {
                self.head.extend_from_slice(bytes);
                ContentHeader::decode(frame.payload)?.body_size
            }
            (FrameKind::Body, Some(missing_bytes)) => {
                if !frame.payload.is_empty() {
                    self.pieces.push(bytes.slice_ref(frame.payload));
                }
                let missing_bytes = missing_bytes.checked_sub(frame.payload.len() as u64);
                missing_bytes.ok_or(Malformed("a body is longer than its header says"))?
            }
            _ => return Err(Malformed("it comes in the middle of a message").into()),
        };
        self.missing_bytes = Some(missing_bytes);
        if missing_bytes > 0 {
            return Ok(None);
        }
        let mut frames = std::mem::take(&mut self.head);
        if !self.pieces.is_empty() {
            frames.reserve(self.pieces.iter().map(Bytes::len).sum::<usize>() + FRAME_OVERHEAD);
            Frame::encode(FrameKind::Body, frame.channel, &mut frames, |out| {
                self.pieces.iter().for_each(|piece| out.extend_from_slice(piece));
                Ok(())
            })?;
        }
        Ok(Some(frames.into()))
    }
}
