//! Handing messages out: consumers, prefetch, `basic.get`, settlements and direct replies.

use std::cmp::Reverse;
use std::time::Duration;

use tickmq_core::amqp::wire::{FRAME_OVERHEAD, Frame, FrameKind, Method};
use tickmq_core::amqp::{BrokerError, Table, Text, Value};

use super::declare::{not_implemented, precondition};
use super::publish::Staged;
use super::queue::{Entry, Kind, Message, Queue};
use super::{At, Cluster, Host, Refusal, Timer, send};
use crate::model::Breach;

pub(super) const DIRECT_REPLY_TO: &str = "amq.rabbitmq.reply-to";
/// A connection with this much unsent gets no further delivery.
const MAX_UNSENT_BYTES: usize = 256 << 10;

#[derive(Debug)]
pub(super) struct Consumer {
    pub(super) at: At,
    pub(super) tag: String,
    pub(super) prefetch: u16,
    unsettled: usize,
    no_ack: bool,
    exclusive: bool,
    priority: i64,
    /// In a stream, the offset of its next message.
    cursor: u64,
}

/// A delivery that has not been settled.
#[derive(Debug)]
pub(super) struct Held {
    pub(super) queue: String,
    /// `None` if settling it changes no queue: it is from a stream, or its queue has gone.
    pub(super) entry: Option<Entry>,
    consumer_tag: Option<String>,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Settling {
    tag: u64,
    multiple: bool,
    /// `None` for an ack.
    requeue: Option<bool>,
}

impl Cluster {
    pub(super) fn on_consuming_method(
        &mut self,
        host: &mut Host,
        at: At,
        method: &Method<'_>,
    ) -> Result<Option<Method<'static>>, Refusal> {
        let settling = match *method {
            Method::BasicAck { delivery_tag: tag, multiple } => {
                self.acks_received += 1;
                Settling { tag, multiple, requeue: None }
            }
            Method::BasicNack { delivery_tag: tag, multiple, requeue } => {
                Settling { tag, multiple, requeue: Some(requeue) }
            }
            Method::BasicReject { delivery_tag: tag, requeue } => {
                Settling { tag, multiple: false, requeue: Some(requeue) }
            }
            _ => return self.on_consuming_request(host, at, method),
        };
        match &mut self.channel(at).staged {
            Some(staged) => staged.push(Staged::Settle(settling)),
            None => self.settle(host, at, settling)?,
        }
        Ok(None)
    }

    fn on_consuming_request(
        &mut self,
        host: &mut Host,
        at: At,
        method: &Method<'_>,
    ) -> Result<Option<Method<'static>>, Refusal> {
        Ok(Some(match *method {
            Method::BasicQos { prefetch_size: 0, prefetch_count, .. } => {
                self.channel(at).prefetch = prefetch_count;
                Method::BasicQosOk
            }
            Method::BasicConsume {
                ref queue,
                ref consumer_tag,
                no_ack,
                exclusive,
                ref arguments,
                ..
            } => {
                let tag = match consumer_tag.as_bytes() {
                    [] => format!("amq.ctag-{}", self.next_id()),
                    _ => consumer_tag.to_string(),
                };
                let priority = arguments.get("x-priority").and_then(|it| it.as_i64()).unwrap_or(0);
                let prefetch = self.channel(at).prefetch;
                let consumer = Consumer {
                    at,
                    tag: tag.clone(),
                    prefetch,
                    unsettled: 0,
                    no_ack,
                    exclusive,
                    priority,
                    cursor: 0,
                };
                self.add_consumer(host, queue, consumer, arguments)?;
                Method::BasicConsumeOk { consumer_tag: tag.into() }
            }
            Method::BasicCancel { ref consumer_tag, .. } => {
                self.remove_consumers(host, |it| it.at == at && *consumer_tag == it.tag.as_str());
                Method::BasicCancelOk { consumer_tag: consumer_tag.clone().into_owned() }
            }
            Method::BasicGet { queue: ref name, no_ack } => {
                let queue = self.queue(at, name)?;
                if queue.kind == Kind::Stream {
                    return Err(not_implemented("basic.get not supported by stream queues"));
                }
                let Some((_, entry)) = queue.ready.pop_first() else {
                    return Ok(Some(Method::BasicGetEmpty));
                };
                self.hand_out(host, at, &name.to_string(), entry, None, no_ack);
                return Ok(None);
            }
            Method::BasicRecover { requeue: true }
            | Method::BasicRecoverAsync { requeue: true } => {
                self.settle(host, at, Settling { tag: 0, multiple: true, requeue: Some(true) })?;
                Method::BasicRecoverOk
            }
            Method::ChannelFlow { active: true } => Method::ChannelFlowOk { active: true },
            Method::BasicQos { .. }
            | Method::BasicRecover { .. }
            | Method::BasicRecoverAsync { .. }
            | Method::ChannelFlow { .. } => {
                return Err(not_implemented(
                    "RabbitMQ does not take this method with these fields",
                ));
            }
            _ => Err(Breach::new(format!("{method:?} is the broker's to send")))?,
        }))
    }

    fn add_consumer(
        &mut self,
        host: &mut Host,
        name: &Text<'_>,
        mut consumer: Consumer,
        arguments: &Table<'_>,
    ) -> Result<(), Refusal> {
        if *name == DIRECT_REPLY_TO {
            let address = format!("{DIRECT_REPLY_TO}.{}", self.next_id());
            let earlier = self.channel(consumer.at).reply_to.replace((address, consumer.tag));
            let is_allowed = consumer.no_ack && earlier.is_none();
            return if is_allowed {
                Ok(())
            } else {
                Err(precondition("one reply consumer, without acks"))
            };
        }
        let queue = self.queue(consumer.at, name)?;
        let start = arguments.get("x-stream-offset");
        let has_rival = queue.consumers.iter().any(|other| other.exclusive || consumer.exclusive);
        match queue.kind {
            Kind::Stream if consumer.no_ack => {
                return Err(not_implemented(
                    "automatic acknowledgement not supported by stream queues",
                ));
            }
            Kind::Stream if consumer.prefetch == 0 => {
                return Err(precondition("consumer prefetch count is not set for stream"));
            }
            Kind::Stream => consumer.cursor = queue.offset_of(start, host.unix_time())?,
            _ if start.is_some() => {
                return Err(precondition(format!(
                    "invalid arg 'x-stream-offset' for queue '{name}'"
                )));
            }
            Kind::Classic if has_rival => {
                let text = format!("ACCESS_REFUSED - queue '{name}' in vhost '/' in exclusive use");
                return Err(Refusal::Channel(BrokerError::ACCESS_REFUSED, text));
            }
            Kind::Classic | Kind::Quorum => {}
        }
        queue.consumers.push(consumer);
        Ok(())
    }

    /// Removes consumers, and the auto-delete queues that lose their last.
    fn remove_consumers(&mut self, host: &mut Host, is_gone: impl Fn(&Consumer) -> bool) {
        let mut unused = Vec::new();
        for (name, queue) in self.queues.iter_mut().filter(|(_, it)| !it.consumers.is_empty()) {
            queue.consumers.retain(|consumer| !is_gone(consumer));
            if queue.auto_delete && queue.consumers.is_empty() {
                unused.push(name.clone());
            }
        }
        unused.iter().for_each(|name| self.delete_queue(host, name));
    }

    pub(super) fn cancel_from_broker(&mut self, host: &mut Host, at: At, tag: &str) {
        for queue in self.queues.values_mut() {
            queue.consumers.retain(|it| it.at != at || it.tag != tag);
        }
        send(host, at, &Method::BasicCancel { consumer_tag: tag.into(), no_wait: true });
    }

    pub(super) fn release_channel(&mut self, host: &mut Host, at: At) {
        let everything = Settling { tag: 0, multiple: true, requeue: Some(true) };
        self.settle(host, at, everything).expect("tag 0 needs no delivery");
        self.remove_consumers(host, |consumer| consumer.at == at);
    }

    /// Takes back the unsettled messages of `queue`. Their tags stay valid, and mean nothing.
    pub(super) fn forget_held(&mut self, queue: &str) -> Vec<Entry> {
        let channels = self.sessions.values_mut().flat_map(|session| session.channels.values_mut());
        let held = channels.flat_map(|channel| channel.unsettled.values_mut());
        held.filter(|held| held.queue == queue).filter_map(|held| held.entry.take()).collect()
    }

    pub(super) fn settle(
        &mut self,
        host: &mut Host,
        at: At,
        Settling { tag, multiple, requeue }: Settling,
    ) -> Result<(), Breach> {
        let unsettled = &self.channel(at).unsettled;
        let tags: Vec<_> = match (tag, multiple) {
            (0, true) => unsettled.keys().copied().collect(),
            _ if !unsettled.contains_key(&tag) => {
                return Err(Breach::new(format!("unknown delivery tag {tag}")));
            }
            (_, true) => unsettled.range(..=tag).map(|(&tag, _)| tag).collect(),
            (_, false) => vec![tag],
        };
        for tag in tags {
            let Some(Held { queue, entry, consumer_tag }) = self.channel(at).unsettled.remove(&tag)
            else {
                continue;
            };
            let mut consumers =
                self.queues.get_mut(&queue).into_iter().flat_map(|queue| &mut queue.consumers);
            if let Some(consumer) =
                consumers.find(|it| it.at == at && Some(&it.tag) == consumer_tag.as_ref())
            {
                consumer.unsettled = consumer.unsettled.saturating_sub(1);
            }
            match (entry, requeue) {
                (Some(entry), Some(true)) => self.requeue(host, &queue, entry),
                (Some(entry), Some(false)) => {
                    self.dead_letter(host, &queue, &entry.message, "rejected")
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Delivers whatever can be delivered.
    pub(super) fn dispatch(&mut self, host: &mut Host) {
        loop {
            let next_expiry = self.expire(host);
            host.set_cluster_timer(Timer::Expiry, next_expiry);
            let mut queues = self.queues.iter_mut();
            let next =
                queues.find_map(|(name, queue)| Some((queue.next_delivery(host)?, name.clone())));
            let Some(((at, tag, no_ack, entry), name)) = next else { return };
            self.hand_out(host, at, &name, entry, Some(tag), no_ack);
        }
    }

    fn hand_out(
        &mut self,
        host: &mut Host,
        at: At,
        name: &str,
        mut entry: Entry,
        consumer_tag: Option<String>,
        no_ack: bool,
    ) {
        let Queue { kind, ref ready, .. } = self.queues[name];
        let (redelivered, message_count) = (entry.deliveries > 0, ready.len() as u32);
        let marked = match kind {
            Kind::Stream => {
                Some(entry.message.with_header("x-stream-offset", Value::I64(entry.id as i64)))
            }
            Kind::Quorum if redelivered => {
                Some(entry.message.with_header("x-delivery-count", entry.deliveries.into()))
            }
            _ => None,
        };
        self.channel(at).last_tag += 1;
        let (message, delivery_tag) =
            (marked.as_ref().unwrap_or(&entry.message), self.channel(at).last_tag);
        let (exchange, routing_key) = ((&message.exchange).into(), (&message.routing_key).into());
        let method = match &consumer_tag {
            Some(tag) => Method::BasicDeliver {
                consumer_tag: tag.into(),
                delivery_tag,
                redelivered,
                exchange,
                routing_key,
            },
            None => Method::BasicGetOk {
                delivery_tag,
                redelivered,
                exchange,
                routing_key,
                message_count,
            },
        };
        self.send_message(host, at, &method, message);
        if !no_ack {
            entry.deliveries += 1;
            let entry = (kind != Kind::Stream).then_some(entry);
            self.channel(at)
                .unsettled
                .insert(delivery_tag, Held { queue: name.to_owned(), entry, consumer_tag });
        }
    }

    /// Passes a message on to the channel whose reply address is its routing key, if there is one.
    pub(super) fn deliver_reply(&mut self, host: &mut Host, message: &Message) {
        if !message.routing_key.starts_with(DIRECT_REPLY_TO.as_bytes()) {
            return;
        }
        let found = self.sessions.iter_mut().find_map(|(&peer, session)| {
            session.channels.iter_mut().find_map(|(&channel, open)| {
                let (_, tag) = open
                    .reply_to
                    .as_ref()
                    .filter(|(it, _)| it.as_bytes() == message.routing_key)?;
                open.last_tag += 1;
                Some((At { peer, channel }, tag.clone(), open.last_tag))
            })
        });
        let Some((at, tag, delivery_tag)) = found else { return };
        let (consumer_tag, exchange, routing_key) =
            (tag.into(), "".into(), (&message.routing_key).into());
        let method = Method::BasicDeliver {
            consumer_tag,
            delivery_tag,
            redelivered: false,
            exchange,
            routing_key,
        };
        self.send_message(host, at, &method, message);
    }

    /// Like RabbitMQ, it sends the header whole, whatever the frame size.
    pub(super) fn send_message(
        &mut self,
        host: &mut Host,
        at: At,
        method: &Method<'_>,
        message: &Message,
    ) {
        let mut frames = Vec::new();
        let mut encode = || {
            method.encode(at.channel, &mut frames)?;
            message.properties().encode(at.channel, message.body.len(), &mut frames)?;
            let mut pieces =
                message.body.chunks(self.session(at.peer).frame_max as usize - FRAME_OVERHEAD);
            pieces.try_for_each(|piece| {
                Frame::encode(FrameKind::Body, at.channel, &mut frames, |out| {
                    out.extend_from_slice(piece);
                    Ok(())
                })
            })
        };
        encode().expect("what was decoded can be encoded");
        host.send(at.peer, &frames);
    }
}

impl Queue {
    /// Picks the consumer whose turn it is, and its message.
    fn next_delivery(&mut self, host: &Host) -> Option<(At, String, bool, Entry)> {
        let is_single = self.arguments.get("x-single-active-consumer") == Some(Value::Bool(true));
        let has_room =
            |it: &Consumer| it.no_ack || it.prefetch == 0 || it.unsettled < it.prefetch.into();
        let active = self.consumers.iter().enumerate().take(if is_single { 1 } else { usize::MAX });
        let willing = active.filter(|(_, it)| {
            has_room(it)
                && it.cursor < self.ready.len() as u64
                && host.unsent_bytes(it.at.peer) < MAX_UNSENT_BYTES
        });
        let (turn, _) = willing.min_by_key(|(_, it)| Reverse(it.priority))?;
        let consumer = &mut self.consumers[turn];
        let entry = if self.kind == Kind::Stream {
            consumer.cursor += 1;
            self.ready[&(Reverse(0), consumer.cursor - 1)].clone()
        } else {
            self.ready.pop_first()?.1
        };
        consumer.unsettled += 1;
        let delivery = (consumer.at, consumer.tag.clone(), consumer.no_ack, entry);
        if !is_single {
            self.consumers[turn..].rotate_left(1);
        }
        Some(delivery)
    }

    /// Where a consumer of a stream starts. Each message counts as a chunk.
    fn offset_of(&self, start: Option<Value<'_>>, now: Duration) -> Result<u64, Refusal> {
        let end = self.ready.len() as u64;
        let since =
            |time| self.ready.values().find(|it| it.stored_at >= time).map_or(end, |it| it.id);
        let Some(start) = start else { return Ok(end) };
        let age = || {
            let (count, unit) =
                start.as_str()?.split_at_checked(start.as_str()?.len().checked_sub(1)?)?;
            let seconds = [1, 60, 3600, 86_400, 30 * 86_400, 365 * 86_400]["smhDMY".find(unit)?];
            Some(Duration::from_secs(count.parse::<u64>().ok()?.saturating_mul(seconds)))
        };
        Ok(match (&start, start.as_str(), start.as_i64(), age()) {
            (_, Some("first"), ..) => 0,
            (_, Some("last"), ..) => end.saturating_sub(1),
            (_, Some("next"), ..) => end,
            (_, _, Some(offset), _) => offset.max(0) as u64,
            (_, _, _, Some(age)) => since(now.saturating_sub(age)),
            (&Value::Timestamp(seconds), ..) => since(Duration::from_secs(seconds)),
            _ => {
                return Err(Refusal::Connection(
                    BrokerError::INTERNAL_ERROR,
                    "INTERNAL_ERROR".to_owned(),
                ));
            }
        })
    }
}
