//! The benchmark's command line.

use std::process::ExitCode;

use tickmq_bench::harness;
use tickmq_suite::memory::CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn main() -> ExitCode {
    harness::main(&tickmq_bench::protocols()).unwrap_or_else(|error| {
        eprintln!("tickmq-bench: {error}");
        ExitCode::FAILURE
    })
}
