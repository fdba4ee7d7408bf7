//! Channels that receive: taking deliveries in, settling them, and carrying on after a loss.

use super::acks::Acks;
use super::channel::{Call, Lane, Owner, Step};
use super::link::Side;
use super::requests::Pending;
use super::subscription::Subscription;
use super::transaction::Transaction;
use super::{Answer, ClientMachine, Event, Generation, Receipt, Timer, Verdict};
use crate::amqp::wire::Method;
use crate::amqp::{Batch, BrokerError, ConsumerOptions};
use crate::buffer::Backlog;
use crate::machine::{ConsumerId, RequestId};
use crate::time::Time;
use crate::{Error, ErrorKind, Result, Settlement, State, Subject};

/// A channel on which deliveries are settled. Without a subscription it serves `get`.
#[derive(Debug)]
pub(super) struct Consumer {
    pub(super) lane: Lane,
    pub(super) generation: Generation,
    pub(super) acks: Acks,
    pub(super) subscription: Option<Subscription>,
    pub(super) transaction: Option<Transaction>,
    pub(super) unread: Backlog,
    pub(super) phase: Phase,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// Before its first channel, for which a request may wait.
    Opening(Option<RequestId>),
    Ready,
    /// Starting again on the channel that it has, to be rid of its backlog.
    Shedding,
    Recovering,
}

impl Consumer {
    pub(super) fn is_opening(&self) -> bool {
        matches!(self.phase, Phase::Opening(_))
    }

    fn is_at_work(&self) -> bool {
        matches!(self.phase, Phase::Ready | Phase::Shedding)
    }

    pub(super) fn subject(&self) -> Option<Subject> {
        self.subscription.as_ref().map(|s| Subject::Consumer(s.options.queue.clone()))
    }
}

impl ClientMachine {
    /// Starts to consume. Deliveries can come before the request is answered.
    pub fn open_consumer(
        &mut self,
        now: Time,
        mut options: ConsumerOptions,
    ) -> Result<(ConsumerId, RequestId)> {
        self.check_running()?;
        options.queue = self.record.first_name(&options.queue).to_owned();
        let is_stream = self.record.queue(&options.queue).is_some_and(|queue| queue.is_stream());
        options.validate(is_stream)?;
        let side = match (options.transactional, options.no_ack) {
            (true, _) => Side::Publishing,
            (_, true) => self.side_to_read(&options.queue, Side::NoAck),
            _ => self.side_to_read(&options.queue, Side::Main),
        };
        let transaction = options.transactional.then(Transaction::default);
        let subscription = Subscription::new(options, is_stream);
        let (id, lane) = self.add_consumer(side, Some(subscription), transaction)?;
        Ok((id, self.await_consumer(now, id, lane)))
    }

    /// The connection on which to read `queue`, which is `usual` unless the queue rules that out.
    pub(super) fn side_to_read(&self, queue: &str, usual: Side) -> Side {
        if self.record.is_exclusive(queue) { Side::Main } else { usual.unless_risky(queue) }
    }

    pub(super) fn add_consumer(
        &mut self,
        side: Side,
        subscription: Option<Subscription>,
        transaction: Option<Transaction>,
    ) -> Result<(ConsumerId, Lane)> {
        let id = self.output.next_consumer();
        let lane = self.add_channel(side, Owner::Consumer(id))?;
        let (generation, acks, phase) = (Generation(0), Acks::default(), Phase::Opening(None));
        let unread = Backlog::default();
        let consumer =
            Consumer { lane, generation, acks, subscription, transaction, unread, phase };
        self.consumers.insert(id, consumer);
        Ok((id, lane))
    }

    pub(super) fn await_consumer(&mut self, now: Time, id: ConsumerId, lane: Lane) -> RequestId {
        let request = self.expect(now, Pending::Open(lane));
        self.consumers.entry(id).and_modify(|c| c.phase = Phase::Opening(Some(request)));
        self.advance(now, lane);
        request
    }

    /// Acknowledges or refuses one delivery.
    #[inline]
    pub fn settle(&mut self, receipt: Receipt, verdict: Verdict) -> Settlement {
        let Receipt { consumer: id, generation, tag } = receipt;
        let Some(consumer) = self.consumers.get_mut(&id) else { return Settlement::Stale };
        if consumer.subscription.as_ref().is_some_and(|s| s.options.no_ack) {
            return Settlement::NotNeeded;
        }
        let is_held = generation == consumer.generation && consumer.acks.release(tag);
        let lane = consumer.lane;
        match (&mut consumer.transaction, verdict) {
            (Some(transaction), _) => return transaction.settle(is_held.then_some(tag), verdict),
            _ if !is_held => return Settlement::Stale,
            (None, Verdict::Ack) => {
                if consumer.acks.ack(tag) {
                    self.list_as_due(lane.side, Owner::Consumer(id));
                }
            }
            (None, _) => {
                if self.send(lane, &verdict.method(tag)).is_err() {
                    return Settlement::Stale;
                }
                self.flush(lane.side);
            }
        }
        Settlement::Accepted
    }

    /// Asks for no more deliveries. [`Event::ConsumerEnded`] follows the last of them, and all can
    /// be settled until the consumer is closed.
    pub fn cancel_consumer(&mut self, now: Time, id: ConsumerId) {
        let Some(consumer) = self.consumers.get_mut(&id) else { return };
        let Some(subscription) = consumer.subscription.as_mut().filter(|s| !s.is_cancelled) else {
            return;
        };
        subscription.is_cancelled = true;
        let (lane, cancel) = (consumer.lane, Step::Cancel(subscription.tag(id)));
        if !consumer.is_at_work() {
            return self.end_consumer(now, id, None);
        }
        self.forget_if_unused(id);
        self.enqueue(now, lane, Call::internal(cancel));
    }

    /// Has the broker deliver every unsettled message again, with `basic.recover`.
    pub fn redeliver(&mut self, now: Time, id: ConsumerId) -> Result<RequestId> {
        let consumer = self.consumers.get(&id).ok_or_else(|| self.gone("consumer"))?;
        let is_redelivered_to =
            consumer.subscription.as_ref().is_some_and(Subscription::can_redeliver);
        if !is_redelivered_to || consumer.transaction.is_some() {
            let message = "nothing is redelivered from a stream, without acks or in a transaction";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(self.make_call(now, consumer.lane, Step::Recover))
    }

    /// Sends the acknowledgements made so far and closes the consumer's channel. The broker takes
    /// back every delivery that is not settled.
    pub fn close_consumer(&mut self, now: Time, id: ConsumerId) -> RequestId {
        let Some(&Consumer { lane, .. }) = self.consumers.get(&id) else { return self.done() };
        let request = self.expect(now, Pending::Close(lane));
        self.channel(lane).closers.push(request);
        self.cancel_before_closing(now, id);
        self.end_consumer(now, id, None);
        request
    }

    /// RabbitMQ's channel gathers acks while a quorum queue is behind, and drops them if it is
    /// closed. A cancel waits for that queue, and so lets them through.
    fn cancel_before_closing(&mut self, now: Time, id: ConsumerId) {
        self.write_acks(id);
        if let Some(Consumer { lane, subscription: Some(it), phase: Phase::Ready, acks, .. }) =
            self.consumers.get(&id)
            && !it.is_cancelled
            && acks.has_had_deliveries()
        {
            self.enqueue(now, *lane, Call::internal(Step::Cancel(it.tag(id))));
        }
    }

    pub(super) fn write_acks(&mut self, id: ConsumerId) {
        let Some(Consumer { lane, acks, .. }) = self.consumers.get_mut(&id) else { return };
        if let Some(connection) = self.links[lane.side as usize].connection() {
            // If the channel is closing, the broker takes the messages back anyway.
            acks.drain(|ack| _ = connection.send(lane.number, ack));
        }
    }

    pub(super) fn consumer_setup(&mut self, now: Time, id: ConsumerId) -> Vec<Method<'static>> {
        let Some(consumer) = self.consumers.get_mut(&id) else { return Vec::new() };
        let select = consumer.transaction.is_some().then_some(Method::TxSelect);
        let subscribe = consumer.subscription.as_mut().map(|s| s.setup(now, id, &self.record));
        select.into_iter().chain(subscribe.into_iter().flatten()).collect()
    }

    pub(super) fn on_consumer_ready(&mut self, now: Time, id: ConsumerId) {
        let Some(consumer) = self.consumers.get_mut(&id) else { return };
        let (lane, subject) = (consumer.lane, consumer.subject());
        if consumer.subscription.as_mut().is_some_and(|it| !it.accept_start(now)) {
            let message = "the broker was slow, so the consumer may have resumed too late";
            return self.restart_channel(now, lane, Error::new(ErrorKind::Timeout, message));
        }
        if let Phase::Opening(request) = std::mem::replace(&mut consumer.phase, Phase::Ready) {
            self.answer(request, Ok(Answer::Done));
        }
        if let Some(subject) = subject {
            self.announce(subject, State::Connected(self.endpoint(lane.side)));
        }
        self.channel(lane).failures = 0;
        self.note_framing(id);
    }

    pub(super) fn on_deliveries(&mut self, now: Time, id: ConsumerId, mut batch: Batch) {
        let Some(consumer) = self.consumers.get_mut(&id) else { return };
        if self.channels[&consumer.lane].is_giving_back() {
            // They were sent before the broker read `basic.recover`, which takes them back too.
            self.links[consumer.lane.side as usize].congestion.discarded_at = Some(now);
            return;
        }
        let (side, generation) = (consumer.lane.side, consumer.generation);
        let subscription = consumer.subscription.as_mut();
        let Some(subscription) =
            subscription.filter(|s| s.options.no_ack || consumer.acks.hold(batch.tags()))
        else {
            let message = "the broker sent a delivery that was not asked for, or repeated its tag";
            return self.lose_link(now, side, Error::new(ErrorKind::Protocol, message));
        };
        let repeated = match subscription.take_overlap(&mut batch) {
            Ok(repeated) => repeated,
            Err(error) => return self.end_consumer(now, id, Some(error)),
        };
        let tags = batch.tags();
        if !tags.is_empty() {
            subscription.note_delivered(&batch);
            self.statistics.delivered += tags.end - tags.start;
            self.hand_over(now, id, batch);
        }
        if let Some(tag) = repeated {
            self.settle(Receipt { consumer: id, generation, tag }, Verdict::Ack);
        }
    }

    fn hand_over(&mut self, now: Time, id: ConsumerId, mut batch: Batch) {
        let Some(consumer) = self.consumers.get_mut(&id) else { return };
        let (side, generation) = (consumer.lane.side, consumer.generation);
        let was_overfull = consumer.is_overfull();
        consumer.unread.push(batch.frames_mut(), self.links[side as usize].received_bytes);
        let is_overfull = consumer.is_overfull();
        self.output.emit(Event::Delivered { consumer: id, generation, batch });
        if is_overfull && !was_overfull {
            self.note_overfull(side, true);
        }
        if is_overfull {
            self.pace_reads(now, side);
        }
    }

    pub(super) fn on_cancelled(&mut self, lane: Lane) {
        if let Owner::Consumer(id) = self.owner(lane) {
            self.end_subscription(id, None);
        }
    }

    pub(super) fn on_consumer_down(&mut self, now: Time, id: ConsumerId, cause: Error) {
        self.revoke(id);
        self.break_transaction(now, id, &cause);
        let is_patient = self.is_patient(now);
        let Some(consumer) = self.consumers.get_mut(&id) else { return };
        let (subject, was_at_work) = (consumer.subject(), consumer.is_at_work());
        let Some(subscription) = &mut consumer.subscription else {
            if consumer.is_opening() && !cause.is_retryable() {
                self.end_consumer(now, id, Some(cause));
            }
            return;
        };
        let queue = subscription.options.queue.clone();
        let (code, cause) = (BrokerError::code_of(&cause), cause.about(&queue));
        let is_recorded = self.record.queue(&queue).is_some_and(|queue| queue.recover);
        let may_go_on = match (&consumer.phase, code) {
            _ if subscription.is_cancelled => return self.end_consumer(now, id, None),
            (Phase::Opening(_), _) => cause.kind() == ErrorKind::ConnectionLost,
            _ if !self.config.recovery || cause.kind() == ErrorKind::TooLarge => false,
            _ if was_at_work => true,
            _ if cause.is_retryable() => true,
            // A transient queue goes only when its node is found dead or is back, however late.
            (_, Some(BrokerError::NOT_FOUND)) => is_recorded && subscription.was_cut_off,
            // What follows can be the doing of a connection that the broker takes to be alive.
            (_, Some(BrokerError::ACCESS_REFUSED | BrokerError::RESOURCE_LOCKED)) => is_patient,
            (_, Some(BrokerError::INTERNAL_ERROR)) => is_patient,
            (_, Some(BrokerError::PRECONDITION_FAILED)) => subscription.stop_guessing_offset(),
            _ => false,
        };
        let is_missing = cause.kind() == ErrorKind::NotFound;
        // An auto-delete queue goes with the channel. Only the broker's cancel tells of a deletion.
        let is_cut_off = cause.kind() == ErrorKind::ConnectionLost || was_at_work && code.is_some();
        subscription.was_cut_off |= is_cut_off;
        if !may_go_on {
            let is_deleted = is_missing && !consumer.is_opening();
            if is_deleted {
                self.record.forget_queue(&queue);
            }
            let cause = if is_deleted { cause.context("the queue was deleted") } else { cause };
            return self.end_consumer(now, id, Some(cause));
        }
        if was_at_work {
            consumer.phase = Phase::Recovering;
            self.statistics.recoveries += u64::from(cause.kind() != ErrorKind::ConnectionLost);
            subject.into_iter().for_each(|s| self.announce(s, State::Recovering(cause.clone())));
        }
        if is_cut_off {
            self.be_patient(now);
        } else if is_missing {
            self.replay_again(now);
        }
    }

    /// Makes every delivery so far stale.
    pub(super) fn revoke(&mut self, id: ConsumerId) {
        let Some(consumer) = self.consumers.get_mut(&id) else { return };
        (consumer.generation.0, consumer.acks) = (consumer.generation.0 + 1, Acks::default());
        if consumer.subscription.as_ref().is_some_and(Subscription::is_redelivered_to) {
            self.output.emit(Event::Revoked(id, consumer.generation));
        }
    }

    /// The broker deletes an auto-delete queue with its last consumer, so it is not to be restored.
    fn forget_if_unused(&mut self, id: ConsumerId) {
        let queue_of = |c: &Consumer| Some(c.subscription.as_ref()?.options.queue.clone());
        let Some(queue) = self.consumers.get(&id).and_then(queue_of) else { return };
        if self.record.queue(&queue).is_some_and(|queue| queue.auto_delete) {
            let others = self.consumers.iter().filter(|(other, _)| **other != id);
            let mut others = others.filter_map(|(_, consumer)| consumer.subscription.as_ref());
            if !others.any(|other| !other.is_cancelled && other.options.queue == queue) {
                self.record.forget_queue(&queue);
            }
        }
    }

    fn end_subscription(&mut self, id: ConsumerId, cause: Option<Error>) {
        let Some(consumer) = self.consumers.get_mut(&id) else { return };
        let subject = consumer.subject().filter(|_| !consumer.is_opening());
        let subscription = consumer.subscription.as_mut();
        if subscription.is_some_and(|s| !std::mem::replace(&mut s.has_ended, true)) {
            self.output.emit(Event::ConsumerEnded(id, cause.clone()));
            subject.into_iter().for_each(|s| self.announce(s, State::Closed(cause.clone())));
        }
    }

    pub(super) fn end_consumer(&mut self, now: Time, id: ConsumerId, cause: Option<Error>) {
        let Some(consumer) = self.consumers.get(&id) else { return };
        let is_subscribed = consumer.subscription.as_ref().is_some_and(|s| !s.is_cancelled);
        if is_subscribed && !consumer.is_opening() {
            self.forget_if_unused(id);
        }
        self.write_acks(id);
        self.revoke(id);
        self.end_subscription(id, cause.clone());
        self.release(id, usize::MAX);
        let Some(Consumer { lane, phase, .. }) = self.consumers.remove(&id) else { return };
        self.getters.retain(|_, getter| *getter != id);
        self.timers.set(Timer::IdleGetter(id), None);
        let error = cause.unwrap_or_else(|| Error::closed("consumer"));
        if let Phase::Opening(request) = phase {
            self.answer(request, Err(error.clone()));
        }
        self.retire(now, lane, &error);
    }
}
