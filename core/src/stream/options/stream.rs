//! The arguments of a new stream.

use std::time::Duration;

use crate::rabbitmq::LeaderLocator;
use crate::stream::wire::Map;
use crate::{Error, Result};

/// Retention and placement of a new stream. What is `None` is left to the broker.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct StreamOptions {
    /// Segments are dropped once all their messages are this old. Rounded up to seconds.
    pub max_age: Option<Duration>,
    /// The oldest segments are dropped while the stream is larger than this.
    pub max_length_bytes: Option<u64>,
    /// The size of a segment file, the unit of retention. At most 3,000,000,000.
    pub max_segment_bytes: Option<u64>,
    /// On how many nodes the stream starts, its leader included.
    pub initial_cluster_size: Option<u16>,
    /// Where its leader starts.
    pub leader_locator: Option<LeaderLocator>,
    /// The size of each chunk's Bloom filter, from 16 to 255.
    pub filter_bytes: Option<u8>,
}

impl StreamOptions {
    /// Checked here, because the broker ignores some bad values and hangs up on others.
    pub(crate) fn arguments(&self) -> Result<Map> {
        const ANY: u64 = i64::MAX as u64;
        let seconds = self.max_age.map(|age| age.as_nanos().div_ceil(1_000_000_000));
        let numbers = [
            ("max-age", seconds.map(|s| s.try_into().unwrap_or(u64::MAX)), 1..=ANY / 1000, "s"),
            ("max-length-bytes", self.max_length_bytes, 1..=ANY, ""),
            ("stream-max-segment-size-bytes", self.max_segment_bytes, 1..=3_000_000_000, ""),
            ("initial-cluster-size", self.initial_cluster_size.map(u64::from), 1..=ANY, ""),
            ("stream-filter-size-bytes", self.filter_bytes.map(u64::from), 16..=255, ""),
        ];
        let mut arguments = Map::new();
        for (key, value, range, unit) in numbers {
            let Some(value) = value else { continue };
            if !range.contains(&value) {
                let (min, max) = range.into_inner();
                return Err(Error::invalid(format!(
                    "{key} must be from {min} to {max}, not {value}"
                )));
            }
            arguments.push((key.to_owned(), format!("{value}{unit}")));
        }
        if let Some(locator) = self.leader_locator {
            arguments.push(("queue-leader-locator".to_owned(), locator.name().to_owned()));
        }
        Ok(arguments)
    }
}
