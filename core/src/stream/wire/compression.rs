//! The codecs of sub-entry batches, in the formats that the Java client uses.

#[cfg(any(feature = "gzip", feature = "snappy", feature = "lz4"))]
use std::io::Write;
use std::io::{self, Read};

use crate::{Error, ErrorKind, Result};

/// How a sub-entry batch is compressed. Each codec needs the feature of its name.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Compression {
    /// Not compressed.
    #[default]
    None = 0,
    /// One gzip member.
    Gzip = 1,
    /// The Snappy framing format.
    Snappy = 2,
    /// One LZ4 frame.
    Lz4 = 3,
    /// One Zstandard frame.
    Zstd = 4,
}

impl Compression {
    /// The compression with this number on the wire.
    pub fn from_codec(codec: u8) -> Option<Self> {
        let all = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];
        all.get(usize::from(codec)).copied()
    }

    /// Compresses `plain`.
    pub fn compress(self, plain: &[u8]) -> Result<Vec<u8>> {
        #[allow(unused_variables, reason = "a build may have no codec")]
        let packed = || Vec::<u8>::with_capacity(plain.len() / 2);
        let compressed: io::Result<Vec<u8>> = match self {
            Self::None => Ok(plain.to_vec()),
            #[cfg(feature = "gzip")]
            Self::Gzip => {
                let mut encoder =
                    flate2::write::GzEncoder::new(packed(), flate2::Compression::new(2));
                encoder.write_all(plain).and_then(|()| encoder.finish())
            }
            #[cfg(feature = "snappy")]
            Self::Snappy => {
                let mut encoder = snap::write::FrameEncoder::new(packed());
                let written = encoder.write_all(plain);
                written.and_then(|()| encoder.into_inner().map_err(|error| error.into_error()))
            }
            #[cfg(feature = "lz4")]
            Self::Lz4 => {
                use lz4_flex::frame::{BlockSize, FrameEncoder, FrameInfo};
                let format = FrameInfo::new().block_size(BlockSize::Max64KB);
                let mut encoder = FrameEncoder::with_frame_info(format, packed());
                encoder.write_all(plain).and_then(|()| Ok(encoder.finish()?))
            }
            #[cfg(feature = "zstd")]
            Self::Zstd => zstd::bulk::compress(plain, 1),
            #[allow(unreachable_patterns, reason = "a build may have every codec")]
            _ => return Err(self.missing_feature()),
        };
        compressed.map_err(|error| Error::from_cause(ErrorKind::InvalidInput, error))
    }

    /// Decompresses `packed`, which must give exactly `len` bytes. Memory grows only with what
    /// really comes out, and never past `len`.
    pub fn decompress(self, packed: &[u8], len: usize) -> Result<Vec<u8>> {
        let likely_len = len.min(packed.len().saturating_mul(32));
        let read_all = |decoder: &mut dyn Read| {
            let mut plain = Vec::with_capacity(likely_len + 1);
            decoder.take(len as u64 + 1).read_to_end(&mut plain).map(|_| plain)
        };
        let plain = match self {
            Self::None => read_all(&mut &*packed),
            #[cfg(feature = "gzip")]
            Self::Gzip => read_all(&mut flate2::bufread::MultiGzDecoder::new(packed)),
            #[cfg(feature = "snappy")]
            Self::Snappy => read_all(&mut snap::read::FrameDecoder::new(packed)),
            #[cfg(feature = "lz4")]
            Self::Lz4 => read_all(&mut lz4_flex::frame::FrameDecoder::new(packed)),
            #[cfg(feature = "zstd")]
            Self::Zstd => decompress_zstd(packed, likely_len, len),
            #[allow(unreachable_patterns, reason = "a build may have every codec")]
            _ => return Err(self.missing_feature()),
        };
        match plain {
            Ok(plain) if plain.len() == len => Ok(plain),
            Ok(_) => {
                Err(Error::new(ErrorKind::BadMessage, "it does not inflate to its stated size"))
            }
            Err(error) => Err(Error::from_cause(ErrorKind::BadMessage, error)),
        }
    }

    fn missing_feature(self) -> Error {
        let feature = format!("{self:?}").to_ascii_lowercase();
        Error::new(
            ErrorKind::Unsupported,
            format!("tickmq was built without the feature `{feature}`"),
        )
    }
}

/// Decodes in one pass, into twice the room if that runs out. The streaming decoder would allocate
/// whatever window the frame names, up to 128 MiB.
#[cfg(feature = "zstd")]
fn decompress_zstd(packed: &[u8], mut room: usize, max_room: usize) -> io::Result<Vec<u8>> {
    use zstd::zstd_safe::zstd_sys::ZSTD_ErrorCode::ZSTD_error_dstSize_tooSmall;
    use zstd::zstd_safe::{decompress, get_error_name};
    const OUT_OF_ROOM: usize = (ZSTD_error_dstSize_tooSmall as usize).wrapping_neg();
    loop {
        let mut plain = Vec::with_capacity(room);
        match decompress(&mut plain, packed) {
            Ok(_) => return Ok(plain),
            Err(OUT_OF_ROOM) if room < max_room => room = room.saturating_mul(2).min(max_room),
            Err(code) => return Err(io::Error::other(get_error_name(code))),
        }
    }
}
