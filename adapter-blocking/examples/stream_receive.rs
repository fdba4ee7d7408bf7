//! Prints the first COUNT messages of a stream, one a line, and waits for those not yet there.
//!
//!     cargo run --example stream_receive rabbitmq-stream://localhost numbers 1000

use std::error::Error;
use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use tickmq_blocking::stream::{Config, Offset};
use tickmq_blocking::{ErrorKind, Wait};

fn main() -> ExitCode {
    receive()
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn receive() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [url, stream, count] = &arguments[..] else {
        return Err("usage: stream_receive URL STREAM COUNT".into());
    };
    let mut left: usize = count.parse().map_err(|_| format!("COUNT is {count:?}, not a number"))?;

    let client = tickmq_blocking::connect(Config::from_url(url)?).wait()?;
    let mut consumer = client.consumer(stream).start(Offset::First).wait()?;

    let mut output = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    while left > 0 {
        // Takes what has arrived, so the output is flushed whenever there may be a wait.
        for delivery in consumer.next_many(left.min(4096)).wait() {
            match delivery {
                Ok(delivery) => {
                    output.write_all(delivery.body())?;
                    output.write_all(b"\n")?;
                    left -= 1;
                }
                Err(error) if error.kind() == ErrorKind::BadMessage => eprintln!("{error}"),
                Err(error) => return Err(error.into()),
            }
        }
        output.flush()?;
    }
    Ok(client.close().wait()?)
}
