//! ADDJOB and GETJOB, which may block their connection.

use std::collections::BTreeSet;
use std::time::Duration;

use tickmq_core::bytes::Bytes;
use tickmq_core::disque::wire::{FetchOptions, Reply};
use tickmq_core::disque::{AddOptions, Pause, ServerError, Value};

use super::{Cluster, Host, Timer, refuse, send};
use crate::model::Peer;

const LEAVING: &str = "LEAVING This node is leaving the cluster, please connect to a different one";
const TOO_FEW: &str = "NOREPL Not enough reachable nodes for the requested replication level";
/// How long a node takes to get jobs from another.
const IMPORT_DELAY: Duration = Duration::from_millis(5);

#[derive(Debug, Clone)]
pub(super) enum Blocked {
    Add(NewJob),
    Get { queues: Vec<Bytes>, with_counters: bool },
}

#[derive(Debug, Clone)]
pub(super) struct NewJob {
    pub(super) queue: Bytes,
    pub(super) body: Bytes,
    pub(super) options: AddOptions,
}

/// A reply, or `None` while the command is blocked.
pub(super) type Outcome = Result<Option<Value>, ServerError>;

impl Cluster {
    pub(super) fn add_job(
        &mut self,
        host: &mut Host,
        peer: Peer,
        node: usize,
        job: NewJob,
    ) -> Outcome {
        let NewJob { queue, options, .. } = &job;
        let (copies, is_leaving) = (self.copies(options), self.nodes[node].is_leaving);
        let reachable =
            (0..self.nodes.len()).filter(|&other| self.priority(host, other) < 10).count();
        if let Err(fault) = (AddOptions { replicate: Some(copies as u16), ..*options }).checked() {
            return refuse(&format!("ERR {fault}"));
        } else if is_leaving && copies == reachable + 1 {
            return refuse(&format!(
                "{TOO_FEW}, since I'm unable to hold a copy of the message for the following \
                 reason: I'm leaving the cluster"
            ));
        } else if copies > reachable {
            return refuse(TOO_FEW);
        } else if options.max_len.is_some_and(|max| self.queue_len(node, queue) as u64 >= max) {
            return refuse("MAXLEN Queue is already longer than the specified MAXLEN count");
        } else if self.is_paused(node, queue, Pause::In) {
            return refuse("PAUSED Queue paused in input, try later");
        }
        let reply = self.try_add(host, node, &job);
        if reply.is_none() {
            self.block(host, peer, Blocked::Add(job.clone()), Some(options.longest_block()));
        }
        Ok(reply)
    }

    pub(super) fn get_job(
        &mut self,
        host: &mut Host,
        peer: Peer,
        node: usize,
        queues: Vec<Bytes>,
        options: FetchOptions,
    ) -> Outcome {
        let FetchOptions { no_hang, timeout_ms, count, with_counters } = options;
        match self.try_get(host, node, &queues, count.unwrap_or(1), with_counters) {
            Some(jobs) => Ok(Some(jobs)),
            None if no_hang => Ok(Some(Value::NullArray)),
            None if self.nodes[node].is_leaving => refuse(LEAVING),
            None => {
                queues.iter().for_each(|name| _ = self.queue(host.now(), node, name));
                let timeout =
                    timeout_ms.filter(|&ms| ms > 0).map(|ms| Duration::from_millis(ms.into()));
                self.block(host, peer, Blocked::Get { queues, with_counters }, timeout);
                Ok(None)
            }
        }
    }

    /// Answers every blocked command that can be, and runs what waited behind it.
    pub(super) fn serve_blocked(&mut self, host: &mut Host) {
        let mut has_served = true;
        while std::mem::take(&mut has_served) {
            let blocked =
                self.clients.iter().filter(|(_, it)| it.blocked.is_some() && host.is_up(it.node));
            for (peer, node) in blocked.map(|(&peer, it)| (peer, it.node)).collect::<Vec<_>>() {
                let reply = match self.clients[&peer].blocked.clone() {
                    blocked if self.nodes[node].is_leaving => {
                        self.give_up(host, node, blocked);
                        Some(Value::Error(ServerError::new(LEAVING)))
                    }
                    Some(Blocked::Add(job)) => self.try_add(host, node, &job),
                    // A GETJOB that had to wait gets one job, whatever its count.
                    Some(Blocked::Get { queues, with_counters }) => {
                        self.try_get(host, node, &queues, 1, with_counters)
                    }
                    None => None,
                };
                if let Some(reply) = reply {
                    self.unblock(host, peer, &reply);
                    has_served = true;
                }
            }
        }
    }

    pub(super) fn time_out(&mut self, host: &mut Host, peer: Peer) {
        let Some(client) = self.clients.get(&peer) else { return };
        let reply = match client.blocked {
            Some(Blocked::Get { .. }) => Value::NullArray,
            _ => Value::Error(ServerError::new(
                "NOREPL Timeout reached before replicating to the requested number of nodes",
            )),
        };
        self.give_up(host, client.node, client.blocked.clone());
        self.unblock(host, peer, &reply);
    }

    /// Deleting a job whose replication was cut short is best-effort, so some survive.
    pub(super) fn give_up(&mut self, host: &mut Host, node: usize, blocked: Option<Blocked>) {
        let Some(Blocked::Add(NewJob { queue, body, options })) = blocked else { return };
        let others: BTreeSet<_> =
            self.available(host, node).filter(|&other| other != node).collect();
        if !others.is_empty() && host.rng().u8(..4) == 0 {
            self.create_job(host, node, others, queue, body, &options);
        }
    }

    fn copies(&self, options: &AddOptions) -> usize {
        options.replicate.map_or(self.nodes.len().min(3), usize::from)
    }

    /// The nodes that would take a copy now, from `node` on.
    fn available(&self, host: &Host, node: usize) -> impl Iterator<Item = usize> {
        let all = (node..self.nodes.len()).chain(0..node);
        all.filter(|&other| host.is_up(other) && !self.nodes[other].is_leaving)
    }

    fn try_add(&mut self, host: &mut Host, node: usize, job: &NewJob) -> Option<Value> {
        let copies = self.copies(&job.options);
        let holders: BTreeSet<_> = self.available(host, node).take(copies).collect();
        let needed = if job.options.asynchronous == Some(true) { 1 } else { copies };
        (holders.len() >= needed).then(|| {
            let id = self.create_job(
                host,
                node,
                holders,
                job.queue.clone(),
                job.body.clone(),
                &job.options,
            );
            Value::Simple(id.to_string().into())
        })
    }

    fn try_get(
        &mut self,
        host: &mut Host,
        node: usize,
        queues: &[Bytes],
        count: u32,
        with_counters: bool,
    ) -> Option<Value> {
        let mut jobs = Vec::new();
        while jobs.len() < count as usize && queues.iter().any(|name| self.offers(node, name)) {
            let room = count as usize - jobs.len();
            jobs.extend(
                queues.iter().filter_map(|name| self.pop(host.now(), node, name)).take(room),
            );
        }
        for name in queues {
            if self.exporter(host, node, name).is_some() {
                if self.wanted.is_empty() {
                    host.set_cluster_timer(Timer::Import, host.now() + IMPORT_DELAY);
                }
                self.wanted.insert((node, name.clone()));
            }
        }
        let jobs: Vec<_> =
            jobs.into_iter().map(|id| self.jobs[&id].to_job(id, with_counters)).collect();
        (!jobs.is_empty()).then(|| jobs.to_value())
    }

    fn block(&mut self, host: &mut Host, peer: Peer, blocked: Blocked, timeout: Option<Duration>) {
        let client = self.clients.get_mut(&peer).expect("the connection that sent the command");
        client.blocked = Some(blocked);
        host.set_timer(
            client.node,
            Timer::Unblock(peer),
            timeout.map(|timeout| host.now() + timeout),
        );
    }

    fn unblock(&mut self, host: &mut Host, peer: Peer, reply: &Value) {
        let client = self.clients.get_mut(&peer).expect("the connection that is blocked");
        client.blocked = None;
        host.set_timer(client.node, Timer::Unblock(peer), None);
        send(host, peer, reply);
        self.run_backlog(host, peer);
    }
}
