//! The settings of one consumer.

use std::time::Duration;

use super::Config;
use super::config::millis;
use super::wire::Identify;
use crate::{Backoff, Endpoint, Error, Result};

/// The settings of one consumer. A client's consumer builder has a setter for each.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConsumerOptions {
    /// The most messages delivered and not yet settled, over all nsqd. 0 pauses. 1,000 by default.
    pub max_in_flight: usize,
    /// Deliveries stop while this many bytes wait for the application. 8 MiB by default.
    pub max_unread_bytes: usize,
    /// A message delivered more often is given up and handed over in an error. None by default.
    pub max_attempts: Option<u16>,
    /// How long nsqd waits for a message to be settled, from 1 s. By default as nsqd is set.
    pub message_timeout: Option<Duration>,
    /// Which messages have their timeout restarted without being asked.
    pub auto_touch: AutoTouch,
    /// The delay of a plain requeue, for each attempt so far. 90 s by default.
    pub requeue_delay: Duration,
    /// The longest delay of a plain requeue. 15 min by default.
    pub max_requeue_delay: Duration,
    /// The pauses after failures, or `None` to carry on. From 2 s up to 2 min by default.
    pub failure_backoff: Option<Backoff>,
    /// With fewer slots than nsqd, how long one without messages keeps its slot. 200 ms by default.
    pub idle_turn: Duration,
    /// With fewer slots than nsqd, how long any keeps its slot. 2 s by default.
    pub longest_turn: Duration,
    /// How much nsqd gathers before it writes, from 64 bytes; 0 is nothing. 64 KiB by default.
    pub output_buffer_bytes: usize,
    /// How long nsqd gathers before it writes. 25 ms by default, the least that nsqd takes.
    pub output_buffer_timeout: Duration,
    /// Takes this percentage, 1 to 99, and has nsqd **discard the rest** for the whole channel.
    pub lossy_sample_rate: Option<u8>,
    /// The nsqd to leave alone, although they are configured or nsqlookupd lists them.
    pub excluded: Vec<Endpoint>,
}

/// Which messages a consumer keeps from timing out. nsqd allows 15 min in all by default.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum AutoTouch {
    /// None.
    Never,
    /// Those that queue behind the one being handled, while the application makes progress.
    ///
    /// So a slow handler has a whole timeout for each, and a stuck one still lets its messages go.
    #[default]
    Queued,
    /// All that are not settled.
    All,
}

impl ConsumerOptions {
    /// Whether a message with this many attempts is to be given up.
    #[inline]
    pub fn gives_up(&self, attempts: u16) -> bool {
        self.max_attempts.is_some_and(|most| attempts > most)
    }

    pub(super) fn requeue_delay_after(&self, attempts: u16) -> Duration {
        self.requeue_delay.saturating_mul(attempts.into()).min(self.max_requeue_delay)
    }

    pub(super) fn identify(&self, config: &Config) -> Identify {
        let is_buffered = self.output_buffer_bytes > 0;
        Identify {
            output_buffer_size: Some(if is_buffered {
                self.output_buffer_bytes as i64
            } else {
                -1
            }),
            output_buffer_timeout: is_buffered.then(|| millis(self.output_buffer_timeout)),
            msg_timeout: self.message_timeout.map(millis),
            sample_rate: self.lossy_sample_rate.map(i64::from),
            ..config.identify()
        }
    }

    pub(super) fn validate(&self, config: &Config) -> Result<()> {
        let waits = [self.idle_turn, self.longest_turn, self.output_buffer_timeout];
        let problem = if config.heartbeat.is_zero() {
            "nsqd takes no consumer whose heartbeats are off"
        } else if self.max_unread_bytes == 0 || self.max_attempts == Some(0) {
            "max_unread_bytes and max_attempts must be above zero"
        } else if self.message_timeout.is_some_and(|timeout| timeout < Duration::from_secs(1)) {
            "nsqd takes no message timeout under 1 s"
        } else if waits.iter().any(Duration::is_zero) {
            "turns and the output buffer's timeout must be above zero"
        } else if !matches!(i32::try_from(self.output_buffer_bytes), Ok(0 | 64..)) {
            "the output buffer must be 0, or from 64 bytes to under 2 GiB"
        } else if matches!(self.lossy_sample_rate, Some(0 | 100..)) {
            "the sample rate must be from 1 to 99"
        } else {
            return Ok(());
        };
        Err(Error::invalid(problem))
    }
}

impl Default for ConsumerOptions {
    fn default() -> Self {
        Self {
            max_in_flight: 1000,
            max_unread_bytes: 8 << 20,
            max_attempts: None,
            message_timeout: None,
            auto_touch: AutoTouch::default(),
            requeue_delay: Duration::from_secs(90),
            max_requeue_delay: Duration::from_mins(15),
            failure_backoff: Some(Backoff {
                initial: Duration::from_secs(2),
                max: Duration::from_mins(2),
            }),
            idle_turn: Duration::from_millis(200),
            longest_turn: Duration::from_secs(2),
            output_buffer_bytes: 64 << 10,
            output_buffer_timeout: Duration::from_millis(25),
            lossy_sample_rate: None,
            excluded: Vec::new(),
        }
    }
}
