//! Finding and running the examples and other programs.

use std::io::{Read, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::{env, mem};

use crate::wait_until;

/// A command for an example, which `cargo test` or `cargo build --examples` has built.
pub fn example(name: &str) -> Command {
    let test = env::current_exe().expect("the test program");
    // How deep a test program lies in the profile's folder is Cargo's own business.
    let mut places = test.ancestors().map(|folder| folder.join("examples").join(name));
    let path = places.find(|path| path.exists());
    Command::new(path.unwrap_or_else(|| panic!("{name} is missing: run `cargo build --examples`")))
}

/// A command for the Python in which `tests/run` installed `rstream` and `pika`.
pub fn python() -> Command {
    Command::new(cache().join("python/bin/python"))
}

/// Where `tests/run` installs things.
pub fn cache() -> PathBuf {
    let base = env::var_os("XDG_CACHE_HOME").filter(|base| !base.is_empty()).map(PathBuf::from);
    base.unwrap_or_else(|| env::home_dir().expect("a home folder").join(".cache")).join("tickmq")
}

/// Runs a command with its output captured.
pub trait Run {
    /// Starts the program.
    fn start(&mut self) -> Running;

    /// Runs the program to its end, with `input` on its standard input.
    fn run(&mut self, input: &[u8]) -> Finished {
        let mut running = self.start();
        let mut stdin = running.stdin();
        let input = input.to_vec();
        // The program may exit without reading all of it.
        thread::spawn(move || stdin.write_all(&input));
        running.finish()
    }
}

impl Run for Command {
    fn start(&mut self) -> Running {
        let child =
            self.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let name = format!("{:?}", self.get_program());
        let mut child = child.unwrap_or_else(|error| panic!("cannot run {name}: {error}"));
        let stdout = Capture::new(child.stdout.take().expect("a pipe"));
        let stderr = Capture::new(child.stderr.take().expect("a pipe"));
        Running { name, child, stdout, stderr }
    }
}

/// A program under way. Dropping it kills it.
#[derive(Debug)]
pub struct Running {
    name: String,
    child: Child,
    stdout: Capture,
    stderr: Capture,
}

impl Running {
    /// Its standard input, which ends when dropped.
    pub fn stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().expect("standard input is taken only once")
    }

    /// Whether it has yet to exit.
    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().expect("an exit status").is_none()
    }

    /// Blocks until its standard output so far satisfies `condition`.
    #[track_caller]
    pub fn wait_for_output(&mut self, condition: impl Fn(&[u8]) -> bool) {
        wait_until(&format!("{} prints what is expected", self.name), || {
            let is_final = self.stdout.is_complete() && self.stderr.is_complete();
            let is_met = condition(&self.stdout.bytes.lock().unwrap());
            assert!(is_met || !is_final, "{} exited early: {}", self.name, self.stderr.text());
            is_met
        });
    }

    /// Ends its standard input and waits for it to exit.
    #[track_caller]
    pub fn finish(mut self) -> Finished {
        drop(self.child.stdin.take());
        wait_until(&format!("{} exits", self.name), || {
            self.stdout.is_complete() && self.stderr.is_complete()
        });
        let status = self.child.wait().expect("an exit status");
        let stdout = mem::take(&mut *self.stdout.bytes.lock().unwrap());
        Finished { status, stdout, stderr: self.stderr.text() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// What a program left behind.
#[derive(Debug)]
pub struct Finished {
    /// How it exited.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: Vec<u8>,
    /// Its standard error.
    pub stderr: String,
}

impl Finished {
    /// Its standard output as text. Panics unless it succeeded.
    #[track_caller]
    pub fn success(&self) -> String {
        let stdout = String::from_utf8_lossy(&self.stdout);
        assert!(self.status.success(), "{}\n{stdout:.4000}\n{}", self.status, self.stderr);
        stdout.into_owned()
    }

    /// Its standard error. Panics unless it failed with one line there and no panic of its own.
    #[track_caller]
    pub fn failure(&self) -> &str {
        let is_orderly = matches!(self.status.code(), Some(1 | 2));
        assert!(is_orderly && self.stderr.lines().count() == 1, "{}\n{}", self.status, self.stderr);
        self.stderr.trim_end()
    }
}

/// Everything read from a pipe so far.
#[derive(Debug)]
struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
}

impl Capture {
    fn new(mut pipe: impl Read + Send + 'static) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let sink = Arc::clone(&bytes);
        let reader = thread::spawn(move || {
            let mut buffer = vec![0; 64 << 10];
            while let Ok(count @ 1..) = pipe.read(&mut buffer) {
                sink.lock().unwrap().extend_from_slice(&buffer[..count]);
            }
        });
        Self { bytes, reader }
    }

    fn is_complete(&self) -> bool {
        self.reader.is_finished()
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock().unwrap()).into_owned()
    }
}
