//! The words that stand in a command line, checked so that they cannot change the command.

use std::fmt;
use std::sync::Arc;

use crate::{Error, Result};

const EPHEMERAL: &str = "#ephemeral";

/// A valid topic or channel name.
///
/// ```
/// # use tickmq_core::nsq::wire::Name;
/// assert!(Name::new("clicks.v2#ephemeral").is_ok());
/// assert!(Name::new("two words").is_err());
/// ```
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name(Arc<str>);

impl Name {
    /// Checks `text` by nsqd's rule.
    pub fn new(text: &str) -> Result<Self> {
        let stem = text.trim_suffix(EPHEMERAL);
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        if stem.is_empty() || text.len() > 64 || !stem.bytes().all(is_allowed) {
            let rule = "a topic or channel name has 1 to 64 ASCII letters, digits, '.', '_' or \
                        '-', and may end in #ephemeral";
            return Err(Error::invalid(rule).about(text));
        }
        Ok(Self(text.into()))
    }

    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether nsqd keeps it in memory only, and deletes it once it is unused.
    pub fn is_ephemeral(&self) -> bool {
        self.0.ends_with(EPHEMERAL)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A message's id. It is unique only within one topic of one nsqd.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(align(8))] // Copies at odd offsets stall the loads that follow them.
pub struct MessageId([u8; 16]);

impl MessageId {
    /// An id that no message has, since nsqd starts each with a timestamp.
    pub const UNUSED: Self = Self([b'0'; 16]);

    /// The id with these bytes, if they are 16 visible ASCII characters.
    #[inline]
    pub fn new(bytes: &[u8]) -> Option<Self> {
        let id: [u8; 16] = bytes.try_into().ok()?;
        // Without an early exit the check is a few vector instructions.
        id.iter()
            .fold(true, |is_valid, byte| is_valid & byte.is_ascii_graphic())
            .then_some(Self(id))
    }

    /// The bytes as nsqd sent them.
    #[inline]
    pub fn as_bytes(&self) -> &[u8; 16] {
        &self.0
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&String::from_utf8_lossy(&self.0))
    }
}

impl fmt::Debug for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
