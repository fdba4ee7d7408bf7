//! The simulation as a scenario sees it.

mod broker;
mod executor;
mod io;
mod network;
mod run;
mod site;
mod trace;
mod world;

use std::cell::{Cell, RefCell};
use std::fmt;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use tickmq_core::Operation;
use tickmq_core::driver::Connect;
use tickmq_core::handle::lock;
use tickmq_core::time::Time;

pub use self::broker::{Broker, Chaos, Fault};
use self::executor::Executor;
pub use self::executor::JoinHandle;
pub use self::network::{Network, random_duration};
pub use self::run::{Failure, Outcome, Report, simulate};
use self::trace::Trace;
pub use self::world::Sleep;
use self::world::{SharedWorld, World};
use crate::check::Violation;
use crate::model::Model;

type Invariant = Box<dyn FnMut() -> Result<(), Violation>>;

/// One simulated run: tasks, a virtual clock, a network and brokers. Clones share it.
///
/// Time passes only when every task waits, so an hour of sleep costs nothing.
///
/// ```
/// # use {std::time::Duration, tickmq_sim::Sim};
/// let report = Sim::new(7).run(async |sim| {
///     let nap = sim.spawn(sim.sleep(Duration::from_hours(1)));
///     nap.await;
///     Ok(())
/// });
/// assert_eq!(report.elapsed, Duration::from_hours(1));
/// ```
#[derive(Clone)]
pub struct Sim {
    seed: u64,
    world: SharedWorld,
    executor: Rc<Executor>,
    invariants: Rc<RefCell<Vec<Invariant>>>,
    time_limit: Rc<Cell<Duration>>,
}

impl Sim {
    /// A simulation in which everything follows from `seed`.
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let trace = Trace::new(run::replayed_seed() == Some(seed));
        Self {
            seed,
            executor: Rc::new(Executor::new(rng.fork())),
            world: Arc::new(Mutex::new(World::new(rng, trace))),
            invariants: Rc::default(),
            time_limit: Rc::new(Duration::from_secs(2 * 3600).into()),
        }
    }

    /// The seed.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// Starts a model broker.
    ///
    /// # Panics
    ///
    /// If one of its kind is running already.
    pub fn start<M: Model>(&self, model: M) -> Broker<M> {
        Broker::start(&self.world, model)
    }

    /// Connects with any protocol's `Config`, as an adapter's `connect` does.
    pub fn connect<C: Connect>(&self, config: C) -> Operation<C::Client> {
        match config.launch(io::SimIo::new(self.world.clone()), self.rng().u64(..)) {
            Ok((driver, connected)) => {
                self.spawn(driver);
                connected
            }
            Err(error) => Operation::new(async { Err(error) }),
        }
    }

    /// Runs `future` as a task, until it ends or the scenario does. Its panic fails the run.
    pub fn spawn<T: 'static>(&self, future: impl Future<Output = T> + 'static) -> JoinHandle<T> {
        self.executor.spawn(future)
    }

    /// Waits on the virtual clock.
    pub fn sleep(&self, duration: Duration) -> Sleep {
        Sleep::until(&self.world, |world| world.now + duration)
    }

    /// Waits for a time drawn from the seed, of at most `longest`.
    pub fn sleep_up_to(&self, longest: Duration) -> Sleep {
        let range = Duration::ZERO..=longest;
        Sleep::until(&self.world, |it| it.now + random_duration(&mut it.rng, &range))
    }

    /// The result of `future`, or `None` if it takes longer than `limit`.
    pub async fn timeout<F: IntoFuture>(&self, limit: Duration, future: F) -> Option<F::Output> {
        let expiry = async {
            self.sleep(limit).await;
            None
        };
        futures_lite::future::or(async { Some(future.await) }, expiry).await
    }

    /// The virtual time since the run began.
    pub fn elapsed(&self) -> Duration {
        lock(&self.world).now - Time::ZERO
    }

    /// A new random number generator that follows from the seed.
    pub fn rng(&self) -> Rng {
        lock(&self.world).rng.fork()
    }

    /// Replaces the network that the seed drew.
    pub fn set_network(&self, network: Network) {
        lock(&self.world).network = network;
    }

    /// Sets the virtual time after which the run fails as stuck. The default is two hours.
    pub fn set_time_limit(&self, limit: Duration) {
        self.time_limit.set(limit);
    }

    /// Adds a line to the trace.
    pub fn note(&self, text: impl fmt::Display) {
        let text = text.to_string();
        lock(&self.world).note(text);
    }

    /// Fails the run, from any task, unless it has failed already.
    pub fn fail(&self, reason: impl fmt::Display) {
        let reason = reason.to_string();
        lock(&self.world).failure.get_or_insert(reason);
    }

    /// Checks `invariant` whenever the tasks have run and time is about to pass.
    pub fn always(&self, invariant: impl FnMut() -> Result<(), Violation> + 'static) {
        self.invariants.borrow_mut().push(Box::new(invariant));
    }
}

impl fmt::Debug for Sim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sim").field("seed", &self.seed).finish_non_exhaustive()
    }
}
