//! Opening a consumer.

use std::time::Duration;

use super::{Consumer, NsqRouter};
use crate::handle::Handle;
use crate::nsq::{AutoTouch, ConsumerOptions};
use crate::setters::setters;
use crate::{Backoff, Endpoint, Operation, Result};

/// The settings of a new [`Consumer`]; [`ConsumerOptions`] gives their defaults.
///
/// Awaiting it tries every nsqd once. It succeeds if one could be subscribed to, or if nsqlookupd
/// knows none with the topic yet.
#[derive(Debug)]
#[must_use = "builders do nothing unless awaited"]
pub struct ConsumerBuilder {
    handle: Handle<NsqRouter>,
    topic: String,
    channel: String,
    options: ConsumerOptions,
}

impl ConsumerBuilder {
    pub(super) fn new(handle: Handle<NsqRouter>, topic: String, channel: String) -> Self {
        Self { handle, topic, channel, options: ConsumerOptions::default() }
    }

    setters! {
        /// The most messages delivered and not yet settled, over all nsqd. 0 starts paused.
        max_in_flight(count: usize) => options.max_in_flight = count;
        /// Stops deliveries while this many bytes wait for the application.
        max_unread_bytes(bytes: usize) => options.max_unread_bytes = bytes;
        /// Finishes a message that is delivered more often than this, and yields it as an
        /// [`Abandoned`](crate::nsq::Abandoned) inside an error.
        max_attempts(attempts: u16) => options.max_attempts = Some(attempts);
        /// How long nsqd waits for a message to be settled before it delivers it again.
        message_timeout(timeout: Duration) => options.message_timeout = Some(timeout);
        /// Which messages have their timeout restarted without being asked.
        auto_touch(which: AutoTouch) => options.auto_touch = which;
        /// The delay of [`Delivery::requeue`](super::Delivery::requeue), for each attempt so far.
        requeue_delay(delay: Duration) => options.requeue_delay = delay;
        /// The longest delay of [`Delivery::requeue`](super::Delivery::requeue).
        max_requeue_delay(delay: Duration) => options.max_requeue_delay = delay;
        /// The pauses after failures, or `None` to carry on regardless.
        failure_backoff(pauses: impl Into<Option<Backoff>>) => options.failure_backoff = pauses.into();
        /// With fewer slots than nsqd, how long one without messages keeps its slot.
        idle_turn(turn: Duration) => options.idle_turn = turn;
        /// With fewer slots than nsqd, how long any keeps its slot.
        longest_turn(turn: Duration) => options.longest_turn = turn;
        /// How much nsqd gathers before it writes. With 0 it writes each message at once.
        output_buffer_bytes(bytes: usize) => options.output_buffer_bytes = bytes;
        /// How long nsqd gathers before it writes.
        output_buffer_timeout(timeout: Duration) => options.output_buffer_timeout = timeout;
        /// Takes this percentage, and has nsqd **discard the rest** for the whole channel.
        lossy_sample_rate(percent: u8) => options.lossy_sample_rate = Some(percent);
        /// The nsqd to leave alone, although they are configured or nsqlookupd lists them.
        excluding(nsqd: impl IntoIterator<Item = Endpoint>) => options.excluded = Vec::from_iter(nsqd);
    }
}

impl IntoFuture for ConsumerBuilder {
    type Output = Result<Consumer>;
    type IntoFuture = Operation<Consumer>;

    fn into_future(self) -> Operation<Consumer> {
        let Self { handle, topic, channel, options } = self;
        Operation::new(async move {
            let (id, stale_below, opened) = handle.with_now(|core, now| {
                let (id, request) =
                    core.machine.open_consumer(now, &topic, &channel, options.clone())?;
                let stale_below = core.router.inboxes.entry(id).or_default().stale_below.clone();
                Result::<_>::Ok((id, stale_below, core.router.replies.expect(request)))
            })?;
            let consumer = Consumer::new(handle, id, topic, options, stale_below);
            opened.await.map(|()| consumer)
        })
    }
}
