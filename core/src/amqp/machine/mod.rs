//! A whole client as one deterministic machine.
//!
//! Each producer and each consumer has a channel of its own, so that one's error or backlog is no
//! other's. Channels keep their numbers through a reconnection, which lets a message be encoded
//! once and sent again as it is.

mod acks;
mod calls;
mod channel;
mod consumer;
mod event;
mod get;
mod link;
mod loss;
mod outbox;
mod overfull;
mod producer;
mod record;
mod replay;
mod requests;
mod subscription;
mod transaction;

use std::collections::BTreeMap;

use bytes::BytesMut;
use fastrand::Rng;

use self::channel::{Channel, Lane};
use self::consumer::Consumer;
pub use self::event::{Answer, Event, Generation, Receipt, Requeue, Verdict};
use self::link::{Link, Side};
use self::producer::Producer;
use self::record::Record;
use self::replay::Replay;
use self::requests::Pending;
use super::Config;
use crate::buffer::WriteQueue;
use crate::machine::{Action, ConnId, ConsumerId, Input, Machine, Output, ProducerId, RequestId};
use crate::time::{Time, Timers};
use crate::{Error, Result, State, StateChange, Statistics, Subject};

/// An AMQP client without its I/O: connections, channels, confirms, acknowledgements and recovery.
///
/// Commands that need the broker return a [`RequestId`], and [`Event::Answered`] follows by the
/// request timeout. They may be given at any time, also before the first connection is open.
///
/// ```
/// use tickmq_core::amqp::{ClientMachine, Config, Queue, Request};
/// use tickmq_core::machine::{Action, Machine};
/// use tickmq_core::time::Time;
///
/// let mut client = ClientMachine::new(Config::from_url("amqp://localhost")?, 7, Time::ZERO)?;
/// let declared = client.request(Time::ZERO, Request::DeclareQueue(Queue::new("jobs")))?;
/// assert!(matches!(client.poll_action(), Some(Action::Connect(..))));
/// # Ok::<(), tickmq_core::Error>(())
/// ```
#[derive(Debug)]
pub struct ClientMachine {
    config: Config,
    life: Life,
    links: [Link; Side::ALL.len()],
    /// The last bytes of lost connections, such as the answer to the broker's close.
    farewells: BTreeMap<ConnId, WriteQueue>,
    channels: BTreeMap<Lane, Channel>,
    /// On each connection, the number of the channel for the client's own requests.
    control: [u16; Side::ALL.len()],
    producers: BTreeMap<ProducerId, Producer>,
    consumers: BTreeMap<ConsumerId, Consumer>,
    /// The consumer that serves `get` for each queue.
    getters: BTreeMap<String, ConsumerId>,
    pending: BTreeMap<RequestId, Pending>,
    connecting: RequestId,
    record: Record,
    replay: Replay,
    timers: Timers<Timer>,
    output: Output<Event>,
    rng: Rng,
    /// Everything but the counts of the producers and consumers that are still here.
    statistics: Statistics,
    /// The method and header frames of the message being sent.
    head: Vec<u8>,
}

#[derive(Debug)]
enum Life {
    Running,
    Closing,
    Finished(Error),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Link(Side),
    /// Reads are to be paused or resumed, which needs the time.
    Reads(Side),
    /// The broker may not be kept from writing much longer.
    LongPause(Side),
    Farewell(ConnId),
    Request(RequestId),
    /// The end of a channel's back-off, or of the wait for its reply.
    Channel(Lane),
    Sweep(ProducerId),
    IdleGetter(ConsumerId),
    Replay,
}

impl ClientMachine {
    /// Starts to connect. Fails if `config` cannot work.
    pub fn new(config: Config, seed: u64, now: Time) -> Result<Self> {
        config.validate()?;
        let mut output = Output::default();
        let connecting = output.next_request();
        let mut machine = Self {
            config,
            life: Life::Running,
            links: Default::default(),
            farewells: BTreeMap::new(),
            channels: BTreeMap::new(),
            control: [1; Side::ALL.len()],
            producers: BTreeMap::new(),
            consumers: BTreeMap::new(),
            getters: BTreeMap::new(),
            pending: BTreeMap::from([(connecting, Pending::Connect)]),
            connecting,
            record: Record::default(),
            replay: Replay::default(),
            timers: Timers::default(),
            output,
            rng: Rng::with_seed(seed),
            statistics: Statistics::default(),
            head: Vec::new(),
        };
        machine.dial(now, Side::Main);
        Ok(machine)
    }

    /// The request that is answered when the first connection has opened or failed.
    pub fn connecting(&self) -> RequestId {
        self.connecting
    }

    /// Fails once the client takes no more commands.
    fn check_running(&self) -> Result<()> {
        match &self.life {
            Life::Running => Ok(()),
            Life::Closing => Err(Error::closed("client")),
            Life::Finished(cause) => Err(cause.clone()),
        }
    }

    /// Why a producer or consumer that the machine no longer knows cannot be used.
    #[cold]
    fn gone(&self, what: &str) -> Error {
        self.check_running().err().unwrap_or_else(|| Error::closed(what))
    }

    fn announce(&mut self, subject: Subject, state: State) {
        self.output.emit(Event::State(StateChange { subject, state }));
    }

    fn on_timer(&mut self, now: Time, timer: Timer) {
        match timer {
            Timer::Link(side) => self.on_link_timer(now, side),
            Timer::Reads(side) => self.pace_reads(now, side),
            Timer::LongPause(side) => self.on_long_pause(now, side),
            Timer::Farewell(conn) => self.end_farewell(conn),
            Timer::Request(request) => self.on_request_timeout(now, request),
            Timer::Channel(lane) => self.on_channel_timer(now, lane),
            Timer::Sweep(producer) => self.sweep(now, producer),
            Timer::IdleGetter(consumer) => self.on_getter_idle(now, consumer),
            Timer::Replay => self.start_replay(now),
        }
    }

    /// Takes a graceful close further: the connections go once no work is left on them.
    fn continue_close(&mut self, now: Time) {
        if !matches!(self.life, Life::Closing) || !self.producers.is_empty() {
            return;
        }
        if self.pending.keys().all(|&request| request == self.connecting) && self.close_links(now) {
            self.finish(now, None);
        }
    }

    /// Ends everything that is open.
    fn finish(&mut self, now: Time, cause: Option<Error>) {
        let error = cause.clone().unwrap_or_else(|| Error::closed("client"));
        self.life = Life::Finished(error.clone());
        self.drop_links();
        for producer in self.producers.keys().copied().collect::<Vec<_>>() {
            self.end_producer(now, producer, Some(error.clone()));
        }
        for consumer in self.consumers.keys().copied().collect::<Vec<_>>() {
            self.end_consumer(now, consumer, cause.clone());
        }
        while let Some((&request, _)) = self.pending.first_key_value() {
            self.answer(request, Err(error.clone()));
        }
        self.channels.clear();
        self.timers = Timers::default();
        self.announce(Subject::Connection, State::Closed(cause));
    }
}

impl Machine for ClientMachine {
    type Event = Event;

    fn handle(&mut self, now: Time, input: Input) {
        match input {
            _ if self.is_finished() => {}
            Input::Tick => {
                while let Some(timer) = self.timers.pop_due(now) {
                    self.on_timer(now, timer);
                }
            }
            Input::Connected(conn) => self.on_connected(conn),
            Input::Closed(conn, cause) => self.on_closed(now, conn, cause),
            Input::Abort(cause) => self.finish(now, Some(cause)),
        }
        self.continue_close(now);
    }

    fn receive(&mut self, now: Time, conn: ConnId, bytes: &mut BytesMut) {
        self.receive_frames(now, conn, bytes);
        self.continue_close(now);
    }

    fn transmit(&mut self, now: Time, conn: ConnId, out: &mut WriteQueue) {
        self.transmit_link(now, conn, out);
        self.continue_close(now);
    }

    fn poll_action(&mut self) -> Option<Action> {
        self.output.poll_action()
    }

    #[inline]
    fn poll_event(&mut self) -> Option<Event> {
        self.output.poll_event()
    }

    #[inline]
    fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    #[inline]
    fn deadline(&self) -> Option<Time> {
        self.timers.deadline()
    }

    fn close(&mut self, now: Time) {
        if self.check_running().is_err() {
            return;
        }
        for producer in self.producers.keys().copied().collect::<Vec<_>>() {
            self.close_producer(now, producer);
        }
        for consumer in self.consumers.keys().copied().collect::<Vec<_>>() {
            self.close_consumer(now, consumer);
        }
        self.life = Life::Closing;
        self.continue_close(now);
    }

    #[inline]
    fn is_finished(&self) -> bool {
        matches!(self.life, Life::Finished(_))
    }

    fn statistics(&self) -> Statistics {
        let mut total = self.statistics;
        self.producers.values().for_each(|producer| producer.outbox.window.add_to(&mut total));
        total.unread_bytes = self.consumers.values().map(|c| c.unread.bytes() as u64).sum();
        total.connections = self.links.iter().filter(|link| link.is_open()).count() as u64;
        total
    }
}
