//! A whole Disque client as a sans-IO machine.
//!
//! A blocked command holds up all behind it, so each kind of work has connections of its own. The
//! client keeps a *control* connection to every node, for heartbeats and for commands that never
//! block. Jobs are added over one more, and each GETJOB under way has one to itself.

mod cluster;
mod event;
mod fetchers;
mod fetching;
mod links;
mod nodes;
mod prefetch;
mod producers;
mod requests;
mod settlements;

use std::collections::{BTreeMap, BTreeSet};

use bytes::BytesMut;
use fastrand::Rng;

pub use self::event::{Event, Response, Route};
use self::fetchers::Fetcher;
pub use self::fetchers::{Fetch, Source, Take};
use self::links::Link;
use self::nodes::{NodeKey, Nodes};
pub use self::prefetch::FetchLimits;
use self::producers::Producer;
pub use self::producers::{Message, ProducerOptions};
use self::requests::Requests;
use self::settlements::Settlements;
use super::Config;
use crate::buffer::WriteQueue;
use crate::machine::{Action, ConnId, ConsumerId, Input, Machine, Output, ProducerId, RequestId};
use crate::time::{Time, Timers};
use crate::{Error, ErrorKind, Result, State, StateChange, Statistics, Subject};

/// A Disque client without I/O: discovery, failover, node switching, flow control.
///
/// Commands may be given at once; they wait for a node, within their deadlines.
///
/// ```
/// use tickmq_core::disque::{ClientMachine, Config};
/// use tickmq_core::machine::{Action, Machine};
/// use tickmq_core::time::Time;
///
/// let mut machine = ClientMachine::new(Config::from_url("disque://localhost")?, 7, Time::ZERO)?;
/// assert!(matches!(machine.poll_action(), Some(Action::Connect(..))));
/// # Ok::<(), tickmq_core::Error>(())
/// ```
#[derive(Debug)]
pub struct ClientMachine {
    config: Config,
    rng: Rng,
    phase: Phase,
    output: Output<Event>,
    timers: Timers<Timer>,
    nodes: Nodes,
    links: BTreeMap<ConnId, Link>,
    requests: Requests,
    producers: BTreeMap<ProducerId, Producer>,
    /// The producers that have a batch to write.
    due: BTreeSet<ProducerId>,
    fetchers: BTreeMap<ConsumerId, Fetcher>,
    /// The connections whose GETJOB nobody waits for any more.
    orphans: BTreeSet<ConnId>,
    settlements: Settlements,
    /// Why work is waiting, for the errors of whatever times out meanwhile.
    outage: Option<Error>,
    /// Includes the counts of producers that are gone.
    counts: Statistics,
}

#[derive(Debug)]
enum Phase {
    /// Trying the configured addresses, the last first.
    Starting {
        untried: Vec<NodeKey>,
    },
    Running,
    Closing,
    Finished(Option<Error>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Link(ConnId),
    Idle(ConnId),
    Redial(NodeKey),
    /// The end of a node's rest after one of its working connections failed.
    Rest(NodeKey),
    Request(RequestId),
    Flush(RequestId),
    Sweep(ProducerId),
    /// A producer needs a connection, and a send has no clock to open one by.
    Producers,
    /// One [`ClientMachine::advance`] for all the connections that were lost in one turn.
    Advance,
    Fetcher(ConsumerId),
    FetchDeadline(ConsumerId),
    Close,
}

impl ClientMachine {
    /// Starts to connect. [`Event::Connected`] tells how that went.
    pub fn new(config: Config, seed: u64, now: Time) -> Result<Self> {
        config.validate()?;
        let (mut rng, mut nodes) = (Rng::with_seed(seed), Nodes::default());
        let configured = config.nodes.iter().map(|(endpoint, _)| nodes.add(endpoint.clone(), None));
        let mut untried: Vec<_> = configured.collect();
        rng.shuffle(&mut untried);
        let settlements = Settlements::new(config.max_settlements);
        let mut machine = Self {
            config,
            rng,
            phase: Phase::Starting { untried },
            output: Output::default(),
            timers: Timers::default(),
            nodes,
            links: BTreeMap::new(),
            requests: Requests::default(),
            producers: BTreeMap::new(),
            due: BTreeSet::new(),
            fetchers: BTreeMap::new(),
            orphans: BTreeSet::new(),
            settlements,
            outage: None,
            counts: Statistics::default(),
        };
        machine.try_next_address(now);
        Ok(machine)
    }

    /// Fails once the client takes no new work.
    #[inline]
    fn check_open(&self) -> Result<()> {
        match &self.phase {
            Phase::Starting { .. } | Phase::Running => Ok(()),
            Phase::Finished(Some(cause)) => Err(cause.clone()),
            Phase::Closing | Phase::Finished(None) => Err(Error::closed("client")),
        }
    }

    #[inline]
    fn check_size(&self, bytes: usize) -> Result<()> {
        let max = self.config.max_frame_bytes;
        if bytes > max {
            return Err(Error::too_large(bytes, "max_frame_bytes", max));
        }
        Ok(())
    }

    fn check_words(words: usize) -> Result<()> {
        /// The server closes the connection on a command with more.
        const MAX_WORDS: usize = 1 << 20;
        if words > MAX_WORDS {
            let why = format!("the server takes {MAX_WORDS} words in a command, not {words}");
            return Err(Error::new(ErrorKind::TooLarge, why));
        }
        Ok(())
    }

    /// Sets all waiting work going, after a change in the nodes or their connections.
    fn advance(&mut self, now: Time) {
        self.send_waiting_requests(now);
        self.offer_settlements();
        self.offer_batches(now);
        for id in self.fetchers.keys().copied().collect::<Vec<_>>() {
            self.tend_fetcher(now, id);
        }
    }

    fn on_timer(&mut self, now: Time, timer: Timer) {
        match timer {
            Timer::Link(conn) => self.tick_link(now, conn),
            Timer::Idle(conn) => _ = self.remove_link(conn),
            Timer::Redial(node) => self.dial(now, node),
            Timer::Rest(node) => self.end_rest(now, node),
            Timer::Request(request) => self.expire_request(request),
            Timer::Flush(request) => self.expire_flush(request),
            Timer::Sweep(producer) => self.sweep_producer(now, producer),
            Timer::Producers => self.offer_batches(now),
            Timer::Advance => self.advance(now),
            Timer::Fetcher(id) => self.tend_fetcher(now, id),
            Timer::FetchDeadline(id) => self.expire_fetcher(now, id),
            Timer::Close => self.finish(now, None),
        }
    }

    /// An error for work whose deadline has passed, with its node and the likely cause. `conn` is
    /// where the work was sent, if it was.
    fn timeout(&self, what: &str, route: &Route, conn: Option<ConnId>) -> Error {
        let link = conn.and_then(|conn| self.links.get(&conn));
        let key = link.map(|link| link.node).or_else(|| match route {
            Route::Only(endpoint) => self.nodes.at(endpoint),
            _ => self.nodes.resolve(route),
        });
        let cause = match key {
            Some(key) if Some(key) != self.nodes.current() => &self.nodes[key].failure,
            _ => &self.outage,
        };
        let error = Error::timeout(format!("{what} in time"), cause.as_ref());
        key.iter().fold(error, |error, &key| error.at(&self.nodes[key].endpoint))
    }

    fn announce(&mut self, subject: Subject, state: State) {
        self.output.emit(Event::State(StateChange { subject, state }));
    }

    /// Tells of the connection, and so of every producer and consumer that follows it.
    fn announce_node_in_use(&mut self, state: State) {
        let producers = self.producers.values().filter_map(Producer::as_follower);
        let consumers = self.fetchers.values().filter_map(Fetcher::as_follower);
        for subject in [Subject::Connection].into_iter().chain(producers).chain(consumers) {
            self.output.emit(Event::State(StateChange { subject, state: state.clone() }));
        }
    }

    /// Tells of a new producer or consumer, if its node is at work.
    fn announce_opened(&mut self, subject: Subject, route: &Route) {
        if let Some(node) = self.nodes.resolve(route).filter(|_| self.outage.is_none()) {
            self.announce(subject, State::Connected(self.nodes[node].endpoint.clone()));
        }
    }

    fn after_input(&mut self, now: Time) {
        self.answer_flushes();
        if matches!(self.phase, Phase::Closing)
            && self.producers.is_empty()
            && self.requests.is_empty()
            && self.orphans.is_empty()
            && self.settlements.is_empty()
        {
            self.finish(now, None);
        }
    }

    /// Gives everything that is still open its outcome, and disconnects.
    fn finish(&mut self, now: Time, failure: Option<Error>) {
        let cause = match (&self.phase, &failure) {
            (Phase::Finished(_), _) => return,
            (_, Some(failure)) => failure.clone(),
            (_, None) => {
                self.timeout("the client was closed, and no answer came", &Route::Current, None)
            }
        };
        if matches!(self.phase, Phase::Starting { .. }) {
            let error = failure.clone().unwrap_or_else(|| Error::closed("client"));
            self.output.emit(Event::Connected(Err(error)));
        }
        self.phase = Phase::Finished(failure.clone());
        for id in self.fetchers.keys().copied().collect::<Vec<_>>() {
            self.end_fetcher(now, id, Err(cause.clone()));
        }
        for conn in self.links.keys().copied().collect::<Vec<_>>() {
            self.remove_link(conn);
        }
        self.nodes.disconnect_all();
        self.fail_producers(&cause);
        self.fail_requests(&cause);
        self.fail_settlements(&cause);
        self.timers = Timers::default();
        self.announce(Subject::Connection, State::Closed(failure));
    }
}

impl Machine for ClientMachine {
    type Event = Event;

    fn handle(&mut self, now: Time, input: Input) {
        match input {
            Input::Tick => {
                while let Some(timer) = self.timers.pop_due(now) {
                    self.on_timer(now, timer);
                }
            }
            Input::Connected(conn) => self.on_connected(conn),
            Input::Closed(conn, cause) => self.lose_link(now, conn, cause),
            Input::Abort(cause) => self.finish(now, Some(cause)),
        }
        self.after_input(now);
    }

    fn receive(&mut self, now: Time, conn: ConnId, bytes: &mut BytesMut) {
        self.read_link(now, conn, bytes);
        self.after_input(now);
    }

    fn transmit(&mut self, now: Time, conn: ConnId, out: &mut WriteQueue) {
        self.write_link(now, conn, out);
    }

    fn poll_action(&mut self) -> Option<Action> {
        self.output.poll_action()
    }

    fn poll_event(&mut self) -> Option<Event> {
        self.output.poll_event()
    }

    #[inline]
    fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    #[inline]
    fn deadline(&self) -> Option<Time> {
        self.timers.deadline()
    }

    fn close(&mut self, now: Time) {
        match self.phase {
            Phase::Starting { .. } => return self.finish(now, None),
            Phase::Running => self.phase = Phase::Closing,
            Phase::Closing | Phase::Finished(_) => return,
        }
        for id in self.fetchers.keys().copied().collect::<Vec<_>>() {
            self.stop_fetcher(now, id);
        }
        let sends = self.producers.values().map(Producer::timeout);
        let fetches = self.config.request_timeout.saturating_add(self.config.fetch_interval);
        self.timers.set(Timer::Close, now + sends.fold(fetches, Ord::max));
        for id in self.producers.keys().copied().collect::<Vec<_>>() {
            self.close_producer(id);
        }
        self.after_input(now);
    }

    #[inline]
    fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Finished(_))
    }

    fn statistics(&self) -> Statistics {
        let mut total = self.counts;
        self.producers.values().for_each(|producer| producer.add_to(&mut total));
        self.requests.add_to(&mut total);
        total.unread_bytes = self.fetchers.values().map(|it| it.unread_bytes).sum::<usize>() as u64;
        total.connections = self.links.values().filter(|link| link.is_connected).count() as u64;
        total
    }
}

/// A queue's name, for errors and changes of state.
pub(super) fn display_name(queue: &[u8]) -> std::borrow::Cow<'_, str> {
    String::from_utf8_lossy(queue)
}
