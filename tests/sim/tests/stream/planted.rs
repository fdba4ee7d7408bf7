//! Bugs planted in the broker, each of which the random workloads must catch.

use tickmq_sim::Sim;
use tickmq_sim::stream::Defect;

use crate::random::{Stage, workload};

/// Some seeds never give a defect its chance, such as a duplicate where nothing is resent.
const SEEDS: std::ops::Range<u64> = 0..300;

#[track_caller]
fn assert_caught(defect: Defect, verdict: &str) {
    let failure = |seed| {
        let run = Sim::new(seed).try_run(async |sim| {
            let stage = Stage::new(sim)?;
            stage.broker.with(|cluster, _| cluster.plant(defect));
            workload(stage).await
        });
        run.err()
    };
    let is_caught = SEEDS.filter_map(failure).any(|failure| failure.reason.contains(verdict));
    assert!(is_caught, "no seed reported {verdict:?} for {defect:?}");
}

#[test]
fn a_confirm_for_a_message_never_stored_is_caught() {
    assert_caught(Defect::ConfirmWithoutStoring, "was lost");
}

#[test]
fn a_message_never_confirmed_is_caught() {
    assert_caught(Defect::WithholdConfirm, "no confirm in");
}

#[test]
fn a_duplicate_from_a_named_producer_is_caught() {
    assert_caught(Defect::StoreDuplicate, "is there twice");
}

#[test]
fn messages_stored_out_of_order_are_caught() {
    assert_caught(Defect::SwapEntries, "out of order");
}

#[test]
fn a_skipped_chunk_is_caught() {
    assert_caught(Defect::SkipChunk, "was lost");
}

#[test]
fn credit_that_never_returns_is_caught() {
    assert_caught(Defect::IgnoreCredit, "no progress: consuming");
}
