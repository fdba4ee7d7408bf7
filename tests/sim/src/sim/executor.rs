//! Tasks on one thread, run in an order drawn from the seed.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use fastrand::Rng;
use tickmq_core::handle::lock;

type Task = Pin<Box<dyn Future<Output = ()>>>;
/// The woken tasks twice: as a list to draw from, and as a set that keeps each in it once.
type ReadyList = Arc<Mutex<(Vec<u64>, BTreeSet<u64>)>>;

pub(super) struct Executor {
    /// A task is taken out of its slot while it is polled.
    tasks: RefCell<BTreeMap<u64, Option<(Task, Waker)>>>,
    last_task: Cell<u64>,
    ready: ReadyList,
    rng: RefCell<Rng>,
}

struct TaskWaker {
    task: u64,
    ready: ReadyList,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let (ready, woken) = &mut *lock(&self.ready);
        if woken.insert(self.task) {
            ready.push(self.task);
        }
    }
}

impl Executor {
    pub(super) fn new(rng: Rng) -> Self {
        let (tasks, last_task, ready) = Default::default();
        Self { tasks, last_task, ready, rng: rng.into() }
    }

    pub(super) fn spawn<T: 'static>(
        self: &Rc<Self>,
        future: impl Future<Output = T> + 'static,
    ) -> JoinHandle<T> {
        let task = self.last_task.get() + 1;
        self.last_task.set(task);
        let slot = Rc::new(Slot { output: Cell::new(None), waiter: Cell::new(None) });
        let filled = slot.clone();
        let future = Box::pin(async move {
            filled.output.set(Some(future.await));
            if let Some(waiter) = filled.waiter.take() {
                waiter.wake();
            }
        });
        let waker = self.waker(task);
        waker.wake_by_ref();
        self.tasks.borrow_mut().insert(task, Some((future, waker)));
        JoinHandle { executor: self.clone(), task, slot }
    }

    /// The waker of `task`. Task 0 is the scenario, which its runner polls.
    pub(super) fn waker(&self, task: u64) -> Waker {
        Arc::new(TaskWaker { task, ready: self.ready.clone() }).into()
    }

    pub(super) fn next_ready(&self) -> Option<u64> {
        let (ready, woken) = &mut *lock(&self.ready);
        let at = (!ready.is_empty()).then(|| self.rng.borrow_mut().usize(..ready.len()))?;
        woken.take(&ready.swap_remove(at))
    }

    pub(super) fn poll(&self, task: u64) {
        let taken = self.tasks.borrow_mut().get_mut(&task).and_then(Option::take);
        let Some((mut future, waker)) = taken else { return };
        if future.as_mut().poll(&mut Context::from_waker(&waker)).is_ready() {
            return self.cancel(task);
        }
        if let Some(slot) = self.tasks.borrow_mut().get_mut(&task) {
            *slot = Some((future, waker));
        }
    }

    /// Drops every task, which also breaks their cycles of references with the simulation.
    pub(super) fn clear(&self) {
        while !self.tasks.borrow().is_empty() {
            drop(self.tasks.take());
        }
    }

    fn cancel(&self, task: u64) {
        // Dropping a task may spawn or cancel another, so the borrow must end first.
        let removed = self.tasks.borrow_mut().remove(&task);
        drop(removed);
    }
}

/// Gives a spawned task's result. Dropping it leaves the task running.
pub struct JoinHandle<T> {
    executor: Rc<Executor>,
    task: u64,
    slot: Rc<Slot<T>>,
}

struct Slot<T> {
    output: Cell<Option<T>>,
    waiter: Cell<Option<Waker>>,
}

impl<T> JoinHandle<T> {
    /// Drops the task wherever it is waiting.
    pub fn abort(self) {
        self.executor.cancel(self.task);
    }

    /// Whether the task has run to its end.
    pub fn is_finished(&self) -> bool {
        !self.executor.tasks.borrow().contains_key(&self.task)
    }
}

impl<T> Future for JoinHandle<T> {
    type Output = T;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        self.slot.waiter.set(Some(cx.waker().clone()));
        self.slot.output.take().map_or(Poll::Pending, Poll::Ready)
    }
}

impl<T> fmt::Debug for JoinHandle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("JoinHandle").field(&self.task).finish()
    }
}
