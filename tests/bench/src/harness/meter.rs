//! Measuring this process while it does a trial's work.

use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use tickmq_core::Statistics;
use tickmq_suite::memory::{allocations, peak_resident_bytes};

/// What one trial cost.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Sample {
    pub(super) messages: u64,
    pub(super) elapsed: Duration,
    pub(super) cpu: Duration,
    pub(super) allocations: u64,
    pub(super) wakeups: u64,
    pub(super) peak_bytes: u64,
    pub(super) p50: Option<Duration>,
    pub(super) p99: Option<Duration>,
    pub(super) syscalls: Option<u64>,
}

impl Sample {
    /// Notes the client's socket reads and writes.
    pub fn syscalls(self, count: u64) -> Self {
        Self { syscalls: Some(count), ..self }
    }

    /// Notes the socket reads and writes of a tickmq client.
    pub fn statistics(self, statistics: Statistics) -> Self {
        self.syscalls(statistics.reads + statistics.writes)
    }

    /// Corrects the number of messages, for work that counts them as it goes.
    pub fn messages(self, messages: u64) -> Self {
        Self { messages, ..self }
    }
}

/// A measurement under way.
#[derive(Debug)]
pub struct Meter {
    messages: u64,
    latencies: Vec<Duration>,
    start: Instant,
    before: Counters,
}

impl Meter {
    pub(super) fn start(messages: u64, is_timed: bool) -> Self {
        let latencies = Vec::with_capacity(if is_timed { messages as usize } else { 0 });
        Self { messages, latencies, before: Counters::now(), start: Instant::now() }
    }

    /// Notes how long one message took.
    #[inline]
    pub fn latency(&mut self, latency: Duration) {
        self.latencies.push(latency);
    }

    /// Ends the measurement.
    pub fn stop(mut self) -> Sample {
        let (elapsed, after) = (self.start.elapsed(), Counters::now());
        self.latencies.sort_unstable();
        let percentile = |p: usize| self.latencies.get(self.latencies.len() * p / 100).copied();
        Sample {
            messages: self.messages,
            elapsed,
            cpu: after.cpu - self.before.cpu,
            allocations: after.allocations - self.before.allocations,
            wakeups: after.wakeups - self.before.wakeups,
            peak_bytes: peak_resident_bytes(),
            p50: percentile(50),
            p99: percentile(99),
            syscalls: None,
        }
    }
}

#[derive(Debug)]
struct Counters {
    cpu: Duration,
    allocations: u64,
    wakeups: u64,
}

impl Counters {
    fn now() -> Self {
        let cpu = clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID).expect("Linux has this clock");
        let usage = getrusage(UsageWho::RUSAGE_SELF).expect("a process may read its own usage");
        let wakeups = usage.voluntary_context_switches() as u64;
        Self { cpu: cpu.into(), allocations: allocations(), wakeups }
    }
}
