//! Sending to one topic.

use std::sync::Arc;

use super::NsqRouter;
use crate::handle::{self, Handle, Outgoing, Sender, sender_methods};
use crate::machine::ProducerId;
use crate::nsq::{ClientMachine, Message};
use crate::setters::setters;
use crate::window::Ticket;
use crate::{Body, Operation, Result, SendLimits};

/// The settings of a new [`Producer`]. Await it to open the producer.
#[derive(Debug)]
#[must_use = "builders do nothing unless awaited"]
pub struct ProducerBuilder {
    handle: Handle<NsqRouter>,
    topic: String,
    limits: SendLimits,
}

impl ProducerBuilder {
    pub(super) fn new(handle: Handle<NsqRouter>, topic: String) -> Self {
        Self { handle, topic, limits: SendLimits::default() }
    }

    setters! {
        /// Bounds the unconfirmed messages in count, bytes and time.
        limits(limits: SendLimits) => limits = limits;
    }
}

impl IntoFuture for ProducerBuilder {
    type Output = Result<Producer>;
    type IntoFuture = Operation<Producer>;

    fn into_future(self) -> Operation<Producer> {
        let Self { handle, topic, limits } = self;
        Operation::new(async move {
            let (id, opened) = handle.with_now(|core, now| {
                let (id, request) = core.machine.open_producer(now, &topic, limits)?;
                Result::<_>::Ok((id, core.router.replies.expect(request)))
            })?;
            let sender = Sender::new(handle, id, topic, limits, |core, _, id| {
                core.machine.close_producer(id);
            });
            opened.await.map(|()| Producer { sender: Arc::new(sender) })
        })
    }
}

/// Sends to one topic. Clones share the producer, and dropping the last drains and closes it.
///
/// Sends are pipelined and gathered into MPUB, with no timer: a lone one goes at once. After a lost
/// connection the unconfirmed ones are sent again, to the next nsqd, so they may arrive twice.
///
/// ```
/// # async fn example(producer: tickmq_core::nsq::Producer) -> tickmq_core::Result<()> {
/// for number in 0..1000 {
///     producer.send(format!("event {number}")).await?;
/// }
/// producer.flush().await
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Producer {
    sender: Arc<Sender<NsqRouter>>,
}

impl Producer {
    sender_methods!();

    /// Sends several messages in one MPUB, which nsqd accepts or refuses as a whole.
    ///
    /// They count as one send, in limits and statistics too.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped before it is ready, none is sent.
    pub fn send_atomic<'a, 'm: 'a>(
        &'a self,
        bodies: impl IntoIterator<Item: Into<Body<'m>>>,
    ) -> SendAtomic<'a> {
        let bodies: Vec<Body<'m>> = bodies.into_iter().map(Into::into).collect();
        SendAtomic::new(&self.sender, Atomic(bodies))
    }

    /// The topic.
    pub fn topic(&self) -> &str {
        self.sender.subject()
    }
}

/// The future of [`Producer::send`].
pub type Sending<'a> = handle::Sending<'a, Message<'a>>;

/// The future of [`Producer::send_batch`].
pub type SendBatch<'a, 'm> = handle::SendBatch<'a, Message<'m>>;

impl Outgoing for Message<'_> {
    type Router = NsqRouter;

    #[inline]
    fn body_len(&self) -> usize {
        self.body.len()
    }

    #[inline]
    fn publish(&mut self, machine: &mut ClientMachine, id: ProducerId) -> Result<Option<Ticket>> {
        machine.publish(id, self)
    }
}

/// The future of [`Producer::send_atomic`].
pub type SendAtomic<'a> = handle::Sending<'a, Atomic<'a>>;

/// Bodies that are one send.
#[derive(Debug)]
pub struct Atomic<'a>(Vec<Body<'a>>);

impl Outgoing for Atomic<'_> {
    type Router = NsqRouter;

    fn body_len(&self) -> usize {
        self.0.iter().map(|body| body.len()).sum()
    }

    fn publish(&mut self, machine: &mut ClientMachine, id: ProducerId) -> Result<Option<Ticket>> {
        machine.publish_atomic(id, &mut self.0)
    }
}
