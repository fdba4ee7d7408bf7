//! The settings of producers and consumers.

use std::time::Duration;

use super::Target;
use super::topology::check_name;
use super::wire::{Table, Value};
use crate::{Error, Result, SendLimits};

pub(super) const STREAM_OFFSET: &str = "x-stream-offset";
pub(super) const STREAM_FILTER: &str = "x-stream-filter";

/// The settings of a producer. The defaults lose nothing.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProducerOptions {
    /// Where its messages go.
    pub target: Target,
    /// The bounds on its unconfirmed messages.
    pub limits: SendLimits,
    /// Whether a send succeeds only once the broker has confirmed it.
    pub confirms: bool,
    /// Whether a message that matches no queue fails. It needs `confirms`.
    pub mandatory: bool,
    /// Whether messages are persistent, unless they say otherwise.
    pub persistent: bool,
    /// Whether it takes replies over direct reply-to.
    pub(super) takes_replies: bool,
}

impl ProducerOptions {
    /// Confirmed, mandatory and persistent messages to `target`.
    pub fn new(target: impl Into<Target>) -> Self {
        Self {
            target: target.into(),
            limits: SendLimits::default(),
            confirms: true,
            mandatory: true,
            persistent: true,
            takes_replies: false,
        }
    }

    /// A producer of requests, for [`ClientMachine::call`](super::ClientMachine::call).
    ///
    /// Its messages are transient, since no reply could arrive after a restart of the broker.
    pub fn requester(target: impl Into<Target>) -> Self {
        Self { persistent: false, takes_replies: true, ..Self::new(target) }
    }

    pub(super) fn validate(&self) -> Result<()> {
        self.limits.validate()?;
        self.target.validate()
    }
}

impl Target {
    pub(super) fn validate(&self) -> Result<()> {
        if self.routing_key.len() > 255 {
            return Err(Error::invalid("the routing key or queue name is longer than 255 bytes"));
        }
        if self.exchange.is_empty() { Ok(()) } else { check_name(&self.exchange) }
    }
}

/// The settings of a consumer.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConsumerOptions {
    /// The queue.
    pub queue: String,
    /// The most deliveries that may be unsettled. Zero is no limit.
    pub prefetch: u16,
    /// With this many bytes waiting to be taken, the connection is left unread.
    pub max_unread_bytes: usize,
    /// While a reply or a confirm is due, or after a long pause, reading goes on up to this many.
    pub max_buffered_bytes: usize,
    /// Whether the broker forgets each message as it sends it.
    pub no_ack: bool,
    /// Whether to refuse all other consumers of the queue.
    pub exclusive: bool,
    /// Whether settlements take effect only when committed.
    pub transactional: bool,
    /// The name that the broker shows for it.
    pub tag: Option<String>,
    /// The arguments of `basic.consume`.
    pub arguments: Table<'static>,
}

impl ConsumerOptions {
    /// Manual acknowledgement, with a prefetch of 256.
    pub fn new(queue: impl Into<String>) -> Self {
        Self {
            queue: queue.into(),
            prefetch: 256,
            max_unread_bytes: 32 << 20,
            max_buffered_bytes: 256 << 20,
            no_ack: false,
            exclusive: false,
            transactional: false,
            tag: None,
            arguments: Table::new(),
        }
    }

    pub(super) fn validate(&self, is_stream: bool) -> Result<()> {
        check_name(&self.queue)?;
        self.tag.as_deref().map_or(Ok(()), check_name)?;
        // RabbitMQ answers most of these by closing the whole connection.
        let fault = match self.arguments.get(STREAM_OFFSET) {
            start if self.no_ack && (is_stream || start.is_some()) => {
                "a stream queue cannot be consumed without acknowledgements"
            }
            Some(start) if !is_offset(&start) => {
                "x-stream-offset must be first, last, next, a number, a timestamp or an age like 1h"
            }
            _ if !self.arguments.get(STREAM_FILTER).as_ref().is_none_or(is_filter) => {
                "x-stream-filter must be a string or an array of strings"
            }
            _ if self.max_unread_bytes == 0 => "max_unread_bytes must be above zero",
            _ => return Ok(()),
        };
        Err(Error::invalid(fault).about(&self.queue))
    }
}

fn is_filter(filter: &Value<'_>) -> bool {
    let is_text = |value: &Value<'_>| matches!(value, Value::Text(_));
    is_text(filter) || matches!(filter, Value::Array(all) if all.iter().all(|it| is_text(&it)))
}

fn is_offset(start: &Value<'_>) -> bool {
    matches!(start, Value::Timestamp(_))
        || start.as_i64().is_some()
        || start.as_str() == Some("first")
        || age_of(start).is_some()
}

/// How far back `start` lies, if that is reckoned from the moment that the broker hears of it.
pub(super) fn age_of(start: &Value<'_>) -> Option<Duration> {
    const DAY: u64 = 24 * 3600;
    const UNITS: [(char, u64); 6] =
        [('s', 1), ('m', 60), ('h', 3600), ('D', DAY), ('M', 30 * DAY), ('Y', 365 * DAY)];
    let text = start.as_str().filter(|text| !text.starts_with('+'))?;
    if matches!(text, "next" | "last") {
        return Some(Duration::ZERO);
    }
    UNITS.into_iter().find_map(|(unit, seconds)| {
        let count: u64 = text.strip_suffix(unit)?.parse().ok()?;
        Some(Duration::from_secs(count.saturating_mul(seconds)))
    })
}

/// Where a consumer of a stream queue starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Offset {
    /// The oldest message.
    First,
    /// The start of the newest chunk.
    Last,
    /// The next message to be written.
    Next,
    /// The message with this offset.
    At(u64),
    /// The first chunk written at or after this time, in milliseconds since the Unix epoch.
    /// The broker takes whole seconds, so it is rounded down.
    Timestamp(i64),
    /// The first chunk written within this long before now.
    Age(Duration),
}

impl From<Offset> for Value<'_> {
    fn from(offset: Offset) -> Self {
        match offset {
            Offset::First => "first".into(),
            Offset::Last => "last".into(),
            Offset::Next => "next".into(),
            Offset::At(offset) => Self::I64(offset.try_into().unwrap_or(i64::MAX)),
            Offset::Timestamp(unix_ms) => Self::Timestamp((unix_ms / 1000).try_into().unwrap_or(0)),
            Offset::Age(age) => in_seconds(age).into(),
        }
    }
}

/// An age as RabbitMQ reads it, rounded up.
pub(super) fn in_seconds(age: Duration) -> String {
    format!("{}s", age.as_nanos().div_ceil(1_000_000_000).max(1))
}
