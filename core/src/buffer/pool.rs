//! Reuse of buffers whose slices have all been dropped.

use std::collections::VecDeque;
use std::mem;

use bytes::BytesMut;

/// Enough for twice a default window, past which buffers go back to the allocator, but for one.
const MAX_POOLED_BYTES: usize = 20 << 20;
const GROW_IN_PLACE_FROM_BYTES: usize = 128 << 10;

/// Empty handles to allocations that slices may still point into, with their sizes.
#[derive(Debug, Default)]
pub(super) struct Pool {
    retired: VecDeque<(BytesMut, usize)>,
    retired_bytes: usize,
    current_bytes: usize,
}

impl Pool {
    /// The size of the allocation that [`Pool::renew`] last gave out.
    pub(super) fn current_bytes(&self) -> usize {
        self.current_bytes
    }

    /// Whether several buffers of the current size have been retired, and all are still in use.
    pub(super) fn is_outgrown(&mut self) -> bool {
        let mut usable = self.retired.iter_mut().filter(|(_, bytes)| *bytes >= self.current_bytes);
        let in_use = usable.try_fold(0, |count, (buffer, bytes)| {
            (!buffer.try_reclaim(*bytes)).then_some(count + 1)
        });
        in_use >= Some(2)
    }

    /// Leaves the retired buffers to be freed with their last slice.
    pub(super) fn forget_retired(&mut self) {
        self.retired.clear();
        self.retired_bytes = 0;
    }

    /// Moves the contents of `buffer` to the start of its allocation, if that is free and they are
    /// few, so that the same memory serves again while it is in the cache.
    pub(super) fn rewind(&self, buffer: &mut BytesMut) {
        let passed = self.current_bytes.saturating_sub(buffer.capacity());
        if passed > 2 * buffer.len() {
            let _ = buffer.try_reclaim(self.current_bytes - buffer.len());
        }
    }

    /// Moves the contents of `buffer` to the start of an allocation of at least `size` bytes.
    pub(super) fn renew(&mut self, buffer: &mut BytesMut, size: usize) {
        if buffer.try_reclaim(size.saturating_sub(buffer.len())) {
            return;
        }
        // The allocator grows a large buffer in place, with no copy and no page touched twice.
        if buffer.len() >= GROW_IN_PLACE_FROM_BYTES && buffer.capacity() == self.current_bytes {
            buffer.reserve(size - buffer.len());
            self.current_bytes = buffer.capacity();
            return;
        }
        let (mut fresh, fresh_bytes) =
            self.take_free(size).unwrap_or_else(|| (BytesMut::with_capacity(size), size));
        fresh.extend_from_slice(buffer);
        buffer.clear();
        let old = mem::replace(buffer, fresh);
        let old_bytes = mem::replace(&mut self.current_bytes, fresh_bytes);
        if old_bytes >= size {
            self.retired.push_back((old, old_bytes));
            self.retired_bytes += old_bytes;
        }
        while self.retired_bytes > MAX_POOLED_BYTES && self.retired.len() > 1 {
            self.take(0);
        }
    }

    /// Prefers the buffer used last, which is the likeliest to be in the cache.
    fn take_free(&mut self, size: usize) -> Option<(BytesMut, usize)> {
        let is_free =
            |(buffer, bytes): &mut (BytesMut, usize)| *bytes >= size && buffer.try_reclaim(*bytes);
        let at = self.retired.iter_mut().rposition(is_free)?;
        self.take(at)
    }

    fn take(&mut self, at: usize) -> Option<(BytesMut, usize)> {
        self.retired.remove(at).inspect(|(_, bytes)| self.retired_bytes -= bytes)
    }
}
