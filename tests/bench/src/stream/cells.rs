//! The work that is measured on a real broker, and its targets.

use tickmq_core::stream::wire::{Compression, Request};
use tickmq_suite::Runtime;

use super::limit::{self, Socket};
use super::{Feature, PARTITIONS, PEER, bare, machine, ours, peer};
use crate::harness::Metric::{Allocations, Cpu, Memory, P50, Rate, Wakeups};
use crate::harness::Size::{Bytes, Mixed};
use crate::harness::{Cell, LIMIT, Load, Metric, Result, Sample, TICKMQ, Trial, tickmq_on};

const BARE: &str = "tickmq, bare core";
const BATCHES: Feature = Feature::SubEntries(Compression::None);

pub(super) fn all() -> Vec<Cell> {
    [headline(), interfaces(), bodies(), features(), loads(), growth()]
        .into_iter()
        .flatten()
        .collect()
}

fn headline() -> Vec<Cell> {
    let consume = |name, messages, bytes, rate| {
        consuming(Cell::headline(name, messages, Bytes(bytes)), Feature::None)
            .target(Rate.at_least(rate).of(PEER))
    };
    let publish = |name, messages, bytes, cpu| {
        publishing(Cell::headline(name, messages, Bytes(bytes)), Feature::None)
            .target(Cpu.at_most(cpu).of(PEER))
            .target(Rate.at_least(0.95).of(LIMIT))
    };
    let singly =
        |trial: &Trial| store(&Trial { load: Load::OneAtATime, ..trial.clone() }, Feature::None);
    let full_window = |trial: &Trial| {
        create(trial, Feature::None)?;
        limit::publish_full_window(trial).map(drop)
    };
    let batches = Cell::headline("publish 100 B in sub-entry batches", 500_000, Bytes(100));
    let one_at_a_time = Cell::headline("one confirm at a time", 2_000, Bytes(100));
    vec![
        consume("consume 100 B", 4_000_000, 100, 5.0)
            .target(Cpu.at_most(0.1).of(PEER))
            .target(Allocations.at_most(0.01)),
        consume("consume 1 kB", 1_000_000, 1_000, 5.0).target(Cpu.at_most(0.1).of(PEER)),
        consume("consume 16 kB", 60_000, 16_000, 10.0)
            .before_all(full_window)
            .target(Cpu.at_most(0.05).of(PEER)),
        consume("consume 100 B, one message a chunk", 10_000, 100, 4.0).before_all(singly),
        publish("publish 100 B", 1_000_000, 100, 0.1).target(Allocations.at_most(0.01)),
        fresh_streams(batches, BATCHES)
            .tickmq(async |trial| ours::publish(trial, BATCHES).await)
            .times(4)
            .peer(PEER, async |trial| peer::publish(trial, Feature::None).await)
            .limit(limit::publish_batches)
            .times(4)
            .target(Rate.at_least(3.0).of(PEER)),
        publish("publish 1 kB", 150_000, 1_000, 0.25),
        publishing(one_at_a_time.load(Load::OneAtATime), Feature::None)
            .target(P50.at_most(1.1).of(LIMIT)),
    ]
}

fn interfaces() -> Vec<Cell> {
    let publish = |cell| {
        fresh_streams(cell, Feature::None)
            .tickmq_everywhere(async |trial| ours::publish(trial, Feature::None).await)
            .plain(BARE, bare::publish)
    };
    let consume = |name, messages, bytes| {
        stored_stream(Cell::matrix(name, messages, Bytes(bytes)), Feature::None)
            .tickmq_everywhere(async |trial| ours::consume(trial, Feature::None).await)
            .plain(BARE, bare::consume)
    };
    let in_memory = |name| unchecked_streams(Cell::matrix(name, 10_000_000, Bytes(100)));
    let one_at_a_time = Cell::matrix("interfaces: one confirm at a time", 1_500, Bytes(100));
    vec![
        publish(Cell::matrix("interfaces: publish 100 B", 700_000, Bytes(100))),
        consume("interfaces: consume 100 B", 6_000_000, 100),
        consume("interfaces: consume 3 kB", 400_000, 3_000),
        publish(one_at_a_time.load(Load::OneAtATime)),
        in_memory("machine in memory: publish 100 B").plain(BARE, machine::publish),
        in_memory("machine in memory: consume 100 B").plain(BARE, machine::consume),
    ]
}

fn bodies() -> Vec<Cell> {
    let sizes = [
        ("empty", Bytes(0), 600_000),
        ("10 B", Bytes(10), 600_000),
        ("16 kB", Bytes(16_000), 25_000),
        ("900 kB", Bytes(900_000), 500),
        ("mixed sizes", Mixed, 60_000),
    ];
    let pairs = sizes.map(|(name, size, messages)| {
        let cell = |verb| Cell::matrix(format!("bodies: {verb} {name}"), messages, size);
        [publishing(cell("publish"), Feature::None), consuming(cell("consume"), Feature::None)]
    });
    pairs.into_iter().flatten().collect()
}

fn features() -> Vec<Cell> {
    let features = [
        ("with properties", Feature::Properties),
        ("with deduplication", Feature::Deduplication),
        ("with offset tracking", Feature::OffsetTracking),
        ("with a filter", Feature::Filter),
        ("on a super stream", Feature::SuperStream),
        ("over TLS", Feature::Tls),
        ("gzip batches", Feature::SubEntries(Compression::Gzip)),
        ("snappy batches", Feature::SubEntries(Compression::Snappy)),
        ("lz4 batches", Feature::SubEntries(Compression::Lz4)),
        ("zstd batches", Feature::SubEntries(Compression::Zstd)),
    ];
    let pairs = features.map(|(name, feature)| {
        let cell = |verb| Cell::matrix(format!("features: {verb} {name}"), 400_000, Bytes(100));
        [
            (feature != Feature::OffsetTracking).then(|| publishing(cell("publish"), feature)),
            (feature != Feature::Deduplication).then(|| consuming(cell("consume"), feature)),
        ]
    });
    pairs.into_iter().flatten().flatten().collect()
}

fn loads() -> Vec<Cell> {
    let paced = [1_000, 20_000, 200_000].map(|rate| {
        let cell = Cell::matrix(format!("load: {rate} a second"), u64::from(rate) / 2, Bytes(100));
        let publish = async |trial: &Trial| ours::publish(trial, Feature::None).await;
        publishing(cell.load(Load::Paced(rate)), Feature::None)
            .variant(tickmq_on(Runtime::TokioMulti), publish)
            .on(Runtime::TokioMulti)
            .variant(tickmq_on(Runtime::Blocking), publish)
            .on(Runtime::Blocking)
    });
    let cell = |name, messages| Cell::matrix(name, messages, Bytes(100));
    let others = [
        unchecked_streams(cell("load: 4 tasks on one producer", 600_000))
            .tickmq(ours::four_tasks)
            .variant(tickmq_on(Runtime::TokioMulti), ours::four_tasks)
            .on(Runtime::TokioMulti),
        unchecked_streams(cell("load: 100 and 1,000 producers", 200_000))
            .tickmq(async |trial| ours::many_producers(trial, 100).await)
            .variant(TENFOLD, async |trial| ours::many_producers(trial, 1_000).await)
            .times(10)
            .target(Cpu.at_most(FLAT).of(TICKMQ).by(TENFOLD)),
        stored_stream(cell("load: 100 and 1,000 consumers", 5_000), Feature::None)
            .tickmq(async |trial| ours::many_consumers(trial, 100).await)
            .variant(TENFOLD, async |trial| ours::many_consumers(trial, 1_000).await)
            .target(Cpu.at_most(FLAT).of(TICKMQ).by(TENFOLD)),
        // The timer that ends the wait causes up to three wake-ups itself.
        unchecked_streams(cell("load: idle", 2_000))
            .tickmq(ours::idle)
            .target(Wakeups.at_most(2.0)),
    ];
    paced.into_iter().chain(others).collect()
}

const TENFOLD: &str = "tickmq, ten times";
/// The most that still counts as no growth, given the noise.
const FLAT: f64 = 1.25;

fn growth() -> Vec<Cell> {
    let cell = |name, messages| Cell::matrix(format!("growth: {name}"), messages, Bytes(100));
    let publish = async |trial: &Trial| ours::publish(trial, Feature::None).await;
    let consume = async |trial: &Trial| ours::consume(trial, Feature::None).await;
    let flat = |metric: Metric| metric.at_most(FLAT).of(TICKMQ).by(TENFOLD);
    vec![
        fresh_streams(cell("messages published", 300_000), Feature::None)
            .tickmq(publish)
            .variant(TENFOLD, publish)
            .times(10)
            .target(flat(Cpu))
            .target(flat(Memory)),
        stored_stream(cell("backlog consumed", 500_000), Feature::None)
            .tickmq(consume)
            .variant(TENFOLD, consume)
            .times(10)
            .target(flat(Cpu))
            .target(flat(Memory)),
        fresh_streams(cell("window", 1_000_000), Feature::None)
            .tickmq(async |trial| ours::with_window(trial, 10_000).await)
            .variant(TENFOLD, async |trial| ours::with_window(trial, 100_000).await)
            .target(flat(Cpu)),
    ]
}

/// Adds every client that can publish with `feature`.
fn publishing(cell: Cell, feature: Feature) -> Cell {
    let cell = fresh_streams(cell, feature).tickmq(async move |t| ours::publish(t, feature).await);
    let cell = cell.shared(ours::publish_shared);
    let has_limit = feature == Feature::None && !cell.is_paced();
    let cell = with_peer(cell, feature, async move |trial| peer::publish(trial, feature).await);
    if has_limit { cell.limit(limit::publish) } else { cell }
}

/// Adds every client that can consume with `feature`.
fn consuming(cell: Cell, feature: Feature) -> Cell {
    let cell = stored_stream(cell, feature).tickmq(async move |t| ours::consume(t, feature).await);
    let cell = with_peer(cell, feature, async move |trial| peer::consume(trial, feature).await);
    if feature == Feature::None { cell.limit(limit::consume) } else { cell }
}

fn with_peer(
    cell: Cell,
    feature: Feature,
    job: impl AsyncFn(&Trial) -> Result<Sample> + 'static,
) -> Cell {
    if matches!(feature, Feature::SubEntries(_)) { cell } else { cell.peer(PEER, job) }
}

/// Gives each trial an empty stream, and reads back what it published.
fn fresh_streams(cell: Cell, feature: Feature) -> Cell {
    cell.before_each(move |trial| create(trial, feature)).after_each(move |trial| {
        match feature {
            Feature::None | Feature::Deduplication | Feature::Tls => limit::consume(trial),
            _ => trial.runtime.block_on(ours::consume(trial, feature)),
        }?;
        delete(trial, feature)
    })
}

/// Gives each trial an empty stream, for work that checks itself.
fn unchecked_streams(cell: Cell) -> Cell {
    cell.before_each(|trial| create(trial, Feature::None))
        .after_each(|trial| delete(trial, Feature::None))
}

/// Gives all trials one stream to read.
fn stored_stream(cell: Cell, feature: Feature) -> Cell {
    cell.before_all(move |trial| store(trial, feature))
        .after_all(move |trial| delete(trial, feature))
}

fn store(trial: &Trial, feature: Feature) -> Result {
    create(trial, feature)?;
    match feature {
        Feature::None | Feature::OffsetTracking | Feature::Tls => limit::publish(trial),
        _ => trial.runtime.block_on(ours::publish(trial, feature)),
    }
    .map(drop)
}

fn create(trial: &Trial, feature: Feature) -> Result {
    let (name, arguments) = (trial.name.clone(), Default::default());
    Socket::open(trial)?.request(match feature {
        Feature::SuperStream => Request::CreateSuperStream {
            partitions: (0..PARTITIONS).map(|index| format!("{name}-{index}")).collect(),
            binding_keys: (0..PARTITIONS).map(|index| index.to_string()).collect(),
            name,
            arguments,
        },
        _ => Request::Create { stream: name, arguments },
    })
}

fn delete(trial: &Trial, feature: Feature) -> Result {
    let name = trial.name.clone();
    Socket::open(trial)?.request(match feature {
        Feature::SuperStream => Request::DeleteSuperStream { name },
        _ => Request::Delete { stream: name },
    })
}
