//! Every method, declared once.

use super::field::{Decoder, Encoder};
use super::{Frame, FrameKind, Hidden, Table, Text};
use crate::Result;
use crate::buffer::Malformed;

/// The numbers of a class and of a method within it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct MethodId(pub u16, pub u16);

/// Each line gives a method's ids, the numbers of its replies after `=>`, and its fields. Types in
/// parentheses are reserved fields, which are written as zero and skipped when read.
macro_rules! methods {
    ($(
        $name:ident = $class:literal, $method:literal $(=> $($reply:literal)|+)?;
        $(($($before:ty),+))? $({ $($field:ident: $type:ty),+ } $(($($after:ty),+))?)?
    )*) => {
        /// The payload of a method frame. Names and fields are those of the specification.
        #[derive(Debug, Clone, PartialEq, Eq)]
        #[allow(missing_docs, reason = "the specification names and explains every field")]
        pub enum Method<'a> {$(
            #[doc = concat!("Class ", $class, ", method ", $method, ".")]
            $name $({ $($field: $type),+ })?,
        )*}

        impl<'a> Method<'a> {
            /// Reads a method frame's payload.
            #[inline]
            pub fn decode(payload: &'a [u8]) -> Result<Self, Malformed> {
                let mut from = Decoder::new(payload);
                match MethodId(from.field()?, from.field()?) {
                    $(MethodId($class, $method) => {
                        $($(from.field::<$before>()?;)+)?
                        let method = Self::$name $({ $($field: from.field()?),+ })?;
                        $($($(from.field::<$after>()?;)+)?)?
                        Ok(method)
                    })*
                    _ => Err(Malformed("its method is unknown")),
                }
            }

            /// Its class and method numbers.
            #[inline]
            pub fn id(&self) -> MethodId {
                match self {
                    $(Self::$name { .. } => MethodId($class, $method),)*
                }
            }

            #[inline]
            fn write(&self, to: &mut Encoder<'_>) -> Result<()> {
                let MethodId(class, method) = self.id();
                to.field("class", &class)?;
                to.field("method", &method)?;
                match self {$(
                    Self::$name $({ $($field),+ })? => {
                        $($(to.field("reserved", &<$before>::default())?;)+)?
                        $(
                            $(to.field(stringify!($field), $field)?;)+
                            $($(to.field("reserved", &<$after>::default())?;)+)?
                        )?
                    }
                )*}
                Ok(())
            }
        }

        impl MethodId {
            /// The numbers, within the same class, of the methods that answer this one.
            pub fn replies(self) -> &'static [u16] {
                match self {
                    $($(Self($class, $method) => &[$($reply),+],)?)*
                    _ => &[],
                }
            }
        }
    };
}

methods! {
    ConnectionStart = 10, 10 => 11; {
        version_major: u8, version_minor: u8, server_properties: Table<'a>,
        mechanisms: &'a [u8], locales: &'a [u8]
    }
    ConnectionStartOk = 10, 11; {
        client_properties: Table<'a>, mechanism: Text<'a>, response: Hidden<'a>, locale: Text<'a>
    }
    ConnectionSecure = 10, 20 => 21; { challenge: &'a [u8] }
    ConnectionSecureOk = 10, 21; { response: Hidden<'a> }
    ConnectionTune = 10, 30 => 31; { channel_max: u16, frame_max: u32, heartbeat: u16 }
    ConnectionTuneOk = 10, 31; { channel_max: u16, frame_max: u32, heartbeat: u16 }
    ConnectionOpen = 10, 40 => 41; { virtual_host: Text<'a> } (Text<'_>, bool)
    ConnectionOpenOk = 10, 41; (Text<'_>)
    ConnectionClose = 10, 50 => 51; { code: u16, text: Text<'a>, class: u16, method: u16 }
    ConnectionCloseOk = 10, 51;
    ConnectionBlocked = 10, 60; { reason: Text<'a> }
    ConnectionUnblocked = 10, 61;
    ConnectionUpdateSecret = 10, 70 => 71; { new_secret: Hidden<'a>, reason: Text<'a> }
    ConnectionUpdateSecretOk = 10, 71;

    ChannelOpen = 20, 10 => 11; (Text<'_>)
    ChannelOpenOk = 20, 11; (&[u8])
    ChannelFlow = 20, 20 => 21; { active: bool }
    ChannelFlowOk = 20, 21; { active: bool }
    ChannelClose = 20, 40 => 41; { code: u16, text: Text<'a>, class: u16, method: u16 }
    ChannelCloseOk = 20, 41;

    ExchangeDeclare = 40, 10 => 11; (u16) {
        exchange: Text<'a>, kind: Text<'a>, passive: bool, durable: bool, auto_delete: bool,
        internal: bool, no_wait: bool, arguments: Table<'a>
    }
    ExchangeDeclareOk = 40, 11;
    ExchangeDelete = 40, 20 => 21; (u16) { exchange: Text<'a>, if_unused: bool, no_wait: bool }
    ExchangeDeleteOk = 40, 21;
    ExchangeBind = 40, 30 => 31; (u16) {
        destination: Text<'a>, source: Text<'a>, routing_key: Text<'a>, no_wait: bool,
        arguments: Table<'a>
    }
    ExchangeBindOk = 40, 31;
    ExchangeUnbind = 40, 40 => 51; (u16) {
        destination: Text<'a>, source: Text<'a>, routing_key: Text<'a>, no_wait: bool,
        arguments: Table<'a>
    }
    ExchangeUnbindOk = 40, 51;

    QueueDeclare = 50, 10 => 11; (u16) {
        queue: Text<'a>, passive: bool, durable: bool, exclusive: bool, auto_delete: bool,
        no_wait: bool, arguments: Table<'a>
    }
    QueueDeclareOk = 50, 11; { queue: Text<'a>, message_count: u32, consumer_count: u32 }
    QueueBind = 50, 20 => 21; (u16) {
        queue: Text<'a>, exchange: Text<'a>, routing_key: Text<'a>, no_wait: bool,
        arguments: Table<'a>
    }
    QueueBindOk = 50, 21;
    QueuePurge = 50, 30 => 31; (u16) { queue: Text<'a>, no_wait: bool }
    QueuePurgeOk = 50, 31; { message_count: u32 }
    QueueDelete = 50, 40 => 41; (u16) {
        queue: Text<'a>, if_unused: bool, if_empty: bool, no_wait: bool
    }
    QueueDeleteOk = 50, 41; { message_count: u32 }
    QueueUnbind = 50, 50 => 51; (u16) {
        queue: Text<'a>, exchange: Text<'a>, routing_key: Text<'a>, arguments: Table<'a>
    }
    QueueUnbindOk = 50, 51;

    BasicQos = 60, 10 => 11; { prefetch_size: u32, prefetch_count: u16, global: bool }
    BasicQosOk = 60, 11;
    BasicConsume = 60, 20 => 21; (u16) {
        queue: Text<'a>, consumer_tag: Text<'a>, no_local: bool, no_ack: bool, exclusive: bool,
        no_wait: bool, arguments: Table<'a>
    }
    BasicConsumeOk = 60, 21; { consumer_tag: Text<'a> }
    BasicCancel = 60, 30 => 31; { consumer_tag: Text<'a>, no_wait: bool }
    BasicCancelOk = 60, 31; { consumer_tag: Text<'a> }
    BasicPublish = 60, 40; (u16) {
        exchange: Text<'a>, routing_key: Text<'a>, mandatory: bool, immediate: bool
    }
    BasicReturn = 60, 50; { code: u16, text: Text<'a>, exchange: Text<'a>, routing_key: Text<'a> }
    BasicDeliver = 60, 60; {
        consumer_tag: Text<'a>, delivery_tag: u64, redelivered: bool, exchange: Text<'a>,
        routing_key: Text<'a>
    }
    BasicGet = 60, 70 => 71 | 72; (u16) { queue: Text<'a>, no_ack: bool }
    BasicGetOk = 60, 71; {
        delivery_tag: u64, redelivered: bool, exchange: Text<'a>, routing_key: Text<'a>,
        message_count: u32
    }
    BasicGetEmpty = 60, 72; (Text<'_>)
    BasicAck = 60, 80; { delivery_tag: u64, multiple: bool }
    BasicReject = 60, 90; { delivery_tag: u64, requeue: bool }
    BasicRecoverAsync = 60, 100; { requeue: bool }
    BasicRecover = 60, 110 => 111; { requeue: bool }
    BasicRecoverOk = 60, 111;
    BasicNack = 60, 120; { delivery_tag: u64, multiple: bool, requeue: bool }

    ConfirmSelect = 85, 10 => 11; { no_wait: bool }
    ConfirmSelectOk = 85, 11;

    TxSelect = 90, 10 => 11;
    TxSelectOk = 90, 11;
    TxCommit = 90, 20 => 21;
    TxCommitOk = 90, 21;
    TxRollback = 90, 30 => 31;
    TxRollbackOk = 90, 31;
}

impl Method<'_> {
    /// Appends its frame. Fails, appending nothing, if a field cannot be encoded.
    #[inline]
    pub fn encode(&self, channel: u16, out: &mut Vec<u8>) -> Result<()> {
        Frame::encode(FrameKind::Method, channel, out, |out| self.write(&mut Encoder::new(out)))
    }

    /// Whether a content header and a body follow it.
    pub fn has_content(&self) -> bool {
        use Method::{BasicDeliver, BasicGetOk, BasicPublish, BasicReturn};
        matches!(
            self,
            BasicPublish { .. } | BasicReturn { .. } | BasicDeliver { .. } | BasicGetOk { .. }
        )
    }

    /// Whether the peer answers it.
    pub fn expects_reply(&self) -> bool {
        match *self {
            Self::ExchangeDeclare { no_wait, .. }
            | Self::ExchangeDelete { no_wait, .. }
            | Self::ExchangeBind { no_wait, .. }
            | Self::ExchangeUnbind { no_wait, .. }
            | Self::QueueDeclare { no_wait, .. }
            | Self::QueueBind { no_wait, .. }
            | Self::QueuePurge { no_wait, .. }
            | Self::QueueDelete { no_wait, .. }
            | Self::BasicConsume { no_wait, .. }
            | Self::BasicCancel { no_wait, .. }
            | Self::ConfirmSelect { no_wait } => !no_wait,
            _ => !self.id().replies().is_empty(),
        }
    }
}

impl MethodId {
    /// Whether `reply` answers this method.
    pub fn is_answered_by(self, reply: Self) -> bool {
        self.0 == reply.0 && self.replies().contains(&reply.1)
    }
}
