//! The limit: a blocking socket, and only the work that the job needs.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use tickmq_core::Endpoint;
use tickmq_core::amqp::wire::{FRAME_OVERHEAD, Frame, FrameKind, Method, Properties};
use tickmq_core::amqp::{Config, Connection, Table};
use tickmq_core::buffer::WriteQueue;
use tickmq_core::bytes::{Buf, BytesMut};
use tickmq_core::time::Time;

use super::{HOST, PREFETCH};
use crate::harness::{Load, Result, Sample, Trial};

const PIECE_BYTES: usize = (128 << 10) - FRAME_OVERHEAD;
const WRITE_BYTES: usize = 256 << 10;
/// Where a header frame with no properties holds the body's size, counted from its end.
const SIZE_FROM_END: usize = 11;

pub(super) fn publish(trial: &Trial) -> Result<Sample> {
    let mut socket = Socket::open(trial, &Method::ConfirmSelect { no_wait: false })?;
    let (exchange, routing_key) = ("".into(), (&trial.name).into());
    let (mut head, mut out) = (Vec::new(), Vec::new());
    Method::BasicPublish { exchange, routing_key, mandatory: true, immediate: false }
        .encode(1, &mut head)?;
    Properties::default().encode(1, 0, &mut head)?;
    let window = if trial.load == Load::OneAtATime { 1 } else { trial.window() as u64 };
    let (mut bodies, mut meter) = (trial.bodies(), trial.meter());
    let (mut sent, mut confirmed) = (0, 0);
    while confirmed < trial.messages {
        let (started, end) = (Instant::now(), trial.messages.min(confirmed + window));
        while sent < end {
            while sent < end && out.len() < WRITE_BYTES {
                let (body, size_at) = (bodies.next_body(), head.len() - SIZE_FROM_END);
                head[size_at..size_at + 8].copy_from_slice(&(body.len() as u64).to_be_bytes());
                out.extend_from_slice(&head);
                for piece in body.chunks(PIECE_BYTES) {
                    out.extend_from_slice(&[3, 0, 1]);
                    out.extend_from_slice(&(piece.len() as u32).to_be_bytes());
                    out.extend_from_slice(piece);
                    out.push(0xce);
                }
                sent += 1;
            }
            socket.write(&mut out)?;
        }
        socket.read_frames(|frame| match Method::decode(frame.payload)? {
            Method::BasicAck { delivery_tag, .. } => {
                confirmed = confirmed.max(delivery_tag);
                Ok(())
            }
            other => Err(format!("unexpected {other:?}").into()),
        })?;
        if trial.load == Load::OneAtATime {
            meter.latency(started.elapsed());
        }
    }
    socket.close(meter.stop())
}

/// Sends one `multiple` ack for each read. Every body must fit in one frame.
pub(super) fn consume(trial: &Trial) -> Result<Sample> {
    let qos = Method::BasicQos { prefetch_size: 0, prefetch_count: PREFETCH, global: false };
    let (mut socket, mut out) = (Socket::open(trial, &qos)?, Vec::new());
    let (mut check, meter, mut received, mut acked) = (trial.check(), trial.meter(), 0, 0);
    let consume = Method::BasicConsume {
        queue: (&trial.name).into(),
        consumer_tag: "bench".into(),
        no_local: false,
        no_ack: false,
        exclusive: false,
        no_wait: true,
        arguments: Table::new(),
    };
    consume.encode(1, &mut out)?;
    socket.write(&mut out)?;
    while check.wants_more() {
        socket.read_frames(|Frame { kind, payload, .. }| {
            let body = match kind {
                FrameKind::Body => payload,
                FrameKind::Header if payload[4..12] == [0; 8] => &[],
                _ => return Ok(()),
            };
            received += 1;
            check.body(body)
        })?;
        if std::mem::replace(&mut acked, received) < received {
            Method::BasicAck { delivery_tag: received, multiple: true }.encode(1, &mut out)?;
            socket.write(&mut out)?;
        }
    }
    let sample = meter.stop();
    Method::BasicCancel { consumer_tag: "bench".into(), no_wait: false }.encode(1, &mut out)?;
    socket.write(&mut out)?;
    socket.read_frames(|_| Ok(()))?;
    socket.close(sample)
}

/// An open channel. Only its set-up uses tickmq's connection machine.
struct Socket {
    stream: TcpStream,
    buffer: Vec<u8>,
    filled: usize,
    syscalls: u64,
}

impl Socket {
    fn open(trial: &Trial, setup: &Method<'_>) -> Result<Self> {
        let mut stream = TcpStream::connect((HOST, super::port(trial)?))?;
        stream.set_nodelay(true)?;
        let config = Config::new(Endpoint::new(HOST, 0)).heartbeat(Duration::ZERO);
        let (mut connection, mut buffer) =
            (Connection::new(&config, Time::ZERO)?, vec![0; 512 << 10]);
        let (mut input, mut out) = (BytesMut::new(), WriteQueue::default());
        for step in [None, Some(&Method::ChannelOpen), Some(setup)] {
            step.map(|method| connection.send(1, method)).transpose()?;
            while connection.receive(Time::ZERO, &mut input)?.is_none() {
                connection.transmit(Time::ZERO, &mut out);
                stream.write_all(&out.copy_to_bytes(out.len()))?;
                let count = read_some(&mut stream, &mut buffer)?;
                input.extend_from_slice(&buffer[..count]);
            }
        }
        Ok(Self { stream, buffer, filled: 0, syscalls: 0 })
    }

    fn write(&mut self, bytes: &mut Vec<u8>) -> Result {
        self.syscalls += 1;
        self.stream.write_all(bytes)?;
        bytes.clear();
        Ok(())
    }

    /// Reads once, and hands over every frame that is then whole.
    fn read_frames(&mut self, mut take: impl FnMut(Frame<'_>) -> Result) -> Result {
        self.syscalls += 1;
        self.filled += read_some(&mut self.stream, &mut self.buffer[self.filled..])?;
        let mut start = 0;
        while let Some(frame) = Frame::peek(&self.buffer[start..self.filled], |_| usize::MAX)? {
            start += frame.size();
            take(frame)?;
        }
        self.buffer.copy_within(start..self.filled, 0);
        self.filled -= start;
        Ok(())
    }

    /// Closes the channel, so that the last ack has taken effect.
    fn close(mut self, sample: Sample) -> Result<Sample> {
        let (sample, mut out) = (sample.syscalls(self.syscalls), Vec::new());
        Method::ChannelClose { code: 200, text: "done".into(), class: 0, method: 0 }
            .encode(1, &mut out)?;
        self.write(&mut out)?;
        self.read_frames(|_| Ok(())).map(|()| sample)
    }
}

fn read_some(stream: &mut TcpStream, buffer: &mut [u8]) -> Result<usize> {
    Ok(Some(stream.read(buffer)?).filter(|&count| count > 0).ok_or("the broker hung up")?)
}
