//! The nine kinds of section that a message is made of.

use super::compound::Cursor;
use super::encoding::{BINARY, DESCRIBED, LIST, MAP, NULL, Raw, SMALL_ULONG};
use super::value::Value;
use crate::buffer::{Malformed, Reader};

const NOT_A_SECTION: Malformed = Malformed("it holds something other than AMQP 1.0 sections");

/// A kind of section, in the order of the wire. Its value is its descriptor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Section {
    Header = 0x70,
    DeliveryAnnotations,
    Annotations,
    Properties,
    ApplicationProperties,
    Data,
    Sequence,
    Value,
    Footer,
}

impl Section {
    /// Each kind with its symbolic descriptor.
    pub(super) const ALL: [(Self, &str); 9] = [
        (Self::Header, "amqp:header:list"),
        (Self::DeliveryAnnotations, "amqp:delivery-annotations:map"),
        (Self::Annotations, "amqp:message-annotations:map"),
        (Self::Properties, "amqp:properties:list"),
        (Self::ApplicationProperties, "amqp:application-properties:map"),
        (Self::Data, "amqp:data:binary"),
        (Self::Sequence, "amqp:amqp-sequence:list"),
        (Self::Value, "amqp:amqp-value:*"),
        (Self::Footer, "amqp:footer:map"),
    ];

    /// What a section of this kind starts with.
    #[inline]
    pub(super) const fn descriptor(self) -> [u8; 3] {
        [DESCRIBED, SMALL_ULONG, self as u8]
    }

    #[inline]
    pub(super) fn is_body(self) -> bool {
        matches!(self, Self::Data | Self::Sequence | Self::Value)
    }

    /// The type that the section holds, unless any will do.
    #[inline]
    pub(super) fn family(self) -> Option<u8> {
        match self {
            Self::Header | Self::Properties | Self::Sequence => Some(LIST),
            Self::Data => Some(BINARY),
            Self::Value => None,
            _ => Some(MAP),
        }
    }

    /// Reads the next section. Some encoders write a null for an empty one.
    #[inline]
    pub(super) fn read<'a>(reader: &mut Reader<'a>) -> Result<(Self, Raw<'a>), Malformed> {
        let section = match *reader.rest() {
            [DESCRIBED, SMALL_ULONG, code @ 0x70..=0x78, ref rest @ ..] => {
                *reader = Reader::new(rest);
                Self::ALL[usize::from(code - 0x70)].0
            }
            _ => Self::read_long_descriptor(reader)?,
        };
        let raw = Raw::read(reader)?;
        if section.family().is_some_and(|family| family != raw.family()) && raw.code != NULL {
            return Err(Malformed("a section holds the wrong type of value"));
        }
        Ok((section, raw))
    }

    #[cold]
    fn read_long_descriptor(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        if reader.u8()? != DESCRIBED {
            return Err(NOT_A_SECTION);
        }
        let descriptor = Value::decode_outermost(Raw::read(reader)?)?;
        let is_it = |&(section, name): &(Self, &str)| {
            descriptor == Value::Ulong(section as u64) || descriptor == Value::symbol(name)
        };
        Self::ALL.into_iter().find(is_it).map(|(section, _)| section).ok_or(NOT_A_SECTION)
    }

    /// The values of the sections of this kind among `sections`, which are known to be whole.
    #[inline]
    pub(super) fn all_in(self, sections: &[u8]) -> impl Iterator<Item = Raw<'_>> {
        let mut reader = Reader::new(sections);
        std::iter::from_fn(move || {
            while !reader.is_empty() {
                let (section, raw) = Self::read(&mut reader).ok()?;
                if section == self && raw.code != NULL {
                    return Some(raw);
                }
            }
            None
        })
    }

    /// The items of the list or map of this kind among `sections`: none if it is absent.
    #[inline]
    pub(super) fn items_in(self, sections: &[u8]) -> Result<Cursor<'_>, Malformed> {
        self.all_in(sections).next().map_or(Ok((0, &[][..])), Raw::counted).map(Cursor::from)
    }
}
