//! Loopback ports for servers that must be told their port.

use std::io;
use std::net::{Ipv4Addr, TcpStream};
use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::net::TcpSocket;

/// Below the ports of outgoing connections, one of which could otherwise take a server's port
/// while it is down.
const PORTS: Range<u16> = 10_000..32_000;

/// A port on which nothing listens, and which this process has not been given before.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicUsize> = LazyLock::new(|| fastrand::usize(..PORTS.len()).into());
    PORTS
        .map(|_| PORTS.start + (NEXT.fetch_add(1, Ordering::Relaxed) % PORTS.len()) as u16)
        .find(|&port| try_bind(port).is_ok())
        .expect("a free loopback port")
}

/// Does not listen: a child that another thread forks meanwhile holds the socket until it runs its
/// program, and a listening one would keep the server from the port.
fn try_bind(port: u16) -> io::Result<()> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv4Addr::LOCALHOST, port).into())
}

/// Whether this loopback port accepts connections.
pub fn is_listening(port: u16) -> bool {
    TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok()
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::{env, thread};

    use super::*;

    #[test]
    fn a_port_is_free_while_other_threads_start_programs() {
        let starter = thread::spawn(|| {
            for _ in 0..100 {
                // With a `PATH` of its own, as the servers have, a program is started by a fork.
                Command::new("true").env("PATH", env::var_os("PATH").unwrap()).status().unwrap();
            }
        });
        while !starter.is_finished() {
            let port = free_port();
            assert!(!is_listening(port), "{port} is taken");
        }
        starter.join().unwrap();
    }
}
