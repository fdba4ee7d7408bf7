//! Where the nodes are, and how the client treats them.

use std::time::Duration;

use super::Strategy;
use super::wire::{DEFAULT_MAX_NESTING, MAX_BULK_BYTES};
use crate::setters::setters;
use crate::url::{self, Scheme, Url};
use crate::{Backoff, Endpoint, Error, Result, Secret, Tls};

const SCHEME: Scheme = Scheme { name: "disque", default_port: 7711, tls: false };

/// The settings of a Disque client.
///
/// ```
/// # use tickmq_core::{Endpoint, disque::{Config, Strategy}};
/// let config = Config::from_url("disque://:secret@one,two:7712")?
///     .endpoint_with_password(Endpoint::new("three", 7711), "another secret")
///     .strategy(Strategy::NeverSwitch);
/// # Ok::<(), tickmq_core::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Config {
    /// Each with its own password, if it has one.
    pub(super) nodes: Vec<(Endpoint, Option<Secret>)>,
    pub(super) password: Option<Secret>,
    pub(super) tls: Option<Tls>,
    pub(super) heartbeat: Duration,
    pub(super) connect_timeout: Duration,
    pub(super) request_timeout: Duration,
    pub(super) fetch_interval: Duration,
    pub(super) backoff: Backoff,
    pub(super) recovery: bool,
    pub(super) discovery: bool,
    pub(super) strategy: Strategy,
    pub(super) connection_name: Option<String>,
    pub(super) max_frame_bytes: usize,
    pub(super) max_nesting: usize,
    pub(super) max_settlements: usize,
    pub(super) max_requests: usize,
    pub(super) max_request_bytes: usize,
    pub(super) max_fetches: usize,
    pub(super) max_nodes: usize,
}

impl Config {
    /// The defaults, with one address to start from.
    pub fn new(endpoint: Endpoint) -> Self {
        Self {
            nodes: vec![(endpoint, None)],
            password: None,
            tls: None,
            heartbeat: Duration::from_secs(5),
            connect_timeout: Duration::from_secs(10),
            request_timeout: Duration::from_secs(10),
            fetch_interval: Duration::from_secs(1),
            backoff: Backoff::default(),
            recovery: true,
            discovery: true,
            strategy: Strategy::default(),
            connection_name: None,
            max_frame_bytes: 64 << 20,
            max_nesting: DEFAULT_MAX_NESTING,
            max_settlements: 256 << 10,
            max_requests: 10_000,
            max_request_bytes: 16 << 20,
            max_fetches: 4096,
            max_nodes: 64,
        }
    }

    /// Reads `disque://[:password@]host[:port][,host[:port]…][?heartbeat=SECONDS]`.
    pub fn from_url(url: &str) -> Result<Self> {
        let mut url = Url::parse(url, &[SCHEME])?;
        let heartbeat = url.take_number("heartbeat")?.map(Duration::from_secs);
        url.refuse_other_options(&["heartbeat"])?;
        if url.user.is_some() {
            return Err(url::invalid(
                "Disque has no users; write a password as disque://:password@host",
            ));
        }
        if url.path.is_some() {
            return Err(url::invalid("a Disque address has no path"));
        }
        let mut config = Self::new(url.endpoints[0].clone());
        config.heartbeat = heartbeat.unwrap_or(config.heartbeat);
        config.password = url.password.filter(|password| !password.expose().is_empty());
        Ok(url.endpoints.into_iter().fold(config, Self::endpoint))
    }

    /// Adds an address to start from. The first to be tried is chosen at random.
    #[must_use]
    pub fn endpoint(mut self, endpoint: Endpoint) -> Self {
        if self.nodes.iter().all(|(known, _)| *known != endpoint) {
            self.nodes.push((endpoint, None));
        }
        self
    }

    /// Adds or replaces an address, with a password that goes to no other. An empty password
    /// means that this node has none.
    #[must_use]
    pub fn endpoint_with_password(
        mut self,
        endpoint: Endpoint,
        password: impl Into<Secret>,
    ) -> Self {
        self.nodes.retain(|(known, _)| *known != endpoint);
        self.nodes.push((endpoint, Some(password.into())));
        self
    }

    setters! {
        /// The password of every node that has none of its own, discovered ones included.
        password(password: impl Into<Secret>) => password = Some(password.into());
        /// Uses TLS with every node. The server has none itself, so this is for a proxy before it.
        tls(tls: Tls) => tls = Some(tls);
        /// The name that `CLIENT LIST` shows: printable ASCII without spaces.
        connection_name(name: impl Into<String>) => connection_name = Some(name.into());
    }

    setters! {
        /// Each node is sent HELLO twice in this time, and given up when silent for twice as
        /// long. 5 s by default. Zero turns that off, and with it the refreshing of priorities.
        heartbeat: Duration,
        /// The time allowed to connect to one address and be greeted. 10 s by default.
        connect_timeout: Duration,
        /// The time allowed for a reply, beyond what the command may block. 10 s by default.
        request_timeout: Duration,
        /// The longest that one GETJOB blocks; a longer wait is made of several. It bounds how
        /// long closing takes, since GETJOB cannot be cancelled. 1 s by default.
        fetch_interval: Duration,
        /// The delays between attempts to repair a connection.
        backoff: Backoff,
        /// Whether to go on when the node in use is lost. On by default.
        recovery: bool,
        /// Whether to use the nodes that HELLO lists. On by default. Turn it off where their
        /// addresses cannot be reached, as behind a proxy.
        discovery: bool,
        /// How to choose the node in use. [`Strategy::job_count`] by default.
        strategy: Strategy,
        /// The largest job body or other reply, either way. 64 MiB by default, 512 MiB at most.
        max_frame_bytes: usize,
        /// How deep the arrays of a reply may nest. 16 by default, and at least 4.
        max_nesting: usize,
        /// An acknowledgement fails while this many are unanswered. 262,144 by default. Fetching
        /// waits from a thirty-second of it on.
        max_settlements: usize,
        /// A command waits while this many are unanswered. 10,000 by default.
        max_requests: usize,
        /// A command waits while this many bytes of them are unanswered. 16 MiB by default.
        max_request_bytes: usize,
        /// The most consumers and fetches at once. Each has a connection. 4,096 by default.
        max_fetches: usize,
        /// No node is discovered once this many are known. Each has a connection. 64 by default.
        max_nodes: usize,
    }

    /// The password for `endpoint`.
    pub(super) fn password_of(&self, endpoint: &Endpoint) -> Option<&Secret> {
        let own = self.nodes.iter().find(|(known, _)| known == endpoint);
        let password = own.and_then(|(_, own)| own.as_ref()).or(self.password.as_ref());
        password.filter(|password| !password.expose().is_empty())
    }

    pub(super) fn validate(&self) -> Result<()> {
        let is_name = |name: &String| name.bytes().all(|byte| byte.is_ascii_graphic());
        let waits = [self.connect_timeout, self.request_timeout, self.fetch_interval];
        let limits = [self.max_requests, self.max_request_bytes, self.max_fetches, self.max_nodes];
        let fault = if waits.contains(&Duration::ZERO) {
            "connect_timeout, request_timeout and fetch_interval must be above zero"
        } else if limits.contains(&0) {
            "max_requests, max_request_bytes, max_fetches and max_nodes must be above zero"
        } else if self.max_nesting < 4 || self.max_settlements == 0 {
            "max_nesting must be at least 4, and max_settlements above zero"
        } else if !(1024..=MAX_BULK_BYTES).contains(&self.max_frame_bytes) {
            "max_frame_bytes must be from 1 KiB to 512 MiB"
        } else if !self.connection_name.iter().all(is_name) {
            "a connection name must be printable ASCII without spaces"
        } else {
            return self.strategy.validate();
        };
        Err(Error::invalid(fault))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_node_gets_its_own_password_or_else_the_common_one() {
        let [one, two, three, found] =
            ["one", "two", "three", "found"].map(|h| Endpoint::new(h, 7711));
        let config = Config::from_url("disque://:common@one,two,one").unwrap();
        let config = config
            .endpoint_with_password(two.clone(), "own")
            .endpoint_with_password(three.clone(), "");
        let passwords = [one, two, three, found].map(|node| config.password_of(&node).cloned());
        assert_eq!(
            passwords,
            [Some("common"), Some("own"), None, Some("common")].map(|p| p.map(Secret::from))
        );
        assert_eq!(config.nodes.len(), 3);
        assert!(!format!("{config:?}").contains("common"));
    }

    #[test]
    fn a_url_with_parts_that_disque_lacks_is_refused_without_repeating_them() {
        for url in ["disque://hunter2@host", "disque://host/hunter2", "disque://host?hunter2=1"] {
            assert!(!Config::from_url(url).unwrap_err().to_string().contains("hunter2"));
        }
    }
}
