//! tickmq beside its peers and a bare socket. `docs/performance.md` gives the method.
//!
//! Each protocol has a module that lists its [`Cell`]s and starts its server.

#[cfg(feature = "amqp")]
pub mod amqp;
#[cfg(feature = "disque")]
pub mod disque;
pub mod harness;
#[cfg(feature = "nsq")]
pub mod nsq;
#[cfg(feature = "stream")]
pub mod stream;

#[cfg(feature = "stream")]
mod simulator;

use harness::{Cell, Protocol, Server};

/// The protocols of this build.
pub fn protocols() -> Vec<Protocol> {
    vec![
        #[cfg(feature = "stream")]
        stream::PROTOCOL,
        #[cfg(feature = "amqp")]
        amqp::PROTOCOL,
        #[cfg(feature = "nsq")]
        nsq::PROTOCOL,
        #[cfg(feature = "disque")]
        disque::PROTOCOL,
        Protocol { name: "memory", title: "In memory", start: no_server, cells: memory_cells },
    ]
}

/// Codecs and machines with no socket.
fn memory_cells() -> Vec<Cell> {
    let of_each_protocol: Vec<Vec<Cell>> = vec![
        #[cfg(feature = "stream")]
        stream::memory_cells(),
        #[cfg(feature = "amqp")]
        amqp::memory_cells(),
        #[cfg(feature = "nsq")]
        nsq::memory_cells(),
        #[cfg(feature = "disque")]
        disque::memory_cells(),
        #[cfg(feature = "stream")]
        simulator::cells(),
    ];
    of_each_protocol.into_iter().flatten().collect()
}

fn no_server() -> harness::Result<Option<Server>> {
    Ok(Some(Server { addresses: Vec::new(), guard: Box::new(()) }))
}
