//! Numbered bodies to send, and the check of those received.

use std::hint::black_box;

use tickmq_core::bytes::Bytes;

use super::Result;

/// The sizes of [`Size::Mixed`], in turn: mostly small, with a long tail.
const MIXED: [usize; 32] = [
    120, 37, 900, 260, 8, 75, 4_100, 180, 510, 23, 1_400, 96, 255, 61, 12_000, 330, 140, 700, 45,
    2_300, 210, 16, 88, 256, 1_000, 150, 31, 420, 47_000, 110, 64, 3_000,
];

/// How long bodies are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Size {
    /// This many bytes each.
    Bytes(usize),
    /// From 8 B to 47 kB, 2.4 kB on average.
    Mixed,
}

impl Size {
    /// The length of the body numbered `number`.
    #[inline]
    pub fn of(self, number: u64) -> usize {
        match self {
            Self::Bytes(len) => len,
            Self::Mixed => MIXED[number as usize % MIXED.len()],
        }
    }

    /// The average length.
    pub fn mean(self) -> usize {
        (0..MIXED.len() as u64).map(|number| self.of(number)).sum::<usize>() / MIXED.len()
    }

    pub(super) fn max(self) -> usize {
        (0..MIXED.len() as u64).map(|number| self.of(number)).max().unwrap_or(0)
    }
}

/// A source of bodies. Each of 8 bytes or more starts with its number.
#[derive(Debug, Clone)]
pub struct Bodies {
    size: Size,
    number: u64,
    buffer: Vec<u8>,
}

impl Bodies {
    /// Bodies numbered from `first`.
    pub fn new(size: Size, first: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        let buffer = (0..size.max().max(8)).map(|_| rng.alphanumeric() as u8).collect();
        Self { size, number: first, buffer }
    }

    /// The next body.
    #[inline]
    pub fn next_body(&mut self) -> &[u8] {
        self.buffer[..8].copy_from_slice(&self.number.to_le_bytes());
        self.number += 1;
        &self.buffer[..self.size.of(self.number - 1)]
    }
}

/// The same for a program that holds its payloads as `Bytes`: overlapping slices of one buffer,
/// which is as likely to be in the cache as that of [`Bodies`].
pub(super) fn shared_bodies(size: Size, count: u64) -> impl Iterator<Item = Bytes> {
    let numbers = 0..count + size.max().div_ceil(8) as u64;
    let buffer = Bytes::from_iter(numbers.flat_map(u64::to_le_bytes));
    (0..count).map(move |number| {
        let start = 8 * number as usize;
        buffer.slice(start..start + size.of(number))
    })
}

/// Touches each received body, and checks the count, the lengths and the order.
#[derive(Debug)]
pub struct Check {
    size: Size,
    expected: u64,
    received: u64,
    /// A bit for each number, where the order is free.
    seen: Option<Vec<u64>>,
}

impl Check {
    /// Expects `count` bodies, in the order of their numbers.
    pub fn in_order(size: Size, count: u64) -> Self {
        Self { size, expected: count, received: 0, seen: None }
    }

    /// Expects each of `count` bodies once, for servers that promise no order.
    pub fn any_order(size: Size, count: u64) -> Self {
        Self { seen: Some(vec![0; count.div_ceil(64) as usize]), ..Self::in_order(size, count) }
    }

    /// Whether more bodies are expected.
    #[inline]
    pub fn wants_more(&self) -> bool {
        self.received < self.expected
    }

    /// Takes one body.
    #[inline]
    pub fn body(&mut self, body: &[u8]) -> Result {
        let stamped = body.first_chunk().map(|number| u64::from_le_bytes(*number));
        let number = stamped.unwrap_or(self.received);
        let is_due = number < self.expected
            && match &mut self.seen {
                None => number == self.received,
                Some(seen) => {
                    let (word, bit) = (&mut seen[number as usize / 64], 1 << (number % 64));
                    std::mem::replace(word, *word | bit) & bit == 0
                }
            };
        if !is_due || body.len() != self.size.of(number) {
            return self.unexpected(number, body.len());
        }
        black_box(body.last().copied());
        self.received += 1;
        Ok(())
    }

    /// Counts as received the next bodies, as long as their numbers are ones that will not come.
    #[inline]
    pub fn skip_while(&mut self, will_not_come: impl Fn(u64) -> bool) {
        while self.wants_more() && will_not_come(self.received) {
            self.received += 1;
        }
    }

    #[cold]
    fn unexpected(&self, number: u64, len: usize) -> Result {
        let Self { received, expected, .. } = self;
        Err(format!("body {number}, of {len} bytes, came after {received} of {expected}").into())
    }
}
