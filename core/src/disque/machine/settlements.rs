//! Acknowledgements that nobody waits for, gathered into few commands and kept until answered.

use std::collections::BTreeMap;

use super::links::Tag;
use super::nodes::NodeKey;
use super::{ClientMachine, Event, Route, Timer};
use crate::disque::wire::{AddOptions, BadJob, IdVerb, Job, JobId, encode_add_job, encode_ids};
use crate::disque::{Answer, Expect};
use crate::machine::{ConnId, Machine, RequestId};
use crate::time::Time;
use crate::{Error, ErrorKind, Result};

/// With this many commands unanswered on a connection, one that is not full waits for a reply.
const MAX_SMALL_BATCHES: usize = 2;
const FULL_BATCH_JOBS: usize = 512;
/// Fetching waits while this many jobs are unanswered, which keeps the backlog far from its bound.
const HOLD_FETCHES_FROM_JOBS: usize = 8 << 10;

#[derive(Debug, Default)]
pub(super) struct Settlements {
    /// Those that have no answer, by their number.
    batches: BTreeMap<u64, Batch>,
    last_batch: u64,
    jobs: usize,
    /// The lists of answered batches, for their capacity.
    spare: Vec<Vec<JobId>>,
    is_holding_fetches: bool,
    /// Each with the first failure that it is to report.
    flushes: BTreeMap<RequestId, (Flush, Option<Error>)>,
    /// The first since a flush last reported one.
    failure: Option<Error>,
}

#[derive(Debug)]
struct Batch {
    route: Route,
    content: Content,
    sent_on: Option<ConnId>,
}

#[derive(Debug)]
enum Content {
    Ids(IdVerb, Vec<JobId>),
    /// An at-most-once job that the application never saw. No node queues such a job twice.
    AddAgain(Job),
}

/// What a flush waits for.
#[derive(Debug, Clone, Copy)]
enum Flush {
    /// The end of a cancelled GETJOB, and then the batches up to that time.
    Orphan(ConnId),
    /// The answers to all batches up to this one.
    Through(u64),
}

impl Batch {
    fn jobs(&self) -> usize {
        match &self.content {
            Content::Ids(_, ids) => ids.len(),
            Content::AddAgain(_) => 1,
        }
    }
}

impl Settlements {
    pub(super) fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    /// Whether a fetch must wait. If so, the machine advances once it need not.
    pub(super) fn holds_back_fetch(&mut self) -> bool {
        self.is_holding_fetches |= self.jobs >= HOLD_FETCHES_FROM_JOBS;
        self.is_holding_fetches
    }

    fn add(&mut self, route: Route, content: Content) {
        self.last_batch += 1;
        self.batches.insert(self.last_batch, Batch { route, content, sent_on: None });
    }

    fn remove(&mut self, number: u64, outcome: Result<()>) {
        let Some(batch) = self.batches.remove(&number) else { return };
        let jobs = batch.jobs();
        self.jobs -= jobs;
        if let Err(error) = outcome {
            let what = match batch.content {
                Content::Ids(verb, _) => format!("{} of {jobs} jobs failed", verb.name()),
                Content::AddAgain(_) => "an unread at-most-once job was not put back".to_owned(),
            };
            let (error, open) = (error.context(what), self.flushes.values_mut());
            for failure in open.map(|(_, failure)| failure).chain([&mut self.failure]) {
                failure.get_or_insert_with(|| error.clone());
            }
        } else if let Content::Ids(_, mut ids) = batch.content
            && self.spare.len() < 8
        {
            ids.clear();
            self.spare.push(ids);
        }
    }

    fn has_few_on(&self, conn: ConnId) -> bool {
        let mut sent = self.batches.values().filter(|batch| batch.sent_on == Some(conn));
        sent.nth(MAX_SMALL_BATCHES - 1).is_none()
    }
}

impl ClientMachine {
    /// Applies `verb` to a job, on the node that delivered it if that is still connected.
    ///
    /// Many go out as one command, which is repeated if its reply is lost. The next
    /// [`flush`](Self::flush) reports a failure.
    #[inline]
    pub fn settle(&mut self, verb: IdVerb, id: JobId) -> Result<()> {
        if self.is_finished() {
            return self.check_open();
        }
        if self.settlements.jobs >= self.config.max_settlements {
            return Err(Error::new(
                ErrorKind::Unavailable,
                "as many acknowledgements are unanswered as max_settlements allows",
            ));
        }
        self.push_id(verb, id);
        Ok(())
    }

    /// Asks for one [`Event::Flushed`], once every [`settle`](Self::settle) so far is answered.
    pub fn flush(&mut self, now: Time) -> RequestId {
        self.flush_after(now, None)
    }

    pub(super) fn flush_after(&mut self, now: Time, orphan: Option<ConnId>) -> RequestId {
        let id = self.output.next_request();
        let flush = orphan.map_or(Flush::Through(self.settlements.last_batch), Flush::Orphan);
        self.settlements.flushes.insert(id, (flush, self.settlements.failure.clone()));
        self.timers
            .set(Timer::Flush(id), now + self.config.fetch_interval + self.config.request_timeout);
        self.answer_flushes();
        id
    }

    /// Returns a job that the application never saw to its queue. That is no failure of the job,
    /// so it is done without a NACK.
    pub(super) fn give_back(&mut self, job: Result<Job, Box<BadJob>>) {
        match job {
            _ if self.is_finished() => {}
            Ok(job) if job.id().is_at_most_once() => {
                self.settlements.jobs += 1;
                self.settlements.add(Route::Current, Content::AddAgain(job));
                self.offer_settlements();
            }
            job => self.push_id(IdVerb::Enqueue, job.unwrap_or_else(|bad| bad.job).id()),
        }
    }

    #[inline]
    fn push_id(&mut self, verb: IdVerb, id: JobId) {
        /// Enough for a few verbs and nodes at once.
        const BATCHES_SEARCHED: usize = 16;
        let (settlements, route) = (&mut self.settlements, Route::of_job(&id));
        settlements.jobs += 1;
        for batch in settlements.batches.values_mut().rev().take(BATCHES_SEARCHED) {
            if let Batch { content: Content::Ids(its_verb, ids), sent_on: None, .. } = batch
                && (*its_verb == verb && batch.route == route && ids.len() < FULL_BATCH_JOBS)
            {
                ids.push(id);
                if ids.len() == FULL_BATCH_JOBS {
                    self.offer_settlements();
                }
                return;
            }
        }
        let mut ids = settlements.spare.pop().unwrap_or_default();
        ids.push(id);
        settlements.add(route, Content::Ids(verb, ids));
        self.offer_settlements();
    }

    /// Asks to write on each connection that has a batch due.
    pub(super) fn offer_settlements(&mut self) {
        for batch in self.settlements.batches.values().filter(|batch| batch.sent_on.is_none()) {
            let node = self.nodes.resolve(&batch.route);
            if let Some(conn) = node.and_then(|node| self.nodes[node].ready_control())
                && (batch.jobs() == FULL_BATCH_JOBS || self.settlements.has_few_on(conn))
            {
                self.output.transmit(conn);
            }
        }
    }

    pub(super) fn write_settlements(&mut self, now: Time, conn: ConnId) {
        let Some(link) = self.links.get_mut(&conn) else { return };
        for (&number, batch) in &mut self.settlements.batches {
            if batch.sent_on.is_some() || self.nodes.resolve(&batch.route) != Some(link.node) {
                continue;
            }
            batch.sent_on = Some(conn);
            let (never_blocks, tag) = (std::time::Duration::ZERO, Tag::Settlement(number));
            let out = link.connection.send_encoded(now, Expect::Reply, never_blocks, tag);
            match &batch.content {
                Content::Ids(verb, ids) => encode_ids(*verb, ids, out),
                Content::AddAgain(job) => {
                    let options = AddOptions {
                        replicate: Some(1),
                        retry_secs: Some(0),
                        ttl_secs: job.id().rough_ttl().map(AddOptions::seconds),
                        asynchronous: Some(true),
                        ..AddOptions::default()
                    };
                    encode_add_job(job.queue(), job.body().into(), &options, out);
                }
            }
        }
    }

    pub(super) fn on_settled(&mut self, now: Time, node: NodeKey, number: u64, answer: Answer) {
        let outcome = match answer {
            Answer::Refused(refusal) => Err(Error::from(refusal).at(&self.nodes[node].endpoint)),
            _ => Ok(()),
        };
        self.settlements.remove(number, outcome);
        if self.settlements.jobs < HOLD_FETCHES_FROM_JOBS
            && std::mem::take(&mut self.settlements.is_holding_fetches)
        {
            return self.advance(now);
        }
        self.offer_settlements();
    }

    pub(super) fn on_settlement_lost(&mut self, number: u64, cause: &Error) {
        match self.settlements.batches.get_mut(&number) {
            Some(Batch { content: Content::Ids(..), sent_on, .. }) => *sent_on = None,
            // Adding it once more could deliver it twice.
            _ => self.settlements.remove(number, Err(cause.clone())),
        }
        self.settlements.is_holding_fetches &= self.settlements.jobs >= HOLD_FETCHES_FROM_JOBS;
    }

    pub(super) fn answer_flushes(&mut self) {
        let Settlements { flushes, batches, last_batch, failure, .. } = &mut self.settlements;
        flushes.retain(|&id, (flush, its_failure)| {
            if matches!(flush, Flush::Orphan(conn) if !self.orphans.contains(conn)) {
                *flush = Flush::Through(*last_batch);
            }
            let is_done =
                matches!(*flush, Flush::Through(last) if batches.range(..=last).next().is_none());
            if is_done {
                self.timers.set(Timer::Flush(id), None);
                failure.take_if(|_| its_failure.is_some());
                self.output.emit(Event::Flushed(id, its_failure.take().map_or(Ok(()), Err)));
            }
            !is_done
        });
    }

    pub(super) fn expire_flush(&mut self, id: RequestId) {
        if self.settlements.flushes.remove(&id).is_some() {
            let error = self.timeout("the acknowledgements got no reply");
            self.output.emit(Event::Flushed(id, Err(error)));
        }
    }

    pub(super) fn fail_settlements(&mut self, cause: &Error) {
        while let Some((&number, _)) = self.settlements.batches.first_key_value() {
            self.settlements.remove(number, Err(cause.clone()));
        }
        self.answer_flushes();
    }
}
