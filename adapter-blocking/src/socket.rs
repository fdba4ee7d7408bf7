//! A TCP connection on mio.

use std::future::poll_fn;
use std::io::{self, IoSlice, Read, Write};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll};
use std::thread;

use mio::event::Event;
use mio::net::TcpStream;
use mio::{Interest, Token};
use tickmq_core::Endpoint;
use tickmq_core::bytes::BytesMut;
use tickmq_core::driver::{Socket, ZeroedReads};

use crate::reactor::{BOTH_WAYS, Sources};

pub(crate) struct MioSocket {
    stream: TcpStream,
    token: Token,
    readiness: Arc<Readiness>,
    sources: Arc<Sources>,
    reads: ZeroedReads,
    is_muted: bool,
}

/// What mio last said of a socket. Its events are edges, so they must be remembered.
#[derive(Default)]
pub(crate) struct Readiness {
    readable: AtomicBool,
    writable: AtomicBool,
    /// The stream has ended or failed, and no further event will say so.
    has_ended: AtomicBool,
}

impl Readiness {
    pub(crate) fn note(&self, event: &Event) {
        let failed = event.is_error();
        let has_ended = failed || event.is_read_closed();
        self.has_ended.fetch_or(has_ended, Relaxed);
        self.readable.fetch_or(has_ended || event.is_readable(), Relaxed);
        self.writable.fetch_or(failed || event.is_writable() || event.is_write_closed(), Relaxed);
    }
}

impl MioSocket {
    pub(crate) async fn connect(sources: Arc<Sources>, endpoint: Endpoint) -> io::Result<Self> {
        let mut result = Err(io::Error::other("the host has no address"));
        for address in resolve(endpoint).await? {
            result = Self::connect_to(sources.clone(), address).await;
            if result.is_ok() {
                break;
            }
        }
        result
    }

    async fn connect_to(sources: Arc<Sources>, address: SocketAddr) -> io::Result<Self> {
        let mut stream = TcpStream::connect(address)?;
        let (token, readiness) = sources.register(&mut stream)?;
        let socket = Self {
            stream,
            token,
            readiness,
            sources,
            reads: ZeroedReads::default(),
            is_muted: false,
        };
        poll_fn(|_| {
            when_ready(&socket.readiness.writable, || {
                socket.stream.take_error()?.map_or(Ok(()), Err)?;
                socket.stream.peer_addr().map_err(|error| match error.kind() {
                    io::ErrorKind::NotConnected => io::ErrorKind::WouldBlock.into(),
                    _ => error,
                })
            })
        })
        .await?;
        socket.stream.set_nodelay(true)?;
        Ok(socket)
    }

    fn listen_for(&mut self, interest: Interest) -> io::Result<()> {
        self.sources.registry.reregister(&mut self.stream, self.token, interest)
    }
}

impl Socket for MioSocket {
    fn poll_read(&mut self, _: &mut Context<'_>, buffer: &mut BytesMut) -> Poll<io::Result<usize>> {
        if self.is_muted {
            return self.reads.try_read(buffer, |space| self.stream.read(space));
        }
        let Readiness { readable, has_ended, .. } = &*self.readiness;
        if !readable.load(Relaxed) {
            return Poll::Pending;
        }
        let read = |space: &mut [u8]| when_ready(readable, || self.stream.read(space));
        let result = self.reads.read_into(buffer, read);
        // epoll and kqueue report every later arrival. mio's other back ends need a `WouldBlock`.
        let reports_arrivals = cfg!(any(target_os = "linux", target_os = "macos"));
        if reports_arrivals && self.reads.take_drained() && !has_ended.load(Relaxed) {
            readable.store(false, Relaxed);
        }
        result
    }

    fn poll_write(
        &mut self,
        _: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        when_ready(&self.readiness.writable, || self.stream.write_vectored(slices))
    }

    fn try_mute(&mut self) -> bool {
        // The timers of Windows are too coarse.
        self.is_muted = cfg!(unix) && self.listen_for(Interest::WRITABLE).is_ok();
        self.is_muted
    }

    fn unmute(&mut self) -> io::Result<()> {
        self.is_muted = false;
        self.readiness.readable.store(true, Relaxed);
        self.listen_for(BOTH_WAYS)
    }
}

impl Drop for MioSocket {
    fn drop(&mut self) {
        self.sources.forget(self.token);
    }
}

fn when_ready<T>(
    ready: &AtomicBool,
    mut call: impl FnMut() -> io::Result<T>,
) -> Poll<io::Result<T>> {
    while ready.load(Relaxed) {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => ready.store(false, Relaxed),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return Poll::Ready(result),
        }
    }
    Poll::Pending
}

/// Looks a name up on a short-lived thread, since the system's resolver blocks.
async fn resolve(endpoint: Endpoint) -> io::Result<Vec<SocketAddr>> {
    if let Ok(address) = endpoint.host().parse::<IpAddr>() {
        return Ok(vec![(address, endpoint.port()).into()]);
    }
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().name("tickmq-resolve".to_owned()).spawn(move || {
        let addresses = (endpoint.host(), endpoint.port()).to_socket_addrs();
        if sender.send(addresses.map(Iterator::collect)).is_ok() {
            waker.wake();
        }
    })?;
    poll_fn(move |_| receiver.try_recv().map_or(Poll::Pending, Poll::Ready)).await
}
