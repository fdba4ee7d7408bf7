//! How long to wait before trying again.

use std::time::Duration;

use fastrand::Rng;

/// Delays that double up to a ceiling, with jitter so that clients do not return in step.
///
/// ```
/// # use {std::time::Duration, tickmq_core::Backoff};
/// let patient = Backoff { max: Duration::from_secs(30), ..Backoff::default() };
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Backoff {
    /// The ceiling of the first delay. 50 ms by default.
    pub initial: Duration,
    /// The ceiling of every delay. 1 s by default.
    pub max: Duration,
}

impl Backoff {
    /// The delay after `earlier_failures` in a row: between half of its ceiling and all of it.
    pub fn delay(&self, earlier_failures: u32, rng: &mut Rng) -> Duration {
        // A delay of zero would retry for ever without letting time pass.
        const SHORTEST: Duration = Duration::from_millis(1);
        let doubled = self.initial.max(SHORTEST).saturating_mul(1 << earlier_failures.min(31));
        doubled.min(self.max).max(SHORTEST) / 1000 * rng.u32(500..=1000)
    }
}

impl Default for Backoff {
    fn default() -> Self {
        Self { initial: Duration::from_millis(50), max: Duration::from_secs(1) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_ceiling() {
        let mut rng = Rng::with_seed(1);
        for (failures, ceiling_ms) in [(0, 50), (1, 100), (4, 800), (5, 1000), (u32::MAX, 1000)] {
            let delay_ms = Backoff::default().delay(failures, &mut rng).as_millis();
            assert!((ceiling_ms / 2..=ceiling_ms).contains(&delay_ms), "{failures}: {delay_ms}");
        }
    }
}
