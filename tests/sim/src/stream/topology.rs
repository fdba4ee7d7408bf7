//! Streams and super streams: creating them, finding them, and electing their leaders.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::time::Duration;

use tickmq_core::stream::wire::{
    Broker, ChunkHeader, Code, Map, Offset, Reply, ServerFrame, StreamMetadata,
};

use super::connection::Answer;
use super::groups::Member;
use super::log::Log;
use super::publishing::Write;
use super::subscriptions::lookup;
use super::{Cluster, Due, Host, PORT, Timer};
use crate::model::{Breach, Listener, Peer};
use crate::random_duration;

/// How long the other nodes wait for a frozen one.
pub(super) const SUSPICION_TIME: Duration = Duration::from_secs(5);
const ELECTION_TIME: RangeInclusive<Duration> =
    Duration::from_millis(10)..=Duration::from_millis(400);
/// With the virtual host `/`, a longer name does not fit in a directory name.
const MAX_NAME_BYTES: usize = 233;
const NO_LEADER: u16 = 0xffff;

/// A stream that is deleted and created again gets a new id.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct StreamId(u64);

pub(super) struct Stream {
    pub(super) name: String,
    pub(super) members: Vec<usize>,
    /// `None` during an election.
    pub(super) leader: Option<usize>,
    pub(super) log: Log,
    pub(super) queue: Vec<Write>,
    /// Its subscriptions, and those that have ended since the last write.
    pub(super) readers: BTreeSet<(Peer, u8)>,
    arguments: BTreeSet<(String, String)>,
    epoch: u64,
}

impl Stream {
    pub(super) fn has_quorum(&self, host: &Host) -> bool {
        self.members.iter().filter(|&&node| host.is_up(node)).count() * 2 > self.members.len()
    }

    /// The header of a chunk written now.
    pub(super) fn stamp(&self, host: &Host) -> ChunkHeader {
        let timestamp_ms = host.unix_time().as_millis() as i64;
        ChunkHeader { timestamp_ms, epoch: self.epoch, ..ChunkHeader::default() }
    }
}

impl Cluster {
    /// The stream, if it exists, may be used and has a leader.
    pub(super) fn available(&self, name: &str) -> Result<StreamId, Code> {
        self.check_access(name)?;
        let id = *self.names.get(name).ok_or(Code::STREAM_DOES_NOT_EXIST)?;
        self.streams[&id].leader.map(|_| id).ok_or(Code::STREAM_NOT_AVAILABLE)
    }

    fn check_access(&self, name: &str) -> Result<(), Code> {
        let is_forbidden = self.settings.forbidden_streams.iter().any(|known| known == name);
        if is_forbidden { Err(Code::ACCESS_REFUSED) } else { Ok(()) }
    }

    pub(super) fn create(
        &mut self,
        host: &mut Host,
        node: usize,
        name: &str,
        arguments: &Map,
    ) -> Result<Answer, Breach> {
        check_creation(name, arguments)?;
        if name.is_empty() || name.starts_with("amq.") {
            return Ok(Err(Code::PRECONDITION_FAILED));
        }
        Ok(self.check_access(name).and_then(|()| self.place(host, node, name, arguments)))
    }

    pub(super) fn place(
        &mut self,
        host: &mut Host,
        node: usize,
        name: &str,
        arguments: &Map,
    ) -> Answer {
        let nodes = self.settings.nodes;
        let size = lookup(arguments, "initial-cluster-size").and_then(|size| size.parse().ok());
        let first = match lookup(arguments, "queue-leader-locator") {
            Some("balanced") => self.streams.len(),
            _ => node,
        };
        let arguments = arguments.iter().cloned().collect();
        if let Some(id) = self.names.get(name) {
            let is_same = self.streams[id].arguments == arguments;
            return Err(if is_same {
                Code::STREAM_ALREADY_EXISTS
            } else {
                Code::PRECONDITION_FAILED
            });
        }
        let members: Vec<_> =
            (0..size.unwrap_or(nodes).min(nodes)).map(|at| (first + at) % nodes).collect();
        let (id, name) = (StreamId(self.next_id()), name.to_owned());
        let leader = members.iter().copied().find(|&node| host.is_up(node));
        let (log, queue, readers) = Default::default();
        self.names.insert(name.clone(), id);
        let stream = Stream { name, members, leader, log, queue, readers, arguments, epoch: 1 };
        self.streams.insert(id, stream);
        Ok(Reply::Create {})
    }

    pub(super) fn delete(&mut self, host: &mut Host, name: &str) -> Answer {
        self.check_access(name)?;
        let id = self.names.remove(name).ok_or(Code::STREAM_DOES_NOT_EXIST)?;
        self.abandon_queue(host, id);
        self.evict(host, id, true, |_| true);
        self.streams.remove(&id);
        self.super_streams
            .values_mut()
            .for_each(|all| all.retain(|(partition, _)| partition != name));
        Ok(Reply::Delete {})
    }

    pub(super) fn create_super(
        &mut self,
        host: &mut Host,
        name: &str,
        partitions: &[String],
        binding_keys: &[String],
        arguments: &Map,
    ) -> Result<Answer, Breach> {
        partitions.iter().try_for_each(|partition| check_creation(partition, arguments))?;
        if name.is_empty() || partitions.len() != binding_keys.len() {
            return Ok(Err(Code::PRECONDITION_FAILED));
        }
        if self.super_streams.contains_key(name)
            || partitions.iter().any(|it| self.names.contains_key(it))
        {
            return Ok(Err(Code::STREAM_ALREADY_EXISTS));
        }
        Ok(self.check_access(name).and_then(|()| {
            for (node, partition) in partitions.iter().enumerate() {
                self.place(host, node, partition, arguments)?;
            }
            let bound = partitions.iter().cloned().zip(binding_keys.iter().cloned());
            self.super_streams.insert(name.to_owned(), bound.collect());
            Ok(Reply::CreateSuperStream {})
        }))
    }

    pub(super) fn delete_super(&mut self, host: &mut Host, name: &str) -> Answer {
        self.check_access(name)?;
        for (partition, _) in self.super_streams.remove(name).ok_or(Code::STREAM_DOES_NOT_EXIST)? {
            self.delete(host, &partition)?;
        }
        Ok(Reply::DeleteSuperStream {})
    }

    /// All partitions, or those bound with `key`.
    pub(super) fn partitions(&self, name: &str, key: Option<&str>) -> Result<Vec<String>, Code> {
        let all = self.super_streams.get(name).ok_or(Code::STREAM_DOES_NOT_EXIST)?;
        let bound = all.iter().filter(|(_, binding)| key.is_none_or(|key| key == binding));
        Ok(bound.map(|(partition, _)| partition.clone()).collect())
    }

    pub(super) fn metadata(&self, host: &mut Host, names: &[String]) -> Reply {
        let mut streams = Vec::new();
        let mut listed = BTreeSet::new();
        for name in names.iter().collect::<BTreeSet<_>>() {
            let found = self.names.get(name).map(|id| &self.streams[id]);
            let (code, leader, members) = match found {
                None => (Code::STREAM_DOES_NOT_EXIST, None, &[][..]),
                // An election shows either as a code or as a missing leader.
                Some(stream) if stream.leader.is_none() && host.rng().bool() => {
                    (Code::STREAM_NOT_AVAILABLE, None, &[][..])
                }
                Some(stream) => (Code::OK, stream.leader, &stream.members[..]),
            };
            let replicas = members.iter().filter(|&&node| Some(node) != leader && host.is_up(node));
            let replicas: Vec<_> = replicas.map(|&node| node as u16).collect();
            let leader = leader.map(|node| node as u16);
            listed.extend(replicas.iter().copied().chain(leader));
            let leader = leader.unwrap_or(NO_LEADER);
            streams.push(StreamMetadata { stream: name.clone(), code, leader, replicas });
        }
        host.rng().shuffle(&mut streams);
        let brokers = listed.into_iter().map(|reference| {
            let (host, port) = self.advertised(host, reference.into());
            Broker { reference, host, port: port.into() }
        });
        Reply::Metadata { brokers: brokers.collect(), streams }
    }

    pub(super) fn advertised(&self, host: &Host, node: usize) -> (String, u16) {
        let endpoint = host.endpoint(Listener { node, port: PORT });
        let name = self.settings.advertised_host.as_deref().unwrap_or(endpoint.host());
        (name.to_owned(), endpoint.port())
    }

    pub(super) fn stats(&self, name: &str) -> Answer {
        let ids = self.streams[&self.available(name)?].log.chunk_ids();
        let (first, last) = ids.map_or((-1, -1), |(first, last)| (first as i64, last as i64));
        let stats =
            [("first_chunk_id", first), ("last_chunk_id", last), ("committed_chunk_id", last)];
        Ok(Reply::StreamStats { stats: stats.map(|(key, id)| (key.to_owned(), id)).into() })
    }

    pub(super) fn resolve(&self, name: &str, start: Offset) -> Answer {
        let offset = self.streams[&self.available(name)?].log.seek(start);
        Ok(Reply::ResolveOffsetSpec { offset_type: 4, offset })
    }

    pub(super) fn lose_node(&mut self, host: &mut Host, node: usize) {
        let led = self.streams.iter().filter(|(_, stream)| stream.leader == Some(node));
        for id in led.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.depose(host, id);
        }
    }

    pub(super) fn depose(&mut self, host: &mut Host, id: StreamId) {
        let Some(leader) = self.stream(id).leader.take() else { return };
        host.note(format_args!("{:?} lost its leader, node {leader}", self.streams[&id].name));
        self.abandon_queue(host, id);
        // The replicas restart too: at once, or only when the election ends.
        let is_at_once = host.rng().bool();
        self.evict(host, id, true, |node| is_at_once || node == leader);
        schedule_election(host, id);
    }

    pub(super) fn elect(&mut self, host: &mut Host, id: StreamId) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        if stream.leader.is_some() || !stream.has_quorum(host) {
            return;
        }
        let running: Vec<_> = stream.members.iter().copied().filter(|&it| host.is_up(it)).collect();
        let leader = running[host.rng().usize(..running.len())];
        (stream.leader, stream.epoch) = (Some(leader), stream.epoch + 1);
        host.note(format_args!("{:?} elected node {leader}", stream.name));
        self.evict(host, id, false, |_| true);
    }

    /// A node is back, so a stream that lacked a quorum may have one.
    pub(super) fn resume_streams(&mut self, host: &mut Host) {
        for (&id, stream) in &self.streams {
            match stream.leader {
                Some(_) => self.schedule_write(host, id),
                None => schedule_election(host, id),
            }
        }
    }

    /// Removes what was attached to the leader, if it is gone, and to the members on some nodes.
    pub(super) fn evict(
        &mut self,
        host: &mut Host,
        id: StreamId,
        is_leader_gone: bool,
        is_member_gone: impl Fn(usize) -> bool,
    ) {
        let stream = self.streams[&id].name.clone();
        let update = ServerFrame::MetadataUpdate { code: Code::STREAM_NOT_AVAILABLE, stream };
        let mut evicted = Vec::new();
        for (&peer, connection) in &mut self.connections {
            let before = (connection.publishers.len(), connection.subscriptions.len());
            connection.publishers.retain(|_, publisher| !is_leader_gone || publisher.stream != id);
            connection.subscriptions.retain(|&subscription, it| {
                let is_gone = it.stream == id && is_member_gone(connection.node);
                evicted.extend(is_gone.then_some(Member { peer, subscription }));
                !is_gone
            });
            let was_tracking = is_leader_gone && connection.tracked_streams.remove(&id);
            if was_tracking
                || before != (connection.publishers.len(), connection.subscriptions.len())
            {
                connection.send(host, &update);
            }
        }
        self.leave_groups(host, |member| evicted.contains(&member));
    }
}

fn schedule_election(host: &mut Host, id: StreamId) {
    let delay = random_duration(host.rng(), &ELECTION_TIME);
    host.set_cluster_timer(Timer(Due::Election(id)), host.now() + delay);
}

/// The real server accepts most of these mistakes, and leaves a stream that does not work.
fn check_creation(name: &str, arguments: &Map) -> Result<(), Breach> {
    let is_usable = name.len() <= MAX_NAME_BYTES && !name.contains(['\r', '\n']);
    Breach::unless(is_usable, format_args!("a stream cannot be named {name:?}"))?;
    arguments.iter().try_for_each(|(key, value)| {
        let is_in = |text: &str, range: RangeInclusive<u64>| {
            text.parse().is_ok_and(|it| range.contains(&it))
        };
        let is_valid = match &**key {
            "max-length-bytes" | "initial-cluster-size" => is_in(value, 1..=u64::MAX),
            "stream-max-segment-size-bytes" => is_in(value, 1..=3_000_000_000),
            "stream-filter-size-bytes" => is_in(value, 16..=255),
            "queue-leader-locator" => matches!(&**value, "client-local" | "balanced"),
            "max-age" => {
                let count = value.strip_suffix(['Y', 'M', 'D', 'h', 'm', 's']);
                count.is_some_and(|count| is_in(count, 1..=u64::MAX))
            }
            _ => true,
        };
        Breach::unless(is_valid, format_args!("{key} cannot be {value:?}"))
    })
}
