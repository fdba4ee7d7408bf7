//! The client's connections: dialling, reading, writing, loss and back-off.

use std::time::Duration;

use bytes::BytesMut;

use super::channel::{Lane, Owner};
use super::overfull::Congestion;
use super::{Answer, ClientMachine, Life, Timer};
use crate::amqp::{BrokerError, Config, Connection, ConnectionEvent};
use crate::buffer::WriteQueue;
use crate::machine::{Action, ConnId, Layer, Machine};
use crate::time::Time;
use crate::{Endpoint, Error, ErrorKind, State, Subject};

/// How long the answer to a broker's close may wait for the socket.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(1);

/// What a connection is for. Only the first is opened before it is needed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Side {
    /// Declarations and consumers, which must share the connection that owns exclusive queues.
    Main,
    /// Everything that publishes, since under an alarm the broker stops reading such a connection.
    Publishing,
    /// Work that RabbitMQ may refuse by closing the whole connection.
    Aside,
    /// Consumers without acknowledgements, which only an unread socket holds back.
    NoAck,
}

impl Side {
    pub(super) const ALL: [Self; 4] = [Self::Main, Self::Publishing, Self::Aside, Self::NoAck];

    /// Whether its loss is the client's, and not just that of the channels on it.
    fn is_central(self) -> bool {
        matches!(self, Self::Main | Self::Publishing)
    }

    /// This side, unless an error about `name` would be too long for the broker to encode.
    pub(super) fn unless_risky(self, name: &str) -> Self {
        if name.len() > 64 && !name.is_ascii() { Self::Aside } else { self }
    }
}

#[derive(Debug, Default)]
pub(super) struct Link {
    phase: Phase,
    /// Which of the endpoints is tried.
    endpoint: usize,
    failures: u32,
    refusals: u32,
    has_opened: bool,
    /// Why it takes no messages: it is down, or blocked.
    pub(super) trouble: Option<Error>,
    pub(super) congestion: Congestion,
    is_paused: bool,
    pub(super) received_bytes: u64,
    /// Producers and consumers that have something for the next write.
    due: Vec<Owner>,
}

#[derive(Debug, Default)]
enum Phase {
    #[default]
    Unused,
    Waiting,
    Dialing(ConnId, Box<Connection>),
    Connected(ConnId, Box<Connection>),
}

impl Link {
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        matches!(&self.phase, Phase::Connected(_, connection) if connection.is_open())
    }

    pub(super) fn is_used(&self) -> bool {
        !matches!(self.phase, Phase::Unused)
    }

    /// Whether a reply may be held up for as long as the broker or a consumer likes.
    pub(super) fn is_held_up(&self) -> bool {
        self.is_paused || self.trouble.is_some()
    }

    pub(super) fn connection(&mut self) -> Option<&mut Connection> {
        if let Phase::Connected(_, connection) = &mut self.phase { Some(connection) } else { None }
    }

    fn conn(&self) -> Option<ConnId> {
        let (Phase::Dialing(conn, _) | Phase::Connected(conn, _)) = self.phase else { return None };
        Some(conn)
    }
}

impl ClientMachine {
    #[inline]
    pub(super) fn link(&mut self, side: Side) -> &mut Link {
        &mut self.links[side as usize]
    }

    pub(super) fn endpoint(&self, side: Side) -> Endpoint {
        self.config.endpoints[self.links[side as usize].endpoint].clone()
    }

    fn side_of(&self, conn: ConnId) -> Option<Side> {
        Side::ALL.into_iter().find(|&side| self.links[side as usize].conn() == Some(conn))
    }

    pub(super) fn dial(&mut self, now: Time, side: Side) {
        if !self.link(side).is_used() {
            self.link(side).endpoint = self.link(Side::Main).endpoint;
        }
        let mut config = self.config.clone();
        let suffix = ["", " (publishing)", " (aside)", " (no-ack)"][side as usize];
        config.connection_name = config.connection_name.map(|name| name + suffix);
        match Connection::new(&config, now) {
            Ok(connection) => {
                self.timers.set(Timer::Link(side), connection.deadline());
                let conn = self.output.connect(self.endpoint(side));
                self.link(side).phase = Phase::Dialing(conn, Box::new(connection));
            }
            Err(error) => self.finish(now, Some(error)),
        }
    }

    pub(super) fn on_connected(&mut self, conn: ConnId) {
        let Some(side) = self.side_of(conn) else { return };
        let link = self.link(side);
        link.phase = match std::mem::take(&mut link.phase) {
            Phase::Dialing(conn, connection) => Phase::Connected(conn, connection),
            other => other,
        };
        if let Some(tls) = self.config.tls.clone() {
            self.output.act(Action::Upgrade(conn, Layer::Tls(tls, self.endpoint(side))));
        }
        self.output.transmit(conn);
    }

    pub(super) fn on_closed(&mut self, now: Time, conn: ConnId, cause: Error) {
        self.farewells.remove(&conn);
        let Some(side) = self.side_of(conn) else { return };
        let cause = match self.link(side).connection() {
            Some(connection) => connection.explain(cause),
            None => cause,
        };
        self.link(side).phase = Phase::Waiting;
        self.recover_link(now, side, cause);
    }

    pub(super) fn on_link_timer(&mut self, now: Time, side: Side) {
        match &mut self.link(side).phase {
            Phase::Unused => {}
            Phase::Waiting => self.dial(now, side),
            Phase::Dialing(..) => {
                let message = format!("cannot connect within {:?}", self.config.connect_timeout);
                self.lose_link(now, side, Error::new(ErrorKind::Timeout, message));
            }
            Phase::Connected(_, connection) => match connection.tick(now) {
                Ok(()) => self.watch_link(side),
                Err(error) => {
                    let error = connection.explain(error);
                    self.lose_link(now, side, error);
                }
            },
        }
    }

    fn watch_link(&mut self, side: Side) {
        let deadline = self.link(side).connection().and_then(|connection| connection.deadline());
        self.timers.set(Timer::Link(side), deadline);
        self.flush(side);
    }

    /// Asks for a write if the connection has bytes.
    pub(super) fn flush(&mut self, side: Side) {
        if let Phase::Connected(conn, connection) = &self.links[side as usize].phase
            && connection.wants_transmit()
        {
            self.output.transmit(*conn);
        }
    }

    /// Has the next write take what `owner` holds. The owner sees to it that it is listed once.
    pub(super) fn list_as_due(&mut self, side: Side, owner: Owner) {
        let link = &mut self.links[side as usize];
        link.due.push(owner);
        if let Phase::Connected(conn, _) = link.phase {
            self.output.transmit(conn);
        }
    }

    pub(super) fn transmit_link(&mut self, now: Time, conn: ConnId, out: &mut WriteQueue) {
        if let Some(last_bytes) = self.farewells.get_mut(&conn) {
            out.append(last_bytes);
            return self.end_farewell(conn);
        }
        let Some(side) = self.side_of(conn) else { return };
        let mut due = std::mem::take(&mut self.link(side).due);
        for owner in due.drain(..) {
            match owner {
                Owner::Producer(producer) => self.write_messages(now, producer, out),
                Owner::Consumer(consumer) => self.write_acks(consumer),
                Owner::Control | Owner::Retired => {}
            }
        }
        due.append(&mut self.link(side).due);
        self.link(side).due = due;
        if let Some(connection) = self.link(side).connection() {
            connection.transmit(now, out);
        }
        if self.link(side).is_paused {
            self.pace_reads(now, side);
        }
    }

    pub(super) fn receive_frames(&mut self, now: Time, conn: ConnId, bytes: &mut BytesMut) {
        while let Some(side) = self.side_of(conn)
            && let Some(connection) = self.link(side).connection()
        {
            let held = bytes.len();
            let received = connection.receive(now, bytes);
            self.link(side).received_bytes += (held - bytes.len()) as u64;
            match received {
                Ok(Some(event)) => self.on_connection_event(now, side, event),
                Ok(None) => return self.flush(side),
                Err(error) => self.lose_link(now, side, error),
            }
        }
        bytes.clear();
    }

    fn on_connection_event(&mut self, now: Time, side: Side, event: ConnectionEvent) {
        let lane = |number| Lane { side, number };
        match event {
            ConnectionEvent::Opened => self.on_opened(now, side),
            ConnectionEvent::Closed => self.drop_link(side),
            ConnectionEvent::Blocked(reason) => {
                let message = format!("the broker takes no messages: {reason}");
                self.link(side).trouble = Some(Error::new(ErrorKind::Unavailable, message));
                self.announce_with_producers(side, State::Blocked(reason));
            }
            ConnectionEvent::Unblocked => {
                self.link(side).trouble = None;
                self.announce_with_producers(side, State::Connected(self.endpoint(side)));
            }
            ConnectionEvent::Reply { channel, reply } => self.on_reply(now, lane(channel), reply),
            ConnectionEvent::ChannelClosed { channel, cause } => {
                self.on_channel_closed(now, lane(channel), cause);
            }
            ConnectionEvent::Deliveries { channel, batch } => match self.owner(lane(channel)) {
                Owner::Consumer(consumer) => self.on_deliveries(now, consumer, batch),
                Owner::Producer(producer) => self.on_replies(now, producer, batch),
                Owner::Control | Owner::Retired => {}
            },
            ConnectionEvent::Returned { channel, message } => match self.owner(lane(channel)) {
                Owner::Producer(producer) => self.on_returned(producer, message),
                Owner::Consumer(consumer) => self.on_returned_in_commit(consumer, &message),
                Owner::Control | Owner::Retired => {}
            },
            ConnectionEvent::Confirm { channel, number, multiple, is_ack } => {
                if let Owner::Producer(producer) = self.owner(lane(channel)) {
                    self.on_confirm(now, producer, number, multiple, is_ack);
                }
            }
            ConnectionEvent::Flow { channel, .. } => {
                if let Owner::Producer(producer) = self.owner(lane(channel)) {
                    self.continue_producer(now, producer);
                }
            }
            ConnectionEvent::Cancelled { channel, .. } => {
                let message = "the broker cancelled the consumer: its queue was deleted or lost";
                self.restart_channel(
                    now,
                    lane(channel),
                    Error::new(ErrorKind::Unavailable, message),
                );
            }
        }
    }

    fn on_opened(&mut self, now: Time, side: Side) {
        let link = self.link(side);
        let is_news = std::mem::replace(&mut link.has_opened, true) || side == Side::Main;
        (link.failures, link.refusals, link.trouble) = (0, 0, None);
        self.watch_link(side);
        if is_news && side.is_central() {
            self.announce(Subject::Connection, State::Connected(self.endpoint(side)));
        }
        if side == Side::Main {
            self.answer(self.connecting, Ok(Answer::Done));
            self.begin_restoring(now);
        }
        self.advance_all(now, side);
    }

    pub(super) fn pause_reads(&mut self, now: Time, side: Side, must_pause: bool) {
        let link = &mut self.links[side as usize];
        if let Phase::Connected(conn, connection) = &mut link.phase
            && std::mem::replace(&mut link.is_paused, must_pause) != must_pause
        {
            connection.set_listening(now, !must_pause);
            self.output.set_listening(*conn, !must_pause);
            self.watch_link(side);
        }
    }

    /// Gives a connection up, and goes on as if the network had.
    pub(super) fn lose_link(&mut self, now: Time, side: Side, cause: Error) {
        match std::mem::replace(&mut self.link(side).phase, Phase::Waiting) {
            Phase::Connected(conn, mut connection) if cause.detail::<BrokerError>().is_some() => {
                connection.transmit(now, self.farewells.entry(conn).or_default());
                self.timers.set(Timer::Farewell(conn), now + FAREWELL_TIMEOUT);
                self.output.transmit(conn);
            }
            Phase::Connected(conn, _) | Phase::Dialing(conn, _) => {
                self.output.act(Action::Close(conn));
            }
            Phase::Unused | Phase::Waiting => {}
        }
        self.recover_link(now, side, cause);
    }

    pub(super) fn end_farewell(&mut self, conn: ConnId) {
        self.timers.set(Timer::Farewell(conn), None);
        if self.farewells.remove(&conn).is_some() {
            self.output.act(Action::Close(conn));
        }
    }

    fn recover_link(&mut self, now: Time, side: Side, cause: Error) {
        let cause = cause.at(&self.endpoint(side));
        let Config { recovery, max_refusals, .. } = self.config;
        let endpoints = self.config.endpoints.len();
        let link = self.link(side);
        let was_open = link.has_opened && link.failures == 0;
        link.failures += 1;
        link.refusals += u32::from(!was_open && !cause.is_retryable());
        link.endpoint = (link.endpoint + 1) % endpoints;
        (link.trouble, link.is_paused) = (Some(cause.clone()), false);
        // Every endpoint is tried before the client waits, or gives a first connection up.
        let (rounds, is_mid_round) =
            (link.failures / endpoints as u32, !link.failures.is_multiple_of(endpoints as u32));
        let is_hopeless = cause.kind() == ErrorKind::Authentication
            || match (link.has_opened, side) {
                (false, Side::Main) => !is_mid_round,
                (false, _) => !is_mid_round && (link.refusals > 0 || !recovery),
                (true, _) => link.refusals >= max_refusals || !recovery && side.is_central(),
            };
        let is_essential = side == Side::Main || side == Side::Publishing && link.has_opened;
        if is_hopeless && is_essential {
            return self.finish(now, Some(cause));
        }
        if was_open {
            if side.is_central() && matches!(self.life, Life::Running) {
                self.statistics.recoveries += 1;
                self.announce(Subject::Connection, State::Recovering(cause.clone()));
            }
            self.on_channels_lost(now, side, &cause);
            self.doubt_topology(now, side);
        }
        if is_hopeless {
            self.end_channels(now, side, &cause);
        }
        if !is_essential && !self.has_work(side) {
            return self.drop_link(side);
        }
        let wait = if is_mid_round && !was_open {
            Duration::ZERO
        } else {
            self.config.backoff.delay(rounds.saturating_sub(1), &mut self.rng)
        };
        self.timers.set(Timer::Link(side), now + wait);
    }

    /// Starts to close every connection, and says whether all are gone.
    pub(super) fn close_links(&mut self, now: Time) -> bool {
        for side in Side::ALL {
            match self.link(side).connection() {
                Some(connection) if connection.is_open() => {
                    connection.close(now);
                    self.watch_link(side);
                }
                Some(connection) if connection.is_closing() => {}
                _ => self.drop_link(side),
            }
        }
        !self.links.iter().any(Link::is_used)
    }

    pub(super) fn drop_links(&mut self) {
        debug_assert!(self.is_finished());
        Side::ALL.into_iter().for_each(|side| self.drop_link(side));
        while let Some((&conn, _)) = self.farewells.first_key_value() {
            self.end_farewell(conn);
        }
    }

    fn drop_link(&mut self, side: Side) {
        let link = self.link(side);
        let unused = Link { congestion: link.congestion, ..Link::default() };
        if let Some(conn) = std::mem::replace(link, unused).conn() {
            self.output.act(Action::Close(conn));
        }
        self.timers.set(Timer::Link(side), None);
    }
}
