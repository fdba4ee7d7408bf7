//! Connections and channels: the handshake, framing, heartbeats and closing.

use std::collections::BTreeMap;
use std::time::Duration;

use tickmq_core::amqp::wire::{Frame, FrameKind, HEARTBEAT, Method, MethodId, PROTOCOL_HEADER};
use tickmq_core::amqp::{BrokerError, Table};
use tickmq_core::bytes::BytesMut;
use tickmq_core::heartbeat::Heartbeat;
use tickmq_core::time::Time;

use super::consume::Held;
use super::publish::{Confirms, Incoming, Staged};
use super::waiting::Waiting;
use super::{At, Cluster, Host, Refusal, Timer, send};
use crate::model::{Breach, Peer};

const CHANNEL_MAX: u16 = 2047;
const MIN_FRAME_BYTES: u32 = 8192;

#[derive(Debug)]
pub(super) struct Session {
    pub(super) node: usize,
    pub(super) frame_max: u32,
    pub(super) channels: BTreeMap<u16, Channel>,
    stage: Stage,
    channel_max: u16,
    heartbeat: Heartbeat,
    is_blocked: bool,
}

/// What the broker waits for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    Header,
    StartOk,
    TuneOk,
    Open,
    Work,
    CloseOk,
    Nothing,
}

#[derive(Debug, Default)]
pub(super) struct Channel {
    /// The broker has closed it, and waits for the answer.
    pub(super) is_closing: bool,
    pub(super) prefetch: u16,
    pub(super) last_tag: u64,
    pub(super) unsettled: BTreeMap<u64, Held>,
    pub(super) incoming: Option<Incoming>,
    pub(super) confirms: Option<Confirms>,
    /// In a transaction, what the next commit does.
    pub(super) staged: Option<Vec<Staged>>,
    /// The address of its direct reply-to consumer, and that consumer's tag.
    pub(super) reply_to: Option<(String, String)>,
    pub(super) waiting: Option<Waiting>,
}

impl Session {
    pub(super) fn new(node: usize, now: Time) -> Self {
        Self {
            node,
            frame_max: MIN_FRAME_BYTES,
            channels: BTreeMap::new(),
            stage: Stage::Header,
            channel_max: CHANNEL_MAX,
            heartbeat: Heartbeat::new(Duration::ZERO, now),
            is_blocked: false,
        }
    }

    pub(super) fn unblock(&mut self, host: &mut Host, peer: Peer) {
        if self.is_blocked {
            self.set_blocked(host, peer, false);
            send(host, At { peer, channel: 0 }, &Method::ConnectionUnblocked);
        }
    }

    fn set_blocked(&mut self, host: &mut Host, peer: Peer, is_blocked: bool) {
        self.is_blocked = is_blocked;
        self.heartbeat.set_listening(host.now(), !is_blocked);
        host.set_paused(peer, is_blocked);
    }
}

impl Cluster {
    pub(super) fn session(&mut self, peer: Peer) -> &mut Session {
        self.sessions.get_mut(&peer).expect("only a connection that is open is served")
    }

    pub(super) fn channel(&mut self, at: At) -> &mut Channel {
        self.session(at.peer).channels.get_mut(&at.channel).expect("the channel is open")
    }

    pub(super) fn take_frames(
        &mut self,
        host: &mut Host,
        peer: Peer,
        bytes: &mut BytesMut,
    ) -> Result<(), Breach> {
        self.session(peer).heartbeat.note_read(host.now());
        loop {
            let has_alarm = self.has_alarm;
            let session = self.session(peer);
            match session.stage {
                Stage::Header if bytes.len() < PROTOCOL_HEADER.len() => return Ok(()),
                Stage::Header => self.greet(host, peer, &bytes.split_to(PROTOCOL_HEADER.len())),
                Stage::Nothing => return Ok(()),
                stage => {
                    let Some(frame) = Frame::peek(bytes, |_| session.frame_max as usize)? else {
                        return Ok(());
                    };
                    if has_alarm && frame.kind == FrameKind::Header && stage == Stage::Work {
                        session.set_blocked(host, peer, true);
                        let blocked = Method::ConnectionBlocked { reason: "low on disk".into() };
                        send(host, At { peer, channel: 0 }, &blocked);
                        return Ok(());
                    }
                    let size = frame.size();
                    self.take_frame(host, peer, frame)?;
                    let _ = bytes.split_to(size);
                }
            }
        }
    }

    fn greet(&mut self, host: &mut Host, peer: Peer, header: &[u8]) {
        if header != PROTOCOL_HEADER {
            host.send(peer, PROTOCOL_HEADER);
            return self.hang_up(host, peer);
        }
        let start = Method::ConnectionStart {
            version_major: 0,
            version_minor: 9,
            server_properties: Table::new().with("product", "tickmq-sim"),
            mechanisms: b"AMQPLAIN PLAIN",
            locales: b"en_US",
        };
        send(host, At { peer, channel: 0 }, &start);
        self.session(peer).stage = Stage::StartOk;
    }

    pub(super) fn take_frame(
        &mut self,
        host: &mut Host,
        peer: Peer,
        frame: Frame<'_>,
    ) -> Result<(), Breach> {
        let at = At { peer, channel: frame.channel };
        let method = (frame.kind == FrameKind::Method).then(|| Method::decode(frame.payload));
        let method = method.transpose()?;
        let id = method.as_ref().map_or(MethodId(60, 40), Method::id);
        let outcome = match (frame.kind, method, self.session(peer).stage) {
            (FrameKind::Heartbeat, ..) => Ok(()),
            (_, Some(method), _) if at.channel == 0 => self.on_connection_method(host, at, method),
            (_, _, Stage::CloseOk) => Ok(()),
            (_, method, Stage::Work) => self.on_channel_frame(host, at, frame, method),
            _ => Err(Breach::new(format!("{frame:?} during the handshake")).into()),
        };
        match outcome {
            Ok(()) => {}
            Err(Refusal::Channel(code, text)) => self.close_channel(host, at, code, &text, id),
            Err(Refusal::Connection(code, text)) => self.close_session(host, peer, code, &text, id),
            Err(Refusal::Wait(queue)) => self.start_waiting(host, at, frame, id, queue),
            Err(Refusal::Breach(breach)) => return Err(breach),
        }
        Ok(())
    }

    fn on_connection_method(
        &mut self,
        host: &mut Host,
        at: At,
        method: Method<'_>,
    ) -> Result<(), Refusal> {
        let (frame_max, login) = (self.frame_max, [b"\0guest\0", &self.password[..]].concat());
        let session = self.session(at.peer);
        match (method, session.stage) {
            (Method::ConnectionClose { .. }, _) => {
                send(host, at, &Method::ConnectionCloseOk);
                self.hang_up(host, at.peer);
            }
            (Method::ConnectionCloseOk, Stage::CloseOk) => self.hang_up(host, at.peer),
            (_, Stage::CloseOk) => {}
            (Method::ConnectionStartOk { mechanism, response, .. }, Stage::StartOk) => {
                if mechanism != "PLAIN" || response.0 != login {
                    let text = "ACCESS_REFUSED - Login was refused using authentication mechanism";
                    return Err(Refusal::Connection(
                        BrokerError::ACCESS_REFUSED,
                        format!("{text} {mechanism}"),
                    ));
                }
                send(
                    host,
                    at,
                    &Method::ConnectionTune { channel_max: CHANNEL_MAX, frame_max, heartbeat: 60 },
                );
                session.stage = Stage::TuneOk;
            }
            (
                Method::ConnectionTuneOk { channel_max, frame_max: agreed, heartbeat },
                Stage::TuneOk,
            ) => {
                Breach::unless(
                    (1..=CHANNEL_MAX).contains(&channel_max),
                    "channel_max is not within the offer",
                )?;
                Breach::unless(agreed >= MIN_FRAME_BYTES, "frame_max is below the minimum")?;
                (session.stage, session.channel_max, session.frame_max) =
                    (Stage::Open, channel_max, agreed);
                session.heartbeat =
                    Heartbeat::new(Duration::from_secs(heartbeat.into()), host.now());
                self.beat(host, at.peer);
            }
            (Method::ConnectionOpen { virtual_host }, Stage::Open) => {
                if virtual_host != "/" || self.opens_to_refuse > 0 {
                    self.opens_to_refuse = self.opens_to_refuse.saturating_sub(1);
                    let text = format!("NOT_ALLOWED - vhost {virtual_host} not found");
                    return Err(Refusal::Connection(BrokerError::NOT_ALLOWED, text));
                }
                send(host, at, &Method::ConnectionOpenOk);
                self.session(at.peer).stage = Stage::Work;
            }
            (Method::ConnectionUpdateSecret { new_secret, .. }, Stage::Work) => {
                if new_secret.0 != self.password {
                    let text = "NOT_ALLOWED - New secret was refused by one of the backends";
                    return Err(Refusal::Connection(BrokerError::NOT_ALLOWED, text.to_owned()));
                }
                send(host, at, &Method::ConnectionUpdateSecretOk);
            }
            (method, stage) => Err(Breach::new(format!("{method:?} where {stage:?} was due")))?,
        }
        Ok(())
    }

    fn on_channel_frame(
        &mut self,
        host: &mut Host,
        at: At,
        frame: Frame<'_>,
        method: Option<Method<'_>>,
    ) -> Result<(), Refusal> {
        let session = self.session(at.peer);
        let Some(channel) = session.channels.get_mut(&at.channel) else {
            Breach::unless(
                method == Some(Method::ChannelOpen),
                format_args!("{frame:?}, which is not open"),
            )?;
            let has_room = at.channel > 0 && session.channels.len() < session.channel_max.into();
            Breach::unless(has_room, "one channel more than agreed")?;
            session.channels.insert(at.channel, Channel::default());
            send(host, at, &Method::ChannelOpenOk);
            return Ok(());
        };
        if let Some(waiting) = &mut channel.waiting {
            waiting.hold(frame);
            return Ok(());
        }
        let reply = match method {
            Some(Method::ChannelOpen) => Err(Breach::new("a second channel.open"))?,
            Some(Method::ChannelClose { .. }) if channel.is_closing => Some(Method::ChannelCloseOk),
            Some(Method::ChannelCloseOk) if channel.is_closing => {
                session.channels.remove(&at.channel);
                None
            }
            _ if channel.is_closing => None,
            None => return self.on_content(host, at, frame),
            Some(_) if channel.incoming.is_some() => Err(Breach::new("a method inside a message"))?,
            Some(Method::ChannelClose { .. }) => {
                self.release_channel(host, at);
                self.session(at.peer).channels.remove(&at.channel);
                Some(Method::ChannelCloseOk)
            }
            Some(method) => {
                let reply = match method.id() {
                    MethodId(40 | 50, _) => Some(self.on_topology_method(host, at, &method)?),
                    MethodId(60, 40) | MethodId(85 | 90, _) => {
                        self.on_publishing_method(host, at, &method)?
                    }
                    _ => self.on_consuming_method(host, at, &method)?,
                };
                reply.filter(|_| method.expects_reply())
            }
        };
        reply.iter().for_each(|reply| send(host, at, reply));
        Ok(())
    }

    pub(super) fn beat(&mut self, host: &mut Host, peer: Peer) {
        let Some(session) = self.sessions.get_mut(&peer) else { return };
        match session.heartbeat.check(host.now()) {
            Ok(true) => host.send(peer, HEARTBEAT),
            Ok(false) => {}
            Err(_) => return self.hang_up(host, peer),
        }
        host.set_timer(session.node, Timer::Heartbeat(peer), session.heartbeat.deadline());
    }

    /// Closes a channel as RabbitMQ does after a consumer timeout, which is more than once.
    pub(super) fn time_consumer_out(&mut self, host: &mut Host, at: At) {
        let text = "PRECONDITION_FAILED - delivery acknowledgement on the channel timed out";
        for _ in 0..2 {
            self.close_channel(host, at, BrokerError::PRECONDITION_FAILED, text, MethodId(0, 0));
        }
    }

    pub(super) fn close_channel(
        &mut self,
        host: &mut Host,
        at: At,
        code: u16,
        text: &str,
        id: MethodId,
    ) {
        self.release_channel(host, at);
        *self.channel(at) = Channel { is_closing: true, ..Channel::default() };
        send(
            host,
            at,
            &Method::ChannelClose { code, text: shorten(text).into(), class: id.0, method: id.1 },
        );
    }

    pub(super) fn close_session(
        &mut self,
        host: &mut Host,
        peer: Peer,
        code: u16,
        text: &str,
        id: MethodId,
    ) {
        if matches!(self.session(peer).stage, Stage::Header | Stage::CloseOk | Stage::Nothing) {
            return;
        }
        self.release_session(host, peer);
        let close =
            Method::ConnectionClose { code, text: shorten(text).into(), class: id.0, method: id.1 };
        send(host, At { peer, channel: 0 }, &close);
        let session = self.session(peer);
        session.set_blocked(host, peer, false);
        session.stage = Stage::CloseOk;
    }

    fn hang_up(&mut self, host: &mut Host, peer: Peer) {
        self.release_session(host, peer);
        self.session(peer).stage = Stage::Nothing;
        host.close(peer);
    }

    pub(super) fn release_session(&mut self, host: &mut Host, peer: Peer) {
        while let Some((&channel, _)) =
            self.sessions.get(&peer).and_then(|it| it.channels.first_key_value())
        {
            self.release_channel(host, At { peer, channel });
            self.session(peer).channels.remove(&channel);
        }
        let owned = self.queues.iter().filter(|(_, queue)| queue.owner == Some(peer));
        for name in owned.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.delete_queue(host, &name);
        }
    }
}

fn shorten(text: &str) -> &[u8] {
    &text.as_bytes()[..text.len().min(255)]
}
