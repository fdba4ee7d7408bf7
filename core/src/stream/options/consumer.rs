//! The settings of a consumer.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::check_reference;
use crate::stream::message::MessageView;
use crate::stream::wire::{Map, Offset};
use crate::{Error, Result};

/// The settings of a consumer of one stream.
#[derive(Debug, Clone)]
pub struct ConsumerOptions {
    /// Where it starts, unless it has a stored offset. [`Offset::Next`] by default.
    pub start: Offset,
    /// The name under which its offset is stored. It resumes after that offset.
    pub name: Option<String>,
    /// When a named consumer stores its offset.
    pub tracking: Tracking,
    /// Makes it one of a group, called by its name, of which one member at a time is active.
    pub group: Option<Group>,
    /// Which messages it wants.
    pub filter: Option<Filter>,
    /// Takes each message as a body, without reading it as AMQP 1.0.
    pub is_raw: bool,
    /// How far the broker may run ahead of the application.
    pub flow: FlowControl,
}

/// When a named consumer stores its offset.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tracking {
    /// Stores the last offset that is marked done along with all before it, and also on close and
    /// hand-over. By default after 10,000 messages or 5 s.
    Automatic {
        /// Stores once the offset has moved this far.
        every_messages: u64,
        /// Stores at least this often while the offset moves.
        interval: Duration,
    },
    /// Leaves storing to the application.
    Manual,
}

/// Membership of a single active consumer group.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Group {
    /// The super stream that the stream is a partition of, which spreads partitions over members.
    pub super_stream: Option<String>,
    /// Whether the application answers each [`ConsumerUpdate`](crate::stream::ConsumerUpdate).
    pub asks_application: bool,
    /// How long a hand-over waits for the application: 30 s by default. The broker waits 60 s.
    pub handover_timeout: Duration,
}

/// How far the broker may run ahead of the application. One credit is one chunk.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FlowControl {
    /// When credit goes back to the broker.
    pub policy: CreditPolicy,
    /// The credit to start with, from 1 to 32,767. 10 by default.
    pub initial_credit: u16,
    /// What the adaptive window aims to hold: 8 MiB by default. Zero pins it to `initial_credit`.
    pub window_bytes: usize,
    /// No credit goes out while more than this is unread. 8 MiB by default.
    pub max_unread_bytes: usize,
    /// The hard bound on what is unread, give or take one chunk. 24 MiB by default.
    pub max_buffered_bytes: usize,
}

/// When credit goes back to the broker. None but `Manual` can stall a consumer.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum CreditPolicy {
    /// Keeps as many chunks under way as fill [`FlowControl::window_bytes`].
    #[default]
    Adaptive,
    /// One credit as the application takes each chunk.
    EachChunk,
    /// This many credits once it has taken this many chunks, or has run out.
    EveryChunks(u16),
    /// The credit of all chunks taken, this long after the first of them.
    Timer(Duration),
    /// Only what the application grants.
    Manual,
}

/// Selects messages by the filter value that they were published with.
///
/// The broker sends whole chunks, and some by mistake, and does not store the value. So a filter
/// also needs a way to tell a wanted message from its content.
///
/// ```
/// # use tickmq_core::stream::Filter;
/// let by_property = Filter::by_property("region", ["emea", "apac"]);
/// let by_body = Filter::new(["emea"], |message| message.body().starts_with(b"emea:"));
/// ```
#[derive(Clone)]
#[must_use]
pub struct Filter {
    values: Vec<String>,
    match_unfiltered: bool,
    check: Check,
}

#[derive(Clone)]
enum Check {
    Property(String),
    Custom(Arc<dyn Fn(&MessageView<'_>) -> bool + Send + Sync>),
}

impl Filter {
    /// Asks for `values`, and keeps the messages whose application property `key` is one of them.
    pub fn by_property(
        key: impl Into<String>,
        values: impl IntoIterator<Item: Into<String>>,
    ) -> Self {
        Self::with_check(values, Check::Property(key.into()))
    }

    /// Asks for `values`, and keeps the messages for which `keep` is true.
    pub fn new(
        values: impl IntoIterator<Item: Into<String>>,
        keep: impl Fn(&MessageView<'_>) -> bool + Send + Sync + 'static,
    ) -> Self {
        Self::with_check(values, Check::Custom(Arc::new(keep)))
    }

    /// Also asks for messages that have no filter value. A `keep` of your own must let them pass.
    pub fn match_unfiltered(self) -> Self {
        Self { match_unfiltered: true, ..self }
    }

    fn with_check(values: impl IntoIterator<Item: Into<String>>, check: Check) -> Self {
        Self {
            values: values.into_iter().map(Into::into).collect(),
            match_unfiltered: false,
            check,
        }
    }

    pub(crate) fn keeps(&self, message: &MessageView<'_>) -> Result<bool> {
        Ok(match &self.check {
            Check::Custom(keep) => keep(message),
            Check::Property(key) => {
                match message.property(key)?.as_ref().and_then(|v| v.as_str()) {
                    None | Some("") => self.match_unfiltered,
                    Some(value) => self.values.iter().any(|wanted| wanted == value),
                }
            }
        })
    }
}

impl ConsumerOptions {
    pub(crate) fn validate(&self) -> Result<()> {
        self.name.as_deref().map_or(Ok(()), check_reference)?;
        let FlowControl { policy, initial_credit, .. } = self.flow;
        let has_empty_filter =
            |f: &Filter| f.values.is_empty() || f.values.contains(&String::new());
        let fault = if !(1..=32_767).contains(&initial_credit) {
            "initial_credit must be from 1 to 32767"
        } else if policy == CreditPolicy::EveryChunks(0) {
            "credit cannot be returned every 0 chunks"
        } else if self.group.is_some() && self.name.is_none() {
            "a single active consumer needs a name, which is its group's"
        } else if self.filter.as_ref().is_some_and(has_empty_filter) {
            "a filter needs one or more values, none of them empty"
        } else {
            return Ok(());
        };
        Err(Error::invalid(fault))
    }

    pub(crate) fn subscription_properties(&self) -> Map {
        let mut properties = Map::new();
        let mut add = |key: &str, value: &str| properties.push((key.to_owned(), value.to_owned()));
        self.name.iter().for_each(|name| add("name", name));
        if let Some(group) = &self.group {
            add("single-active-consumer", "true");
            group.super_stream.iter().for_each(|name| add("super-stream", name));
        }
        if let Some(filter) = &self.filter {
            (0..).zip(&filter.values).for_each(|(n, value)| add(&format!("filter.{n}"), value));
            add("match-unfiltered", &filter.match_unfiltered.to_string());
        }
        properties
    }
}

impl Default for ConsumerOptions {
    fn default() -> Self {
        Self {
            start: Offset::Next,
            name: None,
            tracking: Tracking::Automatic {
                every_messages: 10_000,
                interval: Duration::from_secs(5),
            },
            group: None,
            filter: None,
            is_raw: false,
            flow: FlowControl::default(),
        }
    }
}

impl Default for Group {
    fn default() -> Self {
        Self {
            super_stream: None,
            asks_application: false,
            handover_timeout: Duration::from_secs(30),
        }
    }
}

impl Default for FlowControl {
    fn default() -> Self {
        Self {
            policy: CreditPolicy::Adaptive,
            initial_credit: 10,
            window_bytes: 8 << 20,
            max_unread_bytes: 8 << 20,
            max_buffered_bytes: 24 << 20,
        }
    }
}

impl fmt::Debug for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Filter").field("values", &self.values).finish_non_exhaustive()
    }
}
