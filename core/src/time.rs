//! Time as an input: instants, and a set of named timers.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Add, Sub};
use std::time::Duration;

/// An instant on a monotonic clock whose origin the caller chooses.
///
/// Arithmetic saturates, so `Duration::MAX` is a usable "never".
///
/// ```
/// # use {std::time::Duration, tickmq_core::time::Time};
/// let later = Time::ZERO + Duration::from_secs(2);
/// assert_eq!(later - Time::ZERO, Duration::from_secs(2));
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time {
    nanos: u64,
}

impl Time {
    /// The clock's origin. As a deadline it means "at once".
    pub const ZERO: Self = Self { nanos: 0 };
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        let nanos = u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX);
        Self { nanos: self.nanos.saturating_add(nanos) }
    }
}

impl Sub for Time {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.nanos.saturating_sub(earlier.nanos))
    }
}

/// The earlier of two optional deadlines.
#[inline]
pub fn earliest(first: Option<Time>, second: Option<Time>) -> Option<Time> {
    match (first, second) {
        (Some(first), Some(second)) => Some(first.min(second)),
        _ => first.or(second),
    }
}

/// At most one deadline for each key, with the earliest known in constant time.
#[derive(Debug)]
pub struct Timers<K> {
    by_key: BTreeMap<K, Time>,
    by_time: BTreeSet<(Time, K)>,
    earliest: Option<Time>,
}

impl<K: Ord + Copy> Timers<K> {
    /// Sets the deadline of `key`, or with `None` cancels it.
    pub fn set(&mut self, key: K, deadline: impl Into<Option<Time>>) {
        let deadline = deadline.into();
        let previous = match deadline {
            Some(deadline) => self.by_key.insert(key, deadline),
            None => self.by_key.remove(&key),
        };
        if previous == deadline {
            return;
        }
        if let Some(previous) = previous {
            self.by_time.remove(&(previous, key));
        }
        if let Some(deadline) = deadline {
            self.by_time.insert((deadline, key));
        }
        self.earliest = self.by_time.first().map(|&(deadline, _)| deadline);
    }

    /// Makes sure that `key` fires no later than `deadline`.
    pub fn set_no_later(&mut self, key: K, deadline: Time) {
        if self.by_key.get(&key).is_none_or(|&current| deadline < current) {
            self.set(key, deadline);
        }
    }

    /// Removes and returns the earliest key that is due.
    pub fn pop_due(&mut self, now: Time) -> Option<K> {
        let &(_, key) = self.by_time.first().filter(|&&(deadline, _)| deadline <= now)?;
        self.set(key, None);
        Some(key)
    }

    /// The earliest deadline.
    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        self.earliest
    }
}

impl<K> Default for Timers<K> {
    fn default() -> Self {
        Self { by_key: BTreeMap::new(), by_time: BTreeSet::new(), earliest: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timers_fire_in_order_at_their_latest_setting() {
        let at = |seconds| Time::ZERO + Duration::from_secs(seconds);
        let mut timers = Timers::default();
        timers.set('a', at(1));
        timers.set('b', at(2));
        timers.set('c', at(2));
        timers.set('a', at(3));
        timers.set_no_later('b', at(9));
        timers.set('c', None);
        assert_eq!(timers.deadline(), Some(at(2)));
        assert_eq!(timers.pop_due(at(1)), None);
        assert_eq!([(); 3].map(|()| timers.pop_due(at(3))), [Some('b'), Some('a'), None]);
    }
}
