//! What the clients' process holds, and whether that grows.

use std::time::{Duration, Instant};
use std::{fs, thread};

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

    /// Prints the peaks of each quarter, and compares the last with the first half's.
    pub fn is_flat(samples: &[Self]) -> bool {
        let grown = NAMES.iter().enumerate().filter(|&(figure, name)| {
            let peaks = [0, 1, 2, 3].map(|quarter| {
                let part = &samples[samples.len() * quarter / 4..samples.len() * (quarter + 1) / 4];
                part.iter().map(|sample| sample.0[figure]).max().unwrap_or(0)
            });
            println!("Peak {name} in each quarter: {peaks:?}");
            peaks[3] * 100 > peaks[0].max(peaks[1]) * (100 + TOLERATED_GROWTH_PERCENT)
        });
        grown.inspect(|(_, name)| println!("The {name} grew")).count() == 0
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
