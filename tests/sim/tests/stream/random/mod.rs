//! Workloads, settings and faults that are all drawn from the seed, under every checker.
//!
//! Each seed runs one of the workloads, so `TICKMQ_SEEDS=100000` covers them all.

mod churn;
mod groups;
mod pipeline;
mod stage;
mod tracking;
mod writer;

use tickmq_sim::{Outcome, Sim, simulate};

pub use self::stage::Stage;

pub async fn workload(stage: Stage) -> Outcome {
    match stage.sim.seed() % 5 {
        0 | 1 => pipeline::run(stage).await,
        2 => tracking::run(stage).await,
        3 => groups::run(stage).await,
        _ => churn::run(stage).await,
    }
}

pub async fn scenario(sim: Sim) -> Outcome {
    workload(Stage::new(sim)?).await
}

#[test]
fn every_promise_holds_under_random_faults() {
    simulate(0..1000, scenario);
}
