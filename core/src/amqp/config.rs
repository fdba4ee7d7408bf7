//! Where to connect, as whom, and within which limits.

use std::time::Duration;

use super::wire::DEFAULT_MAX_NESTING;
use crate::rabbitmq::Login;
use crate::setters::setters;
use crate::url::{Scheme, Url};
use crate::{Backoff, Endpoint, Error, Result, Secret, Tls};

const SCHEMES: [Scheme; 2] = [
    Scheme { name: "amqp", default_port: 5672, tls: false },
    Scheme { name: "amqps", default_port: 5671, tls: true },
];
const OPTIONS: [&str; 6] = [
    "heartbeat",
    "connection_timeout",
    "channel_max",
    "frame_max",
    "auth_mechanism",
    "server_name_indication",
];
/// RabbitMQ 4.1 and later hang up on anything smaller.
const MIN_FRAME_BYTES: u32 = 8192;

/// The settings of an AMQP client.
///
/// ```
/// # use {std::time::Duration, tickmq_core::amqp::Config};
/// let config = Config::from_url("amqp://app:secret@one,two/billing")?
///     .connection_name("invoicing")
///     .heartbeat(Duration::from_secs(5));
/// # Ok::<(), tickmq_core::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Config {
    pub(super) endpoints: Vec<Endpoint>,
    pub(super) login: Login,
    pub(super) virtual_host: String,
    pub(super) tls: Option<Tls>,
    pub(super) connection_name: Option<String>,
    pub(super) heartbeat: Duration,
    pub(super) connect_timeout: Duration,
    pub(super) request_timeout: Duration,
    pub(super) stall_timeout: Duration,
    pub(super) restore_timeout: Duration,
    pub(super) backoff: Backoff,
    pub(super) recovery: bool,
    pub(super) max_refusals: u32,
    pub(super) max_channels: u16,
    pub(super) frame_max: u32,
    pub(super) max_header_bytes: u32,
    pub(super) max_message_bytes: u32,
    pub(super) max_nesting: usize,
}

impl Config {
    /// The defaults for one broker: the user `guest` in the virtual host `/`, without TLS.
    pub fn new(endpoint: Endpoint) -> Self {
        Self {
            endpoints: vec![endpoint],
            login: Login::guest(),
            virtual_host: "/".into(),
            tls: None,
            connection_name: None,
            heartbeat: Duration::from_secs(10),
            connect_timeout: Duration::from_secs(10),
            request_timeout: Duration::from_secs(10),
            stall_timeout: Duration::from_mins(2),
            restore_timeout: Duration::from_secs(30),
            backoff: Backoff::default(),
            recovery: true,
            max_refusals: 5,
            max_channels: 2047,
            frame_max: 128 << 10,
            max_header_bytes: 4 << 20,
            max_message_bytes: 512 << 20,
            max_nesting: DEFAULT_MAX_NESTING,
        }
    }

    /// Reads `amqp[s]://user:password@host:port,host:port/vhost?option=value`.
    ///
    /// A path of `/` or none means the virtual host `/`. The options are `heartbeat` (seconds),
    /// `connection_timeout` (milliseconds), `channel_max`, `frame_max`, `auth_mechanism` (`plain`
    /// or `external`) and `server_name_indication`.
    pub fn from_url(url: &str) -> Result<Self> {
        let mut url = Url::parse(url, &SCHEMES)?;
        let mut config = Self::new(url.endpoints[0].clone());
        config.tls = url.scheme.tls.then(Tls::default);
        config.login = Login::take_from(&mut url);
        if let Some(seconds) = url.take_number("heartbeat")? {
            config.heartbeat = Duration::from_secs(seconds);
        }
        if let Some(millis) = url.take_number("connection_timeout")? {
            config.connect_timeout = Duration::from_millis(millis);
        }
        // In a URL, 0 leaves the limit to the broker.
        if let Some(count) = url.take_number("channel_max")? {
            config.max_channels = if count == 0 { u16::MAX } else { count };
        }
        if let Some(bytes) = url.take_number("frame_max")?.filter(|&bytes| bytes != 0) {
            config.frame_max = bytes;
        }
        match url.take_option("auth_mechanism").map(|name| name.to_ascii_lowercase()).as_deref() {
            None | Some("plain") => {}
            Some("external") => config.login = Login::External,
            Some(_) => return Err(Error::invalid("auth_mechanism must be plain or external")),
        }
        if let Some(name) = url.take_option("server_name_indication") {
            let needs_tls = || Error::invalid("server_name_indication needs an amqps:// URL");
            config.tls = Some(config.tls.ok_or_else(needs_tls)?.server_name(name));
        }
        let is_file = |key: &str| matches!(key, "cacertfile" | "certfile" | "keyfile");
        if url.options.iter().any(|(key, _)| is_file(key)) {
            return Err(Error::invalid("a URL cannot name certificates; pass them to Config::tls"));
        }
        url.refuse_other_options(&OPTIONS)?;
        config.virtual_host = url.path.unwrap_or(config.virtual_host);
        config.endpoints = url.endpoints;
        config.validate().map(|()| config)
    }

    /// Adds a broker of the same cluster, to try when those before it fail.
    #[must_use]
    pub fn endpoint(mut self, endpoint: Endpoint) -> Self {
        self.endpoints.push(endpoint);
        self
    }

    /// Logs in with the mechanism PLAIN. An OAuth 2 token goes in `password`.
    #[must_use]
    pub fn credentials(self, user: impl Into<String>, password: impl Into<Secret>) -> Self {
        Self { login: Login::Plain { user: user.into(), password: password.into() }, ..self }
    }

    /// Logs in with the mechanism EXTERNAL, as the user that the TLS client certificate names.
    #[must_use]
    pub fn external_auth(self) -> Self {
        Self { login: Login::External, ..self }
    }

    setters! {
        /// The virtual host. `/` by default.
        virtual_host(name: impl Into<String>) => virtual_host = name.into();
        /// Connects over TLS with these settings.
        tls(tls: Tls) => tls = Some(tls);
        /// The name that the broker shows its operators.
        connection_name(name: impl Into<String>) => connection_name = Some(name.into());
    }

    setters! {
        /// The heartbeat interval, rounded up to seconds, unless the broker asks for a shorter one.
        /// A broker that is silent for two is given up. 10 s by default; zero turns it off.
        heartbeat: Duration,
        /// How long one attempt to connect and log in may take. 10 s by default.
        connect_timeout: Duration,
        /// How long a request may take, any wait for a reconnection included. 10 s by default.
        request_timeout: Duration,
        /// How long the broker may leave a channel without a reply before its connection is given
        /// up. 2 minutes by default: RabbitMQ takes one to say that a queue's node is down.
        stall_timeout: Duration,
        /// How long recovery waits for the broker to let go of a lost connection's exclusive queues
        /// and consumers. 30 s by default, and never less than four heartbeat intervals.
        restore_timeout: Duration,
        /// The delays between attempts to recover.
        backoff: Backoff,
        /// Whether to repair a lost connection or consumer. On by default; when off, they end.
        recovery: bool,
        /// How many reconnections may be refused, as for a missing virtual host, before the client
        /// ends. 5 by default, since a broker that is starting can refuse what it takes a moment
        /// later. A refused password ends the client at once.
        max_refusals: u32,
        /// The most channels on one connection, if the broker allows as many. 2,047 by default.
        max_channels: u16,
        /// The largest frame, if the broker allows it. Bodies are split to fit; the properties of a
        /// message to send must fit in one. 128 KiB by default, and at least 8 KiB.
        frame_max: u32,
        /// The largest properties of a received message, which RabbitMQ does not keep within the
        /// frame size. 4 MiB by default. A delivery with more ends its consumer and stays in its
        /// queue.
        max_header_bytes: u32,
        /// The largest body to send or receive. 512 MiB by default, the most that RabbitMQ can be
        /// set to take. A larger delivery ends its consumer and stays in its queue.
        max_message_bytes: u32,
        /// How deep the headers of a received message may nest tables and arrays, for its
        /// [`properties`](super::Received::properties) to be read. 100 by default. Each level takes
        /// stack.
        max_nesting: usize,
    }

    pub(super) fn validate(&self) -> Result<()> {
        let fault = if self.frame_max < MIN_FRAME_BYTES {
            "the largest frame must be at least 8192 bytes"
        } else if self.max_channels == 0 || self.max_nesting == 0 || self.max_refusals == 0 {
            "max_channels, max_nesting and max_refusals must be above zero"
        } else if [self.connect_timeout, self.request_timeout, self.stall_timeout]
            .contains(&Duration::ZERO)
        {
            "timeouts must be above zero"
        } else if self.virtual_host.len() > 255 {
            "the virtual host's name is longer than 255 bytes"
        } else {
            return self.login.validate(self.tls.as_ref());
        };
        Err(Error::invalid(fault))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_sets_the_virtual_host_and_the_options() {
        for (url, virtual_host) in [
            ("amqp://h", "/"),
            ("amqp://h/", "/"),
            ("amqp://h/%2f", "/"),
            ("amqp://h/a%2Fb", "a/b"),
        ] {
            assert_eq!(Config::from_url(url).unwrap().virtual_host, virtual_host);
        }
        let url = "amqps://one,two?heartbeat=3&channel_max=9&auth_mechanism=EXTERNAL";
        let config = Config::from_url(url).unwrap();
        assert_eq!(format!("{:?}", config.endpoints), "[one:5671, two:5671]");
        assert_eq!((config.heartbeat.as_secs(), config.max_channels), (3, 9));
        assert!(config.tls.is_some() && matches!(config.login, Login::External));
    }

    #[test]
    fn a_url_that_cannot_work_says_why_and_hides_the_password() {
        for (options, cause) in [
            ("frame_max=100", "8192"),
            ("heartbeet=1", "heartbeat"),
            ("cacertfile=ca.pem", "Config::tls"),
            ("server_name_indication=x", "amqps://"),
        ] {
            let error = Config::from_url(&format!("amqp://u:hunter2@h?{options}")).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
        assert!(!format!("{:?}", Config::from_url("amqp://u:hunter2@h")).contains("hunter2"));
    }
}
