//! RESP2's syntax: finding whole values in a stream of bytes, and writing their parts.

use std::fmt;
use std::fmt::NumBuffer;

use bytes::{BufMut, Bytes, BytesMut};

use super::{Reply, ServerError, Value};
use crate::buffer::{Malformed, WriteQueue};
use crate::{Error, ErrorKind, Result};

/// The largest string that a server takes. It closes the connection on a larger one.
pub const MAX_BULK_BYTES: usize = 512 << 20;
/// Job commands nest four deep.
pub(crate) const DEFAULT_MAX_NESTING: usize = 16;

/// Why a [`Scanner`] cannot go on.
#[derive(Debug)]
pub(crate) enum Stop {
    Incomplete,
    Malformed(Malformed),
}

impl Stop {
    pub(crate) fn malformed<T>(why: &'static str) -> Result<T, Self> {
        Err(Self::Malformed(Malformed(why)))
    }

    /// `None` while more bytes are needed.
    pub(crate) fn into_result<T>(self) -> Result<Option<T>> {
        match self {
            Self::Incomplete => Ok(None),
            Self::Malformed(malformed) => Err(malformed.into()),
        }
    }
}

/// The start of a value, without the text of a string.
#[derive(Debug, Clone, Copy)]
pub(super) enum Head {
    Simple,
    Error,
    Integer(i64),
    Bulk(usize),
    Array(usize),
    NullBulk,
    NullArray,
}

/// A cursor over bytes that may end anywhere.
#[derive(Debug, Clone)]
pub(crate) struct Scanner<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl<'a> Scanner<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0 }
    }

    pub(crate) fn position(&self) -> usize {
        self.position
    }

    #[inline(always)]
    pub(super) fn head(&mut self) -> Result<Head, Stop> {
        match self.take(1)?[0] {
            b'+' => Ok(Head::Simple),
            b'-' => Ok(Head::Error),
            b':' => self.number().map(Head::Integer),
            b'$' => Ok(self.length(MAX_BULK_BYTES)?.map_or(Head::NullBulk, Head::Bulk)),
            b'*' => Ok(self.length(i32::MAX as usize)?.map_or(Head::NullArray, Head::Array)),
            _ => Stop::malformed("it is not RESP; is this a Disque client port?"),
        }
    }

    /// The contents of a bulk string whose head has been read.
    #[inline]
    pub(super) fn payload(&mut self, len: usize) -> Result<&'a [u8], Stop> {
        let payload = self.take(len)?;
        self.line_end()?;
        Ok(payload)
    }

    /// A simple or a bulk string: commands and editions differ.
    #[inline(always)]
    pub(crate) fn text(&mut self, max_bytes: usize) -> Result<&'a [u8], Stop> {
        match self.head()? {
            Head::Simple => self.line(max_bytes),
            Head::Bulk(len) if len <= max_bytes => self.payload(len),
            Head::Bulk(_) => Stop::malformed("a name is absurdly long"),
            _ => Stop::malformed("a string is missing"),
        }
    }

    #[inline]
    pub(super) fn line_end(&mut self) -> Result<(), Stop> {
        if self.take(2)? == b"\r\n" { Ok(()) } else { Stop::malformed("CR LF is missing") }
    }

    #[inline]
    fn take(&mut self, len: usize) -> Result<&'a [u8], Stop> {
        let taken = self.bytes[self.position..].get(..len).ok_or(Stop::Incomplete)?;
        self.position += len;
        Ok(taken)
    }

    #[inline]
    fn line(&mut self, max_bytes: usize) -> Result<&'a [u8], Stop> {
        let rest = &self.bytes[self.position..];
        match rest.iter().take(max_bytes + 1).position(|&byte| byte == b'\r') {
            Some(len) => self.payload(len),
            None if rest.len() <= max_bytes => Err(Stop::Incomplete),
            None => Stop::malformed("a number or name is absurdly long"),
        }
    }

    /// Nearly every number is a short length or count, which needs no search for its end.
    #[inline(always)]
    fn number(&mut self) -> Result<i64, Stop> {
        let digits = match self.bytes[self.position..] {
            [_, b'\r', b'\n', ..] => self.payload(1)?,
            [_, _, b'\r', b'\n', ..] => self.payload(2)?,
            [_, _, _, b'\r', b'\n', ..] => self.payload(3)?,
            _ => self.line("-9223372036854775808".len())?,
        };
        parse_integer(digits).map_or_else(|| Stop::malformed("a number is not one"), Ok)
    }

    #[inline(always)]
    fn length(&mut self, max: usize) -> Result<Option<usize>, Stop> {
        match self.number()? {
            -1 => Ok(None),
            len if (0..=max as i64).contains(&len) => Ok(Some(len as usize)),
            _ => Stop::malformed("a length is absurd"),
        }
    }
}

#[inline(always)]
fn parse_integer(text: &[u8]) -> Option<i64> {
    let (sign, digits) = text.strip_prefix(b"-").map_or((1, text), |digits| (-1, digits));
    digits.first()?;
    digits.iter().try_fold(0_i64, |number, digit| {
        let digit = digit.is_ascii_digit().then(|| i64::from(digit - b'0'))?;
        number.checked_mul(10)?.checked_add(sign * digit)
    })
}

/// Splits whole values off a stream, and remembers its place in one that is still arriving.
#[derive(Debug)]
pub struct Framer {
    max_frame_bytes: usize,
    max_nesting: usize,
    scanned: usize,
    /// No line that starts at `scanned` ends before this.
    searched: usize,
    /// The elements that each open array still lacks.
    lacking: Vec<usize>,
}

impl Framer {
    /// A framer that refuses values above `max_frame_bytes`.
    pub fn new(max_frame_bytes: usize) -> Self {
        Self {
            max_frame_bytes,
            max_nesting: DEFAULT_MAX_NESTING,
            scanned: 0,
            searched: 0,
            lacking: Vec::new(),
        }
    }

    /// Lets arrays nest this deep, in place of 16. Each level takes stack.
    #[must_use]
    pub fn max_nesting(self, max_nesting: usize) -> Self {
        Self { max_nesting, ..self }
    }

    /// Takes the first value off `bytes`, if all of it is there.
    pub fn split(&mut self, bytes: &mut BytesMut) -> Result<Option<Frame>> {
        const SHORTEST_VALUE_BYTES: usize = 3;
        let mut scanner = Scanner { bytes, position: self.scanned };
        loop {
            let head = match scanner.head() {
                Ok(Head::Simple | Head::Error) => {
                    let from = self.searched.max(scanner.position);
                    let Some(at) = bytes[from..].iter().position(|&byte| byte == b'\r') else {
                        self.searched = bytes.len();
                        return self.check_size(bytes.len()).map(|()| None);
                    };
                    // From here on a line is read as a string of that length is.
                    Head::Bulk(from + at - scanner.position)
                }
                Ok(head) => head,
                Err(stop) => return stop.into_result(),
            };
            self.check_size(scanner.position.saturating_add(match head {
                Head::Bulk(len) => len + 2,
                Head::Array(len) => len.saturating_mul(SHORTEST_VALUE_BYTES),
                _ => 0,
            }))?;
            if let Head::Bulk(len) = head
                && let Err(stop) = scanner.payload(len)
            {
                return stop.into_result();
            }
            self.scanned = scanner.position;
            if let Head::Array(len @ 1..) = head {
                if self.lacking.len() == self.max_nesting {
                    let why =
                        format!("a reply nests deeper than max_nesting ({})", self.max_nesting);
                    return Err(Error::new(ErrorKind::TooLarge, why));
                }
                self.lacking.push(len);
            } else if self.end_element() {
                self.searched = 0;
                return Ok(Some(Frame(bytes.split_to(std::mem::take(&mut self.scanned)).freeze())));
            }
        }
    }

    /// Whether that was the end of the outermost value.
    fn end_element(&mut self) -> bool {
        while let Some(lacking) = self.lacking.pop() {
            if lacking > 1 {
                self.lacking.push(lacking - 1);
                return false;
            }
        }
        true
    }

    fn check_size(&self, at_least: usize) -> Result<()> {
        let max = self.max_frame_bytes;
        if at_least > max {
            return Err(Error::too_large(at_least, "max_frame_bytes", max).context("a reply"));
        }
        Ok(())
    }
}

/// One whole, well-formed value, not yet taken apart.
#[derive(Clone, PartialEq, Eq)]
pub struct Frame(Bytes);

impl Frame {
    /// The bytes as they arrived.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The error that this is, if it is one.
    pub fn error(&self) -> Option<ServerError> {
        match self.0.starts_with(b"-").then(|| self.value()) {
            Some(Value::Error(error)) => Some(error),
            _ => None,
        }
    }

    /// The value. Its strings are slices of the frame.
    pub fn value(&self) -> Value {
        self.read(&mut Scanner::new(&self.0)).expect("the framer has checked the syntax")
    }

    /// The value as a typed reply. A server's error becomes an [`Error`].
    pub fn parse<T: Reply>(&self) -> Result<T> {
        match self.value() {
            Value::Error(error) => Err(error.into()),
            value => Ok(T::from_value(value)?),
        }
    }

    fn read(&self, scanner: &mut Scanner<'_>) -> Result<Value, Stop> {
        Ok(match scanner.head()? {
            Head::Simple => Value::Simple(self.0.slice_ref(scanner.line(self.0.len())?)),
            Head::Error => {
                Value::Error(ServerError::new(String::from_utf8_lossy(scanner.line(self.0.len())?)))
            }
            Head::Integer(number) => Value::Integer(number),
            Head::Bulk(len) => Value::Bulk(self.0.slice_ref(scanner.payload(len)?)),
            Head::Array(len) => {
                Value::Array((0..len).map(|_| self.read(scanner)).collect::<Result<_, _>>()?)
            }
            Head::NullBulk => Value::NullBulk,
            Head::NullArray => Value::NullArray,
        })
    }
}

// The bytes may hold a password.
impl fmt::Debug for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Frame({} bytes)", self.0.len())
    }
}

#[inline]
pub(super) fn put_line(out: &mut WriteQueue, kind: u8, text: &[u8]) {
    let buffer = out.buffer(text.len() + 3);
    buffer.put_u8(kind);
    buffer.extend_from_slice(text);
    buffer.extend_from_slice(b"\r\n");
}

#[inline]
pub(super) fn put_length(out: &mut WriteQueue, kind: u8, len: usize) {
    put_line(out, kind, len.format_into(&mut NumBuffer::new()).as_bytes());
}

#[inline]
pub(super) fn put_bulk(out: &mut WriteQueue, bytes: &[u8]) {
    put_length(out, b'$', bytes.len());
    out.put_slice(bytes);
    out.put_slice(b"\r\n");
}
