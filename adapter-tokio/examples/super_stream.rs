//! Spreads payments over three partitions by customer. Each customer's stay in order.
//!
//!     cargo run --example super_stream rabbitmq-stream://localhost

use tickmq_tokio::Result;
use tickmq_tokio::stream::{Config, Offset};

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::args().nth(1).unwrap_or("rabbitmq-stream://localhost".into());
    let client = tickmq_tokio::connect(Config::from_url(&url)?).await?;
    client.create_super_stream("payments", 3).await?;

    // The key is hashed. `.routing(..)` picks by binding key or by a function of your own instead.
    let producer = client.super_producer("payments").await?;
    let payments = [("customer-1", 30), ("customer-2", 12), ("customer-3", 7), ("customer-1", 45)];
    for (customer, amount) in payments {
        producer.send(customer, format!("{customer} pays {amount}")).await?;
    }
    producer.close().await?;

    // With `.name(..).single_active()`, the consumers of that name would share the partitions out.
    let mut consumer = client.super_consumer("payments").start(Offset::First).await?;
    for _ in payments {
        let delivery = consumer.next().await.expect("the consumer is open")?;
        println!("{}: {}", delivery.stream(), String::from_utf8_lossy(delivery.body()));
    }

    client.delete_super_stream("payments").await?;
    client.close().await
}
