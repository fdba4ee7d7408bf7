//! Reading a flood of confirms in fewer turns.
//!
//! A broker confirms a few messages at a time, and a wake-up costs as much as hundreds of sends. A
//! sender that has outrun the broker waits in a long queue anyway, so a connection that brings
//! nothing but its confirms is left unread for a part of that wait. Writing goes on meanwhile.

use std::time::Duration;

use crate::handle::News;
use crate::time::Time;

/// A window that holds fewer sends than this is there to keep latency low.
const MIN_AWAITED: u64 = 256;
/// Behind a full socket, a few large messages make a long queue.
const MIN_AWAITED_BEHIND_FULL_SOCKET: u64 = 32;
/// A rest gathers one in this many of the awaited confirms. The others keep the broker busy.
const SHARE: u32 = 4;
/// Runtimes' timers are no finer.
const SHORTEST: Duration = Duration::from_millis(1);
/// The most that anything else on the connection is held up.
const LONGEST: Duration = Duration::from_millis(10);
/// What a rest gathers must fit the socket's buffer, or the buffer would set the pace.
const MAX_GATHERED_BYTES: usize = 32 << 10;
/// A rest costs a timer, so it must stand in for several reads.
const MIN_READS_SAVED: u32 = 3;
/// Brokers pause now and then. Past this, confirms come in bursts, or each waits for the last.
const MAX_FRUITLESS: u32 = 4;

/// Decides when one connection is left unread.
#[derive(Debug, Default)]
pub(super) struct Rests {
    dialed_at: Time,
    /// From the dial to the first bytes, through any proxy. This much of a confirm's delay is taken
    /// for distance and not for a queue: adding to it would only slow the sender.
    greeting: Option<Duration>,
    lap: Option<Lap>,
    /// Known once a lap has shown that resting pays.
    pace: Option<Pace>,
    current: Option<Rest>,
    /// How many rests in a row gathered fewer confirms than there were reads to save.
    fruitless: u32,
}

/// A stretch of nothing but confirms, over which their pace is measured.
#[derive(Debug)]
struct Lap {
    start: Time,
    confirms: u64,
    bytes: usize,
    reads: u32,
}

#[derive(Debug, Clone, Copy)]
struct Pace {
    per_confirm: Duration,
    per_buffer: Duration,
}

#[derive(Debug, Clone, Copy)]
struct Rest {
    half_way: Time,
    end: Time,
}

impl Rests {
    pub(super) fn new(dialed_at: Time) -> Self {
        Self { dialed_at, ..Self::default() }
    }

    /// Ends any rest. The next needs a new lap.
    pub(super) fn start_over(&mut self) {
        *self = Self { greeting: self.greeting, ..Self::new(self.dialed_at) };
    }

    /// When the connection is to be read again, if it rests.
    pub(super) fn end(&self) -> Option<Time> {
        self.current.map(|rest| rest.end)
    }

    /// Whether to leave it unread. From half-way on, a turn taken for a write saves the timer's.
    pub(super) fn is_too_early(&self, now: Time) -> bool {
        self.current.is_some_and(|rest| now < rest.half_way)
    }

    /// Takes what came of one turn's reads. Without a confirm, no further rest begins.
    pub(super) fn note(&mut self, now: Time, news: News, is_socket_full: bool) {
        if news.bytes > 0 {
            self.greeting.get_or_insert(now - self.dialed_at);
        }
        if self.current.take().is_some() {
            let is_fruitless = news.confirms < MIN_READS_SAVED.into();
            self.fruitless = if is_fruitless { self.fruitless + 1 } else { 0 };
        }
        let is_queueing = |awaited| match is_socket_full {
            true => awaited >= MIN_AWAITED_BEHIND_FULL_SOCKET,
            false => awaited >= MIN_AWAITED && !news.has_much_room,
        };
        let is_flood = !news.has_other && news.fewest_awaited.is_none_or(is_queueing);
        if !is_flood || self.fruitless == MAX_FRUITLESS {
            self.start_over();
        } else if let Some(awaited) = news.fewest_awaited {
            self.measure(now, news, awaited);
            let length = self.pace.and_then(|pace| self.length(pace, awaited));
            self.current =
                length.map(|length| Rest { half_way: now + length / 2, end: now + length });
        }
    }

    fn measure(&mut self, now: Time, news: News, awaited: u64) {
        if let Some(lap) = &mut self.lap {
            lap.confirms += news.confirms;
            lap.bytes = lap.bytes.saturating_add(news.bytes);
            lap.reads = lap.reads.saturating_add(1);
            if lap.confirms < awaited / u64::from(2 * SHARE) {
                return;
            }
            let (pace, read_gap) = (lap.pace(now), (now - lap.start) / lap.reads);
            let pays = |length| self.pace.is_some() || length / MIN_READS_SAVED >= read_gap;
            self.pace = self.length(pace, awaited).is_some_and(pays).then_some(pace);
        }
        self.lap = Some(Lap { start: now, confirms: 0, bytes: 0, reads: 0 });
    }

    fn length(&self, pace: Pace, awaited: u64) -> Option<Duration> {
        let delay = pace.per_confirm.saturating_mul(awaited.try_into().unwrap_or(u32::MAX));
        let queueing = delay.saturating_sub(self.greeting?);
        let length = (queueing / SHARE).min(pace.per_buffer).min(LONGEST);
        (length >= SHORTEST).then_some(length)
    }
}

impl Lap {
    fn pace(&self, now: Time) -> Pace {
        let elapsed = now - self.start;
        Pace {
            per_confirm: elapsed.div_f64(self.confirms as f64),
            per_buffer: elapsed.mul_f64(MAX_GATHERED_BYTES as f64 / self.bytes.max(1) as f64),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MICRO: Duration = Duration::from_micros(1);
    const MILLI: Duration = Duration::from_millis(1);

    /// A broker that sends `each` at every `gap`, to a sender that keeps its window as full.
    #[derive(Clone, Copy)]
    struct Flood {
        gap: Duration,
        each: News,
        is_socket_full: bool,
        greeting: Duration,
    }

    /// 50,000 confirms a second, with 2,000 awaited: a queue of 40 ms.
    const FLOOD: Flood = Flood {
        gap: Duration::from_micros(100),
        each: News {
            bytes: 21,
            confirms: 5,
            fewest_awaited: Some(2000),
            has_much_room: false,
            has_other: false,
        },
        is_socket_full: false,
        greeting: Duration::ZERO,
    };

    impl Flood {
        fn with(self, edit: impl FnOnce(&mut News)) -> Self {
            let mut each = self.each;
            edit(&mut each);
            Self { each, ..self }
        }

        /// The state after 500 turns, and the time of the last.
        fn run(self) -> (Rests, Time) {
            let (mut rests, mut now) = (Rests::new(Time::ZERO), Time::ZERO + self.greeting);
            rests.note(now, News { bytes: 1, ..News::default() }, false);
            for _ in 0..500 {
                let wait = rests.end().map_or(self.gap, |end| end - now);
                let arrivals = wait.as_nanos().div_ceil(self.gap.as_nanos()) as u32;
                now = now + self.gap * arrivals;
                let News { bytes, confirms, .. } = self.each;
                let (bytes, confirms) = (bytes * arrivals as usize, confirms * u64::from(arrivals));
                rests.note(now, News { bytes, confirms, ..self.each }, self.is_socket_full);
            }
            (rests, now)
        }

        fn rest_micros(self) -> Option<u128> {
            let (rests, now) = self.run();
            rests.end().map(|end| (end - now).as_micros())
        }
    }

    #[test]
    fn a_rest_is_a_quarter_of_the_queue_within_its_bounds() {
        let awaiting = |count| FLOOD.with(|it| it.fewest_awaited = Some(count));
        assert_eq!(awaiting(1000).rest_micros(), Some(5000));
        assert_eq!(awaiting(10_000).rest_micros(), Some(10_000));
        assert_eq!(Flood { greeting: 32 * MILLI, ..FLOOD }.rest_micros(), Some(2000));
        assert_eq!(FLOOD.with(|it| it.bytes = 1024).rest_micros(), Some(3200));
        let few_large = awaiting(200).with(|it| it.has_much_room = true);
        assert_eq!(Flood { is_socket_full: true, ..few_large }.rest_micros(), Some(1000));
    }

    #[test]
    fn there_is_none_unless_it_saves_reads_and_delays_only_a_long_queue() {
        for (flood, why) in [
            (FLOOD.with(|it| it.has_much_room = true), "the broker keeps up"),
            (FLOOD.with(|it| it.fewest_awaited = Some(255)), "the window is small"),
            (FLOOD.with(|it| it.has_other = true), "something else uses the connection"),
            (Flood { greeting: 40 * MILLI, ..FLOOD }, "the delay is the network's"),
            (Flood { gap: MICRO, ..FLOOD }, "the queue is short"),
            (Flood { gap: 4 * MILLI, ..FLOOD }, "reads are rare already"),
        ] {
            assert_eq!(flood.rest_micros(), None, "{why}");
        }
    }

    #[test]
    fn a_broker_that_goes_quiet_is_not_polled_and_its_pace_is_kept() {
        let (mut rests, now) = FLOOD.run();
        rests.note(now + LONGEST, News::default(), false);
        assert_eq!(rests.end(), None);
        rests.note(now + 2 * LONGEST, FLOOD.each, false);
        assert_eq!(rests.end(), Some(now + 3 * LONGEST));
    }

    #[test]
    fn confirms_that_wait_for_each_other_end_the_resting() {
        let (mut rests, mut turns) = (FLOOD.run().0, 0);
        while let Some(end) = rests.end().filter(|_| turns < 100) {
            rests.note(end, News { confirms: 1, ..FLOOD.each }, false);
            turns += 1;
        }
        assert_eq!(turns, MAX_FRUITLESS);
    }
}
