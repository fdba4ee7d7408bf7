//! Replacing the password or token of a running client.

use std::time::Duration;

use super::locator::Asker;
use super::peers::Tag;
use super::{Duty, Life, Network, NetworkTimer, Question};
use crate::machine::{ConnId, RequestId};
use crate::rabbitmq::Login;
use crate::stream::Feature;
use crate::stream::machine::Answer;
use crate::time::Time;
use crate::{Error, ErrorKind, Result, Secret, State, Subject};

#[derive(Debug, Default)]
pub(super) struct Secrets {
    /// Rises with each change, so that a connection can tell that it has an old one.
    pub(super) version: u32,
    failures: u32,
}

/// A new secret that the locator tries first, since a refusal ends the connection.
#[derive(Debug)]
pub(super) struct SecretUpdate {
    request: RequestId,
    version: u32,
    previous: Login,
    refresh_at: Option<Time>,
}

impl Network {
    pub(super) fn has_secret(&self) -> bool {
        !matches!(self.config.login, Login::AwaitingSecret { .. })
    }

    pub(crate) fn update_secret(
        &mut self,
        now: Time,
        secret: Secret,
        lifetime: Option<Duration>,
    ) -> Result<RequestId> {
        /// Keeps a token that is about to expire from being fetched in a tight loop.
        const SOONEST: Duration = Duration::from_millis(100);
        let login = self.config.login.with_password(secret)?;
        self.secrets.version += 1;
        self.set_timer(NetworkTimer::Secret, None);
        let request = self.output.next_request();
        let update = SecretUpdate {
            request,
            version: self.secrets.version,
            previous: std::mem::replace(&mut self.config.login, login),
            refresh_at: lifetime.map(|lifetime| now + (lifetime / 3 * 2).max(SOONEST)),
        };
        self.ask(now, Question::Secret, Asker::Secret(Box::new(update)));
        Ok(request)
    }

    pub(crate) fn secret_failed(&mut self, now: Time, cause: Error) {
        if !matches!(self.life, Life::Running) {
            return;
        }
        if !self.has_secret() {
            self.life = Life::Failing(cause);
            return;
        }
        if self.secrets.failures == 0 {
            self.announce(Subject::Connection, State::Recovering(cause));
        }
        let delay = self.config.backoff.delay(self.secrets.failures, &mut self.rng);
        self.secrets.failures += 1;
        self.set_timer(NetworkTimer::Secret, now + delay);
    }

    pub(super) fn secret_answered(
        &mut self,
        now: Time,
        update: SecretUpdate,
        answer: Result<Answer>,
    ) {
        let is_latest = update.version == self.secrets.version;
        match &answer {
            _ if !is_latest => {}
            // An old broker cannot take it now, but will on the next connection.
            Err(error) if error.kind() != ErrorKind::Unsupported => {
                if !error.is_retryable() && matches!(update.previous, Login::Plain { .. }) {
                    self.config.login = update.previous;
                    self.secrets.version += 1;
                }
                if update.refresh_at.is_some() {
                    self.secret_failed(now, error.clone());
                }
            }
            _ => {
                self.set_timer(NetworkTimer::Secret, update.refresh_at);
                let has_recovered = std::mem::take(&mut self.secrets.failures) > 0;
                for conn in self.peers.keys().copied().collect::<Vec<_>>() {
                    let peer = &self.peers[&conn];
                    if peer.duty != Duty::Locator {
                        self.send_secret_if_stale(now, conn);
                    } else if has_recovered {
                        let endpoint = peer.connection.endpoint().clone();
                        self.announce(Subject::Connection, State::Connected(endpoint));
                    }
                }
            }
        }
        self.answer(update.request, answer);
    }

    /// Nobody waits for the answer: a refusal ends the connection, and recovery takes over.
    pub(super) fn send_secret_if_stale(&mut self, now: Time, conn: ConnId) {
        if let Some(peer) = self.peers.get_mut(&conn)
            && peer.connection.is_open()
            && std::mem::replace(&mut peer.secret_version, self.secrets.version)
                != self.secrets.version
            && peer.connection.server().require(Feature::SecretUpdate).is_ok()
            && let Ok(request) = self.config.login.request()
        {
            self.request(now, conn, request, Tag::Nobody);
        }
    }
}
