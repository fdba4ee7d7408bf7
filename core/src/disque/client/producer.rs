//! The producer's handle, and its futures.

use std::sync::Arc;

use bytes::Bytes;

use super::Client;
use super::router::DisqueRouter;
use crate::disque::wire::add_option_setters;
use crate::disque::{AddOptions, ClientMachine, Message, ProducerOptions};
use crate::handle::{self, Outgoing, Sender};
use crate::machine::ProducerId;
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

    /// Replaces all options of its jobs.
    pub fn options(mut self, options: AddOptions) -> Self {
        self.options.job = options;
        self
    }

    /// The bounds on its unconfirmed jobs.
    pub fn limits(mut self, limits: SendLimits) -> Self {
        self.options.limits = limits;
        self
    }

    /// Whether to add a job again if its reply is lost, which may make two jobs of it. By default
    /// its confirm fails with the fate [`Unknown`](crate::Fate::Unknown) instead.
    pub fn resend(mut self, resend: bool) -> Self {
        self.options.resend = resend;
        self
    }
}

impl IntoFuture for ProducerBuilder {
    type Output = Result<Producer>;
    type IntoFuture = Operation<Producer>;

    fn into_future(self) -> Operation<Producer> {
        let Self { client: Client { handle, .. }, queue, options } = self;
        Operation::new(async move {
            let timeout = options.limits.timeout;
            let id =
                handle.with_now(|core, now| core.machine.open_producer(now, queue, options))?;
            let sender =
                Sender::new(handle, id, timeout, |core, _, id| core.machine.close_producer(id));
            Ok(Producer { sender: Arc::new(sender) })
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
}

impl Producer {
    /// Sends a job. This waits only for room in the window, and gives the job's [`Confirm`](crate::Confirm).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped before it is ready, the job is not sent.
    #[inline]
    pub fn send<'a>(&'a self, message: impl Into<Message<'a>>) -> Sending<'a> {
        Sending::new(&self.sender, message.into())
    }

    /// Sends jobs in order, with less locking than one `send` for each. Every job has its own
    /// confirm, and one that is refused fails alone.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped while it waits for room, the first jobs may have been sent.
    pub fn send_batch<'m>(
        &self,
        messages: impl IntoIterator<Item: Into<Message<'m>>>,
    ) -> SendBatch<'_, 'm> {
        SendBatch::new(&self.sender, messages)
    }

    /// Waits until every job sent so far has its outcome.
    ///
    /// It fails if any failed whose confirm has not shown that, and counts them.
    pub fn flush(&self) -> Operation<()> {
        self.sender.flush()
    }

    /// Refuses further sends, from clones too, and then flushes.
    pub fn close(&self) -> Operation<()> {
        self.sender.close()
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
