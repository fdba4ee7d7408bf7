//! A client machine whose peers are played by the test, frame by frame.

use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

use tickmq_core::buffer::WriteQueue;
use tickmq_core::bytes::{Buf, BytesMut};
use tickmq_core::link::Link;
use tickmq_core::machine::{Action, ConnId, Input, Machine};
use tickmq_core::nsq::wire::lookup::AnswerReader;
use tickmq_core::nsq::wire::{Command, Envelope, ErrorCode, Frame, MAGIC, SizeLimits};
use tickmq_core::nsq::{ClientMachine, Config, Event, MessageId, ServerError};
use tickmq_core::time::Time;
use tickmq_core::{Endpoint, Error, ErrorKind, Result};

pub const NOTHING: [&str; 0] = [];

pub struct Script {
    pub machine: ClientMachine,
    pub now: Time,
    pub events: Vec<Event>,
    pub closed: Vec<ConnId>,
    pub paused: Vec<ConnId>,
    dials: Vec<(ConnId, Endpoint)>,
    written: BTreeMap<ConnId, Vec<u8>>,
}

impl Script {
    pub fn start(config: Config) -> Self {
        let machine = ClientMachine::new(config, 1, Time::ZERO).unwrap();
        let (now, events, closed, paused, dials, written) = Default::default();
        Self { machine, now, events, closed, paused, dials, written }
    }

    /// A client whose first connection is up.
    pub fn connected(config: Config) -> (Self, ConnId) {
        let mut script = Self::start(config);
        let conn = script.shake_hands();
        (script, conn)
    }

    /// The addresses being dialled.
    pub fn dialled(&mut self) -> Vec<String> {
        self.run();
        self.dials.iter().map(|(_, endpoint)| endpoint.to_string()).collect()
    }

    /// Accepts the oldest dial, and discards the greeting.
    pub fn accept(&mut self) -> ConnId {
        self.run();
        let (conn, _) = self.dials.remove(0);
        self.machine.handle(self.now, Input::Connected(conn));
        self.run();
        self.written.remove(&conn);
        conn
    }

    pub fn shake_hands(&mut self) -> ConnId {
        let conn = self.accept();
        self.say(conn, &[Frame::Ok]);
        conn
    }

    pub fn refuse_dial(&mut self) {
        self.run();
        let (conn, _) = self.dials.remove(0);
        self.machine
            .handle(self.now, Input::Closed(conn, Error::new(ErrorKind::Connect, "refused")));
        self.run();
    }

    pub fn cut(&mut self, conn: ConnId) {
        self.machine
            .handle(self.now, Input::Closed(conn, Error::new(ErrorKind::ConnectionLost, "cut")));
        self.run();
    }

    pub fn say(&mut self, conn: ConnId, frames: &[Frame<'_>]) {
        self.say_bytes(conn, &encoded(|out| frames.iter().for_each(|frame| frame.encode(out))));
    }

    pub fn say_bytes(&mut self, conn: ConnId, bytes: &[u8]) {
        self.run();
        self.machine.receive(self.now, conn, &mut BytesMut::from(bytes));
        self.run();
    }

    /// The commands written since the last call, with their bodies and without NOP.
    pub fn heard(&mut self, conn: ConnId) -> Vec<String> {
        let mut heard = self.heard_with_nops(conn);
        heard.retain(|command| command != "NOP");
        heard
    }

    pub fn heard_with_nops(&mut self, conn: ConnId) -> Vec<String> {
        self.run();
        let written = self.written.remove(&conn).unwrap_or_default();
        let (mut rest, mut heard) = (written.trim_prefix(MAGIC), Vec::new());
        while let Some((command, len)) = Command::decode(rest, SizeLimits::default()).unwrap() {
            let line = rest.split(|&byte| byte == b'\n').next().unwrap();
            let words = match command {
                Command::Pub { body, .. } | Command::Dpub { body, .. } => vec![line, body],
                Command::Mpub { bodies, .. } => [vec![line], bodies].concat(),
                _ => vec![line],
            };
            heard.push(
                String::from_utf8(words.join(&b' ')).unwrap().replace("aaaaaaaaaaaaaaa", "#"),
            );
            rest = &rest[len..];
        }
        heard
    }

    pub fn pass(&mut self, duration: Duration) {
        let end = self.now + duration;
        self.run();
        while let Some(deadline) = self.machine.deadline().filter(|&deadline| deadline <= end) {
            self.now = deadline;
            self.run();
        }
        self.now = end;
    }

    /// Removes the events of which `pick` makes something.
    pub fn take<T>(&mut self, pick: impl Fn(&Event) -> Option<T>) -> Vec<T> {
        self.run();
        let picked = self.events.iter().filter_map(&pick).collect();
        self.events.retain(|event| pick(event).is_none());
        picked
    }

    pub fn replies(&mut self) -> Vec<Result<(), ErrorKind>> {
        self.take(|event| match event {
            Event::Connected(result) | Event::Reply(_, result) => {
                Some(result.as_ref().map_err(Error::kind).copied())
            }
            _ => None,
        })
    }

    fn run(&mut self) {
        if self.machine.deadline().is_some_and(|deadline| deadline <= self.now) {
            self.machine.handle(self.now, Input::Tick);
        }
        while let Some(action) = self.machine.poll_action() {
            match action {
                Action::Connect(conn, endpoint) => self.dials.push((conn, endpoint)),
                Action::Transmit(conn) => {
                    let bytes = encoded(|out| self.machine.transmit(self.now, conn, out));
                    self.written.entry(conn).or_default().extend(bytes);
                }
                Action::Close(conn) => {
                    self.dials.retain(|(dialled, _)| *dialled != conn);
                    self.closed.push(conn);
                }
                Action::PauseReads(conn) => self.paused.push(conn),
                Action::ResumeReads(conn) => self.paused.retain(|paused| *paused != conn),
                Action::Upgrade(..) => {}
            }
        }
        self.events.extend(std::iter::from_fn(|| self.machine.poll_event()));
    }
}

/// The id that [`Script::heard`] shows as `#` and this digit.
pub fn id(digit: u8) -> MessageId {
    MessageId::new(format!("aaaaaaaaaaaaaaa{digit}").as_bytes()).unwrap()
}

pub fn message(digit: u8, body: &[u8]) -> Frame<'_> {
    Frame::Message(Envelope { timestamp_nanos: 0, attempts: 1, id: id(digit) }, body)
}

pub fn error(code: ErrorCode, text: &str) -> Frame<'static> {
    Frame::Error(ServerError::new(code, text))
}

pub fn url(text: &str) -> Config {
    Config::from_url(text).unwrap()
}

pub fn encoded(encode: impl FnOnce(&mut WriteQueue)) -> Vec<u8> {
    let mut out = WriteQueue::default();
    encode(&mut out);
    out.copy_to_bytes(out.len()).into()
}

/// What `bytes` from a socket come out of `link` as.
pub fn through(link: &mut Link, bytes: &[u8]) -> Result<Vec<u8>> {
    link.for_reading().extend_from_slice(bytes);
    while link.decode()? {}
    Ok(mem::take(link.received()).into())
}

/// What an answer of nsqlookupd lists, when it comes a byte at a time and then perhaps ends.
pub fn decode_answer(answer: &[u8], has_ended: bool) -> Result<Option<Vec<Endpoint>>> {
    let (mut reader, mut bytes) = (AnswerReader::new(1 << 20), BytesMut::new());
    for byte in answer {
        bytes.extend([byte]);
        if let Some(listed) = reader.read(&mut bytes)? {
            return Ok(Some(listed));
        }
    }
    if has_ended { reader.end() } else { Ok(None) }
}
