//! Every command, alone and on a cluster.

use std::collections::BTreeSet;

use futures_lite::StreamExt;
use tickmq_core::disque::{Counters, Cursor, ErrorCode, JobId, JobState, Pause, Value};
use tickmq_core::{ErrorKind, Fate};
use tickmq_suite::{Outcome, Runtime, scenarios};

use crate::brokers::Broker;
use crate::{millis, seconds};

scenarios!([model, model_cluster, disque_server, disque_server_cluster]:
    a_job_lives_through_every_command,
    queues_can_be_inspected_scanned_and_paused,
    any_bytes_are_data_and_each_refusal_has_its_code,
);

async fn a_job_lives_through_every_command(rt: Runtime, broker: Broker) -> Outcome {
    let client = broker.connect(rt).await?;
    let add =
        client.add_job("mail", "hello").timeout(seconds(3)).retry(seconds(30)).ttl(seconds(600));
    let id = add.max_len(10).await?;
    let shown = client.show(id).await?.unwrap();
    assert_eq!(
        (shown.state, shown.retry, shown.body),
        (JobState::Queued, seconds(30), Some("hello".into()))
    );
    assert_eq!(
        (shown.replicate, shown.nodes_delivered.len()),
        (broker.size() as i64, broker.size())
    );
    assert_eq!(id.origin(), client.hello().await?.id.map(|node| node.prefix()));

    let job = client.get_job(["other", "mail"]).await?.remove(0);
    assert_eq!(
        (job.queue(), job.id(), job.body(), job.counters()),
        (&b"mail"[..], id, &b"hello"[..], None)
    );
    assert_eq!(job.working().await?, seconds(30));
    assert_eq!([client.nack([id]).await?, client.nack([id]).await?], [1, 0]);
    assert_eq!([client.dequeue([id]).await?, client.queue_len("mail").await?], [1, 0]);
    assert_eq!([client.enqueue([id]).await?, client.queue_len("mail").await?], [1, 1]);
    let again = client.get_job(["mail"]).no_hang().with_counters().await?;
    assert_eq!(again[0].counters(), Some(Counters { nacks: 1, additional_deliveries: 1 }));
    assert_eq!([client.ack_job([id]).await?, client.ack_job([]).await?], [1, 0]);
    assert!(client.get_job(["mail"]).timeout(millis(50)).await?.is_empty());

    let lone = || client.add_job("lone", "x").replicate(1).asynchronous(true);
    let (fast, deleted) = (lone().await?, lone().delay(seconds(60)).await?);
    assert_eq!(client.show(deleted).await?.unwrap().state, JobState::Active);
    assert_eq!([client.fast_ack([fast]).await?, client.delete_job([deleted]).await?], [1, 1]);
    assert_eq!([client.show(fast).await?, client.show(deleted).await?], [None, None]);

    // A retry of zero needs no word about copies, on a cluster either.
    assert!(client.add_job("once", "x").retry(seconds(0)).await?.is_at_most_once());
    Ok(client.close().await?)
}

async fn queues_can_be_inspected_scanned_and_paused(rt: Runtime, broker: Broker) -> Outcome {
    let client = broker.connect(rt).await?;
    let adds: Vec<_> = (0..40)
        .map(|n| rt.spawn(client.add_job(format!("q{}", n % 20), "x").into_future()))
        .collect();
    let mut ids = BTreeSet::new();
    for add in adds {
        ids.insert(add.await?);
    }
    let newest = client.add_job("q0", "newest").await?;
    assert_eq!(client.queue_peek("q0", 5).await?.len(), 3);
    assert_eq!(client.queue_peek("q0", -1).await?[0].id(), newest);
    let stat = client.queue_stat("q0").await?.unwrap();
    assert_eq!((stat.len, stat.jobs_in, stat.jobs_out, stat.pause), (3, 3, 0, Pause::None));
    assert_eq!(client.queue_stat("none").await?, None);

    let names: BTreeSet<_> =
        client.scan_queues().count(3).min_len(1).max_len(2).try_collect().await?;
    assert_eq!(names.len(), 19);
    let (scan, mut found) =
        (client.scan_jobs().state(JobState::Queued).count(7), BTreeSet::<JobId>::new());
    let mut cursor = Some(Cursor::START);
    while let Some(at) = cursor {
        let page = scan.page(at).await?;
        found.extend(page.items);
        cursor = page.next;
    }
    assert_eq!(Vec::from_iter(found.symmetric_difference(&ids)), [&newest]);
    let details: Vec<_> =
        client.scan_jobs().queue("q1").busy_loop().details().try_collect().await?;
    assert_eq!(Vec::from_iter(details.into_iter().flat_map(|job| job.queue)), ["q1", "q1"]);
    assert_eq!(client.info("queues").await?.sections.len(), 1);
    assert_eq!(client.info(None).await?.get("disque_version"), Some("1.0-rc1"));

    assert_eq!(client.pause("q0", Pause::In).await?, Pause::In);
    assert_eq!(
        ErrorCode::of(&client.add_job("q0", "x").await.unwrap_err()),
        Some(ErrorCode::Paused)
    );
    assert_eq!(client.pause_everywhere("q0", Pause::Out).await?, Pause::Out);
    assert!(client.get_job(["q0"]).no_hang().await?.is_empty());
    let last = client.on_node(&broker.endpoint(broker.size() - 1))?;
    rt.until(async || last.pause_state("q0").await.unwrap() == Pause::Out).await;
    Ok(client.close().await?)
}

async fn any_bytes_are_data_and_each_refusal_has_its_code(rt: Runtime, broker: Broker) -> Outcome {
    let client = rt.connect(broker.config().connection_name("worker-1")).await?;
    for queue in [&b""[..], b"TIMEOUT", b"a b\r\nQUIT\r\n\xff"] {
        client.add_job(queue, queue).await?;
        let job = client.get_job([queue]).timeout(seconds(5)).await?.remove(0);
        assert_eq!((job.queue(), job.body()), (queue, queue));
    }
    assert!(client.hello().await?.nodes.iter().all(|node| node.host == "127.0.0.1"));
    assert_eq!(client.command("CLIENT", ["GETNAME"]).await?, Value::bulk("worker-1"));
    // Neither of these may spoil the connection that other commands use.
    assert_eq!(client.command("quit", [""; 0]).await?.as_bytes(), Some(&b"OK"[..]));
    assert!(client.command("AUTH", ["wrong"]).await.is_err());

    let unknown: JobId = "D-00000000-AAAAAAAAAAAAAAAAAAAAAAAA-05a1".parse()?;
    client.add_job("full", "x").await?;
    for (error, code, fate) in [
        (
            client.add_job("full", "x").max_len(1).await.unwrap_err(),
            ErrorCode::MaxLen,
            Some(Fate::Rejected),
        ),
        (
            client.add_job("q", "x").replicate(4).await.unwrap_err(),
            ErrorCode::NoReplication,
            Some(Fate::Rejected),
        ),
        (client.working(unknown).await.unwrap_err(), ErrorCode::NoJob, None),
        (client.ack_job(["nope".parse()?]).await.unwrap_err(), ErrorCode::BadId, None),
        (client.command("NOSUCH", ["x"]).await.unwrap_err(), ErrorCode::Generic, None),
    ] {
        assert_eq!(
            (ErrorCode::of(&error), error.fate(), error.endpoint()),
            (Some(code), fate, Some(&broker.endpoint(0)))
        );
    }
    let too_long = client.add_job("q", "x").ttl(seconds(4_000_000_000)).await.unwrap_err();
    assert_eq!((too_long.kind(), too_long.fate()), (ErrorKind::InvalidInput, Some(Fate::NotSent)));
    assert_eq!(client.statistics().recoveries, 0);
    Ok(client.close().await?)
}
