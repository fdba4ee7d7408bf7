//! Any RESP2 value, and the conversions that typed replies are made of.

use std::time::Duration;

use bytes::Bytes;

use super::ServerError;
use super::resp::{put_bulk, put_length, put_line};
use crate::buffer::{Malformed, WriteQueue};

/// A RESP2 value: the reply to a raw command.
///
/// ```
/// # use tickmq_core::disque::Value;
/// assert_eq!(Value::Simple("OK".into()).as_bytes(), Some(&b"OK"[..]));
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Value {
    /// One line of text.
    Simple(Bytes),
    /// A refusal.
    Error(ServerError),
    /// A number.
    Integer(i64),
    /// Any bytes.
    Bulk(Bytes),
    /// A list.
    Array(Vec<Value>),
    /// Nothing, in place of a string.
    NullBulk,
    /// Nothing, in place of a list.
    NullArray,
}

impl Value {
    /// A bulk string with a copy of `bytes`.
    pub fn bulk(bytes: impl AsRef<[u8]>) -> Self {
        Self::Bulk(Bytes::copy_from_slice(bytes.as_ref()))
    }

    /// The contents of a simple or a bulk string.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Simple(bytes) | Self::Bulk(bytes) => Some(bytes),
            _ => None,
        }
    }

    /// Whether this is either kind of null.
    pub fn is_null(&self) -> bool {
        matches!(self, Self::NullBulk | Self::NullArray)
    }

    /// Appends the value to `out`.
    pub fn encode(&self, out: &mut WriteQueue) {
        match self {
            Self::Simple(text) => put_line(out, b'+', text),
            Self::Error(error) => put_line(out, b'-', error.line().as_bytes()),
            Self::Integer(number) => put_line(out, b':', number.to_string().as_bytes()),
            Self::Bulk(bytes) => put_bulk(out, bytes),
            Self::Array(values) => {
                put_length(out, b'*', values.len());
                values.iter().for_each(|value| value.encode(out));
            }
            Self::NullBulk => out.put_slice(b"$-1\r\n"),
            Self::NullArray => out.put_slice(b"*-1\r\n"),
        }
    }

    /// A string that holds a `T`, as HELLO, TIME and the scans write their numbers.
    pub(super) fn parse_text<T: std::str::FromStr>(self) -> Result<T, Malformed> {
        String::from_value(self)?.parse().map_err(|_| Malformed("a field is not valid"))
    }

    pub(super) fn into_array<const N: usize>(self) -> Result<[Self; N], Malformed> {
        Vec::from_value(self)?.try_into().map_err(|_| Malformed("a list has the wrong length"))
    }
}

/// A type that a server writes as a [`Value`].
pub trait Reply: Sized {
    /// Reads it, from either edition of the server.
    fn from_value(value: Value) -> Result<Self, Malformed>;

    /// Writes it as the standalone server does.
    fn to_value(&self) -> Value;
}

impl Reply for Value {
    fn from_value(value: Value) -> Result<Self, Malformed> {
        Ok(value)
    }

    fn to_value(&self) -> Value {
        self.clone()
    }
}

impl Reply for Bytes {
    fn from_value(value: Value) -> Result<Self, Malformed> {
        match value {
            Value::Simple(bytes) | Value::Bulk(bytes) => Ok(bytes),
            _ => Err(Malformed("a string is missing")),
        }
    }

    fn to_value(&self) -> Value {
        Value::Bulk(self.clone())
    }
}

impl Reply for String {
    fn from_value(value: Value) -> Result<Self, Malformed> {
        Ok(Self::from_utf8_lossy(&Bytes::from_value(value)?).into_owned())
    }

    fn to_value(&self) -> Value {
        Value::bulk(self)
    }
}

impl Reply for i64 {
    fn from_value(value: Value) -> Result<Self, Malformed> {
        match value {
            Value::Integer(number) => Ok(number),
            _ => Err(Malformed("a number is missing")),
        }
    }

    fn to_value(&self) -> Value {
        Value::Integer(*self)
    }
}

impl Reply for u64 {
    fn from_value(value: Value) -> Result<Self, Malformed> {
        i64::from_value(value)?.try_into().map_err(|_| Malformed("a count is negative"))
    }

    fn to_value(&self) -> Value {
        Value::Integer((*self).try_into().unwrap_or(i64::MAX))
    }
}

/// Whole seconds. A clock that was set back makes some negative, and those count as zero.
impl Reply for Duration {
    fn from_value(value: Value) -> Result<Self, Malformed> {
        Ok(Self::from_secs(i64::from_value(value)?.try_into().unwrap_or(0)))
    }

    fn to_value(&self) -> Value {
        self.as_secs().to_value()
    }
}

impl<T: Reply> Reply for Option<T> {
    fn from_value(value: Value) -> Result<Self, Malformed> {
        (!value.is_null()).then(|| T::from_value(value)).transpose()
    }

    fn to_value(&self) -> Value {
        self.as_ref().map_or(Value::NullBulk, T::to_value)
    }
}

impl<T: Reply> Reply for Vec<T> {
    fn from_value(value: Value) -> Result<Self, Malformed> {
        match value {
            Value::Array(values) => values.into_iter().map(T::from_value).collect(),
            _ => Err(Malformed("a list is missing")),
        }
    }

    fn to_value(&self) -> Value {
        Value::Array(self.iter().map(T::to_value).collect())
    }
}
