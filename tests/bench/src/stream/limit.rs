//! The limit: a blocking socket, and only the work that the job needs.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Instant;

use tickmq_core::buffer::{Reader, WriteQueue};
use tickmq_core::bytes::{Buf, BufMut, Bytes};
use tickmq_core::stream::wire::{ClientFrame, Offset, Request, ServerFrame, Tune};

use super::{Feature, HOST, SUB_ENTRY_MESSAGES};
use crate::harness::{Load, Result, Sample, Trial, WINDOW};

const CONFIRM: u16 = 0x03;
const DELIVER: u16 = 0x08;
/// A Publish frame is closed at the first entry that ends past this.
const FRAME_BYTES: usize = 128 << 10;
/// As much as tickmq asks for by default.
const CREDIT_BYTES: usize = 8 << 20;

/// Publishes each message as an entry of its own.
pub(super) fn publish(trial: &Trial) -> Result<Sample> {
    publish_entries(trial, trial.window(), None)
}

/// As [`publish`], with no bound in bytes. The broker makes much larger chunks of large messages.
pub(super) fn publish_full_window(trial: &Trial) -> Result<Sample> {
    publish_entries(trial, WINDOW, None)
}

/// Publishes in uncompressed sub-entry batches.
pub(super) fn publish_batches(trial: &Trial) -> Result<Sample> {
    publish_entries(trial, WINDOW, Some(SUB_ENTRY_MESSAGES.into()))
}

fn publish_entries(trial: &Trial, window: usize, batch: Option<u64>) -> Result<Sample> {
    let mut socket = Socket::open(trial)?;
    let (reference, stream) = (String::new(), trial.name.clone());
    socket.request(Request::DeclarePublisher { publisher: 0, reference, stream })?;
    let (mut bodies, mut frame, mut meter) = (trial.bodies(), Vec::new(), trial.meter());
    let per_entry = batch.unwrap_or(1);
    let entries = trial.messages.div_ceil(per_entry);
    let window = match trial.load {
        Load::OneAtATime => 1,
        _ => window as u64 / per_entry,
    };
    let (mut sent, mut confirmed) = (0, 0);
    while confirmed < entries {
        let (started, end) = (Instant::now(), entries.min(confirmed + window));
        while sent < end {
            let first = sent;
            frame.clear();
            frame.put_slice(&[0, 0, 0, 0, 0, 2, 0, 1, 0, 0, 0, 0, 0]);
            while sent < end && frame.len() < FRAME_BYTES {
                frame.put_u64(sent);
                if batch.is_some() {
                    let (at, records) =
                        (frame.len(), per_entry.min(trial.messages - sent * per_entry));
                    frame.put_u8(0x80);
                    frame.put_u16(records as u16);
                    frame.put_u64(0);
                    (0..records).for_each(|_| put_message(bodies.next_body(), &mut frame));
                    let len = frame.len() - at - 11;
                    [at + 3, at + 7].into_iter().for_each(|at| patch(&mut frame, at, len));
                } else {
                    put_message(bodies.next_body(), &mut frame);
                }
                sent += 1;
            }
            let size = frame.len() - 4;
            patch(&mut frame, 0, size);
            patch(&mut frame, 9, (sent - first) as usize);
            socket.write(&frame)?;
        }
        socket.read_frames(CONFIRM, |mut confirm| {
            confirm.u8()?;
            confirmed += u64::from(confirm.u32()?);
            Ok(())
        })?;
        if trial.load == Load::OneAtATime {
            meter.latency(started.elapsed());
        }
    }
    Ok(meter.stop().syscalls(socket.syscalls))
}

/// Reads plain entries of one data section each, and checks the CRC of each chunk.
pub(super) fn consume(trial: &Trial) -> Result<Sample> {
    let mut socket = Socket::open(trial)?;
    let (mut check, meter) = (trial.check(), trial.meter());
    socket.request(Request::Subscribe {
        subscription: 0,
        stream: trial.name.clone(),
        offset: Offset::First,
        credit: 1,
        properties: Default::default(),
    })?;
    let (mut outstanding, mut chunks, mut bytes) = (1, 0, 0);
    while check.wants_more() {
        socket.read_frames(DELIVER, |mut chunk| {
            chunk.take(1 + 32)?;
            let (crc, len) = (chunk.u32()?, chunk.u32()? as usize);
            chunk.take(8)?;
            if crc32fast::hash(chunk.rest()) != crc {
                return Err("a chunk fails its CRC".into());
            }
            while !chunk.is_empty() && check.wants_more() {
                let len = chunk.u32()? as usize;
                let message = chunk.take(len)?;
                check.body(&message[if message[3] == 0xa0 { 5 } else { 8 }..])?;
            }
            (outstanding, chunks, bytes) = (outstanding - 1, chunks + 1, bytes + len);
            Ok(())
        })?;
        let window = (CREDIT_BYTES * chunks / bytes.max(1)).clamp(10, i16::MAX as usize);
        if outstanding <= window / 2 {
            let credit = (window - outstanding) as i16;
            socket.send(&ClientFrame::Credit { subscription: 0, credit })?;
            outstanding = window;
        }
    }
    Ok(meter.stop().syscalls(socket.syscalls))
}

#[inline]
fn put_message(body: &[u8], frame: &mut Vec<u8>) {
    if let Ok(len) = u8::try_from(body.len()) {
        frame.extend_from_slice(&(5 + u32::from(len)).to_be_bytes());
        frame.extend_from_slice(&[0x00, 0x53, 0x75, 0xa0, len]);
    } else {
        frame.extend_from_slice(&(8 + body.len() as u32).to_be_bytes());
        frame.extend_from_slice(&[0x00, 0x53, 0x75, 0xb0]);
        frame.extend_from_slice(&(body.len() as u32).to_be_bytes());
    }
    frame.extend_from_slice(body);
}

fn patch(frame: &mut [u8], at: usize, value: usize) {
    frame[at..at + 4].copy_from_slice(&(value as u32).to_be_bytes());
}

/// An open connection. Only its set-up uses tickmq's codec.
pub(super) struct Socket {
    stream: TcpStream,
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    syscalls: u64,
}

impl Socket {
    pub(super) fn open(trial: &Trial) -> Result<Self> {
        let stream = TcpStream::connect((HOST, Feature::None.port(trial)?))?;
        stream.set_nodelay(true)?;
        let mut socket = Self { stream, buffer: vec![0; 256 << 10], start: 0, end: 0, syscalls: 0 };
        socket.request(Request::PeerProperties { properties: Default::default() })?;
        socket.request(Request::SaslHandshake {})?;
        let (mechanism, data) = ("PLAIN".to_owned(), "\0guest\0guest".into());
        socket.request(Request::SaslAuthenticate { mechanism, data })?;
        let ServerFrame::Tune(tune) = socket.receive()? else { return Err("no Tune".into()) };
        socket.send(&ClientFrame::Tune(Tune { heartbeat_seconds: 0, ..tune }))?;
        socket.request(Request::Open { virtual_host: "/".to_owned() })?;
        Ok(socket)
    }

    pub(super) fn request(&mut self, request: Request) -> Result {
        self.send(&ClientFrame::Request { correlation: 0, request })?;
        match self.receive()? {
            ServerFrame::Response { response, .. } => Ok(response.into_result().map(drop)?),
            other => Err(format!("expected a response, got {other:?}").into()),
        }
    }

    fn send(&mut self, frame: &ClientFrame) -> Result {
        let mut out = WriteQueue::default();
        frame.encode(&mut out)?;
        self.write(&out.copy_to_bytes(out.len()))
    }

    fn write(&mut self, bytes: &[u8]) -> Result {
        self.syscalls += 1;
        Ok(self.stream.write_all(bytes)?)
    }

    fn receive(&mut self) -> Result<ServerFrame> {
        self.fill()?;
        Ok(ServerFrame::decode(Bytes::copy_from_slice(self.next_frame().unwrap_or_default()))?)
    }

    /// Waits for a frame, then hands over the bodies of all that are whole. Each must be a `key`.
    fn read_frames(&mut self, key: u16, mut take: impl FnMut(Reader<'_>) -> Result) -> Result {
        self.fill()?;
        while let Some(mut frame) = self.next_frame().map(Reader::new) {
            match (frame.u16()?, frame.u16()?) {
                (found, 1) if found == key => take(frame)?,
                (found, _) => return Err(format!("unexpected frame {found:#x}").into()),
            }
        }
        Ok(())
    }

    /// The length of the next frame with its size field, as far as that is known.
    fn next_len(&self) -> usize {
        let size = self.buffer[self.start..self.end].first_chunk();
        4 + size.map_or(0, |size| u32::from_be_bytes(*size) as usize)
    }

    fn next_frame(&mut self) -> Option<&[u8]> {
        let (start, end) = (self.start, self.start + self.next_len());
        (end <= self.end).then(|| {
            self.start = end;
            &self.buffer[start + 4..end]
        })
    }

    fn fill(&mut self) -> Result {
        while self.end - self.start < self.next_len() {
            let len = self.next_len();
            if self.start > 0 {
                self.buffer.copy_within(self.start..self.end, 0);
                (self.start, self.end) = (0, self.end - self.start);
            }
            if self.buffer.len() < len {
                self.buffer.resize(len, 0);
            }
            // Reading far past a large frame would leave much to move.
            let limit = self.buffer.len().min(len.max(256 << 10));
            self.syscalls += 1;
            match self.stream.read(&mut self.buffer[self.end..limit])? {
                0 => return Err("the broker closed the connection".into()),
                count => self.end += count,
            }
        }
        Ok(())
    }
}
