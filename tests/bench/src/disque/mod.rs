//! Disque: adding jobs, and fetching and acknowledging them, on one real node.

mod clients;
mod machine;

use tickmq_suite::disque::{Node, is_installed};

use self::clients::{limit_add, peer_add, peer_fetch, tickmq_add, tickmq_add_shared, tickmq_fetch};
pub use self::machine::memory_cells;
use crate::harness::{Cell, LIMIT, Load, Metric, Protocol, Result, Server, Size, Trial};

/// The Disque benchmarks.
pub const PROTOCOL: Protocol = Protocol { name: "disque", title: "Disque", start, cells };

const PEER: &str = "disque";
const BATCHING_PEER: &str = "disque, batches made by hand";

fn start() -> Result<Option<Server>> {
    Ok(is_installed().then(|| {
        let node = Node::start("");
        Server { addresses: vec![node.endpoint.to_string()], guard: Box::new(node) }
    }))
}

fn cells() -> Vec<Cell> {
    let (small, tenfold) = (Size::Bytes(100), || Metric::Rate.at_least(10.0).of(PEER));
    let mut cells = vec![
        adding(Cell::headline("add 100 B", 60_000, small).tickmq(tickmq_add)).target(tenfold()),
        fetching(Cell::headline("fetch and acknowledge 100 B", 60_000, small).tickmq(tickmq_fetch))
            .plain_peer(PEER, |trial| peer_fetch(trial, 1))
            .target(tenfold()),
        adding(
            Cell::matrix("add 100 B, one at a time", 10_000, small)
                .load(Load::OneAtATime)
                .tickmq(tickmq_add),
        )
        .target(Metric::P50.at_most(1.1).of(LIMIT)),
        emptied(
            Cell::matrix("add 100 B, every interface", 200_000, small)
                .tickmq_everywhere(tickmq_add),
        ),
        fetching(
            Cell::matrix("fetch 100 B, every interface", 200_000, small)
                .tickmq_everywhere(tickmq_fetch),
        ),
    ];
    for (name, size, jobs) in [
        ("empty jobs", Size::Bytes(0), 30_000),
        ("10 B", Size::Bytes(10), 30_000),
        ("1 kB", Size::Bytes(1000), 30_000),
        ("16 kB", Size::Bytes(16_000), 10_000),
        ("900 kB", Size::Bytes(900_000), 200),
        ("mixed sizes", Size::Mixed, 20_000),
    ] {
        cells.push(adding(Cell::matrix(format!("add {name}"), jobs, size).tickmq(tickmq_add)));
        cells
            .push(fetching(Cell::matrix(format!("fetch {name}"), jobs, size).tickmq(tickmq_fetch)));
    }
    for rate in [1_000, 20_000, 200_000] {
        let cell = Cell::matrix(format!("add 100 B at {rate} a second"), rate.into(), small);
        cells.push(emptied(cell.load(Load::Paced(rate)).tickmq(tickmq_add)));
    }
    cells
}

fn adding(cell: Cell) -> Cell {
    emptied(cell.shared(tickmq_add_shared).plain_peer(PEER, peer_add).limit(limit_add))
}

/// Fetching what a trial added checks its count and order.
fn emptied(cell: Cell) -> Cell {
    cell.after_each(|trial| {
        trial.runtime.block_on(tickmq_fetch(trial)).and_then(|_| check_empty(trial))
    })
}

fn fetching(cell: Cell) -> Cell {
    cell.plain_peer(BATCHING_PEER, |trial| peer_fetch(trial, 1000))
        .before_each(|trial| trial.runtime.block_on(tickmq_add(trial)).map(drop))
        .after_each(check_empty)
}

fn check_empty(trial: &Trial) -> Result {
    let info =
        trial.runtime.block_on(async { clients::connect(trial).await?.info("jobs").await })?;
    match info.get("registered_jobs") {
        Some("0") => Ok(()),
        left => Err(format!("{left:?} jobs are left on the node").into()),
    }
}
