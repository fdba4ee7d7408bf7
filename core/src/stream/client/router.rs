//! Carrying the machine's events to the handles that wait for them.

use std::collections::BTreeMap;
use std::task::Waker;

use super::FromAnswer;
use crate::handle::{Core, Handle, Replies, Reply, Router};
use crate::machine::{ConsumerId, RequestId};
use crate::stream::machine::{Answer, ClientMachine, Event};
use crate::time::Time;
use crate::{Operation, Result};

pub(super) type StreamHandle = Handle<StreamRouter>;

/// The machine's ids start above this one, which stands for the first connection.
const FIRST_CONNECTION: RequestId = RequestId(0);

#[derive(Debug, Default)]
pub struct StreamRouter {
    pub(super) replies: Replies<Answer>,
    pub(super) readers: BTreeMap<ConsumerId, Option<Waker>>,
    pub(super) is_secret_wanted: bool,
    pub(super) token_fetcher: Option<Waker>,
}

impl StreamRouter {
    pub(super) fn new() -> (Self, Reply<Answer>) {
        let mut router = Self::default();
        let connected = router.replies.expect(FIRST_CONNECTION);
        (router, connected)
    }
}

impl Router for StreamRouter {
    type Machine = ClientMachine;

    fn route(core: &mut Core<Self>, event: Event) {
        let Core { router, wakes, .. } = core;
        match event {
            Event::Connected(result) => {
                router.replies.resolve(FIRST_CONNECTION, result.map(|()| Answer::Done), wakes);
            }
            Event::Answered(request, answer) => router.replies.resolve(request, answer, wakes),
            Event::Readable(id) => wakes.add(router.readers.get_mut(&id).and_then(Option::take)),
            Event::SecretWanted => {
                router.is_secret_wanted = true;
                wakes.add(router.token_fetcher.take());
            }
            Event::Released(filter) => wakes.drop_later(filter),
            Event::Settled(producer, settled) => core.settle(producer, settled),
            Event::State(change) => core.announce(change),
        }
    }
}

/// Makes a request now.
pub(super) fn request(
    handle: &StreamHandle,
    make: impl FnOnce(&mut ClientMachine, Time) -> Result<RequestId>,
) -> Result<Reply<Answer>> {
    handle.with_now(|core, now| Ok(core.router.replies.expect(make(&mut core.machine, now)?)))
}

/// Makes a request when first polled.
pub(super) fn operation<T: FromAnswer>(
    handle: &StreamHandle,
    make: impl FnOnce(&mut ClientMachine, Time) -> Result<RequestId> + Send + 'static,
) -> Operation<T> {
    let handle = handle.clone();
    Operation::new(async move { T::from_answer(request(&handle, make)?.await?) })
}
