//! One producer's messages on one channel: their confirm numbers, returns, and who is to blame.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};

use crate::amqp::wire::{ContentHeader, Frame, FrameKind, Method, MethodId, Properties};
use crate::amqp::{BrokerError, Received};
use crate::buffer::WriteQueue;
use crate::window::{Settled, Ticket, Tickets, Window};
use crate::{Error, ErrorKind, Fate, SendLimits};

/// How the headers begin that the broker may remove or overwrite before it returns a message.
const CHANGED_HEADERS: [&[u8]; 3] = [b"x-", b"BCC", b"timestamp_in_ms"];

#[derive(Debug)]
pub(super) struct Outbox {
    pub(super) window: Window,
    /// Runs of tickets that went out on this channel, each with the number of its first.
    runs: VecDeque<(u64, Tickets)>,
    last_number: u64,
    /// Returned messages that wait for their ack, each with the first ticket sent after it came.
    returns: VecDeque<(Received, Ticket)>,
    /// One of the messages below this ticket closed a channel, so they go one at a time.
    suspects_end: Ticket,
    /// The most messages in flight. It starts again from one after a closed channel, so that a run
    /// of bad messages does not have the whole window sent again for each.
    allowance: u64,
    /// The messages below this ticket went out on an earlier channel too.
    resent_end: Ticket,
    /// A message on this channel has timed out, and the broker may yet object to it.
    has_strays: bool,
}

impl Outbox {
    pub(super) fn new(limits: SendLimits) -> Self {
        Self {
            window: Window::new(limits),
            runs: VecDeque::new(),
            last_number: 0,
            returns: VecDeque::new(),
            suspects_end: Ticket(0),
            allowance: u64::MAX,
            resent_end: Ticket(0),
            has_strays: false,
        }
    }

    #[inline]
    pub(super) fn is_batch_due(&self) -> bool {
        self.window.is_batch_due() && self.room_in_flight() > 0
    }

    #[inline]
    fn room_in_flight(&self) -> u64 {
        let front = self.window.tickets().start;
        let allowance = if front < self.suspects_end { 1 } else { self.allowance };
        allowance.saturating_sub(self.window.next_to_send().0 - front.0)
    }

    /// Those that went out on this channel, from the oldest without an outcome.
    pub(super) fn sent(&self) -> Tickets {
        self.window.tickets().start..self.window.next_to_send()
    }

    /// How many messages the broker could be objecting to, counted up to two.
    pub(super) fn in_flight(&self) -> usize {
        self.window.unsettled(self.sent()).take(2).count() + usize::from(self.has_strays)
    }

    /// Appends the messages that may go now, and numbers them as the broker will.
    pub(super) fn write(&mut self, out: &mut WriteQueue) {
        while let room @ 1.. = self.room_in_flight()
            && let Some(run) =
                self.window.next_run(room.try_into().unwrap_or(usize::MAX), usize::MAX)
        {
            self.window.write(run.tickets.clone(), out);
            match self.runs.back_mut() {
                Some((_, last)) if last.end == run.tickets.start => last.end = run.tickets.end,
                _ => self.runs.push_back((self.last_number + 1, run.tickets)),
            }
            self.last_number += run.count as u64;
        }
        self.window.end_batch();
    }

    pub(super) fn on_returned(&mut self, message: Received) {
        let sent = self.sent();
        self.returns.push_back((message, sent.end));
        // More than there are messages in flight means that the oldest belong to timed-out ones.
        let in_flight = (sent.end.0 - sent.start.0) as usize;
        self.returns.drain(..self.returns.len().saturating_sub(in_flight));
    }

    pub(super) fn on_confirm(
        &mut self,
        number: u64,
        multiple: bool,
        refusal: Option<Error>,
        mut report: impl FnMut(Settled),
    ) {
        let number = if multiple && number == 0 { self.last_number } else { number };
        let Some(named) = self.ticket_at_or_before(number, multiple) else { return };
        let tickets = if multiple { Ticket(0) } else { named }..Ticket(named.0 + 1);
        if !self.returns.is_empty() {
            self.fail_returned(&tickets, &mut report);
        }
        let mut count = 0;
        let counted = |settled: Settled| {
            count += settled.tickets.end.0 - settled.tickets.start.0;
            report(settled);
        };
        match refusal {
            None => self.window.settle(tickets, &Ok(()), counted),
            Some(error) => self.refuse(tickets, &error, counted),
        }
        let front = self.window.tickets().start;
        if front > self.suspects_end {
            self.allowance = self.allowance.saturating_add(count);
        }
        self.runs.drain(..self.runs.partition_point(|(_, run)| run.end <= front));
        self.returns.retain(|&(_, sent_before)| sent_before > front);
    }

    /// Fails `tickets`. Of one that was sent before, the broker may hold the earlier copy.
    fn refuse(&mut self, tickets: Tickets, cause: &Error, mut report: impl FnMut(Settled)) {
        let resent = tickets.start..self.resent_end.min(tickets.end);
        self.window.settle(resent, &Err(cause.clone().with_fate(Fate::Unknown)), &mut report);
        self.window.settle(tickets, &Err(cause.clone().with_fate(Fate::Rejected)), report);
    }

    fn ticket_at_or_before(&self, number: u64, or_before: bool) -> Option<Ticket> {
        let after = self.runs.partition_point(|&(first, _)| first <= number);
        let (first, run) = &self.runs[after.checked_sub(1)?];
        let ticket = Ticket(run.start.0.saturating_add(number - first));
        if ticket < run.end { Some(ticket) } else { or_before.then(|| Ticket(run.end.0 - 1)) }
    }

    /// A return carries no number. It comes before the ack of its message, which is the newest that
    /// the ack covers; so it belongs to the newest of `tickets` that has the same content.
    #[cold]
    fn fail_returned(&mut self, tickets: &Tickets, report: &mut impl FnMut(Settled)) {
        for at in (0..self.returns.len()).rev() {
            let (returned, sent_before) = self.returns[at].clone();
            let mut end = tickets.end.min(sent_before);
            while let Some(ticket) = { self.window.unsettled(tickets.start..end).next_back() } {
                let (alone, mut sent) = (ticket..Ticket(ticket.0 + 1), WriteQueue::default());
                self.window.write(alone.clone(), &mut sent);
                if is_same(&sent.copy_to_bytes(sent.len()), &returned) == Some(true) {
                    self.refuse(alone, &unroutable(&returned), &mut *report);
                    self.returns.remove(at);
                    break;
                }
                end = ticket;
            }
        }
    }

    /// The broker has objected to something in flight. `verdict` is the outcome if that was one
    /// message; of several, it will be found by sending them again one at a time.
    pub(super) fn blame(&mut self, verdict: Option<Error>, report: impl FnMut(Settled)) {
        if self.in_flight() == 0 {
            return;
        }
        self.allowance = 1;
        match verdict {
            Some(error) => {
                self.suspects_end = Ticket(0);
                self.window.settle(self.sent(), &Err(error), report);
            }
            None => self.suspects_end = self.suspects_end.max(self.sent().end),
        }
    }

    /// What became of the messages in flight, if the refusal that closed the channel settles it.
    pub(super) fn fate_after(&self, refusal: &Error) -> Option<Fate> {
        let is_alone = self.in_flight() == 1 && !self.has_strays;
        // An exchange is missing for all of them, but it may have been there for the first.
        let is_missing = refusal.kind() == ErrorKind::NotFound;
        match (is_alone, is_missing) {
            (true, true) if self.sent().start < self.resent_end => Some(Fate::Unknown),
            (true, _) => Some(Fate::Rejected),
            (false, _) => is_missing.then_some(Fate::Unknown),
        }
    }

    /// Gives up the messages below `end`.
    pub(super) fn abandon(&mut self, end: Ticket, cause: &Error, report: impl FnMut(Settled)) {
        self.has_strays |= self.window.unsettled(self.sent()).next().is_some_and(|t| t < end);
        self.window.abandon(end, cause, report);
    }

    /// Starts over for a new channel, on which numbers count from 1 again.
    pub(super) fn rewind(&mut self) {
        self.resent_end = self.resent_end.max(self.sent().end);
        self.window.rewind();
        self.runs.clear();
        self.returns.clear();
        (self.last_number, self.has_strays) = (0, false);
    }
}

/// The error for a returned message.
pub(super) fn unroutable(returned: &Received) -> Error {
    let (exchange, key) = (returned.exchange(), returned.routing_key());
    let why = match exchange.as_bytes() {
        [] => format!("there is no queue {key:?}: it was never declared, or has been deleted"),
        _ => format!("no queue is bound to {exchange:?} for the routing key {key:?}"),
    };
    let error = Error::new(ErrorKind::Unroutable, why);
    match returned.method() {
        Method::BasicReturn { code, text, .. } => {
            error.with_detail(BrokerError::new(code, &text, MethodId::default()))
        }
        _ => error,
    }
}

/// Whether `returned` is the message that went out as the frames `sent`.
fn is_same(sent: &Bytes, returned: &Received) -> Option<bool> {
    let (mut rest, mut body) = (&sent[..], returned.body());
    while let Some(frame) = Frame::peek(rest, |_| usize::MAX).ok()? {
        rest = &rest[frame.size()..];
        let matches = match frame.kind {
            FrameKind::Method => matches!(
                Method::decode(frame.payload).ok()?,
                Method::BasicPublish { routing_key, .. } if routing_key == returned.routing_key()
            ),
            FrameKind::Header => {
                let ours =
                    Properties::decode(ContentHeader::decode(frame.payload).ok()?.properties);
                // Properties that cannot be read cannot tell two messages apart.
                ours.ok()
                    .zip(returned.properties().ok())
                    .is_none_or(|(a, b)| have_same_marks(&a, &b))
            }
            _ => body.split_off(..frame.payload.len())? == frame.payload,
        };
        if !matches {
            return Some(false);
        }
    }
    Some(body.is_empty())
}

/// Compares what may route a message or tell it from its twin. The broker sorts and adds headers.
fn have_same_marks(sent: &Properties<'_>, returned: &Properties<'_>) -> bool {
    let has_same_headers = sent.headers.as_ref().is_none_or(|headers| {
        headers.iter().all(|(name, _)| {
            CHANGED_HEADERS.iter().any(|changed| name.as_bytes().starts_with(changed))
                || headers.get(&name) == returned.headers.as_ref().and_then(|h| h.get(&name))
        })
    });
    has_same_headers
        && sent.message_id == returned.message_id
        && sent.correlation_id == returned.correlation_id
}
