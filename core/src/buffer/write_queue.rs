//! Bytes waiting for a socket.

use std::collections::VecDeque;
use std::fmt;
use std::io::IoSlice;

use bytes::{Buf, Bytes, BytesMut};

use super::pool::Pool;

const MIN_SEGMENT_BYTES: usize = 512;
const MAX_SEGMENT_BYTES: usize = 256 << 10;

/// A queue of bytes that flattens small pieces and keeps large ones by reference.
///
/// Read it through [`Buf`]: `chunks_vectored` to write, then `advance`.
///
/// ```
/// # use tickmq_core::{buffer::WriteQueue, bytes::Buf};
/// let mut out = WriteQueue::default();
/// out.put_slice(b"PING");
/// assert_eq!(out.chunk(), b"PING");
/// ```
#[derive(Default)]
pub struct WriteQueue {
    sealed: VecDeque<Bytes>,
    sealed_bytes: usize,
    open: BytesMut,
    pool: Pool,
}

impl WriteQueue {
    /// The size from which a reference costs less than a copy.
    pub const SHARE_FROM_BYTES: usize = 4 << 10;

    /// The number of bytes waiting.
    #[inline]
    pub fn len(&self) -> usize {
        self.sealed_bytes + self.open.len()
    }

    /// Whether nothing is waiting.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The tail of the queue, to append to, with room for `additional` bytes.
    ///
    /// Appending more is correct too, but may allocate.
    #[inline]
    pub fn buffer(&mut self, additional: usize) -> &mut BytesMut {
        if self.open.capacity() - self.open.len() < additional {
            self.start_segment(additional);
        }
        &mut self.open
    }

    /// Appends a copy of `bytes`.
    #[inline]
    pub fn put_slice(&mut self, bytes: &[u8]) {
        self.buffer(bytes.len()).extend_from_slice(bytes);
    }

    /// Appends `bytes`, by reference if they are large.
    pub fn put_shared(&mut self, bytes: Bytes) {
        if bytes.len() < Self::SHARE_FROM_BYTES {
            return self.put_slice(&bytes);
        }
        self.seal();
        self.sealed_bytes += bytes.len();
        self.sealed.push_back(bytes);
    }

    /// Moves everything in `other` to the end of this queue.
    pub fn append(&mut self, other: &mut Self) {
        while let Some(segment) = other.pop_segment() {
            self.put_shared(segment);
        }
    }

    /// Removes the first contiguous piece.
    pub fn pop_segment(&mut self) -> Option<Bytes> {
        self.seal();
        self.sealed.pop_front().inspect(|segment| self.sealed_bytes -= segment.len())
    }

    fn seal(&mut self) {
        if !self.open.is_empty() {
            self.sealed_bytes += self.open.len();
            self.sealed.push_back(self.open.split().freeze());
        }
    }

    /// Segments start small and double only while several are in use, so that a trickle holds
    /// little memory however long it lasts.
    #[cold]
    fn start_segment(&mut self, at_least: usize) {
        self.seal();
        let mut size = self.pool.current_bytes();
        if size < MAX_SEGMENT_BYTES && self.pool.is_outgrown() {
            self.pool.forget_retired();
            size *= 2;
        }
        self.pool
            .renew(&mut self.open, size.clamp(MIN_SEGMENT_BYTES, MAX_SEGMENT_BYTES).max(at_least));
    }
}

impl Buf for WriteQueue {
    fn remaining(&self) -> usize {
        self.len()
    }

    fn chunk(&self) -> &[u8] {
        self.sealed.front().map_or(&self.open, |segment| segment)
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        let open = Some(&self.open[..]).filter(|open| !open.is_empty());
        let segments = self.sealed.iter().map(|segment| &segment[..]).chain(open);
        slices.iter_mut().zip(segments).map(|(slice, bytes)| *slice = IoSlice::new(bytes)).count()
    }

    fn advance(&mut self, mut count: usize) {
        while let Some(front) = self.sealed.front_mut() {
            let taken = count.min(front.len());
            self.sealed_bytes -= taken;
            count -= taken;
            if taken < front.len() {
                return front.advance(taken);
            }
            self.sealed.pop_front();
        }
        if count == self.open.len() { self.open.clear() } else { self.open.advance(count) }
    }
}

// The bytes may hold a password.
impl fmt::Debug for WriteQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WriteQueue({} bytes)", self.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn segments_grow_with_what_is_held_and_not_with_what_has_passed() {
        for (held, expected_bytes) in [(5, MIN_SEGMENT_BYTES), (10_000, MAX_SEGMENT_BYTES)] {
            let (mut queue, mut in_use) = (WriteQueue::default(), VecDeque::new());
            for _ in 0..20_000 {
                queue.put_slice(&[7; 100]);
                in_use.push_front(queue.pop_segment());
                in_use.truncate(held);
            }
            assert_eq!(queue.pool.current_bytes(), expected_bytes);
        }
    }

    #[test]
    fn a_free_segment_that_is_too_small_does_not_stop_the_growth() {
        let mut queue = WriteQueue::default();
        (0..10).for_each(|_| queue.put_slice(&[7; 100]));
        queue.advance(1000);
        (0..2000).for_each(|_| queue.put_slice(&[7; 1000]));
        assert_eq!(queue.pool.current_bytes(), MAX_SEGMENT_BYTES);
    }

    #[test]
    fn bytes_come_out_in_order_however_they_went_in() {
        let mut rng = fastrand::Rng::with_seed(7);
        let (mut queue, mut expected) = (WriteQueue::default(), VecDeque::new());
        for _ in 0..500 {
            let piece = vec![rng.u8(..); rng.usize(..10_000)];
            expected.extend(&piece);
            if rng.bool() {
                queue.put_slice(&piece)
            } else {
                queue.put_shared(piece.into())
            }
            let count = rng.usize(..=queue.len());
            let taken: Vec<u8> = expected.drain(..count).collect();
            assert_eq!(queue.copy_to_bytes(count), taken);
            assert_eq!(queue.len(), expected.len());
        }
    }
}
