//! Reads one region's sales, while the broker skips the chunks that hold none of them.
//!
//!     cargo run --example filtering rabbitmq-stream://localhost

use tickmq_tokio::Result;
use tickmq_tokio::stream::{Config, Filter, Message, Offset};

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::args().nth(1).unwrap_or("rabbitmq-stream://localhost".into());
    let client = tickmq_tokio::connect(Config::from_url(&url)?).await?;
    client.create_stream("sales").await?;

    let producer = client.producer("sales").filter_by_property("region").await?;
    for (city, region) in [("Lima", "amer"), ("Oslo", "emea"), ("Seoul", "apac"), ("Cairo", "emea")]
    {
        producer.send(Message::new(city).property("region", region)).await?;
    }
    producer.close().await?;

    // The broker sends whole chunks, so the consumer also checks the property of each message.
    let filter = Filter::by_property("region", ["emea"]);
    let mut consumer = client.consumer("sales").start(Offset::First).filter(filter).await?;
    for _ in 0..2 {
        let delivery = consumer.next().await.expect("the consumer is open")?;
        println!("offset {}: {}", delivery.offset(), String::from_utf8_lossy(delivery.body()));
    }

    client.delete_stream("sales").await?;
    client.close().await
}
