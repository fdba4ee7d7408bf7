//! The errors that nsqd sends, and what each means to a client.

use std::fmt;

use super::MessageId;
use crate::{Error, ErrorKind};

macro_rules! error_codes {
    ($($(#[$doc:meta])* $variant:ident = $word:literal => $kind:ident,)*) => {
        /// The first word of an error frame.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum ErrorCode {
            $($(#[$doc])* $variant,)*
            /// A word that this client does not know. It stays in the text.
            Other,
        }

        const CODES: &[(ErrorCode, &str, ErrorKind)] =
            &[$((ErrorCode::$variant, $word, ErrorKind::$kind),)*];
    };
}

error_codes! {
    /// The connection did not start with the magic.
    BadProtocol = "E_BAD_PROTOCOL" => Protocol,
    /// A command is unknown, out of place or out of range.
    Invalid = "E_INVALID" => Rejected,
    /// A topic's name is not valid.
    BadTopic = "E_BAD_TOPIC" => InvalidInput,
    /// A channel's name is not valid.
    BadChannel = "E_BAD_CHANNEL" => InvalidInput,
    /// A message is empty, too large or came too slowly.
    BadMessage = "E_BAD_MESSAGE" => Rejected,
    /// The body of an IDENTIFY, AUTH or MPUB is refused.
    BadBody = "E_BAD_BODY" => Rejected,
    /// An upgrade failed.
    IdentifyFailed = "E_IDENTIFY_FAILED" => Unavailable,
    /// The topic is going away, or the disk failed.
    PubFailed = "E_PUB_FAILED" => Unavailable,
    /// As `PubFailed`. Some of the batch may be queued.
    MpubFailed = "E_MPUB_FAILED" => Unavailable,
    /// As `PubFailed`.
    DpubFailed = "E_DPUB_FAILED" => Unavailable,
    /// The channel is going away, or has all the consumers it may.
    SubFailed = "E_SUB_FAILED" => Unavailable,
    /// The message is no longer in flight on this connection.
    FinFailed = "E_FIN_FAILED" => NotFound,
    /// As `FinFailed`.
    ReqFailed = "E_REQ_FAILED" => NotFound,
    /// As `FinFailed`.
    TouchFailed = "E_TOUCH_FAILED" => NotFound,
    /// The command needs an AUTH before it.
    AuthFirst = "E_AUTH_FIRST" => Authentication,
    /// The auth service refused the secret, or could not be reached.
    AuthFailed = "E_AUTH_FAILED" => Authentication,
    /// The secret grants nothing, or not this topic or channel.
    Unauthorized = "E_UNAUTHORIZED" => AccessRefused,
    /// This nsqd takes no AUTH.
    AuthDisabled = "E_AUTH_DISABLED" => Unsupported,
    /// nsqd could not answer an AUTH.
    AuthError = "E_AUTH_ERROR" => Unavailable,
}

impl ErrorCode {
    /// The code behind `error`, if it came from nsqd.
    pub fn of(error: &Error) -> Option<Self> {
        error.detail().map(|error: &ServerError| error.code)
    }
}

/// An error frame. Find it in an [`Error`] with [`Error::detail`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ServerError {
    /// Its class.
    pub code: ErrorCode,
    /// What follows the code.
    pub text: String,
}

impl ServerError {
    /// An error with this code and text.
    pub fn new(code: ErrorCode, text: impl Into<String>) -> Self {
        Self { code, text: text.into() }
    }

    pub(super) fn decode(data: &[u8]) -> Self {
        let whole = String::from_utf8_lossy(data);
        let (first, text) = whole.split_once(' ').unwrap_or((&whole, ""));
        match CODES.iter().find(|(_, word, _)| *word == first) {
            Some(&(code, ..)) => Self::new(code, text),
            None => Self::new(ErrorCode::Other, whole),
        }
    }

    /// Whether nsqd closes the connection after it.
    pub fn is_fatal(&self) -> bool {
        !matches!(self.code, ErrorCode::FinFailed | ErrorCode::ReqFailed | ErrorCode::TouchFailed)
    }

    /// The message that an error which is not fatal is about.
    pub fn message_id(&self) -> Option<MessageId> {
        let word = self.text.split(' ').nth(1).filter(|_| !self.is_fatal())?;
        MessageId::new(word.as_bytes())
    }

    fn kind(&self) -> ErrorKind {
        // nsqd gives these causes no code of their own.
        match self.code {
            ErrorCode::Invalid if self.text.ends_with("(TLS required)") => ErrorKind::Tls,
            ErrorCode::BadMessage | ErrorCode::BadBody if self.text.contains("failed to read") => {
                ErrorKind::Timeout
            }
            ErrorCode::BadMessage | ErrorCode::BadBody if self.text.contains("too big") => {
                ErrorKind::TooLarge
            }
            _ => self.entry().map_or(ErrorKind::Rejected, |&(.., kind)| kind),
        }
    }

    fn entry(&self) -> Option<&'static (ErrorCode, &'static str, ErrorKind)> {
        CODES.iter().find(|(code, ..)| *code == self.code)
    }
}

impl fmt::Display for ServerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.entry() {
            Some((_, word, _)) if self.text.is_empty() => f.write_str(word),
            Some((_, word, _)) => write!(f, "{word} {}", self.text),
            None => f.write_str(&self.text),
        }
    }
}

impl std::error::Error for ServerError {}

impl From<ServerError> for Error {
    fn from(error: ServerError) -> Self {
        let context = match error.code {
            ErrorCode::AuthFailed => "the secret is wrong, or nsqd cannot reach its auth service",
            _ => "nsqd refused",
        };
        Self::from_cause(error.kind(), error).context(context)
    }
}
