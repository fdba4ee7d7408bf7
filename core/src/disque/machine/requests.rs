//! Commands that each get one reply: routing them, bounding them, and timing them out.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::links::{Role, Tag};
use super::nodes::NodeKey;
use super::{ClientMachine, Event, Response, Route, Timer, display_name};
use crate::disque::Answer;
use crate::disque::wire::{Command, IdVerb};
use crate::machine::{ConnId, RequestId};
use crate::time::Time;
use crate::{Error, Fate, Result, Statistics};

#[derive(Debug, Default)]
pub(super) struct Requests {
    open: BTreeMap<RequestId, Request>,
    /// Those that have no connection yet.
    waiting: BTreeSet<RequestId>,
    bytes: usize,
}

impl Requests {
    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub(super) fn add_to(&self, total: &mut Statistics) {
        for add in self.open.values().filter(|request| is_add(&request.command)) {
            total.unconfirmed += 1;
            total.unconfirmed_bytes += add.bytes as u64;
        }
    }
}

#[derive(Debug)]
struct Request {
    command: Command,
    route: Route,
    bytes: usize,
    may_repeat: bool,
    /// Where it was last sent.
    conn: Option<ConnId>,
    /// An earlier attempt may have taken effect, whatever the last is told.
    was_repeated: bool,
}

impl ClientMachine {
    /// Pipelines `command`, for one [`Event::Response`]. Gives `None` while too many are
    /// unanswered: try again after the next response.
    ///
    /// If its reply is lost with a connection, a command that is safe to repeat is sent again.
    /// With `resend`, so is any other. Fetching has [`fetch`](Self::fetch).
    pub fn request(
        &mut self,
        now: Time,
        command: &Command,
        route: &Route,
        resend: bool,
    ) -> Result<Option<RequestId>> {
        let (words, bytes) = command.size();
        let checked = self.check_request(command, words, bytes);
        let command = checked.map_err(|error| describe(error, command, Fate::NotSent))?;
        let Requests { open, bytes: held, .. } = &self.requests;
        if open.len() >= self.config.max_requests || *held >= self.config.max_request_bytes {
            return Ok(None);
        }
        let id = self.output.next_request();
        let block =
            if needs_own_connection(&command) { Duration::ZERO } else { command.longest_block() };
        self.timers.set(Timer::Request(id), now + block + self.config.request_timeout);
        let may_repeat = resend || is_safe_to_repeat(&command);
        let request = Request {
            command,
            route: route.clone(),
            bytes,
            may_repeat,
            conn: None,
            was_repeated: false,
        };
        self.requests.open.insert(id, request);
        self.requests.bytes += bytes;
        self.send_request(now, id);
        Ok(Some(id))
    }

    fn check_request(&self, command: &Command, words: usize, bytes: usize) -> Result<Command> {
        self.check_open()?;
        let mut command = command.clone();
        match &mut command {
            Command::GetJob { .. } => return Err(Error::invalid("GETJOB is made by `fetch`")),
            Command::AddJob { queue, body, options } => {
                self.check_size(body.len().max(queue.len()))?;
                *options = options.checked()?;
            }
            _ => Self::check_words(words).and(self.check_size(bytes))?,
        }
        Ok(command)
    }

    pub(super) fn send_waiting_requests(&mut self, now: Time) {
        for id in std::mem::take(&mut self.requests.waiting) {
            self.send_request(now, id);
        }
    }

    fn send_request(&mut self, now: Time, id: RequestId) {
        let Some(Request { command, route, .. }) = self.requests.open.get(&id) else { return };
        let conn = match (command, self.nodes.resolve(route)) {
            (_, None) => None,
            (Command::AddJob { .. }, _) => self.adds_lane(now, &route.clone()),
            (_, Some(node)) if needs_own_connection(command) => {
                self.open_lane(now, node, Role::Single)
            }
            (_, Some(node)) => self.nodes[node].ready_control(),
        };
        let link = conn.and_then(|conn| Some((conn, self.links.get_mut(&conn)?)));
        let link = link.filter(|(_, link)| !link.is_backed_up(&self.config));
        let (Some((conn, link)), Some(request)) = (link, self.requests.open.get_mut(&id)) else {
            self.requests.waiting.insert(id);
            return;
        };
        link.connection.send(now, &request.command, Tag::Request(id));
        request.was_repeated = request.conn.replace(conn).is_some();
        if request.was_repeated && is_add(&request.command) {
            self.counts.resent += 1;
        }
        self.tend_link(conn);
    }

    pub(super) fn on_response(&mut self, now: Time, node: NodeKey, id: RequestId, answer: Answer) {
        let Some(request) = self.requests.open.get(&id) else { return };
        let node = self.nodes[node].endpoint.clone();
        match answer {
            Answer::Reply(frame) => self.respond(id, Ok(Response { node, frame })),
            Answer::Refused(refusal) => {
                let fate = refusal.fate();
                if refusal.tells_of_leaving() && fate == Fate::Unknown && request.may_repeat {
                    return self.send_request(now, id);
                }
                let fate = (!request.was_repeated).then_some(fate);
                self.respond(id, Err((Error::from(refusal).at(&node), fate)));
            }
            _ => unreachable!("a request expects one reply"),
        }
    }

    pub(super) fn on_response_lost(&mut self, id: RequestId, cause: &Error) {
        let can_help = cause.is_retryable();
        match self.requests.open.get(&id) {
            Some(request) if request.may_repeat && can_help => _ = self.requests.waiting.insert(id),
            _ => self.respond(id, Err((cause.clone(), None))),
        }
    }

    pub(super) fn expire_request(&mut self, id: RequestId) {
        if let Some(Request { route, conn, .. }) = self.requests.open.get(&id) {
            self.respond(id, Err((self.timeout("no reply", route, *conn), None)));
        }
    }

    pub(super) fn fail_requests(&mut self, cause: &Error) {
        while let Some((&id, _)) = self.requests.open.first_key_value() {
            self.respond(id, Err((cause.clone(), None)));
        }
    }

    /// Ends a request. An error comes with the job's fate where the node has told it.
    fn respond(&mut self, id: RequestId, outcome: Result<Response, (Error, Option<Fate>)>) {
        let Some(request) = self.requests.open.remove(&id) else { return };
        self.requests.waiting.remove(&id);
        self.requests.bytes -= request.bytes;
        self.timers.set(Timer::Request(id), None);
        if let Some(conn) = request.conn.filter(|_| needs_own_connection(&request.command)) {
            self.remove_link(conn);
        }
        if is_add(&request.command) {
            *if outcome.is_ok() { &mut self.counts.confirmed } else { &mut self.counts.failed } +=
                1;
        }
        let untold = if request.conn.is_some() { Fate::Unknown } else { Fate::NotSent };
        let outcome = outcome
            .map_err(|(error, fate)| describe(error, &request.command, fate.unwrap_or(untold)));
        self.output.emit(Event::Response(id, outcome));
    }
}

fn describe(error: Error, command: &Command, fate: Fate) -> Error {
    let error = if is_add(command) { error.with_fate(fate) } else { error };
    match command.queue() {
        Some(queue) => error.about(&display_name(queue)),
        None => error,
    }
}

fn is_add(command: &Command) -> bool {
    matches!(command, Command::AddJob { .. })
}

/// Whether the command may block for long, get other than one reply, or log its connection out.
fn needs_own_connection(command: &Command) -> bool {
    const NAMES: [&str; 6] = ["GETJOB", "ADDJOB", "AUTH", "QUIT", "MONITOR", "SHUTDOWN"];
    match command {
        Command::Raw(raw) => NAMES.iter().any(|name| raw.is(name)),
        command => matches!(command, Command::Auth(_)),
    }
}

/// Whether sending the command twice, perhaps to two nodes, does no more than sending it once.
fn is_safe_to_repeat(command: &Command) -> bool {
    match command {
        Command::Ids(verb, _) => matches!(verb, IdVerb::Ack | IdVerb::FastAck),
        Command::AddJob { .. } | Command::Auth(_) | Command::Raw(_) => false,
        Command::Pause { state, .. } => state.is_none(),
        _ => true,
    }
}
