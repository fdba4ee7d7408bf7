//! One subscribed connection of a consumer: its RDY, its touches and its orderly end.

use std::mem;
use std::time::Duration;

use super::context::{Chore, Context, Timer};
use super::held::{Entry, Held};
use crate::Endpoint;
use crate::machine::{ConnId, ConsumerId};
use crate::nsq::AutoTouch;
use crate::nsq::wire::{Command, MessageId, Negotiated};
use crate::time::Time;

/// nsqd can deliver one more message after RDY 0 or CLS. This is how long a close waits for it.
const QUIET: Duration = Duration::from_millis(10);
/// So many messages in one read show that more reads will follow, each of which brings a write.
const BURST_MESSAGES: usize = 8;
/// The longest that a FIN waits for such a write.
const GATHER: Duration = Duration::from_millis(5);

#[derive(Debug)]
pub(super) struct Feed {
    consumer: ConsumerId,
    pub(super) conn: ConnId,
    pub(super) nsqd: Endpoint,
    pub(super) held: Held,
    pub(super) rdy: usize,
    pub(super) max_rdy: usize,
    pub(super) turn: Turn,
    pub(super) is_paused: bool,
    timeouts: Timeouts,
    /// During a burst, how many FIN wait. A driver on another thread would write each alone.
    gathered: Option<usize>,
    toucher: Option<Toucher>,
    drain: Option<Drain>,
}

/// How a connection has used its slot, while there are too few for all.
#[derive(Debug, Default)]
pub(super) struct Turn {
    pub(super) ticks: u32,
    pub(super) idle_ticks: u32,
}

/// How far the application has got.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Progress {
    pub(super) settled: u64,
    /// The serial number after the newest that is settled: the one being handled, presumably.
    pub(super) at_hand: u64,
}

/// How long nsqd waits for a message to be settled.
#[derive(Debug, Clone, Copy)]
struct Timeouts {
    /// From its delivery or its last touch.
    each: Duration,
    /// From its delivery, however often it is touched.
    total: Duration,
}

impl Timeouts {
    fn have_passed(self, now: Time, entry: &Entry) -> bool {
        now - entry.since >= self.each || now - entry.delivered >= self.total
    }
}

#[derive(Debug)]
struct Toucher {
    settled_seen: u64,
    last_progress: Time,
}

/// FIN and REQ have no reply, so a close follows them with a command that has one.
#[derive(Debug)]
struct Drain {
    has_unproven_commands: bool,
    has_sent_cls: bool,
}

impl Feed {
    pub(super) fn new(
        consumer: ConsumerId,
        conn: ConnId,
        nsqd: Endpoint,
        negotiated: &Negotiated,
    ) -> Self {
        let each = Duration::from_millis(negotiated.msg_timeout.max(100));
        let total = Duration::from_millis(negotiated.max_msg_timeout).max(each);
        Self {
            consumer,
            conn,
            nsqd,
            held: Held::default(),
            rdy: 0,
            max_rdy: usize::try_from(negotiated.max_rdy_count).unwrap_or(usize::MAX),
            turn: Turn::default(),
            is_paused: false,
            timeouts: Timeouts { each, total },
            gathered: None,
            toucher: None,
            drain: None,
        }
    }

    pub(super) fn set_rdy(&mut self, cx: &mut Context, count: usize) {
        if self.rdy != count {
            self.rdy = count;
            cx.send(self.conn, &Command::Rdy(count as u64));
        }
    }

    /// The slots that it has, or that its messages still fill.
    pub(super) fn occupied(&self) -> usize {
        self.rdy.max(self.held.len())
    }

    pub(super) fn is_starved(&self) -> bool {
        self.held.len() > 0 && self.held.len() >= self.rdy.saturating_mul(85) / 100
    }

    pub(super) fn resume(&mut self, cx: &mut Context, now: Time) {
        if mem::take(&mut self.is_paused) {
            cx.set_listening(now, self.conn, true);
        }
    }

    /// Notes a read of `count` messages, after which all that is queued is written.
    pub(super) fn note_read(&mut self, cx: &mut Context, now: Time, count: usize) {
        self.turn.idle_ticks = 0;
        let is_gathering = self.gathered.is_some() || count >= BURST_MESSAGES;
        if is_gathering && self.gathered.replace(0).is_none() {
            self.set_timer(cx, Chore::Flush, now + GATHER);
        }
    }

    #[inline]
    pub(super) fn finish(&mut self, cx: &mut Context, id: MessageId) {
        cx.send_later(self.conn, &Command::Fin(id));
        // Half of the window is left to keep nsqd busy.
        match &mut self.gathered {
            Some(count) if *count < self.rdy / 2 => *count += 1,
            gathered => {
                *gathered = gathered.and(Some(0));
                cx.flush(self.conn);
            }
        }
    }

    pub(super) fn stop_gathering(&mut self, cx: &mut Context) {
        self.gathered = None;
        cx.flush(self.conn);
    }

    pub(super) fn start_touching(&mut self, cx: &mut Context, now: Time, progress: Progress) {
        if self.toucher.is_none() {
            // The first message may take as long as any other before the application seems stuck.
            self.toucher = Some(Toucher { settled_seen: progress.settled, last_progress: now });
            self.set_timer(cx, Chore::Touch, now + self.timeouts.each / 3);
        }
    }

    /// Runs three times a timeout, so that no message gets older than two thirds of it.
    ///
    /// Returns the serial number of the newest message with too little time left to start on it.
    pub(super) fn touch(
        &mut self,
        cx: &mut Context,
        now: Time,
        mode: AutoTouch,
        progress: Progress,
    ) -> Option<u64> {
        let mut toucher = self.toucher.take().filter(|_| self.held.len() > 0)?;
        let has_moved =
            mem::replace(&mut toucher.settled_seen, progress.settled) != progress.settled;
        if has_moved {
            toucher.last_progress = now;
        }
        let Timeouts { each, total } = self.timeouts;
        let (is_moving, period) = (now - toucher.last_progress < each, each / 3);
        // One that is started on just before the next run should still have a whole timeout.
        let oldest = total.saturating_sub(each.saturating_add(period)).max(total / 2);
        let mut stale = None;
        for entry in self.held.iter_mut() {
            let is_due = now - entry.since >= period;
            let is_wanted = match mode {
                AutoTouch::Never => false,
                // Its time in the queue is not to count against the one just started on.
                AutoTouch::Queued if entry.serial == progress.at_hand => has_moved,
                AutoTouch::Queued => is_due && is_moving && entry.serial > progress.at_hand,
                AutoTouch::All => is_due,
            };
            if is_wanted && !self.timeouts.have_passed(now, entry) {
                entry.since = now;
                cx.send(self.conn, &Command::Touch(entry.id));
            }
            if now - entry.since > each / 2 || now - entry.delivered > oldest {
                stale = Some(entry.serial);
            }
        }
        self.toucher = Some(toucher);
        self.set_timer(cx, Chore::Touch, now + period);
        stale
    }

    /// Requeues a message, unless it has timed out: then its id may stand for its next copy.
    pub(super) fn discard(&mut self, cx: &mut Context, now: Time, entry: &Entry) {
        if !self.timeouts.have_passed(now, entry) {
            self.give_back(cx, entry.id);
        }
    }

    /// Stops deliveries, and drains once the messages held are settled or have timed out.
    pub(super) fn retire(&mut self, cx: &mut Context, now: Time) {
        self.resume(cx, now);
        self.set_rdy(cx, 0);
        self.set_timer(cx, Chore::Drain, now + self.timeouts.each);
        self.drain_if_settled(cx);
    }

    /// Call it on a retired connection only.
    pub(super) fn drain_if_settled(&mut self, cx: &mut Context) {
        if self.drain.is_none() && self.held.len() == 0 {
            self.set_timer(cx, Chore::Drain, Time::ZERO);
        }
    }

    /// Gives every message of a retired connection back, since a disconnect requeues nothing.
    pub(super) fn start_drain(&mut self, cx: &mut Context, now: Time) {
        if self.drain.is_some() {
            return;
        }
        self.drain = Some(Drain { has_unproven_commands: true, has_sent_cls: false });
        for entry in mem::take(&mut self.held).iter_mut() {
            self.give_back(cx, entry.id);
        }
        self.await_quiet(cx, now);
    }

    pub(super) fn give_back(&mut self, cx: &mut Context, id: MessageId) {
        cx.send(self.conn, &Command::Req { id, delay_ms: 0 });
        self.drain.iter_mut().for_each(|drain| drain.has_unproven_commands = true);
    }

    /// Call it when nsqd has answered, and so has run all that was sent before.
    pub(super) fn await_quiet(&mut self, cx: &mut Context, now: Time) {
        self.set_timer(cx, Chore::Drain, now + QUIET);
    }

    /// Whether the drain is over. If not, it asks nsqd for proof of the commands so far.
    pub(super) fn on_drain_timer(&mut self, cx: &mut Context, now: Time) -> bool {
        let Some(drain) = &mut self.drain else {
            self.start_drain(cx, now);
            return false;
        };
        if !mem::take(&mut drain.has_unproven_commands) {
            return true;
        }
        if mem::replace(&mut drain.has_sent_cls, true) {
            // After CLS only a failure has a reply, and this one does no harm.
            cx.send(self.conn, &Command::Touch(MessageId::UNUSED));
        } else {
            cx.request(self.conn, &Command::Cls);
        }
        false
    }

    pub(super) fn cancel_timers(&self, cx: &mut Context) {
        self.set_timer(cx, Chore::Touch, None);
        self.set_timer(cx, Chore::Flush, None);
        self.set_timer(cx, Chore::Drain, None);
    }

    fn set_timer(&self, cx: &mut Context, chore: fn(ConnId) -> Chore, at: impl Into<Option<Time>>) {
        cx.timers.set(Timer::Consumer(self.consumer, chore(self.conn)), at);
    }
}
