//! What tests and benchmarks share: real brokers under their control, and a harness that runs one
//! scenario on every runtime. Start at [`scenarios!`] and [`rabbitmq::Node`].
//!
//! Everything here listens on loopback, and panics when it cannot do its job.

pub mod certificates;
#[cfg(feature = "disque")]
pub mod disque;
pub mod memory;
pub mod nsq;
pub mod programs;
pub mod rabbitmq;

#[cfg(all(doctest, feature = "stream", feature = "amqp", feature = "nsq", feature = "disque"))]
mod manual;
mod ports;
mod process;
mod proxy;
mod runtime;
mod scenario;
mod terminator;

pub use ports::{free_port, is_listening};
pub use process::{Process, TempDir, wait_until};
pub use proxy::{Flow, Proxy};
pub use runtime::{Runtime, Task};
pub use scenario::{Failure, Outcome, run_scenario, unique};
pub use terminator::Terminator;
