//! Adding jobs in bulk: each producer's window, written to the node in use.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;

use super::links::Tag;
use super::nodes::NodeKey;
use super::{ClientMachine, Event, Route, Timer, display_name};
use crate::disque::wire::{AddOptions, add_option_setters, encode_add_job};
use crate::disque::{Answer, Expect};
use crate::machine::{ConnId, ProducerId};
use crate::time::Time;
use crate::window::{BLOCKED_AFTER, Ticket, Tickets, Window};
use crate::{Body, Error, Fate, Result, SendLimits, State, Statistics, Subject};

/// A job's body, and any options that differ from its producer's.
///
/// ```
/// # use {std::time::Duration, tickmq_core::disque::Message};
/// let reminder = Message::new("call back").delay(Duration::from_mins(1));
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Message<'a> {
    pub(crate) body: Body<'a>,
    options: AddOptions,
}

impl<'a> Message<'a> {
    /// A job with this body.
    #[inline]
    pub fn new(body: impl Into<Body<'a>>) -> Self {
        Self { body: body.into(), options: AddOptions::default() }
    }

    add_option_setters!(options);
}

impl<'a, B: Into<Body<'a>>> From<B> for Message<'a> {
    #[inline]
    fn from(body: B) -> Self {
        Self::new(body)
    }
}

/// The settings of a producer.
#[derive(Debug, Clone, Default)]
pub struct ProducerOptions {
    /// The options of every job that sets none of its own.
    pub job: AddOptions,
    /// The bounds on its unconfirmed jobs.
    pub limits: SendLimits,
    /// Whether a job whose reply is lost is added again, rather than failed as outcome unknown.
    pub resend: bool,
    /// Where its jobs go.
    pub route: Route,
}

#[derive(Debug)]
pub(super) struct Producer {
    queue: Bytes,
    options: ProducerOptions,
    /// `options.job`, checked.
    usual: AddOptions,
    /// The longest that any of its jobs may block.
    block: Duration,
    window: Window,
    /// What has been written and not answered, all on one connection so that order is kept.
    awaiting: VecDeque<Tickets>,
    conn: Option<ConnId>,
    /// Some answered jobs are to be written again, once `awaiting` is empty.
    must_rewind: bool,
    /// Jobs below this may have been added by an earlier attempt, whatever a later one is told.
    in_doubt_below: Ticket,
    is_due: bool,
    is_blocked: bool,
    is_closing: bool,
}

impl Producer {
    pub(super) fn timeout(&self) -> Duration {
        self.options.limits.timeout
    }

    pub(super) fn add_to(&self, total: &mut Statistics) {
        self.window.add_to(total);
    }

    /// Its subject, if its state is that of the node in use.
    pub(super) fn as_follower(&self) -> Option<Subject> {
        (!self.is_closing && self.options.route == Route::Current).then(|| self.subject())
    }

    /// The tickets that the next `count` replies are about.
    fn answer(&mut self, count: usize) -> Tickets {
        let run = self.awaiting.front_mut().expect("the connection counts the same replies");
        let answered = run.start..Ticket(run.start.0 + count as u64);
        run.start = answered.end;
        if run.is_empty() {
            self.awaiting.pop_front();
        }
        answered
    }

    fn resend_below(&mut self, end: Ticket) {
        (self.must_rewind, self.in_doubt_below) = (true, self.in_doubt_below.max(end));
    }

    fn named(&self, error: Error) -> Error {
        error.about(&display_name(&self.queue))
    }

    fn subject(&self) -> Subject {
        Subject::Producer(display_name(&self.queue).into_owned())
    }
}

impl ClientMachine {
    /// Opens a producer for `queue`. It is usable at once.
    pub fn open_producer(
        &mut self,
        now: Time,
        queue: Bytes,
        options: ProducerOptions,
    ) -> Result<ProducerId> {
        self.check_open()?;
        self.check_size(queue.len())?;
        options.limits.validate()?;
        let usual = options.job.checked().map_err(|error| error.about(&display_name(&queue)))?;
        self.adds_lane(now, &options.route);
        let id = self.output.next_producer();
        let producer = Producer {
            queue,
            usual,
            block: usual.longest_block(),
            window: Window::new(options.limits),
            options,
            awaiting: VecDeque::new(),
            conn: None,
            must_rewind: false,
            in_doubt_below: Ticket(0),
            is_due: false,
            is_blocked: false,
            is_closing: false,
        };
        self.announce_opened(producer.subject(), &producer.options.route);
        self.producers.insert(id, producer);
        Ok(id)
    }

    /// Takes one job, for one [`Event::Settled`]. While the window is full it gives `None` and
    /// leaves `message` as it is; otherwise it takes the body out of it.
    #[inline]
    pub fn publish(&mut self, id: ProducerId, message: &mut Message<'_>) -> Result<Option<Ticket>> {
        let fits = self.check_size(message.body.len());
        let Some(producer) = self.producers.get_mut(&id).filter(|producer| !producer.is_closing)
        else {
            return Err(self.check_open().err().unwrap_or_else(|| Error::closed("producer")));
        };
        fits.map_err(|error| producer.named(error))?;
        let mut options = producer.usual;
        if message.options != AddOptions::default() {
            let own = message.options.or(&producer.options.job).checked();
            options = own.map_err(|error| producer.named(error))?;
            producer.block = producer.block.max(options.longest_block());
        }
        if !producer.window.has_room() {
            return Ok(None);
        }
        let body = std::mem::take(&mut message.body);
        let ticket =
            producer.window.push(|out| encode_add_job(&producer.queue, body, &options, out));
        if producer.window.start_clock() {
            self.timers.set(Timer::Sweep(id), Time::ZERO);
        }
        if !producer.is_due && producer.window.is_batch_due() {
            self.offer_batch(id);
        }
        Ok(Some(ticket))
    }

    /// Takes no more jobs for this producer, and forgets it once the rest have their outcome.
    pub fn close_producer(&mut self, id: ProducerId) {
        self.stop_producer(id, None);
        self.tend_producer(id);
    }

    fn stop_producer(&mut self, id: ProducerId, cause: Option<&Error>) {
        if let Some(producer) = self.producers.get_mut(&id)
            && !std::mem::replace(&mut producer.is_closing, true)
        {
            let subject = producer.subject();
            self.announce(subject, State::Closed(cause.cloned()));
        }
    }

    /// Asks to write the batches that wait, and opens the connections that they need.
    pub(super) fn offer_batches(&mut self, now: Time) {
        for id in self.due.clone() {
            let route = self.producers[&id].options.route.clone();
            if let Some(conn) = self.adds_lane(now, &route) {
                self.output.transmit(conn);
            }
        }
    }

    fn offer_batch(&mut self, id: ProducerId) {
        let Some(producer) = self.producers.get_mut(&id) else { return };
        producer.is_due = true;
        self.due.insert(id);
        match self.ready_adds_lane(&self.producers[&id].options.route) {
            Some(conn) => self.output.transmit(conn),
            None => self.timers.set(Timer::Producers, Time::ZERO),
        }
    }

    pub(super) fn write_batches(&mut self, now: Time, conn: ConnId) {
        let Some(link) = self.links.get_mut(&conn).filter(|link| link.connection.is_open()) else {
            return;
        };
        self.due.retain(|id| {
            let Some(producer) = self.producers.get_mut(id) else { return false };
            if self.nodes.resolve(&producer.options.route) != Some(link.node) {
                return true;
            }
            producer.is_due = false;
            // The last of the replies that it waits for makes it due again.
            if producer.must_rewind
                || (producer.conn != Some(conn) && !producer.awaiting.is_empty())
            {
                return false;
            }
            producer.conn = Some(conn);
            while let Some(run) = producer.window.next_run(usize::MAX, usize::MAX) {
                let (expect, tag) = (Expect::Added(run.count), Tag::Producer(*id));
                let out = link.connection.send_encoded(now, expect, producer.block, tag);
                producer.window.write(run.tickets.clone(), out);
                producer.awaiting.push_back(run.tickets);
            }
            producer.window.end_batch();
            false
        });
    }

    pub(super) fn on_added(&mut self, node: NodeKey, id: ProducerId, answer: Answer) {
        let Some(producer) = self.producers.get_mut(&id) else { return };
        let endpoint = &self.nodes[node].endpoint;
        let (tickets, outcome) = match answer {
            Answer::Added(count) => (producer.answer(count), Ok(())),
            Answer::Refused(refusal) => {
                let (tickets, fate) = (producer.answer(1), refusal.fate());
                if refusal.tells_of_leaving() && fate == Fate::Unknown && producer.options.resend {
                    producer.resend_below(tickets.end);
                    return self.tend_producer(id);
                }
                let fate =
                    if tickets.start < producer.in_doubt_below { Fate::Unknown } else { fate };
                (tickets, Err(producer.named(Error::from(refusal).at(endpoint)).with_fate(fate)))
            }
            _ => unreachable!("ADDJOB gets an id or a refusal"),
        };
        producer
            .window
            .settle(tickets, &outcome, |settled| self.output.emit(Event::Settled(id, settled)));
        if std::mem::take(&mut producer.is_blocked) {
            let (subject, state) = (producer.subject(), State::Connected(endpoint.clone()));
            self.announce(subject, state);
        }
        self.tend_producer(id);
    }

    pub(super) fn on_adds_lost(&mut self, id: ProducerId, cause: &Error) {
        let Some(producer) = self.producers.get_mut(&id) else { return };
        let Some(last) = std::mem::take(&mut producer.awaiting).pop_back() else { return };
        if producer.options.resend {
            producer.resend_below(last.end);
        } else {
            let cause = producer.named(cause.clone());
            producer
                .window
                .abandon(last.end, &cause, |settled| self.output.emit(Event::Settled(id, settled)));
        }
        self.tend_producer(id);
    }

    pub(super) fn sweep_producer(&mut self, now: Time, id: ProducerId) {
        let Some(producer) = self.producers.get_mut(&id) else { return };
        let overdue = producer.window.sweep(now);
        self.timers.set(Timer::Sweep(id), producer.window.next_sweep());
        if !producer.is_blocked && producer.window.oldest_age(now) >= BLOCKED_AFTER {
            producer.is_blocked = true;
            let subject = producer.subject();
            self.announce(subject, State::Blocked("no node is confirming its jobs".to_owned()));
        }
        if let Some(end) = overdue {
            let Producer { options, conn, awaiting, .. } = &self.producers[&id];
            let conn = conn.filter(|_| !awaiting.is_empty());
            self.abandon_sends(id, end, self.timeout("no confirm", &options.route, conn));
        }
    }

    pub(super) fn fail_producers(&mut self, cause: &Error) {
        while let Some((&id, producer)) = self.producers.first_key_value() {
            let end = producer.window.tickets().end;
            self.stop_producer(id, Some(cause));
            self.abandon_sends(id, end, cause.clone());
        }
    }

    fn abandon_sends(&mut self, id: ProducerId, end: Ticket, cause: Error) {
        let Some(producer) = self.producers.get_mut(&id) else { return };
        let cause = producer.named(cause);
        producer
            .window
            .abandon(end, &cause, |settled| self.output.emit(Event::Settled(id, settled)));
        self.tend_producer(id);
    }

    /// Rewinds, writes or retires a producer, after a change in its window.
    fn tend_producer(&mut self, id: ProducerId) {
        let Some(producer) = self.producers.get_mut(&id) else { return };
        if producer.awaiting.is_empty() && std::mem::take(&mut producer.must_rewind) {
            producer.window.rewind();
        }
        if producer.is_closing && producer.window.is_empty() {
            producer.window.add_to(&mut self.counts);
            self.producers.remove(&id);
            self.due.remove(&id);
            self.timers.set(Timer::Sweep(id), None);
        } else if !producer.is_due && producer.window.is_batch_due() {
            self.offer_batch(id);
        }
    }
}
