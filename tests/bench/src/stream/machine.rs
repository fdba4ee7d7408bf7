//! The machine alone. A broker opens its producer or consumer, and is then played in memory.

use tickmq_core::buffer::{ReadBuffer, WriteQueue};
use tickmq_core::bytes::{Buf, BufMut, Bytes};
use tickmq_core::machine::{Action, Machine};
use tickmq_core::stream::Message;
use tickmq_core::stream::wire::{ChunkHeader, PublishEntry, ServerFrame, StoredChunk};

use super::bare::{self, Loop};
use crate::harness::{Check, Result, Sample, Trial};

const CHUNK_MESSAGES: u16 = 1000;
/// Where the first offset is in a Deliver frame. The CRC does not cover it.
const FIRST_OFFSET_AT: usize = 9 + 24;

/// Each exchange confirms all that was sent since the last.
pub(super) fn publish(trial: &Trial) -> Result<Sample> {
    let (mut input, mut next_id) = (ReadBuffer::default(), 1_u64);
    let mut frame = Vec::new();
    bare::publish_over(trial, |run| {
        discard_output(run);
        let count = run.machine.statistics().unconfirmed;
        frame.clear();
        frame.put_u32(9 + 8 * count as u32);
        frame.put_slice(&[0, 3, 0, 1, 0]);
        frame.put_u32(count as u32);
        frame.extend((next_id..next_id + count).flat_map(u64::to_be_bytes));
        next_id += count;
        receive(run, &mut input, &frame);
        Ok(())
    })
}

/// Each exchange delivers the same chunk again, at the next offset.
pub(super) fn consume(trial: &Trial) -> Result<Sample> {
    let (mut bodies, records) = (trial.bodies(), u32::from(CHUNK_MESSAGES));
    let entry = |_| PublishEntry::message(0, &Message::new(bodies.next_body()).to_bytes()).entry;
    let data: Bytes = (0..records).flat_map(entry).collect();
    let header = ChunkHeader { entries: CHUNK_MESSAGES, records, ..ChunkHeader::default() };
    let (chunk, mut out) = (StoredChunk::new(header, data), WriteQueue::default());
    ServerFrame::Deliver { subscription: 0, committed_chunk_id: None, chunk }.encode(&mut out)?;
    let mut frame = out.copy_to_bytes(out.len()).to_vec();

    let (mut input, mut offset) = (ReadBuffer::default(), 0_u64);
    let exchange = |run: &mut Loop| {
        discard_output(run);
        frame[FIRST_OFFSET_AT..][..8].copy_from_slice(&offset.to_be_bytes());
        offset += u64::from(records);
        receive(run, &mut input, &frame);
        Ok(())
    };
    let mut left = trial.messages;
    bare::consume_over(trial, exchange, |mut chunk| {
        let mut check = Check::in_order(trial.size, records.into());
        chunk.try_for_each(|delivery| check.body(delivery?.body()))?;
        left = left.saturating_sub(records.into());
        Ok(left > 0)
    })
}

fn discard_output(run: &mut Loop) {
    while let Some(Action::Transmit(conn)) = run.machine.poll_action() {
        run.machine.transmit(run.now, conn, &mut run.out);
        run.out.advance(run.out.len());
    }
}

fn receive(run: &mut Loop, input: &mut ReadBuffer, frame: &[u8]) {
    input.put_slice(frame);
    run.machine.receive(run.now, run.conn(), input.filled());
}
