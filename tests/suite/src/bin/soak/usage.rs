//! What the clients' process holds, and whether that grows.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, thread};

use tickmq_suite::memory::live_bytes;

const NAMES: [&str; 3] = ["resident KiB", "threads", "descriptors"];
/// Allows for connections that overlap during a repair, and for buffers that grow in steps.
const TOLERATED_GROWTH_PERCENT: u64 = 15;

/// One figure for each of `NAMES`.
pub struct Usage([u64; 3]);

impl Usage {
    /// One sample a second, until `end` or until the process is gone.
    pub fn sample_until(pid: u32, end: Instant) -> Vec<Self> {
        let mut samples = Vec::new();
        while let Some(sample) = Self::of(pid).filter(|_| Instant::now() < end) {
            samples.push(sample);
            thread::sleep(Duration::from_secs(1));
        }
        samples
    }

    /// Whether every figure stays level.
    pub fn is_flat(samples: &[Self]) -> bool {
        let grown = NAMES.iter().enumerate().filter(|&(figure, name)| {
            has_grown(name, &Vec::from_iter(samples.iter().map(|sample| sample.0[figure])))
        });
        grown.count() == 0
    }

    fn of(pid: u32) -> Option<Self> {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let field = |name| {
            let value = status.lines().find_map(|line| line.strip_prefix(name))?;
            value.split_whitespace().next()?.parse().ok()
        };
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.count() as u64;
        Some(Self([field("VmRSS:")?, field("Threads:")?, descriptors]))
    }
}

/// Samples this process's heap above `baseline`, in which a leak shows sooner than in its pages.
pub fn is_heap_flat(baseline: usize, is_over: &AtomicBool) -> bool {
    let mut samples = Vec::with_capacity(4096);
    while !is_over.load(Relaxed) {
        samples.push(live_bytes().saturating_sub(baseline) as u64 >> 10);
        thread::sleep(Duration::from_secs(1));
    }
    !has_grown("heap KiB", &samples)
}

/// Prints the peaks of each quarter, and compares the last with the first half's.
fn has_grown(name: &str, samples: &[u64]) -> bool {
    let peaks = [0, 1, 2, 3].map(|quarter| {
        let part = &samples[samples.len() * quarter / 4..samples.len() * (quarter + 1) / 4];
        part.iter().copied().max().unwrap_or(0)
    });
    let has_grown = peaks[3] * 100 > peaks[0].max(peaks[1]) * (100 + TOLERATED_GROWTH_PERCENT);
    println!("Peak {name} in each quarter: {peaks:?}{}", if has_grown { ", GROWING" } else { "" });
    has_grown
}
