//! Drives the bare core over plain sockets, with no adapter, thread or future.
//!
//!     cargo run --example event_loop rabbitmq-stream://localhost
//!
//! It looks at its sockets every millisecond. A real loop would wait on them with epoll or the like.

use std::collections::BTreeMap;
use std::io::ErrorKind::WouldBlock;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use tickmq_core::bytes::Buf;
use tickmq_core::link::Link;
use tickmq_core::machine::{Action, ConnId, Input, Machine};
use tickmq_core::stream::{ClientMachine, Command, Config, Event, Item, Label, Message};
use tickmq_core::time::Time;
use tickmq_core::{Endpoint, Error, ErrorKind, Result};

const STREAM: &str = "bare";

fn main() -> Result<()> {
    let url = std::env::args().nth(1).unwrap_or("rabbitmq-stream://localhost".into());
    // The machine reads no clock and draws no randomness. Both come from here.
    let machine =
        ClientMachine::new(Config::from_url(&url)?, std::process::id().into(), Time::ZERO)?;
    let mut run = EventLoop { machine, origin: Instant::now(), sockets: BTreeMap::new() };

    let create = Command::CreateStream { stream: STREAM.into(), options: Default::default() };
    run.machine.command(run.now(), create)?;
    run.until_answered()?;
    let (consumer, _) =
        run.machine.open_consumers(run.now(), &[STREAM.into()], &Default::default())?[0];
    run.until_answered()?;
    let (producer, _) = run.machine.open_producer(run.now(), STREAM, Default::default())?;
    run.until_answered()?;

    let permit = run.machine.reserve(producer)?.expect("an empty window has room");
    permit.publish(&Message::new("hello, core"), Label::default())?;
    loop {
        match run.next_event() {
            Some(Event::Settled(_, settled)) => break settled.outcome?,
            Some(_) => {}
            None => return Err(Error::closed("client")),
        }
    }

    loop {
        match run.machine.next_item(run.now(), consumer) {
            Some(Item::Chunk(chunk)) => {
                for delivery in chunk {
                    println!("{}", String::from_utf8_lossy(delivery?.body()));
                }
                break;
            }
            Some(Item::Ended(cause)) => return Err(cause.unwrap_or(Error::closed("consumer"))),
            // `Event::Readable` says when to ask again.
            _ => drop(run.next_event()),
        }
    }

    run.machine.close(run.now());
    while run.next_event().is_some() {}
    Ok(())
}

struct EventLoop {
    machine: ClientMachine,
    origin: Instant,
    sockets: BTreeMap<ConnId, Socket>,
}

impl EventLoop {
    fn now(&self) -> Time {
        Time::ZERO + self.origin.elapsed()
    }

    /// Enough for one request at a time. With more, match the `RequestId` in each answer.
    fn until_answered(&mut self) -> Result<()> {
        loop {
            match self.next_event() {
                Some(Event::Connected(result)) => result?,
                Some(Event::Answered(_, answer)) => return answer.map(drop),
                Some(_) => {}
                None => return Err(Error::closed("client")),
            }
        }
    }

    /// Runs the machine until it has something to tell, or has finished.
    fn next_event(&mut self) -> Option<Event> {
        loop {
            self.act();
            let event = self.machine.poll_event();
            if event.is_some() || self.machine.is_finished() {
                return event;
            }
            std::thread::sleep(Duration::from_millis(1));
            let now = self.now();
            for conn in Vec::from_iter(self.sockets.keys().copied()) {
                if let Err(cause) = self.exchange(now, conn) {
                    self.lose(conn, cause);
                }
            }
            if self.machine.deadline().is_some_and(|deadline| deadline <= now) {
                self.machine.handle(now, Input::Tick);
            }
        }
    }

    fn act(&mut self) {
        while let Some(action) = self.machine.poll_action() {
            match action {
                Action::Connect(conn, endpoint) => match Socket::open(&endpoint) {
                    Ok(socket) => {
                        self.sockets.insert(conn, socket);
                        self.machine.handle(self.now(), Input::Connected(conn));
                    }
                    Err(error) => self.lose(conn, Error::from_cause(ErrorKind::Connect, error)),
                },
                Action::Upgrade(conn, layer) => {
                    if let Some(Err(cause)) =
                        self.sockets.get_mut(&conn).map(|s| s.link.upgrade(&layer))
                    {
                        self.lose(conn, cause);
                    }
                }
                Action::Transmit(conn) => {
                    _ = self.sockets.entry(conn).and_modify(|s| s.must_transmit = true)
                }
                Action::PauseReads(conn) => {
                    _ = self.sockets.entry(conn).and_modify(|s| s.is_paused = true)
                }
                Action::ResumeReads(conn) => {
                    _ = self.sockets.entry(conn).and_modify(|s| s.is_paused = false)
                }
                Action::Close(conn) => drop(self.sockets.remove(&conn)),
            }
        }
    }

    /// Gives one socket a write and a read. Its `Link` holds the buffers, and TLS if there is any.
    fn exchange(&mut self, now: Time, conn: ConnId) -> Result<()> {
        let Some(Socket { stream, link, must_transmit, is_paused }) = self.sockets.get_mut(&conn)
        else {
            return Ok(());
        };
        if link.encode()?.is_empty() && std::mem::take(must_transmit) {
            self.machine.transmit(now, conn, link.for_transmit());
        }
        let outgoing = link.encode()?;
        // A failed write counts only after the read, which may bring the broker's reason.
        let written = match outgoing.is_empty() {
            true => Ok(()),
            false => moved(stream.write(outgoing.chunk())).map(|count| outgoing.advance(count)),
        };
        if !*is_paused {
            let mut buffer = [0; 64 << 10];
            let count = moved(stream.read(&mut buffer))?;
            link.for_reading().extend_from_slice(&buffer[..count]);
            let mut has_more = true;
            while has_more {
                has_more = link.decode()?;
                self.machine.receive(now, conn, link.received());
            }
        }
        written
    }

    fn lose(&mut self, conn: ConnId, cause: Error) {
        self.sockets.remove(&conn);
        self.machine.handle(self.now(), Input::Closed(conn, cause));
    }
}

struct Socket {
    stream: TcpStream,
    link: Link,
    must_transmit: bool,
    is_paused: bool,
}

impl Socket {
    fn open(endpoint: &Endpoint) -> io::Result<Self> {
        let stream = TcpStream::connect((endpoint.host(), endpoint.port()))?;
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        Ok(Self { stream, link: Link::default(), must_transmit: false, is_paused: false })
    }
}

/// How many bytes a read or write moved.
fn moved(result: io::Result<usize>) -> Result<usize> {
    match result {
        Ok(0) => Err(Error::new(ErrorKind::ConnectionLost, "the broker hung up")),
        Ok(count) => Ok(count),
        Err(error) if error.kind() == WouldBlock => Ok(0),
        Err(error) => Err(Error::from_cause(ErrorKind::ConnectionLost, error)),
    }
}
