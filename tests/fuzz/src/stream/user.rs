//! An application that gives a Streams machine any command.

use std::collections::BTreeMap;
use std::time::Duration;

use tickmq_core::machine::{ConsumerId, ProducerId};
use tickmq_core::stream::{
    Batching, ClientMachine, Command, Compression, Config, ConsumerOptions, ConsumerUpdate,
    CreditPolicy, Delivery, Event, Filter, FlowControl, Group, Item, Label, Message, Offset,
    ProducerOptions, Resume, StreamOptions, Tracking,
};
use tickmq_core::time::Time;
use tickmq_core::{Error, ErrorKind};

use super::Broker;
use crate::{Application, Dice, Turn};

#[derive(Default)]
pub struct User {
    producers: Vec<ProducerId>,
    consumers: Vec<ConsumerId>,
    /// The least offset that each may deliver next. A group's member can be sent back.
    floors: BTreeMap<ConsumerId, u64>,
    held: Vec<Delivery>,
    updates: Vec<(ConsumerId, ConsumerUpdate)>,
}

impl Application for User {
    type Machine = ClientMachine;
    type Peer = Broker;

    fn machine(variant: u8) -> ClientMachine {
        let is_set = |bit: u8| variant >> bit & 1 == 1;
        let mut config = Config::from_url("rabbitmq-stream://a,b")
            .unwrap()
            .recovery(!is_set(0))
            .frame_max(if is_set(1) { 1024 } else { 0 })
            .heartbeat(Duration::from_secs(if is_set(2) { 0 } else { 10 }))
            .max_inflated_bytes(1 << 20);
        if is_set(3) {
            config = config.load_balancer();
        }
        ClientMachine::new(config, u64::from(variant >> 4), Time::ZERO).unwrap()
    }

    fn open(&mut self, turn: &mut Turn<ClientMachine>) {
        let options = ProducerOptions::default();
        turn.keep(&mut self.producers, |m, now| m.open_producer(now, "a", options));
        let options = ConsumerOptions { name: Some("a".into()), ..ConsumerOptions::default() };
        self.open_consumers(&["a".into()], &options, turn);
    }

    fn command(&mut self, dice: &mut Dice<'_>, turn: &mut Turn<ClientMachine>) -> Option<()> {
        let Turn { machine, now, ledger } = turn;
        match dice.below(16) {
            0..=3 => {
                let (id, label, body) = (dice.any(&self.producers)?, label(dice), dice.body());
                for _ in 0..=dice.below(4) {
                    ledger.send(
                        id,
                        machine.reserve(id).ok()??.publish(&Message::new(body), label).ok()?,
                    );
                }
            }
            4..=6 => self.read(dice, turn),
            7 => dice.take(&mut self.held)?.done(),
            8 => {
                let (stream, options) = (dice.name(), producer_options(dice));
                turn.keep(&mut self.producers, |m, now| m.open_producer(now, &stream, options));
            }
            9 => self.open_consumers(&dice.several(2, Dice::name), &consumer_options(dice), turn),
            10 => ledger.ask(machine.close_producer(*now, dice.any(&self.producers)?)),
            11 => ledger.ask(machine.close_consumer(*now, dice.any(&self.consumers)?)),
            12 => ledger.ask(machine.command(*now, command(dice)).ok()?),
            13 => {
                let (secret, lifetime) = (dice.name().into(), dice.maybe(Dice::duration));
                ledger.ask(machine.update_secret(*now, secret, lifetime).ok()?);
            }
            14 => {
                let (id, update) = dice.take(&mut self.updates)?;
                let choices = [Resume::Stored, Resume::Subscription, Resume::At(offset(dice))];
                machine.answer_update(*now, id, &update, dice.pick(&choices));
            }
            _ => machine.grant_credit(dice.any(&self.consumers)?, dice.number() as u32),
        }
        Some(())
    }

    fn note(&mut self, event: Event, turn: &mut Turn<ClientMachine>) {
        match event {
            Event::Answered(request, _) => turn.ledger.answer(request),
            Event::Settled(producer, settled) => turn.ledger.settle(producer, &settled),
            Event::SecretWanted => {
                turn.machine.secret_failed(turn.now, Error::new(ErrorKind::Unavailable, "none"));
            }
            _ => {}
        }
    }
}

impl User {
    fn open_consumers(
        &mut self,
        streams: &[String],
        options: &ConsumerOptions,
        turn: &mut Turn<ClientMachine>,
    ) {
        let opened = turn.machine.open_consumers(turn.now, streams, options);
        for (id, request) in opened.unwrap_or_default() {
            self.consumers.insert(0, id);
            self.floors.extend(options.group.is_none().then_some((id, 0)));
            turn.ledger.ask(request);
        }
    }

    fn read(&mut self, dice: &mut Dice<'_>, turn: &mut Turn<ClientMachine>) {
        let Some(id) = dice.any(&self.consumers) else { return };
        let mut chunk = match turn.machine.next_item(turn.now, id) {
            Some(Item::Chunk(chunk)) => chunk,
            Some(Item::Update(update)) => return self.updates.push((id, update)),
            Some(Item::Ended(_)) | None => return,
        };
        if let Err(why) = chunk.verify()
            && turn.machine.fetch_again(turn.now, id, &chunk, why)
        {
            return;
        }
        for delivery in chunk.flatten() {
            if let Some(floor) = self.floors.get_mut(&id) {
                assert!(delivery.offset() >= *floor, "{delivery:?} comes again or out of order");
                *floor = delivery.offset() + 1;
            }
            if dice.flag() { self.held.push(delivery) } else { delivery.done() }
        }
    }
}

fn label(dice: &mut Dice<'_>) -> Label<'static> {
    match dice.below(4) {
        ..2 => Label::default(),
        2 => Label { id: Some(dice.number()), filter_value: "" },
        _ => Label { id: None, filter_value: "a" },
    }
}

fn producer_options(dice: &mut Dice<'_>) -> ProducerOptions {
    let packed = |max_messages, compression| Batching::SubEntries { max_messages, compression };
    let batchings = [
        Batching::Plain,
        Batching::Filtered,
        packed(3, Compression::None),
        packed(100, Compression::Lz4),
    ];
    ProducerOptions {
        name: dice.maybe(Dice::name),
        limits: dice.send_limits(),
        batching: dice.pick(&batchings),
    }
}

fn consumer_options(dice: &mut Dice<'_>) -> ConsumerOptions {
    let policies = [
        CreditPolicy::Adaptive,
        CreditPolicy::EachChunk,
        CreditPolicy::EveryChunks(3),
        CreditPolicy::Timer(Duration::from_millis(50)),
        CreditPolicy::Manual,
    ];
    let often = Tracking::Automatic { every_messages: 2, interval: Duration::from_secs(1) };
    let bytes = dice.pick(&[1 << 20, 2_000, 0]);
    ConsumerOptions {
        start: offset(dice),
        name: dice.maybe(Dice::name),
        tracking: dice.pick(&[often, Tracking::Manual]),
        group: dice.maybe(|dice| Group { asks_application: dice.flag(), ..Group::default() }),
        filter: dice.maybe(|_| Filter::by_property("key", ["a"])),
        is_raw: dice.flag(),
        flow: FlowControl {
            policy: dice.pick(&policies),
            initial_credit: dice.pick(&[10, 1, 32_767]),
            window_bytes: bytes,
            max_unread_bytes: bytes,
            max_buffered_bytes: bytes * 3,
        },
    }
}

fn offset(dice: &mut Dice<'_>) -> Offset {
    let choices = [
        Offset::First,
        Offset::Last,
        Offset::Next,
        Offset::At(dice.number()),
        Offset::Timestamp(1),
    ];
    dice.pick(&choices)
}

fn command(dice: &mut Dice<'_>) -> Command {
    let (stream, name, options) = (dice.name(), "a".to_owned(), StreamOptions::default());
    match dice.below(11) {
        0 => Command::CreateStream { stream, options },
        1 => Command::DeleteStream { stream },
        2 => Command::CreateSuperStream { name, binding_keys: vec![stream], options },
        3 => Command::DeleteSuperStream { name },
        4 => Command::Metadata { stream },
        5 => Command::Statistics { stream },
        6 => Command::Partitions { super_stream: stream },
        7 => Command::Route { super_stream: stream, routing_key: name },
        8 => Command::StoreOffset { stream, name, offset: dice.number() },
        9 => Command::QueryOffset { stream, name },
        _ => Command::LastPublishingId { stream, name },
    }
}
