//! The character of the simulated network, and one direction of a connection over it.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::time::Duration;

use fastrand::Rng;
use tickmq_core::bytes::{Buf, BytesMut};
use tickmq_core::time::Time;

/// How the network behaves between faults. Each seed draws its own unless one is set.
#[derive(Debug, Clone)]
pub struct Network {
    /// How long bytes take, one way.
    pub latency: RangeInclusive<Duration>,
    /// The chance that a write is short, and that a read ends early, at any byte.
    pub split_chance: f64,
    /// The most that one read returns.
    pub max_read_bytes: usize,
    /// How much a connection holds unread in each direction before writes block.
    pub buffer_bytes: usize,
}

impl Network {
    /// A steady 100 µs each way, with whole reads and writes.
    pub const STEADY: Self = Self {
        latency: Duration::from_micros(100)..=Duration::from_micros(100),
        split_chance: 0.0,
        max_read_bytes: usize::MAX,
        buffer_bytes: 256 << 10,
    };

    pub(super) fn random(rng: &mut Rng) -> Self {
        let fastest = Duration::from_micros([20, 200, 2000][rng.usize(..3)]);
        Self {
            latency: fastest..=fastest * rng.u32(1..=10),
            split_chance: [0.0, 0.05, 0.4][rng.usize(..3)],
            max_read_bytes: usize::MAX,
            buffer_bytes: [16 << 10, 64 << 10, 256 << 10][rng.usize(..3)],
        }
    }

    pub(super) fn delay(&self, rng: &mut Rng) -> Duration {
        random_duration(rng, &self.latency)
    }

    /// How many of `len` bytes one call moves.
    fn portion(&self, rng: &mut Rng, len: usize) -> usize {
        if len > 1 && rng.f64() < self.split_chance { rng.usize(1..len) } else { len }
    }
}

/// A duration in `range`, to the microsecond.
pub fn random_duration(rng: &mut Rng, range: &RangeInclusive<Duration>) -> Duration {
    let micros = |duration: &Duration| u64::try_from(duration.as_micros()).unwrap_or(u64::MAX);
    Duration::from_micros(rng.u64(micros(range.start())..=micros(range.end())))
}

/// How a stream of bytes ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum End {
    Closed,
    Reset,
}

/// Bytes on their way in one direction.
#[derive(Debug, Default)]
pub(super) struct Pipe {
    bytes: BytesMut,
    /// How many of `bytes` have reached the reader's side.
    arrived: usize,
    /// When each further piece arrives. The end travels as a piece of no bytes.
    flights: VecDeque<(Time, usize)>,
    end: Option<End>,
    pub(super) is_stalled: bool,
}

impl Pipe {
    /// Takes what fits of `data`, or less, and says how much.
    pub(super) fn write<'a>(
        &mut self,
        network: &Network,
        rng: &mut Rng,
        now: Time,
        data: impl Iterator<Item = &'a [u8]> + Clone,
    ) -> usize {
        let offered: usize = data.clone().map(<[u8]>::len).sum();
        let count = network.portion(rng, offered.min(self.room(network)));
        let mut left = count;
        for piece in data {
            let taken = left.min(piece.len());
            self.bytes.extend_from_slice(&piece[..taken]);
            left -= taken;
        }
        if count > 0 {
            self.flights.push_back((now + network.delay(rng), count));
        }
        count
    }

    pub(super) fn room(&self, network: &Network) -> usize {
        network.buffer_bytes.saturating_sub(self.bytes.len())
    }

    /// Ends the stream after the bytes in it.
    pub(super) fn end(&mut self, arrival: Time, end: End) {
        if self.end.is_none() {
            self.end = Some(end);
            self.flights.push_back((arrival, 0));
        }
    }

    /// Ends the stream, and loses any amount of what is in flight.
    pub(super) fn cut(&mut self, rng: &mut Rng, arrival: Time, end: End) {
        let kept = rng.usize(..=self.bytes.len() - self.arrived);
        self.bytes.truncate(self.arrived + kept);
        self.flights.clear();
        self.flights.push_back((arrival, kept));
        self.end = Some(end);
    }

    pub(super) fn next_arrival(&self) -> Option<Time> {
        self.flights.front().filter(|_| !self.is_stalled).map(|&(time, _)| time)
    }

    /// Lands what is due, in order, and says whether anything was.
    pub(super) fn land(&mut self, now: Time) -> bool {
        let before = self.flights.len();
        while self.next_arrival().is_some_and(|time| time <= now) {
            self.arrived += self.flights.pop_front().map_or(0, |(_, count)| count);
        }
        self.flights.len() < before
    }

    pub(super) fn is_readable(&self) -> bool {
        self.arrived > 0
    }

    /// Moves some of what has arrived into the spare capacity of `buffer`.
    pub(super) fn read(
        &mut self,
        network: &Network,
        rng: &mut Rng,
        buffer: &mut BytesMut,
    ) -> usize {
        let most = self.arrived.min(buffer.capacity() - buffer.len()).min(network.max_read_bytes);
        let count = network.portion(rng, most);
        buffer.extend_from_slice(&self.bytes[..count]);
        self.bytes.advance(count);
        self.arrived -= count;
        count
    }

    pub(super) fn discard_arrived(&mut self) {
        self.bytes.advance(std::mem::take(&mut self.arrived));
    }

    /// The end, once it has reached the reader's side. Bytes may be unread before it.
    pub(super) fn arrived_end(&self) -> Option<End> {
        self.end.filter(|_| self.flights.is_empty())
    }

    pub(super) fn has_ended(&self) -> bool {
        self.end.is_some()
    }
}
