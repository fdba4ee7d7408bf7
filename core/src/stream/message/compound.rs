//! Values that hold other values. They stay encoded, and are decoded as they are iterated.

use std::borrow::Cow;
use std::fmt;

use super::encoding::{ARRAY, DESCRIBED, LIST, MAP, Raw, code_for_size, put_size_and_count};
use super::value::Value;
use crate::buffer::{Malformed, Reader};
use crate::{Error, Result};

const ODD_MAP: Malformed = Malformed("a map has a key without a value");

/// The limits on received values that hold other values. A consumer takes them from its
/// [`Config`](crate::stream::Config). A message to send is bounded by its size alone.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Nesting {
    /// How deeply lists, maps, arrays and described values may nest: 64 by default. Each level
    /// takes stack.
    pub max_depth: usize,
    /// The longest array of elements that take no bytes, such as nulls: 1,024 by default. Its size
    /// does not bound it.
    pub max_zero_width_elements: usize,
}

impl Default for Nesting {
    #[inline]
    fn default() -> Self {
        Self { max_depth: 64, max_zero_width_elements: 1024 }
    }
}

impl Nesting {
    fn inner(self) -> Result<Self, Malformed> {
        let max_depth = self
            .max_depth
            .checked_sub(1)
            .ok_or(Malformed("values nest deeper than max_nesting"))?;
        Ok(Self { max_depth, ..self })
    }

    fn check_length(self, elements: Cursor<'_>) -> Result<Cursor<'_>, Malformed> {
        if elements.left > elements.reader.rest().len().max(self.max_zero_width_elements) {
            return Err(Malformed(
                "an array has more elements than bytes, and than max_zero_width_elements",
            ));
        }
        Ok(elements)
    }
}

/// Values of any types.
///
/// ```
/// # use tickmq_core::stream::message::{List, Value};
/// let list = List::from_iter([Value::from(1), "a".into()]);
/// assert_eq!(list.iter().last(), Some("a".into()));
/// ```
#[derive(Clone, Default)]
pub struct List<'a>(pub(super) Items<'a>);

/// Pairs of a key and a value, in the order they were written.
///
/// ```
/// # use tickmq_core::stream::message::Map;
/// let map = Map::from_iter([("region", "emea")]);
/// assert_eq!(map.get("region"), Some("emea".into()));
/// ```
#[derive(Clone, Default)]
pub struct Map<'a>(pub(super) Items<'a>);

/// Values of one type.
#[derive(Clone)]
pub struct Array<'a>(pub(super) Items<'a>);

/// A value tagged with a descriptor, usually a symbol or a ulong, that says what it means.
#[derive(Clone)]
pub struct Described<'a>(pub(super) Items<'a>);

impl List<'_> {
    /// The values.
    pub fn iter(&self) -> impl Iterator<Item = Value<'_>> {
        self.0.cursor().values()
    }
}

impl<'v, V: Into<Value<'v>>> FromIterator<V> for List<'_> {
    fn from_iter<I: IntoIterator<Item = V>>(values: I) -> Self {
        Self(Items::of(values.into_iter().map(Into::into)))
    }
}

impl Map<'_> {
    /// The keys and their values.
    pub fn iter(&self) -> impl Iterator<Item = (Value<'_>, Value<'_>)> {
        let mut values = self.0.cursor().values();
        std::iter::from_fn(move || values.next().zip(values.next()))
    }

    /// The value whose key is the string or symbol `key`.
    pub fn get(&self, key: &str) -> Option<Value<'_>> {
        Value::decode_outermost(self.0.cursor().find(key).ok()??).ok()
    }
}

impl<'v, K: Into<Value<'v>>, V: Into<Value<'v>>> FromIterator<(K, V)> for Map<'_> {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        Self(Items::of(pairs.into_iter().flat_map(|(key, value)| [key.into(), value.into()])))
    }
}

impl Array<'_> {
    /// An array of `elements`, which must all be of one type other than [`Described`].
    pub fn new<'v>(elements: impl IntoIterator<Item: Into<Value<'v>>>) -> Result<Self> {
        Self::after(Vec::new(), elements)
    }

    /// Like [`Array::new`], with one `descriptor` that applies to every element.
    pub fn described<'v>(
        descriptor: impl Into<Value<'v>>,
        elements: impl IntoIterator<Item: Into<Value<'v>>>,
    ) -> Result<Self> {
        let mut bytes = vec![DESCRIBED];
        descriptor.into().encode(&mut bytes);
        Self::after(bytes, elements)
    }

    /// The elements, without their descriptor.
    pub fn iter(&self) -> impl Iterator<Item = Value<'_>> {
        self.0.cursor().elements(|_| Ok(())).into_iter().flat_map(Cursor::values)
    }

    /// The descriptor that the elements share.
    pub fn descriptor(&self) -> Option<Value<'_>> {
        let mut reader = Reader::new(self.0.bytes.strip_prefix(&[DESCRIBED])?);
        Raw::read(&mut reader).and_then(Value::decode_outermost).ok()
    }

    fn after<'v>(
        mut bytes: Vec<u8>,
        elements: impl IntoIterator<Item: Into<Value<'v>>>,
    ) -> Result<Self> {
        let (code_at, mut count) = (bytes.len(), 0);
        for element in elements {
            let at = bytes.len();
            element.into().encode_in_full(true, &mut bytes);
            if bytes[at] != bytes[code_at] || bytes[at] == DESCRIBED {
                return Err(Error::invalid("an array's elements must be of one undescribed type"));
            }
            if count > 0 {
                bytes.remove(at);
            }
            count += 1;
        }
        if count == 0 {
            Value::Null.encode(&mut bytes);
        }
        Ok(Self(Items { count, bytes: bytes.into() }))
    }
}

impl Described<'_> {
    /// `value`, tagged with `descriptor`.
    pub fn new<'v>(descriptor: impl Into<Value<'v>>, value: impl Into<Value<'v>>) -> Self {
        Self(Items::of([descriptor.into(), value.into()]))
    }

    /// What the value means.
    pub fn descriptor(&self) -> Value<'_> {
        self.iter().next().unwrap_or_default()
    }

    /// The value itself.
    pub fn value(&self) -> Value<'_> {
        self.iter().nth(1).unwrap_or_default()
    }

    fn iter(&self) -> impl Iterator<Item = Value<'_>> {
        self.0.cursor().values()
    }
}

macro_rules! collections {
    ($($collection:ident / $items_each:literal)*) => {$(
        impl $collection<'_> {
            /// The number of entries.
            pub fn len(&self) -> usize {
                self.0.count / $items_each
            }

            /// Whether there are no entries.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }
        }
    )*};
}

collections!(List / 1 Map / 2 Array / 1);

// A value has several encodings, so these compare and show what the bytes mean.
macro_rules! by_content {
    ($($compound:ident => |$this:ident| $content:expr,)*) => {$(
        impl $compound<'_> {
            fn content(&self) -> impl Iterator<Item: PartialEq + fmt::Debug> {
                let $this = self;
                $content
            }
        }

        impl PartialEq for $compound<'_> {
            fn eq(&self, other: &Self) -> bool {
                self.0.count == other.0.count && self.content().eq(other.content())
            }
        }

        impl fmt::Debug for $compound<'_> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_list().entries(self.content()).finish()
            }
        }
    )*};
}

by_content! {
    List => |list| list.iter(),
    Map => |map| map.iter(),
    Array => |array| array.descriptor().into_iter().chain(array.iter()),
    Described => |described| described.iter(),
}

impl Value<'_> {
    /// Checks that everything inside decodes, within `limits`.
    pub(super) fn check_nested(&self, limits: Nesting) -> Result<(), Malformed> {
        let check = |raw: Raw<'_>| Value::decode_outermost(raw)?.check_nested(limits.inner()?);
        let cursor = match self {
            Self::Map(Map(items)) if items.count % 2 == 1 => return Err(ODD_MAP),
            Self::List(List(items)) | Self::Map(Map(items)) => items.cursor(),
            Self::Described(described) => described.0.cursor(),
            Self::Array(array) => limits.check_length(array.0.cursor().elements(check)?)?,
            _ => return Ok(()),
        };
        cursor.for_each_distinct(check)
    }

    /// Checks `rule` for this value and all inside it. It does not recurse, so any depth will do.
    pub(super) fn check_all(
        &self,
        rule: impl Fn(&Value<'_>) -> Result<(), Malformed>,
    ) -> Result<(), Malformed> {
        let mut encoded = Vec::new();
        self.encode(&mut encoded);
        let mut unchecked = vec![Raw::read(&mut Reader::new(&encoded))?];
        while let Some(raw) = unchecked.pop() {
            rule(&Value::decode_outermost(raw)?)?;
            let mut check_later = |inner| {
                unchecked.push(inner);
                Ok(())
            };
            let cursor = match raw.family() {
                LIST | MAP => Cursor::from(raw.counted()?),
                ARRAY => Cursor::from(raw.counted()?).elements(&mut check_later)?,
                DESCRIBED => Cursor::from((2, raw.content)),
                _ => continue,
            };
            cursor.for_each_distinct(check_later)?;
        }
        Ok(())
    }
}

/// Encoded values, back to back.
#[derive(Clone, Default)]
pub(super) struct Items<'a> {
    count: usize,
    pub(super) bytes: Cow<'a, [u8]>,
}

impl Items<'_> {
    fn of<'v>(values: impl IntoIterator<Item = Value<'v>>) -> Self {
        let mut bytes = Vec::new();
        let count = values.into_iter().map(|value| value.encode(&mut bytes)).count();
        Self { count, bytes: bytes.into() }
    }

    pub(super) fn into_owned(self) -> Items<'static> {
        Items { count: self.count, bytes: self.bytes.into_owned().into() }
    }

    pub(super) fn encode(&self, family: u8, out: &mut Vec<u8>) {
        let code = code_for_size(family, self.count.max(self.bytes.len() + 1));
        out.push(code);
        put_size_and_count(code, self.bytes.len(), self.count, out);
        out.extend_from_slice(&self.bytes);
    }

    fn cursor(&self) -> Cursor<'_> {
        (self.count, &*self.bytes).into()
    }
}

impl<'a> From<(usize, &'a [u8])> for Items<'a> {
    fn from((count, bytes): (usize, &'a [u8])) -> Self {
        Self { count, bytes: bytes.into() }
    }
}

/// A position among the items of a compound value.
pub(super) struct Cursor<'a> {
    pub(super) reader: Reader<'a>,
    pub(super) left: usize,
    shared_code: Option<u8>,
}

impl<'a> Cursor<'a> {
    /// Takes the items as a map's, and moves past the value of the string or symbol `key`.
    #[inline]
    pub(super) fn find(&mut self, key: &str) -> Result<Option<Raw<'a>>, Malformed> {
        while let Some(candidate) = self.next() {
            let (candidate, value) = (candidate?, self.next().ok_or(ODD_MAP)??);
            if candidate.is_named(key) {
                return Ok(Some(value));
            }
        }
        Ok(None)
    }

    /// Takes the items as an array's: reads their constructor, and stops at the first element.
    fn elements(
        mut self,
        mut on_descriptor: impl FnMut(Raw<'a>) -> Result<(), Malformed>,
    ) -> Result<Self, Malformed> {
        loop {
            match self.reader.u8()? {
                DESCRIBED => on_descriptor(Raw::read(&mut self.reader)?)?,
                code => return Ok(Self { shared_code: Some(code), ..self }),
            }
        }
    }

    /// Visits the items, but only one of those that have no width, since they are all alike.
    fn for_each_distinct(
        mut self,
        mut visit: impl FnMut(Raw<'a>) -> Result<(), Malformed>,
    ) -> Result<(), Malformed> {
        if self.reader.is_empty() {
            self.left = self.left.min(1);
        }
        self.try_for_each(|raw| visit(raw?))?;
        let too_long = Malformed("a list, map or array is longer than its items");
        self.reader.is_empty().then_some(()).ok_or(too_long)
    }

    /// The items were checked when they were decoded, or encoded here, so none is lost.
    fn values(self) -> impl Iterator<Item = Value<'a>> {
        self.map_while(|raw| raw.and_then(Value::decode_outermost).ok())
    }
}

impl<'a> From<(usize, &'a [u8])> for Cursor<'a> {
    #[inline]
    fn from((count, bytes): (usize, &'a [u8])) -> Self {
        Self { reader: Reader::new(bytes), left: count, shared_code: None }
    }
}

impl<'a> Iterator for Cursor<'a> {
    type Item = Result<Raw<'a>, Malformed>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        self.left = self.left.checked_sub(1)?;
        Some(match self.shared_code {
            None => Raw::read(&mut self.reader),
            Some(code) => Raw::read_bare(code, &mut self.reader),
        })
    }
}
