//! A whole Streams client as one machine: placement, flow control, tracking and recovery.
//!
//! The `network` finds each producer and consumer a seat on a connection to the right node, and a
//! new one when that is lost. It tells them by notices, which this module carries to them.

mod command;
mod consumer;
mod event;
mod network;
mod producer;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::Duration;

use bytes::BytesMut;

pub use self::command::{Answer, Command, StreamStatistics, Topology};
use self::consumer::Consumer;
pub use self::consumer::{ConsumerUpdate, Item, Resume};
pub use self::event::Event;
use self::network::{Member, Network, Timer};
use self::producer::Producer;
pub use self::producer::{Label, Permit};
use super::options::check_stream_name;
use super::{Chunk, Config, ConsumerOptions, ProducerOptions};
use crate::buffer::WriteQueue;
use crate::machine::{Action, ConnId, ConsumerId, Input, Machine, ProducerId, RequestId};
use crate::time::Time;
use crate::{Error, ErrorKind, Result, Secret, Statistics};

/// A Streams client without I/O. See [`machine`](crate::machine) for how to run it.
///
/// A method that returns a [`RequestId`] is followed by exactly one [`Event::Answered`]. Commands
/// may be given at once; they wait for the connection.
#[derive(Debug)]
pub struct ClientMachine {
    net: Network,
    producers: BTreeMap<ProducerId, Producer>,
    /// The producers that have a name, by stream and name, oldest first.
    named: BTreeMap<(String, String), Vec<ProducerId>>,
    consumers: BTreeMap<ConsumerId, Consumer>,
}

impl ClientMachine {
    /// Starts to connect. [`Event::Connected`] tells how that went.
    pub fn new(config: Config, seed: u64, now: Time) -> Result<Self> {
        config.validate()?;
        let net = Network::new(config, seed, now);
        Ok(Self {
            net,
            producers: BTreeMap::new(),
            named: BTreeMap::new(),
            consumers: BTreeMap::new(),
        })
    }

    /// Manages or asks about streams.
    pub fn command(&mut self, now: Time, command: Command) -> Result<RequestId> {
        self.net.require_running()?;
        let question = command.into_question(&self.net.config.virtual_host)?;
        let request = self.net.ask_for_application(now, question);
        self.deliver_notices(now);
        Ok(request)
    }

    /// Replaces the password or token, on open connections and for new ones. If the broker refuses
    /// it the old one stays. With a `lifetime`, [`Event::SecretWanted`] comes after two thirds of it.
    pub fn update_secret(
        &mut self,
        now: Time,
        secret: Secret,
        lifetime: Option<Duration>,
    ) -> Result<RequestId> {
        self.net.require_running()?;
        let request = self.net.update_secret(now, secret, lifetime);
        self.deliver_notices(now);
        request
    }

    /// Says that no secret could be had for an [`Event::SecretWanted`], which then comes again.
    pub fn secret_failed(&mut self, now: Time, cause: Error) {
        self.net.secret_failed(now, cause);
        self.deliver_notices(now);
    }

    /// Opens a producer. The answer is [`Answer::Number`], the last id stored under its name.
    pub fn open_producer(
        &mut self,
        now: Time,
        stream: &str,
        options: ProducerOptions,
    ) -> Result<(ProducerId, RequestId)> {
        self.net.require_running()?;
        check_stream_name(stream)?;
        options.validate().map_err(|error| error.about(stream))?;
        let (id, request) = (self.net.output.next_producer(), self.net.output.next_request());
        let mut producer = Producer::new(id, stream, options, request);
        // Two at once would number their messages alike, and the broker would drop half.
        let twins = self.twins_of(&producer);
        if twins.iter().any(|twin| !self.producers[twin].is_closing()) {
            let message = "this client already has a producer of that name for the stream";
            return Err(Error::new(ErrorKind::Conflict, message).about(stream));
        }
        if twins.is_empty() {
            producer.start(now, &mut self.net);
        }
        if let Some(identity) = producer.identity() {
            self.named.entry(identity).or_default().push(id);
        }
        self.producers.insert(id, producer);
        self.deliver_notices(now);
        Ok((id, request))
    }

    /// Room for one message, or `None` until an [`Event::Settled`] makes some.
    #[inline]
    pub fn reserve(&mut self, producer: ProducerId) -> Result<Option<Permit<'_>>> {
        match self.producers.get_mut(&producer) {
            Some(producer) => producer.reserve(&mut self.net),
            None => Err(Error::closed("producer")),
        }
    }

    /// Closes a producer once each of its messages has an outcome. A failed one must be closed too.
    pub fn close_producer(&mut self, now: Time, producer: ProducerId) -> RequestId {
        let request = self.net.output.next_request();
        if self.with_producer(now, producer, |p, net| p.close(now, Some(request), net)).is_none() {
            self.net.answer(request, Ok(Answer::Done));
        }
        self.deliver_notices(now);
        request
    }

    /// Opens a consumer for each of `streams`, which are read together, as a super stream's are.
    pub fn open_consumers(
        &mut self,
        now: Time,
        streams: &[String],
        options: &ConsumerOptions,
    ) -> Result<Vec<(ConsumerId, RequestId)>> {
        self.net.require_running()?;
        for stream in streams {
            check_stream_name(stream)?;
            options.validate().map_err(|error| error.about(stream))?;
        }
        let mut leader = None;
        let opened = streams.iter().map(|stream| {
            let (id, request) = (self.net.output.next_consumer(), self.net.output.next_request());
            let leader = *leader.get_or_insert(id);
            let consumer = Consumer::open(now, id, leader, stream, options, request, &mut self.net);
            self.consumers.insert(id, consumer);
            (id, request)
        });
        let opened = opened.collect();
        self.deliver_notices(now);
        Ok(opened)
    }

    /// Takes what a consumer has next. After `None`, wait for [`Event::Readable`].
    ///
    /// Chunks wait inside the machine so that taking one is what earns the broker more credit.
    pub fn next_item(&mut self, now: Time, consumer: ConsumerId) -> Option<Item> {
        let item = self.with_consumer(consumer, |consumer, net| consumer.next_item(now, net));
        self.deliver_notices(now);
        item.unwrap_or(Some(Item::Ended(None)))
    }

    /// Has the chunk that was taken last, and fails its CRC, sent once more. Returns `false`, and
    /// goes on after it, if it was already.
    pub fn fetch_again(
        &mut self,
        now: Time,
        consumer: ConsumerId,
        chunk: &Chunk,
        why: Error,
    ) -> bool {
        let first = chunk.offsets().start;
        let fetches = self.with_consumer(consumer, |c, net| c.fetch_again(now, first, why, net));
        self.deliver_notices(now);
        fetches == Some(true)
    }

    /// Answers an [`Item::Update`].
    pub fn answer_update(
        &mut self,
        now: Time,
        consumer: ConsumerId,
        to: &ConsumerUpdate,
        with: Resume,
    ) {
        self.with_consumer(consumer, |consumer, net| consumer.answer_update(now, to, with, net));
        self.deliver_notices(now);
    }

    /// Lets the broker send more chunks, under [`CreditPolicy::Manual`](super::CreditPolicy).
    pub fn grant_credit(&mut self, consumer: ConsumerId, chunks: u32) {
        self.with_consumer(consumer, |consumer, net| consumer.grant(chunks, net));
    }

    /// How many chunks a consumer aims to have under way.
    pub fn credit_target(&self, consumer: ConsumerId) -> Option<u16> {
        self.consumers.get(&consumer).map(Consumer::credit_target)
    }

    /// Whether a consumer is subscribed and, in a group, is the active member.
    pub fn is_active(&self, consumer: ConsumerId) -> bool {
        self.consumers.get(&consumer).is_some_and(Consumer::is_active)
    }

    /// Closes a consumer, once its offset is stored. A failed one must be closed too.
    pub fn close_consumer(&mut self, now: Time, consumer: ConsumerId) -> RequestId {
        let request = self.net.output.next_request();
        if self.with_consumer(consumer, |c, net| c.close(now, Some(request), net)).is_none() {
            self.net.answer(request, Ok(Answer::Done));
        }
        self.deliver_notices(now);
        request
    }

    fn with_producer<T>(
        &mut self,
        now: Time,
        id: ProducerId,
        step: impl FnOnce(&mut Producer, &mut Network) -> T,
    ) -> Option<T> {
        let producer = self.producers.get_mut(&id)?;
        let result = step(producer, &mut self.net);
        if producer.finish_if_drained(now, &mut self.net) {
            self.remove_producer(now, id);
        }
        Some(result)
    }

    /// Forgets a producer that has closed, and starts the one that waits for its name.
    fn remove_producer(&mut self, now: Time, id: ProducerId) {
        let Some(closed) = self.producers.remove(&id) else { return };
        if let Some(Entry::Occupied(mut ids)) = closed.identity().map(|it| self.named.entry(it)) {
            ids.get_mut().retain(|&other| other != id);
            if ids.get().is_empty() {
                ids.remove();
            }
        }
        if let Some(successor) = self.twins_of(&closed).first()
            && let Some(successor) = self.producers.get_mut(successor)
        {
            successor.start(now, &mut self.net);
        }
    }

    fn twins_of(&self, producer: &Producer) -> Vec<ProducerId> {
        let named = producer.identity().and_then(|identity| self.named.get(&identity));
        let is_twin = |id: &ProducerId| self.producers[id].is_twin_of(producer);
        named.into_iter().flatten().copied().filter(is_twin).collect()
    }

    fn with_consumer<T>(
        &mut self,
        id: ConsumerId,
        step: impl FnOnce(&mut Consumer, &mut Network) -> T,
    ) -> Option<T> {
        let consumer = self.consumers.get_mut(&id)?;
        let result = step(consumer, &mut self.net);
        if consumer.is_closed() {
            self.consumers.remove(&id);
        }
        Some(result)
    }

    /// Runs after every step, so that no notice is stale by the time that the next frame is read.
    fn deliver_notices(&mut self, now: Time) {
        while let Some((member, notice)) = self.net.next_notice() {
            match member {
                Member::Producer(id) => {
                    self.with_producer(now, id, |p, net| p.note(now, notice, net))
                }
                Member::Consumer(id) => self.with_consumer(id, |c, net| c.note(now, notice, net)),
            };
        }
        if let Some(cause) = self.net.take_fatal() {
            self.abort(now, &cause);
        }
        self.net.finish_if_idle(now);
    }

    fn abort(&mut self, now: Time, cause: &Error) {
        self.net.abort(now, cause);
        self.for_each_member(
            now,
            |p, net| p.fail(now, cause, net),
            |c, net| c.fail(now, cause, net),
        );
        self.deliver_notices(now);
    }

    fn for_each_member(
        &mut self,
        now: Time,
        on_producer: impl Fn(&mut Producer, &mut Network),
        on_consumer: impl Fn(&mut Consumer, &mut Network),
    ) {
        // Latest first, so that a producer that waits for its name is not started on the way.
        for id in self.producers.keys().rev().copied().collect::<Vec<_>>() {
            self.with_producer(now, id, &on_producer);
        }
        for id in self.consumers.keys().copied().collect::<Vec<_>>() {
            self.with_consumer(id, &on_consumer);
        }
    }
}

impl Machine for ClientMachine {
    type Event = Event;

    fn handle(&mut self, now: Time, input: Input) {
        match input {
            Input::Tick => {
                while let Some(timer) = self.net.timers.pop_due(now) {
                    match timer {
                        Timer::Sweep(id) => {
                            _ = self.with_producer(now, id, |p, net| p.sweep(now, net))
                        }
                        Timer::Consumer(id, due) => {
                            _ = self.with_consumer(id, |c, net| c.tick(now, due, net))
                        }
                        Timer::Network(due) => self.net.tick(now, due),
                    }
                    self.deliver_notices(now);
                }
            }
            Input::Connected(conn) => self.net.connected(now, conn),
            Input::Closed(conn, error) => self.net.lose(now, conn, error),
            Input::Abort(cause) => self.abort(now, &cause),
        }
        self.deliver_notices(now);
    }

    fn receive(&mut self, now: Time, conn: ConnId, bytes: &mut BytesMut) {
        while self.net.receive(now, conn, bytes) {
            self.deliver_notices(now);
        }
    }

    fn transmit(&mut self, now: Time, conn: ConnId, out: &mut WriteQueue) {
        self.net.transmit(now, conn, out);
        while let Some(id) = self.net.next_due(conn) {
            self.with_producer(now, id, |producer, net| producer.transmit(conn, out, net));
        }
        self.deliver_notices(now);
    }

    fn poll_action(&mut self) -> Option<Action> {
        self.net.output.poll_action()
    }

    #[inline]
    fn poll_event(&mut self) -> Option<Event> {
        self.net.output.poll_event()
    }

    #[inline]
    fn has_output(&self) -> bool {
        !self.net.output.is_empty()
    }

    #[inline]
    fn deadline(&self) -> Option<Time> {
        self.net.timers.deadline()
    }

    fn close(&mut self, now: Time) {
        if self.net.start_closing() {
            self.for_each_member(
                now,
                |p, net| p.close(now, None, net),
                |c, net| c.close(now, None, net),
            );
            self.deliver_notices(now);
        }
    }

    #[inline]
    fn is_finished(&self) -> bool {
        self.net.is_finished()
    }

    fn statistics(&self) -> Statistics {
        let mut total = self.net.statistics();
        self.producers.values().for_each(|producer| producer.add_to(&mut total));
        total.unread_bytes = self.consumers.values().map(|c| c.unread_bytes() as u64).sum();
        total
    }
}
