//! What a test can do to a cluster and learn from it, through `with` on its broker.

use tickmq_core::bytes::Bytes;
use tickmq_core::stream::message::Message;
use tickmq_core::stream::wire::{Code, PublishEntry};

use super::connection::{Connection, Phase};
use super::{Cluster, Host, Stored, StreamId};
use crate::model::Peer;

/// A bug to plant in the model, to show that a test would notice it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Defect {
    /// One entry is confirmed and never stored.
    ConfirmWithoutStoring,
    /// One entry is stored and never confirmed.
    WithholdConfirm,
    /// One resent entry of a named publisher is stored again.
    StoreDuplicate,
    /// Two entries are stored in the wrong order.
    SwapEntries,
    /// One chunk is not delivered.
    SkipChunk,
    /// Credit frames have no effect, from now on.
    IgnoreCredit,
}

/// The methods that name a stream panic if it does not exist.
impl Cluster {
    /// Creates a stream on every node, led by node 0, unless it exists.
    pub fn create_stream(&mut self, host: &mut Host, stream: &str) {
        _ = self.place(host, 0, stream, &Vec::new());
    }

    /// Deletes a stream, as another client would.
    pub fn delete_stream(&mut self, host: &mut Host, stream: &str) {
        self.delete(host, stream).expect("the stream exists and may be deleted");
    }

    /// Writes one chunk of messages with these bodies, as another client would.
    pub fn append(
        &mut self,
        host: &mut Host,
        stream: &str,
        bodies: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) {
        let encode = |body: &[u8]| PublishEntry::message(0, &Message::new(body).to_bytes());
        let entries: Vec<_> = bodies.into_iter().map(|body| encode(body.as_ref())).collect();
        self.append_entries(host, stream, &entries);
    }

    /// Writes one chunk of these entries, unchecked, or several if one cannot count them.
    pub fn append_entries(&mut self, host: &mut Host, stream: &str, entries: &[PublishEntry]) {
        let id = self.id(stream);
        let stream = self.stream(id);
        entries.chunks(u16::MAX.into()).for_each(|it| stream.log.append(stream.stamp(host), it));
        self.announce_chunks(host, id);
    }

    /// Drops the chunks below `offset`, as retention does. The model applies no retention itself.
    pub fn expire(&mut self, stream: &str, offset: u64) {
        self.stream(self.id(stream)).log.expire(offset);
    }

    /// Every message in a stream, with sub-entries unpacked.
    pub fn messages(&self, stream: &str) -> Vec<Stored> {
        self.streams[&self.id(stream)].log.messages()
    }

    /// The body of every message in a stream.
    pub fn bodies(&self, stream: &str) -> Vec<Bytes> {
        self.messages(stream).iter().map(Stored::body).collect()
    }

    /// The offset stored under `name`.
    pub fn stored_offset(&self, stream: &str, name: &str) -> Option<u64> {
        self.latest_offset(self.id(stream), name)
    }

    /// The node that leads a stream, unless an election is under way.
    pub fn leader(&self, stream: &str) -> Option<usize> {
        self.streams[&self.id(stream)].leader
    }

    /// The connection and node of each publisher of a stream.
    pub fn publishers(&self, stream: &str) -> Vec<(Peer, usize)> {
        let id = self.id(stream);
        self.attached(|it| it.publishers.values().filter(|it| it.stream == id).count())
    }

    /// The connection and node of each subscription to a stream.
    pub fn subscriptions(&self, stream: &str) -> Vec<(Peer, usize)> {
        let id = self.id(stream);
        self.attached(|it| it.subscriptions.values().filter(|it| it.stream == id).count())
    }

    /// Stops a stream's leader, which starts an election. Its node stays up.
    pub fn restart_leader(&mut self, host: &mut Host, stream: &str) {
        self.depose(host, self.id(stream));
    }

    /// Restarts a stream's replica on `node`, which ends the subscriptions there and nothing else.
    pub fn restart_replica(&mut self, host: &mut Host, stream: &str, node: usize) {
        host.note(format_args!("{stream:?} restarts its replica on node {node}"));
        self.evict(host, self.id(stream), false, |member| member == node);
    }

    /// Raises or clears a disk alarm, under which no connection that has a publisher is read.
    pub fn set_disk_alarm(&mut self, host: &mut Host, is_raised: bool) {
        if std::mem::replace(&mut self.has_disk_alarm, is_raised) != is_raised {
            host.note(if is_raised { "disk alarm raised" } else { "disk alarm cleared" });
        }
        self.connections.values_mut().for_each(|it| it.apply_back_pressure(host, is_raised));
    }

    /// Sends Close on an open connection.
    pub fn dismiss(&mut self, host: &mut Host, peer: Peer, code: Code, reason: &str) {
        let connection = self.connections.get_mut(&peer);
        if let Some(open) = connection.filter(|it| matches!(it.phase, Phase::Open)) {
            open.dismiss(host, code, reason);
        }
    }

    /// Plants a bug, in place of any that has yet to strike.
    pub fn plant(&mut self, defect: Defect) {
        self.defect = Some(defect);
    }

    /// Whether `defect` was planted. It strikes only once.
    pub(super) fn strikes(&mut self, defect: Defect) -> bool {
        self.defect.take_if(|planted| *planted == defect).is_some()
    }

    pub(super) fn cause_trouble(&mut self, host: &mut Host) {
        let stream = host.rng().choice(self.names.keys()).cloned();
        let peer = host.rng().choice(self.connections.keys()).copied();
        let node = host.rng().usize(..self.settings.nodes);
        match (host.rng().u8(..6), stream, peer) {
            (0..=1, Some(stream), _) => self.restart_leader(host, &stream),
            (2, Some(stream), _) => self.restart_replica(host, &stream, node),
            (3, _, Some(peer)) => self.dismiss(host, peer, Code::INTERNAL_ERROR, "internal error"),
            _ => self.set_disk_alarm(host, true),
        }
    }

    fn id(&self, stream: &str) -> StreamId {
        *self.names.get(stream).unwrap_or_else(|| panic!("there is no stream {stream:?}"))
    }

    fn attached(&self, count: impl Fn(&Connection) -> usize) -> Vec<(Peer, usize)> {
        let repeat = |it: &Connection| std::iter::repeat_n((it.peer, it.node), count(it));
        self.connections.values().flat_map(repeat).collect()
    }
}
