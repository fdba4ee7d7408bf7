//! Publishes a batch on async-std, and reads it through the consumer's `Stream`.
//!
//!     cargo run -p tickmq-smol --features async-std --example async_std rabbitmq-stream://localhost

use async_std::stream::StreamExt;
use tickmq_smol::Result;
use tickmq_smol::stream::Config;

fn main() -> Result<()> {
    let url = std::env::args().nth(1).unwrap_or("rabbitmq-stream://localhost".into());
    async_std::task::block_on(async {
        let client = tickmq_smol::async_std::connect(Config::from_url(&url)?).await?;
        client.create_stream("countdown").await?;
        let mut deliveries = client.consumer("countdown").await?.take(3);

        let producer = client.producer("countdown").await?;
        let confirms = producer.send_batch(["three", "two", "one"]).await;
        confirms.await?;

        while let Some(delivery) = deliveries.next().await {
            println!("{}", String::from_utf8_lossy(delivery?.body()));
        }
        client.close().await
    })
}
