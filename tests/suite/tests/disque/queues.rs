//! Typed queues, producers and consumers.

use std::collections::BTreeMap;
use std::time::{Instant, SystemTime};

use tickmq_core::ErrorKind;
use tickmq_core::disque::{BadJob, ErrorCode, Message, Raw};
use tickmq_suite::{Outcome, Runtime, scenarios};

use crate::brokers::Broker;
use crate::{millis, seconds};

scenarios!([model, model_cluster, disque_server, disque_server_cluster]:
    typed_jobs_are_pushed_pulled_and_settled,
    many_jobs_arrive_once_and_in_order,
    giving_up_on_a_fetch_loses_no_job,
);
scenarios!([model, disque_server]: a_scheduled_job_comes_at_its_time_and_a_dropped_one_at_its_retry);

type Mail = BTreeMap<String, u32>;

async fn typed_jobs_are_pushed_pulled_and_settled(rt: Runtime, broker: Broker) -> Outcome {
    let client = broker.connect(rt).await?;
    let (queue, raw) =
        (client.queue::<Mail>("mail"), client.queue::<Vec<u8>>("mail").marshaler(Raw));
    let mail = Mail::from([("to".to_owned(), 7)]);
    let id = queue.push(&mail).retry(seconds(40)).await?;
    let job = queue.pull(None).await?.unwrap();
    assert_eq!((&job.value, job.id(), job.body()), (&mail, id, &br#"{"to":7}"#[..]));
    assert_eq!(queue.processing(&job).await?, seconds(40));
    queue.failed(&job).await?;
    let job = queue.pull(seconds(5)).await?.unwrap();
    assert_eq!((job.nacks(), job.additional_deliveries()), (1, 0));
    queue.processed(&job).await?;
    assert!(queue.pull(millis(20)).await?.is_none());

    let bad_id = raw.push(&b"not json".to_vec()).await?;
    queue.push(&mail).await?;
    let mut jobs = queue.jobs().await?;
    let error = jobs.next().await.unwrap().unwrap_err();
    let bad = &error.detail::<BadJob>().unwrap().job;
    assert_eq!(
        (error.kind(), bad.id(), bad.body()),
        (ErrorKind::BadMessage, bad_id, &b"not json"[..])
    );
    assert_eq!(jobs.next().await.unwrap()?.value, mail);
    queue.failed(bad).await?;
    jobs.close().await?;
    assert_eq!(raw.pull(seconds(5)).await?.unwrap().value, b"not json");
    Ok(client.close().await?)
}

async fn many_jobs_arrive_once_and_in_order(rt: Runtime, broker: Broker) -> Outcome {
    let client = rt.connect(broker.config().max_frame_bytes(1 << 20)).await?;
    let body =
        |number: usize| number.to_string().repeat(if number == 500 { 30_000 } else { number % 9 });
    let producer = client.producer("q").await?;
    for number in 0..1000 {
        producer.send(body(number)).await?;
    }
    // A job that is refused, by the client or the node, fails alone.
    let odd =
        [Message::new(vec![0; 2 << 20]), Message::new("x").max_len(1), Message::new(body(1000))];
    let mut outcomes = Vec::new();
    for confirm in producer.send_batch(odd).await {
        outcomes.push(confirm.await.map_err(|error| (error.kind(), ErrorCode::of(&error))));
    }
    assert_eq!(
        outcomes,
        [
            Err((ErrorKind::TooLarge, None)),
            Err((ErrorKind::Unavailable, Some(ErrorCode::MaxLen))),
            Ok(())
        ]
    );
    producer.close().await?;
    assert_eq!(producer.send("late").await.unwrap_err().kind(), ErrorKind::Closed);

    let mut consumer = client.consumer("q").total_jobs(1001).await?;
    for number in 0..=1000 {
        let job = consumer.next().await.unwrap()?;
        assert!(job.body() == body(number).as_bytes(), "job {number}");
        job.ack()?;
    }
    assert!(consumer.next().await.is_none());
    consumer.close().await?;
    rt.until(async || client.info("jobs").await.unwrap().get("registered_jobs") == Some("0")).await;
    Ok(client.close().await?)
}

async fn giving_up_on_a_fetch_loses_no_job(rt: Runtime, broker: Broker) -> Outcome {
    let client = rt.connect(broker.config().fetch_interval(seconds(30))).await?;
    for (queue, retry) in [("usual", 300), ("once", 0)] {
        let mut fetch = client.get_job([queue]).into_future();
        while client.queue_stat(queue).await?.is_none_or(|stat| stat.blocked == 0) {
            assert!(rt.timeout(millis(10), &mut fetch).await.is_none());
        }
        drop(fetch);
        client.add_job(queue, "x").retry(seconds(retry)).await?;
        rt.until(async || client.queue_stat(queue).await.unwrap().unwrap().jobs_in == 2).await;
        let job = client.get_job([queue]).with_counters().await?.remove(0);
        assert_eq!(
            (job.body(), job.nacks(), job.id().is_at_most_once()),
            (&b"x"[..], 0, retry == 0)
        );
    }

    client.producer("ahead").await?.send_batch(["x"; 200]).await.await?;
    let mut consumer = client.consumer("ahead").await?;
    for _ in 0..30 {
        consumer.next().await.unwrap()?.ack()?;
    }
    client.close().await?;
    assert!(consumer.next().await.is_none());
    assert_eq!(broker.connect(rt).await?.queue_len("ahead").await?, 170);
    Ok(())
}

async fn a_scheduled_job_comes_at_its_time_and_a_dropped_one_at_its_retry(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let client = broker.connect(rt).await?;
    let (queue, now, started) = (client.queue::<u32>("q"), SystemTime::now(), Instant::now());
    let far = queue.schedule(&1, now + seconds(3 * 86_400)).await?;
    assert!(client.show(far).await?.unwrap().ttl > seconds(4 * 86_400));
    assert_eq!(
        queue.schedule(&2, now - seconds(60)).await.unwrap_err().kind(),
        ErrorKind::InvalidInput
    );

    queue.schedule(&3, now + millis(900)).retry(seconds(1)).await?;
    let job = queue.pull(None).await?.unwrap();
    assert!(job.value == 3 && started.elapsed() > millis(800));
    drop(job);
    let again = queue.pull(None).await?.unwrap();
    assert!(again.value == 3 && again.additional_deliveries() > 0);
    Ok(client.close().await?)
}
