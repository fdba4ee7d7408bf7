//! Creates a stream, publishes 100,000 messages with confirms, reads them back and checks them.
//!
//! ```text
//! cargo run --release --example quickstart [-- rabbitmq-stream://guest:guest@localhost]
//! ```
//!
//! Without a URL it starts an in-memory broker, so there is nothing to install.

use std::error::Error;
use std::process::ExitCode;
use std::time::{Duration, Instant, SystemTime};

use tickmq_sim::Embedded;
use tickmq_sim::stream::Cluster;
use tickmq_tokio::stream::{Client, Config, Offset};

const MESSAGES: u32 = 100_000;

type Outcome = Result<(), Box<dyn Error>>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let outcome = match std::env::args().nth(1) {
        Some(url) => run(&url).await,
        None => run_embedded().await,
    };
    outcome.map_or_else(
        |error| {
            eprintln!("quickstart: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

async fn run_embedded() -> Outcome {
    let broker = Embedded::start(Cluster::new(1))?;
    println!("No URL was given, so this runs on an embedded in-memory broker, not on RabbitMQ.");
    run(&broker.url()).await
}

async fn run(url: &str) -> Outcome {
    let client = tickmq_tokio::connect(Config::from_url(url)?).await?;
    let stream = format!("quickstart-{}", SystemTime::UNIX_EPOCH.elapsed()?.as_micros());
    client.create_stream(&stream).await?;
    let outcome = publish_and_read(&client, &stream).await;
    let deleted = client.delete_stream(&stream).await;
    outcome?;
    deleted?;
    Ok(client.close().await?)
}

async fn publish_and_read(client: &Client, stream: &str) -> Outcome {
    // With a name, a message that has to be resent is still stored once.
    let producer = client.producer(stream).name("quickstart").await?;
    let start = Instant::now();
    for number in 0..MESSAGES {
        producer.send(body(number)).await?; // waits only for room in the window
    }
    producer.close().await?; // waits for every confirm
    report("Published and confirmed", start);

    let start = Instant::now();
    let mut consumer = client.consumer(stream).start(Offset::First).await?;
    for number in 0..MESSAGES {
        let delivery = consumer.next_timeout(Duration::from_secs(30)).await;
        if delivery.ok_or("the consumer ended early")??.body() != body(number).as_bytes() {
            return Err(format!("message {number} is not the one that was sent").into());
        }
    }
    report("Read back and checked", start);
    Ok(consumer.close().await?)
}

fn body(number: u32) -> String {
    format!("message {number}")
}

fn report(what: &str, start: Instant) {
    let rate = f64::from(MESSAGES) / start.elapsed().as_secs_f64();
    println!("{what} {MESSAGES} messages in {:.1?}: {rate:.0} a second", start.elapsed());
}
