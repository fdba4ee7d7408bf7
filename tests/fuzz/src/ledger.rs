//! Checks that each send and each request gets exactly one outcome.

use std::collections::BTreeSet;

use tickmq_core::machine::{ProducerId, RequestId};
use tickmq_core::window::{Settled, Ticket};

/// What a machine has accepted, and what it has answered.
#[derive(Debug, Default)]
pub struct Ledger {
    asked: BTreeSet<RequestId>,
    answered: BTreeSet<RequestId>,
    unsettled: BTreeSet<(ProducerId, Ticket)>,
}

impl Ledger {
    pub fn ask(&mut self, request: RequestId) {
        assert!(self.asked.insert(request), "{request:?} is used twice");
    }

    /// A machine may also answer requests of its own, such as those of a graceful close.
    pub fn answer(&mut self, request: RequestId) {
        assert!(self.answered.insert(request), "{request:?} is answered twice");
    }

    pub fn send(&mut self, producer: ProducerId, ticket: Ticket) {
        assert!(self.unsettled.insert((producer, ticket)), "{ticket:?} is used twice");
    }

    pub fn settle(&mut self, producer: ProducerId, Settled { tickets, outcome }: &Settled) {
        if let Err(error) = outcome {
            assert!(error.fate().is_some(), "a failed send has no fate: {error}");
        }
        for ticket in (tickets.start.0..tickets.end.0).map(Ticket) {
            let was_open = self.unsettled.remove(&(producer, ticket));
            assert!(was_open, "{ticket:?} of {producer:?} is settled twice, or was never sent");
        }
    }

    pub(crate) fn is_balanced(&self) -> bool {
        self.unsettled.is_empty() && self.asked.is_subset(&self.answered)
    }
}
