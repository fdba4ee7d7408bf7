//! Sending to one topic.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::NsqRouter;
use crate::handle::{Handle, RoomWait, Sender};
use crate::nsq::Message;
use crate::{Body, Confirm, Confirms, Operation, Result, SendLimits};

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

    /// Bounds the unconfirmed messages in count, bytes and time.
    pub fn limits(self, limits: SendLimits) -> Self {
        Self { limits, ..self }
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
            let sender = Sender::new(handle, id, limits.timeout, |core, _, id| {
                core.machine.close_producer(id);
            });
            opened.await.map(|()| Producer { sender: Arc::new(sender), topic: topic.into() })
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
    topic: Arc<str>,
}

impl Producer {
    /// Waits for room, queues the message, and gives the [`Confirm`] of its outcome.
    ///
    /// A message that is empty or too large fails here, alone.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped before it is ready, the message is not sent.
    #[inline]
    pub fn send<'a>(&'a self, message: impl Into<Message<'a>>) -> Sending<'a> {
        Sending { sender: &self.sender, message: message.into(), wait: RoomWait::default() }
    }

    /// Sends several messages, each with its own outcome.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the first few messages may have been queued, and are sent.
    pub fn send_batch<'a, 'm: 'a>(
        &'a self,
        messages: impl IntoIterator<Item: Into<Message<'m>>>,
    ) -> SendBatch<'a> {
        let messages: Vec<Message<'m>> = messages.into_iter().map(Into::into).collect();
        SendBatch {
            sender: &self.sender,
            messages,
            confirms: Vec::new(),
            wait: RoomWait::default(),
        }
    }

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
        SendAtomic { sender: &self.sender, bodies, wait: RoomWait::default() }
    }

    /// Waits for the outcome of every send so far, and reports the failures that nobody has seen.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing.
    pub fn flush(&self) -> Operation<()> {
        self.sender.flush()
    }

    /// Refuses further sends, from clones too, and then does as [`flush`](Self::flush) does.
    pub fn close(&self) -> Operation<()> {
        let sender = self.sender.clone();
        Operation::new(async move {
            sender.handle().with(|core| core.machine.close_producer(sender.id()));
            sender.flush().await
        })
    }

    /// The topic.
    pub fn topic(&self) -> &str {
        &self.topic
    }
}

/// The future of [`Producer::send`].
#[derive(Debug)]
#[must_use = "futures do nothing unless awaited"]
pub struct Sending<'a> {
    sender: &'a Sender<NsqRouter>,
    message: Message<'a>,
    wait: RoomWait,
}

impl Future for Sending<'_> {
    type Output = Result<Confirm>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Confirm>> {
        let Self { sender, message, wait } = &mut *self;
        sender.poll_send(cx, wait, |machine| machine.publish(sender.id(), message))
    }
}

/// The future of [`Producer::send_batch`].
#[derive(Debug)]
#[must_use = "futures do nothing unless awaited"]
pub struct SendBatch<'a> {
    sender: &'a Sender<NsqRouter>,
    messages: Vec<Message<'a>>,
    confirms: Vec<Confirm>,
    wait: RoomWait,
}

impl Future for SendBatch<'_> {
    type Output = Confirms;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Confirms> {
        let Self { sender, messages, confirms, wait } = &mut *self;
        ready!(sender.poll_send_batch(cx, wait, confirms, messages.len(), |machine, at| {
            machine.publish(sender.id(), &mut messages[at])
        }));
        Poll::Ready(std::mem::take(confirms).into())
    }
}

/// The future of [`Producer::send_atomic`].
#[derive(Debug)]
#[must_use = "futures do nothing unless awaited"]
pub struct SendAtomic<'a> {
    sender: &'a Sender<NsqRouter>,
    bodies: Vec<Body<'a>>,
    wait: RoomWait,
}

impl Future for SendAtomic<'_> {
    type Output = Result<Confirm>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Confirm>> {
        let Self { sender, bodies, wait } = &mut *self;
        sender.poll_send(cx, wait, |machine| machine.publish_atomic(sender.id(), bodies))
    }
}
