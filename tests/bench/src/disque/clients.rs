//! The same work by tickmq, by the `disque` crate, and by a bare socket.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use disque::Disque;
use tickmq_core::disque::{Client, Config};

use crate::harness::{Load, Result, Sample, Trial, WINDOW};

/// What tickmq asks for by default.
const REPLICATION_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) async fn connect(trial: &Trial) -> tickmq_core::Result<Client> {
    trial.runtime.connect(Config::from_url(&format!("disque://{}", trial.server[0]))?).await
}

pub(super) async fn tickmq_add(trial: &Trial) -> Result<Sample> {
    let client = connect(trial).await?;
    let producer = client.producer(&trial.name).await?;
    let mut meter = trial.meter();
    trial.publish(&mut meter, async |body| Ok(producer.send(body).await?)).await?;
    Ok(meter.stop().statistics(client.statistics()))
}

pub(super) async fn tickmq_add_shared(trial: &Trial) -> Result<Sample> {
    let client = connect(trial).await?;
    let producer = client.producer(&trial.name).await?;
    let sample = trial.publish_shared(async |body| producer.send(body).await).await?;
    Ok(sample.statistics(client.statistics()))
}

pub(super) async fn tickmq_fetch(trial: &Trial) -> Result<Sample> {
    let client = connect(trial).await?;
    let (mut check, meter) = (trial.check(), trial.meter());
    let mut consumer = client.consumer(&trial.name).await?;
    while check.wants_more() {
        let job = consumer.next().await.ok_or("the consumer ended")??;
        check.body(job.body())?;
        job.ack()?;
    }
    client.flush_acks().await?;
    Ok(meter.stop().statistics(client.statistics()))
}

fn open_peer(trial: &Trial) -> Result<Disque> {
    Ok(Disque::open(&*format!("redis://{}/", trial.server[0]))?)
}

pub(super) fn peer_add(trial: &Trial) -> Result<Sample> {
    let (peer, queue, mut bodies) = (open_peer(trial)?, trial.name.as_bytes(), trial.bodies());
    let mut meter = trial.meter();
    for _ in 0..trial.messages {
        let sent_at = (trial.load == Load::OneAtATime).then(Instant::now);
        peer.addjob(
            queue,
            bodies.next_body(),
            REPLICATION_TIMEOUT,
            None,
            None,
            None,
            None,
            None,
            false,
        )?;
        sent_at.inspect(|sent_at| meter.latency(sent_at.elapsed()));
    }
    Ok(meter.stop().syscalls(2 * trial.messages))
}

/// One GETJOB and one ACKJOB for every `batch` jobs.
pub(super) fn peer_fetch(trial: &Trial, batch: usize) -> Result<Sample> {
    let (peer, mut check) = (open_peer(trial)?, trial.check());
    let meter = trial.meter();
    while check.wants_more() {
        let jobs = peer.getjob_count(false, None, batch, &[trial.name.as_bytes()])?;
        jobs.iter().try_for_each(|(_, _, body)| check.body(body))?;
        peer.ackjobs(&Vec::from_iter(jobs.iter().map(|(_, id, _)| id.as_bytes())))?;
    }
    Ok(meter.stop())
}

pub(super) fn limit_add(trial: &Trial) -> Result<Sample> {
    /// `+`, an id, CR and LF. A refusal has another length, and the check afterwards finds it.
    const REPLY_BYTES: usize = 43;
    const WRITE_BYTES: usize = 128 << 10;
    let mut socket = TcpStream::connect(&trial.server[0])?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(Duration::from_secs(30)))?;
    let head = format!("*4\r\n$6\r\nADDJOB\r\n${}\r\n{}\r\n$", trial.name.len(), trial.name);
    let (total, window) =
        (trial.messages as usize, if trial.load == Load::FlatOut { WINDOW } else { 1 });
    let (mut bodies, mut out, mut replies) =
        (trial.bodies(), Vec::new(), vec![0; WINDOW * REPLY_BYTES]);
    let (mut sent, mut read_bytes, mut syscalls, mut meter) = (0, 0, 0, trial.meter());
    while read_bytes < total * REPLY_BYTES {
        let (started, may_send) = (Instant::now(), total.min(read_bytes / REPLY_BYTES + window));
        while sent < may_send && out.len() < WRITE_BYTES {
            let body = bodies.next_body();
            write!(out, "{head}{}\r\n", body.len())?;
            out.extend_from_slice(body);
            out.extend_from_slice(b"\r\n$4\r\n5000\r\n");
            sent += 1;
        }
        syscalls += u64::from(!out.is_empty());
        socket.write_all(&out)?;
        out.clear();
        if sent == may_send {
            read_bytes += Some(socket.read(&mut replies)?)
                .filter(|&count| count > 0)
                .ok_or("the node hung up")?;
            syscalls += 1;
        }
        if window == 1 {
            meter.latency(started.elapsed());
        }
    }
    Ok(meter.stop().syscalls(syscalls))
}
