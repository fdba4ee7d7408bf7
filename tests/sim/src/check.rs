//! Checkers for tickmq's promises, the same for every protocol.
//!
//! Messages are told apart by their bodies, so each body must be unique. A list of bodies can be
//! what a model broker stores or what a consumer received.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use tickmq_core::{Confirm, Error, Fate, Statistics};

use crate::Sim;

/// A promise that was broken.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Violation {
    /// A message is missing.
    #[error("message {0} was lost")]
    Lost(String),
    /// A message is there that was never sent, or was reported as rejected or not sent.
    #[error("message {0} should not be there")]
    Unexpected(String),
    /// A message is there more than once.
    #[error("message {0} is there twice")]
    Duplicate(String),
    /// A message came after one that was sent later.
    #[error("message {0} is out of order")]
    OutOfOrder(String),
    /// A send got no outcome, or more than one.
    #[error("not exactly one outcome for each send: {0}")]
    Outcomes(String),
    /// A buffer outgrew its limit.
    #[error("{what} reached {actual}, above the bound of {bound}")]
    Overflow {
        /// The buffer.
        what: &'static str,
        /// Its size.
        actual: u64,
        /// Its limit.
        bound: u64,
    },
    /// Something did not happen in time.
    #[error("no progress: {0}")]
    Stuck(String),
}

/// What one producer sent, in order, and what became of each message.
///
/// Its checks ignore the bodies of other producers.
#[derive(Debug, Default)]
pub struct Sends {
    sends: Vec<(Vec<u8>, Progress)>,
    positions: HashMap<Vec<u8>, usize>,
}

#[derive(Debug)]
enum Progress {
    Waiting(Confirm),
    Confirmed,
    Failed(Error),
    /// `send` itself failed, so the client does not count it.
    Refused,
}

impl Sends {
    /// Notes what `send` returned for `body`.
    ///
    /// # Panics
    ///
    /// If that body was sent before.
    pub fn record(&mut self, body: impl Into<Vec<u8>>, sent: Result<Confirm, Error>) {
        let body = body.into();
        let is_new = self.positions.insert(body.clone(), self.sends.len()).is_none();
        assert!(is_new, "the body {} is not unique", show(&body));
        self.sends.push((body, sent.map_or(Progress::Refused, Progress::Waiting)));
    }

    /// Waits for every outcome. Each send must get one within `limit`, and a failure a fate.
    pub async fn settle(&mut self, sim: &Sim, limit: Duration) -> Result<(), Violation> {
        let end = sim.elapsed() + limit;
        for (body, progress) in &mut self.sends {
            let Progress::Waiting(confirm) = progress else { continue };
            let broken = |what| Violation::Outcomes(format!("message {} {what}", show(body)));
            *progress = match sim.timeout(end.saturating_sub(sim.elapsed()), confirm).await {
                Some(Ok(())) => Progress::Confirmed,
                Some(Err(error)) if error.fate().is_some() => Progress::Failed(error),
                Some(Err(error)) => return Err(broken(format!("failed with no fate: {error}"))),
                None => return Err(broken(format!("has none after {limit:?}"))),
            };
        }
        Ok(())
    }

    /// The bodies that [`settle`](Self::settle) found confirmed.
    pub fn confirmed(&self) -> impl Iterator<Item = &[u8]> {
        let confirmed = self.sends.iter().filter(|(_, it)| matches!(it, Progress::Confirmed));
        confirmed.map(|(body, _)| &body[..])
    }

    /// The errors of the messages that `send` accepted and [`settle`](Self::settle) found failed.
    pub fn failures(&self) -> impl Iterator<Item = &Error> {
        self.sends.iter().filter_map(|(_, progress)| match progress {
            Progress::Failed(error) => Some(error),
            _ => None,
        })
    }

    /// Every confirmed message is in `found`, and none that was rejected or not sent.
    pub fn nothing_lost(&self, found: &[impl AsRef<[u8]>]) -> Result<(), Violation> {
        let mut is_found = vec![false; self.sends.len()];
        self.positions_in(found).for_each(|position| is_found[position] = true);
        self.sends.iter().zip(is_found).try_for_each(|((body, progress), is_found)| {
            match (progress, is_found) {
                (Progress::Waiting(_), _) => {
                    Err(Violation::Outcomes(format!("message {} is not settled", show(body))))
                }
                (Progress::Confirmed, false) => Err(Violation::Lost(show(body))),
                (Progress::Failed(error), true) if error.fate() == Some(Fate::Unknown) => Ok(()),
                (Progress::Failed(_) | Progress::Refused, true) => {
                    Err(Violation::Unexpected(show(body)))
                }
                _ => Ok(()),
            }
        })
    }

    /// The confirmed messages first appear in `found` in the order in which they were sent.
    pub fn order_kept(&self, found: &[impl AsRef<[u8]>]) -> Result<(), Violation> {
        let mut is_seen = vec![false; self.sends.len()];
        let mut latest = 0;
        for position in self.positions_in(found) {
            let (body, progress) = &self.sends[position];
            let is_first = !std::mem::replace(&mut is_seen[position], true);
            if is_first && matches!(progress, Progress::Confirmed) {
                if position < latest {
                    return Err(Violation::OutOfOrder(show(body)));
                }
                latest = position;
            }
        }
        Ok(())
    }

    /// No message is in `found` twice.
    pub fn at_most_once(&self, found: &[impl AsRef<[u8]>]) -> Result<(), Violation> {
        no_duplicates(self.positions_in(found).map(|position| &self.sends[position].0))
    }

    fn positions_in(&self, found: &[impl AsRef<[u8]>]) -> impl Iterator<Item = usize> {
        found.iter().filter_map(|body| self.positions.get(body.as_ref()).copied())
    }
}

/// A client counted as many confirms and failures as its producers' settled sends saw.
pub fn outcomes_add_up<'a>(
    statistics: Statistics,
    producers: impl IntoIterator<Item = &'a Sends>,
) -> Result<(), Violation> {
    let seen = producers.into_iter().fold((0, 0, 0), |(confirmed, failed, _), sends| {
        (confirmed + sends.confirmed().count() as u64, failed + sends.failures().count() as u64, 0)
    });
    let counted = (statistics.confirmed, statistics.failed, statistics.unconfirmed);
    if seen == counted {
        return Ok(());
    }
    let what = format!("(confirmed, failed, open) are {seen:?} and the client counts {counted:?}");
    Err(Violation::Outcomes(what))
}

/// No body is in `found` twice.
pub fn no_duplicates<'a, B: AsRef<[u8]> + 'a>(
    found: impl IntoIterator<Item = &'a B>,
) -> Result<(), Violation> {
    let mut seen = HashSet::new();
    let repeated = found.into_iter().map(B::as_ref).find(|body| !seen.insert(*body));
    repeated.map_or(Ok(()), |body| Err(Violation::Duplicate(show(body))))
}

/// `found` is `expected`: no gap, no duplicate, nothing else, and in that order.
pub fn same_sequence(
    expected: &[impl AsRef<[u8]>],
    found: &[impl AsRef<[u8]>],
) -> Result<(), Violation> {
    let expected: Vec<&[u8]> = expected.iter().map(AsRef::as_ref).collect();
    let found: Vec<&[u8]> = found.iter().map(AsRef::as_ref).collect();
    let at = expected.iter().zip(&found).take_while(|(left, right)| left == right).count();
    Err(match (expected.get(at), found.get(at)) {
        (None, None) => return Ok(()),
        (_, Some(got)) if !expected.contains(got) => Violation::Unexpected(show(got)),
        (_, Some(got)) if !expected[at..].contains(got) => Violation::Duplicate(show(got)),
        (Some(due), _) if found[at..].contains(due) => Violation::OutOfOrder(show(due)),
        (due, _) => Violation::Lost(show(due.copied().unwrap_or_default())),
    })
}

/// `actual` is at most `bound`. Give it to [`Sim::always`] with a figure from `statistics()`.
pub fn within_bound(what: &'static str, actual: u64, bound: u64) -> Result<(), Violation> {
    if actual <= bound { Ok(()) } else { Err(Violation::Overflow { what, actual, bound }) }
}

/// The result of `future`, which must come within `limit`.
pub async fn progress<F: IntoFuture>(
    sim: &Sim,
    what: &str,
    limit: Duration,
    future: F,
) -> Result<F::Output, Violation> {
    let result = sim.timeout(limit, future).await;
    result.ok_or_else(|| Violation::Stuck(format!("{what} took more than {limit:?}")))
}

/// Waits until `is_done`, which must be so within `limit`. It is asked less and less often.
pub async fn eventually(
    sim: &Sim,
    what: &str,
    limit: Duration,
    mut is_done: impl FnMut() -> bool,
) -> Result<(), Violation> {
    let start = sim.elapsed();
    let waiting = async {
        while !is_done() {
            sim.sleep(Duration::from_millis(1) + (sim.elapsed() - start) / 4).await;
        }
    };
    progress(sim, what, limit, waiting).await.or_else(|stuck| is_done().then_some(()).ok_or(stuck))
}

fn show(body: &[u8]) -> String {
    format!("\"{}\"", body[..body.len().min(40)].escape_ascii())
}
