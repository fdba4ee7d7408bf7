//! What the whole-client machine tells the application, and how deliveries are named to it.

use crate::amqp::{Batch, QueueInfo, Received};
use crate::machine::{ConsumerId, ProducerId, RequestId};
use crate::window::Settled;
use crate::{Error, Result, StateChange};

/// Something for the application to know.
#[derive(Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Event {
    /// The one outcome of a request.
    Answered(RequestId, Result<Answer>),
    /// The one outcome of some sends.
    Settled(ProducerId, Settled),
    /// Messages for a consumer. Pass their size to [`release`](super::ClientMachine::release)
    /// once they are taken, and settle each with a [`Receipt`] of this generation.
    Delivered { consumer: ConsumerId, generation: Generation, batch: Batch },
    /// The broker has taken back the consumer's deliveries of generations before this one, and
    /// will deliver them again. Those not yet handled can be dropped.
    Revoked(ConsumerId, Generation),
    /// No more messages will come: by this error, or because the application said so.
    ConsumerEnded(ConsumerId, Option<Error>),
    /// A part of the client changed its state.
    State(StateChange),
}

/// What a request gave.
#[derive(Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Answer {
    /// Nothing but success.
    Done,
    /// The queue that was declared or inspected.
    Queue(QueueInfo),
    /// How many messages were purged, or deleted with their queue.
    Count(u32),
    /// The message that a `get` took, and what settles it.
    Got { message: Received, receipt: Receipt },
    /// A `get` found no message.
    Empty,
    /// The reply to a call.
    Reply(Received),
}

/// Counts a consumer's channels. Delivery tags start again with each.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Generation(pub u64);

/// Names one delivery for good, so that it can never settle another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Receipt {
    /// Who received it.
    pub consumer: ConsumerId,
    /// On which channel.
    pub generation: Generation,
    /// Its delivery tag there.
    pub tag: u64,
}

/// What the application makes of a delivery.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// `basic.ack`: it is handled.
    Ack,
    /// `basic.nack`: it is not handled.
    Nack(Requeue),
    /// `basic.reject`: as a nack, but from RabbitMQ 4.3 only this counts as a failed delivery.
    Reject(Requeue),
}

/// What becomes of a message that was not handled.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Requeue {
    /// It goes back to its queue.
    Yes,
    /// It goes to the queue's dead-letter exchange, or is dropped if there is none.
    No,
}
