//! What a protocol's module declares: its server, its work, its clients and their targets.

use std::any::Any;
use std::fmt;

use tickmq_core::buffer::WriteQueue;
use tickmq_suite::Runtime;

use super::{Bodies, Check, Meter, Metric, Result, Sample, Size, Target};

/// The name of tickmq on tokio's current-thread runtime, which most targets are about.
pub const TICKMQ: &str = "tickmq";
/// The name of tickmq when it is given its bodies as `Bytes`, and not as borrowed slices.
pub const SHARED: &str = "tickmq, from Bytes";
/// The name of the bare socket loop.
pub const LIMIT: &str = "limit";

/// What tickmq on `runtime` is called in reports and targets.
pub fn tickmq_on(runtime: Runtime) -> &'static str {
    match runtime {
        Runtime::TokioCurrent => TICKMQ,
        Runtime::TokioMulti => "tickmq, tokio multi-thread",
        Runtime::Smol => "tickmq, smol",
        Runtime::SmolLocal => "tickmq, smol on one thread",
        Runtime::AsyncStd => "tickmq, async-std",
        Runtime::Blocking => "tickmq, blocking",
    }
}

/// One protocol's benchmarks.
#[derive(Debug)]
pub struct Protocol {
    /// One word, such as `stream`, that starts the names of its cells.
    pub name: &'static str,
    /// Its heading in the report.
    pub title: &'static str,
    /// Starts its server, or gives `None` if that is not installed.
    pub start: fn() -> Result<Option<Server>>,
    /// Its cells. Every process calls this, and must get the same list.
    pub cells: fn() -> Vec<Cell>,
}

/// A running server.
#[derive(Debug)]
pub struct Server {
    /// Whatever its clients need to reach it: they get this as [`Trial::server`].
    pub addresses: Vec<String>,
    /// Dropped after the protocol's last cell.
    pub guard: Box<dyn Any>,
}

/// How fast a publisher sends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Load {
    /// As fast as [`WINDOW`](super::WINDOW) unconfirmed messages allow.
    FlatOut,
    /// Each after the confirm of the last.
    OneAtATime,
    /// This many a second.
    Paced(u32),
}

/// One client's turn at a cell.
#[derive(Debug, Clone)]
pub struct Trial {
    /// The server's [`addresses`](Server::addresses).
    pub server: Vec<String>,
    /// A name for the stream, queue or topic: fresh, unless the cell has [`Cell::before_all`].
    pub name: String,
    /// How many messages to move.
    pub messages: u64,
    /// Their size.
    pub size: Size,
    /// How fast to send them.
    pub load: Load,
    /// What to run on. Peers get [`Runtime::TokioCurrent`].
    pub runtime: Runtime,
}

impl Trial {
    /// The bodies to send.
    pub fn bodies(&self) -> Bodies {
        Bodies::new(self.size, 0)
    }

    /// The check that they all arrive, in order.
    pub fn check(&self) -> Check {
        Check::in_order(self.size, self.messages)
    }

    /// Starts measuring.
    pub fn meter(&self) -> Meter {
        Meter::start(self.messages, self.load != Load::FlatOut)
    }
}

pub(super) type Job<T> = Box<dyn Fn(&Trial) -> Result<T>>;

pub(super) struct Client {
    pub(super) name: String,
    pub(super) is_peer: bool,
    pub(super) runtime: Runtime,
    pub(super) times: u64,
    pub(super) job: Job<Sample>,
}

/// The steps around a cell's trials. They run in the parent process, unmeasured.
#[derive(Default)]
pub(super) struct Hooks {
    pub(super) before_all: Option<Job<()>>,
    pub(super) before_each: Option<Job<()>>,
    pub(super) after_each: Option<Job<()>>,
    pub(super) after_all: Option<Job<()>>,
}

/// One piece of work, and the clients that take turns at it.
pub struct Cell {
    pub(super) name: String,
    pub(super) is_headline: bool,
    pub(super) messages: u64,
    pub(super) size: Size,
    pub(super) load: Load,
    pub(super) clients: Vec<Client>,
    pub(super) targets: Vec<Target>,
    pub(super) hooks: Hooks,
}

macro_rules! hooks {
    ($($(#[$doc:meta])* $hook:ident,)*) => {$(
        $(#[$doc])*
        pub fn $hook(mut self, step: impl Fn(&Trial) -> Result + 'static) -> Self {
            self.hooks.$hook = Some(Box::new(step));
            self
        }
    )*};
}

impl Cell {
    /// A cell of the default run, judged by the targets that it is given.
    pub fn headline(name: impl Into<String>, messages: u64, size: Size) -> Self {
        Self { is_headline: true, ..Self::matrix(name, messages, size) }
    }

    /// A cell of `--matrix`. Flat out, tickmq must also match every peer's rate, and use half the
    /// best peer's CPU or be within 20% of the limit's.
    pub fn matrix(name: impl Into<String>, messages: u64, size: Size) -> Self {
        let (name, load) = (name.into(), Load::FlatOut);
        let (clients, targets, hooks) = Default::default();
        Self { name, is_headline: false, messages, size, load, clients, targets, hooks }
    }

    /// Sets the load, which is flat out otherwise.
    pub fn load(self, load: Load) -> Self {
        Self { load, ..self }
    }

    /// Whether its load is [`Load::Paced`].
    pub fn is_paced(&self) -> bool {
        matches!(self.load, Load::Paced(_))
    }

    /// Adds tickmq on tokio's current-thread runtime, as [`TICKMQ`].
    pub fn tickmq(self, job: impl AsyncFn(&Trial) -> Result<Sample> + 'static) -> Self {
        self.variant(TICKMQ, job)
    }

    /// Adds tickmq on every runtime. Flat out, each must be within 25% of tokio's CPU.
    pub fn tickmq_everywhere(
        mut self,
        job: impl AsyncFn(&Trial) -> Result<Sample> + Clone + 'static,
    ) -> Self {
        for runtime in Runtime::ALL {
            self = self.variant(tickmq_on(runtime), job.clone());
            self = self.edit_last(|client| client.runtime = runtime);
            let is_tokio = matches!(runtime, Runtime::TokioCurrent | Runtime::TokioMulti);
            if self.load == Load::FlatOut && !is_tokio {
                self = self.target(Metric::Cpu.at_most(1.25).of(TICKMQ).by(tickmq_on(runtime)));
            }
        }
        self
    }

    /// Adds another use of tickmq, on tokio's current-thread runtime, under its own name.
    pub fn variant(
        self,
        name: &str,
        job: impl AsyncFn(&Trial) -> Result<Sample> + 'static,
    ) -> Self {
        self.plain(name, move |trial| trial.runtime.block_on(job(trial)))
    }

    /// Adds tickmq as [`SHARED`], if the bodies are large enough to be kept by reference.
    pub fn shared(self, job: impl AsyncFn(&Trial) -> Result<Sample> + 'static) -> Self {
        let is_large = self.size.max() >= WriteQueue::SHARE_FROM_BYTES;
        if is_large { self.variant(SHARED, job) } else { self }
    }

    /// Adds a peer, on tokio's current-thread runtime.
    pub fn peer(self, name: &str, job: impl AsyncFn(&Trial) -> Result<Sample> + 'static) -> Self {
        self.variant(name, job).edit_last(|client| client.is_peer = true)
    }

    /// Adds a peer that needs no runtime.
    pub fn plain_peer(self, name: &str, job: impl Fn(&Trial) -> Result<Sample> + 'static) -> Self {
        self.plain(name, job).edit_last(|client| client.is_peer = true)
    }

    /// Adds the bare socket loop, as [`LIMIT`].
    pub fn limit(self, job: impl Fn(&Trial) -> Result<Sample> + 'static) -> Self {
        self.plain(LIMIT, job)
    }

    /// Adds a job that needs no runtime and is no peer, such as tickmq's bare core.
    pub fn plain(mut self, name: &str, job: impl Fn(&Trial) -> Result<Sample> + 'static) -> Self {
        let (name, job, runtime) = (name.to_owned(), Box::new(job), Runtime::TokioCurrent);
        self.clients.push(Client { name, is_peer: false, runtime, times: 1, job });
        self
    }

    /// Gives the client added last `times` as many messages.
    pub fn times(self, times: u64) -> Self {
        self.edit_last(|client| client.times = times)
    }

    /// Runs the client added last on `runtime`.
    pub fn on(self, runtime: Runtime) -> Self {
        self.edit_last(|client| client.runtime = runtime)
    }

    /// Adds a target.
    pub fn target(mut self, target: Target) -> Self {
        self.targets.push(target);
        self
    }

    hooks! {
        /// Stores data that every trial reads. They all get the same [`Trial::name`].
        before_all,
        /// Prepares one trial, as by filling a queue.
        before_each,
        /// Checks what one trial left, and removes it.
        after_each,
        /// Removes what [`Cell::before_all`] stored.
        after_all,
    }

    fn edit_last(mut self, edit: impl FnOnce(&mut Client)) -> Self {
        edit(self.clients.last_mut().expect("a client was added"));
        self
    }
}

impl fmt::Debug for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cell").field(&self.name).finish()
    }
}
