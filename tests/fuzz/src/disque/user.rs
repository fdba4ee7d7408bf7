//! An application that gives a Disque machine any command.

use std::time::Duration;

use tickmq_core::Endpoint;
use tickmq_core::disque::wire::{Command, IdVerb};
use tickmq_core::disque::{
    ClientMachine, Config, Event, Fetch, FetchLimits, JobId, Message, ProducerOptions, Route,
    Source, Strategy, Take,
};
use tickmq_core::machine::{ConsumerId, ProducerId};
use tickmq_core::time::Time;

use super::Broker;
use crate::{Application, Dice, Turn, show};

#[derive(Default)]
pub struct User {
    producers: Vec<ProducerId>,
    fetchers: Vec<ConsumerId>,
    jobs: Vec<JobId>,
}

impl Application for User {
    type Machine = ClientMachine;
    type Peer = Broker;

    fn machine(variant: u8) -> ClientMachine {
        let is_set = |bit: u8| variant >> bit & 1 == 1;
        let eager = Strategy::JobCount { margin: 0.1, min_sample: 2 };
        let config =
            Config::from_url(if is_set(1) { "disque://:secret@a,b" } else { "disque://a" })
                .unwrap()
                .recovery(!is_set(0))
                .heartbeat(Duration::from_secs(if is_set(2) { 0 } else { 5 }))
                .max_frame_bytes(if is_set(3) { 1024 } else { 1 << 20 })
                .strategy(if is_set(4) { Strategy::Random } else { eager })
                .max_requests(if is_set(5) { 2 } else { 100 });
        ClientMachine::new(config, u64::from(variant >> 6), Time::ZERO).unwrap()
    }

    fn open(&mut self, Turn { machine, now, .. }: &mut Turn<ClientMachine>) {
        let source = Source { queues: vec!["a".into()], ..Source::default() };
        let producer = machine.open_producer(*now, "a".into(), ProducerOptions::default());
        let fetcher = machine.fetch(*now, source, Fetch::Stream(FetchLimits::default())).unwrap();
        assert!(matches!(machine.take(fetcher), Take::Wait));
        self.producers.push(producer.unwrap());
        self.fetchers.push(fetcher);
    }

    fn command(&mut self, dice: &mut Dice<'_>, turn: &mut Turn<ClientMachine>) -> Option<()> {
        let Turn { machine, now, ledger } = turn;
        match dice.below(20) {
            0..=3 => {
                let (id, body) = (dice.any(&self.producers)?, dice.body());
                for _ in 0..=dice.below(4) {
                    ledger.send(id, machine.publish(id, &mut Message::new(body)).ok()??);
                }
            }
            4..=7 => {
                let Take::Job(job) = machine.take(dice.any(&self.fetchers)?) else { return None };
                show(job.as_ref().map(|job| job.detach()));
                self.jobs.insert(0, job.ok()?.id());
            }
            8 | 9 => {
                let verb = dice.pick(&[IdVerb::Ack, IdVerb::FastAck, IdVerb::Nack]);
                machine.settle(verb, dice.any(&self.jobs)?).ok()?;
            }
            10 => ledger.ask(machine.flush(*now)),
            11 | 12 => {
                let working = dice.any(&self.jobs).map_or(Command::Ping, Command::Working);
                let command = dice.pick(&[Command::QueueLen("a".into()), Command::Hello, working]);
                let request = machine.request(*now, &command, &self.route(dice), dice.flag());
                ledger.ask(request.ok()??);
            }
            13 => {
                let (limits, resend, route) = (dice.send_limits(), dice.flag(), self.route(dice));
                let mut options = ProducerOptions { limits, resend, route, ..Default::default() };
                options.job.timeout_ms = dice.maybe(|_| 2_000);
                self.producers.insert(0, machine.open_producer(*now, "a".into(), options).ok()?);
            }
            14 | 15 => {
                let queues = dice.several(2, |dice| dice.name().into());
                let source = Source { queues, with_counters: dice.flag(), route: self.route(dice) };
                self.fetchers.insert(0, machine.fetch(*now, source, fetch(dice)).ok()?);
            }
            16 => machine.close_producer(dice.any(&self.producers)?),
            17 => machine.cancel_fetcher(*now, dice.any(&self.fetchers)?),
            18 => ledger.ask(machine.close_fetcher(*now, dice.any(&self.fetchers)?)),
            _ => machine.switch_to(*now, &dice.any(&machine.nodes())?.endpoint).ok()?,
        }
        Some(())
    }

    fn note(&mut self, event: Event, turn: &mut Turn<ClientMachine>) {
        match event {
            Event::Response(request, response) => {
                show(response.map(|response| response.frame.value()));
                turn.ledger.answer(request);
            }
            Event::Flushed(request, _) => turn.ledger.answer(request),
            Event::Settled(producer, settled) => turn.ledger.settle(producer, &settled),
            _ => {}
        }
    }
}

impl User {
    fn route(&self, dice: &mut Dice<'_>) -> Route {
        match dice.below(4) {
            ..2 => Route::Current,
            2 => Route::Only(Endpoint::new(&dice.name(), 7711)),
            _ => dice.any(&self.jobs).as_ref().map_or_default(Route::of_job),
        }
    }
}

fn fetch(dice: &mut Dice<'_>) -> Fetch {
    if dice.flag() {
        let timeout = dice.pick(&[None, Some(Duration::ZERO), Some(Duration::from_secs(3))]);
        return Fetch::Once { count: dice.number() as u32, timeout };
    }
    Fetch::Stream(FetchLimits {
        prefetch: dice.pick(&[1000, 1, 3]),
        max_unread_bytes: dice.pick(&[1 << 20, 1, 2_000]),
        total_jobs: dice.maybe(Dice::number),
    })
}
