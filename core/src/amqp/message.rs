//! A message to send, and where to send it.

use std::time::Duration;

use super::Received;
use super::wire::{Method, Properties, Table, Text, Value, write_body};
use crate::buffer::WriteQueue;
use crate::{Body, Error, ErrorKind, Result};

/// The name to consume, and to give as `reply_to`, for direct reply-to.
pub(super) const DIRECT_REPLY_TO: &str = "amq.rabbitmq.reply-to";

const TRANSIENT: u8 = 1;
const PERSISTENT: u8 = 2;

/// Where messages go: an exchange, and the routing key of those that bring none.
///
/// A plain name converts to the queue of that name.
///
/// ```
/// # use tickmq_core::amqp::Target;
/// assert_eq!(Target::from("jobs"), Target::exchange("").routing_key("jobs"));
/// let alerts = Target::exchange("logs").routing_key("kernel.error");
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Target {
    pub(super) exchange: String,
    pub(super) routing_key: String,
}

impl Target {
    /// One queue, through the default exchange.
    pub fn queue(name: impl Into<String>) -> Self {
        Self::exchange("").routing_key(name)
    }

    /// An exchange, with an empty routing key. The name `""` is the default exchange.
    pub fn exchange(name: impl Into<String>) -> Self {
        Self { exchange: name.into(), routing_key: String::new() }
    }

    /// The routing key of messages that have none of their own.
    #[must_use]
    pub fn routing_key(self, key: impl Into<String>) -> Self {
        Self { routing_key: key.into(), ..self }
    }

    /// The exchange, or for the default exchange the queue.
    pub(super) fn name(&self) -> &str {
        if self.exchange.is_empty() { &self.routing_key } else { &self.exchange }
    }
}

impl<T: Into<String>> From<T> for Target {
    fn from(queue: T) -> Self {
        Self::queue(queue)
    }
}

/// A body with its properties. Anything that converts to a [`Body`] converts to a message.
///
/// It borrows what it is given, and is encoded when it is sent.
///
/// ```
/// # use tickmq_core::amqp::Message;
/// let message = Message::new(r#"{"id":7}"#)
///     .routing_key("orders.eu")
///     .content_type("application/json")
///     .header("attempt", 1);
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Message<'a> {
    pub(super) body: Body<'a>,
    pub(super) routing_key: Option<Text<'a>>,
    pub(super) properties: Properties<'a>,
}

macro_rules! text_setters {
    ($($name:ident)*) => {$(
        #[doc = concat!("Sets [`Properties::", stringify!($name), "`], of up to 255 bytes.")]
        #[must_use]
        pub fn $name(mut self, value: impl Into<Text<'a>>) -> Self {
            self.properties.$name = Some(value.into());
            self
        }
    )*};
}

impl<'a> Message<'a> {
    /// A message with no properties.
    #[inline]
    pub fn new(body: impl Into<Body<'a>>) -> Self {
        Self { body: body.into(), routing_key: None, properties: Properties::default() }
    }

    /// Routes it by `key`, instead of by its producer's routing key.
    #[must_use]
    pub fn routing_key(mut self, key: impl Into<Text<'a>>) -> Self {
        self.routing_key = Some(key.into());
        self
    }

    /// Replaces all properties, as when passing a received message on.
    #[must_use]
    pub fn properties(self, properties: Properties<'a>) -> Self {
        Self { properties, ..self }
    }

    /// Sets one header.
    #[must_use]
    pub fn header<'v>(mut self, name: impl AsRef<[u8]>, value: impl Into<Value<'v>>) -> Self {
        self.properties.headers.get_or_insert_default().insert(name, value);
        self
    }

    /// Replaces all headers. A borrowed table is not copied until the message is sent.
    #[must_use]
    pub fn headers(mut self, headers: impl Into<Table<'a>>) -> Self {
        self.properties.headers = Some(headers.into());
        self
    }

    /// Whether a durable queue keeps it through a restart, whatever its producer's default.
    #[must_use]
    pub fn persistent(mut self, persistent: bool) -> Self {
        self.properties.delivery_mode = Some(if persistent { PERSISTENT } else { TRANSIENT });
        self
    }

    /// Sets [`Properties::priority`].
    #[must_use]
    pub fn priority(mut self, priority: u8) -> Self {
        self.properties.priority = Some(priority);
        self
    }

    /// Sets [`Properties::timestamp`].
    #[must_use]
    pub fn timestamp(mut self, seconds: u64) -> Self {
        self.properties.timestamp = Some(seconds);
        self
    }

    /// How long it may wait in a queue, rounded up to milliseconds.
    #[must_use]
    pub fn expiration(mut self, time_to_live: Duration) -> Self {
        let millis = time_to_live.as_nanos().div_ceil(1_000_000);
        self.properties.expiration = Some(millis.to_string().into());
        self
    }

    text_setters!(content_type content_encoding correlation_id reply_to message_id);
    text_setters!(kind user_id app_id cluster_id);

    /// Makes it the reply to `request`, for a producer on the default exchange.
    ///
    /// Fails if the request has no `reply_to`.
    pub fn in_reply_to(mut self, request: &'a Received) -> Result<Self> {
        let Properties { reply_to, correlation_id, .. } = request.skim()?;
        let no_address = || Error::new(ErrorKind::BadMessage, "the request has no reply_to");
        self.properties.correlation_id = correlation_id;
        Ok(self.routing_key(reply_to.ok_or_else(no_address)?))
    }
}

impl<'a, T: Into<Body<'a>>> From<T> for Message<'a> {
    #[inline]
    fn from(body: T) -> Self {
        Self::new(body)
    }
}

/// How messages are published on one channel.
#[derive(Debug, Clone, Copy)]
pub(super) struct Framing {
    pub(super) channel: u16,
    pub(super) frame_max: u32,
    pub(super) max_body_bytes: u32,
    pub(super) mandatory: bool,
    pub(super) persistent: bool,
}

impl Framing {
    /// Checks `message`, and replaces `head` with its method and header frames.
    #[inline]
    pub(super) fn encode_head(
        &self,
        target: &Target,
        message: &mut Message<'_>,
        head: &mut Vec<u8>,
    ) -> Result<()> {
        let Message { body, routing_key, properties } = message;
        check_size("the body", body.len(), "max_message_bytes", self.max_body_bytes)?;
        check_properties(properties)?;
        if self.persistent {
            properties.delivery_mode.get_or_insert(PERSISTENT);
        }
        let key = routing_key.as_ref().map_or(target.routing_key.as_bytes(), Text::as_bytes);
        head.clear();
        Method::BasicPublish {
            exchange: (&target.exchange).into(),
            routing_key: key.into(),
            // Before 4.2, RabbitMQ returns a direct reply even when it has delivered it.
            mandatory: self.mandatory && !key.starts_with(DIRECT_REPLY_TO.as_bytes()),
            immediate: false,
        }
        .encode(self.channel, head)?;
        let method_bytes = head.len();
        properties.encode(self.channel, body.len(), head)?;
        check_size(
            "the frame of headers and properties",
            head.len() - method_bytes,
            "frame_max",
            self.frame_max,
        )
    }

    /// Appends the message whose `head` was just encoded, taking its body.
    #[inline]
    pub(super) fn write(&self, head: &[u8], message: &mut Message<'_>, out: &mut WriteQueue) {
        out.put_slice(head);
        write_body(self.channel, std::mem::take(&mut message.body), self.frame_max, out);
    }
}

#[inline]
pub(super) fn check_size(what: &str, bytes: usize, setting: &str, limit: u32) -> Result<()> {
    if bytes <= limit as usize {
        return Ok(());
    }
    Err(Error::too_large(bytes, setting, limit as usize).context(what))
}

/// Refuses what would cost the channel, and with it the confirms of other messages.
#[inline]
fn check_properties(properties: &Properties<'_>) -> Result<()> {
    let is_number = |text: &Text<'_>| text.as_str().is_some_and(|t| t.parse::<u64>().is_ok());
    if !properties.expiration.as_ref().is_none_or(is_number) {
        return Err(Error::invalid("the expiration must be milliseconds, in decimal digits"));
    }
    let mut headers = properties.headers.iter().flat_map(Table::iter);
    if headers.any(|(name, v)| (name == "CC" || name == "BCC") && !matches!(v, Value::Array(_))) {
        return Err(Error::invalid("the headers CC and BCC must be arrays of routing keys"));
    }
    Ok(())
}
