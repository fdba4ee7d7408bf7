//! Whom a TLS connection trusts, and who it claims to be.

use crate::Secret;

/// TLS settings. The default verifies the broker against the system's root certificates.
///
/// Using them needs the feature `tls`. Without it a connection fails; it never goes unencrypted.
///
/// ```no_run
/// # use {std::fs::read, tickmq_core::Tls};
/// let tls = Tls::default()
///     .ca_pem(read("ca.pem")?)
///     .client_pem(read("client.pem")?, read("client.key")?);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug, Clone, Default)]
#[cfg_attr(not(feature = "tls"), allow(dead_code))]
pub struct Tls {
    pub(crate) ca_pem: Option<Vec<u8>>,
    pub(crate) client_pem: Option<(Vec<u8>, Secret)>,
    pub(crate) server_name: Option<String>,
    /// Shared by clones, so that a client reads its certificates once for all its connections.
    #[cfg(feature = "tls")]
    pub(crate) built: std::sync::Arc<std::sync::OnceLock<Rustls>>,
}

/// A finished configuration. Its own `Debug` is long and tells of keys.
#[cfg(feature = "tls")]
#[derive(Clone)]
pub(crate) struct Rustls(pub(crate) std::sync::Arc<rustls::ClientConfig>);

#[cfg(feature = "tls")]
impl std::fmt::Debug for Rustls {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("ClientConfig")
    }
}

impl Tls {
    /// Uses the caller's own rustls configuration, in place of `ca_pem` and `client_pem`.
    #[cfg(feature = "tls")]
    pub fn from_rustls(config: std::sync::Arc<rustls::ClientConfig>) -> Self {
        Self { built: std::sync::Arc::new(Rustls(config).into()), ..Self::default() }
    }

    /// Trusts these certificate authorities instead of the system's.
    #[must_use]
    pub fn ca_pem(self, certificates: impl Into<Vec<u8>>) -> Self {
        Self { ca_pem: Some(certificates.into()), ..self.unbuilt() }
    }

    /// Presents this certificate chain to the broker.
    #[must_use]
    pub fn client_pem(self, chain: impl Into<Vec<u8>>, key: impl Into<Secret>) -> Self {
        Self { client_pem: Some((chain.into(), key.into())), ..self.unbuilt() }
    }

    /// Expects this name in the broker's certificate, instead of the host that was dialled.
    #[must_use]
    pub fn server_name(self, name: impl Into<String>) -> Self {
        Self { server_name: Some(name.into()), ..self }
    }

    fn unbuilt(self) -> Self {
        Self {
            #[cfg(feature = "tls")]
            built: std::sync::Arc::default(),
            ..self
        }
    }
}
