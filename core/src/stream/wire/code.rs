//! The broker's response codes, and what each means to a caller.

use std::fmt;

use crate::{Error, ErrorKind, Result};

/// A response code. Errors that the broker caused carry it as their [`detail`](Error::detail).
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Code(pub u16);

macro_rules! codes {
    ($($value:literal $name:ident $kind:ident $meaning:literal,)*) => {
        impl Code {
            $(#[doc = concat!("\"", $meaning, "\"")] pub const $name: Self = Self($value);)*

            fn kind_and_meaning(self) -> (ErrorKind, &'static str) {
                match self.0 {
                    $($value => (ErrorKind::$kind, $meaning),)*
                    _ => (ErrorKind::Rejected, "the broker refused"),
                }
            }
        }
    };
}

codes! {
    0x01 OK Rejected "no fault",
    0x02 STREAM_DOES_NOT_EXIST NotFound "the stream does not exist",
    0x03 SUBSCRIPTION_ID_IN_USE Conflict "the subscription id is in use",
    0x04 NO_SUCH_SUBSCRIPTION NotFound "the subscription does not exist",
    0x05 STREAM_ALREADY_EXISTS Conflict "the stream already exists",
    0x06 STREAM_NOT_AVAILABLE Unavailable "the stream is not available now",
    0x07 MECHANISM_NOT_SUPPORTED Authentication "the SASL mechanism is not supported",
    0x08 AUTHENTICATION_FAILURE Authentication "authentication failed: wrong user or password",
    0x09 SASL_ERROR Authentication "the SASL exchange failed",
    0x0a SASL_CHALLENGE Authentication "the broker sent a SASL challenge",
    0x0b LOOPBACK_ONLY Authentication "the user may connect only from the broker's own host",
    0x0c VIRTUAL_HOST_REFUSED AccessRefused "the virtual host is missing or closed to this user",
    0x0d UNKNOWN_FRAME Protocol "the broker did not understand a frame",
    0x0e FRAME_TOO_LARGE TooLarge "a frame was too large for the broker",
    0x0f INTERNAL_ERROR Unavailable "the broker had an internal error",
    0x10 ACCESS_REFUSED AccessRefused "the user lacks permission",
    0x11 PRECONDITION_FAILED Conflict "a precondition failed",
    0x12 NO_SUCH_PUBLISHER Unavailable "the broker no longer knows the publisher",
    0x13 NO_STORED_OFFSET NotFound "no offset is stored",
    0x14 MECHANISM_MAY_NOT_CHANGE Authentication "the SASL mechanism may not change",
    0x15 USER_MAY_NOT_CHANGE Authentication "the user may not change",
}

impl Code {
    /// The code behind `error`, if the broker is behind it.
    pub fn of(error: &Error) -> Option<Self> {
        error.detail().copied()
    }

    /// `Ok` for [`Code::OK`], and otherwise the error that the code stands for.
    pub fn check(self) -> Result<()> {
        if self == Self::OK { Ok(()) } else { Err(self.into()) }
    }
}

impl From<Code> for Error {
    fn from(code: Code) -> Self {
        Self::from_cause(code.kind_and_meaning().0, code)
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (code {:#04x})", self.kind_and_meaning().1, self.0)
    }
}

impl std::error::Error for Code {}
