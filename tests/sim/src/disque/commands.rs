//! Running one command.

use std::time::SystemTime;

use tickmq_core::bytes::Bytes;
use tickmq_core::disque::wire::{Command, IdVerb, RawCommand, Reply, ServerTime};
use tickmq_core::disque::{JobId, Pause, ServerError, Value};

use super::blocking::{NewJob, Outcome};
use super::{Cluster, Host, refuse, send};
use crate::model::Peer;

impl Cluster {
    pub(super) fn execute(&mut self, host: &mut Host, peer: Peer, request: Value) -> Outcome {
        let client = self.clients.get_mut(&peer).expect("the connection that sent the command");
        let node = client.node;
        if let Value::Array(words) = &request {
            let name = words[0].as_bytes().unwrap_or_default().to_ascii_uppercase();
            *self.nodes[node].commands.entry(name).or_default() += 1;
        }
        Ok(Some(match Command::parse(request)? {
            Command::Auth(given) => {
                let Some(password) = &self.nodes[node].password else {
                    return refuse("ERR Client sent AUTH, but no password is set");
                };
                client.is_authenticated = *password == given;
                if client.is_authenticated {
                    simple("OK")
                } else {
                    return refuse("ERR invalid password");
                }
            }
            _ if !client.is_authenticated => return refuse("NOAUTH Authentication required."),
            Command::AddJob { .. } | Command::Ids(IdVerb::Nack | IdVerb::Enqueue, _)
                if self.nodes[node].is_out_of_memory =>
            {
                return refuse("OOM command not allowed when used memory > 'maxmemory'.");
            }
            Command::SetName(name) => {
                client.name = Some(name);
                simple("OK")
            }
            Command::AddJob { queue, body, options } => {
                return self.add_job(host, peer, node, NewJob { queue, body, options });
            }
            Command::GetJob { queues, options } => {
                return self.get_job(host, peer, node, queues, options);
            }
            Command::Ids(verb, ids) => {
                (ids.into_iter().filter(|&id| self.apply(host, node, verb, id)).count() as u64)
                    .to_value()
            }
            Command::Working(id) => self.working(host, node, id)?,
            Command::Pause { queue, state, broadcast } => {
                self.pause(host, node, &queue, state, broadcast)
            }
            Command::Ping => simple("PONG"),
            Command::Time => ServerTime(SystemTime::UNIX_EPOCH + host.unix_time()).to_value(),
            Command::Hello => self.hello(host, node).to_value(),
            Command::Info(section) => self.info(node, section).to_value(),
            Command::Show(id) => self.show(host, node, id).to_value(),
            Command::QueueLen(queue) => (self.queue_len(node, &queue) as u64).to_value(),
            Command::QueuePeek { queue, count } => self.peek(node, &queue, count).to_value(),
            Command::QueueStat(queue) => {
                self.stat(host, node, &queue).map_or(Value::NullArray, |it| it.to_value())
            }
            Command::QueueScan(scan, filter) => self.scan_queues(node, scan, filter),
            Command::JobScan(scan, filter) => self.scan_jobs(host, node, scan, &filter),
            Command::Raw(raw) => return self.other(host, peer, node, &raw),
        }))
    }

    /// Whether the job counts in the reply.
    fn apply(&mut self, host: &mut Host, node: usize, verb: IdVerb, id: JobId) -> bool {
        let Some(job) = self.jobs.get(&id) else { return false };
        let (is_held, is_queued) = (job.holders.contains(&node), job.queued_on == Some(node));
        match verb {
            IdVerb::Nack | IdVerb::Enqueue => {
                return self.enqueue(host, node, id, verb == IdVerb::Nack);
            }
            IdVerb::Dequeue if is_queued => self.move_to(host.now(), id, None),
            IdVerb::Dequeue => return false,
            IdVerb::Delete => _ = self.delete_copy(host, node, id),
            IdVerb::Ack if !is_held && (self.nodes[node].is_leaving || id.is_at_most_once()) => {}
            IdVerb::Ack | IdVerb::FastAck => _ = self.delete(host, id),
        }
        is_held
    }

    fn working(&mut self, host: &mut Host, node: usize, id: JobId) -> Result<Value, ServerError> {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.holders.contains(&node)) else {
            return refuse("NOJOB Job not known in the context of this node.");
        };
        if host.now() - job.created > job.ttl / 2 {
            return refuse(
                "TOOLATE Half of job TTL already elapsed, you are no longer allowed to postpone \
                 the next delivery.",
            );
        }
        job.restart_retry(host, id);
        let retry = job.retry;
        self.move_to(host.now(), id, None);
        Ok(retry.to_value())
    }

    fn pause(
        &mut self,
        host: &Host,
        node: usize,
        name: &Bytes,
        state: Option<Pause>,
        broadcast: bool,
    ) -> Value {
        let state = state.unwrap_or(self.queue(host.now(), node, name).pause);
        for other in
            (0..self.nodes.len()).filter(|&other| other == node || broadcast && host.is_up(other))
        {
            self.queue(host.now(), other, name).pause = state;
        }
        simple(state.name())
    }

    fn other(&mut self, host: &mut Host, peer: Peer, node: usize, raw: &RawCommand) -> Outcome {
        let words = [&raw.name].into_iter().chain(&raw.arguments);
        let words: Vec<_> =
            words.map(|word| String::from_utf8_lossy(word).to_uppercase()).collect();
        Ok(Some(match Vec::from_iter(words.iter().map(String::as_str))[..] {
            ["PING", _] => raw.arguments[0].to_value(),
            ["CLIENT", "GETNAME"] => self.clients[&peer].name.to_value(),
            ["CLUSTER", "LEAVING"] => {
                simple(if self.nodes[node].is_leaving { "yes" } else { "no" })
            }
            ["CLUSTER", "LEAVING", answer @ ("YES" | "NO")] => {
                self.nodes[node].is_leaving = answer == "YES";
                simple("OK")
            }
            ["QUIT"] => {
                send(host, peer, &simple("OK"));
                host.close(peer);
                self.clients.entry(peer).and_modify(|client| client.backlog.clear());
                return Ok(None);
            }
            _ => return refuse(&format!("ERR unknown command '{}'", raw.name.escape_ascii())),
        }))
    }
}

fn simple(text: &'static str) -> Value {
    Value::Simple(text.into())
}
