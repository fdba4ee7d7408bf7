//! The producer's handle, and its futures.

use std::borrow::Cow;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::{fmt, mem};

use super::FromAnswer;
use super::router::{self, StreamHandle, StreamRouter};
use crate::handle::{RoomWait, Sender};
use crate::machine::ProducerId;
use crate::stream::ProducerOptions;
use crate::stream::machine::{ClientMachine, Label};
use crate::stream::message::{Message, Value};
use crate::window::Ticket;
use crate::{Confirm, Confirms, Error, Fate, Operation, Result};

/// Publishes to one stream. Clones share its window and its order.
///
/// Dropping the last clone starts the same drain as [`close`](Self::close), without waiting.
///
/// ```
/// # use tickmq_core::stream::{Message, Producer};
/// # async fn run(producer: Producer) -> tickmq_core::Result<()> {
/// let confirm = producer.send("one").await?; // waits only for room
/// confirm.await?; // waits for the broker
///
/// producer.send(Message::new("two").property("region", "emea")).await?;
/// producer.flush().await?; // waits for every confirm so far
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Producer {
    sender: Arc<Sender<StreamRouter>>,
    stream: Arc<str>,
    filter: Option<FilterSource>,
    last_publishing_id: Option<u64>,
}

impl Producer {
    pub(super) fn open(
        handle: &StreamHandle,
        stream: &str,
        options: ProducerOptions,
        filter: Option<FilterSource>,
    ) -> Result<Operation<Self>> {
        let timeout = options.limits.timeout;
        let (id, opened) = handle.with_now(|core, now| {
            let (id, request) = core.machine.open_producer(now, stream, options)?;
            Ok::<_, Error>((id, core.router.replies.expect(request)))
        })?;
        // Made before the wait, so that giving up closes the producer.
        let sender = Sender::new(handle.clone(), id, timeout, |core, now, id| {
            core.machine.close_producer(now, id);
        });
        let (sender, stream) = (Arc::new(sender), stream.into());
        Ok(Operation::new(async move {
            let last_publishing_id = FromAnswer::from_answer(opened.await?)?;
            Ok(Self { sender, stream, filter, last_publishing_id })
        }))
    }

    /// Sends a message. This waits only for room in the window, and gives the message's [`Confirm`].
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped before it is ready, the message is not sent.
    #[inline]
    pub fn send<'a>(&'a self, message: impl Into<Message<'a>>) -> Sending<'a> {
        let message = message.into();
        let wait = RoomWait::for_bytes(message.encoded_len());
        Sending { producer: self, message, id: None, wait }
    }

    /// Sends messages in order, with less locking than one `send` for each. Every message has its
    /// own confirm, and one that is refused fails alone.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped while it waits for room, the first messages may have been sent.
    pub fn send_batch<'a, 'm: 'a>(
        &'a self,
        messages: impl IntoIterator<Item: Into<Message<'m>>>,
    ) -> SendBatch<'a> {
        let messages: Vec<Message<'m>> = messages.into_iter().map(Into::into).collect();
        let filter_values = self.filter.as_ref().map_or_else(Vec::new, |filter| {
            messages.iter().map(|message| filter.value_of(message).map(Cow::into_owned)).collect()
        });
        SendBatch {
            producer: self,
            messages,
            filter_values,
            confirms: Vec::new(),
            wait: RoomWait::default(),
        }
    }

    /// Waits until every message sent so far has its outcome.
    ///
    /// It fails if any failed whose confirm has not shown that, and counts them. Flushes that wait
    /// at the same time all fail, but a later one starts afresh, also on a clone. So tasks that
    /// share a producer should await their own confirms.
    pub fn flush(&self) -> Operation<()> {
        self.sender.flush()
    }

    /// Refuses further sends, from clones too, then flushes and frees the producer on the broker.
    pub fn close(&self) -> Operation<()> {
        let (id, flushed) = (self.sender.id(), self.flush());
        let closed = router::operation::<()>(self.sender.handle(), move |machine, now| {
            Ok(machine.close_producer(now, id))
        });
        Operation::new(async move { closed.await.and(flushed.await) })
    }

    /// The stream that it publishes to.
    pub fn stream(&self) -> &str {
        &self.stream
    }

    /// The highest publishing id that was stored under its name when it opened.
    pub fn last_publishing_id(&self) -> Option<u64> {
        self.last_publishing_id
    }
}

/// The future of [`Producer::send`].
#[derive(Debug)]
#[must_use = "nothing is sent unless this is awaited"]
pub struct Sending<'a> {
    producer: &'a Producer,
    message: Message<'a>,
    id: Option<u64>,
    wait: RoomWait,
}

impl Sending<'_> {
    /// Gives a named producer's message a publishing id of your own, such as a line or row number.
    ///
    /// The broker confirms and drops a message whose id is not above all earlier ones. That makes
    /// a replay harmless, and it means that new messages must be sent in the order of their ids.
    ///
    /// If one times out, the producer ends, since no replay could fill a gap that it left.
    #[inline]
    pub fn id(self, id: u64) -> Self {
        Self { id: Some(id), ..self }
    }

    #[inline]
    pub(super) fn maybe_id(self, id: Option<u64>) -> Self {
        Self { id, ..self }
    }
}

impl Future for Sending<'_> {
    type Output = Result<Confirm>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Confirm>> {
        let Self { producer: Producer { sender, filter, stream, .. }, message, id, wait } =
            &mut *self;
        let filter_value = match filter {
            None => Cow::Borrowed(""),
            Some(filter) => filter
                .value_of(message)
                .map_err(|error| error.with_fate(Fate::NotSent).about(stream))?,
        };
        let label = Label { id: *id, filter_value: &filter_value };
        let polled =
            sender.poll_send(cx, wait, |machine| publish(machine, sender.id(), label, message));
        polled.map_err(|error| error.about(stream))
    }
}

/// The future of [`Producer::send_batch`].
#[derive(Debug)]
#[must_use = "nothing is sent unless this is awaited"]
pub struct SendBatch<'a> {
    producer: &'a Producer,
    messages: Vec<Message<'a>>,
    /// Empty unless the producer filters.
    filter_values: Vec<Result<String>>,
    confirms: Vec<Confirm>,
    wait: RoomWait,
}

impl Future for SendBatch<'_> {
    type Output = Confirms;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Confirms> {
        let Self { producer: Producer { sender, .. }, messages, filter_values, confirms, wait } =
            &mut *self;
        ready!(sender.poll_send_batch(cx, wait, confirms, messages.len(), |machine, index| {
            let filter_value = filter_values.get(index).map_or(Ok(""), Result::as_deref);
            let label = Label { id: None, filter_value: filter_value.map_err(Error::clone)? };
            publish(machine, sender.id(), label, &messages[index])
        }));
        Poll::Ready(mem::take(confirms).into())
    }
}

#[inline]
fn publish(
    machine: &mut ClientMachine,
    producer: ProducerId,
    label: Label<'_>,
    message: &Message<'_>,
) -> Result<Option<Ticket>> {
    machine.reserve(producer)?.map(|permit| permit.publish(message, label)).transpose()
}

type ValueOf = dyn Fn(&Message<'_>) -> Option<String> + Send + Sync;

/// Where a producer finds each message's filter value.
#[derive(Clone)]
pub(super) enum FilterSource {
    Property(String),
    Custom(Arc<ValueOf>),
}

impl FilterSource {
    /// Empty for a message that has none.
    fn value_of<'m>(&self, message: &'m Message<'_>) -> Result<Cow<'m, str>> {
        match self {
            Self::Custom(value_of) => Ok(value_of(message).unwrap_or_default().into()),
            Self::Property(key) => match message.get_property(key) {
                None | Some(Value::Null) => Ok(Cow::default()),
                Some(Value::String(text) | Value::Symbol(text)) => Ok(text),
                Some(_) => {
                    Err(Error::invalid(format!("the filter property {key:?} is not a string")))
                }
            },
        }
    }
}

impl fmt::Debug for FilterSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Property(key) => f.debug_tuple("Property").field(key).finish(),
            Self::Custom(_) => f.write_str("Custom"),
        }
    }
}
