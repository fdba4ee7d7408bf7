//! Exchanges, queues and bindings, and the requests that manage them.

use std::collections::BTreeMap;

use super::wire::{Method, Table, Text, Value};
use crate::{Error, Result};

/// How an exchange picks queues.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ExchangeKind {
    /// Those bound with the message's routing key.
    Direct,
    /// All that are bound.
    Fanout,
    /// Those bound with a pattern that matches the routing key: `*` is one word, `#` any number.
    Topic,
    /// Those whose binding arguments match the message's headers.
    Headers,
    /// A kind that a plugin adds, such as `x-consistent-hash`.
    Plugin(String),
}

impl ExchangeKind {
    fn name(&self) -> &str {
        match self {
            Self::Direct => "direct",
            Self::Fanout => "fanout",
            Self::Topic => "topic",
            Self::Headers => "headers",
            Self::Plugin(name) => name,
        }
    }
}

/// An exchange to declare.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Exchange {
    /// Its name.
    pub name: String,
    /// How it routes.
    pub kind: ExchangeKind,
    /// Whether it survives a restart of the broker.
    pub durable: bool,
    /// Whether it goes when its last binding does.
    pub auto_delete: bool,
    /// Whether only other exchanges may publish to it.
    pub internal: bool,
    /// Its arguments.
    pub arguments: Table<'static>,
    /// Whether the client declares it again after a reconnection.
    pub recover: bool,
}

impl Exchange {
    /// A durable exchange.
    pub fn new(name: impl Into<String>, kind: ExchangeKind) -> Self {
        let (name, arguments) = (name.into(), Table::new());
        Self {
            name,
            kind,
            durable: true,
            auto_delete: false,
            internal: false,
            arguments,
            recover: true,
        }
    }
}

/// A queue to declare.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Queue {
    /// Its name. The broker makes one up in place of an empty one.
    pub name: String,
    /// Whether it survives a restart of the broker.
    pub durable: bool,
    /// Whether only this client may consume it, and it goes with the connection.
    pub exclusive: bool,
    /// Whether it goes when its last consumer does.
    pub auto_delete: bool,
    /// Its arguments.
    pub arguments: Table<'static>,
    /// Whether the client declares it again, with its bindings, after a reconnection.
    pub recover: bool,
}

impl Queue {
    /// A durable queue with no arguments.
    pub fn new(name: impl Into<String>) -> Self {
        let (name, arguments) = (name.into(), Table::new());
        Self { name, durable: true, exclusive: false, auto_delete: false, arguments, recover: true }
    }

    /// An exclusive queue that the broker names, and that goes with its last consumer.
    pub fn temporary() -> Self {
        Self { durable: false, exclusive: true, auto_delete: true, ..Self::new("") }
    }

    pub(super) fn is_stream(&self) -> bool {
        self.arguments.get("x-queue-type").is_some_and(|kind| kind.as_str() == Some("stream"))
    }

    pub(super) fn has_single_active_consumer(&self) -> bool {
        self.arguments.get("x-single-active-consumer") == Some(true.into())
    }
}

/// What a full queue does with one more message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Overflow {
    /// Drops or dead-letters its oldest. This is the broker's default.
    DropHead,
    /// Refuses it, so that its send fails.
    RejectPublish,
    /// Refuses it and dead-letters it. Only classic queues can.
    RejectAndDeadLetter,
}

impl From<Overflow> for Value<'_> {
    fn from(overflow: Overflow) -> Self {
        Self::from(match overflow {
            Overflow::DropHead => "drop-head",
            Overflow::RejectPublish => "reject-publish",
            Overflow::RejectAndDeadLetter => "reject-publish-dlx",
        })
    }
}

/// A route from an exchange to a queue or to another exchange.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Binding {
    /// Where the messages go.
    pub destination: Destination,
    /// The exchange that they come from.
    pub source: String,
    /// The key or pattern that they must match.
    pub routing_key: String,
    /// For a headers exchange, the headers that they must match.
    pub arguments: Table<'static>,
}

/// The receiving end of a [`Binding`].
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Destination {
    /// The exchange of this name.
    Exchange(String),
    /// The queue of this name.
    Queue(String),
}

impl Destination {
    pub(super) fn name(&self) -> &str {
        let (Self::Exchange(name) | Self::Queue(name)) = self;
        name
    }
}

impl Binding {
    /// A binding with an empty routing key.
    pub fn new(destination: Destination, source: impl Into<String>) -> Self {
        Self {
            destination,
            source: source.into(),
            routing_key: String::new(),
            arguments: Table::new(),
        }
    }
}

/// What the broker says of a queue.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueInfo {
    /// Its name.
    pub name: String,
    /// The messages that wait for a consumer. Those delivered and not yet settled do not count.
    pub messages: u32,
    /// Its consumers.
    pub consumers: u32,
}

/// A change to the broker's exchanges, queues and bindings, or a question about them.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Request {
    /// Creates an exchange, or checks that it exists with the same settings.
    DeclareExchange(Exchange),
    /// Fails unless the exchange exists.
    CheckExchange(String),
    /// Deletes an exchange; with `if_unused`, only if nothing is bound to it.
    DeleteExchange { name: String, if_unused: bool },
    /// Creates a queue, or checks that it exists with the same settings.
    DeclareQueue(Queue),
    /// Asks for the queue's [`QueueInfo`].
    InspectQueue(String),
    /// Drops the messages that wait in the queue.
    PurgeQueue(String),
    /// Deletes a queue; with the flags, only if it has no consumers or no messages.
    DeleteQueue { name: String, if_unused: bool, if_empty: bool },
    /// Adds a binding.
    Bind(Binding),
    /// Removes a binding.
    Unbind(Binding),
}

impl Request {
    /// The exchange or queue that it is about.
    pub(super) fn subject(&self) -> &str {
        match self {
            Self::DeclareExchange(Exchange { name, .. })
            | Self::CheckExchange(name)
            | Self::DeleteExchange { name, .. }
            | Self::DeclareQueue(Queue { name, .. })
            | Self::InspectQueue(name)
            | Self::PurgeQueue(name)
            | Self::DeleteQueue { name, .. } => name,
            Self::Bind(binding) | Self::Unbind(binding) => binding.destination.name(),
        }
    }

    /// The name of the queue that it is about, if it is about one that must exist.
    pub(super) fn queue_mut(&mut self) -> Option<&mut String> {
        match self {
            Self::InspectQueue(name)
            | Self::PurgeQueue(name)
            | Self::DeleteQueue { name, .. }
            | Self::Bind(Binding { destination: Destination::Queue(name), .. })
            | Self::Unbind(Binding { destination: Destination::Queue(name), .. }) => Some(name),
            _ => None,
        }
    }

    /// Every name in it.
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        let source = match self {
            Self::Bind(binding) | Self::Unbind(binding) => Some(binding.source.as_str()),
            _ => None,
        };
        [self.subject()].into_iter().chain(source)
    }

    /// Whether a refusal could quote a value that is not ASCII, which RabbitMQ may fail to encode.
    pub(super) fn has_foreign_text(&self) -> bool {
        let (kind, arguments) = match self {
            Self::DeclareExchange(exchange) => (exchange.kind.name(), &exchange.arguments),
            Self::DeclareQueue(Queue { arguments, .. }) | Self::Bind(Binding { arguments, .. }) => {
                ("", arguments)
            }
            _ => return false,
        };
        let is_foreign = |value| matches!(value, Value::Text(text) if !text.as_bytes().is_ascii());
        !kind.is_ascii() || arguments.iter().any(|(_, value)| is_foreign(value))
    }

    pub(super) fn validate(&self) -> Result<()> {
        if !matches!(self, Self::DeclareQueue(queue) if queue.name.is_empty()) {
            self.names().try_for_each(check_name)?;
        }
        self.method(&BTreeMap::new()).encode(0, &mut Vec::new())
    }

    /// Its method, with queues under the names that `renamed` gives them.
    pub(super) fn method<'a>(&'a self, renamed: &'a BTreeMap<String, String>) -> Method<'a> {
        let current = |name: &'a String| Text::from(renamed.get(name).unwrap_or(name));
        let no_wait = false;
        match self {
            Self::DeclareExchange(spec) => Method::ExchangeDeclare {
                exchange: (&spec.name).into(),
                kind: spec.kind.name().into(),
                passive: false,
                durable: spec.durable,
                auto_delete: spec.auto_delete,
                internal: spec.internal,
                no_wait,
                arguments: (&spec.arguments).into(),
            },
            Self::CheckExchange(name) => Method::ExchangeDeclare {
                exchange: name.into(),
                kind: "direct".into(),
                passive: true,
                durable: false,
                auto_delete: false,
                internal: false,
                no_wait,
                arguments: Table::new(),
            },
            &Self::DeleteExchange { ref name, if_unused } => {
                Method::ExchangeDelete { exchange: name.into(), if_unused, no_wait }
            }
            Self::DeclareQueue(spec) => Method::QueueDeclare {
                queue: (&spec.name).into(),
                passive: false,
                durable: spec.durable,
                exclusive: spec.exclusive,
                auto_delete: spec.auto_delete,
                no_wait,
                arguments: (&spec.arguments).into(),
            },
            Self::InspectQueue(name) => Method::QueueDeclare {
                queue: current(name),
                passive: true,
                durable: false,
                exclusive: false,
                auto_delete: false,
                no_wait,
                arguments: Table::new(),
            },
            Self::PurgeQueue(name) => Method::QueuePurge { queue: current(name), no_wait },
            &Self::DeleteQueue { ref name, if_unused, if_empty } => {
                Method::QueueDelete { queue: current(name), if_unused, if_empty, no_wait }
            }
            Self::Bind(binding) | Self::Unbind(binding) => {
                let (source, routing_key) =
                    ((&binding.source).into(), (&binding.routing_key).into());
                let arguments = (&binding.arguments).into();
                match (&binding.destination, matches!(self, Self::Bind(_))) {
                    (Destination::Queue(name), true) => {
                        let (queue, exchange) = (current(name), source);
                        Method::QueueBind { queue, exchange, routing_key, no_wait, arguments }
                    }
                    (Destination::Queue(name), false) => {
                        let (queue, exchange) = (current(name), source);
                        Method::QueueUnbind { queue, exchange, routing_key, arguments }
                    }
                    (Destination::Exchange(name), true) => {
                        let destination = name.into();
                        Method::ExchangeBind {
                            destination,
                            source,
                            routing_key,
                            no_wait,
                            arguments,
                        }
                    }
                    (Destination::Exchange(name), false) => {
                        let destination = name.into();
                        Method::ExchangeUnbind {
                            destination,
                            source,
                            routing_key,
                            no_wait,
                            arguments,
                        }
                    }
                }
            }
        }
    }
}

/// Refuses a name that the broker would take for another.
pub(super) fn check_name(name: &str) -> Result<()> {
    let fault = if name.is_empty() {
        // For a queue it would mean whichever was declared last on the channel.
        "the name of a queue or exchange is empty"
    } else if name.len() > 255 {
        "the name is longer than 255 bytes"
    } else if name.contains(['\r', '\n']) {
        "the name holds a line break, which RabbitMQ would silently remove"
    } else {
        return Ok(());
    };
    Err(Error::invalid(fault).about(name))
}
