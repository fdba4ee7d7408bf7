//! The field types that frames are made of.

use bytes::{BufMut, BytesMut};

use super::Code;
use crate::buffer::{Malformed, Reader};
use crate::{Error, ErrorKind, Result, Secret};

/// String keys and values, in wire order.
pub type Map = Vec<(String, String)>;

/// What the broker sends to continue a SASL exchange.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Challenge(pub Vec<u8>);

pub(super) trait Field: Sized {
    /// Fails for a value too long for its length prefix.
    fn put(&self, out: &mut BytesMut) -> Result<()>;
    fn get(reader: &mut Reader<'_>) -> Result<Self, Malformed>;
}

/// Implements [`Field`] for a struct whose fields follow each other on the wire.
macro_rules! record {
    ($name:ident { $($field:ident),* }) => {
        impl $crate::stream::wire::field::Field for $name {
            fn put(&self, out: &mut bytes::BytesMut) -> $crate::Result<()> {
                $(self.$field.put(out)?;)*
                Ok(())
            }

            fn get(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
                Ok(Self { $($field: Field::get(reader)?),* })
            }
        }
    };
}
pub(super) use record;

macro_rules! numbers {
    ($($number:ident)*) => {$(
        impl Field for $number {
            fn put(&self, out: &mut BytesMut) -> Result<()> {
                out.put_slice(&self.to_be_bytes());
                Ok(())
            }

            #[inline]
            fn get(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
                reader.$number()
            }
        }
    )*};
}

numbers!(u8 u16 u32 u64 i16 i32 i64);

impl Field for bool {
    fn put(&self, out: &mut BytesMut) -> Result<()> {
        u8::from(*self).put(out)
    }

    fn get(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok(reader.u8()? != 0)
    }
}

impl Field for Code {
    fn put(&self, out: &mut BytesMut) -> Result<()> {
        self.0.put(out)
    }

    fn get(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        reader.u16().map(Self)
    }
}

impl Field for String {
    fn put(&self, out: &mut BytesMut) -> Result<()> {
        put_length::<i16>(self.len(), out)?;
        out.put_slice(self.as_bytes());
        Ok(())
    }

    fn get(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        get_nullable_text(reader)?.ok_or(Malformed("a string is null"))
    }
}

impl Field for Secret {
    fn put(&self, out: &mut BytesMut) -> Result<()> {
        put_length::<i32>(self.expose().len(), out)?;
        out.put_slice(self.expose());
        Ok(())
    }

    fn get(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        let len = usize::try_from(reader.i32()?).unwrap_or(0);
        Ok(reader.take(len)?.to_vec().into())
    }
}

impl Field for Challenge {
    fn put(&self, out: &mut BytesMut) -> Result<()> {
        put_length::<i16>(self.0.len(), out)?;
        out.put_slice(&self.0);
        Ok(())
    }

    // The server writes a 16-bit length where the specification has 32 bits.
    fn get(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        let is_short = usize::from(reader.clone().u16()?) + 2 == reader.rest().len();
        let len = if is_short { reader.u16()?.into() } else { reader.u32()? };
        Ok(Self(reader.take(len as usize)?.to_vec()))
    }
}

impl<T: Field> Field for Vec<T> {
    fn put(&self, out: &mut BytesMut) -> Result<()> {
        put_length::<i32>(self.len(), out)?;
        self.iter().try_for_each(|item| item.put(out))
    }

    // Collecting results reserves nothing, so a false count runs out of bytes first.
    fn get(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        (0..reader.u32()?).map(|_| T::get(reader)).collect()
    }
}

impl<A: Field, B: Field> Field for (A, B) {
    fn put(&self, out: &mut BytesMut) -> Result<()> {
        self.0.put(out)?;
        self.1.put(out)
    }

    fn get(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok((A::get(reader)?, B::get(reader)?))
    }
}

/// A last field that the frame may end before.
impl<T: Field> Field for Option<T> {
    fn put(&self, out: &mut BytesMut) -> Result<()> {
        self.as_ref().map_or(Ok(()), |value| value.put(out))
    }

    fn get(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        (!reader.is_empty()).then(|| T::get(reader)).transpose()
    }
}

pub(super) fn get_nullable_text(reader: &mut Reader<'_>) -> Result<Option<String>, Malformed> {
    let len = usize::try_from(reader.i16()?).ok();
    len.map(|len| reader.text(len).map(str::to_owned)).transpose()
}

pub(super) fn put_length<N: Field + TryFrom<usize>>(len: usize, out: &mut BytesMut) -> Result<()> {
    let too_long =
        |_| Error::new(ErrorKind::TooLarge, format!("a field of {len} bytes is too long"));
    N::try_from(len).map_err(too_long)?.put(out)
}
