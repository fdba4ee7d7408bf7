//! A fetched job, with the means to settle it.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use super::Client;
use crate::disque::Job;
use crate::disque::wire::IdVerb;
use crate::{Operation, Result};

/// A fetched [`Job`]. Dropping it settles nothing: the job comes again after its retry time.
///
/// ```
/// # fn send_mail(_: &[u8]) -> bool { true }
/// # fn handle(job: tickmq_core::disque::Delivery) -> tickmq_core::Result<()> {
/// if send_mail(job.body()) { job.ack() } else { job.nack() }
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Delivery {
    job: Job,
    client: Arc<Client>,
}

impl Delivery {
    #[inline]
    pub(super) fn new(job: Job, client: Arc<Client>) -> Self {
        Self { job, client }
    }

    /// Marks the job as done, without waiting. Many go out as one ACKJOB, which is repeated if its
    /// reply is lost. [`Client::flush_acks`] and closing wait for them and report a failure.
    #[inline]
    pub fn ack(&self) -> Result<()> {
        self.settle(IdVerb::Ack)
    }

    /// As [`ack`](Self::ack), with FASTACK.
    pub fn fast_ack(&self) -> Result<()> {
        self.settle(IdVerb::FastAck)
    }

    /// Queues the job again at once, ahead of newer ones, without waiting. A job that always fails
    /// would spin, so look at [`nacks`](Job::nacks) first.
    pub fn nack(&self) -> Result<()> {
        self.settle(IdVerb::Nack)
    }

    /// Restarts the job's retry timer, and gives the time that it now has. The timer runs from
    /// when the job was queued, so call this before long work.
    pub fn working(&self) -> Operation<Duration> {
        self.client.working(self.id())
    }

    /// Copies the job out of the read buffer, which a delivery kept for long would hold on to.
    #[must_use]
    pub fn detach(self) -> Self {
        Self::new(self.job.detach(), self.client)
    }

    #[inline]
    fn settle(&self, verb: IdVerb) -> Result<()> {
        self.client.handle.with(|core| core.machine.settle(verb, self.id()))
    }
}

impl Deref for Delivery {
    type Target = Job;

    #[inline]
    fn deref(&self) -> &Job {
        &self.job
    }
}
