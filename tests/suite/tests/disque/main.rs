//! Disque scenarios, on the model and on a real `disque-server`.

mod brokers;
mod cluster;
mod commands;
mod examples;
mod faults;
mod memory;
mod queues;
mod security;

use std::time::Duration;

fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}
