//! Single active consumer groups.

use std::time::Duration;

use tickmq_core::stream::wire::{Code, Map, Offset, ServerFrame};

use super::subscriptions::lookup;
use super::{Cluster, Due, Host, StreamId};
use crate::model::{Breach, Peer};

const ANSWER_TIME: Duration = Duration::from_mins(1);

type GroupKey = (StreamId, String);

pub(super) struct Group {
    /// In the order in which they joined.
    members: Vec<Member>,
    /// The stream's place in its super stream, which spreads the partitions over the members.
    partition: Option<usize>,
    turn: Turn,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Member {
    pub(super) peer: Peer,
    pub(super) subscription: u8,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    Vacant,
    Active(Member),
    /// Its answer activates the successor.
    SteppingDown(Member),
}

pub(super) struct Membership {
    group: GroupKey,
    partition: Option<usize>,
}

impl Cluster {
    pub(super) fn membership(
        &self,
        stream: StreamId,
        properties: &Map,
    ) -> Result<Membership, Code> {
        let name = lookup(properties, "name").ok_or(Code::PRECONDITION_FAILED)?;
        let partitions =
            lookup(properties, "super-stream").and_then(|it| self.super_streams.get(it));
        let is_this = |(partition, _): &(String, String)| *partition == self.streams[&stream].name;
        let partition = partitions.and_then(|partitions| partitions.iter().position(is_this));
        let group = (stream, name.to_owned());
        match self.groups.get(&group) {
            Some(known) if known.partition != partition => Err(Code::PRECONDITION_FAILED),
            _ => Ok(Membership { group, partition }),
        }
    }

    pub(super) fn join_group(&mut self, host: &mut Host, member: Member) {
        let subscription = &self.connections[&member.peer].subscriptions[&member.subscription];
        let Some(&Membership { ref group, partition }) = subscription.membership.as_ref() else {
            return;
        };
        let key = group.clone();
        let empty = Group { members: Vec::new(), partition, turn: Turn::Vacant };
        self.groups.entry(key.clone()).or_insert(empty).members.push(member);
        self.rebalance(host, &key);
    }

    /// A member that leaves is not told to step down, and its successor starts at once.
    pub(super) fn leave_groups(&mut self, host: &mut Host, is_leaving: impl Fn(Member) -> bool) {
        self.groups.retain(|_, group| {
            group.members.retain(|&member| !is_leaving(member));
            if matches!(group.turn, Turn::Active(it) | Turn::SteppingDown(it) if is_leaving(it)) {
                group.turn = Turn::Vacant;
            }
            !group.members.is_empty()
        });
        for key in self.groups.keys().cloned().collect::<Vec<_>>() {
            self.rebalance(host, &key);
        }
    }

    pub(super) fn take_update_answer(
        &mut self,
        host: &mut Host,
        peer: Peer,
        correlation: u32,
        start: Option<Offset>,
    ) -> Result<(), Breach> {
        let connection = self.connections.get_mut(&peer).expect("it has just sent a frame");
        let owed = connection.owed_answers.remove(&correlation);
        let (id, was_activated) = owed.ok_or_else(|| Breach::new("no ConsumerUpdate is open"))?;
        connection.set_timer(host, Due::Unanswered(peer, correlation), None);
        let Some(subscription) = connection.subscriptions.get_mut(&id) else { return Ok(()) };
        let Some(Membership { group: key, .. }) = &subscription.membership else { return Ok(()) };
        let group = self.groups.get_mut(key).expect("a group lasts as long as its members");
        let member = Member { peer, subscription: id };
        if group.turn == Turn::Active(member) {
            let log = &self.streams[&subscription.stream].log;
            subscription.position = Some(log.seek(start.unwrap_or(subscription.start)));
            self.deliver(host, peer, id);
        } else if group.turn == Turn::SteppingDown(member) && !was_activated {
            group.turn = Turn::Vacant;
            let key = key.clone();
            self.rebalance(host, &key);
        }
        Ok(())
    }

    fn rebalance(&mut self, host: &mut Host, key: &GroupKey) {
        let group = self.groups.get_mut(key).expect("the caller has just seen it");
        let due = group.members[group.partition.unwrap_or(0) % group.members.len()];
        let (Member { peer, subscription }, active) = match group.turn {
            Turn::Vacant => (due, true),
            Turn::Active(member) if member != due => (member, false),
            _ => return,
        };
        let told = Member { peer, subscription };
        group.turn = if active { Turn::Active(told) } else { Turn::SteppingDown(told) };
        let connection = self.connection(peer);
        connection.subscriptions.entry(subscription).and_modify(|it| it.position = None);
        let correlation = connection.next_correlation;
        connection.next_correlation += 1;
        connection.owed_answers.insert(correlation, (subscription, active));
        connection.set_timer(host, Due::Unanswered(peer, correlation), Some(ANSWER_TIME));
        connection.send(host, &ServerFrame::ConsumerUpdate { correlation, subscription, active });
    }
}
