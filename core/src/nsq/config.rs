//! Where an NSQ client connects, and how.

use std::time::Duration;

use super::wire::{Identify, SizeLimits};
use crate::setters::setters;
use crate::url::{self, Scheme, Url};
use crate::{Backoff, Endpoint, Error, ErrorKind, Result, Secret, Tls};

const SCHEMES: [Scheme; 4] = [
    Scheme { name: "nsq", default_port: 4150, tls: false },
    Scheme { name: "nsq+tls", default_port: 4150, tls: true },
    Scheme { name: "nsqlookupd", default_port: 4161, tls: false },
    Scheme { name: "nsqlookupd+tls", default_port: 4161, tls: true },
];

/// The settings of an NSQ client.
///
/// Producers use one of the configured nsqd at a time, or if there is none, one that nsqlookupd
/// lists. Consumers use all the configured nsqd and all that nsqlookupd lists for their topic.
///
/// ```
/// # use tickmq_core::{Endpoint, nsq::Config};
/// let config = Config::from_url("nsq://localhost:4150")?
///     .lookupd(Endpoint::new("lookupd.internal", 4161))
///     .connection_name("billing");
/// # Ok::<(), tickmq_core::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Config {
    pub(super) nsqd: Vec<Endpoint>,
    pub(super) lookupd: Vec<Endpoint>,
    pub(super) lookupd_interval: Duration,
    pub(super) lookupd_tls: Option<Tls>,
    pub(super) lookupd_token: Option<Secret>,
    pub(super) secret: Option<Secret>,
    pub(super) tls: Option<Tls>,
    pub(super) compression: Compression,
    pub(super) heartbeat: Duration,
    pub(super) connect_timeout: Duration,
    pub(super) request_timeout: Duration,
    pub(super) backoff: Backoff,
    pub(super) recovery: bool,
    pub(super) sizes: SizeLimits,
    pub(super) max_frame_bytes: usize,
    pub(super) max_delay: Duration,
    pub(super) max_nodes: usize,
    labels: Identify,
}

/// How a connection is compressed, both ways. An nsqd that lacks the format goes without.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Compression {
    /// Not at all.
    #[default]
    None,
    /// With Snappy. Needs the feature `snappy`.
    Snappy,
    /// With DEFLATE at a level from 1 to 9. Needs the feature `deflate`.
    Deflate(u8),
}

impl Config {
    /// A client of the nsqd whose TCP port is `nsqd`.
    pub fn new(nsqd: Endpoint) -> Self {
        Self::without_addresses().nsqd(nsqd)
    }

    /// A client of the nsqd that are listed by the nsqlookupd whose HTTP port is `lookupd`.
    pub fn discover(lookupd: Endpoint) -> Self {
        Self::without_addresses().lookupd(lookupd)
    }

    /// Reads `nsq://[:secret@]host[:port][,host...][?heartbeat=SECONDS&compression=NAME]`.
    ///
    /// With the scheme `nsqlookupd` the hosts are nsqlookupd. Adding `+tls` to either scheme
    /// requires TLS of every nsqd. The compression is `snappy`, `deflate` or `none`.
    pub fn from_url(url: &str) -> Result<Self> {
        let mut url = Url::parse(url, &SCHEMES)?;
        let mut config = Self::without_addresses();
        if let Some(seconds) = url.take_number("heartbeat")? {
            config.heartbeat = Duration::from_secs(seconds);
        }
        if let Some(name) = url.take_option("compression") {
            config.compression = match name.to_ascii_lowercase().as_str() {
                "none" => Compression::None,
                "snappy" => Compression::Snappy,
                "deflate" => Compression::Deflate(6),
                _ => return Err(url::invalid("the compression is snappy, deflate or none")),
            };
        }
        url.refuse_other_options(&["heartbeat", "compression"])?;
        if url.path.is_some() {
            return Err(url::invalid(
                "NSQ takes no path; name the topic in the producer or consumer",
            ));
        }
        if url.user.is_some() {
            return Err(url::invalid("NSQ has no users; write a secret as nsq://:secret@host"));
        }
        config.secret = url.password.filter(|secret| !secret.expose().is_empty());
        config.tls = url.scheme.tls.then(Tls::default);
        let is_lookupd = url.scheme.name.starts_with("nsqlookupd");
        Ok(url
            .endpoints
            .into_iter()
            .fold(config, if is_lookupd { Self::lookupd } else { Self::nsqd }))
    }

    /// Adds an nsqd. Producers try them in this order.
    #[must_use]
    pub fn nsqd(mut self, endpoint: Endpoint) -> Self {
        add_once(&mut self.nsqd, endpoint);
        self
    }

    /// Adds an nsqlookupd. All of them are asked, and their answers joined.
    #[must_use]
    pub fn lookupd(mut self, endpoint: Endpoint) -> Self {
        add_once(&mut self.lookupd, endpoint);
        self
    }

    setters! {
        /// The longest time between two polls of nsqlookupd. 15 s by default.
        ///
        /// Polls come sooner at the start and after a connection is lost.
        lookupd_interval(interval: Duration) => lookupd_interval = interval;
        /// Speaks HTTPS to nsqlookupd, for one that stands behind a proxy.
        lookupd_tls(tls: Tls) => lookupd_tls = Some(tls);
        /// Sends this bearer token to nsqlookupd, for one that stands behind a proxy.
        lookupd_token(token: impl Into<Secret>) => lookupd_token = Some(token.into());
        /// The secret for AUTH. It goes only to an nsqd that asks for one.
        secret(secret: impl Into<Secret>) => secret = Some(secret.into());
        /// Requires TLS. An nsqd that declines is left before any secret or message is sent.
        tls(tls: Tls) => tls = Some(tls);
        /// Compresses the connections to nsqd.
        compression(compression: Compression) => compression = compression;
        /// The heartbeat interval, from 1 s to nsqd's `--max-heartbeat-interval`. 10 s by default.
        ///
        /// An nsqd that is silent for two is given up. Zero turns them off, which only producers may.
        heartbeat(interval: Duration) => heartbeat = interval;
        /// How long connecting and the handshake may take. 10 s by default.
        connect_timeout(timeout: Duration) => connect_timeout = timeout;
        /// How long an nsqd or nsqlookupd may take to answer. 10 s by default.
        request_timeout(timeout: Duration) => request_timeout = timeout;
        /// The delays between attempts to reconnect.
        backoff(backoff: Backoff) => backoff = backoff;
        /// Whether a lost connection is repaired, as by default, or ends what used it.
        recovery(is_on: bool) => recovery = is_on;
        /// The `client_id` in nsqd's statistics.
        connection_name(name: impl Into<String>) => labels.client_id = Some(name.into());
        /// The `hostname` in nsqd's statistics.
        hostname(name: impl Into<String>) => labels.hostname = Some(name.into());
        /// The `user_agent` in nsqd's statistics.
        user_agent(name: impl Into<String>) => labels.user_agent = Some(name.into());
        /// The client's region, which an nsqd with topology-aware delivery prefers.
        topology_region(region: impl Into<String>) => labels.topology_region = Some(region.into());
        /// The client's zone, which an nsqd with topology-aware delivery prefers.
        topology_zone(zone: impl Into<String>) => labels.topology_zone = Some(zone.into());
        /// The largest message to send: nsqd's `--max-msg-size`. 1 MiB by default.
        max_message_bytes(bytes: usize) => sizes.max_message_bytes = bytes;
        /// The largest MPUB to send: nsqd's `--max-body-size`. 5 MiB by default.
        max_body_bytes(bytes: usize) => sizes.max_body_bytes = bytes;
        /// The longest delay of a message to send: nsqd's `--max-req-timeout`. 1 h by default.
        max_delay(delay: Duration) => max_delay = delay;
        /// The largest frame, or answer of nsqlookupd, to accept. 16 MiB by default.
        max_frame_bytes(bytes: usize) => max_frame_bytes = bytes;
        /// The most nsqd that an nsqlookupd may list. A consumer connects to each. 4,096 by default.
        max_nodes(count: usize) => max_nodes = count;
    }

    /// The IDENTIFY that these settings make.
    pub fn identify(&self) -> Identify {
        let deflate_level = match self.compression {
            Compression::Deflate(level) => Some(level.into()),
            _ => None,
        };
        Identify {
            feature_negotiation: true,
            heartbeat_interval: Some(if self.heartbeat.is_zero() {
                -1
            } else {
                millis(self.heartbeat)
            }),
            tls_v1: self.tls.is_some(),
            snappy: self.compression == Compression::Snappy,
            deflate: deflate_level.is_some(),
            deflate_level,
            ..self.labels.clone()
        }
    }

    pub(super) fn validate(&self) -> Result<()> {
        let missing_feature = match self.compression {
            Compression::Snappy if !cfg!(feature = "snappy") => Some("snappy"),
            Compression::Deflate(_) if !cfg!(feature = "deflate") => Some("deflate"),
            _ => None,
        };
        if let Some(feature) = missing_feature {
            let message = format!("this compression needs tickmq's feature `{feature}`");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let waits = [self.connect_timeout, self.request_timeout, self.lookupd_interval];
        let sizes = [self.sizes.max_message_bytes, self.sizes.max_body_bytes, self.max_frame_bytes];
        let problem = if matches!(self.compression, Compression::Deflate(0 | 10..)) {
            "the DEFLATE level must be from 1 to 9"
        } else if !self.heartbeat.is_zero() && self.heartbeat < Duration::from_secs(1) {
            "nsqd takes no heartbeat interval under 1 s"
        } else if waits.iter().any(Duration::is_zero) {
            "timeouts and the lookupd interval must be above zero"
        } else if sizes.iter().any(|&size| size == 0 || i32::try_from(size).is_err()) {
            "size limits must be above zero and under 2 GiB"
        } else if self.max_nodes == 0 {
            "max_nodes must be above zero"
        } else if self.secret.as_ref().is_some_and(|secret| secret.expose().is_empty()) {
            "the secret is empty"
        } else {
            return Ok(());
        };
        Err(Error::invalid(problem))
    }

    fn without_addresses() -> Self {
        let user_agent = Some(concat!("tickmq/", env!("CARGO_PKG_VERSION")).to_owned());
        Self {
            nsqd: Vec::new(),
            lookupd: Vec::new(),
            lookupd_interval: Duration::from_secs(15),
            lookupd_tls: None,
            lookupd_token: None,
            secret: None,
            tls: None,
            compression: Compression::None,
            heartbeat: Duration::from_secs(10),
            connect_timeout: Duration::from_secs(10),
            request_timeout: Duration::from_secs(10),
            backoff: Backoff::default(),
            recovery: true,
            sizes: SizeLimits::default(),
            max_frame_bytes: 16 << 20,
            max_delay: Duration::from_hours(1),
            max_nodes: 4096,
            labels: Identify { user_agent, ..Identify::default() },
        }
    }
}

/// Whole milliseconds, rounded up so that no delay ends early, and within what nsqd can count.
pub(super) fn millis(duration: Duration) -> i64 {
    /// nsqd turns milliseconds into signed 64-bit nanoseconds, unchecked.
    const MOST: u128 = i64::MAX as u128 / 1_000_000;
    duration.as_nanos().div_ceil(1_000_000).min(MOST) as i64
}

pub(super) fn add_once(list: &mut Vec<Endpoint>, endpoint: Endpoint) {
    if !list.contains(&endpoint) {
        list.push(endpoint);
    }
}
