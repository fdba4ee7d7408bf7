//! A queue of the application's own type.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_core::Stream;

use super::router::DisqueHandle;
use super::{AddJob, Client, Consumer, Delivery, Json, Marshaler};
use crate::disque::{AddOptions, BadJob, FetchLimits, Job};
use crate::handle::receiver_methods;
use crate::setters::setters;
use crate::{Error, Operation, Result};

/// A queue whose jobs are values of `T`, written and read by `M`.
///
/// Nothing is settled automatically. A body that does not unmarshal is one error, of the kind
/// [`BadMessage`](crate::ErrorKind::BadMessage), whose [`detail`](Error::detail) is a [`BadJob`].
///
/// ```
/// # async fn run(client: tickmq_core::disque::Client) -> tickmq_core::Result<()> {
/// let sums = client.queue::<Vec<u32>>("sums");
/// sums.push(&vec![1, 2, 3]).await?;
///
/// if let Some(job) = sums.pull(std::time::Duration::from_secs(5)).await? {
///     println!("{}", job.value.iter().sum::<u32>());
///     sums.processed(&job).await?;
/// }
/// # Ok(()) }
/// ```
pub struct Queue<T, M = Json> {
    client: Client,
    name: Bytes,
    options: AddOptions,
    marshaler: Arc<M>,
    job: PhantomData<fn(T) -> T>,
}

/// A job from a [`Queue`]. It also has the methods of its [`Delivery`]: the id, counters and more.
#[derive(Debug, Clone)]
pub struct Pulled<T> {
    /// What was pushed.
    pub value: T,
    /// The job as it was fetched.
    pub delivery: Delivery,
}

impl<T> Deref for Pulled<T> {
    type Target = Delivery;

    fn deref(&self) -> &Delivery {
        &self.delivery
    }
}

impl<T> Queue<T> {
    pub(super) fn new(client: Client, name: Bytes) -> Self {
        Self {
            client,
            name,
            options: AddOptions::default(),
            marshaler: Arc::new(Json),
            job: PhantomData,
        }
    }
}

impl<T, M> Queue<T, M> {
    /// The same queue in another format, such as [`Raw`](super::Raw).
    pub fn marshaler<N: Marshaler<T>>(self, marshaler: N) -> Queue<T, N> {
        let Self { client, name, options, job, .. } = self;
        Queue { client, name, options, marshaler: Arc::new(marshaler), job }
    }

    setters! {
        /// The options that every push starts from.
        options(options: AddOptions) => options = options;
    }

    /// The queue's name.
    pub fn name(&self) -> &[u8] {
        &self.name
    }

    /// Restarts the job's retry timer, and gives the time that it now has.
    pub fn processing(&self, job: &Job) -> Operation<Duration> {
        self.client.working(job.id())
    }

    /// Marks the job as done, and waits for the node's reply. [`Delivery::ack`] does not wait.
    pub fn processed(&self, job: &Job) -> Operation<()> {
        without_count(self.client.ack_job([job.id()]))
    }

    /// Queues the job again at once, which counts in its [`nacks`](Job::nacks).
    pub fn failed(&self, job: &Job) -> Operation<()> {
        without_count(self.client.nack([job.id()]))
    }
}

impl<T: 'static, M: Marshaler<T>> Queue<T, M> {
    /// Adds a job. The result takes options, and gives the job's id when awaited.
    pub fn push(&self, job: &T) -> AddJob {
        let unwritable = |why| Error::invalid(format!("the job cannot be marshaled: {why}"));
        let body = self.marshaler.marshal(job).map(Bytes::from).map_err(unwritable);
        AddJob::new(self.client.clone(), self.name.clone(), body).options(self.options)
    }

    /// Adds a job that is queued at `time`, with its TTL raised to match. See [`AddJob::at`].
    pub fn schedule(&self, job: &T, time: SystemTime) -> AddJob {
        self.push(job).at(time)
    }

    /// The next job, or `None` if `timeout` passes first. Without one it waits for ever.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses no job.
    pub fn pull(&self, timeout: impl Into<Option<Duration>>) -> Operation<Option<Pulled<T>>> {
        let fetch = self.client.get_job([&self.name]).with_counters().timeout(timeout);
        let marshaler = self.marshaler.clone();
        Operation::new(async move {
            fetch.await?.pop().map(|job| unmarshal(&*marshaler, job)).transpose()
        })
    }

    /// Opens a stream of jobs, which fetches ahead as a [`Consumer`] does.
    pub fn jobs(&self) -> Operation<Jobs<T, M>> {
        self.jobs_within(FetchLimits::default())
    }

    /// As [`jobs`](Self::jobs), with other bounds on fetching ahead.
    pub fn jobs_within(&self, limits: FetchLimits) -> Operation<Jobs<T, M>> {
        let (consumer, queue) = (self.client.consumer(&self.name).limits(limits), self.clone());
        Operation::new(async move { Ok(Jobs { consumer: consumer.await?, queue }) })
    }
}

impl<T, M> Clone for Queue<T, M> {
    fn clone(&self) -> Self {
        let (client, name, marshaler) =
            (self.client.clone(), self.name.clone(), self.marshaler.clone());
        Self { client, name, marshaler, ..*self }
    }
}

impl<T, M> fmt::Debug for Queue<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Queue").field(&self.name).finish()
    }
}

/// The jobs of a [`Queue`], as a stream.
#[derive(Debug)]
pub struct Jobs<T, M = Json> {
    consumer: Consumer,
    queue: Queue<T, M>,
}

impl<T, M: Marshaler<T>> Jobs<T, M> {
    receiver_methods!();

    /// See [`Consumer::close`].
    pub fn close(self) -> Operation<()> {
        self.consumer.close()
    }

    fn handle(&self) -> &DisqueHandle {
        self.consumer.handle()
    }
}

impl<T, M: Marshaler<T>> Stream for Jobs<T, M> {
    type Item = Result<Pulled<T>>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let polled = Pin::new(&mut self.consumer).poll_next(cx);
        polled.map(|next| next.map(|job| unmarshal(&*self.queue.marshaler, job?)))
    }
}

fn unmarshal<T>(marshaler: &impl Marshaler<T>, delivery: Delivery) -> Result<Pulled<T>> {
    match marshaler.unmarshal(delivery.body()) {
        Ok(value) => Ok(Pulled { value, delivery }),
        Err(cause) => Err(BadJob { job: Job::detach(&delivery), cause }.into()),
    }
}

fn without_count(counted: Operation<u64>) -> Operation<()> {
    Operation::new(async move { counted.await.map(|_| ()) })
}
