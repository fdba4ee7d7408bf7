//! AMQP 0-9-1: the server, and what its cells share.
//!
//! Every client publishes transient, mandatory messages with confirms, and consumes with a
//! prefetch of 1,000, acknowledging each message. It cancels before it closes, or a quorum queue
//! would miss the last acknowledgements.

mod amqprs;
mod cells;
mod lapin;
mod limit;
mod memory;
mod ours;

use tickmq_suite::rabbitmq::Node;

pub use self::memory::cells as memory_cells;
use crate::harness::{Protocol, Result, Server, Trial};

/// The benchmarks on a real broker.
pub const PROTOCOL: Protocol =
    Protocol { name: "amqp", title: "AMQP 0-9-1", start, cells: cells::all };

const HOST: &str = "127.0.0.1";
const PREFETCH: u16 = 1000;

/// What a cell uses beyond plain messages in a classic queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Feature {
    None,
    /// Two properties and two headers, of which consumers read one each.
    Properties,
    Quorum,
    Tls,
}

fn start() -> Result<Option<Server>> {
    let node = Node::start();
    let authority = node.certificates().ca.display().to_string();
    let addresses = vec![node.ports.amqp.to_string(), node.ports.amqp_tls.to_string(), authority];
    Ok(Some(Server { addresses, guard: Box::new(node) }))
}

fn port(trial: &Trial) -> Result<u16> {
    Ok(trial.server[0].parse()?)
}
