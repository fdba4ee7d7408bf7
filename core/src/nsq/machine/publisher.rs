//! All producers of a client, on the one connection that they share.

use std::collections::BTreeMap;

use super::Event;
use super::context::{Batch, Context, Timer, is_final};
use super::outbox::{Outbox, Phase};
use super::uplink::{FailedRound, Uplink};
use crate::machine::{ConnId, ProducerId, RequestId};
use crate::nsq::wire::{ErrorCode, Name, PublishHead};
use crate::nsq::{Config, Connection};
use crate::time::Time;
use crate::window::Ticket;
use crate::{Endpoint, Error, ErrorKind, Result, SendLimits, State, Statistics, Subject};

/// Larger batches save nsqd nothing, and make their first message wait for their last.
const BATCH_BYTES: usize = 128 << 10;
/// After this many request timeouts without a reply, even the only nsqd is dialled afresh.
const MAX_OVERDUE: u32 = 6;

#[derive(Debug)]
pub(super) struct Publisher {
    uplink: Uplink,
    outboxes: BTreeMap<ProducerId, Outbox>,
    /// The producers to write at the next transmit.
    listed: Vec<ProducerId>,
    /// The requests that wait for the end of this round of attempts.
    waiting: Vec<RequestId>,
    /// Why nothing can be sent now, once that has been announced.
    obstacle: Option<Error>,
    overdue: u32,
    batch_bytes: usize,
    /// Whether the client's first contact, with nsqd or nsqlookupd, is over.
    has_started: bool,
}

/// What a lost connection means for the sends that it had not answered.
enum Blame {
    /// Nothing is known: they may have been taken.
    Unknown,
    /// nsqd refused this command, and ran none after it.
    Command(Batch),
    /// nsqd refuses all that this producer sends.
    Producer(ProducerId),
}

impl Publisher {
    pub(super) fn start(cx: &mut Context, now: Time) -> Self {
        let mut uplink = Uplink::default();
        uplink.start_round(cx, now);
        Self {
            uplink,
            outboxes: BTreeMap::new(),
            listed: Vec::new(),
            waiting: Vec::new(),
            obstacle: None,
            overdue: 0,
            batch_bytes: BATCH_BYTES.min(cx.config.sizes.max_body_bytes.saturating_sub(4)),
            has_started: false,
        }
    }

    pub(super) fn open(
        &mut self,
        cx: &mut Context,
        now: Time,
        topic: Name,
        limits: SendLimits,
    ) -> (ProducerId, RequestId) {
        let (id, request) = (cx.output.next_producer(), cx.output.next_request());
        let outbox = Outbox::new(id, topic, limits);
        if let Some(conn) = self.uplink.conn().filter(|_| self.obstacle.is_none()) {
            outbox.announce(cx, State::Connected(cx.nsqd(conn)));
        }
        self.outboxes.insert(id, outbox);
        if self.uplink.is_idle() {
            self.uplink.start_round(cx, now);
            self.waiting.push(request);
        } else if self.has_started && self.waiting.is_empty() {
            cx.reply(request, Ok(()));
        } else {
            self.waiting.push(request);
        }
        (id, request)
    }

    /// Lets `push` add to a producer's outbox, and sees to it that what it added goes out.
    #[inline]
    pub(super) fn publish(
        &mut self,
        cx: &mut Context,
        id: ProducerId,
        push: impl FnOnce(&mut Outbox, &Config) -> Result<Option<Ticket>>,
    ) -> Result<Option<Ticket>> {
        let outbox = self.outboxes.get_mut(&id).ok_or_else(|| Error::closed("producer"))?;
        let ticket = push(outbox, &cx.config)?;
        if outbox.window.start_clock() {
            cx.timers.set(Timer::Sweep(id), Time::ZERO);
        }
        if !outbox.is_listed {
            self.review(cx, id);
        }
        Ok(ticket)
    }

    pub(super) fn write(&mut self, connection: &mut Connection<Option<Batch>>) {
        if self.uplink.conn().is_none() {
            return;
        }
        for id in self.listed.drain(..) {
            if let Some(outbox) = self.outboxes.get_mut(&id) {
                outbox.is_listed = false;
                outbox.write(self.batch_bytes, connection);
            }
        }
    }

    pub(super) fn close_producer(
        &mut self,
        cx: &mut Context,
        id: ProducerId,
        request: Option<RequestId>,
    ) {
        let Some(outbox) = self.outboxes.get_mut(&id) else {
            return request.into_iter().for_each(|request| cx.reply(request, Ok(())));
        };
        outbox.announce(cx, State::Closed(None));
        match &mut outbox.phase {
            Phase::Closing(requests) => requests.extend(request),
            phase => *phase = Phase::Closing(request.into_iter().collect()),
        }
        self.review(cx, id);
    }

    pub(super) fn close_all(&mut self, cx: &mut Context) {
        self.ids().into_iter().for_each(|id| self.close_producer(cx, id, None));
    }

    pub(super) fn is_drained(&self) -> bool {
        self.outboxes.is_empty()
    }

    /// Fails every producer and request, and disconnects. A new producer starts afresh.
    pub(super) fn fail_all(&mut self, cx: &mut Context, cause: &Error) {
        self.answer_waiting(cx, Err(cause.clone()));
        self.ids().into_iter().for_each(|id| self.fail_producer(cx, id, cause));
        self.uplink.stop(cx);
    }

    pub(super) fn add_to(&self, total: &mut Statistics) {
        self.outboxes.values().for_each(|outbox| outbox.window.add_to(total));
    }

    pub(super) fn redial(&mut self, cx: &mut Context, now: Time) {
        self.uplink.start_round(cx, now);
    }

    pub(super) fn sweep(&mut self, cx: &mut Context, now: Time, id: ProducerId) {
        if let Some(outbox) = self.outboxes.get_mut(&id) {
            outbox.sweep(cx, now, |what| {
                let error = Error::timeout(what, self.obstacle.as_ref());
                self.uplink.nsqd().into_iter().fold(error, Error::at)
            });
            self.review(cx, id);
        }
    }

    pub(super) fn on_ready(&mut self, cx: &mut Context, now: Time, conn: ConnId) {
        let is_news =
            self.obstacle.take().is_some() || !self.waiting.is_empty() || !self.has_started;
        self.overdue = 0;
        self.uplink.on_ready(now, conn);
        self.answer_waiting(cx, Ok(()));
        if is_news {
            self.announce(cx, State::Connected(cx.nsqd(conn)));
        }
        cx.output.transmit(conn);
    }

    pub(super) fn on_confirm(&mut self, cx: &mut Context, conn: ConnId, batch: Batch) {
        self.uplink.note_confirm();
        self.overdue = 0;
        if self.obstacle.take().is_some() {
            self.announce(cx, State::Connected(cx.nsqd(conn)));
        }
        if let Some(outbox) = self.outboxes.get_mut(&batch.producer) {
            outbox.confirm(cx, batch.tickets);
            self.review(cx, batch.producer);
        }
    }

    /// Fails if the connection is to be given up.
    pub(super) fn on_overdue(&mut self, cx: &mut Context) -> Result<()> {
        self.overdue += 1;
        let waited = cx.config.request_timeout.saturating_mul(self.overdue);
        let why = format!("nsqd has answered no publish for {waited:?}");
        let error = Error::new(ErrorKind::Timeout, &why);
        if self.overdue >= MAX_OVERDUE || (cx.config.recovery && self.uplink.has_alternative()) {
            return Err(error);
        }
        if self.obstacle.replace(error).is_none() {
            self.announce(cx, State::Blocked(why));
        }
        Ok(())
    }

    /// Fails if the whole client does.
    pub(super) fn on_listed(
        &mut self,
        cx: &mut Context,
        now: Time,
        listed: Result<Vec<Endpoint>>,
    ) -> Result<()> {
        if listed.is_ok() {
            self.end_first_contact(cx, Ok(()));
        }
        if self.outboxes.is_empty() && self.has_started {
            self.answer_waiting(cx, Ok(()));
            self.uplink.stop(cx);
            return Ok(());
        }
        let failed = self.uplink.on_listed(cx, now, listed);
        self.on_failed_round(cx, failed)
    }

    /// Fails if the whole client does. `oldest` is the first command that had no reply.
    pub(super) fn on_lost(
        &mut self,
        cx: &mut Context,
        now: Time,
        cause: Error,
        oldest: Option<Batch>,
    ) -> Result<()> {
        // A discovered nsqd that no producer needs is not dialled again, so nothing is recovering.
        if self.has_started && self.outboxes.is_empty() && cx.config.nsqd.is_empty() {
            self.answer_waiting(cx, Err(cause));
            self.uplink.stop(cx);
            return Ok(());
        }
        let (was_up, blame) = (self.uplink.conn().is_some(), Blame::of(&cause, oldest));
        let is_refusal = !matches!(blame, Blame::Unknown);
        match blame {
            Blame::Unknown if was_up && !cx.config.recovery => return Err(cause),
            Blame::Unknown => {}
            Blame::Command(batch) => self.on_refused(cx, batch, &cause),
            Blame::Producer(id) => {
                if let Some(outbox) = self.outboxes.get_mut(&id) {
                    outbox.reject(cx, outbox.window.next_to_send(), &cause);
                }
                self.fail_producer(cx, id, &cause);
            }
        }
        let failed = if is_refusal {
            self.uplink.dial(cx, now);
            None
        } else {
            self.uplink.on_lost(cx, now, cause.clone())
        };
        if was_up {
            self.outboxes.values_mut().for_each(|outbox| outbox.rewind(!is_refusal));
            self.ids().into_iter().for_each(|id| self.review(cx, id));
            self.announce(cx, State::Recovering(cause.clone()));
        }
        self.obstacle = Some(cause);
        self.on_failed_round(cx, failed)
    }

    fn on_refused(&mut self, cx: &mut Context, batch: Batch, cause: &Error) {
        let Some(outbox) = self.outboxes.get_mut(&batch.producer) else { return };
        let Batch { tickets, head, .. } = batch;
        match (tickets.end.0 - tickets.start.0, ErrorCode::of(cause), head) {
            (1, ..) => outbox.reject(cx, tickets.end, cause),
            (_, Some(ErrorCode::BadBody), PublishHead::Multiple { bytes, .. }) => {
                self.batch_bytes = bytes / 2;
            }
            _ => outbox.isolate(tickets.end),
        }
    }

    fn on_failed_round(&mut self, cx: &mut Context, failed: Option<FailedRound>) -> Result<()> {
        let Some(FailedRound { cause, is_hopeless }) = failed else { return Ok(()) };
        if !self.has_started {
            return Err(cause);
        }
        if is_hopeless || !self.waiting.is_empty() {
            self.fail_all(cx, &cause);
        }
        self.obstacle = Some(cause);
        Ok(())
    }

    fn fail_producer(&mut self, cx: &mut Context, id: ProducerId, cause: &Error) {
        let Some(outbox) = self.outboxes.get_mut(&id) else { return };
        outbox.announce(cx, State::Closed(Some(cause.clone())));
        outbox.fail(cx, cause);
        self.review(cx, id);
    }

    /// Lists a producer that has a batch to write, and retires one that has closed and drained.
    fn review(&mut self, cx: &mut Context, id: ProducerId) {
        let Some(outbox) = self.outboxes.get_mut(&id) else { return };
        if !outbox.is_listed && outbox.window.is_batch_due() {
            outbox.is_listed = true;
            self.listed.push(id);
            self.uplink.conn().into_iter().for_each(|conn| cx.output.transmit(conn));
        }
        if let Phase::Closing(requests) = &mut outbox.phase
            && outbox.window.is_empty()
        {
            requests.drain(..).for_each(|request| cx.reply(request, Ok(())));
            outbox.window.add_to(&mut cx.totals);
            cx.timers.set(Timer::Sweep(id), None);
            self.outboxes.remove(&id);
            self.listed.retain(|&listed| listed != id);
        }
    }

    fn answer_waiting(&mut self, cx: &mut Context, result: Result<()>) {
        self.end_first_contact(cx, result.clone());
        self.waiting.drain(..).for_each(|request| cx.reply(request, result.clone()));
    }

    fn end_first_contact(&mut self, cx: &mut Context, result: Result<()>) {
        if !std::mem::replace(&mut self.has_started, true) {
            cx.output.emit(Event::Connected(result));
        }
    }

    /// Tells of the connection, and so of every producer.
    fn announce(&self, cx: &mut Context, state: State) {
        cx.announce(Subject::Connection, state.clone());
        self.outboxes.values().for_each(|outbox| outbox.announce(cx, state.clone()));
    }

    fn ids(&self) -> Vec<ProducerId> {
        self.outboxes.keys().copied().collect()
    }
}

impl Blame {
    fn of(cause: &Error, oldest: Option<Batch>) -> Self {
        let (Some(batch), Some(_)) = (oldest, ErrorCode::of(cause)) else {
            return Self::Unknown;
        };
        match cause.kind() {
            ErrorKind::Rejected | ErrorKind::TooLarge => Self::Command(batch),
            _ if is_final(cause) => Self::Producer(batch.producer),
            _ => Self::Unknown,
        }
    }
}
