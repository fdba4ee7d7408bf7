//! Keeping unread deliveries from holding on to read buffers that other traffic filled.

use bytes::Bytes;

/// How much other traffic may pass a waiting delivery before those behind it are copied.
const MAX_PASSING_BYTES: u64 = 4 << 20;

/// Counts the bytes that a consumer has yet to take.
///
/// A slice keeps its whole read buffer alive, so a few small deliveries on a busy connection could
/// hold any amount. Once the consumer is left behind, new ones are copied out. Those that are not
/// lie in at most two stretches of the connection's bytes: after this mark and after the last.
#[derive(Debug, Default)]
pub(crate) struct Backlog {
    bytes: usize,
    /// Where the connection was when the mark was set, plus the consumer's own bytes since.
    mark: u64,
    /// What is left of the bytes that were unread then. Once they are taken, the mark moves.
    marked_bytes: usize,
}

impl Backlog {
    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds a delivery that ended `position` bytes into its connection.
    #[inline]
    pub(crate) fn push(&mut self, delivery: &mut Bytes, position: u64) {
        self.bytes += delivery.len();
        if self.marked_bytes == 0 {
            (self.mark, self.marked_bytes) = (position, self.bytes);
            return;
        }
        self.mark += delivery.len() as u64;
        // A new connection may count from zero again.
        if position.abs_diff(self.mark) > MAX_PASSING_BYTES {
            *delivery = Bytes::copy_from_slice(delivery);
        }
    }

    /// Notes that the oldest `bytes` have been taken.
    #[inline]
    pub(crate) fn release(&mut self, bytes: usize) {
        self.bytes = self.bytes.saturating_sub(bytes);
        self.marked_bytes = self.marked_bytes.saturating_sub(bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1,000 deliveries are copied, if `other_bytes` come between two of them and the
    /// consumer stays `lag` deliveries behind.
    fn copies(own_bytes: usize, other_bytes: usize, lag: usize) -> usize {
        let (mut backlog, read) = (Backlog::default(), Bytes::from(vec![7; own_bytes]));
        let is_copied = |&number: &usize| {
            let mut delivery = read.clone();
            backlog.push(&mut delivery, (number * (own_bytes + other_bytes)) as u64);
            backlog.release(if number > lag { own_bytes } else { 0 });
            delivery.as_ptr() != read.as_ptr()
        };
        (1..=1000).filter(is_copied).count()
    }

    #[test]
    fn nothing_is_copied_for_a_consumer_that_keeps_up_or_is_alone() {
        assert_eq!(copies(100, 100 << 20, 0), 0);
        assert_eq!(copies(100_000, 100_000, 30), 0);
        assert_eq!(copies(100_000, 0, 1000), 0);
    }

    #[test]
    fn a_stalled_or_slow_consumer_keeps_few_slices_of_a_busy_connection() {
        assert_eq!(copies(100, 1 << 20, 1000), 995);
        assert_eq!(copies(100, 1 << 20, 99), 950);
    }
}
