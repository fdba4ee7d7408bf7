//! The client's channels: each opens, makes its calls one at a time, and opens again when lost.

use std::collections::VecDeque;

use super::link::Side;
use super::replay::Replayed;
use super::transaction::Commit;
use super::{Answer, ClientMachine, Timer};
use crate::amqp::wire::{Method, MethodId};
use crate::amqp::{Reply, Request};
use crate::machine::{ConsumerId, Machine, ProducerId, RequestId};
use crate::time::Time;
use crate::{Error, ErrorKind, Result};

/// A channel's place: its connection, and its number there.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Lane {
    pub(super) side: Side,
    pub(super) number: u16,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Owner {
    /// Requests of the client itself, and the replay of its topology.
    Control,
    Producer(ProducerId),
    Consumer(ConsumerId),
    /// Nobody any more. The channel is being closed.
    Retired,
}

#[derive(Debug)]
pub(super) struct Channel {
    pub(super) owner: Owner,
    pub(super) phase: Phase,
    pub(super) waiting: VecDeque<Call>,
    /// Interruptions since the owner was last at work.
    pub(super) failures: u32,
    /// Requests that are answered when the channel is gone.
    pub(super) closers: Vec<RequestId>,
}

#[derive(Debug)]
pub(super) enum Phase {
    Down,
    /// Down, and waiting out a back-off.
    Resting,
    Opening,
    Idle,
    /// This call owns the next reply, even if whoever made it has stopped waiting.
    Calling(Call, MethodId),
    Closing,
}

#[derive(Debug)]
pub(super) struct Call {
    /// Who waits for it, unless the machine makes it for its own ends.
    pub(super) request: Option<RequestId>,
    pub(super) step: Step,
}

#[derive(Debug)]
pub(super) enum Step {
    /// Prepares the channel for its owner.
    Setup(Method<'static>),
    Cancel(String),
    Recover,
    Get(String),
    Commit(Box<Commit>),
    Request(Request),
    Replay(Replayed),
    /// Sends the newest secret, since one that has waited may have expired.
    UpdateSecret,
}

impl Call {
    pub(super) fn internal(step: Step) -> Self {
        Self { request: None, step }
    }
}

impl Step {
    fn is_recover(&self) -> bool {
        matches!(self, Self::Recover | Self::Setup(Method::BasicRecover { .. }))
    }
}

impl Channel {
    /// Whether it is open and its owner's setup is done.
    fn is_set_up(&self) -> bool {
        let next = self.waiting.front().map(|call| &call.step);
        matches!(self.phase, Phase::Idle) && !matches!(next, Some(Step::Setup(_)))
    }

    pub(super) fn step_in_flight(&self) -> Option<&Step> {
        if let Phase::Calling(call, _) = &self.phase { Some(&call.step) } else { None }
    }

    /// Whether a `basic.recover` is sure to come. One that the application waits for may be given up.
    pub(super) fn is_giving_back(&self) -> bool {
        self.step_in_flight().is_some_and(Step::is_recover)
            || self.waiting.iter().any(|call| call.request.is_none() && call.step.is_recover())
    }

    /// Whether the client's other requests wait for one that the application made.
    fn holds_up_requests(&self) -> bool {
        self.owner == Owner::Control && matches!(self.step_in_flight(), Some(Step::Request(_)))
    }

    pub(super) fn has_calls(&self) -> bool {
        !self.waiting.is_empty() || self.step_in_flight().is_some()
    }
}

impl ClientMachine {
    pub(super) fn owner(&self, lane: Lane) -> Owner {
        self.channels.get(&lane).map_or(Owner::Retired, |channel| channel.owner)
    }

    /// Reserves the lowest free number. One is kept for the client's own requests.
    pub(super) fn add_channel(&mut self, side: Side, owner: Owner) -> Result<Lane> {
        let agreed = self.link(side).connection().map(|it| it.tuning().channel_max);
        let (most, control) = (agreed.unwrap_or(self.config.max_channels), self.control_lane(side));
        let taken = self.channels.range(Lane { side, number: 1 }..).map(|(lane, _)| *lane);
        let mut taken = taken.filter(|&lane| lane != control);
        let free = (1..=most)
            .map(|number| Lane { side, number })
            .find(|&lane| lane != control && taken.next() != Some(lane));
        let lane = free.ok_or_else(|| {
            Error::new(
                ErrorKind::TooLarge,
                format!("all {most} channels that max_channels and the broker allow are in use"),
            )
        })?;
        self.channel(lane).owner = owner;
        Ok(lane)
    }

    /// The channel at `lane`, which is made a control channel if there is none.
    pub(super) fn channel(&mut self, lane: Lane) -> &mut Channel {
        self.channels.entry(lane).or_insert_with(|| Channel {
            owner: Owner::Control,
            phase: Phase::Down,
            waiting: VecDeque::new(),
            failures: 0,
            closers: Vec::new(),
        })
    }

    pub(super) fn enqueue(&mut self, now: Time, lane: Lane, call: Call) {
        self.channel(lane).waiting.push_back(call);
        self.advance(now, lane);
    }

    pub(super) fn lanes(&self, side: Side) -> Vec<Lane> {
        self.channels.keys().copied().filter(|lane| lane.side == side).collect()
    }

    /// Whether any channel of `side` needs its connection.
    pub(super) fn has_work(&self, side: Side) -> bool {
        let is_needed = |channel: &Channel| channel.owner != Owner::Control || channel.has_calls();
        self.channels.iter().any(|(lane, channel)| lane.side == side && is_needed(channel))
    }

    /// Whether the broker owes any channel of `side` a reply.
    pub(super) fn awaits_reply(&self, side: Side) -> bool {
        let is_owed =
            |it: &Channel| matches!(it.phase, Phase::Opening | Phase::Calling(..) | Phase::Closing);
        self.channels.iter().any(|(lane, channel)| lane.side == side && is_owed(channel))
    }

    pub(super) fn advance_all(&mut self, now: Time, side: Side) {
        self.lanes(side).into_iter().for_each(|lane| self.advance(now, lane));
    }

    /// Takes the channel's next steps, as far as they need no reply.
    pub(super) fn advance(&mut self, now: Time, lane: Lane) {
        while !self.is_finished()
            && let Some(channel) = self.channels.get_mut(&lane)
        {
            let link = &mut self.links[lane.side as usize];
            match (&channel.phase, channel.owner) {
                (Phase::Down | Phase::Resting, Owner::Retired) => return self.remove_channel(lane),
                (Phase::Down, Owner::Control) if channel.waiting.is_empty() => break,
                _ if !link.is_used() => return self.dial(now, lane.side),
                _ if !link.is_open() => break,
                (Phase::Down, _) if lane.number == 0 => channel.phase = Phase::Idle,
                // A consumer's queue may not be back yet.
                (Phase::Down, Owner::Consumer(_)) if !self.replay.is_restored => break,
                (Phase::Down, _) => match self.send(lane, &Method::ChannelOpen) {
                    Ok(()) => self.await_reply(now, lane, Phase::Opening),
                    Err(error) => self.on_channel_down(now, lane, error, false),
                },
                (Phase::Idle, Owner::Retired) => self.start_closing(now, lane),
                (Phase::Idle, _) => match channel.waiting.pop_front() {
                    Some(call) => self.start_call(now, lane, call),
                    None => break,
                },
                _ => break,
            }
        }
        self.flush(lane.side);
    }

    pub(super) fn send(&mut self, lane: Lane, method: &Method<'_>) -> Result<()> {
        let connection = self.link(lane.side).connection();
        connection.ok_or_else(|| Error::closed("connection"))?.send(lane.number, method)
    }

    fn await_reply(&mut self, now: Time, lane: Lane, phase: Phase) {
        let channel = self.channel(lane);
        channel.phase = phase;
        let is_shared = channel.holds_up_requests();
        let patience =
            if is_shared { self.config.request_timeout } else { self.config.stall_timeout };
        self.timers.set(Timer::Channel(lane), now + patience);
    }

    fn start_call(&mut self, now: Time, lane: Lane, mut call: Call) {
        if let (true, Owner::Consumer(consumer)) = (call.step.is_recover(), self.owner(lane)) {
            self.write_acks(consumer);
            self.revoke(consumer);
            let message = "the consumer gave its deliveries back";
            self.break_transaction(now, consumer, &Error::new(ErrorKind::Unavailable, message));
        }
        match self.send_step(lane, &mut call.step) {
            Ok(Some(id)) => self.await_reply(now, lane, Phase::Calling(call, id)),
            Ok(None) => {}
            Err(error) if matches!(call.step, Step::Setup(_)) => {
                self.restart_channel(now, lane, error);
            }
            Err(error) => self.on_refused(now, call, error),
        }
    }

    fn start_closing(&mut self, now: Time, lane: Lane) {
        if let Some(connection) = self.link(lane.side).connection() {
            connection.close_channel(lane.number);
        }
        self.await_reply(now, lane, Phase::Closing);
    }

    pub(super) fn on_reply(&mut self, now: Time, lane: Lane, reply: Reply) {
        self.timers.set(Timer::Channel(lane), None);
        let channel = self.channel(lane);
        let owner = channel.owner;
        let is_setting_up = match std::mem::replace(&mut channel.phase, Phase::Idle) {
            Phase::Calling(Call { step: Step::Setup(_), .. }, _) => true,
            Phase::Calling(call, _) => {
                self.on_answered(now, lane, call, reply);
                false
            }
            _ => {
                let setup = match owner {
                    Owner::Producer(producer) => self.producer_setup(producer),
                    Owner::Consumer(consumer) => self.consumer_setup(now, consumer),
                    Owner::Control | Owner::Retired => Vec::new(),
                };
                let waiting = &mut self.channel(lane).waiting;
                setup
                    .into_iter()
                    .rev()
                    .for_each(|m| waiting.push_front(Call::internal(Step::Setup(m))));
                true
            }
        };
        if is_setting_up && self.channel(lane).is_set_up() {
            match owner {
                Owner::Producer(producer) => self.on_producer_ready(now, producer),
                Owner::Consumer(consumer) => self.on_consumer_ready(now, consumer),
                Owner::Control | Owner::Retired => {}
            }
        }
        self.advance(now, lane);
    }

    pub(super) fn on_channel_closed(&mut self, now: Time, lane: Lane, cause: Option<Error>) {
        let channel = self.channel(lane);
        match cause {
            Some(cause) if !matches!(channel.phase, Phase::Closing) => {
                let cause = cause.at(&self.endpoint(lane.side));
                self.on_channel_down(now, lane, cause, true);
            }
            _ => self.rest(now, lane),
        }
        self.advance(now, lane);
    }

    /// Closes an open channel, to open it again unless its owner then ends.
    pub(super) fn restart_channel(&mut self, now: Time, lane: Lane, cause: Error) {
        if !matches!(self.owner(lane), Owner::Producer(_) | Owner::Consumer(_)) {
            return;
        }
        if let Owner::Consumer(consumer) = self.owner(lane) {
            self.write_acks(consumer);
        }
        let cause = cause.at(&self.endpoint(lane.side));
        let call = self.take_call(lane);
        self.start_closing(now, lane);
        self.interrupt(now, lane, call, cause, false);
        self.flush(lane.side);
    }

    fn take_call(&mut self, lane: Lane) -> Option<Call> {
        let phase = std::mem::replace(&mut self.channel(lane).phase, Phase::Resting);
        if let Phase::Calling(call, _) = phase { Some(call) } else { None }
    }

    pub(super) fn on_channel_down(
        &mut self,
        now: Time,
        lane: Lane,
        cause: Error,
        is_refusal: bool,
    ) {
        let call = self.take_call(lane);
        self.interrupt(now, lane, call, cause, is_refusal);
        if self.channels.contains_key(&lane) {
            self.rest(now, lane);
        }
    }

    /// Tells the owner of a channel, and whoever waits for its call, that it has ended.
    fn interrupt(
        &mut self,
        now: Time,
        lane: Lane,
        call: Option<Call>,
        cause: Error,
        is_refusal: bool,
    ) {
        let channel = self.channel(lane);
        channel.waiting.retain(|call| !matches!(call.step, Step::Setup(_) | Step::Cancel(_)));
        let owner = channel.owner;
        // A call that the application made is its own affair, and delays no other.
        let is_plain_refusal = call.as_ref().is_some_and(|c| !matches!(c.step, Step::Setup(_)));
        channel.failures = if is_plain_refusal { 0 } else { channel.failures + 1 };
        if let Some(call) = call {
            self.on_refused(now, call, cause.clone());
        }
        match owner {
            Owner::Producer(producer) => self.on_producer_down(now, producer, cause, is_refusal),
            Owner::Consumer(consumer) => self.on_consumer_down(now, consumer, cause),
            Owner::Control if lane.number > 0 && !is_plain_refusal && !cause.is_retryable() => {
                self.fail_waiting(now, lane, &cause);
            }
            Owner::Control | Owner::Retired => {}
        }
    }

    /// Leaves a channel down: not at all after its first interruption, then ever longer.
    fn rest(&mut self, now: Time, lane: Lane) {
        let earlier_failures = self.channel(lane).failures.checked_sub(2);
        let wait = earlier_failures.map(|count| self.config.backoff.delay(count, &mut self.rng));
        self.channel(lane).phase = if wait.is_some() { Phase::Resting } else { Phase::Down };
        self.timers.set(Timer::Channel(lane), wait.map(|wait| now + wait));
    }

    pub(super) fn on_channel_timer(&mut self, now: Time, lane: Lane) {
        let link = &self.links[lane.side as usize];
        let is_recent = |then| now - then < self.config.stall_timeout;
        let is_held_up = link.is_held_up() || link.congestion.discarded_at.is_some_and(is_recent);
        let Some(channel) = self.channels.get_mut(&lane) else { return };
        let holds_up_requests = channel.holds_up_requests();
        match std::mem::replace(&mut channel.phase, Phase::Down) {
            Phase::Down | Phase::Resting => self.advance(now, lane),
            phase if is_held_up => self.await_reply(now, lane, phase),
            phase if holds_up_requests => {
                self.replace_control(now, lane);
                self.await_reply(now, lane, phase);
            }
            phase => {
                channel.phase = phase;
                let message = "the broker has stopped answering on a channel";
                self.lose_link(now, lane.side, Error::new(ErrorKind::ConnectionLost, message));
            }
        }
    }

    /// Closes the channel of an owner that has ended.
    pub(super) fn retire(&mut self, now: Time, lane: Lane, cause: &Error) {
        self.channel(lane).owner = Owner::Retired;
        self.fail_waiting(now, lane, cause);
        self.advance(now, lane);
    }

    pub(super) fn fail_waiting(&mut self, now: Time, lane: Lane, cause: &Error) {
        for call in std::mem::take(&mut self.channel(lane).waiting) {
            self.on_refused(now, call, cause.clone());
        }
    }

    fn remove_channel(&mut self, lane: Lane) {
        self.timers.set(Timer::Channel(lane), None);
        for closer in self.channels.remove(&lane).into_iter().flat_map(|channel| channel.closers) {
            self.answer(closer, Ok(Answer::Done));
        }
    }
}
