//! A worker that finds its nsqd through nsqlookupd and handles up to 50 messages at once.
//!
//!     cargo run --features nsq --example nsq_discovery nsqlookupd://one:4161,two:4161 jobs workers

use std::error::Error;
use std::process::ExitCode;

use tickmq_tokio::ErrorKind;
use tickmq_tokio::nsq::{Abandoned, AutoTouch, Config, Delivery};

#[tokio::main]
async fn main() -> ExitCode {
    work()
        .await
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn work() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [url, topic, channel] = &arguments[..] else {
        return Err("usage: nsq_discovery LOOKUPD_URL TOPIC CHANNEL".into());
    };

    let client = tickmq_tokio::connect(Config::from_url(url)?).await?;
    let mut changes = client.state_changes();
    tokio::spawn(async move {
        while let Some(change) = changes.next().await {
            eprintln!("{change}");
        }
    });

    let mut consumer = client
        .consumer(topic, channel)
        .max_in_flight(50)
        .auto_touch(AutoTouch::All)
        .max_attempts(5)
        .await?;
    while let Some(delivery) = consumer.next().await {
        match delivery {
            // `max_in_flight` bounds the number of these tasks.
            Ok(delivery) => drop(tokio::spawn(handle(delivery))),
            Err(error) if error.kind() == ErrorKind::BadMessage => {
                let body = error.detail::<Abandoned>().map(|message| &message.body);
                eprintln!("{error}; its body: {body:?}");
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

async fn handle(delivery: Delivery) {
    match str::from_utf8(delivery.body()) {
        Ok(text) => {
            println!("{}: {text}", delivery.nsqd());
            delivery.finish()
        }
        Err(_) => delivery.requeue(),
    };
}
