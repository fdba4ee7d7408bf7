//! Restoring the recorded topology after a reconnection.
//!
//! A pass declares every exchange, then every queue, then every binding, on the control channel.
//! A refusal costs only its own step. Consumers and sends wait for the first pass; further passes
//! follow while the broker still holds things for a connection that it has not yet found dead.
//! A queue whose node is down can stay so for days, so the passes for it leave out all the rest.

use std::collections::BTreeSet;
use std::time::Duration;

use super::channel::{Call, Step};
use super::link::Side;
use super::record::Record;
use super::{Answer, ClientMachine, Timer};
use crate::amqp::wire::{Method, MethodId};
use crate::amqp::{BrokerError, Connection, Request};
use crate::time::Time;
use crate::{Error, ErrorKind, Result, State, Subject};

/// A request that changes nothing. Its reply shows that what went before it has succeeded.
const ROUND_TRIP: Method<'static> =
    Method::BasicQos { prefetch_size: 0, prefetch_count: 0, global: false };
/// The broker takes up to three heartbeat intervals to drop a dead connection.
const PATIENT_HEARTBEATS: u32 = 4;

#[derive(Debug)]
pub(super) struct Replay {
    /// Whether consumers may start and messages may go out.
    pub(super) is_restored: bool,
    /// Until then, a refusal that the old connection could explain is tried again.
    patient_until: Time,
    passes: u32,
    /// Ends of passes, and probes, that have not been answered.
    unfinished: usize,
    /// The next pass is to declare everything, and not only what was refused.
    is_whole_due: bool,
    /// The names that were refused since the last pass began.
    refused: BTreeSet<String>,
    /// The names that the application knows to be recovering.
    troubled: BTreeSet<String>,
}

impl Default for Replay {
    fn default() -> Self {
        Self {
            is_restored: true,
            patient_until: Time::ZERO,
            passes: 0,
            unfinished: 0,
            is_whole_due: false,
            refused: BTreeSet::new(),
            troubled: BTreeSet::new(),
        }
    }
}

#[derive(Debug)]
pub(super) struct Replayed {
    /// The name in the record. For a queue that the broker names, the request has none.
    name: String,
    /// `None` is a round trip, and ends a pass.
    request: Option<Request>,
}

impl Replayed {
    /// Sends it, unless the application has deleted the thing meanwhile, and says what it sent.
    pub(super) fn send(
        &self,
        record: &Record,
        connection: &mut Connection,
        channel: u16,
    ) -> Result<Option<MethodId>> {
        let mut method = match &self.request {
            None => ROUND_TRIP,
            Some(request) if self.is_wanted(request, record) => request.method(record.renamed()),
            Some(_) => return Ok(None),
        };
        // To answer, the broker asks the queue for its counts, and if the queue's node was killed
        // it goes on asking for a minute. Only a name that it makes up is worth an answer.
        if let Method::QueueDeclare { queue, no_wait, .. } = &mut method {
            *no_wait = *queue != "";
        }
        connection.send(channel, &method)?;
        if !method.expects_reply() {
            connection.send(channel, &ROUND_TRIP)?;
        }
        Ok(Some(method.id()))
    }

    fn is_wanted(&self, request: &Request, record: &Record) -> bool {
        match request {
            Request::Bind(binding) => record.has_binding(binding),
            Request::DeclareExchange(_) => record.exchange(&self.name).is_some(),
            _ => record.queue(&self.name).is_some(),
        }
    }

    fn call(name: &str, request: impl Into<Option<Request>>) -> Call {
        Call::internal(Step::Replay(Self { name: name.to_owned(), request: request.into() }))
    }
}

impl ClientMachine {
    /// The name that a queue has now. It differs from the first if the broker named the queue and
    /// the client has had to declare it again.
    pub fn queue_name<'a>(&'a self, first_name: &'a str) -> &'a str {
        self.record.current_name(first_name)
    }

    /// Stops restoring a queue and its bindings. The broker is not told.
    pub fn forget_queue(&mut self, name: &str) {
        let first_name = self.record.first_name(name).to_owned();
        self.record.forget_queue(&first_name);
    }

    /// Stops restoring an exchange and its bindings. The broker is not told.
    pub fn forget_exchange(&mut self, name: &str) {
        self.record.forget_exchange(name);
    }

    pub(super) fn is_patient(&self, now: Time) -> bool {
        now < self.replay.patient_until
    }

    /// The connection of `side` was lost, and the broker may have lost the topology with it.
    pub(super) fn doubt_topology(&mut self, now: Time, side: Side) {
        if side == Side::Main {
            let troubled = std::mem::take(&mut self.replay.troubled);
            self.replay =
                Replay { is_restored: self.record.is_empty(), troubled, ..Replay::default() };
            self.timers.set(Timer::Replay, None);
            // Those that were between two channels have not been told.
            let on_main = self.consumers.values_mut().filter(|it| it.lane.side == Side::Main);
            let subscriptions = on_main.flat_map(|it| &mut it.subscription);
            subscriptions.for_each(|subscription| subscription.was_cut_off = true);
        } else if side == Side::Publishing && !self.record.is_empty() {
            // The main connection may be just as dead without having noticed. Ask it.
            if self.link(Side::Main).is_open() {
                (self.replay.is_restored, self.replay.unfinished) =
                    (false, self.replay.unfinished + 1);
                self.enqueue(now, self.control_lane(Side::Main), Replayed::call("", None));
                self.pace_reads(now, Side::Main);
            }
        }
    }

    /// Allows for the time that the broker may take to let go of what a lost channel held.
    pub(super) fn be_patient(&mut self, now: Time) {
        let connection = self.link(Side::Main).connection();
        let heartbeat = connection.map_or(Duration::ZERO, |it| it.tuning().heartbeat);
        self.replay.patient_until =
            now + self.config.restore_timeout.max(heartbeat * PATIENT_HEARTBEATS);
    }

    /// The main connection has opened.
    pub(super) fn begin_restoring(&mut self, now: Time) {
        self.be_patient(now);
        if !self.replay.is_restored {
            self.replay.is_whole_due = true;
            self.start_replay(now);
        }
    }

    /// Asks for another pass, because something recorded has turned out to be missing.
    pub(super) fn replay_again(&mut self, now: Time) {
        self.replay.is_whole_due = true;
        self.plan_pass(now);
    }

    fn plan_pass(&mut self, now: Time) {
        let Replay { unfinished, is_whole_due, refused, .. } = &self.replay;
        if *unfinished == 0 && (*is_whole_due || !refused.is_empty()) {
            let wait = self.config.backoff.delay(self.replay.passes, &mut self.rng);
            self.timers.set_no_later(Timer::Replay, now + wait);
        }
    }

    pub(super) fn start_replay(&mut self, now: Time) {
        if !self.link(Side::Main).is_open() {
            return;
        }
        let is_whole = std::mem::take(&mut self.replay.is_whole_due);
        let refused = std::mem::take(&mut self.replay.refused);
        let is_due = |name: &str| is_whole || refused.contains(name);
        let record = &self.record;
        let exchanges = record.exchanges().filter(|name| is_due(name)).map(|name| {
            Replayed::call(name, record.exchange(name).cloned().map(Request::DeclareExchange))
        });
        // A queue that the broker named cannot be declared by name, and may still be there.
        let queues = record.queues().filter(|(name, _)| is_due(name)).map(|(name, queue)| {
            match queue.name.as_str() {
                "" => Replayed::call(name, Request::InspectQueue(name.clone())),
                _ => Replayed::call(name, Request::DeclareQueue(queue.clone())),
            }
        });
        let bindings =
            record.bindings().filter(|it| is_due(it.destination.name()) || is_due(&it.source));
        let bindings =
            bindings.map(|it| Replayed::call(it.destination.name(), Request::Bind(it.clone())));
        let pass: Vec<_> =
            exchanges.chain(queues).chain(bindings).chain([Replayed::call("", None)]).collect();
        let waiting = &mut self.channel(self.control_lane(Side::Main)).waiting;
        pass.into_iter().rev().for_each(|call| waiting.push_front(call));
        self.replay.passes += 1;
        self.replay.unfinished += 1;
        self.advance(now, self.control_lane(Side::Main));
    }

    pub(super) fn on_replayed(&mut self, now: Time, replayed: Replayed, answer: Answer) {
        match (replayed.request, answer) {
            (None, _) => self.end_pass(now),
            (Some(Request::DeclareQueue(_)), Answer::Queue(info))
                if info.name != replayed.name && self.record.queue(&replayed.name).is_some() =>
            {
                self.record.rename(&replayed.name, info.name.clone());
                self.retarget_producers(&replayed.name, &info.name);
                self.announce(Subject::Resource(replayed.name), State::Renamed(info.name));
            }
            _ => {}
        }
    }

    pub(super) fn on_replay_refused(&mut self, now: Time, replayed: Replayed, error: Error) {
        let Replayed { name, request } = replayed;
        if error.kind() == ErrorKind::ConnectionLost {
            return;
        }
        let Some(request) = request else { return self.end_pass(now) };
        let error = error.about(&name);
        let code = BrokerError::code_of(&error);
        let may_pass = matches!(code, Some(BrokerError::NOT_FOUND | BrokerError::RESOURCE_LOCKED));
        match request {
            Request::InspectQueue(_) if may_pass && !error.is_retryable() => {
                let declare = self.record.queue(&name).cloned().map(Request::DeclareQueue);
                if declare.is_some() {
                    self.channel(self.control_lane(Side::Main))
                        .waiting
                        .push_front(Replayed::call(&name, declare));
                }
            }
            _ if error.is_retryable() || may_pass && self.is_patient(now) => {
                self.replay.is_whole_due |= !error.is_retryable();
                self.replay.refused.insert(name.clone());
                if self.replay.troubled.insert(name.clone()) {
                    self.announce(Subject::Resource(name), State::Recovering(error));
                }
            }
            _ => {
                self.record.give_up(&name, &request);
                self.replay.troubled.remove(&name);
                let error = error.context("it could not be restored");
                self.announce(Subject::Resource(name), State::Closed(Some(error)));
            }
        }
    }

    fn end_pass(&mut self, now: Time) {
        self.replay.unfinished = self.replay.unfinished.saturating_sub(1);
        if self.replay.unfinished == 0 {
            let Replay { troubled, refused, .. } = &mut self.replay;
            let restored = Vec::from_iter(troubled.difference(refused).cloned());
            troubled.retain(|name| refused.contains(name));
            for name in restored {
                self.announce(Subject::Resource(name), State::Connected(self.endpoint(Side::Main)));
            }
            self.plan_pass(now);
            self.resume_work(now);
        }
    }

    /// Lets the consumers start and the producers write.
    fn resume_work(&mut self, now: Time) {
        if !std::mem::replace(&mut self.replay.is_restored, true) {
            self.pace_reads(now, Side::Main);
            Side::ALL.into_iter().for_each(|side| self.advance_all(now, side));
            for producer in self.producers.keys().copied().collect::<Vec<_>>() {
                self.continue_producer(now, producer);
            }
        }
    }
}
