//! The futures of `send` and `send_batch`, the same for every protocol.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::room::RoomWait;
use super::{Confirm, Confirms, Router, Sender};
use crate::Result;
use crate::machine::ProducerId;
use crate::window::Ticket;

/// Something that one protocol's producer sends.
pub trait Outgoing: Unpin {
    /// The protocol.
    type Router: Router;

    /// Runs any code of the application's, before the lock is taken. It may be called again.
    #[inline]
    fn prepare(&mut self) {}

    /// The size of its payload.
    fn body_len(&self) -> usize;

    /// Hands it to the machine. It gives `None`, and stays as it was, while there is no room.
    fn publish(
        &mut self,
        machine: &mut <Self::Router as Router>::Machine,
        producer: ProducerId,
    ) -> Result<Option<Ticket>>;
}

/// One send, which waits for room and gives its [`Confirm`].
#[derive(Debug)]
#[must_use = "nothing is sent unless this is awaited"]
pub struct Sending<'a, M: Outgoing> {
    sender: &'a Sender<M::Router>,
    pub(crate) message: M,
    wait: RoomWait<M::Router>,
}

impl<'a, M: Outgoing> Sending<'a, M> {
    /// Sends `message` when awaited.
    #[inline]
    pub fn new(sender: &'a Sender<M::Router>, message: M) -> Self {
        Self { sender, message, wait: RoomWait::NEW }
    }
}

impl<M: Outgoing> Future for Sending<'_, M> {
    type Output = Result<Confirm>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Confirm>> {
        let Self { sender, message, wait } = &mut *self;
        message.prepare();
        wait.poll(cx, sender, message.body_len(), |machine, ledger| {
            Ok(message.publish(machine, sender.id())?.map(|ticket| ledger.issue(ticket)))
        })
    }
}

/// Several sends, in order, which wait for room and give their [`Confirms`].
#[derive(Debug)]
#[must_use = "nothing is sent unless this is awaited"]
pub struct SendBatch<'a, M: Outgoing> {
    sender: &'a Sender<M::Router>,
    messages: Vec<M>,
    confirms: Vec<Confirm>,
    wait: RoomWait<M::Router>,
}

impl<'a, M: Outgoing> SendBatch<'a, M> {
    /// Sends `messages` when awaited.
    pub fn new(sender: &'a Sender<M::Router>, messages: impl IntoIterator<Item: Into<M>>) -> Self {
        let mut messages: Vec<M> = messages.into_iter().map(Into::into).collect();
        messages.iter_mut().for_each(M::prepare);
        Self { sender, confirms: Vec::with_capacity(messages.len()), messages, wait: RoomWait::NEW }
    }

    /// Sends the next few messages under one lock. One that is refused fails alone, in its confirm.
    fn poll_some(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        // These keep the driver from waiting long for the lock.
        const SENDS_PER_LOCK: usize = 256;
        const BYTES_PER_LOCK: usize = 256 << 10;

        let Self { sender, messages, confirms, wait } = self;
        let (sent, mut count, mut bytes) = (confirms.len(), 0, 0);
        while sent + count < messages.len() && count < SENDS_PER_LOCK && bytes < BYTES_PER_LOCK {
            bytes += messages[sent + count].body_len();
            count += 1;
        }
        wait.poll(cx, sender, bytes, |machine, ledger| {
            for message in &mut messages[sent..sent + count] {
                confirms.push(match message.publish(machine, sender.id()) {
                    Ok(Some(ticket)) => ledger.issue(ticket),
                    Ok(None) => break,
                    Err(error) => ledger.refuse(sender.not_sent(error)),
                });
            }
            Ok((confirms.len() > sent).then_some(()))
        })
    }
}

impl<M: Outgoing> Future for SendBatch<'_, M> {
    type Output = Confirms;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Confirms> {
        while self.confirms.len() < self.messages.len() {
            let step = ready!(self.poll_some(cx));
            let Self { sender, messages, confirms, wait } = &mut *self;
            *wait = RoomWait::NEW;
            if let Err(error) = step {
                let refuse = || sender.with_ledger(|ledger| ledger.refuse(error.clone()));
                confirms.resize_with(messages.len(), refuse);
            }
        }
        Poll::Ready(std::mem::take(&mut self.confirms).into())
    }
}

/// Gives a producer its `send`, `send_batch`, `flush` and `close`. It must have a field `sender`,
/// and its module the types `Message`, `Sending` and `SendBatch`.
#[allow(unused_macros, reason = "a build may have no protocol")]
macro_rules! sender_methods {
    () => {
        /// Takes a message, waiting only for room among the unconfirmed ones. One that could never
        /// be sent fails here, alone.
        ///
        /// The [`Confirm`](crate::Confirm) gives its outcome. Drop it to leave a failure to
        /// [`flush`](Self::flush).
        ///
        /// # Cancel safety
        ///
        /// If the future is dropped before it is ready, the message is not sent.
        #[inline]
        pub fn send<'a>(&'a self, message: impl Into<Message<'a>>) -> Sending<'a> {
            Sending::new(&self.sender, message.into())
        }

        /// Sends messages in order, with less locking than one `send` for each. One that is refused
        /// fails alone, in its confirm.
        ///
        /// # Cancel safety
        ///
        /// If the future is dropped, the messages taken so far are sent and the others are not.
        pub fn send_batch<'m>(
            &self,
            messages: impl IntoIterator<Item: Into<Message<'m>>>,
        ) -> SendBatch<'_, 'm> {
            SendBatch::new(&self.sender, messages)
        }

        /// Waits for the outcome of every send so far, and reports the failures that nobody has seen.
        ///
        /// # Cancel safety
        ///
        /// Dropping the future loses nothing.
        pub fn flush(&self) -> $crate::Operation<()> {
            self.sender.flush()
        }

        /// Refuses further sends, from clones too, and then flushes.
        ///
        /// # Cancel safety
        ///
        /// Once polled, the close goes on without this future.
        pub fn close(&self) -> $crate::Operation<()> {
            self.sender.close()
        }
    };
}
pub(crate) use sender_methods;
