//! When to show a sign of life, and when to give a silent peer up.

use std::time::Duration;

use crate::time::Time;
use crate::{Error, ErrorKind, Result};

/// The idle timers of one connection. Any bytes count as a sign of life.
///
/// Traffic only ever moves [`Heartbeat::deadline`] later, so a timer set from it need not be
/// touched on each read and write.
#[derive(Debug)]
pub struct Heartbeat {
    interval: Duration,
    last_write: Time,
    /// `None` while the connection is left unread, when silence proves nothing.
    last_read: Option<Time>,
}

impl Heartbeat {
    /// Starts both timers. An interval of zero turns them off.
    pub fn new(interval: Duration, now: Time) -> Self {
        Self { interval, last_write: now, last_read: Some(now) }
    }

    /// Notes that bytes arrived.
    pub fn note_read(&mut self, now: Time) {
        self.last_read = self.last_read.map(|_| now);
    }

    /// Notes that bytes went out.
    pub fn note_write(&mut self, now: Time) {
        self.last_write = now;
    }

    /// Stops or restarts the watch for silence, as reads are paused or resumed.
    pub fn set_listening(&mut self, now: Time, listening: bool) {
        self.last_read = listening.then_some(now);
    }

    /// Whether to send a heartbeat now. Fails when the peer has been silent for two intervals.
    pub fn check(&mut self, now: Time) -> Result<bool> {
        if self.interval.is_zero() {
            return Ok(false);
        }
        if self.silence_deadline().is_some_and(|deadline| deadline <= now) {
            let silence = self.interval * 2;
            let message = format!("no heartbeat for {silence:?}: the broker is frozen or cut off");
            return Err(Error::new(ErrorKind::ConnectionLost, message));
        }
        let is_due = self.write_deadline() <= now;
        if is_due {
            self.last_write = now;
        }
        Ok(is_due)
    }

    /// When to call [`Heartbeat::check`] next.
    pub fn deadline(&self) -> Option<Time> {
        let write = self.write_deadline();
        (!self.interval.is_zero()).then(|| self.silence_deadline().map_or(write, |s| s.min(write)))
    }

    // Half the interval leaves the peer a margin for a late timer on this side.
    fn write_deadline(&self) -> Time {
        self.last_write + self.interval / 2
    }

    fn silence_deadline(&self) -> Option<Time> {
        self.last_read.map(|last| last + self.interval + self.interval)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Time {
        Time::ZERO + Duration::from_secs(seconds)
    }

    #[test]
    fn an_idle_connection_beats_and_a_silent_peer_is_dead_after_two_intervals() {
        let mut heartbeat = Heartbeat::new(Duration::from_secs(10), at(0));
        assert!(!heartbeat.check(at(4)).unwrap());
        assert!(heartbeat.check(at(5)).unwrap());
        heartbeat.note_read(at(6));
        assert!(heartbeat.check(at(25)).is_ok());
        assert_eq!(heartbeat.check(at(26)).unwrap_err().kind(), ErrorKind::ConnectionLost);
    }

    #[test]
    fn silence_does_not_count_while_reads_are_paused() {
        let mut heartbeat = Heartbeat::new(Duration::from_secs(10), at(0));
        heartbeat.set_listening(at(1), false);
        assert!(heartbeat.check(at(100)).unwrap());
        heartbeat.set_listening(at(100), true);
        assert!(heartbeat.check(at(119)).is_ok());
    }
}
