//! The names of jobs and nodes.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::str::FromStr;
use std::time::Duration;

use super::{Reply, Value};
use crate::buffer::Malformed;
use crate::{Error, Result};

/// The name of a job in the whole cluster.
///
/// An id that came with a fetched job also remembers the node that delivered it, so that commands
/// about the job go there. That plays no part in comparing or printing ids.
///
/// ```
/// # use tickmq_core::disque::JobId;
/// let id: JobId = "D-18efb249-yzIHx/Ru7nSkZCLxcWklJS0N-05a1".parse()?;
/// assert_eq!(id.origin().unwrap().to_string(), "18efb249");
/// assert!(!id.is_at_most_once());
/// # Ok::<(), tickmq_core::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct JobId {
    bytes: [u8; Self::MAX_BYTES],
    len: u8,
    delivered_by: Option<NodePrefix>,
}

impl JobId {
    /// Ids have 40 bytes, and had 48 before 1.0-rc1.
    pub(in crate::disque) const MAX_BYTES: usize = 55;

    /// The id spelt by `text`: up to 55 printable ASCII characters, in any layout.
    #[inline(always)]
    pub fn from_bytes(text: &[u8]) -> Result<Self, Malformed> {
        // With the usual length known, the check and the copy become a few wide instructions.
        match <&[u8; 40]>::try_from(text) {
            Ok(usual) => Self::parse(usual),
            Err(_) => Self::parse(text),
        }
    }

    #[inline(always)]
    fn parse(text: &[u8]) -> Result<Self, Malformed> {
        let is_printable = text.iter().fold(true, |all, byte| all & byte.is_ascii_graphic());
        if !is_printable || !(1..=Self::MAX_BYTES).contains(&text.len()) {
            return Err(Malformed("a job id is not 1 to 55 printable ASCII characters"));
        }
        let mut bytes = [0; Self::MAX_BYTES];
        bytes[..text.len()].copy_from_slice(text);
        Ok(Self { bytes, len: text.len() as u8, delivered_by: None })
    }

    /// The id as it is on the wire.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }

    /// The id as text.
    pub fn as_str(&self) -> &str {
        str::from_utf8(self.as_bytes()).expect("an id is ASCII")
    }

    /// Whether the id has the layout of 1.0-rc1, the only one whose parts are understood.
    #[inline]
    pub fn is_well_formed(&self) -> bool {
        self.len == 40 && self.bytes[0] == b'D' && [1, 10, 35].map(|at| self.bytes[at]) == *b"---"
    }

    /// The node that took the ADDJOB. It may since have died, or hold no copy.
    #[inline]
    pub fn origin(&self) -> Option<NodePrefix> {
        self.hex_field(2..10).map(NodePrefix)
    }

    /// Whether the job was added with a retry of zero, and so is never queued again.
    pub fn is_at_most_once(&self) -> bool {
        self.hex_field(36..40).is_some_and(|minutes| minutes & 1 == 0)
    }

    /// The job's TTL, rounded up by two minutes at most, and cut off at about 45 days.
    pub fn rough_ttl(&self) -> Option<Duration> {
        self.hex_field(36..40).map(|minutes| Duration::from_mins(u64::from((minutes | 1) + 1)))
    }

    /// The node that delivered the job under this id.
    #[inline]
    pub fn delivered_by(&self) -> Option<NodePrefix> {
        self.delivered_by
    }

    pub(in crate::disque) fn set_delivered_by(&mut self, node: Option<NodePrefix>) {
        self.delivered_by = node;
    }

    #[inline]
    fn hex_field(&self, range: std::ops::Range<usize>) -> Option<u32> {
        self.is_well_formed().then(|| parse_hex(&self.bytes[range]))?
    }
}

impl PartialEq for JobId {
    fn eq(&self, other: &Self) -> bool {
        self.bytes == other.bytes
    }
}

impl Eq for JobId {}

impl PartialOrd for JobId {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for JobId {
    fn cmp(&self, other: &Self) -> Ordering {
        self.bytes.cmp(&other.bytes)
    }
}

impl Hash for JobId {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.bytes.hash(state);
    }
}

/// The name of a node: 40 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId {
    digits: [u8; 40],
    prefix: NodePrefix,
}

impl NodeId {
    /// The id spelt by `text`.
    pub fn from_bytes(text: &[u8]) -> Result<Self, Malformed> {
        let digits = text.try_into().ok().filter(|_| text.iter().all(u8::is_ascii_hexdigit));
        let id = digits
            .and_then(|digits| Some(Self { digits, prefix: NodePrefix(parse_hex(&text[..8])?) }));
        id.ok_or(Malformed("a node id is not 40 hexadecimal digits"))
    }

    /// The id as text.
    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.digits).expect("an id is ASCII")
    }

    /// The part that job ids repeat.
    #[inline]
    pub fn prefix(&self) -> NodePrefix {
        self.prefix
    }
}

/// The first eight digits of a [`NodeId`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodePrefix(u32);

impl fmt::Display for NodePrefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x}", self.0)
    }
}

#[inline]
fn parse_hex(digits: &[u8]) -> Option<u32> {
    digits.iter().try_fold(0, |number, &digit| Some(number << 4 | char::from(digit).to_digit(16)?))
}

macro_rules! text_conversions {
    ($($id:ident)*) => {$(
        impl FromStr for $id {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                Self::from_bytes(text.as_bytes()).map_err(|why| Error::invalid(why.0))
            }
        }

        impl fmt::Display for $id {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl fmt::Debug for $id {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl Reply for $id {
            fn from_value(value: Value) -> Result<Self, Malformed> {
                Self::from_bytes(value.as_bytes().unwrap_or_default())
            }

            fn to_value(&self) -> Value {
                Value::bulk(self.as_str())
            }
        }
    )*};
}

text_conversions!(JobId NodeId);
