//! What a consumer asks of the broker, and where it picks a stream up again.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use super::record::Record;
use crate::amqp::options::{STREAM_OFFSET, age_of};
use crate::amqp::wire::Method;
use crate::amqp::{Batch, ConsumerOptions, Offset, Received, Table};
use crate::machine::ConsumerId;
use crate::time::Time;
use crate::{Error, ErrorKind, Result};

/// How much of a body serves to recognise it.
const FINGERPRINT_BYTES: usize = 256;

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
    /// That of the last delivery from a stream, and whether it has been asked for again.
    fingerprint: u64,
    is_overlapping: bool,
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
            fingerprint: 0,
            is_overlapping: false,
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
        let mut arguments = self.options.arguments.clone();
        let age = arguments.get(STREAM_OFFSET).map_or(Some(Duration::ZERO), |start| age_of(&start));
        (self.reckoned_at, self.is_overlapping) = (None, false);
        if !self.has_started {
            self.asked_at = now;
        } else if let Some(offset) = self.next_offset {
            // One message early, which shows whether this is the same stream. In a transaction
            // that message would take up the prefetch until the next commit.
            self.is_overlapping = !self.options.transactional;
            arguments.insert(STREAM_OFFSET, Offset::At(offset - u64::from(self.is_overlapping)));
        } else if let Some(age) = age.filter(|_| self.source == Source::Stream) {
            // No offset is known, but the time is.
            let age = age.saturating_add(now - self.asked_at + self.margin);
            arguments.insert(STREAM_OFFSET, Offset::Age(age));
            self.reckoned_at = Some(now);
        }
        [qos(self.options.prefetch), self.consume(self.tag(id), arguments, record)]
    }

    /// Gives every delivery back and subscribes anew, on the same channel. Meanwhile a stand-in
    /// keeps the queue in use: it may be an auto-delete queue, which the broker does not reveal.
    pub(super) fn restart(
        &mut self,
        now: Time,
        id: ConsumerId,
        record: &Record,
    ) -> impl Iterator<Item = Method<'static>> + use<> {
        // RabbitMQ requeues in the order of the tags, and the stand-in's message is the latest.
        let stand_in = format!("{:.60}~stand-in", self.tag(id));
        let hand_over = [
            qos(1),
            self.consume(stand_in.clone(), self.options.arguments.clone(), record),
            cancel(self.tag(id)),
            Method::BasicRecover { requeue: true },
        ];
        hand_over.into_iter().chain(self.setup(now, id, record)).chain([cancel(stand_in)])
    }

    /// Whether it is to start again on a new channel, which only a queue that is known to stay
    /// allows. An exclusive consumer admits no stand-in, and the successor of a single active one
    /// would get later messages before those given back.
    pub(super) fn needs_new_channel(&self, record: &Record) -> bool {
        record.queue(&self.options.queue).is_some_and(|queue| {
            !queue.auto_delete && (self.options.exclusive || queue.has_single_active_consumer())
        })
    }

    /// Whether it can start again with a lower prefetch, at no loss.
    pub(super) fn can_lower_prefetch(&self, record: &Record) -> bool {
        let has_a_way = !self.options.exclusive || self.needs_new_channel(record);
        self.options.prefetch > 1 && has_a_way && !self.is_cancelled && self.can_redeliver()
    }

    fn consume(&self, tag: String, arguments: Table<'static>, record: &Record) -> Method<'static> {
        Method::BasicConsume {
            queue: record.current_name(&self.options.queue).to_owned().into(),
            consumer_tag: tag.into(),
            no_local: false,
            no_ack: self.options.no_ack,
            exclusive: self.options.exclusive,
            no_wait: false,
            arguments,
        }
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

    /// Takes the message that was asked for again off `batch`, if it is there, and gives its tag.
    #[inline]
    pub(super) fn take_overlap(&mut self, batch: &mut Batch) -> Result<Option<u64>> {
        if !std::mem::take(&mut self.is_overlapping) {
            return Ok(None);
        }
        // Retention may have removed it. A stream redelivers nothing, but a queue taken for one does.
        let is_last = |it: &Received| {
            !it.is_redelivered() && it.stream_offset().map(|at| at + 1) == self.next_offset
        };
        let Some((tag, message)) = batch.clone().next().filter(|(_, it)| is_last(it)) else {
            return Ok(None);
        };
        if fingerprint(&message) != self.fingerprint {
            let message = "the stream was deleted and created again";
            return Err(Error::new(ErrorKind::NotFound, message).about(&self.options.queue));
        }
        batch.next();
        Ok(Some(tag))
    }

    pub(super) fn note_delivered(&mut self, batch: &Batch) {
        if self.source == Source::Queue {
            return;
        }
        let newest = batch.newest();
        match newest.stream_offset() {
            Some(offset) => {
                (self.next_offset, self.fingerprint) = (Some(offset + 1), fingerprint(&newest))
            }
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

fn qos(prefetch_count: u16) -> Method<'static> {
    Method::BasicQos { prefetch_size: 0, prefetch_count, global: false }
}

fn cancel(tag: String) -> Method<'static> {
    Method::BasicCancel { consumer_tag: tag.into(), no_wait: false }
}

/// Of the body alone, since another version of the broker may convert the properties otherwise.
fn fingerprint(message: &Received) -> u64 {
    let (body, mut hasher) = (message.body(), DefaultHasher::new());
    (body.len(), &body[..body.len().min(FINGERPRINT_BYTES)]).hash(&mut hasher);
    hasher.finish()
}
