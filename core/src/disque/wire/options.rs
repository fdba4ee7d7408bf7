//! The options of ADDJOB, GETJOB and the scans.

use std::time::{Duration, SystemTime};

use bytes::Bytes;

use super::JobState;
use crate::{Error, Result};

/// How a job is added. A field that is `None` is left to the default.
///
/// The builders that add jobs have the same setters.
///
/// ```
/// # use {std::time::Duration, tickmq_core::disque::AddOptions};
/// let options = AddOptions::default().replicate(2).retry(Duration::from_millis(1500));
/// assert_eq!(options.retry_secs, Some(2));
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct AddOptions {
    /// See [`timeout`](Self::timeout).
    pub timeout_ms: Option<u32>,
    /// See [`replicate`](Self::replicate).
    pub replicate: Option<u16>,
    /// See [`delay`](Self::delay).
    pub delay_secs: Option<u32>,
    /// See [`retry`](Self::retry).
    pub retry_secs: Option<u32>,
    /// See [`ttl`](Self::ttl).
    pub ttl_secs: Option<u32>,
    /// See [`max_len`](Self::max_len).
    pub max_len: Option<u64>,
    /// See [`asynchronous`](Self::asynchronous).
    pub asynchronous: Option<bool>,
}

/// Gives a type the setters of [`AddOptions`], which it keeps at the given field.
macro_rules! add_option_setters {
    ($($field:ident).*) => {
        /// How long the node may wait for the job's copies: 5 s by default, and zero for as long
        /// as the job lives. Jobs pipelined behind it wait too.
        #[must_use = "this returns the changed value"]
        pub fn timeout(mut self, timeout: std::time::Duration) -> Self {
            self$(.$field)*.timeout_ms = Some($crate::disque::AddOptions::millis(timeout));
            self
        }

        /// How many nodes keep a copy. By default 3, or all if there are fewer. Nodes that are
        /// down count, so with three nodes set 2 to go on without one of them.
        #[must_use = "this returns the changed value"]
        pub fn replicate(mut self, copies: u16) -> Self {
            self$(.$field)*.replicate = Some(copies);
            self
        }

        /// How long until the job is first queued, rounded up to seconds.
        #[must_use = "this returns the changed value"]
        pub fn delay(mut self, delay: std::time::Duration) -> Self {
            self$(.$field)*.delay_secs = Some($crate::disque::AddOptions::seconds(delay));
            self
        }

        /// How often an unacknowledged job is queued again, rounded up to seconds. By default a
        /// tenth of the TTL, within 1 to 300 s. Zero delivers at most once, from a single copy.
        #[must_use = "this returns the changed value"]
        pub fn retry(mut self, retry: std::time::Duration) -> Self {
            self$(.$field)*.retry_secs = Some($crate::disque::AddOptions::seconds(retry));
            self
        }

        /// How long the job lives, delay included, rounded up to seconds. One day by default,
        /// and ten years at most.
        #[must_use = "this returns the changed value"]
        pub fn ttl(mut self, ttl: std::time::Duration) -> Self {
            self$(.$field)*.ttl_secs = Some($crate::disque::AddOptions::seconds(ttl));
            self
        }

        /// Refuses the job if the node already has this many queued.
        #[must_use = "this returns the changed value"]
        pub fn max_len(mut self, jobs: u64) -> Self {
            self$(.$field)*.max_len = Some(jobs);
            self
        }

        /// Whether the node confirms the job before its copies are made. Off by default.
        #[must_use = "this returns the changed value"]
        pub fn asynchronous(mut self, asynchronous: bool) -> Self {
            self$(.$field)*.asynchronous = Some(asynchronous);
            self
        }
    };
}
pub(crate) use add_option_setters;

impl AddOptions {
    /// The server's TTL where none is given.
    pub const DEFAULT_TTL_SECS: u32 = 86_400;
    /// The server's own zero would wait a whole TTL for a node that has just died.
    pub(super) const DEFAULT_TIMEOUT_MS: u32 = 5_000;
    /// The server keeps the expiry in 32 bits, and drops at once a job whose expiry overflows.
    const MAX_SECS: u32 = 3_650 * 86_400;

    add_option_setters!();

    /// These options, with `defaults` where they have none.
    #[must_use]
    pub(in crate::disque) fn or(self, defaults: &Self) -> Self {
        Self {
            timeout_ms: self.timeout_ms.or(defaults.timeout_ms),
            replicate: self.replicate.or(defaults.replicate),
            delay_secs: self.delay_secs.or(defaults.delay_secs),
            retry_secs: self.retry_secs.or(defaults.retry_secs),
            ttl_secs: self.ttl_secs.or(defaults.ttl_secs),
            max_len: self.max_len.or(defaults.max_len),
            asynchronous: self.asynchronous.or(defaults.asynchronous),
        }
    }

    /// These options for a job that is `due` at a time, with a TTL that counts from then.
    pub fn scheduled(self, due: SystemTime, now: SystemTime) -> Result<Self> {
        /// Allows for the caller's clock and the node's to differ.
        const TOLERANCE: Duration = Duration::from_secs(5);
        let delay = match due.duration_since(now).map_err(|past| past.duration()) {
            Ok(delay) => Self::seconds(delay),
            Err(past) if past <= TOLERANCE => 0,
            Err(past) => {
                let seconds = past.as_secs();
                return Err(Error::invalid(format!(
                    "by the node's clock that was {seconds} s ago"
                )));
            }
        };
        // WORKING is refused in the second half of the TTL, so by default the delay counts twice.
        let life = self.ttl_secs.unwrap_or(delay.saturating_add(Self::DEFAULT_TTL_SECS));
        Ok(Self { delay_secs: Some(delay), ttl_secs: Some(delay.saturating_add(life)), ..self })
    }

    /// The options as any cluster takes them, or why none would.
    pub fn checked(mut self) -> Result<Self> {
        let ttl = self.ttl_secs.unwrap_or(Self::DEFAULT_TTL_SECS);
        if self.retry_secs == Some(0) {
            self.replicate.get_or_insert(1);
        }
        let fault = if ttl == 0 || self.replicate == Some(0) || self.max_len == Some(0) {
            "ttl, replicate and max_len must be above zero"
        } else if ttl.max(self.retry_secs.unwrap_or(0)) > Self::MAX_SECS {
            "ttl and retry must be ten years at most"
        } else if self.delay_secs.is_some_and(|delay| delay >= ttl) {
            "the job would expire before its delay ends; raise its ttl"
        } else if self.retry_secs == Some(0) && self.replicate != Some(1) {
            "a job with a retry of zero must have exactly one copy"
        } else {
            return Ok(self);
        };
        Err(Error::invalid(fault))
    }

    /// The longest that a node may take over the ADDJOB.
    pub fn longest_block(&self) -> Duration {
        match self.timeout_ms.unwrap_or(Self::DEFAULT_TIMEOUT_MS) {
            _ if self.asynchronous == Some(true) => Duration::ZERO,
            0 => Duration::from_secs(self.ttl_secs.unwrap_or(Self::DEFAULT_TTL_SECS).into()),
            millis => Duration::from_millis(millis.into()),
        }
    }

    /// Rounds up, since zero has a meaning of its own.
    pub(in crate::disque) fn seconds(duration: Duration) -> u32 {
        duration.as_nanos().div_ceil(1_000_000_000).try_into().unwrap_or(u32::MAX)
    }

    pub(in crate::disque) fn millis(duration: Duration) -> u32 {
        duration.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u32::MAX)
    }
}

/// The options of one GETJOB.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct FetchOptions {
    /// Answer at once, also with nothing.
    pub no_hang: bool,
    /// How long to wait for a job. `None` and zero wait for ever.
    pub timeout_ms: Option<u32>,
    /// The most jobs to take, 1 by default.
    pub count: Option<u32>,
    /// Send each job's counters.
    pub with_counters: bool,
}

/// What QSCAN and JSCAN share.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ScanOptions {
    /// Where to go on, or zero to start.
    pub cursor: u64,
    /// About how many entries to look at, 100 by default.
    pub count: Option<u32>,
    /// Look at everything in one step, which stalls the node meanwhile.
    pub busy_loop: bool,
}

/// Which queues QSCAN lists.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct QueueFilter {
    /// Those with at least this many jobs.
    pub min_len: Option<u64>,
    /// Those with at most this many jobs.
    pub max_len: Option<u64>,
    /// Those that get at least this many jobs a second from other nodes.
    pub import_rate: Option<u64>,
}

/// Which jobs JSCAN lists, and how.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct JobFilter {
    /// Those of this queue.
    pub queue: Option<Bytes>,
    /// Those in any of these states, or all if there is none.
    pub states: Vec<JobState>,
    /// List what SHOW would, and not just ids.
    pub with_details: bool,
}
