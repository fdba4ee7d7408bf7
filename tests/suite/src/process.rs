//! Servers and folders that never outlive the test process, however it ends.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};

use crate::unique;

/// A server that can be killed, frozen and started again. Dropping it kills it.
#[derive(Debug)]
pub struct Process {
    log: PathBuf,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    command: Command,
    running: Option<(Child, LastWill)>,
}

impl Process {
    /// Starts `command` in a process group of its own, with its output in the file `log`.
    pub fn start(mut command: Command, log: PathBuf) -> Self {
        command.process_group(0).stdin(Stdio::null());
        let process = Self { log, state: Mutex::new(State { command, running: None }) };
        process.restart();
        process
    }

    /// Kills the server if it runs, then starts it with an empty log.
    pub fn restart(&self) {
        self.kill();
        let State { command, running } = &mut *self.state();
        let log = File::create(&self.log).expect("a log file");
        let child = command.stdout(log.try_clone().expect("a log file")).stderr(log).spawn();
        let child =
            child.unwrap_or_else(|error| panic!("cannot run {:?}: {error}", command.get_program()));
        let will = LastWill::new(r#"kill -s KILL -- "-$1""#, child.id().to_string());
        *running = Some((child, will));
    }

    /// Ends the server as `kill -9` does, and waits until it is gone.
    pub fn kill(&self) {
        self.signal(Signal::KILL);
        if let Some((mut child, will)) = self.state().running.take() {
            drop(will);
            child.wait().expect("the server's exit status");
        }
    }

    /// Stops the server in its tracks. Its connections stay open.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        // Its threads run on until one of them has had a turn to take the signal.
        if let Some((child, _)) = &self.state().running {
            let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            waitid(WaitId::Pid(Pid::from_child(child)), options).expect("the server's state");
        }
    }

    /// Lets a frozen server go on.
    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    /// What the server has printed since it was last started.
    pub fn output(&self) -> String {
        String::from_utf8_lossy_owned(fs::read(&self.log).expect("a log file"))
    }

    /// Waits for `is_ready`. Panics with the server's output if it exits first.
    pub fn wait_until_ready(&self, mut is_ready: impl FnMut() -> bool) {
        wait_until(&format!("the server of {} is ready", self.log.display()), || {
            let status = self.state().running.as_mut().map(|(child, _)| child.try_wait());
            assert!(matches!(status, Some(Ok(None))), "the server exited:\n{}", self.output());
            is_ready()
        });
    }

    fn signal(&self, signal: Signal) {
        if let Some((child, _)) = &self.state().running {
            // This fails only if the server has exited by itself.
            let _ = kill_process_group(Pid::from_child(child), signal);
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A new, private folder. Dropping it removes it.
#[derive(Debug)]
pub struct TempDir {
    path: PathBuf,
    _will: LastWill,
}

impl TempDir {
    /// Makes a folder with `purpose` in its name.
    pub fn new(purpose: &str) -> Self {
        let path = env::temp_dir().join(unique(&format!("tickmq-{purpose}")));
        DirBuilder::new().mode(0o700).create(&path).expect("a temporary folder");
        // The pause lets servers that write here be killed first.
        Self { _will: LastWill::new(r#"sleep 1; rm -rf "$1""#, &path), path }
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Writes a file into the folder and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path.join(name);
        fs::write(&path, contents).expect("a writable temporary folder");
        path
    }
}

impl Drop for TempDir {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.path);
    }
}

/// Blocks until `condition` holds. Panics after two minutes, saying `what` it waited for.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_mins(2), "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

/// A shell command that runs if this process ends without dropping it: when it is killed, or when
/// the owner is a `static`. The shell learns of that end from the closing of its standard input.
#[derive(Debug)]
struct LastWill(Child);

impl LastWill {
    fn new(script: &str, argument: impl AsRef<OsStr>) -> Self {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("read -r line; {script}"), "sh"]).arg(argument);
        shell.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Self(shell.spawn().expect("a shell"))
    }
}

impl Drop for LastWill {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
