//! Real `nsqd` and `nsqlookupd`, taken from `PATH`, and an auth service for them.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::OnceLock;
use std::thread;

use serde_json::{Value, json};
use tickmq_core::Endpoint;

use crate::certificates::Certificates;
use crate::{Process, TempDir, free_port, is_listening};

const HOST: &str = "127.0.0.1";

/// Whether both servers are on `PATH`.
pub fn is_installed() -> bool {
    ["nsqd", "nsqlookupd"].iter().all(|name| Command::new(name).arg("--version").output().is_ok())
}

/// A running nsqd or nsqlookupd.
#[derive(Debug)]
pub struct Daemon {
    /// Kills, freezes and thaws it.
    pub process: Process,
    /// Its TCP port.
    pub tcp: Endpoint,
    /// Its HTTP port.
    pub http: Endpoint,
    _folder: TempDir,
}

impl Daemon {
    /// Starts an nsqlookupd.
    pub fn lookupd() -> Self {
        Self::start(Command::new("nsqlookupd"), TempDir::new("nsqlookupd"))
    }

    /// Starts an nsqd with these flags, which offers TLS with `certificates`.
    pub fn nsqd(certificates: &Certificates, flags: &[String]) -> Self {
        let (mut command, folder) = (Command::new("nsqd"), TempDir::new("nsqd"));
        command.arg("--data-path").arg(folder.path()).args(flags);
        command.arg("--tls-cert").arg(&certificates.server.certificate);
        command.arg("--tls-key").arg(&certificates.server.key);
        command.arg("--tls-root-ca-file").arg(&certificates.ca);
        command.arg(format!("--https-address={HOST}:0"));
        Self::start(command, folder)
    }

    /// Kills it if it runs, and starts it again with its data.
    pub fn restart(&self) {
        self.process.restart();
        self.wait_until_ready();
    }

    /// Makes one call of its HTTP API, such as `POST /topic/delete?topic=a`, and gives the body.
    pub fn call(&self, request: &str) -> String {
        let mut socket = TcpStream::connect((HOST, self.http.port())).expect("an HTTP port");
        write!(socket, "{request} HTTP/1.0\r\nContent-Length: 0\r\n\r\n").expect("a request");
        let mut answer = String::new();
        socket.read_to_string(&mut answer).expect("an answer");
        answer.split_once("\r\n\r\n").expect("an HTTP answer").1.to_owned()
    }

    /// An nsqd's statistics of `topic`, or null if it has none.
    pub fn topic(&self, topic: &str) -> Value {
        let all = self.call(&format!("GET /stats?format=json&include_mem=false&topic={topic}"));
        serde_json::from_str::<Value>(&all).expect("JSON")["topics"][0].clone()
    }

    fn start(mut command: Command, folder: TempDir) -> Self {
        let [tcp, http] = [(); 2].map(|()| Endpoint::new(HOST, free_port()));
        command.args([format!("--tcp-address={tcp}"), format!("--http-address={http}")]);
        command.args(["--broadcast-address", HOST, "--log-level", "warn"]);
        let process = Process::start(command, folder.path().join("log"));
        let daemon = Self { process, tcp, http, _folder: folder };
        daemon.wait_until_ready();
        daemon
    }

    // The ports open before the data is loaded, and HTTP is served after.
    fn wait_until_ready(&self) {
        self.process
            .wait_until_ready(|| is_listening(self.http.port()) && self.call("GET /ping") == "OK");
    }
}

/// The one secret that [`auth_service`] accepts.
pub const SECRET: &str = "open-sesame";
/// The start of the names of the topics that [`SECRET`] grants.
pub const GRANTED: &str = "granted";

/// The address of this process's auth service, for `--auth-http-address`.
pub fn auth_service() -> &'static Endpoint {
    static SERVICE: OnceLock<Endpoint> = OnceLock::new();
    SERVICE.get_or_init(|| {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("a loopback port");
        let endpoint = Endpoint::new(HOST, listener.local_addr().expect("an address").port());
        thread::spawn(move || listener.incoming().flatten().for_each(answer_auth));
        endpoint
    })
}

fn answer_auth(mut socket: TcpStream) {
    let lines = BufReader::new(&socket).lines().map_while(Result::ok);
    let head: String = lines.take_while(|line| !line.is_empty()).collect();
    let is_known = head.split(['?', '&', ' ']).any(|part| part == format!("secret={SECRET}"));
    let grant = json!({
        "permissions": ["publish", "subscribe"],
        "topic": format!("^{GRANTED}"),
        "channels": [".*"],
    });
    let body = json!({ "ttl": 3600, "identity": "tests", "authorizations": [grant] });
    let status = if is_known { "200 OK" } else { "403 Forbidden" };
    // An nsqd that was killed meanwhile needs no answer.
    let _ = write!(socket, "HTTP/1.0 {status}\r\n\r\n{body}");
}
