//! Whole frames, by the side that sends them.

use bytes::{Buf, BufMut, Bytes, BytesMut};

use super::field::{Field, record};
use super::request::UNKNOWN_KEY;
use super::{Code, Offset, Publish, PublishingIds, Request, Response, StoredChunk};
use crate::buffer::{Malformed, Reader, WriteQueue};
use crate::{Error, ErrorKind, Result};

pub(super) const PUBLISH: u16 = 0x02;
const PUBLISH_CONFIRM: u16 = 0x03;
const PUBLISH_ERROR: u16 = 0x04;
const DELIVER: u16 = 0x08;
const CREDIT: u16 = 0x09;
const STORE_OFFSET: u16 = 0x0a;
const METADATA_UPDATE: u16 = 0x10;
const TUNE: u16 = 0x14;
const CLOSE: u16 = 0x16;
const HEARTBEAT: u16 = 0x17;
const CONSUMER_UPDATE: u16 = 0x1a;
const RESPONSE: u16 = 0x8000;

/// A frame from a client to the broker.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs, reason = "fields are named as in the protocol")]
pub enum ClientFrame {
    /// A command that the broker answers under the same `correlation`.
    Request { correlation: u32, request: Request },
    /// Messages for one publisher.
    Publish(Publish),
    /// Lets a subscription receive more chunks. A negative value takes credit away.
    Credit { subscription: u8, credit: i16 },
    /// Stores an offset under a name. The broker never answers.
    StoreOffset { reference: String, stream: String, offset: u64 },
    /// The limits that the client settles on.
    Tune(Tune),
    /// A sign of life.
    Heartbeat,
    /// Answers [`ServerFrame::Close`].
    CloseReply { correlation: u32, code: Code },
    /// Answers [`ServerFrame::ConsumerUpdate`]. `None` restarts from the subscription's offset.
    ConsumerUpdateReply { correlation: u32, code: Code, offset: Option<Offset> },
}

/// A frame from the broker to a client.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs, reason = "fields are named as in the protocol")]
pub enum ServerFrame {
    /// Answers [`ClientFrame::Request`].
    Response { correlation: u32, response: Response },
    /// These messages are stored. The ids come in any order, and one may come twice.
    PublishConfirm { publisher: u8, ids: PublishingIds },
    /// These messages are not stored.
    PublishError { publisher: u8, errors: Vec<(u64, Code)> },
    /// One chunk. Version 2 of the frame has `committed_chunk_id`.
    Deliver { subscription: u8, committed_chunk_id: Option<u64>, chunk: StoredChunk },
    /// The only answer that [`ClientFrame::Credit`] ever gets.
    CreditError { code: Code, subscription: u8 },
    /// The broker has removed this connection's publishers or subscriptions of a stream.
    MetadataUpdate { code: Code, stream: String },
    /// The limits that the broker proposes.
    Tune(Tune),
    /// The broker ends the connection.
    Close { correlation: u32, code: Code, reason: String },
    /// A sign of life.
    Heartbeat,
    /// A member of a single active consumer group starts or stops. It must be answered.
    ConsumerUpdate { correlation: u32, subscription: u8, active: bool },
}

/// A connection's limits. Zero means none.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Tune {
    /// The largest frame that a client may send.
    pub frame_max: u32,
    /// The heartbeat interval.
    pub heartbeat_seconds: u32,
}
record!(Tune { frame_max, heartbeat_seconds });

/// Takes one frame, without its size field, off the front of `bytes` if all of it is there.
pub fn split_frame(bytes: &mut BytesMut, max_bytes: usize) -> Result<Option<Bytes>> {
    let Ok(size) = Reader::new(bytes).u32().map(|size| size as usize) else { return Ok(None) };
    if size > max_bytes {
        let message = format!("a frame of {size} bytes is over the limit of {max_bytes}");
        return Err(Error::new(ErrorKind::TooLarge, message));
    }
    if bytes.len() - 4 < size {
        return Ok(None);
    }
    bytes.advance(4);
    Ok(Some(bytes.split_to(size).freeze()))
}

/// Appends a frame of version 1 whose body is these fields.
macro_rules! put_fields {
    ($out:ident, $key:expr $(, $field:expr)*) => {
        put_frame($out, $key, 1, |_body| {
            $($field.put(_body)?;)*
            Ok(())
        })
    };
}

impl ClientFrame {
    /// Appends the frame. If a field is too long it fails and appends nothing.
    pub fn encode(&self, out: &mut WriteQueue) -> Result<()> {
        match self {
            Self::Request { correlation, request } => {
                put_fields!(out, request.key(), correlation, request)
            }
            Self::Publish(publish) => put_frame(out, PUBLISH, publish.version, |b| publish.put(b)),
            Self::Credit { subscription, credit } => put_fields!(out, CREDIT, subscription, credit),
            Self::StoreOffset { reference, stream, offset } => {
                put_fields!(out, STORE_OFFSET, reference, stream, offset)
            }
            Self::Tune(tune) => put_fields!(out, TUNE | RESPONSE, tune),
            Self::Heartbeat => put_fields!(out, HEARTBEAT),
            Self::CloseReply { correlation, code } => {
                put_fields!(out, CLOSE | RESPONSE, correlation, code)
            }
            Self::ConsumerUpdateReply { correlation, code, offset: Some(offset) } => {
                put_fields!(out, CONSUMER_UPDATE | RESPONSE, correlation, code, offset)
            }
            Self::ConsumerUpdateReply { correlation, code, offset: None } => {
                put_fields!(out, CONSUMER_UPDATE | RESPONSE, correlation, code, 0_u16)
            }
        }
    }

    /// Reads a frame from [`split_frame`]. Bytes left over are an error, as they are to the broker.
    pub fn decode(frame: Bytes) -> Result<Self, Malformed> {
        let r = &mut Reader::new(&frame);
        let (key, version) = (r.u16()?, r.u16()?);
        let decoded = match (key & RESPONSE != 0, key & !RESPONSE, version) {
            (false, PUBLISH, 1 | 2) => Self::Publish(Publish::get(version, &frame, r)?),
            (_, _, 0 | 2..) => return Err(UNKNOWN_VERSION),
            (false, CREDIT, _) => Self::Credit { subscription: get(r)?, credit: get(r)? },
            (false, STORE_OFFSET, _) => {
                Self::StoreOffset { reference: get(r)?, stream: get(r)?, offset: get(r)? }
            }
            (_, TUNE, _) => Self::Tune(get(r)?),
            (false, HEARTBEAT, _) => Self::Heartbeat,
            (false, key, _) => {
                Self::Request { correlation: get(r)?, request: Request::get(key, r)? }
            }
            (true, CLOSE, _) => Self::CloseReply { correlation: get(r)?, code: get(r)? },
            (true, CONSUMER_UPDATE, _) => Self::ConsumerUpdateReply {
                correlation: get(r)?,
                code: get(r)?,
                offset: Offset::get_optional(r)?,
            },
            (true, ..) => return Err(UNKNOWN_KEY),
        };
        if r.is_empty() { Ok(decoded) } else { Err(Malformed("bytes follow its last field")) }
    }
}

impl ServerFrame {
    /// Whether a broker may open with the frame that `bytes` start with, once its key is there.
    pub(crate) fn may_come_first(bytes: &[u8]) -> Option<bool> {
        let key = Reader::new(bytes.get(4..)?).u16().ok()?;
        let properties = Request::PeerProperties { properties: Vec::new() }.key() | RESPONSE;
        Some([properties, CLOSE, HEARTBEAT].contains(&key))
    }

    /// Appends the frame. If a field is too long it fails and appends nothing.
    pub fn encode(&self, out: &mut WriteQueue) -> Result<()> {
        match self {
            Self::Response { correlation, response } => {
                put_fields!(out, response.reply.key() | RESPONSE, correlation, response)
            }
            Self::PublishConfirm { publisher, ids } => {
                put_fields!(out, PUBLISH_CONFIRM, publisher, ids)
            }
            Self::PublishError { publisher, errors } => {
                put_fields!(out, PUBLISH_ERROR, publisher, errors)
            }
            Self::Deliver { subscription, committed_chunk_id, chunk } => {
                put_frame(out, DELIVER, 1 + u16::from(committed_chunk_id.is_some()), |body| {
                    (*subscription, *committed_chunk_id).put(body)?;
                    chunk.put(body)
                })
            }
            Self::CreditError { code, subscription } => {
                put_fields!(out, CREDIT | RESPONSE, code, subscription)
            }
            Self::MetadataUpdate { code, stream } => {
                put_fields!(out, METADATA_UPDATE, code, stream)
            }
            Self::Tune(tune) => put_fields!(out, TUNE, tune),
            Self::Close { correlation, code, reason } => {
                put_fields!(out, CLOSE, correlation, code, reason)
            }
            Self::Heartbeat => put_fields!(out, HEARTBEAT),
            Self::ConsumerUpdate { correlation, subscription, active } => {
                put_fields!(out, CONSUMER_UPDATE, correlation, subscription, active)
            }
        }
    }

    /// Reads a frame from [`split_frame`]. Bytes left over are ignored, as a newer broker's.
    pub fn decode(frame: Bytes) -> Result<Self, Malformed> {
        let r = &mut Reader::new(&frame);
        let (key, version) = (r.u16()?, r.u16()?);
        Ok(match (key & RESPONSE != 0, key & !RESPONSE, version) {
            (false, DELIVER, 1 | 2) => Self::Deliver {
                subscription: get(r)?,
                committed_chunk_id: (version == 2).then(|| get(r)).transpose()?,
                chunk: StoredChunk::get(&frame, r)?,
            },
            (_, _, 0 | 2..) => return Err(UNKNOWN_VERSION),
            (false, PUBLISH_CONFIRM, _) => {
                Self::PublishConfirm { publisher: get(r)?, ids: PublishingIds::get(&frame, r)? }
            }
            (false, PUBLISH_ERROR, _) => Self::PublishError { publisher: get(r)?, errors: get(r)? },
            (false, METADATA_UPDATE, _) => Self::MetadataUpdate { code: get(r)?, stream: get(r)? },
            (false, TUNE, _) => Self::Tune(get(r)?),
            (false, CLOSE, _) => {
                Self::Close { correlation: get(r)?, code: get(r)?, reason: get(r)? }
            }
            (false, HEARTBEAT, _) => Self::Heartbeat,
            (false, CONSUMER_UPDATE, _) => Self::ConsumerUpdate {
                correlation: get(r)?,
                subscription: get(r)?,
                active: get(r)?,
            },
            (false, ..) => return Err(UNKNOWN_KEY),
            (true, CREDIT, _) => Self::CreditError { code: get(r)?, subscription: get(r)? },
            (true, key, _) => {
                Self::Response { correlation: get(r)?, response: Response::get(key, r)? }
            }
        })
    }
}

const UNKNOWN_VERSION: Malformed = Malformed("its version is unknown");

fn get<T: Field>(reader: &mut Reader<'_>) -> Result<T, Malformed> {
    T::get(reader)
}

fn put_frame(
    out: &mut WriteQueue,
    key: u16,
    version: u16,
    put_body: impl FnOnce(&mut BytesMut) -> Result<()>,
) -> Result<()> {
    let out = out.buffer(256);
    let start = out.len();
    out.put_u32(0);
    (key, version).put(out)?;
    let too_large = |_| Error::new(ErrorKind::TooLarge, "a frame is larger than 4 GiB");
    let size = put_body(out)
        .and_then(|()| u32::try_from(out.len() - start - 4).map_err(too_large))
        .inspect_err(|_| out.truncate(start))?;
    out[start..start + 4].copy_from_slice(&size.to_be_bytes());
    Ok(())
}
