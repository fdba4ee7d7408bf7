//! The commands that a client sends with a correlation id, each with its response.

use bytes::BytesMut;

use super::field::{Field, record};
use super::{Challenge, Code, Map};
use crate::buffer::{Malformed, Reader};
use crate::{Result, Secret};

/// Declares each command once: its key, its fields, and the fields of its response.
macro_rules! commands {
    ($(
        $(#[$doc:meta])*
        $key:literal $name:ident { $($field:ident: $type:ty),* } -> { $($out:ident: $out_type:ty),* }
    )*) => {
        /// A command that the broker answers with a [`Response`].
        #[derive(Debug, Clone, PartialEq, Eq)]
        #[allow(missing_docs, reason = "fields are named as in the protocol")]
        pub enum Request {
            $($(#[$doc])* $name { $($field: $type),* },)*
        }

        /// What follows the code in the response to the [`Request`] of the same name.
        #[derive(Debug, Clone, PartialEq, Eq)]
        #[allow(missing_docs, reason = "fields are named as in the protocol")]
        pub enum Reply {
            $($name { $($out: $out_type),* },)*
        }

        impl Request {
            /// The command's key on the wire.
            pub fn key(&self) -> u16 {
                match self { $(Self::$name { .. } => $key,)* }
            }

            /// The response that gives only `code`, with every other field zero or empty.
            pub fn bare_response(&self, code: Code) -> Response {
                let reply = match self {
                    $(Self::$name { .. } => Reply::$name { $($out: Default::default()),* },)*
                };
                Response { code, reply }
            }

            pub(super) fn put(&self, out: &mut BytesMut) -> Result<()> {
                match self { $(Self::$name { $($field),* } => { $($field.put(out)?;)* })* }
                Ok(())
            }

            pub(super) fn get(key: u16, reader: &mut Reader<'_>) -> Result<Self, Malformed> {
                Ok(match key {
                    $($key => Self::$name { $($field: Field::get(reader)?),* },)*
                    _ => return Err(UNKNOWN_KEY),
                })
            }
        }

        impl Reply {
            /// The key of the command that this answers.
            pub fn key(&self) -> u16 {
                match self { $(Self::$name { .. } => $key,)* }
            }

            fn put(&self, out: &mut BytesMut) -> Result<()> {
                match self { $(Self::$name { $($out),* } => { $($out.put(out)?;)* })* }
                Ok(())
            }

            fn get(key: u16, reader: &mut Reader<'_>) -> Result<Self, Malformed> {
                Ok(match key {
                    $($key => Self::$name { $($out: Field::get(reader)?),* },)*
                    _ => return Err(UNKNOWN_KEY),
                })
            }
        }
    };
}

pub(super) const UNKNOWN_KEY: Malformed = Malformed("its command is unknown");
const METADATA: u16 = 0x0f;

commands! {
    /// Binds a publisher id to a stream. An empty `reference` turns deduplication off.
    0x01 DeclarePublisher { publisher: u8, reference: String, stream: String } -> {}
    /// Asks for the highest publishing id stored under `reference`, which is 0 if there is none.
    0x05 QueryPublisherSequence { reference: String, stream: String } -> { sequence: u64 }
    /// Frees a publisher id, and discards the confirms still due to it.
    0x06 DeletePublisher { publisher: u8 } -> {}
    /// Starts deliveries. They resume only while credit exceeds half of this first `credit`.
    0x07 Subscribe { subscription: u8, stream: String, offset: Offset, credit: u16, properties: Map } -> {}
    /// Asks for the offset stored under `reference`.
    0x0b QueryOffset { reference: String, stream: String } -> { offset: u64 }
    /// Ends a subscription. Deliveries can arrive until the response.
    0x0c Unsubscribe { subscription: u8 } -> {}
    /// Creates a stream.
    0x0d Create { stream: String, arguments: Map } -> {}
    /// Deletes a stream.
    0x0e Delete { stream: String } -> {}
    /// Asks where streams live. The response has no code of its own and reads as OK.
    0x0f Metadata { streams: Vec<String> } -> { brokers: Vec<Broker>, streams: Vec<StreamMetadata> }
    /// The first step of the handshake.
    0x11 PeerProperties { properties: Map } -> { properties: Map }
    /// Asks for the SASL mechanisms.
    0x12 SaslHandshake {} -> { mechanisms: Vec<String> }
    /// Authenticates or, on an open connection, updates the secret.
    0x13 SaslAuthenticate { mechanism: String, data: Secret } -> { challenge: Option<Challenge> }
    /// Chooses the virtual host.
    0x15 Open { virtual_host: String } -> { properties: Option<Map> }
    /// Ends the connection.
    0x16 Close { code: Code, reason: String } -> {}
    /// Asks which partitions of a super stream are bound with a key.
    0x18 Route { routing_key: String, super_stream: String } -> { streams: Vec<String> }
    /// Asks for the partitions of a super stream, in order.
    0x19 Partitions { super_stream: String } -> { streams: Vec<String> }
    /// Tells which versions of the broker's frames the client reads, and asks the reverse.
    0x1b ExchangeCommandVersions { versions: Vec<CommandVersion> } -> { versions: Vec<CommandVersion> }
    /// Asks for a stream's first and last chunk ids.
    0x1c StreamStats { stream: String } -> { stats: Vec<(String, i64)> }
    /// Creates a super stream with its partitions.
    0x1d CreateSuperStream { name: String, partitions: Vec<String>, binding_keys: Vec<String>, arguments: Map } -> {}
    /// Deletes a super stream with its partitions.
    0x1e DeleteSuperStream { name: String } -> {}
    /// Turns a starting point into an offset. Brokers before 4.3 close the connection.
    0x1f ResolveOffsetSpec { stream: String, offset: Offset, properties: Map } -> { offset_type: u16, offset: u64 }
}

/// The broker's answer to a [`Request`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Response {
    /// Whether the command succeeded.
    pub code: Code,
    /// The command's own fields, zero or empty on failure.
    pub reply: Reply,
}

impl Response {
    /// The reply if the code is OK, and otherwise the code as an error.
    pub fn into_result(self) -> Result<Reply> {
        self.code.check().map(|()| self.reply)
    }

    pub(super) fn put(&self, out: &mut BytesMut) -> Result<()> {
        if self.reply.key() != METADATA {
            self.code.put(out)?;
        }
        self.reply.put(out)
    }

    pub(super) fn get(key: u16, reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        let code = if key == METADATA { Code::OK } else { Code::get(reader)? };
        Ok(Self { code, reply: Reply::get(key, reader)? })
    }
}

/// Where in a stream to start reading.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Offset {
    /// The oldest message that is still kept.
    First,
    /// The last chunk that was written, whole.
    Last,
    /// The next message to be written.
    Next,
    /// The message with this offset, or the first after it.
    At(u64),
    /// The first chunk written at or after this time, in milliseconds since the Unix epoch.
    Timestamp(i64),
}

impl Offset {
    /// Reads a specification that may be of the type "none".
    pub(super) fn get_optional(reader: &mut Reader<'_>) -> Result<Option<Self>, Malformed> {
        Ok(Some(match reader.u16()? {
            0 => return Ok(None),
            1 => Self::First,
            2 => Self::Last,
            3 => Self::Next,
            4 => Self::At(reader.u64()?),
            5 => Self::Timestamp(reader.i64()?),
            _ => return Err(Malformed("its offset type is unknown")),
        }))
    }
}

impl Field for Offset {
    fn put(&self, out: &mut BytesMut) -> Result<()> {
        match *self {
            Self::First => 1_u16.put(out),
            Self::Last => 2_u16.put(out),
            Self::Next => 3_u16.put(out),
            Self::At(offset) => (4_u16, offset).put(out),
            Self::Timestamp(unix_ms) => (5_u16, unix_ms).put(out),
        }
    }

    fn get(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        Self::get_optional(reader)?.ok_or(Malformed("its offset type is none"))
    }
}

/// A node in a Metadata response.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Broker {
    /// What the same response calls the node.
    pub reference: u16,
    /// Its advertised host.
    pub host: String,
    /// Its advertised port.
    pub port: u32,
}
record!(Broker { reference, host, port });

/// A stream in a Metadata response.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StreamMetadata {
    /// The stream's name.
    pub stream: String,
    /// Whether it exists and is available.
    pub code: Code,
    /// A [`Broker::reference`], or `0xffff` during an election.
    pub leader: u16,
    /// The other members.
    pub replicas: Vec<u16>,
}
record!(StreamMetadata { stream, code, leader, replicas });

/// The versions of one command that a side accepts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CommandVersion {
    /// The command.
    pub key: u16,
    /// The oldest version.
    pub min: u16,
    /// The newest version.
    pub max: u16,
}
record!(CommandVersion { key, min, max });
