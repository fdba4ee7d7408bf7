//! Requests: their deadlines, what they send, and what their replies mean.

use std::time::Duration;

use super::channel::{Call, Channel, Lane, Owner, Step};
use super::link::Side;
use super::{Answer, ClientMachine, Event, Timer};
use crate::amqp::wire::{Hidden, Method, MethodId};
use crate::amqp::{BrokerError, QueueInfo, Reply, Request};
use crate::machine::{ProducerId, RequestId};
use crate::rabbitmq::Login;
use crate::time::Time;
use crate::window::Ticket;
use crate::{Error, ErrorKind, Result, Secret};

/// What a request waits for, which is what its timeout has to undo.
#[derive(Debug)]
pub(super) enum Pending {
    Connect,
    Call(Lane),
    /// The first setup of this channel's owner.
    Open(Lane),
    Close(Lane),
    /// The answers of `left` connections. `previous` is put back if one refuses.
    Secret {
        left: usize,
        previous: Login,
    },
    Reply(ProducerId, Ticket),
}

impl Step {
    /// Adds to the step's error what it was about.
    fn explain(&self, error: Error) -> Error {
        match self {
            Self::Request(request) => error.about(request.subject()),
            Self::Get(queue) => error.about(queue),
            Self::Commit(commit) => commit.explain(error),
            _ => error,
        }
    }
}

impl ClientMachine {
    /// Manages an exchange, queue or binding. What it declares is restored after a reconnection.
    pub fn request(&mut self, now: Time, mut request: Request) -> Result<RequestId> {
        self.check_running()?;
        request.validate()?;
        if let Some(queue) = request.queue_mut() {
            *queue = self.record.first_name(queue).to_owned();
        }
        let lane = self.control_lane(self.side_for(&request));
        Ok(self.make_call(now, lane, Step::Request(request)))
    }

    /// Replaces the password or token, on the open connections and for those to come.
    pub fn update_secret(&mut self, now: Time, secret: Secret) -> Result<RequestId> {
        self.check_running()?;
        let login = self.config.login.with_password(secret)?;
        let previous = std::mem::replace(&mut self.config.login, login);
        let sides: Vec<_> = Side::ALL.into_iter().filter(|&s| self.link(s).is_used()).collect();
        let request = self.expect(now, Pending::Secret { left: sides.len(), previous });
        for side in sides {
            let call = Call { request: Some(request), step: Step::UpdateSecret };
            self.enqueue(now, Lane { side, number: 0 }, call);
        }
        Ok(request)
    }

    /// Says that nobody waits for `request` any more. A message that it gets is put back.
    pub fn withdraw(&mut self, now: Time, request: RequestId) {
        self.give_up(now, request, Error::closed("request"));
    }

    pub(super) fn control_lane(&self, side: Side) -> Lane {
        Lane { side, number: self.control[side as usize] }
    }

    /// Leaves `stuck` to its overdue request, and moves those behind it to a new channel. RabbitMQ
    /// holds a channel for a minute when it is asked about a queue whose node was killed.
    pub(super) fn replace_control(&mut self, now: Time, stuck: Lane) {
        let Ok(lane) = self.add_channel(stuck.side, Owner::Control) else { return };
        self.control[stuck.side as usize] = lane.number;
        self.channel(stuck).owner = Owner::Retired;
        let waiting = std::mem::take(&mut self.channel(stuck).waiting);
        for request in waiting.iter().filter_map(|call| call.request) {
            self.pending.entry(request).and_modify(|pending| *pending = Pending::Call(lane));
        }
        self.channel(lane).waiting = waiting;
        self.advance(now, lane);
    }

    fn side_for(&self, request: &Request) -> Side {
        let is_risky = match request {
            // Only the connection that owns an exclusive queue may touch it.
            Request::DeclareQueue(queue) if queue.exclusive => return Side::Main,
            _ if self.record.is_exclusive(request.subject()) => return Side::Main,
            _ if request.has_foreign_text() => true,
            // Denied by default from RabbitMQ 4.3.
            Request::DeclareQueue(queue) => !queue.durable,
            // Not implemented for streams, or for quorum queues.
            Request::PurgeQueue(_) => true,
            Request::DeleteQueue { if_unused, if_empty, .. } => *if_unused || *if_empty,
            _ => false,
        };
        request.names().fold(if is_risky { Side::Aside } else { Side::Main }, Side::unless_risky)
    }

    pub(super) fn make_call(&mut self, now: Time, lane: Lane, step: Step) -> RequestId {
        let request = self.expect(now, Pending::Call(lane));
        self.enqueue(now, lane, Call { request: Some(request), step });
        request
    }

    pub(super) fn expect(&mut self, now: Time, pending: Pending) -> RequestId {
        self.expect_within(now, self.config.request_timeout, pending)
    }

    pub(super) fn expect_within(
        &mut self,
        now: Time,
        timeout: Duration,
        pending: Pending,
    ) -> RequestId {
        let request = self.output.next_request();
        self.pending.insert(request, pending);
        self.timers.set(Timer::Request(request), now + timeout);
        request
    }

    /// A request that has succeeded already.
    pub(super) fn done(&mut self) -> RequestId {
        let request = self.output.next_request();
        self.output.emit(Event::Answered(request, Ok(Answer::Done)));
        request
    }

    pub(super) fn is_awaited(&self, request: Option<RequestId>) -> bool {
        request.is_some_and(|request| self.pending.contains_key(&request))
    }

    /// Gives `request` its outcome, unless it has had one.
    pub(super) fn answer(
        &mut self,
        request: impl Into<Option<RequestId>>,
        outcome: Result<Answer>,
    ) {
        if let Some(request) = request.into()
            && self.pending.remove(&request).is_some()
        {
            self.timers.set(Timer::Request(request), None);
            self.output.emit(Event::Answered(request, outcome));
        }
    }

    pub(super) fn on_request_timeout(&mut self, now: Time, request: RequestId) {
        let (side, what) = match self.pending.get(&request) {
            Some(Pending::Call(lane) | Pending::Open(lane) | Pending::Close(lane)) => {
                (lane.side, "the broker did not answer in time")
            }
            Some(Pending::Reply(..)) => (Side::Publishing, "no reply came in time"),
            _ => (Side::Main, "the broker did not answer in time"),
        };
        let error = self.timeout_error(side, what);
        self.give_up(now, request, error);
    }

    /// A timeout that tells what is wrong with the connection, if anything is known to be.
    pub(super) fn timeout_error(&mut self, side: Side, what: &str) -> Error {
        Error::timeout(what.to_owned(), self.link(side).trouble.as_ref()).at(&self.endpoint(side))
    }

    fn give_up(&mut self, now: Time, request: RequestId, error: Error) {
        match self.pending.get(&request) {
            Some(&Pending::Call(lane)) => {
                let waiting = self.channels.get_mut(&lane).map(|channel| &mut channel.waiting);
                let unsent = waiting.and_then(|waiting| {
                    waiting.remove(waiting.iter().position(|call| call.request == Some(request))?)
                });
                match (unsent, self.channels.get(&lane).and_then(Channel::step_in_flight)) {
                    (Some(call), _) => self.on_unsent(now, lane, call, error.clone()),
                    (None, Some(step)) => return self.answer(request, Err(step.explain(error))),
                    (None, None) => {}
                }
            }
            Some(&Pending::Open(lane)) => match self.owner(lane) {
                Owner::Producer(producer) => self.end_producer(now, producer, Some(error.clone())),
                Owner::Consumer(consumer) => self.end_consumer(now, consumer, Some(error.clone())),
                Owner::Control | Owner::Retired => {}
            },
            Some(&Pending::Reply(producer, ticket)) => {
                self.fail_call(now, producer, ticket, &error)
            }
            _ => {}
        }
        self.answer(request, Err(error));
    }

    /// Sends what `step` calls for, and says which reply is then due, if any.
    pub(super) fn send_step(&mut self, lane: Lane, step: &mut Step) -> Result<Option<MethodId>> {
        let connection = self.links[lane.side as usize].connection();
        let connection = connection.ok_or_else(|| Error::closed("connection"))?;
        let method = match step {
            Step::Setup(method) => method.clone(),
            Step::Cancel(tag) => {
                Method::BasicCancel { consumer_tag: (&*tag).into(), no_wait: false }
            }
            Step::Recover => Method::BasicRecover { requeue: true },
            Step::Get(queue) => {
                Method::BasicGet { queue: self.record.current_name(queue).into(), no_ack: false }
            }
            Step::Commit(commit) => {
                commit.write_contents(connection, lane.number)?;
                Method::TxCommit
            }
            Step::Request(request) => request.method(self.record.renamed()),
            Step::Replay(replayed) => return replayed.send(&self.record, connection, lane.number),
            Step::UpdateSecret => match &self.config.login {
                Login::Plain { password, .. } => Method::ConnectionUpdateSecret {
                    new_secret: Hidden(password.expose()),
                    reason: "renewed by the application".into(),
                },
                _ => return Ok(None),
            },
        };
        connection.send(lane.number, &method).map(|()| Some(method.id()))
    }

    pub(super) fn on_answered(&mut self, now: Time, lane: Lane, call: Call, reply: Reply) {
        let answer = match reply.method() {
            Method::QueueDeclareOk {
                queue,
                message_count: messages,
                consumer_count: consumers,
            } => Answer::Queue(QueueInfo { name: queue.to_string(), messages, consumers }),
            Method::QueuePurgeOk { message_count } | Method::QueueDeleteOk { message_count } => {
                Answer::Count(message_count)
            }
            _ => Answer::Done,
        };
        match call.step {
            Step::Setup(_) | Step::Recover => self.answer(call.request, Ok(answer)),
            Step::Cancel(_) => self.on_cancelled(lane),
            Step::Get(_) => self.on_got(now, lane, call.request, reply),
            Step::Commit(_) => self.on_committed(lane, call.request),
            Step::Request(request) => match (request, answer) {
                // Nobody will ever learn the name that the broker gave it.
                (Request::DeclareQueue(queue), Answer::Queue(QueueInfo { name, .. }))
                    if queue.name.is_empty() && !self.is_awaited(call.request) =>
                {
                    let delete = Request::DeleteQueue { name, if_unused: false, if_empty: false };
                    let control = self.control_lane(lane.side);
                    self.enqueue(now, control, Call::internal(Step::Request(delete)));
                }
                (request, answer) => {
                    self.record.note(request, &answer);
                    self.answer(call.request, Ok(answer));
                }
            },
            Step::Replay(replayed) => self.on_replayed(now, replayed, answer),
            Step::UpdateSecret => match call.request.and_then(|r| self.pending.get_mut(&r)) {
                Some(Pending::Secret { left: left @ 2.., .. }) => *left -= 1,
                _ => self.answer(call.request, Ok(answer)),
            },
        }
    }

    /// A call failed, by the broker's word or with its channel.
    pub(super) fn on_refused(&mut self, now: Time, call: Call, error: Error) {
        let error = match call.step {
            Step::Replay(replayed) => return self.on_replay_refused(now, replayed, error),
            Step::UpdateSecret
                if BrokerError::code_of(&error) == Some(BrokerError::NOT_ALLOWED) =>
            {
                if let Some(Pending::Secret { previous, .. }) =
                    call.request.and_then(|request| self.pending.get(&request))
                {
                    self.config.login = previous.clone();
                }
                error.with_kind(ErrorKind::Authentication)
            }
            step => step.explain(error),
        };
        self.answer(call.request, Err(error));
    }
}
