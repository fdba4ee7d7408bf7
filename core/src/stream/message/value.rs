//! The AMQP 1.0 type system.

use std::borrow::Cow;
use std::time::{Duration, SystemTime};

use super::compound::{Array, Described, List, Map, Nesting};
use super::encoding::{
    ARRAY, BINARY, DESCRIBED, LIST, MAP, NULL, Raw, SMALL_ULONG, STRING, SYMBOL, UNKNOWN_TYPE,
    WIDE, code_for_size, put_size,
};
use crate::buffer::{Malformed, Reader};

/// Any AMQP 1.0 value. One that was read from a message borrows from it.
///
/// ```
/// # use tickmq_core::stream::message::Value;
/// assert_eq!(Value::from("emea").as_str(), Some("emea"));
/// assert_eq!(Value::from(7_u8).as_i64(), Some(7));
/// ```
#[derive(Debug, Clone, PartialEq, Default)]
pub enum Value<'a> {
    /// No value.
    #[default]
    Null,
    /// True or false.
    Bool(bool),
    /// An unsigned 8-bit integer.
    Ubyte(u8),
    /// An unsigned 16-bit integer.
    Ushort(u16),
    /// An unsigned 32-bit integer.
    Uint(u32),
    /// An unsigned 64-bit integer.
    Ulong(u64),
    /// A signed 8-bit integer.
    Byte(i8),
    /// A signed 16-bit integer.
    Short(i16),
    /// A signed 32-bit integer.
    Int(i32),
    /// A signed 64-bit integer.
    Long(i64),
    /// A 32-bit binary floating-point number.
    Float(f32),
    /// A 64-bit binary floating-point number.
    Double(f64),
    /// The big-endian bits of an IEEE 754 decimal32.
    Decimal32([u8; 4]),
    /// The big-endian bits of an IEEE 754 decimal64.
    Decimal64([u8; 8]),
    /// The big-endian bits of an IEEE 754 decimal128.
    Decimal128([u8; 16]),
    /// One Unicode character.
    Char(char),
    /// A point in time.
    Timestamp(Timestamp),
    /// A UUID.
    Uuid([u8; 16]),
    /// Bytes.
    Binary(Cow<'a, [u8]>),
    /// Text.
    String(Cow<'a, str>),
    /// An ASCII name from a fixed set, such as a MIME type.
    Symbol(Cow<'a, str>),
    /// Values of any types.
    List(List<'a>),
    /// Pairs of a key and a value.
    Map(Map<'a>),
    /// Values of one type.
    Array(Array<'a>),
    /// A value tagged with its meaning.
    Described(Described<'a>),
}

/// Milliseconds since the Unix epoch.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(pub i64);

impl Timestamp {
    /// The same instant, unless the platform cannot represent it.
    pub fn to_system_time(self) -> Option<SystemTime> {
        let distance = Duration::from_millis(self.0.unsigned_abs());
        match self.0 {
            0.. => SystemTime::UNIX_EPOCH.checked_add(distance),
            _ => SystemTime::UNIX_EPOCH.checked_sub(distance),
        }
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        let millis = |distance: Duration| i64::try_from(distance.as_millis()).unwrap_or(i64::MAX);
        let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH);
        Self(since_epoch.map_or_else(|before| -millis(before.duration()), millis))
    }
}

impl<'a> Value<'a> {
    /// A symbol, which plain text does not convert to.
    pub fn symbol(name: impl Into<Cow<'a, str>>) -> Self {
        Self::Symbol(name.into())
    }

    /// The text of a string or symbol.
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::String(text) | Self::Symbol(text) => Some(text),
            _ => None,
        }
    }

    /// The bytes of a binary, string or symbol.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Binary(bytes) => Some(bytes),
            _ => self.as_str().map(str::as_bytes),
        }
    }

    /// The value of a boolean.
    pub fn as_bool(&self) -> Option<bool> {
        if let Self::Bool(value) = *self { Some(value) } else { None }
    }

    /// An integer of any width, if it fits.
    pub fn as_i64(&self) -> Option<i64> {
        self.as_integer()
    }

    /// An integer of any width, if it is not negative.
    pub fn as_u64(&self) -> Option<u64> {
        self.as_integer()
    }

    /// A float or a double.
    pub fn as_f64(&self) -> Option<f64> {
        match *self {
            Self::Float(number) => Some(number.into()),
            Self::Double(number) => Some(number),
            _ => None,
        }
    }

    /// The value of a timestamp.
    pub fn as_timestamp(&self) -> Option<Timestamp> {
        if let Self::Timestamp(time) = *self { Some(time) } else { None }
    }

    /// The same value, borrowing nothing.
    pub fn into_owned(self) -> Value<'static> {
        macro_rules! copying {
            ($($scalar:ident)*) => {
                match self {
                    Self::Null => Value::Null,
                    $(Self::$scalar(scalar) => Value::$scalar(scalar),)*
                    Self::Binary(bytes) => bytes.into_owned().into(),
                    Self::String(text) => text.into_owned().into(),
                    Self::Symbol(name) => Value::symbol(name.into_owned()),
                    Self::List(list) => List(list.0.into_owned()).into(),
                    Self::Map(map) => Map(map.0.into_owned()).into(),
                    Self::Array(array) => Array(array.0.into_owned()).into(),
                    Self::Described(described) => Described(described.0.into_owned()).into(),
                }
            };
        }
        copying!(Bool Ubyte Ushort Uint Ulong Byte Short Int Long Float Double
            Decimal32 Decimal64 Decimal128 Char Timestamp Uuid)
    }

    pub(super) fn as_integer<T: TryFrom<i128>>(&self) -> Option<T> {
        let integer: i128 = match *self {
            Self::Ubyte(integer) => integer.into(),
            Self::Ushort(integer) => integer.into(),
            Self::Uint(integer) => integer.into(),
            Self::Ulong(integer) => integer.into(),
            Self::Byte(integer) => integer.into(),
            Self::Short(integer) => integer.into(),
            Self::Int(integer) => integer.into(),
            Self::Long(integer) => integer.into(),
            _ => return None,
        };
        integer.try_into().ok()
    }

    #[inline]
    pub(super) fn is_compound(&self) -> bool {
        matches!(self, Self::List(_) | Self::Map(_) | Self::Array(_) | Self::Described(_))
    }

    /// Decodes `raw` and checks everything nested in it, so that iterating cannot fail.
    #[inline]
    pub(super) fn decode(raw: Raw<'a>, limits: Nesting) -> Result<Self, Malformed> {
        let value = Self::decode_outermost(raw)?;
        if value.is_compound() {
            value.check_nested(limits)?;
        }
        Ok(value)
    }

    #[inline]
    pub(super) fn decode_outermost(raw: Raw<'a>) -> Result<Self, Malformed> {
        let mut content = Reader::new(raw.content);
        Ok(match raw.family() {
            NULL => Self::Null,
            0x41 => Self::Bool(true),
            0x42 => Self::Bool(false),
            0x43 => Self::Uint(0),
            0x44 => Self::Ulong(0),
            0x50 => Self::Ubyte(content.u8()?),
            0x51 => Self::Byte(content.i8()?),
            0x52 => Self::Uint(content.u8()?.into()),
            SMALL_ULONG => Self::Ulong(content.u8()?.into()),
            0x54 => Self::Int(content.i8()?.into()),
            0x55 => Self::Long(content.i8()?.into()),
            0x56 => Self::Bool(content.u8()? != 0),
            0x60 => Self::Ushort(content.u16()?),
            0x61 => Self::Short(content.i16()?),
            0x70 => Self::Uint(content.u32()?),
            0x71 => Self::Int(content.i32()?),
            0x72 => Self::Float(content.f32()?),
            0x73 => Self::Char(
                char::from_u32(content.u32()?).ok_or(Malformed("a char is not Unicode"))?,
            ),
            0x74 => Self::Decimal32(content.array()?),
            0x80 => Self::Ulong(content.u64()?),
            0x81 => Self::Long(content.i64()?),
            0x82 => Self::Double(content.f64()?),
            0x83 => Self::Timestamp(Timestamp(content.i64()?)),
            0x84 => Self::Decimal64(content.array()?),
            0x94 => Self::Decimal128(content.array()?),
            0x98 => Self::Uuid(content.array()?),
            BINARY => raw.content.into(),
            STRING => content.text(raw.content.len())?.into(),
            SYMBOL => Self::symbol(content.text(raw.content.len())?),
            LIST => List(raw.counted()?.into()).into(),
            MAP => Map(raw.counted()?.into()).into(),
            ARRAY => Array(raw.counted()?.into()).into(),
            DESCRIBED => Described((2, raw.content).into()).into(),
            _ => return Err(UNKNOWN_TYPE),
        })
    }

    /// Appends the shortest encoding.
    #[inline]
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        let short = match *self {
            Self::Bool(value) => return out.push(if value { 0x41 } else { 0x42 }),
            Self::Uint(0) => return out.push(0x43),
            Self::Ulong(0) => return out.push(0x44),
            Self::Uint(small @ ..=255) => [0x52, small as u8],
            Self::Ulong(small @ ..=255) => [SMALL_ULONG, small as u8],
            // rabbitmq-stream-client reads this form as unsigned, so a negative goes in full.
            Self::Int(small @ 0..=127) => [0x54, small as u8],
            Self::Long(small @ -128..=127) => [0x55, small as u8],
            _ => return self.encode_in_full(false, out),
        };
        out.extend_from_slice(&short);
    }

    /// Appends the type's general encoding. With `wide`, the code depends on the type alone.
    pub(super) fn encode_in_full(&self, wide: bool, out: &mut Vec<u8>) {
        let widen = if wide { WIDE } else { 0 };
        let mut put = |code: u8, content: &[u8]| {
            if code < BINARY {
                out.push(code);
            } else {
                let code = code_for_size(code, content.len()) | widen;
                out.push(code);
                put_size(code, content.len(), out);
            }
            out.extend_from_slice(content);
        };
        match self {
            Self::Null => put(NULL, &[]),
            Self::Bool(value) => put(0x56, &[u8::from(*value)]),
            Self::Ubyte(number) => put(0x50, &number.to_be_bytes()),
            Self::Ushort(number) => put(0x60, &number.to_be_bytes()),
            Self::Uint(number) => put(0x70, &number.to_be_bytes()),
            Self::Ulong(number) => put(0x80, &number.to_be_bytes()),
            Self::Byte(number) => put(0x51, &number.to_be_bytes()),
            Self::Short(number) => put(0x61, &number.to_be_bytes()),
            Self::Int(number) => put(0x71, &number.to_be_bytes()),
            Self::Long(number) => put(0x81, &number.to_be_bytes()),
            Self::Float(number) => put(0x72, &number.to_be_bytes()),
            Self::Double(number) => put(0x82, &number.to_be_bytes()),
            Self::Decimal32(bits) => put(0x74, bits),
            Self::Decimal64(bits) => put(0x84, bits),
            Self::Decimal128(bits) => put(0x94, bits),
            Self::Char(character) => put(0x73, &u32::from(*character).to_be_bytes()),
            Self::Timestamp(time) => put(0x83, &time.0.to_be_bytes()),
            Self::Uuid(bytes) => put(0x98, bytes),
            Self::Binary(bytes) => put(BINARY, bytes),
            Self::String(text) => put(STRING, text.as_bytes()),
            Self::Symbol(name) => put(SYMBOL, name.as_bytes()),
            Self::Described(described) => put(DESCRIBED, &described.0.bytes),
            Self::List(list) => list.0.encode(LIST | widen, out),
            Self::Map(map) => map.0.encode(MAP | widen, out),
            Self::Array(array) => array.0.encode(ARRAY | widen, out),
        }
    }
}

macro_rules! value_from {
    ($($variant:ident: $($source:ty),+;)*) => {$($(
        impl<'a> From<$source> for Value<'a> {
            #[inline]
            fn from(source: $source) -> Self {
                Self::$variant(source.into())
            }
        }
    )+)*};
}

value_from! {
    Bool: bool;
    Ubyte: u8;
    Ushort: u16;
    Uint: u32;
    Ulong: u64;
    Byte: i8;
    Short: i16;
    Int: i32;
    Long: i64;
    Float: f32;
    Double: f64;
    Char: char;
    Timestamp: Timestamp, SystemTime;
    Binary: &'a [u8], &'a Vec<u8>, Vec<u8>;
    String: &'a str, &'a String, String, Cow<'a, str>;
    List: List<'a>;
    Map: Map<'a>;
    Array: Array<'a>;
    Described: Described<'a>;
}

impl<'a, const N: usize> From<&'a [u8; N]> for Value<'a> {
    fn from(bytes: &'a [u8; N]) -> Self {
        bytes.as_slice().into()
    }
}

impl<'a, T: Into<Value<'a>>> From<Option<T>> for Value<'a> {
    fn from(option: Option<T>) -> Self {
        option.map_or(Self::Null, Into::into)
    }
}
