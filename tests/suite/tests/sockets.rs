//! What the driver asks of each adapter's socket while it is muted, and afterwards.

#![cfg(target_os = "linux")]

use std::future::poll_fn;
use std::io::{self, IoSlice, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use futures_lite::future::poll_once;
use tickmq_core::bytes::BytesMut;
use tickmq_core::driver::{Connect, Io, Socket, Task};
use tickmq_core::{Endpoint, Operation};
use tickmq_suite::{Outcome, Runtime, run_scenario};

/// Takes the place of a client, and runs [`exercise`] as its driver.
struct Probe(Runtime);

impl Connect for Probe {
    type Client = io::Result<()>;

    fn launch<I: Io>(self, io: I, _: u64) -> tickmq_core::Result<(Task, Operation<Self::Client>)> {
        let (sender, receiver) = smol::channel::bounded(1);
        let driver = async move { _ = sender.try_send(exercise(self.0, io).await) };
        let result = async move { Ok(receiver.recv().await.expect("no assertion has failed")) };
        Ok((Box::pin(driver), Operation::new(result)))
    }
}

async fn read(socket: &mut impl Socket) -> io::Result<BytesMut> {
    let mut buffer = BytesMut::with_capacity(1024);
    poll_fn(|cx| socket.poll_read(cx, &mut buffer)).await.map(|_| buffer)
}

/// Reads as the driver does while the socket is muted, and leaves it with nothing to give.
async fn read_by_the_clock(rt: Runtime, socket: &mut impl Socket) -> io::Result<BytesMut> {
    loop {
        if let Some(bytes) = poll_once(read(socket)).await {
            _ = poll_once(read(socket)).await;
            return bytes;
        }
        rt.sleep(Duration::from_millis(1)).await;
    }
}

/// Writes until the socket would block, and says how much that took.
async fn fill(socket: &mut impl Socket) -> io::Result<u64> {
    let mut total = 0;
    while let Some(written) = poll_once(write(socket)).await {
        total += written? as u64;
    }
    Ok(total)
}

async fn write(socket: &mut impl Socket) -> io::Result<usize> {
    poll_fn(|cx| socket.poll_write(cx, &[IoSlice::new(&[7; 1 << 20])])).await
}

/// Has the broker act once the socket is, most likely, being waited for.
fn later(rt: Runtime, broker: &TcpStream, act: impl FnOnce(TcpStream) + Send + 'static) {
    let broker = broker.try_clone().unwrap();
    drop(rt.unblock(move || {
        std::thread::sleep(Duration::from_millis(20));
        act(broker);
    }));
}

async fn exercise(rt: Runtime, mut io: impl Io) -> io::Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let socket = &mut io.dial(&Endpoint::new("127.0.0.1", listener.local_addr()?.port())).await?;
    let (mut broker, _) = listener.accept()?;
    assert!(poll_once(read(socket)).await.is_none());

    assert!(socket.try_mute());
    broker.write_all(b"found by the clock")?;
    assert_eq!(read_by_the_clock(rt, socket).await?, "found by the clock");

    let written = fill(socket).await?;
    later(rt, &broker, move |it| _ = io::copy(&mut it.take(written), &mut io::sink()));
    assert!(write(socket).await? > 0);

    broker.write_all(b"came while muted")?;
    socket.unmute()?;
    assert_eq!(read(socket).await?, "came while muted");
    later(rt, &broker, |mut it| it.write_all(b"!").unwrap());
    assert_eq!(read(socket).await?, "!");

    assert!(socket.try_mute());
    broker.shutdown(std::net::Shutdown::Write)?;
    assert_eq!(read_by_the_clock(rt, socket).await?, "");
    Ok(())
}

#[test]
fn a_muted_socket_is_read_by_the_clock_still_writes_and_loses_no_wake_up() {
    for runtime in Runtime::ALL {
        run_scenario(runtime, (), async |rt: Runtime, ()| -> Outcome {
            Ok(rt.connect(Probe(rt)).await??)
        });
    }
}
