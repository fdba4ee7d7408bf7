//! What the benchmarks of all protocols share.
//!
//! A [`Cell`] is one piece of work and the clients that do it. Each client's job runs in a process
//! of its own: it connects, starts a [`Meter`], does the [`Trial`]'s work and returns the
//! [`Sample`].

mod bodies;
mod cell;
mod chart;
mod load;
mod meter;
mod report;
mod runner;
mod target;
mod ticker;

pub use bodies::{Bodies, Check, Size};
pub use cell::{Cell, LIMIT, Load, Protocol, SHARED, Server, TICKMQ, Trial, tickmq_on};
pub use load::WINDOW;
pub use meter::{Meter, Sample};
pub use runner::main;
pub use target::{Metric, Target};

/// The result of anything in the benchmark. Strings convert to its error.
pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
