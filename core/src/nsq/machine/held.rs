//! The messages that one connection has delivered and the application has not settled.

use std::collections::VecDeque;

use crate::nsq::wire::{Envelope, MessageId};
use crate::time::Time;

/// Keyed by serial number, not by id: after a timeout nsqd delivers the same id again.
#[derive(Debug, Default)]
pub(super) struct Held {
    /// In order of delivery. The first is unsettled.
    entries: VecDeque<Entry>,
    unsettled: usize,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Entry {
    pub(super) serial: u64,
    pub(super) id: MessageId,
    pub(super) attempts: u16,
    pub(super) delivered: Time,
    /// When its timeout last started.
    pub(super) since: Time,
    is_settled: bool,
}

impl Held {
    pub(super) fn len(&self) -> usize {
        self.unsettled
    }

    #[inline]
    pub(super) fn push(&mut self, serial: u64, Envelope { id, attempts, .. }: Envelope, now: Time) {
        let entry = Entry { serial, id, attempts, delivered: now, since: now, is_settled: false };
        self.entries.push_back(entry);
        self.unsettled += 1;
    }

    #[inline]
    pub(super) fn get_mut(&mut self, serial: u64) -> Option<&mut Entry> {
        let at = match self.entries.front()?.serial == serial {
            true => 0,
            false => self.entries.binary_search_by_key(&serial, |entry| entry.serial).ok()?,
        };
        Some(&mut self.entries[at]).filter(|entry| !entry.is_settled)
    }

    #[inline]
    pub(super) fn take(&mut self, serial: u64) -> Option<Entry> {
        let entry = self.get_mut(serial)?;
        entry.is_settled = true;
        let entry = *entry;
        self.unsettled -= 1;
        while self.entries.pop_front_if(|entry| entry.is_settled).is_some() {}
        // One message held for long must not keep all those after it.
        if self.entries.len() > 2 * self.unsettled + 64 {
            self.entries.retain(|entry| !entry.is_settled);
        }
        Some(entry)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Entry> {
        self.entries.iter_mut().filter(|entry| !entry.is_settled)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_held_for_long_keeps_no_memory_of_those_after_it() {
        let envelope = Envelope { timestamp_nanos: 0, attempts: 1, id: MessageId::UNUSED };
        let mut held = Held::default();
        held.push(0, envelope, Time::ZERO);
        for serial in 1..10_000 {
            held.push(serial, envelope, Time::ZERO);
            assert_eq!(held.take(serial).map(|entry| entry.serial), Some(serial));
            assert!(held.take(serial).is_none());
        }
        assert!(held.entries.len() < 100);
        assert!(held.take(0).is_some());
    }
}
