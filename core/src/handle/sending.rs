//! The futures of `send` and `send_batch`, for messages that need nothing but the machine.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::{Confirm, Confirms, RoomWait, Router, Sender};
use crate::Result;
use crate::machine::ProducerId;
use crate::window::Ticket;

/// Something that one protocol's producer sends.
pub trait Outgoing: Unpin {
    /// The protocol.
    type Router: Router;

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
    message: M,
    wait: RoomWait,
}

impl<'a, M: Outgoing> Sending<'a, M> {
    /// Sends `message` when awaited.
    #[inline]
    pub fn new(sender: &'a Sender<M::Router>, message: M) -> Self {
        Self { sender, wait: RoomWait::for_bytes(message.body_len()), message }
    }
}

impl<M: Outgoing> Future for Sending<'_, M> {
    type Output = Result<Confirm>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Confirm>> {
        let Self { sender, message, wait } = &mut *self;
        sender.poll_send(cx, wait, |machine| message.publish(machine, sender.id()))
    }
}

/// Several sends, in order, which wait for room and give their [`Confirms`].
#[derive(Debug)]
#[must_use = "nothing is sent unless this is awaited"]
pub struct SendBatch<'a, M: Outgoing> {
    sender: &'a Sender<M::Router>,
    messages: Vec<M>,
    confirms: Vec<Confirm>,
    wait: RoomWait,
}

impl<'a, M: Outgoing> SendBatch<'a, M> {
    /// Sends `messages` when awaited.
    pub fn new(sender: &'a Sender<M::Router>, messages: impl IntoIterator<Item: Into<M>>) -> Self {
        let messages = messages.into_iter().map(Into::into).collect();
        Self { sender, messages, confirms: Vec::new(), wait: RoomWait::default() }
    }
}

impl<M: Outgoing> Future for SendBatch<'_, M> {
    type Output = Confirms;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Confirms> {
        let Self { sender, messages, confirms, wait } = &mut *self;
        ready!(sender.poll_send_batch(cx, wait, confirms, messages.len(), |machine, at| {
            messages[at].publish(machine, sender.id())
        }));
        Poll::Ready(std::mem::take(confirms).into())
    }
}
