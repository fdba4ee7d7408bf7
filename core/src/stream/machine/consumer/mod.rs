//! One consumer: its life, its subscription, and the chunks that wait for the application.

mod credit;
mod group;
mod inbox;
mod position;
mod storing;
mod tracker;

use std::sync::Arc;

use self::credit::Credit;
use self::group::Membership;
pub use self::group::{ConsumerUpdate, Resume};
use self::inbox::Inbox;
use self::position::Position;
use self::storing::Storing;
use self::tracker::Tracker;
use super::network::{Duty, Member, Network, Notice, Question, Seat, Timer};
use super::{Answer, Event};
use crate::machine::{ConsumerId, RequestId};
use crate::stream::delivery::Reading;
use crate::stream::wire::{ChunkHeader, ClientFrame, Offset, Request, ServerFrame, StoredChunk};
use crate::stream::{Chunk, ConsumerOptions, Feature};
use crate::time::Time;
use crate::{Error, ErrorKind, Result};

/// What a consumer has for the application.
#[derive(Debug)]
pub enum Item {
    /// Messages.
    Chunk(Chunk),
    /// A change of role in its group. Pass the answer to
    /// [`answer_update`](super::ClientMachine::answer_update).
    Update(ConsumerUpdate),
    /// Nothing more will come: it was closed, or it failed with this error.
    Ended(Option<Error>),
}

#[derive(Debug)]
pub(super) struct Consumer {
    id: ConsumerId,
    duty: Duty,
    options: ConsumerOptions,
    reading: Arc<Reading>,
    life: Life,
    link: Link,
    position: Position,
    /// The position that the broker was given last, to which a group member can be sent back.
    subscribed_at: Position,
    credit: Credit,
    inbox: Inbox,
    tracker: Tracker,
    storing: Storing,
    group: Option<Membership>,
    /// The application has found nothing, and waits for [`Event::Readable`].
    is_awaited: bool,
    /// The last chunk that was fetched a second time.
    refetched: Option<u64>,
}

#[derive(Debug)]
enum Life {
    Opening {
        opened: RequestId,
        deadline: Time,
    },
    Open,
    /// Storing its offset, with the requests that wait for that.
    Closing(Vec<RequestId>),
    /// What is in the inbox can still be read.
    Failed(Error),
    Closed,
}

#[derive(Debug, Clone, Copy)]
enum Link {
    Down,
    Subscribing(Seat),
    Up(Seat),
    /// Unsubscribed, because more came than it may hold, until the application catches up.
    Parked,
}

/// Why a consumer asked the locator.
#[derive(Debug, Clone, Copy)]
pub(super) enum Purpose {
    StoredOffset,
    EndOfStream,
    /// The stored offset, for the group's update with this number.
    Activation(u64),
    Store(u64),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ConsumerTimer {
    Credit,
    Store,
    Handover,
}

impl Consumer {
    /// `leader` is the first of the consumers that are read together.
    pub(super) fn open(
        now: Time,
        id: ConsumerId,
        leader: ConsumerId,
        stream: &str,
        options: &ConsumerOptions,
        opened: RequestId,
        net: &mut Network,
    ) -> Self {
        let reading = Reading {
            stream: stream.to_owned(),
            filter: options.filter.clone(),
            is_raw: options.is_raw,
            max_inflated_bytes: net.config.max_inflated_bytes,
            nesting: net.config.nesting,
        };
        let mut consumer = Self {
            id,
            duty: if options.group.is_some() { Duty::Group(leader) } else { Duty::Consumers },
            options: options.clone(),
            reading: Arc::new(reading),
            life: Life::Opening { opened, deadline: now + net.config.request_timeout },
            link: Link::Down,
            position: Position::new(options.start),
            subscribed_at: Position::new(options.start),
            credit: Credit::new(options.flow),
            inbox: Inbox::default(),
            tracker: Tracker::default(),
            storing: Storing::default(),
            group: options.group.clone().map(Membership::new),
            is_awaited: true,
            refetched: None,
        };
        match (&options.name, &options.group) {
            (Some(_), None) => consumer.query_offset(now, Purpose::StoredOffset, net),
            _ => consumer.find_start(now, net),
        }
        consumer
    }

    pub(super) fn next_item(&mut self, now: Time, net: &mut Network) -> Option<Item> {
        if let Some(update) = self.group.as_mut().and_then(Membership::next_update) {
            return Some(Item::Update(update));
        }
        let Some((stored, first_wanted)) = self.inbox.pop() else {
            self.is_awaited = true;
            return match &self.life {
                Life::Opening { .. } | Life::Open => None,
                Life::Failed(cause) => Some(Item::Ended(Some(cause.clone()))),
                Life::Closing(_) | Life::Closed => Some(Item::Ended(None)),
            };
        };
        let wanted = first_wanted..stored.header.end_offset();
        let progress = self.track(now, wanted, stored.data.len(), net);
        if let Some(delay) = self.credit.note_taken() {
            net.timers.set(self.timer(ConsumerTimer::Credit), now + delay);
        }
        self.ask_for_more(now, net);
        Some(Item::Chunk(Chunk::new(stored, first_wanted, self.reading.clone(), progress)))
    }

    pub(super) fn note(&mut self, now: Time, notice: Notice, net: &mut Network) {
        match (notice, self.link) {
            (Notice::Answered(purpose, answer), _) => self.take_answer(now, purpose, answer, net),
            (Notice::Failed(cause), _) => self.fail(now, &cause, net),
            (Notice::Unseated, _) => self.go_down(net),
            (Notice::Seated(seat), _) if self.is_live() => self.subscribe(now, seat, net),
            (Notice::Agreed(_), Link::Subscribing(seat)) => self.go_up(now, seat, net),
            (Notice::Pushed(ServerFrame::Deliver { chunk, .. }), Link::Up(seat)) => {
                self.take_chunk(now, seat, chunk, net);
            }
            (
                Notice::Pushed(ServerFrame::ConsumerUpdate { correlation, active, .. }),
                Link::Subscribing(seat) | Link::Up(seat),
            ) => self.take_update(now, seat, correlation, active, net),
            _ => {}
        }
    }

    pub(super) fn tick(&mut self, now: Time, timer: ConsumerTimer, net: &mut Network) {
        match timer {
            ConsumerTimer::Credit => {
                self.credit.release_earned();
                self.send_credit(net);
            }
            ConsumerTimer::Store => self.tick_storing(now, net),
            ConsumerTimer::Handover => self.advance_handover(now, net),
        }
    }

    pub(super) fn grant(&mut self, chunks: u32, net: &mut Network) {
        self.credit.allow(chunks.into());
        self.send_credit(net);
    }

    pub(super) fn fetch_again(
        &mut self,
        now: Time,
        first: u64,
        why: Error,
        net: &mut Network,
    ) -> bool {
        if !self.is_live() || !net.config.recovery || self.refetched.replace(first) == Some(first) {
            return false;
        }
        self.tracker.forget_last();
        self.position.forget_latest();
        self.discard_unread();
        if self.group.is_none() {
            self.position.restart(Offset::At(first));
        }
        self.answer_owed(None, net);
        net.retry(now, self.member(), why);
        true
    }

    pub(super) fn fail(&mut self, now: Time, cause: &Error, net: &mut Network) {
        let cause = cause.clone().about(&self.reading.stream);
        self.leave(now, Some(&cause), net);
        if let Life::Opening { opened, .. } = self.life {
            net.answer(opened, Err(cause.clone()));
        }
        if self.is_live() {
            self.life = Life::Failed(cause);
            self.wake(net);
        }
    }

    pub(super) fn close(&mut self, now: Time, request: Option<RequestId>, net: &mut Network) {
        if matches!(self.life, Life::Opening { .. }) {
            self.fail(now, &Error::closed("consumer"), net);
        }
        if let Life::Closing(requests) = &mut self.life {
            return requests.extend(request);
        }
        let is_gone =
            matches!(&self.life, Life::Failed(cause) if cause.kind() == ErrorKind::NotFound);
        self.life = Life::Closing(Vec::from_iter(request));
        self.discard_unread();
        self.tracker.revoke();
        self.wake(net);
        // A member stays subscribed until its offset is stored, or its successor starts too early.
        if self.group.is_none() {
            self.leave(now, None, net);
        }
        if is_gone || !self.store(now, net) {
            self.finish_closing(now, Ok(()), net);
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        matches!(self.life, Life::Closed)
    }

    pub(super) fn is_active(&self) -> bool {
        matches!(self.link, Link::Up(_) | Link::Parked)
            && self.is_live()
            && self.group.as_ref().is_none_or(Membership::is_active)
    }

    pub(super) fn credit_target(&self) -> u16 {
        self.credit.target()
    }

    pub(super) fn unread_bytes(&self) -> usize {
        self.inbox.bytes()
    }

    fn query_offset(&self, now: Time, purpose: Purpose, net: &mut Network) {
        let (reference, stream) =
            (self.options.name.clone().unwrap_or_default(), self.reading.stream.clone());
        let question = Question::Request(Request::QueryOffset { reference, stream });
        net.ask_for_consumer(now, self.id, purpose, question);
    }

    /// "Next" and "last" move as the stream grows, so they are pinned before subscribing.
    fn find_start(&mut self, now: Time, net: &mut Network) {
        if !matches!(self.options.start, Offset::Next | Offset::Last) {
            return self.join(now, net);
        }
        let question =
            Question::Request(Request::StreamStats { stream: self.reading.stream.clone() });
        net.ask_for_consumer(now, self.id, Purpose::EndOfStream, question);
    }

    fn join(&mut self, now: Time, net: &mut Network) {
        if let Life::Opening { deadline, .. } = self.life {
            net.join(now, self.member(), &self.reading.stream, self.duty, deadline);
        }
    }

    fn take_answer(
        &mut self,
        now: Time,
        purpose: Purpose,
        answer: Result<Answer>,
        net: &mut Network,
    ) {
        match (purpose, answer) {
            (Purpose::Store(offset), answer) => self.stored(now, offset, answer.map(drop), net),
            (Purpose::Activation(serial), answer) => {
                self.take_stored_offset(now, serial, answer, net)
            }
            _ if !matches!(self.life, Life::Opening { .. }) => {}
            (Purpose::StoredOffset, Ok(Answer::Number(Some(stored)))) => {
                self.position.restart(Offset::At(stored.saturating_add(1)));
                self.storing.restart(Some(stored));
                self.join(now, net);
            }
            (Purpose::StoredOffset, Ok(_)) => self.find_start(now, net),
            (Purpose::EndOfStream, Ok(Answer::Statistics(statistics))) => {
                self.position.anchor(statistics.committed_chunk_id);
                self.join(now, net);
            }
            (_, Err(error)) if error.kind() != ErrorKind::Unsupported => {
                self.fail(now, &error, net)
            }
            (Purpose::EndOfStream | Purpose::StoredOffset, _) => self.join(now, net),
        }
    }

    fn subscribe(&mut self, now: Time, seat: Seat, net: &mut Network) {
        let Some(server) = net.server_of(self.member()) else { return };
        let group = self.group.as_ref().map(|_| Feature::SingleActiveConsumer);
        let filter = self.options.filter.as_ref().map(|_| Feature::Filtering);
        if let Err(error) =
            group.into_iter().chain(filter).try_for_each(|needed| server.require(needed))
        {
            return net.retry(now, self.member(), error);
        }
        self.position.set_landmark();
        (self.link, self.subscribed_at) = (Link::Subscribing(seat), self.position.clone());
        let is_first = matches!(self.life, Life::Opening { .. }) && self.group.is_none();
        let subscribe = Request::Subscribe {
            subscription: seat.slot,
            stream: self.reading.stream.clone(),
            offset: if is_first { self.position.start() } else { self.position.resumption() },
            // The broker resumes only above half of this number. The rest follows as Credit.
            credit: self.credit.take(&self.inbox, 1),
            properties: self.options.subscription_properties(),
        };
        net.request_from_seat(now, self.member(), subscribe);
    }

    fn go_up(&mut self, now: Time, seat: Seat, net: &mut Network) {
        self.link = Link::Up(seat);
        if let Life::Opening { opened, .. } = self.life {
            self.life = Life::Open;
            net.answer(opened, Ok(Answer::Done));
        }
        net.established(now, self.member());
        self.send_credit(net);
    }

    fn go_down(&mut self, net: &mut Network) {
        // The connection may live on, and the broker drops it over any update without a reply.
        self.answer_owed(None, net);
        self.link = Link::Down;
        self.credit.forget_granted();
        self.lose_role(net);
    }

    fn leave(&mut self, now: Time, cause: Option<&Error>, net: &mut Network) {
        self.answer_owed(None, net);
        net.leave(now, self.member(), cause);
        self.go_down(net);
        for timer in [ConsumerTimer::Credit, ConsumerTimer::Store, ConsumerTimer::Handover] {
            net.timers.set(self.timer(timer), None);
        }
    }

    fn finish_closing(&mut self, now: Time, stored: Result<()>, net: &mut Network) {
        self.leave(now, None, net);
        if let Life::Closing(requests) = std::mem::replace(&mut self.life, Life::Closed) {
            let answer = stored.map(|()| Answer::Done);
            requests.into_iter().for_each(|request| net.answer(request, answer.clone()));
            if let Some(filter) = self.options.filter.take() {
                net.output.emit(Event::Released(filter));
            }
        }
    }

    fn take_chunk(&mut self, now: Time, seat: Seat, chunk: StoredChunk, net: &mut Network) {
        let header = chunk.header;
        self.credit.note_chunk(chunk.data.len());
        let wanted = match self.is_active() && header.chunk_type == ChunkHeader::USER {
            true => self.position.first_wanted(&header, self.reading.max_inflated_bytes),
            false => Ok(None),
        };
        let first_wanted = match wanted {
            Ok(Some(first_wanted)) => first_wanted,
            Ok(None) => {
                self.credit.allow(1);
                return self.send_credit(net);
            }
            Err(error) => return self.fail(now, &error, net),
        };
        // Credit cannot be taken back, so the only hard bound is to stop listening.
        if self.inbox.would_pass(self.options.flow.max_buffered_bytes, &chunk) {
            self.credit.expect_chunks_of(chunk.data.len());
            if self.group.is_none() {
                net.park(now, self.member());
                self.credit.allow(1);
                self.credit.forget_granted();
                self.link = Link::Parked;
                return;
            }
            net.set_paused(now, seat, true);
        }
        self.position.advance(&header, first_wanted);
        net.counters.delivered += header.end_offset() - first_wanted;
        self.inbox.push(chunk, first_wanted, net.received_bytes(seat.conn));
        self.send_credit(net);
        self.wake(net);
    }

    /// Follows the application's taking of a chunk.
    fn ask_for_more(&mut self, now: Time, net: &mut Network) {
        let has_room = self.inbox.bytes() <= self.options.flow.max_buffered_bytes / 3;
        match self.link {
            Link::Parked
                if has_room && self.inbox.bytes() <= self.options.flow.max_unread_bytes =>
            {
                self.link = Link::Down;
                net.locate(now, self.member());
            }
            Link::Up(seat) if has_room && self.group.is_some() => net.set_paused(now, seat, false),
            _ => {}
        }
        self.send_credit(net);
    }

    fn send_credit(&mut self, net: &mut Network) {
        while let (Link::Up(Seat { conn, slot }), true) = (self.link, self.is_active())
            && let credit @ 1.. = self.credit.take(&self.inbox, i16::MAX as u16)
        {
            net.send(conn, &ClientFrame::Credit { subscription: slot, credit: credit as i16 });
        }
    }

    fn discard_unread(&mut self) {
        self.credit.allow(self.inbox.chunks() as u64);
        self.inbox = Inbox::default();
    }

    fn wake(&mut self, net: &mut Network) {
        if std::mem::take(&mut self.is_awaited) {
            net.output.emit(Event::Readable(self.id));
        }
    }

    fn is_live(&self) -> bool {
        matches!(self.life, Life::Opening { .. } | Life::Open)
    }

    fn member(&self) -> Member {
        Member::Consumer(self.id)
    }

    fn timer(&self, timer: ConsumerTimer) -> Timer {
        Timer::Consumer(self.id, timer)
    }
}
