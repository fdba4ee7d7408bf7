//! A message to send: its body, its getters and its encoding.

use std::borrow::Cow;
use std::fmt;

use bytes::{Buf, Bytes, BytesMut};

use super::compound::{List, Map};
use super::encoding::{BINARY, WIDE, code_for_size, size_width};
use super::fields::{Header, Properties};
use super::layout::{BodyKind, Layout};
use super::section::Section;
use super::value::Value;
use super::view::MessageView;
use crate::buffer::{Malformed, WriteQueue};
use crate::{Body, Error, Result};

/// A message to send. A plain body allocates nothing, and all other sections share one allocation.
///
/// A setter replaces what was set before. One that is given what AMQP 1.0 forbids makes the send
/// fail, with the reason.
///
/// ```
/// # use tickmq_core::stream::message::Message;
/// let order = Message::new(r#"{"sku":7}"#).content_type("application/json").property("eu", true);
/// assert_eq!(order.get_property("eu"), Some(true.into()));
///
/// // Messages that differ only in their bodies can share the rest.
/// let next = order.reborrow().with_body(r#"{"sku":8}"#);
/// assert_eq!(next.get_properties().content_type, Some("application/json"));
/// ```
#[derive(Clone)]
pub struct Message<'a> {
    body: Body<'a>,
    /// Every section but the body, in order and encoded, so that sending only copies.
    pub(super) sections: Cow<'a, [u8]>,
    /// How much of the end of `sections` goes after the body.
    pub(super) footer_len: u32,
    form: Form,
    /// The first thing that a setter refused.
    flaw: Option<&'static Malformed>,
}

/// What `Message::body` holds. It is as wide as the padding that it would otherwise leave.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
enum Form {
    Data,
    EncodedSections,
    Raw,
}

impl<'a> Message<'a> {
    /// A message whose body is one data section, as every client expects.
    #[inline]
    pub fn new(body: impl Into<Body<'a>>) -> Self {
        Self::of(Form::Data, body.into())
    }

    /// Bytes to store as they are, with no AMQP 1.0 around them and no other sections.
    ///
    /// Unless they are AMQP 1.0 already, only a raw consumer can read them, and they make the
    /// broker close the connection of an AMQP 0-9-1 reader of the stream.
    #[inline]
    pub fn raw(bytes: impl Into<Body<'a>>) -> Self {
        Self::of(Form::Raw, bytes.into())
    }

    /// A message whose body is an amqp-value.
    pub fn from_value<'v>(value: impl Into<Value<'v>>) -> Self {
        Self::of_sections(Section::Value, [value.into()])
    }

    /// A message whose body is an amqp-sequence for each list, or one empty one.
    pub fn from_sequences<'v>(lists: impl IntoIterator<Item = List<'v>>) -> Self {
        let mut lists = lists.into_iter();
        let lists = [lists.next().unwrap_or_default()].into_iter().chain(lists);
        Self::of_sections(Section::Sequence, lists.map(Value::List))
    }

    /// A message whose body is a data section for each part, or one empty one.
    pub fn from_data_sections<'p>(parts: impl IntoIterator<Item = &'p [u8]>) -> Self {
        let mut parts = parts.into_iter();
        let parts = [parts.next().unwrap_or_default()].into_iter().chain(parts);
        Self::of_sections(Section::Data, parts.map(Value::from))
    }

    /// Replaces the body with one data section.
    #[inline]
    #[must_use]
    pub fn with_body(self, body: impl Into<Body<'a>>) -> Self {
        Self { body: shareable(body.into()), form: Form::Data, ..self }
    }

    /// The same message without giving this one up, and without copying it.
    #[inline]
    pub fn reborrow(&self) -> Message<'_> {
        Message { body: self.body.reborrow(), sections: Cow::Borrowed(&self.sections), ..*self }
    }

    /// The same message, borrowing nothing.
    pub fn into_owned(self) -> Message<'static> {
        let Self { body, sections, footer_len, form, flaw } = self;
        let (body, sections) = (body.into_bytes().into(), sections.into_owned().into());
        Message { body, sections, footer_len, form, flaw }
    }

    /// The body, as [`MessageView::body`] gives it.
    #[inline]
    pub fn body(&self) -> &[u8] {
        self.encoded_body().map_or(&self.body, |view| view.body())
    }

    /// What the bytes of the body are.
    pub fn body_kind(&self) -> BodyKind {
        let plain = if self.form == Form::Raw { BodyKind::Raw } else { BodyKind::Data };
        self.encoded_body().map_or(plain, |view| view.body_kind())
    }

    /// The body, if it is an amqp-value.
    pub fn get_value(&self) -> Option<Value<'_>> {
        self.encoded_body()?.value().ok()?
    }

    /// The header, with defaults for what is not set.
    pub fn get_header(&self) -> Header {
        self.view().header().unwrap_or_default()
    }

    /// The standard properties.
    pub fn get_properties(&self) -> Properties<'_> {
        self.view().properties().unwrap_or_default()
    }

    /// The application property `key`.
    pub fn get_property(&self, key: &str) -> Option<Value<'_>> {
        self.view().property(key).ok()?
    }

    /// All application properties.
    pub fn get_application_properties(&self) -> Map<'_> {
        self.view().application_properties().unwrap_or_default()
    }

    /// The message annotation `key`.
    pub fn get_annotation(&self, key: &str) -> Option<Value<'_>> {
        self.view().annotation(key).ok()?
    }

    /// All message annotations.
    pub fn get_annotations(&self) -> Map<'_> {
        self.view().annotations().unwrap_or_default()
    }

    /// The annotations meant for the next hop alone.
    pub fn get_delivery_annotations(&self) -> Map<'_> {
        self.view().delivery_annotations().unwrap_or_default()
    }

    /// The annotations that follow the body.
    pub fn get_footer(&self) -> Map<'_> {
        self.view().footer().unwrap_or_default()
    }

    /// Fails if the message cannot be sent. A producer calls this for every send.
    #[inline]
    pub fn validate(&self) -> Result<()> {
        match self.flaw {
            Some(flaw) => Err(invalid(flaw.0)),
            None if self.form == Form::Raw && !self.sections.is_empty() => {
                Err(invalid("a raw message has no header, properties or annotations"))
            }
            None => Ok(()),
        }
    }

    /// The number of bytes that the message takes in a stream.
    #[inline]
    pub fn encoded_len(&self) -> usize {
        self.sections.len() + self.body_head_len() + self.body.len()
    }

    /// Appends `prefix` and then the encoded message. A large owned body is not copied.
    #[inline(always)]
    pub fn write_to(&self, prefix: &[u8], out: &mut WriteQueue) {
        let body: &[u8] = &self.body;
        let is_shared =
            body.len() >= WriteQueue::SHARE_FROM_BYTES && matches!(self.body, Body::Shared(_));
        if is_shared || self.footer_len > 0 {
            return self.write_in_pieces(prefix, out);
        }
        let buffer = out.buffer(prefix.len() + self.encoded_len());
        buffer.extend_from_slice(prefix);
        if !self.sections.is_empty() {
            buffer.extend_from_slice(&self.sections);
        }
        self.put_body_head(buffer);
        buffer.extend_from_slice(body);
    }

    /// The encoded message.
    pub fn to_bytes(&self) -> Bytes {
        let mut out = WriteQueue::default();
        self.write_to(&[], &mut out);
        out.copy_to_bytes(out.len())
    }

    /// Appends a section that sorts after all those present.
    pub(super) fn push_section(&mut self, section: Section, value: &Value<'_>) {
        let sections = self.sections.to_mut();
        let start = sections.len();
        sections.extend_from_slice(&section.descriptor());
        value.encode(sections);
        if section == Section::Footer {
            self.footer_len = (sections.len() - start) as u32;
        }
    }

    /// Keeps the first `flaw` for [`Message::validate`].
    #[cold]
    pub(super) fn refuse(&mut self, flaw: &'static Malformed) {
        self.flaw.get_or_insert(flaw);
    }

    #[inline]
    fn of(form: Form, body: Body<'a>) -> Self {
        Self {
            body: shareable(body),
            sections: Cow::Borrowed(&[]),
            footer_len: 0,
            form,
            flaw: None,
        }
    }

    fn of_sections<'v>(section: Section, values: impl IntoIterator<Item = Value<'v>>) -> Self {
        let (mut message, mut body) = (Self::new(Body::default()), Vec::new());
        for value in values {
            message.admit(&value);
            body.extend_from_slice(&section.descriptor());
            value.encode(&mut body);
        }
        Self { body: shareable(body.into()), form: Form::EncodedSections, ..message }
    }

    /// Setters encode only what they have checked, so reading this cannot fail.
    fn view(&self) -> MessageView<'_> {
        MessageView::of_own(&self.sections, Layout::NO_BODY)
    }

    #[inline]
    fn encoded_body(&self) -> Option<MessageView<'_>> {
        let layout =
            (self.form == Form::EncodedSections).then(|| Layout::scan(&self.body).ok())??;
        Some(MessageView::of_own(&self.body, layout))
    }

    #[inline]
    fn body_head_len(&self) -> usize {
        match self.form {
            Form::Data => 4 + size_width(code_for_size(BINARY, self.body.len())),
            Form::EncodedSections | Form::Raw => 0,
        }
    }

    /// Appends what goes before the body, in arrays whose fixed sizes make for plain stores.
    #[inline(always)]
    fn put_body_head(&self, out: &mut BytesMut) {
        let [described, ulong, data] = Section::Data.descriptor();
        match (self.form, (self.body.len() as u32).to_be_bytes()) {
            (Form::Data, [0, 0, 0, len]) => {
                out.extend_from_slice(&[described, ulong, data, BINARY, len])
            }
            (Form::Data, [a, b, c, d]) => {
                out.extend_from_slice(&[described, ulong, data, BINARY | WIDE, a, b, c, d])
            }
            (Form::EncodedSections | Form::Raw, _) => {}
        }
    }

    fn write_in_pieces(&self, prefix: &[u8], out: &mut WriteQueue) {
        let (before, footer) =
            self.sections.split_at(self.sections.len() - self.footer_len as usize);
        out.put_slice(prefix);
        out.put_slice(before);
        self.put_body_head(out.buffer(self.body_head_len()));
        self.body.reborrow().write_to(out);
        out.put_slice(footer);
    }
}

/// A large `Vec` becomes `Bytes`, which a borrowed message can send without a copy.
#[inline(always)]
fn shareable(body: Body<'_>) -> Body<'_> {
    match body {
        Body::Owned(bytes) if bytes.len() >= WriteQueue::SHARE_FROM_BYTES => {
            Body::Shared(bytes.into())
        }
        body => body,
    }
}

#[cold]
fn invalid(reason: &str) -> Error {
    Error::invalid(reason).context("invalid message")
}

impl Default for Message<'_> {
    fn default() -> Self {
        Self::new(Body::default())
    }
}

impl fmt::Debug for Message<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Message");
        self.view().debug_sections(&mut fields);
        fields.field("kind", &self.body_kind()).field("body_len", &self.body().len()).finish()
    }
}

impl<'a, T: Into<Body<'a>>> From<T> for Message<'a> {
    #[inline]
    fn from(body: T) -> Self {
        Self::new(body)
    }
}

impl<'a> From<&'a Message<'_>> for Message<'a> {
    #[inline]
    fn from(message: &'a Message<'_>) -> Self {
        message.reborrow()
    }
}
