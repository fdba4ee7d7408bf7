//! Publishing.

use std::sync::Arc;

use super::Builder;
use super::router::{Asked, Router};
use crate::amqp::{ClientMachine, Message, ProducerOptions};
use crate::handle::{self, Outgoing, Sender, sender_methods};
use crate::machine::ProducerId;
use crate::window::Ticket;
use crate::{Operation, Result, SendLimits};

/// Sends messages to one exchange, on a channel of its own. Clones share the channel.
///
/// Messages without a confirm are sent again after an interruption, so a queue can get one twice.
/// Dropping the last clone drains it in the background.
///
/// ```no_run
/// # use tickmq_core::amqp::{Client, Message};
/// # async fn run(client: Client) -> tickmq_core::Result<()> {
/// let producer = client.producer("jobs").await?;
/// for job in ["one", "two"] {
///     producer.send(Message::new(job).content_type("text/plain")).await?;
/// }
/// producer.close().await
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Producer {
    sender: Arc<Sender<Router>>,
}

impl Producer {
    sender_methods!();

    /// The queue or exchange that it publishes to.
    pub fn target(&self) -> &str {
        self.sender.subject()
    }
}

/// The future of [`Producer::send`].
pub type Sending<'a> = handle::Sending<'a, Message<'a>>;

/// The future of [`Producer::send_batch`].
pub type SendBatch<'a, 'm> = handle::SendBatch<'a, Message<'m>>;

impl Outgoing for Message<'_> {
    type Router = Router;

    #[inline]
    fn body_len(&self) -> usize {
        self.body.len()
    }

    #[inline]
    fn publish(&mut self, machine: &mut ClientMachine, id: ProducerId) -> Result<Option<Ticket>> {
        machine.publish(id, self)
    }
}

/// The settings of a producer. Await it to open the producer.
pub type ProducerBuilder = Builder<ProducerOptions>;

impl ProducerBuilder {
    /// The bounds on its unconfirmed messages.
    pub fn limits(self, limits: SendLimits) -> Self {
        self.set(|options| options.limits = limits)
    }

    /// Whether the broker confirms each message. On by default. When off, a send succeeds as soon
    /// as it is handed to the connection, and a message can be lost unnoticed.
    pub fn confirms(self, confirms: bool) -> Self {
        self.set(|options| options.confirms = confirms)
    }

    /// Whether a message that matches no queue fails. On by default; when off, it is dropped.
    pub fn mandatory(self, mandatory: bool) -> Self {
        self.set(|options| options.mandatory = mandatory)
    }

    /// Whether messages are persistent, unless they say otherwise. On by default.
    pub fn persistent(self, persistent: bool) -> Self {
        self.set(|options| options.persistent = persistent)
    }
}

impl IntoFuture for ProducerBuilder {
    type Output = Result<Producer>;
    type IntoFuture = Operation<Producer>;

    fn into_future(self) -> Operation<Producer> {
        let (handle, options) = (self.client.handle, self.settings);
        Operation::new(async move {
            let (name, limits) = (options.target.name().to_owned(), options.limits);
            let (id, opened) =
                Asked::with(&handle, |core, now| core.machine.open_producer(now, options))?;
            let sender = Sender::new(handle, id, name, limits, |core, now, id| {
                core.machine.close_producer(now, id)
            });
            opened.await.map(|_| Producer { sender: Arc::new(sender) })
        })
    }
}
