//! The Snappy framing format, as one endless stream each way.

use std::io::{self, Read, Write};

use bytes::buf::Reader;
use bytes::{Buf, Bytes, BytesMut};
use snap::read::FrameDecoder;
use snap::write::FrameEncoder;

use super::{Transform, corrupt};
use crate::Result;
use crate::buffer::{ReadBuffer, WriteQueue};

const MAX_PLAIN_BYTES: usize = 64 << 10;

pub(super) struct SnappyLayer {
    /// Is given whole chunks only, since it cannot resume inside one.
    decoder: FrameDecoder<Reader<Bytes>>,
    encoder: FrameEncoder<Vec<u8>>,
    plain: Vec<u8>,
}

impl SnappyLayer {
    pub(super) fn new() -> Self {
        Self {
            decoder: FrameDecoder::new(Bytes::new().reader()),
            encoder: FrameEncoder::new(Vec::new()),
            plain: vec![0; MAX_PLAIN_BYTES],
        }
    }

    fn compress(&mut self, input: &mut WriteQueue, output: &mut WriteQueue) -> io::Result<()> {
        while !input.is_empty() {
            let piece = input.chunk();
            let taken = self.encoder.write(&piece[..piece.len().min(MAX_PLAIN_BYTES)])?;
            input.advance(taken);
            if input.is_empty() {
                self.encoder.flush()?;
            }
            output.put_slice(self.encoder.get_ref());
            self.encoder.get_mut().clear();
        }
        Ok(())
    }
}

impl Transform for SnappyLayer {
    fn decode(&mut self, input: &mut BytesMut, output: &mut ReadBuffer) -> Result<bool> {
        let Some(&[_, low, middle, high]) = input.first_chunk() else { return Ok(false) };
        let len = u32::from_le_bytes([low, middle, high, 0]) as usize;
        if len > 4 + snap::raw::max_compress_len(MAX_PLAIN_BYTES) {
            return Err(corrupt("Snappy", io::Error::other("a chunk is too long")));
        }
        if input.len() < 4 + len {
            return Ok(false);
        }
        *self.decoder.get_mut() = input.split_to(4 + len).freeze().reader();
        let count = self.decoder.read(&mut self.plain).map_err(|error| corrupt("Snappy", error))?;
        output.put_slice(&self.plain[..count]);
        Ok(true)
    }

    fn encode(&mut self, input: &mut WriteQueue, output: &mut WriteQueue) -> Result<()> {
        self.compress(input, output).map_err(|error| corrupt("Snappy", error))
    }
}

// The buffers may hold a password.
impl std::fmt::Debug for SnappyLayer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("SnappyLayer")
    }
}
