//! Publishers and stored offsets: from a frame, through the leader's queue, to the log.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tickmq_core::buffer::Reader;
use tickmq_core::stream::wire::{
    ChunkHeader, Code, Compression, Entry, Publish, PublishEntry, Reply, ServerFrame,
};

use super::connection::{Answer, Connection};
use super::settings::FILTERING_SINCE;
use super::{Cluster, Defect, Due, Host, StreamId, Timer};
use crate::model::{Breach, Peer};
use crate::random_duration;

const MAX_REFERENCE_BYTES: usize = 255;
/// The server stops reading a connection with this many unconfirmed entries,
const BLOCK_AT: usize = 50_000;
/// and reads again below this many.
const UNBLOCK_BELOW: usize = 37_500;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Publisher {
    pub(super) stream: StreamId,
    identity: Identity,
}

/// Whom a confirm goes to. A named publisher's late confirms reach its successor.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Identity {
    Named(Arc<str>),
    Unnamed(u64),
}

/// What the leader has accepted and a quorum does not hold yet.
pub(super) enum Write {
    Entry(Peer, Publisher, PublishEntry),
    Offset(String, u64),
}

/// The ids to confirm. Duplicates come first, in frames of their own.
type Confirms = BTreeMap<(bool, Peer, Publisher), Vec<u64>>;

impl Cluster {
    pub(super) fn declare_publisher(
        &mut self,
        peer: Peer,
        id: u8,
        reference: &str,
        stream: &str,
    ) -> Result<Answer, Breach> {
        check_reference(reference)?;
        let is_free = !self.connection(peer).publishers.contains_key(&id);
        Breach::unless(is_free, format_args!("the publisher id {id} is in use"))?;
        if self.has_disk_alarm {
            return Ok(Err(Code::PRECONDITION_FAILED));
        }
        let identity = match reference {
            "" => Identity::Unnamed(self.next_id()),
            name => Identity::Named(name.into()),
        };
        Ok(self.available(stream).and_then(|stream| {
            let publishers = &mut self.connection(peer).publishers;
            let publisher = Publisher { stream, identity };
            if publishers.values().any(|known| *known == publisher) {
                return Err(Code::PRECONDITION_FAILED);
            }
            publishers.insert(id, publisher);
            Ok(Reply::DeclarePublisher {})
        }))
    }

    pub(super) fn delete_publisher(&mut self, peer: Peer, id: u8) -> Answer {
        let removed = self.connection(peer).publishers.remove(&id);
        removed.map(|_| Reply::DeletePublisher {}).ok_or(Code::NO_SUCH_PUBLISHER)
    }

    pub(super) fn publish(
        &mut self,
        host: &mut Host,
        peer: Peer,
        frame: Publish,
    ) -> Result<(), Breach> {
        let is_filtered = frame.version == 2;
        let is_supported = !is_filtered || self.settings.version >= FILTERING_SINCE;
        Breach::unless(is_supported, "this version lacks Publish v2")?;
        frame.entries.iter().try_for_each(|entry| check_entry(entry, is_filtered))?;
        let has_alarm = self.has_disk_alarm;
        let connection = self.connection(peer);
        let Some(publisher) = connection.publishers.get(&frame.publisher).cloned() else {
            let has_null = is_filtered && frame.entries.iter().any(|it| it.filter_value.is_none());
            Breach::unless(!has_null, "a null filter value for an unknown publisher is fatal")?;
            let errors = frame.entries.iter().map(|it| (it.id, Code::NO_SUCH_PUBLISHER)).collect();
            connection
                .send(host, &ServerFrame::PublishError { publisher: frame.publisher, errors });
            return Ok(());
        };
        connection.unconfirmed += frame.entries.len();
        connection.apply_back_pressure(host, has_alarm);
        let writes = frame.entries.into_iter().map(|it| Write::Entry(peer, publisher.clone(), it));
        self.enqueue(host, publisher.stream, writes);
        Ok(())
    }

    /// The leader answers from its queue too, so it can name an id that is then lost.
    pub(super) fn query_sequence(&mut self, reference: &str, stream: &str) -> Answer {
        let stream = self.available(stream)?;
        let stream = self.stream(stream);
        let queued = stream.queue.iter().filter_map(|write| match write {
            Write::Entry(_, publisher, entry) if publisher.name() == Some(reference) => {
                Some(entry.id)
            }
            _ => None,
        });
        let sequence = queued.chain(stream.log.sequences.get(reference).copied()).max();
        Ok(Reply::QueryPublisherSequence { sequence: sequence.unwrap_or(0) })
    }

    pub(super) fn take_offset(
        &mut self,
        host: &mut Host,
        peer: Peer,
        reference: String,
        stream: &str,
        offset: u64,
    ) -> Result<(), Breach> {
        check_reference(&reference)?;
        if let Ok(stream) = self.available(stream) {
            self.connection(peer).tracked_streams.insert(stream);
            self.enqueue(host, stream, [Write::Offset(reference, offset)]);
        }
        Ok(())
    }

    pub(super) fn query_offset(&mut self, peer: Peer, reference: &str, stream: &str) -> Answer {
        let stream = self.available(stream)?;
        self.connection(peer).tracked_streams.insert(stream);
        let offset = self.latest_offset(stream, reference).ok_or(Code::NO_STORED_OFFSET)?;
        Ok(Reply::QueryOffset { offset })
    }

    pub(super) fn latest_offset(&self, stream: StreamId, reference: &str) -> Option<u64> {
        let stream = &self.streams[&stream];
        let queued = stream.queue.iter().rev().find_map(|write| match write {
            Write::Offset(name, offset) if name == reference => Some(*offset),
            _ => None,
        });
        queued.or_else(|| stream.log.offsets.get(reference).copied())
    }

    fn enqueue(&mut self, host: &mut Host, id: StreamId, writes: impl IntoIterator<Item = Write>) {
        let queue = &mut self.stream(id).queue;
        let was_idle = queue.is_empty();
        queue.extend(writes);
        if was_idle {
            self.schedule_write(host, id);
        }
    }

    pub(super) fn schedule_write(&self, host: &mut Host, id: StreamId) {
        let delay = random_duration(host.rng(), &(Duration::ZERO..=self.settings.max_write_delay));
        host.set_cluster_timer(Timer(Due::Write(id)), host.now() + delay);
    }

    /// Commits the queue, confirms it and delivers it, if the leader has a quorum.
    pub(super) fn write(&mut self, host: &mut Host, id: StreamId) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        if !stream.leader.is_some_and(|leader| host.is_up(leader)) || !stream.has_quorum(host) {
            return;
        }
        let mut writes = std::mem::take(&mut stream.queue);
        if writes.len() > 1 && self.strikes(Defect::SwapEntries) {
            writes.swap(0, 1);
        }
        self.release(host, &writes);
        for ((_, peer, publisher), mut ids) in self.commit(host, id, writes) {
            if self.strikes(Defect::WithholdConfirm) {
                ids.pop();
            }
            let Some(connection) = self.connections.get_mut(&peer) else { continue };
            let found = connection.publishers.iter().find(|(_, known)| **known == publisher);
            if let Some((&publisher, _)) = found {
                let ids = ids.into_iter().collect();
                connection.send(host, &ServerFrame::PublishConfirm { publisher, ids });
            }
        }
        self.announce_chunks(host, id);
    }

    /// The leader is gone. Some of its queue had reached a quorum, and none of it is confirmed.
    pub(super) fn abandon_queue(&mut self, host: &mut Host, id: StreamId) {
        let mut writes = std::mem::take(&mut self.stream(id).queue);
        self.release(host, &writes);
        writes.truncate(host.rng().usize(..=writes.len()));
        self.commit(host, id, writes);
    }

    fn commit(&mut self, host: &mut Host, id: StreamId, writes: Vec<Write>) -> Confirms {
        let (mut confirms, mut entries, mut offsets) =
            (Confirms::new(), Vec::new(), BTreeMap::new());
        let mut header = self.stream(id).stamp(host);
        for write in writes {
            match write {
                Write::Offset(reference, offset) => _ = offsets.insert(reference, offset),
                Write::Entry(peer, publisher, entry) => {
                    let is_new = publisher.name().is_none_or(|name| {
                        header.trailer_len = name.len() as u32 + 11;
                        self.advance_sequence(id, name, entry.id)
                    });
                    confirms.entry((is_new, peer, publisher)).or_default().push(entry.id);
                    if is_new && !self.strikes(Defect::ConfirmWithoutStoring) {
                        entries.push(entry);
                    }
                }
            }
        }
        let (mut rest, most) = (&entries[..], usize::from(self.settings.max_chunk_entries));
        let log = &mut self.stream(id).log;
        while !rest.is_empty() {
            // Chunks do not line up with Publish frames.
            let count = host.rng().usize(1..=rest.len() * 2).min(rest.len()).min(most);
            log.append(header, &rest[..count]);
            rest = &rest[count..];
        }
        for (reference, offset) in offsets {
            log.track(ChunkHeader { trailer_len: 0, ..header }, reference, offset);
        }
        confirms
    }

    /// Whether `id` is above all that `name` has stored.
    fn advance_sequence(&mut self, stream: StreamId, name: &str, id: u64) -> bool {
        let sequences = &mut self.stream(stream).log.sequences;
        match sequences.get_mut(name) {
            Some(highest) if id <= *highest => return self.strikes(Defect::StoreDuplicate),
            Some(highest) => *highest = id,
            None => _ = sequences.insert(name.to_owned(), id),
        }
        true
    }

    fn release(&mut self, host: &mut Host, writes: &[Write]) {
        for write in writes {
            if let Write::Entry(peer, ..) = write
                && let Some(connection) = self.connections.get_mut(peer)
            {
                connection.unconfirmed -= 1;
                connection.apply_back_pressure(host, self.has_disk_alarm);
            }
        }
    }
}

impl Publisher {
    fn name(&self) -> Option<&str> {
        match &self.identity {
            Identity::Named(name) => Some(name),
            Identity::Unnamed(_) => None,
        }
    }
}

impl Connection {
    /// The protocol has no frame for this: the server just stops reading.
    pub(super) fn apply_back_pressure(&mut self, host: &mut Host, has_disk_alarm: bool) {
        let limit = if self.is_blocked { UNBLOCK_BELOW } else { BLOCK_AT };
        let is_blocked = self.unconfirmed >= limit || has_disk_alarm && !self.publishers.is_empty();
        if std::mem::replace(&mut self.is_blocked, is_blocked) != is_blocked {
            host.set_paused(self.peer, is_blocked);
        }
    }
}

pub(super) fn check_reference(reference: &str) -> Result<(), Breach> {
    Breach::unless(reference.len() <= MAX_REFERENCE_BYTES, "a reference is over 255 bytes")
}

fn check_entry(entry: &PublishEntry, is_filtered: bool) -> Result<(), Breach> {
    let Entry::Batch(header, packed) = Entry::read(&mut Reader::new(&entry.entry))? else {
        return Ok(());
    };
    Breach::unless(!is_filtered, "Publish v2 may not hold a sub-entry")?;
    let is_sized = match Compression::from_codec(header.codec) {
        Some(Compression::None) => packed.len() == header.uncompressed_len as usize,
        codec => codec.is_some(),
    };
    Breach::unless(is_sized && header.records > 0, format_args!("{header:?} is inconsistent"))
}
