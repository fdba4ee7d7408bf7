//! The work that is measured on a real broker, and its targets.

use super::{Feature, amqprs, lapin, limit, ours};
use crate::harness::Metric::{Allocations, Cpu, Memory, P50, Rate};
use crate::harness::Size::{Bytes, Mixed};
use crate::harness::{Cell, LIMIT, Load, SHARED, TICKMQ};

const LAPIN: &str = "lapin";
const AMQPRS: &str = "amqprs";
const PLAIN: Feature = Feature::None;

pub(super) fn all() -> Vec<Cell> {
    [headline(), interfaces(), bodies(), features(), loads()].into_iter().flatten().collect()
}

fn headline() -> Vec<Cell> {
    let one_at_a_time = Cell::headline("one confirm at a time", 3_000, Bytes(100));
    vec![
        publishing(Cell::headline("publish 100 B", 100_000, Bytes(100)), PLAIN)
            .target(Rate.at_least(2.0).of(LAPIN))
            .target(Cpu.at_most(0.5).of(AMQPRS))
            .target(Allocations.at_most(0.05)),
        consuming(Cell::headline("consume 100 B", 80_000, Bytes(100)), PLAIN)
            .target(Rate.at_least(1.35).of(AMQPRS))
            .target(Cpu.at_most(0.4).of(AMQPRS))
            .target(Allocations.at_most(0.05)),
        publishing(Cell::headline("publish 16 kB", 60_000, Bytes(16_000)), PLAIN)
            .target(Cpu.at_most(0.5).of(AMQPRS))
            .target(Cpu.at_most(0.5).of(AMQPRS).by(SHARED)),
        publishing(one_at_a_time.load(Load::OneAtATime), PLAIN).target(P50.at_most(1.1).of(LIMIT)),
    ]
}

fn interfaces() -> Vec<Cell> {
    let publish = |cell| {
        empty_queues(cell, PLAIN).tickmq_everywhere(async |it| ours::publish(it, PLAIN).await)
    };
    let one_at_a_time = Cell::matrix("interfaces: one confirm at a time", 2_000, Bytes(100));
    vec![
        publish(Cell::matrix("interfaces: publish 100 B", 60_000, Bytes(100))),
        full_queues(Cell::matrix("interfaces: consume 100 B", 50_000, Bytes(100)), PLAIN)
            .tickmq_everywhere(async |trial| ours::consume(trial, PLAIN).await),
        publish(one_at_a_time.load(Load::OneAtATime)),
    ]
}

fn bodies() -> Vec<Cell> {
    let cell = |name: &str, messages, size| Cell::matrix(format!("bodies: {name}"), messages, size);
    vec![
        publishing(cell("publish empty", 40_000, Bytes(0)), PLAIN),
        consuming(cell("consume 10 B", 30_000, Bytes(10)), PLAIN),
        publishing(cell("publish 1 kB", 40_000, Bytes(1_000)), PLAIN),
        consuming(cell("consume 16 kB", 8_000, Bytes(16_000)), PLAIN),
        publishing(cell("publish mixed sizes", 20_000, Mixed), PLAIN),
        consuming(cell("consume mixed sizes", 20_000, Mixed), PLAIN),
        publishing(cell("publish 900 kB", 200, Bytes(900_000)), PLAIN),
        with_consumers(cell("consume 900 kB", 200, Bytes(900_000)), PLAIN),
    ]
}

fn features() -> Vec<Cell> {
    let cell = |name: &str| Cell::matrix(format!("features: {name}"), 25_000, Bytes(100));
    let calls =
        Cell::matrix("features: request and reply", 2_000, Bytes(100)).load(Load::OneAtATime);
    vec![
        with_publishers(cell("publish with properties"), Feature::Properties),
        with_consumers(cell("consume with properties"), Feature::Properties),
        publishing(cell("publish to a quorum queue"), Feature::Quorum),
        consuming(cell("consume from a quorum queue"), Feature::Quorum),
        empty_queues(cell("publish over TLS"), PLAIN)
            .tickmq(async |it| ours::publish(it, Feature::Tls).await),
        full_queues(cell("consume over TLS"), PLAIN)
            .tickmq(async |it| ours::consume(it, Feature::Tls).await),
        empty_queues(calls, PLAIN)
            .after_each(|trial| ours::remove(trial, 0, false))
            .tickmq(ours::request_and_reply),
    ]
}

fn loads() -> Vec<Cell> {
    const TENFOLD: &str = "tickmq, ten times the messages";
    let paced = |rate, messages| {
        let cell = Cell::matrix(format!("loads: {rate} a second"), messages, Bytes(100));
        with_publishers(cell.load(Load::Paced(rate)), PLAIN)
    };
    let unordered = |name| {
        let cell = empty_queues(Cell::matrix(name, 50_000, Bytes(100)), PLAIN);
        cell.after_each(|trial| ours::remove(trial, trial.messages, false))
    };
    let growth = |cell: Cell| {
        let flat = |metric: crate::harness::Metric| metric.at_most(1.5).of(TICKMQ).by(TENFOLD);
        cell.times(10).target(flat(Cpu)).target(flat(Memory))
    };
    let publish = async |trial: &_| ours::publish(trial, PLAIN).await;
    let consume = async |trial: &_| ours::consume(trial, PLAIN).await;
    let cell = |name| Cell::matrix(name, 25_000, Bytes(100));
    vec![
        paced(1_000, 700),
        paced(20_000, 14_000),
        unordered("loads: 4 tasks on one producer")
            .tickmq(ours::four_tasks)
            .on(tickmq_suite::Runtime::TokioMulti),
        unordered("loads: 1,000 producers").tickmq(ours::many_producers),
        growth(
            empty_queues(cell("growth: publish"), PLAIN).tickmq(publish).variant(TENFOLD, publish),
        ),
        growth(
            full_queues(cell("growth: consume"), PLAIN).tickmq(consume).variant(TENFOLD, consume),
        ),
    ]
}

fn empty_queues(cell: Cell, feature: Feature) -> Cell {
    cell.before_each(move |trial| ours::prepare(trial, feature, false))
        .after_each(|trial| ours::remove(trial, trial.messages, true))
}

fn full_queues(cell: Cell, feature: Feature) -> Cell {
    cell.before_each(move |trial| ours::prepare(trial, feature, true))
        .after_each(|trial| ours::remove(trial, 0, false))
}

fn with_publishers(cell: Cell, feature: Feature) -> Cell {
    empty_queues(cell, feature)
        .tickmq(async move |trial| ours::publish(trial, feature).await)
        .shared(ours::publish_shared)
        .peer(LAPIN, async move |trial| lapin::publish(trial, feature).await)
        .peer(AMQPRS, async move |trial| amqprs::publish(trial, feature).await)
}

fn with_consumers(cell: Cell, feature: Feature) -> Cell {
    full_queues(cell, feature)
        .tickmq(async move |trial| ours::consume(trial, feature).await)
        .peer(LAPIN, async move |trial| lapin::consume(trial, feature).await)
        .peer(AMQPRS, async move |trial| amqprs::consume(trial, feature).await)
}

fn publishing(cell: Cell, feature: Feature) -> Cell {
    with_publishers(cell, feature).limit(limit::publish)
}

fn consuming(cell: Cell, feature: Feature) -> Cell {
    with_consumers(cell, feature).limit(limit::consume)
}
