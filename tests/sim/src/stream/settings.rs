//! How a cluster is configured before it starts.

use std::collections::BTreeMap;
use std::time::Duration;

use tickmq_core::stream::wire::Tune;

use super::Cluster;

pub(super) type Version = (u16, u16, u16);

pub(super) const SINGLE_ACTIVE_SINCE: Version = (3, 11, 0);
pub(super) const FILTERING_SINCE: Version = (3, 13, 0);
pub(super) const RESOLVE_OFFSET_SINCE: Version = (4, 3, 0);

pub(super) struct Settings {
    pub(super) nodes: usize,
    pub(super) version: Version,
    pub(super) tune: Tune,
    /// Each user and password, with how long a login by it lasts.
    pub(super) logins: BTreeMap<(String, String), Duration>,
    pub(super) forbidden_streams: Vec<String>,
    pub(super) advertised_host: Option<String>,
    pub(super) has_load_balancer: bool,
    pub(super) max_write_delay: Duration,
    pub(super) max_chunk_entries: u16,
    #[cfg(feature = "tls")]
    pub(super) tls: Option<std::sync::Arc<rustls::ServerConfig>>,
}

impl Settings {
    pub(super) fn new(nodes: usize) -> Self {
        Self {
            nodes,
            version: (4, 2, 5),
            tune: Tune { frame_max: 1 << 20, heartbeat_seconds: 60 },
            logins: [(("guest".to_owned(), "guest".to_owned()), Duration::MAX)].into(),
            forbidden_streams: Vec::new(),
            advertised_host: None,
            has_load_balancer: false,
            max_write_delay: Duration::from_millis(1),
            max_chunk_entries: 4096,
            #[cfg(feature = "tls")]
            tls: None,
        }
    }

    pub(super) fn has_tls(&self) -> bool {
        cfg_select! {
            feature = "tls" => self.tls.is_some(),
            _ => false,
        }
    }
}

impl Cluster {
    /// Acts as this version of RabbitMQ. Using a command that it lacks is a breach.
    #[must_use]
    pub fn version(mut self, major: u16, minor: u16, patch: u16) -> Self {
        self.settings.version = (major, minor, patch);
        self
    }

    /// Proposes this limit on a client's frames. The default is 1 MiB, and zero means none.
    #[must_use]
    pub fn frame_max(mut self, bytes: u32) -> Self {
        self.settings.tune.frame_max = bytes;
        self
    }

    /// Proposes this heartbeat interval. The default is 60, and zero means none.
    #[must_use]
    pub fn heartbeat_seconds(mut self, seconds: u32) -> Self {
        self.settings.tune.heartbeat_seconds = seconds;
        self
    }

    /// Accepts one more user and password.
    #[must_use]
    pub fn user(self, user: &str, password: &str) -> Self {
        self.token(user, password, Duration::MAX)
    }

    /// Accepts a token until `expiry` after the start, and then drops the connections that use it.
    #[must_use]
    pub fn token(mut self, user: &str, token: &str, expiry: Duration) -> Self {
        self.settings.logins.insert((user.to_owned(), token.to_owned()), expiry);
        self
    }

    /// Gives no user any permission on `stream`.
    #[must_use]
    pub fn forbid(mut self, stream: &str) -> Self {
        self.settings.forbidden_streams.push(stream.to_owned());
        self
    }

    /// Advertises this host instead of the true one, as a broker in a container does.
    #[must_use]
    pub fn advertised_host(mut self, host: &str) -> Self {
        self.settings.advertised_host = Some(host.to_owned());
        self
    }

    /// Puts a round-robin load balancer at the cluster's URL, numbered after the last node. The
    /// nodes hang up on whoever dials them directly.
    #[must_use]
    pub fn load_balancer(mut self) -> Self {
        self.settings.has_load_balancer = true;
        self
    }

    /// The longest that a write takes to be replicated and confirmed. The default is 1 ms.
    #[must_use]
    pub fn max_write_delay(mut self, delay: Duration) -> Self {
        self.settings.max_write_delay = delay;
        self
    }

    /// The most entries that one chunk holds, at least one. The default is 4,096.
    #[must_use]
    pub fn max_chunk_entries(mut self, entries: u16) -> Self {
        self.settings.max_chunk_entries = entries.max(1);
        self
    }

    /// Serves TLS from the first byte, and SASL EXTERNAL to every client that `config` admits.
    #[cfg(feature = "tls")]
    #[must_use]
    pub fn tls(mut self, config: std::sync::Arc<rustls::ServerConfig>) -> Self {
        self.settings.tls = Some(config);
        self
    }
}
