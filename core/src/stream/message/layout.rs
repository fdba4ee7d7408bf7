//! Where the body of an encoded message lies.

use std::ops::Range;

use super::encoding::{BINARY, DESCRIBED, Raw, SMALL_ULONG, STRING, WIDE};
use super::section::Section;
use super::value::Value;
use crate::buffer::{Malformed, Reader};

const DATA: u8 = Section::Data as u8;
const WIDE_BINARY: u8 = BINARY | WIDE;

/// The place and kind of a message's body, found without decoding the other sections.
///
/// ```
/// # use tickmq_core::stream::message::Layout;
/// let encoded = b"\x00\x53\x75\xa0\x02hi";
/// assert_eq!(&encoded[Layout::scan(encoded)?.body_range()], b"hi");
/// # Ok::<(), tickmq_core::buffer::Malformed>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    start: u32,
    end: u32,
    kind: BodyKind,
}

/// What the bytes of a body are.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
// Leaves no padding in a layout, which would be copied in odd pieces that stall the processor.
#[repr(u32)]
pub enum BodyKind {
    /// The content of the one data section. A message with no body section has an empty one.
    Data,
    /// Several data sections, still encoded.
    SplitData,
    /// The content of an amqp-value that is a string.
    StringValue,
    /// The content of an amqp-value that is a binary.
    BinaryValue,
    /// An amqp-value section of any other type, still encoded.
    Value,
    /// One or more amqp-sequence sections, still encoded.
    Sequence,
    /// The whole message, which is not taken to be AMQP 1.0.
    Raw,
}

impl Layout {
    pub(super) const NO_BODY: Self = Self { start: 0, end: 0, kind: BodyKind::Data };

    /// Checks that `encoded` is a run of whole sections, and finds the body.
    #[inline(always)]
    pub fn scan(encoded: &[u8]) -> Result<Self, Malformed> {
        let start = match *encoded {
            [DESCRIBED, SMALL_ULONG, DATA, BINARY, len, ref body @ ..]
                if body.len() == usize::from(len) =>
            {
                5
            }
            [DESCRIBED, SMALL_ULONG, DATA, WIDE_BINARY, 0, a, b, c, ref body @ ..]
                if body.len() == u32::from_be_bytes([0, a, b, c]) as usize =>
            {
                8
            }
            _ => {
                // Returning this as it is would send the results of the arms above through memory.
                let Self { start, end, kind } = Self::scan_sections(encoded)?;
                return Ok(Self { start, end, kind });
            }
        };
        Ok(Self::new(start..encoded.len(), BodyKind::Data))
    }

    /// The layout of `len` bytes that are all body. No entry of a stream reaches 4 GiB.
    #[inline]
    pub fn raw(len: usize) -> Self {
        Self::new(0..len, BodyKind::Raw)
    }

    /// Where the body lies in the encoded message.
    #[inline]
    pub fn body_range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }

    /// What the bytes of the body are.
    #[inline]
    pub fn body_kind(self) -> BodyKind {
        self.kind
    }

    /// Whether the body is spread over several data sections. See [`Layout::join_data`].
    #[inline]
    pub fn is_split(self) -> bool {
        self.kind == BodyKind::SplitData
    }

    /// The scanned message `encoded` again, with its data sections joined into one.
    pub fn join_data(self, encoded: &[u8]) -> Vec<u8> {
        if !self.is_split() {
            return encoded.to_vec();
        }
        let range = self.body_range();
        let parts: Vec<_> = Section::Data.all_in(encoded).map(|part| part.content).collect();
        let mut joined = [&encoded[..range.start], &Section::Data.descriptor()].concat();
        Value::from(parts.concat()).encode(&mut joined);
        joined.extend_from_slice(&encoded[range.end..]);
        joined
    }

    #[inline]
    fn new(body: Range<usize>, kind: BodyKind) -> Self {
        Self { start: body.start as u32, end: body.end as u32, kind }
    }

    /// Takes the sections around the body in any order, since no reading depends on it.
    fn scan_sections(encoded: &[u8]) -> Result<Self, Malformed> {
        if encoded.is_empty() || u32::try_from(encoded.len()).is_err() {
            return Err(Malformed("it is empty, or longer than any entry of a stream"));
        }
        let mut reader = Reader::new(encoded);
        let position = |reader: &Reader<'_>| encoded.len() - reader.rest().len();
        let mut layout = Self::NO_BODY;
        let (mut seen, mut previous, mut body_start) = (0_u16, None, 0);
        while !reader.is_empty() {
            let start = position(&reader);
            let (section, raw) = Section::read(&mut reader)?;
            let end = position(&reader);
            let slot = if section.is_body() { Section::Data } else { section };
            let bit = 1 << (slot as u8 - Section::Header as u8);
            if seen & bit != 0 {
                let kind = match section {
                    Section::Data if previous == Some(section) => BodyKind::SplitData,
                    Section::Sequence if previous == Some(section) => BodyKind::Sequence,
                    _ => return Err(Malformed("it repeats a section or has two bodies")),
                };
                layout = Self::new(body_start..end, kind);
            } else if section.is_body() {
                body_start = start;
                layout = Self::of_lone_section(section, raw, start..end);
            }
            seen |= bit;
            previous = Some(section);
        }
        Ok(layout)
    }

    fn of_lone_section(section: Section, raw: Raw<'_>, whole: Range<usize>) -> Self {
        let content = whole.end - raw.content.len()..whole.end;
        match (section, raw.family()) {
            (Section::Data, _) => Self::new(content, BodyKind::Data),
            (Section::Sequence, _) => Self::new(whole, BodyKind::Sequence),
            (_, STRING) => Self::new(content, BodyKind::StringValue),
            (_, BINARY) => Self::new(content, BodyKind::BinaryValue),
            _ => Self::new(whole, BodyKind::Value),
        }
    }
}
