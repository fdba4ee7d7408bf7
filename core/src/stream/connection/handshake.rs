//! The steps from a new socket to an open connection, and what they tell of the broker.
//!
//! Each step waits for the reply to the last: the broker hangs up on a pipelined handshake.

use std::time::Duration;

use super::dismissal;
use crate::rabbitmq::Login;
use crate::stream::config::Config;
use crate::stream::wire::{Code, CommandVersion, Map, Reply, Request, Response, ServerFrame, Tune};
use crate::{Endpoint, Error, ErrorKind, Result};

/// What the handshake told of the broker.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ServerInfo {
    /// Its own account of itself: `product`, `version`, `cluster_name` and more.
    pub properties: Map,
    /// The address by which the cluster knows this node.
    pub advertised: Option<Endpoint>,
    /// The largest frame that may be sent to it, size field included.
    pub frame_max: usize,
    /// The agreed heartbeat interval. Zero means none.
    pub heartbeat: Duration,
    /// The commands that it accepts. Brokers before 3.11 do not say.
    pub commands: Vec<CommandVersion>,
}

/// Something that older brokers lack.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Feature {
    /// Single active consumer groups.
    SingleActiveConsumer,
    /// Reading a stream's statistics.
    Statistics,
    /// Publishing to and consuming from super streams.
    SuperStreams,
    /// Creating and deleting super streams.
    SuperStreamManagement,
    /// Filter values.
    Filtering,
    /// Updating the secret of an open connection.
    SecretUpdate,
}

impl ServerInfo {
    /// The broker's version, such as `4.2.5`.
    pub fn version(&self) -> &str {
        lookup(&self.properties, "version").unwrap_or("of an unknown version")
    }

    /// Fails, naming the version that it takes, if the broker lacks `feature`.
    pub fn require(&self, feature: Feature) -> Result<()> {
        let accepts = |key, version| self.commands.iter().any(|c| c.key == key && c.max >= version);
        let (is_there, name, since) = match feature {
            Feature::SingleActiveConsumer => {
                (self.is_at_least(3, 11), "a single active consumer", "3.11")
            }
            Feature::Statistics => (accepts(0x1c, 1), "reading statistics", "3.11"),
            Feature::SuperStreams => (self.is_at_least(3, 11), "a super stream", "3.11"),
            Feature::SuperStreamManagement => (accepts(0x1d, 1), "managing super streams", "3.13"),
            Feature::Filtering => (accepts(0x02, 2), "filtering", "3.13"),
            Feature::SecretUpdate => (self.is_at_least(3, 13), "updating a secret", "3.13"),
        };
        if is_there {
            return Ok(());
        }
        let message =
            format!("{name} needs RabbitMQ {since}, and the broker is {}", self.version());
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    fn is_at_least(&self, major: u32, minor: u32) -> bool {
        let numbers = self.version().split(|c: char| !c.is_ascii_digit());
        numbers.filter_map(|number| number.parse::<u32>().ok()).ge([major, minor])
    }
}

impl Default for ServerInfo {
    fn default() -> Self {
        Self {
            properties: Map::new(),
            advertised: None,
            frame_max: i32::MAX as usize,
            heartbeat: Duration::ZERO,
            commands: Vec::new(),
        }
    }
}

#[derive(Debug)]
pub(super) struct Handshake {
    awaiting: Awaiting,
    login: Login,
    virtual_host: String,
    connection_name: Option<String>,
    wanted: Tune,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Awaiting {
    Socket,
    Properties,
    Mechanisms,
    Authentication,
    Tune,
    Open,
    Versions,
}

/// What to do after a frame of the handshake.
pub(super) enum Step {
    Wait,
    Request(Request),
    Tune(Tune, Request),
    Done,
}

impl Handshake {
    pub(super) fn new(config: &Config) -> Self {
        let seconds = config.heartbeat.as_millis().div_ceil(1000).try_into().unwrap_or(u32::MAX);
        Self {
            awaiting: Awaiting::Socket,
            login: config.login.clone(),
            virtual_host: config.virtual_host.clone(),
            connection_name: config.connection_name.clone(),
            wanted: Tune { frame_max: config.frame_max, heartbeat_seconds: seconds },
        }
    }

    pub(super) fn start(&mut self) -> Request {
        self.awaiting = Awaiting::Properties;
        let about =
            [("product", "tickmq"), ("version", env!("CARGO_PKG_VERSION")), ("platform", "Rust")];
        let name = self.connection_name.as_deref().map(|name| ("connection_name", name));
        let properties = about.into_iter().chain(name).map(|(k, v)| (k.to_owned(), v.to_owned()));
        Request::PeerProperties { properties: properties.collect() }
    }

    /// Whether enough of the next frame has come to trust its size. The first bytes of another
    /// protocol read as a large one, which would never arrive.
    pub(super) fn recognises(&self, bytes: &[u8]) -> Result<bool> {
        match (self.awaiting, ServerFrame::may_come_first(bytes)) {
            (Awaiting::Properties, None) => Ok(false),
            (Awaiting::Properties, Some(false)) => Err(out_of_turn()),
            _ => Ok(true),
        }
    }

    pub(super) fn advance(&mut self, frame: ServerFrame, server: &mut ServerInfo) -> Result<Step> {
        match frame {
            ServerFrame::Heartbeat => Ok(Step::Wait),
            ServerFrame::Close { code, reason, .. } => Err(dismissal(code, &reason)),
            ServerFrame::Tune(offered) if self.awaiting == Awaiting::Tune => {
                Ok(self.tune(offered, server))
            }
            ServerFrame::Response { response, .. } => self.take_response(response, server),
            _ => Err(out_of_turn()),
        }
    }

    /// Adds the likely cause to an error that came before the broker said a word that made sense.
    pub(super) fn explain(&self, error: Error) -> Error {
        match (self.awaiting, error.kind()) {
            (Awaiting::Properties, ErrorKind::Protocol) => Error::new(
                ErrorKind::Protocol,
                "the peer does not speak the stream protocol; its port is usually 5552, \
                 or 5551 with rabbitmq-stream+tls://",
            ),
            (Awaiting::Properties, ErrorKind::ConnectionLost) => {
                error.context("no handshake, so this may be another protocol's port or a TLS one")
            }
            _ => error,
        }
    }

    fn take_response(&mut self, response: Response, server: &mut ServerInfo) -> Result<Step> {
        if response.code == Code::VIRTUAL_HOST_REFUSED {
            return Err(Error::from(response.code).about(&self.virtual_host));
        }
        let (awaiting, request) = match (self.awaiting, response.into_result()?) {
            (Awaiting::Properties, Reply::PeerProperties { properties }) => {
                server.properties = properties;
                (Awaiting::Mechanisms, Some(Request::SaslHandshake {}))
            }
            (Awaiting::Mechanisms, Reply::SaslHandshake { mechanisms }) => {
                let wanted = self.login.mechanism();
                if !mechanisms.iter().any(|offered| offered == wanted) {
                    let message = format!("the broker offers SASL {mechanisms:?}, not {wanted}");
                    return Err(Error::new(ErrorKind::Authentication, message));
                }
                (Awaiting::Authentication, Some(self.login.request()?))
            }
            (Awaiting::Authentication, Reply::SaslAuthenticate { .. }) => (Awaiting::Tune, None),
            (Awaiting::Open, Reply::Open { properties }) => {
                server.advertised = properties.as_deref().and_then(advertised_endpoint);
                if !server.is_at_least(3, 11) {
                    return Ok(Step::Done);
                }
                // Naming any command but Deliver, or any other range, upsets some brokers.
                let versions = vec![CommandVersion { key: 0x08, min: 1, max: 2 }];
                (Awaiting::Versions, Some(Request::ExchangeCommandVersions { versions }))
            }
            (Awaiting::Versions, Reply::ExchangeCommandVersions { versions }) => {
                server.commands = versions;
                return Ok(Step::Done);
            }
            _ => return Err(out_of_turn()),
        };
        self.awaiting = awaiting;
        Ok(request.map_or(Step::Wait, Step::Request))
    }

    fn tune(&mut self, offered: Tune, server: &mut ServerInfo) -> Step {
        let agree = |ours: u32, theirs: u32| match ours.min(theirs) {
            0 => ours.max(theirs),
            smaller => smaller,
        };
        let agreed = Tune {
            frame_max: agree(self.wanted.frame_max, offered.frame_max),
            heartbeat_seconds: agree(self.wanted.heartbeat_seconds, offered.heartbeat_seconds),
        };
        if agreed.frame_max != 0 {
            server.frame_max = server.frame_max.min(agreed.frame_max as usize);
        }
        server.heartbeat = Duration::from_secs(agreed.heartbeat_seconds.into());
        self.awaiting = Awaiting::Open;
        Step::Tune(agreed, Request::Open { virtual_host: self.virtual_host.clone() })
    }
}

impl Login {
    pub(crate) fn request(&self) -> Result<Request> {
        Ok(Request::SaslAuthenticate {
            mechanism: self.mechanism().to_owned(),
            data: self.sasl_data()?,
        })
    }
}

fn advertised_endpoint(properties: &[(String, String)]) -> Option<Endpoint> {
    let port = lookup(properties, "advertised_port")?.parse().ok()?;
    Some(Endpoint::new(lookup(properties, "advertised_host")?, port))
}

fn lookup<'a>(properties: &'a [(String, String)], key: &str) -> Option<&'a str> {
    properties.iter().find(|(name, _)| name == key).map(|(_, value)| value.as_str())
}

fn out_of_turn() -> Error {
    Error::new(ErrorKind::Protocol, "a frame came out of turn during the handshake")
}
