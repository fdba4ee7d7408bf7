//! Messages on their way to subscribers: RDY, output buffering, timeouts and settlement.

use std::time::Duration;

use tickmq_core::bytes::{BufMut, Bytes, BytesMut};
use tickmq_core::nsq::wire::{Frame, Name};
use tickmq_core::nsq::{ErrorCode, MessageId, ServerError};
use tickmq_core::time::Time;

use super::store::{Channel, Flight, Stored};
use super::{Cluster, Host, Nsqd, Session, Stage, Timer};
use crate::model::Peer;

const MAX_MSG_TIMEOUT: Duration = Duration::from_mins(15);
/// Beyond this a real nsqd would be blocked in a write.
const MAX_UNSENT_BYTES: usize = 128 << 10;
/// How long nsqd's pump may go on believing in an RDY that has just become 0.
const STRAGGLER_TIME: Duration = Duration::from_millis(1);

/// The consuming side of a connection.
#[derive(Debug)]
pub(super) struct Subscriber {
    pub(super) msg_timeout: Duration,
    pub(super) buffer_bytes: usize,
    pub(super) buffer_timeout: Option<Duration>,
    pub(super) sample_rate: u64,
    names: Option<(Name, Name)>,
    rdy: usize,
    in_flight: usize,
    straggler_until: Option<Time>,
    buffer: BytesMut,
}

impl Default for Subscriber {
    fn default() -> Self {
        Self {
            msg_timeout: Duration::from_mins(1),
            buffer_bytes: 16 << 10,
            buffer_timeout: Some(Duration::from_millis(250)),
            sample_rate: 100,
            names: None,
            rdy: 0,
            in_flight: 0,
            straggler_until: None,
            buffer: BytesMut::new(),
        }
    }
}

impl Nsqd {
    fn scan_no_later(&mut self, host: &mut Host, node: usize, due: Option<Time>) {
        let next = tickmq_core::time::earliest(self.next_scan, due);
        if std::mem::replace(&mut self.next_scan, next) != next {
            host.set_timer(node, Timer::Scan(node), next);
        }
    }
}

impl Cluster {
    /// The sum of RDY over the subscribers of this channel.
    pub fn rdy(&self, topic: &str, channel: &str) -> usize {
        let peers = self.channels(topic, channel).flat_map(|channel| &channel.subscribers);
        peers.map(|peer| self.sessions[peer].subscriber.rdy).sum()
    }

    pub(super) fn store(
        &mut self,
        host: &mut Host,
        node: usize,
        name: &Name,
        bodies: impl IntoIterator<Item = Bytes>,
        delay: Duration,
    ) {
        let (nsqd, due) = (&mut self.nodes[node], (!delay.is_zero()).then(|| host.now() + delay));
        nsqd.scan_no_later(host, node, due);
        let topic = nsqd.topics.entry(name.clone()).or_default();
        bodies
            .into_iter()
            .for_each(|body| topic.put(body, host.unix_time().as_nanos() as i64, due));
        for channel in topic.channels.keys().cloned().collect::<Vec<_>>() {
            self.pump(host, node, &(name.clone(), channel));
        }
    }

    pub(super) fn subscribe(&mut self, host: &mut Host, peer: Peer, topic: Name, channel: Name) {
        let session = self.session(peer);
        session.stage = Stage::Subscribed;
        session.subscriber.names = Some((topic.clone(), channel.clone()));
        let node = session.node;
        let channel = self.nodes[node].topics.entry(topic).or_default().channel(&channel);
        channel.subscribers.push_back(peer);
        let due = channel.next_due();
        self.nodes[node].scan_no_later(host, node, due);
    }

    pub(super) fn unsubscribe(&mut self, peer: Peer, session: &Session) {
        let Some((topic_name, name)) = &session.subscriber.names else { return };
        let topics = &mut self.nodes[session.node].topics;
        let Some(topic) = topics.get_mut(topic_name) else { return };
        let Some(channel) = topic.channels.get_mut(name) else { return };
        channel.subscribers.retain(|&subscriber| subscriber != peer);
        if name.is_ephemeral() && channel.subscribers.is_empty() {
            topic.channels.remove(name);
            if topic_name.is_ephemeral() && topic.channels.is_empty() {
                topics.remove(topic_name);
            }
        }
    }

    pub(super) fn set_rdy(&mut self, host: &mut Host, peer: Peer, count: usize) {
        let Session { stage: Stage::Subscribed, subscriber, .. } = self.session(peer) else {
            return;
        };
        if count == 0 && subscriber.in_flight < subscriber.rdy && host.rng().u8(..4) == 0 {
            subscriber.straggler_until = Some(host.now() + STRAGGLER_TIME);
        }
        subscriber.rdy = count;
        if subscriber.in_flight >= count {
            self.flush(host, peer);
        }
        self.pump_channel_of(host, peer);
    }

    pub(super) fn finish(
        &mut self,
        host: &mut Host,
        peer: Peer,
        id: MessageId,
    ) -> Result<(), ServerError> {
        let (channel, message) = self.land(peer, id, ErrorCode::FinFailed, "FIN")?;
        channel.finished.push(message.body);
        self.pump_channel_of(host, peer);
        Ok(())
    }

    pub(super) fn requeue(
        &mut self,
        host: &mut Host,
        peer: Peer,
        id: MessageId,
        delay: Duration,
    ) -> Result<(), ServerError> {
        let (node, due) = (self.session(peer).node, (!delay.is_zero()).then(|| host.now() + delay));
        let (channel, message) = self.land(peer, id, ErrorCode::ReqFailed, "REQ")?;
        channel.put(message, due);
        self.nodes[node].scan_no_later(host, node, due);
        self.pump_channel_of(host, peer);
        Ok(())
    }

    pub(super) fn touch(
        &mut self,
        peer: Peer,
        id: MessageId,
        now: Time,
    ) -> Result<(), ServerError> {
        let (subscriber, channel) = self.holder(peer, id, ErrorCode::TouchFailed, "TOUCH")?;
        channel.in_flight.entry(id).and_modify(|flight| {
            flight.deadline =
                (now + subscriber.msg_timeout).min(flight.delivered + MAX_MSG_TIMEOUT);
        });
        Ok(())
    }

    pub(super) fn flush(&mut self, host: &mut Host, peer: Peer) {
        if let Some(session) = self.sessions.get_mut(&peer) {
            host.send(peer, &session.subscriber.buffer);
            session.subscriber.buffer.clear();
        }
    }

    pub(super) fn scan(&mut self, host: &mut Host, node: usize) {
        self.nodes[node].next_scan = None;
        let mut scanned = Vec::new();
        for (topic_name, topic) in &mut self.nodes[node].topics {
            for (name, channel) in &mut topic.channels {
                for owner in channel.scan(host.now()) {
                    self.sessions.entry(owner).and_modify(|it| it.subscriber.in_flight -= 1);
                }
                scanned.push(((topic_name.clone(), name.clone()), channel.next_due()));
            }
        }
        for (names, due) in scanned {
            self.nodes[node].scan_no_later(host, node, due);
            self.pump(host, node, &names);
        }
    }

    pub(super) fn pump_channel_of(&mut self, host: &mut Host, peer: Peer) {
        if let Some(Session { node, subscriber, .. }) = self.sessions.get(&peer)
            && let Some(names) = subscriber.names.clone()
        {
            self.pump(host, *node, &names);
        }
    }

    /// Hands ready messages to the subscribers that have room, in turn.
    fn pump(&mut self, host: &mut Host, node: usize, names: &(Name, Name)) {
        let Some(channel) = find(&mut self.nodes[node], names) else { return };
        let (now, mut due, mut refusals) = (host.now(), None, 0);
        while refusals < channel.subscribers.len() && !channel.ready.is_empty() {
            let peer = channel.subscribers[0];
            channel.subscribers.rotate_left(1);
            let to =
                &mut self.sessions.get_mut(&peer).expect("subscribers are connected").subscriber;
            let has_room = to.in_flight < to.rdy
                || to.straggler_until.take().is_some_and(|until| now <= until);
            if !has_room || host.unsent_bytes(peer) >= MAX_UNSENT_BYTES {
                refusals += 1;
                continue;
            }
            refusals = 0;
            let mut message = channel.ready.pop_front().expect("the channel is not empty");
            if to.sample_rate < 100 && host.rng().u64(..100) >= to.sample_rate {
                continue;
            }
            message.envelope.attempts = message.envelope.attempts.wrapping_add(1);
            if to.buffer.is_empty() {
                host.set_timer(node, Timer::Flush(peer), to.buffer_timeout.map(|wait| now + wait));
            }
            Frame::Message(message.envelope, &message.body).encode(&mut self.scratch);
            to.buffer.put(&mut self.scratch);
            to.in_flight += 1;
            if to.in_flight >= to.rdy || to.buffer.len() >= to.buffer_bytes {
                host.send(peer, &to.buffer);
                to.buffer.clear();
            }
            let deadline = now + to.msg_timeout;
            due = tickmq_core::time::earliest(due, Some(deadline));
            let flight = Flight { message, owner: peer, delivered: now, deadline };
            channel.in_flight.insert(flight.message.envelope.id, flight);
        }
        self.nodes[node].scan_no_later(host, node, due);
    }

    /// Takes a message out of flight.
    fn land(
        &mut self,
        peer: Peer,
        id: MessageId,
        code: ErrorCode,
        verb: &str,
    ) -> Result<(&mut Channel, Stored), ServerError> {
        let (subscriber, channel) = self.holder(peer, id, code, verb)?;
        subscriber.in_flight -= 1;
        let flight = channel.in_flight.remove(&id).expect("the holder was found by it");
        Ok((channel, flight.message))
    }

    /// The subscriber and its channel, if the message is in flight on this connection.
    fn holder(
        &mut self,
        peer: Peer,
        id: MessageId,
        code: ErrorCode,
        verb: &str,
    ) -> Result<(&mut Subscriber, &mut Channel), ServerError> {
        let Session { node, subscriber, .. } =
            self.sessions.get_mut(&peer).expect("it is connected");
        let channel =
            subscriber.names.as_ref().and_then(|names| find(&mut self.nodes[*node], names));
        let why = match channel.map(|it| (it.in_flight.get(&id).map(|flight| flight.owner), it)) {
            Some((Some(owner), channel)) if owner == peer => return Ok((subscriber, channel)),
            Some((Some(_), _)) => "client does not own message",
            _ => "ID not in flight",
        };
        Err(ServerError::new(code, format!("{verb} {id} failed {why}")))
    }
}

fn find<'a>(nsqd: &'a mut Nsqd, (topic, channel): &(Name, Name)) -> Option<&'a mut Channel> {
    nsqd.topics.get_mut(topic)?.channels.get_mut(channel)
}
