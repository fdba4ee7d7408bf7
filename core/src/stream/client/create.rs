//! The builder of a new stream or super stream.

use std::time::Duration;

use super::Client;
use crate::stream::machine::Command;
use crate::stream::routing::{check_partitions, partition_names};
use crate::stream::{LeaderLocator, StreamOptions};
use crate::{Operation, Result};

/// A stream or super stream to create. Await it once its options are set.
///
/// ```
/// # use {std::time::Duration, tickmq_core::stream::Client};
/// # async fn run(client: Client) -> tickmq_core::Result<()> {
/// const WEEK: Duration = Duration::from_secs(7 * 24 * 60 * 60);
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

    /// Drops segments once all their messages are this old.
    pub fn max_age(mut self, age: Duration) -> Self {
        self.options.max_age = Some(age);
        self
    }

    /// Drops the oldest segments while the stream is larger than this.
    pub fn max_length_bytes(mut self, bytes: u64) -> Self {
        self.options.max_length_bytes = Some(bytes);
        self
    }

    /// Sets the size of a segment file, the unit of retention.
    pub fn max_segment_bytes(mut self, bytes: u64) -> Self {
        self.options.max_segment_bytes = Some(bytes);
        self
    }

    /// Starts the stream on this many nodes, its leader included.
    pub fn initial_cluster_size(mut self, nodes: u16) -> Self {
        self.options.initial_cluster_size = Some(nodes);
        self
    }

    /// Chooses where the leader starts.
    pub fn leader_locator(mut self, locator: LeaderLocator) -> Self {
        self.options.leader_locator = Some(locator);
        self
    }

    /// Sets the size of each chunk's Bloom filter, from 16 to 255.
    pub fn filter_bytes(mut self, bytes: u8) -> Self {
        self.options.filter_bytes = Some(bytes);
        self
    }
}

impl IntoFuture for CreateStream {
    type Output = Result<()>;
    type IntoFuture = Operation<()>;

    fn into_future(self) -> Operation<()> {
        let Self { client, name, binding_keys, options } = self;
        let Some(binding_keys) = binding_keys else {
            return client.run(Command::CreateStream { stream: name, options });
        };
        Operation::new(async move {
            let wanted = partition_names(&name, &binding_keys);
            let create = Command::CreateSuperStream { name: name.clone(), binding_keys, options };
            client.run::<()>(create).await?;
            check_partitions(&name, &wanted, client.partitions(&name).await)
        })
    }
}
