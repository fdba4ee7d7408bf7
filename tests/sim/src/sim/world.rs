//! Everything in a simulation but its tasks: the clock, the sleeps, the brokers and the trace.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use fastrand::Rng;
use tickmq_core::handle::lock;
use tickmq_core::time::{Time, earliest};

use super::network::Network;
use super::site::Site;
use super::trace::{Event, Trace};

pub(super) type SharedWorld = Arc<Mutex<World>>;

pub(super) struct World {
    pub(super) now: Time,
    pub(super) rng: Rng,
    pub(super) network: Network,
    pub(super) sites: Vec<Site>,
    pub(super) trace: Trace,
    /// The first reason to fail the run.
    pub(super) failure: Option<String>,
    sleeps: BTreeMap<(Time, u64), Waker>,
    last_sleep: u64,
}

impl World {
    pub(super) fn new(mut rng: Rng, trace: Trace) -> Self {
        Self {
            now: Time::ZERO,
            network: Network::random(&mut rng),
            rng,
            sites: Vec::new(),
            trace,
            failure: None,
            sleeps: BTreeMap::new(),
            last_sleep: 0,
        }
    }

    pub(super) fn note(&mut self, text: String) {
        self.trace.push(self.now, Event::Note(text));
    }

    /// Lets the brokers and the network do all that is due.
    pub(super) fn pump(&mut self) {
        for site in &mut self.sites {
            site.pump(&self.network, &mut self.rng, self.now);
            for record in site.server.records().into_iter().flat_map(|records| records.drain(..)) {
                self.trace.push(self.now, Event::Broker(site.narrator, record));
            }
            if let Some(breach) = site.server.take_breach() {
                self.failure.get_or_insert(breach.to_string());
            }
        }
    }

    /// Moves the clock to the next event and lets it happen. `false` means that none is left.
    pub(super) fn advance(&mut self) -> bool {
        let sleep = self.sleeps.first_key_value().map(|(&(time, _), _)| time);
        let site = self.sites.iter().filter_map(Site::deadline).min();
        let Some(next) = earliest(sleep, site) else { return false };
        self.now = self.now.max(next);
        while let Some(due) = self.sleeps.first_entry().filter(|due| due.key().0 <= self.now) {
            due.remove().wake();
        }
        if site == Some(next) {
            self.pump();
        }
        true
    }
}

/// Ready once the virtual clock has reached its deadline.
#[must_use = "futures do nothing unless awaited"]
pub struct Sleep {
    world: SharedWorld,
    key: (Time, u64),
}

impl Sleep {
    pub(super) fn until(world: &SharedWorld, deadline: impl FnOnce(&mut World) -> Time) -> Self {
        let mut locked = lock(world);
        locked.last_sleep += 1;
        Self { world: world.clone(), key: (deadline(&mut locked), locked.last_sleep) }
    }

    pub(super) fn deadline(&self) -> Time {
        self.key.0
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let mut world = lock(&self.world);
        if world.now >= self.deadline() {
            return Poll::Ready(());
        }
        let waker = world.sleeps.entry(self.key).or_insert_with(|| cx.waker().clone());
        waker.clone_from(cx.waker());
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        lock(&self.world).sleeps.remove(&self.key);
    }
}

impl std::fmt::Debug for Sleep {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Sleep").field(&self.deadline()).finish()
    }
}
