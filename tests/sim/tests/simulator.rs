//! The simulator itself: its clock, network, faults and verdicts, shown on an echo server.

use std::future::{pending, poll_fn};
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::TcpStream;
use std::task::{Context, Poll};
use std::time::Duration;

use tickmq_core::bytes::BytesMut;
use tickmq_core::driver::{Connect, Io, Socket, Task};
use tickmq_core::{Endpoint, Error, Operation};
use tickmq_sim::model::{Breach, Direction, Host, Listener, Model, Peer};
use tickmq_sim::{Broker, Embedded, Fault, Network, Outcome, Sim, simulate};

const SECOND: Duration = Duration::from_secs(1);

/// Sends every line back, and takes `bad` for a breach.
struct Echo;

impl Model for Echo {
    const NAME: &'static str = "echo";
    type Timer = ();

    fn listeners(&self) -> Vec<Listener> {
        vec![Listener { node: 0, port: 7 }]
    }

    fn url(&self, endpoints: &[Endpoint]) -> String {
        endpoints[0].to_string()
    }

    fn receive(
        &mut self,
        host: &mut Host<()>,
        peer: Peer,
        bytes: &mut BytesMut,
    ) -> Result<(), Breach> {
        let Some(end) = bytes.iter().position(|&byte| byte == b'\n') else { return Ok(()) };
        let line = bytes.split_to(end + 1);
        host.send(peer, &line);
        Breach::unless(line != "bad\n", "a bad line")
    }

    fn accept(&mut self, _: &mut Host<()>, _: Peer, _: Listener) {}
    fn closed(&mut self, _: &mut Host<()>, _: Peer) {}
    fn timer(&mut self, _: &mut Host<()>, (): ()) {}

    fn describe(_: Listener, _: Direction, bytes: BytesMut) -> Vec<String> {
        String::from_utf8_lossy(&bytes).lines().map(str::to_owned).collect()
    }
}

/// Connects to a bare socket.
struct Dial(Endpoint);

trait Line: Send {
    fn read(&mut self, cx: &mut Context<'_>, buffer: &mut BytesMut) -> Poll<io::Result<usize>>;
    fn write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>>;
}

impl<S: Socket> Line for S {
    fn read(&mut self, cx: &mut Context<'_>, buffer: &mut BytesMut) -> Poll<io::Result<usize>> {
        self.poll_read(cx, buffer)
    }

    fn write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write(cx, &[IoSlice::new(bytes)])
    }
}

impl Connect for Dial {
    type Client = Box<dyn Line>;

    fn launch<I: Io>(self, mut io: I, _: u64) -> Result<(Task, Operation<Self::Client>), Error> {
        let dialing = io.dial(&self.0);
        let connected = async move {
            let refused = |error| Error::from_cause(tickmq_core::ErrorKind::Connect, error);
            Ok(Box::new(dialing.await.map_err(refused)?) as Self::Client)
        };
        Ok((Box::pin(async {}), Operation::new(connected)))
    }
}

async fn open(sim: &Sim) -> Outcome<(Broker<Echo>, Box<dyn Line>)> {
    let broker = sim.start(Echo);
    let line = sim.connect(Dial(broker.endpoint(0))).await?;
    Ok((broker, line))
}

/// Returns how many reads the answer took.
async fn echo(line: &mut Box<dyn Line>, text: &str) -> io::Result<usize> {
    let mut rest = text.as_bytes();
    while !rest.is_empty() {
        rest = &rest[poll_fn(|cx| line.write(cx, rest)).await?..];
    }
    let (mut answer, mut reads) = (BytesMut::with_capacity(text.len()), 0);
    while answer.len() < text.len() {
        if poll_fn(|cx| line.read(cx, &mut answer)).await? == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        reads += 1;
    }
    assert_eq!(answer, text);
    Ok(reads)
}

#[test]
fn bytes_arrive_whole_and_in_order_on_every_network() {
    let text: String = (0..20_000).map(|number| format!("{number}\n")).collect();
    simulate(0..8, async |sim| Ok(_ = echo(&mut open(&sim).await?.1, &text).await?));
}

#[test]
fn reads_can_be_cut_to_single_bytes() {
    Sim::new(0).run(async |sim| {
        sim.set_network(Network { max_read_bytes: 1, ..Network::STEADY });
        assert_eq!(echo(&mut open(&sim).await?.1, "hello\n").await?, 6);
        assert_eq!(sim.elapsed(), Duration::from_micros(400));
        Ok(())
    });
}

#[test]
fn a_freeze_partition_or_stall_delays_the_answer_until_it_is_healed() {
    let stall = |direction| Fault::Stall(Peer(1), direction);
    let faults = [
        Fault::Freeze(0),
        Fault::Partition(0),
        stall(Direction::ToBroker),
        stall(Direction::ToClient),
    ];
    simulate(0..4, async |sim| {
        let (broker, mut line) = open(&sim).await?;
        let fault = faults[sim.seed() as usize % faults.len()];
        broker.inject(fault);
        let answer = sim.spawn(async move { echo(&mut line, "hello\n").await });
        sim.sleep(60 * SECOND).await;
        assert!(!answer.is_finished());
        broker.heal(fault);
        Ok(_ = answer.await?)
    });
}

#[test]
fn a_half_open_connection_is_silent_and_then_reset() {
    Sim::new(0).run(async |sim| {
        let (broker, mut line) = open(&sim).await?;
        broker.inject(Fault::HalfOpen(Peer(1)));
        assert!(sim.timeout(60 * SECOND, echo(&mut line, "anyone?\n")).await.is_none());
        broker.heal_all();
        assert_eq!(echo(&mut line, "now?\n").await.unwrap_err().kind(), ErrorKind::ConnectionReset);
        Ok(())
    });
}

#[test]
fn a_crashed_node_drops_and_refuses_connections_until_it_restarts() {
    simulate(0..8, async |sim| {
        let (broker, mut line) = open(&sim).await?;
        broker.inject(Fault::Crash(0));
        assert!(echo(&mut line, "hello\n").await.is_err());
        assert!(sim.connect(Dial(broker.endpoint(0))).await.is_err());
        broker.heal_all();
        Ok(_ = echo(&mut sim.connect(Dial(broker.endpoint(0))).await?, "again\n").await?)
    });
}

#[test]
fn a_breach_fails_the_run_with_its_seed_and_trace() {
    let run = Sim::new(42).try_run(async |sim| {
        sim.set_network(Network::STEADY);
        let (_, mut line) = open(&sim).await?;
        echo(&mut line, "good\n").await?;
        Ok(_ = echo(&mut line, "bad\n").await)
    });
    let printed = run.unwrap_err().to_string();
    for part in ["0.000300  #1 -> echo0  good", "#1 -> echo0  bad", "a bad line", "TICKMQ_SEED=42"]
    {
        assert!(printed.contains(part), "{part:?} is not in:\n{printed}");
    }
}

#[test]
fn a_deadlock_an_endless_wait_and_a_panicking_task_each_fail_the_run() {
    let deadlock = Sim::new(0).try_run(async |_| pending().await);
    assert!(deadlock.unwrap_err().reason.contains("can never happen"));
    let endless = Sim::new(0).try_run(async |sim| {
        sim.sleep(Duration::MAX).await;
        Ok(())
    });
    assert!(endless.unwrap_err().reason.contains("time limit"));
    let panicked = Sim::new(0).try_run(async |sim| sim.spawn(async { panic!("in a task") }).await);
    assert_eq!(panicked.unwrap_err().reason, "panicked: in a task");
}

#[test]
fn the_embedded_broker_freezes_crashes_and_restarts_on_its_port() -> Outcome {
    let broker = Embedded::start(Echo)?;
    let mut socket = TcpStream::connect(broker.url())?;
    let mut answer = [0; 3];
    broker.freeze(0);
    socket.write_all(b"hi\n")?;
    socket.set_read_timeout(Some(SECOND / 20))?;
    assert!(socket.read(&mut answer).is_err());
    broker.thaw(0);
    socket.set_read_timeout(None)?;
    socket.read_exact(&mut answer)?;
    assert_eq!(&answer, b"hi\n");

    broker.crash(0);
    assert_eq!(socket.read(&mut answer)?, 0);
    broker.restart(0)?;
    let mut socket = TcpStream::connect(broker.url())?;
    socket.write_all(b"bad\n")?;
    socket.read_to_end(&mut Vec::new())?;
    assert!(broker.take_breach().is_some());
    Ok(())
}
