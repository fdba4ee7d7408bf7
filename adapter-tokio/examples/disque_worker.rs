//! A typed worker that moves a job to a dead-letter queue after three attempts.
//!
//!     cargo run --features disque --example disque_worker disque://localhost:7711
//!
//! Disque has no limit on attempts. It counts them, and leaves the rest to the worker.

use std::error::Error;
use std::process::ExitCode;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tickmq_tokio::disque::{BadJob, Client, Config, Job};

const MAX_ATTEMPTS: u32 = 3;

#[derive(Serialize, Deserialize)]
struct Mail {
    to: String,
}

#[tokio::main]
async fn main() -> ExitCode {
    work()
        .await
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn work() -> Result<(), Box<dyn Error>> {
    let url = std::env::args().nth(1).ok_or("usage: disque_worker URL")?;
    let client = tickmq_tokio::connect(Config::from_url(&url)?).await?;
    let queue = client.queue::<Mail>("mail");
    for to in ["ops@example.org", "nobody"] {
        queue.push(&Mail { to: to.to_owned() }).retry(Duration::from_secs(30)).await?;
    }

    // It stops once the queue has been empty for a second.
    while let Some(pulled) = queue.pull(Duration::from_secs(1)).await.transpose() {
        let job = match pulled {
            Ok(job) => job,
            Err(error) => {
                bury(&client, &error.detail::<BadJob>().ok_or(error.clone())?.job).await?;
                continue;
            }
        };
        // A worker that dies sends no NACK. Its attempt shows as an additional delivery.
        if job.nacks() + job.additional_deliveries() >= MAX_ATTEMPTS {
            bury(&client, &job).await?;
            continue;
        }
        queue.processing(&job).await?;
        if job.value.to.contains('@') {
            println!("sent to {}", job.value.to);
            queue.processed(&job).await?;
        } else {
            println!("cannot send to {}", job.value.to);
            queue.failed(&job).await?;
        }
    }
    Ok(client.close().await?)
}

/// The copy comes first, so that a crash in between repeats the job and does not lose it.
async fn bury(client: &Client, job: &Job) -> tickmq_tokio::Result<()> {
    client.add_job("mail.dead", job.body()).await?;
    client.ack_job([job.id()]).await?;
    println!("buried {}", String::from_utf8_lossy(job.body()));
    Ok(())
}
