//! A TLS terminator, for servers that speak no TLS themselves.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, Weak};
use std::thread;

use rustls::ServerConfig;
use tickmq_core::Endpoint;
use tickmq_core::bytes::Buf;
use tickmq_core::link::Link;

use crate::certificates::Certificates;

/// Takes TLS on a loopback port of its own, and forwards the plaintext to another.
///
/// Both directions of a connection share a lock, so it suits small messages only.
#[derive(Debug)]
pub struct Terminator {
    port: u16,
    /// The accepting thread ends once this is gone.
    config: Option<Arc<ServerConfig>>,
}

impl Terminator {
    /// Starts one in front of the loopback port `target`, as the server of `certificates`.
    pub fn to(target: u16, certificates: &Certificates) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("a loopback port");
        let port = listener.local_addr().expect("a bound socket").port();
        let config = certificates.server_config();
        let watched = Arc::downgrade(&config);
        thread::spawn(move || accept(&listener, &watched, target));
        Self { port, config: Some(config) }
    }

    /// The address that clients dial.
    pub fn endpoint(&self) -> Endpoint {
        Endpoint::new("127.0.0.1", self.port)
    }
}

impl Drop for Terminator {
    fn drop(&mut self) {
        self.config = None;
        // Wakes the accepting thread.
        crate::is_listening(self.port);
    }
}

fn accept(listener: &TcpListener, config: &Weak<ServerConfig>, target: u16) {
    for client in listener.incoming().flatten() {
        let Some(config) = config.upgrade() else { return };
        let Ok(server) = TcpStream::connect((Ipv4Addr::LOCALHOST, target)) else { continue };
        let mut link = Link::default();
        link.accept_tls(Arc::new((*config).clone())).expect("a usable certificate");
        let session = Arc::new(Session { client, server, link: Mutex::new(link) });
        for is_inward in [true, false] {
            let session = session.clone();
            thread::spawn(move || {
                let _ = session.forward(is_inward);
                let to = if is_inward { &session.server } else { &session.client };
                let _ = to.shutdown(Shutdown::Both);
            });
        }
    }
}

struct Session {
    client: TcpStream,
    server: TcpStream,
    link: Mutex<Link>,
}

impl Session {
    fn forward(&self, is_inward: bool) -> io::Result<()> {
        let (mut from, mut buffer) =
            (if is_inward { &self.client } else { &self.server }, [0; 4096]);
        while let count @ 1.. = from.read(&mut buffer)? {
            let mut link = self.link.lock().unwrap();
            if is_inward {
                link.for_reading().extend_from_slice(&buffer[..count]);
                link.decode().map_err(io::Error::other)?;
                (&self.server).write_all(&link.received().split())?;
            } else {
                link.for_transmit().put_slice(&buffer[..count]);
            }
            io::copy(&mut link.encode().map_err(io::Error::other)?.reader(), &mut &self.client)?;
        }
        Ok(())
    }
}
