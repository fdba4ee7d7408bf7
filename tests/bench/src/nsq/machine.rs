//! The NSQ machine with no socket, where no server hides its cost.

use tickmq_core::buffer::{ReadBuffer, WriteQueue};
use tickmq_core::bytes::{Buf, BytesMut};
use tickmq_core::machine::{Action, ConnId, Input, Machine};
use tickmq_core::nsq::wire::{Envelope, Frame};
use tickmq_core::nsq::{ClientMachine, Config, ConsumerOptions, Event, MessageId, Verdict};
use tickmq_core::time::Time;
use tickmq_core::{SendLimits, Settlement};

use crate::harness::{Cell, Metric, Result, Sample, Size, TICKMQ, Trial};

/// So many go in one command, or come in one read.
const BATCH: u64 = 250;
const NOW: Time = Time::ZERO;

/// The benchmarks in memory.
pub fn memory_cells() -> Vec<Cell> {
    let cell = |name, job: fn(&Trial) -> Result<Sample>| {
        Cell::matrix(name, 5_000_000, Size::Bytes(200))
            .plain(TICKMQ, job)
            .target(Metric::Allocations.at_most(0.01))
    };
    vec![cell("nsq machine: publish 200 B", publish), cell("nsq machine: consume 200 B", consume)]
}

fn publish(trial: &Trial) -> Result<Sample> {
    let mut machine = ClientMachine::new(Config::from_url("nsq://memory")?, 0, NOW)?;
    let conn = shake_hands(&mut machine)?;
    let (producer, _) = machine.open_producer(NOW, "topic", SendLimits::default())?;
    let (mut bodies, mut out, mut input) = (trial.bodies(), Default::default(), Default::default());
    let (ok, batches, meter) = (encoded([Frame::Ok]), trial.messages / BATCH, trial.meter());
    for _ in 0..batches {
        for _ in 0..BATCH {
            machine.publish(producer, &mut bodies.next_body().into())?.ok_or("no room")?;
        }
        exchange(&mut machine, conn, &mut out, &mut input, &ok);
        while machine.poll_event().is_some() {}
    }
    let sample = meter.stop().messages(batches * BATCH);
    expect(machine.statistics().confirmed, batches * BATCH).map(|()| sample)
}

fn consume(trial: &Trial) -> Result<Sample> {
    let mut machine = ClientMachine::new(Config::from_url("nsq://memory")?, 0, NOW)?;
    shake_hands(&mut machine)?;
    let (consumer, _) =
        machine.open_consumer(NOW, "topic", "channel", ConsumerOptions::default())?;
    let conn = shake_hands(&mut machine)?;
    machine.receive(NOW, conn, &mut encoded([Frame::Ok]));
    let envelope = Envelope { timestamp_nanos: 0, attempts: 1, id: MessageId::UNUSED };
    let body = trial.bodies().next_body().to_vec();
    let read = encoded((0..BATCH).map(|_| Frame::Message(envelope, &body)));
    let (mut out, mut input, mut finished) = (Default::default(), Default::default(), 0);
    let (batches, meter) = (trial.messages / BATCH, trial.meter());
    for _ in 0..batches {
        exchange(&mut machine, conn, &mut out, &mut input, &read);
        while let Some(event) = machine.poll_event() {
            let Event::Deliveries(_, batch) = event else { continue };
            machine.note_taken(consumer, &batch);
            for message in batch?.filter(|message| message.body.last() == body.last()) {
                let settlement = machine.settle(message.receipt, Verdict::Finish);
                finished += u64::from(settlement == Settlement::Accepted);
            }
        }
    }
    let sample = meter.stop().messages(batches * BATCH);
    expect(finished, batches * BATCH).map(|()| sample)
}

/// Discards what the machine has to write, and has it read `answer`.
fn exchange(
    machine: &mut ClientMachine,
    conn: ConnId,
    out: &mut WriteQueue,
    input: &mut ReadBuffer,
    answer: &[u8],
) {
    while machine.poll_action().is_some() {}
    machine.transmit(NOW, conn, out);
    out.advance(out.len());
    input.put_slice(answer);
    machine.receive(NOW, conn, input.filled());
}

fn shake_hands(machine: &mut ClientMachine) -> Result<ConnId> {
    let dialled = std::iter::from_fn(|| machine.poll_action()).find_map(|action| match action {
        Action::Connect(conn, _) => Some(conn),
        _ => None,
    });
    let conn = dialled.ok_or("nothing was dialled")?;
    machine.handle(NOW, Input::Connected(conn));
    machine.receive(NOW, conn, &mut encoded([Frame::Ok]));
    Ok(conn)
}

fn encoded<'a>(frames: impl IntoIterator<Item = Frame<'a>>) -> BytesMut {
    let mut out = WriteQueue::default();
    frames.into_iter().for_each(|frame| frame.encode(&mut out));
    out.copy_to_bytes(out.len()).into()
}

fn expect(done: u64, due: u64) -> Result {
    if done == due { Ok(()) } else { Err(format!("{done} of {due} messages went through").into()) }
}
