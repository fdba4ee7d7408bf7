//! Request and reply over direct reply-to. A request's ticket is its correlation id.

use std::time::Duration;

use super::requests::Pending;
use super::{Answer, ClientMachine};
use crate::amqp::message::DIRECT_REPLY_TO;
use crate::amqp::{Batch, Message};
use crate::machine::{ProducerId, RequestId};
use crate::time::Time;
use crate::window::{Ticket, Tickets};
use crate::{Error, ErrorKind, Fate, Result};

impl ClientMachine {
    /// Sends a request through a [requester](crate::amqp::ProducerOptions::requester), to be
    /// answered with [`Answer::Reply`] within `timeout`, or by default the request timeout.
    ///
    /// It sets `reply_to` and `correlation_id`. Unless the message has an expiration, it expires
    /// with the wait for its reply.
    pub fn call(
        &mut self,
        now: Time,
        id: ProducerId,
        mut message: Message<'_>,
        timeout: Option<Duration>,
    ) -> Result<RequestId> {
        /// RabbitMQ refuses an expiration of more than ten years.
        const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);
        let timeout = timeout.unwrap_or(self.config.request_timeout);
        let producer = self.producers.get(&id).filter(|producer| producer.options.takes_replies);
        let producer = producer.ok_or_else(|| self.gone("requester"))?;
        let has_room = producer.calls.len() < producer.options.limits.max_messages;
        let ticket = producer.outbox.window.tickets().end;
        if message.properties.expiration.is_none() && timeout <= LONGEST {
            message = message.expiration(timeout);
        }
        let mut message = message.reply_to(DIRECT_REPLY_TO).correlation_id(ticket.0.to_string());
        if !has_room || self.publish(id, &mut message)?.is_none() {
            let message = "the requester is at its limits: too many requests are waiting already";
            return Err(Error::new(ErrorKind::Unavailable, message).with_fate(Fate::NotSent));
        }
        let request = self.expect_within(now, timeout, Pending::Reply(id, ticket));
        self.producers.entry(id).and_modify(|producer| _ = producer.calls.insert(ticket, request));
        Ok(request)
    }

    pub(super) fn on_replies(&mut self, now: Time, id: ProducerId, batch: Batch) {
        for (_, reply) in batch {
            self.statistics.delivered += 1;
            let correlation_id = reply.skim().ok().and_then(|p| p.correlation_id);
            let ticket = correlation_id.and_then(|id| id.as_str()?.parse().ok()).map(Ticket);
            let request = ticket.and_then(|t| self.producers.get_mut(&id)?.calls.remove(&t));
            self.answer(request, Ok(Answer::Reply(reply)));
        }
        self.continue_producer(now, id);
    }

    pub(super) fn answer_calls(&mut self, id: ProducerId, tickets: Tickets, error: &Error) {
        while let Some(calls) = self.producers.get_mut(&id).map(|producer| &mut producer.calls)
            && let Some((&ticket, &request)) = calls.range(tickets.clone()).next()
        {
            calls.remove(&ticket);
            self.answer(request, Err(error.clone()));
        }
    }

    /// Fails the calls that went out on a channel that has ended, and their reply address with it.
    pub(super) fn fail_calls_below(&mut self, id: ProducerId, end: Ticket, cause: &Error) {
        let Some(producer) = self.producers.get_mut(&id).filter(|p| p.options.takes_replies) else {
            return;
        };
        producer.outbox.abandon(end, cause, |_| {});
        self.answer_calls(id, Ticket(0)..end, &cause.clone().with_fate(Fate::Unknown));
    }

    /// Gives one call up. If its request has not gone out, it never will.
    pub(super) fn fail_call(&mut self, now: Time, id: ProducerId, ticket: Ticket, cause: &Error) {
        let Some(producer) = self.producers.get_mut(&id) else { return };
        let is_unsent = ticket >= producer.outbox.sent().end;
        let error = cause.clone().about(producer.options.target.name());
        let error = error.with_fate(if is_unsent { Fate::NotSent } else { Fate::Unknown });
        if is_unsent {
            let alone = ticket..Ticket(ticket.0 + 1);
            producer.outbox.window.settle(alone, &Err(error.clone()), |_| {});
        }
        self.answer_calls(id, ticket..Ticket(ticket.0 + 1), &error);
        self.continue_producer(now, id);
    }
}
