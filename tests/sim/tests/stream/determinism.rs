//! A seed is the whole of a run.

use std::env;
use std::process::Command;

use tickmq_sim::{Outcome, Sim};

use crate::random::scenario;

fn hashes() -> Vec<u64> {
    (0..40).map(|seed| Sim::new(seed).run(scenario).trace_hash).collect()
}

/// `tests/sim/compare-profiles` reads what this prints.
#[test]
fn different_seeds_give_different_traces() {
    let mut hashes = hashes();
    println!("trace hashes {hashes:x?}");
    hashes.sort_unstable();
    assert!(hashes.array_windows().all(|[one, next]| one != next));
}

fn rerun(test: &str) -> Outcome<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["--exact", test, "--nocapture"]);
    Ok(command)
}

#[test]
fn the_same_seed_gives_the_same_trace_in_another_process() -> Outcome {
    let output = rerun("determinism::different_seeds_give_different_traces")?.output()?;
    assert!(String::from_utf8(output.stdout)?.contains(&format!("{:x?}", hashes())));
    Ok(())
}

#[test]
fn one_variable_replays_one_seed_with_its_whole_trace_and_no_secret() -> Outcome {
    let mut replay = rerun("random::every_promise_holds_under_random_faults")?;
    let trace = String::from_utf8(replay.env("TICKMQ_SEED", "5").output()?.stderr)?;
    assert!(trace.lines().next().is_some_and(|first| first.contains("#1 -- rabbit")), "{trace}");
    assert!(trace.contains("SaslAuthenticate") && trace.contains("PublishConfirm"));
    assert!(!trace.contains("guest"));
    Ok(())
}
