//! The commands, and their bytes.

use std::fmt;
use std::fmt::NumBuffer;
use std::time::Duration;

use bytes::Bytes;

use super::resp::{put_bulk, put_length};
use super::{AddOptions, FetchOptions, JobFilter, JobId, Pause, QueueFilter, ScanOptions};
use crate::buffer::WriteQueue;
use crate::{Body, Secret};

/// A request to a node. Each gets exactly one reply, in order.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are the command's arguments")]
pub enum Command {
    /// `AUTH`.
    Auth(Secret),
    /// `HELLO`: the nodes of the cluster.
    Hello,
    /// `PING`.
    Ping,
    /// `TIME`: the node's wall clock.
    Time,
    /// `CLIENT SETNAME`.
    SetName(Bytes),
    /// `INFO`, for one section or all.
    Info(Option<Bytes>),
    /// `ADDJOB`.
    AddJob { queue: Bytes, body: Bytes, options: AddOptions },
    /// `GETJOB`.
    GetJob { queues: Vec<Bytes>, options: FetchOptions },
    /// One of the commands that take a list of jobs and answer with a count.
    Ids(IdVerb, Vec<JobId>),
    /// `WORKING`: put off the job's retry.
    Working(JobId),
    /// `SHOW`.
    Show(JobId),
    /// `QLEN`.
    QueueLen(Bytes),
    /// `QPEEK`: the oldest jobs, or with a negative count the newest.
    QueuePeek { queue: Bytes, count: i64 },
    /// `QSTAT`.
    QueueStat(Bytes),
    /// `QSCAN`.
    QueueScan(ScanOptions, QueueFilter),
    /// `JSCAN`.
    JobScan(ScanOptions, JobFilter),
    /// `PAUSE`. Without a state it only reports.
    Pause { queue: Bytes, state: Option<Pause>, broadcast: bool },
    /// Any other.
    Raw(RawCommand),
}

/// What to do with a list of jobs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum IdVerb {
    /// `ACKJOB`: they are done; delete them once every holder knows.
    Ack,
    /// `FASTACK`: they are done; delete them, and tell the holders once.
    FastAck,
    /// `NACK`: they failed; queue them again now.
    Nack,
    /// `ENQUEUE`: queue them now.
    Enqueue,
    /// `DEQUEUE`: take them off their queue until their retry.
    Dequeue,
    /// `DELJOB`: delete this node's copies.
    Delete,
}

impl IdVerb {
    pub(super) const ALL: [Self; 6] =
        [Self::Ack, Self::FastAck, Self::Nack, Self::Enqueue, Self::Dequeue, Self::Delete];

    /// The command's name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ack => "ACKJOB",
            Self::FastAck => "FASTACK",
            Self::Nack => "NACK",
            Self::Enqueue => "ENQUEUE",
            Self::Dequeue => "DEQUEUE",
            Self::Delete => "DELJOB",
        }
    }
}

/// A command's name and arguments, each sent as data whatever bytes it holds.
#[derive(Clone, PartialEq, Eq)]
pub struct RawCommand {
    /// The first word.
    pub name: Bytes,
    /// The rest.
    pub arguments: Vec<Bytes>,
}

impl RawCommand {
    /// Whether its name is `name`, in any letter case.
    pub fn is(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name.as_bytes())
    }
}

// The arguments may hold a password.
impl fmt::Debug for RawCommand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} with {} arguments", self.name, self.arguments.len())
    }
}

impl Command {
    /// Appends the command to `out`.
    pub fn encode(&self, out: &mut WriteQueue) {
        if let Self::AddJob { queue, body, options } = self {
            return encode_add_job(queue, body.into(), options, out);
        }
        put_length(out, b'*', self.size().0);
        self.words(&mut Words(|word: &[u8]| put_bulk(out, word)));
    }

    /// The number of its words, name included, and of their bytes.
    pub fn size(&self) -> (usize, usize) {
        let (mut count, mut bytes) = (0, 0);
        self.words(&mut Words(|word: &[u8]| (count, bytes) = (count + 1, bytes + word.len())));
        (count, bytes)
    }

    /// The longest that a node may hold the command, and all behind it, before it answers.
    pub fn longest_block(&self) -> Duration {
        match self {
            Self::AddJob { options, .. } => options.longest_block(),
            Self::GetJob { options, .. } if !options.no_hang => match options.timeout_ms {
                None | Some(0) => Duration::MAX,
                Some(millis) => Duration::from_millis(millis.into()),
            },
            Self::Raw(raw) if raw.is("GETJOB") || raw.is("ADDJOB") => Duration::MAX,
            _ => Duration::ZERO,
        }
    }

    /// The queue that the command is about, if it is about one.
    pub fn queue(&self) -> Option<&Bytes> {
        match self {
            Self::AddJob { queue, .. }
            | Self::QueueLen(queue)
            | Self::QueuePeek { queue, .. }
            | Self::QueueStat(queue)
            | Self::Pause { queue, .. } => Some(queue),
            _ => None,
        }
    }

    fn words(&self, words: &mut Words<impl FnMut(&[u8])>) {
        match self {
            Self::Auth(password) => words.word("AUTH").word(password.expose()),
            Self::Hello => words.word("HELLO"),
            Self::Ping => words.word("PING"),
            Self::Time => words.word("TIME"),
            Self::SetName(name) => words.word("CLIENT").word("SETNAME").word(name),
            Self::Info(section) => words.word("INFO").all(section),
            Self::AddJob { queue, body, options } => {
                words.word("ADDJOB").word(queue).word(body).add_options(options)
            }
            Self::GetJob { queues, options } => words
                .word("GETJOB")
                .flag("NOHANG", options.no_hang)
                .option("TIMEOUT", options.timeout_ms)
                .option("COUNT", options.count)
                .flag("WITHCOUNTERS", options.with_counters)
                .word("FROM")
                .all(queues),
            Self::Ids(verb, ids) => words.word(verb.name()).all(ids.iter().map(JobId::as_bytes)),
            Self::Working(id) => words.word("WORKING").word(id.as_bytes()),
            Self::Show(id) => words.word("SHOW").word(id.as_bytes()),
            Self::QueueLen(queue) => words.word("QLEN").word(queue),
            Self::QueuePeek { queue, count } => {
                words.word("QPEEK").word(queue).word(count.to_string())
            }
            Self::QueueStat(queue) => words.word("QSTAT").word(queue),
            Self::QueueScan(scan, filter) => words
                .word("QSCAN")
                .scan_options(scan)
                .option("MINLEN", filter.min_len)
                .option("MAXLEN", filter.max_len)
                .option("IMPORTRATE", filter.import_rate),
            Self::JobScan(scan, filter) => words
                .word("JSCAN")
                .scan_options(scan)
                .all(filter.queue.iter().flat_map(|queue| [&b"QUEUE"[..], queue]))
                .all(filter.states.iter().flat_map(|state| ["STATE", state.name()]))
                .word("REPLY")
                .word(if filter.with_details { "all" } else { "id" }),
            Self::Pause { queue, state, broadcast } => words
                .word("PAUSE")
                .word(queue)
                .word(state.map_or("state", Pause::name))
                .flag("bcast", *broadcast),
            Self::Raw(raw) => words.word(&raw.name).all(&raw.arguments),
        };
    }
}

/// Appends an ADDJOB to `out` without allocating, and a large owned body without copying it.
#[inline]
pub(in crate::disque) fn encode_add_job(
    queue: &[u8],
    body: Body<'_>,
    options: &AddOptions,
    out: &mut WriteQueue,
) {
    let mut count = 3;
    Words(|_: &[u8]| count += 1).add_options(options);
    put_length(out, b'*', count);
    out.put_slice(b"$6\r\nADDJOB\r\n");
    put_bulk(out, queue);
    put_length(out, b'$', body.len());
    body.write_to(out);
    out.put_slice(b"\r\n");
    Words(|word: &[u8]| put_bulk(out, word)).add_options(options);
}

/// Appends a command about `ids` to `out` without allocating.
pub(in crate::disque) fn encode_ids(verb: IdVerb, ids: &[JobId], out: &mut WriteQueue) {
    put_length(out, b'*', 1 + ids.len());
    put_bulk(out, verb.name().as_bytes());
    ids.iter().for_each(|id| put_bulk(out, id.as_bytes()));
}

/// Passes a command's words to a function that counts or writes them.
struct Words<F>(F);

impl<F: FnMut(&[u8])> Words<F> {
    #[inline]
    fn word(&mut self, word: impl AsRef<[u8]>) -> &mut Self {
        (self.0)(word.as_ref());
        self
    }

    fn all(&mut self, words: impl IntoIterator<Item: AsRef<[u8]>>) -> &mut Self {
        words.into_iter().fold(self, Self::word)
    }

    #[inline]
    fn flag(&mut self, name: &str, is_set: bool) -> &mut Self {
        if is_set { self.word(name) } else { self }
    }

    #[inline]
    fn number(&mut self, number: u64) -> &mut Self {
        self.word(number.format_into(&mut NumBuffer::new()))
    }

    #[inline]
    fn option(&mut self, name: &str, number: Option<impl Into<u64>>) -> &mut Self {
        let Some(number) = number else { return self };
        // The server reads signed numbers.
        self.word(name).number(number.into().min(i64::MAX as u64))
    }

    #[inline]
    fn add_options(&mut self, options: &AddOptions) -> &mut Self {
        let timeout_ms = options.timeout_ms.unwrap_or(AddOptions::DEFAULT_TIMEOUT_MS);
        self.number(timeout_ms.into())
            .option("REPLICATE", options.replicate)
            .option("DELAY", options.delay_secs)
            .option("RETRY", options.retry_secs)
            .option("TTL", options.ttl_secs)
            .option("MAXLEN", options.max_len)
            .flag("ASYNC", options.asynchronous == Some(true))
    }

    fn scan_options(&mut self, scan: &ScanOptions) -> &mut Self {
        self.number(scan.cursor).option("COUNT", scan.count).flag("BUSYLOOP", scan.busy_loop)
    }
}
