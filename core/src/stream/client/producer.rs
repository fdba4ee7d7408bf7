//! The producer's handle, and its futures.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use super::FromAnswer;
use super::router::{StreamHandle, StreamRouter};
use crate::handle::{self, Outgoing, Sender};
use crate::machine::ProducerId;
use crate::stream::ProducerOptions;
use crate::stream::machine::{ClientMachine, Label};
use crate::stream::message::{Message, Value};
use crate::window::Ticket;
use crate::{Error, Operation, Result};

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
        let limits = options.limits;
        let (id, opened) = handle.with_now(|core, now| {
            let (id, request) = core.machine.open_producer(now, stream, options)?;
            Ok::<_, Error>((id, core.router.replies.expect(request)))
        })?;
        // Made before the wait, so that giving up closes the producer.
        let sender = Sender::new(handle.clone(), id, stream.to_owned(), limits, |core, now, id| {
            core.machine.close_producer(now, id);
        });
        let sender = Arc::new(sender);
        Ok(Operation::new(async move {
            let last_publishing_id = FromAnswer::from_answer(opened.await?)?;
            Ok(Self { sender, filter, last_publishing_id })
        }))
    }

    /// Sends a message. This waits only for room in the window, and gives the message's
    /// [`Confirm`](crate::Confirm).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped before it is ready, the message is not sent.
    #[inline]
    pub fn send<'a>(&'a self, message: impl Into<Message<'a>>) -> Sending<'a> {
        Sending::new(&self.sender, self.label(message.into()))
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
        SendBatch::new(&self.sender, messages.into_iter().map(|message| self.label(message.into())))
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
        self.sender.close_with(|core, now, id| {
            core.router.replies.expect(core.machine.close_producer(now, id))
        })
    }

    /// The stream that it publishes to.
    pub fn stream(&self) -> &str {
        self.sender.subject()
    }

    /// The highest publishing id that was stored under its name when it opened.
    pub fn last_publishing_id(&self) -> Option<u64> {
        self.last_publishing_id
    }

    #[inline]
    fn label<'a>(&'a self, message: Message<'a>) -> Labelled<'a> {
        Labelled { message, id: None, filter: self.filter.as_ref(), custom_value: None }
    }
}

/// The future of [`Producer::send`].
pub type Sending<'a> = handle::Sending<'a, Labelled<'a>>;

/// The future of [`Producer::send_batch`].
pub type SendBatch<'a> = handle::SendBatch<'a, Labelled<'a>>;

impl Sending<'_> {
    /// Gives a named producer's message a publishing id of your own, such as a line or row number.
    ///
    /// The broker confirms and drops a message whose id is not above all earlier ones. That makes
    /// a replay harmless, and it means that new messages must be sent in the order of their ids.
    ///
    /// If one times out, the producer ends, since no replay could fill a gap that it left.
    #[inline]
    pub fn id(self, id: u64) -> Self {
        self.maybe_id(Some(id))
    }

    #[inline]
    pub(super) fn maybe_id(mut self, id: Option<u64>) -> Self {
        self.message.id = id;
        self
    }
}

/// A message with its publishing id and filter value.
#[derive(Debug)]
pub struct Labelled<'a> {
    message: Message<'a>,
    id: Option<u64>,
    filter: Option<&'a FilterSource>,
    /// From the application's function, which must not run under the lock.
    custom_value: Option<String>,
}

impl Outgoing for Labelled<'_> {
    type Router = StreamRouter;

    #[inline]
    fn prepare(&mut self) {
        if let Some(FilterSource::Custom(value_of)) = self.filter {
            (self.custom_value, self.filter) = (value_of(&self.message), None);
        }
    }

    #[inline]
    fn body_len(&self) -> usize {
        self.message.encoded_len()
    }

    #[inline]
    fn publish(&mut self, machine: &mut ClientMachine, id: ProducerId) -> Result<Option<Ticket>> {
        let Some(permit) = machine.reserve(id)? else { return Ok(None) };
        let filter_value = match self.filter {
            Some(FilterSource::Property(key)) => text_property(&self.message, key)?,
            _ => self.custom_value.as_deref().unwrap_or_default().into(),
        };
        permit.publish(&self.message, Label { id: self.id, filter_value: &filter_value }).map(Some)
    }
}

/// Empty for a message that lacks the property.
fn text_property<'m>(message: &'m Message<'_>, key: &str) -> Result<Cow<'m, str>> {
    match message.get_property(key) {
        None | Some(Value::Null) => Ok(Cow::default()),
        Some(Value::String(text) | Value::Symbol(text)) => Ok(text),
        Some(_) => Err(Error::invalid(format!("the filter property {key:?} is not a string"))),
    }
}

type ValueOf = dyn Fn(&Message<'_>) -> Option<String> + Send + Sync;

/// Where a producer finds each message's filter value.
#[derive(Clone)]
pub(super) enum FilterSource {
    Property(String),
    Custom(Arc<ValueOf>),
}

impl fmt::Debug for FilterSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Property(key) => f.debug_tuple("Property").field(key).finish(),
            Self::Custom(_) => f.write_str("Custom"),
        }
    }
}
