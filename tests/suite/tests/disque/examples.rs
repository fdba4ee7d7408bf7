//! The examples, run as programs.

use tickmq_suite::programs::{Run, example};
use tickmq_suite::{Outcome, Runtime, scenarios};

use crate::brokers::Broker;

scenarios!([model, disque_server] on [blocking]: lines_go_through_as_bytes, the_worker_buries_what_keeps_failing);

async fn lines_go_through_as_bytes(rt: Runtime, broker: Broker) -> Outcome {
    let url = broker.url();
    example("disque_send").args([&url, "q"]).run(b"one\r\n\n\xff two\nleft\nlast").success();
    let received = example("disque_receive").args([&url, "q", "3"]).run(b"");
    received.success();
    assert_eq!(received.stdout, b"one\n\n\xff two\n");
    let client = broker.connect(rt).await?;
    assert_eq!(client.info("jobs").await?.get("registered_jobs"), Some("2"));
    assert_eq!(example("disque_receive").args([&url, "q", "2"]).run(b"").success(), "left\nlast\n");

    client.pause("q", tickmq_core::disque::Pause::In).await?;
    assert!(
        example("disque_send")
            .args([&url, "q"])
            .run(b"a\nb\n")
            .failure()
            .contains("2 sends failed")
    );
    assert!(
        example("disque_receive").args([&url, "q", "many"]).run(b"").failure().contains("COUNT")
    );
    Ok(())
}

async fn the_worker_buries_what_keeps_failing(rt: Runtime, broker: Broker) -> Outcome {
    let client = broker.connect(rt).await?;
    client.add_job("mail", "not json").await?;
    let output = example("disque_worker").arg(broker.url()).run(b"").success();
    assert_eq!(["sent to ops", "cannot send"].map(|line| output.matches(line).count()), [1, 3]);
    let dead = client.queue_peek("mail.dead", 9).await?;
    assert_eq!(
        Vec::from_iter(dead.iter().map(|job| job.body())),
        [&b"not json"[..], br#"{"to":"nobody"}"#]
    );
    Ok(())
}
