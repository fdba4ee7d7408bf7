//! Changes in the health of a client, the same for every protocol.

use std::fmt;

use crate::{Endpoint, Error};

/// One part of a client entered a new state.
#[derive(Debug, Clone)]
pub struct StateChange {
    /// The part.
    pub subject: Subject,
    /// Its new state.
    pub state: State,
}

/// A part of a client whose state can change.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Subject {
    /// One of the client's connections.
    Connection,
    /// A producer, with its stream, exchange or topic.
    Producer(String),
    /// A consumer, with its stream, queue or topic.
    Consumer(String),
    /// A queue, exchange or binding that the client declared and restores, by name.
    Resource(String),
}

/// The health of a connection, producer or consumer.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum State {
    /// At work with this broker: for the first time, after a repair, or after being blocked.
    Connected(Endpoint),
    /// Interrupted for this reason, and being repaired.
    Recovering(Error),
    /// Connected, but the broker takes no messages, as under a disk or memory alarm.
    Blocked(String),
    /// Restored under this name, which the broker chose.
    Renamed(String),
    /// Connected, and waiting while another consumer of its group is the active one.
    Standby,
    /// Ended for good: by the application, or by this error.
    Closed(Option<Error>),
}

impl fmt::Display for StateChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.subject {
            Subject::Connection => f.write_str("connection")?,
            Subject::Producer(target) => write!(f, "producer for {target:?}")?,
            Subject::Consumer(source) => write!(f, "consumer of {source:?}")?,
            Subject::Resource(name) => write!(f, "{name:?}")?,
        }
        match &self.state {
            State::Connected(endpoint) => write!(f, " is at work with {endpoint}"),
            State::Recovering(cause) => write!(f, " is recovering: {cause}"),
            State::Blocked(reason) => write!(f, " is blocked: {reason}"),
            State::Renamed(name) => write!(f, " is now {name:?}"),
            State::Standby => f.write_str(" is on standby"),
            State::Closed(Some(cause)) => write!(f, " failed: {cause}"),
            State::Closed(None) => f.write_str(" is closed"),
        }
    }
}
