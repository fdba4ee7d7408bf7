//! A message to settle.

use std::ops::Deref;
use std::sync::Arc;

use super::Client;
use crate::Operation;
use crate::amqp::{Generation, Receipt, Received, Requeue, Settlement, Verdict};
use crate::machine::ConsumerId;

/// A [`Received`] message that its queue keeps until it is acknowledged or refused.
///
/// Dropping it settles nothing: it counts against the prefetch until its consumer is closed, and
/// then goes back to its queue. It may be settled from any task or thread, in any order.
///
/// ```no_run
/// # use tickmq_core::amqp::{Delivery, Requeue};
/// fn handle(delivery: Delivery) {
///     match str::from_utf8(delivery.body()) {
///         Ok(text) => println!("{text}"),
///         Err(_) => return drop(delivery.reject(Requeue::No)),
///     }
///     delivery.ack();
/// }
/// ```
#[derive(Debug)]
pub struct Delivery {
    message: Received,
    channel: Arc<Channel>,
    generation: Generation,
    tag: u64,
}

impl Delivery {
    #[inline]
    pub(super) fn new(
        message: Received,
        channel: Arc<Channel>,
        generation: Generation,
        tag: u64,
    ) -> Self {
        Self { message, channel, generation, tag }
    }

    /// Says that the message is handled. It never waits: the acknowledgements made by the next
    /// write go out together.
    #[inline]
    pub fn ack(self) -> Settlement {
        self.settle(Verdict::Ack)
    }

    /// Says that the message is not handled, through no fault of its own.
    pub fn nack(self, requeue: Requeue) -> Settlement {
        self.settle(Verdict::Nack(requeue))
    }

    /// Says that handling the message failed. From RabbitMQ 4.3 this counts towards a quorum
    /// queue's delivery limit, and a nack does not.
    pub fn reject(self, requeue: Requeue) -> Settlement {
        self.settle(Verdict::Reject(requeue))
    }

    /// Copies the message out of the read buffer, for keeping it long.
    #[must_use]
    pub fn detach(self) -> Self {
        Self { message: self.message.detach(), ..self }
    }

    #[inline]
    fn settle(&self, verdict: Verdict) -> Settlement {
        let Channel { client, id, .. } = &*self.channel;
        let receipt = Receipt { consumer: *id, generation: self.generation, tag: self.tag };
        client.handle.with(|core| core.machine.settle(receipt, verdict))
    }
}

impl Deref for Delivery {
    type Target = Received;

    #[inline]
    fn deref(&self) -> &Received {
        &self.message
    }
}

/// Keeps a channel open for as long as anything may still be settled on it.
#[derive(Debug)]
pub(super) struct Channel {
    pub(super) client: Client,
    id: ConsumerId,
    closes_on_drop: bool,
}

impl Channel {
    pub(super) fn owned(client: Client, id: ConsumerId) -> Arc<Self> {
        Arc::new(Self { client, id, closes_on_drop: true })
    }

    /// A channel that the machine closes when it sees fit.
    pub(super) fn borrowed(client: Client, id: ConsumerId) -> Arc<Self> {
        Arc::new(Self { client, id, closes_on_drop: false })
    }

    pub(super) fn id(&self) -> ConsumerId {
        self.id
    }

    pub(super) fn close(&self) -> Operation<()> {
        let id = self.id;
        self.client.ask(move |machine, now| Ok(machine.close_consumer(now, id)), drop)
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if self.closes_on_drop {
            self.client.handle.with_now(|core, now| core.machine.close_consumer(now, self.id));
        }
    }
}
