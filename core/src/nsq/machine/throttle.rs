//! Backing off after failures: pause, try one message, and pause for longer or shorter.

use std::time::Duration;

use fastrand::Rng;

use super::Verdict;
use crate::Backoff;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Throttle {
    #[default]
    Open,
    /// A pause has begun, and waits to learn the time.
    Stopping {
        level: u32,
    },
    Waiting {
        level: u32,
    },
    Probing {
        level: u32,
    },
}

impl Throttle {
    /// How many of `max_in_flight` slots may be granted.
    pub(super) fn slots(self, max_in_flight: usize) -> usize {
        match self {
            Self::Open => max_in_flight,
            Self::Stopping { .. } | Self::Waiting { .. } => 0,
            Self::Probing { .. } => max_in_flight.min(1),
        }
    }

    /// The state after `verdict`. Results that come during a pause are of messages from before it.
    #[inline]
    pub(super) fn after(self, verdict: Verdict, backoff: Option<Backoff>) -> Self {
        match (self, verdict, backoff) {
            (Self::Open, Verdict::Requeue(_), Some(_)) => Self::Stopping { level: 0 },
            (Self::Probing { level: 0 }, Verdict::Finish, _) => Self::Open,
            (Self::Probing { level }, Verdict::Finish, _) => Self::Stopping { level: level - 1 },
            (Self::Probing { level }, Verdict::Requeue(_), Some(Backoff { initial, max })) => {
                // Levels past the ceiling would only lengthen the way back.
                let can_grow = level < 31 && initial.saturating_mul(1 << level) < max;
                Self::Stopping { level: level + u32::from(can_grow) }
            }
            (Self::Probing { level }, ..) => Self::Stopping { level },
            _ => self,
        }
    }

    /// Moves on when its timer fires, and says when that is to fire next.
    pub(super) fn on_timer(&mut self, backoff: Backoff, rng: &mut Rng) -> Option<Duration> {
        match *self {
            Self::Stopping { level } => {
                *self = Self::Waiting { level };
                return Some(backoff.delay(level, rng));
            }
            Self::Waiting { level } => *self = Self::Probing { level },
            Self::Open | Self::Probing { .. } => {}
        }
        None
    }
}
