//! The driver's sockets and timer, on the simulated network.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tickmq_core::Endpoint;
use tickmq_core::bytes::BytesMut;
use tickmq_core::driver::{Clock, Dialing, Io, Socket};
use tickmq_core::handle::lock;
use tickmq_core::time::Time;

use super::Fault;
use super::network::End;
use super::site::Connection;
use super::world::{SharedWorld, Sleep, World};
use crate::model::{NodeState, Peer};

/// How long TCP waits before it repeats an unanswered SYN.
const SYN_RETRY: Duration = Duration::from_secs(1);

/// A driver that asks this often for a deadline already past would spin on a real runtime.
const MAX_EXPIRED_POLLS: u32 = 100_000;

pub(super) struct SimIo {
    world: SharedWorld,
    timer: Option<Sleep>,
    expired_polls: u32,
}

impl SimIo {
    pub(super) fn new(world: SharedWorld) -> Self {
        Self { world, timer: None, expired_polls: 0 }
    }
}

impl Io for SimIo {
    type Socket = SimSocket;

    fn clock(&self) -> Clock {
        let world = self.world.clone();
        Arc::new(move || lock(&world).now)
    }

    fn dial(&mut self, endpoint: &Endpoint) -> Dialing<SimSocket> {
        let (world, endpoint) = (self.world.clone(), endpoint.clone());
        Box::pin(async move {
            Sleep::until(&world, |it| it.now + it.network.delay(&mut it.rng) * 2).await;
            loop {
                let answer = answer_syn(&mut lock(&world), &endpoint);
                match answer {
                    Poll::Ready(Ok((site, peer))) => {
                        return Ok(SimSocket { world, site, peer, is_muted: false });
                    }
                    Poll::Ready(Err(error)) => {
                        lock(&world).note(format!("cannot connect to {endpoint}: {error}"));
                        return Err(error);
                    }
                    Poll::Pending => Sleep::until(&world, |world| world.now + SYN_RETRY).await,
                }
            }
        })
    }

    fn poll_timer(&mut self, cx: &mut Context<'_>, deadline: Time) -> Poll<()> {
        self.timer.take_if(|timer| timer.deadline() != deadline);
        let timer = self.timer.get_or_insert_with(|| Sleep::until(&self.world, |_| deadline));
        let polled = Pin::new(timer).poll(cx);
        self.expired_polls = if polled.is_ready() { self.expired_polls + 1 } else { 0 };
        assert!(self.expired_polls < MAX_EXPIRED_POLLS, "the client spins on a past deadline");
        polled
    }
}

fn answer_syn(world: &mut World, endpoint: &Endpoint) -> Poll<io::Result<(usize, Peer)>> {
    let mut error = io::Error::other("the host has no address");
    for (at, site) in world.sites.iter_mut().enumerate() {
        let listeners = site.server.listeners();
        if listeners.iter().any(|(_, address)| address.host() == endpoint.host()) {
            error = ErrorKind::ConnectionRefused.into();
        }
        let Some(&(listener, _)) = listeners.iter().find(|(_, address)| address == endpoint) else {
            continue;
        };
        if site.faults.contains(&Fault::Partition(listener.node)) {
            return Poll::Pending;
        }
        if !site.faults.contains(&Fault::Refuse(listener.node))
            && site.server.node_state(listener.node) != NodeState::Crashed
        {
            let peer = site.server.connect(listener);
            site.connections.insert(peer, Connection::new(listener.node));
            world.pump();
            return Poll::Ready(Ok((at, peer)));
        }
    }
    Poll::Ready(Err(error))
}

pub(super) struct SimSocket {
    world: SharedWorld,
    site: usize,
    peer: Peer,
    is_muted: bool,
}

impl SimSocket {
    fn connection<'a>(&self, sites: &'a mut [super::site::Site]) -> &'a mut Connection {
        sites[self.site].connections.get_mut(&self.peer).expect("kept until the socket is dropped")
    }
}

impl Socket for SimSocket {
    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut BytesMut,
    ) -> Poll<io::Result<usize>> {
        let world = &mut *lock(&self.world);
        let connection = self.connection(&mut world.sites);
        let pipe = &mut connection.to_client;
        if pipe.is_readable() {
            let was_full = pipe.room(&world.network) == 0;
            let count = pipe.read(&world.network, &mut world.rng, buffer);
            if was_full {
                world.pump();
            }
            return Poll::Ready(Ok(count));
        }
        match pipe.arrived_end() {
            Some(End::Closed) => Poll::Ready(Ok(0)),
            Some(End::Reset) => Poll::Ready(Err(ErrorKind::ConnectionReset.into())),
            None if self.is_muted => Poll::Pending,
            None => connection.wait(cx),
        }
    }

    fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let world = &mut *lock(&self.world);
        let connection = self.connection(&mut world.sites);
        let data = slices.iter().map(|slice| &**slice);
        if connection.to_client.arrived_end() == Some(End::Reset) {
            return Poll::Ready(Err(ErrorKind::BrokenPipe.into()));
        }
        if connection.to_broker.has_ended() {
            // The reset is on its way, and until it arrives writes seem to succeed.
            return Poll::Ready(Ok(data.map(<[u8]>::len).sum()));
        }
        match connection.to_broker.write(&world.network, &mut world.rng, world.now, data) {
            0 => connection.wait(cx),
            count => Poll::Ready(Ok(count)),
        }
    }

    fn try_mute(&mut self) -> bool {
        self.is_muted = true;
        true
    }

    fn unmute(&mut self) -> io::Result<()> {
        self.is_muted = false;
        Ok(())
    }
}

impl Drop for SimSocket {
    fn drop(&mut self) {
        let world = &mut *lock(&self.world);
        let arrival = world.now + *world.network.latency.end();
        let connection = self.connection(&mut world.sites);
        connection.is_client_gone = true;
        connection.waker = None;
        connection.to_client.discard_arrived();
        connection.to_broker.end(arrival, End::Closed);
    }
}

impl Connection {
    fn wait<T>(&mut self, cx: &Context<'_>) -> Poll<T> {
        self.waker.get_or_insert_with(|| cx.waker().clone()).clone_from(cx.waker());
        Poll::Pending
    }
}
