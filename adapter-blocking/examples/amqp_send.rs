//! Publishes each line of standard input, and exits 0 only when the broker has confirmed them all.
//!
//!     seq 1000 | cargo run --features amqp --example amqp_send amqp://localhost numbers

use std::error::Error;
use std::io::{self, BufRead};
use std::process::ExitCode;

use tickmq_blocking::Wait;
use tickmq_blocking::amqp::Config;

fn main() -> ExitCode {
    send()
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn send() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [url, queue] = &arguments[..] else { return Err("usage: amqp_send URL QUEUE".into()) };

    let client = tickmq_blocking::connect(Config::from_url(url)?).wait()?;
    client.declare_queue(queue).wait()?;
    let producer = client.producer(queue).wait()?;

    let (mut input, mut line, mut sent) = (io::stdin().lock(), Vec::new(), Ok(()));
    while sent.is_ok() && input.read_until(b'\n', &mut line)? > 0 {
        let body = line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n")).unwrap_or(&line);
        // This waits for room, not for the confirm. `close` reports any confirm that fails.
        sent = producer.send(body).wait().map(drop);
        line.clear();
    }
    Ok(client.close().wait().and(sent)?)
}
