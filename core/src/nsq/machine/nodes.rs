//! The nsqd of one consumer: which there are, and when to dial each again.

use std::collections::BTreeMap;
use std::mem;

use super::context::{Chore, Context, Owner, Timer, is_final};
use crate::machine::{ConnId, ConsumerId};
use crate::nsq::config::add_once;
use crate::nsq::wire::lookup::Query;
use crate::nsq::wire::{Identify, Name, Negotiated};
use crate::time::Time;
use crate::{Backoff, Endpoint, Error};

#[derive(Debug)]
pub(super) struct Nodes {
    consumer: ConsumerId,
    topic: Name,
    identify: Identify,
    nodes: BTreeMap<Endpoint, Node>,
    excluded: Vec<Endpoint>,
    lookupd: Vec<Endpoint>,
    /// Polls since a connection was last lost. The fewer, the sooner the next.
    calm_polls: u32,
}

#[derive(Debug)]
struct Node {
    origin: Origin,
    failures: u32,
    stage: Stage,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Origin {
    /// Discovered, but in no answer since the last poll began.
    Unlisted,
    /// Discovered: it is dialled again only when it is listed again.
    Listed,
    Configured,
}

#[derive(Debug)]
enum Stage {
    Dialing(ConnId),
    Subscribing(ConnId, Negotiated),
    Subscribed { conn: ConnId, since: Time },
    Resting { until: Time, has_refused: bool },
}

/// What a connection was when it ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Loss {
    Subscription,
    FirstAttempt,
    Retry,
}

impl Nodes {
    pub(super) fn start(
        cx: &mut Context,
        now: Time,
        consumer: ConsumerId,
        topic: Name,
        identify: Identify,
        excluded: Vec<Endpoint>,
    ) -> Self {
        let (nodes, lookupd) = (BTreeMap::new(), cx.config.lookupd.clone());
        let mut this = Self { consumer, topic, identify, nodes, excluded, lookupd, calm_polls: 0 };
        for nsqd in cx.config.nsqd.clone() {
            this.add(cx, now, nsqd, Origin::Configured);
        }
        this.poll(cx, now);
        this
    }

    pub(super) fn add_nsqd(&mut self, cx: &mut Context, now: Time, nsqd: Endpoint) {
        self.excluded.retain(|excluded| *excluded != nsqd);
        self.add(cx, now, nsqd, Origin::Configured);
    }

    /// Forgets an nsqd for good, and returns its connection.
    pub(super) fn remove_nsqd(&mut self, nsqd: Endpoint) -> Option<ConnId> {
        let node = self.nodes.remove(&nsqd);
        add_once(&mut self.excluded, nsqd);
        node?.conn()
    }

    pub(super) fn add_lookupd(&mut self, cx: &mut Context, now: Time, lookupd: Endpoint) {
        add_once(&mut self.lookupd, lookupd);
        self.poll(cx, now);
    }

    pub(super) fn remove_lookupd(&mut self, cx: &mut Context, lookupd: &Endpoint) {
        self.lookupd.retain(|known| known != lookupd);
        cx.stop_asking(|open| open.owner == self.owner() && open.endpoint == *lookupd);
    }

    /// Forgets every nsqd and nsqlookupd, and returns the connections to the former.
    pub(super) fn clear(&mut self, cx: &mut Context) -> Vec<ConnId> {
        self.lookupd.clear();
        cx.stop_asking(|open| open.owner == self.owner());
        mem::take(&mut self.nodes).values().filter_map(Node::conn).collect()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    /// Whether an nsqlookupd, or an nsqd that has not failed yet, has still to answer.
    pub(super) fn is_trying(&self, cx: &Context) -> bool {
        let is_new = |node: &Node| {
            node.failures == 0 && matches!(node.stage, Stage::Dialing(_) | Stage::Subscribing(..))
        };
        self.nodes.values().any(is_new) || cx.is_asking(self.owner())
    }

    /// Whether every nsqd has refused for a reason that trying again will not change.
    pub(super) fn have_all_refused(&self) -> bool {
        self.nodes
            .values()
            .all(|node| matches!(node.stage, Stage::Resting { has_refused: true, .. }))
    }

    pub(super) fn poll(&mut self, cx: &mut Context, now: Time) {
        // A connected nsqd is kept when it is no longer listed, since it may still hold messages.
        self.nodes.retain(|_, node| node.origin != Origin::Unlisted || node.conn().is_some());
        for node in self.nodes.values_mut().filter(|node| node.origin == Origin::Listed) {
            node.origin = Origin::Unlisted;
        }
        for lookupd in &self.lookupd {
            cx.ask(now, self.owner(), lookupd, Query::Topic(self.topic.clone()));
        }
        if !self.lookupd.is_empty() {
            let pace = Backoff { max: cx.config.lookupd_interval, ..cx.config.backoff };
            let next = now + pace.delay(self.calm_polls, &mut cx.rng);
            self.calm_polls = self.calm_polls.saturating_add(1);
            cx.timers.set(Timer::Consumer(self.consumer, Chore::Poll), next);
        }
    }

    pub(super) fn on_listed(&mut self, cx: &mut Context, now: Time, listed: Vec<Endpoint>) {
        listed.into_iter().for_each(|nsqd| self.add(cx, now, nsqd, Origin::Listed));
    }

    pub(super) fn redial(&mut self, cx: &mut Context, now: Time) {
        let owner = self.owner();
        for (nsqd, node) in &mut self.nodes {
            match (node.origin, &node.stage) {
                (Origin::Configured, &Stage::Resting { until, .. }) if until > now => {
                    cx.timers.set_no_later(Timer::Consumer(self.consumer, Chore::Redial), until);
                }
                (Origin::Configured, Stage::Resting { .. }) => {
                    let conn = cx.dial(now, owner, nsqd.clone(), self.identify.clone());
                    node.stage = Stage::Dialing(conn);
                }
                _ => {}
            }
        }
    }

    pub(super) fn on_ready(&mut self, conn: ConnId, negotiated: Negotiated) {
        if let Some(node) = self.find(conn) {
            node.stage = Stage::Subscribing(conn, negotiated);
        }
    }

    /// Returns what the handshake had granted, if a SUB was waiting for its reply.
    pub(super) fn on_subscribed(&mut self, now: Time, conn: ConnId) -> Option<Negotiated> {
        let node = self.find(conn)?;
        let Stage::Subscribing(_, negotiated) = &mut node.stage else { return None };
        let negotiated = mem::take(negotiated);
        node.stage = Stage::Subscribed { conn, since: now };
        Some(negotiated)
    }

    pub(super) fn on_lost(
        &mut self,
        cx: &mut Context,
        now: Time,
        conn: ConnId,
        cause: &Error,
    ) -> Option<Loss> {
        let node = self.find(conn)?;
        let loss = match node.stage {
            Stage::Subscribed { since, .. } => {
                node.failures = if cx.has_lasted(now, since) { 0 } else { node.failures };
                Loss::Subscription
            }
            _ if node.failures == 0 => Loss::FirstAttempt,
            _ => Loss::Retry,
        };
        let until = now + cx.config.backoff.delay(node.failures, &mut cx.rng);
        let has_refused = loss != Loss::Subscription && is_final(cause);
        node.failures = node.failures.saturating_add(1);
        node.stage = Stage::Resting { until, has_refused };
        let failures = node.failures;
        let chore = match (node.origin, loss) {
            (Origin::Configured, _) => Chore::Redial,
            (_, Loss::Subscription) => {
                self.calm_polls = failures.min(self.calm_polls);
                Chore::Poll
            }
            _ => return Some(loss),
        };
        cx.timers.set_no_later(Timer::Consumer(self.consumer, chore), until);
        Some(loss)
    }

    fn add(&mut self, cx: &mut Context, now: Time, nsqd: Endpoint, origin: Origin) {
        if self.excluded.contains(&nsqd) {
            return;
        }
        let owner = self.owner();
        let stage = Stage::Resting { until: now, has_refused: false };
        let node = self.nodes.entry(nsqd.clone()).or_insert(Node { origin, failures: 0, stage });
        node.origin = node.origin.max(origin);
        if node.conn().is_none() {
            node.stage = Stage::Dialing(cx.dial(now, owner, nsqd, self.identify.clone()));
        }
    }

    fn find(&mut self, conn: ConnId) -> Option<&mut Node> {
        self.nodes.values_mut().find(|node| node.conn() == Some(conn))
    }

    fn owner(&self) -> Owner {
        Owner::Consumer(self.consumer)
    }
}

impl Node {
    fn conn(&self) -> Option<ConnId> {
        match self.stage {
            Stage::Dialing(conn) | Stage::Subscribing(conn, _) | Stage::Subscribed { conn, .. } => {
                Some(conn)
            }
            Stage::Resting { .. } => None,
        }
    }
}
