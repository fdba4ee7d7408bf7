//! How many jobs a consumer fetches ahead.
//!
//! A fetched job's retry timer runs, and no other worker can have it. So a consumer holds only
//! what it will take in the next tenth of a second, and a slow one fetches one job at a time.

use std::time::Duration;

use crate::time::Time;
use crate::{Error, Result};

const HORIZON: Duration = Duration::from_millis(100);
/// The most that one measurement may raise the target by.
const MAX_GROWTH: usize = 4;

/// The bounds on a consumer's fetching.
///
/// ```
/// # use tickmq_core::disque::FetchLimits;
/// let on_demand = FetchLimits { prefetch: 1, ..FetchLimits::default() };
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FetchLimits {
    /// The most jobs that wait for the application. 1,000 by default.
    pub prefetch: usize,
    /// Reading stops while this many bytes of them wait. 8 MiB by default.
    pub max_unread_bytes: usize,
    /// The consumer ends after this many jobs, and fetches no more than that. None by default.
    pub total_jobs: Option<u64>,
}

impl FetchLimits {
    /// Fails if no job could ever be fetched.
    pub(super) fn validate(&self) -> Result<()> {
        if self.prefetch == 0 || self.max_unread_bytes == 0 {
            return Err(Error::invalid("prefetch and max_unread_bytes must be above zero"));
        }
        Ok(())
    }
}

impl Default for FetchLimits {
    fn default() -> Self {
        Self { prefetch: 1000, max_unread_bytes: 8 << 20, total_jobs: None }
    }
}

#[derive(Debug)]
pub(super) struct Prefetch {
    pub(super) limits: FetchLimits,
    /// The jobs to have at hand.
    target: usize,
    jobs_left: u64,
    last_job_bytes: usize,
    /// Whether the application has a job, which it is done with when it asks again.
    is_working: bool,
    /// The jobs that it has been done with since `busy_since`.
    done: usize,
    busy_since: Time,
}

impl Prefetch {
    pub(super) fn new(limits: FetchLimits) -> Self {
        Self {
            limits,
            target: 1,
            jobs_left: limits.total_jobs.unwrap_or(u64::MAX),
            last_job_bytes: 0,
            is_working: false,
            done: 0,
            busy_since: Time::ZERO,
        }
    }

    #[inline]
    pub(super) fn is_exhausted(&self) -> bool {
        self.jobs_left == 0
    }

    /// Notes that the application asked for a job.
    #[inline]
    pub(super) fn note_take(&mut self, got_one: bool) {
        self.done += usize::from(std::mem::replace(&mut self.is_working, got_one));
    }

    #[inline]
    pub(super) fn note_arrival(&mut self, now: Time, bytes: usize, was_awaited: bool) {
        self.jobs_left = self.jobs_left.saturating_sub(1);
        self.last_job_bytes = bytes;
        if was_awaited {
            self.busy_since = now;
        }
    }

    /// Whether to fetch before the application runs out, with this much still unread.
    #[inline]
    pub(super) fn is_low(&self, jobs: usize, bytes: usize) -> bool {
        self.target > 1 && jobs <= self.target / 2 && bytes <= self.limits.max_unread_bytes / 2
    }

    /// How many jobs to ask for now, given the pace since the last call. It may be none.
    pub(super) fn next_count(&mut self, now: Time, unread_jobs: usize) -> u32 {
        if self.done > 0 {
            let busy = (now - self.busy_since).as_nanos().max(1);
            let paced = self.done as u128 * HORIZON.as_nanos() / busy;
            let by_bytes = self.limits.max_unread_bytes / self.last_job_bytes.max(1);
            let most =
                self.limits.prefetch.min(by_bytes).min(self.target.saturating_mul(MAX_GROWTH));
            self.target = paced.min(most as u128).max(1) as usize;
            (self.done, self.busy_since) = (0, now);
        }
        let count = (self.target.saturating_sub(unread_jobs) as u64).min(self.jobs_left);
        count.try_into().unwrap_or(u32::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sizes of the first fetches for an application that takes `per_job` over each job.
    fn fetches(per_job: Duration, job_bytes: usize) -> Vec<u32> {
        let (mut prefetch, mut now) = (Prefetch::new(FetchLimits::default()), Time::ZERO);
        let fetch = |_| {
            let count = prefetch.next_count(now, 0);
            (0..count).for_each(|at| prefetch.note_arrival(now, job_bytes, at == 0));
            (0..=count).for_each(|at| prefetch.note_take(at < count));
            now = now + per_job * count;
            count
        };
        (0..7).map(fetch).collect()
    }

    #[test]
    fn a_consumer_fetches_what_it_takes_in_a_tenth_of_a_second_within_its_limits() {
        assert_eq!(fetches(Duration::from_secs(1), 100), [1; 7]);
        assert_eq!(fetches(Duration::from_millis(5), 100), [1, 4, 16, 20, 20, 20, 20]);
        assert_eq!(fetches(Duration::ZERO, 100), [1, 4, 16, 64, 256, 1000, 1000]);
        assert_eq!(fetches(Duration::ZERO, 1 << 20), [1, 4, 8, 8, 8, 8, 8]);
    }
}
