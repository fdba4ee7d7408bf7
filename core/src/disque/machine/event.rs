//! What the machine tells the application, and how the application names a node.

use crate::disque::wire::{Frame, JobId, NodePrefix};
use crate::machine::{ConsumerId, ProducerId, RequestId};
use crate::window::Settled;
use crate::{Endpoint, Result, StateChange};

/// What the application learns from a [`ClientMachine`](super::ClientMachine).
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// The first connection is up, or every address has failed. It comes exactly once.
    Connected(Result<()>),
    /// The one answer to a [`request`](super::ClientMachine::request).
    Response(RequestId, Result<Response>),
    /// The one answer to a [`flush`](super::ClientMachine::flush) or a
    /// [`close_fetcher`](super::ClientMachine::close_fetcher).
    Flushed(RequestId, Result<()>),
    /// The outcome of some of a producer's sends.
    Settled(ProducerId, Settled),
    /// A [`take`](super::ClientMachine::take) that had to wait can go on.
    Readable(ConsumerId),
    /// It is time to ask a custom strategy, and to pass its choice to
    /// [`switch_to`](super::ClientMachine::switch_to).
    Consult,
    /// A change in health.
    State(StateChange),
}

/// A node's reply to a request. A refusal is an error instead.
#[derive(Debug)]
pub struct Response {
    /// The node that answered.
    pub node: Endpoint,
    /// What it said.
    pub frame: Frame,
}

/// Which node some work goes to.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Route {
    /// The node in use at the time.
    #[default]
    Current,
    /// This node if it is connected, or else the one in use.
    Prefer(NodePrefix),
    /// This node alone. The work waits for it, within its deadline.
    Only(Endpoint),
}

impl Route {
    /// The way to the node that delivered a job. Another may hold no copy, and then ignores NACK
    /// and refuses WORKING.
    #[inline]
    pub fn of_job(id: &JobId) -> Self {
        id.delivered_by().map_or(Self::Current, Self::Prefer)
    }
}
