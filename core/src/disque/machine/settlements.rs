//! Acknowledgements that nobody waits for, gathered into few commands and kept until answered.

use std::collections::{BTreeMap, BTreeSet};

use super::links::Tag;
use super::{ClientMachine, Event, Route, Timer};
use crate::buffer::WriteQueue;
use crate::disque::wire::{AddOptions, BadJob, IdVerb, Job, JobId, encode_add_job, encode_ids};
use crate::disque::{Answer, Expect};
use crate::machine::{ConnId, Machine, RequestId};
use crate::time::Time;
use crate::{Error, ErrorKind, Result};

/// With this many commands unanswered on a connection, one that is not full waits for a reply.
const MAX_SMALL_BATCHES: usize = 2;
const FULL_BATCH_JOBS: usize = 512;

#[derive(Debug, Default)]
pub(super) struct Settlements {
    /// Those that can take more jobs: at most one for each verb, node and layout of id.
    filling: Vec<Batch>,
    /// Those that only wait for their connection.
    sealed: Vec<Batch>,
    sent: BTreeMap<u64, Batch>,
    /// The numbers of all three.
    unanswered: BTreeSet<u64>,
    last_batch: u64,
    jobs: usize,
    /// The lists of answered batches, for their capacity.
    spare: Vec<Vec<JobId>>,
    /// Fetching waits while this many jobs are unanswered, which keeps them far from their bound.
    hold_fetches_from: usize,
    is_holding_fetches: bool,
    /// Each with the first failure that it is to report.
    flushes: BTreeMap<RequestId, (Flush, Option<Error>)>,
    /// The first since a flush last reported one.
    failure: Option<Error>,
}

#[derive(Debug)]
struct Batch {
    number: u64,
    route: Route,
    content: Content,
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

    fn encode(&self, out: &mut WriteQueue) {
        match &self.content {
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

impl Settlements {
    pub(super) fn new(max_settlements: usize) -> Self {
        Self { hold_fetches_from: max_settlements.div_ceil(32), ..Self::default() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.unanswered.is_empty()
    }

    /// Whether a fetch must wait. If so, the machine advances once it need not.
    pub(super) fn holds_back_fetch(&mut self) -> bool {
        self.is_holding_fetches |= self.jobs >= self.hold_fetches_from;
        self.is_holding_fetches
    }

    /// Whether fetches have waited, and need not any longer.
    fn release_fetches(&mut self) -> bool {
        self.jobs < self.hold_fetches_from && std::mem::take(&mut self.is_holding_fetches)
    }

    fn new_batch(&mut self, route: Route, content: Content) -> Batch {
        self.last_batch += 1;
        self.unanswered.insert(self.last_batch);
        Batch { number: self.last_batch, route, content }
    }

    fn end(&mut self, batch: Batch, outcome: Result<()>) {
        self.unanswered.remove(&batch.number);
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
            let most = self.config.max_settlements;
            let why = format!("max_settlements ({most}) acknowledgements are unanswered already");
            return Err(Error::new(ErrorKind::Unavailable, why));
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
                let batch = self.settlements.new_batch(Route::Current, Content::AddAgain(job));
                self.seal(batch);
            }
            job => self.push_id(IdVerb::Enqueue, job.unwrap_or_else(|bad| bad.job).id()),
        }
    }

    #[inline]
    fn push_id(&mut self, verb: IdVerb, id: JobId) {
        let (settlements, route) = (&mut self.settlements, Route::of_job(&id));
        settlements.jobs += 1;
        for (at, batch) in settlements.filling.iter_mut().enumerate() {
            if let Content::Ids(its_verb, ids) = &mut batch.content
                && (*its_verb == verb && batch.route == route)
                // A node refuses a whole command for one id that is not in its layout.
                && ids[0].is_well_formed() == id.is_well_formed()
            {
                ids.push(id);
                if ids.len() == FULL_BATCH_JOBS {
                    let full = settlements.filling.remove(at);
                    self.seal(full);
                }
                return;
            }
        }
        let mut ids = settlements.spare.pop().unwrap_or_default();
        ids.push(id);
        let batch = settlements.new_batch(route, Content::Ids(verb, ids));
        settlements.filling.push(batch);
        self.offer_filling();
    }

    fn seal(&mut self, batch: Batch) {
        if let Some(conn) = self.nodes.control_by(&batch.route) {
            self.output.transmit(conn);
        }
        self.settlements.sealed.push(batch);
    }

    /// Asks to write on each connection that has a batch due.
    pub(super) fn offer_settlements(&mut self) {
        let sealed = self.settlements.sealed.iter();
        for conn in sealed.filter_map(|batch| self.nodes.control_by(&batch.route)) {
            self.output.transmit(conn);
        }
        self.offer_filling();
    }

    fn offer_filling(&mut self) {
        let filling = self.settlements.filling.iter();
        for conn in filling.filter_map(|batch| self.nodes.control_by(&batch.route)) {
            if self.links.get(&conn).is_some_and(|link| link.settlements < MAX_SMALL_BATCHES) {
                self.output.transmit(conn);
            }
        }
    }

    pub(super) fn write_settlements(&mut self, now: Time, conn: ConnId) {
        let Some(link) = self.links.get_mut(&conn) else { return };
        let Settlements { filling, sealed, sent, .. } = &mut self.settlements;
        let goes_here = |batch: &mut Batch| self.nodes.control_by(&batch.route) == Some(conn);
        for batch in sealed.extract_if(.., goes_here).chain(filling.extract_if(.., goes_here)) {
            let (never_blocks, tag) = (std::time::Duration::ZERO, Tag::Settlement(batch.number));
            batch.encode(link.connection.send_encoded(now, Expect::Reply, never_blocks, tag));
            link.settlements += 1;
            sent.insert(batch.number, batch);
        }
    }

    pub(super) fn on_settled(&mut self, now: Time, conn: ConnId, number: u64, answer: Answer) {
        let Some(link) = self.links.get_mut(&conn) else { return };
        let Some(batch) = self.settlements.sent.remove(&number) else { return };
        link.settlements -= 1;
        let outcome = match answer {
            Answer::Refused(refusal) => {
                Err(Error::from(refusal).at(&self.nodes[link.node].endpoint))
            }
            _ => Ok(()),
        };
        self.settlements.end(batch, outcome);
        if self.settlements.release_fetches() { self.advance(now) } else { self.offer_filling() }
    }

    /// [`Self::advance`] follows the loss of a node.
    pub(super) fn on_settlement_lost(&mut self, number: u64, cause: &Error) {
        let Some(batch) = self.settlements.sent.remove(&number) else { return };
        match batch.content {
            Content::Ids(..) => self.settlements.sealed.push(batch),
            // Adding it once more could deliver it twice.
            Content::AddAgain(_) => self.settlements.end(batch, Err(cause.clone())),
        }
        self.settlements.release_fetches();
    }

    pub(super) fn answer_flushes(&mut self) {
        let Settlements { flushes, unanswered, last_batch, failure, .. } = &mut self.settlements;
        flushes.retain(|&id, (flush, its_failure)| {
            if matches!(flush, Flush::Orphan(conn) if !self.orphans.contains(conn)) {
                *flush = Flush::Through(*last_batch);
            }
            let is_done =
                matches!(*flush, Flush::Through(last) if unanswered.range(..=last).next().is_none());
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
            let error = self.timeout("the acknowledgements got no reply", &Route::Current, None);
            self.output.emit(Event::Flushed(id, Err(error)));
        }
    }

    pub(super) fn fail_settlements(&mut self, cause: &Error) {
        let Settlements { filling, sealed, sent, .. } = &mut self.settlements;
        let unsent = sealed.drain(..).chain(filling.drain(..));
        for batch in Vec::from_iter(std::mem::take(sent).into_values().chain(unsent)) {
            self.settlements.end(batch, Err(cause.clone()));
        }
        self.answer_flushes();
    }
}
