//! A named consumer stops, and its next run resumes after the last message that it finished.
//!
//!     cargo run --example offset_tracking rabbitmq-stream://localhost

use tickmq_tokio::Result;
use tickmq_tokio::stream::{Config, Offset};

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::args().nth(1).unwrap_or("rabbitmq-stream://localhost".into());
    let client = tickmq_tokio::connect(Config::from_url(&url)?).await?;
    client.create_stream("invoices").await?;
    let producer = client.producer("invoices").await?;
    producer.send_batch(["January", "February", "March", "April"]).await.await?;

    for run in 1..=2 {
        // `start` counts only until an offset is stored under the name.
        let mut consumer = client.consumer("invoices").name("billing").start(Offset::First).await?;
        for _ in 0..2 {
            let delivery = consumer.next().await.expect("the consumer is open")?;
            println!("run {run} bills {}", String::from_utf8_lossy(delivery.body()));
            // Without this the message would come again.
            delivery.done();
        }
        // The offset is stored now, and otherwise every 10,000 messages or 5 seconds.
        consumer.close().await?;
    }

    client.delete_stream("invoices").await?;
    client.close().await
}
