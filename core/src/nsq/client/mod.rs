//! The handles that applications hold. They decide nothing.

mod consumer;
mod consumer_builder;
mod delivery;
mod producer;
mod router;

pub use self::consumer::{Consumer, ConsumerControl};
pub use self::consumer_builder::ConsumerBuilder;
pub use self::delivery::Delivery;
pub use self::producer::{Producer, ProducerBuilder, SendAtomic, SendBatch, Sending};
use self::router::NsqRouter;
use super::{ClientMachine, Config};
use crate::driver::{self, Connect, Io, Task};
use crate::handle::Handle;
use crate::{Operation, Result, StateChanges, Statistics};

/// A running NSQ client. Clones share it, and it closes when the last handle of any kind is gone.
///
/// ```
/// # async fn example(client: tickmq_core::nsq::Client) -> tickmq_core::Result<()> {
/// let producer = client.producer("events").await?;
/// producer.send("hello").await?.await?;
///
/// let mut consumer = client.consumer("events", "archive").await?;
/// while let Some(delivery) = consumer.next().await {
///     let delivery = delivery?;
///     println!("{:?}", delivery.body());
///     delivery.finish();
/// }
/// client.close().await
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Client {
    handle: Handle<NsqRouter>,
}

impl Client {
    /// A producer for `topic`, which nsqd creates with the first message.
    pub fn producer(&self, topic: impl Into<String>) -> ProducerBuilder {
        ProducerBuilder::new(self.handle.clone(), topic.into())
    }

    /// A consumer of `topic`. Each channel gets every message, and its consumers share them.
    pub fn consumer(
        &self,
        topic: impl Into<String>,
        channel: impl Into<String>,
    ) -> ConsumerBuilder {
        ConsumerBuilder::new(self.handle.clone(), topic.into(), channel.into())
    }

    /// The changes of state from now on.
    pub fn state_changes(&self) -> StateChanges {
        self.handle.state_changes()
    }

    /// The client's counters.
    pub fn statistics(&self) -> Statistics {
        self.handle.statistics()
    }

    /// Closes every producer and consumer, and reports the failed sends that nobody has seen.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the close goes on without this future.
    pub fn close(&self) -> Operation<()> {
        self.handle.close()
    }
}

impl Connect for Config {
    type Client = Client;

    fn launch<I: Io>(self, io: I, seed: u64) -> Result<(Task, Operation<Client>)> {
        let machine = ClientMachine::new(self, seed, io.clock()())?;
        let (router, connected) = NsqRouter::new();
        let (task, handle) = driver::launch(machine, router, io);
        Ok((task, Operation::new(async move { connected.await.map(|()| Client { handle }) })))
    }
}
