//! Real `disque-server` processes, from `PATH`.

use std::net::{Ipv4Addr, TcpListener};
use std::process::Command;

use tickmq_blocking::{Wait, connect};
use tickmq_core::Endpoint;
use tickmq_core::disque::{Client, Config};

use crate::{Process, TempDir, free_port, is_listening, wait_until};

/// A node's cluster bus listens this far above its client port.
const BUS_OFFSET: u16 = 10_000;

/// Whether `disque-server` is on `PATH`.
pub fn is_installed() -> bool {
    Command::new("disque-server").arg("--version").output().is_ok()
}

/// One node. Dropping it kills it.
#[derive(Debug)]
pub struct Node {
    /// For killing, freezing and thawing it.
    pub process: Process,
    /// Where clients reach it.
    pub endpoint: Endpoint,
    _folder: TempDir,
}

impl Node {
    /// Starts a node with these further lines in its configuration.
    pub fn start(settings: &str) -> Self {
        let (folder, port) = (TempDir::new("disque"), free_ports());
        let settings =
            format!("bind 127.0.0.1\nport {port}\ndir {:?}\n{settings}\n", folder.path());
        let mut command = Command::new("disque-server");
        command.arg(folder.write("disque.conf", settings));
        let process = Process::start(command, folder.path().join("log"));
        process.wait_until_ready(|| is_listening(port));
        Self { process, endpoint: Endpoint::new("127.0.0.1", port), _folder: folder }
    }

    /// Starts nodes that know each other.
    ///
    /// They keep the default node timeout. With a short one, a busy machine makes them suspect
    /// each other and refuse jobs.
    pub fn start_cluster(size: usize) -> Vec<Self> {
        let nodes: Vec<_> = (0..size).map(|_| Self::start("")).collect();
        let clients: Vec<_> = nodes.iter().map(Self::client).collect();
        for (at, client) in clients.iter().enumerate() {
            for other in &nodes[..at] {
                let meet = ["MEET", other.endpoint.host(), &other.endpoint.port().to_string()];
                client.command("CLUSTER", meet).wait().expect("CLUSTER MEET");
            }
        }
        // Only a job with a copy on each shows that the nodes count on one another.
        for client in &clients {
            wait_until("the cluster has formed", || {
                let added = client.add_job("probe", "").replicate(size as u16).wait();
                added.is_ok_and(|id| client.fast_ack([id]).wait().is_ok())
            });
        }
        nodes
    }

    /// Starts the node again, with its folder as it left it.
    pub fn restart(&self) {
        self.process.restart();
        self.process.wait_until_ready(|| is_listening(self.endpoint.port()));
    }

    fn client(&self) -> Client {
        connect(Config::new(self.endpoint.clone()).discovery(false)).wait().expect("a connection")
    }
}

/// A free client port whose bus port is free too, and no higher than [`free_port`] goes.
fn free_ports() -> u16 {
    loop {
        let drawn = free_port();
        let port = if drawn > 2 * BUS_OFFSET { drawn - BUS_OFFSET } else { drawn };
        if [port, port + BUS_OFFSET]
            .iter()
            .all(|&it| TcpListener::bind((Ipv4Addr::LOCALHOST, it)).is_ok())
        {
            return port;
        }
    }
}
