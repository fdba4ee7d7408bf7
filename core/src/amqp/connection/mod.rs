//! One connection: its handshake, heartbeats and channels, for raw commands.

mod content;
mod handshake;
mod incoming;

use std::collections::BTreeMap;

use self::content::Assembly;
use self::handshake::Stage;
pub use self::handshake::Tuning;
pub use self::incoming::{ConnectionEvent, Reply};
use super::message::{Framing, check_size};
use super::wire::{HEARTBEAT, Method, MethodId, PROTOCOL_HEADER, Table};
use super::{Config, Message, Target};
use crate::buffer::WriteQueue;
use crate::heartbeat::Heartbeat;
use crate::time::Time;
use crate::{Error, ErrorKind, Result};

const NORMAL_CLOSE: u16 = 200;

/// One AMQP connection without its socket, for sending raw methods. It recovers from nothing.
///
/// It logs in, keeps heartbeats, answers closes and reassembles messages, and it refuses a command
/// that the state of its channel does not allow. Dialling and TLS are the caller's.
///
/// ```no_run
/// # use std::io::{Read, Write};
/// # use tickmq_core::amqp::{Config, Connection, ConnectionEvent, wire::Method};
/// # use tickmq_core::{buffer::WriteQueue, bytes::{Buf, BytesMut}, time::Time};
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let (now, mut socket) = (Time::ZERO, std::net::TcpStream::connect("localhost:5672")?);
/// let mut connection = Connection::new(&Config::from_url("amqp://localhost")?, now)?;
/// let (mut read, mut out, mut chunk) = (BytesMut::new(), WriteQueue::default(), [0; 4096]);
/// loop {
///     connection.transmit(now, &mut out);
///     socket.write_all(&out.copy_to_bytes(out.len()))?;
///     let count = socket.read(&mut chunk)?;
///     read.extend_from_slice(&chunk[..count]);
///     while let Some(event) = connection.receive(now, &mut read)? {
///         match event {
///             ConnectionEvent::Opened => connection.send(1, &Method::ChannelOpen)?,
///             ConnectionEvent::Reply { .. } => connection.close(now),
///             ConnectionEvent::Closed => return Ok(()),
///             _ => {}
///         }
///     }
/// }
/// # }
/// ```
#[derive(Debug)]
pub struct Connection {
    config: Config,
    phase: Phase,
    tuning: Tuning,
    server_properties: Table<'static>,
    heartbeat: Heartbeat,
    /// Channel 0 is the connection's own.
    channels: BTreeMap<u16, Channel>,
    out: WriteQueue,
    scratch: Scratch,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    Handshake(Stage, Time),
    Open,
    Closing(Time),
    Closed,
}

#[derive(Debug)]
enum Channel {
    Opening,
    Open(OpenChannel),
    Closing { cause: Option<Error>, has_answered: bool },
}

#[derive(Debug, Default)]
struct OpenChannel {
    /// The request that owns the next reply.
    asked: Option<MethodId>,
    assembly: Option<Assembly>,
    is_held: bool,
}

/// Where frames are encoded and checked before they are queued.
#[derive(Default)]
struct Scratch(zeroize::Zeroizing<Vec<u8>>);

impl std::fmt::Debug for Scratch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Scratch")
    }
}

impl Connection {
    /// Starts the handshake over a socket that is open, or about to be.
    pub fn new(config: &Config, now: Time) -> Result<Self> {
        config.validate()?;
        let mut out = WriteQueue::default();
        out.put_slice(PROTOCOL_HEADER);
        Ok(Self {
            phase: Phase::Handshake(Stage::Start, now + config.connect_timeout),
            tuning: Tuning::wanted(config),
            server_properties: Table::new(),
            heartbeat: Heartbeat::new(std::time::Duration::ZERO, now),
            channels: BTreeMap::from([(0, Channel::Open(OpenChannel::default()))]),
            out,
            scratch: Scratch::default(),
            config: config.clone(),
        })
    }

    /// Whether the handshake is done and no close has begun.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    /// Whether this side has begun to close and waits for the answer.
    pub fn is_closing(&self) -> bool {
        matches!(self.phase, Phase::Closing(_))
    }

    /// The limits in force.
    pub fn tuning(&self) -> Tuning {
        self.tuning
    }

    /// What the broker says of itself, such as its `product` and `version`.
    pub fn server_properties(&self) -> &Table<'static> {
        &self.server_properties
    }

    /// Sends a method that has no content.
    ///
    /// A channel takes one request at a time, because RabbitMQ reorders the replies to more. Open
    /// a channel with `ChannelOpen`, and close it with [`Connection::close_channel`].
    pub fn send(&mut self, channel: u16, method: &Method<'_>) -> Result<()> {
        if *method == Method::ChannelOpen {
            return self.open_channel(channel);
        }
        if method.has_content() || matches!(method.id(), MethodId(10, ..70) | MethodId(20, 40..)) {
            return Err(Error::invalid("this method cannot be sent on its own"));
        }
        let is_request = method.expects_reply();
        if self.usable(channel)?.asked.is_some() && is_request {
            return Err(Error::invalid("the channel's last request has not been answered"));
        }
        self.write(channel, method)?;
        if is_request {
            self.usable(channel)?.asked = Some(method.id());
        }
        Ok(())
    }

    /// Publishes `message` just as it is.
    pub fn publish(
        &mut self,
        channel: u16,
        target: &Target,
        mut message: Message<'_>,
        mandatory: bool,
    ) -> Result<()> {
        if self.usable(channel)?.asked == Some(Method::TxCommit.id()) {
            return Err(Error::invalid("nothing may be published until the commit is answered"));
        }
        let (frame_max, max_body_bytes) = (self.tuning.frame_max, self.config.max_message_bytes);
        let framing = Framing { channel, frame_max, max_body_bytes, mandatory, persistent: false };
        framing.encode_head(target, &mut message, &mut self.scratch.0)?;
        framing.write(&self.scratch.0, &mut message, &mut self.out);
        Ok(())
    }

    /// Whether `channel` is open, and the broker has not asked it to hold its messages.
    pub fn may_publish(&self, channel: u16) -> bool {
        let channel = self.channels.get(&channel);
        self.is_open() && matches!(channel, Some(Channel::Open(open)) if !open.is_held)
    }

    /// Starts to close `channel`, if it is open. Confirms that are still due are lost.
    pub fn close_channel(&mut self, channel: u16) {
        self.abandon_channel(channel, None);
    }

    /// Starts to close the connection, which takes the request timeout at most.
    pub fn close(&mut self, now: Time) {
        if self.is_open() {
            let (code, text) = (NORMAL_CLOSE, "goodbye".into());
            self.write_small(0, &Method::ConnectionClose { code, text, class: 0, method: 0 });
            self.phase = Phase::Closing(now + self.config.request_timeout);
        }
    }

    /// Whether bytes wait for [`Connection::transmit`].
    pub fn wants_transmit(&self) -> bool {
        !self.out.is_empty()
    }

    /// Moves the waiting bytes to `out`.
    pub fn transmit(&mut self, now: Time, out: &mut WriteQueue) {
        out.append(&mut self.out);
        if !out.is_empty() {
            self.heartbeat.note_write(now);
        }
    }

    /// Stops or restarts the watch for a silent broker, while the socket is left unread.
    pub fn set_listening(&mut self, now: Time, is_listening: bool) {
        self.heartbeat.set_listening(now, is_listening);
    }

    /// When to call [`Connection::tick`].
    pub fn deadline(&self) -> Option<Time> {
        match self.phase {
            Phase::Handshake(_, deadline) | Phase::Closing(deadline) => Some(deadline),
            Phase::Open => self.heartbeat.deadline(),
            Phase::Closed => None,
        }
    }

    /// Sends a heartbeat if one is due. An error means that the connection is to be dropped.
    pub fn tick(&mut self, now: Time) -> Result<()> {
        if self.is_open() {
            if self.heartbeat.check(now)? && self.out.is_empty() {
                self.out.put_slice(HEARTBEAT);
            }
        } else if self.deadline().is_some_and(|deadline| deadline <= now) {
            return Err(Error::new(ErrorKind::Timeout, "the broker did not answer in time"));
        }
        Ok(())
    }

    /// Adds to an error that ended the connection the stage of the handshake, if it was in one.
    pub fn explain(&self, error: Error) -> Error {
        match self.phase {
            Phase::Handshake(stage, _) => stage.explain(error),
            _ => error,
        }
    }

    /// The queue of outgoing bytes, for whole frames that were encoded elsewhere.
    pub(super) fn out(&mut self) -> &mut WriteQueue {
        &mut self.out
    }

    fn open_channel(&mut self, channel: u16) -> Result<()> {
        self.usable(0)?;
        if self.channels.contains_key(&channel) {
            return Err(Error::invalid("the channel's number is in use"));
        }
        let most = self.tuning.channel_max;
        if channel > most {
            let message = format!("the connection has no channel left; it is limited to {most}");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        self.channels.insert(channel, Channel::Opening);
        self.write(channel, &Method::ChannelOpen)
    }

    fn abandon_channel(&mut self, channel: u16, cause: Option<Error>) {
        if channel != 0 && self.usable(channel).is_ok() {
            let (code, text) = (NORMAL_CLOSE, "goodbye".into());
            self.write_small(channel, &Method::ChannelClose { code, text, class: 0, method: 0 });
            self.channels.insert(channel, Channel::Closing { cause, has_answered: false });
        }
    }

    /// Any frame on a channel that is not open would cost the whole connection.
    fn usable(&mut self, channel: u16) -> Result<&mut OpenChannel> {
        match (self.phase, self.channels.get_mut(&channel)) {
            (Phase::Open, Some(Channel::Open(open))) => Ok(open),
            (Phase::Open, _) => Err(Error::closed("channel")),
            _ => Err(Error::closed("connection")),
        }
    }

    fn write(&mut self, channel: u16, method: &Method<'_>) -> Result<()> {
        let frame = &mut self.scratch.0;
        frame.clear();
        method.encode(channel, frame)?;
        check_size(
            "the request with its arguments",
            frame.len(),
            "frame_max",
            self.tuning.frame_max,
        )?;
        self.out.put_slice(frame);
        Ok(())
    }

    /// Writes a method whose fields always fit.
    pub(super) fn write_small(&mut self, channel: u16, method: &Method<'_>) {
        self.write(channel, method).expect("the method has no field that can be too large");
    }
}
