//! What a client sends.

use std::fmt::{self, Write};

use bytes::BufMut;

use super::{ErrorCode, Identify, MessageId, Name, ServerError};
use crate::buffer::{Reader, WriteQueue};
use crate::{Body, Secret};

/// The first bytes of every connection.
pub const MAGIC: &[u8; 4] = b"  V2";

const MAX_LINE_BYTES: usize = 16 << 10;

/// One command to nsqd.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are the command's arguments")]
pub enum Command<'a> {
    /// Describes the client and asks for upgrades.
    Identify(Box<Identify>),
    /// Presents a secret.
    Auth(Secret),
    /// Subscribes the connection, once.
    Sub { topic: Name, channel: Name },
    /// Publishes one message.
    Pub { topic: Name, body: &'a [u8] },
    /// Publishes all of several messages, or none.
    Mpub { topic: Name, bodies: Vec<&'a [u8]> },
    /// Publishes one message that is delivered after a delay.
    Dpub { topic: Name, delay_ms: u64, body: &'a [u8] },
    /// Sets how many messages may be in flight. It is a window, not a count that runs down.
    Rdy(u64),
    /// Finishes a message.
    Fin(MessageId),
    /// Requeues a message.
    Req { id: MessageId, delay_ms: u64 },
    /// Restarts a message's timeout.
    Touch(MessageId),
    /// Ends deliveries.
    Cls,
    /// Shows a sign of life.
    Nop,
}

/// The sizes that an nsqd takes. It announces neither.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SizeLimits {
    /// `--max-msg-size`, 1 MiB by default.
    pub max_message_bytes: usize,
    /// `--max-body-size`, which bounds an MPUB. 5 MiB by default.
    pub max_body_bytes: usize,
}

impl Default for SizeLimits {
    fn default() -> Self {
        Self { max_message_bytes: 1 << 20, max_body_bytes: 5 << 20 }
    }
}

/// What goes before messages that [`put_sized`] has encoded, to make a command of them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::nsq) enum PublishHead {
    /// PUB, before one message.
    Single,
    /// DPUB, before one message.
    Deferred {
        /// How long nsqd holds it back.
        delay_ms: u64,
    },
    /// MPUB.
    Multiple {
        /// How many messages follow.
        count: usize,
        /// Their size as encoded.
        bytes: usize,
    },
}

impl PublishHead {
    /// Appends the head.
    pub(in crate::nsq) fn encode(self, topic: &Name, out: &mut WriteQueue) {
        match self {
            Self::Single => put_line(out, format_args!("PUB {topic}")),
            Self::Deferred { delay_ms } => put_line(out, format_args!("DPUB {topic} {delay_ms}")),
            Self::Multiple { count, bytes } => {
                put_line(out, format_args!("MPUB {topic}"));
                let buffer = out.buffer(8);
                buffer.put_u32(4 + bytes as u32);
                buffer.put_u32(count as u32);
            }
        }
    }
}

/// Appends `body` after its size, as every command carries one.
#[inline]
pub fn put_sized(body: Body<'_>, out: &mut WriteQueue) {
    out.put_slice(&(body.len() as u32).to_be_bytes());
    body.write_to(out);
}

impl<'a> Command<'a> {
    /// Whether nsqd answers it when it succeeds.
    #[inline]
    pub fn has_reply(&self) -> bool {
        !matches!(self, Self::Rdy(_) | Self::Fin(_) | Self::Req { .. } | Self::Touch(_) | Self::Nop)
    }

    /// Appends the command.
    #[inline]
    pub fn encode(&self, out: &mut WriteQueue) {
        // FIN is sent once a message, so it bypasses the formatting machinery.
        let Self::Fin(id) = self else { return self.encode_formatted(out) };
        // A line put together on the stack would stall when it is read back.
        let line = out.buffer("FIN 0123456789abcdef\n".len());
        line.extend_from_slice(b"FIN ");
        line.extend_from_slice(id.as_bytes());
        line.extend_from_slice(b"\n");
    }

    fn encode_formatted(&self, out: &mut WriteQueue) {
        match self {
            Self::Identify(identify) => {
                put_line(out, format_args!("IDENTIFY"));
                let json = serde_json::to_vec(identify).expect("strings and numbers are JSON");
                put_sized(json.into(), out);
            }
            Self::Auth(secret) => {
                put_line(out, format_args!("AUTH"));
                put_sized(secret.expose().into(), out);
            }
            Self::Sub { topic, channel } => put_line(out, format_args!("SUB {topic} {channel}")),
            Self::Pub { topic, body } => {
                PublishHead::Single.encode(topic, out);
                put_sized(Body::Borrowed(body), out);
            }
            Self::Mpub { topic, bodies } => {
                let bytes = bodies.iter().map(|body| 4 + body.len()).sum();
                PublishHead::Multiple { count: bodies.len(), bytes }.encode(topic, out);
                bodies.iter().for_each(|body| put_sized(Body::Borrowed(body), out));
            }
            Self::Dpub { topic, delay_ms, body } => {
                PublishHead::Deferred { delay_ms: *delay_ms }.encode(topic, out);
                put_sized(Body::Borrowed(body), out);
            }
            Self::Rdy(count) => put_line(out, format_args!("RDY {count}")),
            Self::Fin(_) => self.encode(out),
            Self::Req { id, delay_ms } => put_line(out, format_args!("REQ {id} {delay_ms}")),
            Self::Touch(id) => put_line(out, format_args!("TOUCH {id}")),
            Self::Cls => put_line(out, format_args!("CLS")),
            Self::Nop => put_line(out, format_args!("NOP")),
        }
    }

    /// The command at the start of `bytes` and its length, or `None` until it is whole.
    ///
    /// Like nsqd, it refuses a size as soon as it has read it, and with the same code.
    pub fn decode(
        bytes: &'a [u8],
        limits: SizeLimits,
    ) -> Result<Option<(Self, usize)>, ServerError> {
        let Some(end) = bytes.iter().take(MAX_LINE_BYTES).position(|&byte| byte == b'\n') else {
            let too_long = || ServerError::new(ErrorCode::Invalid, "the line is too long");
            return if bytes.len() < MAX_LINE_BYTES { Ok(None) } else { Err(too_long()) };
        };
        let line = String::from_utf8_lossy(&bytes[..end]);
        let mut words = line.trim_suffix('\r').split(' ');
        let verb = words.next().unwrap_or_default();
        let mut parser = Parser { verb, words, rest: Reader::new(&bytes[end + 1..]), limits };
        match parser.command() {
            Ok(command) => Ok(Some((command, bytes.len() - parser.rest.rest().len()))),
            Err(Stop::Incomplete) => Ok(None),
            Err(Stop::Refused(error)) => Err(error),
        }
    }
}

fn put_line(out: &mut WriteQueue, line: fmt::Arguments<'_>) {
    /// Room for a verb, two names and a number.
    const LINE_BYTES: usize = 160;
    writeln!(out.buffer(LINE_BYTES), "{line}").expect("a buffer grows");
}

enum Stop {
    Incomplete,
    Refused(ServerError),
}

struct Parser<'a, 'line> {
    verb: &'line str,
    words: std::str::Split<'line, char>,
    rest: Reader<'a>,
    limits: SizeLimits,
}

impl<'a, 'line> Parser<'a, 'line> {
    fn command(&mut self) -> Result<Command<'a>, Stop> {
        use ErrorCode::{BadBody, BadChannel, BadTopic, Invalid};
        Ok(match self.verb {
            "IDENTIFY" => Command::Identify(
                serde_json::from_slice(self.body()?)
                    .map_err(|_| self.refuse(BadBody, "failed to decode JSON body"))?,
            ),
            "AUTH" => Command::Auth(self.body()?.to_vec().into()),
            "SUB" => Command::Sub { topic: self.name(BadTopic)?, channel: self.name(BadChannel)? },
            "PUB" => Command::Pub { topic: self.name(BadTopic)?, body: self.message()? },
            "MPUB" => {
                let topic = self.name(BadTopic)?;
                // nsqd checks the range of this size and then goes by the inner ones.
                self.size(BadBody, "body", self.limits.max_body_bytes)?;
                let count = self.size(BadBody, "count", self.limits.max_body_bytes / 5)?;
                let bodies = (0..count).map(|_| self.message()).collect::<Result<_, _>>()?;
                Command::Mpub { topic, bodies }
            }
            "DPUB" => Command::Dpub {
                topic: self.name(BadTopic)?,
                delay_ms: self.number()?,
                body: self.message()?,
            },
            "RDY" if self.words.clone().next().is_none() => Command::Rdy(1),
            "RDY" => Command::Rdy(self.number()?),
            "FIN" => Command::Fin(self.id()?),
            "REQ" => Command::Req { id: self.id()?, delay_ms: self.number()? },
            "TOUCH" => Command::Touch(self.id()?),
            "CLS" => Command::Cls,
            "NOP" => Command::Nop,
            _ => return Err(self.refuse(Invalid, "is no command")),
        })
    }

    fn word(&mut self) -> Result<&'line str, Stop> {
        self.words.next().ok_or_else(|| self.refuse(ErrorCode::Invalid, "lacks an argument"))
    }

    fn name(&mut self, code: ErrorCode) -> Result<Name, Stop> {
        Name::new(self.word()?).map_err(|_| self.refuse(code, "name is not valid"))
    }

    fn number(&mut self) -> Result<u64, Stop> {
        self.word()?.parse().map_err(|_| self.refuse(ErrorCode::Invalid, "number is not valid"))
    }

    fn id(&mut self) -> Result<MessageId, Stop> {
        let id = MessageId::new(self.word()?.as_bytes());
        id.ok_or_else(|| self.refuse(ErrorCode::Invalid, "id is not valid"))
    }

    fn body(&mut self) -> Result<&'a [u8], Stop> {
        let size = self.size(ErrorCode::BadBody, "body", self.limits.max_body_bytes)?;
        self.rest.take(size).map_err(|_| Stop::Incomplete)
    }

    fn message(&mut self) -> Result<&'a [u8], Stop> {
        let size = self.size(ErrorCode::BadMessage, "message", self.limits.max_message_bytes)?;
        self.rest.take(size).map_err(|_| Stop::Incomplete)
    }

    fn size(&mut self, code: ErrorCode, what: &str, max: usize) -> Result<usize, Stop> {
        match usize::try_from(self.rest.i32().map_err(|_| Stop::Incomplete)?) {
            Ok(0) | Err(_) => Err(self.refuse(code, &format!("{what} is empty"))),
            Ok(size) if size > max => {
                Err(self.refuse(code, &format!("{what} too big {size} > {max}")))
            }
            Ok(size) => Ok(size),
        }
    }

    fn refuse(&self, code: ErrorCode, why: &str) -> Stop {
        Stop::Refused(ServerError::new(code, format!("{} {why}", self.verb)))
    }
}
