//! Reading commands, as a server does.

use std::str::FromStr;

use bytes::Bytes;

use super::{
    AddOptions, Command, FetchOptions, IdVerb, JobFilter, JobId, Pause, QueueFilter, RawCommand,
    Reply, ScanOptions, ServerError, Value,
};

type Parsed<T> = Result<T, ServerError>;

impl Command {
    /// Reads a request, or gives the refusal that its syntax earns. An unknown name is no fault:
    /// it makes a [`Command::Raw`].
    pub fn parse(request: Value) -> Parsed<Self> {
        let words = Vec::from_value(request)
            .map_err(|_| ServerError::new("ERR Protocol error: expected an array of strings"))?;
        let mut words = Arguments(words.into_iter());
        let name = words.next()?;
        let upper = name.to_ascii_uppercase();
        let is_set_name =
            |words: &[Bytes]| matches!(words, [w, _] if w.eq_ignore_ascii_case(b"SETNAME"));
        let command = match &upper[..] {
            b"AUTH" => Self::Auth(words.next()?.to_vec().into()),
            b"HELLO" => Self::Hello,
            b"PING" if words.0.len() == 0 => Self::Ping,
            b"TIME" => Self::Time,
            b"CLIENT" if is_set_name(words.0.as_slice()) => {
                words.next()?;
                Self::SetName(words.next()?)
            }
            b"INFO" => Self::Info(words.0.next()),
            b"ADDJOB" => words.add_job()?,
            b"GETJOB" => words.get_job()?,
            b"WORKING" => Self::Working(job_id(words.next()?)?),
            b"SHOW" => Self::Show(job_id(words.next()?)?),
            b"QLEN" => Self::QueueLen(words.next()?),
            b"QPEEK" => Self::QueuePeek { queue: words.next()?, count: words.number()? },
            b"QSTAT" => Self::QueueStat(words.next()?),
            b"QSCAN" => words.queue_scan()?,
            b"JSCAN" => words.job_scan()?,
            b"PAUSE" => words.pause()?,
            _ => match IdVerb::ALL.into_iter().find(|verb| verb.name().as_bytes() == upper) {
                Some(verb) => Self::Ids(verb, words.0.by_ref().map(job_id).collect::<Parsed<_>>()?),
                None => Self::Raw(RawCommand { name, arguments: words.0.by_ref().collect() }),
            },
        };
        if words.0.len() == 0 { Ok(command) } else { Err(wrong_count()) }
    }
}

struct Arguments(std::vec::IntoIter<Bytes>);

impl Arguments {
    fn add_job(&mut self) -> Parsed<Command> {
        let (queue, body) = (self.next()?, self.next()?);
        let mut options = AddOptions { timeout_ms: Some(self.number()?), ..AddOptions::default() };
        while let Some(keyword) = self.keyword() {
            match &keyword[..] {
                b"REPLICATE" => options.replicate = Some(self.number()?),
                b"DELAY" => options.delay_secs = Some(self.number()?),
                b"RETRY" => options.retry_secs = Some(self.number()?),
                b"TTL" => options.ttl_secs = Some(self.number()?),
                b"MAXLEN" => options.max_len = Some(self.number()?),
                b"ASYNC" => options.asynchronous = Some(true),
                _ => return Err(syntax_error()),
            }
        }
        Ok(Command::AddJob { queue, body, options })
    }

    fn get_job(&mut self) -> Parsed<Command> {
        let mut options = FetchOptions::default();
        loop {
            match &self.keyword().ok_or_else(syntax_error)?[..] {
                b"NOHANG" => options.no_hang = true,
                b"TIMEOUT" => options.timeout_ms = Some(self.number()?),
                b"COUNT" => options.count = Some(self.number::<std::num::NonZeroU32>()?.get()),
                b"WITHCOUNTERS" => options.with_counters = true,
                b"FROM" if self.0.len() > 0 => {
                    return Ok(Command::GetJob { queues: self.0.by_ref().collect(), options });
                }
                _ => return Err(syntax_error()),
            }
        }
    }

    fn queue_scan(&mut self) -> Parsed<Command> {
        let (mut scan, mut filter) = (ScanOptions::default(), QueueFilter::default());
        while let Some(keyword) = self.keyword() {
            match &keyword[..] {
                b"MINLEN" => filter.min_len = Some(self.number()?),
                b"MAXLEN" => filter.max_len = Some(self.number()?),
                b"IMPORTRATE" => filter.import_rate = Some(self.number()?),
                other => self.scan_option(other, &mut scan)?,
            }
        }
        Ok(Command::QueueScan(scan, filter))
    }

    fn job_scan(&mut self) -> Parsed<Command> {
        let (mut scan, mut filter) = (ScanOptions::default(), JobFilter::default());
        while let Some(keyword) = self.keyword() {
            match &keyword[..] {
                b"QUEUE" => filter.queue = Some(self.next()?),
                b"STATE" => filter.states.push(named(&self.next()?)?),
                b"REPLY" => match self.keyword().as_deref() {
                    Some(b"ALL") => filter.with_details = true,
                    Some(b"ID") => filter.with_details = false,
                    _ => return Err(syntax_error()),
                },
                other => self.scan_option(other, &mut scan)?,
            }
        }
        Ok(Command::JobScan(scan, filter))
    }

    fn scan_option(&mut self, keyword: &[u8], scan: &mut ScanOptions) -> Parsed<()> {
        match keyword {
            b"COUNT" => scan.count = Some(self.number()?),
            b"BUSYLOOP" => scan.busy_loop = true,
            cursor => scan.cursor = number(cursor)?,
        }
        Ok(())
    }

    fn pause(&mut self) -> Parsed<Command> {
        let (queue, mut state, mut broadcast) = (self.next()?, None, false);
        while let Some(keyword) = self.keyword() {
            match &keyword[..] {
                b"STATE" => {}
                b"BCAST" => broadcast = true,
                name => {
                    state = Some(match (state, named(name)?) {
                        (Some(Pause::In), Pause::Out) | (Some(Pause::Out), Pause::In) => Pause::All,
                        (_, named) => named,
                    });
                }
            }
        }
        Ok(Command::Pause { queue, state, broadcast })
    }

    fn next(&mut self) -> Parsed<Bytes> {
        self.0.next().ok_or_else(wrong_count)
    }

    fn keyword(&mut self) -> Option<Vec<u8>> {
        self.0.next().map(|word| word.to_ascii_uppercase())
    }

    fn number<T: FromStr>(&mut self) -> Parsed<T> {
        number(&self.next()?)
    }
}

fn number<T: FromStr>(word: &[u8]) -> Parsed<T> {
    let number = str::from_utf8(word).ok().and_then(|text| text.parse().ok());
    number.ok_or_else(|| ServerError::new("ERR value is not an integer or out of range"))
}

fn named<T: Reply>(word: &[u8]) -> Parsed<T> {
    T::from_value(Value::bulk(word.to_ascii_lowercase())).map_err(|_| syntax_error())
}

fn job_id(word: Bytes) -> Parsed<JobId> {
    let id = JobId::from_bytes(&word).ok().filter(JobId::is_well_formed);
    id.ok_or_else(|| ServerError::new("BADID Invalid Job ID format."))
}

fn syntax_error() -> ServerError {
    ServerError::new("ERR syntax error")
}

fn wrong_count() -> ServerError {
    ServerError::new("ERR wrong number of arguments")
}
