//! One broker on the simulated network: its connections, and what faults do to them.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Waker;

use fastrand::Rng;
use tickmq_core::bytes::Buf;
use tickmq_core::time::{Time, earliest};

use super::Fault;
use super::network::{End, Network, Pipe};
use super::trace::Narrator;
use crate::model::{Direction, NodeState, Peer, Serve};

pub(super) struct Site {
    pub(super) server: Box<dyn Serve>,
    pub(super) narrator: Narrator,
    pub(super) connections: BTreeMap<Peer, Connection>,
    /// The faults that are in force.
    pub(super) faults: BTreeSet<Fault>,
}

#[derive(Default)]
pub(super) struct Connection {
    pub(super) node: usize,
    pub(super) to_broker: Pipe,
    pub(super) to_client: Pipe,
    pub(super) waker: Option<Waker>,
    pub(super) is_client_gone: bool,
    /// The broker's end vanished with no word to the client.
    is_forgotten: bool,
}

impl Site {
    /// Moves bytes and runs the model until nothing more happens at this instant.
    pub(super) fn pump(&mut self, network: &Network, rng: &mut Rng, now: Time) {
        loop {
            let mut is_busy = self.server.step(now);
            self.connections.retain(|&peer, connection| {
                let is_cut_off = self.faults.contains(&Fault::Partition(connection.node));
                if !is_cut_off {
                    connection.land(&mut *self.server, peer, now);
                }
                is_busy |= connection.exchange(&mut *self.server, peer, network, rng, now);
                !connection.is_client_gone || self.server.node_of(peer).is_some()
            });
            if !is_busy {
                return;
            }
        }
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        let is_reachable = |it: &&Connection| !self.faults.contains(&Fault::Partition(it.node));
        let arrivals = self.connections.values().filter(is_reachable).filter_map(|connection| {
            earliest(connection.to_broker.next_arrival(), connection.to_client.next_arrival())
        });
        earliest(arrivals.min(), self.server.deadline())
    }

    pub(super) fn inject(&mut self, fault: Fault, rng: &mut Rng, now: Time, arrival: Time) {
        self.faults.insert(fault);
        match fault {
            Fault::Crash(node) => {
                self.server.set_node_state(now, node, NodeState::Crashed);
                for connection in self.connections.values_mut().filter(|it| it.node == node) {
                    if !connection.is_forgotten {
                        let end = if rng.bool() { End::Closed } else { End::Reset };
                        connection.to_client.cut(rng, arrival, end);
                    }
                }
            }
            Fault::Freeze(node) => self.server.set_node_state(now, node, NodeState::Frozen),
            Fault::Partition(_) | Fault::Refuse(_) => {}
            Fault::Reset(peer) => self.edit(peer, |connection| {
                connection.to_broker.cut(rng, arrival, End::Reset);
                connection.to_client.cut(rng, arrival, End::Reset);
            }),
            Fault::HalfOpen(peer) => {
                self.server.hang_up(peer);
                self.edit(peer, |connection| connection.is_forgotten = true);
            }
            Fault::Stall(..) => {}
        }
        self.apply_stalls();
    }

    pub(super) fn heal(&mut self, fault: Fault, now: Time) {
        self.faults.remove(&fault);
        if let Fault::Crash(node) | Fault::Freeze(node) = fault {
            let cured =
                if fault == Fault::Crash(node) { NodeState::Crashed } else { NodeState::Frozen };
            if self.server.node_state(node) == cured {
                self.server.set_node_state(now, node, NodeState::Up);
            }
        }
        self.apply_stalls();
    }

    fn apply_stalls(&mut self) {
        for (&peer, connection) in &mut self.connections {
            let is_stalled = |direction| {
                self.faults.contains(&Fault::Stall(peer, direction))
                    || self.faults.contains(&Fault::HalfOpen(peer))
            };
            connection.to_broker.is_stalled = is_stalled(Direction::ToBroker);
            connection.to_client.is_stalled = is_stalled(Direction::ToClient);
        }
    }

    fn edit(&mut self, peer: Peer, change: impl FnOnce(&mut Connection)) {
        self.connections.get_mut(&peer).map(change);
    }
}

impl Connection {
    pub(super) fn new(node: usize) -> Self {
        Self { node, ..Self::default() }
    }

    fn land(&mut self, server: &mut dyn Serve, peer: Peer, now: Time) {
        self.to_broker.land(now);
        if !self.to_client.land(now) {
            return;
        }
        self.wake_client();
        if self.is_client_gone {
            self.to_client.discard_arrived();
            // Writing to a closed socket is how a broker that is not reading learns of it.
            if self.to_broker.arrived_end().is_some() && server.input(peer).is_none() {
                server.hang_up(peer);
            }
        }
    }

    /// Gives the broker's end one read and one write, and says whether anything happened.
    fn exchange(
        &mut self,
        server: &mut dyn Serve,
        peer: Peer,
        network: &Network,
        rng: &mut Rng,
        now: Time,
    ) -> bool {
        let Some(node) = server.node_of(peer) else {
            if !self.is_forgotten {
                self.to_client.end(now + *network.latency.end(), End::Closed);
            } else if self.to_broker.is_readable() {
                self.to_client.end(now + *network.latency.end(), End::Reset);
            }
            return false;
        };
        self.node = node;
        let mut is_busy = false;
        if self.to_broker.is_readable() {
            if let Some(buffer) = server.input(peer) {
                let was_full = self.to_broker.room(network) == 0;
                is_busy = self.to_broker.read(network, rng, buffer) > 0;
                if was_full {
                    self.wake_client();
                }
            }
        } else if self.to_broker.arrived_end().is_some() {
            server.hang_up(peer);
            is_busy = server.input(peer).is_some();
        }
        if !self.to_client.has_ended()
            && let Some(queue) = server.output(peer)
        {
            let count = self.to_client.write(network, rng, now, [queue.chunk()].into_iter());
            queue.advance(count);
            is_busy |= count > 0;
        }
        is_busy
    }

    fn wake_client(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}
