//! Topic routing: each queue gets the messages whose routing key matches its pattern.
//!
//!     cargo run --features amqp --example amqp_topics amqp://localhost

use tickmq_tokio::amqp::{Config, ExchangeKind, Message, Target};
use tickmq_tokio::{ErrorKind, Result};

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::args().nth(1).unwrap_or("amqp://localhost".into());
    let client = tickmq_tokio::connect(Config::from_url(&url)?).await?;
    client.declare_exchange("example-logs", ExchangeKind::Topic).auto_delete(true).await?;

    // In a pattern, * stands for one word and # for any number of them.
    let mut queues = Vec::new();
    for pattern in ["*.error", "disk.#"] {
        let queue = client.temporary_queue().await?.name;
        client.bind_queue(&queue, "example-logs").routing_key(pattern).await?;
        queues.push((pattern, queue));
    }

    let producer = client.producer(Target::exchange("example-logs")).await?;
    for key in ["disk.error", "disk.sda.warning", "network.error", "network.info"] {
        match producer.send(Message::new("a log line").routing_key(key)).await?.await {
            Err(error) if error.kind() == ErrorKind::Unroutable => println!("nobody wants {key}"),
            outcome => outcome?,
        }
    }

    for (pattern, queue) in queues {
        while let Some(delivery) = client.get(&queue).await? {
            println!("{pattern} got {}", delivery.routing_key());
            delivery.ack();
        }
    }
    client.close().await
}
