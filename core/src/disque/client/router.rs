//! Carrying the machine's events to the handles that wait for them.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Poll, Waker, ready};
use std::time::Duration;

use crate::disque::wire::Command;
use crate::disque::{ChooseNode, ClientMachine, Event, Response, Route};
use crate::driver::Task;
use crate::handle::{Core, Handle, Replies, Reply, Router, Waiters};
use crate::machine::{ConsumerId, RequestId};
use crate::time::Time;
use crate::{Error, ErrorKind, Fate, Result};

pub(super) type DisqueHandle = Handle<DisqueRouter>;

/// The machine's ids start above this one, which stands for the first connection.
const FIRST_CONNECTION: RequestId = RequestId(0);

#[derive(Debug, Default)]
pub struct DisqueRouter {
    responses: Replies<Response>,
    flushes: Replies<()>,
    pub(super) readers: BTreeMap<ConsumerId, Waker>,
    /// The requests that wait for room in the pipeline, and for how long they may.
    awaiting_room: Waiters,
    room_timeout: Duration,
    is_choice_wanted: bool,
    chooser: Option<Waker>,
}

impl DisqueRouter {
    pub(super) fn new(room_timeout: Duration) -> (Self, Reply<()>) {
        let mut router = Self { room_timeout, ..Self::default() };
        let connected = router.flushes.expect(FIRST_CONNECTION);
        (router, connected)
    }
}

impl Router for DisqueRouter {
    type Machine = ClientMachine;

    fn route(core: &mut Core<Self>, event: Event) {
        let Core { router, wakes, .. } = core;
        match event {
            Event::Connected(result) => router.flushes.resolve(FIRST_CONNECTION, result, wakes),
            Event::Flushed(request, result) => router.flushes.resolve(request, result, wakes),
            Event::Response(request, response) => {
                router.responses.resolve(request, response, wakes);
                router.awaiting_room.notify(wakes);
            }
            Event::Readable(id) => wakes.add(router.readers.remove(&id)),
            Event::Consult => {
                router.is_choice_wanted = true;
                wakes.add(router.chooser.take());
            }
            Event::Settled(producer, settled) => core.settle(producer, settled),
            Event::State(change) => core.announce(change),
        }
    }
}

/// Waits for room in the pipeline, and then for the reply.
pub(super) async fn request(
    handle: &DisqueHandle,
    command: Command,
    route: &Route,
    resend: bool,
) -> Result<Response> {
    let mut patience = None;
    let accepted = poll_fn(|cx| {
        let attempt =
            handle.with_now(|core, now| match core.machine.request(now, &command, route, resend) {
                Ok(Some(id)) => Ok(Ok(core.router.responses.expect(id))),
                Err(error) => Ok(Err(error)),
                Ok(None) => {
                    core.router.awaiting_room.register(cx.waker());
                    Err(core.router.room_timeout)
                }
            });
        attempt.map_or_else(
            |timeout| {
                ready!(Pin::new(patience.get_or_insert_with(|| handle.sleep(timeout))).poll(cx));
                let why = format!("no room for {timeout:?}: earlier commands are unanswered");
                let error = Error::new(ErrorKind::Timeout, why);
                let is_add = matches!(command, Command::AddJob { .. });
                Poll::Ready(Err(if is_add { error.with_fate(Fate::NotSent) } else { error }))
            },
            Poll::Ready,
        )
    });
    let reply = accepted.await?;
    drop(patience);
    reply.await
}

/// Starts a flush now.
pub(super) fn flush(
    handle: &DisqueHandle,
    start: impl FnOnce(&mut ClientMachine, Time) -> RequestId,
) -> Reply<()> {
    handle.with_now(|core, now| core.router.flushes.expect(start(&mut core.machine, now)))
}

/// A task that runs `driver`, and asks the application's strategy whenever the machine wants it.
pub(super) fn with_chooser(
    mut driver: Task,
    handle: DisqueHandle,
    chooser: Arc<dyn ChooseNode>,
) -> Task {
    Box::pin(poll_fn(move |cx| {
        let nodes = handle.with(|core| {
            core.router.chooser = Some(cx.waker().clone());
            std::mem::take(&mut core.router.is_choice_wanted).then(|| core.machine.nodes())
        });
        if let Some(nodes) = nodes
            && let Some(node) = chooser.choose(&nodes).and_then(|at| nodes.get(at))
        {
            // A node that is not eligible is ignored, as the trait says.
            let _ = handle.with_now(|core, now| core.machine.switch_to(now, &node.endpoint));
        }
        driver.as_mut().poll(cx)
    }))
}
