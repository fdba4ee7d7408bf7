//! An AMQP broker that agrees to everything, and makes frames up.

use std::collections::BTreeMap;

use tickmq_core::Endpoint;
use tickmq_core::amqp::wire::{
    Frame, FrameKind, HEARTBEAT, Method, PROTOCOL_HEADER, Properties, Table, Text, write_body,
};

use crate::{Dice, Peer, written};

#[derive(Default)]
pub struct Broker {
    channels: BTreeMap<u16, Channel>,
    named_queues: u32,
}

#[derive(Default)]
struct Channel {
    /// Counts publishes, in confirm mode.
    published: Option<u64>,
    delivered: u64,
    consumer_tag: String,
}

impl Peer for Broker {
    fn accept(_: Endpoint) -> Self {
        Self::default()
    }

    fn reply(&mut self, written: &[u8]) -> Vec<Vec<u8>> {
        let mut replies = Vec::new();
        let mut rest = written.trim_prefix(PROTOCOL_HEADER);
        if rest.len() < written.len() {
            let start = Method::ConnectionStart {
                version_major: 0,
                version_minor: 9,
                server_properties: Table::new().with("version", "4.2.5"),
                mechanisms: b"PLAIN",
                locales: b"en_US",
            };
            replies.push(encode(0, &start));
        }
        while !rest.is_empty() {
            let frame = Frame::peek(rest, |_| usize::MAX).unwrap().expect("a whole frame");
            rest = &rest[frame.size()..];
            match frame.kind {
                FrameKind::Method => {
                    let answer = self.answer(frame.channel, Method::decode(frame.payload).unwrap());
                    replies.extend(answer.map(|answer| encode(frame.channel, &answer)));
                }
                FrameKind::Heartbeat => replies.push(HEARTBEAT.to_vec()),
                FrameKind::Header | FrameKind::Body => {}
            }
        }
        replies
    }

    fn invent(&mut self, dice: &mut Dice<'_>) -> Vec<u8> {
        let open = Vec::from_iter(self.channels.keys().rev().copied());
        let number = dice.any(&open).unwrap_or(1);
        let channel = self.channels.entry(number).or_default();
        let consumer_tag = Text::from(channel.consumer_tag.clone());
        let (exchange, routing_key) = (Text::from(""), Text::from("a"));
        let code = dice.pick(&[404, 403, 405, 406, 311, 312, 320, 504, 530, 540, 541, 200]);
        let causes = [(0, 0), (60, 40), (60, 20), (60, 80), (50, 10), (90, 20)];
        let mut next_tag = |dice: &mut Dice<'_>| {
            channel.delivered = dice.near(channel.delivered.wrapping_add(1));
            channel.delivered
        };
        let method = match dice.below(16) {
            0..=3 => Method::BasicDeliver {
                consumer_tag,
                delivery_tag: next_tag(dice),
                redelivered: dice.flag(),
                exchange,
                routing_key,
            },
            4 => Method::BasicGetOk {
                delivery_tag: next_tag(dice),
                redelivered: false,
                exchange,
                routing_key,
                message_count: 0,
            },
            5 => Method::BasicReturn { code, text: "NO_ROUTE".into(), exchange, routing_key },
            6 => Method::BasicAck { delivery_tag: dice.number(), multiple: dice.flag() },
            7 => Method::BasicNack {
                delivery_tag: dice.number(),
                multiple: dice.flag(),
                requeue: false,
            },
            8 => Method::BasicCancel { consumer_tag, no_wait: true },
            9 => Method::ChannelFlow { active: dice.flag() },
            10 | 11 => {
                let (class, method) = dice.pick(&causes);
                Method::ChannelClose { code, text: dice.name().into(), class, method }
            }
            12 => Method::QueueDeclareOk {
                queue: dice.name().into(),
                message_count: 0,
                consumer_count: 0,
            },
            _ => {
                let (class, method) = dice.pick(&causes);
                let about_the_connection = [
                    Method::ConnectionClose { code, text: dice.name().into(), class, method },
                    Method::ConnectionBlocked { reason: "low on memory".into() },
                    Method::ConnectionUnblocked,
                    Method::ConnectionTune {
                        channel_max: dice.number() as u16,
                        frame_max: dice.number() as u32,
                        heartbeat: dice.number() as u16,
                    },
                ];
                return encode(0, &dice.pick(&about_the_connection));
            }
        };
        let mut frames = encode(number, &method);
        if method.has_content() {
            invent_content(number, dice, &mut frames);
        }
        frames
    }
}

impl Broker {
    fn answer<'a>(&mut self, number: u16, method: Method<'a>) -> Option<Method<'a>> {
        if method == Method::ChannelOpen {
            self.channels.insert(number, Channel::default());
        }
        let mut unknown = Channel::default();
        let channel = self.channels.get_mut(&number).unwrap_or(&mut unknown);
        let expects_reply = method.expects_reply();
        let answer = match method {
            Method::ConnectionStartOk { .. } => {
                let (channel_max, frame_max, heartbeat) = (2047, 128 << 10, 60);
                return Some(Method::ConnectionTune { channel_max, frame_max, heartbeat });
            }
            Method::BasicPublish { .. } => {
                let published = channel.published.as_mut()?;
                *published += 1;
                return Some(Method::BasicAck { delivery_tag: *published, multiple: false });
            }
            Method::ConfirmSelect { .. } => {
                channel.published = Some(0);
                Method::ConfirmSelectOk
            }
            Method::BasicConsume { consumer_tag, .. } => {
                channel.consumer_tag = consumer_tag.to_string();
                Method::BasicConsumeOk { consumer_tag }
            }
            Method::QueueDeclare { mut queue, .. } => {
                if queue.as_bytes().is_empty() {
                    self.named_queues += 1;
                    queue = format!("amq.gen-{}", self.named_queues).into();
                }
                Method::QueueDeclareOk { queue, message_count: 0, consumer_count: 0 }
            }
            Method::ConnectionOpen { .. } => Method::ConnectionOpenOk,
            Method::ConnectionClose { .. } => Method::ConnectionCloseOk,
            Method::ConnectionUpdateSecret { .. } => Method::ConnectionUpdateSecretOk,
            Method::ChannelOpen => Method::ChannelOpenOk,
            Method::ChannelClose { .. } => Method::ChannelCloseOk,
            Method::ExchangeDeclare { .. } => Method::ExchangeDeclareOk,
            Method::ExchangeDelete { .. } => Method::ExchangeDeleteOk,
            Method::ExchangeBind { .. } => Method::ExchangeBindOk,
            Method::ExchangeUnbind { .. } => Method::ExchangeUnbindOk,
            Method::QueueBind { .. } => Method::QueueBindOk,
            Method::QueueUnbind { .. } => Method::QueueUnbindOk,
            Method::QueuePurge { .. } => Method::QueuePurgeOk { message_count: 0 },
            Method::QueueDelete { .. } => Method::QueueDeleteOk { message_count: 0 },
            Method::BasicQos { .. } => Method::BasicQosOk,
            Method::BasicCancel { consumer_tag, .. } => Method::BasicCancelOk { consumer_tag },
            Method::BasicGet { .. } => Method::BasicGetEmpty,
            Method::TxSelect => Method::TxSelectOk,
            Method::TxCommit => Method::TxCommitOk,
            Method::TxRollback => Method::TxRollbackOk,
            _ => return None,
        };
        expects_reply.then_some(answer)
    }
}

/// With no choice made, it is what a returned message of the application's looks like.
fn invent_content(channel: u16, dice: &mut Dice<'_>, frames: &mut Vec<u8>) {
    let properties = Properties {
        delivery_mode: Some(2),
        correlation_id: dice.maybe(|dice| dice.number().to_string().into()),
        headers: dice.maybe(|dice| Table::new().with("x-stream-offset", dice.number() as i64)),
        ..Properties::default()
    };
    let body = dice.body();
    properties.encode(channel, dice.near(body.len() as u64) as usize, frames).unwrap();
    let frame_max = dice.pick(&[8192, 200]);
    frames.extend(written(|out| write_body(channel, body.into(), frame_max, out)));
}

fn encode(channel: u16, method: &Method<'_>) -> Vec<u8> {
    let mut frame = Vec::new();
    method.encode(channel, &mut frame).unwrap();
    frame
}
