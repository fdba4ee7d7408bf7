//! The consumer's handle.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll, ready};

use futures_core::Stream;

use super::router::{self, StreamHandle};
use crate::handle::receiver_methods;
use crate::machine::ConsumerId;
use crate::stream::machine::Item;
use crate::stream::{Chunk, ConsumerOptions, ConsumerUpdate, Delivery, Resume};
use crate::{Error, Operation, Result};

/// A consumer that never has to wait yields after this much, so that a driver on its thread runs.
const YIELD_AFTER_BYTES: usize = 1 << 20;
/// What a chunk counts towards that besides its size.
const CHUNK_COST_BYTES: usize = 512;

type Answering = Pin<Box<dyn Future<Output = Resume> + Send>>;
pub(super) type UpdateHandler = Box<dyn FnMut(ConsumerUpdate) -> Answering + Send>;

/// Receives from a stream, or from all partitions of a super stream. It is a `Stream` too.
///
/// Dropping it starts the same close as [`close`](Self::close), without waiting.
///
/// ```
/// # use tickmq_core::stream::{Client, Offset};
/// # async fn run(client: Client) -> tickmq_core::Result<()> {
/// let mut consumer = client.consumer("orders").name("billing").start(Offset::First).await?;
/// while let Some(delivery) = consumer.next().await {
///     let delivery = delivery?;
///     println!("{} has {} bytes", delivery.offset(), delivery.body().len());
///     delivery.done();
/// }
/// # Ok(()) }
/// ```
pub struct Consumer {
    current: Option<Chunk>,
    handle: StreamHandle,
    /// One for each partition. Those that have ended are behind the first `live`.
    ids: Vec<ConsumerId>,
    live: usize,
    turn: usize,
    bytes_since_yield: usize,
    /// The mutex only makes the consumer `Sync`; it is never contended.
    updates: Mutex<Updates>,
}

struct Updates {
    handler: Option<UpdateHandler>,
    /// Kept here, so that dropping a `next` does not drop it.
    answering: Option<(ConsumerId, ConsumerUpdate, Answering)>,
}

impl Consumer {
    pub(super) async fn open(
        handle: StreamHandle,
        streams: &[String],
        options: &ConsumerOptions,
        handler: Option<UpdateHandler>,
    ) -> Result<Self> {
        let (ids, replies): (Vec<_>, Vec<_>) = handle.with_now(|core, now| {
            let opening = core.machine.open_consumers(now, streams, options)?.into_iter();
            Ok::<_, Error>(
                opening.map(|(id, request)| (id, core.router.replies.expect(request))).unzip(),
            )
        })?;
        // Made before the wait, so that giving up closes the consumer.
        let updates = Mutex::new(Updates { handler, answering: None });
        let consumer = Self {
            current: None,
            handle,
            live: ids.len(),
            ids,
            turn: 0,
            bytes_since_yield: 0,
            updates,
        };
        for opened in replies {
            opened.await?;
        }
        Ok(consumer)
    }

    receiver_methods!();

    /// The next chunk, to iterate over, or the rest of one that `next` has begun. Cancel-safe.
    pub async fn next_chunk(&mut self) -> Option<Result<Chunk>> {
        match self.current.take().filter(|chunk| !chunk.offsets().is_empty()) {
            Some(rest) => Some(Ok(rest)),
            None => poll_fn(|cx| self.poll_chunk(cx)).await,
        }
    }

    /// Lets the broker send this many more chunks of each partition, under
    /// [`CreditPolicy::Manual`](crate::stream::CreditPolicy::Manual).
    pub fn grant_credit(&self, chunks: u32) {
        self.handle
            .with(|core| self.ids.iter().for_each(|&id| core.machine.grant_credit(id, chunks)));
    }

    /// How many chunks it aims to have under way; for a super stream, the most of any partition.
    pub fn credit_target(&self) -> u16 {
        let most = self
            .handle
            .with(|core| self.ids.iter().filter_map(|&id| core.machine.credit_target(id)).max());
        most.unwrap_or(0)
    }

    /// Whether it is subscribed and, in a group, is the active member for at least one partition.
    pub fn is_active(&self) -> bool {
        self.handle.with(|core| self.ids.iter().any(|&id| core.machine.is_active(id)))
    }

    /// Stores the offset of a named consumer, then unsubscribes. Messages not yet taken are dropped.
    pub fn close(self) -> Operation<()> {
        let close = |&id| {
            router::operation(&self.handle, move |machine, now| Ok(machine.close_consumer(now, id)))
        };
        let closed = Operation::all(self.ids.iter().map(close).collect());
        Operation::new(async move {
            let _open_until_then = self;
            closed.await
        })
    }

    fn handle(&self) -> &StreamHandle {
        &self.handle
    }

    #[inline(never)]
    fn poll_from_next_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Delivery>>> {
        loop {
            // Dropped first, so that the read buffer is free by the time the driver needs one.
            self.current = None;
            let Some(chunk) = ready!(self.poll_chunk(cx)).transpose()? else {
                return Poll::Ready(None);
            };
            if let Some(delivery) = self.current.insert(chunk).next() {
                return Poll::Ready(Some(delivery));
            }
        }
    }

    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Chunk>>> {
        if self.bytes_since_yield > YIELD_AFTER_BYTES {
            self.bytes_since_yield = 0;
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        while self.live > 0 {
            ready!(self.poll_answer(cx));
            let (id, item) = ready!(self.poll_item(cx));
            match item {
                Item::Chunk(chunk) => return Poll::Ready(Some(self.verified(id, chunk))),
                Item::Update(update) => {
                    let updates = self.updates.get_mut().unwrap_or_else(PoisonError::into_inner);
                    let answer = updates.handler.as_mut().map(|handler| handler(update.clone()));
                    updates.answering = answer.map(|answer| (id, update, answer));
                }
                Item::Ended(cause) => {
                    self.live -= 1;
                    self.ids.swap(self.turn, self.live);
                    if let Some(cause) = cause {
                        return Poll::Ready(Some(Err(cause)));
                    }
                }
            }
        }
        Poll::Ready(None)
    }

    /// Takes from the partitions in turn, and leaves `turn` at the one that had something.
    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<(ConsumerId, Item)> {
        self.handle.with_now(|core, now| {
            for _ in 0..self.live {
                self.turn = (self.turn + 1) % self.live;
                let id = self.ids[self.turn];
                if let Some(item) = core.machine.next_item(now, id) {
                    return Poll::Ready((id, item));
                }
                core.router.readers.insert(id, Some(cx.waker().clone()));
            }
            self.bytes_since_yield = 0;
            Poll::Pending
        })
    }

    fn poll_answer(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let updates = self.updates.get_mut().unwrap_or_else(PoisonError::into_inner);
        if let Some((id, update, answer)) = &mut updates.answering {
            let resume = ready!(answer.as_mut().poll(cx));
            self.handle.with_now(|core, now| core.machine.answer_update(now, *id, update, resume));
            updates.answering = None;
        }
        Poll::Ready(())
    }

    fn verified(&mut self, id: ConsumerId, mut chunk: Chunk) -> Result<Chunk> {
        self.bytes_since_yield += chunk.stored_bytes() + CHUNK_COST_BYTES;
        if let Err(error) = chunk.verify()
            && self
                .handle
                .with_now(|core, now| core.machine.fetch_again(now, id, &chunk, error.clone()))
        {
            return Err(error.context("fetching again"));
        }
        Ok(chunk)
    }
}

impl Stream for Consumer {
    type Item = Result<Delivery>;

    #[inline]
    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        match self.current.as_mut().and_then(Chunk::next) {
            Some(delivery) => Poll::Ready(Some(delivery)),
            None => self.poll_from_next_chunk(cx).map_ok(Delivery::in_registers),
        }
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.handle.with_now(|core, now| {
            for id in &self.ids {
                core.router.readers.remove(id);
                core.machine.close_consumer(now, *id);
            }
        });
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer").field("partitions", &self.ids.len()).finish_non_exhaustive()
    }
}
