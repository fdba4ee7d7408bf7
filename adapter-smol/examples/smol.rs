//! Publishes from one smol task and consumes in another.
//!
//!     cargo run --example smol rabbitmq-stream://localhost

use tickmq_smol::Result;
use tickmq_smol::stream::Config;

fn main() -> Result<()> {
    let url = std::env::args().nth(1).unwrap_or("rabbitmq-stream://localhost".into());
    smol::block_on(async {
        let client = tickmq_smol::connect(Config::from_url(&url)?).await?;
        client.create_stream("greetings").await?;

        // A consumer starts with the next message to be written, unless told otherwise.
        let mut consumer = client.consumer("greetings").await?;
        let producer = client.producer("greetings").await?;
        let publishing = smol::spawn(async move { producer.send("hello, smol").await?.await });

        if let Some(delivery) = consumer.next().await {
            println!("{}", String::from_utf8_lossy(delivery?.body()));
        }
        publishing.await?;
        client.close().await
    })
}
