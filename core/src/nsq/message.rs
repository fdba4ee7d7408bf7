//! A message to send, and one that a consumer has given up.

use std::time::Duration;

use bytes::Bytes;

use super::wire::Envelope;
use crate::{Body, Error, ErrorKind};

/// A message to send. Anything that makes a [`Body`] makes one.
///
/// ```
/// # use {std::time::Duration, tickmq_core::nsq::Message};
/// let reminder = Message::new("ping").delay(Duration::from_secs(30));
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Message<'a> {
    pub(super) body: Body<'a>,
    pub(super) delay: Duration,
}

impl<'a> Message<'a> {
    /// A message with this body, which must not be empty.
    #[inline]
    pub fn new(body: impl Into<Body<'a>>) -> Self {
        Self { body: body.into(), delay: Duration::ZERO }
    }

    /// Has nsqd hold the message back. It loses the delay if it goes to disk or nsqd restarts.
    #[must_use]
    pub fn delay(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }
}

impl<'a, B: Into<Body<'a>>> From<B> for Message<'a> {
    #[inline]
    fn from(body: B) -> Self {
        Self::new(body)
    }
}

/// A message that exceeded a consumer's `max_attempts`. It is finished: this is the last copy.
///
/// It comes as the [`detail`](Error::detail) of an error of the kind [`ErrorKind::BadMessage`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("gave up message {} at attempt {}", envelope.id, envelope.attempts)]
pub struct Abandoned {
    /// Its id, attempts and timestamp.
    pub envelope: Envelope,
    /// Its body.
    pub body: Bytes,
}

impl From<Abandoned> for Error {
    fn from(message: Abandoned) -> Self {
        Self::from_cause(ErrorKind::BadMessage, message)
    }
}
