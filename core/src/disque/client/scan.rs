//! QSCAN and JSCAN, by cursor or as a stream.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::vec;

use bytes::Bytes;
use futures_core::Stream;

use super::{Client, owned};
use crate::disque::wire::{Command, JobFilter, Page, QueueFilter, Reply, ScanOptions};
use crate::disque::{JobId, JobInfo, JobState, Route};
use crate::handle::Next;
use crate::{Endpoint, Operation, Result};

/// A walk over one node's queues or jobs: a `Stream`, or [`page`](Self::page) by page.
///
/// It stays on the node where it began, whichever is in use. An item may come more than once.
///
/// ```
/// # use tickmq_core::disque::{Client, JobState};
/// # async fn run(client: Client) -> tickmq_core::Result<()> {
/// let mut jobs = client.scan_jobs().queue("mail").state(JobState::Queued).details();
/// while let Some(job) = jobs.next().await {
///     println!("{:?}", job?.nacks);
/// }
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "nothing is scanned unless this is polled"]
pub struct Scan<T> {
    client: Client,
    command: Command,
    items: vec::IntoIter<T>,
    next: Option<Cursor>,
    fetching: Option<Operation<ScanPage<T>>>,
}

/// A place in a [`Scan`], which means something only on its own node.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Cursor {
    /// The node's own number for it.
    pub position: u64,
    /// The node, or `None` for the one in use.
    pub node: Option<Endpoint>,
}

impl Cursor {
    /// The beginning.
    pub const START: Self = Self { position: 0, node: None };
}

/// One step of a [`Scan`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ScanPage<T> {
    /// What it found, which may be nothing even before the end.
    pub items: Vec<T>,
    /// Where to go on, or `None` at the end.
    pub next: Option<Cursor>,
}

impl<T: Reply + Send + Unpin + 'static> Scan<T> {
    pub(super) fn new(client: Client, command: Command) -> Self {
        Self {
            client,
            command,
            items: Vec::new().into_iter(),
            next: Some(Cursor::START),
            fetching: None,
        }
    }

    /// About how many entries the node looks at in each step, 100 by default.
    pub fn count(mut self, count: u32) -> Self {
        scan_options(&mut self.command).count = Some(count);
        self
    }

    /// Looks at everything in one step, which stalls the node meanwhile.
    pub fn busy_loop(mut self) -> Self {
        scan_options(&mut self.command).busy_loop = true;
        self
    }

    /// One step from `cursor`. It does not move the stream.
    pub fn page(&self, cursor: Cursor) -> Operation<ScanPage<T>> {
        let (client, mut command) = (self.client.clone(), self.command.clone());
        scan_options(&mut command).cursor = cursor.position;
        Operation::new(async move {
            let route = cursor.node.map_or_else(|| client.route.clone(), Route::Only);
            let (node, Page { cursor: position, items }) = client.ask(&route, command).await?;
            Ok(ScanPage {
                items,
                next: (position != 0).then_some(Cursor { position, node: Some(node) }),
            })
        })
    }

    /// The next item, or `None` at the end or after an error. Cancel-safe.
    #[allow(clippy::should_implement_trait, reason = "the asynchronous counterpart")]
    pub fn next(&mut self) -> Next<'_, Self> {
        Next::new(self)
    }
}

impl Scan<Bytes> {
    /// Only queues with at least this many jobs.
    pub fn min_len(self, jobs: u64) -> Self {
        self.filtered(|filter| filter.min_len = Some(jobs))
    }

    /// Only queues with at most this many jobs.
    pub fn max_len(self, jobs: u64) -> Self {
        self.filtered(|filter| filter.max_len = Some(jobs))
    }

    /// Only queues that get at least this many jobs a second from other nodes.
    pub fn import_rate(self, jobs: u64) -> Self {
        self.filtered(|filter| filter.import_rate = Some(jobs))
    }

    fn filtered(mut self, change: impl FnOnce(&mut QueueFilter)) -> Self {
        if let Command::QueueScan(_, filter) = &mut self.command {
            change(filter);
        }
        self
    }
}

impl Scan<JobId> {
    /// Only jobs of this queue.
    pub fn queue(self, queue: impl AsRef<[u8]>) -> Self {
        self.filtered(|filter| filter.queue = Some(owned(queue)))
    }

    /// Only jobs in this state, or in another that is given.
    pub fn state(self, state: JobState) -> Self {
        self.filtered(|filter| filter.states.push(state))
    }

    /// Gives what SHOW would for each job, and not just its id.
    pub fn details(self) -> Scan<JobInfo> {
        let Self { client, command, .. } = self.filtered(|filter| filter.with_details = true);
        Scan::new(client, command)
    }

    fn filtered(mut self, change: impl FnOnce(&mut JobFilter)) -> Self {
        if let Command::JobScan(_, filter) = &mut self.command {
            change(filter);
        }
        self
    }
}

impl<T: Reply + Send + Unpin + 'static> Stream for Scan<T> {
    type Item = Result<T>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        loop {
            if let Some(item) = self.items.next() {
                return Poll::Ready(Some(Ok(item)));
            }
            if let Some(cursor) = self.next.take() {
                self.fetching = Some(self.page(cursor));
            }
            let Some(fetching) = &mut self.fetching else { return Poll::Ready(None) };
            let page = ready!(Pin::new(fetching).poll(cx));
            self.fetching = None;
            let ScanPage { items, next } = page?;
            (self.items, self.next) = (items.into_iter(), next);
        }
    }
}

fn scan_options(command: &mut Command) -> &mut ScanOptions {
    match command {
        Command::QueueScan(options, _) | Command::JobScan(options, _) => options,
        _ => unreachable!("a scan is made of QSCAN or JSCAN"),
    }
}
