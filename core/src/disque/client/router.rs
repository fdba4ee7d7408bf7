//! Carrying the machine's events to the handles that wait for them.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use crate::disque::wire::Command;
use crate::disque::{ChooseNode, ClientMachine, Event, Response, Route};
use crate::driver::Task;
use crate::handle::{Core, Handle, Line, Place, Replies, Reply, Router, Sleep};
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
    /// The requests that wait for room in the pipeline.
    awaiting_room: Line,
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
                router.awaiting_room.call(1, wakes);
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
    let mut wait = RoomWait { handle, place: None, patience: None };
    let reply = poll_fn(|cx| {
        wait.poll(cx, |core, now| {
            let id = core.machine.request(now, &command, route, resend)?;
            Ok(id.map(|id| core.router.responses.expect(id)))
        })
    });
    let reply = reply.await.map_err(|error| match command {
        Command::AddJob { .. } => error.with_fate(Fate::NotSent),
        _ => error,
    })?;
    drop(wait);
    reply.await
}

/// A request's place among those that wait for room, and its deadline. It costs nothing until then.
struct RoomWait<'a> {
    handle: &'a DisqueHandle,
    place: Option<Place>,
    patience: Option<Sleep>,
}

impl RoomWait<'_> {
    fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        attempt: impl FnOnce(&mut Core<DisqueRouter>, Time) -> Result<Option<T>>,
    ) -> Poll<Result<T>> {
        let (attempted, timeout) = self.handle.with_now(|core, now| {
            let (attempted, Core { router, wakes, .. }) = (attempt(core, now).transpose(), core);
            if attempted.is_none() {
                self.place = Some(router.awaiting_room.join(self.place, cx.waker(), wakes));
            }
            (attempted, router.room_timeout)
        });
        if let Some(attempted) = attempted {
            return Poll::Ready(attempted);
        }
        ready!(Pin::new(self.patience.get_or_insert_with(|| self.handle.sleep(timeout))).poll(cx));
        let why = format!("no room for {timeout:?}: max_requests or max_request_bytes is reached");
        Poll::Ready(Err(Error::new(ErrorKind::Timeout, why)))
    }
}

impl Drop for RoomWait<'_> {
    fn drop(&mut self) {
        let Some(place) = self.place else { return };
        self.handle.with(|core| core.router.awaiting_room.leave(place, &mut core.wakes));
    }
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
