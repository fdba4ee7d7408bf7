//! Logging in and agreeing on limits.

use std::time::Duration;

use crate::amqp::wire::{Hidden, Method, PROTOCOL_HEADER, Table};
use crate::amqp::{BrokerError, Config};
use crate::{Error, ErrorKind, Result};

/// The specification's minimum.
const MIN_FRAME_BYTES: u32 = 4096;

/// The limits that both sides agreed on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Tuning {
    /// The most channels that may be open.
    pub channel_max: u16,
    /// The largest frame.
    pub frame_max: u32,
    /// The heartbeat interval, or zero.
    pub heartbeat: Duration,
}

/// What the client waits for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Start,
    Tune,
    OpenOk,
}

impl Stage {
    /// Names the stage, since the broker ends most failed handshakes without a word.
    pub(super) fn explain(self, error: Error) -> Error {
        let said = error.detail::<BrokerError>();
        match (self, said.map(|said| said.code)) {
            (Self::Tune, Some(BrokerError::ACCESS_REFUSED)) => {
                let refused = "the broker refused the user name or password";
                error.with_kind(ErrorKind::Authentication).context(refused)
            }
            // The virtual host is still starting, or already stopping.
            (_, Some(BrokerError::INTERNAL_ERROR)) => error.with_kind(ErrorKind::Unavailable),
            (_, Some(_)) => error,
            _ if error.kind() == ErrorKind::Tls => error,
            (Self::Start, None) => error.context(
                "no AMQP 0-9-1 greeting (is this the right port, and does it expect TLS?)",
            ),
            (Self::Tune, None) => error.context("while logging in"),
            (Self::OpenOk, None) => error.context("while opening the virtual host"),
        }
    }
}

/// Fails if the peer's first bytes are a protocol header, by which it declines ours.
pub(super) fn check_greeting(bytes: &[u8]) -> Result<()> {
    if bytes.first() == PROTOCOL_HEADER.first() {
        return Err(Error::new(ErrorKind::Protocol, "the peer asks for another protocol version"));
    }
    Ok(())
}

/// Answers `connection.start`.
pub(super) fn log_in(
    config: &Config,
    offered: &[u8],
    send: impl FnOnce(&Method<'_>) -> Result<()>,
) -> Result<()> {
    let (mechanism, response) = (config.login.mechanism(), config.login.sasl_data()?);
    if !offered.split(|&byte| byte == b' ').any(|name| name == mechanism.as_bytes()) {
        let offered = offered.escape_ascii();
        let message = format!("the broker offers {offered} to log in with, and not {mechanism}");
        return Err(Error::new(ErrorKind::Authentication, message));
    }
    let capabilities = [
        "authentication_failure_close",
        "basic.nack",
        "connection.blocked",
        "consumer_cancel_notify",
        "exchange_exchange_bindings",
        "publisher_confirms",
    ];
    let mut client_properties = Table::new()
        .with("product", "tickmq")
        .with("version", env!("CARGO_PKG_VERSION"))
        .with("platform", "Rust")
        .with("capabilities", Table::from_iter(capabilities.map(|name| (name, true))));
    if let Some(name) = &config.connection_name {
        client_properties.insert("connection_name", name);
    }
    send(&Method::ConnectionStartOk {
        client_properties,
        mechanism: mechanism.into(),
        response: Hidden(response.expose()),
        locale: "en_US".into(),
    })
}

impl Tuning {
    /// What holds until the broker has made its offer.
    pub(super) fn wanted(config: &Config) -> Self {
        let seconds = config.heartbeat.as_nanos().div_ceil(1_000_000_000).min(u16::MAX.into());
        Self {
            channel_max: config.max_channels,
            frame_max: config.frame_max,
            heartbeat: Duration::from_secs(seconds as u64),
        }
    }

    /// Lowers each limit to the broker's, where zero means that it has none.
    pub(super) fn agree(self, channel_max: u16, frame_max: u32, heartbeat: u16) -> Result<Self> {
        fn lower<T: Ord + Default>(ours: T, theirs: T) -> T {
            if theirs == T::default() { ours } else { ours.min(theirs) }
        }
        if (1..MIN_FRAME_BYTES).contains(&frame_max) {
            let message = format!("the broker offers frames of only {frame_max} bytes");
            return Err(Error::new(ErrorKind::Protocol, message));
        }
        Ok(Self {
            channel_max: lower(self.channel_max, channel_max),
            frame_max: lower(self.frame_max, frame_max),
            heartbeat: lower(self.heartbeat, Duration::from_secs(heartbeat.into())),
        })
    }
}
