//! Prints COUNT jobs of a queue, one a line, and acknowledges each once it is printed.
//!
//!     cargo run --features disque --example disque_receive disque://localhost:7711 numbers 1000

use std::error::Error;
use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use tickmq_blocking::disque::{Client, Config};
use tickmq_blocking::{ErrorKind, Wait};

fn main() -> ExitCode {
    receive()
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn receive() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [url, queue, count] = &arguments[..] else {
        return Err("usage: disque_receive URL QUEUE COUNT".into());
    };
    let count = count.parse().map_err(|_| format!("COUNT is {count:?}, not a number"))?;

    let client = tickmq_blocking::connect(Config::from_url(url)?).wait()?;
    let printed = print(&client, queue, count);
    // Also after a failure, this sends the acknowledgements and gives unread jobs back.
    let closed = client.close().wait();
    printed.and(closed.map_err(Into::into))
}

fn print(client: &Client, queue: &str, mut left: u64) -> Result<(), Box<dyn Error>> {
    let mut output = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    // No job beyond COUNT is fetched, so another consumer is needed only after a bad one.
    while left > 0 {
        let mut consumer = client.consumer(queue).total_jobs(left).wait()?;
        // Takes what has arrived, so the output is flushed whenever there may be a wait.
        while let jobs = consumer.next_many(4096).wait()
            && !jobs.is_empty()
        {
            for job in &jobs {
                match job {
                    Ok(job) => {
                        output.write_all(job.body())?;
                        output.write_all(b"\n")?;
                        left -= 1;
                    }
                    Err(error) if error.kind() == ErrorKind::BadMessage => eprintln!("{error}"),
                    Err(error) => return Err(error.clone().into()),
                }
            }
            output.flush()?;
            jobs.iter().flatten().try_for_each(|job| job.ack())?;
        }
    }
    Ok(())
}
