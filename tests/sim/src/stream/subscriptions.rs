//! Subscriptions: where they start, their credit, their filters and their deliveries.

use tickmq_core::stream::wire::{Code, Map, Offset, Reply, ServerFrame};

use super::connection::Answer;
use super::groups::{Member, Membership};
use super::log::Chunk;
use super::publishing::check_reference;
use super::settings::{FILTERING_SINCE, SINGLE_ACTIVE_SINCE};
use super::{Cluster, Defect, Host, StreamId};
use crate::model::{Breach, Peer};

/// A run of deliveries waits for the socket above this much.
const MAX_UNSENT_BYTES: usize = 256 << 10;
/// How often a chunk's Bloom filter matches by accident.
const FALSE_POSITIVE_CHANCE: f64 = 0.1;

pub(super) struct Subscription {
    pub(super) stream: StreamId,
    pub(super) start: Offset,
    /// The next offset to deliver. A member of a group has none until it is active and has answered.
    pub(super) position: Option<u64>,
    pub(super) membership: Option<Membership>,
    credit: i64,
    /// A run starts only with more credit than this, and lasts until credit or chunks run out.
    threshold: i64,
    is_in_run: bool,
    /// The empty string stands for `match-unfiltered`.
    filter_values: Vec<String>,
}

impl Subscription {
    fn wants(&self, chunk: &Chunk, host: &mut Host) -> bool {
        self.filter_values.is_empty()
            || self.filter_values.iter().any(|value| chunk.filter_values.contains(value))
            || chunk.stored.header.bloom_len > 0 && host.rng().f64() < FALSE_POSITIVE_CHANCE
    }
}

pub(super) fn lookup<'a>(map: &'a Map, key: &str) -> Option<&'a str> {
    map.iter().find(|(name, _)| name == key).map(|(_, value)| &**value)
}

impl Cluster {
    pub(super) fn subscribe(
        &mut self,
        peer: Peer,
        id: u8,
        name: &str,
        start: Offset,
        credit: u16,
        properties: &Map,
    ) -> Result<Answer, Breach> {
        let is_set = |key| lookup(properties, key) == Some("true");
        let filters = properties.iter().filter(|(key, _)| key.starts_with("filter."));
        let mut filter_values: Vec<_> = filters.map(|(_, value)| value.clone()).collect();
        if !filter_values.is_empty() && is_set("match-unfiltered") {
            filter_values.push(String::new());
        }
        let (version, is_member) = (self.settings.version, is_set("single-active-consumer"));
        Breach::unless(
            filter_values.is_empty() || version >= FILTERING_SINCE,
            "this version ignores filters",
        )?;
        Breach::unless(!is_member || version >= SINGLE_ACTIVE_SINCE, "this version has no groups")?;
        check_reference(lookup(properties, "name").unwrap_or_default())?;
        let connection = self.connection(peer);
        let is_free = !connection.subscriptions.contains_key(&id);
        Breach::unless(is_free, format_args!("the subscription id {id} is in use"))?;
        let is_owing = connection.owed_answers.values().any(|&(owing, _)| owing == id);
        Breach::unless(!is_owing, format_args!("the id {id} still owes a ConsumerUpdate answer"))?;

        let node = connection.node;
        Ok(self.available(name).and_then(|stream| {
            if !self.stream(stream).members.contains(&node) {
                return Err(Code::STREAM_NOT_AVAILABLE);
            }
            let membership = is_member.then(|| self.membership(stream, properties)).transpose()?;
            let subscription = Subscription {
                stream,
                start,
                position: (!is_member).then(|| self.stream(stream).log.seek(start)),
                membership,
                credit: credit.into(),
                threshold: (credit / 2).into(),
                is_in_run: false,
                filter_values,
            };
            self.connection(peer).subscriptions.insert(id, subscription);
            self.stream(stream).readers.insert((peer, id));
            Ok(Reply::Subscribe {})
        }))
    }

    /// What follows the response to Subscribe.
    pub(super) fn start_subscription(&mut self, host: &mut Host, peer: Peer, subscription: u8) {
        self.lag_behind(host, peer, subscription);
        self.join_group(host, Member { peer, subscription });
        self.deliver(host, peer, subscription);
    }

    /// A replica may lack the last chunk for a moment. An offset beyond its end then means "next".
    fn lag_behind(&mut self, host: &mut Host, peer: Peer, id: u8) {
        let connection = self.connections.get_mut(&peer).expect("it has just subscribed");
        let subscription = connection.subscriptions.get_mut(&id).expect("it has just subscribed");
        let stream = &self.streams[&subscription.stream];
        let is_replica = stream.leader != Some(connection.node);
        if is_replica && matches!(subscription.start, Offset::At(_)) && host.rng().bool() {
            let last_chunk = stream.log.seek(Offset::Last);
            subscription.position = subscription.position.map(|position| position.min(last_chunk));
        }
    }

    pub(super) fn unsubscribe(&mut self, host: &mut Host, peer: Peer, subscription: u8) -> Answer {
        let removed = self.connection(peer).subscriptions.remove(&subscription);
        removed.ok_or(Code::NO_SUCH_SUBSCRIPTION)?;
        self.leave_groups(host, |member| member == Member { peer, subscription });
        Ok(Reply::Unsubscribe {})
    }

    pub(super) fn add_credit(
        &mut self,
        host: &mut Host,
        peer: Peer,
        id: u8,
        credit: i16,
    ) -> Result<(), Breach> {
        Breach::unless(credit > 0, format_args!("a credit of {credit} grants nothing"))?;
        if self.defect == Some(Defect::IgnoreCredit) {
            return Ok(());
        }
        let connection = self.connection(peer);
        let code = match connection.subscriptions.get_mut(&id) {
            None => Code::NO_SUCH_SUBSCRIPTION,
            Some(subscription) => {
                subscription.credit += i64::from(credit);
                if subscription.position.is_some() {
                    self.deliver(host, peer, id);
                    return Ok(());
                }
                Code::PRECONDITION_FAILED
            }
        };
        connection.send(host, &ServerFrame::CreditError { code, subscription: id });
        Ok(())
    }

    pub(super) fn announce_chunks(&mut self, host: &mut Host, stream: StreamId) {
        let mut readers = std::mem::take(&mut self.stream(stream).readers);
        readers.retain(|&(peer, id)| {
            let reader = self.connections.get(&peer).and_then(|it| it.subscriptions.get(&id));
            let is_reading = reader.is_some_and(|reader| reader.stream == stream);
            if is_reading {
                self.deliver(host, peer, id);
            }
            is_reading
        });
        self.stream(stream).readers = readers;
    }

    pub(super) fn resume_deliveries(&mut self, host: &mut Host, peer: Peer) {
        let subscriptions =
            self.connections.get(&peer).into_iter().flat_map(|it| &it.subscriptions);
        let in_run = subscriptions.filter(|(_, it)| it.is_in_run).map(|(&id, _)| id);
        in_run.collect::<Vec<_>>().into_iter().for_each(|id| self.deliver(host, peer, id));
    }

    pub(super) fn deliver(&mut self, host: &mut Host, peer: Peer, id: u8) {
        while let Some(frame) = self.next_delivery(host, peer, id) {
            self.connection(peer).send(host, &frame);
        }
    }

    fn next_delivery(&mut self, host: &mut Host, peer: Peer, id: u8) -> Option<ServerFrame> {
        let connection = self.connections.get_mut(&peer)?;
        let subscription = connection.subscriptions.get_mut(&id)?;
        let log = &self.streams[&subscription.stream].log;
        let least = if subscription.is_in_run { 0 } else { subscription.threshold };
        let position = subscription.position?;
        subscription.is_in_run = subscription.credit > least;
        if !subscription.is_in_run || host.unsent_bytes(peer) > MAX_UNSENT_BYTES {
            return None;
        }
        for chunk in log.chunks_from(position) {
            subscription.position = Some(chunk.stored.header.end_offset());
            let is_skipped = self.defect.take_if(|defect| *defect == Defect::SkipChunk).is_some();
            if !is_skipped && subscription.wants(chunk, host) {
                subscription.credit -= 1;
                let committed = log.chunk_ids().filter(|_| connection.reads_deliver_v2);
                let (committed_chunk_id, chunk) =
                    (committed.map(|ids| ids.1), chunk.stored.clone());
                return Some(ServerFrame::Deliver { subscription: id, committed_chunk_id, chunk });
            }
        }
        subscription.is_in_run = false;
        None
    }
}
