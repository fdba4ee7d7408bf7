//! Running a scenario to its verdict, on one seed or on many.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::LazyLock;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{env, fmt, mem};

use tickmq_core::handle::lock;
use tickmq_core::time::Time;

use super::Sim;

const SEED_VARIABLE: &str = "TICKMQ_SEED";
const SEEDS_VARIABLE: &str = "TICKMQ_SEEDS";

/// More steps than this at one instant mean that some task never waits.
const MAX_STEPS_AN_INSTANT: u32 = 5_000_000;

/// What a scenario returns. Any error fails the run.
pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// A run that passed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Report {
    /// A digest of every frame and fault, with its time. The same seed gives the same hash.
    pub trace_hash: u64,
    /// How much virtual time the run took.
    pub elapsed: Duration,
}

/// A run that failed. It prints as its trace, its reason and the way to replay it.
#[derive(Clone, thiserror::Error)]
#[error(
    "{trace}seed {seed} failed after {elapsed:?}: {reason}\n\
     Replay it, with its whole trace, by setting {SEED_VARIABLE}={seed}"
)]
pub struct Failure {
    /// The seed.
    pub seed: u64,
    /// The virtual time of the failure.
    pub elapsed: Duration,
    /// The error, panic, breach or violation.
    pub reason: String,
    /// The last frames and faults, one a line. Empty in a replay, which prints them as they come.
    pub trace: String,
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\n{self}")
    }
}

/// Runs `scenario` once for each seed.
///
/// `TICKMQ_SEED=17` runs that seed alone and prints its whole trace. `TICKMQ_SEEDS=100000` or
/// `TICKMQ_SEEDS=5000..6000` replaces `seeds`.
///
/// # Panics
///
/// At the first seed that fails, with its [`Failure`].
#[track_caller]
pub fn simulate(seeds: Range<u64>, scenario: impl AsyncFn(Sim) -> Outcome) {
    let chosen = env::var(SEEDS_VARIABLE).ok().map(|text| {
        let (start, end) = text.split_once("..").unwrap_or(("0", &text));
        parse_seed(SEEDS_VARIABLE, start)..parse_seed(SEEDS_VARIABLE, end)
    });
    if let Some(seed) = replayed_seed() {
        Sim::new(seed).run(scenario);
        return;
    }
    for seed in chosen.unwrap_or(seeds) {
        Sim::new(seed).run(&scenario);
    }
}

pub(super) fn replayed_seed() -> Option<u64> {
    static SEED: LazyLock<Option<u64>> =
        LazyLock::new(|| env::var(SEED_VARIABLE).ok().map(|text| parse_seed(SEED_VARIABLE, &text)));
    *SEED
}

fn parse_seed(variable: &str, text: &str) -> u64 {
    text.parse().unwrap_or_else(|_| panic!("{variable} holds {text:?} where a number belongs"))
}

impl Sim {
    /// Runs `scenario` to its end, and then drops the tasks that are left.
    ///
    /// # Panics
    ///
    /// If the run fails, with its [`Failure`].
    #[track_caller]
    pub fn run(self, scenario: impl AsyncFnOnce(Sim) -> Outcome) -> Report {
        match self.try_run(scenario) {
            Ok(report) => report,
            Err(failure) => panic!("\n{failure}"),
        }
    }

    /// As [`run`](Self::run), but returns the failure.
    pub fn try_run(self, scenario: impl AsyncFnOnce(Sim) -> Outcome) -> Result<Report, Failure> {
        let verdict = catch_panic(|| self.drive(scenario(self.clone())));
        let cleared = catch_panic(|| {
            drop(self.invariants.take());
            self.executor.clear();
            Ok(())
        });
        let world = lock(&self.world);
        let elapsed = world.now - Time::ZERO;
        // A breach is the cause of whatever the scenario then saw.
        match world.failure.clone().map_or(verdict, Err).and(cleared) {
            Ok(()) => Ok(Report { trace_hash: world.trace.hash(), elapsed }),
            Err(reason) => {
                Err(Failure { seed: self.seed, elapsed, reason, trace: world.trace.latest() })
            }
        }
    }

    fn drive(&self, scenario: impl Future<Output = Outcome>) -> Result<(), String> {
        let mut scenario = pin!(scenario);
        let waker = self.executor.waker(0);
        waker.wake_by_ref();
        let (mut instant, mut steps, mut have_tasks_run) = (Time::ZERO, 0, false);
        loop {
            steps += 1;
            if steps > MAX_STEPS_AN_INSTANT {
                return Err("time cannot pass, because some task never waits".to_owned());
            }
            if let Some(task) = self.executor.next_ready() {
                have_tasks_run = true;
                if task != 0 {
                    self.executor.poll(task);
                } else if let Poll::Ready(outcome) =
                    scenario.as_mut().poll(&mut Context::from_waker(&waker))
                {
                    return outcome.map_err(|error| error.to_string());
                }
                continue;
            }
            if mem::take(&mut have_tasks_run) {
                let mut invariants = self.invariants.borrow_mut();
                invariants.iter_mut().try_for_each(|check| check()).map_err(|it| it.to_string())?;
                continue;
            }
            let mut world = lock(&self.world);
            if let Some(reason) = &world.failure {
                return Err(reason.clone());
            }
            if !world.advance() {
                return Err("the scenario waits for something that can never happen".to_owned());
            }
            if world.now - Time::ZERO > self.time_limit.get() {
                return Err("the scenario is still waiting at the time limit".to_owned());
            }
            if mem::replace(&mut instant, world.now) != instant {
                steps = 0;
            }
        }
    }
}

fn catch_panic(step: impl FnOnce() -> Result<(), String>) -> Result<(), String> {
    let describe = |panic: Box<dyn Any + Send>| {
        let owned = panic.downcast_ref::<String>().map(String::as_str);
        let text = owned.or_else(|| panic.downcast_ref::<&str>().copied());
        format!("panicked: {}", text.unwrap_or("with no message"))
    };
    catch_unwind(AssertUnwindSafe(step)).map_err(describe)?
}
