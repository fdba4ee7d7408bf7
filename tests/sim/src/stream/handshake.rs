//! From accepting a connection to opening it, and the later updates of its secret.

use std::mem;
use std::time::Duration;

use tickmq_core::Secret;
use tickmq_core::stream::wire::{
    ClientFrame, Code, CommandVersion, Map, Reply, Request, ServerFrame, Tune,
};
use tickmq_core::time::Time;

use super::connection::{Answer, Connection, Phase, response};
use super::settings::{FILTERING_SINCE, RESOLVE_OFFSET_SINCE};
use super::{Cluster, Due, Host, Timer};
use crate::model::{Breach, Peer};

pub(super) const STEP_TIME: Duration = Duration::from_secs(10);
/// The newest servers' limit before Tune.
pub(super) const INITIAL_FRAME_MAX: usize = 8192;
/// Since 4.0 a wrong password or virtual host is answered late.
const REFUSAL_DELAY: Duration = Duration::from_secs(3);

const PUBLISH: u16 = 0x02;
const DELIVER: u16 = 0x08;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    PeerProperties,
    SaslHandshake,
    SaslAuthenticate,
    Tune,
    Open,
}

pub(super) struct Login {
    mechanism: String,
    user: String,
    expiry: Time,
}

impl Cluster {
    pub(super) fn admit(&mut self, host: &mut Host, peer: Peer, dialled: usize) {
        let nodes = self.settings.nodes;
        let node = match self.settings.has_load_balancer {
            false => Some(dialled),
            true if dialled < nodes => None,
            true => (1..=nodes)
                .map(|step| (self.last_balanced + step) % nodes)
                .find(|&node| host.is_up(node)),
        };
        self.connections.insert(peer, Connection::new(peer, node.unwrap_or(dialled)));
        let Some(node) = node else { return host.close(peer) };
        self.last_balanced = node;
        host.forward(peer, node);
        #[cfg(feature = "tls")]
        if let Some(config) = &self.settings.tls {
            host.accept_tls(peer, config.clone());
        }
        self.connection(peer).set_timer(host, Due::Eviction(peer), Some(STEP_TIME));
    }

    pub(super) fn shake_hands(
        &mut self,
        host: &mut Host,
        peer: Peer,
        step: Step,
        frame: ClientFrame,
        is_followed: bool,
    ) -> Result<(), Breach> {
        let out_of_turn = |frame| Breach::new(format_args!("{frame:?} came in place of {step:?}"));
        self.connection(peer).set_timer(host, Due::Eviction(peer), Some(STEP_TIME));
        let (correlation, request) = match &frame {
            ClientFrame::Tune(tune) if step == Step::Tune => return self.tune(peer, *tune),
            ClientFrame::Request { correlation, request } => (*correlation, request),
            _ => return Err(out_of_turn(&frame)),
        };
        Breach::unless(!is_followed, "the handshake may not be pipelined")?;
        let (answer, next) = match (step, request) {
            (Step::PeerProperties, Request::PeerProperties { .. }) => {
                let (major, minor, patch) = self.settings.version;
                let version = format!("{major}.{minor}.{patch}");
                let properties = map([("product", "RabbitMQ"), ("version", &version)]);
                (Ok(Reply::PeerProperties { properties }), Phase::Awaiting(Step::SaslHandshake))
            }
            (Step::SaslHandshake, Request::SaslHandshake {}) => {
                let external = self.settings.has_tls().then_some("EXTERNAL");
                let mechanisms = ["PLAIN"].into_iter().chain(external).map(str::to_owned).collect();
                (Ok(Reply::SaslHandshake { mechanisms }), Phase::Awaiting(Step::SaslAuthenticate))
            }
            (Step::SaslAuthenticate, Request::SaslAuthenticate { mechanism, data }) => {
                (self.log_in(host, peer, mechanism, data), Phase::Awaiting(Step::Tune))
            }
            (Step::Open, Request::Open { virtual_host }) if virtual_host == "/" => {
                let node = self.connection(peer).node;
                let (name, port) = self.advertised(host, node);
                let address = [("advertised_host", &*name), ("advertised_port", &port.to_string())];
                (Ok(Reply::Open { properties: Some(map(address)) }), Phase::Open)
            }
            (Step::Open, Request::Open { .. }) => (Err(Code::VIRTUAL_HOST_REFUSED), Phase::Open),
            _ => return Err(out_of_turn(&frame)),
        };
        let (tune, is_slow_to_refuse) = (self.settings.tune, self.settings.version >= (4, 0, 0));
        let connection = self.connection(peer);
        if answer.is_err() {
            connection.phase = Phase::Refusing(response(correlation, request, answer));
            let delay = if is_slow_to_refuse { REFUSAL_DELAY } else { Duration::ZERO };
            connection.set_timer(host, Due::Refusal(peer), Some(delay));
            return Ok(());
        }
        connection.send(host, &response(correlation, request, answer));
        connection.phase = next;
        match connection.phase {
            Phase::Awaiting(Step::Tune) => connection.send(host, &ServerFrame::Tune(tune)),
            Phase::Open => {
                connection.schedule_heartbeat(host);
                connection.schedule_expiry(host);
            }
            _ => {}
        }
        Ok(())
    }

    pub(super) fn finish_refusal(&mut self, host: &mut Host, peer: Peer) {
        if let Some(connection) = self.connections.get_mut(&peer)
            && let Phase::Refusing(frame) = mem::replace(&mut connection.phase, Phase::Open)
        {
            connection.send(host, &frame);
            host.close(peer);
        }
    }

    fn tune(&mut self, peer: Peer, tune: Tune) -> Result<(), Breach> {
        let limit =
            |tune: Tune| Some(tune.frame_max as usize).filter(|&max| max > 0).unwrap_or(usize::MAX);
        Breach::unless(limit(tune) <= limit(self.settings.tune), "Tune may not raise frame_max")?;
        let connection = self.connection(peer);
        connection.frame_max = limit(tune);
        connection.heartbeat = Duration::from_secs(tune.heartbeat_seconds.into());
        connection.phase = Phase::Awaiting(Step::Open);
        Ok(())
    }

    fn log_in(&mut self, host: &Host, peer: Peer, mechanism: &str, data: &Secret) -> Answer {
        let text = String::from_utf8_lossy(data.expose());
        let (user, lifetime) = match (mechanism, &text.split('\0').collect::<Vec<_>>()[..]) {
            ("PLAIN", &[_, user, password]) => {
                (user, self.settings.logins.get(&(user.to_owned(), password.to_owned())).copied())
            }
            ("PLAIN", _) => return Err(Code::SASL_ERROR),
            ("EXTERNAL", _) if self.settings.has_tls() => ("", Some(Duration::MAX)),
            _ => return Err(Code::MECHANISM_NOT_SUPPORTED),
        };
        let expiry = lifetime.map(|lifetime| Time::ZERO + lifetime).filter(|&end| end > host.now());
        let expiry = expiry.ok_or(Code::AUTHENTICATION_FAILURE)?;
        let login = Login { mechanism: mechanism.to_owned(), user: user.to_owned(), expiry };
        match self.connection(peer).login.replace(login) {
            Some(earlier) if earlier.mechanism != mechanism => Err(Code::MECHANISM_MAY_NOT_CHANGE),
            Some(earlier) if earlier.user != user => Err(Code::USER_MAY_NOT_CHANGE),
            _ => Ok(Reply::SaslAuthenticate { challenge: None }),
        }
    }

    pub(super) fn update_secret(
        &mut self,
        host: &mut Host,
        peer: Peer,
        mechanism: &str,
        data: &Secret,
    ) -> Answer {
        if self.has_disk_alarm {
            self.connection(peer).dismiss(host, Code::UNKNOWN_FRAME, "unknown frame");
            return Err(Code::UNKNOWN_FRAME);
        }
        let reply = self.log_in(host, peer, mechanism, data)?;
        self.connection(peer).schedule_expiry(host);
        Ok(reply)
    }

    pub(super) fn exchange_versions(
        &mut self,
        peer: Peer,
        offered: &[CommandVersion],
    ) -> Result<Answer, Breach> {
        let version = self.settings.version;
        let last_key = match version {
            _ if version >= RESOLVE_OFFSET_SINCE => 0x1f,
            _ if version >= FILTERING_SINCE => 0x1e,
            _ => 0x1c,
        };
        let are_known = offered.iter().all(|command| (1..=last_key).contains(&command.key));
        Breach::unless(are_known, "ExchangeCommandVersions names an unknown command")?;
        self.connection(peer).reads_deliver_v2 =
            offered.iter().any(|command| command.key == DELIVER && command.max == 2);
        // The real reply leaves out the handshake and the commands that the server sends.
        let is_listed =
            |key: &u16| !matches!(*key, 0x03 | 0x04 | DELIVER | 0x10..=0x15 | 0x1a | 0x1b);
        let versions = (1..=last_key).filter(is_listed).map(|key| {
            let max = if key == PUBLISH && version >= FILTERING_SINCE { 2 } else { 1 };
            CommandVersion { key, min: 1, max }
        });
        Ok(Ok(Reply::ExchangeCommandVersions { versions: versions.collect() }))
    }
}

impl Connection {
    fn schedule_expiry(&self, host: &mut Host) {
        let expiry = self.login.as_ref().map(|login| login.expiry);
        let expiry = expiry.filter(|&expiry| expiry < Time::ZERO + Duration::MAX);
        host.set_timer(self.node, Timer(Due::Eviction(self.peer)), expiry);
    }
}

fn map<const N: usize>(pairs: [(&str, &str); N]) -> Map {
    pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).into()
}
