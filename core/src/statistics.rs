//! A client's counters, the same for every protocol.

/// A snapshot of one client. Counts run from its start.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Messages that the broker confirmed.
    pub confirmed: u64,
    /// Messages that were accepted for sending and then failed.
    pub failed: u64,
    /// Messages sent again after an interruption.
    pub resent: u64,
    /// Messages that have no outcome yet.
    pub unconfirmed: u64,
    /// Bytes held for messages that have no outcome yet.
    pub unconfirmed_bytes: u64,
    /// Messages received from the broker.
    pub delivered: u64,
    /// Bytes received that the application has not taken yet.
    pub unread_bytes: u64,
    /// Interruptions that the client set out to repair. A lost connection is one, however many
    /// producers and consumers it served.
    pub recoveries: u64,
    /// Connections that are open now.
    pub connections: u64,
    /// Socket reads that returned data.
    pub reads: u64,
    /// Bytes read from sockets.
    pub bytes_read: u64,
    /// Socket writes that took data.
    pub writes: u64,
    /// Bytes written to sockets.
    pub bytes_written: u64,
}
