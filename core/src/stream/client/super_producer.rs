//! The producer of a super stream: one producer for each partition, and a routing between them.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use super::builders::partitions_of;
use super::{Client, Producer, ProducerBuilder};
use crate::handle::lock;
use crate::stream::message::Message;
use crate::stream::{Routing, hash_partition};
use crate::{Confirm, Confirms, Error, ErrorKind, Fate, Operation, Result};

/// Past this many keys the remembered routes are forgotten, and asked for again.
const MAX_ROUTES: usize = 10_000;

/// Publishes to the partitions of a super stream. Clones share it.
///
/// ```
/// # use tickmq_core::stream::Client;
/// # async fn run(client: Client) -> tickmq_core::Result<()> {
/// let invoices = client.super_producer("invoices").name("billing").await?;
/// invoices.send("customer-7", "invoice 1").await?;
/// invoices.close().await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct SuperProducer(Arc<Partitions>);

#[derive(Debug)]
struct Partitions {
    client: Client,
    super_stream: String,
    routing: Routing,
    names: Vec<String>,
    producers: Vec<Producer>,
    routes: Mutex<BTreeMap<String, Arc<[usize]>>>,
}

impl SuperProducer {
    pub(super) async fn open(builder: ProducerBuilder<Routing>) -> Result<Self> {
        let names = partitions_of(&builder.client, &builder.stream).await?;
        let mut producers = Vec::new();
        for opening in names.iter().map(|name| builder.open(name)).collect::<Result<Vec<_>>>()? {
            producers.push(opening.await?);
        }
        let ProducerBuilder { client, stream: super_stream, routing, .. } = builder;
        let routes = Mutex::default();
        Ok(Self(Arc::new(Partitions { client, super_stream, routing, names, producers, routes })))
    }

    /// Sends a message to the partitions for `routing_key`. With none, the error's kind is
    /// [`Unroutable`](ErrorKind::Unroutable).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped before it is ready, the message is not sent; but one for several
    /// partitions may have gone to some.
    pub async fn send(
        &self,
        routing_key: &str,
        message: impl Into<Message<'_>>,
    ) -> Result<RoutedConfirm> {
        self.route_and_send(routing_key, None, message.into()).await
    }

    /// As [`send`](Self::send), with a publishing id of your own. See [`Sending::id`](super::Sending::id).
    ///
    /// Each partition deduplicates for itself, so a replay may start at any earlier message.
    pub async fn send_with_id(
        &self,
        routing_key: &str,
        id: u64,
        message: impl Into<Message<'_>>,
    ) -> Result<RoutedConfirm> {
        self.route_and_send(routing_key, Some(id), message.into()).await
    }

    /// The producer of each partition, in order.
    pub fn partitions(&self) -> &[Producer] {
        &self.0.producers
    }

    /// [Flushes](Producer::flush) every partition.
    pub fn flush(&self) -> Operation<()> {
        Operation::all(self.partitions().iter().map(Producer::flush).collect())
    }

    /// [Closes](Producer::close) every partition.
    pub fn close(&self) -> Operation<()> {
        Operation::all(self.partitions().iter().map(Producer::close).collect())
    }

    async fn route_and_send(
        &self,
        key: &str,
        id: Option<u64>,
        message: Message<'_>,
    ) -> Result<RoutedConfirm> {
        let Partitions { super_stream, routing, names, producers, .. } = &*self.0;
        let route: Arc<[usize]> = match routing {
            Routing::Hash => {
                let producer = &producers[hash_partition(key, producers.len())];
                return Ok(RoutedConfirm::One(producer.send(message).maybe_id(id).await?));
            }
            Routing::Key => {
                self.bound_to(key).await.map_err(|error| error.with_fate(Fate::NotSent))?
            }
            Routing::Custom(choose) => choose(key, &message, names).into(),
        };
        if route.is_empty() || route.iter().any(|&partition| partition >= producers.len()) {
            let error =
                Error::new(ErrorKind::Unroutable, format!("no partition matches the key {key:?}"));
            return Err(error.about(super_stream).with_fate(Fate::NotSent));
        }
        if let [partition] = *route {
            return Ok(RoutedConfirm::One(producers[partition].send(message).maybe_id(id).await?));
        }
        let mut confirms = Vec::with_capacity(route.len());
        for &partition in route.iter() {
            let sent = producers[partition].send(&message).maybe_id(id).await;
            let is_partial = !confirms.is_empty();
            confirms.push(sent.map_err(|error| {
                if is_partial { error.with_fate(Fate::Unknown) } else { error }
            })?);
        }
        Ok(RoutedConfirm::Several(confirms.into()))
    }

    async fn bound_to(&self, key: &str) -> Result<Arc<[usize]>> {
        let Partitions { client, super_stream, names, routes, .. } = &*self.0;
        if let Some(route) = lock(routes).get(key) {
            return Ok(route.clone());
        }
        let streams = client.route(super_stream, key).await?;
        let route: Arc<[usize]> =
            (0..names.len()).filter(|&at| streams.contains(&names[at])).collect();
        let mut routes = lock(routes);
        if routes.len() == MAX_ROUTES {
            routes.clear();
        }
        routes.insert(key.to_owned(), route.clone());
        Ok(route)
    }
}

/// The outcome of a message to a super stream: `Ok` once every partition of its route has it.
#[derive(Debug)]
pub enum RoutedConfirm {
    /// It went to one partition.
    One(Confirm),
    /// It went to several.
    Several(Confirms),
}

impl Future for RoutedConfirm {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        match &mut *self {
            Self::One(confirm) => Pin::new(confirm).poll(cx),
            Self::Several(confirms) => Pin::new(confirms).poll(cx),
        }
    }
}
