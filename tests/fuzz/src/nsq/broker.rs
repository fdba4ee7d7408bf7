//! An nsqd or nsqlookupd that agrees to everything, and makes frames up.

use tickmq_core::Endpoint;
use tickmq_core::nsq::wire::lookup::{Query, encode_answer};
use tickmq_core::nsq::wire::{
    Command, Envelope, ErrorCode, Frame, MAGIC, MessageId, ServerError, SizeLimits,
};

use crate::{Dice, Peer, written};

const SIZES: SizeLimits = SizeLimits { max_message_bytes: 1 << 20, max_body_bytes: 5 << 20 };

pub struct Broker {
    is_lookupd: bool,
    wants_secret: bool,
    delivered: u64,
}

impl Broker {
    pub fn nsqd(host: &str) -> Endpoint {
        Endpoint::new(host, 4150)
    }

    pub fn lookupd(host: &str) -> Endpoint {
        Endpoint::new(host, 4161)
    }

    fn answer(&self, command: &Command<'_>) -> Vec<Vec<u8>> {
        match command {
            Command::Identify(asked) => {
                let (snappy, secret) = (asked.snappy, self.wants_secret);
                let granted = format!(r#"{{"snappy":{snappy},"auth_required":{secret}}}"#);
                let frames = [Some(Frame::Json(granted.as_bytes())), snappy.then_some(Frame::Ok)];
                frames.iter().flatten().map(encode).collect()
            }
            Command::Auth(_) => vec![encode(&Frame::Json(br#"{"permission_count":1}"#))],
            Command::Cls => vec![encode(&Frame::CloseWait)],
            _ => Vec::from_iter(command.has_reply().then(|| encode(&Frame::Ok))),
        }
    }

    fn invent_message(&mut self, dice: &mut Dice<'_>) -> Vec<u8> {
        self.delivered = dice.near(self.delivered.wrapping_add(1));
        let (id, attempts) = (id(self.delivered), dice.near(1) as u16);
        encode(&Frame::Message(Envelope { timestamp_nanos: 0, attempts, id }, dice.body()))
    }
}

impl Peer for Broker {
    fn accept(endpoint: Endpoint) -> Self {
        let is_lookupd = endpoint == Self::lookupd(endpoint.host());
        Self { is_lookupd, wants_secret: endpoint.host() == "b", delivered: 0 }
    }

    fn reply(&mut self, bytes: &[u8]) -> Vec<Vec<u8>> {
        let (mut rest, mut replies) = (bytes.trim_prefix(MAGIC), Vec::new());
        if rest.starts_with(b"GET ") {
            Query::decode(rest).unwrap().expect("a whole request");
            return vec![written(|out| encode_answer(Some(&["a", "b"].map(Self::nsqd)), out))];
        }
        while !rest.is_empty() {
            let (command, len) = Command::decode(rest, SIZES).unwrap().expect("a whole command");
            replies.extend(self.answer(&command));
            rest = &rest[len..];
        }
        replies
    }

    fn invent(&mut self, dice: &mut Dice<'_>) -> Vec<u8> {
        use ErrorCode::*;
        if self.is_lookupd {
            let nodes = dice.maybe(|dice| dice.several(4, |dice| Self::nsqd(&dice.name())));
            return written(|out| encode_answer(nodes.as_deref(), out));
        }
        match dice.below(10) {
            0..=3 => (0..=dice.below(4)).flat_map(|_| self.invent_message(dice)).collect(),
            4 | 5 => encode(&dice.pick(&[Frame::Heartbeat, Frame::Ok, Frame::CloseWait])),
            6 => {
                let numbers = ["max_rdy_count", "max_msg_timeout", "msg_timeout"]
                    .map(|key| format!(r#""{key}":{}"#, dice.number()));
                let flag = dice.pick(&["other", "tls_v1", "snappy", "deflate", "auth_required"]);
                encode(&Frame::Json(
                    format!(r#"{{{},"{flag}":true}}"#, numbers.join(",")).as_bytes(),
                ))
            }
            7 => {
                let code = dice.pick(&[FinFailed, ReqFailed, TouchFailed]);
                let text = format!("FIN {} failed ID not in flight", id(dice.number()));
                encode(&Frame::Error(ServerError::new(code, text)))
            }
            _ => {
                let codes = [Invalid, BadMessage, BadBody, BadTopic, PubFailed, MpubFailed];
                let refusals = [SubFailed, AuthFirst, AuthFailed, Unauthorized, Other];
                let code = dice.pick(&[&codes[..], &refusals].concat());
                let text =
                    dice.pick(&["failed", "too big 9 > 8", "failed to read", "(TLS required)"]);
                encode(&Frame::Error(ServerError::new(code, text)))
            }
        }
    }
}

fn id(number: u64) -> MessageId {
    MessageId::new(format!("{number:016x}").as_bytes()).unwrap()
}

fn encode(frame: &Frame<'_>) -> Vec<u8> {
    written(|out| frame.encode(out))
}
