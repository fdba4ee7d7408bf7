//! Taking one message at a time with `basic.get`.

use std::time::Duration;

use super::channel::{Lane, Owner, Step};
use super::link::Side;
use super::{Answer, ClientMachine, Receipt, Requeue, Timer, Verdict};
use crate::amqp::Reply;
use crate::amqp::topology::check_name;
use crate::amqp::wire::Method;
use crate::machine::{ConsumerId, RequestId};
use crate::time::Time;
use crate::{Error, ErrorKind, Result};

/// How long a queue's channel outlives its last `get`, once nothing on it is unsettled.
const IDLE_TIME: Duration = Duration::from_secs(10);

impl ClientMachine {
    /// Asks for the next message of `queue`: [`Answer::Got`] or [`Answer::Empty`].
    ///
    /// Each queue has a channel for this, so that an error about one makes no other's deliveries
    /// stale. `within` names a transaction to use instead.
    pub fn get(&mut self, now: Time, queue: &str, within: Option<ConsumerId>) -> Result<RequestId> {
        self.check_running()?;
        check_name(queue)?;
        let queue = self.record.first_name(queue).to_owned();
        if self.record.queue(&queue).is_some_and(|queue| queue.is_stream()) {
            let message = "a stream queue can be read only by a consumer";
            return Err(Error::new(ErrorKind::Unsupported, message).about(&queue));
        }
        let lane = match within {
            Some(id) => self.transaction(id)?.0,
            None => self.getter(now, &queue).map(|id| self.consumers[&id].lane)?,
        };
        Ok(self.make_call(now, lane, Step::Get(queue)))
    }

    fn getter(&mut self, now: Time, queue: &str) -> Result<ConsumerId> {
        // A queue that this client has not declared could be a stream.
        let usual = if self.record.queue(queue).is_some() { Side::Main } else { Side::Aside };
        let side = self.side_to_read(queue, usual);
        let id = match self.getters.get(queue) {
            Some(id) if self.consumers[id].lane.side == side => *id,
            _ => {
                let (id, _) = self.add_consumer(side, None, None)?;
                self.getters.insert(queue.to_owned(), id);
                id
            }
        };
        self.timers.set(Timer::IdleGetter(id), now + IDLE_TIME);
        Ok(id)
    }

    pub(super) fn on_got(
        &mut self,
        now: Time,
        lane: Lane,
        request: Option<RequestId>,
        reply: Reply,
    ) {
        let tag = match reply.method() {
            Method::BasicGetOk { delivery_tag, .. } => delivery_tag,
            _ => return self.answer(request, Ok(Answer::Empty)),
        };
        let (Owner::Consumer(id), Some(message)) = (self.owner(lane), reply.into_message()) else {
            return self.answer(request, Err(self.gone("transaction")));
        };
        let Some(consumer) = self.consumers.get_mut(&id) else { return };
        if !consumer.acks.hold(tag..tag.saturating_add(1)) {
            let error = Error::new(ErrorKind::Protocol, "the broker repeated a delivery tag");
            self.answer(request, Err(error.clone()));
            return self.lose_link(now, lane.side, error);
        }
        self.statistics.delivered += 1;
        let receipt = Receipt { consumer: id, generation: consumer.generation, tag };
        if self.is_awaited(request) {
            self.answer(request, Ok(Answer::Got { message, receipt }));
        } else {
            self.settle(receipt, Verdict::Nack(Requeue::Yes));
        }
    }

    pub(super) fn on_getter_idle(&mut self, now: Time, id: ConsumerId) {
        let Some(consumer) = self.consumers.get(&id) else { return };
        if consumer.acks.holds_nothing() && !self.channels[&consumer.lane].has_calls() {
            self.end_consumer(now, id, None);
        } else {
            self.timers.set(Timer::IdleGetter(id), now + IDLE_TIME);
        }
    }
}
