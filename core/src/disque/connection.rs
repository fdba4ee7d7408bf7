//! One connection to one node: handshake, heartbeats, and pairing replies with commands.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::{Buf, BytesMut};

use super::Config;
use super::wire::{
    BadJob, Command, ErrorCode, Frame, Framer, Hello, Job, JobId, JobsReader, JobsStep, Scanner,
    ServerError, Stop,
};
use crate::buffer::{Malformed, WriteQueue};
use crate::heartbeat::Heartbeat;
use crate::time::{Time, earliest};
use crate::{Endpoint, Error, ErrorKind, Result};

/// A sans-IO connection for pipelined commands, each with a tag of the caller's.
///
/// It knows nothing of other nodes, and repairs nothing: after any error, drop it. A command that
/// blocks holds up all behind it.
///
/// ```
/// use tickmq_core::disque::{Answer, Config, Connection, ConnectionEvent, wire::Command};
/// use tickmq_core::{Endpoint, buffer::WriteQueue, bytes::BytesMut, time::Time};
///
/// let (node, now) = (Endpoint::new("localhost", 7711), Time::ZERO);
/// let mut connection = Connection::new(&Config::new(node.clone()), &node, now);
/// connection.send(now, &Command::QueueLen("mail".into()), "length");
///
/// let mut out = WriteQueue::default();
/// connection.transmit(now, &mut out); // HELLO
/// let mut read = BytesMut::from(&*format!("*2\r\n:1\r\n+{}\r\n", "a".repeat(40)));
/// assert!(matches!(connection.receive(now, &mut read)?, Some(ConnectionEvent::Opened(_))));
///
/// connection.transmit(now, &mut out); // QLEN
/// match connection.receive(now, &mut BytesMut::from(":3\r\n"))? {
///     Some(ConnectionEvent::Answer("length", Answer::Reply(frame))) => assert_eq!(frame.parse::<u64>()?, 3),
///     other => panic!("{other:?}"),
/// }
/// # Ok::<(), tickmq_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Connection<T> {
    phase: Phase,
    handshake: WriteQueue,
    /// Held back until the handshake is over.
    commands: WriteQueue,
    pending: VecDeque<Pending<T>>,
    framer: Framer,
    jobs: JobsReader,
    heartbeat: Heartbeat,
    /// How many of `pending` may block, and so excuse silence.
    blocking: usize,
    /// When the unanswered HELLO went out.
    probed_at: Option<Time>,
    /// Since when a reply has been owed with no sign of it, unless reads are paused.
    waiting_since: Option<Time>,
    patience: Duration,
    max_frame_bytes: usize,
}

#[derive(Debug, Clone, Copy)]
enum Phase {
    Opening { deadline: Time },
    Open,
}

#[derive(Debug)]
enum Pending<T> {
    Auth,
    SetName,
    Hello,
    Caller { tag: T, expect: Expect, block: Duration },
}

/// The replies that some encoded commands will get.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Expect {
    /// One reply of any kind.
    Reply,
    /// The reply to one GETJOB, handed over job by job.
    Jobs,
    /// The replies to this many ADDJOBs, at least one, whose ids are of no interest.
    Added(usize),
}

/// What [`Connection::receive`] found.
#[derive(Debug)]
pub enum ConnectionEvent<T> {
    /// The handshake is over.
    Opened(Greeting),
    /// A heartbeat was answered.
    Heartbeat(Greeting),
    /// Some or all of what was expected under this tag.
    Answer(T, Answer),
}

/// A node's answer to HELLO.
#[derive(Debug)]
pub struct Greeting {
    /// Its view of the cluster.
    pub hello: Hello,
    /// How long the answer took.
    pub latency: Duration,
}

/// A node's answer to the caller's command.
#[derive(Debug)]
pub enum Answer {
    /// The whole reply.
    Reply(Frame),
    /// One command was refused.
    Refused(ServerError),
    /// This many ADDJOBs of a producer succeeded. No command of `send` gets it.
    Added(usize),
    /// One job of a fetch.
    Job(Job),
    /// One job of a fetch, above `max_frame_bytes`.
    BadJob(BadJob),
    /// The end of a fetch.
    EndOfJobs,
}

impl<T: Copy> Connection<T> {
    /// A connection to `endpoint` whose connect timeout starts now.
    pub fn new(config: &Config, endpoint: &Endpoint, now: Time) -> Self {
        let auth = config.password_of(endpoint).map(|password| Command::Auth(password.clone()));
        let set_name = config.connection_name.clone().map(|name| Command::SetName(name.into()));
        let steps = [
            (auth, Pending::Auth),
            (set_name, Pending::SetName),
            (Some(Command::Hello), Pending::Hello),
        ];
        let (mut handshake, mut pending) = (WriteQueue::default(), VecDeque::new());
        for (command, step) in steps {
            if let Some(command) = command {
                command.encode(&mut handshake);
                pending.push_back(step);
            }
        }
        Self {
            phase: Phase::Opening { deadline: now + config.connect_timeout },
            handshake,
            commands: WriteQueue::default(),
            pending,
            framer: Framer::new(config.max_frame_bytes).max_nesting(config.max_nesting),
            jobs: JobsReader::new(config.max_frame_bytes),
            heartbeat: Heartbeat::new(config.heartbeat, now),
            blocking: 0,
            probed_at: None,
            waiting_since: Some(now),
            patience: config.request_timeout.max(config.heartbeat.saturating_mul(2)),
            max_frame_bytes: config.max_frame_bytes,
        }
    }

    /// Whether the handshake is over.
    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open)
    }

    /// Queues `command`. A GETJOB is answered job by job, any other with one [`Answer`].
    pub fn send(&mut self, now: Time, command: &Command, tag: T) {
        let is_fetch = matches!(command, Command::GetJob { .. });
        let expect = if is_fetch { Expect::Jobs } else { Expect::Reply };
        command.encode(self.send_encoded(now, expect, command.longest_block(), tag));
    }

    /// Gives the queue to append commands to, each of which may take the node up to `block`.
    pub(super) fn send_encoded(
        &mut self,
        now: Time,
        expect: Expect,
        block: Duration,
        tag: T,
    ) -> &mut WriteQueue {
        if !block.is_zero() {
            self.blocking += 1;
            self.heartbeat.set_listening(now, false);
        }
        self.expect(now, Pending::Caller { tag, expect, block });
        &mut self.commands
    }

    /// The size of the commands that [`Connection::transmit`] has yet to give.
    pub fn unsent_bytes(&self) -> usize {
        self.commands.len()
    }

    /// Whether [`Connection::transmit`] has anything to give.
    pub fn wants_transmit(&self) -> bool {
        !self.handshake.is_empty() || (self.is_open() && !self.commands.is_empty())
    }

    /// Appends what may be sent now.
    pub fn transmit(&mut self, now: Time, out: &mut WriteQueue) {
        if !self.handshake.is_empty() {
            out.append(&mut std::mem::take(&mut self.handshake));
            self.probed_at = Some(now);
        }
        if self.is_open() {
            out.append(&mut self.commands);
        }
    }

    /// Takes the next thing off `bytes`. Call it until it gives `None`.
    #[inline]
    pub fn receive(
        &mut self,
        now: Time,
        bytes: &mut BytesMut,
    ) -> Result<Option<ConnectionEvent<T>>> {
        if !bytes.is_empty() {
            self.heartbeat.note_read(now);
            self.waiting_since = self.waiting_since.map(|_| now);
        }
        let Some(&Pending::Caller { tag, expect, .. }) = self.pending.front() else {
            return self.receive_own(now, bytes);
        };
        let is_error = bytes.starts_with(b"-") && !self.jobs.is_inside_reply();
        let answer = match expect {
            Expect::Jobs if !is_error => {
                self.read_job(bytes).map(Some).or_else(Stop::into_result)?
            }
            Expect::Added(most) if !is_error => read_ids(bytes, most)?.map(Answer::Added),
            _ => self.framer.split(bytes)?.map(|frame| match frame.error() {
                Some(error) => Answer::Refused(error),
                None => Answer::Reply(frame),
            }),
        };
        let Some(answer) = answer else { return Ok(None) };
        match answer {
            Answer::Job(_) | Answer::BadJob(_) => {}
            Answer::Added(count) => self.count_replies(now, count),
            _ => self.count_replies(now, 1),
        }
        Ok(Some(ConnectionEvent::Answer(tag, answer)))
    }

    /// Stops or restarts the wait for a reply, as the caller pauses or resumes reading.
    pub fn set_listening(&mut self, now: Time, is_listening: bool) {
        self.waiting_since = is_listening.then_some(now);
        self.heartbeat.set_listening(now, is_listening && self.blocking == 0);
    }

    /// Sends a heartbeat if one is due, and fails if the node has been silent for too long.
    pub fn tick(&mut self, now: Time) -> Result<()> {
        if self.reply_deadline().is_some_and(|deadline| deadline <= now) {
            return Err(match self.phase {
                Phase::Opening { .. } => Error::new(
                    ErrorKind::Timeout,
                    "no greeting within the connect timeout; is this a Disque client port?",
                ),
                Phase::Open => Error::new(ErrorKind::ConnectionLost, "the node stopped answering"),
            });
        }
        // Other traffic does not put HELLO off, since it also brings priorities and latency.
        if self.is_open()
            && self.heartbeat.check(now)?
            && self.blocking == 0
            && self.probed_at.is_none()
        {
            Command::Hello.encode(&mut self.commands);
            self.expect(now, Pending::Hello);
            self.probed_at = Some(now);
        }
        Ok(())
    }

    /// When to call [`Connection::tick`].
    pub fn deadline(&self) -> Option<Time> {
        earliest(self.reply_deadline(), self.heartbeat.deadline().filter(|_| self.is_open()))
    }

    /// The tags that still lack some of their replies, oldest first.
    pub fn unanswered(&self) -> impl Iterator<Item = T> {
        self.pending.iter().filter_map(|pending| match pending {
            Pending::Caller { tag, .. } => Some(*tag),
            _ => None,
        })
    }

    fn expect(&mut self, now: Time, pending: Pending<T>) {
        if self.pending.is_empty() {
            self.waiting_since = self.waiting_since.map(|_| now);
        }
        self.pending.push_back(pending);
    }

    fn reply_deadline(&self) -> Option<Time> {
        let block = match (self.phase, self.pending.front()?) {
            (Phase::Opening { deadline }, _) => return Some(deadline),
            (_, Pending::Caller { block, .. }) => *block,
            _ => Duration::ZERO,
        };
        Some(self.waiting_since? + block + self.patience)
    }

    fn count_replies(&mut self, now: Time, count: usize) {
        if let Some(Pending::Caller { expect: Expect::Added(left), .. }) = self.pending.front_mut()
            && *left > count
        {
            *left -= count;
        } else if let Some(Pending::Caller { block, .. }) = self.pending.pop_front()
            && !block.is_zero()
        {
            self.blocking -= 1;
            self.set_listening(now, self.waiting_since.is_some());
        }
    }

    #[inline]
    fn read_job(&mut self, bytes: &mut BytesMut) -> Result<Answer, Stop> {
        Ok(match self.jobs.read(bytes)? {
            JobsStep::Job(job) => Answer::Job(job),
            JobsStep::Oversized(job, size) => {
                let cause = Error::too_large(size, "max_frame_bytes", self.max_frame_bytes).into();
                Answer::BadJob(BadJob { job, cause })
            }
            JobsStep::End => Answer::EndOfJobs,
        })
    }

    /// Reads the replies to the handshake and to heartbeats.
    fn receive_own(
        &mut self,
        now: Time,
        bytes: &mut BytesMut,
    ) -> Result<Option<ConnectionEvent<T>>> {
        while let Some(frame) = self.framer.split(bytes)? {
            match (self.pending.pop_front(), frame.error()) {
                (Some(Pending::Auth), Some(refusal)) => return Err(refused_password(refusal)),
                (_, Some(refusal)) => return Err(refusal.into()),
                (None, None) => {
                    return Err(Malformed("a reply came that no command asked for").into());
                }
                (Some(Pending::Hello), None) => {
                    let latency = now - self.probed_at.take().unwrap_or(now);
                    let greeting = Greeting { hello: frame.parse()?, latency };
                    return Ok(Some(match std::mem::replace(&mut self.phase, Phase::Open) {
                        Phase::Opening { .. } => ConnectionEvent::Opened(greeting),
                        Phase::Open => ConnectionEvent::Heartbeat(greeting),
                    }));
                }
                (Some(_), None) => {}
            }
        }
        Ok(None)
    }
}

/// Skips up to `most` job ids, and counts them.
fn read_ids(bytes: &mut BytesMut, most: usize) -> Result<Option<usize>> {
    let (mut scanner, mut count, mut end) = (Scanner::new(bytes), 0, 0);
    while count < most {
        match scanner.text(JobId::MAX_BYTES) {
            Ok(_) => (count, end) = (count + 1, scanner.position()),
            Err(stop) if count == 0 => return stop.into_result(),
            Err(_) => break,
        }
    }
    bytes.advance(end);
    Ok(Some(count))
}

/// The node's own words are left out, since some servers repeat a refused command's arguments.
fn refused_password(refusal: ServerError) -> Error {
    let (code, line) = (refusal.code(), refusal.line());
    if line.starts_with("ERR max number of clients") || code == ErrorCode::Loading {
        return refusal.into();
    }
    let why = match line.contains("no password is set") {
        true => "a password was given, but the node has none",
        false => "the node refused the password",
    };
    Error::new(ErrorKind::Authentication, why)
}
