//! The record of a run: hashed as it happens, and put into words only when someone will read it.

use std::collections::VecDeque;
use std::fmt::{self, Write};
use std::hash::{DefaultHasher, Hash, Hasher};

use tickmq_core::bytes::BytesMut;
use tickmq_core::time::Time;

use crate::model::{Direction, Listener, Model, Record, RecordKind};

/// How many of the latest events a failure shows.
const KEPT_EVENTS: usize = 120;
const MAX_LINE_CHARS: usize = 240;

/// Knows one model's name and frames.
#[derive(Clone, Copy)]
pub(super) struct Narrator {
    name: &'static str,
    describe: fn(Listener, Direction, BytesMut) -> Vec<String>,
}

impl Narrator {
    pub(super) fn of<M: Model>() -> Self {
        Self { name: M::NAME, describe: M::describe }
    }
}

pub(super) enum Event {
    Note(String),
    Broker(Narrator, Record),
}

pub(super) struct Trace {
    hasher: DefaultHasher,
    latest: VecDeque<(Time, Event)>,
    /// Every event is printed as it happens, so that even a run that hangs can be read.
    is_live: bool,
}

impl Trace {
    pub(super) fn new(is_live: bool) -> Self {
        Self { hasher: DefaultHasher::new(), latest: VecDeque::new(), is_live }
    }

    pub(super) fn push(&mut self, now: Time, event: Event) {
        now.hash(&mut self.hasher);
        match &event {
            Event::Note(text) | Event::Broker(_, Record::Note(text)) => text.hash(&mut self.hasher),
            Event::Broker(_, Record::Connection { peer, kind, bytes, .. }) => {
                (peer, kind, crc32fast::hash(bytes)).hash(&mut self.hasher);
            }
        }
        if self.is_live {
            eprint!("{}", Lines(now, &event));
            return;
        }
        if self.latest.len() == KEPT_EVENTS {
            self.latest.pop_front();
        }
        self.latest.push_back((now, event));
    }

    pub(super) fn hash(&self) -> u64 {
        self.hasher.finish()
    }

    pub(super) fn latest(&self) -> String {
        self.latest.iter().fold(String::new(), |mut text, (time, event)| {
            write!(text, "{}", Lines(*time, event)).expect("a string takes any text");
            text
        })
    }
}

struct Lines<'a>(Time, &'a Event);

impl fmt::Display for Lines<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = (self.0 - Time::ZERO).as_secs_f64();
        let mut line = |text: &str| writeln!(f, "{seconds:12.6}  {text:.MAX_LINE_CHARS$}");
        let (Narrator { name, describe }, record) = match self.1 {
            Event::Note(text) => return line(&format!("** {text}")),
            Event::Broker(narrator, record) => (narrator, record),
        };
        match record {
            Record::Note(text) => line(&format!("** {name}: {text}")),
            Record::Connection { peer, node, listener, kind, bytes } => {
                let mut line = |arrow: &str, text: &str| {
                    line(&format!("#{} {arrow} {name}{node}  {text}", peer.0))
                };
                match *kind {
                    RecordKind::Accepted => line("--", "connected"),
                    RecordKind::ClosedByBroker => line("--", "closed by the broker"),
                    RecordKind::Lost => line("--", "ended"),
                    RecordKind::Frames(direction) => {
                        let arrow = if direction == Direction::ToBroker { "->" } else { "<-" };
                        let frames = describe(*listener, direction, bytes[..].into());
                        frames.iter().try_for_each(|frame| line(arrow, frame))
                    }
                }
            }
        }
    }
}
