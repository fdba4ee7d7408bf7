//! What a test can set, do and see.

use std::time::Duration;

use tickmq_core::Secret;
use tickmq_core::bytes::Bytes;
use tickmq_core::disque::{AddOptions, JobId};

use super::{Cluster, Host};

impl Cluster {
    /// Makes one node ask for a password. The cluster's URL holds none.
    #[must_use]
    pub fn password(mut self, node: usize, password: impl Into<Secret>) -> Self {
        self.nodes[node].password = Some(password.into());
        self
    }

    /// How long a node must be down for the others to stop counting on it. 15 s by default.
    #[must_use]
    pub fn node_timeout(self, node_timeout: Duration) -> Self {
        Self { node_timeout, ..self }
    }

    /// Lets jobs outlive a crash, as the append-only file does. They come back by their retry.
    #[must_use]
    pub fn append_only(self) -> Self {
        Self { is_append_only: true, ..self }
    }

    /// Adds a job on `node`, as another client would, with a copy on every node that is up.
    pub fn add(
        &mut self,
        host: &mut Host,
        node: usize,
        queue: &str,
        body: impl Into<Bytes>,
    ) -> JobId {
        let holders =
            (0..self.nodes.len()).filter(|&other| other == node || host.is_up(other)).collect();
        let queue = Bytes::copy_from_slice(queue.as_bytes());
        let id = self.create_job(host, node, holders, queue, body.into(), &AddOptions::default());
        self.serve_blocked(host);
        id
    }

    /// `CLUSTER LEAVING`.
    pub fn set_leaving(&mut self, host: &mut Host, node: usize, is_leaving: bool) {
        host.note(format_args!("node {node} is leaving: {is_leaving}"));
        self.nodes[node].is_leaving = is_leaving;
        self.serve_blocked(host);
    }

    /// Has a node answer `OOM` to ADDJOB, NACK and ENQUEUE.
    pub fn set_out_of_memory(&mut self, host: &mut Host, node: usize, is_out_of_memory: bool) {
        host.note(format_args!("node {node} is out of memory: {is_out_of_memory}"));
        self.nodes[node].is_out_of_memory = is_out_of_memory;
    }

    /// The body of every job that was ever added, in order.
    pub fn added(&self) -> Vec<Bytes> {
        self.added.clone()
    }

    /// The bodies of the jobs whose last copy went in a crash.
    pub fn lost(&self) -> Vec<Bytes> {
        self.lost.clone()
    }

    /// The bodies of the jobs that exist now, oldest first.
    pub fn unacknowledged(&self) -> Vec<Bytes> {
        let mut jobs: Vec<_> = self.jobs.values().collect();
        jobs.sort_by_key(|job| job.ctime);
        jobs.into_iter().map(|job| job.body.clone()).collect()
    }

    /// How many jobs wait for a consumer, on all nodes.
    pub fn queued(&self) -> usize {
        self.nodes.iter().flat_map(|node| node.queues.values()).map(|queue| queue.jobs.len()).sum()
    }

    /// How often `node` has been sent a command, named in upper case.
    pub fn command_count(&self, node: usize, name: &str) -> u64 {
        self.nodes[node].commands.get(name.as_bytes()).copied().unwrap_or(0)
    }
}
