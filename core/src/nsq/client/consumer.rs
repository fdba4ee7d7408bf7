//! Receiving from one channel.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_core::Stream;

use super::{Delivery, NsqRouter};
use crate::handle::{Budget, Handle, receiver_methods};
use crate::machine::ConsumerId;
use crate::nsq::{
    Abandoned, ConsumerOptions, ConsumerStatistics, Deliveries, Received, Source, Verdict,
};
use crate::{Endpoint, Error, Operation, Result};

/// A stream of one channel's messages, from every nsqd that has the topic and in no set order.
///
/// Dropping it stops deliveries, and closes it once the last [`Delivery`] is settled.
///
/// ```
/// # fn store(_: &[u8]) -> std::io::Result<()> { Ok(()) }
/// # async fn example(client: tickmq_core::nsq::Client) -> tickmq_core::Result<()> {
/// let mut consumer = client.consumer("events", "archive").max_in_flight(50).await?;
/// while let Some(delivery) = consumer.next().await {
///     let delivery = delivery?;
///     match store(delivery.body()) {
///         Ok(()) => delivery.finish(),
///         Err(_) => delivery.requeue(),
///     };
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Consumer {
    lease: Arc<Lease>,
    topic: String,
    options: ConsumerOptions,
    stale_below: Arc<AtomicU64>,
    batch: Option<Deliveries>,
    /// That of the latest batch, kept to be used again for the next from the same nsqd.
    origin: Option<Arc<Origin>>,
    budget: Budget,
}

/// Steers a [`Consumer`] from any task. It does not keep the consumer open.
#[derive(Debug, Clone)]
pub struct ConsumerControl {
    pub(super) handle: Handle<NsqRouter>,
    id: ConsumerId,
}

/// Keeps a consumer open for its handle and its deliveries.
#[derive(Debug)]
pub(super) struct Lease(pub(super) ConsumerControl);

/// What the deliveries from one nsqd share.
#[derive(Debug)]
pub(super) struct Origin {
    pub(super) lease: Arc<Lease>,
    pub(super) nsqd: Endpoint,
}

impl Consumer {
    pub(super) fn new(
        handle: Handle<NsqRouter>,
        id: ConsumerId,
        topic: String,
        options: ConsumerOptions,
        stale_below: Arc<AtomicU64>,
    ) -> Self {
        let (lease, budget) = (Arc::new(Lease(ConsumerControl { handle, id })), Budget::default());
        Self { lease, topic, options, stale_below, batch: None, origin: None, budget }
    }

    receiver_methods!();

    /// Changes and watches the consumer while it runs. Clone it for another task.
    pub fn control(&self) -> &ConsumerControl {
        &self.lease.0
    }

    /// See [`ConsumerControl::close`].
    pub fn close(self) -> Operation<()> {
        Operation::new(async move { self.control().close().await })
    }

    fn handle(&self) -> &Handle<NsqRouter> {
        &self.control().handle
    }

    fn poll_batch(&self, cx: &mut Context<'_>) -> Poll<Option<Result<Deliveries>>> {
        let id = self.control().id;
        self.handle().with(|core| {
            let inbox = core.router.inboxes.get_mut(&id).expect("an inbox outlives its consumer");
            if let Some(deliveries) = inbox.waiting.pop_front() {
                core.machine.note_taken(id, &deliveries);
                return Poll::Ready(Some(deliveries));
            }
            if inbox.has_ended {
                return Poll::Ready(None);
            }
            inbox.reader = Some(cx.waker().clone());
            Poll::Pending
        })
    }

    #[cold]
    fn discard(&self, received: Received) {
        self.handle().with_now(|core, now| core.machine.discard(now, received.receipt));
    }

    #[cold]
    fn give_up(&self, received: Received, nsqd: &Endpoint) -> Error {
        self.handle().with(|core| core.machine.settle(received.receipt, Verdict::Finish));
        let body = Bytes::copy_from_slice(&received.body);
        Error::from(Abandoned { envelope: received.envelope, body }).about(&self.topic).at(nsqd)
    }
}

impl Stream for Consumer {
    type Item = Result<Delivery>;

    #[inline]
    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = &mut *self;
        if !this.budget.spend() {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        loop {
            if let Some(received) = this.batch.as_mut().and_then(Iterator::next)
                && let Some(origin) = &this.origin
            {
                if received.receipt.serial() < this.stale_below.load(Ordering::Relaxed) {
                    this.discard(received);
                    continue;
                }
                return Poll::Ready(Some(
                    match this.options.gives_up(received.envelope.attempts) {
                        true => Err(this.give_up(received, &origin.nsqd)),
                        false => Ok(Delivery::new(received, origin.clone())),
                    },
                ));
            }
            this.batch = None;
            let polled = this.poll_batch(cx);
            if polled.is_pending() {
                this.budget.refill();
            }
            let Some(batch) = ready!(polled).transpose()? else { return Poll::Ready(None) };
            if this.origin.as_ref().is_none_or(|origin| origin.nsqd != *batch.nsqd()) {
                let (lease, nsqd) = (this.lease.clone(), batch.nsqd().clone());
                this.origin = Some(Arc::new(Origin { lease, nsqd }));
            }
            this.batch = Some(batch);
        }
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        let id = self.control().id;
        // The inbox holds a waker, whose drop is the application's code.
        let _inbox = self.handle().with(|core| {
            core.machine.set_max_in_flight(id, 0);
            core.router.inboxes.remove(&id)
        });
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let ConsumerControl { handle, id } = &self.0;
        handle.with_now(|core, now| core.machine.close_consumer(now, *id));
    }
}

impl ConsumerControl {
    /// Changes the most messages in flight. 0 pauses. Lowering it recalls no message.
    pub fn set_max_in_flight(&self, count: usize) {
        self.handle.with(|core| core.machine.set_max_in_flight(self.id, count));
    }

    /// Whether few more messages will come until some are settled: the time to process a batch.
    pub fn is_starved(&self) -> bool {
        self.statistics().is_some_and(|statistics| statistics.is_starved)
    }

    /// The consumer's counters, until it has closed.
    pub fn statistics(&self) -> Option<ConsumerStatistics> {
        self.handle.with(|core| core.machine.consumer_statistics(self.id))
    }

    /// Starts to use one more nsqd or nsqlookupd.
    pub fn add_source(&self, source: Source) {
        self.handle.with_now(|core, now| core.machine.add_source(now, self.id, source));
    }

    /// Stops asking an nsqlookupd, or leaves an nsqd once its messages here are settled. That
    /// nsqd is then left alone even when it is listed, until it is added again.
    pub fn remove_source(&self, source: Source) {
        self.handle.with_now(|core, now| core.machine.remove_source(now, self.id, source));
    }

    /// Ends the stream, requeues every unsettled message, and waits until each nsqd has run every
    /// finish and requeue. An error means that some messages may be delivered again.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the close goes on without this future.
    pub fn close(&self) -> Operation<()> {
        let Self { handle, id } = self.clone();
        Operation::new(async move {
            handle
                .with_now(|core, now| {
                    core.router.replies.expect(core.machine.close_consumer(now, id))
                })
                .await
        })
    }
}
