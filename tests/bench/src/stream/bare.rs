//! tickmq's bare core, over blocking sockets with no adapter.

use std::io::{self, IoSlice, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::task::Poll;
use std::time::Instant;

use nix::poll::{PollFd, PollFlags, poll};
use tickmq_core::buffer::{ReadBuffer, WriteQueue};
use tickmq_core::bytes::Buf;
use tickmq_core::driver::ZeroedReads;
use tickmq_core::machine::{Action, ConnId, Input, Machine};
use tickmq_core::stream::{
    Chunk, ClientMachine, ConsumerOptions, Event, Item, Label, Message, Offset, ProducerOptions,
};
use tickmq_core::time::Time;

use super::{Feature, ours};
use crate::harness::{Load, Result, Sample, Trial};

pub(super) fn publish(trial: &Trial) -> Result<Sample> {
    publish_over(trial, Loop::exchange)
}

pub(super) fn consume(trial: &Trial) -> Result<Sample> {
    let mut check = trial.check();
    consume_over(trial, Loop::exchange, |mut chunk| {
        chunk.try_for_each(|delivery| check.body(delivery?.body()))?;
        Ok(check.wants_more())
    })
}

/// Opens a producer over sockets. From then on, `exchange` moves the bytes.
pub(super) fn publish_over(
    trial: &Trial,
    mut exchange: impl FnMut(&mut Loop) -> Result,
) -> Result<Sample> {
    let mut run = Loop::new(trial)?;
    let (producer, _) =
        run.machine.open_producer(run.now, &trial.name, ProducerOptions::default())?;
    run.until_answered()?;
    let (mut bodies, mut meter) = (trial.bodies(), trial.meter());
    let (mut sent, mut confirmed) = (0, 0);
    while confirmed < trial.messages {
        let started = Instant::now();
        let end = if trial.load == Load::OneAtATime { confirmed + 1 } else { trial.messages };
        while sent < end
            && let Some(permit) = run.machine.reserve(producer)?
        {
            permit.publish(&Message::new(bodies.next_body()), Label::default())?;
            sent += 1;
        }
        exchange(&mut run)?;
        while let Some(event) = run.machine.poll_event() {
            if let Event::Settled(_, settled) = event {
                settled.outcome?;
                confirmed += settled.tickets.end.0 - settled.tickets.start.0;
            }
        }
        if trial.load == Load::OneAtATime {
            meter.latency(started.elapsed());
        }
    }
    Ok(meter.stop())
}

/// As [`publish_over`], for a consumer. `take` says whether it wants another chunk.
pub(super) fn consume_over(
    trial: &Trial,
    mut exchange: impl FnMut(&mut Loop) -> Result,
    mut take: impl FnMut(Chunk) -> Result<bool>,
) -> Result<Sample> {
    let mut run = Loop::new(trial)?;
    let options = ConsumerOptions { start: Offset::First, ..ConsumerOptions::default() };
    let streams = std::slice::from_ref(&trial.name);
    let (consumer, _) = run.machine.open_consumers(run.now, streams, &options)?[0];
    run.until_answered()?;
    let (mut wants_more, meter) = (true, trial.meter());
    while wants_more {
        match run.machine.next_item(run.now, consumer) {
            Some(Item::Chunk(chunk)) => wants_more = take(chunk)?,
            Some(_) => return Err("the consumer ended".into()),
            None => {
                exchange(&mut run)?;
                while run.machine.poll_event().is_some() {}
            }
        }
    }
    Ok(meter.stop())
}

/// A machine and its connections, of which only the last to be read matters once it is set up.
pub(super) struct Loop {
    pub(super) machine: ClientMachine,
    pub(super) now: Time,
    origin: Instant,
    connections: Vec<Connection>,
    current: usize,
    pub(super) out: WriteQueue,
}

struct Connection {
    id: ConnId,
    socket: TcpStream,
    input: ReadBuffer,
    reads: ZeroedReads,
}

impl Loop {
    /// The connection of the producer or consumer.
    pub(super) fn conn(&self) -> ConnId {
        self.connections[self.current].id
    }

    fn new(trial: &Trial) -> Result<Self> {
        let config = ours::config(trial, Feature::None)?;
        let (now, origin) = (Time::ZERO, Instant::now());
        let (machine, out) = (ClientMachine::new(config, 1, now)?, WriteQueue::default());
        Ok(Self { machine, now, origin, connections: Vec::new(), current: 0, out })
    }

    fn until_answered(&mut self) -> Result {
        loop {
            self.act()?;
            while let Some(event) = self.machine.poll_event() {
                match event {
                    Event::Answered(_, answer) => return Ok(answer.map(drop)?),
                    Event::Connected(result) => result?,
                    _ => {}
                }
            }
            let sockets = self.connections.iter().map(|connection| connection.socket.as_fd());
            let mut sockets: Vec<_> =
                sockets.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
            poll(&mut sockets, 10_000_u16)?;
            let readable = sockets.iter().position(|socket| socket.any() == Some(true));
            self.current = readable.ok_or("the broker is silent")?;
            self.read()?;
        }
    }

    fn exchange(&mut self) -> Result {
        self.act()?;
        self.read()
    }

    fn act(&mut self) -> Result {
        while let Some(action) = self.machine.poll_action() {
            match action {
                Action::Connect(id, endpoint) => {
                    let socket = TcpStream::connect((endpoint.host(), endpoint.port()))?;
                    socket.set_nodelay(true)?;
                    let (input, reads) = Default::default();
                    self.connections.push(Connection { id, socket, input, reads });
                    self.machine.handle(self.now, Input::Connected(id));
                }
                Action::Transmit(id) => {
                    let connection = self.connections.iter_mut().find(|known| known.id == id);
                    let socket = &mut connection.ok_or("an unknown connection")?.socket;
                    self.machine.transmit(self.now, id, &mut self.out);
                    while !self.out.is_empty() {
                        let mut slices = [IoSlice::new(&[]); 32];
                        let count = self.out.chunks_vectored(&mut slices);
                        let written = socket.write_vectored(&slices[..count])?;
                        self.out.advance(written);
                    }
                }
                other => return Err(format!("unexpected {other:?}").into()),
            }
        }
        Ok(())
    }

    fn read(&mut self) -> Result {
        let Connection { id, socket, input, reads } = &mut self.connections[self.current];
        let read = reads.read_into(input.for_reading(), |space| Poll::Ready(socket.read(space)));
        if read? == Poll::Ready(0) {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        self.now = Time::ZERO + self.origin.elapsed();
        self.machine.receive(self.now, *id, input.filled());
        if self.machine.deadline().is_some_and(|deadline| deadline <= self.now) {
            self.machine.handle(self.now, Input::Tick);
        }
        Ok(())
    }
}
