//! One node's view of the cluster, its jobs and its queues.

use std::collections::BTreeMap;

use tickmq_core::bytes::Bytes;
use tickmq_core::disque::wire::{JobFilter, Page, QueueFilter, Reply, ScanOptions};
use tickmq_core::disque::{
    Hello, HelloNode, Info, Job, JobId, JobInfo, JobState, QueueInfo, Value,
};

use super::blocking::Blocked;
use super::{Cluster, Host, PORT};
use crate::model::Listener;

impl Cluster {
    /// What HELLO says of `node`.
    pub(super) fn priority(&self, host: &Host, node: usize) -> u32 {
        let node = &self.nodes[node];
        match node.down_since {
            _ if node.is_leaving => 100,
            Some(since) if host.now() - since >= self.node_timeout => 100,
            Some(_) if node.is_crashed => 5,
            _ => 1,
        }
    }

    pub(super) fn hello(&self, host: &Host, answering: usize) -> Hello {
        let listed = |node: usize| {
            let endpoint = host.endpoint(Listener { node, port: PORT });
            HelloNode {
                id: self.nodes[node].id,
                host: if self.nodes.len() == 1 { "" } else { endpoint.host() }.to_owned(),
                port: endpoint.port(),
                priority: self.priority(host, node),
            }
        };
        Hello {
            id: Some(self.nodes[answering].id),
            nodes: (0..self.nodes.len()).map(listed).collect(),
        }
    }

    pub(super) fn info(&self, node: usize, section: Option<Bytes>) -> Info {
        let jobs = self.jobs.values().filter(|job| job.holders.contains(&node)).count();
        let clients = self.clients.values().filter(|client| client.node == node).count();
        let all = [
            ("Server", "disque_version", "1.0-rc1".to_owned()),
            ("Clients", "connected_clients", clients.to_string()),
            ("Jobs", "registered_jobs", jobs.to_string()),
            ("Queues", "registered_queues", self.nodes[node].queues.len().to_string()),
        ];
        let is_wanted = |heading: &str| {
            section.as_ref().is_none_or(|it| it.eq_ignore_ascii_case(heading.as_bytes()))
        };
        let wanted = all.into_iter().filter(|(heading, ..)| is_wanted(heading));
        let sections = wanted.map(|(heading, key, value)| {
            (heading.to_owned(), BTreeMap::from([(key.to_owned(), value)]))
        });
        Info { sections: sections.collect() }
    }

    pub(super) fn show(&self, host: &Host, node: usize, id: JobId) -> Option<JobInfo> {
        let job = self.jobs.get(&id).filter(|job| job.holders.contains(&node))?;
        let requeue_within = job.requeue_at.map(|at| (at - host.now()).as_millis() as i64);
        Some(JobInfo {
            id,
            queue: Some(job.queue.clone()),
            state: if job.queued_on == Some(node) { JobState::Queued } else { JobState::Active },
            replicate: job.replicate as i64,
            ttl: job.created + job.ttl - host.now(),
            ctime: job.ctime,
            delay: job.delay,
            retry: job.retry,
            nacks: job.counters.nacks.into(),
            additional_deliveries: job.counters.additional_deliveries.into(),
            nodes_delivered: job.holders.iter().map(|&holder| self.nodes[holder].id).collect(),
            nodes_confirmed: Vec::new(),
            next_requeue_within_ms: requeue_within,
            next_awake_within_ms: requeue_within,
            body: Some(job.body.clone()),
        })
    }

    pub(super) fn peek(&self, node: usize, name: &Bytes, count: i64) -> Vec<Job> {
        let mut queued: Vec<_> =
            self.nodes[node].queues.get(name).into_iter().flat_map(|it| &it.jobs).collect();
        if count < 0 {
            queued.reverse();
        }
        queued
            .iter()
            .take(count.unsigned_abs() as usize)
            .map(|(_, id)| self.jobs[id].to_job(*id, false))
            .collect()
    }

    pub(super) fn stat(&self, host: &Host, node: usize, name: &Bytes) -> Option<QueueInfo> {
        let queue = self.nodes[node].queues.get(name)?;
        let blocked = self.clients.values().filter(|client| {
            client.node == node && matches!(&client.blocked, Some(Blocked::Get { queues, .. }) if queues.contains(name))
        });
        Some(QueueInfo {
            name: name.clone(),
            len: queue.jobs.len() as u64,
            age: host.now() - queue.created,
            idle: host.now() - queue.used,
            blocked: blocked.count() as u64,
            import_from: queue.import_from.iter().map(|&other| self.nodes[other].id).collect(),
            import_rate: 0,
            jobs_in: queue.jobs_in,
            jobs_out: queue.jobs_out,
            pause: queue.pause,
        })
    }

    /// The model measures no import rate, so every queue's is zero.
    pub(super) fn scan_queues(&self, node: usize, scan: ScanOptions, filter: QueueFilter) -> Value {
        let lengths = filter.min_len.unwrap_or(0)..=filter.max_len.unwrap_or(u64::MAX);
        page(self.nodes[node].queues.iter(), scan, |(name, queue)| {
            let is_wanted = lengths.contains(&(queue.jobs.len() as u64))
                && filter.import_rate.unwrap_or(0) == 0;
            is_wanted.then(|| name.to_value())
        })
    }

    pub(super) fn scan_jobs(
        &self,
        host: &Host,
        node: usize,
        scan: ScanOptions,
        filter: &JobFilter,
    ) -> Value {
        page(self.jobs.keys(), scan, |&id| {
            let job = self.show(host, node, id)?;
            let is_wanted = (filter.queue.is_none() || filter.queue == job.queue)
                && (filter.states.is_empty() || filter.states.contains(&job.state));
            is_wanted.then(|| {
                if filter.with_details {
                    job.to_value()
                } else {
                    Value::Simple(id.to_string().into())
                }
            })
        })
    }
}

/// The cursor counts entries, so unlike the server's it can miss some while others are deleted.
fn page<T>(
    entries: impl ExactSizeIterator<Item = T>,
    scan: ScanOptions,
    list: impl FnMut(T) -> Option<Value>,
) -> Value {
    let count = if scan.busy_loop { usize::MAX } else { scan.count.unwrap_or(100).max(1) as usize };
    let end = (scan.cursor as usize).saturating_add(count);
    let cursor = if end < entries.len() { end as u64 } else { 0 };
    Page {
        cursor,
        items: entries.skip(scan.cursor as usize).take(count).filter_map(list).collect(),
    }
    .to_value()
}
