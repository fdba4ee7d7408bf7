//! Producers: taking messages, writing them, and carrying on when their channel ends.

use std::collections::BTreeMap;

use super::channel::{Lane, Owner};
use super::link::Side;
use super::outbox::Outbox;
use super::requests::Pending;
use super::{Answer, ClientMachine, Event, Timer};
use crate::amqp::message::{DIRECT_REPLY_TO, Framing};
use crate::amqp::wire::{Method, Table};
use crate::amqp::{Message, ProducerOptions, Received, Target};
use crate::buffer::WriteQueue;
use crate::machine::{ProducerId, RequestId};
use crate::time::Time;
use crate::window::{Settled, Ticket};
use crate::{Error, ErrorKind, Fate, Result, State, Subject};

#[derive(Debug)]
pub(super) struct Producer {
    pub(super) options: ProducerOptions,
    /// The target, under the name that its queue has now.
    target: Target,
    lane: Lane,
    framing: Framing,
    /// The largest frame that a message in the window may have.
    largest_frame: usize,
    pub(super) outbox: Outbox,
    phase: Phase,
    is_listed: bool,
    /// It takes no more messages, and ends once all have their outcome.
    is_draining: bool,
    /// The calls that wait for a reply.
    pub(super) calls: BTreeMap<Ticket, RequestId>,
    /// Outcomes on their way out of the window.
    settled: Vec<Settled>,
}

#[derive(Debug, PartialEq, Eq)]
enum Phase {
    /// This request waits for its first channel.
    Opening(RequestId),
    Ready,
    Recovering,
}

impl Producer {
    pub(super) fn is_opening(&self) -> bool {
        matches!(self.phase, Phase::Opening(_))
    }

    fn subject(&self) -> Subject {
        Subject::Producer(self.options.target.name().to_owned())
    }

    /// Whether the producer has just become due for the next write.
    #[inline]
    fn becomes_due(&mut self) -> bool {
        let is_due = !self.is_listed && self.phase == Phase::Ready && self.outbox.is_batch_due();
        self.is_listed |= is_due;
        is_due
    }
}

impl ClientMachine {
    /// Opens a producer. It takes messages once the request has succeeded.
    pub fn open_producer(
        &mut self,
        now: Time,
        mut options: ProducerOptions,
    ) -> Result<(ProducerId, RequestId)> {
        self.check_running()?;
        options.validate()?;
        let id = self.output.next_producer();
        let side = Side::Publishing.unless_risky(&options.target.exchange);
        let lane = self.add_channel(side, Owner::Producer(id))?;
        let mut target = options.target.clone();
        if target.exchange.is_empty() {
            options.target.routing_key = self.record.first_name(&target.routing_key).to_owned();
            target.routing_key = self.record.current_name(&target.routing_key).to_owned();
        }
        let request = self.expect(now, Pending::Open(lane));
        let producer = Producer {
            target,
            lane,
            framing: self.framing(lane, options.mandatory && options.confirms, options.persistent),
            largest_frame: 0,
            outbox: Outbox::new(options.limits),
            phase: Phase::Opening(request),
            is_listed: false,
            is_draining: false,
            calls: BTreeMap::new(),
            settled: Vec::new(),
            options,
        };
        self.producers.insert(id, producer);
        self.advance(now, lane);
        Ok((id, request))
    }

    /// Encodes `message` for sending, and takes its body. [`Event::Settled`] gives the outcome.
    ///
    /// With `None` the message is untouched: there is no room until an earlier one is settled.
    #[inline]
    pub fn publish(&mut self, id: ProducerId, message: &mut Message<'_>) -> Result<Option<Ticket>> {
        let Some(producer) = self.producers.get_mut(&id).filter(|p| !p.is_draining) else {
            return Err(self.gone("producer"));
        };
        let Producer { target, framing, outbox: Outbox { window, .. }, .. } = producer;
        if !window.has_room() || matches!(producer.phase, Phase::Opening(_)) {
            return Ok(None);
        }
        framing.encode_head(target, message, &mut self.head).map_err(|e| e.about(target.name()))?;
        producer.largest_frame = producer.largest_frame.max(self.head.len() + message.body.len());
        let ticket = window.push(|out| framing.write(&self.head, message, out));
        if window.start_clock() {
            self.timers.set(Timer::Sweep(id), Time::ZERO);
        }
        if self.replay.is_restored && producer.becomes_due() {
            let side = producer.lane.side;
            self.list_as_due(side, Owner::Producer(id));
        }
        Ok(Some(ticket))
    }

    /// Has the producer take no more messages, and end once those it has are settled.
    ///
    /// The channel waits for that, because closing it would discard the confirms still due.
    pub fn close_producer(&mut self, now: Time, id: ProducerId) {
        if let Some(producer) = self.producers.get_mut(&id) {
            producer.is_draining = true;
            self.continue_producer(now, id);
        }
    }

    pub(super) fn framing(&mut self, lane: Lane, mandatory: bool, persistent: bool) -> Framing {
        let agreed = self.link(lane.side).connection().map(|c| c.tuning().frame_max);
        Framing {
            channel: lane.number,
            frame_max: agreed.unwrap_or(self.config.frame_max),
            max_body_bytes: self.config.max_message_bytes,
            mandatory,
            persistent,
        }
    }

    pub(super) fn producer_setup(&self, id: ProducerId) -> Vec<Method<'static>> {
        let options = &self.producers[&id].options;
        let confirm = options.confirms.then_some(Method::ConfirmSelect { no_wait: false });
        let consume = options.takes_replies.then(|| Method::BasicConsume {
            queue: DIRECT_REPLY_TO.into(),
            consumer_tag: "replies".into(),
            no_local: false,
            no_ack: true,
            exclusive: false,
            no_wait: false,
            arguments: Table::new(),
        });
        confirm.into_iter().chain(consume).collect()
    }

    pub(super) fn on_producer_ready(&mut self, now: Time, id: ProducerId) {
        let Producer { lane, framing, .. } = self.producers[&id];
        let agreed = self.framing(lane, framing.mandatory, framing.persistent);
        let endpoint = self.endpoint(lane.side);
        self.channel(lane).failures = 0;
        let Some(producer) = self.producers.get_mut(&id) else { return };
        producer.framing = agreed;
        // The messages are in frames already, which this broker would refuse for ever.
        if producer.largest_frame.min(framing.frame_max as usize) > agreed.frame_max as usize {
            let cause = Error::new(ErrorKind::TooLarge, "the broker now takes only smaller frames");
            let Producer { outbox, settled, .. } = producer;
            outbox.abandon(Ticket(u64::MAX), &cause, |outcome| settled.push(outcome));
            producer.largest_frame = 0;
        }
        let subject = producer.subject();
        if let Phase::Opening(request) = std::mem::replace(&mut producer.phase, Phase::Ready) {
            self.answer(request, Ok(Answer::Done));
        }
        self.announce(subject, State::Connected(endpoint));
        self.continue_producer(now, id);
    }

    /// Tells of the connection `side`, and so of every producer that is at work on it.
    pub(super) fn announce_with_producers(&mut self, side: Side, state: State) {
        let at_work =
            self.producers.values().filter(|it| it.lane.side == side && it.phase == Phase::Ready);
        let subjects: Vec<_> = at_work.map(Producer::subject).collect();
        self.announce(Subject::Connection, state.clone());
        subjects.into_iter().for_each(|subject| self.announce(subject, state.clone()));
    }

    /// The producer's channel has ended: by the broker's refusal of something on it, or otherwise.
    pub(super) fn on_producer_down(
        &mut self,
        now: Time,
        id: ProducerId,
        cause: Error,
        is_refusal: bool,
    ) {
        let Some(producer) = self.producers.get_mut(&id) else { return };
        let Producer { outbox, settled, phase, .. } = producer;
        let cause = cause.about(producer.target.name());
        match phase {
            Phase::Opening(_) if cause.is_retryable() => return,
            Phase::Opening(_) => return self.end_producer(now, id, Some(cause)),
            Phase::Recovering => return,
            Phase::Ready => *phase = Phase::Recovering,
        }
        if is_refusal {
            let verdict = outbox.fate_after(&cause).map(|fate| cause.clone().with_fate(fate));
            outbox.blame(verdict, |outcome| settled.push(outcome));
        }
        let (subject, sent_end) = (producer.subject(), producer.outbox.sent().end);
        self.report_outcomes(id);
        self.fail_calls_below(id, sent_end, &cause);
        if let Some(producer) = self.producers.get_mut(&id) {
            producer.outbox.rewind();
        }
        self.statistics.recoveries += u64::from(is_refusal);
        self.announce(subject, State::Recovering(cause));
        self.continue_producer(now, id);
    }

    pub(super) fn messages_in_flight(&self, side: Side) -> usize {
        let producers = self.producers.values().filter(|producer| producer.lane.side == side);
        producers.map(|producer| producer.outbox.in_flight()).sum()
    }

    /// Whether a confirm, or the reply to a call, is due on the connection of `side`.
    pub(super) fn awaits_outcome(&self, side: Side) -> bool {
        let mut producers = self.producers.values().filter(|producer| producer.lane.side == side);
        producers.any(|producer| !producer.outbox.sent().is_empty() || !producer.calls.is_empty())
    }

    /// The broker has closed the connection for a fault, which a message may have caused. With a
    /// `verdict`, nothing else was on its way.
    pub(super) fn suspect_messages(&mut self, side: Side, verdict: Option<&Error>) {
        for producer in self.producers.values_mut().filter(|producer| producer.lane.side == side) {
            let verdict = verdict.map(|error| error.clone().with_fate(Fate::Unknown));
            producer.outbox.blame(verdict, |outcome| producer.settled.push(outcome));
        }
    }

    pub(super) fn retarget_producers(&mut self, first_name: &str, name: &str) {
        let first = Target::queue(first_name);
        let producers = self.producers.values_mut().filter(|p| p.options.target == first);
        producers.for_each(|producer| producer.target = Target::queue(name));
    }

    pub(super) fn write_messages(&mut self, now: Time, id: ProducerId, out: &mut WriteQueue) {
        let Some(producer) = self.producers.get_mut(&id) else { return };
        producer.is_listed = false;
        let connection = self.links[producer.lane.side as usize].connection();
        let is_open = connection.is_some_and(|c| c.may_publish(producer.lane.number));
        if !is_open || producer.phase != Phase::Ready || !self.replay.is_restored {
            return;
        }
        let Producer { outbox, settled, .. } = producer;
        outbox.write(out);
        if !producer.options.confirms {
            outbox.on_confirm(0, true, None, |outcome| settled.push(outcome));
            self.continue_producer(now, id);
        }
    }

    pub(super) fn on_returned(&mut self, id: ProducerId, message: Received) {
        if let Some(producer) = self.producers.get_mut(&id) {
            producer.outbox.on_returned(message);
        }
    }

    pub(super) fn on_confirm(
        &mut self,
        now: Time,
        id: ProducerId,
        number: u64,
        multiple: bool,
        is_ack: bool,
    ) {
        let Some(Producer { outbox, settled, .. }) = self.producers.get_mut(&id) else { return };
        let why = "a queue refused it: the queue is full, or has failed";
        let refusal = (!is_ack).then(|| Error::new(ErrorKind::Rejected, why));
        outbox.on_confirm(number, multiple, refusal, |outcome| settled.push(outcome));
        self.continue_producer(now, id);
    }

    pub(super) fn sweep(&mut self, now: Time, id: ProducerId) {
        let Some(producer) = self.producers.get_mut(&id) else { return };
        let (overdue, side) = (producer.outbox.window.sweep(now), producer.lane.side);
        self.timers.set(Timer::Sweep(id), producer.outbox.window.next_sweep());
        let Some(end) = overdue else { return };
        let what = format!("no confirm within {:?}", producer.options.limits.timeout);
        let side = if self.replay.is_restored { side } else { Side::Main };
        let cause = self.timeout_error(side, &what);
        if let Some(Producer { outbox, settled, .. }) = self.producers.get_mut(&id) {
            outbox.abandon(end, &cause, |outcome| settled.push(outcome));
        }
        self.continue_producer(now, id);
    }

    /// Reports what has been settled, and then writes more or, when drained, ends.
    pub(super) fn continue_producer(&mut self, now: Time, id: ProducerId) {
        self.report_outcomes(id);
        let Some(producer) = self.producers.get_mut(&id) else { return };
        if producer.is_draining && producer.outbox.window.is_empty() && producer.calls.is_empty() {
            self.end_producer(now, id, None);
        } else if self.replay.is_restored && producer.becomes_due() {
            let side = producer.lane.side;
            self.list_as_due(side, Owner::Producer(id));
        }
    }

    fn report_outcomes(&mut self, id: ProducerId) {
        let Some(producer) = self.producers.get_mut(&id) else { return };
        let (mut settled, side) = (std::mem::take(&mut producer.settled), producer.lane.side);
        for Settled { tickets, outcome } in settled.drain(..) {
            let Some(producer) = self.producers.get(&id) else { return };
            let outcome =
                outcome.map_err(|e| e.about(producer.target.name()).at(&self.endpoint(side)));
            if !producer.options.takes_replies {
                self.output.emit(Event::Settled(id, Settled { tickets, outcome }));
            } else if let Err(error) = outcome {
                self.answer_calls(id, tickets, &error);
            }
        }
        if let Some(producer) = self.producers.get_mut(&id) {
            producer.settled = settled;
        }
    }

    pub(super) fn end_producer(&mut self, now: Time, id: ProducerId, cause: Option<Error>) {
        let Some(Producer { outbox, settled, .. }) = self.producers.get_mut(&id) else { return };
        let error = cause.clone().unwrap_or_else(|| Error::closed("producer"));
        outbox.abandon(Ticket(u64::MAX), &error, |outcome| settled.push(outcome));
        self.report_outcomes(id);
        self.fail_calls_below(id, Ticket(u64::MAX), &error);
        let Some(producer) = self.producers.remove(&id) else { return };
        producer.outbox.window.add_to(&mut self.statistics);
        self.timers.set(Timer::Sweep(id), None);
        match producer.phase {
            Phase::Opening(request) => self.answer(request, Err(error.clone())),
            _ => self.announce(producer.subject(), State::Closed(cause)),
        }
        self.retire(now, producer.lane, &error);
    }
}
