//! An application that gives an AMQP machine any command.

use std::time::Duration;

use tickmq_core::amqp::{
    Answer, Binding, ClientMachine, Config, ConsumerOptions, Destination, Event, Exchange,
    ExchangeKind, Message, ProducerOptions, Queue, Receipt, Received, Request, Requeue, Target,
    Verdict,
};
use tickmq_core::machine::{ConsumerId, ProducerId, RequestId};
use tickmq_core::time::Time;

use super::Broker;
use crate::{Application, Dice, Turn, show};

#[derive(Default)]
pub struct User {
    producers: Vec<ProducerId>,
    requesters: Vec<ProducerId>,
    /// Transactions too.
    consumers: Vec<ConsumerId>,
    requests: Vec<RequestId>,
    unread: Vec<(ConsumerId, usize)>,
    receipts: Vec<Receipt>,
}

impl Application for User {
    type Machine = ClientMachine;
    type Peer = Broker;

    fn machine(variant: u8) -> ClientMachine {
        let is_set = |bit: u8| variant >> bit & 1 == 1;
        let config = Config::from_url("amqp://a,b")
            .unwrap()
            .recovery(!is_set(0))
            .frame_max(if is_set(1) { 8192 } else { 128 << 10 })
            .heartbeat(Duration::from_secs(if is_set(2) { 0 } else { 10 }))
            .max_message_bytes(if is_set(3) { 1_000 } else { 512 << 20 })
            .max_channels(if is_set(4) { 3 } else { 2047 });
        ClientMachine::new(config, u64::from(variant >> 5), Time::ZERO).unwrap()
    }

    fn open(&mut self, turn: &mut Turn<ClientMachine>) {
        turn.ledger.ask(turn.machine.connecting());
        turn.keep(&mut self.producers, |m, now| m.open_producer(now, ProducerOptions::new("a")));
        turn.keep(&mut self.consumers, |m, now| m.open_consumer(now, ConsumerOptions::new("a")));
    }

    fn command(&mut self, dice: &mut Dice<'_>, turn: &mut Turn<ClientMachine>) -> Option<()> {
        let Turn { machine, now, ledger } = turn;
        match dice.below(24) {
            0..=3 => {
                let (id, body) = (dice.any(&self.producers)?, dice.body());
                for _ in 0..=dice.below(4) {
                    ledger.send(id, machine.publish(id, &mut Message::new(body)).ok()??);
                }
            }
            4..=6 => {
                let requeue = dice.pick(&[Requeue::Yes, Requeue::No]);
                let verdicts = [Verdict::Ack, Verdict::Nack(requeue), Verdict::Reject(requeue)];
                _ = machine.settle(dice.take(&mut self.receipts)?, dice.pick(&verdicts));
            }
            7 => dice.take(&mut self.unread).map(|(id, bytes)| machine.release(id, bytes))?,
            8 => {
                let mut options = ProducerOptions::new(target(dice));
                (options.confirms, options.mandatory) = (!dice.flag(), !dice.flag());
                options.limits = dice.send_limits();
                turn.keep(&mut self.producers, |m, now| m.open_producer(now, options));
            }
            9 => {
                let options = ProducerOptions::requester(target(dice));
                turn.keep(&mut self.requesters, |m, now| m.open_producer(now, options));
            }
            10 => turn
                .keep(&mut self.consumers, |m, now| m.open_consumer(now, consumer_options(dice))),
            11 => turn.keep(&mut self.consumers, ClientMachine::open_transaction),
            12 => machine
                .close_producer(*now, dice.any(&[&self.producers[..], &self.requesters].concat())?),
            13 => machine.cancel_consumer(*now, dice.any(&self.consumers)?),
            14 => {
                let id = dice.any(&self.consumers)?;
                machine.stage(id, &target(dice), Message::new(dice.body())).ok()?;
            }
            15 => machine.withdraw(*now, dice.any(&self.requests)?),
            16 if dice.flag() => machine.forget_queue(&queue(dice)),
            16 => machine.forget_exchange(&dice.name()),
            _ => {
                let request = self.ask(dice, machine, *now)?;
                ledger.ask(request);
                self.requests.insert(0, request);
            }
        }
        Some(())
    }

    fn note(&mut self, event: Event, turn: &mut Turn<ClientMachine>) {
        match event {
            Event::Answered(request, answer) => {
                turn.ledger.answer(request);
                match answer {
                    Ok(Answer::Got { message, receipt }) => self.receive(&message, receipt),
                    Ok(Answer::Reply(reply)) => _ = show(reply.properties()),
                    _ => {}
                }
            }
            Event::Settled(producer, settled) => turn.ledger.settle(producer, &settled),
            Event::Delivered { consumer, generation, mut batch } => {
                self.unread.push((consumer, batch.size()));
                for (tag, message) in &mut batch {
                    self.receive(&message, Receipt { consumer, generation, tag });
                }
                assert_eq!(batch.size(), 0, "a batch has more bytes than deliveries");
            }
            _ => {}
        }
    }
}

impl User {
    fn receive(&mut self, message: &Received, receipt: Receipt) {
        show((message, message.properties(), message.routing_key(), message.stream_offset()));
        self.receipts.push(receipt);
    }

    fn ask(
        &self,
        dice: &mut Dice<'_>,
        machine: &mut ClientMachine,
        now: Time,
    ) -> Option<RequestId> {
        let asked = match dice.below(10) {
            0 | 1 => {
                let (id, timeout) = (dice.any(&self.requesters)?, dice.maybe(Dice::duration));
                machine.call(now, id, Message::new(dice.body()), timeout)
            }
            2 => Ok(machine.close_consumer(now, dice.any(&self.consumers)?)),
            3 => {
                let within = dice.maybe(|dice| dice.any(&self.consumers)).flatten();
                machine.get(now, &queue(dice), within)
            }
            4 => machine.commit(now, dice.any(&self.consumers)?),
            5 => machine.rollback(now, dice.any(&self.consumers)?),
            6 => machine.update_secret(now, dice.name().into()),
            _ => machine.request(now, request(dice)),
        };
        asked.ok()
    }
}

fn queue(dice: &mut Dice<'_>) -> String {
    dice.maybe(|_| "amq.gen-1".to_owned()).unwrap_or_else(|| dice.name())
}

fn target(dice: &mut Dice<'_>) -> Target {
    if dice.flag() { Target::exchange(dice.name()) } else { Target::queue(queue(dice)) }
}

fn consumer_options(dice: &mut Dice<'_>) -> ConsumerOptions {
    let mut options = ConsumerOptions::new(queue(dice));
    options.prefetch = dice.pick(&[256, 1, 0]);
    options.max_unread_bytes = dice.pick(&[1 << 20, 1]);
    options.max_buffered_bytes = dice.pick(&[1 << 20, 1]);
    (options.no_ack, options.transactional) = (dice.flag(), dice.flag());
    if dice.flag() {
        options.arguments.insert("x-stream-offset", "first");
    }
    options
}

fn request(dice: &mut Dice<'_>) -> Request {
    let binding = |dice: &mut Dice<'_>| {
        let destinations = [Destination::Queue(queue(dice)), Destination::Exchange("b".into())];
        Binding::new(dice.pick(&destinations), dice.name())
    };
    match dice.below(10) {
        0 => {
            let mut exchange = Exchange::new(dice.name(), ExchangeKind::Direct);
            exchange.auto_delete = dice.flag();
            Request::DeclareExchange(exchange)
        }
        1 => Request::CheckExchange(dice.name()),
        2 => Request::DeleteExchange { name: dice.name(), if_unused: dice.flag() },
        3 => {
            let mut queue = Queue::new(dice.name());
            (queue.durable, queue.auto_delete) = (dice.flag(), dice.flag());
            Request::DeclareQueue(queue)
        }
        4 => Request::DeclareQueue(Queue::temporary()),
        5 => Request::InspectQueue(queue(dice)),
        6 => Request::PurgeQueue(queue(dice)),
        7 => Request::DeleteQueue { name: queue(dice), if_unused: dice.flag(), if_empty: false },
        8 => Request::Bind(binding(dice)),
        _ => Request::Unbind(binding(dice)),
    }
}
