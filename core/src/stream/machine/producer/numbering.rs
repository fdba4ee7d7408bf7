//! Which publishing id each of a producer's messages has.

use std::collections::{BTreeSet, VecDeque};
use std::ops::RangeInclusive;

use crate::window::{Ticket, Tickets};
use crate::{Error, Result};

#[derive(Debug)]
pub(super) struct Numbering {
    /// The highest id so far, here or on the broker.
    last_id: u64,
    /// Stretches in which ids and tickets rise together. Automatic ids make just one.
    stretches: VecDeque<Stretch>,
    /// Chosen ids that repeat or fall behind an earlier one.
    strays: BTreeSet<(u64, Ticket)>,
}

#[derive(Debug)]
struct Stretch {
    first_id: u64,
    first_ticket: u64,
    count: u64,
}

impl Numbering {
    pub(super) fn after(last_id: u64) -> Self {
        Self { last_id, stretches: VecDeque::new(), strays: BTreeSet::new() }
    }

    pub(super) fn last_id(&self) -> u64 {
        self.last_id
    }

    #[inline]
    pub(super) fn assign(&mut self, ticket: Ticket, chosen: Option<u64>) -> Result<u64> {
        let id = chosen.unwrap_or(self.last_id.saturating_add(1));
        if id == u64::MAX {
            return Err(Error::invalid("a publishing id must be below 2^64 - 1"));
        }
        self.last_id = self.last_id.max(id);
        match self.stretches.back_mut() {
            Some(last) if (last.end_id(), last.first_ticket + last.count) == (id, ticket.0) => {
                last.count += 1
            }
            Some(last) if id < last.end_id() => _ = self.strays.insert((id, ticket)),
            _ => {
                self.stretches.push_back(Stretch { first_id: id, first_ticket: ticket.0, count: 1 })
            }
        }
        Ok(id)
    }

    /// The id of an unsettled message of a producer whose ids are all automatic.
    pub(super) fn automatic_id(&self, ticket: Ticket) -> u64 {
        self.stretches.back().map_or(0, |only| only.first_id + (ticket.0 - only.first_ticket))
    }

    /// Every message that has one of `ids`.
    pub(super) fn tickets(&self, ids: RangeInclusive<u64>) -> impl Iterator<Item = Tickets> {
        let (low, high) = ids.into_inner();
        let first = self.stretches.partition_point(|stretch| stretch.end_id() <= low);
        let stretches = self.stretches.range(first..).take_while(move |s| s.first_id <= high);
        let strays = self.strays.range((low, Ticket(0))..=(high, Ticket(u64::MAX)));
        let in_stretches = stretches.map(move |stretch| {
            let ticket = |id: u64| {
                let id = id.clamp(stretch.first_id, stretch.end_id());
                Ticket(stretch.first_ticket + (id - stretch.first_id))
            };
            ticket(low)..ticket(high.saturating_add(1))
        });
        in_stretches.chain(strays.map(|&(_, ticket)| ticket..Ticket(ticket.0 + 1)))
    }

    pub(super) fn forget_below(&mut self, oldest: Ticket) {
        let gone = self.stretches.partition_point(|s| s.first_ticket + s.count <= oldest.0);
        self.stretches.drain(..gone);
        self.strays.retain(|&(_, ticket)| ticket >= oldest);
    }
}

impl Stretch {
    #[inline]
    fn end_id(&self) -> u64 {
        self.first_id + self.count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_confirm_finds_every_message_with_its_id_however_the_ids_were_chosen() {
        let mut numbering = Numbering::after(7);
        let chosen = [None, None, Some(20), Some(20), Some(9), None];
        let ids: Vec<_> =
            (0..).zip(chosen).map(|(n, id)| numbering.assign(Ticket(n), id).unwrap()).collect();
        assert_eq!(ids, [8, 9, 20, 20, 9, 21]);

        let tickets =
            |ids| numbering.tickets(ids).flat_map(|t| t.start.0..t.end.0).collect::<Vec<_>>();
        assert_eq!(tickets(20..=20), [2, 3]);
        assert_eq!(tickets(9..=19), [1, 4]);
        assert_eq!(tickets(21..=u64::MAX), [5]);
    }
}
