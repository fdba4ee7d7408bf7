//! The content header: a body's size, and the 14 properties of a message.

use super::field::{Decoder, Encoder};
use super::{DEFAULT_MAX_NESTING, Frame, FrameKind, Table, Text, Value};
use crate::Result;
use crate::buffer::{Malformed, Reader};

const BASIC_CLASS: u16 = 60;

/// The payload of a header frame, with its properties still encoded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ContentHeader<'a> {
    /// The size of the body that follows.
    pub body_size: u64,
    /// The input of [`Properties::decode`].
    pub properties: &'a [u8],
}

impl<'a> ContentHeader<'a> {
    /// Reads a header frame's payload.
    #[inline]
    pub fn decode(payload: &'a [u8]) -> Result<Self, Malformed> {
        let mut reader = Reader::new(payload);
        let (class, _weight) = (reader.u16()?, reader.u16()?);
        if class != BASIC_CLASS {
            return Err(Malformed("a content header is not of the class basic"));
        }
        Ok(Self { body_size: reader.u64()?, properties: reader.rest() })
    }
}

macro_rules! properties {
    ($($(#[$doc:meta])* $flag:literal $name:ident: $type:ty,)*) => {
        /// The properties of a message. [`Message`](crate::amqp::Message) has a setter for each.
        #[derive(Debug, Clone, Default, PartialEq, Eq)]
        pub struct Properties<'a> {
            $($(#[$doc])* pub $name: Option<$type>,)*
        }

        impl<'a> Properties<'a> {
            /// Reads the flags and the properties that they announce.
            pub fn decode(bytes: &'a [u8]) -> Result<Self, Malformed> {
                Self::decode_within(bytes, DEFAULT_MAX_NESTING)
            }

            /// As [`decode`](Self::decode), with headers that may nest `max_nesting` deep.
            pub fn decode_within(bytes: &'a [u8], max_nesting: usize) -> Result<Self, Malformed> {
                Self::read(Decoder::within(bytes, Some(max_nesting)))
            }

            /// Leaves the headers unchecked. Only those at the top level may be looked at.
            pub(in crate::amqp) fn skim(bytes: &'a [u8]) -> Result<Self, Malformed> {
                Self::read(Decoder::within(bytes, None))
            }

            fn read(mut from: Decoder<'a>) -> Result<Self, Malformed> {
                let flags: u16 = from.field()?;
                if flags & !(0 $(| $flag)*) != 0 {
                    return Err(Malformed("a property is unknown"));
                }
                Ok(Self { $($name: (flags & $flag != 0).then(|| from.field()).transpose()?,)* })
            }

            #[inline]
            fn write(&self, to: &mut Encoder<'_>) -> Result<()> {
                let flags: u16 = 0 $(| if self.$name.is_some() { $flag } else { 0 })*;
                to.field("flags", &flags)?;
                $(if let Some(value) = &self.$name {
                    to.field(stringify!($name), value)?;
                })*
                Ok(())
            }
        }
    };
}

properties! {
    /// The MIME type of the body.
    0x8000 content_type: Text<'a>,
    /// How the body is encoded, such as `gzip`.
    0x4000 content_encoding: Text<'a>,
    /// The application's headers, and those that the broker adds.
    0x2000 headers: Table<'a>,
    /// 1 for a transient message, 2 for a persistent one.
    0x1000 delivery_mode: u8,
    /// Higher goes first, in a queue that has priorities.
    0x0800 priority: u8,
    /// Ties a reply to its request.
    0x0400 correlation_id: Text<'a>,
    /// Where to send the reply.
    0x0200 reply_to: Text<'a>,
    /// How long it may wait in a queue: milliseconds, in decimal digits.
    0x0100 expiration: Text<'a>,
    /// The application's id for it.
    0x0080 message_id: Text<'a>,
    /// Seconds since 1970.
    0x0040 timestamp: u64,
    /// The property `type`: the application's name for this kind of message.
    0x0020 kind: Text<'a>,
    /// The publisher's login name, which the broker verifies.
    0x0010 user_id: Text<'a>,
    /// The publishing application.
    0x0008 app_id: Text<'a>,
    /// Unused by RabbitMQ.
    0x0004 cluster_id: Text<'a>,
}

impl Properties<'_> {
    /// The value of one header.
    pub fn header(&self, name: impl AsRef<[u8]>) -> Option<Value<'_>> {
        self.headers.as_ref()?.get(name)
    }

    /// Appends the header frame for a body of `body_size` bytes.
    #[inline]
    pub fn encode(&self, channel: u16, body_size: usize, out: &mut Vec<u8>) -> Result<()> {
        Frame::encode(FrameKind::Header, channel, out, |out| {
            let mut to = Encoder::new(out);
            to.field("class", &BASIC_CLASS)?;
            to.field("weight", &0u16)?;
            to.field("body_size", &(body_size as u64))?;
            self.write(&mut to)
        })
    }
}
