//! What becomes of channels when their connection is lost, and which of them is to blame.

use super::channel::{Lane, Owner, Phase, Step};
use super::link::Side;
use super::{ClientMachine, Timer};
use crate::amqp::BrokerError;
use crate::amqp::wire::MethodId;
use crate::time::Time;
use crate::{Error, ErrorKind};

impl ClientMachine {
    /// Every channel of `side` went down with its connection.
    pub(super) fn on_channels_lost(&mut self, now: Time, side: Side, cause: &Error) {
        // A fault that names no method is put down to the only call, or message, on its way.
        let said = cause.detail::<BrokerError>();
        let is_out_of_channels = said.is_some_and(BrokerError::is_about_channel_limit);
        let blamed = said.filter(|said| said.code != BrokerError::CONNECTION_FORCED);
        let blamed = blamed.filter(|_| !is_out_of_channels).map(|said| said.method);
        let lanes = self.lanes(side);
        let is_calling = |lane: &&Lane| matches!(self.channels[lane].phase, Phase::Calling(..));
        let suspects = lanes.iter().filter(is_calling).count() + self.messages_in_flight(side);
        let lost = cause.clone().with_kind(ErrorKind::ConnectionLost);
        if blamed.is_some() {
            self.suspect_messages(side, (suspects == 1).then_some(cause));
        }
        for lane in lanes {
            let Some(channel) = self.channels.get_mut(&lane) else { continue };
            channel.waiting.retain(|call| !matches!(call.step, Step::Replay(_)));
            let is_to_blame = match (&channel.phase, blamed) {
                (Phase::Calling(_, asked), Some(blamed)) => {
                    *asked == blamed || blamed == MethodId::default() && suspects == 1
                }
                // Opening it again would cost the connection again. One that was at work before
                // has to try, since the broker may only be counting its old channel.
                (Phase::Opening, _) if is_out_of_channels => match channel.owner {
                    Owner::Producer(id) => self.producers[&id].is_opening(),
                    Owner::Consumer(id) => self.consumers[&id].is_opening(),
                    Owner::Control | Owner::Retired => true,
                },
                _ => false,
            };
            if matches!(channel.phase, Phase::Opening | Phase::Idle | Phase::Calling(..)) {
                self.on_channel_down(
                    now,
                    lane,
                    if is_to_blame { cause } else { &lost }.clone(),
                    false,
                );
            }
            // The connection's own back-off is enough.
            if let Some(channel) = self.channels.get_mut(&lane) {
                channel.phase = Phase::Down;
            }
            self.timers.set(Timer::Channel(lane), None);
            self.advance(now, lane);
        }
    }

    /// Ends everything that needs the connection of `side`, which cannot be had.
    pub(super) fn end_channels(&mut self, now: Time, side: Side, cause: &Error) {
        for lane in self.lanes(side) {
            match self.owner(lane) {
                Owner::Producer(producer) => self.end_producer(now, producer, Some(cause.clone())),
                Owner::Consumer(consumer) => self.end_consumer(now, consumer, Some(cause.clone())),
                Owner::Control => self.fail_waiting(now, lane, cause),
                Owner::Retired => {}
            }
        }
    }
}
