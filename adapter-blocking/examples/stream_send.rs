//! Publishes each line of standard input, and exits 0 only when the broker has confirmed them all.
//!
//!     seq 1000 | cargo run --example stream_send rabbitmq-stream://localhost numbers
//!
//! With a producer name, a line that is resent after a lost connection is still stored only once.

use std::error::Error;
use std::io::{self, BufRead};
use std::process::ExitCode;

use tickmq_blocking::stream::Config;
use tickmq_blocking::{ErrorKind, Wait};

fn main() -> ExitCode {
    send()
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn send() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (url, stream, name) = match &arguments[..] {
        [url, stream] => (url, stream, None),
        [url, stream, name] => (url, stream, Some(name)),
        _ => return Err("usage: stream_send URL STREAM [PRODUCER_NAME]".into()),
    };

    let client = tickmq_blocking::connect(Config::from_url(url)?).wait()?;
    if client.metadata(stream).wait().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        client.create_stream(stream).wait()?;
    }
    let producer = match name {
        Some(name) => client.producer(stream).name(name).wait()?,
        None => client.producer(stream).wait()?,
    };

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
