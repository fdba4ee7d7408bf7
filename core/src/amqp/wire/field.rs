//! The field types that methods and properties are made of.

use std::fmt;

use super::{DEFAULT_MAX_NESTING, Table, Text};
use crate::buffer::{Malformed, Reader};
use crate::{Error, Result};

/// A long string that holds credentials, which `Debug` hides.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Hidden<'a>(pub &'a [u8]);

impl fmt::Debug for Hidden<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

/// Why a value has no encoding that a broker accepts.
pub(super) type Unfit = &'static str;

pub(super) const TOO_LONG: Unfit = "it is longer than 255 bytes";

pub(super) trait Field<'a>: Sized {
    fn read(from: &mut Decoder<'a>) -> Result<Self, Malformed>;
    fn write(&self, to: &mut Encoder<'_>) -> Result<(), Unfit>;
}

/// Reads fields, of which adjacent bits share an octet.
pub(super) struct Decoder<'a> {
    reader: Reader<'a>,
    /// The unread bits of the last octet, and how many bytes followed it.
    bits: Option<(u8, usize)>,
    /// With `None`, nothing inside a table is checked.
    max_nesting: Option<usize>,
}

impl<'a> Decoder<'a> {
    #[inline]
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        Self::within(bytes, Some(DEFAULT_MAX_NESTING))
    }

    #[inline]
    pub(super) fn within(bytes: &'a [u8], max_nesting: Option<usize>) -> Self {
        Self { reader: Reader::new(bytes), bits: None, max_nesting }
    }

    #[inline]
    pub(super) fn field<F: Field<'a>>(&mut self) -> Result<F, Malformed> {
        F::read(self)
    }
}

/// Writes fields, of which adjacent bits share an octet.
pub(super) struct Encoder<'o> {
    out: &'o mut Vec<u8>,
    /// The next bit of the last octet, and the length of `out` with that octet.
    bits: Option<(u8, usize)>,
}

impl<'o> Encoder<'o> {
    #[inline]
    pub(super) fn new(out: &'o mut Vec<u8>) -> Self {
        Self { out, bits: None }
    }

    #[inline]
    pub(super) fn field<'a>(&mut self, name: &str, value: &impl Field<'a>) -> Result<()> {
        value.write(self).map_err(|why| unfit(name, why))
    }
}

#[cold]
fn unfit(name: &str, why: Unfit) -> Error {
    Error::invalid(format!("the {} cannot be sent: {why}", name.replace('_', " ")))
}

macro_rules! number_fields {
    ($($number:ident)*) => {$(
        impl Field<'_> for $number {
            #[inline]
            fn read(from: &mut Decoder<'_>) -> Result<Self, Malformed> {
                from.reader.$number()
            }

            #[inline]
            fn write(&self, to: &mut Encoder<'_>) -> Result<(), Unfit> {
                to.out.extend_from_slice(&self.to_be_bytes());
                Ok(())
            }
        }
    )*};
}

number_fields!(u8 u16 u32 u64);

impl Field<'_> for bool {
    #[inline]
    fn read(from: &mut Decoder<'_>) -> Result<Self, Malformed> {
        let bits = match from.bits {
            Some((bits, left)) if left == from.reader.rest().len() => bits,
            _ => from.reader.u8()?,
        };
        from.bits = Some((bits >> 1, from.reader.rest().len()));
        Ok(bits & 1 == 1)
    }

    #[inline]
    fn write(&self, to: &mut Encoder<'_>) -> Result<(), Unfit> {
        let bit = match to.bits {
            Some((bit, len)) if len == to.out.len() => bit,
            _ => {
                to.out.push(0);
                0
            }
        };
        let len = to.out.len();
        to.out[len - 1] |= u8::from(*self) << bit;
        to.bits = Some((bit + 1, len));
        Ok(())
    }
}

impl<'a> Field<'a> for Text<'a> {
    #[inline]
    fn read(from: &mut Decoder<'a>) -> Result<Self, Malformed> {
        read_short(&mut from.reader).map(Text::from)
    }

    #[inline]
    fn write(&self, to: &mut Encoder<'_>) -> Result<(), Unfit> {
        write_short(self.as_bytes(), to.out)
    }
}

impl<'a> Field<'a> for &'a [u8] {
    fn read(from: &mut Decoder<'a>) -> Result<Self, Malformed> {
        read_long(&mut from.reader)
    }

    fn write(&self, to: &mut Encoder<'_>) -> Result<(), Unfit> {
        write_long(self, to.out)
    }
}

impl<'a> Field<'a> for Hidden<'a> {
    fn read(from: &mut Decoder<'a>) -> Result<Self, Malformed> {
        from.field().map(Self)
    }

    fn write(&self, to: &mut Encoder<'_>) -> Result<(), Unfit> {
        self.0.write(to)
    }
}

impl<'a> Field<'a> for Table<'a> {
    fn read(from: &mut Decoder<'a>) -> Result<Self, Malformed> {
        let bytes = from.field()?;
        from.max_nesting
            .map_or(Ok(Table::unchecked(bytes)), |most| Table::decode_within(bytes, most))
    }

    fn write(&self, to: &mut Encoder<'_>) -> Result<(), Unfit> {
        write_long(self.encoded()?, to.out)
    }
}

#[inline]
pub(super) fn read_short<'a>(reader: &mut Reader<'a>) -> Result<&'a [u8], Malformed> {
    let len = reader.u8()?;
    reader.take(len.into())
}

pub(super) fn read_long<'a>(reader: &mut Reader<'a>) -> Result<&'a [u8], Malformed> {
    let len = reader.u32()?;
    reader.take(len as usize)
}

#[inline]
pub(super) fn write_short(bytes: &[u8], out: &mut Vec<u8>) -> Result<(), Unfit> {
    out.push(u8::try_from(bytes.len()).map_err(|_| TOO_LONG)?);
    out.extend_from_slice(bytes);
    Ok(())
}

pub(super) fn write_long(bytes: &[u8], out: &mut Vec<u8>) -> Result<(), Unfit> {
    let len = u32::try_from(bytes.len()).map_err(|_| "it is longer than 4 GiB")?;
    out.extend_from_slice(&len.to_be_bytes());
    out.extend_from_slice(bytes);
    Ok(())
}
