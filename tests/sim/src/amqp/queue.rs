//! Queues: what they hold, what they drop, and what a crash leaves of them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tickmq_core::amqp::wire::{ContentHeader, FRAME_OVERHEAD};
use tickmq_core::amqp::{Array, Properties, Table, Value};
use tickmq_core::bytes::Bytes;
use tickmq_core::time::Time;

use super::consume::Consumer;
use super::{Cluster, Host, millis};
use crate::model::Peer;

const DEFAULT_DELIVERY_LIMIT: i64 = 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Classic,
    Quorum,
    Stream,
}

#[derive(Debug)]
pub(super) struct Queue {
    pub(super) kind: Kind,
    pub(super) durable: bool,
    pub(super) owner: Option<Peer>,
    pub(super) auto_delete: bool,
    pub(super) arguments: Table<'static>,
    /// The node of a queue that is not replicated.
    pub(super) home: Option<usize>,
    pub(super) is_down: bool,
    /// Every node has been down since its own was, so the others know it only from their disks.
    pub(super) is_absent: bool,
    /// In the order of delivery: by priority, then by id, which in a stream is the offset.
    pub(super) ready: BTreeMap<(Reverse<u8>, u64), Entry>,
    /// The first has the next turn.
    pub(super) consumers: Vec<Consumer>,
}

#[derive(Debug, Clone)]
pub(super) struct Entry {
    pub(super) id: u64,
    pub(super) message: Arc<Message>,
    pub(super) deliveries: i64,
    pub(super) stored_at: Duration,
    pub(super) expires_at: Option<Time>,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Message {
    pub(super) exchange: String,
    pub(super) routing_key: Vec<u8>,
    /// Encoded, and known to be well-formed.
    pub(super) properties: Bytes,
    pub(super) body: Bytes,
}

impl Message {
    pub(super) fn properties(&self) -> Properties<'_> {
        Properties::decode_within(&self.properties, super::MAX_NESTING)
            .expect("they were checked on arrival")
    }

    pub(super) fn is_persistent(&self) -> bool {
        self.properties().delivery_mode == Some(2)
    }

    /// A copy with other properties.
    pub(super) fn edited<'a>(&'a self, edit: impl FnOnce(&mut Properties<'a>)) -> Self {
        let (mut properties, mut frame) = (self.properties(), Vec::new());
        edit(&mut properties);
        properties.encode(0, 0, &mut frame).expect("the model writes only properties that fit");
        let header = ContentHeader::decode(&frame[FRAME_OVERHEAD - 1..frame.len() - 1]);
        let properties = Bytes::copy_from_slice(header.expect("it was just encoded").properties);
        Self { properties, ..self.clone() }
    }

    pub(super) fn with_header(&self, name: &str, value: Value<'_>) -> Self {
        self.edited(|properties| properties.headers.get_or_insert_default().insert(name, value))
    }
}

impl Queue {
    pub(super) fn new(
        node: usize,
        durable: bool,
        owner: Option<Peer>,
        auto_delete: bool,
        arguments: Table<'static>,
    ) -> Self {
        let kind = match arguments.get("x-queue-type").as_ref().and_then(Value::as_str) {
            Some("quorum") => Kind::Quorum,
            Some("stream") => Kind::Stream,
            _ => Kind::Classic,
        };
        let (home, ready, consumers) =
            ((kind == Kind::Classic).then_some(node), BTreeMap::new(), Vec::new());
        Self {
            kind,
            durable,
            owner,
            auto_delete,
            arguments,
            home,
            is_down: false,
            is_absent: false,
            ready,
            consumers,
        }
    }

    pub(super) fn number(&self, argument: &str) -> Option<i64> {
        self.arguments.get(argument)?.as_i64()
    }

    fn text(&self, argument: &str) -> Option<String> {
        Some(self.arguments.get(argument)?.as_str()?.to_owned())
    }

    fn insert(&mut self, entry: Entry) {
        let top = self.number("x-max-priority").map(|top| top.clamp(0, 255) as u8);
        let priority =
            top.map_or(0, |top| entry.message.properties().priority.unwrap_or(0).min(top));
        self.ready.insert((Reverse(priority), entry.id), entry);
    }

    fn is_over_limit(&self, added: Option<&Message>) -> bool {
        let messages = || self.ready.values().map(|entry| &*entry.message).chain(added);
        let count = self.ready.len() + usize::from(added.is_some());
        self.kind != Kind::Stream
            && (self.number("x-max-length").is_some_and(|most| count as i64 > most)
                || self.number("x-max-length-bytes").is_some_and(|most| {
                    messages().map(|message| message.body.len() as i64).sum::<i64>() > most
                }))
    }
}

impl Cluster {
    /// Adds a message to a queue, and says whether the queue took it.
    pub(super) fn enqueue(&mut self, host: &mut Host, name: &str, message: &Arc<Message>) -> bool {
        let id = self.next_id();
        let Some(queue) = self.queues.get_mut(name).filter(|queue| !queue.is_down) else {
            return false;
        };
        let overflow = queue.text("x-overflow").filter(|mode| mode.starts_with("reject-publish"));
        if let Some(mode) = overflow.filter(|_| queue.is_over_limit(Some(message))) {
            if mode.ends_with("dlx") {
                self.dead_letter(host, name, message, "maxlen");
            }
            return false;
        }
        let own = message.properties().expiration.and_then(|text| text.as_str()?.parse().ok());
        let time_to_live = own.into_iter().chain(queue.number("x-message-ttl")).min();
        let expires_at =
            time_to_live.filter(|_| queue.kind != Kind::Stream).map(|it| host.now() + millis(it));
        let id = if queue.kind == Kind::Stream { queue.ready.len() as u64 } else { id };
        queue.insert(Entry {
            id,
            message: message.clone(),
            deliveries: 0,
            stored_at: host.unix_time(),
            expires_at,
        });
        while let Some(queue) = self.queues.get_mut(name).filter(|queue| queue.is_over_limit(None))
            && let Some((_, oldest)) = queue.ready.pop_first()
        {
            self.dead_letter(host, name, &oldest.message, "maxlen");
        }
        true
    }

    pub(super) fn requeue(&mut self, host: &mut Host, name: &str, entry: Entry) {
        let Some(queue) = self.queues.get_mut(name) else { return };
        let limit = queue.number("x-delivery-limit").unwrap_or(DEFAULT_DELIVERY_LIMIT);
        if queue.kind == Kind::Quorum && (0..entry.deliveries).contains(&limit) {
            self.dead_letter(host, name, &entry.message, "delivery_limit");
        } else {
            queue.insert(entry);
        }
    }

    pub(super) fn dead_letter(
        &mut self,
        host: &mut Host,
        name: &str,
        message: &Message,
        reason: &str,
    ) {
        let Some(queue) = self.queues.get(name) else { return };
        let Some(exchange) = queue.text("x-dead-letter-exchange") else { return };
        let key = queue.text("x-dead-letter-routing-key");
        let death = Table::new()
            .with("count", 1i64)
            .with("reason", reason)
            .with("queue", name)
            .with("time", Value::Timestamp(host.unix_time().as_secs()))
            .with("exchange", &message.exchange);
        let mut dead = message.edited(|properties| {
            properties.expiration = None;
            let headers = properties.headers.get_or_insert_default();
            headers.insert("x-death", Array::from_iter([death]));
            if headers.get("x-first-death-reason").is_none() {
                headers.insert("x-first-death-reason", reason);
            }
        });
        (dead.exchange, dead.routing_key) = (exchange, key.map_or(dead.routing_key, Vec::from));
        let dead = Arc::new(dead);
        let headers = dead.properties().headers.unwrap_or_default();
        // A message that nobody rejected is not allowed to go round in a circle.
        for queue in self.route(&dead.exchange, &dead.routing_key, &headers) {
            if queue != name || reason == "rejected" {
                self.enqueue(host, &queue, &dead);
            }
        }
    }

    /// Drops the messages at the heads of queues whose time is over, and says when the next is.
    pub(super) fn expire(&mut self, host: &mut Host) -> Option<Time> {
        loop {
            let heads = self.queues.iter_mut().filter_map(|(name, queue)| {
                let head = queue.ready.first_entry()?;
                Some((head.get().expires_at?, name, head))
            });
            let (time, name, head) = heads.min_by_key(|(time, ..)| *time)?;
            if time > host.now() {
                return Some(time);
            }
            let (name, expired) = (name.clone(), head.remove());
            self.dead_letter(host, &name, &expired.message, "expired");
        }
    }

    /// Leaves of the queues on a crashed node what was on its disk.
    pub(super) fn lose_queues(&mut self, host: &mut Host, node: usize) {
        let homed = self.queues.iter().filter(|(_, queue)| queue.home == Some(node));
        for name in homed.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            let held = self.forget_held(&name);
            let Some(queue) = self.queues.get_mut(&name).filter(|queue| queue.durable) else {
                self.delete_queue(host, &name);
                continue;
            };
            held.into_iter().for_each(|entry| queue.insert(entry));
            queue
                .ready
                .retain(|_, entry| entry.id <= self.synced_id && entry.message.is_persistent());
            queue.ready.values_mut().for_each(|entry| entry.deliveries += 1);
            queue.is_down = true;
            for consumer in std::mem::take(&mut queue.consumers) {
                self.cancel_from_broker(host, consumer.at, &consumer.tag);
            }
        }
    }
}
