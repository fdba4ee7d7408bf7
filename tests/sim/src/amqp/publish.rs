//! Taking messages in: content frames, returns, confirms and transactions.

use std::sync::Arc;
use std::time::Duration;

use tickmq_core::amqp::wire::{ContentHeader, Frame, FrameKind, Method};
use tickmq_core::amqp::{BrokerError, Properties, Table, Value};
use tickmq_core::bytes::Bytes;

use super::consume::{DIRECT_REPLY_TO, Settling};
use super::declare::{not_implemented, precondition};
use super::queue::{Kind, Message};
use super::{At, Cluster, Host, Refusal, Timer, send};
use crate::model::Breach;

const LONGEST_SYNC_MICROS: u64 = 2_000;

/// A message whose frames are arriving.
#[derive(Debug)]
pub(super) struct Incoming {
    message: Message,
    mandatory: bool,
    /// Known once the header has come.
    size: Option<u64>,
    body: Vec<u8>,
}

#[derive(Debug, Default)]
pub(super) struct Confirms {
    last_number: u64,
    /// The publishes that wait for a disk, each with the nodes whose crash would lose it.
    unsynced: Vec<(u64, Vec<usize>)>,
}

#[derive(Debug)]
pub(super) enum Staged {
    Publish(Message, bool),
    Settle(Settling),
}

impl Cluster {
    pub(super) fn on_publishing_method(
        &mut self,
        host: &mut Host,
        at: At,
        method: &Method<'_>,
    ) -> Result<Option<Method<'static>>, Refusal> {
        let channel = self.channel(at);
        let (has_confirms, is_transactional) =
            (channel.confirms.is_some(), channel.staged.is_some());
        Ok(Some(match method {
            Method::BasicPublish { immediate: true, .. } => {
                return Err(not_implemented("immediate=true"));
            }
            &Method::BasicPublish { ref exchange, ref routing_key, mandatory, .. } => {
                let (exchange, routing_key) =
                    (exchange.to_string(), routing_key.as_bytes().to_vec());
                let message = Message { exchange, routing_key, ..Message::default() };
                channel.incoming =
                    Some(Incoming { message, mandatory, size: None, body: Vec::new() });
                return Ok(None);
            }
            Method::ConfirmSelect { .. } if !is_transactional => {
                channel.confirms.get_or_insert_default();
                Method::ConfirmSelectOk
            }
            Method::TxSelect if !has_confirms => {
                channel.staged.get_or_insert_default();
                Method::TxSelectOk
            }
            Method::TxCommit if is_transactional => {
                for staged in channel.staged.replace(Vec::new()).unwrap_or_default() {
                    match staged {
                        Staged::Publish(message, mandatory) => {
                            self.publish(host, at, message, mandatory)
                        }
                        Staged::Settle(settling) => self.settle(host, at, settling)?,
                    }
                }
                self.sync(host);
                Method::TxCommitOk
            }
            Method::TxRollback if is_transactional => {
                channel.staged = Some(Vec::new());
                Method::TxRollbackOk
            }
            _ => return Err(precondition("the channel is not in the mode for this method")),
        }))
    }

    pub(super) fn on_content(
        &mut self,
        host: &mut Host,
        at: At,
        frame: Frame<'_>,
    ) -> Result<(), Refusal> {
        let slot = &mut self.channel(at).incoming;
        match (frame.kind, slot.as_mut()) {
            (FrameKind::Header, Some(Incoming { size: size @ None, message, .. })) => {
                let header = ContentHeader::decode(frame.payload)?;
                Properties::decode_within(header.properties, super::MAX_NESTING)?;
                (*size, message.properties) =
                    (Some(header.body_size), Bytes::copy_from_slice(header.properties));
            }
            (FrameKind::Body, Some(Incoming { size: Some(size), body, .. })) => {
                body.extend_from_slice(frame.payload);
                Breach::unless(
                    body.len() as u64 <= *size,
                    "a body is longer than its header says",
                )?;
            }
            _ => Err(Breach::new(format!("{frame:?} out of turn")))?,
        }
        let Some(whole) = slot.take_if(|it| it.size == Some(it.body.len() as u64)) else {
            return Ok(());
        };
        let message = self.admit(at, Message { body: whole.body.into(), ..whole.message })?;
        match &mut self.channel(at).staged {
            Some(staged) => staged.push(Staged::Publish(message, whole.mandatory)),
            None => self.publish(host, at, message, whole.mandatory),
        }
        Ok(())
    }

    /// Checks a message, and gives it its channel's reply address if it asks for that.
    fn admit(&mut self, at: At, message: Message) -> Result<Message, Refusal> {
        let (size, most) = (message.body.len(), self.max_message_bytes);
        if size > most {
            return Err(precondition(format!(
                "message size {size} is larger than configured max size {most}"
            )));
        }
        if self.exchange(&(&message.exchange).into())?.internal {
            let text = format!(
                "ACCESS_REFUSED - cannot publish to internal exchange '{}'",
                message.exchange
            );
            return Err(Refusal::Channel(BrokerError::ACCESS_REFUSED, text));
        }
        let Properties { user_id, reply_to, headers, .. } = message.properties();
        if let Some(user) = user_id.filter(|user| *user != "guest") {
            return Err(precondition(format!(
                "user_id property set to '{user}' but authenticated user was 'guest'"
            )));
        }
        let headers = headers.unwrap_or_default();
        if headers.iter().any(|(_, value)| matches!(value, Value::Decimal { .. })) {
            let queues = self.route(&message.exchange, &message.routing_key, &headers);
            // RabbitMQ fails to convert a decimal for a stream.
            if queues.iter().any(|name| self.queues[name].kind == Kind::Stream) {
                return Err(Refusal::Connection(
                    BrokerError::INTERNAL_ERROR,
                    "INTERNAL_ERROR".to_owned(),
                ));
            }
        }
        if reply_to.is_none_or(|address| address != DIRECT_REPLY_TO) {
            return Ok(message);
        }
        let (address, _) = self
            .channel(at)
            .reply_to
            .clone()
            .ok_or_else(|| precondition("fast reply consumer does not exist"))?;
        Ok(message.edited(|properties| properties.reply_to = Some(address.into())))
    }

    fn publish(&mut self, host: &mut Host, at: At, message: Message, mandatory: bool) {
        let headers = message.properties().headers.unwrap_or_default();
        let queues = self.route(&message.exchange, &message.routing_key, &headers);
        let message =
            Arc::new(if headers.is_empty() { message } else { with_sorted_headers(&message) });
        if message.exchange.is_empty() {
            self.deliver_reply(host, &message);
        }
        // As before RabbitMQ 4.2, a mandatory reply comes back although it was delivered.
        if queues.is_empty() && mandatory {
            let (exchange, routing_key) =
                ((&message.exchange).into(), (&message.routing_key).into());
            let returned = Method::BasicReturn {
                code: BrokerError::NO_ROUTE,
                text: "NO_ROUTE".into(),
                exchange,
                routing_key,
            };
            // RabbitMQ 3.13 writes `x-death` anew, so that it does not come back as it was sent.
            let edited = message.edited(|properties| {
                properties.headers.iter_mut().for_each(|headers| headers.remove("x-death"));
            });
            self.send_message(host, at, &returned, &edited);
        }
        let refusals = queues.iter().filter(|name| !self.enqueue(host, name, &message)).count();
        self.refused.extend((refusals > 0).then(|| message.body.to_vec()));
        let on_disk = queues.iter().filter_map(|name| self.queues.get(name));
        let on_disk: Vec<_> =
            on_disk.filter(|queue| queue.durable && message.is_persistent()).collect();
        let homes =
            (!on_disk.is_empty()).then(|| on_disk.iter().filter_map(|queue| queue.home).collect());
        if homes.is_some() && !std::mem::replace(&mut self.is_syncing, true) {
            let delay = Duration::from_micros(host.rng().u64(..LONGEST_SYNC_MICROS));
            host.set_cluster_timer(Timer::Sync, host.now() + delay);
        }
        let Some(confirms) = &mut self.channel(at).confirms else { return };
        confirms.last_number += 1;
        let delivery_tag = confirms.last_number;
        match homes {
            _ if refusals > 0 => send(host, at, &nack(delivery_tag)),
            Some(homes) => confirms.unsynced.push((delivery_tag, homes)),
            None => {
                let multiple = confirms.unsynced.is_empty() && host.rng().bool();
                send(host, at, &Method::BasicAck { delivery_tag, multiple });
            }
        }
    }

    /// Confirms what the disks have now written: together, or one by one from the last.
    pub(super) fn sync(&mut self, host: &mut Host) {
        (self.synced_id, self.is_syncing) = (self.last_id, false);
        for (at, confirms) in self.confirming_channels() {
            let multiple =
                confirms.unsynced.len() > 16 || !confirms.unsynced.is_empty() && host.rng().bool();
            let numbers =
                confirms.unsynced.drain(..).rev().take(if multiple { 1 } else { usize::MAX });
            numbers.for_each(|(delivery_tag, _)| {
                send(host, at, &Method::BasicAck { delivery_tag, multiple })
            });
        }
    }

    pub(super) fn nack_unsynced(&mut self, host: &mut Host, crashed: usize) {
        for (at, confirms) in self.confirming_channels() {
            let lost = confirms.unsynced.extract_if(.., |(_, homes)| homes.contains(&crashed));
            lost.for_each(|(number, _)| send(host, at, &nack(number)));
        }
    }

    fn confirming_channels(&mut self) -> impl Iterator<Item = (At, &mut Confirms)> {
        self.sessions.iter_mut().flat_map(|(&peer, session)| {
            let channels = session.channels.iter_mut();
            channels.filter_map(move |(&channel, it)| {
                Some((At { peer, channel }, it.confirms.as_mut()?))
            })
        })
    }
}

fn nack(delivery_tag: u64) -> Method<'static> {
    Method::BasicNack { delivery_tag, multiple: false, requeue: true }
}

/// The message as RabbitMQ passes it on: its headers sorted, and without `BCC`.
fn with_sorted_headers(message: &Message) -> Message {
    let headers = message.properties().headers.unwrap_or_default();
    let mut entries: Vec<_> = headers.iter().filter(|(name, _)| *name != "BCC").collect();
    entries.sort_by(|(left, _), (right, _)| left.cmp(right));
    entries.dedup_by(|(later, _), (first, _)| later == first);
    message.edited(|properties| properties.headers = Some(Table::from_iter(entries)))
}
