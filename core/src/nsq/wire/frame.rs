//! What nsqd sends.

use bytes::{Buf, BufMut, Bytes, BytesMut};

use super::{MessageId, ServerError};
use crate::buffer::{Malformed, Reader, WriteQueue};
use crate::{Error, Result};

const RESPONSE: u32 = 0;
const ERROR: u32 = 1;
const MESSAGE: u32 = 2;

const OK: &[u8] = b"OK";
const HEARTBEAT: &[u8] = b"_heartbeat_";
const CLOSE_WAIT: &[u8] = b"CLOSE_WAIT";

/// One frame from nsqd.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Frame<'a> {
    /// The oldest command that has a reply succeeded.
    Ok,
    /// nsqd wants a sign of life. It answers no command.
    Heartbeat,
    /// The reply to CLS.
    CloseWait,
    /// Any other response: the reply to IDENTIFY or AUTH.
    Json(&'a [u8]),
    /// An error.
    Error(ServerError),
    /// A message and its body.
    Message(Envelope, &'a [u8]),
}

impl<'a> Frame<'a> {
    /// The frame at the start of `bytes` and its length, or `None` until it is whole.
    pub fn decode(bytes: &'a [u8], max_bytes: usize) -> Result<Option<(Self, usize)>> {
        let mut reader = Reader::new(bytes);
        let (Ok(size), Ok(kind)) = (reader.i32(), reader.u32()) else { return Ok(None) };
        if size < 4 || kind > MESSAGE {
            return Err(Malformed("its size or type is impossible").into());
        }
        let size = size as usize;
        if size > max_bytes {
            return Err(
                Error::too_large(size, "max_frame_bytes", max_bytes).context("a frame from nsqd")
            );
        }
        let Ok(data) = reader.take(size - 4) else { return Ok(None) };
        let frame = match (kind, data) {
            (RESPONSE, OK) => Self::Ok,
            (RESPONSE, HEARTBEAT) => Self::Heartbeat,
            (RESPONSE, CLOSE_WAIT) => Self::CloseWait,
            (RESPONSE, _) => Self::Json(data),
            (ERROR, _) => Self::Error(ServerError::decode(data)),
            _ => {
                let (envelope, _) = Envelope::peek(bytes)
                    .ok_or(Malformed("a message is too short, or its id is not text"))?;
                Self::Message(envelope, &bytes[Envelope::HEAD_BYTES..4 + size])
            }
        };
        Ok(Some((frame, 4 + size)))
    }

    /// Appends the frame.
    pub fn encode(&self, out: &mut WriteQueue) {
        let mut put = |kind: u32, parts: &[&[u8]]| {
            let size = 4 + parts.iter().map(|part| part.len()).sum::<usize>();
            let buffer = out.buffer(4 + size);
            buffer.put_u32(size as u32);
            buffer.put_u32(kind);
            parts.iter().for_each(|part| buffer.put_slice(part));
        };
        match self {
            Self::Ok => put(RESPONSE, &[OK]),
            Self::Heartbeat => put(RESPONSE, &[HEARTBEAT]),
            Self::CloseWait => put(RESPONSE, &[CLOSE_WAIT]),
            Self::Json(json) => put(RESPONSE, &[json]),
            Self::Error(error) => put(ERROR, &[error.to_string().as_bytes()]),
            Self::Message(Envelope { timestamp_nanos, attempts, id }, body) => put(
                MESSAGE,
                &[&timestamp_nanos.to_be_bytes(), &attempts.to_be_bytes(), id.as_bytes(), body],
            ),
        }
    }
}

/// All that a message carries besides its body.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Envelope {
    /// When nsqd took the message, in nanoseconds since 1970.
    pub timestamp_nanos: i64,
    /// How often it has been delivered, this time included.
    pub attempts: u16,
    /// Its id.
    pub id: MessageId,
}

impl Envelope {
    /// The bytes of a message frame before its body.
    pub const HEAD_BYTES: usize = 34;

    /// If `bytes` start with the head of a valid message frame: its envelope and whole length.
    #[inline]
    pub(in crate::nsq) fn peek(bytes: &[u8]) -> Option<(Self, usize)> {
        let mut head = Reader::new(bytes.first_chunk::<{ Self::HEAD_BYTES }>()?);
        let len = 4 + usize::try_from(head.i32().ok()?).ok()?;
        if head.u32().ok()? != MESSAGE || len < Self::HEAD_BYTES {
            return None;
        }
        let (timestamp_nanos, attempts) = (head.i64().ok()?, head.u16().ok()?);
        Some((Self { timestamp_nanos, attempts, id: MessageId::new(head.rest())? }, len))
    }

    /// Whether `bytes` start a message frame, and more of its head is needed to judge it.
    pub(in crate::nsq) fn is_unfinished(bytes: &[u8]) -> bool {
        bytes.len() < Self::HEAD_BYTES && bytes.get(4..8) == Some(&MESSAGE.to_be_bytes())
    }
}

/// Messages that arrived together. Their bodies are slices of the read buffer.
#[derive(Debug, Clone, Default)]
pub struct Messages {
    frames: Bytes,
    count: usize,
}

impl Messages {
    /// Takes the whole message frames at the start of `bytes`, if there are any.
    pub fn split_from(bytes: &mut BytesMut, max_frame_bytes: usize) -> Option<Self> {
        let fitting = whole_messages(bytes).take_while(|&(_, len)| len - 4 <= max_frame_bytes);
        let (count, end) = fitting.fold((0, 0), |(count, end), (_, len)| (count + 1, end + len));
        (count > 0).then(|| Self { frames: bytes.split_to(end).freeze(), count })
    }

    /// The envelopes of the messages that are left.
    pub fn envelopes(&self) -> impl Iterator<Item = Envelope> {
        whole_messages(&self.frames).map(|(envelope, _)| envelope)
    }

    /// The size of the frames that are left.
    pub fn bytes(&self) -> usize {
        self.frames.len()
    }
}

impl Iterator for Messages {
    type Item = (Envelope, Bytes);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let (envelope, len) = Envelope::peek(&self.frames)?;
        self.count -= 1;
        self.frames.advance(Envelope::HEAD_BYTES);
        Some((envelope, self.frames.split_to(len - Envelope::HEAD_BYTES)))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.count, Some(self.count))
    }
}

impl ExactSizeIterator for Messages {}

#[inline]
fn whole_messages(mut bytes: &[u8]) -> impl Iterator<Item = (Envelope, usize)> {
    std::iter::from_fn(move || {
        let (envelope, len) = Envelope::peek(bytes)?;
        bytes = bytes.get(len..)?;
        Some((envelope, len))
    })
}
