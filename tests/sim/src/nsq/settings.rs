//! The flags of the model servers.

use tickmq_core::Secret;
use tickmq_core::nsq::wire::SizeLimits;

use super::Cluster;

#[derive(Debug)]
pub(super) struct Settings {
    pub(super) lookupd: usize,
    pub(super) sizes: SizeLimits,
    pub(super) max_rdy_count: u64,
    pub(super) is_volatile: bool,
    /// The one good secret, and the start of the topics that it grants.
    pub(super) auth: Option<(Secret, String)>,
    #[cfg(feature = "tls")]
    pub(super) tls: Option<std::sync::Arc<rustls::ServerConfig>>,
    pub(super) requires_tls: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            lookupd: 0,
            sizes: SizeLimits::default(),
            max_rdy_count: 2500,
            is_volatile: false,
            auth: None,
            #[cfg(feature = "tls")]
            tls: None,
            requires_tls: false,
        }
    }
}

impl Cluster {
    /// Adds so many nsqlookupd. If there are several, none knows every nsqd.
    #[must_use]
    pub fn lookupd(mut self, count: usize) -> Self {
        self.settings.lookupd = count;
        self
    }

    /// Sets `--max-msg-size` and `--max-body-size`.
    #[must_use]
    pub fn sizes(mut self, sizes: SizeLimits) -> Self {
        self.settings.sizes = sizes;
        self
    }

    /// Sets `--max-rdy-count`.
    #[must_use]
    pub fn max_rdy_count(mut self, count: u64) -> Self {
        self.settings.max_rdy_count = count;
        self
    }

    /// Makes a crash lose every message, as `kill -9` loses those that a real nsqd has in memory.
    #[must_use]
    pub fn volatile(mut self) -> Self {
        self.settings.is_volatile = true;
        self
    }

    /// Requires AUTH with `secret`, which grants the topics whose names start with `prefix`.
    #[must_use]
    pub fn auth(mut self, secret: impl Into<Secret>, prefix: &str) -> Self {
        self.settings.auth = Some((secret.into(), prefix.to_owned()));
        self
    }

    /// Offers TLS, and with `is_required` refuses every command but IDENTIFY without it.
    #[cfg(feature = "tls")]
    #[must_use]
    pub fn tls(mut self, config: std::sync::Arc<rustls::ServerConfig>, is_required: bool) -> Self {
        (self.settings.tls, self.settings.requires_tls) = (Some(config), is_required);
        self
    }
}
