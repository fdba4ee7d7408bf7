//! What a consumer asks of the broker, and where it picks a stream up again.

use std::time::Duration;

use super::record::Record;
use crate::amqp::options::{STREAM_OFFSET, age_of};
use crate::amqp::wire::Method;
use crate::amqp::{Batch, ConsumerOptions, Offset};
use crate::machine::ConsumerId;
use crate::time::Time;

#[derive(Debug)]
pub(super) struct Subscription {
    pub(super) options: ConsumerOptions,
    pub(super) is_cancelled: bool,
    pub(super) has_ended: bool,
    /// It lost its channel, and has not been at work since.
    pub(super) was_cut_off: bool,
    source: Source,
    /// The offset after the last delivery from a stream.
    next_offset: Option<u64>,
    /// When it first asked for messages, and whether the broker has agreed.
    asked_at: Time,
    has_started: bool,
    /// When it worked out the age to resume at, and how much later the broker may hear of that.
    reckoned_at: Option<Time>,
    margin: Duration,
}

#[derive(Debug, PartialEq, Eq)]
enum Source {
    Stream,
    Queue,
    /// Offsets in the headers suggest a stream, but can also have been copied from one.
    Unknown,
}

impl Subscription {
    pub(super) fn new(options: ConsumerOptions, is_stream: bool) -> Self {
        let is_stream = is_stream || options.arguments.get(STREAM_OFFSET).is_some();
        Self {
            options,
            is_cancelled: false,
            has_ended: false,
            was_cut_off: false,
            source: if is_stream { Source::Stream } else { Source::Unknown },
            next_offset: None,
            asked_at: Time::ZERO,
            has_started: false,
            reckoned_at: None,
            margin: Duration::from_secs(1),
        }
    }

    pub(super) fn tag(&self, id: ConsumerId) -> String {
        self.options.tag.clone().unwrap_or_else(|| format!("tickmq-{}", id.0))
    }

    /// The prefetch applies only to consumers started after it, so it goes first.
    pub(super) fn setup(
        &mut self,
        now: Time,
        id: ConsumerId,
        record: &Record,
    ) -> [Method<'static>; 2] {
        let ConsumerOptions { ref queue, prefetch, no_ack, exclusive, .. } = self.options;
        let mut arguments = self.options.arguments.clone();
        let age = arguments.get(STREAM_OFFSET).map_or(Some(Duration::ZERO), |start| age_of(&start));
        self.reckoned_at = None;
        if !self.has_started {
            self.asked_at = now;
        } else if let Some(offset) = self.next_offset {
            arguments.insert(STREAM_OFFSET, Offset::At(offset));
        } else if let Some(age) = age.filter(|_| self.source == Source::Stream) {
            // No offset is known, but the time is.
            let age = age.saturating_add(now - self.asked_at + self.margin);
            arguments.insert(STREAM_OFFSET, Offset::Age(age));
            self.reckoned_at = Some(now);
        }
        let consume = Method::BasicConsume {
            queue: record.current_name(queue).to_owned().into(),
            consumer_tag: self.tag(id).into(),
            no_local: false,
            no_ack,
            exclusive,
            no_wait: false,
            arguments,
        };
        [Method::BasicQos { prefetch_size: 0, prefetch_count: prefetch, global: false }, consume]
    }

    /// The broker has agreed. It is to be asked again if it may have taken an age too late.
    pub(super) fn accept_start(&mut self, now: Time) -> bool {
        let delay = self.reckoned_at.map_or(Duration::ZERO, |then| now - then);
        if delay > self.margin && self.next_offset.is_none() {
            self.margin = delay * 2;
            return false;
        }
        (self.has_started, self.was_cut_off) = (true, false);
        true
    }

    pub(super) fn note_delivered(&mut self, batch: &Batch) {
        if self.source == Source::Queue {
            return;
        }
        match batch.newest().stream_offset() {
            Some(offset) => self.next_offset = Some(offset + 1),
            None if self.source == Source::Unknown => _ = self.stop_guessing_offset(),
            None => {}
        }
    }

    /// Takes the queue for one that is no stream, and says whether it was taken for one before.
    pub(super) fn stop_guessing_offset(&mut self) -> bool {
        if self.source != Source::Unknown {
            return false;
        }
        self.source = Source::Queue;
        self.next_offset.take().is_some()
    }

    pub(super) fn can_redeliver(&self) -> bool {
        self.is_redelivered_to() && self.source != Source::Stream
    }

    /// Whether the broker delivers again what was unsettled when a channel ended.
    pub(super) fn is_redelivered_to(&self) -> bool {
        !self.options.no_ack && self.next_offset.is_none()
    }
}
