//! Getting a producer or consumer a seat on the right node, and another when it loses that.
//!
//! Every attempt starts from Metadata, which alone may say that a stream is gone.

use super::locator::{AskId, Asker};
use super::peers::Tag;
use super::{Duty, Member, Network, NetworkTimer, Notice, Question, Seat};
use crate::machine::ConnId;
use crate::stream::ServerInfo;
use crate::stream::machine::{Answer, Topology};
use crate::stream::wire::{Code, Request, Response};
use crate::time::Time;
use crate::{Endpoint, Error, ErrorKind, Result, State, Subject};

#[derive(Debug)]
pub(super) struct Placement {
    stream: String,
    duty: Duty,
    step: Step,
    health: Health,
    failures: u32,
    /// Since when it has met only errors that waiting should not cure.
    refused_since: Option<Time>,
    /// The node of the last attempt.
    node: Option<Endpoint>,
}

#[derive(Debug, Clone, Copy)]
enum Step {
    /// Backing off, or parked by the member.
    Resting,
    Locating(AskId),
    Waiting(ConnId),
    Seated(Seat),
}

#[derive(Debug)]
enum Health {
    /// It has never worked. This is the latest reason.
    Opening(Option<Error>),
    Working {
        since: Time,
    },
    Recovering(ErrorKind),
}

impl Network {
    /// Starts to seek a seat. If the member is not established by `deadline`, it fails.
    pub(crate) fn join(
        &mut self,
        now: Time,
        member: Member,
        stream: &str,
        duty: Duty,
        deadline: Time,
    ) {
        let placement = Placement {
            stream: stream.to_owned(),
            duty,
            step: Step::Resting,
            health: Health::Opening(None),
            failures: 0,
            refused_since: None,
            node: None,
        };
        self.placements.insert(member, placement);
        self.set_timer(NetworkTimer::OpenDeadline(member), deadline);
        self.locate(now, member);
    }

    pub(crate) fn has_joined(&self, member: Member) -> bool {
        self.placements.contains_key(&member)
    }

    /// Sends a request from the member's seat. Success is a notice, and failure a retry.
    pub(crate) fn request_from_seat(&mut self, now: Time, member: Member, request: Request) {
        if let Some(seat) = self.seat_of(member) {
            self.request(now, seat.conn, request, Tag::Member(member, seat.slot));
        }
    }

    pub(crate) fn server_of(&self, member: Member) -> Option<&ServerInfo> {
        Some(self.peers.get(&self.seat_of(member)?.conn)?.connection.server())
    }

    /// Notes that the member has its place on the broker. In a group it starts on standby.
    pub(crate) fn established(&mut self, now: Time, member: Member) {
        let Some(placement) = self.placements.get_mut(&member) else { return };
        if !matches!(placement.health, Health::Working { .. }) {
            placement.health = Health::Working { since: now };
            let duty = placement.duty;
            self.set_timer(NetworkTimer::OpenDeadline(member), None);
            match duty {
                Duty::Group(_) => self.announce_member(member, State::Standby),
                _ => self.announce_working(member),
            }
        }
    }

    pub(crate) fn announce_working(&mut self, member: Member) {
        let peer = self.seat_of(member).and_then(|seat| self.peers.get(&seat.conn));
        if let Some(endpoint) = peer.map(|peer| peer.connection.endpoint().clone()) {
            self.announce_member(member, State::Connected(endpoint));
        }
    }

    pub(crate) fn announce_member(&mut self, member: Member, state: State) {
        let Some(stream) = self.placements.get(&member).map(|p| p.stream.clone()) else { return };
        match member {
            Member::Producer(_) => self.announce(Subject::Producer(stream), state),
            Member::Consumer(_) => self.announce(Subject::Consumer(stream), state),
        }
    }

    /// Gives the seat up because of `cause`, and seeks another unless that is hopeless.
    pub(crate) fn retry(&mut self, now: Time, member: Member, cause: Error) {
        self.vacate(now, member);
        let Some(placement) = self.placements.get_mut(&member) else { return };
        let cause = cause.about(&placement.stream);
        // A seat that fails as soon as it is taken has not been repaired.
        if matches!(placement.health, Health::Working { since } if now - since >= self.config.backoff.max)
        {
            (placement.failures, placement.refused_since) = (0, None);
        }
        let is_hopeless = match placement.health {
            Health::Opening(_) => !cause.is_retryable(),
            _ if !self.config.recovery => true,
            // A group can refuse a member for as long as one that disagrees is in it.
            _ if cause.is_retryable() || Code::of(&cause) == Some(Code::PRECONDITION_FAILED) => {
                placement.refused_since = None;
                false
            }
            // A node that is starting or stopping refuses for a moment what it otherwise allows.
            _ => now - *placement.refused_since.get_or_insert(now) >= self.config.request_timeout,
        };
        if is_hopeless {
            return self.notices.push_back((member, Notice::Failed(cause)));
        }
        let delay = self.config.backoff.delay(placement.failures, &mut self.rng);
        placement.failures += 1;
        match &mut placement.health {
            Health::Opening(last) => *last = Some(cause),
            Health::Recovering(kind) if *kind == cause.kind() => {}
            health => {
                self.counters.recoveries += u64::from(matches!(health, Health::Working { .. }));
                *health = Health::Recovering(cause.kind());
                self.announce_member(member, State::Recovering(cause));
            }
        }
        self.set_timer(NetworkTimer::Relocate(member), now + delay);
        self.notices.push_back((member, Notice::Unseated));
    }

    /// Gives the seat up until [`Network::locate`] is called, to stop a flood of chunks.
    pub(crate) fn park(&mut self, now: Time, member: Member) {
        // The broker reads an Unsubscribe only after it has spent the credit, so hang up if we can.
        if let Some(seat) = self.seat_of(member).filter(|_| !self.shares_connection(member)) {
            self.remove(seat.conn);
        }
        self.vacate(now, member);
    }

    fn shares_connection(&self, member: Member) -> bool {
        let peer = self.seat_of(member).and_then(|seat| self.peers.get(&seat.conn));
        peer.is_some_and(|peer| peer.members().nth(1).is_some())
    }

    /// Leaves the seat's connection unread, or stops asking for that.
    pub(crate) fn set_paused(&mut self, now: Time, seat: Seat, is_paused: bool) {
        let Some(peer) = self.peers.get_mut(&seat.conn) else { return };
        let was_reading = peer.paused_by.is_empty();
        match is_paused {
            true => peer.paused_by.insert(seat.slot),
            false => peer.paused_by.remove(&seat.slot),
        };
        if was_reading != peer.paused_by.is_empty() {
            peer.connection.set_listening(now, !was_reading);
            self.output.set_listening(seat.conn, !was_reading);
        }
    }

    /// Gives the seat up for good.
    pub(crate) fn leave(&mut self, now: Time, member: Member, cause: Option<&Error>) {
        self.vacate(now, member);
        self.set_timer(NetworkTimer::OpenDeadline(member), None);
        if self.placements.get(&member).is_some_and(|p| !matches!(p.health, Health::Opening(_))) {
            self.announce_member(member, State::Closed(cause.cloned()));
        }
        self.placements.remove(&member);
    }

    pub(crate) fn locate(&mut self, now: Time, member: Member) {
        let Some(stream) = self.placements.get(&member).map(|p| p.stream.clone()) else { return };
        let question = Question::Request(Request::Metadata { streams: vec![stream] });
        let ask = self.queue_ask(now, question, Asker::Placement(member));
        self.set_step(member, Step::Locating(ask));
        self.put_ask(now, ask);
    }

    pub(super) fn located(&mut self, now: Time, member: Member, answer: Result<Answer>) {
        match answer.and_then(|answer| self.choose_node(member, answer)) {
            Ok((duty, node)) => {
                let conn = self.connection_to(now, duty, &node);
                self.seat(member, conn);
            }
            Err(error) if error.kind() == ErrorKind::NotFound || self.is_finished() => {
                self.vacate(now, member);
                self.notices.push_back((member, Notice::Failed(error)));
            }
            Err(error) => self.retry(now, member, error),
        }
    }

    /// Seats the member on `conn`, or has it wait until that is open.
    pub(super) fn seat(&mut self, member: Member, conn: ConnId) {
        let Some(peer) = self.peers.get_mut(&conn) else { return };
        match peer.connection.is_open().then(|| peer.take_seat(member)).flatten() {
            Some(slot) => {
                let seat = Seat { conn, slot };
                self.set_step(member, Step::Seated(seat));
                self.notices.push_back((member, Notice::Seated(seat)));
            }
            None => {
                peer.waiting.insert(member);
                self.set_step(member, Step::Waiting(conn));
            }
        }
    }

    pub(super) fn member_answered(
        &mut self,
        now: Time,
        member: Member,
        from: &Endpoint,
        answer: Result<Response>,
    ) {
        let answer =
            answer.and_then(|response| match (response.code, member) {
                // A node also says this of a stream that is between leaders.
                (Code::STREAM_DOES_NOT_EXIST, _) => Err(Code::STREAM_NOT_AVAILABLE.into()),
                (code @ Code::PRECONDITION_FAILED, Member::Producer(_)) => Err(Error::from(code)
                    .with_kind(ErrorKind::Unavailable)
                    .context("the broker takes no publishers, as under a disk alarm")),
                (code @ Code::PRECONDITION_FAILED, Member::Consumer(_)) => Err(Error::from(code)
                    .context("the group's members may disagree on the super stream")),
                _ => Answer::from_response(response),
            });
        match answer {
            Ok(answer) => self.notices.push_back((member, Notice::Agreed(answer))),
            Err(error) => self.retry(now, member, error.at(from)),
        }
    }

    /// The frame does not say whose ids the broker has dropped, so all on the stream start over.
    pub(super) fn stream_moved(&mut self, now: Time, conn: ConnId, stream: &str) {
        let Some(peer) = self.peers.get(&conn) else { return };
        let message = "the stream was deleted, or one of its members stopped or moved";
        let cause = Error::new(ErrorKind::Unavailable, message).at(peer.connection.endpoint());
        let is_affected =
            |member: &Member| self.placements.get(member).is_some_and(|p| p.stream == stream);
        for member in peer.members().filter(is_affected).collect::<Vec<_>>() {
            self.retry(now, member, cause.clone());
        }
    }

    pub(super) fn give_up_opening(&mut self, now: Time, member: Member) {
        let Some(Placement { stream, health: Health::Opening(last), .. }) =
            self.placements.get(&member)
        else {
            return;
        };
        let message = format!("not open after {:?}", self.config.request_timeout);
        let error = match last {
            Some(last) => last.clone().context(message),
            None => Error::new(ErrorKind::Timeout, message).about(stream),
        };
        self.vacate(now, member);
        self.notices.push_back((member, Notice::Failed(error)));
    }

    /// Producers go to the leader. Consumers spare it, and avoid the node that just failed them.
    fn choose_node(&mut self, member: Member, answer: Answer) -> Result<(Duty, Endpoint)> {
        let no_leader = || Error::new(ErrorKind::Unavailable, "the stream has no leader for now");
        let (Answer::Topology(Topology { leader, mut replicas }), Some(placement)) =
            (answer, self.placements.get_mut(&member))
        else {
            return Err(no_leader());
        };
        replicas.retain(|replica| {
            let has_failed = placement.failures > 0 && placement.node.as_ref() == Some(replica);
            placement.duty != Duty::Producers && !has_failed
        });
        // Where only the leader can be reached, every third attempt finds it.
        let prefers_leader =
            replicas.is_empty() || (placement.failures % 3 == 2 && leader.is_some());
        placement.node = match prefers_leader {
            true => leader,
            false => Some(replicas.swap_remove(self.rng.u32(..) as usize % replicas.len())),
        };
        Ok((placement.duty, placement.node.clone().ok_or_else(no_leader)?))
    }

    /// Stops whatever the member's placement is doing, and frees its id on the broker.
    fn vacate(&mut self, now: Time, member: Member) {
        self.set_timer(NetworkTimer::Relocate(member), None);
        match self.set_step(member, Step::Resting) {
            None | Some(Step::Resting) => {}
            Some(Step::Locating(ask)) => _ = self.cancel_ask(ask),
            Some(Step::Waiting(conn)) => {
                self.peers.entry(conn).and_modify(|peer| _ = peer.waiting.remove(&member));
                self.close_if_unused(now, conn);
            }
            Some(Step::Seated(seat @ Seat { conn, slot })) => {
                self.set_paused(now, seat, false);
                self.peers.entry(conn).and_modify(|peer| _ = peer.seats.insert(slot, None));
                let release = match member {
                    Member::Producer(_) => Request::DeletePublisher { publisher: slot },
                    Member::Consumer(_) => Request::Unsubscribe { subscription: slot },
                };
                self.request(now, conn, release, Tag::Release(slot));
                self.close_if_unused(now, conn);
            }
        }
    }

    fn seat_of(&self, member: Member) -> Option<Seat> {
        let Step::Seated(seat) = self.placements.get(&member)?.step else { return None };
        Some(seat)
    }

    fn set_step(&mut self, member: Member, step: Step) -> Option<Step> {
        Some(std::mem::replace(&mut self.placements.get_mut(&member)?.step, step))
    }
}
