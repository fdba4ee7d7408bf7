//! RabbitMQ Streams: the server, and what its cells share.

mod bare;
mod cells;
mod codec;
mod limit;
mod machine;
mod ours;
mod peer;

use tickmq_core::stream::wire::Compression;
use tickmq_suite::rabbitmq::Node;

use crate::harness::{Cell, Check, Protocol, Result, Server, Trial};

/// The benchmarks on a real broker.
pub const PROTOCOL: Protocol =
    Protocol { name: "stream", title: "RabbitMQ Streams", start, cells: cells::all };

const PEER: &str = "rabbitmq-stream-client";
const HOST: &str = "127.0.0.1";
const SUB_ENTRY_MESSAGES: u16 = 1000;
const PARTITIONS: usize = 3;
const REGIONS: [&str; 4] = ["emea", "apac", "latam", "north-america"];

/// The benchmarks in memory.
pub fn memory_cells() -> Vec<Cell> {
    codec::cells()
}

/// What a cell uses beyond plain messages on a plain stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Feature {
    None,
    /// Two standard and two application properties, of which consumers read one each.
    Properties,
    Deduplication,
    /// Consumers want the first of the regions.
    Filter,
    /// Hash routing on the region.
    SuperStream,
    OffsetTracking,
    SubEntries(Compression),
    Tls,
}

impl Feature {
    /// The `region` property of a message. Filtering pays only where equal values come in runs.
    fn region(self, number: u64) -> &'static str {
        let run = if self == Self::Filter { 20_000 } else { 1 };
        REGIONS[(number / run) as usize % REGIONS.len()]
    }

    fn check(self, trial: &Trial) -> Check {
        match self {
            Self::SuperStream => Check::any_order(trial.size, trial.messages),
            _ => trial.check(),
        }
    }

    /// Checks `body`, and then passes over the messages that a filter keeps away.
    #[inline(always)]
    fn receive(self, body: &[u8], check: &mut Check) -> Result {
        check.body(body)?;
        if self == Self::Filter {
            check.skip_while(|number| self.region(number) != REGIONS[0]);
        }
        Ok(())
    }

    fn port(self, trial: &Trial) -> Result<u16> {
        Ok(trial.server[usize::from(self == Self::Tls)].parse()?)
    }
}

fn start() -> Result<Option<Server>> {
    let node = Node::start();
    let authority = node.certificates().ca.display().to_string();
    let addresses =
        vec![node.ports.stream.to_string(), node.ports.stream_tls.to_string(), authority];
    Ok(Some(Server { addresses, guard: Box::new(node) }))
}

/// The file of the authority that signed the broker's certificate.
fn authority(trial: &Trial) -> &str {
    &trial.server[2]
}
