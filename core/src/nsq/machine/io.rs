//! The machine's side of the run loop: bytes, timers and lost connections, each to its owner.

use bytes::BytesMut;

use super::context::{Batch, Owner, Timer};
use super::{ClientMachine, Event, Life};
use crate::buffer::WriteQueue;
use crate::machine::{Action, ConnId, Input, Layer, Machine};
use crate::nsq::ConnectionEvent;
use crate::time::Time;
use crate::{Endpoint, Error, ErrorKind, Result, Statistics};

impl Machine for ClientMachine {
    type Event = Event;

    fn handle(&mut self, now: Time, input: Input) {
        match input {
            Input::Tick => {
                while let Some(timer) = self.cx.timers.pop_due(now) {
                    self.on_timer(now, timer);
                }
            }
            Input::Connected(conn) => self.on_connected(now, conn),
            Input::Closed(conn, cause) => match self.cx.lookups.get(&conn) {
                Some(lookup) => {
                    let listed = lookup.answer.end().transpose();
                    self.on_listed(now, conn, listed.unwrap_or(Err(cause)));
                }
                None => self.on_lost(now, conn, cause),
            },
            Input::Abort(cause) => self.fail(now, cause),
        }
        self.finish_if_drained();
    }

    fn receive(&mut self, now: Time, conn: ConnId, bytes: &mut BytesMut) {
        if self.cx.lookups.contains_key(&conn) {
            self.receive_answer(now, conn, bytes);
        } else if let Err(cause) = self.receive_frames(now, conn, bytes) {
            self.give_up(now, conn, cause);
        }
        self.finish_if_drained();
    }

    fn transmit(&mut self, now: Time, conn: ConnId, out: &mut WriteQueue) {
        if let Some(peer) = self.cx.peers.get_mut(&conn) {
            if peer.owner == Owner::Publisher {
                self.publisher.write(&mut peer.connection);
            }
            peer.connection.transmit(now, out);
            if let Some(deadline) = peer.connection.deadline() {
                self.cx.timers.set_no_later(Timer::Connection(conn), deadline);
            }
        } else if let Some(lookup) = self.cx.lookups.get_mut(&conn)
            && let Some(query) = lookup.query.take()
        {
            query.encode(&lookup.endpoint, self.cx.config.lookupd_token.as_ref(), out);
        }
    }

    fn poll_action(&mut self) -> Option<Action> {
        self.cx.output.poll_action()
    }

    #[inline]
    fn poll_event(&mut self) -> Option<Event> {
        self.cx.output.poll_event()
    }

    #[inline]
    fn has_output(&self) -> bool {
        !self.cx.output.is_empty()
    }

    #[inline]
    fn deadline(&self) -> Option<Time> {
        self.cx.timers.deadline()
    }

    fn close(&mut self, now: Time) {
        if matches!(self.life, Life::Running) {
            self.life = Life::Closing;
            self.publisher.close_all(&mut self.cx);
            self.with_each_consumer(|consumer, cx| consumer.close(cx, now, None, None));
            self.finish_if_drained();
        }
    }

    #[inline]
    fn is_finished(&self) -> bool {
        matches!(self.life, Life::Finished(_))
    }

    fn statistics(&self) -> Statistics {
        let mut total = self.cx.totals;
        self.publisher.add_to(&mut total);
        total.unread_bytes = self.consumers.values().map(|c| c.flow.unread_bytes() as u64).sum();
        total.connections = self.cx.peers.values().filter(|peer| peer.is_connected).count() as u64;
        total
    }
}

impl ClientMachine {
    fn on_connected(&mut self, now: Time, conn: ConnId) {
        let cx = &mut self.cx;
        if let Some(peer) = cx.peers.get_mut(&conn) {
            peer.is_connected = true;
        } else if let Some(lookup) = cx.lookups.get(&conn) {
            if let Some(tls) = cx.config.lookupd_tls.clone() {
                cx.output.act(Action::Upgrade(conn, Layer::Tls(tls, lookup.endpoint.clone())));
            }
            cx.timers.set(Timer::Connection(conn), now + cx.config.request_timeout);
        } else {
            return;
        }
        cx.output.transmit(conn);
    }

    fn on_timer(&mut self, now: Time, timer: Timer) {
        match timer {
            Timer::Connection(conn) if self.cx.lookups.contains_key(&conn) => {
                let silence = Error::new(ErrorKind::Timeout, "nsqlookupd did not answer in time");
                self.end_lookup(now, conn, Err(silence));
            }
            Timer::Connection(conn) => {
                if let Err(cause) = self.tick_connection(now, conn) {
                    self.give_up(now, conn, cause);
                }
            }
            Timer::Redial => self.publisher.redial(&mut self.cx, now),
            Timer::Sweep(producer) => self.publisher.sweep(&mut self.cx, now, producer),
            Timer::Consumer(id, chore) => {
                self.with_consumer(id, |consumer, cx| consumer.on_timer(cx, now, chore));
            }
        }
    }

    fn tick_connection(&mut self, now: Time, conn: ConnId) -> Result<()> {
        let Some(peer) = self.cx.peers.get_mut(&conn) else { return Ok(()) };
        let (owner, event) = (peer.owner, peer.connection.tick(now)?);
        self.cx.timers.set(Timer::Connection(conn), peer.connection.deadline());
        if peer.is_connected && peer.connection.wants_transmit() {
            self.cx.output.transmit(conn);
        }
        event.map_or(Ok(()), |event| self.dispatch(now, conn, owner, event))
    }

    fn receive_frames(&mut self, now: Time, conn: ConnId, bytes: &mut BytesMut) -> Result<()> {
        while let Some(peer) = self.cx.peers.get_mut(&conn) {
            let (owner, event) = (peer.owner, peer.connection.receive(now, bytes)?);
            if peer.connection.wants_transmit() {
                self.cx.output.transmit(conn);
            }
            match event {
                Some(ConnectionEvent::Upgrade(layer)) => {
                    self.cx.output.act(Action::Upgrade(conn, layer));
                    return Ok(());
                }
                Some(event) => self.dispatch(now, conn, owner, event)?,
                None => return Ok(()),
            }
        }
        bytes.clear();
        Ok(())
    }

    fn dispatch(
        &mut self,
        now: Time,
        conn: ConnId,
        owner: Owner,
        event: ConnectionEvent<Option<Batch>>,
    ) -> Result<()> {
        let Self { cx, publisher, .. } = self;
        match (owner, event) {
            (Owner::Consumer(id), event) => {
                self.with_consumer(id, |consumer, cx| consumer.on_event(cx, now, conn, event))
                    .transpose()?;
            }
            (_, ConnectionEvent::Reply(Some(batch))) => publisher.on_confirm(cx, conn, batch),
            (_, ConnectionEvent::Opened(_)) => publisher.on_ready(cx, now, conn),
            (_, ConnectionEvent::Overdue) => publisher.on_overdue(cx)?,
            (_, ConnectionEvent::Late(_)) => {}
            _ => return Err(Error::new(ErrorKind::Protocol, "nsqd sent a message to a producer")),
        }
        Ok(())
    }

    fn give_up(&mut self, now: Time, conn: ConnId, cause: Error) {
        self.cx.output.act(Action::Close(conn));
        self.on_lost(now, conn, cause);
    }

    fn on_lost(&mut self, now: Time, conn: ConnId, cause: Error) {
        let Some(peer) = self.cx.peers.remove(&conn) else { return };
        self.cx.timers.set(Timer::Connection(conn), None);
        let cause = cause.at(peer.connection.endpoint());
        if let Owner::Consumer(id) = peer.owner {
            self.with_consumer(id, |consumer, cx| consumer.on_lost(cx, now, conn, cause));
            return;
        }
        let oldest = peer.connection.unanswered().next().cloned().flatten();
        if let Err(cause) = self.publisher.on_lost(&mut self.cx, now, cause, oldest) {
            self.fail(now, cause);
        }
    }

    fn receive_answer(&mut self, now: Time, conn: ConnId, bytes: &mut BytesMut) {
        let Some(lookup) = self.cx.lookups.get_mut(&conn) else { return };
        if let Some(listed) = lookup.answer.read(bytes).transpose() {
            bytes.clear();
            self.end_lookup(now, conn, listed);
        }
    }

    fn end_lookup(&mut self, now: Time, conn: ConnId, listed: Result<Vec<Endpoint>>) {
        self.cx.output.act(Action::Close(conn));
        self.on_listed(now, conn, listed);
    }

    fn on_listed(&mut self, now: Time, conn: ConnId, listed: Result<Vec<Endpoint>>) {
        let Some(lookup) = self.cx.lookups.remove(&conn) else { return };
        self.cx.timers.set(Timer::Connection(conn), None);
        let most = self.cx.config.max_nodes;
        let listed = listed.and_then(|nodes| match nodes.len() {
            count if count > most => {
                let why = format!("nsqlookupd lists {count} nsqd, more than max_nodes ({most})");
                Err(Error::new(ErrorKind::TooLarge, why))
            }
            _ => Ok(nodes),
        });
        let listed = listed.map_err(|error| error.at(&lookup.endpoint));
        if let Owner::Consumer(id) = lookup.owner {
            self.with_consumer(id, |consumer, cx| {
                consumer.on_listed(cx, now, lookup.endpoint, listed)
            });
        } else if let Err(cause) = self.publisher.on_listed(&mut self.cx, now, listed) {
            self.fail(now, cause);
        }
    }
}
