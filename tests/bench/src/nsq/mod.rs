//! NSQ: the server, the cells, and the checks around each trial.

mod limit;
mod machine;
mod ours;
mod peer;

use std::rc::Rc;

use tickmq_core::nsq::Compression;
use tickmq_core::nsq::wire::Envelope;
use tickmq_suite::certificates::Certificates;
use tickmq_suite::nsq::{self, Daemon};
use tickmq_suite::wait_until;

pub use self::machine::memory_cells;
use self::ours::Link;
use crate::harness::{Cell, Load, Metric, Protocol, Result, Server, Size, Trial};

/// The benchmarks on a real nsqd.
pub const PROTOCOL: Protocol = Protocol { name: "nsq", title: "NSQ", start, cells };

const PEER: &str = "tokio-nsq";
const BY_HAND: &str = "batches of 200";
const CHANNEL: &str = "bench";
/// The most that nsqd allows by default, which the peer and the limit use.
const MAX_RDY: u32 = 2500;

thread_local! {
    /// The parent process's server, for the hooks.
    static NSQD: std::cell::RefCell<std::rc::Weak<Daemon>> = Default::default();
}

fn start() -> Result<Option<Server>> {
    if !nsq::is_installed() {
        return Ok(None);
    }
    let certificates = Certificates::generate();
    // Everything stays in memory: the disk queue would hide every client behind it.
    let nsqd = Rc::new(Daemon::nsqd(&certificates, &["--mem-queue-size=2000000".to_owned()]));
    NSQD.set(Rc::downgrade(&nsqd));
    let addresses = vec![nsqd.tcp.to_string(), certificates.ca.display().to_string()];
    Ok(Some(Server { addresses, guard: Box::new((nsqd, certificates)) }))
}

fn cells() -> Vec<Cell> {
    let usual = Size::Bytes(200);
    let (publish, consume) = (ours::publish(Link::Plain), ours::consume(Link::Plain));
    let mut cells = vec![
        publishing(Cell::headline("publish 200 B", 1_000_000, usual))
            .tickmq(publish.clone())
            .plain(BY_HAND, |trial| limit::publish(trial, 1))
            .limit(limit::publish_pipelined)
            .target(Metric::Rate.at_least(1.0).of(BY_HAND))
            .target(Metric::Allocations.at_most(0.01)),
        consuming(Cell::headline("consume 200 B", 500_000, usual))
            .tickmq(consume.clone())
            .peer(PEER, peer::consume)
            .limit(limit::consume)
            .target(Metric::Cpu.at_most(0.5).of(PEER))
            .target(Metric::Rate.at_least(1.0).of(PEER))
            .target(Metric::Allocations.at_most(0.01)),
        publishing(Cell::headline("one publish at a time", 5_000, usual).load(Load::OneAtATime))
            .tickmq(publish.clone())
            .peer(PEER, peer::publish_one_at_a_time)
            .limit(limit::publish_one_at_a_time)
            .target(Metric::P50.at_most(0.001))
            .target(Metric::P99.at_most(0.001)),
        publishing(Cell::matrix("publish 200 B on each runtime", 500_000, usual))
            .tickmq_everywhere(publish.clone()),
        consuming(Cell::matrix("consume 200 B on each runtime", 250_000, usual))
            .tickmq_everywhere(consume.clone()),
        publishing(Cell::matrix("one publish at a time on each runtime", 2_000, usual))
            .load(Load::OneAtATime)
            .tickmq_everywhere(publish.clone()),
    ];
    for (name, messages, size) in [
        ("10 B", 100_000, Size::Bytes(10)),
        ("1 kB", 100_000, Size::Bytes(1000)),
        ("16 kB", 15_000, Size::Bytes(16_000)),
        ("900 kB", 300, Size::Bytes(900_000)),
        ("mixed sizes", 50_000, Size::Mixed),
    ] {
        cells.extend([
            publishing(Cell::matrix(format!("publish {name}"), messages, size))
                .tickmq(publish.clone())
                .shared(ours::publish_shared)
                .peer(PEER, peer::publish)
                .limit(limit::publish_pipelined),
            consuming(Cell::matrix(format!("consume {name}"), messages, size))
                .tickmq(consume.clone())
                .peer(PEER, peer::consume)
                .limit(limit::consume),
        ]);
    }
    for (name, link) in [
        ("TLS", Link::Tls),
        ("Snappy", Link::Compressed(Compression::Snappy)),
        ("DEFLATE", Link::Compressed(Compression::Deflate(6))),
    ] {
        cells.extend([
            publishing(Cell::matrix(format!("publish 200 B with {name}"), 200_000, usual))
                .tickmq(ours::publish(link)),
            consuming(Cell::matrix(format!("consume 200 B with {name}"), 100_000, usual))
                .tickmq(ours::consume(link)),
        ]);
    }
    cells.extend([1_000, 20_000, 200_000].map(|rate| {
        publishing(Cell::matrix(format!("publish {rate} a second"), rate.into(), usual))
            .load(Load::Paced(rate))
            .tickmq(publish.clone())
    }));
    cells
}

fn publishing(cell: Cell) -> Cell {
    cell.after_each(|trial| {
        let stored = nsqd()?.topic(&trial.name)["message_count"].as_u64();
        let is_peer_sample = trial.load == Load::OneAtATime && stored == Some(peer::SLOW_SAMPLES);
        if stored != Some(trial.messages) && !is_peer_sample {
            return Err(format!("nsqd took {stored:?} of {} messages", trial.messages).into());
        }
        delete_topic(trial)
    })
}

fn consuming(cell: Cell) -> Cell {
    let filled = cell.before_each(|trial| {
        let (nsqd, topic) = (nsqd()?, &trial.name);
        nsqd.call(&format!("POST /topic/create?topic={topic}"));
        nsqd.call(&format!("POST /channel/create?topic={topic}&channel={CHANNEL}"));
        let messages = trial.messages + padding(trial);
        limit::publish_pipelined(&Trial { messages, ..trial.clone() })?;
        wait_until("the channel has every message", || {
            nsqd.topic(topic)["channels"][0]["depth"] == messages
        });
        Ok(())
    });
    filled.after_each(|trial| {
        let nsqd = nsqd()?;
        wait_until("every message is finished", || {
            let channel = &nsqd.topic(&trial.name)["channels"][0];
            let count = |key: &str| channel[key].as_u64().expect("a count");
            count("depth") + count("in_flight_count") == padding(trial)
        });
        delete_topic(trial)
    })
}

/// Enough further messages to push the last of a trial out of nsqd's buffer, so that no client's
/// rate includes a wait for nsqd's flush timer.
fn padding(trial: &Trial) -> u64 {
    (2 * 65_536 / (trial.size.mean() + Envelope::HEAD_BYTES)) as u64 + 1
}

fn delete_topic(trial: &Trial) -> Result {
    nsqd()?.call(&format!("POST /topic/delete?topic={}", trial.name));
    Ok(())
}

fn nsqd() -> Result<Rc<Daemon>> {
    Ok(NSQD.with_borrow(std::rc::Weak::upgrade).ok_or("nsqd is not running")?)
}
