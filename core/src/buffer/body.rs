//! The payload of a message to send.

use std::ops::Deref;

use bytes::Bytes;

use super::WriteQueue;

/// A payload, borrowed or owned. Large owned payloads are sent without being copied.
///
/// ```
/// # use tickmq_core::Body;
/// assert_eq!(Body::from("hello"), Body::from(b"hello".to_vec()));
/// ```
#[derive(Debug, Clone)]
pub enum Body<'a> {
    /// Copied when sent.
    Borrowed(&'a [u8]),
    /// Moved when sent.
    Owned(Vec<u8>),
    /// Shared when sent.
    Shared(Bytes),
}

impl Body<'_> {
    /// The same payload without giving this one up, and without copying it.
    #[inline]
    pub fn reborrow(&self) -> Body<'_> {
        match self {
            Self::Shared(bytes) => bytes.into(),
            _ => Body::Borrowed(self),
        }
    }

    /// The payload as `Bytes`, copied if it was borrowed.
    pub fn into_bytes(self) -> Bytes {
        match self {
            Self::Borrowed(bytes) => Bytes::copy_from_slice(bytes),
            Self::Owned(bytes) => bytes.into(),
            Self::Shared(bytes) => bytes,
        }
    }

    /// Appends the payload to `out`.
    #[inline]
    pub fn write_to(self, out: &mut WriteQueue) {
        if self.len() < WriteQueue::SHARE_FROM_BYTES || matches!(self, Self::Borrowed(_)) {
            out.put_slice(&self);
        } else {
            out.put_shared(self.into_bytes());
        }
    }
}

impl Deref for Body<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Owned(bytes) => bytes,
            Self::Shared(bytes) => bytes,
        }
    }
}

impl Default for Body<'_> {
    fn default() -> Self {
        Self::Borrowed(&[])
    }
}

impl PartialEq for Body<'_> {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for Body<'_> {}

macro_rules! body_from {
    ($($source:ty => |$value:ident| $body:expr,)*) => {$(
        impl<'a> From<$source> for Body<'a> {
            #[inline]
            fn from($value: $source) -> Self {
                $body
            }
        }
    )*};
}

body_from! {
    &'a [u8] => |bytes| Self::Borrowed(bytes),
    &'a Vec<u8> => |bytes| Self::Borrowed(bytes),
    &'a str => |text| Self::Borrowed(text.as_bytes()),
    &'a String => |text| Self::Borrowed(text.as_bytes()),
    Vec<u8> => |bytes| Self::Owned(bytes),
    String => |text| Self::Owned(text.into_bytes()),
    Bytes => |bytes| Self::Shared(bytes),
    &'a Bytes => |bytes| match bytes.len() {
        ..WriteQueue::SHARE_FROM_BYTES => Self::Borrowed(bytes),
        _ => Self::Shared(bytes.clone()),
    },
}

impl<'a, const N: usize> From<&'a [u8; N]> for Body<'a> {
    #[inline]
    fn from(bytes: &'a [u8; N]) -> Self {
        Self::Borrowed(bytes)
    }
}
