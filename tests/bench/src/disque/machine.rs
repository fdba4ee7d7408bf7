//! The Disque machine with no socket, where no server hides its cost.

use tickmq_core::buffer::{ReadBuffer, WriteQueue};
use tickmq_core::bytes::{Buf, BytesMut};
use tickmq_core::disque::wire::{Command, Framer, IdVerb, Reply};
use tickmq_core::disque::{
    ClientMachine, Config, Fetch, Hello, Job, JobId, Message, NodeId, Source, Take, Value,
};
use tickmq_core::machine::{Action, ConnId, Input, Machine};
use tickmq_core::time::Time;

use crate::harness::{Cell, Metric, Result, Sample, Size, TICKMQ, Trial};

/// So many jobs go in one write.
const BATCH: usize = 250;
const NOW: Time = Time::ZERO;
const NODE: &str = "0123abcd00000000000000000000000000000000";
const JOB: &str = "D-0123abcd-000000000000000000000000-05a1";

/// The benchmarks in memory.
pub fn memory_cells() -> Vec<Cell> {
    let cell = |name, job: fn(&Trial) -> Result<Sample>| {
        Cell::matrix(format!("disque machine: {name}"), 5_000_000, Size::Bytes(100))
            .plain(TICKMQ, job)
            .target(Metric::Allocations.at_most(0.05))
    };
    vec![cell("add 100 B", add), cell("fetch and acknowledge 100 B", fetch)]
}

fn add(trial: &Trial) -> Result<Sample> {
    let mut rig = Rig::new(trial)?;
    let producer = rig.machine.open_producer(NOW, "queue".into(), Default::default())?;
    rig.serve()?;
    let (mut bodies, meter, mut sent) = (trial.bodies(), trial.meter(), 0);
    while sent < trial.messages {
        for _ in 0..BATCH {
            let mut job = Message::new(bodies.next_body());
            rig.machine.publish(producer, &mut job)?.ok_or("no room")?;
        }
        sent += BATCH as u64;
        rig.serve()?;
    }
    let (sample, confirmed) = (meter.stop().messages(sent), rig.machine.statistics().confirmed);
    if confirmed == sent { Ok(sample) } else { Err(format!("{confirmed} of {sent} added").into()) }
}

fn fetch(trial: &Trial) -> Result<Sample> {
    let mut rig = Rig::new(trial)?;
    let source = Source { queues: vec!["queue".into()], ..Source::default() };
    let consumer = rig.machine.fetch(NOW, source, Fetch::Stream(Default::default()))?;
    let meter = trial.meter();
    while rig.acknowledged < trial.messages {
        loop {
            match rig.machine.take(consumer) {
                Take::Job(job) => rig.machine.settle(IdVerb::Ack, job?.id())?,
                Take::Wait => break,
                Take::End(end) => return Err(format!("the fetch ended: {end:?}").into()),
            }
        }
        rig.serve()?;
    }
    Ok(meter.stop().messages(rig.acknowledged))
}

/// A machine, and a node with an endless queue that reads no more of a command than it must.
struct Rig {
    machine: ClientMachine,
    input: ReadBuffer,
    out: WriteQueue,
    /// The replies to one batch of ADDJOB.
    ids: Vec<u8>,
    /// One element of a reply to GETJOB.
    job: Vec<u8>,
    acknowledged: u64,
}

impl Rig {
    fn new(trial: &Trial) -> Result<Self> {
        let id = JobId::from_bytes(JOB.as_bytes())?;
        let mut rig = Self {
            machine: ClientMachine::new(Config::from_url("disque://memory")?, 0, NOW)?,
            input: ReadBuffer::default(),
            out: WriteQueue::default(),
            ids: encoded(&id).repeat(BATCH),
            job: encoded(&Job::new(b"queue", id, trial.bodies().next_body(), None)),
            acknowledged: 0,
        };
        rig.serve().map(|()| rig)
    }

    /// Answers the machine until it asks no more.
    fn serve(&mut self) -> Result {
        self.machine.handle(NOW, Input::Tick);
        while let Some(action) = self.machine.poll_action() {
            match action {
                Action::Connect(conn, _) => self.machine.handle(NOW, Input::Connected(conn)),
                Action::Transmit(conn) => self.answer(conn)?,
                other => return Err(format!("unexpected {other:?}").into()),
            }
        }
        while self.machine.poll_event().is_some() {}
        Ok(())
    }

    fn answer(&mut self, conn: ConnId) -> Result {
        self.machine.transmit(NOW, conn, &mut self.out);
        while !self.out.is_empty() {
            let mut lines = self.out.chunk().split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
            match (lines.next(), lines.nth(1)) {
                (_, Some(b"ADDJOB")) => {
                    self.out.advance(self.out.len());
                    self.input.put_slice(&self.ids);
                }
                (Some(words), Some(b"ACKJOB")) => {
                    let ids = str::from_utf8(&words[1..])?.parse::<usize>()? - 1;
                    let head_bytes = words.len() + "\r\n$6\r\nACKJOB\r\n".len();
                    self.out.advance(head_bytes + ids * ("$40\r\n\r\n".len() + JOB.len()));
                    self.input.put_slice(format!(":{ids}\r\n").as_bytes());
                    self.acknowledged += ids as u64;
                }
                _ => self.answer_rare_commands()?,
            }
        }
        self.machine.receive(NOW, conn, self.input.filled());
        Ok(())
    }

    fn answer_rare_commands(&mut self) -> Result {
        let mut sent = BytesMut::from(self.out.copy_to_bytes(self.out.len()));
        while let Some(frame) = Framer::new(usize::MAX).split(&mut sent)? {
            match Command::parse(frame.value())? {
                Command::Hello => {
                    let id = Some(NodeId::from_bytes(NODE.as_bytes())?);
                    self.input.put_slice(&encoded(&Hello { id, nodes: Vec::new() }));
                }
                Command::GetJob { options, .. } => {
                    let count = options.count.unwrap_or(1);
                    self.input.put_slice(format!("*{count}\r\n").as_bytes());
                    (0..count).for_each(|_| self.input.put_slice(&self.job));
                }
                _ => self.input.put_slice(&encoded(&Value::Simple("OK".into()))),
            }
        }
        Ok(())
    }
}

fn encoded(reply: &impl Reply) -> Vec<u8> {
    let mut out = WriteQueue::default();
    reply.to_value().encode(&mut out);
    out.copy_to_bytes(out.len()).into()
}
