//! Finding nodes, giving them up, and choosing the one in use.

use super::links::{Role, is_refusal};
use super::nodes::{Control, NodeKey, RETIRED};
use super::{ClientMachine, Event, Phase, Timer};
use crate::disque::wire::Hello;
use crate::disque::{Greeting, NodeStatus, Strategy};
use crate::machine::ConnId;
use crate::time::Time;
use crate::{Endpoint, Error, ErrorKind, Result, State};

impl ClientMachine {
    /// Every known node.
    pub fn nodes(&self) -> Vec<NodeStatus> {
        self.nodes.statuses()
    }

    /// Whether [`Route::Only`](super::Route::Only) can lead to `endpoint`.
    pub fn knows(&self, endpoint: &Endpoint) -> bool {
        self.nodes.at(endpoint).is_some()
    }

    /// Makes an eligible node the one in use, until the strategy chooses another.
    pub fn switch_to(&mut self, now: Time, endpoint: &Endpoint) -> Result<()> {
        if !self.nodes().iter().any(|node| node.endpoint == *endpoint && node.is_eligible()) {
            let why = "the node is unknown, not connected, suspected down or leaving";
            return Err(Error::new(ErrorKind::Unavailable, why).at(endpoint));
        }
        self.use_node(now, endpoint, true);
        Ok(())
    }

    /// Whether there was an address left to try.
    pub(super) fn try_next_address(&mut self, now: Time) -> bool {
        let Phase::Starting { untried } = &mut self.phase else { return false };
        untried.pop().map(|key| self.dial(now, key)).is_some()
    }

    pub(super) fn dial(&mut self, now: Time, key: NodeKey) {
        self.nodes[key].control = Control::Opening(self.open_link(now, key, Role::Control));
    }

    pub(super) fn on_node_ready(&mut self, now: Time, key: NodeKey, greeting: &Greeting) {
        let Control::Opening(conn) = self.nodes[key].control else { return };
        let id = greeting.hello.id;
        self.nodes[key].note_greeting(greeting);
        for twin in self.nodes.filter(|node| id.is_some() && node.id == id) {
            if self.nodes[twin].is_ready() {
                return self.set_aside(now, key);
            } else if twin != key {
                self.set_aside(now, twin);
            }
        }
        self.nodes[key].control = Control::Ready(conn);
        self.nodes[key].failure = None;
        if matches!(self.phase, Phase::Starting { .. }) {
            self.phase = Phase::Running;
            self.output.emit(Event::Connected(Ok(())));
            for other in self.nodes.filter(|node| node.control == Control::Down) {
                self.dial(now, other);
            }
        }
        if self.nodes.current().is_none() {
            // The work that this sets going may be for a node that only the greeting tells of.
            self.learn_nodes(now, key, greeting.hello.clone());
            self.use_node(now, &self.nodes[key].endpoint.clone(), true);
        }
        self.on_greeting(now, key, greeting);
        self.advance(now);
    }

    pub(super) fn on_heartbeat(&mut self, now: Time, key: NodeKey, greeting: &Greeting) {
        self.nodes[key].note_greeting(greeting);
        self.on_greeting(now, key, greeting);
    }

    /// Moves on from a node that has said that it is being retired, if there is another.
    pub(super) fn on_leaving(&mut self, now: Time, key: NodeKey) {
        self.nodes[key].is_leaving = true;
        self.review(now);
    }

    /// Gives up a node after the failure of its connection `conn`, and plans its repair.
    pub(super) fn lose_node(&mut self, now: Time, key: NodeKey, conn: ConnId, cause: &Error) {
        // A reply that is too large says nothing of the node, so the work on its lanes goes on.
        let spares_lanes =
            cause.kind() == ErrorKind::TooLarge && self.nodes[key].ready_control() == Some(conn);
        let is_refusal = is_refusal(cause);
        let (was_current, was_ready) =
            (self.nodes.current() == Some(key), self.nodes[key].is_ready());
        self.nodes[key].control = if is_refusal { Control::Refused } else { Control::Down };
        self.nodes[key].failure = Some(cause.clone());
        if was_current {
            // The loss of a lane may have begun the same interruption.
            self.counts.recoveries += u64::from(self.config.recovery && self.outage.is_none());
            self.nodes.set_current(None);
        }
        match spares_lanes {
            true => self.drop_link(now, conn, cause),
            false => self.drop_links_of(now, key, cause),
        }
        // A closed port says less than another node's refusal does.
        let knows_better = self.outage.as_ref().is_some_and(|known| !known.is_retryable());
        if self.nodes.current().is_none() && (is_refusal || !knows_better) {
            self.outage = Some(cause.clone());
        }
        if matches!(self.phase, Phase::Starting { .. }) {
            if !self.try_next_address(now) {
                self.finish(now, self.outage.clone());
            }
            return;
        }
        for alias in self.nodes.filter(|node| was_ready && node.control == Control::Alias) {
            self.nodes[alias].id = None;
            self.dial(now, alias);
        }
        let is_hopeless = self.nodes.find(|node| node.control != Control::Refused).is_none();
        if is_hopeless || (was_current && !self.config.recovery) {
            return self.finish(now, Some(cause.clone()));
        }
        if !is_refusal {
            let delay = self.config.backoff.delay(self.nodes[key].failures, &mut self.rng);
            self.nodes[key].failures = self.nodes[key].failures.saturating_add(1);
            self.timers.set(Timer::Redial(key), now + delay);
        }
        if was_current {
            self.announce_node_in_use(State::Recovering(cause.clone()));
            self.review(now);
        }
        if was_ready || is_refusal {
            self.advance(now);
        }
    }

    /// Lets the strategy choose, or leaves a node that is lost or leaving.
    pub(super) fn review(&mut self, now: Time) {
        let current = self.nodes.current();
        if self.nodes.len() == 1 && current.is_some() {
            return;
        }
        let (nodes, strategy) = (self.nodes.statuses(), &self.config.strategy);
        let must_move = current.is_none_or(|key| self.nodes[key].is_leaving);
        let choice = match must_move {
            true => strategy
                .replace(&nodes, &mut self.rng)
                .filter(|node| current.is_none() || node.priority < RETIRED),
            false => strategy.prefer(&nodes, &mut self.rng),
        };
        // The random strategy would tell of a change after every fetch.
        let is_news = must_move || !matches!(strategy, Strategy::Random);
        if matches!(strategy, Strategy::Custom(_)) {
            self.output.emit(Event::Consult);
        }
        if let Some(node) = choice {
            self.use_node(now, &node.endpoint, is_news);
        }
    }

    fn use_node(&mut self, now: Time, endpoint: &Endpoint, is_news: bool) {
        let key = self.nodes.at(endpoint);
        if key != self.nodes.current() {
            self.nodes.set_current(key);
            self.outage = None;
            if is_news {
                self.announce_node_in_use(State::Connected(endpoint.clone()));
            }
            self.advance(now);
        }
    }

    fn on_greeting(&mut self, now: Time, key: NodeKey, greeting: &Greeting) {
        self.nodes[key].failures = 0;
        if self.nodes.current() == Some(key) {
            self.learn_nodes(now, key, greeting.hello.clone());
        }
        self.review(now);
    }

    /// Brings the table into line with the view of the node in use.
    fn learn_nodes(&mut self, now: Time, reporter: NodeKey, mut hello: Hello) {
        let is_listed = |id| hello.nodes.iter().any(|listed| Some(listed.id) == id);
        for key in self.nodes.filter(|n| !n.is_configured && !n.is_ready() && !is_listed(n.id)) {
            self.set_aside(now, key);
        }
        hello.fill_empty_hosts(&self.nodes[reporter].endpoint);
        for listed in &hello.nodes {
            let endpoint = Endpoint::new(&listed.host, listed.port);
            let by_id = self.nodes.find(|n| n.id == Some(listed.id) && n.control != Control::Alias);
            // A node that came back at a new address is found there afresh.
            let has_moved = |key: &NodeKey| {
                let node = &self.nodes[*key];
                !node.is_configured && !node.is_ready() && node.endpoint != endpoint
            };
            let moved = by_id.filter(has_moved);
            if let Some(key) = moved {
                self.set_aside(now, key);
            }
            let by_address = self.nodes.at(&endpoint);
            let key = match by_id.filter(|_| moved.is_none()).or(by_address) {
                Some(key) => key,
                None if self.config.discovery && self.nodes.len() < self.config.max_nodes => {
                    let key = self.nodes.add(endpoint, Some(listed.id));
                    self.dial(now, key);
                    key
                }
                None => continue,
            };
            // A node that is joining is listed under a temporary id beside its real one.
            if *self.nodes[key].id.get_or_insert(listed.id) == listed.id {
                self.nodes[key].reported_priority = listed.priority;
            }
        }
    }

    /// Stops dialling an entry that is not ready. A discovered one is forgotten, and a configured
    /// one is kept in case the connection through the node's other address fails.
    fn set_aside(&mut self, now: Time, key: NodeKey) {
        self.nodes[key].control = Control::Alias;
        self.drop_links_of(now, key, &Error::closed("connection"));
        self.timers.set(Timer::Redial(key), None);
        self.timers.set(Timer::Rest(key), None);
        if !self.nodes[key].is_configured {
            self.nodes.remove(key);
            self.timers.set(Timer::Advance, Time::ZERO);
        }
    }
}
