//! A server's refusals, and what each means for the caller.

use crate::{Error, ErrorKind, Fate};

/// A refusal by the server, found with [`Error::detail`].
///
/// ```
/// # use tickmq_core::{Error, disque::{ErrorCode, ServerError}};
/// let error = Error::from(ServerError::new("PAUSED Queue paused in input, try later"));
/// assert_eq!(ErrorCode::of(&error), Some(ErrorCode::Paused));
/// assert!(error.is_retryable());
/// ```
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{line}")]
pub struct ServerError {
    line: String,
}

macro_rules! error_codes {
    ($($(#[$doc:meta])* $name:ident = $prefix:literal, $kind:ident;)*) => {
        /// The first word of a [`ServerError`].
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ErrorCode {
            $($(#[$doc])* $name,)*
            /// A word that this client does not know.
            Other,
        }

        impl ErrorCode {
            fn from_prefix(prefix: &str) -> Self {
                match prefix {
                    $($prefix => Self::$name,)*
                    _ => Self::Other,
                }
            }

            fn kind(self) -> ErrorKind {
                match self {
                    $(Self::$name => ErrorKind::$kind,)*
                    Self::Other => ErrorKind::Rejected,
                }
            }
        }
    };
}

error_codes! {
    /// `ERR`: bad syntax, a number out of range, an unknown command.
    Generic = "ERR", Rejected;
    /// `NOAUTH`: the node wants a password.
    NoAuth = "NOAUTH", Authentication;
    /// `BADID`: a job id is malformed, and nothing was done.
    BadId = "BADID", InvalidInput;
    /// `NOJOB`: this node does not know the job.
    NoJob = "NOJOB", NotFound;
    /// `TOOLATE`: half of the job's TTL has passed, so its retry cannot be put off.
    TooLate = "TOOLATE", Conflict;
    /// `MAXLEN`: the queue is full.
    MaxLen = "MAXLEN", Unavailable;
    /// `PAUSED`: the queue takes no jobs on this node.
    Paused = "PAUSED", Unavailable;
    /// `NOREPL`: the job could not be copied to enough nodes.
    NoReplication = "NOREPL", Unavailable;
    /// `LEAVING`: the node is being retired.
    Leaving = "LEAVING", Unavailable;
    /// `OOM`: the node is short of memory.
    OutOfMemory = "OOM", Unavailable;
    /// `LOADING`: the node is reading its append-only file.
    Loading = "LOADING", Unavailable;
    /// `MISCONF`: the node cannot write its append-only file.
    Misconfigured = "MISCONF", Unavailable;
    /// `CLUSTERDOWN`: the Redis Cluster under the module edition is down.
    ClusterDown = "CLUSTERDOWN", Unavailable;
}

impl ErrorCode {
    /// The code behind `error`, if it came from the server.
    pub fn of(error: &Error) -> Option<Self> {
        error.detail().map(ServerError::code)
    }
}

impl ServerError {
    /// The error whose text, without the leading `-`, is `line`.
    pub fn new(line: impl AsRef<str>) -> Self {
        Self { line: line.as_ref().replace(char::is_control, " ") }
    }

    /// The whole text, code included.
    pub fn line(&self) -> &str {
        &self.line
    }

    /// The first word.
    pub fn code(&self) -> ErrorCode {
        ErrorCode::from_prefix(self.line.split(' ').next().unwrap_or_default())
    }

    /// Whether the node says that it is being retired.
    pub fn tells_of_leaving(&self) -> bool {
        self.code() == ErrorCode::Leaving || self.line.ends_with("I'm leaving the cluster")
    }

    /// What became of a job whose ADDJOB got this answer.
    pub fn fate(&self) -> Fate {
        match self.code() {
            // Copies were already on their way, and the node's attempt to delete them may fail.
            ErrorCode::Leaving => Fate::Unknown,
            ErrorCode::NoReplication if !self.lacks_nodes() => Fate::Unknown,
            _ => Fate::Rejected,
        }
    }

    fn lacks_nodes(&self) -> bool {
        self.line.starts_with("NOREPL Not enough")
    }
}

impl From<ServerError> for Error {
    fn from(error: ServerError) -> Self {
        let kind = match error.line() {
            line if line.starts_with("ERR max number of clients") => ErrorKind::Unavailable,
            line if line.starts_with("ERR unknown command") => ErrorKind::Unsupported,
            _ => error.code().kind(),
        };
        let advice = match error.code() {
            ErrorCode::NoAuth => " (no password is set for this node)",
            _ if error.lacks_nodes() => " (a node is down or leaving; set a lower `replicate`)",
            _ => "",
        };
        Self::new(kind, format!("{error}{advice}")).with_detail(error)
    }
}
