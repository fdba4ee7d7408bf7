//! A message's setters, which edit its encoded sections in place.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use super::compound::Cursor;
use super::encoding::{LIST, NULL, Raw, WIDE, code_for_size, put_size_and_count, size_width};
use super::fields::MessageId;
use super::outgoing::Message;
use super::section::Section;
use super::value::{Timestamp, Value};
use crate::buffer::{Malformed, Reader};

/// Room for a handful of properties without growing.
const FIRST_CAPACITY: usize = 192;

macro_rules! fields {
    ($($(#[$doc:meta])* $name:ident$(<$life:lifetime>)?($given:ident: $type:ty)
        => $section:ident[$index:literal] = $value:expr;)*) => {$(
        $(#[$doc])*
        #[inline]
        #[must_use]
        pub fn $name$(<$life>)?(mut self, $given: $type) -> Self {
            self.set_field(Section::$section, $index, &Value::from($value));
            self
        }
    )*};
}

macro_rules! annotations {
    ($($(#[$doc:meta])* $name:ident => $section:ident;)*) => {$(
        $(#[$doc])*
        ///
        /// The key is ASCII. AMQP 1.0 reserves those that do not start with `x-`.
        #[inline]
        #[must_use]
        pub fn $name<'v>(mut self, key: impl AsRef<str>, value: impl Into<Value<'v>>) -> Self {
            self.set_entry(Section::$section, key.as_ref(), &value.into());
            self
        }
    )*};
}

impl Message<'_> {
    fields! {
        /// Sets whether the message must survive a restart, for readers that move it on.
        durable(durable: bool) => Header[0] = durable;
        /// Sets the priority. Higher is more urgent.
        priority(priority: u8) => Header[1] = priority;
        /// Sets whether no other receiver has held the message.
        first_acquirer(first: bool) => Header[3] = first;
        /// Sets how many earlier deliveries failed.
        delivery_count(count: u32) => Header[4] = count;
        /// Sets what identifies the message: a number, text, bytes or a UUID.
        message_id<'v>(id: impl Into<MessageId<'v>>) => Properties[0] = id.into();
        /// Sets who produced the message.
        user_id(user: impl AsRef<[u8]>) => Properties[1] = user.as_ref();
        /// Sets where the message is bound.
        to(address: impl AsRef<str>) => Properties[2] = address.as_ref();
        /// Sets what the message is about.
        subject(subject: impl AsRef<str>) => Properties[3] = subject.as_ref();
        /// Sets where replies go.
        reply_to(address: impl AsRef<str>) => Properties[4] = address.as_ref();
        /// Sets the id of the message that this one answers.
        correlation_id<'v>(id: impl Into<MessageId<'v>>) => Properties[5] = id.into();
        /// Sets the MIME type of the body, in ASCII.
        content_type(mime: impl AsRef<str>) => Properties[6] = Value::symbol(mime.as_ref());
        /// Sets the encoding applied to the body, such as `gzip`, in ASCII.
        content_encoding(name: impl AsRef<str>) => Properties[7] = Value::symbol(name.as_ref());
        /// Sets when the message stops being of use.
        absolute_expiry_time(time: impl Into<Timestamp>) => Properties[8] = time.into();
        /// Sets when the message was made.
        creation_time(time: impl Into<Timestamp>) => Properties[9] = time.into();
        /// Sets the group that the message belongs to.
        group_id(group: impl AsRef<str>) => Properties[10] = group.as_ref();
        /// Sets the position of the message in its group.
        group_sequence(position: u32) => Properties[11] = position;
        /// Sets the group that replies belong to.
        reply_to_group_id(group: impl AsRef<str>) => Properties[12] = group.as_ref();
    }

    /// Sets how long the message stays of use, up to 49 days, in whole milliseconds.
    #[must_use]
    pub fn ttl(mut self, ttl: Duration) -> Self {
        match u32::try_from(ttl.as_millis()) {
            Ok(millis) => self.set_field(Section::Header, 2, &millis.into()),
            Err(_) => self.refuse(&Malformed("the ttl is longer than 2^32 - 1 milliseconds")),
        }
        self
    }

    /// Sets an application property, to anything but a list, a map or an array.
    #[inline]
    #[must_use]
    pub fn property<'v>(mut self, key: impl AsRef<str>, value: impl Into<Value<'v>>) -> Self {
        self.set_entry(Section::ApplicationProperties, key.as_ref(), &value.into());
        self
    }

    annotations! {
        /// Sets a message annotation.
        annotation => Annotations;
        /// Sets an annotation meant for the next hop alone.
        delivery_annotation => DeliveryAnnotations;
        /// Sets an annotation that follows the body, such as a signature.
        footer => Footer;
    }

    /// Whether `value` may be sent. If not, neither may the message.
    #[inline]
    pub(super) fn admit(&mut self, value: &Value<'_>) -> bool {
        let flaw = match value {
            Value::Symbol(name) if !name.is_ascii() => {
                &Malformed("a symbol, such as a content type or an annotation's key, is not ASCII")
            }
            _ if value.is_compound() && value.check_all(check_sendable).is_err() => {
                &Malformed("a value repeats a map's key or holds a symbol that is not ASCII")
            }
            _ => return true,
        };
        self.refuse(flaw);
        false
    }

    fn set_field(&mut self, section: Section, index: usize, value: &Value<'_>) {
        if !self.admit(value) {
            return;
        }
        let mut edit = Edit::open(&mut self.sections, section);
        if index >= edit.count {
            let nulls = index - edit.count;
            edit.append(nulls + 1, |out| {
                out.resize(out.len() + nulls, NULL);
                value.encode(out);
            });
        } else {
            edit.replace(edit.item(index), |out| value.encode(out));
        }
        edit.close();
    }

    fn set_entry(&mut self, section: Section, name: &str, value: &Value<'_>) {
        let is_property = section == Section::ApplicationProperties;
        if is_property && matches!(value, Value::List(_) | Value::Map(_) | Value::Array(_)) {
            return self.refuse(&Malformed("an application property is a list, map or array"));
        }
        let key = if is_property { name.into() } else { Value::symbol(name) };
        if !self.admit(&key) || !self.admit(value) {
            return;
        }
        let mut edit = Edit::open(&mut self.sections, section);
        let mut items = edit.cursor();
        if let Ok(Some(_)) = items.find(name) {
            edit.replace(edit.item(edit.count - items.left - 1), |out| value.encode(out));
        } else {
            edit.append(2, |out| {
                key.encode(out);
                value.encode(out);
            });
        }
        let section_len = edit.close();
        if section == Section::Footer {
            self.footer_len = section_len as u32;
        }
    }
}

fn check_sendable(value: &Value<'_>) -> Result<(), Malformed> {
    let is_sendable = match value {
        Value::Symbol(name) => name.is_ascii(),
        Value::Map(map) => {
            let mut keys = BTreeSet::new();
            map.iter().all(|(key, _)| {
                let mut encoded = Vec::new();
                key.encode(&mut encoded);
                keys.insert(encoded)
            })
        }
        _ => true,
    };
    is_sendable.then_some(()).ok_or(Malformed("AMQP 1.0 forbids the value"))
}

/// A list or map section whose items are being changed.
struct Edit<'s> {
    bytes: &'s mut Vec<u8>,
    /// Where the type code is, after the descriptor.
    code_at: usize,
    items: Range<usize>,
    count: usize,
}

impl<'s> Edit<'s> {
    /// Finds `section`, or adds an empty one in its place.
    #[inline]
    fn open(sections: &'s mut Cow<'_, [u8]>, section: Section) -> Self {
        if let Cow::Borrowed(borrowed) = *sections {
            let mut owned = Vec::with_capacity(borrowed.len() + FIRST_CAPACITY);
            owned.extend_from_slice(borrowed);
            *sections = owned.into();
        }
        let bytes = sections.to_mut();
        let [described, ulong, descriptor] = section.descriptor();
        let mut start = 0;
        while let Some(&[_, _, found, code]) = bytes[start..].first_chunk()
            && found <= descriptor
        {
            let mut reader = Reader::new(&bytes[start + 4..]);
            let (count, items) = Raw::read_bare(code, &mut reader)
                .and_then(Raw::counted)
                .expect("a message's own sections are whole lists and maps");
            let end = bytes.len() - reader.rest().len();
            if found == descriptor {
                return Self { code_at: start + 3, items: end - items.len()..end, count, bytes };
            }
            start = end;
        }
        let empty = [described, ulong, descriptor, section.family().unwrap_or(LIST), 1, 0];
        let end = splice(bytes, start..start, |out| out.extend_from_slice(&empty));
        Self { bytes, code_at: start + 3, items: end..end, count: 0 }
    }

    #[inline]
    fn cursor(&self) -> Cursor<'_> {
        (self.count, &self.bytes[self.items.clone()]).into()
    }

    /// Where the item at `index` lies.
    fn item(&self, index: usize) -> Range<usize> {
        let mut cursor = self.cursor();
        let mut position_after = |skipped| {
            cursor.by_ref().take(skipped).for_each(drop);
            self.items.end - cursor.reader.rest().len()
        };
        position_after(index)..position_after(1)
    }

    #[inline]
    fn append(&mut self, count: usize, write: impl FnOnce(&mut Vec<u8>)) {
        self.count += count;
        self.replace(self.items.end..self.items.end, write);
    }

    #[inline]
    fn replace(&mut self, old: Range<usize>, write: impl FnOnce(&mut Vec<u8>)) {
        let items_after = self.items.end - old.end;
        self.items.end = splice(self.bytes, old, write) + items_after;
    }

    /// Brings the size and count up to date, and gives the length of the section.
    #[inline]
    fn close(self) -> usize {
        let Self { bytes, code_at, items, count } = self;
        let old_code = bytes[code_at];
        let code = code_for_size(old_code & !WIDE, items.len() + 1);
        if code == old_code {
            put_size_and_count(code, items.len(), count, &mut &mut bytes[code_at + 1..]);
        } else {
            splice(bytes, code_at..items.start, |out| {
                out.push(code);
                put_size_and_count(code, items.len(), count, out);
            });
        }
        4 + 2 * size_width(code) + items.len()
    }
}

/// Replaces `old` with what `write` appends, and gives where that ends. At the end, nothing moves.
#[inline]
fn splice(bytes: &mut Vec<u8>, old: Range<usize>, write: impl FnOnce(&mut Vec<u8>)) -> usize {
    let old_len = bytes.len();
    write(bytes);
    let written = bytes.len() - old_len;
    if old.start < old_len {
        bytes[old.end..].rotate_right(written);
        bytes.drain(old.clone());
    }
    old.start + written
}
