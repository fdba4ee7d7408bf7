//! Where a client connects, as whom, and within which limits.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::message::Nesting;
use crate::rabbitmq::Login;
use crate::setters::setters;
use crate::url::{Scheme, Url};
use crate::{Backoff, Endpoint, Error, Result, Secret, Tls};

const SCHEMES: [Scheme; 2] = [
    Scheme { name: "rabbitmq-stream", default_port: 5552, tls: false },
    Scheme { name: "rabbitmq-stream+tls", default_port: 5551, tls: true },
];

/// The settings of a Streams client. Pass it to an adapter's `connect`.
///
/// ```
/// # use {std::time::Duration, tickmq_core::stream::Config};
/// let config = Config::from_url("rabbitmq-stream://app:secret@one,two,three/shop")?
///     .connection_name("checkout")
///     .heartbeat(Duration::from_secs(5));
/// # Ok::<(), tickmq_core::Error>(())
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Config {
    pub(super) endpoints: Vec<Endpoint>,
    pub(super) virtual_host: String,
    pub(super) login: Login,
    pub(super) tls: Option<Tls>,
    pub(super) connection_name: Option<String>,
    pub(super) heartbeat: Duration,
    pub(super) frame_max: u32,
    pub(super) max_frame_bytes: usize,
    pub(super) max_inflated_bytes: usize,
    pub(super) nesting: Nesting,
    pub(super) max_nodes: usize,
    pub(super) connect_timeout: Duration,
    pub(super) request_timeout: Duration,
    pub(super) backoff: Backoff,
    pub(super) recovery: bool,
    pub(super) addressing: Addressing,
    #[cfg(feature = "client")]
    pub(super) token_source: Option<super::client::TokenSource>,
}

/// How to reach a node that the cluster names.
#[derive(Clone)]
pub(super) enum Addressing {
    Advertised,
    LoadBalancer,
    Mapped(Arc<dyn Fn(&Endpoint) -> Endpoint + Send + Sync>),
}

impl Config {
    /// Connects to `endpoint` as `guest`, to the virtual host `/`.
    pub fn new(endpoint: Endpoint) -> Self {
        Self {
            endpoints: vec![endpoint],
            virtual_host: "/".to_owned(),
            login: Login::guest(),
            tls: None,
            connection_name: None,
            heartbeat: Duration::from_secs(10),
            frame_max: 0,
            max_frame_bytes: 512 << 20,
            max_inflated_bytes: 64 << 20,
            nesting: Nesting::default(),
            max_nodes: 64,
            connect_timeout: Duration::from_secs(10),
            request_timeout: Duration::from_secs(10),
            backoff: Backoff::default(),
            recovery: true,
            addressing: Addressing::Advertised,
            #[cfg(feature = "client")]
            token_source: None,
        }
    }

    /// Reads `rabbitmq-stream[+tls]://user:password@host:port,host:port/virtual-host`.
    ///
    /// Everything but the scheme and one host may be left out. The options `heartbeat`, in seconds,
    /// and `frame_max` may follow a `?`.
    pub fn from_url(url: &str) -> Result<Self> {
        let mut url = Url::parse(url, &SCHEMES)?;
        let mut config = Self::new(url.endpoints[0].clone());
        config.heartbeat =
            url.take_number("heartbeat")?.map_or(config.heartbeat, Duration::from_secs);
        config.frame_max = url.take_number("frame_max")?.unwrap_or(config.frame_max);
        url.refuse_other_options(&["heartbeat", "frame_max"])?;
        Ok(Self {
            login: Login::take_from(&mut url),
            endpoints: url.endpoints,
            virtual_host: url.path.unwrap_or(config.virtual_host),
            tls: url.scheme.tls.then(Tls::default),
            ..config
        })
    }

    /// Adds a broker to try when the others cannot be reached.
    pub fn endpoint(mut self, endpoint: Endpoint) -> Self {
        self.endpoints.push(endpoint);
        self
    }

    /// Logs in with SASL PLAIN. An OAuth 2 token goes in the password.
    pub fn credentials(self, user: impl Into<String>, password: impl Into<Secret>) -> Self {
        Self { login: Login::Plain { user: user.into(), password: password.into() }, ..self }
    }

    /// Logs in with SASL EXTERNAL, as the subject of the TLS client certificate.
    pub fn external_auth(self) -> Self {
        Self { login: Login::External, ..self }
    }

    setters! {
        /// Chooses the virtual host.
        virtual_host(name: impl Into<String>) => virtual_host = name.into();
        /// Uses TLS on every connection.
        tls(tls: Tls) => tls = Some(tls);
        /// Names the connections in the broker's management tools.
        connection_name(name: impl Into<String>) => connection_name = Some(name.into());
        /// Limits how deeply the values in a received message may nest: 64 by default. Each level
        /// takes stack.
        max_nesting(levels: usize) => nesting.max_depth = levels;
        /// Limits a received array of elements that take no bytes, such as nulls: 1,024 by default.
        max_zero_width_elements(elements: usize) => nesting.max_zero_width_elements = elements;
    }

    setters! {
        /// Asks for this heartbeat interval, rounded up to seconds: 10 s by default. A shorter one
        /// of the broker's wins, and zero takes the broker's. Two silent intervals end a connection.
        heartbeat: Duration,
        /// Limits the frames that the client sends, and so the size of a message. A smaller limit
        /// of the broker's wins. The default, zero, takes the broker's, which is usually 1 MiB.
        frame_max: u32,
        /// Limits the frames that the client reads: 512 MiB by default. The broker delivers each
        /// chunk as one frame, whatever `frame_max` is.
        max_frame_bytes: usize,
        /// Limits what one compressed batch may inflate to: 64 MiB by default.
        max_inflated_bytes: usize,
        /// Stops learning the cluster's addresses, to send requests to when the seeds are down,
        /// once it has this many: 64 by default. Producers and consumers reach any node.
        max_nodes: usize,
        /// Limits the opening of one connection, handshake included: 10 s by default.
        connect_timeout: Duration,
        /// Limits each request, and the opening of a producer or consumer: 10 s by default.
        request_timeout: Duration,
        /// Sets the delays between attempts at a repair.
        backoff: Backoff,
        /// With `false`, whatever is interrupted ends with an error instead of being repaired.
        recovery: bool,
    }

    /// Treats the endpoints as a load balancer: dials only them, until the wanted node answers.
    pub fn load_balancer(self) -> Self {
        Self { addressing: Addressing::LoadBalancer, ..self }
    }

    /// Turns each address that the cluster advertises into the one to dial.
    ///
    /// `map` runs inside the machine. It must be quick and must not call the client.
    pub fn map_address(self, map: impl Fn(&Endpoint) -> Endpoint + Send + Sync + 'static) -> Self {
        Self { addressing: Addressing::Mapped(Arc::new(map)), ..self }
    }

    pub(super) fn validate(&self) -> Result<()> {
        if (1..1024).contains(&self.frame_max) {
            return Err(Error::invalid("frame_max must be at least 1024, or 0 for the broker's"));
        }
        if self.connect_timeout.is_zero() || self.request_timeout.is_zero() {
            return Err(Error::invalid("a timeout must be above zero"));
        }
        if self.nesting.max_depth == 0 {
            return Err(Error::invalid("max_nesting must be above zero"));
        }
        self.login.validate(self.tls.as_ref())
    }
}

impl fmt::Debug for Addressing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Advertised => "Advertised",
            Self::LoadBalancer => "LoadBalancer",
            Self::Mapped(_) => "Mapped",
        })
    }
}
