//! Imports the same rows twice, as after a crash, and the broker stores each once.
//!
//!     cargo run --example deduplication rabbitmq-stream://localhost

use tickmq_tokio::Result;
use tickmq_tokio::stream::{Client, Config, Offset};

const ROWS: [&str; 4] = ["apples", "pears", "plums", "figs"];

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::args().nth(1).unwrap_or("rabbitmq-stream://localhost".into());
    let client = tickmq_tokio::connect(Config::from_url(&url)?).await?;
    client.create_stream("imports").await?;

    import(&client, &ROWS[..2]).await?; // The first run stops half-way.
    import(&client, &ROWS).await?; // The second starts from the top.

    let mut consumer = client.consumer("imports").start(Offset::First).await?;
    for _ in ROWS {
        let delivery = consumer.next().await.expect("the consumer is open")?;
        println!("stored: {}", String::from_utf8_lossy(delivery.body()));
    }
    client.delete_stream("imports").await?;
    client.close().await
}

async fn import(client: &Client, rows: &[&str]) -> Result<()> {
    // The name alone makes resends after a lost connection harmless.
    let producer = client.producer("imports").name("importer").await?;
    println!("last id so far: {:?}", producer.last_publishing_id());
    for (number, row) in (1..).zip(rows) {
        // Ids of your own do the same for a replay: one that is not above the last is dropped.
        producer.send(*row).id(number).await?;
    }
    producer.close().await
}
