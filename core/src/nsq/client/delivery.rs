//! One received message, and the ways to settle it.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;

use super::consumer::Origin;
use crate::nsq::{MessageId, Received, Verdict};
use crate::{Endpoint, Settlement};

/// Long enough that a handler which drops everything does not spin.
const DROPPED_DELAY: Duration = Duration::from_secs(1);

/// A message to be settled. Dropping it unsettled has it delivered again after a second.
///
/// Each way to settle returns at once, with [`Settlement::Stale`] if the message's connection has
/// ended or its consumer has closed. nsqd then delivers the message again.
pub struct Delivery {
    received: Received,
    origin: Arc<Origin>,
    is_settled: bool,
}

impl Delivery {
    #[inline]
    pub(super) fn new(received: Received, origin: Arc<Origin>) -> Self {
        Self { received, origin, is_settled: false }
    }

    /// The body, a slice of the read buffer.
    #[inline]
    pub fn body(&self) -> &[u8] {
        &self.received.body
    }

    /// The body as `Bytes`, without a copy.
    pub fn body_bytes(&self) -> Bytes {
        self.received.body.clone()
    }

    /// Copies the body out of the read buffer, which a delivery kept for long would hold on to.
    #[must_use]
    pub fn detach(mut self) -> Self {
        self.received.body = Bytes::copy_from_slice(&self.received.body);
        self
    }

    /// The id, which is unique only within this topic on this [`nsqd`](Self::nsqd).
    pub fn id(&self) -> MessageId {
        self.received.envelope.id
    }

    /// How often the message has been delivered, this time included.
    pub fn attempts(&self) -> u16 {
        self.received.envelope.attempts
    }

    /// When nsqd took the message, by its clock.
    pub fn timestamp(&self) -> SystemTime {
        let nanos = self.received.envelope.timestamp_nanos.max(0).unsigned_abs();
        SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos)
    }

    /// The nsqd that delivered it.
    pub fn nsqd(&self) -> &Endpoint {
        &self.origin.nsqd
    }

    /// Says that the message is done.
    #[inline]
    pub fn finish(mut self) -> Settlement {
        self.settle(Verdict::Finish)
    }

    /// Says that it failed: it comes again after a delay that grows with its attempts, and the
    /// consumer backs off.
    pub fn requeue(mut self) -> Settlement {
        self.settle(Verdict::Requeue(None))
    }

    /// As [`requeue`](Self::requeue), after this delay. nsqd allows 1 h at most by default.
    pub fn requeue_after(mut self, delay: Duration) -> Settlement {
        self.settle(Verdict::Requeue(Some(delay)))
    }

    /// Has it come again after this delay, without counting as a failure.
    pub fn postpone(mut self, delay: Duration) -> Settlement {
        self.settle(Verdict::Postpone(delay))
    }

    /// Restarts the message's timeout.
    pub fn touch(&self) -> Settlement {
        self.origin.lease.0.handle.with(|core| core.machine.touch(self.received.receipt))
    }

    #[inline]
    fn settle(&mut self, verdict: Verdict) -> Settlement {
        self.is_settled = true;
        self.origin.lease.0.handle.with(|core| core.machine.settle(self.received.receipt, verdict))
    }
}

impl Drop for Delivery {
    #[inline]
    fn drop(&mut self) {
        if !self.is_settled {
            self.settle(Verdict::Postpone(DROPPED_DELAY));
        }
    }
}

impl fmt::Debug for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Delivery")
            .field("envelope", &self.received.envelope)
            .field("nsqd", self.nsqd())
            .field("body_bytes", &self.body().len())
            .finish()
    }
}
