//! One producer's unconfirmed messages, and the commands that carry them.

use std::collections::VecDeque;
use std::mem;

use super::Event;
use super::context::{Batch, Context, Timer};
use crate::machine::{ProducerId, RequestId};
use crate::nsq::config::millis;
use crate::nsq::wire::{Name, PublishHead, put_sized};
use crate::nsq::{Config, Connection, Message};
use crate::time::Time;
use crate::window::{Ticket, Tickets, Window};
use crate::{Body, Error, Fate, Result, SendLimits, State, Subject};

#[derive(Debug)]
pub(super) struct Outbox {
    id: ProducerId,
    topic: Name,
    pub(super) window: Window,
    pub(super) phase: Phase,
    /// Whether the publisher has it in its list for the next transmit.
    pub(super) is_listed: bool,
    /// The sends that need a command of their own: deferred messages and atomic batches.
    loners: VecDeque<(Ticket, PublishHead)>,
    /// Below this, messages go one a command, to find the one that nsqd refuses.
    singles_below: Ticket,
    /// Below this, an nsqd that never answered may have taken the message.
    in_doubt_below: Ticket,
}

#[derive(Debug)]
pub(super) enum Phase {
    Open,
    /// With the requests to answer once every send has its outcome.
    Closing(Vec<RequestId>),
    Failed(Error),
}

impl Outbox {
    pub(super) fn new(id: ProducerId, topic: Name, limits: SendLimits) -> Self {
        Self {
            id,
            topic,
            window: Window::new(limits),
            phase: Phase::Open,
            is_listed: false,
            loners: VecDeque::new(),
            singles_below: Ticket(0),
            in_doubt_below: Ticket(0),
        }
    }

    /// Takes the body out of `message`, if there is room.
    #[inline]
    pub(super) fn push(
        &mut self,
        config: &Config,
        message: &mut Message<'_>,
    ) -> Result<Option<Ticket>> {
        self.check(config, &message.body)?;
        if message.delay > config.max_delay {
            let why = format!("the delay exceeds max_delay, {:?}", config.max_delay);
            return Err(self.about(Error::invalid(why)));
        }
        if !self.window.has_room() {
            return Ok(None);
        }
        let ticket = self.window.push(|out| put_sized(mem::take(&mut message.body), out));
        if !message.delay.is_zero() {
            let delay_ms = millis(message.delay) as u64;
            self.loners.push_back((ticket, PublishHead::Deferred { delay_ms }));
        }
        Ok(Some(ticket))
    }

    /// Takes all of `bodies` as one send, if there is room.
    pub(super) fn push_atomic(
        &mut self,
        config: &Config,
        bodies: &mut Vec<Body<'_>>,
    ) -> Result<Option<Ticket>> {
        if bodies.is_empty() {
            return Err(self.about(Error::invalid("an atomic batch needs a message")));
        }
        bodies.iter().try_for_each(|body| self.check(config, body))?;
        let (count, bytes) = (bodies.len(), bodies.iter().map(|body| 4 + body.len()).sum());
        let most = config.sizes.max_body_bytes;
        if 4 + bytes > most {
            return Err(self.about(Error::too_large(4 + bytes, "max_body_bytes", most)));
        }
        if !self.window.has_room() {
            return Ok(None);
        }
        let ticket = self.window.push(|out| bodies.drain(..).for_each(|body| put_sized(body, out)));
        self.loners.push_back((ticket, PublishHead::Multiple { count, bytes }));
        Ok(Some(ticket))
    }

    /// Queues every unsent message, gathered into commands of about `max_bytes`.
    pub(super) fn write(&mut self, max_bytes: usize, connection: &mut Connection<Option<Batch>>) {
        // Outcomes come oldest first, so no run has to skip a settled message.
        let front = self.window.tickets().start;
        self.loners.drain(..self.loners.partition_point(|&(ticket, _)| ticket < front));
        loop {
            let next = self.window.next_to_send();
            let loner = self.loners.get(self.loners.partition_point(|&(ticket, _)| ticket < next));
            let (max_count, own_head) = match loner {
                Some(&(ticket, head)) if ticket == next => (1, Some(head)),
                _ if next < self.singles_below => (1, None),
                Some((ticket, _)) => ((ticket.0 - next.0) as usize, None),
                None => (usize::MAX, None),
            };
            let Some(run) = self.window.next_run(max_count, max_bytes) else { break };
            let head = own_head.unwrap_or(match run.count {
                1 => PublishHead::Single,
                count => PublishHead::Multiple { count, bytes: run.bytes },
            });
            let batch = Batch { producer: self.id, tickets: run.tickets.clone(), head };
            let out = connection.request_encoded(Some(batch));
            head.encode(&self.topic, out);
            self.window.write(run.tickets, out);
        }
        self.window.end_batch();
    }

    pub(super) fn confirm(&mut self, cx: &mut Context, tickets: Tickets) {
        self.window.settle(tickets, &Ok(()), |done| cx.output.emit(Event::Settled(self.id, done)));
    }

    /// Fails every message below `end`, because nsqd refused it.
    pub(super) fn reject(&mut self, cx: &mut Context, end: Ticket, cause: &Error) {
        for (end, fate) in [(end.min(self.in_doubt_below), Fate::Unknown), (end, Fate::Rejected)] {
            let outcome = Err(self.about(cause.clone()).with_fate(fate));
            let report = |done| cx.output.emit(Event::Settled(self.id, done));
            self.window.settle(Ticket(0)..end, &outcome, report);
        }
    }

    /// Has the messages below `end` sent one by one.
    pub(super) fn isolate(&mut self, end: Ticket) {
        self.singles_below = end;
    }

    /// Makes every message unsent, for the next connection.
    pub(super) fn rewind(&mut self, may_have_been_taken: bool) {
        if may_have_been_taken {
            self.in_doubt_below = self.in_doubt_below.max(self.window.next_to_send());
        }
        self.window.rewind();
    }

    /// Fails the messages that have waited too long, with the error that `explain` makes.
    pub(super) fn sweep(&mut self, cx: &mut Context, now: Time, explain: impl Fn(String) -> Error) {
        if let Some(overdue) = self.window.sweep(now) {
            let what = format!("no confirm within {:?}", self.window.limits().timeout);
            self.abandon(cx, overdue, explain(what));
        }
        cx.timers.set(Timer::Sweep(self.id), self.window.next_sweep());
    }

    /// Tells of the producer's state, unless it has failed or begun to close before.
    pub(super) fn announce(&self, cx: &mut Context, state: State) {
        if matches!(self.phase, Phase::Open) {
            cx.announce(Subject::Producer(self.topic.to_string()), state);
        }
    }

    /// Fails every message, and every later send unless the producer is closing anyway.
    pub(super) fn fail(&mut self, cx: &mut Context, cause: &Error) {
        self.abandon(cx, self.window.tickets().end, cause.clone());
        if matches!(self.phase, Phase::Open) {
            self.phase = Phase::Failed(self.about(cause.clone()));
        }
    }

    fn abandon(&mut self, cx: &mut Context, end: Ticket, cause: Error) {
        let cause = self.about(cause);
        self.window.abandon(end, &cause, |done| cx.output.emit(Event::Settled(self.id, done)));
    }

    #[inline]
    fn check(&self, config: &Config, body: &[u8]) -> Result<()> {
        let most = config.sizes.max_message_bytes;
        match (&self.phase, body.len()) {
            (Phase::Open, 0) => Err(self.about(Error::invalid("NSQ takes no empty message"))),
            (Phase::Open, len) if len > most => {
                Err(self.about(Error::too_large(len, "max_message_bytes", most)))
            }
            (Phase::Open, _) => Ok(()),
            (Phase::Closing(_), _) => Err(self.about(Error::closed("producer"))),
            (Phase::Failed(cause), _) => Err(cause.clone()),
        }
    }

    #[cold]
    fn about(&self, error: Error) -> Error {
        error.about(self.topic.as_str())
    }
}
