//! Real RabbitMQ nodes, on free loopback ports and in a temporary folder.
//!
//! `TICKMQ_RABBITMQ` picks the version among those that `tests/run` has installed. Without that
//! installation, the `rabbitmq-server` on `PATH` is used. The user is `guest`, as is its password.

mod host;
mod token;

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};
use std::{fs, thread};

use self::host::Host;
pub use self::token::token;
use crate::certificates::Certificates;
use crate::programs::Run;
use crate::{Process, free_port};

/// A running node. Dropping it stops it, and so does the end of this process.
///
/// Its methods block. Under an async runtime, call the slow ones through
/// [`Runtime::unblock`](crate::Runtime::unblock).
#[derive(Debug)]
pub struct Node {
    /// The ports on which it listens, the same after a restart.
    pub ports: Ports,
    name: String,
    process: Process,
    host: Arc<Host>,
}

/// The loopback ports of a [`Node`]. Those with TLS accept a client certificate, and EXTERNAL.
#[derive(Debug, Clone, Copy)]
pub struct Ports {
    /// The stream protocol.
    pub stream: u16,
    /// The stream protocol over TLS.
    pub stream_tls: u16,
    /// AMQP 0-9-1.
    pub amqp: u16,
    /// AMQP 0-9-1 over TLS.
    pub amqp_tls: u16,
}

/// A resource that a node can be made to think it has run out of.
#[derive(Debug, Clone, Copy)]
pub enum Alarm {
    /// Blocks publishers of both protocols.
    Disk,
    /// Blocks AMQP 0-9-1 publishers only.
    Memory,
}

impl Node {
    /// The node that all tests of this process share. They must not disturb it.
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<Node> = LazyLock::new(Node::start);
        &SHARED
    }

    /// Starts a node and waits until it serves.
    pub fn start() -> Self {
        Self::start_with("")
    }

    /// As [`start`](Self::start), with more lines for its `rabbitmq.conf`.
    pub fn start_with(settings: &str) -> Self {
        let node = Self::launch(&Host::start(), "rabbit", settings);
        node.wait_until_ready();
        node
    }

    /// Starts three nodes as one cluster.
    ///
    /// Stream replicas listen on every interface and no setting changes that, so run this under
    /// `tests/isolated`, as `tests/run` does.
    pub fn start_cluster() -> [Self; 3] {
        let host = Host::start();
        let joining = "cluster_formation.peer_discovery_backend = classic_config\n\
            cluster_formation.classic_config.nodes.1 = a@localhost\n\
            cluster_formation.classic_config.nodes.2 = b@localhost\n\
            cluster_formation.classic_config.nodes.3 = c@localhost\n";
        let nodes = ["a", "b", "c"].map(|name| Self::launch(&host, name, joining));
        nodes.iter().for_each(Self::wait_until_ready);
        nodes[0].ctl(&["await_online_nodes", "3"]);
        nodes
    }

    /// The URL of its stream listener.
    pub fn stream_url(&self) -> String {
        format!("rabbitmq-stream://guest:guest@127.0.0.1:{}", self.ports.stream)
    }

    /// The URL of its AMQP 0-9-1 listener.
    pub fn amqp_url(&self) -> String {
        format!("amqp://guest:guest@127.0.0.1:{}", self.ports.amqp)
    }

    /// The certificates of its TLS listeners, and one with which a client is `guest`.
    pub fn certificates(&self) -> &Certificates {
        &self.host.certificates
    }

    /// Its version, such as `4.2.5`.
    pub fn version(&self) -> String {
        let output = self.process.output();
        let words = output.split_once("Starting RabbitMQ ").map(|(_, rest)| rest.split(' '));
        words.and_then(|mut words| words.next()).expect("a version in the log").to_owned()
    }

    /// Ends it as `kill -9` does, though not before [`settle`](Self::settle).
    pub fn kill(&self) {
        self.settle();
        self.process.kill();
    }

    /// Waits until its streams would survive a kill.
    ///
    /// A node starts its stream coordinator with its first stream, and records that on disk a few
    /// seconds later. Killed in between, it comes back without one and never starts that stream.
    pub fn settle(&self) {
        const COORDINATOR: &[u8] = b"rabbit_stream_coordinator";
        let data = self.host.folder.path().join("data").join(&self.name);
        let has_streams = || fs::read_dir(data.join("stream")).is_ok_and(|all| all.count() > 0);
        let is_recorded = || {
            let names = fs::read(data.join("coordination").join(&self.name).join("names.dets"));
            names.is_ok_and(|names| names.windows(COORDINATOR.len()).any(|it| it == COORDINATOR))
        };
        // A frozen node never gets there.
        let deadline = Instant::now() + Duration::from_secs(10);
        while has_streams() && !is_recorded() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(50));
        }
    }

    /// Kills it if it runs, starts it on the same data, and waits until it serves.
    pub fn restart(&self) {
        self.settle();
        self.process.restart();
        self.wait_until_ready();
    }

    /// Stops it with SIGSTOP. Its connections stay open.
    pub fn freeze(&self) {
        self.process.freeze();
    }

    /// Lets it go on after [`freeze`](Self::freeze).
    pub fn thaw(&self) {
        self.process.thaw();
    }

    /// Raises an alarm.
    pub fn raise(&self, alarm: Alarm) {
        match alarm {
            Alarm::Disk => self.ctl(&["set_disk_free_limit", "1000000GB"]),
            Alarm::Memory => self.ctl(&["set_vm_memory_high_watermark", "0"]),
        };
    }

    /// Clears an alarm.
    pub fn clear(&self, alarm: Alarm) {
        match alarm {
            Alarm::Disk => self.ctl(&["set_disk_free_limit", "50MB"]),
            Alarm::Memory => self.ctl(&["set_vm_memory_high_watermark", "0.6"]),
        };
    }

    /// Runs `rabbitmqctl` on it, which takes about a second, and returns what that prints.
    pub fn ctl(&self, arguments: &[&str]) -> String {
        let mut command = self.host.command("rabbitmqctl");
        let port = free_port().to_string();
        command.env("RABBITMQ_CTL_DIST_PORT_MIN", &port).env("RABBITMQ_CTL_DIST_PORT_MAX", &port);
        command.args(["--silent", "--node", &self.name]).args(arguments).run(b"").success()
    }

    /// Its log since it was last started.
    pub fn log(&self) -> String {
        self.process.output()
    }

    fn launch(host: &Arc<Host>, short_name: &str, settings: &str) -> Self {
        let [stream, stream_tls, amqp, amqp_tls, distribution] = [(); 5].map(|()| free_port());
        let ports = Ports { stream, stream_tls, amqp, amqp_tls };
        let name = format!("{short_name}@localhost");
        let configuration = configuration(ports, &host.certificates) + settings + "\n";
        let configuration = host.folder.write(&format!("{short_name}.conf"), configuration);
        let mut command = host.command("rabbitmq-server");
        command
            .env("RABBITMQ_NODENAME", &name)
            .env("RABBITMQ_DIST_PORT", distribution.to_string())
            .env("RABBITMQ_CONFIG_FILE", configuration)
            // Makes the start script become the node, where it would otherwise be its parent.
            .env("RUNNING_UNDER_SYSTEMD", "true");
        let process = Process::start(command, host.folder.path().join(format!("{short_name}.log")));
        Self { ports, name, process, host: Arc::clone(host) }
    }

    fn wait_until_ready(&self) {
        self.process.wait_until_ready(|| self.log().contains("Server startup complete"));
    }
}

fn configuration(ports: Ports, certificates: &Certificates) -> String {
    let Ports { stream, stream_tls, amqp, amqp_tls } = ports;
    let Certificates { ca, server, .. } = certificates;
    let [ca, certificate, key] = [ca, &server.certificate, &server.key].map(|path| path.display());
    format!(
        "listeners.tcp.1 = 127.0.0.1:{amqp}
listeners.ssl.1 = 127.0.0.1:{amqp_tls}
stream.listeners.tcp.1 = 127.0.0.1:{stream}
stream.listeners.ssl.1 = 127.0.0.1:{stream_tls}
stream.advertised_host = 127.0.0.1
stream.advertised_tls_host = 127.0.0.1
stream.advertised_port = {stream}
stream.advertised_tls_port = {stream_tls}
ssl_options.cacertfile = {ca}
ssl_options.certfile = {certificate}
ssl_options.keyfile = {key}
ssl_options.verify = verify_peer
ssl_options.fail_if_no_peer_cert = false
ssl_cert_login_from = common_name
auth_mechanisms.1 = PLAIN
auth_mechanisms.2 = EXTERNAL
auth_backends.1 = internal
auth_backends.2 = rabbit_auth_backend_oauth2
log.console = true
log.file = false
"
    )
}
