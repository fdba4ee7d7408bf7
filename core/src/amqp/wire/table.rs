//! Field tables and arrays, kept in their encoding so that reading and sending them copy nothing.

use std::borrow::Cow;
use std::{fmt, iter};

use super::field::{Unfit, read_short, write_short};
use super::{Text, Value};
use crate::buffer::{Malformed, Reader};

/// How deep a received table may nest tables and arrays, unless the reader says otherwise.
pub const DEFAULT_MAX_NESTING: usize = 100;

/// Named values: a message's headers, or the arguments of a queue, binding or consumer.
///
/// Entries keep their order. One that cannot be encoded, such as a NaN or a name of more than 255
/// bytes, fails the call that the table is given to.
///
/// ```
/// # use tickmq_core::amqp::{Table, Value};
/// let headers = Table::new().with("region", "eu").with("attempt", 3);
/// assert_eq!(headers.get("attempt"), Some(Value::I32(3)));
/// assert_eq!(headers.iter().count(), 2);
/// ```
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Table<'a>(Entries<'a>);

/// A list of values of any types.
///
/// ```
/// # use tickmq_core::amqp::Array;
/// let keys = Array::from_iter(["audit", "billing"]);
/// assert_eq!(keys.iter().count(), 2);
/// ```
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Array<'a>(Entries<'a>);

/// Well-formed entries, and why one was left out, if one was.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Entries<'a> {
    bytes: Cow<'a, [u8]>,
    fault: Option<Unfit>,
}

impl<'a> Table<'a> {
    /// An empty table.
    pub fn new() -> Self {
        Self::default()
    }

    /// The table with `name` set to `value`.
    #[must_use]
    pub fn with<'v>(mut self, name: impl AsRef<[u8]>, value: impl Into<Value<'v>>) -> Self {
        self.insert(name, value);
        self
    }

    /// Sets `name` to `value`, in place of any value that it had.
    pub fn insert<'v>(&mut self, name: impl AsRef<[u8]>, value: impl Into<Value<'v>>) {
        self.remove(&name);
        self.0.append(|out| {
            write_short(name.as_ref(), out).map_err(|_| "a name in it is longer than 255 bytes")?;
            value.into().write(out)
        });
    }

    /// Removes `name`.
    pub fn remove(&mut self, name: impl AsRef<[u8]>) {
        let mut start = 0;
        loop {
            let mut reader = Reader::new(&self.0.bytes[start..]);
            let Ok((found, _)) = read_entry(&mut reader) else { return };
            let end = self.0.bytes.len() - reader.rest().len();
            if found == name.as_ref() {
                self.0.bytes.to_mut().drain(start..end);
            } else {
                start = end;
            }
        }
    }

    /// The value of `name`. Of duplicates the first counts, as it does in the broker.
    pub fn get(&self, name: impl AsRef<[u8]>) -> Option<Value<'_>> {
        self.iter().find(|(found, _)| found.as_bytes() == name.as_ref()).map(|(_, value)| value)
    }

    /// The entries, in order.
    pub fn iter(&self) -> impl Iterator<Item = (Text<'_>, Value<'_>)> {
        let mut reader = Reader::new(&self.0.bytes);
        iter::from_fn(move || read_entry(&mut reader).ok().map(|(name, v)| (name.into(), v)))
    }

    /// Whether it has no entries.
    pub fn is_empty(&self) -> bool {
        self.0.bytes.is_empty()
    }

    /// The same table, borrowing nothing.
    pub fn into_owned(self) -> Table<'static> {
        Table(Entries { bytes: self.0.bytes.into_owned().into(), fault: self.0.fault })
    }

    /// Checks `bytes`, a table's entries without their length, and borrows them.
    pub fn decode(bytes: &'a [u8]) -> Result<Self, Malformed> {
        Self::decode_within(bytes, DEFAULT_MAX_NESTING)
    }

    pub(super) fn decode_within(bytes: &'a [u8], max_nesting: usize) -> Result<Self, Malformed> {
        check(bytes, true, max_nesting).map(|()| Self::unchecked(bytes))
    }

    pub(super) fn unchecked(bytes: &'a [u8]) -> Self {
        Self(Entries { bytes: bytes.into(), fault: None })
    }

    pub(super) fn encoded(&self) -> Result<&[u8], Unfit> {
        self.0.encoded()
    }
}

impl<'a> Array<'a> {
    /// Adds `value` at the end.
    pub fn push<'v>(&mut self, value: impl Into<Value<'v>>) {
        self.0.append(|out| value.into().write(out));
    }

    /// The values, in order.
    pub fn iter(&self) -> impl Iterator<Item = Value<'_>> {
        let mut reader = Reader::new(&self.0.bytes);
        iter::from_fn(move || Value::read(&mut reader).ok())
    }

    pub(super) fn unchecked(bytes: &'a [u8]) -> Self {
        Self(Entries { bytes: bytes.into(), fault: None })
    }

    pub(super) fn encoded(&self) -> Result<&[u8], Unfit> {
        self.0.encoded()
    }
}

impl Entries<'_> {
    fn append(&mut self, write: impl FnOnce(&mut Vec<u8>) -> Result<(), Unfit>) {
        let out = self.bytes.to_mut();
        let start = out.len();
        // One allocation serves a typical set of headers.
        out.reserve(if start == 0 { 128 } else { 0 });
        if let Err(fault) = write(out) {
            out.truncate(start);
            self.fault.get_or_insert(fault);
        }
    }

    fn encoded(&self) -> Result<&[u8], Unfit> {
        self.fault.map_or(Ok(&self.bytes), Err)
    }
}

fn read_entry<'a>(reader: &mut Reader<'a>) -> Result<(&'a [u8], Value<'a>), Malformed> {
    Ok((read_short(reader)?, Value::read(reader)?))
}

fn check(bytes: &[u8], has_names: bool, levels: usize) -> Result<(), Malformed> {
    let levels =
        levels.checked_sub(1).ok_or(Malformed("field tables nest deeper than max_nesting"))?;
    let mut reader = Reader::new(bytes);
    while !reader.is_empty() {
        if has_names {
            read_short(&mut reader)?;
        }
        match Value::read(&mut reader)? {
            Value::Table(table) => check(&table.0.bytes, true, levels)?,
            Value::Array(array) => check(&array.0.bytes, false, levels)?,
            _ => {}
        }
    }
    Ok(())
}

impl<'a> From<&'a Table<'_>> for Table<'a> {
    fn from(table: &'a Table<'_>) -> Self {
        Self(Entries { bytes: Cow::Borrowed(&table.0.bytes), fault: table.0.fault })
    }
}

impl<'v, N: AsRef<[u8]>, V: Into<Value<'v>>> FromIterator<(N, V)> for Table<'_> {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(entries: I) -> Self {
        entries.into_iter().fold(Self::new(), |table, (name, value)| table.with(name, value))
    }
}

impl<'v, V: Into<Value<'v>>> FromIterator<V> for Array<'_> {
    fn from_iter<I: IntoIterator<Item = V>>(values: I) -> Self {
        let mut array = Self::default();
        values.into_iter().for_each(|value| array.push(value));
        array
    }
}

impl fmt::Debug for Table<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

impl fmt::Debug for Array<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}
