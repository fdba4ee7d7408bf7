//! The framing that all AMQP 1.0 values share: a type code, which implies a width or a size field.

use bytes::BufMut;

use crate::buffer::{Malformed, Reader};

pub(super) const DESCRIBED: u8 = 0x00;
pub(super) const NULL: u8 = 0x40;
pub(super) const EMPTY_LIST: u8 = 0x45;
pub(super) const SMALL_ULONG: u8 = 0x53;
pub(super) const BINARY: u8 = 0xa0;
pub(super) const STRING: u8 = 0xa1;
pub(super) const SYMBOL: u8 = 0xa3;
pub(super) const LIST: u8 = 0xc0;
pub(super) const MAP: u8 = 0xc1;
pub(super) const ARRAY: u8 = 0xe0;
/// Set in the codes from [`BINARY`] up when their size and count take four bytes, not one.
pub(super) const WIDE: u8 = 0x10;

pub(super) const UNKNOWN_TYPE: Malformed = Malformed("a value has an unknown type code");

/// A value whose extent is known and whose content has not been looked at.
#[derive(Debug, Clone, Copy)]
pub(super) struct Raw<'a> {
    pub(super) code: u8,
    /// What follows the code and the size field.
    pub(super) content: &'a [u8],
}

impl<'a> Raw<'a> {
    #[inline]
    pub(super) fn read(reader: &mut Reader<'a>) -> Result<Self, Malformed> {
        match reader.u8()? {
            DESCRIBED => Self::read_described(reader),
            code => Self::read_bare(code, reader),
        }
    }

    /// Reads a value whose code came earlier, as in an array.
    #[inline]
    pub(super) fn read_bare(code: u8, reader: &mut Reader<'a>) -> Result<Self, Malformed> {
        let len = match code >> 4 {
            0xa | 0xc | 0xe => reader.u8()?.into(),
            0xb | 0xd | 0xf => reader.u32()? as usize,
            0x4 => 0,
            class @ 0x5..=0x9 => 1 << (class - 5),
            _ => return Err(UNKNOWN_TYPE),
        };
        Ok(Self { code, content: reader.take(len)? })
    }

    /// Counts the values still owed instead of recursing, so that no input can exhaust the stack.
    fn read_described(reader: &mut Reader<'a>) -> Result<Self, Malformed> {
        let start = reader.rest();
        let mut owed = 2_usize;
        while owed > 0 {
            match reader.u8()? {
                DESCRIBED => owed += 1,
                code => owed -= Self::read_bare(code, reader).map(|_| 1)?,
            }
        }
        Ok(Self { code: DESCRIBED, content: &start[..start.len() - reader.rest().len()] })
    }

    /// The code, with the two sizes of a variable-width type taken as one.
    #[inline]
    pub(super) fn family(self) -> u8 {
        match self.code {
            EMPTY_LIST => LIST,
            BINARY.. => self.code & !WIDE,
            code => code,
        }
    }

    /// The count and the items of a list, map or array.
    #[inline]
    pub(super) fn counted(self) -> Result<(usize, &'a [u8]), Malformed> {
        let mut reader = Reader::new(self.content);
        let count = match self.code {
            EMPTY_LIST => 0,
            code if code & WIDE == 0 => reader.u8()?.into(),
            _ => reader.u32()? as usize,
        };
        Ok((count, reader.rest()))
    }

    /// Whether this is the string or symbol `name`.
    #[inline]
    pub(super) fn is_named(self, name: &str) -> bool {
        matches!(self.family(), STRING | SYMBOL) && self.content == name.as_bytes()
    }
}

/// The code of `family` whose size field can hold `size`.
#[inline]
pub(super) fn code_for_size(family: u8, size: usize) -> u8 {
    if size <= u8::MAX.into() { family } else { family | WIDE }
}

/// The width of the size and count fields of the variable-width `code`.
#[inline]
pub(super) fn size_width(code: u8) -> usize {
    if code & WIDE == 0 { 1 } else { 4 }
}

/// Writes a size or count field of the variable-width `code`.
#[inline]
pub(super) fn put_size(code: u8, size: usize, out: &mut impl BufMut) {
    if code & WIDE == 0 { out.put_u8(size as u8) } else { out.put_u32(size as u32) }
}

/// Writes what stands between the code of a list, map or array and its items.
#[inline]
pub(super) fn put_size_and_count(code: u8, items_len: usize, count: usize, out: &mut impl BufMut) {
    put_size(code, size_width(code) + items_len, out);
    put_size(code, count, out);
}
