//! A Streams broker that agrees to everything, and makes frames up.

use std::collections::BTreeMap;

use tickmq_core::Endpoint;
use tickmq_core::bytes::BytesMut;
use tickmq_core::stream::Message;
use tickmq_core::stream::wire::{
    self, ChunkHeader, ClientFrame, Code, CommandVersion, Offset, PublishEntry, Reply, Request,
    Response, ServerFrame, StoredChunk, StreamMetadata, Tune, split_frame,
};

use crate::{Dice, Peer, written};

pub struct Broker {
    endpoint: Endpoint,
    is_tuned: bool,
    /// The latest requests, to answer a second time or differently.
    requests: Vec<(u32, Request)>,
    next_offsets: BTreeMap<u8, u64>,
    stored_offset: Option<u64>,
}

impl Peer for Broker {
    fn accept(endpoint: Endpoint) -> Self {
        let (requests, next_offsets) = Default::default();
        Self { endpoint, is_tuned: false, requests, next_offsets, stored_offset: None }
    }

    fn reply(&mut self, written: &[u8]) -> Vec<Vec<u8>> {
        let (mut bytes, mut replies) = (BytesMut::from(written), Vec::new());
        while !bytes.is_empty() {
            let frame = split_frame(&mut bytes, usize::MAX).unwrap().expect("a whole frame");
            match ClientFrame::decode(frame).unwrap() {
                ClientFrame::Request { correlation, request } => {
                    let response = self.respond(&request);
                    replies.push(ServerFrame::Response { correlation, response });
                    if matches!(request, Request::SaslAuthenticate { .. }) && !self.is_tuned {
                        let tune = Tune { frame_max: 1 << 20, heartbeat_seconds: 60 };
                        replies.push(ServerFrame::Tune(tune));
                    }
                    self.requests.insert(0, (correlation, request));
                }
                ClientFrame::Publish(publish) => replies.push(ServerFrame::PublishConfirm {
                    publisher: publish.publisher,
                    ids: publish.entries.iter().map(|entry| entry.id).collect(),
                }),
                ClientFrame::StoreOffset { offset, .. } => self.stored_offset = Some(offset),
                ClientFrame::Tune(_) => self.is_tuned = true,
                ClientFrame::Heartbeat => replies.push(ServerFrame::Heartbeat),
                _ => {}
            }
        }
        replies.iter().map(Self::encode).collect()
    }

    fn invent(&mut self, dice: &mut Dice<'_>) -> Vec<u8> {
        let slot = dice.pick(&[0, 0, 0, 1, 1, 2, 3, 255]);
        let code = |dice: &mut Dice<'_>| Code(dice.below(24) as u16);
        Self::encode(&match dice.below(13) {
            0..=2 => ServerFrame::Deliver {
                subscription: slot,
                committed_chunk_id: dice.maybe(Dice::number),
                chunk: self.invent_chunk(slot, dice),
            },
            3 => {
                let ids = dice.several(6, Dice::number).into_iter().collect();
                ServerFrame::PublishConfirm { publisher: slot, ids }
            }
            4 => {
                let errors = dice.several(3, |dice| (dice.number(), code(dice)));
                ServerFrame::PublishError { publisher: slot, errors }
            }
            5 => ServerFrame::CreditError { code: code(dice), subscription: slot },
            6 => ServerFrame::MetadataUpdate { code: code(dice), stream: dice.name() },
            7 => ServerFrame::ConsumerUpdate {
                correlation: dice.number() as u32,
                subscription: slot,
                active: dice.flag(),
            },
            8 => ServerFrame::Close { correlation: 1, code: code(dice), reason: dice.name() },
            9 => ServerFrame::Tune(Tune {
                frame_max: dice.number() as u32,
                heartbeat_seconds: dice.number() as u32,
            }),
            _ => match dice.any(&self.requests) {
                Some((correlation, request)) => {
                    let code = dice.maybe(code).unwrap_or(Code::OK);
                    let reply = invent_reply(&request, code, dice);
                    ServerFrame::Response { correlation, response: Response { code, reply } }
                }
                None => ServerFrame::Heartbeat,
            },
        })
    }
}

impl Broker {
    pub fn encode(frame: &ServerFrame) -> Vec<u8> {
        written(|out| frame.encode(out).unwrap())
    }

    fn respond(&mut self, request: &Request) -> Response {
        let pair = |key: &str, value: &str| (key.to_owned(), value.to_owned());
        let reply = match request {
            Request::PeerProperties { .. } => {
                Reply::PeerProperties { properties: vec![pair("version", "4.2.5")] }
            }
            Request::SaslHandshake {} => Reply::SaslHandshake { mechanisms: vec!["PLAIN".into()] },
            Request::Open { .. } => Reply::Open {
                properties: Some(vec![
                    pair("advertised_host", self.endpoint.host()),
                    pair("advertised_port", &self.endpoint.port().to_string()),
                ]),
            },
            Request::ExchangeCommandVersions { .. } => Reply::ExchangeCommandVersions {
                versions: [0x02, 0x1c, 0x1d]
                    .map(|key| CommandVersion { key, min: 1, max: 2 })
                    .into(),
            },
            Request::Metadata { streams } => {
                let describe = |stream: &String| StreamMetadata {
                    stream: stream.clone(),
                    code: Code::OK,
                    leader: 0,
                    replicas: vec![1],
                };
                Reply::Metadata {
                    brokers: vec![node(0, "a".into(), 5552), node(1, "b".into(), 5552)],
                    streams: streams.iter().map(describe).collect(),
                }
            }
            Request::QueryOffset { .. } => match self.stored_offset {
                Some(offset) => Reply::QueryOffset { offset },
                None => return request.bare_response(Code::NO_STORED_OFFSET),
            },
            Request::Subscribe { subscription, offset: Offset::At(offset), .. } => {
                self.next_offsets.insert(*subscription, *offset);
                Reply::Subscribe {}
            }
            _ => return request.bare_response(Code::OK),
        };
        Response { code: Code::OK, reply }
    }

    fn invent_chunk(&mut self, subscription: u8, dice: &mut Dice<'_>) -> StoredChunk {
        let entries = dice.several(4, |dice| match dice.below(8) {
            ..7 => {
                let message = Message::new(dice.body()).property("key", dice.name());
                PublishEntry::message(0, &message.to_bytes()).entry
            }
            _ => PublishEntry::message(0, dice.few_bytes()).entry,
        });
        let next_offset = self.next_offsets.entry(subscription).or_default();
        let header = ChunkHeader {
            chunk_type: dice.near(0) as u8,
            entries: entries.len() as u16,
            records: dice.near(entries.len() as u64) as u32,
            timestamp_ms: dice.near(0) as i64,
            epoch: dice.near(1),
            first_offset: dice.near(*next_offset),
            ..ChunkHeader::default()
        };
        *next_offset = header.end_offset();
        let mut chunk = StoredChunk::new(header, entries.concat().into());
        chunk.header.crc = dice.near(chunk.header.crc.into()) as u32;
        chunk
    }
}

fn invent_reply(request: &Request, code: Code, dice: &mut Dice<'_>) -> Reply {
    match request {
        Request::QueryOffset { .. } => Reply::QueryOffset { offset: dice.number() },
        Request::QueryPublisherSequence { .. } => {
            Reply::QueryPublisherSequence { sequence: dice.number() }
        }
        Request::StreamStats { .. } => {
            Reply::StreamStats { stats: vec![("committed_chunk_id".into(), dice.number() as i64)] }
        }
        Request::Metadata { .. } => Reply::Metadata {
            brokers: dice
                .several(3, |dice| node(dice.number() as u16, dice.name(), dice.near(5552) as u32)),
            streams: dice.several(2, |dice| StreamMetadata {
                stream: dice.name(),
                code,
                leader: dice.number() as u16,
                replicas: dice.several(2, |dice| dice.number() as u16),
            }),
        },
        _ => request.bare_response(code).reply,
    }
}

fn node(reference: u16, host: String, port: u32) -> wire::Broker {
    wire::Broker { reference, host, port }
}
