//! Jobs and queues: their copies, their timers, and their moves between nodes.

use std::collections::BTreeSet;
use std::time::Duration;

use tickmq_core::bytes::Bytes;
use tickmq_core::disque::{AddOptions, Counters, Job, JobId, Pause};
use tickmq_core::time::{Time, earliest};

use super::{Cluster, Host, Timer};

/// The most jobs that one node hands another at once.
const IMPORT_BATCH: usize = 100;

#[derive(Debug)]
pub(super) struct Stored {
    pub(super) queue: Bytes,
    pub(super) body: Bytes,
    pub(super) holders: BTreeSet<usize>,
    pub(super) queued_on: Option<usize>,
    pub(super) replicate: usize,
    pub(super) ctime: i64,
    pub(super) created: Time,
    pub(super) ttl: Duration,
    pub(super) delay: Duration,
    pub(super) retry: Duration,
    pub(super) requeue_at: Option<Time>,
    pub(super) counters: Counters,
    was_queued: bool,
}

#[derive(Debug)]
pub(super) struct Queue {
    /// By creation time.
    pub(super) jobs: BTreeSet<(i64, JobId)>,
    pub(super) pause: Pause,
    pub(super) created: Time,
    pub(super) used: Time,
    pub(super) jobs_in: u64,
    pub(super) jobs_out: u64,
    pub(super) import_from: BTreeSet<usize>,
}

impl Stored {
    pub(super) fn to_job(&self, id: JobId, with_counters: bool) -> Job {
        Job::new(&self.queue, id, &self.body, with_counters.then_some(self.counters))
    }

    /// Starts the retry period afresh.
    pub(super) fn restart_retry(&mut self, host: &mut Host, id: JobId) {
        self.requeue_at = (!self.retry.is_zero()).then(|| host.now() + self.retry);
        self.set_timer(host, id);
    }

    fn set_timer(&self, host: &mut Host, id: JobId) {
        host.set_cluster_timer(
            Timer::Job(id),
            earliest(self.requeue_at, Some(self.created + self.ttl)),
        );
    }
}

impl Cluster {
    pub(super) fn queue(&mut self, now: Time, node: usize, name: &Bytes) -> &mut Queue {
        self.nodes[node].queues.entry(name.clone()).or_insert_with(|| Queue {
            jobs: BTreeSet::new(),
            pause: Pause::None,
            created: now,
            used: now,
            jobs_in: 0,
            jobs_out: 0,
            import_from: BTreeSet::new(),
        })
    }

    pub(super) fn queue_len(&self, node: usize, name: &Bytes) -> usize {
        self.nodes[node].queues.get(name).map_or(0, |queue| queue.jobs.len())
    }

    /// Whether the queue is paused in `direction`, which is `In` or `Out`.
    pub(super) fn is_paused(&self, node: usize, name: &Bytes, direction: Pause) -> bool {
        self.nodes[node]
            .queues
            .get(name)
            .is_some_and(|queue| [direction, Pause::All].contains(&queue.pause))
    }

    /// Whether a job can be taken from the queue on this node.
    pub(super) fn offers(&self, node: usize, name: &Bytes) -> bool {
        self.queue_len(node, name) > 0 && !self.is_paused(node, name, Pause::Out)
    }

    pub(super) fn create_job(
        &mut self,
        host: &mut Host,
        node: usize,
        holders: BTreeSet<usize>,
        queue: Bytes,
        body: Bytes,
        options: &AddOptions,
    ) -> JobId {
        let ttl = options.ttl_secs.unwrap_or(AddOptions::DEFAULT_TTL_SECS);
        let retry = options.retry_secs.unwrap_or((ttl / 10).clamp(1, 300));
        let random: String = (0..24).map(|_| host.rng().alphanumeric()).collect();
        let minutes = (ttl / 60).min(0xffff) & !1 | u32::from(retry > 0);
        let id = format!("D-{}-{random}-{minutes:04x}", self.nodes[node].id.prefix());
        let id: JobId = id.parse().expect("a well-formed id");
        self.last_ctime =
            (host.unix_time().as_millis() as i64 * 1_000_000).max(self.last_ctime + 1);
        let home = holders.get(&node).or(holders.first()).copied().expect("a job has a copy");
        let [ttl, retry, delay] =
            [ttl, retry, options.delay_secs.unwrap_or(0)].map(|s| Duration::from_secs(s.into()));
        let job = Stored {
            queue,
            body: body.clone(),
            replicate: holders.len(),
            holders,
            queued_on: None,
            ctime: self.last_ctime,
            created: host.now(),
            ttl,
            delay,
            retry,
            requeue_at: Some(host.now() + delay),
            counters: Counters::default(),
            was_queued: false,
        };
        job.set_timer(host, id);
        self.added.push(body);
        self.jobs.insert(id, job);
        if delay.is_zero() {
            self.enqueue(host, home, id, false);
        }
        id
    }

    /// Queues a job on a node that holds it, and says whether that changed anything.
    pub(super) fn enqueue(
        &mut self,
        host: &mut Host,
        node: usize,
        id: JobId,
        is_nack: bool,
    ) -> bool {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.holders.contains(&node)) else {
            return false;
        };
        if job.queued_on == Some(node) || job.requeue_at.is_none() {
            return false;
        }
        match (is_nack, std::mem::replace(&mut job.was_queued, true)) {
            (true, _) => job.counters.nacks += 1,
            (false, true) => job.counters.additional_deliveries += 1,
            (false, false) => {}
        }
        job.restart_retry(host, id);
        self.move_to(host.now(), id, Some(node));
        true
    }

    /// Takes a job off the queue that it is on, if any, and puts it on that of `node`, if any.
    pub(super) fn move_to(&mut self, now: Time, id: JobId, node: Option<usize>) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.holders.extend(node);
        let (from, name, entry) =
            (std::mem::replace(&mut job.queued_on, node), job.queue.clone(), (job.ctime, id));
        if let Some(from) = from {
            self.queue(now, from, &name).jobs.remove(&entry);
        }
        if let Some(node) = node {
            let queue = self.queue(now, node, &name);
            queue.jobs.insert(entry);
            (queue.jobs_in, queue.used) = (queue.jobs_in + 1, now);
        }
    }

    /// Takes the oldest job that the queue offers.
    pub(super) fn pop(&mut self, now: Time, node: usize, name: &Bytes) -> Option<JobId> {
        let queue = self.offers(node, name).then(|| self.queue(now, node, name))?;
        let &(_, id) = queue.jobs.first()?;
        (queue.jobs_out, queue.used) = (queue.jobs_out + 1, now);
        self.move_to(now, id, None);
        Some(id)
    }

    pub(super) fn delete(&mut self, host: &mut Host, id: JobId) -> Option<Stored> {
        self.move_to(host.now(), id, None);
        host.set_cluster_timer(Timer::Job(id), None);
        self.jobs.remove(&id)
    }

    /// Deletes one node's copy, and gives the job if that was the last.
    pub(super) fn delete_copy(
        &mut self,
        host: &mut Host,
        node: usize,
        id: JobId,
    ) -> Option<Stored> {
        if self.jobs.get(&id)?.queued_on == Some(node) {
            self.move_to(host.now(), id, None);
        }
        let holders = &mut self.jobs.get_mut(&id)?.holders;
        holders.remove(&node);
        holders.is_empty().then(|| self.delete(host, id))?
    }

    pub(super) fn wake_job(&mut self, host: &mut Host, id: JobId) {
        let Some(job) = self.jobs.get(&id) else { return };
        if job.created + job.ttl <= host.now() {
            self.delete(host, id);
            return;
        }
        let is_waiting = job.queued_on.is_some_and(|node| host.is_up(node));
        let can_queue =
            |&node: &usize| host.is_up(node) && !self.is_paused(node, &job.queue, Pause::In);
        let is_origin = |&node: &usize| Some(self.nodes[node].id.prefix()) == id.origin();
        let holders = || job.holders.iter().copied().filter(can_queue);
        match holders().find(is_origin).or(holders().next()).filter(|_| !is_waiting) {
            Some(node) => _ = self.enqueue(host, node, id, false),
            None => {
                let job = self.jobs.get_mut(&id).expect("the job was just found");
                job.requeue_at = Some(host.now() + job.retry.max(Duration::from_secs(1)));
                job.set_timer(host, id);
            }
        }
    }

    /// A node that has jobs of the queue to hand to `node`.
    pub(super) fn exporter(&self, host: &Host, node: usize, name: &Bytes) -> Option<usize> {
        let can_import =
            host.is_up(node) && !self.nodes[node].is_leaving && self.queue_len(node, name) == 0;
        (0..self.nodes.len())
            .find(|&other| can_import && host.is_up(other) && self.offers(other, name))
    }

    pub(super) fn import(&mut self, host: &mut Host) {
        for (node, name) in std::mem::take(&mut self.wanted) {
            let Some(from) = self.exporter(host, node, &name) else { continue };
            self.queue(host.now(), node, &name).import_from.insert(from);
            for _ in 0..IMPORT_BATCH {
                let Some(id) = self.pop(host.now(), from, &name) else { break };
                self.move_to(host.now(), id, Some(node));
            }
        }
    }

    /// What a crash takes: the queues, and without the append-only file the jobs too.
    pub(super) fn forget_memory(&mut self, host: &mut Host, node: usize) {
        for id in self.jobs.keys().copied().collect::<Vec<_>>() {
            if !self.is_append_only {
                let last_copy = self.delete_copy(host, node, id);
                self.lost.extend(last_copy.map(|job| job.body));
            } else if self.jobs[&id].queued_on == Some(node) {
                self.move_to(host.now(), id, None);
            }
        }
        self.nodes[node].queues.clear();
    }
}
