//! The broker's reply codes, and the errors that they become.

use super::wire::{MethodId, Text};
use crate::{Error, ErrorKind};

/// What the broker said when it closed a channel or a connection, or returned a message.
///
/// ```
/// # use tickmq_core::{Error, amqp::BrokerError};
/// fn is_locked(error: &Error) -> bool {
///     BrokerError::code_of(error) == Some(BrokerError::RESOURCE_LOCKED)
/// }
/// ```
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text} ({code})")]
#[non_exhaustive]
pub struct BrokerError {
    /// The reply code.
    pub code: u16,
    /// The broker's explanation.
    pub text: String,
    /// The method at fault, or zeros.
    pub method: MethodId,
}

#[allow(missing_docs, reason = "the specification names and explains every code")]
impl BrokerError {
    pub const CONTENT_TOO_LARGE: u16 = 311;
    pub const NO_ROUTE: u16 = 312;
    pub const CONNECTION_FORCED: u16 = 320;
    pub const ACCESS_REFUSED: u16 = 403;
    pub const NOT_FOUND: u16 = 404;
    pub const RESOURCE_LOCKED: u16 = 405;
    pub const PRECONDITION_FAILED: u16 = 406;
    pub const FRAME_ERROR: u16 = 501;
    pub const COMMAND_INVALID: u16 = 503;
    pub const CHANNEL_ERROR: u16 = 504;
    pub const UNEXPECTED_FRAME: u16 = 505;
    pub const RESOURCE_ERROR: u16 = 506;
    pub const NOT_ALLOWED: u16 = 530;
    pub const NOT_IMPLEMENTED: u16 = 540;
    pub const INTERNAL_ERROR: u16 = 541;
}

impl BrokerError {
    pub(super) fn new(code: u16, text: &Text<'_>, method: MethodId) -> Self {
        Self { code, text: text.to_string(), method }
    }

    /// The code behind `error`, if the broker is behind it.
    pub fn code_of(error: &Error) -> Option<u16> {
        error.detail::<Self>().map(|said| said.code)
    }

    /// Whether the connection, its user or its node may have no more channels.
    pub(super) fn is_about_channel_limit(&self) -> bool {
        self.code == Self::NOT_ALLOWED && self.opens("number of channels")
    }

    fn opens(&self, words: &str) -> bool {
        self.text.split_once(" - ").is_some_and(|(_, text)| text.starts_with(words))
    }

    /// RabbitMQ uses some codes for several things, which only its wording tells apart.
    fn kind(&self) -> ErrorKind {
        let opens = |words| self.opens(words);
        let says = |words: &[&str]| words.iter().any(|words| self.text.contains(words));
        let is_absent = opens("no queue") || opens("no exchange");
        // The queue exists, but its node is down or its process is not running.
        let is_down = says(&[
            "is down or inaccessible",
            "has crashed",
            "by supervisor",
            "due to timeout",
            "being demoted",
        ]);
        match self.code {
            Self::CONTENT_TOO_LARGE => ErrorKind::TooLarge,
            Self::NO_ROUTE => ErrorKind::Unroutable,
            Self::CONNECTION_FORCED => ErrorKind::ConnectionLost,
            Self::ACCESS_REFUSED if self.text.ends_with("in exclusive use") => ErrorKind::Conflict,
            Self::NOT_ALLOWED if self.text.ends_with("not found") => ErrorKind::NotFound,
            Self::NOT_ALLOWED if self.is_about_channel_limit() => ErrorKind::TooLarge,
            // Lost connections count towards it until the broker notices.
            Self::NOT_ALLOWED if says(&["connection limit "]) => ErrorKind::Unavailable,
            // A queue, or the cluster's own metadata, is without a leader.
            Self::INTERNAL_ERROR if says(&["timed out", "due to timeout", "due to a timeout"]) => {
                ErrorKind::Unavailable
            }
            Self::ACCESS_REFUSED | Self::NOT_ALLOWED => ErrorKind::AccessRefused,
            Self::NOT_FOUND if is_down && !is_absent => ErrorKind::Unavailable,
            Self::NOT_FOUND => ErrorKind::NotFound,
            Self::RESOURCE_LOCKED => ErrorKind::Conflict,
            Self::PRECONDITION_FAILED if opens("inequivalent") => ErrorKind::Conflict,
            Self::PRECONDITION_FAILED if says(&["not have a running replica"]) => {
                ErrorKind::Unavailable
            }
            Self::PRECONDITION_FAILED if opens("message size") => ErrorKind::TooLarge,
            Self::FRAME_ERROR..=Self::UNEXPECTED_FRAME => ErrorKind::Protocol,
            Self::RESOURCE_ERROR => ErrorKind::Unavailable,
            Self::NOT_IMPLEMENTED => ErrorKind::Unsupported,
            _ => ErrorKind::Rejected,
        }
    }
}

impl From<BrokerError> for Error {
    fn from(said: BrokerError) -> Self {
        Self::from_cause(said.kind(), said)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_is_worth_a_retry_if_the_cluster_is_not_ready() {
        for (code, text, is_retryable) in [
            (541, "INTERNAL_ERROR - Could not add binding due to timeout", true),
            (541, "INTERNAL_ERROR - timed out consuming from quorum queue 'q'", true),
            (541, "INTERNAL_ERROR", false),
            (406, "PRECONDITION_FAILED - queue 'q' does not have a running replica", true),
            (406, "PRECONDITION_FAILED - invalid arg 'x-stream-offset' for queue 'q'", false),
            (404, "NOT_FOUND - failed: its leader may be stopping or being demoted", true),
            (404, "NOT_FOUND - no queue 'being demoted' in vhost '/'", false),
        ] {
            let said = BrokerError::new(code, &text.into(), MethodId::default());
            assert_eq!(Error::from(said).is_retryable(), is_retryable, "{text}");
        }
    }
}
