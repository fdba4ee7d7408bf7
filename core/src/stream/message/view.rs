//! Reading an encoded message, one section at a time.

use std::fmt;

use super::compound::{Items, List, Map, Nesting};
use super::encoding::Raw;
use super::fields::{Header, Properties};
use super::layout::{BodyKind, Layout};
use super::outgoing::Message;
use super::section::Section;
use super::value::Value;
use crate::buffer::Malformed;
use crate::{Error, ErrorKind, Result};

/// A received message. Each call decodes only what it returns, borrows it and allocates nothing.
///
/// An absent section reads as empty. A damaged one gives [`ErrorKind::BadMessage`], and leaves
/// the body and the other sections readable.
#[derive(Clone, Copy)]
pub struct MessageView<'a> {
    encoded: &'a [u8],
    layout: Layout,
    /// `None` for what this process has encoded, which needs no check.
    nesting: Option<Nesting>,
}

impl<'a> MessageView<'a> {
    /// A view of `encoded`, which `layout` must have been made from.
    #[inline]
    pub fn new(encoded: &'a [u8], layout: Layout) -> Self {
        Self { encoded, layout, nesting: Some(Nesting::default()) }
    }

    /// A view of `encoded`, if it is a run of AMQP 1.0 sections.
    #[inline]
    pub fn parse(encoded: &'a [u8]) -> Result<Self> {
        Ok(Self::new(encoded, Layout::scan(encoded).map_err(bad_message)?))
    }

    /// The same view, whose values are read within other limits.
    ///
    /// ```
    /// # use tickmq_core::stream::message::{MessageView, Nesting};
    /// # let view = MessageView::parse(b"\x00\x53\x77\x45")?;
    /// let value = view.within(Nesting { max_depth: 500, ..Nesting::default() }).value()?;
    /// # Ok::<(), tickmq_core::Error>(())
    /// ```
    #[inline]
    #[must_use]
    pub fn within(self, nesting: Nesting) -> Self {
        Self { nesting: Some(nesting), ..self }
    }

    /// The whole message, as it is stored.
    #[inline]
    pub fn encoded(&self) -> &'a [u8] {
        self.encoded
    }

    /// The body. [`MessageView::body_kind`] says what its bytes are.
    #[inline]
    pub fn body(&self) -> &'a [u8] {
        &self.encoded[self.layout.body_range()]
    }

    /// What the bytes of the body are.
    #[inline]
    pub fn body_kind(&self) -> BodyKind {
        self.layout.body_kind()
    }

    /// The content of each data section.
    pub fn data_sections(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        Section::Data.all_in(self.sections()).map(|raw| raw.content)
    }

    /// The list in each amqp-sequence section.
    pub fn sequences(&self) -> impl Iterator<Item = Result<List<'a>>> + use<'a> {
        let view = *self;
        Section::Sequence.all_in(self.sections()).map(move |raw| view.checked_items(raw).map(List))
    }

    /// The body, if it is an amqp-value.
    pub fn value(&self) -> Result<Option<Value<'a>>> {
        use BodyKind::{BinaryValue, StringValue, Value as OtherValue};
        if !matches!(self.body_kind(), StringValue | BinaryValue | OtherValue) {
            return Ok(None);
        }
        let raw = Section::Value.all_in(self.encoded).next();
        raw.map_or(Ok(Value::Null), |raw| self.decode(raw)).map(Some).map_err(bad_message)
    }

    /// The header, with defaults for what is absent.
    pub fn header(&self) -> Result<Header> {
        Section::Header.items_in(self.sections()).and_then(Header::read).map_err(bad_message)
    }

    /// The standard properties.
    pub fn properties(&self) -> Result<Properties<'a>> {
        let items = Section::Properties.items_in(self.sections());
        items.and_then(Properties::read).map_err(bad_message)
    }

    /// The application property `key`.
    pub fn property(&self, key: &str) -> Result<Option<Value<'a>>> {
        self.entry(Section::ApplicationProperties, key)
    }

    /// All application properties.
    pub fn application_properties(&self) -> Result<Map<'a>> {
        self.map(Section::ApplicationProperties)
    }

    /// The message annotation `key`, such as `x-routing-key`.
    pub fn annotation(&self, key: &str) -> Result<Option<Value<'a>>> {
        self.entry(Section::Annotations, key)
    }

    /// All message annotations.
    pub fn annotations(&self) -> Result<Map<'a>> {
        self.map(Section::Annotations)
    }

    /// The annotations meant for the next hop alone.
    pub fn delivery_annotations(&self) -> Result<Map<'a>> {
        self.map(Section::DeliveryAnnotations)
    }

    /// The annotations that follow the body.
    pub fn footer(&self) -> Result<Map<'a>> {
        self.map(Section::Footer)
    }

    /// A message with the same sections, to change or to send on. It borrows the body.
    pub fn to_message(&self) -> Result<Message<'a>> {
        let mut message = match self.body_kind() {
            BodyKind::Raw => return Ok(Message::raw(self.encoded)),
            BodyKind::Data => Message::new(self.body()),
            BodyKind::SplitData => Message::from_data_sections(self.data_sections()),
            BodyKind::Sequence => {
                Message::from_sequences(self.sequences().collect::<Result<Vec<_>>>()?)
            }
            _ => Message::from_value(self.value()?),
        };
        // A message's getters cannot fail, so its fields must be of their types.
        self.header().and(self.properties())?;
        for (section, _) in Section::ALL.into_iter().filter(|(section, _)| !section.is_body()) {
            if let Some(raw) = section.all_in(self.encoded).next() {
                message.push_section(section, &self.decode(raw).map_err(bad_message)?);
            }
        }
        Ok(message)
    }

    /// A view of what a [`Message`] has encoded.
    #[inline]
    pub(super) fn of_own(encoded: &'a [u8], layout: Layout) -> Self {
        Self { encoded, layout, nesting: None }
    }

    /// Shows the sections that are present.
    pub(super) fn debug_sections(&self, fields: &mut fmt::DebugStruct<'_, '_>) {
        for (section, name) in Section::ALL.into_iter().filter(|(section, _)| !section.is_body()) {
            let Some(raw) = section.all_in(self.sections()).next() else { continue };
            match self.decode(raw) {
                Ok(value) => fields.field(name, &value),
                Err(malformed) => fields.field(name, &malformed),
            };
        }
    }

    #[inline]
    fn sections(&self) -> &'a [u8] {
        if self.body_kind() == BodyKind::Raw { &[] } else { self.encoded }
    }

    #[inline]
    fn decode(&self, raw: Raw<'a>) -> Result<Value<'a>, Malformed> {
        match self.nesting {
            Some(limits) => Value::decode(raw, limits),
            None => Value::decode_outermost(raw),
        }
    }

    fn checked_items(&self, raw: Raw<'a>) -> Result<Items<'a>> {
        self.decode(raw).and(raw.counted()).map(Into::into).map_err(bad_message)
    }

    fn entry(&self, section: Section, key: &str) -> Result<Option<Value<'a>>> {
        let found = section.items_in(self.sections()).and_then(|mut items| items.find(key));
        found.and_then(|raw| raw.map(|raw| self.decode(raw)).transpose()).map_err(bad_message)
    }

    fn map(&self, section: Section) -> Result<Map<'a>> {
        let raw = section.all_in(self.sections()).next();
        raw.map_or(Ok(Map::default()), |raw| self.checked_items(raw).map(Map))
    }
}

impl fmt::Debug for MessageView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("MessageView");
        self.debug_sections(&mut fields);
        fields.field("kind", &self.body_kind()).field("body_len", &self.body().len()).finish()
    }
}

#[cold]
fn bad_message(malformed: Malformed) -> Error {
    Error::from_cause(ErrorKind::BadMessage, malformed).context("the message is not valid AMQP 1.0")
}
