//! The connection that producers share: which nsqd to use, and which when that one fails.

use super::context::{Context, Owner, Timer, is_final};
use crate::machine::ConnId;
use crate::nsq::wire::lookup::Query;
use crate::time::Time;
use crate::{Endpoint, Error, ErrorKind, Result};

#[derive(Debug, Default)]
pub(super) struct Uplink {
    stage: Stage,
    /// The nsqd of this round, with the one in use first.
    candidates: Vec<Endpoint>,
    /// Why each attempt of this round failed.
    failures: Vec<Error>,
    failed_rounds: u32,
}

#[derive(Debug, Default, Clone, Copy)]
enum Stage {
    #[default]
    Idle,
    Asking,
    Dialing(ConnId),
    Up {
        conn: ConnId,
        since: Time,
    },
    Resting,
}

/// Every nsqd has been tried, and none would do.
#[derive(Debug)]
pub(super) struct FailedRound {
    pub(super) cause: Error,
    /// Whether another round would end the same way.
    pub(super) is_hopeless: bool,
}

impl Uplink {
    #[inline]
    pub(super) fn conn(&self) -> Option<ConnId> {
        if let Stage::Up { conn, .. } = self.stage { Some(conn) } else { None }
    }

    /// The nsqd in use, or the next to be tried.
    pub(super) fn nsqd(&self) -> Option<&Endpoint> {
        self.candidates.first()
    }

    pub(super) fn is_idle(&self) -> bool {
        matches!(self.stage, Stage::Idle)
    }

    pub(super) fn has_alternative(&self) -> bool {
        self.candidates.len() > 1
    }

    pub(super) fn start_round(&mut self, cx: &mut Context, now: Time) {
        self.failures.clear();
        if cx.config.nsqd.is_empty() {
            self.stage = Stage::Asking;
            for lookupd in cx.config.lookupd.clone() {
                cx.ask(now, Owner::Publisher, &lookupd, Query::Nodes);
            }
            return;
        }
        if self.candidates.is_empty() {
            self.candidates = cx.config.nsqd.clone();
        }
        self.dial(cx, now);
    }

    /// Takes one nsqlookupd's answer. The first that names an nsqd is enough.
    pub(super) fn on_listed(
        &mut self,
        cx: &mut Context,
        now: Time,
        listed: Result<Vec<Endpoint>>,
    ) -> Option<FailedRound> {
        let failure = match listed {
            Ok(nodes) if !nodes.is_empty() => {
                cx.stop_asking(|lookup| lookup.owner == Owner::Publisher);
                self.failures.clear();
                self.candidates = nodes;
                cx.rng.shuffle(&mut self.candidates);
                self.dial(cx, now);
                return None;
            }
            Ok(_) => Error::new(ErrorKind::Unavailable, "nsqlookupd knows no nsqd"),
            Err(error) => error,
        };
        self.failures.push(failure);
        (!cx.is_asking(Owner::Publisher)).then(|| self.end_round(cx, now))
    }

    pub(super) fn on_ready(&mut self, now: Time, conn: ConnId) {
        self.stage = Stage::Up { conn, since: now };
    }

    /// Notes that the nsqd in use does its job.
    pub(super) fn note_confirm(&mut self) {
        self.failures.clear();
        self.failed_rounds = 0;
    }

    /// Moves on to the next nsqd, at once if this round has one left.
    pub(super) fn on_lost(
        &mut self,
        cx: &mut Context,
        now: Time,
        cause: Error,
    ) -> Option<FailedRound> {
        if matches!(self.stage, Stage::Up { since, .. } if cx.has_lasted(now, since)) {
            self.note_confirm();
        }
        self.failures.push(cause);
        self.candidates.rotate_left(1);
        if self.failures.len() >= self.candidates.len() {
            return Some(self.end_round(cx, now));
        }
        self.dial(cx, now);
        None
    }

    /// Connects to the first candidate.
    pub(super) fn dial(&mut self, cx: &mut Context, now: Time) {
        let (nsqd, identify) = (self.candidates[0].clone(), cx.config.identify());
        self.stage = Stage::Dialing(cx.dial(now, Owner::Publisher, nsqd, identify));
    }

    pub(super) fn stop(&mut self, cx: &mut Context) {
        match std::mem::take(self).stage {
            Stage::Dialing(conn) | Stage::Up { conn, .. } => cx.hang_up(conn),
            Stage::Asking => cx.stop_asking(|lookup| lookup.owner == Owner::Publisher),
            Stage::Resting => cx.timers.set(Timer::Redial, None),
            Stage::Idle => {}
        }
    }

    fn end_round(&mut self, cx: &mut Context, now: Time) -> FailedRound {
        let was_up = self.conn().is_some();
        self.stage = Stage::Resting;
        cx.timers
            .set(Timer::Redial, now + cx.config.backoff.delay(self.failed_rounds, &mut cx.rng));
        self.failed_rounds = self.failed_rounds.saturating_add(1);
        // An nsqd's refusal tells more than another's being down.
        let most_telling = self.failures.iter().min_by_key(|failure| failure.is_retryable());
        FailedRound {
            cause: most_telling.expect("a round ends with a failure").clone(),
            is_hopeless: !was_up && self.failures.iter().all(is_final),
        }
    }
}
