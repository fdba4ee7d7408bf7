//! The ways to run a client, behind one face.

use std::panic::{self, AssertUnwindSafe};
use std::pin::Pin;
use std::thread;
use std::time::Duration;

use futures_lite::{FutureExt, future};
use tickmq_blocking::Wait;
use tickmq_core::Operation;
use tickmq_core::driver::Connect;

/// A runtime and its adapter. Call its methods from within [`block_on`](Self::block_on).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Runtime {
    /// tokio's current-thread scheduler.
    TokioCurrent,
    /// tokio's multi-thread scheduler.
    TokioMulti,
    /// smol's global executor.
    Smol,
    /// A smol executor on the calling thread.
    SmolLocal,
    /// async-std.
    AsyncStd,
    /// Plain threads and `tickmq-blocking`.
    Blocking,
}

/// The result of a spawned task, or its panic. Dropping it lets the task run on.
pub type Task<T> = Pin<Box<dyn Future<Output = T> + Send>>;

thread_local!(static LOCAL: smol::LocalExecutor<'static> = const { smol::LocalExecutor::new() });

impl Runtime {
    /// Every runtime.
    pub const ALL: [Self; 6] = {
        use Runtime::*;
        [TokioCurrent, TokioMulti, Smol, SmolLocal, AsyncStd, Blocking]
    };

    /// Runs `future` to its end on this thread.
    pub fn block_on<T>(self, future: impl Future<Output = T>) -> T {
        use tokio::runtime::Builder;
        let tokio = |builder: &mut Builder| builder.enable_all().build().expect("a tokio runtime");
        match self {
            Self::TokioCurrent => tokio(&mut Builder::new_current_thread()).block_on(future),
            Self::TokioMulti => {
                tokio(Builder::new_multi_thread().worker_threads(2)).block_on(future)
            }
            Self::Smol => smol::block_on(future),
            Self::SmolLocal => LOCAL.with(|executor| smol::block_on(executor.run(future))),
            Self::AsyncStd => async_std::task::block_on(future),
            Self::Blocking => future.wait(),
        }
    }

    /// Connects through this runtime's adapter.
    pub fn connect<C: Connect>(self, config: C) -> Operation<C::Client> {
        match self {
            Self::TokioCurrent | Self::TokioMulti => tickmq_tokio::connect(config),
            Self::Smol => tickmq_smol::connect(config),
            Self::SmolLocal => tickmq_smol::connect_with(config, move |task| self.detach(task)),
            Self::AsyncStd => tickmq_smol::async_std::connect(config),
            Self::Blocking => tickmq_blocking::connect(config),
        }
    }

    /// Starts `future` as a task, or on a thread when blocking.
    pub fn spawn<T: Send + 'static>(
        self,
        future: impl Future<Output = T> + Send + 'static,
    ) -> Task<T> {
        let (sender, receiver) = smol::channel::bounded(1);
        self.detach(Box::pin(async move {
            let _ = sender.try_send(AssertUnwindSafe(future).catch_unwind().await);
        }));
        Box::pin(async move {
            let result = receiver.recv().await.expect("the task's result");
            result.unwrap_or_else(|payload| panic::resume_unwind(payload))
        })
    }

    /// Starts `work` on another thread, so that restarting a broker holds up no client.
    pub fn unblock<T: Send + 'static>(self, work: impl FnOnce() -> T + Send + 'static) -> Task<T> {
        Self::Blocking.spawn(async move { work() })
    }

    /// Lets `duration` pass.
    pub async fn sleep(self, duration: Duration) {
        match self {
            Self::TokioCurrent | Self::TokioMulti => tokio::time::sleep(duration).await,
            _ => _ = smol::Timer::after(duration).await,
        }
    }

    /// The output of `future`, or `None` if `limit` passes first.
    pub async fn timeout<F: IntoFuture>(self, limit: Duration, future: F) -> Option<F::Output> {
        let expiry = async {
            self.sleep(limit).await;
            None
        };
        future::or(async { Some(future.await) }, expiry).await
    }

    /// Waits until `condition` holds. The scenario's own deadline bounds the wait.
    pub async fn until(self, mut condition: impl AsyncFnMut() -> bool) {
        while !condition().await {
            self.sleep(Duration::from_millis(10)).await;
        }
    }

    fn detach(self, task: Task<()>) {
        match self {
            Self::TokioCurrent | Self::TokioMulti => drop(tokio::spawn(task)),
            Self::Smol => smol::spawn(task).detach(),
            Self::SmolLocal => LOCAL.with(|executor| executor.spawn(task).detach()),
            Self::AsyncStd => drop(async_std::task::spawn(task)),
            Self::Blocking => drop(thread::spawn(move || task.wait())),
        }
    }
}
