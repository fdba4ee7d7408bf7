//! One producer: its life, its confirms, and what it does when its seat changes.

mod encoder;
mod numbering;

use self::encoder::Encoder;
pub use self::encoder::Label;
use super::network::{Duty, Member, Network, Notice, Seat, Timer};
use super::{Answer, Event};
use crate::buffer::WriteQueue;
use crate::machine::{ConnId, ProducerId, RequestId};
use crate::stream::message::Message;
use crate::stream::wire::{Code, Request, ServerFrame};
use crate::stream::{Batching, Feature, ProducerOptions};
use crate::time::Time;
use crate::window::{BLOCKED_AFTER, Settled, Ticket, Window};
use crate::{Error, ErrorKind, Fate, Result, State, Statistics};

#[derive(Debug)]
pub(super) struct Producer {
    id: ProducerId,
    stream: String,
    name: Option<String>,
    life: Life,
    link: Link,
    window: Window,
    encoder: Encoder,
    /// It is in its connection's list of those with a batch to write.
    is_scheduled: bool,
    last_progress: Time,
    is_stalled: bool,
}

#[derive(Debug)]
enum Life {
    Opening(RequestId),
    Open,
    /// Draining, with the requests that wait for that.
    Closing(Vec<RequestId>),
    Failed(Error),
}

#[derive(Debug, Clone, Copy)]
enum Link {
    Down,
    Declaring(Seat),
    /// Asked only once declared, since a stream without a leader crashes the connection otherwise.
    QueryingSequence(Seat),
    Up(Seat),
}

/// Room for one message in a producer's window.
#[derive(Debug)]
#[must_use]
pub struct Permit<'a> {
    producer: &'a mut Producer,
    net: &'a mut Network,
}

impl Permit<'_> {
    /// Encodes `message` for sending. An [`Event::Settled`] will name the ticket, exactly once.
    #[inline]
    pub fn publish(self, message: &Message<'_>, label: Label<'_>) -> Result<Ticket> {
        let Self { producer, net } = self;
        let pushed = producer.encoder.push(message, label, &mut producer.window);
        let ticket = pushed.map_err(|error| error.about(&producer.stream))?;
        if producer.window.start_clock() {
            net.timers.set(Timer::Sweep(producer.id), Time::ZERO);
        }
        producer.schedule_if_due(net);
        Ok(ticket)
    }
}

impl Producer {
    pub(super) fn new(
        id: ProducerId,
        stream: &str,
        options: ProducerOptions,
        opened: RequestId,
    ) -> Self {
        Self {
            id,
            stream: stream.to_owned(),
            encoder: Encoder::new(options.batching, options.name.is_some()),
            name: options.name,
            life: Life::Opening(opened),
            link: Link::Down,
            window: Window::new(options.limits),
            is_scheduled: false,
            last_progress: Time::ZERO,
            is_stalled: false,
        }
    }

    pub(super) fn start(&mut self, now: Time, net: &mut Network) {
        if matches!(self.life, Life::Opening(_)) && !net.has_joined(self.member()) {
            net.join(
                now,
                self.member(),
                &self.stream,
                Duty::Producers,
                now + net.config.request_timeout,
            );
        }
    }

    /// Whether both would write to one stream under one name.
    pub(super) fn is_twin_of(&self, other: &Self) -> bool {
        let is_alive = |producer: &Self| !matches!(producer.life, Life::Failed(_));
        self.name.is_some()
            && (&self.name, &self.stream) == (&other.name, &other.stream)
            && is_alive(self)
    }

    pub(super) fn is_closing(&self) -> bool {
        matches!(self.life, Life::Closing(_))
    }

    #[inline]
    pub(super) fn reserve<'a>(&'a mut self, net: &'a mut Network) -> Result<Option<Permit<'a>>> {
        match &self.life {
            Life::Open => Ok(self.window.has_room().then_some(Permit { producer: self, net })),
            Life::Opening(_) => Ok(None),
            Life::Closing(_) => Err(Error::closed("producer").about(&self.stream)),
            Life::Failed(cause) => Err(cause.clone()),
        }
    }

    pub(super) fn transmit(&mut self, conn: ConnId, out: &mut WriteQueue, net: &mut Network) {
        if let Link::Up(seat) = self.link
            && seat.conn == conn
        {
            self.is_scheduled = false;
            self.encoder.write_batch(seat.slot, &mut self.window, out, reporter(self.id, net));
        }
    }

    pub(super) fn note(&mut self, now: Time, notice: Notice, net: &mut Network) {
        match (notice, self.link) {
            (Notice::Seated(seat), _) => self.declare(now, seat, net),
            (Notice::Agreed(_), Link::Declaring(seat)) => match (&self.life, self.name.clone()) {
                (Life::Opening(_), Some(reference)) => {
                    self.link = Link::QueryingSequence(seat);
                    let query =
                        Request::QueryPublisherSequence { reference, stream: self.stream.clone() };
                    net.request_from_seat(now, self.member(), query);
                }
                _ => self.go_up(now, seat, None, net),
            },
            (Notice::Agreed(Answer::Number(last_id)), Link::QueryingSequence(seat)) => {
                self.go_up(now, seat, last_id, net);
            }
            (Notice::Pushed(frame), Link::Up(_)) => self.take_frame(now, frame, net),
            (Notice::Unseated, _) => self.link = Link::Down,
            (Notice::Failed(cause), _) => self.fail(now, &cause, net),
            _ => {}
        }
    }

    /// Fails the messages that are overdue, and tells of a broker that has stopped confirming.
    pub(super) fn sweep(&mut self, now: Time, net: &mut Network) {
        let is_up = matches!(self.link, Link::Up(_));
        let overdue = self.window.sweep(now);
        net.timers.set(Timer::Sweep(self.id), self.window.next_sweep());
        let waited = self.window.oldest_age(now).min(now - self.last_progress);
        if is_up && waited >= BLOCKED_AFTER && !std::mem::replace(&mut self.is_stalled, true) {
            let reason = format!(
                "no confirm for {BLOCKED_AFTER:?}: a disk alarm, an overload or a lost quorum"
            );
            net.announce_member(self.member(), State::Blocked(reason));
        }
        if let Some(end) = overdue {
            let why =
                if is_up { "the broker is not confirming" } else { "the stream cannot be reached" };
            let message = format!("no confirm in {:?}: {why}", self.window.limits().timeout);
            let error = Error::new(ErrorKind::Timeout, message).about(&self.stream);
            // Were a later id stored, the broker would confirm a replay of these and drop it.
            if self.encoder.has_chosen_ids() {
                self.abandon(self.window.tickets().end, &error, net);
                let message = "a message with an id of your own timed out: \
                               open the producer again, and replay from there";
                return self.fail(now, &Error::new(ErrorKind::Closed, message), net);
            }
            self.abandon(end, &error, net);
            self.encoder.forget_settled(&self.window);
            self.schedule_if_due(net);
        }
    }

    pub(super) fn fail(&mut self, now: Time, cause: &Error, net: &mut Network) {
        let cause = cause.clone().about(&self.stream);
        self.link = Link::Down;
        net.leave(now, self.member(), Some(&cause));
        net.timers.set(Timer::Sweep(self.id), None);
        self.abandon(self.window.tickets().end, &cause, net);
        if let Life::Opening(opened) = self.life {
            net.answer(opened, Err(cause.clone()));
        }
        if matches!(self.life, Life::Opening(_) | Life::Open) {
            self.life = Life::Failed(cause);
        }
    }

    pub(super) fn close(&mut self, now: Time, request: Option<RequestId>, net: &mut Network) {
        if matches!(self.life, Life::Opening(_)) {
            self.fail(now, &Error::closed("producer"), net);
        }
        match &mut self.life {
            Life::Closing(requests) => requests.extend(request),
            life => *life = Life::Closing(Vec::from_iter(request)),
        }
    }

    /// Whether it is closed now. DeletePublisher would discard confirms, so it waits for them.
    pub(super) fn finish_if_drained(&mut self, now: Time, net: &mut Network) -> bool {
        let Life::Closing(requests) = &self.life else { return false };
        if self.window.is_empty() {
            net.leave(now, self.member(), None);
            net.timers.set(Timer::Sweep(self.id), None);
            self.window.add_to(&mut net.counters);
            requests.iter().for_each(|&request| net.answer(request, Ok(Answer::Done)));
        }
        self.window.is_empty()
    }

    pub(super) fn add_to(&self, total: &mut Statistics) {
        self.window.add_to(total);
    }

    fn abandon(&mut self, end: Ticket, cause: &Error, net: &mut Network) {
        if let Some(identity) = self.identity().filter(|_| !self.window.is_empty()) {
            net.doubtful_ids.insert(identity, self.encoder.last_id());
        }
        self.window.abandon(end, cause, reporter(self.id, net));
    }

    /// What the broker deduplicates by.
    pub(super) fn identity(&self) -> Option<(String, String)> {
        Some((self.stream.clone(), self.name.clone()?))
    }

    fn declare(&mut self, now: Time, seat: Seat, net: &mut Network) {
        let Some(server) = net.server_of(self.member()) else { return };
        if self.encoder.batching() == Batching::Filtered
            && let Err(error) = server.require(Feature::Filtering)
        {
            return net.retry(now, self.member(), error);
        }
        self.encoder.set_frame_max(server.frame_max);
        self.link = Link::Declaring(seat);
        let (reference, stream) = (self.name.clone().unwrap_or_default(), self.stream.clone());
        let declare = Request::DeclarePublisher { publisher: seat.slot, reference, stream };
        net.request_from_seat(now, self.member(), declare);
    }

    fn go_up(&mut self, now: Time, seat: Seat, last_id: Option<u64>, net: &mut Network) {
        if let Life::Opening(opened) = self.life {
            self.life = Life::Open;
            let doubtful = self.identity().and_then(|key| net.doubtful_ids.get(&key).copied());
            self.encoder.continue_after(last_id.max(doubtful));
            net.answer(opened, Ok(Answer::Number(last_id)));
        }
        (self.link, self.last_progress) = (Link::Up(seat), now);
        (self.is_scheduled, self.is_stalled) = (false, false);
        net.established(now, self.member());
        self.window.rewind();
        self.schedule_if_due(net);
    }

    fn take_frame(&mut self, now: Time, frame: ServerFrame, net: &mut Network) {
        match frame {
            ServerFrame::PublishConfirm { ids, .. } => {
                for ids in ids.runs() {
                    self.encoder.settle(ids, &Ok(()), &mut self.window, reporter(self.id, net));
                }
            }
            ServerFrame::PublishError { errors, .. } => {
                for (id, code) in errors {
                    let error = Error::from(code).about(&self.stream);
                    // The broker has dropped the publisher, and the message is not at fault.
                    if error.is_retryable() || code == Code::STREAM_DOES_NOT_EXIST {
                        return net.retry(now, self.member(), error);
                    }
                    let rejected = Err(error.with_fate(Fate::Rejected));
                    self.encoder.settle(
                        id..=id,
                        &rejected,
                        &mut self.window,
                        reporter(self.id, net),
                    );
                }
            }
            _ => return,
        }
        self.last_progress = now;
        if std::mem::take(&mut self.is_stalled) {
            net.announce_working(self.member());
        }
        self.encoder.forget_settled(&self.window);
        self.schedule_if_due(net);
    }

    #[inline]
    fn schedule_if_due(&mut self, net: &mut Network) {
        if !self.is_scheduled
            && self.window.is_batch_due()
            && let Link::Up(seat) = self.link
        {
            self.is_scheduled = true;
            net.schedule(seat.conn, self.id);
        }
    }

    fn member(&self) -> Member {
        Member::Producer(self.id)
    }
}

fn reporter(id: ProducerId, net: &mut Network) -> impl FnMut(Settled) {
    move |settled| net.output.emit(Event::Settled(id, settled))
}
