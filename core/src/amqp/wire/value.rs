//! The values of field tables, under RabbitMQ's type codes.

use super::field::{Unfit, read_long, write_long};
use super::{Array, Table, Text};
use crate::buffer::{Malformed, Reader};

/// A header or an argument.
///
/// ```
/// # use tickmq_core::amqp::Value;
/// assert_eq!(Value::from(7u8).as_i64(), Some(7));
/// assert_eq!(Value::from("eu").as_str(), Some("eu"));
/// ```
#[derive(Debug, Clone, PartialEq)]
#[allow(missing_docs, reason = "most variants are named after what they hold")]
pub enum Value<'a> {
    Void,
    Bool(bool),
    I8(i8),
    U8(u8),
    I16(i16),
    U16(u16),
    I32(i32),
    U32(u32),
    I64(i64),
    /// Must be finite to be sent.
    F32(f32),
    /// Must be finite to be sent.
    F64(f64),
    /// `value / 10^scale`. Clients disagree about its sign, so the bits are kept as they are.
    Decimal {
        scale: u8,
        value: u32,
    },
    /// Seconds since 1970.
    Timestamp(u64),
    /// A long string, which need not be UTF-8.
    Text(Text<'a>),
    /// A byte array.
    Bytes(&'a [u8]),
    Array(Array<'a>),
    Table(Table<'a>),
}

impl<'a> Value<'a> {
    /// An integer of any width.
    pub fn as_i64(&self) -> Option<i64> {
        Some(match *self {
            Self::I8(number) => number.into(),
            Self::U8(number) => number.into(),
            Self::I16(number) => number.into(),
            Self::U16(number) => number.into(),
            Self::I32(number) => number.into(),
            Self::U32(number) => number.into(),
            Self::I64(number) => number,
            _ => return None,
        })
    }

    /// A string that is UTF-8.
    pub fn as_str(&self) -> Option<&str> {
        if let Self::Text(text) = self { text.as_str() } else { None }
    }

    /// Reads a type code and its value, without looking inside an array or a table.
    pub(super) fn read(reader: &mut Reader<'a>) -> Result<Self, Malformed> {
        Ok(match reader.u8()? {
            b'V' => Self::Void,
            b't' => Self::Bool(reader.u8()? != 0),
            b'b' => Self::I8(reader.i8()?),
            b'B' => Self::U8(reader.u8()?),
            b's' => Self::I16(reader.i16()?),
            b'u' => Self::U16(reader.u16()?),
            b'I' => Self::I32(reader.i32()?),
            b'i' => Self::U32(reader.u32()?),
            b'l' | b'L' => Self::I64(reader.i64()?),
            b'f' => Self::F32(reader.f32()?),
            b'd' => Self::F64(reader.f64()?),
            b'D' => Self::Decimal { scale: reader.u8()?, value: reader.u32()? },
            b'T' => Self::Timestamp(reader.u64()?),
            b'S' => Self::Text(read_long(reader)?.into()),
            b'x' => Self::Bytes(read_long(reader)?),
            b'A' => Self::Array(Array::unchecked(read_long(reader)?)),
            b'F' => Self::Table(Table::unchecked(read_long(reader)?)),
            _ => return Err(Malformed("a field table holds an unknown type")),
        })
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) -> Result<(), Unfit> {
        let mut put = |code: u8, bytes: &[u8]| {
            out.push(code);
            if b"SxAF".contains(&code) {
                return write_long(bytes, out);
            }
            out.extend_from_slice(bytes);
            Ok(())
        };
        match self {
            Self::Void => put(b'V', &[]),
            Self::Bool(flag) => put(b't', &[u8::from(*flag)]),
            Self::I8(number) => put(b'b', &number.to_be_bytes()),
            Self::U8(number) => put(b'B', &number.to_be_bytes()),
            Self::I16(number) => put(b's', &number.to_be_bytes()),
            Self::U16(number) => put(b'u', &number.to_be_bytes()),
            Self::I32(number) => put(b'I', &number.to_be_bytes()),
            Self::U32(number) => put(b'i', &number.to_be_bytes()),
            Self::I64(number) => put(b'l', &number.to_be_bytes()),
            Self::F32(number) if number.is_finite() => put(b'f', &number.to_be_bytes()),
            Self::F64(number) if number.is_finite() => put(b'd', &number.to_be_bytes()),
            // Erlang has no such floats, so RabbitMQ would drop the connection.
            Self::F32(_) | Self::F64(_) => Err("a number in it is NaN or infinite"),
            Self::Decimal { scale, value } => {
                let [v0, v1, v2, v3] = value.to_be_bytes();
                put(b'D', &[*scale, v0, v1, v2, v3])
            }
            Self::Timestamp(seconds) => put(b'T', &seconds.to_be_bytes()),
            Self::Text(text) => put(b'S', text.as_bytes()),
            Self::Bytes(bytes) => put(b'x', bytes),
            Self::Array(array) => put(b'A', array.encoded()?),
            Self::Table(table) => put(b'F', table.encoded()?),
        }
    }
}

macro_rules! value_from {
    ($($source:ty => $variant:ident,)*) => {$(
        impl<'a> From<$source> for Value<'a> {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

value_from! {
    bool => Bool,
    i8 => I8,
    u8 => U8,
    i16 => I16,
    u16 => U16,
    i32 => I32,
    u32 => U32,
    i64 => I64,
    f32 => F32,
    f64 => F64,
    &'a str => Text,
    &'a String => Text,
    String => Text,
    Text<'a> => Text,
    &'a [u8] => Bytes,
    Array<'a> => Array,
    Table<'a> => Table,
    &'a Table<'_> => Table,
}
