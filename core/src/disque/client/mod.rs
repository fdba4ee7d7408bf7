//! The handles that applications hold. They make no protocol decision.

mod add;
mod commands;
mod consumer;
mod delivery;
mod marshal;
mod producer;
mod queue;
mod router;
mod scan;

use bytes::Bytes;

pub use self::add::AddJob;
pub use self::consumer::{Consumer, ConsumerBuilder, GetJob};
pub use self::delivery::Delivery;
pub use self::marshal::{Json, MarshalError, Marshaler, Raw};
pub use self::producer::{Producer, ProducerBuilder, SendBatch, Sending};
pub use self::queue::{Jobs, Pulled, Queue};
use self::router::{DisqueHandle, DisqueRouter};
pub use self::scan::{Cursor, Scan, ScanPage};
use super::{ClientMachine, Config, NodeStatus, Route, Strategy};
use crate::driver::{self, Connect, Io, Task};
use crate::{Endpoint, Error, Operation, Result, StateChanges, Statistics};

/// A client of a Disque cluster. Clones share it.
///
/// It stays open while it, or any queue, producer, consumer or delivery of it, exists. Dropping
/// the last of them starts the same drain as [`close`](Self::close), without waiting for it.
///
/// Commands are pipelined: those of many tasks, or of one that awaits several together, share
/// round trips.
///
/// ```
/// # use tickmq_core::disque::Client;
/// # async fn run(client: Client) -> tickmq_core::Result<()> {
/// let id = client.add_job("mail", "hello").await?;
///
/// for job in client.get_job(["mail"]).await? {
///     assert_eq!((job.id(), job.body()), (id, &b"hello"[..]));
///     client.ack_job([job.id()]).await?;
/// }
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Client {
    handle: DisqueHandle,
    route: Route,
}

impl Connect for Config {
    type Client = Client;

    fn launch<I: Io>(self, io: I, seed: u64) -> Result<(Task, Operation<Client>)> {
        let (strategy, room_timeout) = (self.strategy.clone(), self.request_timeout);
        let machine = ClientMachine::new(self, seed, io.clock()())?;
        let (router, connected) = DisqueRouter::new(room_timeout);
        let (mut task, handle) = driver::launch(machine, router, io);
        if let Strategy::Custom(chooser) = strategy {
            task = router::with_chooser(task, handle.weak(), chooser);
        }
        let client = Client { handle, route: Route::Current };
        Ok((task, Operation::new(async move { connected.await.map(|()| client) })))
    }
}

impl Client {
    /// A queue of the application's own type, written as JSON unless given another
    /// [`marshaler`](Queue::marshaler).
    pub fn queue<T>(&self, name: impl AsRef<[u8]>) -> Queue<T> {
        Queue::new(self.clone(), owned(name))
    }

    /// Opens a producer: the fastest way to add many jobs, where their ids are not needed.
    pub fn producer(&self, queue: impl AsRef<[u8]>) -> ProducerBuilder {
        ProducerBuilder::new(self.clone(), owned(queue))
    }

    /// Opens a consumer: a stream of a queue's jobs, with their counters.
    pub fn consumer(&self, queue: impl AsRef<[u8]>) -> ConsumerBuilder {
        ConsumerBuilder::new(self.clone(), owned(queue))
    }

    /// Every known node, with its health, latency and job counts. It asks nothing of the cluster.
    pub fn nodes(&self) -> Vec<NodeStatus> {
        self.handle.with(|core| core.machine.nodes())
    }

    /// Makes an eligible node the one in use, until the strategy chooses another.
    pub fn switch_to(&self, node: &Endpoint) -> Result<()> {
        self.handle.with_now(|core, now| core.machine.switch_to(now, node))
    }

    /// The same client, sending all it is asked to one of its [`nodes`](Self::nodes) alone. Most
    /// of what Disque reports is one node's view.
    pub fn on_node(&self, node: &Endpoint) -> Result<Self> {
        if !self.handle.with(|core| core.machine.knows(node)) {
            return Err(Error::invalid("the client knows no node at this address").at(node));
        }
        Ok(Self { handle: self.handle.clone(), route: Route::Only(node.clone()) })
    }

    /// Waits until every [`Delivery::ack`] and [`Delivery::nack`] so far has been answered, and
    /// reports the first that failed since the last report.
    ///
    /// # Cancel safety
    ///
    /// The acknowledgements go on. A failure that a dropped flush was to report is not told again.
    pub fn flush_acks(&self) -> Operation<()> {
        let handle = self.handle.clone();
        Operation::new(async move { router::flush(&handle, ClientMachine::flush).await })
    }

    /// The changes of state of the client, its producers and its consumers, from now on.
    pub fn state_changes(&self) -> StateChanges {
        self.handle.state_changes()
    }

    /// A snapshot of the client's counters. It asks nothing of the cluster.
    pub fn statistics(&self) -> Statistics {
        self.handle.statistics()
    }

    /// Drains every producer, gives unread jobs back, sends every acknowledgement, and
    /// disconnects. A GETJOB under way is waited for: see [`Config::fetch_interval`].
    ///
    /// It fails if sends or acknowledgements have failed that nothing has reported yet.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the close goes on without this future.
    pub fn close(&self) -> Operation<()> {
        let (closed, flushed) = (self.handle.close(), self.flush_acks());
        Operation::new(async move { closed.await.and(flushed.await) })
    }
}

fn owned(bytes: impl AsRef<[u8]>) -> Bytes {
    Bytes::copy_from_slice(bytes.as_ref())
}
