//! A bare socket that does only what the job needs.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Instant;

use super::{CHANNEL, MAX_RDY};
use crate::harness::{Check, Result, Sample, Trial};

const OK: [u8; 10] = *b"\0\0\0\x06\0\0\0\0OK";
const BATCH_MESSAGES: u64 = 200;
/// Well within nsqd's `--max-body-size`, whatever the last message adds.
const BATCH_BYTES: usize = 1 << 20;
/// From the start of a message frame to its id, and to its body.
const ID_AT: usize = 18;
const BODY_AT: usize = 34;

/// Sends batches of 200 with at most `depth` unanswered. NSQ's `bench_writer` does so with 1.
pub(super) fn publish(trial: &Trial, depth: u64) -> Result<Sample> {
    let mut socket = connect(trial)?;
    let (mut bodies, mut out) = (trial.bodies(), Vec::new());
    let line = format!("MPUB {}\n", trial.name);
    let (mut left, mut unanswered) = (trial.messages, 0);
    let meter = trial.meter();
    while left > 0 {
        out.clear();
        out.extend_from_slice(line.as_bytes());
        out.extend_from_slice(&[0; 8]);
        let mut count = 0_u32;
        while u64::from(count) < BATCH_MESSAGES.min(left) && out.len() < BATCH_BYTES {
            put_sized(&mut out, bodies.next_body());
            count += 1;
        }
        let size = (out.len() - line.len() - 4) as u32;
        out[line.len()..][..4].copy_from_slice(&size.to_be_bytes());
        out[line.len() + 4..][..4].copy_from_slice(&count.to_be_bytes());
        socket.write_all(&out)?;
        (left, unanswered) = (left - u64::from(count), unanswered + 1);
        while unanswered == depth || (left == 0 && unanswered > 0) {
            expect_ok(&mut socket)?;
            unanswered -= 1;
        }
    }
    Ok(meter.stop())
}

/// Keeps as many messages unconfirmed as the other clients may.
pub(super) fn publish_pipelined(trial: &Trial) -> Result<Sample> {
    publish(trial, crate::harness::WINDOW as u64 / BATCH_MESSAGES)
}

pub(super) fn publish_one_at_a_time(trial: &Trial) -> Result<Sample> {
    let mut socket = connect(trial)?;
    let (mut bodies, mut out) = (trial.bodies(), format!("PUB {}\n", trial.name).into_bytes());
    let (line_len, mut meter) = (out.len(), trial.meter());
    for _ in 0..trial.messages {
        let sent_at = Instant::now();
        out.truncate(line_len);
        put_sized(&mut out, bodies.next_body());
        socket.write_all(&out)?;
        expect_ok(&mut socket)?;
        meter.latency(sent_at.elapsed());
    }
    Ok(meter.stop())
}

/// Finishes all the messages of one read with one write.
pub(super) fn consume(trial: &Trial) -> Result<Sample> {
    let mut socket = connect(trial)?;
    let mut out = b"IDENTIFY\n".to_vec();
    put_sized(&mut out, br#"{"output_buffer_size":65536,"output_buffer_timeout":25}"#);
    writeln!(out, "SUB {} {CHANNEL}", trial.name)?;
    socket.write_all(&out)?;
    (0..2).try_for_each(|_| expect_ok(&mut socket))?;

    let mut check = Check::any_order(trial.size, trial.messages);
    let (mut buffer, mut filled) = (vec![0; 2 << 20], 0);
    let meter = trial.meter();
    socket.write_all(format!("RDY {MAX_RDY}\n").as_bytes())?;
    while check.wants_more() {
        filled += match socket.read(&mut buffer[filled..])? {
            0 => return Err("nsqd closed the connection".into()),
            count => count,
        };
        out.clear();
        let mut rest = &buffer[..filled];
        while check.wants_more()
            && let Some(size) = rest.first_chunk()
            && let Some(frame) = rest.split_off(..4 + u32::from_be_bytes(*size) as usize)
        {
            check.body(frame.get(BODY_AT..).ok_or("a frame is no message")?)?;
            [b"FIN ", &frame[ID_AT..BODY_AT], b"\n"]
                .iter()
                .for_each(|it| out.extend_from_slice(it));
        }
        let left = rest.len();
        buffer.copy_within(filled - left..filled, 0);
        filled = left;
        socket.write_all(&out)?;
    }
    let sample = meter.stop();
    // Closing with unread messages is a reset, which could overtake the last FIN.
    socket.shutdown(Shutdown::Write)?;
    io::copy(&mut socket, &mut io::sink())?;
    Ok(sample)
}

fn connect(trial: &Trial) -> Result<TcpStream> {
    let mut socket = TcpStream::connect(&trial.server[0])?;
    socket.set_nodelay(true)?;
    socket.write_all(b"  V2")?;
    Ok(socket)
}

fn put_sized(out: &mut Vec<u8>, body: &[u8]) {
    out.extend_from_slice(&(body.len() as u32).to_be_bytes());
    out.extend_from_slice(body);
}

fn expect_ok(socket: &mut TcpStream) -> Result {
    let mut frame = [0; OK.len()];
    socket.read_exact(&mut frame)?;
    if frame == OK { Ok(()) } else { Err(format!("nsqd said {}", frame.escape_ascii()).into()) }
}
