//! Prints COUNT messages of a queue, one a line, and acknowledges each once it is written out.
//!
//!     cargo run --features amqp --example amqp_receive amqp://localhost numbers 1000

use std::error::Error;
use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use tickmq_blocking::Wait;
use tickmq_blocking::amqp::Config;

fn main() -> ExitCode {
    receive()
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn receive() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [url, queue, count] = &arguments[..] else {
        return Err("usage: amqp_receive URL QUEUE COUNT".into());
    };
    let mut left: usize = count.parse().map_err(|_| format!("COUNT is {count:?}, not a number"))?;

    let client = tickmq_blocking::connect(Config::from_url(url)?).wait()?;
    client.declare_queue(queue).wait()?;
    let mut consumer = client.consumer(queue).wait()?;

    let mut output = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    let mut written = Vec::new();
    while left > 0 {
        // Takes what has arrived, so the output is flushed whenever there may be a wait.
        let arrived = consumer.next_many(left).wait();
        let outcome = arrived.into_iter().try_for_each(|delivery| -> Result<(), Box<dyn Error>> {
            let delivery = delivery?;
            output.write_all(delivery.body())?;
            output.write_all(b"\n")?;
            written.push(delivery);
            Ok(())
        });
        output.flush()?;
        left -= written.len();
        written.drain(..).for_each(|delivery| _ = delivery.ack());
        outcome?;
    }
    // Messages that arrived beyond COUNT go back to the queue.
    Ok(client.close().wait()?)
}
