//! A member of a single active consumer group: taking over, and handing over.
//!
//! The broker waits for the reply to each ConsumerUpdate. Taking over, the member replies with
//! where to start. Handing over, it replies once its offset is stored, which starts the successor.

use std::collections::VecDeque;
use std::time::Duration;

use super::tracker::Tracker;
use super::{Consumer, ConsumerTimer, Link, Purpose};
use crate::stream::Group;
use crate::stream::machine::Answer;
use crate::stream::machine::network::{Network, Seat};
use crate::stream::wire::{ClientFrame, Code, Offset};
use crate::time::Time;
use crate::{Error, ErrorKind, Result, State};

/// Marking a message done wakes nobody, so a hand-over looks this often.
const LOOK_EVERY: Duration = Duration::from_millis(5);
/// An application that reads nothing need not hear of every change that it missed.
const MAX_UNREAD_UPDATES: usize = 16;

/// A member of a single active consumer group starts or stops being the active one.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConsumerUpdate {
    /// The stream, or the partition of a super stream.
    pub stream: String,
    /// Whether the member is about to receive messages, or has received its last.
    pub is_active: bool,
    /// On activation, the offset stored under the group's name.
    pub stored_offset: Option<u64>,
    serial: u64,
}

/// Where a member that becomes active starts. A deactivation ignores it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Resume {
    /// After the stored offset or, if there is none, at the consumer's starting position.
    #[default]
    Stored,
    /// At the position that the consumer subscribed with: the protocol's offset type "none".
    Subscription,
    /// At this position.
    At(Offset),
}

#[derive(Debug)]
pub(super) struct Membership {
    settings: Group,
    role: Role,
    /// Numbers the changes of role, so that a late answer is known for one.
    serial: u64,
    /// Updates that await a reply. When one overtakes another, both get the later one's, since
    /// the broker applies any reply to the member as it is now.
    owed: Vec<u32>,
    unread: VecDeque<ConsumerUpdate>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Role {
    Standby,
    /// Waits for the stored offset.
    Querying {
        deadline: Time,
    },
    /// Waits for the application to say where to start.
    Asking {
        deadline: Time,
        stored: Option<u64>,
    },
    Active,
    /// Waits for the application to finish the messages that it holds, and to answer.
    Draining {
        deadline: Time,
        is_answered: bool,
    },
    /// Waits for the offset to be stored.
    Storing,
}

impl Membership {
    pub(super) fn new(settings: Group) -> Self {
        Self { settings, role: Role::Standby, serial: 0, owed: Vec::new(), unread: VecDeque::new() }
    }

    pub(super) fn is_active(&self) -> bool {
        self.role == Role::Active
    }

    pub(super) fn owns_offset(&self) -> bool {
        matches!(self.role, Role::Active | Role::Draining { .. } | Role::Storing)
    }

    pub(super) fn next_update(&mut self) -> Option<ConsumerUpdate> {
        self.unread.pop_front()
    }

    /// Returns whether the application is told, and so whether to wait for its answer.
    fn tell(&mut self, stream: &str, is_active: bool, stored_offset: Option<u64>) -> bool {
        if self.settings.asks_application {
            self.unread.drain(..self.unread.len().saturating_sub(MAX_UNREAD_UPDATES - 1));
            let (stream, serial) = (stream.to_owned(), self.serial);
            self.unread.push_back(ConsumerUpdate { stream, is_active, stored_offset, serial });
        }
        self.settings.asks_application
    }
}

impl Consumer {
    pub(super) fn take_update(
        &mut self,
        now: Time,
        seat: Seat,
        correlation: u32,
        active: bool,
        net: &mut Network,
    ) {
        let is_live = self.is_live();
        let Some(group) = &mut self.group else {
            return net.send(seat.conn, &reply(correlation, None));
        };
        group.owed.push(correlation);
        if !is_live {
            // The close replies, once the offset is stored.
            return;
        }
        let deadline = now + group.settings.handover_timeout;
        match (active, group.role) {
            (false, Role::Draining { .. } | Role::Storing) => return,
            (true, _) => {
                (group.role, group.serial) = (Role::Querying { deadline }, group.serial + 1);
                let purpose = Purpose::Activation(group.serial);
                self.query_offset(now, purpose, net);
            }
            (false, Role::Active) => {
                group.serial += 1;
                let is_answered = !group.tell(&self.reading.stream, false, None);
                group.role = Role::Draining { deadline, is_answered };
            }
            (false, _) => {
                self.lose_role(net);
                return self.answer_owed(None, net);
            }
        }
        self.discard_unread();
        self.tracker.revoke();
        net.set_paused(now, seat, false);
        self.wake(net);
        self.advance_handover(now, net);
    }

    pub(super) fn take_stored_offset(
        &mut self,
        now: Time,
        serial: u64,
        answer: Result<Answer>,
        net: &mut Network,
    ) {
        let is_live = self.is_live();
        let Some(group) = self.group.as_mut().filter(|group| is_live && group.serial == serial)
        else {
            return;
        };
        let Role::Querying { deadline } = group.role else { return };
        let stored = match answer {
            Ok(Answer::Number(stored)) => stored,
            Ok(_) => None,
            // Starting anywhere else could skip messages, so it leaves the group and joins again.
            Err(error) => {
                self.answer_owed(None, net);
                return net.retry(now, self.member(), error);
            }
        };
        if !group.tell(&self.reading.stream, true, stored) {
            return self.activate(now, stored, Resume::Stored, net);
        }
        group.role = Role::Asking { deadline, stored };
        self.wake(net);
        self.advance_handover(now, net);
    }

    pub(crate) fn answer_update(
        &mut self,
        now: Time,
        to: &ConsumerUpdate,
        resume: Resume,
        net: &mut Network,
    ) {
        let is_live = self.is_live();
        let Some(group) = self.group.as_mut().filter(|group| is_live && group.serial == to.serial)
        else {
            return;
        };
        match &mut group.role {
            &mut Role::Asking { stored, .. } => self.activate(now, stored, resume, net),
            Role::Draining { is_answered, .. } => {
                *is_answered = true;
                self.advance_handover(now, net);
            }
            _ => {}
        }
    }

    pub(super) fn advance_handover(&mut self, now: Time, net: &mut Network) {
        let (is_live, is_tracking) = (self.is_live(), self.automatic_tracking().is_some());
        let Some(group) = self.group.as_mut().filter(|_| is_live) else { return };
        let look_again = match group.role {
            Role::Asking { deadline, .. } if now < deadline => deadline,
            // Only the application knows where to start. Another member may be quicker to say.
            Role::Asking { .. } => {
                let message = format!(
                    "the activation was not answered in {:?}",
                    group.settings.handover_timeout
                );
                self.answer_owed(None, net);
                return net.retry(now, self.member(), Error::new(ErrorKind::Timeout, message));
            }
            Role::Draining { deadline, is_answered: false } if now < deadline => deadline,
            Role::Draining { deadline, .. }
                if now < deadline && is_tracking && self.tracker.has_held_messages() =>
            {
                now + LOOK_EVERY
            }
            Role::Draining { .. } => {
                group.role = Role::Storing;
                return self.handover_stored(now, true, net);
            }
            _ => return,
        };
        net.timers.set(self.timer(ConsumerTimer::Handover), look_again);
    }

    /// A store that failed costs duplicates, and no reply would cost the connection.
    pub(super) fn handover_stored(&mut self, now: Time, has_succeeded: bool, net: &mut Network) {
        let is_storing = self.group.as_ref().is_some_and(|group| group.role == Role::Storing);
        if is_storing && !(has_succeeded && self.store(now, net)) {
            self.set_role(Role::Standby);
            self.answer_owed(None, net);
            net.announce_member(self.member(), State::Standby);
        }
    }

    /// Another member may be active by now, so nothing more is handed out.
    pub(super) fn lose_role(&mut self, net: &mut Network) {
        let Some(group) = &mut self.group else { return };
        group.serial += 1;
        if matches!(group.role, Role::Active | Role::Asking { .. }) {
            group.tell(&self.reading.stream, false, None);
        }
        group.role = Role::Standby;
        self.discard_unread();
        self.tracker.revoke();
        self.position.rewind();
        self.wake(net);
    }

    pub(super) fn answer_owed(&mut self, offset: Option<Offset>, net: &mut Network) {
        if let (Some(group), Link::Subscribing(seat) | Link::Up(seat)) =
            (&mut self.group, self.link)
        {
            group
                .owed
                .drain(..)
                .for_each(|correlation| net.send(seat.conn, &reply(correlation, offset)));
        }
    }

    fn activate(&mut self, now: Time, stored: Option<u64>, resume: Resume, net: &mut Network) {
        // This member may have done more than it could store before it lost its connection.
        let own = self.automatic_tracking().and_then(|_| self.tracker.done_through());
        let done = stored.max(own).filter(|_| resume == Resume::Stored);
        self.position.rewind();
        match (resume, done) {
            (Resume::At(start), _) => self.position.restart(start),
            (_, Some(done)) => self.position.restart(Offset::At(done.saturating_add(1))),
            (Resume::Subscription, _) => self.position = self.subscribed_at.clone(),
            (Resume::Stored, None) => {}
        }
        self.tracker = Tracker::starting_after(done);
        self.storing.restart(stored);
        self.set_role(Role::Active);
        let offset = (resume != Resume::Subscription).then(|| self.position.resumption());
        self.answer_owed(offset, net);
        net.announce_working(self.member());
        self.send_credit(net);
        self.tick_storing(now, net);
    }

    fn set_role(&mut self, role: Role) {
        self.group.iter_mut().for_each(|group| group.role = role);
    }
}

fn reply(correlation: u32, offset: Option<Offset>) -> ClientFrame {
    ClientFrame::ConsumerUpdateReply { correlation, code: Code::OK, offset }
}
