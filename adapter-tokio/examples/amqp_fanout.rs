//! Publish and subscribe: a fanout exchange copies each message to every subscriber's own queue.
//!
//!     cargo run --features amqp --example amqp_fanout amqp://localhost

use tickmq_tokio::Result;
use tickmq_tokio::amqp::{Config, ExchangeKind, Target};

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::args().nth(1).unwrap_or("amqp://localhost".into());
    let client = tickmq_tokio::connect(Config::from_url(&url)?).await?;
    client.declare_exchange("example-news", ExchangeKind::Fanout).auto_delete(true).await?;

    let mut subscribers = Vec::new();
    for name in ["mail", "archive"] {
        // The queue goes with its consumer, and comes back with its binding after a reconnection.
        let queue = client.temporary_queue().await?.name;
        client.bind_queue(&queue, "example-news").await?;
        subscribers.push((name, client.consumer(queue).await?));
    }

    // News that nobody subscribes to is no error, so it need not be routable.
    let producer = client.producer(Target::exchange("example-news")).mandatory(false).await?;
    producer.send("the bridge is open").await?.await?;

    for (name, consumer) in &mut subscribers {
        if let Some(delivery) = consumer.next().await.transpose()? {
            println!("{name}: {}", delivery.body().escape_ascii());
            delivery.ack();
        }
    }
    client.close().await
}
