//! Two consumers share a name. One works, and the other takes over exactly where it stops.
//!
//!     cargo run --example single_active_consumer rabbitmq-stream://localhost

use tickmq_tokio::Result;
use tickmq_tokio::stream::{Config, Offset, Resume};

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::args().nth(1).unwrap_or("rabbitmq-stream://localhost".into());
    let client = tickmq_tokio::connect(Config::from_url(&url)?).await?;
    client.create_stream("parcels").await?;
    let producer = client.producer("parcels").await?;
    producer.send_batch(["books", "shoes", "tea", "tools"]).await.await?;

    // These would usually be two processes.
    let member =
        || client.consumer("parcels").name("shipping").start(Offset::First).single_active();
    let first = member().await?;
    // A handler is optional. It hears of each change of role, and may choose where to start.
    let second = member()
        .on_update(async |update| {
            println!("second is active: {}", update.is_active);
            Resume::Stored
        })
        .await?;

    for (who, mut consumer) in [("first", first), ("second", second)] {
        for _ in 0..2 {
            let delivery = consumer.next().await.expect("the consumer is open")?;
            println!("{who} ships {}", String::from_utf8_lossy(delivery.body()));
            delivery.done();
        }
        consumer.close().await?;
    }

    client.delete_stream("parcels").await?;
    client.close().await
}
