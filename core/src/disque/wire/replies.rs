//! The replies that have a structure.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use bytes::Bytes;

use super::{JobId, NodeId, Reply, Value};
use crate::Endpoint;
use crate::buffer::Malformed;

/// The reply to HELLO: one node's view of the cluster.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Hello {
    /// The node that answered. The Redis-module edition tells of no nodes at all.
    pub id: Option<NodeId>,
    /// Every node, that one included, in no fixed order.
    pub nodes: Vec<HelloNode>,
}

/// One node in a [`Hello`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HelloNode {
    /// Its id, a temporary one while it is joining.
    pub id: NodeId,
    /// Its address. Empty for a node that has never met another.
    pub host: String,
    /// Its client port.
    pub port: u16,
    /// 1 if healthy, 5 if unlinked, 10 if suspected down, 100 if failed or leaving.
    pub priority: u32,
}

impl Hello {
    /// Gives the host that was `dialled` to each node that has none.
    pub fn fill_empty_hosts(&mut self, dialled: &Endpoint) {
        let nameless = self.nodes.iter_mut().filter(|node| node.host.is_empty());
        nameless.for_each(|node| node.host = dialled.host().to_owned());
    }
}

impl Reply for Hello {
    fn from_value(value: Value) -> Result<Self, Malformed> {
        let mut fields = Vec::<Value>::from_value(value)?.into_iter();
        match (fields.next(), fields.next()) {
            (Some(Value::Integer(1)), Some(id)) => Ok(Self {
                id: Some(NodeId::from_value(id)?),
                nodes: fields.map(HelloNode::from_value).collect::<Result<_, _>>()?,
            }),
            (Some(first), _) if first.as_bytes() == Some(b"server") => Ok(Self::default()),
            _ => Err(Malformed("the reply to HELLO is not Disque's")),
        }
    }

    fn to_value(&self) -> Value {
        let nodes = self.nodes.iter().map(HelloNode::to_value);
        Value::Array([Value::Integer(1), self.id.to_value()].into_iter().chain(nodes).collect())
    }
}

impl Reply for HelloNode {
    fn from_value(value: Value) -> Result<Self, Malformed> {
        let [id, host, port, priority] = value.into_array()?;
        Ok(Self {
            id: NodeId::from_value(id)?,
            host: String::from_value(host)?,
            port: port.parse_text()?,
            priority: priority.parse_text()?,
        })
    }

    fn to_value(&self) -> Value {
        let Self { id, host, port, priority } = self;
        vec![id.to_string(), host.clone(), port.to_string(), priority.to_string()].to_value()
    }
}

macro_rules! named_states {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        pub enum $name {
            $($(#[$variant_doc])* $variant,)*
        }

        impl $name {
            /// The server's word for it.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)*
                }
            }
        }

        impl Reply for $name {
            fn from_value(value: Value) -> Result<Self, Malformed> {
                match String::from_value(value)?.as_str() {
                    $($text => Ok(Self::$variant),)*
                    _ => Err(Malformed("a state is unknown")),
                }
            }

            fn to_value(&self) -> Value {
                Value::bulk(self.name())
            }
        }
    };
}

named_states! {
    /// Where a job stands on one node.
    JobState {
        /// Its copies are being made.
        WaitReplication = "wait-repl",
        /// Known but not queued: delayed, handed out, or a spare copy.
        Active = "active",
        /// Waiting for a consumer.
        Queued = "queued",
        /// Done, and soon deleted.
        Acknowledged = "acked",
    }
}

named_states! {
    /// Which ways a queue is paused. Setting one replaces the one before.
    Pause {
        /// Neither.
        None = "none",
        /// It takes no jobs, nor does the retry timer queue any.
        In = "in",
        /// It looks empty to consumers.
        Out = "out",
        /// Both.
        All = "all",
    }
}

/// Declares a reply that is a flat list of keys and values. Unknown keys are ignored.
macro_rules! map_reply {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty = $key:literal,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $type,)*
        }

        impl Reply for $name {
            fn from_value(value: Value) -> Result<Self, Malformed> {
                let mut entries = Vec::<Value>::from_value(value)?;
                Ok(Self { $($field: Reply::from_value(take_entry(&mut entries, $key))?,)* })
            }

            fn to_value(&self) -> Value {
                Value::Array(vec![$(Value::bulk($key), self.$field.to_value(),)*])
            }
        }
    };
}

fn take_entry(entries: &mut [Value], key: &str) -> Value {
    let (pairs, _) = entries.as_chunks_mut();
    let entry = pairs.iter_mut().find(|[name, _]| name.as_bytes() == Some(key.as_bytes()));
    entry.map_or(Value::NullBulk, |[_, value]| std::mem::replace(value, Value::NullBulk))
}

map_reply! {
    /// The reply to SHOW: one node's view of a job.
    ///
    /// A node that only passes on an acknowledgement knows no queue or body, and its `replicate`,
    /// `ctime`, `delay` and `retry` are arbitrary.
    JobInfo {
        /// The id.
        id: JobId = "id",
        /// The name of its queue.
        queue: Option<Bytes> = "queue",
        /// Its state on this node.
        state: JobState = "state",
        /// The copies that were asked for.
        replicate: i64 = "repl",
        /// How long it has left to live.
        ttl: Duration = "ttl",
        /// Its creation: milliseconds since 1970 times a million, plus a counter.
        ctime: i64 = "ctime",
        /// The delay that it was added with.
        delay: Duration = "delay",
        /// The time between queueings.
        retry: Duration = "retry",
        /// How often it was queued again by NACK.
        nacks: u64 = "nacks",
        /// How often it was queued again for another reason.
        additional_deliveries: u64 = "additional-deliveries",
        /// The nodes that may have a copy.
        nodes_delivered: Vec<NodeId> = "nodes-delivered",
        /// The nodes that have confirmed the copy or the acknowledgement under way.
        nodes_confirmed: Vec<NodeId> = "nodes-confirmed",
        /// Milliseconds until it is next queued.
        next_requeue_within_ms: Option<i64> = "next-requeue-within",
        /// Milliseconds until the node next looks at it.
        next_awake_within_ms: Option<i64> = "next-awake-within",
        /// The body.
        body: Option<Bytes> = "body",
    }
}

map_reply! {
    /// The reply to QSTAT: one node's view of a queue.
    QueueInfo {
        /// The name.
        name: Bytes = "name",
        /// The jobs queued on this node.
        len: u64 = "len",
        /// The time since its creation.
        age: Duration = "age",
        /// The time since its last use.
        idle: Duration = "idle",
        /// The connections that wait for a job.
        blocked: u64 = "blocked",
        /// The nodes that have lately handed jobs over.
        import_from: Vec<NodeId> = "import-from",
        /// The jobs a second that they hand over.
        import_rate: u64 = "import-rate",
        /// The jobs ever queued.
        jobs_in: u64 = "jobs-in",
        /// The jobs ever taken.
        jobs_out: u64 = "jobs-out",
        /// How it is paused.
        pause: Pause = "pause",
    }
}

/// The reply to QSCAN or JSCAN.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Page<T> {
    /// Where to go on, or zero at the end.
    pub cursor: u64,
    /// What this step found, which may be nothing.
    pub items: Vec<T>,
}

impl<T: Reply> Reply for Page<T> {
    fn from_value(value: Value) -> Result<Self, Malformed> {
        let [cursor, items] = value.into_array()?;
        Ok(Self { cursor: cursor.parse_text()?, items: Vec::from_value(items)? })
    }

    fn to_value(&self) -> Value {
        Value::Array(vec![Value::bulk(self.cursor.to_string()), self.items.to_value()])
    }
}

/// The reply to INFO.
///
/// ```
/// # use tickmq_core::disque::{Info, Value, wire::Reply};
/// let info = Info::from_value(Value::bulk("# Jobs\r\nregistered_jobs:7\r\n")).unwrap();
/// assert_eq!(info.get("registered_jobs"), Some("7"));
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Info {
    /// The keys and values under each heading, such as `Jobs`.
    pub sections: BTreeMap<String, BTreeMap<String, String>>,
}

impl Info {
    /// The value of `key`, in whichever section.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.sections.values().find_map(|section| section.get(key)).map(String::as_str)
    }
}

impl Reply for Info {
    fn from_value(value: Value) -> Result<Self, Malformed> {
        let (text, mut info, mut heading) = (String::from_value(value)?, Self::default(), "");
        for line in text.lines() {
            if let Some(name) = line.strip_prefix("# ") {
                heading = name;
            } else if let Some((key, value)) = line.split_once(':') {
                info.sections.entry(heading.into()).or_default().insert(key.into(), value.into());
            }
        }
        Ok(info)
    }

    fn to_value(&self) -> Value {
        let sections = self.sections.iter().map(|(heading, entries)| {
            let lines = entries.iter().map(|(key, value)| format!("{key}:{value}\r\n"));
            format!("# {heading}\r\n{}", lines.collect::<String>())
        });
        Value::bulk(sections.collect::<Vec<_>>().join("\r\n"))
    }
}

/// The reply to TIME: a node's wall clock.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ServerTime(pub SystemTime);

impl Reply for ServerTime {
    fn from_value(value: Value) -> Result<Self, Malformed> {
        let [seconds, micros] = value.into_array()?;
        let since_1970 = Duration::from_secs(seconds.parse_text()?)
            .saturating_add(Duration::from_micros(micros.parse_text()?));
        SystemTime::UNIX_EPOCH
            .checked_add(since_1970)
            .map(Self)
            .ok_or(Malformed("a time is absurd"))
    }

    fn to_value(&self) -> Value {
        let since_1970 = self.0.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        vec![since_1970.as_secs().to_string(), since_1970.subsec_micros().to_string()].to_value()
    }
}
