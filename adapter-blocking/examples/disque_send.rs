//! Adds each line of standard input as a job, and exits 0 only when all are confirmed.
//!
//!     seq 1000 | cargo run --features disque --example disque_send disque://localhost:7711 numbers

use std::error::Error;
use std::io::{self, BufRead};
use std::process::ExitCode;

use tickmq_blocking::Wait;
use tickmq_blocking::disque::Config;

fn main() -> ExitCode {
    send()
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn send() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [url, queue] = &arguments[..] else { return Err("usage: disque_send URL QUEUE".into()) };

    let client = tickmq_blocking::connect(Config::from_url(url)?).wait()?;
    let producer = client.producer(queue).wait()?;

    let (mut input, mut line) = (io::stdin().lock(), Vec::new());
    while input.read_until(b'\n', &mut line)? > 0 {
        let body = line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n")).unwrap_or(&line);
        // This waits for room, not for the confirm. `close` reports any confirm that fails.
        if let Err(error) = producer.send(body).wait() {
            // The lines before this one are still seen through.
            client.close().wait()?;
            return Err(error.into());
        }
        line.clear();
    }
    Ok(client.close().wait()?)
}
