//! One consumer from its start to its end.

use std::collections::BTreeSet;
use std::mem;

use super::context::{Chore, Context, Timer};
use super::feed::Feed;
use super::flow::Flow;
use super::nodes::{Loss, Nodes};
use super::{Event, Source};
use crate::machine::{ConnId, ConsumerId, RequestId};
use crate::nsq::wire::{Command, Envelope, MessageId, Name};
use crate::nsq::{ConnectionEvent, ConsumerOptions};
use crate::time::Time;
use crate::{Endpoint, Error, ErrorKind, Result, State, Subject};

#[derive(Debug)]
pub(super) struct Subscription {
    id: ConsumerId,
    topic: Name,
    channel: Name,
    pub(super) flow: Flow,
    nodes: Nodes,
    phase: Phase,
}

#[derive(Debug)]
enum Phase {
    /// Until each nsqd has been tried, since a channel gets no message from before it was made.
    Opening {
        request: RequestId,
        failure: Option<Error>,
        has_listing: bool,
    },
    Open {
        /// The nsqlookupd whose failure has been announced, and that have not answered since.
        failing: BTreeSet<Endpoint>,
    },
    Closing {
        requests: Vec<RequestId>,
        failure: Option<Error>,
    },
}

impl Subscription {
    pub(super) fn open(
        cx: &mut Context,
        now: Time,
        topic: Name,
        channel: Name,
        mut options: ConsumerOptions,
    ) -> (Self, ConsumerId, RequestId) {
        let (id, request) = (cx.output.next_consumer(), cx.output.next_request());
        let (identify, excluded) = (options.identify(&cx.config), mem::take(&mut options.excluded));
        let nodes = Nodes::start(cx, now, id, topic.clone(), identify, excluded);
        let phase = Phase::Opening { request, failure: None, has_listing: false };
        let mut this = Self { id, topic, channel, flow: Flow::new(id, options), nodes, phase };
        this.try_to_open(cx, now);
        (this, id, request)
    }

    pub(super) fn add_source(&mut self, cx: &mut Context, now: Time, source: Source) {
        match source {
            _ if matches!(self.phase, Phase::Closing { .. }) => {}
            Source::Nsqd(nsqd) => self.nodes.add_nsqd(cx, now, nsqd),
            Source::Lookupd(lookupd) => self.nodes.add_lookupd(cx, now, lookupd),
        }
    }

    pub(super) fn remove_source(&mut self, cx: &mut Context, now: Time, source: Source) {
        match source {
            Source::Nsqd(nsqd) => {
                self.nodes.remove_nsqd(nsqd).into_iter().for_each(|c| self.flow.leave(cx, now, c));
                self.flow.rebalance(cx);
            }
            Source::Lookupd(lookupd) => self.nodes.remove_lookupd(cx, &lookupd),
        }
        self.try_to_open(cx, now);
    }

    /// Starts the orderly end, because the application asks or for the reason `cause`.
    pub(super) fn close(
        &mut self,
        cx: &mut Context,
        now: Time,
        request: Option<RequestId>,
        cause: Option<Error>,
    ) {
        if let Phase::Closing { requests, .. } = &mut self.phase {
            return requests.extend(request);
        }
        let cause = cause.map(|cause| cause.about(self.topic.as_str()));
        let closing = Phase::Closing { requests: request.into_iter().collect(), failure: None };
        match mem::replace(&mut self.phase, closing) {
            Phase::Opening { request, .. } => {
                cx.reply(request, Err(cause.clone().unwrap_or_else(|| Error::closed("consumer"))));
            }
            _ => self.announce(cx, State::Closed(cause.clone())),
        }
        cx.output.emit(Event::ConsumerEnded(self.id, cause));
        self.nodes.clear(cx).into_iter().for_each(|conn| self.flow.leave(cx, now, conn));
        self.flow.drain_all(cx, now);
        let deadline = now + cx.config.request_timeout;
        cx.timers.set(Timer::Consumer(self.id, Chore::GiveUpClosing), deadline);
    }

    /// Drops the connections that are still draining.
    pub(super) fn give_up_closing(&mut self, cx: &mut Context, cause: &Error) {
        while let Some(conn) = self.flow.any_draining() {
            cx.hang_up(conn);
            self.on_drain_failed(cx, conn, cause.clone());
        }
    }

    /// If the close is complete, answers those who wait for it and says so.
    pub(super) fn try_to_end(&mut self, cx: &mut Context) -> bool {
        use Chore::{Backoff, GiveUpClosing, Poll, Redial, Resume, Turn};
        let Phase::Closing { requests, failure } = &mut self.phase else { return false };
        if self.flow.any_draining().is_some() {
            return false;
        }
        let result = failure.take().map_or(Ok(()), Err);
        requests.drain(..).for_each(|request| cx.reply(request, result.clone()));
        for chore in [Redial, Poll, Turn, Backoff, Resume, GiveUpClosing] {
            cx.timers.set(Timer::Consumer(self.id, chore), None);
        }
        true
    }

    pub(super) fn on_timer(&mut self, cx: &mut Context, now: Time, chore: Chore) {
        match chore {
            Chore::Redial => self.nodes.redial(cx, now),
            Chore::Poll => self.nodes.poll(cx, now),
            Chore::Turn => self.flow.on_turn_timer(cx, now),
            Chore::Backoff => self.flow.on_backoff_timer(cx, now),
            Chore::Resume => self.flow.resume(cx, now),
            Chore::Touch(conn) => self.flow.auto_touch(cx, now, conn),
            Chore::Flush(conn) => self.flow.stop_gathering(cx, conn),
            Chore::Drain(conn) => {
                if self.flow.draining(conn).is_some_and(|feed| feed.on_drain_timer(cx, now)) {
                    cx.hang_up(conn);
                    self.flow.remove(cx, conn);
                }
            }
            Chore::GiveUpClosing => self.give_up_closing(cx, &cx.no_answer()),
        }
    }

    /// Fails if the connection is to be given up.
    pub(super) fn on_event<T>(
        &mut self,
        cx: &mut Context,
        now: Time,
        conn: ConnId,
        event: ConnectionEvent<T>,
    ) -> Result<()> {
        match event {
            ConnectionEvent::Messages(messages) => self.flow.on_messages(cx, now, conn, messages),
            ConnectionEvent::Oversized(envelope, bytes) => {
                let size = Envelope::HEAD_BYTES - 4 + bytes;
                let error = Error::too_large(size, "max_frame_bytes", cx.config.max_frame_bytes)
                    .context(format_args!("message {}", envelope.id))
                    .with_kind(ErrorKind::BadMessage)
                    .about(self.topic.as_str());
                self.flow.on_oversized(cx, conn, envelope, error.at(&cx.nsqd(conn)));
            }
            ConnectionEvent::Opened(negotiated) => {
                self.nodes.on_ready(conn, negotiated);
                let (topic, channel) = (self.topic.clone(), self.channel.clone());
                cx.request(conn, &Command::Sub { topic, channel });
            }
            ConnectionEvent::Late(error) if error.message_id() != Some(MessageId::UNUSED) => {
                self.flow.note_late();
                cx.output.emit(Event::Late(self.id, error));
            }
            ConnectionEvent::Reply(_) | ConnectionEvent::Late(_) => {
                match self.flow.draining(conn) {
                    Some(feed) => feed.await_quiet(cx, now),
                    None => self.on_subscribed(cx, now, conn),
                }
            }
            ConnectionEvent::Overdue => return Err(cx.no_answer()),
            ConnectionEvent::Upgrade(_) => {}
        }
        Ok(())
    }

    pub(super) fn on_listed(
        &mut self,
        cx: &mut Context,
        now: Time,
        lookupd: Endpoint,
        listed: Result<Vec<Endpoint>>,
    ) {
        match (&mut self.phase, &listed) {
            (Phase::Opening { has_listing, .. }, Ok(_)) => *has_listing = true,
            (Phase::Opening { failure, .. }, Err(error)) => note_failure(failure, error.clone()),
            (Phase::Open { failing }, Ok(_)) => _ = failing.remove(&lookupd),
            (Phase::Open { failing }, Err(error)) => {
                // An outage matters only with no nsqd at hand. A refusal hides new ones for good.
                if (self.nodes.is_empty() || !error.is_retryable()) && failing.insert(lookupd) {
                    self.announce(cx, State::Recovering(error.clone().about(self.topic.as_str())));
                }
            }
            (Phase::Closing { .. }, _) => {}
        }
        self.nodes.on_listed(cx, now, listed.unwrap_or_default());
        self.try_to_open(cx, now);
    }

    pub(super) fn on_lost(&mut self, cx: &mut Context, now: Time, conn: ConnId, cause: Error) {
        if self.flow.draining(conn).is_some() {
            return self.on_drain_failed(cx, conn, cause);
        }
        self.flow.remove(cx, conn);
        let Some(loss) = self.nodes.on_lost(cx, now, conn, &cause) else { return };
        let must_end =
            self.nodes.have_all_refused() || (loss == Loss::Subscription && !cx.config.recovery);
        match &mut self.phase {
            _ if must_end => self.close(cx, now, None, Some(cause)),
            Phase::Opening { failure, .. } => note_failure(failure, cause),
            _ if loss != Loss::Retry => self.announce(cx, State::Recovering(cause)),
            _ => {}
        }
        self.try_to_open(cx, now);
    }

    fn on_subscribed(&mut self, cx: &mut Context, now: Time, conn: ConnId) {
        let Some(negotiated) = self.nodes.on_subscribed(now, conn) else { return };
        let nsqd = cx.nsqd(conn);
        self.flow.add(cx, Feed::new(self.id, conn, nsqd.clone(), &negotiated));
        self.announce(cx, State::Connected(nsqd));
        self.try_to_open(cx, now);
    }

    fn on_drain_failed(&mut self, cx: &mut Context, conn: ConnId, cause: Error) {
        let feed = self.flow.remove(cx, conn);
        if let (Phase::Closing { failure, .. }, Some(feed)) = (&mut self.phase, feed) {
            let cause = cause.context("the last messages may be delivered again");
            note_failure(failure, cause.at(&feed.nsqd).about(self.topic.as_str()));
        }
    }

    fn try_to_open(&mut self, cx: &mut Context, now: Time) {
        let Phase::Opening { request, failure, has_listing } = &mut self.phase else { return };
        if self.nodes.is_trying(cx) {
            return;
        }
        // Before its first message a topic is on no nsqd, which is no failure.
        let is_working =
            self.flow.statistics().connections > 0 || (*has_listing && self.nodes.is_empty());
        match (failure.take(), *request) {
            (Some(failure), _) if !is_working => self.close(cx, now, None, Some(failure)),
            (failure, request) => {
                self.phase = Phase::Open { failing: BTreeSet::new() };
                cx.reply(request, Ok(()));
                failure.into_iter().for_each(|cause| self.announce(cx, State::Recovering(cause)));
            }
        }
    }

    fn announce(&self, cx: &mut Context, state: State) {
        cx.announce(Subject::Consumer(self.topic.to_string()), state);
    }
}

/// Keeps the first failure, unless a later one is a refusal, which tells more than an outage.
fn note_failure(kept: &mut Option<Error>, failure: Error) {
    if kept.as_ref().is_none_or(|kept| kept.is_retryable() && !failure.is_retryable()) {
        *kept = Some(failure);
    }
}
