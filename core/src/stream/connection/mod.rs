//! One connection: handshake, heartbeats, correlation ids and closing.

mod handshake;
mod machine;

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::BytesMut;

pub use self::handshake::{Feature, ServerInfo};
use self::handshake::{Handshake, Step};
pub use self::machine::{ConnectionMachine, ConnectionMachineEvent};
use super::config::Config;
use super::wire::{ClientFrame, Code, Request, Response, ServerFrame, split_frame};
use crate::buffer::WriteQueue;
use crate::heartbeat::Heartbeat;
use crate::machine::Layer;
use crate::rabbitmq::Login;
use crate::time::{Time, earliest};
use crate::{Endpoint, Error, ErrorKind, Result, Tls};

/// Nothing depends on the reply to Close, so it is not worth a long wait.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// The state of one socket that you open yourself: handshake, heartbeats and correlation ids.
///
/// Each request carries a tag of the type `T`, which comes back with its answer. An error from
/// `connected`, `receive`, `transmit` or `tick` means that the connection is over: close the socket,
/// and pass the error through [`explain`](Self::explain).
///
/// ```
/// # use tickmq_core::stream::{Config, Connection};
/// # use tickmq_core::{Endpoint, buffer::WriteQueue, time::Time};
/// let broker = Endpoint::new("localhost", 5552);
/// let mut connection = Connection::<()>::new(&Config::new(broker.clone()), broker, Time::ZERO)?;
/// assert!(connection.connected()?.is_none(), "this configuration asks for no TLS");
///
/// let mut out = WriteQueue::default();
/// connection.transmit(Time::ZERO, &mut out)?;
/// assert!(!out.is_empty() && !connection.is_open());
/// # Ok::<(), tickmq_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Connection<T> {
    endpoint: Endpoint,
    tls: Option<Tls>,
    phase: Phase,
    server: ServerInfo,
    heartbeat: Heartbeat,
    max_frame_bytes: usize,
    request_timeout: Duration,
    outgoing: WriteQueue,
    scratch: WriteQueue,
    last_correlation: u32,
    /// In the order of their deadlines, since ids rise with time.
    pending: BTreeMap<u32, (Time, u16, T)>,
}

#[derive(Debug)]
enum Phase {
    Opening {
        handshake: Box<Handshake>,
        deadline: Time,
    },
    Open,
    /// This side has sent Close.
    Closing {
        deadline: Time,
    },
    /// The broker has sent Close, and the reply to it is the last thing to write.
    Dismissed {
        cause: Error,
        deadline: Time,
    },
}

/// What a [`Connection`] has to tell.
#[derive(Debug)]
pub enum ConnectionEvent<T> {
    /// The handshake is done, and commands may be sent.
    Opened,
    /// The response to the request with this tag, whatever its code, or its timeout.
    Answered(T, Result<Response>),
    /// A frame that the broker sent unasked. A Close is answered for you; a ConsumerUpdate is not.
    Pushed(ServerFrame),
}

impl<T> Connection<T> {
    /// A connection whose socket you are opening to `to`. The connect timeout runs from `now`.
    pub fn new(config: &Config, to: Endpoint, now: Time) -> Result<Self> {
        config.validate()?;
        if matches!(config.login, Login::AwaitingSecret { .. }) {
            return Err(Error::invalid("a raw connection takes credentials, not a token source"));
        }
        Ok(Self::unchecked(config, to, now))
    }

    /// As `new`, for a configuration that was validated.
    pub(super) fn unchecked(config: &Config, to: Endpoint, now: Time) -> Self {
        let handshake = Box::new(Handshake::new(config));
        Self {
            endpoint: to,
            tls: config.tls.clone(),
            phase: Phase::Opening { handshake, deadline: now + config.connect_timeout },
            server: ServerInfo::default(),
            heartbeat: Heartbeat::new(Duration::ZERO, now),
            max_frame_bytes: config.max_frame_bytes,
            request_timeout: config.request_timeout,
            outgoing: WriteQueue::default(),
            scratch: WriteQueue::default(),
            last_correlation: 0,
            pending: BTreeMap::new(),
        }
    }

    /// The address that was dialled.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// What the handshake has told of the broker.
    pub fn server(&self) -> &ServerInfo {
        &self.server
    }

    pub(super) fn is_opening(&self) -> bool {
        matches!(self.phase, Phase::Opening { .. })
    }

    /// Whether the handshake is done and neither side has begun to close.
    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open)
    }

    /// Whether [`transmit`](Self::transmit) has something to write.
    pub fn wants_transmit(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// The bytes that wait for [`transmit`](Self::transmit). Bounding them is the caller's job.
    pub fn queued_bytes(&self) -> usize {
        self.outgoing.len()
    }

    /// Starts the handshake on a socket that has just opened. Returns the TLS layer that all bytes
    /// must pass through, if the configuration asks for one.
    pub fn connected(&mut self) -> Result<Option<Layer>> {
        let Phase::Opening { handshake, .. } = &mut self.phase else { return Ok(None) };
        let first = handshake.start();
        self.send_request(first)?;
        Ok(self.tls.clone().map(|tls| Layer::Tls(tls, self.endpoint.clone())))
    }

    /// Queues a request. If it is refused, the tag comes back and the connection lives.
    pub fn request(&mut self, now: Time, request: Request, tag: T) -> Result<(), (T, Error)> {
        let key = request.key();
        match self.require_open().and_then(|()| self.send_request(request)) {
            Ok(correlation) => {
                self.pending.insert(correlation, (now + self.request_timeout, key, tag));
                Ok(())
            }
            Err(error) => Err((tag, error)),
        }
    }

    /// Queues a frame that gets no response. If it is refused, the connection lives.
    pub fn send(&mut self, frame: &ClientFrame) -> Result<()> {
        if matches!(frame, ClientFrame::Request { .. }) {
            return Err(Error::invalid("use `request`, which chooses the correlation id"));
        }
        self.require_open().and_then(|()| self.queue(frame))
    }

    /// Starts a graceful close. Returns `false` if there is nothing to be graceful about.
    pub fn close(&mut self, now: Time) -> bool {
        if self.is_open() {
            self.phase = Phase::Closing { deadline: now + CLOSE_TIMEOUT };
            let close = Request::Close { code: Code::OK, reason: "OK".to_owned() };
            return self.send_request(close).is_ok();
        }
        !self.is_opening()
    }

    /// Says whether the socket is being read, so that silence is not taken for a dead peer.
    pub fn set_listening(&mut self, now: Time, is_listening: bool) {
        self.heartbeat.set_listening(now, is_listening);
    }

    /// Takes frames off `bytes` until one has something to tell.
    pub fn receive(
        &mut self,
        now: Time,
        bytes: &mut BytesMut,
    ) -> Result<Option<ConnectionEvent<T>>> {
        self.heartbeat.note_read(now);
        while let Some(frame) = self.read_frame(bytes)? {
            let incoming = match &mut self.phase {
                Phase::Opening { handshake, .. } => {
                    let step = handshake.advance(frame, &mut self.server)?;
                    self.take_step(now, step)?
                }
                Phase::Open | Phase::Closing { .. } => self.handle_frame(now, frame)?,
                Phase::Dismissed { .. } => None,
            };
            if incoming.is_some() {
                return Ok(incoming);
            }
        }
        Ok(None)
    }

    /// Notes that the caller writes frames of its own, which make a heartbeat needless.
    pub(super) fn note_write(&mut self, now: Time) {
        self.heartbeat.note_write(now);
    }

    /// Appends what is queued. Write `out` also after an error: it holds the reply to a Close.
    pub fn transmit(&mut self, now: Time, out: &mut WriteQueue) -> Result<()> {
        if self.wants_transmit() {
            self.note_write(now);
        }
        out.append(&mut self.outgoing);
        match &self.phase {
            Phase::Dismissed { cause, .. } => Err(cause.clone()),
            _ => Ok(()),
        }
    }

    /// Sees to the timers. Call it again while it returns a request that has timed out.
    pub fn tick(&mut self, now: Time) -> Result<Option<ConnectionEvent<T>>> {
        if !self.is_open() {
            if self.deadline().is_some_and(|deadline| deadline <= now) {
                let port = if self.tls.is_some() { "TLS stream port" } else { "stream port" };
                let message =
                    format!("no handshake in time: the broker is down, or this is not its {port}");
                return Err(self.explain(Error::new(ErrorKind::Timeout, message)));
            }
            return Ok(None);
        }
        if self.heartbeat.check(now)? && self.outgoing.is_empty() {
            self.queue(&ClientFrame::Heartbeat)?;
        }
        let overdue = self.pending.first_entry().filter(|entry| entry.get().0 <= now);
        Ok(overdue.map(|entry| {
            let message = format!("no reply in {:?}", self.request_timeout);
            let error = Error::new(ErrorKind::Timeout, message).at(&self.endpoint);
            ConnectionEvent::Answered(entry.remove().2, Err(error))
        }))
    }

    /// When [`tick`](Self::tick) is due.
    pub fn deadline(&self) -> Option<Time> {
        match self.phase {
            Phase::Open => {
                earliest(self.heartbeat.deadline(), self.pending.values().next().map(|p| p.0))
            }
            Phase::Opening { deadline, .. }
            | Phase::Closing { deadline }
            | Phase::Dismissed { deadline, .. } => Some(deadline),
        }
    }

    /// The best account of why the connection ended with `error`.
    pub fn explain(&self, error: Error) -> Error {
        match &self.phase {
            Phase::Dismissed { cause, .. } => cause.clone(),
            Phase::Closing { .. } => Error::closed("connection"),
            Phase::Opening { handshake, .. } => handshake.explain(error),
            Phase::Open => error,
        }
        .at(&self.endpoint)
    }

    /// The tags of the requests that will now never be answered.
    pub fn into_unanswered(self) -> impl Iterator<Item = T> {
        self.pending.into_values().map(|(.., tag)| tag)
    }

    fn read_frame(&self, bytes: &mut BytesMut) -> Result<Option<ServerFrame>> {
        if let Phase::Opening { handshake, .. } = &self.phase
            && !handshake.recognises(bytes)?
        {
            return Ok(None);
        }
        let frame = split_frame(bytes, self.max_frame_bytes)
            .map_err(|error| error.context("max_frame_bytes"))?;
        Ok(frame.map(ServerFrame::decode).transpose()?)
    }

    fn take_step(&mut self, now: Time, step: Step) -> Result<Option<ConnectionEvent<T>>> {
        match step {
            Step::Wait => {}
            Step::Request(request) => _ = self.send_request(request)?,
            Step::Tune(tune, open) => {
                self.queue(&ClientFrame::Tune(tune))?;
                self.send_request(open)?;
            }
            Step::Done => {
                self.phase = Phase::Open;
                self.heartbeat = Heartbeat::new(self.server.heartbeat, now);
                return Ok(Some(ConnectionEvent::Opened));
            }
        }
        Ok(None)
    }

    fn handle_frame(
        &mut self,
        now: Time,
        frame: ServerFrame,
    ) -> Result<Option<ConnectionEvent<T>>> {
        match frame {
            ServerFrame::Response { correlation, response } => {
                if !self.is_open() && correlation == self.last_correlation {
                    return Err(Error::closed("connection"));
                }
                let key = self.pending.get(&correlation).map(|&(_, key, _)| key);
                if key.is_some_and(|key| key != response.reply.key()) {
                    return Err(Error::new(ErrorKind::Protocol, "a reply is for another command"));
                }
                // An unknown id belongs to a request that has timed out.
                let answered = self.pending.remove(&correlation);
                return Ok(answered.map(|(.., tag)| ConnectionEvent::Answered(tag, Ok(response))));
            }
            ServerFrame::Close { correlation, code, ref reason } => {
                self.queue(&ClientFrame::CloseReply { correlation, code: Code::OK })?;
                self.phase = Phase::Dismissed {
                    cause: dismissal(code, reason),
                    deadline: now + CLOSE_TIMEOUT,
                };
            }
            ServerFrame::Tune(_) => {
                return Err(Error::new(ErrorKind::Protocol, "Tune came after the handshake"));
            }
            _ => {}
        }
        Ok(Some(ConnectionEvent::Pushed(frame)))
    }

    fn require_open(&self) -> Result<()> {
        let error =
            || self.explain(Error::new(ErrorKind::Unavailable, "the connection is not open yet"));
        if self.is_open() { Ok(()) } else { Err(error()) }
    }

    fn send_request(&mut self, request: Request) -> Result<u32> {
        let correlation = self.last_correlation.wrapping_add(1);
        self.queue(&ClientFrame::Request { correlation, request })?;
        self.last_correlation = correlation;
        Ok(correlation)
    }

    fn queue(&mut self, frame: &ClientFrame) -> Result<()> {
        frame.encode(&mut self.scratch)?;
        let (bytes, limit) = (self.scratch.len(), self.server.frame_max);
        if bytes > limit {
            self.scratch = WriteQueue::default();
            let message = format!("a frame of {bytes} bytes is over the frame_max of {limit}");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        self.outgoing.append(&mut self.scratch);
        Ok(())
    }
}

/// The error for a Close from the broker.
fn dismissal(code: Code, reason: &str) -> Error {
    let message =
        format!("the broker closed the connection with {reason:?} (code {:#04x})", code.0);
    Error::new(ErrorKind::ConnectionLost, message).with_detail(code)
}
