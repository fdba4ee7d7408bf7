//! The builder of a new stream or super stream.

use std::time::Duration;

use super::Client;
use crate::setters::setters;
use crate::stream::machine::Command;
use crate::stream::{LeaderLocator, StreamOptions};
use crate::{Operation, Result};

/// A stream or super stream to create. Await it once its options are set.
///
/// ```
/// # use {std::time::Duration, tickmq_core::stream::Client};
/// # async fn run(client: Client) -> tickmq_core::Result<()> {
/// const WEEK: Duration = Duration::from_hours(7 * 24);
/// client.create_stream("orders").max_age(WEEK).max_length_bytes(20 << 30).await?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "nothing is created unless this is awaited"]
pub struct CreateStream {
    client: Client,
    name: String,
    binding_keys: Option<Vec<String>>,
    options: StreamOptions,
}

impl CreateStream {
    pub(super) fn new(client: Client, name: String, binding_keys: Option<Vec<String>>) -> Self {
        Self { client, name, binding_keys, options: StreamOptions::default() }
    }

    setters! {
        /// Drops segments once all their messages are this old.
        max_age(age: Duration) => options.max_age = Some(age);
        /// Drops the oldest segments while the stream is larger than this.
        max_length_bytes(bytes: u64) => options.max_length_bytes = Some(bytes);
        /// Sets the size of a segment file, the unit of retention.
        max_segment_bytes(bytes: u64) => options.max_segment_bytes = Some(bytes);
        /// Starts the stream on this many nodes, its leader included.
        initial_cluster_size(nodes: u16) => options.initial_cluster_size = Some(nodes);
        /// Chooses where the leader starts.
        leader_locator(locator: LeaderLocator) => options.leader_locator = Some(locator);
        /// Sets the size of each chunk's Bloom filter, from 16 to 255.
        filter_bytes(bytes: u8) => options.filter_bytes = Some(bytes);
    }
}

impl IntoFuture for CreateStream {
    type Output = Result<()>;
    type IntoFuture = Operation<()>;

    fn into_future(self) -> Operation<()> {
        let Self { client, name, binding_keys, options } = self;
        client.run(match binding_keys {
            Some(binding_keys) => Command::CreateSuperStream { name, binding_keys, options },
            None => Command::CreateStream { stream: name, options },
        })
    }
}
