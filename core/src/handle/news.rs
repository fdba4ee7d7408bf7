//! A summary of what a connection's bytes meant.

use super::ledger::Ledger;

/// What came of some reads.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct News {
    pub(crate) bytes: usize,
    /// The sends that got their outcome.
    pub(crate) confirms: u64,
    /// The fewest sends that one of their producers still has open.
    pub(crate) fewest_awaited: Option<u64>,
    /// One of those producers has over half of its window free.
    pub(crate) has_much_room: bool,
    /// There was some other event, such as a delivery or a reply.
    pub(crate) has_other: bool,
}

impl News {
    /// Counts outcomes that `ledger` has just been given.
    pub(super) fn add_confirms(&mut self, count: u64, ledger: &Ledger) {
        let awaited = ledger.awaited();
        self.confirms += count;
        self.fewest_awaited = Some(self.fewest_awaited.map_or(awaited, |it| it.min(awaited)));
        self.has_much_room |= ledger.has_much_room();
    }
}
