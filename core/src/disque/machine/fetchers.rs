//! Those who fetch jobs, once or as a stream: when each asks for more, and how it ends.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::links::{Role, is_refusal};
use super::prefetch::Prefetch;
use super::{ClientMachine, Event, FetchLimits, Phase, Route, Timer, display_name};
use crate::disque::wire::{BadJob, Job};
use crate::machine::{ConnId, ConsumerId, RequestId};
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
    pub(super) source: Arc<Source>,
    pub(super) mode: Mode,
    pub(super) unread: VecDeque<Result<Job, Box<BadJob>>>,
    pub(super) unread_bytes: usize,
    /// The connection of its GETJOB.
    pub(super) lane: Option<ConnId>,
    pub(super) is_paused: bool,
    /// The application is waiting.
    pub(super) is_awaited: bool,
    /// Its timer is set to fire at once.
    is_nudged: bool,
    /// The refusals and lost nodes in a row, and when to ask again after the last.
    pub(super) setbacks: u32,
    pub(super) not_before: Time,
    end: Option<Result<()>>,
}

#[derive(Debug)]
pub(super) enum Mode {
    Once { count: u32, until: Time },
    Stream(Prefetch),
}

impl Fetcher {
    /// Whether it should ask for jobs or resume reading them.
    #[inline]
    fn needs_tending(&self) -> bool {
        match &self.mode {
            _ if self.end.is_some() => false,
            Mode::Once { .. } => self.lane.is_none(),
            Mode::Stream(prefetch) if self.is_paused => {
                self.unread_bytes <= prefetch.limits.max_unread_bytes / 2
            }
            Mode::Stream(prefetch) => {
                self.lane.is_none()
                    && !prefetch.is_exhausted()
                    && (self.is_awaited || prefetch.is_low(self.unread.len(), self.unread_bytes))
            }
        }
    }

    /// Its subject, if it is a consumer whose state is that of the node in use.
    pub(super) fn as_follower(&self) -> Option<Subject> {
        let is_at_work =
            matches!(self.mode, Mode::Stream(_)) && self.end.is_none() && self.setbacks == 0;
        (is_at_work && self.source.route == Route::Current).then(|| Subject::Consumer(self.name()))
    }

    pub(super) fn name(&self) -> String {
        let names: Vec<_> = self.source.queues.iter().map(|queue| display_name(queue)).collect();
        names.join(", ")
    }
}

impl ClientMachine {
    /// Opens a fetcher. A stream asks for nothing until its first [`take`](Self::take).
    pub fn fetch(&mut self, now: Time, source: Source, fetch: Fetch) -> Result<ConsumerId> {
        /// GETJOB, TIMEOUT and COUNT with their numbers, WITHCOUNTERS and FROM.
        const OTHER_WORDS: usize = 7;
        self.check_open()?;
        self.check_size(source.queues.iter().map(Bytes::len).sum())?;
        Self::check_words(OTHER_WORDS + source.queues.len())?;
        if source.queues.is_empty() {
            return Err(Error::invalid("a fetch needs a queue"));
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
            setbacks: 0,
            not_before: now,
            end: None,
        };
        if matches!(fetch, Fetch::Stream(_)) {
            self.announce_opened(Subject::Consumer(fetcher.name()), &fetcher.source.route);
        }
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
            Mode::Once { .. } => {
                // The jobs that were its answer are being taken away.
                fetcher.end.take_if(|_| !unread.is_empty());
                Err(Error::closed("client"))
            }
            Mode::Stream(_) => Ok(()),
        };
        self.end_fetcher(now, id, end);
        unread.into_iter().for_each(|job| self.give_back(job));
    }

    pub(super) fn expire_fetcher(&mut self, now: Time, id: ConsumerId) {
        if let Some(Fetcher { source, lane, .. }) = self.fetchers.get(&id) {
            self.end_fetcher(now, id, Err(self.timeout("no reply", &source.route, *lane)));
        }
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
        let Some(node) = self.nodes.resolve(&fetcher.source.route) else {
            return self.tell_of_missing_node(now, id);
        };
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
        let lane = self.start_fetch(now, node, id, count, ends);
        self.fetchers.entry(id).and_modify(|fetcher| fetcher.lane = lane);
    }

    /// A fetcher that is tied to one node has no deadline to end it, and the client's own state
    /// tells only of the node in use.
    fn tell_of_missing_node(&mut self, now: Time, id: ConsumerId) {
        let Some(fetcher) = self.fetchers.get_mut(&id) else { return };
        let (Route::Only(endpoint), Phase::Running) = (&fetcher.source.route, &self.phase) else {
            return;
        };
        let Some(key) = self.nodes.at(endpoint) else {
            let gone = Error::new(ErrorKind::NotFound, "the cluster lists no node at this address");
            let gone = gone.at(endpoint);
            return self.end_fetcher(now, id, Err(gone));
        };
        match self.nodes[key].failure.clone() {
            Some(cause) if is_refusal(&cause) => self.end_fetcher(now, id, Err(cause)),
            Some(cause) if fetcher.setbacks == 0 && matches!(fetcher.mode, Mode::Stream(_)) => {
                fetcher.setbacks = 1;
                let subject = Subject::Consumer(fetcher.name());
                self.announce(subject, State::Recovering(cause));
            }
            _ => {}
        }
    }

    pub(super) fn resume_reading(&mut self, now: Time, id: ConsumerId) {
        if let Some(fetcher) = self.fetchers.get_mut(&id)
            && std::mem::take(&mut fetcher.is_paused)
            && let Some(conn) = fetcher.lane
            && let Some(link) = self.links.get_mut(&conn)
        {
            link.connection.set_listening(now, true);
            self.output.set_listening(conn, true);
            self.tend_link(conn);
        }
    }
}
