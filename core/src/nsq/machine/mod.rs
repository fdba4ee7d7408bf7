//! The whole NSQ client as one deterministic machine: its commands.

mod context;
mod event;
mod feed;
mod flow;
mod held;
mod io;
mod nodes;
mod outbox;
mod publisher;
mod subscription;
mod throttle;
mod uplink;

use std::collections::BTreeMap;

use self::context::Context;
pub use self::event::{ConsumerStatistics, Deliveries, Event, Receipt, Received, Source, Verdict};
use self::publisher::Publisher;
use self::subscription::Subscription;
use super::wire::Name;
use super::{Config, ConsumerOptions, Message};
use crate::machine::{ConsumerId, ProducerId, RequestId};
use crate::time::Time;
use crate::window::Ticket;
use crate::{Body, Error, Result, SendLimits, Settlement, State, Subject};

/// An NSQ client without I/O: producers with failover, and consumers with discovery, flow control
/// and recovery. Drive it through [`Machine`](crate::machine::Machine).
///
/// ```
/// use tickmq_core::machine::{Action, Machine};
/// use tickmq_core::nsq::{ClientMachine, Config, Message};
/// use tickmq_core::{SendLimits, time::Time};
///
/// let mut client = ClientMachine::new(Config::from_url("nsq://localhost")?, 7, Time::ZERO)?;
/// let (producer, _opened) = client.open_producer(Time::ZERO, "events", SendLimits::default())?;
/// let ticket = client.publish(producer, &mut Message::new("hello"))?;
/// assert!(ticket.is_some());
/// assert!(matches!(client.poll_action(), Some(Action::Connect(..))));
/// # Ok::<(), tickmq_core::Error>(())
/// ```
#[derive(Debug)]
pub struct ClientMachine {
    cx: Context,
    publisher: Publisher,
    consumers: BTreeMap<ConsumerId, Subscription>,
    life: Life,
}

#[derive(Debug)]
enum Life {
    Running,
    Closing,
    Finished(Option<Error>),
}

impl ClientMachine {
    /// Starts to connect. [`Event::Connected`] tells how that went.
    pub fn new(config: Config, seed: u64, now: Time) -> Result<Self> {
        config.validate()?;
        let mut cx = Context::new(config, seed);
        let publisher = Publisher::start(&mut cx, now);
        Ok(Self { cx, publisher, consumers: BTreeMap::new(), life: Life::Running })
    }

    /// Adds a producer, which takes messages at once. The request says if it found an nsqd.
    pub fn open_producer(
        &mut self,
        now: Time,
        topic: &str,
        limits: SendLimits,
    ) -> Result<(ProducerId, RequestId)> {
        self.check_running()?;
        limits.validate()?;
        Ok(self.publisher.open(&mut self.cx, now, Name::new(topic)?, limits))
    }

    /// Takes the body out of `message` and sends it, or returns `None` while there is no room.
    ///
    /// Each ticket gets one [`Event::Settled`]. An error concerns this message alone.
    #[inline]
    pub fn publish(
        &mut self,
        producer: ProducerId,
        message: &mut Message<'_>,
    ) -> Result<Option<Ticket>> {
        self.publisher
            .publish(&mut self.cx, producer, |outbox, config| outbox.push(config, message))
    }

    /// As [`publish`](Self::publish), for messages that go in one MPUB and count as one send.
    pub fn publish_atomic(
        &mut self,
        producer: ProducerId,
        bodies: &mut Vec<Body<'_>>,
    ) -> Result<Option<Ticket>> {
        self.publisher
            .publish(&mut self.cx, producer, |outbox, config| outbox.push_atomic(config, bodies))
    }

    /// Refuses further sends. The request is answered once every earlier one has its outcome.
    pub fn close_producer(&mut self, producer: ProducerId) -> RequestId {
        let request = self.cx.output.next_request();
        self.publisher.close_producer(&mut self.cx, producer, Some(request));
        self.finish_if_drained();
        request
    }

    /// Adds a consumer. The request is answered once each of its nsqd has been tried.
    pub fn open_consumer(
        &mut self,
        now: Time,
        topic: &str,
        channel: &str,
        options: ConsumerOptions,
    ) -> Result<(ConsumerId, RequestId)> {
        self.check_running()?;
        options.validate(&self.cx.config)?;
        let (topic, channel) = (Name::new(topic)?, Name::new(channel)?);
        let (consumer, id, request) =
            Subscription::open(&mut self.cx, now, topic, channel, options);
        self.consumers.insert(id, consumer);
        Ok((id, request))
    }

    /// Notes that the application has turned to these deliveries, which makes room for more.
    pub fn note_taken(&mut self, consumer: ConsumerId, deliveries: &Result<Deliveries>) {
        self.with_consumer(consumer, |consumer, cx| consumer.flow.note_taken(cx, deliveries));
    }

    /// Settles a message. It is stale if it is settled already or its connection has ended.
    #[inline]
    pub fn settle(&mut self, receipt: Receipt, verdict: Verdict) -> Settlement {
        let consumer = self.consumers.get_mut(&receipt.consumer);
        consumer.map_or(Settlement::Stale, |it| it.flow.settle(&mut self.cx, receipt, verdict))
    }

    /// Leaves a message that an [`Event::Stale`] covers to be delivered afresh.
    pub fn discard(&mut self, now: Time, receipt: Receipt) {
        self.with_consumer(receipt.consumer, |consumer, cx| {
            consumer.flow.discard(cx, now, receipt)
        });
    }

    /// Restarts a message's timeout. It is stale when it would be for [`settle`](Self::settle).
    pub fn touch(&mut self, receipt: Receipt) -> Settlement {
        let consumer = self.consumers.get_mut(&receipt.consumer);
        consumer.map_or(Settlement::Stale, |it| it.flow.touch(&mut self.cx, receipt))
    }

    /// Changes a consumer's `max_in_flight`. Lowering it recalls no message.
    pub fn set_max_in_flight(&mut self, consumer: ConsumerId, max_in_flight: usize) {
        self.with_consumer(consumer, |consumer, cx| {
            consumer.flow.options.max_in_flight = max_in_flight;
            consumer.flow.rebalance(cx);
        });
    }

    /// Has a consumer use one more nsqd or nsqlookupd.
    pub fn add_source(&mut self, now: Time, consumer: ConsumerId, source: Source) {
        self.with_consumer(consumer, |consumer, cx| consumer.add_source(cx, now, source));
    }

    /// Has a consumer leave an nsqlookupd, or an nsqd once what it holds from there is settled.
    pub fn remove_source(&mut self, now: Time, consumer: ConsumerId, source: Source) {
        self.with_consumer(consumer, |consumer, cx| consumer.remove_source(cx, now, source));
    }

    /// A consumer's counters, until it has closed.
    pub fn consumer_statistics(&self, consumer: ConsumerId) -> Option<ConsumerStatistics> {
        self.consumers.get(&consumer).map(|consumer| consumer.flow.statistics())
    }

    /// Ends deliveries and requeues what is unsettled. The request is answered once each nsqd has
    /// run every finish and requeue, or with an error if that cannot be known.
    pub fn close_consumer(&mut self, now: Time, consumer: ConsumerId) -> RequestId {
        let request = self.cx.output.next_request();
        let close = |consumer: &mut Subscription, cx: &mut _| {
            consumer.close(cx, now, Some(request), None);
        };
        if self.with_consumer(consumer, close).is_none() {
            self.cx.reply(request, Ok(()));
        }
        self.finish_if_drained();
        request
    }

    /// Runs `step` on a consumer, and retires the consumer if that ended it.
    fn with_consumer<T>(
        &mut self,
        id: ConsumerId,
        step: impl FnOnce(&mut Subscription, &mut Context) -> T,
    ) -> Option<T> {
        let consumer = self.consumers.get_mut(&id)?;
        let result = step(consumer, &mut self.cx);
        if consumer.try_to_end(&mut self.cx) {
            self.consumers.remove(&id);
        }
        Some(result)
    }

    fn with_each_consumer(&mut self, step: impl Fn(&mut Subscription, &mut Context)) {
        for id in self.consumers.keys().copied().collect::<Vec<_>>() {
            self.with_consumer(id, &step);
        }
    }

    fn check_running(&self) -> Result<()> {
        match &self.life {
            Life::Running => Ok(()),
            Life::Finished(Some(cause)) => Err(cause.clone()),
            Life::Closing | Life::Finished(None) => Err(Error::closed("client")),
        }
    }

    /// Ends everything at once, for the reason `cause`.
    fn fail(&mut self, now: Time, cause: Error) {
        self.publisher.fail_all(&mut self.cx, &cause);
        self.with_each_consumer(|consumer, cx| {
            consumer.close(cx, now, None, Some(cause.clone()));
            consumer.give_up_closing(cx, &cause);
        });
        self.finish(Some(cause));
    }

    fn finish_if_drained(&mut self) {
        if matches!(self.life, Life::Closing)
            && self.publisher.is_drained()
            && self.consumers.is_empty()
        {
            self.publisher.fail_all(&mut self.cx, &Error::closed("client"));
            self.finish(None);
        }
    }

    fn finish(&mut self, cause: Option<Error>) {
        if !matches!(self.life, Life::Finished(_)) {
            self.cx.timers = Default::default();
            self.cx.announce(Subject::Connection, State::Closed(cause.clone()));
            self.life = Life::Finished(cause);
        }
    }
}
