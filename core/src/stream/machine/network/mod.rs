//! A client's connections, and who sits on which.
//!
//! One connection, the `locator`, carries requests and nothing else, so that neither an alarm nor
//! a slow consumer holds them up. `placement` seats producers and consumers on the others.

mod locator;
mod peers;
mod placement;
mod secret;

use std::collections::{BTreeMap, VecDeque};

use fastrand::Rng;

pub(super) use self::locator::Question;
use self::locator::{AskId, Locator};
pub(super) use self::peers::Duty;
use self::peers::Peer;
use self::placement::Placement;
use self::secret::Secrets;
use super::consumer::{ConsumerTimer, Purpose};
use super::{Answer, Event};
use crate::machine::{ConnId, ConsumerId, Output, ProducerId, RequestId};
use crate::stream::Config;
use crate::stream::wire::ServerFrame;
use crate::time::{Time, Timers};
use crate::{Endpoint, Error, Result, State, StateChange, Statistics, Subject};

#[derive(Debug)]
pub(super) struct Network {
    pub(super) config: Config,
    pub(super) output: Output<Event>,
    pub(super) timers: Timers<Timer>,
    /// Holds the counts of members that are gone, too.
    pub(super) counters: Statistics,
    /// By stream and producer name, the highest id of messages that were given up. They may still
    /// reach the broker, which would then drop and confirm new messages with the same ids.
    pub(super) doubtful_ids: BTreeMap<(String, String), u64>,
    life: Life,
    rng: Rng,
    peers: BTreeMap<ConnId, Peer>,
    locator: Locator,
    placements: BTreeMap<Member, Placement>,
    notices: VecDeque<(Member, Notice)>,
    secrets: Secrets,
    /// For each advertised address, one at which the locator really reached that node.
    aliases: BTreeMap<Endpoint, Endpoint>,
}

#[derive(Debug)]
enum Life {
    Running,
    /// Waits for members to drain, then for connections to close.
    Closing,
    /// Something has happened that no member can survive.
    Failing(Error),
    Finished(Error),
}

/// Something that needs a seat on a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Member {
    Producer(ProducerId),
    Consumer(ConsumerId),
}

/// A publisher or subscription id on one connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Seat {
    pub(super) conn: ConnId,
    pub(super) slot: u8,
}

/// What the network tells a member.
#[derive(Debug)]
pub(super) enum Notice {
    /// Declare or subscribe now, and call `established` or `retry`.
    Seated(Seat),
    /// The broker agreed to a request on the member's seat.
    Agreed(Answer),
    Pushed(ServerFrame),
    /// The seat is gone. Another is being sought.
    Unseated,
    /// The seat is gone and there will be no other.
    Failed(Error),
    /// The locator's answer to a consumer's own question.
    Answered(Purpose, Result<Answer>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    Network(NetworkTimer),
    Sweep(ProducerId),
    Consumer(ConsumerId, ConsumerTimer),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum NetworkTimer {
    Connection(ConnId),
    Redial,
    Ask(AskId),
    Relocate(Member),
    OpenDeadline(Member),
    Secret,
}

impl Network {
    pub(super) fn new(config: Config, seed: u64, now: Time) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut net = Self {
            locator: Locator::new(&config, &mut rng),
            config,
            output: Output::default(),
            timers: Timers::default(),
            counters: Statistics::default(),
            doubtful_ids: BTreeMap::new(),
            life: Life::Running,
            rng,
            peers: BTreeMap::new(),
            placements: BTreeMap::new(),
            notices: VecDeque::new(),
            secrets: Secrets::default(),
            aliases: BTreeMap::new(),
        };
        if net.has_secret() {
            net.dial_locator(now)
        } else {
            net.output.emit(Event::SecretWanted)
        }
        net
    }

    pub(super) fn tick(&mut self, now: Time, timer: NetworkTimer) {
        match timer {
            NetworkTimer::Connection(conn) => self.tick_connection(now, conn),
            NetworkTimer::Redial => self.dial_locator(now),
            NetworkTimer::Ask(ask) => self.tick_ask(now, ask),
            NetworkTimer::Relocate(member) => self.locate(now, member),
            NetworkTimer::OpenDeadline(member) => self.give_up_opening(now, member),
            NetworkTimer::Secret => self.output.emit(Event::SecretWanted),
        }
    }

    pub(super) fn next_notice(&mut self) -> Option<(Member, Notice)> {
        self.notices.pop_front()
    }

    pub(super) fn answer(&mut self, request: RequestId, answer: Result<Answer>) {
        self.output.emit(Event::Answered(request, answer));
    }

    pub(super) fn require_running(&self) -> Result<()> {
        match &self.life {
            Life::Running => Ok(()),
            Life::Closing => Err(Error::closed("client")),
            Life::Failing(cause) | Life::Finished(cause) => Err(cause.clone()),
        }
    }

    /// Whether this call was the one that began the close.
    pub(super) fn start_closing(&mut self) -> bool {
        let was_running = matches!(self.life, Life::Running);
        if was_running {
            self.life = Life::Closing;
        }
        was_running
    }

    /// Once a closing client has no work left, closes its connections and then ends it.
    pub(super) fn finish_if_idle(&mut self, now: Time) {
        if matches!(self.life, Life::Closing)
            && self.placements.is_empty()
            && self.locator.is_idle()
        {
            self.close_locator(now);
            if self.peers.is_empty() {
                self.finish(None);
            }
        }
    }

    pub(super) fn take_fatal(&mut self) -> Option<Error> {
        let Life::Failing(cause) = &self.life else { return None };
        Some(cause.clone())
    }

    /// Drops every connection and fails every question. The members are the caller's to fail.
    pub(super) fn abort(&mut self, now: Time, cause: &Error) {
        if !self.is_finished() {
            self.drop_connections();
            self.finish(Some(cause.clone()));
            self.fail_asks(now, cause);
        }
    }

    #[inline]
    pub(super) fn is_finished(&self) -> bool {
        matches!(self.life, Life::Finished(_))
    }

    pub(super) fn statistics(&self) -> Statistics {
        let open = self.peers.values().filter(|peer| peer.connection.is_open());
        Statistics { connections: open.count() as u64, ..self.counters }
    }

    fn finish(&mut self, cause: Option<Error>) {
        let error = cause.clone().unwrap_or_else(|| Error::closed("client"));
        self.report_first_connection(Err(error.clone()));
        self.life = Life::Finished(error);
        self.timers = Timers::default();
        self.announce(Subject::Connection, State::Closed(cause));
    }

    fn announce(&mut self, subject: Subject, state: State) {
        self.output.emit(Event::State(StateChange { subject, state }));
    }

    fn set_timer(&mut self, timer: NetworkTimer, deadline: impl Into<Option<Time>>) {
        self.timers.set(Timer::Network(timer), deadline);
    }
}
