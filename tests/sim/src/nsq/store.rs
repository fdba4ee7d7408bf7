//! The topics and channels of one nsqd.

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use tickmq_core::bytes::Bytes;
use tickmq_core::nsq::MessageId;
use tickmq_core::nsq::wire::{Envelope, Name};
use tickmq_core::time::Time;

use crate::model::Peer;

#[derive(Debug, Default)]
pub(super) struct Topic {
    pub(super) channels: BTreeMap<Name, Channel>,
    /// Holds the messages of a topic without channels, and becomes its first.
    unclaimed: Channel,
    pub(super) published: Vec<Bytes>,
}

#[derive(Debug, Default)]
pub(super) struct Channel {
    pub(super) ready: VecDeque<Stored>,
    pub(super) deferred: Vec<(Time, Stored)>,
    pub(super) in_flight: BTreeMap<MessageId, Flight>,
    pub(super) finished: Vec<Bytes>,
    pub(super) subscribers: VecDeque<Peer>,
}

#[derive(Debug, Clone)]
pub(super) struct Stored {
    pub(super) envelope: Envelope,
    pub(super) body: Bytes,
}

/// A message that a connection has been given. It stays so when that connection ends.
#[derive(Debug)]
pub(super) struct Flight {
    pub(super) message: Stored,
    pub(super) owner: Peer,
    pub(super) delivered: Time,
    pub(super) deadline: Time,
}

impl Topic {
    /// Ids are counted for each topic of each node, so that equal ones meet in a client.
    pub(super) fn put(&mut self, body: Bytes, timestamp_nanos: i64, due: Option<Time>) {
        self.published.push(body.clone());
        let id = MessageId::new(format!("{:016x}", self.published.len()).as_bytes());
        let envelope = Envelope { timestamp_nanos, attempts: 0, id: id.expect("hex is visible") };
        let unclaimed = self.channels.is_empty().then_some(&mut self.unclaimed);
        for channel in self.channels.values_mut().chain(unclaimed) {
            channel.put(Stored { envelope, body: body.clone() }, due);
        }
    }

    pub(super) fn channel(&mut self, name: &Name) -> &mut Channel {
        self.channels.entry(name.clone()).or_insert_with(|| mem::take(&mut self.unclaimed))
    }

    /// Delays do not survive a restart.
    pub(super) fn restart(&mut self, loses_messages: bool) {
        for channel in self.channels.values_mut().chain([&mut self.unclaimed]) {
            let flights = mem::take(&mut channel.in_flight).into_values();
            channel.ready.extend(flights.map(|flight| flight.message));
            channel.ready.extend(channel.deferred.drain(..).map(|(_, message)| message));
            if loses_messages {
                channel.ready.clear();
            }
        }
    }
}

impl Channel {
    pub(super) fn put(&mut self, message: Stored, due: Option<Time>) {
        match due {
            Some(due) => self.deferred.push((due, message)),
            None => self.ready.push_back(message),
        }
    }

    /// Readies what is due, and returns the owner of each message that timed out.
    pub(super) fn scan(&mut self, now: Time) -> Vec<Peer> {
        let due = self.deferred.extract_if(.., |(due, _)| *due <= now);
        self.ready.extend(due.map(|(_, message)| message));
        let mut owners = Vec::new();
        self.in_flight.retain(|_, flight| {
            if flight.deadline <= now {
                owners.push(flight.owner);
                self.ready.push_back(flight.message.clone());
            }
            flight.deadline > now
        });
        owners
    }

    pub(super) fn next_due(&self) -> Option<Time> {
        let deadlines = self.in_flight.values().map(|flight| flight.deadline);
        deadlines.chain(self.deferred.iter().map(|&(due, _)| due)).min()
    }
}
