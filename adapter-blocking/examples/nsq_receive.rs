//! Takes COUNT messages of a topic and prints them, one a line, waiting for those not yet there.
//!
//!     cargo run --features nsq --example nsq_receive nsq://localhost:4150 numbers 1000
//!
//! The channel is `tickmq` unless another is given. A message is finished only once it is printed.

use std::error::Error;
use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use tickmq_blocking::nsq::{Client, Config};
use tickmq_blocking::{ErrorKind, Wait};

const MAX_IN_FLIGHT: usize = 2500;

fn main() -> ExitCode {
    receive()
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn receive() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (url, topic, count, channel) = match &arguments[..] {
        [url, topic, count] => (url, topic, count, "tickmq"),
        [url, topic, count, channel] => (url, topic, count, channel.as_str()),
        _ => return Err("usage: nsq_receive URL TOPIC COUNT [CHANNEL]".into()),
    };
    let count = count.parse().map_err(|_| format!("COUNT is {count:?}, not a number"))?;

    let client = tickmq_blocking::connect(Config::from_url(url)?).wait()?;
    let printed = print(&client, topic, channel, count);
    // Also after an error, since the close gives back the messages that were not printed.
    let closed = client.close().wait();
    printed.and(closed.map_err(Into::into))
}

fn print(
    client: &Client,
    topic: &str,
    channel: &str,
    mut left: usize,
) -> Result<(), Box<dyn Error>> {
    let mut consumer =
        client.consumer(topic, channel).max_in_flight(left.min(MAX_IN_FLIGHT)).wait()?;
    let mut output = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    while left > 0 {
        let mut printed = Vec::new();
        for delivery in consumer.next_many(left).wait() {
            match delivery {
                Ok(delivery) => {
                    output.write_all(delivery.body())?;
                    output.write_all(b"\n")?;
                    printed.push(delivery);
                }
                Err(error) if error.kind() == ErrorKind::BadMessage => eprintln!("{error}"),
                Err(error) => return Err(error.into()),
            }
        }
        output.flush()?;
        left -= printed.len();
        // Shrinking the window before the slots are freed leaves later messages untouched.
        consumer.control().set_max_in_flight(left.min(MAX_IN_FLIGHT));
        printed.into_iter().for_each(|delivery| _ = delivery.finish());
    }
    Ok(())
}
