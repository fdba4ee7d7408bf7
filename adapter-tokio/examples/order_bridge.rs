//! A service that moves orders from an AMQP work queue to a super stream, each exactly once.
//!
//! ```text
//! cargo run --features amqp --example order_bridge -- amqp://localhost rabbitmq-stream://localhost orders
//! ```
//!
//! Each message in the queue has the headers `customer`, which picks its partition, and `number`,
//! which rises from one order to the next. An order is acknowledged only once the stream has
//! confirmed it, so none is lost. One that comes again has the same number, so the stream drops it.
//! The service may therefore be killed at any moment; after an error it exits, to be started again.

use std::process::ExitCode;

use tickmq_tokio::amqp::{self, Delivery, Requeue};
use tickmq_tokio::stream::{self, SuperProducer};
use tickmq_tokio::{ErrorKind, Result, StateChanges};

const PARTITIONS: u16 = 3;
const PREFETCH: u16 = 256;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [amqp_url, stream_url, name] = &arguments[..] else {
        eprintln!("usage: order_bridge AMQP_URL STREAM_URL NAME");
        return ExitCode::from(2);
    };
    let Err(error) = bridge(amqp_url, stream_url, name).await else { return ExitCode::SUCCESS };
    eprintln!("order_bridge: {error}");
    ExitCode::FAILURE
}

async fn bridge(amqp_url: &str, stream_url: &str, name: &str) -> Result<()> {
    let queues = tickmq_tokio::connect(amqp::Config::from_url(amqp_url)?).await?;
    let streams = tickmq_tokio::connect(stream::Config::from_url(stream_url)?).await?;
    tokio::spawn(log(queues.state_changes()));
    tokio::spawn(log(streams.state_changes()));

    let (inbox, rejects) = (format!("{name}.in"), format!("{name}.rejected"));
    queues.declare_queue(&rejects).await?;
    // Numbers must reach the stream in order, so a second copy of the service only stands by.
    let queue = queues.declare_queue(&inbox).single_active_consumer();
    queue.dead_letter_exchange("").dead_letter_routing_key(&rejects).await?;
    streams.create_super_stream(name, PARTITIONS).await?;

    let producer = streams.super_producer(name).name("order_bridge").await?;
    let mut consumer = queues.consumer(&inbox).prefetch(PREFETCH).await?;
    println!("moving orders from {inbox} to {name}");

    loop {
        let orders = consumer.next_many(PREFETCH.into()).await;
        if orders.is_empty() {
            return Ok(());
        }
        forward(orders, &producer).await?;
    }
}

/// Sends all the orders before it waits, so that they share one round trip.
async fn forward(orders: Vec<Result<Delivery>>, producer: &SuperProducer) -> Result<()> {
    let mut sent = Vec::new();
    for order in orders {
        let order = order?;
        let Some((customer, number)) = identify(&order) else {
            order.reject(Requeue::No);
            continue;
        };
        match producer.send_with_id(&customer, number, order.body()).await {
            Ok(confirm) => sent.push((confirm, order)),
            Err(error) if error.kind() == ErrorKind::TooLarge => _ = order.reject(Requeue::No),
            Err(error) => return Err(error),
        }
    }
    for (confirm, order) in sent {
        confirm.await?;
        order.ack();
    }
    Ok(())
}

fn identify(order: &Delivery) -> Option<(String, u64)> {
    let properties = order.properties().ok()?;
    let customer = properties.header("customer")?.as_str()?.to_owned();
    Some((customer, properties.header("number")?.as_i64()?.try_into().ok()?))
}

async fn log(mut changes: StateChanges) {
    while let Some(change) = changes.next().await {
        eprintln!("{change}");
    }
}
