//! An application that gives an NSQ machine any command.

use std::collections::BTreeSet;
use std::time::Duration;

use tickmq_core::machine::{ConsumerId, ProducerId};
use tickmq_core::nsq::{
    AutoTouch, ClientMachine, Compression, Config, ConsumerOptions, Deliveries, Event, Message,
    Receipt, Source, Verdict,
};
use tickmq_core::time::Time;
use tickmq_core::{Result, SendLimits, Settlement};

use super::Broker;
use crate::{Application, Dice, Turn};

#[derive(Default)]
pub struct User {
    producers: Vec<ProducerId>,
    consumers: Vec<ConsumerId>,
    unread: Vec<(ConsumerId, Result<Deliveries>)>,
    receipts: Vec<Receipt>,
    settled: BTreeSet<Receipt>,
}

impl Application for User {
    type Machine = ClientMachine;
    type Peer = Broker;

    fn machine(variant: u8) -> ClientMachine {
        let is_set = |bit: u8| variant >> bit & 1 == 1;
        let config = Config::from_url(if is_set(1) { "nsqlookupd://a,b" } else { "nsq://a,b" })
            .unwrap()
            .secret("secret")
            .recovery(!is_set(0))
            .compression(if is_set(2) { Compression::Snappy } else { Compression::None })
            .max_frame_bytes(if is_set(3) { 1_000 } else { 16 << 20 })
            .max_body_bytes(if is_set(4) { 2_000 } else { 5 << 20 });
        ClientMachine::new(config, u64::from(variant >> 5), Time::ZERO).unwrap()
    }

    fn open(&mut self, turn: &mut Turn<ClientMachine>) {
        turn.keep(&mut self.producers, |m, now| m.open_producer(now, "a", SendLimits::default()));
        let options = ConsumerOptions::default();
        turn.keep(&mut self.consumers, |m, now| m.open_consumer(now, "a", "a", options));
    }

    fn command(&mut self, dice: &mut Dice<'_>, turn: &mut Turn<ClientMachine>) -> Option<()> {
        let Turn { machine, now, ledger } = turn;
        match dice.below(20) {
            0..=3 => {
                let (id, body) = (dice.any(&self.producers)?, dice.body());
                let delay = dice.maybe(Dice::duration).unwrap_or_default();
                for _ in 0..=dice.below(4) {
                    let ticket = machine.publish(id, &mut Message::new(body).delay(delay));
                    ledger.send(id, ticket.ok()??);
                }
            }
            4 => {
                let (id, mut bodies) = (dice.any(&self.producers)?, Vec::new());
                bodies.extend(dice.several(3, |dice| dice.body().into()));
                ledger.send(id, machine.publish_atomic(id, &mut bodies).ok()??);
            }
            5..=7 => {
                let (id, deliveries) = dice.take(&mut self.unread)?;
                machine.note_taken(id, &deliveries);
                self.receipts.splice(..0, deliveries.ok()?.map(|received| received.receipt));
            }
            8..=11 => {
                let (receipt, delay) = (dice.any(&self.receipts)?, dice.duration());
                let verdicts = [Verdict::Finish, Verdict::Requeue(None), Verdict::Postpone(delay)];
                if machine.settle(receipt, dice.pick(&verdicts)) == Settlement::Accepted {
                    assert!(self.settled.insert(receipt), "{receipt:?} is settled twice");
                }
            }
            12 if dice.flag() => machine.discard(*now, dice.any(&self.receipts)?),
            12 => _ = machine.touch(dice.any(&self.receipts)?),
            13 => {
                let (topic, limits) = (dice.name(), dice.send_limits());
                turn.keep(&mut self.producers, |m, now| m.open_producer(now, &topic, limits));
            }
            14 => {
                let (topic, options) = (dice.name(), consumer_options(dice));
                turn.keep(&mut self.consumers, |m, now| m.open_consumer(now, &topic, "a", options));
            }
            15 => ledger.ask(machine.close_producer(dice.any(&self.producers)?)),
            16 => ledger.ask(machine.close_consumer(*now, dice.any(&self.consumers)?)),
            17 => machine.set_max_in_flight(dice.any(&self.consumers)?, dice.number() as usize),
            18 => machine.add_source(*now, dice.any(&self.consumers)?, source(dice)),
            _ => machine.remove_source(*now, dice.any(&self.consumers)?, source(dice)),
        }
        Some(())
    }

    fn note(&mut self, event: Event, turn: &mut Turn<ClientMachine>) {
        match event {
            Event::Reply(request, _) => turn.ledger.answer(request),
            Event::Settled(producer, settled) => turn.ledger.settle(producer, &settled),
            Event::Deliveries(id, deliveries) => self.unread.push((id, deliveries)),
            _ => {}
        }
    }
}

fn source(dice: &mut Dice<'_>) -> Source {
    let host = dice.name();
    dice.pick(&[Source::Nsqd(Broker::nsqd(&host)), Source::Lookupd(Broker::lookupd(&host))])
}

fn consumer_options(dice: &mut Dice<'_>) -> ConsumerOptions {
    let mut options = ConsumerOptions::default();
    options.max_in_flight = dice.pick(&[1, 3, 1000, 0]);
    options.max_unread_bytes = dice.pick(&[1 << 20, 1]);
    options.message_timeout = dice.maybe(|_| Duration::from_secs(1));
    options.auto_touch = dice.pick(&[AutoTouch::Queued, AutoTouch::All, AutoTouch::Never]);
    options.failure_backoff = options.failure_backoff.filter(|_| !dice.flag());
    options
}
