//! How a producer's messages become entries, and entries become frames.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use bytes::{Buf, BufMut};

use super::numbering::Numbering;
use crate::buffer::WriteQueue;
use crate::stream::Batching;
use crate::stream::message::Message;
use crate::stream::wire::{Compression, Publish, SubEntry};
use crate::window::{Run, Settled, Ticket, Tickets, Window};
use crate::{Error, ErrorKind, Fate, Result};

const ID_BYTES: usize = 8;
const LENGTH_BYTES: usize = 4;

/// What goes with a message besides its content.
#[derive(Debug, Clone, Copy, Default)]
pub struct Label<'a> {
    /// For a named producer, the caller's own publishing id in place of the next one.
    pub id: Option<u64>,
    /// For [`Batching::Filtered`], the filter value. Empty means none.
    pub filter_value: &'a str,
}

#[derive(Debug)]
pub(super) struct Encoder {
    batching: Batching,
    is_named: bool,
    has_chosen_ids: bool,
    numbering: Numbering,
    /// What a frame can hold of the bytes that the window keeps.
    max_run_bytes: usize,
    /// The sub-entries that were sent. Each has the id of its last message, and the broker
    /// deduplicates by that alone, so a resend must repeat the boundaries.
    sub_entries: VecDeque<Tickets>,
}

impl Encoder {
    pub(super) fn new(batching: Batching, is_named: bool) -> Self {
        let (numbering, sub_entries) = (Numbering::after(0), VecDeque::new());
        Self { batching, is_named, has_chosen_ids: false, numbering, max_run_bytes: 0, sub_entries }
    }

    pub(super) fn batching(&self) -> Batching {
        self.batching
    }

    pub(super) fn continue_after(&mut self, last_id: Option<u64>) {
        self.numbering = Numbering::after(last_id.unwrap_or(0));
    }

    pub(super) fn last_id(&self) -> u64 {
        self.numbering.last_id()
    }

    pub(super) fn has_chosen_ids(&self) -> bool {
        self.has_chosen_ids
    }

    pub(super) fn set_frame_max(&mut self, frame_max: usize) {
        let around = match self.batching {
            Batching::SubEntries { .. } => Publish::HEADER_BYTES + ID_BYTES + SubEntry::BYTES,
            Batching::Plain | Batching::Filtered => Publish::HEADER_BYTES,
        };
        self.max_run_bytes = frame_max.saturating_sub(around);
    }

    #[inline]
    pub(super) fn push(
        &mut self,
        message: &Message<'_>,
        label: Label<'_>,
        window: &mut Window,
    ) -> Result<Ticket> {
        message.validate()?;
        if label.id.is_some() || !label.filter_value.is_empty() {
            self.check_label(label)?;
            self.has_chosen_ids |= label.id.is_some();
        }
        let len = message.encoded_len();
        let before_length = match self.batching {
            Batching::Plain => ID_BYTES,
            Batching::Filtered => ID_BYTES + 2 + label.filter_value.len(),
            Batching::SubEntries { .. } => 0,
        };
        if before_length + LENGTH_BYTES + len > self.max_run_bytes {
            return Err(self.too_large(before_length + LENGTH_BYTES + len));
        }
        let id = self.numbering.assign(window.tickets().end, label.id)?;
        let mut prefix = [0; ID_BYTES + LENGTH_BYTES];
        prefix[..ID_BYTES].copy_from_slice(&id.to_be_bytes());
        prefix[ID_BYTES..].copy_from_slice(&(len as u32).to_be_bytes());
        Ok(window.push(|out| match self.batching {
            Batching::Plain => message.write_to(&prefix, out),
            Batching::SubEntries { .. } => message.write_to(&prefix[ID_BYTES..], out),
            Batching::Filtered => {
                let head = out.buffer(before_length);
                head.put_u64(id);
                // Never null, which makes a broker that has dropped the publisher hang up.
                head.put_u16(label.filter_value.len() as u16);
                head.put_slice(label.filter_value.as_bytes());
                message.write_to(&prefix[ID_BYTES..], out);
            }
        }))
    }

    /// Appends every unsent message, in as few frames as `frame_max` allows.
    pub(super) fn write_batch(
        &mut self,
        publisher: u8,
        window: &mut Window,
        out: &mut WriteQueue,
        mut report: impl FnMut(Settled),
    ) {
        while let Some(run) = self.next_run(window) {
            let written = match self.batching {
                // Only a resend, to a node with a smaller frame_max, can be too large here.
                _ if run.bytes > self.max_run_bytes => Err(self.too_large(run.bytes)),
                Batching::SubEntries { compression, .. } => {
                    self.write_sub_entry(publisher, &run, compression, window, out)
                }
                Batching::Plain | Batching::Filtered => {
                    let version = if self.batching == Batching::Filtered { 2 } else { 1 };
                    Publish::put_header(version, publisher, run.count, run.bytes, out);
                    window.write(run.tickets.clone(), out);
                    Ok(())
                }
            };
            if let Err(error) = written {
                window.settle(run.tickets, &Err(error.with_fate(Fate::Unknown)), &mut report);
            }
        }
        window.end_batch();
    }

    /// Gives `outcome` to the messages that went out under `ids`.
    pub(super) fn settle(
        &self,
        ids: RangeInclusive<u64>,
        outcome: &Result<()>,
        window: &mut Window,
        mut report: impl FnMut(Settled),
    ) {
        for Tickets { mut start, end } in self.numbering.tickets(ids) {
            if let Some(sub_entry) = self.sub_entry_of(start) {
                start = sub_entry.start;
            }
            window.settle(start..end.min(window.next_to_send()), outcome, &mut report);
        }
    }

    pub(super) fn forget_settled(&mut self, window: &Window) {
        let oldest = window.tickets().start;
        self.numbering.forget_below(oldest);
        self.sub_entries.drain(..self.sub_entries.partition_point(|sent| sent.end <= oldest));
    }

    fn next_run(&mut self, window: &mut Window) -> Option<Run> {
        let Batching::SubEntries { max_messages, .. } = self.batching else {
            return window.next_run(usize::MAX, self.max_run_bytes);
        };
        let next = window.skip_settled();
        if let Some(sent) = self.sub_entry_of(next) {
            return window.next_run((sent.end.0 - next.0) as usize, usize::MAX);
        }
        let run = window.next_run(max_messages.into(), self.max_run_bytes)?;
        self.sub_entries.push_back(run.tickets.clone());
        Some(run)
    }

    fn sub_entry_of(&self, ticket: Ticket) -> Option<&Tickets> {
        let at = self.sub_entries.partition_point(|sent| sent.end <= ticket);
        self.sub_entries.get(at).filter(|sent| sent.contains(&ticket))
    }

    fn write_sub_entry(
        &self,
        publisher: u8,
        run: &Run,
        compression: Compression,
        window: &mut Window,
        out: &mut WriteQueue,
    ) -> Result<()> {
        let mut packed = None;
        if compression != Compression::None {
            let mut plain = WriteQueue::default();
            window.write(run.tickets.clone(), &mut plain);
            // What does not shrink goes as it is, so that the frame is sure to fit.
            packed = Some(compression.compress(&plain.copy_to_bytes(run.bytes))?)
                .filter(|packed| packed.len() < run.bytes);
        }
        let (compression, stored) = packed
            .as_ref()
            .map_or((Compression::None, run.bytes), |packed| (compression, packed.len()));
        Publish::put_header(1, publisher, 1, ID_BYTES + SubEntry::BYTES + stored, out);
        let head = out.buffer(ID_BYTES + SubEntry::BYTES);
        head.put_u64(self.numbering.automatic_id(Ticket(run.tickets.end.0 - 1)));
        SubEntry::new(compression, run.count as u16, run.bytes).put(stored, head);
        match packed {
            Some(packed) => out.put_shared(packed.into()),
            None => window.write(run.tickets.clone(), out),
        }
        Ok(())
    }

    fn check_label(&self, Label { id, filter_value }: Label<'_>) -> Result<()> {
        Err(Error::invalid(match self.batching {
            _ if id.is_some() && !self.is_named => {
                "a publishing id means nothing unless the producer has a name"
            }
            Batching::SubEntries { .. } if id.is_some() => {
                "a sub-entry has one id for all its messages, so they cannot have their own"
            }
            Batching::Filtered if filter_value.len() > i16::MAX as usize => {
                "a filter value may have at most 32767 bytes"
            }
            Batching::Plain | Batching::SubEntries { .. } if !filter_value.is_empty() => {
                "the producer was not opened for filter values"
            }
            _ => return Ok(()),
        }))
    }

    #[cold]
    fn too_large(&self, bytes: usize) -> Error {
        let room = self.max_run_bytes;
        let message = format!("it takes {bytes} bytes, and frame_max leaves room for {room}");
        Error::new(ErrorKind::TooLarge, message)
    }
}
