//! Publishes each line of standard input, and exits 0 only when nsqd has confirmed them all.
//!
//!     seq 1000 | cargo run --features nsq --example nsq_send nsq://localhost:4150 numbers
//!
//! NSQ has no empty message, so an empty line is an error. The other lines are still sent.

use std::error::Error;
use std::io::{self, BufRead};
use std::process::ExitCode;

use tickmq_blocking::nsq::Config;
use tickmq_blocking::{ErrorKind, Wait};

fn main() -> ExitCode {
    send()
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn send() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [url, topic] = &arguments[..] else { return Err("usage: nsq_send URL TOPIC".into()) };

    let client = tickmq_blocking::connect(Config::from_url(url)?).wait()?;
    let producer = client.producer(topic).wait()?;

    let (mut input, mut line) = (io::stdin().lock(), Vec::new());
    let (mut number, mut refused, mut first_refusal) = (0_u64, 0_u64, None);
    while input.read_until(b'\n', &mut line)? > 0 {
        number += 1;
        let body = line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n")).unwrap_or(&line);
        // This waits for room, not for the confirm. `close` reports any confirm that fails.
        match producer.send(body).wait() {
            Ok(_) => {}
            Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::TooLarge) => {
                refused += 1;
                first_refusal.get_or_insert_with(|| format!("line {number}: {error}"));
            }
            Err(error) => return Err(client.close().wait().err().unwrap_or(error).into()),
        }
        line.clear();
    }
    client.close().wait()?;
    first_refusal.map_or(Ok(()), |first| {
        Err(format!("{refused} of {number} lines were refused; {first}").into())
    })
}
