//! The two sections with fixed fields: the header and the properties.

use std::time::Duration;

use super::compound::Cursor;
use super::encoding::{BINARY, NULL, Raw, STRING, SYMBOL};
use super::value::{Timestamp, Value};
use crate::buffer::Malformed;

/// How a message is to be delivered. A stream stores it and acts on none of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Header {
    /// Whether the message must survive a restart.
    pub durable: bool,
    /// Higher is more urgent; 4 unless set.
    pub priority: u8,
    /// How long the message stays of use.
    pub ttl: Option<Duration>,
    /// Whether no other receiver has held the message.
    pub first_acquirer: bool,
    /// How many earlier deliveries failed.
    pub delivery_count: u32,
}

/// The standard properties, borrowed from their message.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct Properties<'a> {
    /// What identifies the message.
    pub message_id: Option<MessageId<'a>>,
    /// Who produced it.
    pub user_id: Option<&'a [u8]>,
    /// Where it is bound.
    pub to: Option<&'a str>,
    /// What it is about.
    pub subject: Option<&'a str>,
    /// Where replies go.
    pub reply_to: Option<&'a str>,
    /// The message that it answers.
    pub correlation_id: Option<MessageId<'a>>,
    /// The MIME type of the body.
    pub content_type: Option<&'a str>,
    /// The encoding applied to the body, such as `gzip`.
    pub content_encoding: Option<&'a str>,
    /// When it stops being of use.
    pub absolute_expiry_time: Option<Timestamp>,
    /// When it was made.
    pub creation_time: Option<Timestamp>,
    /// The group that it belongs to.
    pub group_id: Option<&'a str>,
    /// Its position in the group.
    pub group_sequence: Option<u32>,
    /// The group that replies belong to.
    pub reply_to_group_id: Option<&'a str>,
}

/// A message id or a correlation id.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum MessageId<'a> {
    /// A number.
    Ulong(u64),
    /// A UUID.
    Uuid([u8; 16]),
    /// Bytes.
    Binary(&'a [u8]),
    /// Text.
    String(&'a str),
}

impl Default for Header {
    fn default() -> Self {
        Self { durable: false, priority: 4, ttl: None, first_acquirer: false, delivery_count: 0 }
    }
}

impl Header {
    pub(super) fn read(items: Cursor<'_>) -> Result<Self, Malformed> {
        let (mut fields, default) = (Fields(items), Self::default());
        Ok(Self {
            durable: fields.next(boolean)?.unwrap_or(default.durable),
            priority: fields.next(integer)?.unwrap_or(default.priority),
            ttl: fields.next(integer)?.map(Duration::from_millis),
            first_acquirer: fields.next(boolean)?.unwrap_or(default.first_acquirer),
            delivery_count: fields.next(integer)?.unwrap_or(default.delivery_count),
        })
    }
}

impl<'a> Properties<'a> {
    pub(super) fn read(items: Cursor<'a>) -> Result<Self, Malformed> {
        let mut fields = Fields(items);
        Ok(Self {
            message_id: fields.next(id)?,
            user_id: fields.next(bytes)?,
            to: fields.next(text)?,
            subject: fields.next(text)?,
            reply_to: fields.next(text)?,
            correlation_id: fields.next(id)?,
            content_type: fields.next(text)?,
            content_encoding: fields.next(text)?,
            absolute_expiry_time: fields.next(timestamp)?,
            creation_time: fields.next(timestamp)?,
            group_id: fields.next(text)?,
            group_sequence: fields.next(integer)?,
            reply_to_group_id: fields.next(text)?,
        })
    }
}

/// A list that may stop early, in which a null is an absent field.
struct Fields<'a>(Cursor<'a>);

impl<'a> Fields<'a> {
    #[inline]
    fn next<T>(&mut self, read: impl Fn(Raw<'a>) -> Option<T>) -> Result<Option<T>, Malformed> {
        let wrong = Malformed("a header field or a property is not of its type");
        let raw = self.0.next().transpose()?.filter(|raw| raw.code != NULL);
        raw.map(|raw| read(raw).ok_or(wrong)).transpose()
    }
}

fn boolean(raw: Raw<'_>) -> Option<bool> {
    Value::decode_outermost(raw).ok()?.as_bool()
}

fn integer<T: TryFrom<i128>>(raw: Raw<'_>) -> Option<T> {
    Value::decode_outermost(raw).ok()?.as_integer()
}

fn timestamp(raw: Raw<'_>) -> Option<Timestamp> {
    Value::decode_outermost(raw).ok()?.as_timestamp()
}

/// Encoders mix up binaries, strings and symbols, and nothing is lost by taking any of them.
fn bytes(raw: Raw<'_>) -> Option<&[u8]> {
    matches!(raw.family(), BINARY | STRING | SYMBOL).then_some(raw.content)
}

fn text(raw: Raw<'_>) -> Option<&str> {
    str::from_utf8(bytes(raw)?).ok()
}

fn id(raw: Raw<'_>) -> Option<MessageId<'_>> {
    match raw.family() {
        BINARY => Some(MessageId::Binary(raw.content)),
        STRING | SYMBOL => text(raw).map(MessageId::String),
        _ => match Value::decode_outermost(raw).ok()? {
            Value::Uuid(uuid) => Some(MessageId::Uuid(uuid)),
            other => other.as_u64().map(MessageId::Ulong),
        },
    }
}

macro_rules! id_from {
    ($($source:ty => $variant:ident,)*) => {$(
        impl<'a> From<$source> for MessageId<'a> {
            #[inline]
            fn from(id: $source) -> Self {
                Self::$variant(id)
            }
        }
    )*};
}

id_from! {
    u64 => Ulong,
    [u8; 16] => Uuid,
    &'a [u8] => Binary,
    &'a Vec<u8> => Binary,
    &'a str => String,
    &'a String => String,
}

impl<'a> From<MessageId<'a>> for Value<'a> {
    #[inline]
    fn from(id: MessageId<'a>) -> Self {
        match id {
            MessageId::Ulong(number) => number.into(),
            MessageId::Uuid(uuid) => Self::Uuid(uuid),
            MessageId::Binary(bytes) => bytes.into(),
            MessageId::String(text) => text.into(),
        }
    }
}
