//! One GETJOB, from sending it to its last job, whether or not its fetcher still wants it.

use std::sync::Arc;

use super::fetchers::Mode;
use super::links::{Role, Tag};
use super::nodes::NodeKey;
use super::{ClientMachine, Event, Source};
use crate::disque::Answer;
use crate::disque::wire::{AddOptions, BadJob, Command, FetchOptions, Job, ServerError};
use crate::machine::{ConnId, ConsumerId};
use crate::time::Time;
use crate::{Error, ErrorKind, Result, State, Subject};

/// One GETJOB under way.
#[derive(Debug)]
pub(super) struct Fetching {
    pub(super) owner: Option<ConsumerId>,
    source: Arc<Source>,
    count: u32,
    /// When it times out.
    ends: Time,
    has_jobs: bool,
}

impl ClientMachine {
    /// Asks `node` for up to `count` jobs until `ends`, and returns the connection, if one is free.
    pub(super) fn start_fetch(
        &mut self,
        now: Time,
        node: NodeKey,
        owner: ConsumerId,
        count: u32,
        ends: Time,
    ) -> Option<ConnId> {
        let source = self.fetchers.get(&owner)?.source.clone();
        let fetching = Fetching { owner: Some(owner), source, count, ends, has_jobs: false };
        self.adopt_orphan(now, node, &fetching).or_else(|| self.send_fetch(now, node, fetching))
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
        if left > 0
            && fetcher.unread_bytes >= prefetch.limits.max_unread_bytes
            && !fetcher.is_paused
        {
            fetcher.is_paused = true;
            link.connection.set_listening(now, false);
            self.output.set_listening(conn, false);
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
                    now + self.config.backoff.delay(fetcher.setbacks, &mut self.rng);
                fetcher.setbacks = fetcher.setbacks.saturating_add(1);
                if fetcher.setbacks == 1 {
                    let subject = Subject::Consumer(fetcher.name());
                    self.announce(subject, State::Recovering(error));
                }
            }
        } else if until.is_some_and(|until| fetching.has_jobs || until <= now) {
            self.end_fetcher(now, id, Ok(()));
        } else if std::mem::take(&mut fetcher.setbacks) > 0 {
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
}
