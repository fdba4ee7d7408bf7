//! A work queue with fair dispatch: a worker gets its next job only when it has finished the last.
//!
//!     cargo run --features amqp --example amqp_work_queue amqp://localhost

use std::time::Duration;

use tickmq_tokio::amqp::{Config, Consumer};
use tickmq_tokio::{ErrorKind, Result};

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::args().nth(1).unwrap_or("amqp://localhost".into());
    let client = tickmq_tokio::connect(Config::from_url(&url)?).await?;
    client.declare_queue("example-jobs").await?;

    // With a larger prefetch, jobs would wait for the slow worker while the quick one is idle.
    let slow = tokio::spawn(work(client.consumer("example-jobs").prefetch(1).await?, 400));
    let quick = tokio::spawn(work(client.consumer("example-jobs").prefetch(1).await?, 1));

    let producer = client.producer("example-jobs").await?;
    producer.send_batch((1..=10).map(|number| format!("job {number}"))).await.await?;

    for (name, worker) in [("slow", slow), ("quick", quick)] {
        println!("the {name} worker did {} jobs", worker.await.expect("a worker panicked")?);
    }
    client.delete_queue("example-jobs").await?;
    client.close().await
}

/// Does jobs until none has come for half a second, and counts them.
async fn work(mut jobs: Consumer, millis_each: u64) -> Result<u32> {
    let mut done = 0;
    while let Some(job) = jobs.next_timeout(Duration::from_millis(500)).await {
        let job = match job {
            Err(error) if error.kind() == ErrorKind::Timeout => break,
            job => job?,
        };
        tokio::time::sleep(Duration::from_millis(millis_each)).await;
        // Had the worker died before this line, another would have been given the job.
        job.ack();
        done += 1;
    }
    Ok(done)
}
