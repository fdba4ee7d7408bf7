//! Fetching jobs, once or as a stream, so that giving up on a fetch loses none.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::links::{Role, Tag};
use super::nodes::NodeKey;
use super::prefetch::Prefetch;
use super::{ClientMachine, Event, FetchLimits, Route, Timer, display_name};
use crate::disque::Answer;
use crate::disque::wire::{AddOptions, BadJob, Command, FetchOptions, Job, ServerError};
use crate::machine::{Action, ConnId, ConsumerId, RequestId};
use crate::time::Time;
use crate::{Error, ErrorKind, Result, State, Subject};

/// Where jobs are fetched from.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Source {
    /// One or more queues. The node takes a job from each in turn, from the left.
    pub queues: Vec<Bytes>,
    /// Whether jobs come with their counters.
    pub with_counters: bool,
    /// The node to ask.
    pub route: Route,
}

/// How much to fetch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fetch {
    /// What one successful GETJOB gives.
    Once {
        /// The most jobs to take.
        count: u32,
        /// How long to wait for the first: not at all if zero, and for ever if `None`.
        timeout: Option<Duration>,
    },
    /// Jobs for as long as they are taken.
    Stream(FetchLimits),
}

/// What [`ClientMachine::take`] found.
#[derive(Debug)]
pub enum Take {
    /// A job, or one that is too large, as a [`BadJob`].
    Job(Result<Job>),
    /// Nothing yet. [`Event::Readable`] will say when to ask again.
    Wait,
    /// The fetcher has ended and is forgotten, so an error is given only once.
    End(Result<()>),
}

#[derive(Debug)]
pub(super) struct Fetcher {
    source: Arc<Source>,
    mode: Mode,
    unread: VecDeque<Result<Job, Box<BadJob>>>,
    unread_bytes: usize,
    /// The connection of its GETJOB.
    lane: Option<ConnId>,
    is_paused: bool,
    /// The application is waiting.
    is_awaited: bool,
    /// Its timer is set to fire at once.
    is_nudged: bool,
    /// The refusals in a row, and when to ask again after the last.
    refusals: u32,
    not_before: Time,
    end: Option<Result<()>>,
}

#[derive(Debug)]
enum Mode {
    Once { count: u32, until: Time },
    Stream(Prefetch),
}

/// One GETJOB under way.
#[derive(Debug)]
pub(super) struct Fetching {
    owner: Option<ConsumerId>,
    source: Arc<Source>,
    count: u32,
    /// When it times out.
    ends: Time,
    has_jobs: bool,
}

impl Fetcher {
    pub(super) fn unread_bytes(&self) -> usize {
        self.unread_bytes
    }

    /// Whether it should ask for jobs or resume reading them.
    #[inline]
    fn needs_tending(&self) -> bool {
        match &self.mode {
            _ if self.end.is_some() => false,
            Mode::Once { .. } => self.lane.is_none(),
            Mode::Stream(prefetch) if self.is_paused => {
                self.unread_bytes <= prefetch.limits.max_bytes / 2
            }
            Mode::Stream(prefetch) => {
                self.lane.is_none()
                    && !prefetch.is_exhausted()
                    && (self.is_awaited || prefetch.is_low(self.unread.len(), self.unread_bytes))
            }
        }
    }

    fn name(&self) -> String {
        let names: Vec<_> = self.source.queues.iter().map(|queue| display_name(queue)).collect();
        names.join(", ")
    }
}

impl ClientMachine {
    /// Opens a fetcher. A stream asks for nothing until its first [`take`](Self::take).
    pub fn fetch(&mut self, now: Time, source: Source, fetch: Fetch) -> Result<ConsumerId> {
        const MAX_QUEUES: usize = 1 << 16;
        self.check_open()?;
        self.check_size(source.queues.iter().map(Bytes::len).sum())?;
        if !(1..=MAX_QUEUES).contains(&source.queues.len()) {
            return Err(Error::invalid("a fetch needs from 1 to 65,536 queues"));
        }
        if self.fetchers.len() >= self.config.max_fetches {
            let why = format!("max_fetches ({}) are open already", self.config.max_fetches);
            return Err(Error::new(ErrorKind::Unavailable, why));
        }
        let id = self.output.next_consumer();
        let mode = match fetch {
            Fetch::Once { count: 0, .. } => {
                return Err(Error::invalid("a count must be above zero"));
            }
            Fetch::Once { count, timeout } => {
                let deadline = timeout.map(|timeout| now + timeout + self.config.request_timeout);
                self.timers.set(Timer::FetchDeadline(id), deadline);
                Mode::Once { count, until: now + timeout.unwrap_or(Duration::MAX) }
            }
            Fetch::Stream(limits) => {
                limits.validate().map(|()| Mode::Stream(Prefetch::new(limits)))?
            }
        };
        let fetcher = Fetcher {
            source: Arc::new(source),
            mode,
            unread: VecDeque::new(),
            unread_bytes: 0,
            lane: None,
            is_paused: false,
            is_awaited: false,
            is_nudged: false,
            refusals: 0,
            not_before: now,
            end: None,
        };
        self.fetchers.insert(id, fetcher);
        self.tend_fetcher(now, id);
        Ok(id)
    }

    /// Takes a fetcher's next job. A single fetch gives none until it has all of them, and
    /// gives those that are too large first.
    #[inline]
    pub fn take(&mut self, id: ConsumerId) -> Take {
        let Some(fetcher) = self.fetchers.get_mut(&id) else { return Take::End(Ok(())) };
        let is_readable = fetcher.end.is_some() || matches!(fetcher.mode, Mode::Stream(_));
        let job = is_readable.then(|| fetcher.unread.pop_front()).flatten();
        if let Mode::Stream(prefetch) = &mut fetcher.mode {
            prefetch.note_take(job.is_some());
            if job.is_none() && prefetch.is_exhausted() && fetcher.lane.is_none() {
                fetcher.end.get_or_insert(Ok(()));
            }
        }
        fetcher.is_awaited = job.is_none();
        let taken = match job {
            Some(Ok(job)) => {
                fetcher.unread_bytes -= job.size();
                Take::Job(Ok(job))
            }
            Some(Err(bad)) => Take::Job(Err((*bad).into())),
            None if fetcher.end.is_none() => Take::Wait,
            None => {
                return Take::End(self.fetchers.remove(&id).and_then(|f| f.end).unwrap_or(Ok(())));
            }
        };
        if !fetcher.is_nudged && fetcher.needs_tending() {
            fetcher.is_nudged = true;
            self.timers.set(Timer::Fetcher(id), Time::ZERO);
        }
        taken
    }

    /// Forgets a fetcher. The jobs that it has not handed over go back to their queue, also those
    /// that its GETJOB has yet to bring, unless another fetch of the same queues takes that over.
    pub fn cancel_fetcher(&mut self, now: Time, id: ConsumerId) {
        self.stop_fetcher(now, id);
        self.fetchers.remove(&id);
    }

    /// As [`cancel_fetcher`](Self::cancel_fetcher), followed by a [`flush`](Self::flush) that also
    /// waits for the jobs to be back.
    pub fn close_fetcher(&mut self, now: Time, id: ConsumerId) -> RequestId {
        let lane = self.fetchers.get(&id).and_then(|fetcher| fetcher.lane);
        self.cancel_fetcher(now, id);
        self.flush_after(now, lane)
    }

    /// Ends a fetcher by the application's wish, and gives its unread jobs back.
    pub(super) fn stop_fetcher(&mut self, now: Time, id: ConsumerId) {
        let Some(fetcher) = self.fetchers.get_mut(&id) else { return };
        let unread = std::mem::take(&mut fetcher.unread);
        fetcher.unread_bytes = 0;
        let end = match fetcher.mode {
            Mode::Once { .. } => Err(Error::closed("client")),
            Mode::Stream(_) => Ok(()),
        };
        if !unread.is_empty() {
            fetcher.end = None;
        }
        self.end_fetcher(now, id, end);
        unread.into_iter().for_each(|job| self.give_back(job));
    }

    pub(super) fn end_fetcher(&mut self, now: Time, id: ConsumerId, end: Result<()>) {
        self.resume_reading(now, id);
        let Some(fetcher) = self.fetchers.get_mut(&id).filter(|f| f.end.is_none()) else { return };
        let end = end.map_err(|error| error.about(&fetcher.name()));
        let is_stream = matches!(fetcher.mode, Mode::Stream(_));
        // The jobs that a single fetch has got are its answer, whatever became of the rest.
        fetcher.end =
            Some(if is_stream || fetcher.unread.is_empty() { end.clone() } else { Ok(()) });
        if let Some(conn) = fetcher.lane.take()
            && let Some(Role::Fetch(fetching)) =
                self.links.get_mut(&conn).map(|link| &mut link.role)
        {
            fetching.owner = None;
            self.orphans.insert(conn);
        }
        self.timers.set(Timer::Fetcher(id), None);
        self.timers.set(Timer::FetchDeadline(id), None);
        self.output.emit(Event::Readable(id));
        if is_stream {
            let subject = Subject::Consumer(fetcher.name());
            self.announce(subject, State::Closed(end.err()));
        }
    }

    /// Sends a fetcher's next GETJOB, if it wants one and a node can take it.
    pub(super) fn tend_fetcher(&mut self, now: Time, id: ConsumerId) {
        let Some(fetcher) = self.fetchers.get_mut(&id) else { return };
        fetcher.is_nudged = false;
        if !fetcher.needs_tending() {
            return;
        } else if fetcher.is_paused {
            return self.resume_reading(now, id);
        } else if now < fetcher.not_before {
            return self.timers.set(Timer::Fetcher(id), fetcher.not_before);
        }
        let Some(node) = self.nodes.resolve(&fetcher.source.route) else { return };
        let (count, until) = match &mut fetcher.mode {
            Mode::Once { count, until } => (*count, *until),
            Mode::Stream(prefetch) => {
                (prefetch.next_count(now, fetcher.unread.len()), now + Duration::MAX)
            }
        };
        if count == 0 || self.settlements.holds_back_fetch() {
            return;
        }
        let ends = until.clamp(now, now + self.config.fetch_interval);
        let source = fetcher.source.clone();
        let fetching = Fetching { owner: Some(id), source, count, ends, has_jobs: false };
        let lane = self
            .adopt_orphan(now, node, &fetching)
            .or_else(|| self.send_fetch(now, node, fetching));
        self.fetchers.entry(id).and_modify(|fetcher| fetcher.lane = lane);
    }

    /// Takes over a cancelled GETJOB. It would be served first, and its job would have to go back.
    fn adopt_orphan(&mut self, now: Time, node: NodeKey, wanted: &Fetching) -> Option<ConnId> {
        let conn = self.orphans.iter().copied().find(|conn| match self.links.get_mut(conn) {
            Some(super::Link { node: at, role: Role::Fetch(orphan), .. }) => {
                let fits = *at == node
                    && orphan.source == wanted.source
                    && orphan.count <= wanted.count
                    && !orphan.has_jobs
                    && (now < orphan.ends && orphan.ends <= wanted.ends);
                orphan.owner = wanted.owner.filter(|_| fits);
                fits
            }
            _ => false,
        })?;
        self.orphans.take(&conn)
    }

    fn send_fetch(&mut self, now: Time, node: NodeKey, fetching: Fetching) -> Option<ConnId> {
        let conn = self.take_idle_lane(now, node)?;
        let wait = Some(fetching.ends - now).filter(|wait| !wait.is_zero());
        let options = FetchOptions {
            no_hang: wait.is_none(),
            timeout_ms: wait.map(AddOptions::millis),
            count: Some(fetching.count),
            with_counters: fetching.source.with_counters,
        };
        let command = Command::GetJob { queues: fetching.source.queues.clone(), options };
        self.links.get_mut(&conn)?.role = Role::Fetch(fetching);
        self.send(now, conn, &command, Tag::Fetch);
        Some(conn)
    }

    #[inline]
    pub(super) fn on_fetched(&mut self, now: Time, conn: ConnId, node: NodeKey, answer: Answer) {
        match answer {
            Answer::Job(job) => self.on_job(now, conn, node, Ok(job)),
            Answer::BadJob(bad) => self.on_job(now, conn, node, Err(Box::new(bad))),
            Answer::Refused(refusal) => self.on_fetch_ended(now, conn, node, Some(refusal)),
            _ => self.on_fetch_ended(now, conn, node, None),
        }
    }

    #[inline]
    fn on_job(
        &mut self,
        now: Time,
        conn: ConnId,
        node: NodeKey,
        mut fetched: Result<Job, Box<BadJob>>,
    ) {
        let bytes = fetched.as_ref().map_or(0, Job::size);
        let job = fetched.as_mut().unwrap_or_else(|bad| &mut bad.job);
        job.set_delivered_by(self.nodes[node].prefix());
        if let Some(origin) = job.id().origin() {
            self.nodes.count_job(origin);
        }
        self.counts.delivered += 1;
        let Some(link) = self.links.get_mut(&conn) else { return };
        let Role::Fetch(fetching) = &mut link.role else { return };
        fetching.has_jobs = true;
        let Some(left) = fetching.count.checked_sub(1) else {
            let why = "GETJOB got more jobs than it asked for";
            return self.lose_link(now, conn, Error::new(ErrorKind::Protocol, why));
        };
        fetching.count = left;
        let owner = fetching.owner.and_then(|id| Some((id, self.fetchers.get_mut(&id)?)));
        let Some((id, fetcher)) = owner else { return self.give_back(fetched) };
        match (&fetcher.mode, &fetched) {
            // It fails the whole fetch, which is known before any other job has been taken.
            (Mode::Once { .. }, Err(_)) => fetcher.unread.push_front(fetched),
            _ => fetcher.unread.push_back(fetched),
        }
        fetcher.unread_bytes += bytes;
        let Mode::Stream(prefetch) = &mut fetcher.mode else { return };
        prefetch.note_arrival(now, bytes, fetcher.is_awaited);
        if std::mem::take(&mut fetcher.is_awaited) {
            self.output.emit(Event::Readable(id));
        }
        // Nothing else uses this connection, so leaving it unread holds nobody up.
        if left > 0 && fetcher.unread_bytes >= prefetch.limits.max_bytes && !fetcher.is_paused {
            fetcher.is_paused = true;
            link.connection.set_listening(now, false);
            self.output.act(Action::PauseReads(conn));
        }
    }

    fn on_fetch_ended(
        &mut self,
        now: Time,
        conn: ConnId,
        node: NodeKey,
        refusal: Option<ServerError>,
    ) {
        let Some(Role::Fetch(fetching)) = self.release_lane(now, conn) else { return };
        self.orphans.remove(&conn);
        let Some(id) = fetching.owner else { return };
        self.resume_reading(now, id);
        let Some(fetcher) = self.fetchers.get_mut(&id) else { return };
        fetcher.lane = None;
        let until = match &fetcher.mode {
            Mode::Once { until, .. } => Some(*until),
            Mode::Stream(prefetch) if prefetch.is_exhausted() => {
                return self.end_fetcher(now, id, Ok(()));
            }
            Mode::Stream(_) => None,
        };
        if let Some(refusal) = refusal {
            let has_moved = self.nodes.resolve(&fetcher.source.route) != Some(node);
            let error = Error::from(refusal).at(&self.nodes[node].endpoint);
            if !has_moved && (until.is_some() || !error.is_retryable()) {
                return self.end_fetcher(now, id, Err(error));
            } else if !has_moved {
                fetcher.not_before =
                    now + self.config.backoff.delay(fetcher.refusals, &mut self.rng);
                fetcher.refusals = fetcher.refusals.saturating_add(1);
                if fetcher.refusals == 1 {
                    let subject = Subject::Consumer(fetcher.name());
                    self.announce(subject, State::Recovering(error));
                }
            }
        } else if until.is_some_and(|until| fetching.has_jobs || until <= now) {
            self.end_fetcher(now, id, Ok(()));
        } else if std::mem::take(&mut fetcher.refusals) > 0 {
            let subject = Subject::Consumer(fetcher.name());
            self.announce(subject, State::Connected(self.nodes[node].endpoint.clone()));
        }
        if fetching.has_jobs {
            self.review(now);
        }
        self.tend_fetcher(now, id);
    }

    /// The jobs that were on their way come back by their retry timer.
    pub(super) fn on_fetch_lost(&mut self, now: Time, fetching: Fetching) {
        let Some(id) = fetching.owner else { return };
        let Some(fetcher) = self.fetchers.get_mut(&id) else { return };
        (fetcher.lane, fetcher.is_paused) = (None, false);
        let is_complete = match &fetcher.mode {
            Mode::Once { .. } => !fetcher.unread.is_empty(),
            Mode::Stream(prefetch) => prefetch.is_exhausted(),
        };
        if is_complete {
            self.end_fetcher(now, id, Ok(()));
        }
    }

    fn resume_reading(&mut self, now: Time, id: ConsumerId) {
        if let Some(fetcher) = self.fetchers.get_mut(&id)
            && std::mem::take(&mut fetcher.is_paused)
            && let Some(conn) = fetcher.lane
            && let Some(link) = self.links.get_mut(&conn)
        {
            link.connection.set_listening(now, true);
            self.output.act(Action::ResumeReads(conn));
            self.tend_link(conn);
        }
    }
}
