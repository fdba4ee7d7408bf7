//! The builders of producers and consumers.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::consumer::UpdateHandler;
use super::producer::FilterSource;
use super::{Client, Consumer, Producer, SuperProducer};
use crate::setters::setters;
use crate::stream::message::Message;
use crate::stream::{
    Batching, Compression, ConsumerOptions, ConsumerUpdate, CreditPolicy, Filter, Offset,
    ProducerOptions, Resume, Routing, Tracking,
};
use crate::{Error, ErrorKind, Operation, Result, SendLimits};

/// A producer to open. Await it once its options are set.
///
/// For a super stream, `R` is its [`Routing`] and the options hold for each partition.
#[derive(Debug, Clone)]
#[must_use = "nothing is opened unless this is awaited"]
pub struct ProducerBuilder<R = ()> {
    pub(super) client: Client,
    pub(super) stream: String,
    pub(super) routing: R,
    options: ProducerOptions,
    filter: Option<FilterSource>,
}

impl<R> ProducerBuilder<R> {
    const SUB_ENTRY_MESSAGES: u16 = 1000;

    pub(super) fn new(client: Client, stream: String, routing: R) -> Self {
        Self { client, stream, routing, options: ProducerOptions::default(), filter: None }
    }

    setters! {
        /// Turns deduplication on: each message is stored once, however often it has to be resent.
        ///
        /// Use a name for one producer of a stream at a time. Two would drop each other's messages.
        name(name: impl Into<String>) => options.name = Some(name.into());
        /// Bounds the unconfirmed messages in count, bytes and time.
        limits(limits: SendLimits) => options.limits = limits;
    }

    /// Packs up to 1,000 waiting messages into one entry, which spares the broker most of its work.
    ///
    /// Not every reader copes: AMQP 0-9-1 consumers skip compressed entries without a word.
    pub fn sub_entries(self, compression: Compression) -> Self {
        self.sub_entries_of(Self::SUB_ENTRY_MESSAGES, compression)
    }

    /// As [`sub_entries`](Self::sub_entries), with up to `max_messages` in an entry.
    pub fn sub_entries_of(mut self, max_messages: u16, compression: Compression) -> Self {
        self.options.batching = Batching::SubEntries { max_messages, compression };
        self
    }

    /// Gives each message its application property `key` as its filter value.
    pub fn filter_by_property(self, key: impl Into<String>) -> Self {
        Self { filter: Some(FilterSource::Property(key.into())), ..self }
    }

    /// Gives each message the filter value that `value_of` finds in it.
    pub fn filter_by(
        self,
        value_of: impl Fn(&Message<'_>) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self { filter: Some(FilterSource::Custom(Arc::new(value_of))), ..self }
    }

    /// Starts to open a producer for `stream` now, so that several can open at once.
    pub(super) fn open(&self, stream: &str) -> Result<Operation<Producer>> {
        let mut options = self.options.clone();
        if self.filter.is_some() {
            if options.batching != Batching::Plain {
                return Err(Error::invalid("the broker cannot filter sub-entries").about(stream));
            }
            options.batching = Batching::Filtered;
        }
        Producer::open(&self.client.handle, stream, options, self.filter.clone())
    }
}

impl ProducerBuilder<Routing> {
    setters! {
        /// Chooses how routing keys become partitions. The default is [`Routing::Hash`].
        routing: Routing,
    }
}

impl IntoFuture for ProducerBuilder {
    type Output = Result<Producer>;
    type IntoFuture = Operation<Producer>;

    fn into_future(self) -> Operation<Producer> {
        Operation::new(async move { self.open(&self.stream)?.await })
    }
}

impl IntoFuture for ProducerBuilder<Routing> {
    type Output = Result<SuperProducer>;
    type IntoFuture = Operation<SuperProducer>;

    fn into_future(self) -> Operation<SuperProducer> {
        Operation::new(SuperProducer::open(self))
    }
}

/// A consumer to open. Await it once its options are set.
///
/// For a super stream, the options hold for each partition.
#[must_use = "nothing is opened unless this is awaited"]
pub struct ConsumerBuilder {
    client: Client,
    stream: String,
    is_super: bool,
    options: ConsumerOptions,
    on_update: Option<UpdateHandler>,
}

impl ConsumerBuilder {
    pub(super) fn new(client: Client, stream: String, is_super: bool) -> Self {
        Self { client, stream, is_super, options: ConsumerOptions::default(), on_update: None }
    }

    setters! {
        /// Starts here, unless the consumer has a stored offset. The default is [`Offset::Next`].
        start(start: Offset) => options.start = start;
        /// Resumes after the offset stored under `name`, and stores it as deliveries are marked
        /// [`done`](crate::stream::Delivery::done).
        name(name: impl Into<String>) => options.name = Some(name.into());
        /// Receives only the messages that `filter` selects.
        filter(filter: Filter) => options.filter = Some(filter);
        /// Chooses when credit goes back to the broker. The default is [`CreditPolicy::Adaptive`].
        credit(policy: CreditPolicy) => options.flow.policy = policy;
        /// Sets the credit to start with, in chunks, from 1 to 32,767. The default is 10.
        initial_credit(chunks: u16) => options.flow.initial_credit = chunks;
        /// Sets what the adaptive window aims to hold: 8 MiB by default. Zero pins the window to the
        /// initial credit.
        window_bytes(bytes: usize) => options.flow.window_bytes = bytes;
        /// Sends no credit while more than this is unread: 8 MiB by default.
        max_unread_bytes(bytes: usize) => options.flow.max_unread_bytes = bytes;
        /// Sets the hard bound on what is unread, give or take one chunk: 24 MiB by default.
        max_buffered_bytes(bytes: usize) => options.flow.max_buffered_bytes = bytes;
    }

    /// Stores the offset after this many messages or this long. By default 10,000 or 5 s.
    pub fn store_every(mut self, every_messages: u64, interval: Duration) -> Self {
        self.options.tracking = Tracking::Automatic { every_messages, interval };
        self
    }

    /// Leaves storing the offset to [`Client::store_offset`].
    pub fn manual_tracking(mut self) -> Self {
        self.options.tracking = Tracking::Manual;
        self
    }

    /// Joins the group of consumers with this one's [`name`](Self::name), of which one at a time
    /// receives the messages of a stream or partition.
    pub fn single_active(mut self) -> Self {
        self.options.group.get_or_insert_default();
        self
    }

    /// As [`single_active`](Self::single_active), with `handler` told of each activation and
    /// deactivation. Its answer to an activation says where to start.
    ///
    /// It runs inside the consumer's `next`, between messages. A hand-over waits for it.
    pub fn on_update<F: Future<Output = Resume> + Send + 'static>(
        mut self,
        mut handler: impl FnMut(ConsumerUpdate) -> F + Send + 'static,
    ) -> Self {
        self.options.group.get_or_insert_default().asks_application = true;
        self.on_update = Some(Box::new(move |update| Box::pin(handler(update))));
        self
    }

    /// As [`single_active`](Self::single_active), and limits how long a hand-over waits for the
    /// application: 30 s by default. After 60 s the broker drops the connection.
    pub fn handover_timeout(mut self, timeout: Duration) -> Self {
        self.options.group.get_or_insert_default().handover_timeout = timeout;
        self
    }

    /// Takes each message as a body, without reading it as AMQP 1.0.
    pub fn raw(mut self) -> Self {
        self.options.is_raw = true;
        self
    }
}

impl IntoFuture for ConsumerBuilder {
    type Output = Result<Consumer>;
    type IntoFuture = Operation<Consumer>;

    fn into_future(self) -> Operation<Consumer> {
        let Self { client, stream, is_super, mut options, on_update } = self;
        Operation::new(async move {
            let streams = if is_super {
                partitions_of(&client, &stream).await?
            } else {
                vec![stream.clone()]
            };
            if let Some(group) = &mut options.group {
                group.super_stream = is_super.then_some(stream);
            }
            Consumer::open(client.handle, &streams, &options, on_update).await
        })
    }
}

impl fmt::Debug for ConsumerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut builder = f.debug_struct("ConsumerBuilder");
        builder
            .field("stream", &self.stream)
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}

pub(super) async fn partitions_of(client: &Client, super_stream: &str) -> Result<Vec<String>> {
    let partitions = client.partitions(super_stream).await?;
    if partitions.is_empty() {
        return Err(Error::new(ErrorKind::NotFound, "the super stream has no partitions")
            .about(super_stream));
    }
    Ok(partitions)
}
