//! The connection that carries requests, and the questions that wait for it.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::peers::Tag;
use super::secret::SecretUpdate;
use super::{Duty, Life, Member, Network, NetworkTimer, Notice};
use crate::machine::{ConnId, ConsumerId, RequestId};
use crate::stream::config::{Addressing, Config};
use crate::stream::machine::command::check_partitions;
use crate::stream::machine::consumer::Purpose;
use crate::stream::machine::{Answer, Event, Topology};
use crate::stream::wire::{ClientFrame, Code, Request, Response};
use crate::stream::{Feature, ServerInfo};
use crate::time::Time;
use crate::{Endpoint, Error, ErrorKind, Result, State, Subject};

#[derive(Debug)]
pub(super) struct Locator {
    link: Link,
    /// The seeds, then the nodes that the cluster has named. Each is tried in turn.
    candidates: Vec<Endpoint>,
    next_candidate: usize,
    failures: u32,
    /// Why it is not connected.
    last_error: Option<Error>,
    has_reported: bool,
    asks: BTreeMap<AskId, Ask>,
    last_ask: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Link {
    /// Dials when there is a question.
    Dormant,
    Resting,
    Dialing(ConnId),
    Open(ConnId, Time),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct AskId(u64);

/// A question that is put again, on any connection, until it has an answer or its time is up.
#[derive(Debug)]
struct Ask {
    question: Question,
    asker: Asker,
    deadline: Time,
    is_sent: bool,
    /// Metadata has just shown that the stream has a leader.
    has_seen_leader: bool,
    failures: u32,
    last_error: Option<Error>,
}

#[derive(Debug, Clone)]
pub(crate) enum Question {
    Request(Request),
    /// StoreOffset has no reply, so a query behind it stands in for one.
    Store {
        reference: String,
        stream: String,
        offset: u64,
    },
    /// The broker says "already exists" of a super stream whatever stands under its names, so
    /// this follows that answer.
    HasPartitions {
        super_stream: String,
        wanted: Vec<String>,
    },
    /// Presents the current secret.
    Secret,
}

#[derive(Debug)]
pub(super) enum Asker {
    Application(RequestId),
    Placement(Member),
    Consumer(ConsumerId, Purpose),
    Secret(Box<SecretUpdate>),
}

impl Locator {
    pub(super) fn new(config: &Config, rng: &mut Rng) -> Self {
        Self {
            link: Link::Dormant,
            candidates: config.endpoints.clone(),
            next_candidate: rng.u32(..) as usize % config.endpoints.len(),
            failures: 0,
            last_error: None,
            has_reported: false,
            asks: BTreeMap::new(),
            last_ask: 0,
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.asks.is_empty()
    }
}

impl Question {
    pub(crate) fn subject(&self) -> Option<&str> {
        use Request::*;
        match self {
            Self::Store { stream, .. }
            | Self::HasPartitions { super_stream: stream, .. }
            | Self::Request(
                Create { stream, .. }
                | Delete { stream }
                | StreamStats { stream }
                | QueryOffset { stream, .. }
                | QueryPublisherSequence { stream, .. }
                | CreateSuperStream { name: stream, .. }
                | DeleteSuperStream { name: stream }
                | Partitions { super_stream: stream }
                | Route { super_stream: stream, .. },
            ) => Some(stream),
            Self::Request(Metadata { streams }) => streams.first().map(String::as_str),
            _ => None,
        }
    }

    /// A broker hangs up on a command that it does not know.
    fn check_support(&self, server: &ServerInfo) -> Result<()> {
        use Request::*;
        server.require(match self {
            Self::Request(StreamStats { .. }) => Feature::Statistics,
            Self::Request(Partitions { .. } | Route { .. }) => Feature::SuperStreams,
            Self::Request(CreateSuperStream { .. } | DeleteSuperStream { .. }) => {
                Feature::SuperStreamManagement
            }
            Self::Secret => Feature::SecretUpdate,
            _ => return Ok(()),
        })
    }

    /// A second deletion could hit a stream that someone has created since the first.
    fn is_safe_to_repeat(&self) -> bool {
        !matches!(self, Self::Request(Request::Delete { .. } | Request::DeleteSuperStream { .. }))
    }
}

impl Network {
    pub(crate) fn ask_for_application(&mut self, now: Time, question: Question) -> RequestId {
        let request = self.output.next_request();
        self.ask(now, question, Asker::Application(request));
        request
    }

    pub(crate) fn ask_for_consumer(
        &mut self,
        now: Time,
        consumer: ConsumerId,
        purpose: Purpose,
        question: Question,
    ) {
        self.ask(now, question, Asker::Consumer(consumer, purpose));
    }

    pub(super) fn ask(&mut self, now: Time, question: Question, asker: Asker) {
        let id = self.queue_ask(now, question, asker);
        self.put_ask(now, id);
    }

    /// Files a question without putting it, so that the caller can note its id first.
    pub(super) fn queue_ask(&mut self, now: Time, question: Question, asker: Asker) -> AskId {
        self.locator.last_ask += 1;
        let (id, deadline) = (AskId(self.locator.last_ask), now + self.config.request_timeout);
        let ask = Ask {
            question,
            asker,
            deadline,
            is_sent: false,
            has_seen_leader: false,
            failures: 0,
            last_error: None,
        };
        self.locator.asks.insert(id, ask);
        id
    }

    pub(super) fn put_ask(&mut self, now: Time, id: AskId) {
        if let Life::Finished(cause) = &self.life {
            return self.conclude(now, id, Err(cause.clone()));
        }
        let Some(ask) = self.locator.asks.get_mut(&id).filter(|ask| !ask.is_sent) else { return };
        self.timers.set(super::Timer::Network(NetworkTimer::Ask(id)), ask.deadline);
        let conn = match self.locator.link {
            Link::Open(conn, _) => conn,
            Link::Dormant if self.has_secret() => return self.dial_locator(now),
            Link::Dormant | Link::Resting | Link::Dialing(_) => return,
        };
        ask.is_sent = true;
        let has_seen_leader = std::mem::take(&mut ask.has_seen_leader);
        let (question, peer) = (ask.question.clone(), &self.peers[&conn]);
        if matches!(question, Question::Secret) && peer.secret_version == self.secrets.version {
            return self.conclude(now, id, Ok(Answer::Done));
        }
        let request =
            question.check_support(peer.connection.server()).and_then(|()| match question {
                // Without a leader this query crashes the connection, and all requests on it.
                Question::Request(Request::QueryPublisherSequence { stream, .. })
                    if !has_seen_leader =>
                {
                    Ok(Request::Metadata { streams: vec![stream] })
                }
                Question::Request(request) => Ok(request),
                Question::HasPartitions { super_stream, .. } => {
                    Ok(Request::Partitions { super_stream })
                }
                Question::Secret => self.config.login.request(),
                Question::Store { reference, stream, offset } => {
                    let query = Request::QueryOffset {
                        reference: reference.clone(),
                        stream: stream.clone(),
                    };
                    self.send(conn, &ClientFrame::StoreOffset { reference, stream, offset });
                    Ok(query)
                }
            });
        match request {
            Ok(request) => self.request(now, conn, request, Tag::Ask(id)),
            Err(error) => self.conclude(now, id, Err(error)),
        }
    }

    pub(super) fn cancel_ask(&mut self, id: AskId) -> Option<(Question, Asker)> {
        self.set_timer(NetworkTimer::Ask(id), None);
        self.locator.asks.remove(&id).map(|ask| (ask.question, ask.asker))
    }

    pub(super) fn tick_ask(&mut self, now: Time, id: AskId) {
        let Some(ask) = self.locator.asks.get(&id) else { return };
        if now < ask.deadline {
            return self.put_ask(now, id);
        }
        let message = format!("no answer in {:?}", self.config.request_timeout);
        let error = match self.locator.last_error.as_ref().or(ask.last_error.as_ref()) {
            Some(last) => last.clone().context(message),
            None => Error::new(ErrorKind::Timeout, message),
        };
        self.conclude(now, id, Err(error));
    }

    pub(super) fn ask_answered(
        &mut self,
        now: Time,
        conn: ConnId,
        id: AskId,
        answer: Result<Response>,
    ) {
        let response = match answer {
            // A node that does not answer is no use as a locator, however lively its heartbeats.
            Err(error) if error.kind() == ErrorKind::Timeout => return self.lose(now, conn, error),
            response => response,
        };
        let Some(ask) = self.locator.asks.get_mut(&id) else { return };
        let answer = match (&ask.question, response.and_then(Answer::from_response)) {
            (&Question::Store { offset, .. }, Ok(stored)) => {
                let is_stored = stored == Answer::Number(Some(offset));
                let not_stored = || Error::new(ErrorKind::Unavailable, "the offset was not stored");
                is_stored.then_some(Answer::Done).ok_or_else(not_stored)
            }
            (
                Question::Request(Request::QueryPublisherSequence { .. }),
                Ok(Answer::Topology(Topology { leader, .. })),
            ) => {
                if leader.is_some() {
                    (ask.is_sent, ask.has_seen_leader) = (false, true);
                    return self.put_ask(now, id);
                }
                Err(Code::STREAM_NOT_AVAILABLE.into())
            }
            (
                Question::Request(Request::CreateSuperStream { name, partitions, .. }),
                Err(error),
            ) if Code::of(&error) == Some(Code::STREAM_ALREADY_EXISTS) => {
                let (super_stream, wanted) = (name.clone(), partitions.clone());
                ask.question = Question::HasPartitions { super_stream, wanted };
                ask.is_sent = false;
                return self.put_ask(now, id);
            }
            (Question::HasPartitions { wanted, .. }, found) => check_partitions(wanted, found),
            (_, answer) => answer,
        };
        match answer {
            // A placement has a back-off of its own.
            Err(error) if error.is_retryable() && !matches!(ask.asker, Asker::Placement(_)) => {
                let again = now + self.config.backoff.delay(ask.failures, &mut self.rng);
                let again = again.min(ask.deadline);
                (ask.is_sent, ask.failures, ask.last_error) =
                    (false, ask.failures + 1, Some(error));
                self.set_timer(NetworkTimer::Ask(id), again);
            }
            answer => self.conclude(now, id, answer),
        }
    }

    pub(super) fn fail_asks(&mut self, now: Time, cause: &Error) {
        for id in self.locator.asks.keys().copied().collect::<Vec<_>>() {
            self.conclude(now, id, Err(cause.clone()));
        }
    }

    fn conclude(&mut self, now: Time, id: AskId, answer: Result<Answer>) {
        let Some((question, asker)) = self.cancel_ask(id) else { return };
        let answer = answer.map_err(|mut error| {
            if let Link::Open(conn, _) | Link::Dialing(conn) = self.locator.link
                && let Some(peer) = self.peers.get(&conn)
            {
                error = error.at(peer.connection.endpoint());
            }
            question.subject().into_iter().fold(error, Error::about)
        });
        if let Ok(Answer::Topology(topology)) = &answer {
            self.learn_nodes(topology);
        }
        match asker {
            Asker::Application(request) => self.answer(request, answer),
            Asker::Placement(member) => self.located(now, member, answer),
            Asker::Secret(update) => self.secret_answered(now, *update, answer),
            Asker::Consumer(consumer, purpose) => {
                self.notices
                    .push_back((Member::Consumer(consumer), Notice::Answered(purpose, answer)));
            }
        }
    }

    /// With these a client outlives its only seed.
    fn learn_nodes(&mut self, topology: &Topology) {
        if matches!(self.config.addressing, Addressing::LoadBalancer) {
            return;
        }
        for node in topology.leader.iter().chain(&topology.replicas) {
            let address = self.address_of(node);
            let candidates = &mut self.locator.candidates;
            if candidates.len() < self.config.max_nodes && !candidates.contains(&address) {
                candidates.push(address);
            }
        }
    }

    pub(super) fn dial_locator(&mut self, now: Time) {
        let Locator { candidates, next_candidate, .. } = &mut self.locator;
        let address = candidates[*next_candidate % candidates.len()].clone();
        *next_candidate = *next_candidate % candidates.len() + 1;
        self.locator.link = Link::Dialing(self.dial(now, Duty::Locator, None, address));
    }

    pub(super) fn locator_opened(&mut self, now: Time, conn: ConnId) {
        let connection = &self.peers[&conn].connection;
        let endpoint = connection.endpoint().clone();
        if let Some(node) = connection.server().advertised.clone() {
            self.aliases.retain(|_, alias| *alias != endpoint);
            self.aliases.insert(node, endpoint.clone());
        }
        (self.locator.link, self.locator.last_error) = (Link::Open(conn, now), None);
        self.report_first_connection(Ok(()));
        self.announce(Subject::Connection, State::Connected(endpoint));
        for id in self.locator.asks.keys().copied().collect::<Vec<_>>() {
            self.put_ask(now, id);
        }
    }

    pub(super) fn lose_locator(&mut self, now: Time, conn: ConnId, cause: Error) {
        let was_open_since = match self.locator.link {
            Link::Open(open, since) if open == conn => Some(since),
            Link::Dialing(dialing) if dialing == conn => None,
            _ => return,
        };
        let locator = &mut self.locator;
        if was_open_since.is_some_and(|since| now - since >= self.config.backoff.max) {
            locator.failures = 0;
        }
        locator.failures += 1;
        locator.link = Link::Resting;
        let rounds = locator.failures / locator.candidates.len() as u32;
        let has_untried = !locator.failures.is_multiple_of(locator.candidates.len() as u32);
        // A refusal says more than a closed port does.
        let earlier =
            locator.last_error.take().filter(|e| !e.is_retryable() && !locator.has_reported);
        let cause = earlier.unwrap_or(cause);
        locator.last_error = Some(cause.clone());
        if !locator.has_reported && has_untried {
            return self.dial_locator(now);
        }
        if !locator.has_reported || !self.config.recovery {
            self.life = Life::Failing(cause);
            return;
        }
        if was_open_since.is_some() {
            self.counters.recoveries += 1;
            self.announce(Subject::Connection, State::Recovering(cause.clone()));
            self.recall_asks(now, &cause);
        } else if !cause.is_retryable() && !has_untried {
            // Retrying a refused password would only fill the broker's log.
            self.locator.link = Link::Dormant;
            self.announce(Subject::Connection, State::Recovering(cause.clone()));
            return self.fail_asks(now, &cause);
        }
        let delay = self.config.backoff.delay(rounds.saturating_sub(1), &mut self.rng);
        self.set_timer(NetworkTimer::Redial, if has_untried { now } else { now + delay });
    }

    /// Takes back the questions that were on a lost connection.
    fn recall_asks(&mut self, now: Time, cause: &Error) {
        let mut unsafe_to_repeat = Vec::new();
        for (&id, ask) in self.locator.asks.iter_mut().filter(|(_, ask)| ask.is_sent) {
            ask.is_sent = false;
            unsafe_to_repeat.extend((!ask.question.is_safe_to_repeat()).then_some(id));
        }
        for id in unsafe_to_repeat {
            self.conclude(now, id, Err(cause.clone().context("it may or may not be deleted")));
        }
    }

    pub(super) fn close_locator(&mut self, now: Time) {
        self.set_timer(NetworkTimer::Redial, None);
        if let Link::Open(conn, _) | Link::Dialing(conn) = self.locator.link {
            self.close_if_unused(now, conn);
        }
        self.locator.link = Link::Dormant;
    }

    pub(super) fn report_first_connection(&mut self, result: Result<()>) {
        if !std::mem::replace(&mut self.locator.has_reported, true) {
            self.output.emit(Event::Connected(result));
        }
    }
}
