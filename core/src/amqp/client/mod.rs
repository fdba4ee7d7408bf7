//! The handles that applications hold. They make no protocol decision.

mod consumer;
mod declare;
mod delivery;
mod producer;
mod requester;
mod router;
mod transaction;

use std::sync::Arc;

pub use self::consumer::{Consumer, ConsumerBuilder};
pub use self::declare::{BindingChange, ExchangeDeletion, QueueDeletion};
use self::delivery::Channel;
pub use self::delivery::Delivery;
pub use self::producer::{Producer, ProducerBuilder, SendBatch, Sending};
pub use self::requester::{Requester, RequesterOptions};
use self::router::{Asked, Handle, Router};
pub use self::transaction::Transaction;
use super::{Answer, ClientMachine, Config, ConsumerOptions, ProducerOptions, Target};
use crate::driver::{self, Connect, Io, Task};
use crate::machine::{ConsumerId, RequestId};
use crate::time::Time;
use crate::{Operation, Result, Secret, StateChanges, Statistics};

/// A client of one virtual host. Clones share its connections.
///
/// It has one connection for declarations and consumers, and opens another when it first
/// publishes, because a broker under an alarm stops reading from publishers. Once the client and
/// every handle made from it are dropped, it drains and closes in the background.
///
/// ```no_run
/// # use tickmq_core::amqp::{Client, ExchangeKind, Target};
/// # async fn run(client: Client) -> tickmq_core::Result<()> {
/// client.declare_exchange("logs", ExchangeKind::Topic).await?;
/// client.declare_queue("errors").quorum().await?;
/// client.bind_queue("errors", "logs").routing_key("*.error").await?;
/// let producer = client.producer(Target::exchange("logs").routing_key("disk.error")).await?;
/// producer.send("sda is full").await?;
/// client.close().await
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Client {
    handle: Handle,
}

/// The settings of something to open, declare or delete. Await it to go ahead.
///
/// # Cancel safety
///
/// As for [`Operation`].
#[derive(Debug, Clone)]
#[must_use = "builders do nothing unless awaited"]
pub struct Builder<T> {
    client: Client,
    settings: T,
}

impl<T> Builder<T> {
    fn set(mut self, change: impl FnOnce(&mut T)) -> Self {
        change(&mut self.settings);
        self
    }
}

impl Connect for Config {
    type Client = Client;

    fn launch<I: Io>(self, io: I, seed: u64) -> Result<(Task, Operation<Client>)> {
        let machine = ClientMachine::new(self, seed, io.clock()())?;
        let mut router = Router::default();
        let connected = router.replies.expect(machine.connecting());
        let (task, handle) = driver::launch(machine, router, io);
        Ok((task, Operation::new(async move { connected.await.map(|_| Client { handle }) })))
    }
}

impl Client {
    /// Opens a producer: for a queue, given its name, or for any other [`Target`].
    pub fn producer(&self, target: impl Into<Target>) -> ProducerBuilder {
        self.build(ProducerOptions::new(target))
    }

    /// Starts to consume `queue`.
    pub fn consumer(&self, queue: impl Into<String>) -> ConsumerBuilder {
        self.build(ConsumerOptions::new(queue))
    }

    /// Takes the next message of `queue`, if it has one. A consumer is far faster than a loop of
    /// these.
    ///
    /// # Cancel safety
    ///
    /// A message that arrives for a dropped or timed-out call goes back to its queue.
    pub fn get(&self, queue: impl Into<String>) -> Operation<Option<Delivery>> {
        self.get_within(queue.into(), None)
    }

    /// Replaces the password or OAuth 2 token, on the open connections and for those to come.
    pub fn update_secret(&self, secret: impl Into<Secret>) -> Operation<()> {
        let secret = secret.into();
        self.ask(move |machine, now| machine.update_secret(now, secret), drop)
    }

    /// The changes of state from now on: losses, repairs, alarms, and renamed or lost resources.
    pub fn state_changes(&self) -> StateChanges {
        self.handle.state_changes()
    }

    /// The client's counters.
    pub fn statistics(&self) -> Statistics {
        self.handle.statistics()
    }

    /// Waits for the outcome of every send, sends the acknowledgements made so far, and
    /// disconnects. It fails if any send has failed unseen.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the close goes on.
    pub fn close(&self) -> Operation<()> {
        self.handle.close()
    }

    fn build<T>(&self, settings: T) -> Builder<T> {
        Builder { client: self.clone(), settings }
    }

    /// Gives the machine a command, and has `read` make the result of its answer.
    fn ask<T>(
        &self,
        command: impl FnOnce(&mut ClientMachine, Time) -> Result<RequestId> + Send + 'static,
        read: impl FnOnce(Answer) -> T + Send + 'static,
    ) -> Operation<T> {
        let handle = self.handle.clone();
        Operation::new(async move { Asked::new(&handle, command)?.await.map(read) })
    }

    fn get_within(
        &self,
        queue: String,
        within: Option<Arc<Channel>>,
    ) -> Operation<Option<Delivery>> {
        let (client, id): (_, Option<ConsumerId>) = (self.clone(), within.as_ref().map(|c| c.id()));
        self.ask(
            move |machine, now| machine.get(now, &queue, id),
            move |answer| {
                let Answer::Got { message, receipt } = answer else { return None };
                let channel = within.unwrap_or_else(|| Channel::borrowed(client, receipt.consumer));
                Some(Delivery::new(message, channel, receipt.generation, receipt.tag))
            },
        )
    }
}
