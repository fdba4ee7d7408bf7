//! How much credit to send, and when.

use std::time::Duration;

use super::inbox::{Inbox, OVERHEAD_BYTES};
use crate::stream::{CreditPolicy, FlowControl};

const MAX_WINDOW: u64 = i16::MAX as u64;

#[derive(Debug)]
pub(super) struct Credit {
    flow: FlowControl,
    /// Credit that the broker has and has not used.
    granted: u64,
    /// Credit that the policy has released. The adaptive one computes it instead.
    allowed: u64,
    /// Chunks that were taken, whose credit the policy still holds back.
    earned: u64,
    /// A moving average. `None` until the first chunk.
    average_bytes: Option<u64>,
}

impl Credit {
    pub(super) fn new(flow: FlowControl) -> Self {
        Self {
            flow,
            granted: 0,
            allowed: flow.initial_credit.into(),
            earned: 0,
            average_bytes: None,
        }
    }

    /// How many chunks should be under way or unread.
    pub(super) fn target(&self) -> u16 {
        let adaptive = self.average_bytes.filter(|_| self.flow.policy == CreditPolicy::Adaptive);
        let to_fill =
            adaptive.map_or(0, |average| (self.flow.window_bytes as u64).div_ceil(average));
        to_fill.max(self.flow.initial_credit.into()).min(MAX_WINDOW) as u16
    }

    pub(super) fn note_chunk(&mut self, bytes: usize) {
        let bytes = (bytes as u64).max(1);
        self.granted = self.granted.saturating_sub(1);
        self.average_bytes =
            Some(self.average_bytes.map_or(bytes, |average| (average * 7 + bytes) / 8));
    }

    /// Skips the averaging, after chunks have outgrown it.
    pub(super) fn expect_chunks_of(&mut self, bytes: usize) {
        self.average_bytes = self.average_bytes.max(Some(bytes as u64));
    }

    /// Notes that the application took a chunk. Returns a delay if the policy's timer must start.
    pub(super) fn note_taken(&mut self) -> Option<Duration> {
        match self.flow.policy {
            CreditPolicy::Adaptive | CreditPolicy::Manual => {}
            CreditPolicy::EachChunk => self.allow(1),
            CreditPolicy::EveryChunks(chunks) => {
                self.earned += 1;
                // Waiting for more chunks than there is credit for would wait for ever.
                if self.earned >= chunks.min(self.flow.initial_credit).into() {
                    self.release_earned();
                }
            }
            CreditPolicy::Timer(delay) => {
                self.earned += 1;
                return (self.earned == 1).then_some(delay);
            }
        }
        None
    }

    pub(super) fn release_earned(&mut self) {
        let earned = std::mem::take(&mut self.earned);
        self.allow(earned);
    }

    /// Releases credit that the application granted, or whose chunks it will never see.
    pub(super) fn allow(&mut self, chunks: u64) {
        self.allowed = self.allowed.saturating_add(chunks);
    }

    /// The subscription has ended, and its credit with it.
    pub(super) fn forget_granted(&mut self) {
        let granted = std::mem::take(&mut self.granted);
        self.allow(granted);
    }

    /// The credit to send now, up to `max`.
    pub(super) fn take(&mut self, inbox: &Inbox, max: u16) -> u16 {
        if inbox.bytes() > self.flow.max_unread_bytes {
            return 0;
        }
        // No more than the hard bound has room for, if chunks stay as they are; but always one.
        let room = self.flow.max_buffered_bytes.saturating_sub(inbox.bytes()) as u64;
        let fitting =
            self.average_bytes.map_or(u64::MAX, |average| room / (average + OVERHEAD_BYTES as u64));
        let fitting = fitting.max(u64::from(inbox.chunks() == 0)).saturating_sub(self.granted);
        let credit = match self.flow.policy {
            CreditPolicy::Adaptive => {
                let target = u64::from(self.target());
                let missing =
                    target.saturating_sub(self.granted + inbox.chunks() as u64).min(fitting);
                // One frame for a quarter of the window, unless the broker is about to run out.
                if missing >= (target / 4).min(self.granted) { missing } else { 0 }
            }
            _ => self.allowed.min(fitting),
        };
        let credit = credit.min(max.into());
        self.allowed = self.allowed.saturating_sub(credit);
        self.granted += credit;
        credit as u16
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn target_after_a_chunk_of(bytes: usize, flow: FlowControl) -> u16 {
        let mut credit = Credit::new(flow);
        credit.note_chunk(bytes);
        credit.target()
    }

    #[test]
    fn the_adaptive_window_fills_its_bytes_between_the_initial_credit_and_32767() {
        let flow = FlowControl::default();
        assert_eq!(Credit::new(flow).target(), 10);
        assert_eq!(target_after_a_chunk_of(100, flow), 32_767);
        assert_eq!(target_after_a_chunk_of(100_000, flow), 84);
        assert_eq!(target_after_a_chunk_of(4 << 20, flow), 10);
        assert_eq!(target_after_a_chunk_of(100, FlowControl { window_bytes: 0, ..flow }), 10);
    }

    #[test]
    fn returning_credit_less_often_than_there_is_credit_does_not_stall() {
        let policy = CreditPolicy::EveryChunks(50);
        let mut credit =
            Credit::new(FlowControl { policy, initial_credit: 3, ..Default::default() });
        assert_eq!(credit.take(&Inbox::default(), 100), 3);
        let returned = [(); 3].map(|()| {
            credit.note_chunk(100);
            credit.note_taken();
            credit.take(&Inbox::default(), 100)
        });
        assert_eq!(returned, [0, 0, 3]);
    }
}
