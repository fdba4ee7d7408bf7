//! Fetching jobs: once, or as a stream.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use futures_core::Stream;

use super::router::{self, DisqueHandle, DisqueRouter};
use super::{Client, Delivery, owned};
use crate::disque::{Fetch, FetchLimits, Source, Take};
use crate::handle::{Budget, Core, receiver_methods};
use crate::machine::ConsumerId;
use crate::setters::setters;
use crate::{Operation, Result};

/// A GETJOB, sent when awaited. It gives the jobs, or none if the time ran out.
///
/// If a job is above `max_frame_bytes`, the error is a [`BadJob`](crate::disque::BadJob), and the
/// other jobs go back to their queue.
///
/// # Cancel safety
///
/// Dropping the future loses no job. What it brings goes to the next fetch of the same queues, or
/// else back to its queue.
///
/// ```
/// # use std::time::Duration;
/// # async fn run(client: tickmq_core::disque::Client) -> tickmq_core::Result<()> {
/// let jobs = client.get_job(["urgent", "bulk"]).count(10).timeout(Duration::from_secs(5)).await?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "nothing is fetched unless this is awaited"]
pub struct GetJob {
    client: Client,
    source: Source,
    count: u32,
    timeout: Option<Duration>,
}

impl GetJob {
    pub(super) fn new(client: Client, queues: Vec<Bytes>) -> Self {
        let source = Source { queues, with_counters: false, route: client.route.clone() };
        Self { client, source, count: 1, timeout: None }
    }

    setters! {
        /// The most jobs to take, 1 by default. The node never waits to reach it.
        count(count: u32) => count = count;
        /// How long to wait for a job: for ever by default or with `None`, and not at all with zero.
        timeout(timeout: impl Into<Option<Duration>>) => timeout = timeout.into();
    }

    /// Takes only what the node has queued now. Other nodes may have more, and it asks them.
    pub fn no_hang(self) -> Self {
        self.timeout(Duration::ZERO)
    }

    /// Fetches each job's [`counters`](crate::disque::Job::counters) too.
    pub fn with_counters(mut self) -> Self {
        self.source.with_counters = true;
        self
    }
}

impl IntoFuture for GetJob {
    type Output = Result<Vec<Delivery>>;
    type IntoFuture = Operation<Vec<Delivery>>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { client, source, count, timeout } = self;
        Operation::new(async move {
            let fetcher = Fetcher::open(client, source, Fetch::Once { count, timeout })?;
            let take_all = |core: &mut Core<DisqueRouter>, waker: &Waker| {
                let mut jobs = Vec::new();
                loop {
                    match fetcher.take(core, waker) {
                        Take::Job(Ok(job)) => jobs.push(job),
                        Take::Job(Err(error)) | Take::End(Err(error)) => {
                            return Poll::Ready(Err(error));
                        }
                        Take::End(Ok(())) => return Poll::Ready(Ok(jobs)),
                        Take::Wait => return Poll::Pending,
                    }
                }
            };
            let jobs =
                poll_fn(|cx| fetcher.client.handle.with(|core| take_all(core, cx.waker()))).await?;
            Ok(jobs.into_iter().map(|job| Delivery::new(job, fetcher.client.clone())).collect())
        })
    }
}

/// The settings of a consumer, which is opened by awaiting this.
#[derive(Debug)]
#[must_use = "nothing is opened unless this is awaited"]
pub struct ConsumerBuilder {
    client: Client,
    source: Source,
    limits: FetchLimits,
}

impl ConsumerBuilder {
    pub(super) fn new(client: Client, queue: Bytes) -> Self {
        let source =
            Source { queues: vec![queue], with_counters: true, route: client.route.clone() };
        Self { client, source, limits: FetchLimits::default() }
    }

    /// Takes from this queue too. The node takes a job from each in turn, so with a
    /// [`prefetch`](Self::prefetch) of 1 the earlier queues have strict priority.
    pub fn and_queue(mut self, queue: impl AsRef<[u8]>) -> Self {
        self.source.queues.push(owned(queue));
        self
    }

    setters! {
        /// The most jobs to fetch ahead, 1,000 by default. Within that, a consumer fetches what it
        /// takes in a tenth of a second. With 1 it fetches only when asked.
        prefetch(jobs: usize) => limits.prefetch = jobs;
        /// Stops reading while this many bytes of jobs wait for the application. 8 MiB by default.
        max_unread_bytes(bytes: usize) => limits.max_unread_bytes = bytes;
        /// Ends the consumer after this many jobs, having fetched no more.
        total_jobs(jobs: u64) => limits.total_jobs = Some(jobs);
        /// Replaces all its bounds.
        limits(limits: FetchLimits) => limits = limits;
    }
}

impl IntoFuture for ConsumerBuilder {
    type Output = Result<Consumer>;
    type IntoFuture = Operation<Consumer>;

    fn into_future(self) -> Operation<Consumer> {
        Operation::new(async move {
            let fetcher = Fetcher::open(self.client, self.source, Fetch::Stream(self.limits))?;
            Ok(Consumer { fetcher, budget: Budget::default() })
        })
    }
}

/// A stream of jobs, which follows the client from node to node.
///
/// Closing or dropping it gives the jobs that it has fetched ahead back to their queue.
///
/// ```
/// # async fn run(client: tickmq_core::disque::Client) -> tickmq_core::Result<()> {
/// let mut consumer = client.consumer("mail").await?;
/// while let Some(job) = consumer.next().await {
///     let job = job?;
///     println!("{:?}", job.body());
///     job.ack()?;
/// }
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Consumer {
    fetcher: Fetcher,
    budget: Budget,
}

impl Consumer {
    receiver_methods!();

    /// Ends the consumer, and waits until its unread jobs are back and every acknowledgement so
    /// far is answered. A GETJOB under way is waited for too.
    ///
    /// # Cancel safety
    ///
    /// The close goes on without this future.
    pub fn close(self) -> Operation<()> {
        Operation::new(async move {
            let id = self.fetcher.id;
            router::flush(self.handle(), |machine, now| machine.close_fetcher(now, id)).await
        })
    }

    pub(super) fn handle(&self) -> &DisqueHandle {
        &self.fetcher.client.handle
    }
}

impl Stream for Consumer {
    type Item = Result<Delivery>;

    #[inline]
    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { fetcher, budget } = &mut *self;
        if !budget.spend() {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(match fetcher.client.handle.with(|core| fetcher.take(core, cx.waker())) {
            Take::Job(job) => Some(job.map(|job| Delivery::new(job, fetcher.client.clone()))),
            Take::End(end) => end.err().map(Err),
            Take::Wait => {
                budget.refill();
                return Poll::Pending;
            }
        })
    }
}

/// The handle's side of one of the machine's fetchers, which dropping it cancels.
#[derive(Debug)]
struct Fetcher {
    client: Arc<Client>,
    id: ConsumerId,
}

impl Fetcher {
    fn open(client: Client, source: Source, fetch: Fetch) -> Result<Self> {
        let id = client.handle.with_now(|core, now| core.machine.fetch(now, source, fetch))?;
        Ok(Self { client: Arc::new(client), id })
    }

    #[inline]
    fn take(&self, core: &mut Core<DisqueRouter>, waker: &Waker) -> Take {
        let taken = core.machine.take(self.id);
        if matches!(taken, Take::Wait) {
            core.router.readers.insert(self.id, waker.clone());
        }
        taken
    }
}

impl Drop for Fetcher {
    fn drop(&mut self) {
        let _waker_outlives_the_lock = self.client.handle.with_now(|core, now| {
            core.machine.cancel_fetcher(now, self.id);
            core.router.readers.remove(&self.id)
        });
    }
}
