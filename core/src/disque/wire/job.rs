//! A job as GETJOB and QPEEK give it, and reading a reply of many jobs one at a time.

use std::fmt;

use bytes::{Buf, Bytes, BytesMut};

use super::resp::Head;
use super::{JobId, NodePrefix, Reply, Scanner, Stop, Value};
use crate::buffer::Malformed;
use crate::{Error, ErrorKind};

const NACKS: &str = "nacks";
const ADDITIONAL_DELIVERIES: &str = "additional-deliveries";

/// A job's queue, id, body and counters.
#[derive(Clone, PartialEq, Eq)]
pub struct Job {
    id: JobId,
    /// Holds the queue's name and the body, so that a job costs one reference count.
    bytes: Bytes,
    queue: Span,
    body: Span,
    counters: Option<Counters>,
}

type Span = std::ops::Range<usize>;

/// How often a job has been queued again. Nodes share these on a best-effort basis.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Counters {
    /// Times by NACK.
    pub nacks: u32,
    /// Times for any other reason: the retry timer, or ENQUEUE.
    pub additional_deliveries: u32,
}

impl Job {
    /// A job with a copy of `queue` and `body`.
    pub fn new(queue: &[u8], id: JobId, body: &[u8], counters: Option<Counters>) -> Self {
        let bytes = Bytes::from([queue, body].concat());
        Self { id, queue: 0..queue.len(), body: queue.len()..bytes.len(), bytes, counters }
    }

    /// The id.
    #[inline]
    pub fn id(&self) -> JobId {
        self.id
    }

    /// The name of the queue.
    #[inline]
    pub fn queue(&self) -> &[u8] {
        &self.bytes[self.queue.clone()]
    }

    /// The body, a slice of the read buffer.
    #[inline]
    pub fn body(&self) -> &[u8] {
        &self.bytes[self.body.clone()]
    }

    /// The body as `Bytes`, without a copy.
    pub fn body_bytes(&self) -> Bytes {
        self.bytes.slice(self.body.clone())
    }

    /// The counters, if the fetch asked for them.
    pub fn counters(&self) -> Option<Counters> {
        self.counters
    }

    /// How often the job was given a NACK, or 0 if the fetch did not ask.
    pub fn nacks(&self) -> u32 {
        self.counters.unwrap_or_default().nacks
    }

    /// How often the job was queued again without a NACK, or 0 if the fetch did not ask.
    pub fn additional_deliveries(&self) -> u32 {
        self.counters.unwrap_or_default().additional_deliveries
    }

    /// A copy that does not hold on to the read buffer, for long keeping.
    #[must_use]
    pub fn detach(&self) -> Self {
        Self::new(self.queue(), self.id, self.body(), self.counters)
    }

    /// The memory that the job stands for.
    pub(in crate::disque) fn size(&self) -> usize {
        self.bytes.len()
    }

    pub(in crate::disque) fn set_delivered_by(&mut self, node: Option<NodePrefix>) {
        self.id.set_delivered_by(node);
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job")
            .field("id", &self.id)
            .field("queue", &String::from_utf8_lossy(self.queue()))
            .field("body_bytes", &self.body.len())
            .field("counters", &self.counters)
            .finish()
    }
}

impl Reply for Job {
    fn from_value(value: Value) -> Result<Self, Malformed> {
        let mut fields = Vec::<Value>::from_value(value)?.into_iter();
        let mut next = || fields.next().unwrap_or(Value::NullBulk);
        let (queue, id) = (Bytes::from_value(next())?, JobId::from_value(next())?);
        let (body, mut counters) = (Bytes::from_value(next())?, None);
        while let (Some(name), Some(number)) = (fields.next(), fields.next()) {
            set_counter(&mut counters, &Bytes::from_value(name)?, i64::from_value(number)?);
        }
        Ok(Self::new(&queue, id, &body, counters))
    }

    fn to_value(&self) -> Value {
        let mut fields =
            vec![Value::bulk(self.queue()), self.id.to_value(), Value::bulk(self.body())];
        if let Some(Counters { nacks, additional_deliveries }) = self.counters {
            for (name, count) in [(NACKS, nacks), (ADDITIONAL_DELIVERIES, additional_deliveries)] {
                fields.extend([Value::bulk(name), Value::Integer(count.into())]);
            }
        }
        Value::Array(fields)
    }
}

#[inline]
fn set_counter(counters: &mut Option<Counters>, name: &[u8], number: i64) {
    let (counters, count) = (counters.get_or_insert_default(), number.try_into().unwrap_or(0));
    if name == NACKS.as_bytes() {
        counters.nacks = count;
    } else if name == ADDITIONAL_DELIVERIES.as_bytes() {
        counters.additional_deliveries = count;
    }
}

/// A job that cannot be used, found with [`Error::detail`]. It is still unacknowledged.
#[derive(Debug, thiserror::Error)]
#[error("job {} cannot be read: {cause}", job.id)]
pub struct BadJob {
    /// The job. Its body is empty if it was too large to keep.
    pub job: Job,
    /// What is wrong with it.
    pub cause: Box<dyn std::error::Error + Send + Sync>,
}

impl From<BadJob> for Error {
    fn from(bad: BadJob) -> Self {
        let queue = String::from_utf8_lossy(bad.job.queue()).into_owned();
        Self::from_cause(ErrorKind::BadMessage, bad).about(&queue)
    }
}

/// Reads a reply to GETJOB job by job, so that no more than one job is ever held incomplete.
#[derive(Debug)]
pub(crate) struct JobsReader {
    max_body_bytes: usize,
    /// `None` before the head of the reply.
    jobs_left: Option<usize>,
    oversized: Option<Oversized>,
}

/// A job whose body is being thrown away as it arrives.
#[derive(Debug)]
struct Oversized {
    job: Job,
    body_bytes: usize,
    bytes_left: usize,
    pairs: usize,
}

#[derive(Debug)]
pub(crate) enum JobsStep {
    Job(Job),
    /// A job with an empty body in place of one of this size.
    Oversized(Job, usize),
    End,
}

impl JobsReader {
    pub(crate) fn new(max_body_bytes: usize) -> Self {
        Self { max_body_bytes, jobs_left: None, oversized: None }
    }

    pub(crate) fn is_inside_reply(&self) -> bool {
        self.jobs_left.is_some()
    }

    #[inline]
    pub(crate) fn read(&mut self, bytes: &mut BytesMut) -> Result<JobsStep, Stop> {
        let jobs_left = match self.jobs_left {
            Some(jobs_left) => jobs_left,
            None => *self.jobs_left.insert(read_job_count(bytes)?),
        };
        if jobs_left == 0 {
            self.jobs_left = None;
            return Ok(JobsStep::End);
        }
        let step = match self.oversized {
            None => self.read_job(bytes)?,
            Some(_) => self.skip_job(bytes)?,
        };
        self.jobs_left = Some(jobs_left - 1);
        Ok(step)
    }

    #[inline]
    fn read_job(&mut self, bytes: &mut BytesMut) -> Result<JobsStep, Stop> {
        let mut scanner = Scanner::new(bytes);
        let pairs = match scanner.head()? {
            Head::Array(fields @ (3 | 7)) => (fields - 3) / 2,
            _ => return Stop::malformed("a job is not a list of its queue, id and body"),
        };
        let span =
            |scanner: &Scanner<'_>, len| scanner.position() - 2 - len..scanner.position() - 2;
        let name = match scanner.head()? {
            Head::Bulk(len) if len <= self.max_body_bytes => scanner.payload(len)?,
            _ => return Stop::malformed("a job is of no queue that was asked for"),
        };
        let queue = span(&scanner, name.len());
        let id = JobId::from_bytes(scanner.text(JobId::MAX_BYTES)?).map_err(Stop::Malformed)?;
        let Head::Bulk(body_bytes) = scanner.head()? else {
            return Stop::malformed("a job has no body");
        };
        if body_bytes > self.max_body_bytes {
            let job = Job::new(name, id, b"", None);
            self.oversized = Some(Oversized { job, body_bytes, bytes_left: body_bytes, pairs });
            bytes.advance(scanner.position());
            return self.skip_job(bytes);
        }
        scanner.payload(body_bytes)?;
        let body = span(&scanner, body_bytes);
        let counters = read_counters(&mut scanner, pairs)?;
        let bytes = bytes.split_to(scanner.position()).freeze();
        Ok(JobsStep::Job(Job { id, bytes, queue, body, counters }))
    }

    #[cold]
    fn skip_job(&mut self, bytes: &mut BytesMut) -> Result<JobsStep, Stop> {
        let oversized = self.oversized.as_mut().ok_or(Stop::Incomplete)?;
        let skipped = oversized.bytes_left.min(bytes.len());
        oversized.bytes_left -= skipped;
        bytes.advance(skipped);
        let mut scanner = Scanner::new(bytes);
        scanner.line_end()?;
        oversized.job.counters = read_counters(&mut scanner, oversized.pairs)?;
        bytes.advance(scanner.position());
        let step = JobsStep::Oversized(oversized.job.clone(), oversized.body_bytes);
        self.oversized = None;
        Ok(step)
    }
}

fn read_job_count(bytes: &mut BytesMut) -> Result<usize, Stop> {
    let mut scanner = Scanner::new(bytes);
    let count = match scanner.head()? {
        Head::Array(count) => count,
        Head::NullArray | Head::NullBulk => 0,
        _ => return Stop::malformed("GETJOB did not get a list of jobs"),
    };
    bytes.advance(scanner.position());
    Ok(count)
}

#[inline]
fn read_counters(scanner: &mut Scanner<'_>, pairs: usize) -> Result<Option<Counters>, Stop> {
    let mut counters = None;
    for _ in 0..pairs {
        let (name, Head::Integer(number)) =
            (scanner.text(ADDITIONAL_DELIVERIES.len())?, scanner.head()?)
        else {
            return Stop::malformed("a counter is not a number");
        };
        set_counter(&mut counters, name, number);
    }
    Ok(counters)
}
