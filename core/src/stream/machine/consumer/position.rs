//! Where in its stream a consumer is, so that a new subscription neither skips nor repeats.

use crate::stream::wire::{ChunkHeader, Offset};
use crate::{Error, ErrorKind, Result};

#[derive(Debug, Clone)]
pub(super) struct Position {
    start: Offset,
    /// What `Next` or `Last` meant when the consumer opened: the last chunk, if there was one.
    anchor: Option<Option<u64>>,
    /// The offsets received since the start.
    received: Option<std::ops::Range<u64>>,
    latest: Option<ChunkHeader>,
    /// The latest chunk of an earlier subscription, by which to recognise the stream.
    landmark: Option<ChunkHeader>,
}

impl Position {
    pub(super) fn new(start: Offset) -> Self {
        Self { start, anchor: None, received: None, latest: None, landmark: None }
    }

    pub(super) fn anchor(&mut self, last_chunk: Option<u64>) {
        self.anchor = Some(last_chunk);
    }

    pub(super) fn restart(&mut self, start: Offset) {
        *self = Self { latest: self.latest, landmark: self.landmark, ..Self::new(start) };
    }

    /// A new subscription may be to another stream of the same name.
    pub(super) fn set_landmark(&mut self) {
        self.landmark = self.latest;
    }

    /// After a corrupt chunk, whose header may be wrong too.
    pub(super) fn forget_latest(&mut self) {
        self.latest = None;
    }

    /// Goes back to the first message that was received, or would have been.
    pub(super) fn rewind(&mut self) {
        if let Some(received) = self.received.take() {
            self.restart(Offset::At(received.start));
        }
    }

    /// For a first subscription.
    pub(super) fn start(&self) -> Offset {
        overlapping(self.start)
    }

    /// For any later one.
    pub(super) fn resumption(&self) -> Offset {
        match (&self.received, self.anchor) {
            (Some(received), _) => overlapping(Offset::At(received.end)),
            (None, Some(last_chunk)) => last_chunk.map_or(Offset::First, Offset::At),
            (None, None) => self.start(),
        }
    }

    /// The first offset in a chunk that is new, if any is.
    pub(super) fn first_wanted(
        &mut self,
        chunk: &ChunkHeader,
        max_inflated_bytes: usize,
    ) -> Result<Option<u64>> {
        // Each message takes at least its length field. To go on would skip every offset claimed.
        if chunk.records as usize > max_inflated_bytes.max(chunk.data_len as usize) / 4 {
            let message = format!(
                "a chunk claims {} messages, more than fit in it or in max_inflated_bytes",
                chunk.records
            );
            return Err(Error::new(ErrorKind::Protocol, message));
        }
        let floor = match (&self.received, self.start, self.anchor) {
            (Some(received), ..) => received.end,
            (None, Offset::At(offset), _) => offset,
            (None, Offset::Next, Some(Some(last))) if chunk.first_offset <= last => u64::MAX,
            _ => 0,
        };
        self.latest.get_or_insert(*chunk);
        if self.landmark.is_some_and(|known| is_of_another_stream(chunk, &known, floor)) {
            return Err(Error::new(
                ErrorKind::NotFound,
                "the stream was deleted and created again",
            ));
        }
        Ok(Some(floor.max(chunk.first_offset)).filter(|&first| first < chunk.end_offset()))
    }

    pub(super) fn advance(&mut self, chunk: &ChunkHeader, first_wanted: u64) {
        self.received.get_or_insert(first_wanted..first_wanted).end = chunk.end_offset();
        self.latest = Some(*chunk);
    }
}

/// Starts one message early, so that the chunk that holds it shows which stream this is.
fn overlapping(start: Offset) -> Offset {
    match start {
        Offset::At(offset) => Offset::At(offset.saturating_sub(1)),
        other => other,
    }
}

fn is_of_another_stream(chunk: &ChunkHeader, known: &ChunkHeader, floor: u64) -> bool {
    let identity = |it: &ChunkHeader| (it.first_offset, it.records, it.timestamp_ms);
    if chunk.first_offset >= known.end_offset() {
        false
    } else if chunk.end_offset() > known.first_offset {
        identity(chunk) != identity(known)
    } else {
        // A replica that lags also sends less than was asked for, but with older times.
        chunk.end_offset() < floor
            && chunk.epoch <= known.epoch
            && chunk.timestamp_ms > known.timestamp_ms
    }
}
