//! The producer's handle, and its futures.

use std::sync::Arc;

use bytes::Bytes;

use super::Client;
use super::router::DisqueRouter;
use crate::disque::wire::add_option_setters;
use crate::disque::{AddOptions, ClientMachine, Message, ProducerOptions};
use crate::handle::{self, Outgoing, Sender, sender_methods};
use crate::machine::ProducerId;
use crate::setters::setters;
use crate::window::Ticket;
use crate::{Operation, Result, SendLimits};

/// The settings of a producer, which is opened by awaiting this.
#[derive(Debug)]
#[must_use = "nothing is opened unless this is awaited"]
pub struct ProducerBuilder {
    client: Client,
    queue: Bytes,
    options: ProducerOptions,
}

impl ProducerBuilder {
    pub(super) fn new(client: Client, queue: Bytes) -> Self {
        let options = ProducerOptions { route: client.route.clone(), ..ProducerOptions::default() };
        Self { client, queue, options }
    }

    add_option_setters!(options.job);

    setters! {
        /// Replaces all options of its jobs.
        options(options: AddOptions) => options.job = options;
        /// The bounds on its unconfirmed jobs.
        limits(limits: SendLimits) => options.limits = limits;
        /// Whether to add a job again if its reply is lost, which may make two jobs of it. By
        /// default its confirm fails with the fate [`Unknown`](crate::Fate::Unknown) instead.
        resend(is_on: bool) => options.resend = is_on;
    }
}

impl IntoFuture for ProducerBuilder {
    type Output = Result<Producer>;
    type IntoFuture = Operation<Producer>;

    fn into_future(self) -> Operation<Producer> {
        let Self { client: Client { handle, .. }, queue, options } = self;
        Operation::new(async move {
            let limits = options.limits;
            let id = handle
                .with_now(|core, now| core.machine.open_producer(now, queue.clone(), options))?;
            let sender = Sender::new(
                handle,
                id,
                String::from_utf8_lossy(&queue).into_owned(),
                limits,
                |core, _, id| core.machine.close_producer(id),
            );
            Ok(Producer { sender: Arc::new(sender), queue })
        })
    }
}

/// Adds jobs to one queue, many to a round trip. Clones share its window and its order.
///
/// Dropping the last clone starts the same drain as [`close`](Self::close), without waiting.
///
/// ```
/// # async fn run(client: tickmq_core::disque::Client) -> tickmq_core::Result<()> {
/// let producer = client.producer("mail").replicate(2).await?;
/// for number in 0..100_000 {
///     producer.send(number.to_string()).await?; // waits only for room
/// }
/// producer.close().await?; // waits for every confirm
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Producer {
    sender: Arc<Sender<DisqueRouter>>,
    queue: Bytes,
}

impl Producer {
    sender_methods!();

    /// The queue's name.
    pub fn queue(&self) -> &[u8] {
        &self.queue
    }
}

/// The future of [`Producer::send`].
pub type Sending<'a> = handle::Sending<'a, Message<'a>>;

/// The future of [`Producer::send_batch`].
pub type SendBatch<'a, 'm> = handle::SendBatch<'a, Message<'m>>;

impl Outgoing for Message<'_> {
    type Router = DisqueRouter;

    #[inline]
    fn body_len(&self) -> usize {
        self.body.len()
    }

    #[inline]
    fn publish(&mut self, machine: &mut ClientMachine, id: ProducerId) -> Result<Option<Ticket>> {
        machine.publish(id, self)
    }
}
