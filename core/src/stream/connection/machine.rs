//! The public machine for one connection and raw commands.

use bytes::BytesMut;

use super::{Connection, ConnectionEvent, ServerInfo};
use crate::buffer::WriteQueue;
use crate::machine::{Action, ConnId, Input, Machine, Output, RequestId};
use crate::stream::Config;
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
    conn: ConnId,
    dialled: usize,
    output: Output<ConnectionMachineEvent>,
}

/// What a [`ConnectionMachine`] has to tell.
#[derive(Debug)]
pub enum ConnectionMachineEvent {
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
        let connection = Connection::new(&config, config.endpoints[0].clone(), now)?;
        let mut output = Output::default();
        let conn = output.connect(connection.endpoint().clone());
        Ok(Self { config, connection: Ok(connection), conn, dialled: 1, output })
    }

    /// Sends a command. [`ConnectionMachineEvent::Answered`] follows, by the request timeout.
    pub fn request(&mut self, now: Time, request: Request) -> Result<RequestId> {
        let id = self.output.next_request();
        self.connection()?.request(now, request, id).map_err(|(_, error)| error)?;
        self.ask_to_transmit();
        Ok(id)
    }

    /// Sends a frame that gets no response, such as Publish or Credit.
    pub fn send(&mut self, frame: &ClientFrame) -> Result<()> {
        self.connection()?.send(frame)?;
        self.ask_to_transmit();
        Ok(())
    }

    /// The bytes that wait for [`Machine::transmit`]. Bounding them is the caller's job.
    pub fn queued_bytes(&self) -> usize {
        self.connection.as_ref().map_or(0, Connection::queued_bytes)
    }

    /// Stops or resumes reading, without taking the silence for a dead peer.
    pub fn set_listening(&mut self, now: Time, is_listening: bool) {
        if let Ok(connection) = &mut self.connection {
            connection.set_listening(now, is_listening);
            self.output.set_listening(self.conn, is_listening);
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
        self.connection.is_ok() && self.conn == conn
    }

    /// Repeats `step` until it has no more to tell.
    fn run(
        &mut self,
        now: Time,
        mut step: impl FnMut(&mut Connection<RequestId>) -> Result<Option<ConnectionEvent<RequestId>>>,
    ) {
        while let Ok(connection) = &mut self.connection {
            match step(connection) {
                Ok(Some(incoming)) => self.output.emit(match incoming {
                    ConnectionEvent::Opened => {
                        ConnectionMachineEvent::Opened(connection.server().clone())
                    }
                    ConnectionEvent::Answered(id, answer) => {
                        ConnectionMachineEvent::Answered(id, answer)
                    }
                    ConnectionEvent::Pushed(frame) => ConnectionMachineEvent::Pushed(frame),
                }),
                Ok(None) => return self.ask_to_transmit(),
                Err(error) => return self.fail(now, error),
            }
        }
    }

    fn ask_to_transmit(&mut self) {
        if self.connection.as_ref().is_ok_and(Connection::wants_transmit) {
            self.output.transmit(self.conn);
        }
    }

    fn fail(&mut self, now: Time, error: Error) {
        let Ok(connection) = &mut self.connection else { return };
        match self.config.endpoints.get(self.dialled) {
            Some(next) if connection.is_opening() && error.kind() != ErrorKind::Closed => {
                self.output.act(Action::Close(self.conn));
                self.conn = self.output.connect(next.clone());
                *connection = Connection::unchecked(&self.config, next.clone(), now);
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
        self.output.act(Action::Close(self.conn));
        for id in connection.into_unanswered() {
            self.output.emit(ConnectionMachineEvent::Answered(id, Err(cause.clone())));
        }
        self.output.emit(ConnectionMachineEvent::Closed(cause));
    }
}

impl Machine for ConnectionMachine {
    type Event = ConnectionMachineEvent;

    fn handle(&mut self, now: Time, input: Input) {
        match input {
            Input::Tick => self.run(now, |connection| connection.tick(now)),
            Input::Connected(conn) if self.is_current(conn) => {
                let Ok(connection) = &mut self.connection else { return };
                match connection.connected() {
                    Ok(tls) => {
                        tls.into_iter().for_each(|tls| self.output.act(Action::Upgrade(conn, tls)));
                        self.ask_to_transmit();
                    }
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
            self.output.emit(ConnectionMachineEvent::Transmitted);
            self.run(now, |connection| connection.transmit(now, out).map(|()| None));
        }
    }

    fn poll_action(&mut self) -> Option<Action> {
        self.output.poll_action()
    }

    fn poll_event(&mut self) -> Option<ConnectionMachineEvent> {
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
