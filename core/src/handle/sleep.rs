//! Timers for handles, kept by the driver so that they work on every runtime.

use std::collections::BTreeMap;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::{Router, Shared, Wakes};
use crate::time::{Time, Timers};

/// Ready when its time has passed, counted from the first poll, or when the driver has stopped.
#[must_use = "futures do nothing unless awaited"]
pub struct Sleep {
    keeper: Arc<dyn AlarmKeeper>,
    duration: Duration,
    alarm: Option<u64>,
}

impl Sleep {
    pub(super) fn new(keeper: Arc<dyn AlarmKeeper>, duration: Duration) -> Self {
        Self { keeper, duration, alarm: None }
    }

    /// How long it lasts.
    pub fn duration(&self) -> Duration {
        self.duration
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Self { keeper, duration, alarm } = &mut *self;
        let deadline = alarm.is_none().then(|| keeper.now() + *duration);
        let mut result = Poll::Ready(());
        keeper.with_alarms(&mut |alarms| {
            *alarm = deadline.map_or(*alarm, |deadline| alarms.set(deadline));
            if let Some(waker) = alarm.and_then(|alarm| alarms.wakers.get_mut(&alarm)) {
                waker.clone_from(cx.waker());
                result = Poll::Pending;
            }
        });
        result
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        if let Some(alarm) = self.alarm {
            self.keeper.with_alarms(&mut |alarms| {
                alarms.timers.set(alarm, None);
                alarms.wakers.remove(&alarm);
            });
        }
    }
}

impl fmt::Debug for Sleep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sleep").field(&self.duration).finish()
    }
}

/// Hides the protocol from [`Sleep`].
pub(super) trait AlarmKeeper: Send + Sync {
    fn now(&self) -> Time;
    fn with_alarms(&self, step: &mut dyn FnMut(&mut Alarms));
}

impl<R: Router> AlarmKeeper for Shared<R> {
    fn now(&self) -> Time {
        self.now()
    }

    fn with_alarms(&self, step: &mut dyn FnMut(&mut Alarms)) {
        self.with(|core| step(&mut core.alarms));
    }
}

/// The sleeps that have not ended.
#[derive(Debug, Default)]
pub(super) struct Alarms {
    timers: Timers<u64>,
    wakers: BTreeMap<u64, Waker>,
    last_alarm: u64,
    is_stopped: bool,
}

impl Alarms {
    #[inline]
    pub(super) fn deadline(&self) -> Option<Time> {
        self.timers.deadline()
    }

    pub(super) fn ring(&mut self, now: Time, wakes: &mut Wakes) {
        while let Some(alarm) = self.timers.pop_due(now) {
            wakes.add(self.wakers.remove(&alarm));
        }
    }

    pub(super) fn stop(&mut self, wakes: &mut Wakes) {
        self.is_stopped = true;
        self.ring(Time::ZERO + Duration::MAX, wakes);
    }

    fn set(&mut self, deadline: Time) -> Option<u64> {
        if self.is_stopped {
            return None;
        }
        self.last_alarm += 1;
        self.timers.set(self.last_alarm, deadline);
        self.wakers.insert(self.last_alarm, Waker::noop().clone());
        Some(self.last_alarm)
    }
}
