//! Raw DEFLATE, as one endless stream each way.

use std::io;

use bytes::{Buf, BytesMut};
use flate2::{Compress, Compression, Decompress, FlushCompress, FlushDecompress, Status};

use super::{Transform, corrupt};
use crate::Result;
use crate::buffer::{ReadBuffer, WriteQueue};

const STEP_BYTES: usize = 64 << 10;

pub(super) struct DeflateLayer {
    inflater: Decompress,
    deflater: Compress,
    step: Vec<u8>,
}

impl DeflateLayer {
    pub(super) fn new(level: u8) -> Self {
        Self {
            inflater: Decompress::new(false),
            deflater: Compress::new(Compression::new(level.clamp(1, 9).into()), false),
            step: vec![0; STEP_BYTES],
        }
    }

    /// Compresses some of `plain`, and returns how many bytes it took and how many it made.
    fn deflate(
        &mut self,
        plain: &[u8],
        flush: FlushCompress,
        output: &mut WriteQueue,
    ) -> Result<(usize, usize)> {
        let Self { deflater, step, .. } = self;
        let (taken, made) = (deflater.total_in(), deflater.total_out());
        deflater.compress(plain, step, flush).map_err(|error| corrupt("DEFLATE", error.into()))?;
        let made = (deflater.total_out() - made) as usize;
        output.put_slice(&step[..made]);
        Ok(((deflater.total_in() - taken) as usize, made))
    }
}

impl Transform for DeflateLayer {
    fn decode(&mut self, input: &mut BytesMut, output: &mut ReadBuffer) -> Result<bool> {
        let Self { inflater, step, .. } = self;
        let (taken, made) = (inflater.total_in(), inflater.total_out());
        let status = inflater
            .decompress(input, step, FlushDecompress::None)
            .map_err(|error| corrupt("DEFLATE", error.into()))?;
        let (taken, made) = (inflater.total_in() - taken, inflater.total_out() - made);
        input.advance(taken as usize);
        output.put_slice(&step[..made as usize]);
        if status == Status::StreamEnd && made == 0 && !input.is_empty() {
            return Err(corrupt("DEFLATE", io::Error::other("bytes follow its final block")));
        }
        Ok(taken + made > 0)
    }

    fn encode(&mut self, input: &mut WriteQueue, output: &mut WriteQueue) -> Result<()> {
        if input.is_empty() {
            return Ok(());
        }
        while !input.is_empty() {
            let (taken, _) = self.deflate(input.chunk(), FlushCompress::None, output)?;
            input.advance(taken);
        }
        // nsqd runs nothing that ends in a partial flush.
        while self.deflate(&[], FlushCompress::Sync, output)?.1 == STEP_BYTES {}
        Ok(())
    }
}

// The buffers may hold a password.
impl std::fmt::Debug for DeflateLayer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("DeflateLayer")
    }
}
