//! The contract between a model broker and whatever does its I/O.
//!
//! A [`Model`] is a whole cluster as one sans-IO state machine. The simulator and the embedded
//! broker both run it, and it reaches the world only through its [`Host`].

mod host;
mod server;

use std::fmt;

pub use host::Host;
pub(crate) use host::{Record, RecordKind};
pub(crate) use server::{NodeState, Serve, Server};
use tickmq_core::Endpoint;
use tickmq_core::bytes::BytesMut;

/// A broker of one or more nodes, numbered from 0.
///
/// The host keeps a frozen or crashed node's connections and timers from the model. What a node
/// does because of another, such as delivering a replicated message, should ask [`Host::is_up`].
#[allow(unused_variables, reason = "the default methods do nothing")]
pub trait Model: Send + 'static {
    /// Names the nodes in a simulation: with `"nsq"` they are the hosts `nsq0`, `nsq1` and so on.
    const NAME: &'static str;

    /// Tells the model's timers apart.
    type Timer: Ord + Copy + Send + 'static;

    /// Every port of every node. Asked once.
    fn listeners(&self) -> Vec<Listener>;

    /// The URL for a client, given the address of each listener, in their order.
    fn url(&self, endpoints: &[Endpoint]) -> String;

    /// A node has started: each one at the beginning, and again after a crash.
    fn started(&mut self, host: &mut Host<Self::Timer>, node: usize) {}

    /// A client has connected.
    fn accept(&mut self, host: &mut Host<Self::Timer>, peer: Peer, listener: Listener);

    /// Takes whole frames off the front of `bytes` and leaves the rest.
    ///
    /// It is called again as long as it takes something and the connection is neither paused nor
    /// closed, so one frame a call is enough. It must return after asking for an upgrade.
    fn receive(
        &mut self,
        host: &mut Host<Self::Timer>,
        peer: Peer,
        bytes: &mut BytesMut,
    ) -> Result<(), Breach>;

    /// A connection has ended. Called once for each, also after [`Host::close`] and in a crash.
    fn closed(&mut self, host: &mut Host<Self::Timer>, peer: Peer);

    /// Everything sent to `peer` has left, so that [`Host::unsent_bytes`] is zero again.
    fn drained(&mut self, host: &mut Host<Self::Timer>, peer: Peer) {}

    /// A timer is due.
    fn timer(&mut self, host: &mut Host<Self::Timer>, timer: Self::Timer);

    /// A node was killed. Its connections have been [`closed`](Self::closed), its timers cancelled.
    fn crashed(&mut self, host: &mut Host<Self::Timer>, node: usize) {}

    /// A node was frozen, as by SIGSTOP.
    fn frozen(&mut self, host: &mut Host<Self::Timer>, node: usize) {}

    /// A frozen node runs again.
    fn thawed(&mut self, host: &mut Host<Self::Timer>, node: usize) {}

    /// Causes one trouble of the broker's own, such as an alarm, drawn from [`Host::rng`].
    fn disturb(&mut self, host: &mut Host<Self::Timer>) {}

    /// Ends whatever [`disturb`](Self::disturb) began.
    fn calm(&mut self, host: &mut Host<Self::Timer>) {}

    /// One line for each frame in `bytes`, with no secret. Only called when a trace is printed.
    ///
    /// The bytes are what one `receive` took, or what the model sent in one step.
    fn describe(listener: Listener, direction: Direction, bytes: BytesMut) -> Vec<String>;
}

/// The hosts of a URL that names each of `endpoints`.
pub fn host_list<'a>(endpoints: impl IntoIterator<Item = &'a Endpoint>) -> String {
    Vec::from_iter(endpoints.into_iter().map(Endpoint::to_string)).join(",")
}

/// One port of one node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Listener {
    /// The node.
    pub node: usize,
    /// The protocol's usual port. The embedded broker binds another; see [`Host::endpoint`].
    pub port: u16,
}

/// Names one client connection of a broker. No id is used twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Peer(pub u64);

/// Which way bytes travel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Direction {
    /// From the client.
    ToBroker,
    /// From the broker.
    ToClient,
}

/// Something that no correct client does. It fails the run.
#[derive(Debug, Clone, thiserror::Error)]
#[error("the client broke the protocol: {0}")]
pub struct Breach(String);

impl Breach {
    /// A breach that `what` describes.
    pub fn new(what: impl fmt::Display) -> Self {
        Self(what.to_string())
    }

    /// Fails unless the client kept to `rule`.
    pub fn unless(is_kept: bool, rule: impl fmt::Display) -> Result<(), Self> {
        if is_kept { Ok(()) } else { Err(Self::new(rule)) }
    }
}

impl From<tickmq_core::Error> for Breach {
    fn from(error: tickmq_core::Error) -> Self {
        Self::new(error)
    }
}

impl From<tickmq_core::buffer::Malformed> for Breach {
    fn from(error: tickmq_core::buffer::Malformed) -> Self {
        Self::new(error)
    }
}
