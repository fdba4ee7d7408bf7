//! A Disque node that agrees to everything, and makes replies up.

use tickmq_core::Endpoint;
use tickmq_core::bytes::BytesMut;
use tickmq_core::disque::wire::{
    Command, Counters, ErrorCode, Framer, Hello, HelloNode, Job, JobId, NodeId, Reply, ServerError,
    Value,
};

use crate::{Dice, Peer, written};

const REFUSALS: [&str; 8] =
    ["ERR", "LEAVING", "PAUSED", "NOAUTH", "NOREPL", "OOM", "LOADING", "NOJOB"];

pub struct Broker {
    node: u8,
}

impl Peer for Broker {
    fn accept(endpoint: Endpoint) -> Self {
        Self { node: u8::from(endpoint.host() != "a") }
    }

    /// A GETJOB stays blocked, until a reply is made up.
    fn reply(&mut self, written: &[u8]) -> Vec<Vec<u8>> {
        let (mut bytes, mut replies) = (BytesMut::from(written), Vec::new());
        while !bytes.is_empty() {
            let frame = Framer::new(usize::MAX).split(&mut bytes).unwrap();
            let command = Command::parse(frame.expect("a whole command").value());
            // The client repeats any id that it was given, since editions differ in their layout.
            if let Err(refusal) = &command
                && refusal.code() == ErrorCode::BadId
            {
                replies.push(encode(&Value::Error(refusal.clone())));
                continue;
            }
            let reply = match command.unwrap() {
                Command::GetJob { .. } => continue,
                Command::Hello => {
                    let nodes = vec![node(0, "a".into(), 7711, 1), node(1, "b".into(), 7711, 1)];
                    Hello { id: Some(node_id(self.node)), nodes }.to_value()
                }
                Command::AddJob { .. } => job_id(self.node, 0).to_value(),
                Command::Ids(_, ids) => Value::Integer(ids.len() as i64),
                _ => Value::Simple("OK".into()),
            };
            replies.push(encode(&reply));
        }
        replies
    }

    fn invent(&mut self, dice: &mut Dice<'_>) -> Vec<u8> {
        encode(&match dice.below(10) {
            0..=3 => dice.several(5, invent_job).to_value(),
            4 => Value::NullArray,
            5 | 6 => Value::Error(ServerError::new(format!("{} no", dice.pick(&REFUSALS)))),
            7 | 8 => {
                let id = Some(node_id(dice.near(self.node.into()) as u8));
                let nodes = dice.several(4, |dice| {
                    let (host, port) = (dice.name(), dice.near(7711) as u16);
                    node(dice.number() as u8, host, port, dice.pick(&[1, 10, 100, 0, u32::MAX]))
                });
                Hello { id, nodes }.to_value()
            }
            _ => invent_value(dice, 3),
        })
    }
}

fn invent_job(dice: &mut Dice<'_>) -> Job {
    let id = job_id(dice.number() as u8, dice.byte());
    Job::new(dice.name().as_bytes(), id, dice.body(), dice.maybe(|_| Counters::default()))
}

fn invent_value(dice: &mut Dice<'_>, depth: u8) -> Value {
    match dice.below(4) {
        0 => Value::Integer(dice.number() as i64),
        1 => Value::bulk(dice.few_bytes()),
        2 if depth > 0 => Value::Array(dice.several(4, |dice| invent_value(dice, depth - 1))),
        _ => Value::NullBulk,
    }
}

fn node(number: u8, host: String, port: u16, priority: u32) -> HelloNode {
    HelloNode { id: node_id(number), host, port, priority }
}

fn node_id(number: u8) -> NodeId {
    NodeId::from_bytes(format!("{number:08x}{:032}", 0).as_bytes()).unwrap()
}

fn job_id(node: u8, serial: u8) -> JobId {
    JobId::from_bytes(format!("D-{node:08x}-{serial:024}-05a1").as_bytes()).unwrap()
}

fn encode(value: &Value) -> Vec<u8> {
    written(|out| value.encode(out))
}
