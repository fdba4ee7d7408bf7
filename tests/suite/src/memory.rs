//! Measuring a process's allocations and memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::process::Command;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::{env, fs, thread};

use tickmq_core::bytes::Bytes;

use crate::Outcome;
use crate::programs::Run;

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);
static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

/// The system's allocator, counted. Install it with `#[global_allocator]`.
#[derive(Debug)]
pub struct CountingAllocator;

// SAFETY: every call goes unchanged to the system's allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        LIVE_BYTES.fetch_add(layout.size(), Relaxed);
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        LIVE_BYTES.fetch_add(layout.size(), Relaxed);
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        LIVE_BYTES.fetch_add(size.wrapping_sub(layout.size()), Relaxed);
        unsafe { System.realloc(pointer, layout, size) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The allocations and reallocations of all threads so far.
pub fn allocations() -> u64 {
    let count = ALLOCATIONS.load(Relaxed);
    assert!(count > 0, "CountingAllocator is not the global allocator");
    count
}

/// The bytes that are allocated now.
pub fn live_bytes() -> usize {
    let bytes = LIVE_BYTES.load(Relaxed);
    assert!(bytes > 0, "CountingAllocator is not the global allocator");
    bytes
}

/// Runs 128 rounds that each leave one small message unread beside `busy` bytes that are read, and
/// checks that memory does not grow with the latter.
pub async fn assert_trickle_holds_little(mut round: impl AsyncFnMut(Bytes) -> Outcome) -> Outcome {
    let busy = Bytes::from(vec![7; 500_000]);
    round(busy.clone()).await?;
    let before = live_bytes();
    for _ in 1..128 {
        round(busy.clone()).await?;
    }
    let growth = live_bytes().saturating_sub(before);
    println!("memory grew by {growth} bytes");
    assert!(growth < 20 << 20, "{growth} bytes");
    Ok(())
}

/// The most memory that this process has held at once. Linux only.
pub fn peak_resident_bytes() -> u64 {
    let status = fs::read_to_string("/proc/self/status").expect("Linux's /proc");
    let field = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    field.and_then(|kib| kib.trim().parse::<u64>().ok()).expect("a VmHWM line") << 10
}

/// Runs `measure` in a new process, where no other test or model broker disturbs its counts.
///
/// Call it as the whole body of a `#[test]`. `prepare` runs in this process. It returns something
/// to keep alive meanwhile, such as a broker, and a text for `measure`, such as that broker's URL.
pub fn in_own_process<T>(prepare: impl FnOnce() -> (T, String), measure: impl FnOnce(&str)) {
    const INPUT: &str = "TICKMQ_MEASURED_INPUT";
    if let Ok(input) = env::var(INPUT) {
        return measure(&input);
    }
    let test = thread::current().name().expect("a test's thread").to_owned();
    let (_kept, input) = prepare();
    let mut command = Command::new(env::current_exe().expect("the test program"));
    command.args([&test, "--exact", "--include-ignored", "--nocapture"]).env(INPUT, input);
    let report = command.run(b"").success();
    assert!(report.contains(" 1 passed"), "{test} did not run:\n{report}");
    print!("{report}");
}
