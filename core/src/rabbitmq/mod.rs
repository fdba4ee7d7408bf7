//! What RabbitMQ's two protocols have in common.

mod login;

pub(crate) use login::Login;

/// Where the leader of a new stream or quorum queue starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LeaderLocator {
    /// On the node that takes the request.
    ClientLocal,
    /// On the node with the fewest leaders.
    Balanced,
}

impl LeaderLocator {
    /// The broker's word for it.
    #[cfg(any(feature = "stream", feature = "client"))]
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::ClientLocal => "client-local",
            Self::Balanced => "balanced",
        }
    }
}
