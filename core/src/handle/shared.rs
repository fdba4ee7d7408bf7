//! The state behind the one lock that a client's handles and its driver share.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};
use std::task::Waker;
use std::{fmt, mem};

use bytes::BytesMut;

use super::ledger::{Ledger, Orphans};
use super::sleep::Alarms;
use super::state_changes::StateLog;
use super::{News, Waiters, Wakes, lock};
use crate::buffer::WriteQueue;
use crate::driver::Clock;
use crate::machine::{Action, ConnId, Input, Machine, ProducerId};
use crate::time::{Time, earliest};
use crate::window::Settled;
use crate::{Error, StateChange, Statistics};

/// Carries one protocol's events to the handles that wait for them.
pub trait Router: Sized + Send + 'static {
    /// The protocol's machine.
    type Machine: Machine + Send;

    /// Files `event`. This runs under the lock: it must run no code of the application's, and
    /// drop nothing that takes the lock.
    fn route(core: &mut Core<Self>, event: <Self::Machine as Machine>::Event);
}

/// Everything under the lock.
pub struct Core<R: Router> {
    /// The protocol's machine.
    pub machine: R::Machine,
    /// The protocol's inboxes and pending replies.
    pub router: R,
    /// Tasks to wake once the lock is released.
    pub wakes: Wakes,
    pub(super) ledgers: BTreeMap<ProducerId, Ledger>,
    pub(super) orphans: Orphans,
    pub(super) alarms: Alarms,
    pub(super) states: StateLog,
    pub(super) driver: DriverState,
    pub(super) awaiting_stop: Waiters,
    pub(super) transmits: u64,
    pub(super) awaiting_transmit: Waiters,
    /// Kept while the events of a read are routed.
    news: News,
}

pub(super) enum DriverState {
    Running,
    Parked { waker: Waker, until: Option<Time> },
    Stopped,
}

impl<R: Router> Core<R> {
    /// Gives some of a producer's confirms their outcome.
    pub fn settle(&mut self, producer: ProducerId, settled: Settled) {
        if let Some(ledger) = self.ledgers.get_mut(&producer) {
            let count = settled.tickets.end.0 - settled.tickets.start.0;
            ledger.settle(settled, &mut self.wakes);
            self.news.add_confirms(count, ledger);
            self.retire_if_done(producer);
        }
    }

    /// Has a producer's waiting sends try again, for a reason other than a new outcome.
    pub(super) fn wake_senders(&mut self, producer: ProducerId) {
        if let Some(ledger) = self.ledgers.get_mut(&producer) {
            ledger.senders.call(usize::MAX, &mut self.wakes);
        }
    }

    /// Tells those who watch the client's state.
    pub fn announce(&mut self, change: StateChange) {
        self.states.push(change, &mut self.wakes);
    }

    pub(crate) fn tick(&mut self, now: Time) {
        if self.machine.deadline().is_some_and(|deadline| deadline <= now) {
            self.machine.handle(now, Input::Tick);
        }
        self.alarms.ring(now, &mut self.wakes);
    }

    /// Gives the machine what was read, and adds to `news` what came of it.
    pub(crate) fn receive(
        &mut self,
        now: Time,
        conn: ConnId,
        bytes: &mut BytesMut,
        news: &mut News,
    ) {
        self.news = *news;
        self.machine.receive(now, conn, bytes);
        while let Some(event) = self.machine.poll_event() {
            let confirms = self.news.confirms;
            R::route(self, event);
            self.news.has_other |= self.news.confirms == confirms;
        }
        *news = self.news;
    }

    pub(crate) fn transmit(&mut self, now: Time, conn: ConnId, out: &mut WriteQueue) {
        self.machine.transmit(now, conn, out);
        self.transmits += 1;
        self.awaiting_transmit.notify(&mut self.wakes);
    }

    pub(super) fn retire_if_done(&mut self, producer: ProducerId) {
        if self.ledgers.get(&producer).is_some_and(Ledger::is_done)
            && let Some(ledger) = self.ledgers.remove(&producer)
        {
            self.orphans.adopt(ledger);
        }
    }

    #[inline]
    fn deadline(&self) -> Option<Time> {
        earliest(self.machine.deadline(), self.alarms.deadline())
    }

    #[inline]
    fn route_events(&mut self) {
        while let Some(event) = self.machine.poll_event() {
            R::route(self, event);
        }
    }

    #[inline]
    fn wake_driver_if_needed(&mut self) {
        if let DriverState::Parked { until, .. } = self.driver
            && (self.machine.has_output()
                || earliest(self.deadline(), until) != until
                || self.machine.is_finished())
            && let DriverState::Parked { waker, .. } =
                mem::replace(&mut self.driver, DriverState::Running)
        {
            self.wakes.add(waker);
        }
    }
}

impl<R: Router> fmt::Debug for Core<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Core").finish_non_exhaustive()
    }
}

pub(crate) struct Shared<R: Router> {
    core: Mutex<Core<R>>,
    clock: Clock,
    pub(crate) traffic: Traffic,
}

/// What a driver with nothing to do is to wait for.
pub(crate) struct Parked {
    pub(crate) until: Option<Time>,
    pub(crate) is_finished: bool,
}

impl<R: Router> Shared<R> {
    pub(crate) fn new(machine: R::Machine, router: R, clock: Clock) -> Self {
        let core = Core {
            machine,
            router,
            wakes: Wakes::default(),
            ledgers: BTreeMap::new(),
            orphans: Orphans::default(),
            alarms: Alarms::default(),
            states: StateLog::default(),
            driver: DriverState::Running,
            awaiting_stop: Waiters::default(),
            transmits: 0,
            awaiting_transmit: Waiters::default(),
            news: News::default(),
        };
        Self { core: Mutex::new(core), clock, traffic: Traffic::default() }
    }

    pub(crate) fn now(&self) -> Time {
        (self.clock)()
    }

    /// One step by a handle.
    #[inline]
    pub(super) fn with<T>(&self, step: impl FnOnce(&mut Core<R>) -> T) -> T {
        let mut core = lock(&self.core);
        let result = step(&mut core);
        if core.machine.has_output() {
            core.route_events();
        }
        core.wake_driver_if_needed();
        unlock_and_wake(core);
        result
    }

    /// One step by the driver, which takes the actions that result.
    pub(crate) fn drive(&self, actions: &mut VecDeque<Action>, step: impl FnOnce(&mut Core<R>)) {
        let mut core = lock(&self.core);
        core.driver = DriverState::Running;
        step(&mut core);
        core.route_events();
        actions.extend(std::iter::from_fn(|| core.machine.poll_action()));
        unlock_and_wake(core);
    }

    /// Lets the driver sleep, until `timer` at the latest, unless a handle has just left it work.
    pub(crate) fn park(&self, waker: &Waker, timer: Option<Time>) -> Option<Parked> {
        let mut core = lock(&self.core);
        if core.machine.has_output() {
            return None;
        }
        let until = earliest(core.deadline(), timer);
        core.driver = DriverState::Parked { waker: waker.clone(), until };
        Some(Parked { until, is_finished: core.machine.is_finished() })
    }

    /// Ends every wait, because the driver is gone.
    pub(crate) fn stop(&self, now: Time, cause: Error) {
        self.with(|core| {
            core.driver = DriverState::Stopped;
            if !core.machine.is_finished() {
                core.machine.handle(now, Input::Abort(cause));
            }
            core.route_events();
            core.alarms.stop(&mut core.wakes);
            core.states.end(&mut core.wakes);
            core.awaiting_stop.notify(&mut core.wakes);
        });
    }
}

#[inline(always)]
fn unlock_and_wake<R: Router>(core: MutexGuard<'_, Core<R>>) {
    #[inline(never)]
    fn with_wakes<R: Router>(mut core: MutexGuard<'_, Core<R>>) {
        let wakes = mem::take(&mut core.wakes);
        drop(core);
        wakes.wake();
    }
    if !core.wakes.is_empty() {
        with_wakes(core);
    }
}

/// Socket counters, which the driver keeps outside the lock.
#[derive(Debug, Default)]
pub(crate) struct Traffic {
    reads: AtomicU64,
    bytes_read: AtomicU64,
    writes: AtomicU64,
    bytes_written: AtomicU64,
}

impl Traffic {
    pub(crate) fn note_read(&self, bytes: usize) {
        self.reads.fetch_add(1, Relaxed);
        self.bytes_read.fetch_add(bytes as u64, Relaxed);
    }

    pub(crate) fn note_write(&self, bytes: usize) {
        self.writes.fetch_add(1, Relaxed);
        self.bytes_written.fetch_add(bytes as u64, Relaxed);
    }

    pub(super) fn added_to(&self, statistics: Statistics) -> Statistics {
        Statistics {
            reads: self.reads.load(Relaxed),
            bytes_read: self.bytes_read.load(Relaxed),
            writes: self.writes.load(Relaxed),
            bytes_written: self.bytes_written.load(Relaxed),
            ..statistics
        }
    }
}
