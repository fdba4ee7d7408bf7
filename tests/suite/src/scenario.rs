//! Turning one `async fn` into a test for each runtime and broker.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{panic, thread};

use futures_lite::FutureExt;

use crate::Runtime;

const DEADLINE: Duration = Duration::from_mins(2);

/// Makes tests named `SCENARIO::BROKER::RUNTIME`.
///
/// Each broker is a function of the test program's module `brokers`, and the scenario is given
/// what it returns. Tests on a broker whose name is not `model` or `model_cluster` are ignored
/// unless asked for, as `tests/run` does.
///
/// ```
/// use tickmq_suite::{Outcome, Runtime, scenarios};
///
/// mod brokers {
///     pub fn model() -> u16 { 1 }
///     pub fn rabbitmq() -> u16 { 2 }
/// }
///
/// scenarios!([model, rabbitmq]: a_task_gives_its_result);
/// // For what is too slow to repeat on every runtime:
/// // scenarios!([rabbitmq] on [smol]: a_restart_is_survived);
///
/// async fn a_task_gives_its_result(rt: Runtime, port: u16) -> Outcome {
///     assert_eq!(rt.spawn(async move { port }).await, port);
///     Ok(())
/// }
/// # fn main() {}
/// ```
#[macro_export]
#[allow(clippy::crate_in_macro_def, reason = "the brokers are the caller's")]
macro_rules! scenarios {
    ($brokers:tt: $($scenario:ident),+ $(,)?) => {
        $crate::scenarios!(
            $brokers on [tokio_current, tokio_multi, smol, async_std, blocking]: $($scenario),+
        );
    };
    ($brokers:tt on $runtimes:tt: $($scenario:ident),+ $(,)?) => {
        $(mod $scenario { $crate::scenarios!(@brokers $scenario $brokers $runtimes); })+
    };
    (@brokers $scenario:ident [$($broker:ident),+] $runtimes:tt) => {
        $(mod $broker { $crate::scenarios!(@runtimes $scenario $broker $runtimes); })+
    };
    (@runtimes $scenario:ident $broker:ident [$($runtime:ident),+]) => {
        $($crate::scenarios!(@test $broker fn $runtime() {
            let runtime = $crate::scenarios!(@runtime $runtime);
            $crate::run_scenario(runtime, crate::brokers::$broker(), super::super::$scenario);
        });)+
    };
    (@test model $test:item) => { #[test] $test };
    (@test model_cluster $test:item) => { #[test] $test };
    (@test $real:ident $test:item) => {
        #[test] #[ignore = "needs a real broker: use tests/run"] $test
    };
    (@runtime tokio_current) => { $crate::Runtime::TokioCurrent };
    (@runtime tokio_multi) => { $crate::Runtime::TokioMulti };
    (@runtime smol) => { $crate::Runtime::Smol };
    (@runtime async_std) => { $crate::Runtime::AsyncStd };
    (@runtime blocking) => { $crate::Runtime::Blocking };
}

/// The result of a scenario.
pub type Outcome<T = ()> = Result<T, Failure>;

/// Never exists: `?` panics on the way to making one, and so names the line that failed.
#[derive(Debug)]
pub enum Failure {}

impl<E: std::error::Error> From<E> for Failure {
    #[track_caller]
    fn from(error: E) -> Self {
        panic!("{error:?}")
    }
}

/// Runs `scenario`, and panics if it has not ended in two minutes, even if it blocks its thread.
pub fn run_scenario<B: Send + 'static, F: Future<Output = Outcome> + 'static>(
    runtime: Runtime,
    broker: B,
    scenario: impl FnOnce(Runtime, B) -> F + Send + 'static,
) {
    // Boxed, so that threads and runtimes are compiled once and not for each scenario.
    run_boxed(runtime, Box::new(move || scenario(runtime, broker).boxed_local()));
}

type Start = Box<dyn FnOnce() -> futures_lite::future::BoxedLocal<Outcome> + Send>;

fn run_boxed(runtime: Runtime, start: Start) {
    let (alive, ended) = mpsc::channel::<()>();
    let thread = thread::spawn(move || {
        let _alive = alive;
        let Ok(()) = runtime.block_on(async { start().await });
    });
    let has_hung = ended.recv_timeout(DEADLINE) == Err(RecvTimeoutError::Timeout);
    assert!(!has_hung, "the scenario did not end in {DEADLINE:?}");
    thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload));
}

/// `prefix` and a random ending, for a stream, queue or topic that no other test uses.
pub fn unique(prefix: &str) -> String {
    format!("{prefix}-{:012x}", fastrand::u64(..1 << 48))
}
