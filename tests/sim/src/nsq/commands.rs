//! What nsqd does with each command.

use std::time::Duration;

use tickmq_core::bytes::{Buf, Bytes, BytesMut};
use tickmq_core::nsq::wire::{Command, Frame, Name};
use tickmq_core::nsq::{ErrorCode, ServerError};

use super::{Cluster, Host, Stage, Trouble};
use crate::model::{Breach, Peer};

const MAX_REQ_TIMEOUT: Duration = Duration::from_hours(1);

impl Cluster {
    /// Runs the command at the start of `bytes`, if it is whole.
    pub(super) fn run_command(
        &mut self,
        host: &mut Host,
        peer: Peer,
        bytes: &mut BytesMut,
    ) -> Result<(), Breach> {
        let result = match Command::decode(bytes, self.settings.sizes) {
            Ok(None) => return Ok(()),
            Ok(Some((command, len))) => {
                self.check_manners(peer, &command, len < bytes.len())?;
                let node = self.session(peer).node;
                let is_publish = matches!(
                    command,
                    Command::Pub { .. } | Command::Mpub { .. } | Command::Dpub { .. }
                );
                if is_publish && self.nodes[node].trouble == Some(Trouble::StalledPublishes) {
                    host.set_paused(peer, true);
                    return Ok(());
                }
                self.session(peer).last_command = host.now();
                let result = self.execute(host, peer, command);
                bytes.advance(len);
                result
            }
            // A client cannot know the size limits.
            Err(error) if error.text.contains("too big") => Err(error),
            Err(error) => return Err(Breach::new(error)),
        };
        if let Err(error) = result {
            let is_fatal = error.is_fatal();
            self.respond(host, peer, &Frame::Error(error));
            if is_fatal {
                host.close(peer);
            }
        }
        Ok(())
    }

    fn check_manners(
        &self,
        peer: Peer,
        command: &Command<'_>,
        has_more: bool,
    ) -> Result<(), Breach> {
        let session = &self.sessions[&peer];
        let is_new = matches!(session.stage, Stage::New | Stage::Identified);
        let lacks_auth = self.settings.auth.is_some() && !session.is_authorized;
        let (is_kept, rule) = match command {
            Command::Identify(it) if has_more && (it.tls_v1 || it.snappy || it.deflate) => {
                (false, "nothing follows an IDENTIFY that upgrades")
            }
            Command::Identify(it) if it.snappy && it.deflate => (false, "one compression at most"),
            Command::Identify(_) => (session.stage == Stage::New, "IDENTIFY comes once, and first"),
            Command::Auth(_) => (is_new && lacks_auth, "AUTH comes once, and only if required"),
            Command::Sub { .. } if !is_new || session.heartbeat.is_none() => {
                (false, "SUB comes once, and with heartbeats")
            }
            Command::Sub { .. }
            | Command::Pub { .. }
            | Command::Mpub { .. }
            | Command::Dpub { .. } => (!lacks_auth, "AUTH comes before SUB and publishes"),
            Command::Rdy(count) => (
                !is_new && *count <= self.settings.max_rdy_count,
                "RDY follows SUB and is in range",
            ),
            Command::Fin(_) | Command::Req { .. } | Command::Touch(_) => {
                (!is_new, "FIN, REQ and TOUCH follow SUB")
            }
            Command::Cls => (session.stage == Stage::Subscribed, "CLS follows SUB, once"),
            Command::Nop => return Ok(()),
        };
        Breach::unless(is_kept, rule)
    }

    fn execute(
        &mut self,
        host: &mut Host,
        peer: Peer,
        command: Command<'_>,
    ) -> Result<(), ServerError> {
        let lacks_tls = self.settings.requires_tls && !self.session(peer).has_tls;
        match command {
            Command::Identify(asked) => return self.identify(host, peer, &asked),
            _ if lacks_tls => {
                let text = "cannot do that in current state (TLS required)";
                return Err(ServerError::new(ErrorCode::Invalid, text));
            }
            Command::Auth(secret) => return self.authenticate(host, peer, &secret),
            Command::Sub { topic, channel } => {
                self.check_grant(&topic)?;
                self.subscribe(host, peer, topic, channel);
                self.respond(host, peer, &Frame::Ok);
            }
            Command::Pub { topic, body } => self.take(host, peer, &topic, &[body], 0)?,
            Command::Mpub { topic, bodies } => self.take(host, peer, &topic, &bodies, 0)?,
            Command::Dpub { topic, delay_ms, body } => {
                self.take(host, peer, &topic, &[body], delay_ms)?
            }
            Command::Rdy(count) => self.set_rdy(host, peer, count as usize),
            Command::Fin(id) => self.finish(host, peer, id)?,
            Command::Req { id, delay_ms } => {
                self.requeue(host, peer, id, Duration::from_millis(delay_ms).min(MAX_REQ_TIMEOUT))?;
            }
            Command::Touch(id) => self.touch(peer, id, host.now())?,
            Command::Cls => {
                self.set_rdy(host, peer, 0);
                self.session(peer).stage = Stage::Closing;
                self.respond(host, peer, &Frame::CloseWait);
            }
            Command::Nop => {}
        }
        Ok(())
    }

    fn take(
        &mut self,
        host: &mut Host,
        peer: Peer,
        topic: &Name,
        bodies: &[&[u8]],
        delay_ms: u64,
    ) -> Result<(), ServerError> {
        self.check_grant(topic)?;
        let (node, delay) = (self.session(peer).node, Duration::from_millis(delay_ms));
        if delay > MAX_REQ_TIMEOUT {
            return Err(ServerError::new(ErrorCode::Invalid, "DPUB timeout out of range"));
        }
        let is_failing = self.nodes[node].trouble == Some(Trouble::FailingPublishes);
        let taken = &bodies[..if is_failing { bodies.len() / 2 } else { bodies.len() }];
        self.store(host, node, topic, taken.iter().map(|body| Bytes::copy_from_slice(body)), delay);
        if is_failing {
            let code = if bodies.len() > 1 { ErrorCode::MpubFailed } else { ErrorCode::PubFailed };
            return Err(ServerError::new(code, "failed: no space left on device"));
        }
        self.respond(host, peer, &Frame::Ok);
        Ok(())
    }
}
