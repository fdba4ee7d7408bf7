//! The requests that manage streams and ask about them, with their answers.

use std::collections::{BTreeMap, BTreeSet};

use super::network::Question;
use crate::stream::StreamOptions;
use crate::stream::options::{check_new_stream_name, check_reference, check_stream_name};
use crate::stream::wire::{Broker, Code, Reply, Request, Response, StreamMetadata};
use crate::{Endpoint, Error, ErrorKind, Result};

/// A request about streams. Each names its [`Answer`], which is otherwise `Done`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Command {
    /// Creates a stream. One that exists with the same options is fine.
    CreateStream { stream: String, options: StreamOptions },
    /// Deletes a stream.
    DeleteStream { stream: String },
    /// Creates a super stream with a partition `name-key` for each binding key. One that exists
    /// with those partitions is fine.
    CreateSuperStream { name: String, binding_keys: Vec<String>, options: StreamOptions },
    /// Deletes a super stream and its partitions.
    DeleteSuperStream { name: String },
    /// Where a stream lives: `Topology`.
    Metadata { stream: String },
    /// A stream's extent: `Statistics`.
    Statistics { stream: String },
    /// A super stream's partitions, in order: `Streams`.
    Partitions { super_stream: String },
    /// The partitions that are bound with a key: `Streams`.
    Route { super_stream: String, routing_key: String },
    /// Stores an offset under a consumer's name, and reads it back to be sure.
    StoreOffset { stream: String, name: String, offset: u64 },
    /// The offset stored under a consumer's name: `Number`.
    QueryOffset { stream: String, name: String },
    /// The highest publishing id stored under a producer's name: `Number`.
    LastPublishingId { stream: String, name: String },
}

/// What a request gave.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Answer {
    /// It succeeded.
    Done,
    /// An offset or publishing id, if one is stored.
    Number(Option<u64>),
    /// Names of streams.
    Streams(Vec<String>),
    /// Where a stream lives.
    Topology(Topology),
    /// A stream's extent.
    Statistics(StreamStatistics),
}

/// The nodes that hold a stream, by their advertised addresses.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Topology {
    /// The node that takes writes. `None` during an election.
    pub leader: Option<Endpoint>,
    /// The other members that are up.
    pub replicas: Vec<Endpoint>,
}

/// A stream's extent. Each value is `None` while the stream is empty.
///
/// A chunk's id is the offset of its first message. The last chunk may be one of the broker's own,
/// which no consumer gets, so do not wait for that offset.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct StreamStatistics {
    /// The oldest offset that is still kept.
    pub first_offset: Option<u64>,
    /// The last chunk that a quorum of members has.
    pub committed_chunk_id: Option<u64>,
    /// The last chunk that was written.
    pub last_chunk_id: Option<u64>,
    /// The last committed offset. Only RabbitMQ 4.3 and later tell it.
    pub committed_offset: Option<u64>,
}

impl Command {
    pub(super) fn into_question(self, virtual_host: &str) -> Result<Question> {
        let named = |stream: &str, name: &str| {
            check_stream_name(stream)?;
            check_reference(name).map_err(|error| error.about(stream))
        };
        let request = match self {
            Self::CreateStream { stream, options } => {
                check_new_stream_name(&stream, virtual_host)?;
                let arguments = options.arguments().map_err(|error| error.about(&stream))?;
                Request::Create { stream, arguments }
            }
            Self::CreateSuperStream { name, binding_keys, options } => {
                let partitions =
                    Vec::from_iter(binding_keys.iter().map(|key| format!("{name}-{key}")));
                for name in partitions.iter().chain([&name]) {
                    check_new_stream_name(name, virtual_host)?;
                }
                let distinct: BTreeSet<_> = binding_keys.iter().collect();
                if distinct.len() != binding_keys.len().max(1) {
                    let fault =
                        "a super stream needs one or more partitions, each with its own key";
                    return Err(Error::invalid(fault).about(&name));
                }
                let arguments = options.arguments().map_err(|error| error.about(&name))?;
                Request::CreateSuperStream { name, partitions, binding_keys, arguments }
            }
            Self::DeleteStream { stream } => Request::Delete { stream },
            Self::DeleteSuperStream { name } => Request::DeleteSuperStream { name },
            Self::Metadata { stream } => Request::Metadata { streams: vec![stream] },
            Self::Statistics { stream } => Request::StreamStats { stream },
            Self::Partitions { super_stream } => Request::Partitions { super_stream },
            Self::Route { super_stream, routing_key } => {
                Request::Route { routing_key, super_stream }
            }
            Self::StoreOffset { stream, name, offset } => {
                named(&stream, &name)?;
                return Ok(Question::Store { reference: name, stream, offset });
            }
            Self::QueryOffset { stream, name } => {
                named(&stream, &name)?;
                Request::QueryOffset { reference: name, stream }
            }
            Self::LastPublishingId { stream, name } => {
                named(&stream, &name)?;
                Request::QueryPublisherSequence { reference: name, stream }
            }
        };
        let question = Question::Request(request);
        question.subject().map_or(Ok(()), check_stream_name).map(|()| question)
    }
}

impl Answer {
    /// What `response` means to whoever asked.
    pub(super) fn from_response(Response { code, reply }: Response) -> Result<Self> {
        use Reply::{Create, CreateSuperStream};
        Ok(match (code, reply) {
            (Code::STREAM_ALREADY_EXISTS, Create {}) => Self::Done,
            (Code::PRECONDITION_FAILED, Create {} | CreateSuperStream {}) => {
                return Err(
                    Error::from(code).context("it exists with other options, or one is refused")
                );
            }
            (Code::NO_STORED_OFFSET, Reply::QueryOffset { .. }) => Self::Number(None),
            (Code::OK, Reply::QueryOffset { offset }) => Self::Number(Some(offset)),
            // Zero stands for "none", which is why automatic ids start at 1.
            (Code::OK, Reply::QueryPublisherSequence { sequence }) => {
                Self::Number(Some(sequence).filter(|&sequence| sequence != 0))
            }
            (Code::OK, Reply::Partitions { streams } | Reply::Route { streams }) => {
                Self::Streams(streams)
            }
            (Code::OK, Reply::Metadata { brokers, streams }) => {
                Self::Topology(topology(&brokers, &streams)?)
            }
            (Code::OK, Reply::StreamStats { stats }) => {
                let stats: BTreeMap<_, _> = stats.into_iter().collect();
                let value = |key| stats.get(key).and_then(|&value| u64::try_from(value).ok());
                Self::Statistics(StreamStatistics {
                    first_offset: value("first_chunk_id"),
                    committed_chunk_id: value("committed_chunk_id"),
                    last_chunk_id: value("last_chunk_id"),
                    committed_offset: value("committed_offset"),
                })
            }
            (Code::OK, _) => Self::Done,
            _ => return Err(code.into()),
        })
    }
}

/// The answer to creating a super stream whose name is taken, given the partitions that it has.
pub(super) fn check_partitions(wanted: &[String], found: Result<Answer>) -> Result<Answer> {
    let fault = match found {
        Ok(Answer::Streams(found)) if found != wanted => {
            format!("it exists with the partitions {found:?}")
        }
        Err(error) if error.kind() == ErrorKind::NotFound => {
            "another stream has the name of one of its partitions".to_owned()
        }
        // A user may be allowed to create a super stream and not to look at it.
        Err(error) if error.kind() != ErrorKind::AccessRefused => return Err(error),
        _ => return Ok(Answer::Done),
    };
    Err(Error::new(ErrorKind::Conflict, fault))
}

fn topology(brokers: &[Broker], streams: &[StreamMetadata]) -> Result<Topology> {
    let [stream] = streams else {
        return Err(Error::new(ErrorKind::Protocol, "Metadata does not tell of the one stream"));
    };
    stream.code.check()?;
    let endpoint = |reference: &u16| {
        let broker = brokers.iter().find(|broker| broker.reference == *reference)?;
        Some(Endpoint::new(&broker.host, broker.port.try_into().ok()?))
    };
    let replicas = stream.replicas.iter().filter_map(endpoint).collect();
    Ok(Topology { leader: endpoint(&stream.leader), replicas })
}
