//! Declaring, binding and deleting exchanges and queues.

use std::time::Duration;

use super::{Builder, Client};
use crate::Operation;
use crate::amqp::options::in_seconds;
use crate::amqp::{
    Answer, Binding, Destination, Exchange, ExchangeKind, Overflow, Queue, QueueInfo, Request,
    Value,
};
use crate::rabbitmq::LeaderLocator;

/// The conditions on deleting a queue.
#[derive(Debug, Clone)]
pub struct QueueDeletion {
    name: String,
    if_unused: bool,
    if_empty: bool,
}

/// The condition on deleting an exchange.
#[derive(Debug, Clone)]
pub struct ExchangeDeletion {
    name: String,
    if_unused: bool,
}

/// A binding to add or to remove.
#[derive(Debug, Clone)]
pub struct BindingChange {
    binding: Binding,
    request: fn(Binding) -> Request,
}

impl Client {
    /// Creates a durable queue, or checks that it exists with the same settings.
    pub fn declare_queue(&self, name: impl Into<String>) -> Builder<Queue> {
        self.build(Queue::new(name))
    }

    /// Creates a queue that the broker names, only this client consumes, and goes with its consumer.
    ///
    /// After a reconnection it has a new name, but this client still knows it by its first.
    pub fn temporary_queue(&self) -> Builder<Queue> {
        self.build(Queue::temporary())
    }

    /// Counts a queue's messages and consumers. It fails if the queue does not exist.
    pub fn inspect_queue(&self, name: impl Into<String>) -> Operation<QueueInfo> {
        self.request(Request::InspectQueue(name.into()), queue_info)
    }

    /// Drops the messages that wait in a queue, and counts them.
    pub fn purge_queue(&self, name: impl Into<String>) -> Operation<u32> {
        self.request(Request::PurgeQueue(name.into()), count)
    }

    /// Deletes a queue if it exists, and counts the messages that went with it.
    pub fn delete_queue(&self, name: impl Into<String>) -> Builder<QueueDeletion> {
        self.build(QueueDeletion { name: name.into(), if_unused: false, if_empty: false })
    }

    /// Creates a durable exchange, or checks that it exists with the same settings.
    pub fn declare_exchange(
        &self,
        name: impl Into<String>,
        kind: ExchangeKind,
    ) -> Builder<Exchange> {
        self.build(Exchange::new(name, kind))
    }

    /// Fails unless the exchange exists.
    pub fn check_exchange(&self, name: impl Into<String>) -> Operation<()> {
        self.request(Request::CheckExchange(name.into()), drop)
    }

    /// Deletes an exchange if it exists.
    pub fn delete_exchange(&self, name: impl Into<String>) -> Builder<ExchangeDeletion> {
        self.build(ExchangeDeletion { name: name.into(), if_unused: false })
    }

    /// Has `queue` receive from `exchange`.
    pub fn bind_queue(
        &self,
        queue: impl Into<String>,
        exchange: impl Into<String>,
    ) -> Builder<BindingChange> {
        self.change(Request::Bind, Destination::Queue(queue.into()), exchange)
    }

    /// Removes a queue's binding. Give it the routing key and arguments that the binding has.
    pub fn unbind_queue(
        &self,
        queue: impl Into<String>,
        exchange: impl Into<String>,
    ) -> Builder<BindingChange> {
        self.change(Request::Unbind, Destination::Queue(queue.into()), exchange)
    }

    /// Has the exchange `destination` receive from the exchange `source`.
    pub fn bind_exchange(
        &self,
        destination: impl Into<String>,
        source: impl Into<String>,
    ) -> Builder<BindingChange> {
        self.change(Request::Bind, Destination::Exchange(destination.into()), source)
    }

    /// Removes a binding between exchanges. Give it the routing key and arguments that it has.
    pub fn unbind_exchange(
        &self,
        destination: impl Into<String>,
        source: impl Into<String>,
    ) -> Builder<BindingChange> {
        self.change(Request::Unbind, Destination::Exchange(destination.into()), source)
    }

    /// The name that a queue has now, for telling it to others. It differs from `first_name` once
    /// a queue that the broker named has been restored.
    pub fn queue_name(&self, first_name: &str) -> String {
        self.handle.with(|core| core.machine.queue_name(first_name).to_owned())
    }

    /// Stops restoring a queue and its bindings, as when someone else has deleted it.
    pub fn forget_queue(&self, name: &str) {
        self.handle.with(|core| core.machine.forget_queue(name));
    }

    /// Stops restoring an exchange and its bindings.
    pub fn forget_exchange(&self, name: &str) {
        self.handle.with(|core| core.machine.forget_exchange(name));
    }

    fn change(
        &self,
        request: fn(Binding) -> Request,
        to: Destination,
        from: impl Into<String>,
    ) -> Builder<BindingChange> {
        self.build(BindingChange { binding: Binding::new(to, from), request })
    }

    fn request<T: 'static>(&self, request: Request, read: fn(Answer) -> T) -> Operation<T> {
        self.ask(move |machine, now| machine.request(now, request), read)
    }
}

/// The setters that queues and exchanges have in common.
macro_rules! declaration_setters {
    () => {
        /// Whether it survives a restart of the broker. On by default.
        pub fn durable(self, durable: bool) -> Self {
            self.set(|settings| settings.durable = durable)
        }

        /// Has the broker delete it once its last consumer, or for an exchange binding, has gone.
        pub fn auto_delete(self, auto_delete: bool) -> Self {
            self.set(|settings| settings.auto_delete = auto_delete)
        }

        /// Whether to declare it again, with its bindings, after a reconnection. On by default.
        pub fn recover(self, recover: bool) -> Self {
            self.set(|settings| settings.recover = recover)
        }

        /// Sets any argument.
        pub fn argument<'v>(self, name: &str, value: impl Into<Value<'v>>) -> Self {
            self.set(|settings| settings.arguments.insert(name, value))
        }
    };
}

impl Builder<Queue> {
    declaration_setters!();

    /// Lets only this client consume it, and has it go with the connection.
    pub fn exclusive(self, exclusive: bool) -> Self {
        self.set(|queue| queue.exclusive = exclusive)
    }

    /// Makes it a classic queue, whatever the virtual host's default.
    pub fn classic(self) -> Self {
        self.argument("x-queue-type", "classic")
    }

    /// Makes it a quorum queue, which is replicated. By default the broker dead-letters or drops a
    /// message after 20 redeliveries: see [`delivery_limit`](Self::delivery_limit).
    pub fn quorum(self) -> Self {
        self.argument("x-queue-type", "quorum")
    }

    /// Makes it a stream: a log that consuming does not empty.
    pub fn stream(self) -> Self {
        self.argument("x-queue-type", "stream")
    }

    /// How long a message may wait in it.
    pub fn message_ttl(self, time_to_live: Duration) -> Self {
        self.number("x-message-ttl", millis(time_to_live))
    }

    /// Has the broker delete it after it has gone unused for this long.
    pub fn expires(self, unused_for: Duration) -> Self {
        self.number("x-expires", millis(unused_for))
    }

    /// The most messages that it holds.
    pub fn max_length(self, messages: u64) -> Self {
        self.number("x-max-length", messages)
    }

    /// The most bytes of bodies that it holds.
    pub fn max_length_bytes(self, bytes: u64) -> Self {
        self.number("x-max-length-bytes", bytes)
    }

    /// What it does when full.
    pub fn overflow(self, overflow: Overflow) -> Self {
        self.argument("x-overflow", overflow)
    }

    /// Where rejected, expired and dropped messages go.
    pub fn dead_letter_exchange(self, exchange: &str) -> Self {
        self.argument("x-dead-letter-exchange", exchange)
    }

    /// The routing key that dead-lettered messages get instead of their own.
    pub fn dead_letter_routing_key(self, key: &str) -> Self {
        self.argument("x-dead-letter-routing-key", key)
    }

    /// Has a quorum queue keep a dead-lettered message until its new queue has confirmed it. The
    /// broker needs [`Overflow::RejectPublish`] for that, so it is set too.
    pub fn dead_letter_at_least_once(self) -> Self {
        self.argument("x-dead-letter-strategy", "at-least-once").overflow(Overflow::RejectPublish)
    }

    /// Delivers to one consumer at a time, and to the next when that one goes.
    pub fn single_active_consumer(self) -> Self {
        self.argument("x-single-active-consumer", true)
    }

    /// How long a delivery may stay unsettled before the broker takes it back.
    pub fn consumer_timeout(self, timeout: Duration) -> Self {
        self.number("x-consumer-timeout", millis(timeout))
    }

    /// Gives a classic queue the priorities up to this one.
    pub fn max_priority(self, priority: u8) -> Self {
        self.number("x-max-priority", priority)
    }

    /// How often a quorum queue redelivers a message, or with `None` without limit.
    pub fn delivery_limit(self, redeliveries: Option<u32>) -> Self {
        self.argument("x-delivery-limit", redeliveries.map_or(-1, i64::from))
    }

    /// How many replicas a quorum queue starts with.
    pub fn quorum_group_size(self, replicas: u16) -> Self {
        self.number("x-quorum-initial-group-size", replicas)
    }

    /// Where its leader starts.
    pub fn leader_locator(self, locator: LeaderLocator) -> Self {
        self.argument("x-queue-leader-locator", locator.name())
    }

    /// How long a stream keeps messages.
    pub fn max_age(self, age: Duration) -> Self {
        self.argument("x-max-age", in_seconds(age))
    }

    /// The size of a stream's files, which is the unit in which it drops old messages.
    pub fn max_segment_bytes(self, bytes: u64) -> Self {
        self.number("x-stream-max-segment-size-bytes", bytes)
    }

    /// The size of a stream's Bloom filters, from 16 to 255.
    pub fn filter_bytes(self, bytes: u8) -> Self {
        self.number("x-stream-filter-size-bytes", bytes)
    }

    /// How many replicas a stream starts with.
    pub fn initial_cluster_size(self, replicas: u16) -> Self {
        self.number("x-initial-cluster-size", replicas)
    }

    fn number(self, name: &str, number: impl TryInto<i64>) -> Self {
        self.argument(name, number.try_into().unwrap_or(i64::MAX))
    }
}

impl Builder<Exchange> {
    declaration_setters!();

    /// Lets only other exchanges publish to it.
    pub fn internal(self, internal: bool) -> Self {
        self.set(|exchange| exchange.internal = internal)
    }

    /// Where the messages go that it cannot route.
    pub fn alternate_exchange(self, exchange: &str) -> Self {
        self.argument("alternate-exchange", exchange)
    }
}

impl Builder<BindingChange> {
    /// The key, or for a topic exchange the pattern, that messages must match. Empty by default.
    pub fn routing_key(self, key: impl Into<String>) -> Self {
        self.set(|change| change.binding.routing_key = key.into())
    }

    /// Sets any argument. For a headers exchange, each is a header that messages must have.
    pub fn argument<'v>(self, name: &str, value: impl Into<Value<'v>>) -> Self {
        self.set(|change| change.binding.arguments.insert(name, value))
    }

    /// Has a headers exchange be content with any one of the headers, instead of all.
    pub fn match_any(self) -> Self {
        self.argument("x-match", "any")
    }
}

impl Builder<QueueDeletion> {
    /// Fails if it has consumers. Quorum queues do not support this.
    pub fn if_unused(self) -> Self {
        self.set(|deletion| deletion.if_unused = true)
    }

    /// Fails if it has messages. Quorum queues do not support this.
    pub fn if_empty(self) -> Self {
        self.set(|deletion| deletion.if_empty = true)
    }
}

impl Builder<ExchangeDeletion> {
    /// Fails if anything is bound to it.
    pub fn if_unused(self) -> Self {
        self.set(|deletion| deletion.if_unused = true)
    }
}

macro_rules! requests {
    ($($settings:ty => $output:ty, $read:expr, |$value:pat_param| $request:expr;)*) => {$(
        impl IntoFuture for Builder<$settings> {
            type Output = crate::Result<$output>;
            type IntoFuture = Operation<$output>;

            fn into_future(self) -> Self::IntoFuture {
                let $value = self.settings;
                self.client.request($request, $read)
            }
        }
    )*};
}

requests! {
    Queue => QueueInfo, queue_info, |queue| Request::DeclareQueue(queue);
    Exchange => (), drop, |exchange| Request::DeclareExchange(exchange);
    BindingChange => (), drop, |BindingChange { binding, request }| request(binding);
    QueueDeletion => u32, count, |QueueDeletion { name, if_unused, if_empty }| {
        Request::DeleteQueue { name, if_unused, if_empty }
    };
    ExchangeDeletion => (), drop, |ExchangeDeletion { name, if_unused }| {
        Request::DeleteExchange { name, if_unused }
    };
}

fn millis(duration: Duration) -> u128 {
    duration.as_nanos().div_ceil(1_000_000)
}

fn queue_info(answer: Answer) -> QueueInfo {
    let Answer::Queue(info) = answer else { unreachable!("only declare-ok answers a declare") };
    info
}

fn count(answer: Answer) -> u32 {
    let Answer::Count(count) = answer else { unreachable!("a purge or delete is given a count") };
    count
}
