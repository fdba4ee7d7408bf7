//! The soak: Streams and AMQP on every runtime, against a real RabbitMQ that keeps failing.
//!
//! ```text
//! cargo run -p tickmq-suite --bin soak -- [MINUTES [SEED]]
//! ```
//!
//! It runs for 15 minutes by default, on Linux, with the RabbitMQ that `tests/run` installed. The
//! clients have a process of their own, so that its memory, threads and descriptors are all theirs.

mod clients;
mod faults;
mod lane;
mod usage;

use std::io::Read;
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use tickmq_suite::Proxy;
use tickmq_suite::memory::CountingAllocator;
use tickmq_suite::rabbitmq::Node;

use self::usage::Usage;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

const CLIENTS: &str = "--clients";

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    if let [flag, seed, stream_url, amqp_url] = &arguments[..]
        && flag == CLIENTS
    {
        return clients::run(seed.parse().expect("a seed"), stream_url, amqp_url);
    }
    let numbers: Result<Vec<u64>, _> = arguments.iter().map(|text| text.parse()).collect();
    match numbers.as_deref() {
        Ok([]) => soak(15, fastrand::u64(..1_000_000)),
        Ok(&[minutes @ (1..)]) => soak(minutes, fastrand::u64(..1_000_000)),
        Ok(&[minutes @ (1..), seed]) => soak(minutes, seed),
        _ => {
            eprintln!("usage: soak [MINUTES [SEED]]");
            ExitCode::FAILURE
        }
    }
}

fn soak(minutes: u64, seed: u64) -> ExitCode {
    let node = Node::start();
    println!("Soaking RabbitMQ {} for {minutes} min with the seed {seed}", node.version());
    let proxies = [node.ports.stream, node.ports.amqp].map(Proxy::to);
    let mut clients = Command::new(env::current_exe().expect("this program"))
        .args([CLIENTS, &seed.to_string()])
        .arg(format!("rabbitmq-stream://{}", proxies[0].endpoint()))
        .arg(format!("amqp://{}", proxies[1].endpoint()))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .expect("a process for the clients");
    let mut report = clients.stdout.take().expect("a pipe");
    report.read_exact(&mut [0]).expect("the clients say that they are ready");

    let (end, pid) = (Instant::now() + Duration::from_mins(minutes), clients.id());
    let samples = thread::scope(|scope| {
        let sampling = scope.spawn(|| Usage::sample_until(pid, end));
        faults::inflict(&node, &proxies, seed, || !sampling.is_finished());
        sampling.join().expect("the samples")
    });

    drop(clients.stdin.take());
    std::io::copy(&mut report, &mut std::io::stdout()).expect("the clients' report");
    let has_passed = clients.wait().expect("an exit status").success() && Usage::is_flat(&samples);
    println!("{}", if has_passed { "PASSED" } else { "FAILED" });
    if has_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
