//! What the machine tells the application, and what the application says of a message.

use std::time::Duration;

use bytes::Bytes;

use crate::machine::{ConnId, ConsumerId, ProducerId, RequestId};
use crate::nsq::wire::{Envelope, Messages, ServerError};
use crate::window::Settled;
use crate::{Endpoint, Error, Result, StateChange};

/// What a [`ClientMachine`](super::ClientMachine) has to tell.
#[derive(Debug)]
pub enum Event {
    /// An nsqd, or with none configured an nsqlookupd, has been reached, or none can be and the
    /// machine finishes. It comes exactly once.
    Connected(Result<()>),
    /// The one answer to a request.
    Reply(RequestId, Result<()>),
    /// Some sends have their outcome.
    Settled(ProducerId, Settled),
    /// Messages arrived, or one that cannot be read. Pass it to
    /// [`note_taken`](super::ClientMachine::note_taken) when the application turns to it.
    Deliveries(ConsumerId, Result<Deliveries>),
    /// The messages below this [serial number](Receipt::serial) are near or past their timeout.
    /// [`discard`](super::ClientMachine::discard) those that the application has not seen: work on
    /// them would be done again, and would let the ones behind time out in their turn.
    Stale(ConsumerId, u64),
    /// A finish, requeue or touch came after the message's timeout. The error names the message.
    Late(ConsumerId, ServerError),
    /// The consumer delivers no more, because it is closing or for this reason. Its unsettled
    /// messages go back to nsqd: discard those that the application has not seen.
    ConsumerEnded(ConsumerId, Option<Error>),
    /// A part of the client changed its state.
    State(StateChange),
}

/// Messages that arrived together from one nsqd.
#[derive(Debug, Clone)]
pub struct Deliveries {
    pub(super) messages: Messages,
    pub(super) next: Receipt,
    pub(super) nsqd: Endpoint,
}

impl Deliveries {
    /// The nsqd that sent them.
    pub fn nsqd(&self) -> &Endpoint {
        &self.nsqd
    }
}

impl Iterator for Deliveries {
    type Item = Received;

    #[inline]
    fn next(&mut self) -> Option<Received> {
        let (envelope, body) = self.messages.next()?;
        let receipt = self.next;
        self.next.serial += 1;
        Some(Received { receipt, envelope, body })
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.messages.size_hint()
    }
}

impl ExactSizeIterator for Deliveries {}

/// One delivered message.
#[derive(Debug, Clone)]
pub struct Received {
    /// What settles it.
    pub receipt: Receipt,
    /// Its id, attempts and timestamp.
    pub envelope: Envelope,
    /// Its body, a slice of the read buffer.
    pub body: Bytes,
}

/// Names one delivery. Unlike a message's id it never names another, on any connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Receipt {
    pub(super) consumer: ConsumerId,
    pub(super) conn: ConnId,
    pub(super) serial: u64,
}

impl Receipt {
    /// The number of the delivery among those of its consumer, from 0.
    #[inline]
    pub fn serial(&self) -> u64 {
        self.serial
    }
}

/// What the application says of a message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// It is done.
    Finish,
    /// It failed: deliver it again after this delay or the consumer's own, and back off.
    Requeue(Option<Duration>),
    /// Not now: deliver it again after this delay. Nothing failed.
    Postpone(Duration),
}

/// Where a consumer gets messages, or hears of those who have them.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Source {
    /// The TCP port of an nsqd.
    Nsqd(Endpoint),
    /// The HTTP port of an nsqlookupd.
    Lookupd(Endpoint),
}

/// A snapshot of one consumer. Counts run from its start.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConsumerStatistics {
    /// Messages received.
    pub delivered: u64,
    /// Messages finished.
    pub finished: u64,
    /// Messages requeued or postponed.
    pub requeued: u64,
    /// Finishes, requeues and touches that came after the message's timeout.
    pub late: u64,
    /// Messages passed over, because their time ran out before the application got to them.
    pub stale: u64,
    /// Messages received and not settled, on connections that are open.
    pub in_flight: usize,
    /// The nsqd that it is subscribed to now.
    pub connections: usize,
    /// Whether failures have it pause or take one message at a time.
    pub is_backing_off: bool,
    /// Whether some nsqd has 85% or more of its share in flight, so that few more will come.
    pub is_starved: bool,
}
