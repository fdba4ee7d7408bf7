//! One client connection: its state, its heartbeats, and which code serves each of its frames.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Duration;

use tickmq_core::buffer::WriteQueue;
use tickmq_core::bytes::BufMut;
use tickmq_core::stream::wire::{ClientFrame, Code, Reply, Request, Response, ServerFrame};

use super::handshake::{Login, STEP_TIME, Step};
use super::publishing::Publisher;
use super::settings::{FILTERING_SINCE, RESOLVE_OFFSET_SINCE, SINGLE_ACTIVE_SINCE};
use super::subscriptions::Subscription;
use super::{Cluster, Due, Host, StreamId, Timer};
use crate::model::{Breach, Peer};

/// The server checks twice an interval, and drops a client between two and three intervals.
const MAX_SILENT_CHECKS: u8 = 5;

/// What a request comes to: its reply, or the code that refuses it.
pub(super) type Answer = Result<Reply, Code>;

pub(super) struct Connection {
    pub(super) peer: Peer,
    pub(super) node: usize,
    pub(super) phase: Phase,
    pub(super) login: Option<Login>,
    pub(super) frame_max: usize,
    pub(super) heartbeat: Duration,
    pub(super) silent_checks: u8,
    pub(super) reads_deliver_v2: bool,
    pub(super) publishers: BTreeMap<u8, Publisher>,
    pub(super) subscriptions: BTreeMap<u8, Subscription>,
    /// The streams on which it has used an offset command, which also earns a MetadataUpdate.
    pub(super) tracked_streams: BTreeSet<StreamId>,
    /// Each unanswered ConsumerUpdate, with its subscription and whether it activates.
    pub(super) owed_answers: BTreeMap<u32, (u8, bool)>,
    pub(super) next_correlation: u32,
    pub(super) unconfirmed: usize,
    pub(super) is_blocked: bool,
    has_written: bool,
    scratch: WriteQueue,
}

pub(super) enum Phase {
    Awaiting(Step),
    /// The answer to a wrong password or virtual host is being held back.
    Refusing(ServerFrame),
    Open,
    /// The server has sent Close, and ignores all but the answer.
    Closing,
}

impl Connection {
    pub(super) fn new(peer: Peer, node: usize) -> Self {
        Self {
            peer,
            node,
            phase: Phase::Awaiting(Step::PeerProperties),
            login: None,
            frame_max: super::handshake::INITIAL_FRAME_MAX,
            heartbeat: Duration::ZERO,
            silent_checks: 0,
            reads_deliver_v2: false,
            publishers: BTreeMap::new(),
            subscriptions: BTreeMap::new(),
            tracked_streams: BTreeSet::new(),
            owed_answers: BTreeMap::new(),
            next_correlation: 0,
            unconfirmed: 0,
            is_blocked: false,
            has_written: false,
            scratch: WriteQueue::default(),
        }
    }

    pub(super) fn send(&mut self, host: &mut Host, frame: &ServerFrame) {
        if !matches!(self.phase, Phase::Closing) {
            frame.encode(&mut self.scratch).expect("the model's fields came off the wire");
            host.out(self.peer).put(&mut self.scratch);
            self.has_written = true;
        }
    }

    /// Asks the client to close.
    pub(super) fn dismiss(&mut self, host: &mut Host, code: Code, reason: &str) {
        self.send(host, &ServerFrame::Close { correlation: 1, code, reason: reason.to_owned() });
        self.phase = Phase::Closing;
        self.set_timer(host, Due::Eviction(self.peer), Some(STEP_TIME));
    }

    pub(super) fn set_timer(&self, host: &mut Host, due: Due, delay: Option<Duration>) {
        host.set_timer(self.node, Timer(due), delay.map(|delay| host.now() + delay));
    }

    pub(super) fn schedule_heartbeat(&self, host: &mut Host) {
        let delay = Some(self.heartbeat / 2).filter(|delay| !delay.is_zero());
        self.set_timer(host, Due::Heartbeat(self.peer), delay);
    }
}

pub(super) fn response(correlation: u32, request: &Request, answer: Answer) -> ServerFrame {
    let response = match answer {
        Ok(reply) => Response { code: Code::OK, reply },
        Err(code) => request.bare_response(code),
    };
    ServerFrame::Response { correlation, response }
}

impl Cluster {
    pub(super) fn take_frame(
        &mut self,
        host: &mut Host,
        peer: Peer,
        frame: ClientFrame,
        is_followed: bool,
    ) -> Result<(), Breach> {
        match (&self.connection(peer).phase, frame) {
            (&Phase::Awaiting(step), frame) => {
                self.shake_hands(host, peer, step, frame, is_followed)?
            }
            (Phase::Closing, ClientFrame::CloseReply { .. }) => host.close(peer),
            (Phase::Closing | Phase::Refusing(_), _) | (Phase::Open, ClientFrame::Heartbeat) => {}
            (Phase::Open, ClientFrame::Request { correlation, request }) => {
                self.take_request(host, peer, correlation, &request)?;
            }
            (Phase::Open, ClientFrame::Publish(publish)) => self.publish(host, peer, publish)?,
            (Phase::Open, ClientFrame::Credit { subscription, credit }) => {
                self.add_credit(host, peer, subscription, credit)?;
            }
            (Phase::Open, ClientFrame::StoreOffset { reference, stream, offset }) => {
                self.take_offset(host, peer, reference, &stream, offset)?;
            }
            (Phase::Open, ClientFrame::ConsumerUpdateReply { correlation, offset, .. }) => {
                self.take_update_answer(host, peer, correlation, offset)?;
            }
            (Phase::Open, frame @ (ClientFrame::Tune(_) | ClientFrame::CloseReply { .. })) => {
                return Err(Breach::new(format_args!("{frame:?} answers nothing")));
            }
        }
        Ok(())
    }

    fn take_request(
        &mut self,
        host: &mut Host,
        peer: Peer,
        correlation: u32,
        request: &Request,
    ) -> Result<(), Breach> {
        self.require_version(request)?;
        let node = self.connection(peer).node;
        let answer = match request {
            Request::DeclarePublisher { publisher, reference, stream } => {
                self.declare_publisher(peer, *publisher, reference, stream)?
            }
            Request::DeletePublisher { publisher } => self.delete_publisher(peer, *publisher),
            Request::QueryPublisherSequence { reference, stream } => {
                match self.query_sequence(reference, stream) {
                    // The real connection process crashes here.
                    Err(Code::STREAM_NOT_AVAILABLE) => {
                        host.close(peer);
                        return Ok(());
                    }
                    answer => answer,
                }
            }
            Request::Subscribe { subscription, stream, offset, credit, properties } => {
                self.subscribe(peer, *subscription, stream, *offset, *credit, properties)?
            }
            Request::Unsubscribe { subscription } => self.unsubscribe(host, peer, *subscription),
            Request::QueryOffset { reference, stream } => {
                self.query_offset(peer, reference, stream)
            }
            Request::Create { stream, arguments } => self.create(host, node, stream, arguments)?,
            Request::Delete { stream } => self.delete(host, stream),
            Request::Metadata { streams } => Ok(self.metadata(host, streams)),
            Request::StreamStats { stream } => self.stats(stream),
            Request::ResolveOffsetSpec { stream, offset, .. } => self.resolve(stream, *offset),
            Request::CreateSuperStream { name, partitions, binding_keys, arguments } => {
                self.create_super(host, name, partitions, binding_keys, arguments)?
            }
            Request::DeleteSuperStream { name } => self.delete_super(host, name),
            Request::Partitions { super_stream } => {
                self.partitions(super_stream, None).map(|streams| Reply::Partitions { streams })
            }
            Request::Route { routing_key, super_stream } => {
                let routed = self.partitions(super_stream, Some(routing_key));
                routed.map(|streams| Reply::Route { streams })
            }
            Request::ExchangeCommandVersions { versions } => {
                self.exchange_versions(peer, versions)?
            }
            Request::SaslAuthenticate { mechanism, data } => {
                self.update_secret(host, peer, mechanism, data)
            }
            Request::Close { .. } => Ok(Reply::Close {}),
            Request::PeerProperties { .. } | Request::SaslHandshake {} | Request::Open { .. } => {
                return Err(Breach::new(format_args!("{request:?} came after the handshake")));
            }
        };
        let is_ok = answer.is_ok();
        self.connection(peer).send(host, &response(correlation, request, answer));
        match request {
            Request::Subscribe { subscription, .. } if is_ok => {
                self.start_subscription(host, peer, *subscription);
            }
            Request::SaslAuthenticate { .. } if !is_ok && !self.has_disk_alarm => host.close(peer),
            Request::Close { .. } => host.close(peer),
            _ => {}
        }
        Ok(())
    }

    fn require_version(&self, request: &Request) -> Result<(), Breach> {
        let since = match request {
            Request::ExchangeCommandVersions { .. }
            | Request::StreamStats { .. }
            | Request::Partitions { .. }
            | Request::Route { .. } => SINGLE_ACTIVE_SINCE,
            Request::CreateSuperStream { .. }
            | Request::DeleteSuperStream { .. }
            | Request::SaslAuthenticate { .. } => FILTERING_SINCE,
            Request::ResolveOffsetSpec { .. } => RESOLVE_OFFSET_SINCE,
            _ => return Ok(()),
        };
        let is_there = self.settings.version >= since;
        Breach::unless(is_there, format_args!("this version lacks {request:?}"))
    }

    pub(super) fn check_heartbeat(&mut self, host: &mut Host, peer: Peer) {
        let Some(connection) = self.connections.get_mut(&peer) else { return };
        connection.silent_checks += 1;
        if connection.is_blocked {
            connection.silent_checks = 0;
        } else if connection.silent_checks > MAX_SILENT_CHECKS {
            host.note(format_args!("#{} missed its heartbeats", peer.0));
            return host.close(peer);
        }
        if !mem::take(&mut connection.has_written) {
            connection.send(host, &ServerFrame::Heartbeat);
        }
        connection.schedule_heartbeat(host);
    }
}
