//! Where a connection's bytes land.

use bytes::BytesMut;

use super::pool::Pool;

const MIN_BYTES: usize = 8 << 10;
const MIN_READ_BYTES: usize = 2 << 10;

/// A buffer that frames are split off, sized by the traffic that it has seen.
///
/// It grows only as bytes really arrive, never on the word of a length field, and it reuses an
/// allocation once every slice of it is dropped.
#[derive(Debug, Default)]
pub struct ReadBuffer {
    bytes: BytesMut,
    pool: Pool,
    /// The most that was waiting at once, fading as smaller reads follow.
    peak_bytes: usize,
}

impl ReadBuffer {
    /// The buffer, with spare capacity for one read.
    pub fn for_reading(&mut self) -> &mut BytesMut {
        self.pool.rewind(&mut self.bytes);
        let (held, capacity) = (self.bytes.len(), self.bytes.capacity());
        // Moving a frame that has hardly begun costs less than moving it when nearly whole.
        let next_frame_will_not_fit = capacity < self.peak_bytes && held < self.peak_bytes / 2;
        if capacity - held < MIN_READ_BYTES || next_frame_will_not_fit {
            let size = (self.peak_bytes.max(held) * 3 / 2).max(MIN_BYTES).next_power_of_two();
            self.pool.renew(&mut self.bytes, size);
        }
        &mut self.bytes
    }

    /// Appends `bytes` as if they had been read.
    pub fn put_slice(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let buffer = self.for_reading();
            let (now, later) = bytes.split_at(bytes.len().min(buffer.capacity() - buffer.len()));
            buffer.extend_from_slice(now);
            bytes = later;
        }
    }

    /// The bytes read so far, to take frames from.
    pub fn filled(&mut self) -> &mut BytesMut {
        self.peak_bytes = self.bytes.len().max(self.peak_bytes - self.peak_bytes / 64);
        &mut self.bytes
    }
}
