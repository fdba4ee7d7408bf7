//! Declaring, binding and deleting exchanges and queues.

use tickmq_core::amqp::wire::Method;
use tickmq_core::amqp::{BrokerError, Destination, Table, Text, Value};

use super::queue::{Kind, Queue};
use super::routing::{Exchange, KINDS, Route, is_same};
use super::{At, Cluster, Host, Refusal};
use crate::model::Breach;

/// The arguments that must be integers.
const NUMBERS: [&str; 6] = [
    "x-message-ttl",
    "x-expires",
    "x-max-length",
    "x-max-length-bytes",
    "x-max-priority",
    "x-delivery-limit",
];

impl Cluster {
    pub(super) fn on_topology_method(
        &mut self,
        host: &mut Host,
        at: At,
        method: &Method<'_>,
    ) -> Result<Method<'static>, Refusal> {
        Ok(match *method {
            Method::ExchangeDeclare { ref exchange, passive: true, .. } => {
                self.exchange(exchange).map(|_| Method::ExchangeDeclareOk)?
            }
            Method::ExchangeDeclare {
                ref exchange,
                ref kind,
                durable,
                auto_delete,
                internal,
                ref arguments,
                ..
            } => {
                let (kind, arguments) = (kind.to_string(), arguments.clone().into_owned());
                let wanted = Exchange {
                    kind,
                    durable,
                    auto_delete,
                    internal,
                    arguments,
                    ..Exchange::default()
                };
                self.declare_exchange(name(exchange)?, wanted)
                    .map(|()| Method::ExchangeDeclareOk)?
            }
            Method::ExchangeDelete { ref exchange, if_unused, .. } => {
                let name = name(exchange)?;
                check_not_reserved("exchange", name)?;
                if if_unused && self.exchanges.get(name).is_some_and(|it| !it.bindings.is_empty()) {
                    return Err(precondition(format!("exchange '{name}' in vhost '/' in use")));
                }
                self.delete_exchange(name);
                Method::ExchangeDeleteOk
            }
            Method::ExchangeBind {
                ref destination,
                ref source,
                ref routing_key,
                ref arguments,
                ..
            } => {
                self.exchange(destination)?;
                let to = Destination::Exchange(destination.to_string());
                self.bind(source, route(to, routing_key, arguments))
                    .map(|()| Method::ExchangeBindOk)?
            }
            Method::ExchangeUnbind {
                ref destination,
                ref source,
                ref routing_key,
                ref arguments,
                ..
            } => {
                self.unbind(
                    source,
                    &route(Destination::Exchange(destination.to_string()), routing_key, arguments),
                );
                Method::ExchangeUnbindOk
            }
            Method::QueueDeclare {
                ref queue,
                passive,
                durable,
                exclusive,
                auto_delete,
                no_wait,
                ref arguments,
            } => {
                let name = match name(queue)? {
                    name if passive => name.to_owned(),
                    name => {
                        let (node, owner) =
                            (self.session(at.peer).node, exclusive.then_some(at.peer));
                        let wanted = Queue::new(
                            node,
                            durable,
                            owner,
                            auto_delete,
                            arguments.clone().into_owned(),
                        );
                        self.declare_queue(at, name, wanted)?
                    }
                };
                let find = if no_wait { Self::queue_record } else { Self::queue };
                let queue = find(self, at, &(&name).into())?;
                let (message_count, consumer_count) =
                    (queue.ready.len() as u32, queue.consumers.len() as u32);
                Method::QueueDeclareOk { queue: name.into(), message_count, consumer_count }
            }
            Method::QueueBind {
                ref queue, ref exchange, ref routing_key, ref arguments, ..
            } => {
                self.queue_record(at, queue)?;
                let to = Destination::Queue(queue.to_string());
                self.bind(exchange, route(to, routing_key, arguments))
                    .map(|()| Method::QueueBindOk)?
            }
            Method::QueueUnbind { ref queue, ref exchange, ref routing_key, ref arguments } => {
                self.unbind(
                    exchange,
                    &route(Destination::Queue(queue.to_string()), routing_key, arguments),
                );
                Method::QueueUnbindOk
            }
            Method::QueuePurge { ref queue, .. } => match self.queue(at, queue)? {
                Queue { kind: Kind::Stream, .. } => {
                    return Err(not_implemented("queue.purge not supported by stream queues"));
                }
                queue => Method::QueuePurgeOk {
                    message_count: std::mem::take(&mut queue.ready).len() as u32,
                },
            },
            Method::QueueDelete { ref queue, .. } if !self.queues.contains_key(name(queue)?) => {
                Method::QueueDeleteOk { message_count: 0 }
            }
            Method::QueueDelete { queue: ref text, if_unused, if_empty, .. } => {
                let queue = self.queue(at, text)?;
                let message_count = queue.ready.len() as u32;
                if queue.kind == Kind::Quorum && (if_unused || if_empty) {
                    return Err(not_implemented(
                        "quorum queues do not support if-unused or if-empty",
                    ));
                } else if if_unused && !queue.consumers.is_empty() {
                    return Err(precondition(format!("queue '{text}' in vhost '/' in use")));
                } else if if_empty && message_count > 0 {
                    return Err(precondition(format!("queue '{text}' in vhost '/' not empty")));
                }
                self.delete_queue(host, name(text)?);
                Method::QueueDeleteOk { message_count }
            }
            _ => Err(Breach::new(format!("{method:?} is the broker's to send")))?,
        })
    }

    pub(super) fn exchange(&mut self, text: &Text<'_>) -> Result<&mut Exchange, Refusal> {
        self.exchanges.get_mut(name(text)?).ok_or_else(|| not_found("exchange", text))
    }

    /// A queue that the connection at `at` may use, and that can answer.
    pub(super) fn queue(&mut self, at: At, text: &Text<'_>) -> Result<&mut Queue, Refusal> {
        let queue = self.queue_record(at, text)?;
        if queue.is_down { Err(Refusal::Wait(text.to_string())) } else { Ok(queue) }
    }

    /// As [`Self::queue`], for what needs only the cluster's record of it.
    fn queue_record(&mut self, at: At, text: &Text<'_>) -> Result<&mut Queue, Refusal> {
        let queue = self.queues.get_mut(name(text)?).ok_or_else(|| not_found("queue", text))?;
        if queue.is_absent {
            let text = format!(
                "NOT_FOUND - home node 'rabbit' of durable queue '{text}' in vhost '/' is down or inaccessible"
            );
            return Err(Refusal::Channel(BrokerError::NOT_FOUND, text));
        }
        if queue.owner.is_some_and(|owner| owner != at.peer) {
            let text = format!(
                "RESOURCE_LOCKED - cannot obtain exclusive access to locked queue '{text}' in vhost '/'"
            );
            return Err(Refusal::Channel(BrokerError::RESOURCE_LOCKED, text));
        }
        Ok(queue)
    }

    fn declare_exchange(&mut self, name: &str, wanted: Exchange) -> Result<(), Refusal> {
        if !KINDS.contains(&wanted.kind.as_str()) {
            return Err(precondition(format!("unknown exchange type '{}'", wanted.kind)));
        }
        let Some(found) = self.exchanges.get(name).filter(|_| !name.is_empty()) else {
            check_not_reserved("exchange", name)?;
            self.exchanges.insert(name.to_owned(), wanted);
            return Ok(());
        };
        let flags = |it: &Exchange| (it.kind.clone(), it.durable, it.auto_delete, it.internal);
        check_equivalent(
            "exchange",
            name,
            flags(found) == flags(&wanted),
            [&found.arguments, &wanted.arguments],
        )
    }

    fn declare_queue(&mut self, at: At, name: &str, wanted: Queue) -> Result<String, Refusal> {
        for number in NUMBERS {
            if wanted.arguments.get(number).is_some_and(|value| value.as_i64().is_none()) {
                return Err(precondition(format!(
                    "invalid arg '{number}' for queue '{name}' in vhost '/'"
                )));
            }
        }
        let is_lasting =
            wanted.durable && wanted.owner.is_none() && !wanted.auto_delete && !name.is_empty();
        if wanted.kind != Kind::Classic && !is_lasting {
            return Err(precondition(format!("invalid property for queue '{name}' in vhost '/'")));
        }
        if self.queues.contains_key(name) {
            let found = self.queue_record(at, &name.into())?;
            let flags = |it: &Queue| (it.kind, it.durable, it.owner, it.auto_delete);
            check_equivalent(
                "queue",
                name,
                flags(found) == flags(&wanted),
                [&found.arguments, &wanted.arguments],
            )?;
            return Ok(name.to_owned());
        }
        let name = match name {
            "" => format!("amq.gen-{}", self.next_id()),
            name => check_not_reserved("queue", name).map(|()| name.replace(['\r', '\n'], ""))?,
        };
        self.queues.insert(name.clone(), wanted);
        Ok(name)
    }

    fn bind(&mut self, source: &Text<'_>, route: Route) -> Result<(), Refusal> {
        if source.as_bytes().is_empty() {
            check_not_reserved("exchange", "")?;
        }
        self.exchange(source)?.bindings.insert(route);
        Ok(())
    }

    fn unbind(&mut self, source: &Text<'_>, gone: &Route) {
        self.remove_routes(|exchange, route| *source == exchange && route == gone);
    }

    /// Deletes a queue as an operator would, and cancels its consumers.
    pub fn delete_queue(&mut self, host: &mut Host, name: &str) {
        let Some(queue) = self.queues.remove(name) else { return };
        queue.consumers.iter().for_each(|it| self.cancel_from_broker(host, it.at, &it.tag));
        self.forget_held(name);
        self.remove_routes(|_, route| route.to == Destination::Queue(name.to_owned()));
    }
}

fn route(to: Destination, key: &Text<'_>, arguments: &Table<'_>) -> Route {
    Route { to, key: key.as_bytes().to_vec(), arguments: arguments.clone().into_owned() }
}

pub(super) fn name<'a>(text: &'a Text<'_>) -> Result<&'a str, Breach> {
    text.as_str().ok_or_else(|| Breach::new("a name is not UTF-8"))
}

fn check_not_reserved(what: &str, name: &str) -> Result<(), Refusal> {
    if name.is_empty() || name.starts_with("amq.") {
        let text = format!("ACCESS_REFUSED - {what} name '{name}' is reserved");
        return Err(Refusal::Channel(BrokerError::ACCESS_REFUSED, text));
    }
    Ok(())
}

fn check_equivalent(
    what: &str,
    name: &str,
    has_same_flags: bool,
    tables: [&Table<'_>; 2],
) -> Result<(), Refusal> {
    let counts = |name: &Text<'_>| {
        *name != "x-queue-type"
            && (name.as_bytes().starts_with(b"x-") || *name == "alternate-exchange")
    };
    let mut entries = tables.into_iter().flat_map(Table::iter).filter(|(name, _)| counts(name));
    let is_in_both = |(name, value): (Text<'_>, Value<'_>)| {
        tables.iter().all(|table| table.get(&name).is_some_and(|found| is_same(&found, &value)))
    };
    if has_same_flags && entries.all(is_in_both) {
        return Ok(());
    }
    Err(precondition(format!("inequivalent arg for {what} '{name}' in vhost '/'")))
}

fn not_found(what: &str, name: &Text<'_>) -> Refusal {
    let text = format!("NOT_FOUND - no {what} '{name}' in vhost '/'");
    // RabbitMQ cuts the text by characters, and then fails to encode it.
    if text.len() > 255 && !text.is_ascii() {
        return Refusal::Connection(BrokerError::INTERNAL_ERROR, "INTERNAL_ERROR".to_owned());
    }
    Refusal::Channel(BrokerError::NOT_FOUND, text)
}

pub(super) fn precondition(text: impl std::fmt::Display) -> Refusal {
    Refusal::Channel(BrokerError::PRECONDITION_FAILED, format!("PRECONDITION_FAILED - {text}"))
}

pub(super) fn not_implemented(text: &str) -> Refusal {
    Refusal::Connection(BrokerError::NOT_IMPLEMENTED, format!("NOT_IMPLEMENTED - {text}"))
}
