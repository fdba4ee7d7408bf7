//! What a connection makes of the broker's frames.

use bytes::{Bytes, BytesMut};

use super::content::{Assembly, Front, LAST_TAG, Limits, take_deliveries};
use super::handshake::{Stage, check_greeting, log_in};
use super::{Channel, Connection, OpenChannel, Phase};
use crate::amqp::wire::{FRAME_OVERHEAD, Frame, FrameKind, Method, MethodId};
use crate::amqp::{Batch, BrokerError, Received};
use crate::buffer::Malformed;
use crate::heartbeat::Heartbeat;
use crate::time::Time;
use crate::{Error, ErrorKind, Result};

/// Something that the broker said.
#[derive(Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum ConnectionEvent {
    /// The handshake is done.
    Opened,
    /// The close that this side began is done.
    Closed,
    /// The broker has stopped reading, for this reason.
    Blocked(String),
    /// The broker reads again.
    Unblocked,
    /// The answer to the channel's request.
    Reply { channel: u16, reply: Reply },
    /// Messages for the channel's consumers.
    Deliveries { channel: u16, batch: Batch },
    /// A mandatory message that matched no queue.
    Returned { channel: u16, message: Received },
    /// The ack or nack of the publish `number` and, with `multiple`, of all before it.
    Confirm { channel: u16, number: u64, multiple: bool, is_ack: bool },
    /// The broker ended a consumer, usually because its queue is gone.
    Cancelled { channel: u16, consumer_tag: String },
    /// The broker asks to hold the channel's messages, or to go on.
    Flow { channel: u16, active: bool },
    /// The channel has ended, by this error unless this side closed it. Its number is free.
    ChannelClosed { channel: u16, cause: Option<Error> },
}

/// The answer to a request.
#[derive(Debug)]
pub struct Reply(Answer);

#[derive(Debug)]
enum Answer {
    Payload(Bytes),
    Message(Received),
}

impl Reply {
    /// The answering method.
    pub fn method(&self) -> Method<'_> {
        match &self.0 {
            Answer::Payload(payload) => Method::decode(payload).expect("it was decoded on arrival"),
            Answer::Message(message) => message.method(),
        }
    }

    /// The message that came with a `BasicGetOk`.
    pub fn into_message(self) -> Option<Received> {
        if let Answer::Message(message) = self.0 { Some(message) } else { None }
    }
}

impl Connection {
    /// Takes frames off `bytes` until one means something. Call it until it gives `None`.
    ///
    /// An error ends the connection: transmit once more, to answer a close, and drop the socket.
    pub fn receive(&mut self, now: Time, bytes: &mut BytesMut) -> Result<Option<ConnectionEvent>> {
        self.heartbeat.note_read(now);
        self.take_frames(now, bytes).map_err(|error| {
            let error = self.explain(error);
            self.phase = Phase::Closed;
            error
        })
    }

    #[inline]
    fn limits(&self) -> Limits {
        Limits {
            frame_bytes: self.tuning.frame_max,
            header_bytes: self.config.max_header_bytes,
            body_bytes: self.config.max_message_bytes,
            nesting: self.config.max_nesting.try_into().unwrap_or(u32::MAX),
        }
    }

    fn take_frames(&mut self, now: Time, bytes: &mut BytesMut) -> Result<Option<ConnectionEvent>> {
        if matches!(self.phase, Phase::Handshake(Stage::Start, _)) {
            check_greeting(bytes)?;
        }
        while self.phase != Phase::Closed {
            let limits = self.limits();
            let frame = match limits.peek(bytes) {
                Ok(Some(frame)) => frame,
                Ok(None) => break,
                Err(error) => return self.blame_channel(bytes).map(Some).ok_or(error),
            };
            let (Frame { kind, channel, .. }, size) = (frame, frame.size());
            let state = self.channels.get(&channel).filter(|_| channel != 0 && self.is_open());
            if let Some(Channel::Open(OpenChannel { assembly: None, .. })) = state {
                match take_deliveries(bytes, channel, &limits) {
                    Front::Deliveries(batch) => {
                        return Ok(Some(ConnectionEvent::Deliveries { channel, batch }));
                    }
                    Front::Partial => break,
                    Front::Other => {}
                }
            }
            let whole = bytes.split_to(size).freeze();
            let frame = Frame { kind, channel, payload: &whole[FRAME_OVERHEAD - 1..size - 1] };
            let incoming = match (kind, channel, self.phase) {
                (FrameKind::Heartbeat, ..) => None,
                (FrameKind::Method, 0, _) => self.on_connection_method(now, frame, &whole)?,
                (_, 1.., Phase::Open) => self.on_channel_frame(frame, &whole)?,
                (_, 1.., Phase::Closing(_)) => None,
                _ => return Err(Malformed("it is on the wrong channel").into()),
            };
            if incoming.is_some() {
                return Ok(incoming);
            }
        }
        Ok(None)
    }

    fn on_connection_method(
        &mut self,
        now: Time,
        frame: Frame<'_>,
        whole: &Bytes,
    ) -> Result<Option<ConnectionEvent>> {
        Ok(match (Method::decode(frame.payload)?, self.phase) {
            (Method::ConnectionClose { code, text, class, method }, phase) => {
                self.write_small(0, &Method::ConnectionCloseOk);
                if !matches!(phase, Phase::Closing(_)) {
                    return Err(BrokerError::new(code, &text, MethodId(class, method)).into());
                }
                None
            }
            (Method::ConnectionCloseOk, Phase::Closing(_)) => {
                self.phase = Phase::Closed;
                Some(ConnectionEvent::Closed)
            }
            (_, Phase::Closing(_)) => None,
            (method, Phase::Handshake(stage, deadline)) => {
                let next = self.shake_hands(now, stage, method)?;
                self.phase = next.map_or(Phase::Open, |stage| Phase::Handshake(stage, deadline));
                next.is_none().then_some(ConnectionEvent::Opened)
            }
            (Method::ConnectionBlocked { reason }, _) => {
                Some(ConnectionEvent::Blocked(reason.to_string()))
            }
            (Method::ConnectionUnblocked, _) => Some(ConnectionEvent::Unblocked),
            (method, _) => Some(self.on_reply(
                0,
                method.id(),
                Answer::Payload(whole.slice_ref(frame.payload)),
            )?),
        })
    }

    /// Takes one step of the handshake, and returns the next if there is one.
    fn shake_hands(&mut self, now: Time, stage: Stage, said: Method<'_>) -> Result<Option<Stage>> {
        match (stage, said) {
            (Stage::Start, Method::ConnectionStart { server_properties, mechanisms, .. }) => {
                self.server_properties = server_properties.into_owned();
                log_in(&self.config.clone(), mechanisms, |start_ok| self.write(0, start_ok))?;
                Ok(Some(Stage::Tune))
            }
            (Stage::Tune, Method::ConnectionSecure { .. }) => {
                let message = "the broker sent a challenge, which PLAIN and EXTERNAL do not have";
                Err(Error::new(ErrorKind::Authentication, message))
            }
            (Stage::Tune, Method::ConnectionTune { channel_max, frame_max, heartbeat }) => {
                let tuning = self.tuning.agree(channel_max, frame_max, heartbeat)?;
                (self.tuning, self.heartbeat) = (tuning, Heartbeat::new(tuning.heartbeat, now));
                let tune_ok = Method::ConnectionTuneOk {
                    channel_max: tuning.channel_max,
                    frame_max: tuning.frame_max,
                    heartbeat: tuning.heartbeat.as_secs() as u16,
                };
                self.write(0, &tune_ok)?;
                let virtual_host = self.config.virtual_host.clone().into();
                self.write(0, &Method::ConnectionOpen { virtual_host })?;
                Ok(Some(Stage::OpenOk))
            }
            (Stage::OpenOk, Method::ConnectionOpenOk) => Ok(None),
            (_, other) => Err(unexpected(other.id())),
        }
    }

    fn on_channel_frame(
        &mut self,
        frame: Frame<'_>,
        whole: &Bytes,
    ) -> Result<Option<ConnectionEvent>> {
        let channel = frame.channel;
        let method = (frame.kind == FrameKind::Method).then(|| Method::decode(frame.payload));
        let answer = || Answer::Payload(whole.slice_ref(frame.payload));
        // After a consumer timeout RabbitMQ repeats its close until the answer arrives, and takes
        // a second answer badly. So whatever comes on a channel that is not open is passed over.
        let Some(state) = self.channels.get_mut(&channel) else { return Ok(None) };
        Ok(Some(match (state, method.transpose()?) {
            (state @ Channel::Opening, Some(Method::ChannelOpenOk)) => {
                *state = Channel::Open(OpenChannel::default());
                ConnectionEvent::Reply { channel, reply: Reply(answer()) }
            }
            (Channel::Closing { cause, .. }, Some(Method::ChannelCloseOk)) => {
                let cause = cause.take();
                self.channels.remove(&channel);
                ConnectionEvent::ChannelClosed { channel, cause }
            }
            (Channel::Closing { has_answered, .. }, Some(Method::ChannelClose { .. })) => {
                if !std::mem::replace(has_answered, true) {
                    self.write_small(channel, &Method::ChannelCloseOk);
                }
                return Ok(None);
            }
            (Channel::Opening | Channel::Closing { .. }, _) => return Ok(None),
            (Channel::Open(_), Some(Method::ChannelClose { code, text, class, method })) => {
                self.write_small(channel, &Method::ChannelCloseOk);
                self.channels.remove(&channel);
                let cause = BrokerError::new(code, &text, MethodId(class, method)).into();
                ConnectionEvent::ChannelClosed { channel, cause: Some(cause) }
            }
            (Channel::Open(OpenChannel { assembly: slot @ Some(_), .. }), _) => {
                let assembly = slot.as_mut().expect("the pattern says so");
                let Some(frames) = assembly.add(frame, whole)? else {
                    let announced = assembly.missing_bytes();
                    self.refuse_if_too_large(channel, announced);
                    return Ok(None);
                };
                *slot = None;
                self.on_message(channel, frames)?
            }
            (Channel::Open(_), None) => return Err(Malformed("no method announced it").into()),
            (Channel::Open(open), Some(method)) => match method {
                _ if method.has_content() => {
                    open.assembly = Some(Assembly::new(whole));
                    return Ok(None);
                }
                Method::BasicAck { delivery_tag: number, multiple } => {
                    ConnectionEvent::Confirm { channel, number, multiple, is_ack: true }
                }
                Method::BasicNack { delivery_tag: number, multiple, .. } => {
                    ConnectionEvent::Confirm { channel, number, multiple, is_ack: false }
                }
                // It is never answered: RabbitMQ 4.2 would close the connection.
                Method::BasicCancel { consumer_tag, .. } => {
                    ConnectionEvent::Cancelled { channel, consumer_tag: consumer_tag.to_string() }
                }
                Method::ChannelFlow { active } => {
                    open.is_held = !active;
                    self.write_small(channel, &Method::ChannelFlowOk { active });
                    ConnectionEvent::Flow { channel, active }
                }
                _ => self.on_reply(channel, method.id(), answer())?,
            },
        }))
    }

    /// A header that is too large costs the connection, at the next call. Its channel ends first,
    /// with the reason, so that its consumer does not come back for the same message.
    fn blame_channel(&mut self, bytes: &[u8]) -> Option<ConnectionEvent> {
        let (channel, cause) = self.limits().oversized_header(bytes)?;
        let Channel::Open(OpenChannel { assembly: Some(_), .. }) = self.channels.get(&channel)?
        else {
            return None;
        };
        self.channels.remove(&channel);
        Some(ConnectionEvent::ChannelClosed { channel, cause: Some(cause) })
    }

    /// Closing the channel puts the message back in its queue, and discards its frames here.
    fn refuse_if_too_large(&mut self, channel: u16, body_bytes: u64) {
        let limit = self.config.max_message_bytes;
        if body_bytes > limit.into() {
            let message = format!("a message has {body_bytes} bytes; max_message_bytes is {limit}");
            self.abandon_channel(channel, Some(Error::new(ErrorKind::TooLarge, message)));
        }
    }

    fn on_message(&mut self, channel: u16, frames: Bytes) -> Result<ConnectionEvent> {
        let nesting = self.limits().nesting;
        let message = Received::split_from(&mut frames.clone(), nesting);
        let id = message.method().id();
        let delivery_tag = match message.method() {
            Method::BasicDeliver { delivery_tag: tag @ ..=LAST_TAG, .. } => Some(tag),
            Method::BasicReturn { .. } => None,
            _ => return self.on_reply(channel, id, Answer::Message(message.clone())),
        };
        let size = frames.len();
        Ok(match delivery_tag {
            Some(tag) => ConnectionEvent::Deliveries {
                channel,
                batch: Batch::new(frames, tag..tag + 1, size, nesting),
            },
            None => ConnectionEvent::Returned { channel, message },
        })
    }

    fn on_reply(&mut self, channel: u16, id: MethodId, answer: Answer) -> Result<ConnectionEvent> {
        match self.usable(channel)?.asked.take() {
            Some(asked) if asked.is_answered_by(id) => {
                Ok(ConnectionEvent::Reply { channel, reply: Reply(answer) })
            }
            _ => Err(unexpected(id)),
        }
    }
}

fn unexpected(MethodId(class, method): MethodId) -> Error {
    Error::new(ErrorKind::Protocol, format!("the broker sent method {class}.{method} out of turn"))
}
