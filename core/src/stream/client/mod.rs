//! The handles that applications hold. They make no protocol decision.

mod builders;
mod connection;
mod consumer;
mod create;
mod producer;
mod router;
mod super_producer;
mod token;

pub use self::builders::{ConsumerBuilder, ProducerBuilder};
pub use self::connection::{RawConfig, RawConnection};
pub use self::consumer::Consumer;
pub use self::create::CreateStream;
pub use self::producer::{Producer, SendBatch, Sending};
use self::router::{StreamHandle, StreamRouter};
pub use self::super_producer::{RoutedConfirm, SuperProducer};
pub use self::token::Token;
pub(super) use self::token::TokenSource;
use super::machine::{Answer, ClientMachine, Command};
use super::{Config, Routing, StreamStatistics, Topology};
use crate::driver::{self, Connect, Io, Task};
use crate::{Error, ErrorKind, Operation, Result, Secret, StateChanges, Statistics};

/// A connection to a RabbitMQ cluster over the stream protocol. Clones share it.
///
/// It stays open while it, or any producer or consumer of it, exists. Dropping the last of them
/// starts the same drain as [`close`](Self::close), without waiting for it.
///
/// ```
/// # use tickmq_core::stream::{Client, Offset};
/// # async fn run(client: Client) -> tickmq_core::Result<()> {
/// client.create_stream("orders").await?;
///
/// let producer = client.producer("orders").await?;
/// producer.send("hello").await?;
/// producer.close().await?;
///
/// let mut consumer = client.consumer("orders").start(Offset::First).await?;
/// while let Some(delivery) = consumer.next().await {
///     println!("{:?}", delivery?.body());
/// }
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Client {
    handle: StreamHandle,
}

impl Connect for Config {
    type Client = Client;

    fn launch<I: Io>(mut self, io: I, seed: u64) -> Result<(Task, Operation<Client>)> {
        let (token_source, timeout) = (self.token_source.take(), self.request_timeout);
        let machine = ClientMachine::new(self, seed, io.clock()())?;
        let (router, connected) = StreamRouter::new();
        let (mut task, handle) = driver::launch(machine, router, io);
        if let Some(source) = token_source {
            task = source.run_beside(task, handle.weak(), timeout);
        }
        Ok((task, Operation::new(async move { connected.await.map(|_| Client { handle }) })))
    }
}

impl Client {
    /// Creates a stream. It is fine if the stream exists with the same options; with others the
    /// error's kind is [`Conflict`](ErrorKind::Conflict).
    pub fn create_stream(&self, name: impl Into<String>) -> CreateStream {
        CreateStream::new(self.clone(), name.into(), None)
    }

    /// Creates a super stream whose partitions are `name-0`, `name-1` and so on. It is fine if it
    /// exists with those; with others the error's kind is [`Conflict`](ErrorKind::Conflict).
    pub fn create_super_stream(&self, name: impl Into<String>, partitions: u16) -> CreateStream {
        self.create_super_stream_with_keys(name, (0..partitions).map(|key| key.to_string()))
    }

    /// Creates a super stream with a partition `name-key` for each binding key.
    pub fn create_super_stream_with_keys(
        &self,
        name: impl Into<String>,
        binding_keys: impl IntoIterator<Item: Into<String>>,
    ) -> CreateStream {
        let keys = binding_keys.into_iter().map(Into::into).collect();
        CreateStream::new(self.clone(), name.into(), Some(keys))
    }

    /// Deletes a stream. Its producers and consumers end with an error that says so.
    pub fn delete_stream(&self, name: impl Into<String>) -> Operation<()> {
        self.run(Command::DeleteStream { stream: name.into() })
    }

    /// Deletes a super stream and its partitions.
    pub fn delete_super_stream(&self, name: impl Into<String>) -> Operation<()> {
        self.run(Command::DeleteSuperStream { name: name.into() })
    }

    /// Opens a producer for a stream.
    pub fn producer(&self, stream: impl Into<String>) -> ProducerBuilder {
        ProducerBuilder::new(self.clone(), stream.into(), ())
    }

    /// Opens a producer for every partition of a super stream.
    pub fn super_producer(&self, super_stream: impl Into<String>) -> ProducerBuilder<Routing> {
        ProducerBuilder::new(self.clone(), super_stream.into(), Routing::default())
    }

    /// Opens a consumer of a stream.
    pub fn consumer(&self, stream: impl Into<String>) -> ConsumerBuilder {
        ConsumerBuilder::new(self.clone(), stream.into(), false)
    }

    /// Opens one consumer over every partition of a super stream.
    pub fn super_consumer(&self, super_stream: impl Into<String>) -> ConsumerBuilder {
        ConsumerBuilder::new(self.clone(), super_stream.into(), true)
    }

    /// The nodes that hold a stream.
    pub fn metadata(&self, stream: impl Into<String>) -> Operation<Topology> {
        self.run(Command::Metadata { stream: stream.into() })
    }

    /// A stream's first and last chunks.
    pub fn stream_statistics(&self, stream: impl Into<String>) -> Operation<StreamStatistics> {
        self.run(Command::Statistics { stream: stream.into() })
    }

    /// The partitions of a super stream, in order.
    pub fn partitions(&self, super_stream: impl Into<String>) -> Operation<Vec<String>> {
        self.run(Command::Partitions { super_stream: super_stream.into() })
    }

    /// The partitions of a super stream that are bound with `routing_key`.
    pub fn route(
        &self,
        super_stream: impl Into<String>,
        routing_key: impl Into<String>,
    ) -> Operation<Vec<String>> {
        self.run(Command::Route {
            super_stream: super_stream.into(),
            routing_key: routing_key.into(),
        })
    }

    /// Stores the last offset that the consumer `name` has processed, and reads it back to be sure.
    pub fn store_offset(
        &self,
        stream: impl Into<String>,
        name: impl Into<String>,
        offset: u64,
    ) -> Operation<()> {
        self.run(Command::StoreOffset { stream: stream.into(), name: name.into(), offset })
    }

    /// The offset stored for the consumer `name`.
    pub fn query_offset(
        &self,
        stream: impl Into<String>,
        name: impl Into<String>,
    ) -> Operation<Option<u64>> {
        self.run(Command::QueryOffset { stream: stream.into(), name: name.into() })
    }

    /// The highest publishing id stored for the producer `name`. The broker cannot tell 0 from none.
    pub fn last_publishing_id(
        &self,
        stream: impl Into<String>,
        name: impl Into<String>,
    ) -> Operation<Option<u64>> {
        self.run(Command::LastPublishingId { stream: stream.into(), name: name.into() })
    }

    /// Replaces the password or token, on open connections and for new ones. If the broker refuses
    /// it, the old one stays. For tokens that expire, see [`Config::token_source`].
    pub fn update_secret(&self, secret: impl Into<Secret>) -> Operation<()> {
        let secret = secret.into();
        router::operation(&self.handle, move |machine, now| {
            machine.update_secret(now, secret, None)
        })
    }

    /// The changes of state of the client, its producers and its consumers, from now on.
    pub fn state_changes(&self) -> StateChanges {
        self.handle.state_changes()
    }

    /// A snapshot of the client's counters. It asks nothing of the broker.
    pub fn statistics(&self) -> Statistics {
        self.handle.statistics()
    }

    /// Drains every producer, stores every consumer's offset, and disconnects.
    ///
    /// It fails if sends have failed that no confirm, flush or close has reported.
    pub fn close(&self) -> Operation<()> {
        self.handle.close()
    }

    fn run<T: FromAnswer>(&self, command: Command) -> Operation<T> {
        router::operation(&self.handle, move |machine, now| machine.command(now, command))
    }
}

/// The value inside the kind of [`Answer`] that a request is known to get.
trait FromAnswer: Sized + Send + 'static {
    fn from_answer(answer: Answer) -> Result<Self>;
}

macro_rules! from_answer {
    ($($type:ty: $pattern:pat => $value:expr,)*) => {$(
        impl FromAnswer for $type {
            fn from_answer(answer: Answer) -> Result<Self> {
                match answer {
                    $pattern => Ok($value),
                    _ => Err(Error::new(ErrorKind::Protocol, "the answer is of another kind")),
                }
            }
        }
    )*};
}

from_answer! {
    (): Answer::Done => (),
    Option<u64>: Answer::Number(number) => number,
    Vec<String>: Answer::Streams(streams) => streams,
    Topology: Answer::Topology(topology) => topology,
    StreamStatistics: Answer::Statistics(statistics) => statistics,
}
