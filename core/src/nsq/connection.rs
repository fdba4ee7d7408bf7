//! One connection to one nsqd: the handshake, heartbeats, and replies matched to commands.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::{Buf, BytesMut};

use super::wire::{Command, Envelope, Frame, Identify, MAGIC, Messages, Negotiated, ServerError};
use super::{Compression, Config};
use crate::buffer::{Malformed, WriteQueue};
use crate::heartbeat::Heartbeat;
use crate::machine::Layer;
use crate::time::{Time, earliest};
use crate::{Endpoint, Error, ErrorKind, Result, Secret};

/// A connection for those who send raw commands and set RDY themselves.
///
/// Each command that has a reply carries a tag of the type `T`, which comes back with the reply.
/// Any error ends the connection: close the socket, and see [`unanswered`](Self::unanswered).
///
/// ```
/// use tickmq_core::nsq::wire::{Command, Name};
/// use tickmq_core::nsq::{Config, Connection, ConnectionEvent};
/// use tickmq_core::{Endpoint, buffer::WriteQueue, bytes::BytesMut, time::Time};
///
/// let (nsqd, now) = (Endpoint::new("localhost", 4150), Time::ZERO);
/// let config = Config::new(nsqd.clone());
/// let mut connection = Connection::new(&config, config.identify(), nsqd, now);
/// let mut to_socket = WriteQueue::default();
/// connection.transmit(now, &mut to_socket);
///
/// let ok = || BytesMut::from(&b"\0\0\0\x06\0\0\0\0OK"[..]);
/// assert!(matches!(connection.receive(now, &mut ok())?, Some(ConnectionEvent::Opened(_))));
/// connection.request(&Command::Pub { topic: Name::new("events")?, body: b"hi" }, "first");
/// connection.transmit(now, &mut to_socket);
/// assert!(matches!(connection.receive(now, &mut ok())?, Some(ConnectionEvent::Reply("first"))));
/// # Ok::<(), tickmq_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Connection<T> {
    endpoint: Endpoint,
    handshake: Option<Box<Handshake>>,
    /// Commands wait here during the handshake, where nsqd would drop them without a word.
    outgoing: WriteQueue,
    unanswered: VecDeque<T>,
    /// When the oldest command will have been unanswered for another `request_timeout`.
    reply_deadline: Option<Time>,
    request_timeout: Duration,
    heartbeat: Heartbeat,
    max_frame_bytes: usize,
    /// What is still to come of a message that is too large.
    bytes_to_skip: usize,
}

/// What a [`Connection`] has learnt.
#[derive(Debug)]
pub enum ConnectionEvent<T> {
    /// Add this layer to the link before passing any more bytes, either way.
    Upgrade(Layer),
    /// The handshake is over.
    Opened(Negotiated),
    /// The command with this tag succeeded.
    Reply(T),
    /// Messages arrived.
    Messages(Messages),
    /// A message with a body of this size exceeds `max_frame_bytes`. The body is discarded.
    Oversized(Envelope, usize),
    /// A FIN, REQ or TOUCH found its message no longer in flight. The connection lives.
    Late(ServerError),
    /// A command has waited for another `request_timeout`. The connection lives.
    Overdue,
}

#[derive(Debug)]
struct Handshake {
    step: Step,
    outgoing: WriteQueue,
    deadline: Time,
    timeout: Duration,
    tls: Option<Layer>,
    compression: Compression,
    secret: Option<Secret>,
    negotiated: Negotiated,
    /// The layers that nsqd has granted and that are yet to start.
    upgrades: VecDeque<Layer>,
}

/// The reply that a handshake waits for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Step {
    Identify,
    Upgrade,
    Auth,
}

impl<T> Connection<T> {
    /// Starts the handshake, whose time runs from `now`. Take `identify` from [`Config::identify`].
    pub fn new(config: &Config, identify: Identify, endpoint: Endpoint, now: Time) -> Self {
        let mut outgoing = WriteQueue::default();
        outgoing.put_slice(MAGIC);
        Command::Identify(Box::new(identify)).encode(&mut outgoing);
        let handshake = Handshake {
            step: Step::Identify,
            outgoing,
            deadline: now + config.connect_timeout,
            timeout: config.connect_timeout,
            tls: config.tls.clone().map(|tls| Layer::Tls(tls, endpoint.clone())),
            compression: config.compression,
            secret: config.secret.clone(),
            negotiated: Negotiated::default(),
            upgrades: VecDeque::new(),
        };
        Self {
            endpoint,
            handshake: Some(Box::new(handshake)),
            outgoing: WriteQueue::default(),
            unanswered: VecDeque::new(),
            reply_deadline: None,
            request_timeout: config.request_timeout,
            heartbeat: Heartbeat::new(config.heartbeat, now),
            max_frame_bytes: config.max_frame_bytes,
            bytes_to_skip: 0,
        }
    }

    /// The nsqd.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Whether the handshake is over.
    pub fn is_open(&self) -> bool {
        self.handshake.is_none()
    }

    /// Queues a command that has no reply: RDY, FIN, REQ, TOUCH or NOP.
    ///
    /// # Panics
    ///
    /// If the command has a reply.
    #[inline]
    pub fn send(&mut self, command: &Command<'_>) {
        assert!(!command.has_reply(), "a command with a reply needs `request`");
        command.encode(&mut self.outgoing);
    }

    /// Queues a command that has a reply: SUB, CLS or a publish.
    ///
    /// # Panics
    ///
    /// If the command has no reply.
    pub fn request(&mut self, command: &Command<'_>, tag: T) {
        assert!(command.has_reply(), "a command without a reply needs `send`");
        command.encode(self.request_encoded(tag));
    }

    /// Returns the queue, to which the caller must append one whole command that has a reply.
    pub(super) fn request_encoded(&mut self, tag: T) -> &mut WriteQueue {
        self.unanswered.push_back(tag);
        &mut self.outgoing
    }

    /// The tags of the commands without a reply, oldest first.
    ///
    /// If a connection that only publishes ends with a [`ServerError`], that is about the first,
    /// and the others were never run. After any other end, each may or may not have been.
    pub fn unanswered(&self) -> impl Iterator<Item = &T> {
        self.unanswered.iter()
    }

    /// Whether [`transmit`](Self::transmit) has bytes to give.
    #[inline]
    pub fn wants_transmit(&self) -> bool {
        !self.handshake.as_ref().map_or(&self.outgoing, |handshake| &handshake.outgoing).is_empty()
    }

    /// Appends what there is to send.
    pub fn transmit(&mut self, now: Time, out: &mut WriteQueue) {
        if self.wants_transmit() {
            self.heartbeat.note_write(now);
        }
        if let Some(handshake) = &mut self.handshake {
            return out.append(&mut handshake.outgoing);
        }
        out.append(&mut self.outgoing);
        if !self.unanswered.is_empty() {
            self.reply_deadline.get_or_insert(now + self.request_timeout);
        }
    }

    /// Takes frames off the front of `bytes` until one makes an event. Call it until it gives none.
    pub fn receive(
        &mut self,
        now: Time,
        bytes: &mut BytesMut,
    ) -> Result<Option<ConnectionEvent<T>>> {
        self.next_event(now, bytes).map_err(|error| match (&self.handshake, error.kind()) {
            (Some(handshake), ErrorKind::Protocol) if handshake.step == Step::Identify => {
                error.context("this does not seem to be the TCP port of an nsqd").at(&self.endpoint)
            }
            _ => error.at(&self.endpoint),
        })
    }

    /// Tells whether the socket is being read. While it is not, silence proves nothing.
    pub fn set_listening(&mut self, now: Time, is_listening: bool) {
        self.heartbeat.set_listening(now, is_listening);
    }

    /// When to call [`tick`](Self::tick). Only `transmit` and the handshake's end move it earlier.
    pub fn deadline(&self) -> Option<Time> {
        match &self.handshake {
            Some(handshake) => Some(handshake.deadline),
            None => earliest(self.heartbeat.deadline(), self.reply_deadline),
        }
    }

    /// Acts on the deadlines that have passed.
    pub fn tick(&mut self, now: Time) -> Result<Option<ConnectionEvent<T>>> {
        if let Some(handshake) = &self.handshake {
            if now < handshake.deadline {
                return Ok(None);
            }
            let message = format!("no connection and handshake within {:?}", handshake.timeout);
            return Err(Error::new(ErrorKind::Timeout, message).at(&self.endpoint));
        }
        // Speaking unasked keeps the connection alive while nsqd's heartbeats are stuck in a queue.
        if self.heartbeat.check(now).map_err(|error| error.at(&self.endpoint))? {
            self.show_life();
        }
        let overdue = self.reply_deadline.as_mut().filter(|deadline| **deadline <= now);
        Ok(overdue.map(|deadline| {
            *deadline = now + self.request_timeout;
            ConnectionEvent::Overdue
        }))
    }

    fn show_life(&mut self) {
        if self.outgoing.is_empty() {
            self.send(&Command::Nop);
        }
    }

    fn next_event(
        &mut self,
        now: Time,
        bytes: &mut BytesMut,
    ) -> Result<Option<ConnectionEvent<T>>> {
        loop {
            let skipped = self.bytes_to_skip.min(bytes.len());
            self.bytes_to_skip -= skipped;
            bytes.advance(skipped);
            if self.is_open() {
                if let Some(messages) = Messages::split_from(bytes, self.max_frame_bytes) {
                    self.heartbeat.note_read(now);
                    return Ok(Some(ConnectionEvent::Messages(messages)));
                }
                match Envelope::peek(bytes) {
                    Some((envelope, len)) if len - 4 > self.max_frame_bytes => {
                        self.bytes_to_skip = len;
                        let body_bytes = len - Envelope::HEAD_BYTES;
                        return Ok(Some(ConnectionEvent::Oversized(envelope, body_bytes)));
                    }
                    None if Envelope::is_unfinished(bytes) => return Ok(None),
                    _ => {}
                }
            }
            let Some((frame, len)) = Frame::decode(bytes, self.max_frame_bytes)? else {
                return Ok(None);
            };
            // Only whole frames count, or a wrong length would feed on heartbeats for ever.
            self.heartbeat.note_read(now);
            let event = self.on_frame(now, frame)?;
            bytes.advance(len);
            if event.is_some() {
                return Ok(event);
            }
        }
    }

    fn on_frame(&mut self, now: Time, frame: Frame<'_>) -> Result<Option<ConnectionEvent<T>>> {
        match (frame, &mut self.handshake) {
            (Frame::Error(error), _) if error.is_fatal() => Err(error.into()),
            (Frame::Heartbeat, _) => {
                self.show_life();
                Ok(None)
            }
            (frame, Some(handshake)) => {
                let event = handshake.advance(frame)?;
                if matches!(event, Some(ConnectionEvent::Opened(_))) {
                    self.handshake = None;
                }
                Ok(event)
            }
            (Frame::Error(error), None) => Ok(Some(ConnectionEvent::Late(error))),
            (Frame::Ok | Frame::CloseWait, None) => {
                let tag = self.unanswered.pop_front().ok_or(Malformed("a reply to no command"))?;
                let is_waiting = !self.unanswered.is_empty();
                self.reply_deadline = is_waiting.then(|| now + self.request_timeout);
                Ok(Some(ConnectionEvent::Reply(tag)))
            }
            _ => Err(Malformed("a reply that no command has").into()),
        }
    }
}

impl Handshake {
    fn advance<T>(&mut self, frame: Frame<'_>) -> Result<Option<ConnectionEvent<T>>> {
        match (self.step, frame) {
            (Step::Identify, Frame::Ok) => self.plan_upgrades()?,
            (Step::Identify, Frame::Json(json)) => {
                self.negotiated = serde_json::from_slice(json)
                    .map_err(|_| Malformed("the reply to IDENTIFY is not as expected"))?;
                self.plan_upgrades()?;
            }
            (Step::Upgrade, Frame::Ok) | (Step::Auth, Frame::Json(_)) => {}
            _ => return Err(Malformed("it has no place in the handshake").into()),
        }
        if let Some(layer) = self.upgrades.pop_front() {
            self.step = Step::Upgrade;
            return Ok(Some(ConnectionEvent::Upgrade(layer)));
        }
        if self.negotiated.auth_required && self.step != Step::Auth {
            let secret = self.secret.take().ok_or_else(|| {
                Error::new(ErrorKind::Authentication, "nsqd requires a secret, and none is set")
            })?;
            self.step = Step::Auth;
            Command::Auth(secret).encode(&mut self.outgoing);
            return Ok(None);
        }
        Ok(Some(ConnectionEvent::Opened(std::mem::take(&mut self.negotiated))))
    }

    fn plan_upgrades(&mut self) -> Result<()> {
        const UNASKED: Malformed = Malformed("it starts an upgrade that was not asked for");
        let Negotiated { tls_v1, snappy, deflate, .. } = self.negotiated;
        match (self.tls.take(), tls_v1) {
            (Some(tls), true) => self.upgrades.push_back(tls),
            (Some(_), false) => {
                let message = "TLS is required, and nsqd declines it: it has no certificate";
                return Err(Error::new(ErrorKind::Tls, message));
            }
            (None, true) => return Err(UNASKED.into()),
            (None, false) => {}
        }
        self.upgrades.extend(match (self.compression, snappy, deflate) {
            (_, false, false) => None,
            (Compression::Snappy, true, false) => Some(Layer::Snappy),
            (Compression::Deflate(level), false, true) => Some(Layer::Deflate(level)),
            _ => return Err(UNASKED.into()),
        });
        Ok(())
    }
}
