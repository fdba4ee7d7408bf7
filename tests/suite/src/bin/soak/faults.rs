//! The faults, drawn from the seed.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use tickmq_suite::rabbitmq::Node;
use tickmq_suite::{Flow, Proxy};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    Freeze,
    Cut,
    /// Messages, credit and acknowledgements vanish on their way.
    LoseRequests,
    /// Confirms and deliveries vanish on their way.
    LoseReplies,
}

/// Alternates faults and calm while `goes_on`, and leaves everything in working order.
pub fn inflict(node: &Node, proxies: &[Proxy], seed: u64, goes_on: impl Fn() -> bool) {
    use Fault::{Cut, Freeze, Kill, LoseReplies, LoseRequests};
    let (mut rng, start) = (Rng::with_seed(seed), Instant::now());
    let mut counts = BTreeMap::<Fault, u32>::new();
    while goes_on() {
        let kinds = [Kill, Freeze, Freeze, Cut, Cut, Cut, LoseRequests, LoseReplies];
        let (fault, length) = (kinds[rng.usize(..kinds.len())], short_or_long(&mut rng));
        println!("{:>5} s: {fault:?}", start.elapsed().as_secs());
        *counts.entry(fault).or_default() += 1;
        match fault {
            Kill => node.restart(),
            Freeze => {
                node.freeze();
                sleep(length);
                node.thaw();
            }
            Cut => proxies.iter().for_each(Proxy::cut),
            LoseRequests | LoseReplies => {
                let flow = if fault == LoseRequests { Flow::ToBroker } else { Flow::ToClient };
                proxies.iter().for_each(|proxy| proxy.hold(flow));
                sleep(length);
                proxies.iter().for_each(Proxy::cut);
                proxies.iter().for_each(Proxy::heal);
            }
        }
        sleep(short_or_long(&mut rng));
    }
    println!("Faults: {counts:?}");
}

/// Short times hit the middle of a recovery, and long ones outlast the clients' timeouts.
fn short_or_long(rng: &mut Rng) -> Duration {
    let longest = [300, 5_000, 15_000][rng.usize(..3)];
    Duration::from_millis(rng.u64(..longest))
}
