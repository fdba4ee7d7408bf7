//! What became of settling a delivery that belongs to one connection.

/// What became of an acknowledgement or a refusal, in AMQP 0-9-1 and NSQ.
///
/// It is not an error, because a consumer should carry on in every case.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Settlement {
    /// It goes out with the next write, or in a transaction with the commit.
    Accepted,
    /// Nothing is sent: the channel or connection that the delivery came on has ended, and the
    /// message will come again.
    Stale,
    /// Nothing is sent: the broker forgot the message when it sent it.
    NotNeeded,
}
