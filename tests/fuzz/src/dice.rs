//! Choices read from the front of the fuzzer's input.

use std::time::Duration;

use tickmq_core::SendLimits;

/// A source of choices. Once the input is used up, each is the first of its kind.
#[derive(Debug)]
pub struct Dice<'a>(&'a [u8]);

impl<'a> Dice<'a> {
    pub fn new(input: &'a [u8]) -> Self {
        Self(input)
    }

    pub fn rest(&self) -> &'a [u8] {
        self.0
    }

    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn flag(&mut self) -> bool {
        self.byte() % 2 == 1
    }

    /// A number below `bound`, which is at most 256.
    pub fn below(&mut self, bound: usize) -> usize {
        usize::from(self.byte()) % bound.max(1)
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// One of `choices`, unless there are none.
    pub fn any<T: Clone>(&mut self, choices: &[T]) -> Option<T> {
        choices.get(self.below(choices.len())).cloned()
    }

    /// Removes one of `choices`, unless there are none.
    pub fn take<T>(&mut self, choices: &mut Vec<T>) -> Option<T> {
        let at = self.below(choices.len());
        (at < choices.len()).then(|| choices.remove(at))
    }

    pub fn maybe<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.flag().then(|| make(self))
    }

    /// Up to `most` things.
    pub fn several<T>(&mut self, most: usize, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.below(most + 1)).map(|_| make(self)).collect()
    }

    /// Mostly small, as ids and counts are, and otherwise next to a power of two. Cut to a
    /// narrower type it is still small or at an edge.
    pub fn number(&mut self) -> u64 {
        match self.byte() {
            small @ ..192 => u64::from(small % 16),
            192..224 => self.byte().into(),
            224..240 => u64::MAX - self.below(4) as u64,
            _ => (1_u64 << self.below(64)).wrapping_add(self.below(3) as u64).wrapping_sub(1),
        }
    }

    /// Mostly `expected`.
    pub fn near(&mut self, expected: u64) -> u64 {
        match self.below(8) {
            ..6 => expected,
            6 => expected.wrapping_add(self.number()),
            _ => self.number(),
        }
    }

    pub fn duration(&mut self) -> Duration {
        Duration::from_millis(self.pick(&[1, 20, 100, 1_000, 3_000, 11_000, 40_000]))
    }

    /// Mostly a few bytes of the input; after a 255, as many as 16 little-endian bits say.
    pub fn bytes(&mut self) -> &'a [u8] {
        if self.byte() < 255 {
            return self.few_bytes();
        }
        let len = u16::from_le_bytes([self.byte(), self.byte()]);
        self.up_to(len.into())
    }

    /// Fewer than 32 bytes of the input.
    pub fn few_bytes(&mut self) -> &'a [u8] {
        let len = self.below(32);
        self.up_to(len)
    }

    /// Mostly one of two names, so that commands and frames meet.
    pub fn name(&mut self) -> String {
        match self.below(8) {
            ..4 => "a".to_owned(),
            4..7 => "b".to_owned(),
            _ => String::from_utf8_lossy(self.few_bytes()).into_owned(),
        }
    }

    /// A message's body, from empty to larger than a small frame.
    pub fn body(&mut self) -> &'static [u8] {
        &[b'x'; 9_000][..self.pick(&[5, 5, 5, 0, 1, 300, 1_100, 9_000])]
    }

    /// Limits that a short session can reach.
    pub fn send_limits(&mut self) -> SendLimits {
        SendLimits {
            max_messages: self.pick(&[100, 1, 3]),
            max_bytes: self.pick(&[1 << 20, 1, 2_000]),
            timeout: Duration::from_secs(self.pick(&[30, 1])),
        }
    }

    fn up_to(&mut self, len: usize) -> &'a [u8] {
        self.0.split_off(..len.min(self.0.len())).unwrap_or_default()
    }
}
