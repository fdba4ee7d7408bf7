//! Consuming.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use futures_core::Stream;

use super::delivery::Channel;
use super::router::{Asked, Handle, Inbox, put_back};
use super::{Builder, Delivery, Transaction};
use crate::amqp::options::{STREAM_FILTER, STREAM_OFFSET};
use crate::amqp::{Array, Batch, ConsumerOptions, Generation, Offset, Value};
use crate::handle::{Budget, receiver_methods};
use crate::{Operation, Result};

/// The messages of one queue, as a `Stream`, on a channel of its own.
///
/// It carries on through a lost connection, after which unsettled messages come again. Dropping it
/// stops the deliveries and requeues those not yet taken; those taken can still be settled.
///
/// ```no_run
/// # use tickmq_core::amqp::Client;
/// # async fn run(client: Client) -> tickmq_core::Result<()> {
/// let mut consumer = client.consumer("jobs").prefetch(1).await?;
/// while let Some(delivery) = consumer.next().await.transpose()? {
///     println!("{} bytes", delivery.body().len());
///     delivery.ack();
/// }
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Consumer {
    channel: Arc<Channel>,
    /// Taken from the inbox whole, and handed out without the lock.
    batch: Batch,
    generation: Generation,
    oldest_valid: Arc<AtomicU64>,
    budget: Budget,
}

impl Consumer {
    receiver_methods!();

    /// Asks for no more deliveries. Those on their way still come, and then the stream ends.
    pub fn cancel(&self) {
        self.handle().with_now(|core, now| core.machine.cancel_consumer(now, self.channel.id()));
    }

    /// Returns every unsettled message to the queue, and goes on consuming. The deliveries that
    /// the application holds become stale.
    pub fn redeliver(&self) -> Operation<()> {
        let id = self.channel.id();
        self.channel.client.ask(move |machine, now| machine.redeliver(now, id), drop)
    }

    /// Sends the acknowledgements made so far, and returns every unsettled message to the queue.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the close goes on.
    pub fn close(self) -> Operation<()> {
        let closed = self.channel.close();
        Operation::new(async move {
            // Dropped any sooner, it would requeue its messages one by one.
            let _consumer = self;
            closed.await
        })
    }

    /// The transaction in which a [`transactional`](Builder::transactional) consumer's deliveries
    /// are settled. For any other consumer, its calls fail.
    pub fn transaction(&self) -> Transaction {
        Transaction::new(self.channel.clone())
    }

    fn handle(&self) -> &Handle {
        &self.channel.client.handle
    }

    /// Takes the next batch, and says whether there was one.
    fn poll_batch(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool>> {
        let Self { channel, batch, generation, budget, .. } = self;
        // The buffer behind the last batch can be reused once nothing points into it.
        *batch = Batch::default();
        channel.client.handle.with(|core| {
            let Some(inbox) = core.router.inboxes.get_mut(&channel.id()) else {
                return Poll::Ready(Ok(false));
            };
            if let Some(next) = inbox.batches.pop_front() {
                (*generation, *batch) = next;
                core.machine.release(channel.id(), batch.size());
                return Poll::Ready(Ok(true));
            }
            if let Some(cause) = &mut inbox.end {
                return Poll::Ready(cause.take().map_or(Ok(false), Err));
            }
            budget.refill();
            inbox.waker = Some(cx.waker().clone());
            Poll::Pending
        })
    }
}

impl Stream for Consumer {
    type Item = Result<Delivery>;

    #[inline]
    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if !self.budget.spend() {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        loop {
            if self.generation.0 >= self.oldest_valid.load(Relaxed)
                && let Some((tag, message)) = self.batch.next()
            {
                let delivery = Delivery::new(message, self.channel.clone(), self.generation, tag);
                return Poll::Ready(Some(Ok(delivery)));
            }
            if !ready!(self.poll_batch(cx))? {
                return Poll::Ready(None);
            }
        }
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        let (id, in_hand) = (self.channel.id(), (self.generation, std::mem::take(&mut self.batch)));
        // With no delivery alive, the channel closes next, which puts everything back at once.
        let stays_open = Arc::strong_count(&self.channel) > 1;
        // It holds a waker, which is the application's, so it is dropped outside the lock.
        let _inbox = self.handle().with_now(|core, now| {
            let inbox = core.router.inboxes.remove(&id)?;
            if stays_open {
                core.machine.cancel_consumer(now, id);
                core.machine.release(id, usize::MAX);
                for (generation, batch) in [&in_hand].into_iter().chain(&inbox.batches) {
                    put_back(&mut core.machine, id, *generation, batch);
                }
            }
            Some(inbox)
        });
    }
}

/// The settings of a consumer. Await it to start consuming.
pub type ConsumerBuilder = Builder<ConsumerOptions>;

impl ConsumerBuilder {
    /// The most deliveries that may be unsettled. 256 by default; 1 shares slow work out fairly,
    /// and 0 is no limit.
    pub fn prefetch(self, prefetch: u16) -> Self {
        self.set(|options| options.prefetch = prefetch)
    }

    /// With this many bytes waiting to be taken, the client stops reading the consumer's
    /// connection, which holds up the other consumers on it. 32 MiB by default.
    ///
    /// While a reply or a confirm is due on that connection, or once it has all but stood still for
    /// 10 s, it reads on, up to the prefetch or [`max_buffered_bytes`](Self::max_buffered_bytes).
    pub fn max_unread_bytes(self, bytes: usize) -> Self {
        self.set(|options| options.max_unread_bytes = bytes)
    }

    /// The most that may wait when the client has to read on. 256 MiB by default, and never less
    /// than [`max_unread_bytes`](Self::max_unread_bytes).
    ///
    /// Past it the consumer's deliveries go back to the queue, and it starts again with a lower
    /// prefetch. Where that cannot be done, as on a stream, reading stops and the reply may time out.
    pub fn max_buffered_bytes(self, bytes: usize) -> Self {
        self.set(|options| options.max_buffered_bytes = bytes)
    }

    /// Has the broker forget each message as it sends it. Those on their way when the consumer or
    /// its connection ends are lost.
    pub fn no_ack(self) -> Self {
        self.set(|options| options.no_ack = true)
    }

    /// Refuses every other consumer of the queue. Quorum queues ignore it.
    pub fn exclusive(self) -> Self {
        self.set(|options| options.exclusive = true)
    }

    /// Has settlements take effect only when [`Consumer::transaction`] commits.
    pub fn transactional(self) -> Self {
        self.set(|options| options.transactional = true)
    }

    /// The name that the broker shows for it.
    pub fn tag(self, tag: impl Into<String>) -> Self {
        self.set(|options| options.tag = Some(tag.into()))
    }

    /// Consumers of a higher priority get messages first, while they have room. 0 by default.
    pub fn priority(self, priority: i32) -> Self {
        self.argument("x-priority", priority)
    }

    /// Where to start in a stream queue. At the next message by default.
    pub fn start(self, offset: Offset) -> Self {
        self.argument(STREAM_OFFSET, offset)
    }

    /// Has a stream queue skip chunks in which no message has one of `values` in its header
    /// `x-stream-filter-value`. Other messages can still come, so check the header.
    pub fn filter(self, values: impl IntoIterator<Item: Into<String>>) -> Self {
        self.argument(STREAM_FILTER, Array::from_iter(values.into_iter().map(Into::into)))
    }

    /// Has a [`filter`](Self::filter) also pass messages that have no filter value.
    pub fn match_unfiltered(self) -> Self {
        self.argument("x-stream-match-unfiltered", true)
    }

    /// Sets any argument.
    pub fn argument<'v>(self, name: &str, value: impl Into<Value<'v>>) -> Self {
        self.set(|options| options.arguments.insert(name, value))
    }
}

impl IntoFuture for ConsumerBuilder {
    type Output = Result<Consumer>;
    type IntoFuture = Operation<Consumer>;

    fn into_future(self) -> Operation<Consumer> {
        let Self { client, settings } = self;
        Operation::new(async move {
            let inbox = Inbox::default();
            let oldest_valid = inbox.oldest_valid.clone();
            let (id, opened) = Asked::with(&client.handle, |core, now| {
                let opening = core.machine.open_consumer(now, settings);
                opening.inspect(|&(id, _)| _ = core.router.inboxes.insert(id, inbox))
            })?;
            let (batch, generation, budget) = Default::default();
            let channel = Channel::owned(client, id);
            let consumer = Consumer { channel, batch, generation, oldest_valid, budget };
            opened.await.map(|_| consumer)
        })
    }
}
