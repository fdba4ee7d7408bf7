//! The public machine for one connection and raw commands.

use bytes::BytesMut;

use super::{Connection, Incoming, ServerInfo};
use crate::buffer::WriteQueue;
use crate::machine::{Action, ConnId, Input, Machine, Output, RequestId};
use crate::stream::config::{Config, Login};
use crate::stream::wire::{ClientFrame, Request, Response, ServerFrame};
use crate::time::Time;
use crate::{Error, ErrorKind, Result, Statistics};

/// One connection, for those who choose ids, grant credit and answer the broker themselves.
///
/// It does the handshake, heartbeats, correlation ids and closing, with the first of the
/// configuration's endpoints that answers. It repairs nothing.
#[derive(Debug)]
pub struct ConnectionMachine {
    config: Config,
    /// The connection, or why it ended.
    connection: Result<Connection<RequestId>>,
    dialled: usize,
    output: Output<ConnectionEvent>,
}

/// What a [`ConnectionMachine`] has to tell.
#[derive(Debug)]
pub enum ConnectionEvent {
    /// The handshake is done, and commands may be sent.
    Opened(ServerInfo),
    /// The response to a request, whatever its code, or why there will be none.
    Answered(RequestId, Result<Response>),
    /// A frame that the broker sent unasked. A Close is answered for you; a ConsumerUpdate is not.
    Pushed(ServerFrame),
    /// Everything queued so far was handed to the run loop.
    Transmitted,
    /// The connection has ended. The kind is [`ErrorKind::Closed`] if this side ended it.
    Closed(Error),
}

impl ConnectionMachine {
    /// Starts to connect.
    pub fn new(config: Config, now: Time) -> Result<Self> {
        config.validate()?;
        if matches!(config.login, Login::AwaitingSecret { .. }) {
            return Err(Error::invalid("a raw connection takes credentials, not a token source"));
        }
        let mut output = Output::default();
        let connection = Connection::dial(now, &config, config.endpoints[0].clone(), &mut output);
        Ok(Self { config, connection: Ok(connection), dialled: 1, output })
    }

    /// Sends a command. [`ConnectionEvent::Answered`] follows, by the request timeout.
    pub fn request(&mut self, now: Time, request: Request) -> Result<RequestId> {
        let id = self.output.next_request();
        self.connection()?.request(now, request, id).map_err(|(_, error)| error)?;
        self.ask_to_transmit();
        Ok(id)
    }

    /// Sends a frame that gets no response, such as Publish or Credit.
    pub fn send(&mut self, frame: &ClientFrame) -> Result<()> {
        if matches!(frame, ClientFrame::Request { .. }) {
            return Err(Error::invalid("use `request`, which chooses the correlation id"));
        }
        self.connection()?.send(frame)?;
        self.ask_to_transmit();
        Ok(())
    }

    /// The bytes that wait for [`Machine::transmit`]. Bounding them is the caller's job.
    pub fn queued_bytes(&self) -> usize {
        self.connection.as_ref().map_or(0, Connection::queued_bytes)
    }

    /// Stops or resumes reading, without taking the silence for a dead peer.
    pub fn set_reading(&mut self, now: Time, is_reading: bool) {
        if let Ok(connection) = &mut self.connection {
            connection.set_reading(now, is_reading, &mut self.output);
        }
    }

    /// What the handshake told of the broker, while the connection is open.
    pub fn server(&self) -> Option<&ServerInfo> {
        self.connection.as_ref().ok().filter(|c| c.is_open()).map(Connection::server)
    }

    fn connection(&mut self) -> Result<&mut Connection<RequestId>> {
        self.connection.as_mut().map_err(|error| error.clone())
    }

    fn is_current(&self, conn: ConnId) -> bool {
        self.connection.as_ref().is_ok_and(|connection| connection.id() == conn)
    }

    /// Repeats `step` until it has no more to tell.
    fn run(
        &mut self,
        now: Time,
        mut step: impl FnMut(&mut Connection<RequestId>) -> Result<Option<Incoming<RequestId>>>,
    ) {
        while let Ok(connection) = &mut self.connection {
            match step(connection) {
                Ok(Some(incoming)) => self.output.emit(match incoming {
                    Incoming::Opened => ConnectionEvent::Opened(connection.server().clone()),
                    Incoming::Answer(id, answer) => ConnectionEvent::Answered(id, answer),
                    Incoming::Pushed(frame) => ConnectionEvent::Pushed(frame),
                }),
                Ok(None) => return self.ask_to_transmit(),
                Err(error) => return self.fail(now, error),
            }
        }
    }

    fn ask_to_transmit(&mut self) {
        if let Some(connection) = self.connection.as_ref().ok().filter(|c| c.queued_bytes() > 0) {
            self.output.transmit(connection.id());
        }
    }

    fn fail(&mut self, now: Time, error: Error) {
        let Ok(connection) = &mut self.connection else { return };
        match self.config.endpoints.get(self.dialled) {
            Some(next) if connection.is_opening() && error.kind() != ErrorKind::Closed => {
                self.output.act(Action::Close(connection.id()));
                *connection = Connection::dial(now, &self.config, next.clone(), &mut self.output);
                self.dialled += 1;
            }
            _ => {
                let cause = connection.explain(error);
                self.end(cause);
            }
        }
    }

    fn end(&mut self, cause: Error) {
        let Ok(connection) = std::mem::replace(&mut self.connection, Err(cause.clone())) else {
            return;
        };
        self.output.act(Action::Close(connection.id()));
        for id in connection.into_unanswered() {
            self.output.emit(ConnectionEvent::Answered(id, Err(cause.clone())));
        }
        self.output.emit(ConnectionEvent::Closed(cause));
    }
}

impl Machine for ConnectionMachine {
    type Event = ConnectionEvent;

    fn handle(&mut self, now: Time, input: Input) {
        match input {
            Input::Tick => self.run(now, |connection| connection.tick(now)),
            Input::Connected(conn) if self.is_current(conn) => {
                let Ok(connection) = &mut self.connection else { return };
                match connection.connected(&mut self.output) {
                    Ok(()) => self.ask_to_transmit(),
                    Err(error) => self.fail(now, error),
                }
            }
            Input::Closed(conn, error) if self.is_current(conn) => self.fail(now, error),
            Input::Abort(cause) if self.connection.is_ok() => self.end(cause),
            _ => {}
        }
    }

    fn receive(&mut self, now: Time, conn: ConnId, bytes: &mut BytesMut) {
        if self.is_current(conn) {
            self.run(now, |connection| connection.receive(now, bytes));
        }
    }

    fn transmit(&mut self, now: Time, conn: ConnId, out: &mut WriteQueue) {
        if self.is_current(conn) {
            self.output.emit(ConnectionEvent::Transmitted);
            self.run(now, |connection| connection.transmit(now, false, out).map(|()| None));
        }
    }

    fn poll_action(&mut self) -> Option<Action> {
        self.output.poll_action()
    }

    fn poll_event(&mut self) -> Option<ConnectionEvent> {
        self.output.poll_event()
    }

    fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    fn deadline(&self) -> Option<Time> {
        self.connection.as_ref().ok()?.deadline()
    }

    fn close(&mut self, now: Time) {
        self.run(now, |connection| match connection.close(now) {
            true => Ok(None),
            false => Err(Error::closed("connection")),
        });
    }

    fn is_finished(&self) -> bool {
        self.connection.is_err()
    }

    fn statistics(&self) -> Statistics {
        Statistics { connections: self.server().is_some().into(), ..Statistics::default() }
    }
}
