//! tickmq for plain threads, with no async runtime.
//!
//! Code reads as it does on an async runtime, with [`.wait()`](Wait::wait) for `.await`. Each
//! client has one thread of its own, so heartbeats and confirms go on while the caller is busy.
//!
//! This crate re-exports `tickmq-core`. Each protocol is a feature and a module: `stream` (a
//! default), `amqp`, `nsq` and `disque`.

#![forbid(unsafe_code)]

mod reactor;
mod socket;
mod wait;

use tickmq_core::driver::Connect;
pub use tickmq_core::*;

use self::reactor::Reactor;
pub use self::wait::{Iter, Iterate, Wait};

/// Connects with any protocol's `Config`, and runs the client on a new thread.
///
/// The thread ends with the client. It does not hold up the end of the process, so `close` the
/// client first.
pub fn connect<C: Connect>(config: C) -> Operation<C::Client> {
    Operation::new(async move {
        let cannot_start =
            |error| Error::from_cause(ErrorKind::Connect, error).context("cannot start the client");
        let (reactor, io) = Reactor::new().map_err(cannot_start)?;
        let (driver, connected) = config.launch(io, fastrand::u64(..))?;
        let thread = std::thread::Builder::new().name("tickmq".to_owned());
        thread.spawn(move || reactor.run(driver)).map_err(cannot_start)?;
        connected.await
    })
}
