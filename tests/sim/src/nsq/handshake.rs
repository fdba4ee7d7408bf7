//! IDENTIFY and AUTH.

use std::ops::RangeInclusive;
use std::time::Duration;

use tickmq_core::Secret;
use tickmq_core::machine::Layer;
use tickmq_core::nsq::wire::{Frame, Identify, Identity, Name, Negotiated};
use tickmq_core::nsq::{ErrorCode, ServerError};

use super::{Cluster, Host, Stage, Timer, Trouble};
use crate::model::Peer;

impl Cluster {
    pub(super) fn identify(
        &mut self,
        host: &mut Host,
        peer: Peer,
        asked: &Identify,
    ) -> Result<(), ServerError> {
        let heartbeat =
            setting("heartbeat interval", asked.heartbeat_interval, 30_000, 1000..=60_000)?;
        let msg_timeout = setting("msg timeout", asked.msg_timeout, 60_000, 1000..=900_000)?;
        let size = setting("output buffer size", asked.output_buffer_size, 16_384, 64..=65_536)?;
        let wait = setting("output buffer timeout", asked.output_buffer_timeout, 250, 25..=30_000)?;
        let sample_rate = setting("sample rate", asked.sample_rate, 100, 1..=99)?;
        let tls = cfg_select! {
            feature = "tls" => {
                self.settings.tls.clone().filter(|_| asked.feature_negotiation && asked.tls_v1)
            }
            _ => None::<!>,
        };
        let granted = Negotiated {
            max_rdy_count: self.settings.max_rdy_count,
            version: "1.3.0".to_owned(),
            msg_timeout: msg_timeout.unwrap_or(60_000),
            tls_v1: tls.is_some(),
            snappy: asked.snappy,
            deflate: asked.deflate,
            auth_required: self.settings.auth.is_some(),
            ..Negotiated::default()
        };

        let session = self.session(peer);
        (session.stage, session.has_tls) = (Stage::Identified, granted.tls_v1);
        session.heartbeat = heartbeat.map(Duration::from_millis);
        let next_beat = session.heartbeat.map(|interval| host.now() + interval);
        host.set_timer(session.node, Timer::Heartbeat(peer), next_beat);
        let subscriber = &mut session.subscriber;
        subscriber.msg_timeout = Duration::from_millis(granted.msg_timeout);
        subscriber.buffer_bytes = size.unwrap_or(0) as usize;
        subscriber.buffer_timeout = wait.map(Duration::from_millis);
        subscriber.sample_rate = sample_rate.unwrap_or(100);
        if !asked.feature_negotiation {
            self.respond(host, peer, &Frame::Ok);
            return Ok(());
        }

        self.respond(host, peer, &Frame::Json(&serde_json::to_vec(&granted).expect("JSON")));
        #[cfg(feature = "tls")]
        if let Some(tls) = tls {
            host.accept_tls(peer, tls);
            self.respond(host, peer, &Frame::Ok);
        }
        if granted.snappy || granted.deflate {
            host.compress(peer, if granted.snappy { Layer::Snappy } else { Layer::Deflate(1) });
            self.respond(host, peer, &Frame::Ok);
        }
        Ok(())
    }

    pub(super) fn authenticate(
        &mut self,
        host: &mut Host,
        peer: Peer,
        secret: &Secret,
    ) -> Result<(), ServerError> {
        let node = self.session(peer).node;
        let is_right = self.settings.auth.as_ref().is_some_and(|(known, _)| known == secret);
        if !is_right || self.nodes[node].trouble == Some(Trouble::AuthOutage) {
            return Err(ServerError::new(ErrorCode::AuthFailed, "AUTH failed"));
        }
        self.session(peer).is_authorized = true;
        let identity = Identity { permission_count: 1, ..Identity::default() };
        self.respond(host, peer, &Frame::Json(&serde_json::to_vec(&identity).expect("JSON")));
        Ok(())
    }

    pub(super) fn check_grant(&self, topic: &Name) -> Result<(), ServerError> {
        match &self.settings.auth {
            Some((_, prefix)) if !topic.as_str().starts_with(prefix) => {
                Err(ServerError::new(ErrorCode::Unauthorized, format!("AUTH failed for {topic}")))
            }
            _ => Ok(()),
        }
    }
}

/// A number of IDENTIFY, or `None` if it is turned off.
fn setting(
    name: &str,
    asked: Option<i64>,
    default: u64,
    range: RangeInclusive<i64>,
) -> Result<Option<u64>, ServerError> {
    match asked.unwrap_or(0) {
        0 => Ok(Some(default)),
        -1 => Ok(None),
        value if range.contains(&value) => Ok(Some(value as u64)),
        value => Err(ServerError::new(
            ErrorCode::BadBody,
            format!("IDENTIFY {name} ({value}) is invalid"),
        )),
    }
}
