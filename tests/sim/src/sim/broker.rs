//! A test's hold on a simulated broker: its state, and faults scripted or drawn from the seed.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use fastrand::Rng;
use tickmq_core::Endpoint;
use tickmq_core::handle::lock;
use tickmq_core::time::Time;

use super::network::random_duration;
use super::site::Site;
use super::trace::Narrator;
use super::world::{SharedWorld, Sleep};
use crate::model::{Direction, Host, Model, Peer, Server};

/// The wall clock when every simulation begins: the start of 2026.
const STARTED_AT: Duration = Duration::from_secs(1_767_225_600);

/// Something that goes wrong with a node or a connection, until it is healed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    /// The node is killed. Healing restarts it.
    Crash(usize),
    /// The node stops, as under SIGSTOP. Its sockets stay open.
    Freeze(usize),
    /// No packet passes between the node and its clients, and dials go unanswered.
    Partition(usize),
    /// The node refuses new connections.
    Refuse(usize),
    /// Both ends get a reset, and some of what was in flight is lost.
    Reset(Peer),
    /// The broker's end vanishes unannounced. Once healed, what the client writes earns a reset.
    HalfOpen(Peer),
    /// Nothing arrives in one direction. It all does once healed, even if the sender is gone.
    Stall(Peer, Direction),
}

/// How much trouble [`Broker::chaos`] makes.
#[derive(Debug, Clone)]
pub struct Chaos {
    /// How many faults.
    pub faults: usize,
    /// They begin at random moments within this time.
    pub within: Duration,
    /// The longest that one lasts. Most are much shorter.
    pub longest: Duration,
    /// Whether crashes are among them. A broker that keeps nothing on disk loses messages in one.
    pub crashes: bool,
}

impl Default for Chaos {
    fn default() -> Self {
        let (within, longest) = (Duration::from_secs(2), Duration::from_secs(8));
        Self { faults: 4, within, longest, crashes: true }
    }
}

/// A model broker in a simulation.
pub struct Broker<M> {
    world: SharedWorld,
    site: usize,
    model: PhantomData<fn() -> M>,
}

impl<M: Model> Broker<M> {
    pub(super) fn start(world: &SharedWorld, model: M) -> Self {
        let mut locked = lock(world);
        let address = |it: crate::model::Listener| {
            (it, Endpoint::new(&format!("{}{}", M::NAME, it.node), it.port))
        };
        let listeners: Vec<_> = model.listeners().into_iter().map(address).collect();
        let mut taken = locked.sites.iter().flat_map(|site| site.server.listeners());
        assert!(!taken.any(|it| listeners.contains(it)), "a {} broker is running already", M::NAME);
        let mut server = Box::new(Server::new(model, listeners, locked.rng.fork(), STARTED_AT));
        server.keep_records();
        server.start(locked.now);
        let (connections, faults) = Default::default();
        locked.sites.push(Site { server, narrator: Narrator::of::<M>(), connections, faults });
        Self { world: world.clone(), site: locked.sites.len() - 1, model: PhantomData }
    }

    /// The URL for a client.
    pub fn url(&self) -> String {
        self.with_server(|server, _| server.url())
    }

    /// The address of a node's first listener.
    pub fn endpoint(&self, node: usize) -> Endpoint {
        self.with_server(|server, _| server.endpoint(node))
    }

    /// Reads or changes the model. `step` must not use the simulation or a client.
    pub fn with<T>(&self, step: impl FnOnce(&mut M, &mut Host<M::Timer>) -> T) -> T {
        self.with_server(|server, now| server.with(now, step))
    }

    /// The connections that both ends hold open, oldest first.
    pub fn connections(&self) -> Vec<Peer> {
        let site = &lock(&self.world).sites[self.site];
        let held = site.connections.iter().filter(|(_, connection)| !connection.is_client_gone);
        held.map(|(&peer, _)| peer).filter(|&peer| site.server.node_of(peer).is_some()).collect()
    }

    /// Makes `fault` happen now.
    pub fn inject(&self, fault: Fault) {
        let world = &mut *lock(&self.world);
        world.note(format!("{}: {fault:?}", M::NAME));
        let arrival = world.now + world.network.delay(&mut world.rng);
        world.sites[self.site].inject(fault, &mut world.rng, world.now, arrival);
        world.pump();
    }

    /// Ends `fault`.
    pub fn heal(&self, fault: Fault) {
        let world = &mut *lock(&self.world);
        world.note(format!("{}: healed {fault:?}", M::NAME));
        world.sites[self.site].heal(fault, world.now);
        world.pump();
    }

    /// Ends every fault, and the model's own troubles.
    pub fn heal_all(&self) {
        let faults = lock(&self.world).sites[self.site].faults.clone();
        faults.into_iter().for_each(|fault| self.heal(fault));
        self.with(M::calm);
    }

    /// Makes `fault` happen now and heals it after `duration`.
    pub async fn suffer(&self, fault: Fault, duration: Duration) {
        self.inject(fault);
        Sleep::until(&self.world, |world| world.now + duration).await;
        self.heal(fault);
    }

    /// Resets every connection.
    pub fn reset_connections(&self) {
        self.connections().into_iter().for_each(|peer| self.inject(Fault::Reset(peer)));
    }

    /// Draws faults from the seed, which may overlap. It ends when all are healed.
    pub async fn chaos(&self, chaos: Chaos) {
        let (mut rng, start) = {
            let mut world = lock(&self.world);
            (world.rng.fork(), world.now)
        };
        let moment =
            |_| (start + random_duration(&mut rng, &(Duration::ZERO..=chaos.within)), Step::Begin);
        let mut agenda: Vec<_> = (0..chaos.faults).map(moment).collect();
        while let Some(first) = (0..agenda.len()).min_by_key(|&at| agenda[at].0) {
            let (time, step) = agenda.swap_remove(first);
            Sleep::until(&self.world, |_| time).await;
            match step {
                Step::Begin => {
                    // Short faults hit the middle of a recovery; long ones outlast timeouts.
                    let longest = chaos.longest / [1, 8, 200][rng.usize(..3)];
                    let end = time + random_duration(&mut rng, &(Duration::ZERO..=longest));
                    agenda.push((end, self.begin_random_fault(&mut rng, &chaos)));
                }
                Step::Heal(fault) => self.heal(fault),
                Step::Calm => self.with(M::calm),
            }
        }
    }

    /// Returns the step that ends it.
    fn begin_random_fault(&self, rng: &mut Rng, chaos: &Chaos) -> Step {
        let node = rng.usize(..self.with_server(|server, _| server.node_count()));
        let fault = match (rng.u8(..12), rng.choice(self.connections())) {
            (0..=1, _) if chaos.crashes => Fault::Crash(node),
            (2, _) => Fault::Freeze(node),
            (3, _) => Fault::Partition(node),
            (4, _) => Fault::Refuse(node),
            (5, Some(peer)) => Fault::HalfOpen(peer),
            (6, Some(peer)) => Fault::Stall(peer, Direction::ToBroker),
            (7, Some(peer)) => Fault::Stall(peer, Direction::ToClient),
            (0..=9, Some(peer)) => Fault::Reset(peer),
            _ => {
                self.with(M::disturb);
                return Step::Calm;
            }
        };
        self.inject(fault);
        Step::Heal(fault)
    }

    fn with_server<T>(&self, step: impl FnOnce(&mut Server<M>, Time) -> T) -> T {
        let world = &mut *lock(&self.world);
        let server: &mut dyn Any = &mut *world.sites[self.site].server;
        let result = step(server.downcast_mut().expect("the site was made for `M`"), world.now);
        world.pump();
        result
    }
}

enum Step {
    Begin,
    Heal(Fault),
    Calm,
}

impl<M> Clone for Broker<M> {
    fn clone(&self) -> Self {
        Self { world: self.world.clone(), site: self.site, model: PhantomData }
    }
}

impl<M: Model> fmt::Debug for Broker<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Broker").field(&M::NAME).finish()
    }
}
