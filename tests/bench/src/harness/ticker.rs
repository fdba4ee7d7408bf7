//! A periodic timer, fine enough to pace single messages on each runtime.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use futures_lite::StreamExt;
use nix::errno::Errno;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use tickmq_suite::Runtime;
use tokio::io::unix::AsyncFd;

pub(super) enum Ticker {
    /// tokio's own timers round to a millisecond, which would turn a pace into bursts.
    Kernel(AsyncFd<OwnedFd>),
    Smol(smol::Timer),
    Park {
        next: Instant,
        period: Duration,
    },
}

impl Ticker {
    pub(super) fn new(runtime: Runtime, period: Duration) -> io::Result<Self> {
        Ok(match runtime {
            Runtime::TokioCurrent | Runtime::TokioMulti => {
                let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_NONBLOCK)?;
                timer.set(Expiration::Interval(period.into()), TimerSetTimeFlags::empty())?;
                let timer = timer.as_fd().try_clone_to_owned()?;
                // SAFETY: an `OwnedFd` stays open, and the same, for as long as it is owned.
                Self::Kernel(unsafe { AsyncFd::register(timer) }?)
            }
            Runtime::Smol | Runtime::SmolLocal | Runtime::AsyncStd => {
                Self::Smol(smol::Timer::interval(period))
            }
            Runtime::Blocking => Self::Park { next: Instant::now() + period, period },
        })
    }

    pub(super) async fn tick(&mut self) -> io::Result<()> {
        match self {
            Self::Kernel(timer) => {
                timer.readable().await?.clear_ready();
                match nix::unistd::read(timer.get_ref(), &mut [0; 8]) {
                    Ok(_) | Err(Errno::EAGAIN) => {}
                    Err(error) => return Err(error.into()),
                }
            }
            Self::Smol(timer) => _ = timer.next().await,
            // A confirm unparks the thread early, and the yield lets the caller see it.
            Self::Park { next, period } => {
                while let Some(left) = next.checked_duration_since(Instant::now()) {
                    std::thread::park_timeout(left);
                    futures_lite::future::yield_now().await;
                }
                *next += *period;
            }
        }
        Ok(())
    }
}
