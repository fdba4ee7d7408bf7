//! Big-endian reads that fail instead of panicking.

use crate::{Error, ErrorKind};

/// Bytes that do not follow their format, and how.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub &'static str);

impl From<Malformed> for Error {
    fn from(malformed: Malformed) -> Self {
        Self::from_cause(ErrorKind::Protocol, malformed).context("malformed frame")
    }
}

/// A cursor over untrusted bytes.
#[derive(Debug, Clone)]
pub struct Reader<'a>(&'a [u8]);

const TRUNCATED: Malformed = Malformed("it ends in the middle of a field");

macro_rules! numbers {
    ($($number:ident)*) => {$(
        #[doc = concat!("The next `", stringify!($number), "`.")]
        #[inline]
        pub fn $number(&mut self) -> Result<$number, Malformed> {
            self.array().map($number::from_be_bytes)
        }
    )*};
}

impl<'a> Reader<'a> {
    /// A cursor at the start of `bytes`.
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    /// What has not been read.
    #[inline]
    pub fn rest(&self) -> &'a [u8] {
        self.0
    }

    /// Whether everything has been read.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The next `len` bytes.
    #[inline]
    pub fn take(&mut self, len: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..len).ok_or(TRUNCATED)
    }

    /// The next `len` bytes, which must be UTF-8.
    #[inline]
    pub fn text(&mut self, len: usize) -> Result<&'a str, Malformed> {
        str::from_utf8(self.take(len)?).map_err(|_| Malformed("a string is not UTF-8"))
    }

    /// The next `N` bytes.
    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (array, rest) = self.0.split_first_chunk().ok_or(TRUNCATED)?;
        self.0 = rest;
        Ok(*array)
    }

    numbers!(u8 u16 u32 u64 i8 i16 i32 i64 f32 f64);
}
