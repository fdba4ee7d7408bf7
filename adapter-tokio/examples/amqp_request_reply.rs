//! Request and reply over direct reply-to, which needs no reply queue.
//!
//!     cargo run --features amqp --example amqp_request_reply amqp://localhost

use std::time::Duration;

use tickmq_tokio::Result;
use tickmq_tokio::amqp::{Config, Consumer, Message, Producer, Requeue, Target};

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::args().nth(1).unwrap_or("amqp://localhost".into());
    let client = tickmq_tokio::connect(Config::from_url(&url)?).await?;
    client.declare_queue("example-shout").auto_delete(true).await?;

    // Replies go through the default exchange, to the address in each request.
    let replies = client.producer(Target::exchange("")).await?;
    tokio::spawn(serve(client.consumer("example-shout").await?, replies));

    let requester = client.requester("example-shout").await?.with_timeout(Duration::from_secs(5));
    for word in ["hello", "world"] {
        let reply = requester.request(word).await?;
        println!("{word} -> {}", reply.body().escape_ascii());
    }
    client.close().await
}

async fn serve(mut requests: Consumer, replies: Producer) -> Result<()> {
    while let Some(request) = requests.next().await.transpose()? {
        let Ok(reply) = Message::new(request.body().to_ascii_uppercase()).in_reply_to(&request)
        else {
            request.reject(Requeue::No);
            continue;
        };
        replies.send(reply).await?;
        request.ack();
    }
    Ok(())
}
