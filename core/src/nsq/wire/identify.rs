//! The JSON documents of the handshake.

use serde::{Deserialize, Serialize};

/// What a client asks for in IDENTIFY. A field left `None` gets nsqd's default.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Identify {
    /// A label in nsqd's statistics.
    pub client_id: Option<String>,
    /// A label in nsqd's statistics.
    pub hostname: Option<String>,
    /// A label in nsqd's statistics.
    pub user_agent: Option<String>,
    /// Asks for [`Negotiated`] as the reply. Without it nsqd ignores the upgrades.
    pub feature_negotiation: bool,
    /// In milliseconds; -1 turns heartbeats off.
    pub heartbeat_interval: Option<i64>,
    /// In bytes; -1 turns buffering off.
    pub output_buffer_size: Option<i64>,
    /// In milliseconds; -1 turns the timer off.
    pub output_buffer_timeout: Option<i64>,
    /// Milliseconds until an unsettled message is requeued.
    pub msg_timeout: Option<i64>,
    /// The percentage of messages to deliver. The others are discarded.
    pub sample_rate: Option<i64>,
    /// Asks for TLS, of any version.
    pub tls_v1: bool,
    /// Asks for Snappy.
    pub snappy: bool,
    /// Asks for DEFLATE.
    pub deflate: bool,
    /// The level of nsqd's own output.
    pub deflate_level: Option<i64>,
    /// The client's region, for nsqd's topology-aware delivery.
    pub topology_region: Option<String>,
    /// The client's zone, for nsqd's topology-aware delivery.
    pub topology_zone: Option<String>,
}

/// What nsqd grants. The default is what a plain `OK` stands for.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Negotiated {
    /// The highest RDY.
    pub max_rdy_count: u64,
    /// nsqd's version.
    pub version: String,
    /// Milliseconds after delivery beyond which TOUCH extends nothing.
    pub max_msg_timeout: u64,
    /// Milliseconds until an unsettled message is requeued.
    pub msg_timeout: u64,
    /// Whether TLS starts now.
    pub tls_v1: bool,
    /// Whether Snappy starts, after any TLS.
    pub snappy: bool,
    /// Whether DEFLATE starts, after any TLS.
    pub deflate: bool,
    /// Whether AUTH must come before any publish or SUB.
    pub auth_required: bool,
}

impl Default for Negotiated {
    fn default() -> Self {
        Self {
            max_rdy_count: 2500,
            version: String::new(),
            max_msg_timeout: 900_000,
            msg_timeout: 60_000,
            tls_v1: false,
            snappy: false,
            deflate: false,
            auth_required: false,
        }
    }
}

/// Who the auth service says the client is: the reply to AUTH.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Identity {
    /// The client's name.
    pub identity: String,
    /// A page about it.
    pub identity_url: String,
    /// How many grants it has.
    pub permission_count: u64,
}
