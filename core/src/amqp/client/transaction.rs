//! Sends and acknowledgements that take effect together.

use std::sync::Arc;

use super::delivery::Channel;
use super::router::Asked;
use super::{Client, Delivery};
use crate::amqp::{Message, Target};
use crate::{Operation, Result};

/// A channel on which sends and settlements take effect only at [`commit`](Self::commit). It is
/// used again and again, and dropping it rolls back.
///
/// A commit is never repeated: if its connection is lost, its error's [`fate`](crate::Error::fate)
/// says whether it may have happened. Confirms are much faster, where they are enough.
///
/// ```no_run
/// # use tickmq_core::amqp::Client;
/// # async fn run(client: Client) -> tickmq_core::Result<()> {
/// let transaction = client.transaction().await?;
/// while let Some(order) = transaction.get("orders").await? {
///     transaction.send("invoices", order.body())?;
///     order.ack();
///     transaction.commit().await?;
/// }
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Transaction {
    channel: Arc<Channel>,
}

impl Client {
    /// Opens a channel for transactions.
    pub fn transaction(&self) -> Operation<Transaction> {
        let client = self.clone();
        Operation::new(async move {
            let (id, opened) =
                Asked::with(&client.handle, |core, now| core.machine.open_transaction(now))?;
            let transaction = Transaction::new(Channel::owned(client, id));
            opened.await.map(|_| transaction)
        })
    }
}

impl Transaction {
    pub(super) fn new(channel: Arc<Channel>) -> Self {
        Self { channel }
    }

    /// Adds a message to the next commit. It is persistent, unless it says otherwise.
    pub fn send<'a>(
        &self,
        target: impl Into<Target>,
        message: impl Into<Message<'a>>,
    ) -> Result<()> {
        let (id, target, message) = (self.channel.id(), target.into(), message.into());
        self.channel.client.handle.with(|core| core.machine.stage(id, &target, message))
    }

    /// As [`Client::get`], for a delivery whose settlement is part of the next commit.
    pub fn get(&self, queue: impl Into<String>) -> Operation<Option<Delivery>> {
        self.channel.client.get_within(queue.into(), Some(self.channel.clone()))
    }

    /// Makes the sends and settlements since the last commit or rollback take effect.
    ///
    /// An error of the kind [`Unroutable`](crate::ErrorKind::Unroutable) means that the commit
    /// happened, and that one of its messages matched no queue.
    pub fn commit(&self) -> Operation<()> {
        let channel = self.channel.clone();
        let id = channel.id();
        self.channel.client.ask(move |machine, now| machine.commit(now, id), |_| drop(channel))
    }

    /// Drops the sends since the last commit or rollback, and requeues the messages settled since.
    pub fn rollback(&self) -> Operation<()> {
        let channel = self.channel.clone();
        let id = channel.id();
        self.channel.client.ask(move |machine, now| machine.rollback(now, id), |_| drop(channel))
    }

    /// Rolls back, and closes the channel with any consumer on it.
    pub fn close(self) -> Operation<()> {
        let closed = self.channel.close();
        Operation::new(async move { closed.await.map(|()| drop(self)) })
    }
}
