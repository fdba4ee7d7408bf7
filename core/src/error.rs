//! The one error type of every protocol.

use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;

use crate::Endpoint;

/// The result of any tickmq operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, where, and whether to try again. Cheap to clone.
///
/// ```
/// # use tickmq_core::{Endpoint, Error, ErrorKind};
/// let error = Error::new(ErrorKind::NotFound, "the stream does not exist")
///     .about("orders")
///     .at(&Endpoint::new("localhost", 5552));
/// assert_eq!(error.to_string(), r#""orders" at localhost:5552: the stream does not exist"#);
/// assert!(!error.is_retryable());
/// ```
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    endpoint: Option<Endpoint>,
    subject: Option<String>,
    fate: Option<Fate>,
    failed_sends: u64,
    cause: Option<Arc<dyn StdError + Send + Sync>>,
}

/// The class of an [`Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The caller gave a URL, name, setting or message that cannot be used.
    InvalidInput,
    /// Something is larger than its limit.
    TooLarge,
    /// The broker, or this build, lacks the feature.
    Unsupported,
    /// No connection could be opened.
    Connect,
    /// TLS could not be set up, or the peer could not be verified.
    Tls,
    /// The broker refused the credentials.
    Authentication,
    /// The user may not use the virtual host, stream or queue.
    AccessRefused,
    /// The stream, queue or other resource does not exist.
    NotFound,
    /// The resource exists with other settings, or someone else holds it.
    Conflict,
    /// The resource exists but cannot serve now, as during an election.
    Unavailable,
    /// The message matched no queue or partition.
    Unroutable,
    /// The broker refused for a reason of its own.
    Rejected,
    /// The deadline passed.
    Timeout,
    /// An open connection ended or went silent.
    ConnectionLost,
    /// The peer broke the protocol, or speaks another.
    Protocol,
    /// One message or batch cannot be read. Those after it still arrive.
    BadMessage,
    /// The handle or its client is closed.
    Closed,
}

/// What became of a message that was not confirmed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Fate {
    /// The broker refused it.
    Rejected,
    /// It never left this process.
    NotSent,
    /// It was sent and no answer came. The broker may hold it.
    Unknown,
}

impl Error {
    /// An error whose `message` names the likely cause.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details {
            kind,
            message: message.into(),
            endpoint: None,
            subject: None,
            fate: None,
            failed_sends: 0,
            cause: None,
        }))
    }

    /// An error of the kind [`ErrorKind::InvalidInput`].
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// The error for using `what`, such as "producer", after it was closed.
    pub fn closed(what: &str) -> Self {
        Self::new(ErrorKind::Closed, format!("the {what} is closed"))
    }

    /// A timeout that says `what` did not happen, and tells of the `obstacle` if one is known.
    pub fn timeout(what: String, obstacle: Option<&Self>) -> Self {
        match obstacle {
            Some(obstacle) => obstacle.clone().with_kind(ErrorKind::Timeout).context(what),
            None => Self::new(ErrorKind::Timeout, what),
        }
    }

    /// An error of the kind [`ErrorKind::TooLarge`], for more `bytes` than `setting` allows.
    #[cold]
    pub fn too_large(bytes: usize, setting: &str, most: usize) -> Self {
        Self::new(ErrorKind::TooLarge, format!("{bytes} bytes exceed {setting} ({most})"))
    }

    /// An error that reads as `cause` does and keeps it for [`Error::detail`].
    pub fn from_cause(kind: ErrorKind, cause: impl StdError + Send + Sync + 'static) -> Self {
        Self::new(kind, cause.to_string()).with_detail(cause)
    }

    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether the same call may succeed later with nothing changed by the caller.
    pub fn is_retryable(&self) -> bool {
        use ErrorKind::{Connect, ConnectionLost, Timeout, Unavailable};
        matches!(self.kind(), Connect | ConnectionLost | Timeout | Unavailable)
    }

    /// The broker involved.
    pub fn endpoint(&self) -> Option<&Endpoint> {
        self.0.endpoint.as_ref()
    }

    /// The stream, queue, exchange or topic involved.
    pub fn subject(&self) -> Option<&str> {
        self.0.subject.as_deref()
    }

    /// For a failed send, what became of the message. For a flush, of the first that failed.
    pub fn fate(&self) -> Option<Fate> {
        self.0.fate
    }

    /// How many sends this error stands for: 1 from a confirm, any number from a flush or close.
    pub fn failed_sends(&self) -> u64 {
        self.0.failed_sends
    }

    /// The typed value behind the error, such as a broker's reply code or an [`std::io::Error`].
    pub fn detail<T: StdError + 'static>(&self) -> Option<&T> {
        self.0.cause.as_deref()?.downcast_ref()
    }

    /// Names the broker, unless one is named already.
    #[must_use]
    pub fn at(self, endpoint: &Endpoint) -> Self {
        self.edit(|details| _ = details.endpoint.get_or_insert_with(|| endpoint.clone()))
    }

    /// Names the stream, queue, exchange or topic.
    #[must_use]
    pub fn about(self, subject: &str) -> Self {
        self.edit(|details| details.subject = Some(subject.to_owned()))
    }

    /// Puts the error in another class, where the caller knows more than its source did.
    #[must_use]
    pub fn with_kind(self, kind: ErrorKind) -> Self {
        self.edit(|details| details.kind = kind)
    }

    /// Makes this the outcome of one send.
    #[must_use]
    pub fn with_fate(self, fate: Fate) -> Self {
        self.edit(|details| (details.fate, details.failed_sends) = (Some(fate), 1))
    }

    /// Makes this stand for `count` failed sends.
    #[must_use]
    pub fn with_failed_sends(self, count: u64) -> Self {
        self.edit(|details| details.failed_sends = count)
    }

    /// Keeps a typed value for [`Error::detail`]. The message should already tell of it.
    #[must_use]
    pub fn with_detail(self, detail: impl StdError + Send + Sync + 'static) -> Self {
        self.edit(|details| details.cause = Some(Arc::new(detail)))
    }

    /// Puts `context` before the message.
    #[must_use]
    pub fn context(self, context: impl fmt::Display) -> Self {
        self.edit(|details| details.message = format!("{context}: {}", details.message))
    }

    fn edit(mut self, change: impl FnOnce(&mut Details)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { message, endpoint, subject, fate, failed_sends, .. } = &*self.0;
        match (subject, endpoint) {
            (Some(subject), Some(endpoint)) => write!(f, "{subject:?} at {endpoint}: ")?,
            (Some(subject), None) => write!(f, "{subject:?}: ")?,
            (None, Some(endpoint)) => write!(f, "{endpoint}: ")?,
            (None, None) => {}
        }
        if *failed_sends > 1 {
            write!(f, "{failed_sends} sends failed; the first: ")?;
        }
        match fate {
            Some(Fate::Rejected) => f.write_str("message rejected: ")?,
            Some(Fate::NotSent) => f.write_str("message not sent: ")?,
            Some(Fate::Unknown) => f.write_str("message sent, outcome unknown: ")?,
            None => {}
        }
        f.write_str(message)
    }
}

// `main` prints errors with `Debug`, so it is kept readable.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl StdError for Error {}
