//! A single node that dies, freezes or refuses.

use std::assert_matches;
use std::collections::BTreeSet;

use tickmq_core::disque::Config;
use tickmq_core::{Endpoint, ErrorKind, Fate, State, Tls};
use tickmq_suite::{Flow, Outcome, Proxy, Runtime, free_port, scenarios};

use crate::brokers::{Broker, PASSWORD};
use crate::{millis, seconds};

scenarios!([model, disque_server]:
    a_first_connection_that_fails_names_the_cause,
    dropping_the_handles_drains_without_blocking,
    a_killed_and_restarted_node_loses_no_confirmed_job,
);
scenarios!([model, disque_server] on [tokio_current]:
    a_frozen_node_is_noticed_and_work_resumes,
    a_reply_that_is_too_large_leaves_a_blocked_fetch_its_job,
);

async fn a_first_connection_that_fails_names_the_cause(rt: Runtime, broker: Broker) -> Outcome {
    let web_server = Proxy::to(broker.endpoint(0).port());
    web_server
        .rewrite(Flow::ToClient, |bytes| *bytes = b"HTTP/1.1 400 Bad Request\r\n\r\n".to_vec());
    for (config, kind, cause) in [
        (broker.config().password("wrong"), ErrorKind::Authentication, "refused the password"),
        (Config::new(broker.endpoint(0)), ErrorKind::Authentication, "no password is set"),
        (
            Config::new(Endpoint::new("127.0.0.1", free_port())),
            ErrorKind::Connect,
            "cannot connect",
        ),
        (Config::new(web_server.endpoint()), ErrorKind::Protocol, "Disque client port"),
    ] {
        let error = rt.connect(config).await.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(cause), "{error:?}");
    }

    // A server that cannot do TLS never sees the password.
    let (plain, (tell, seen)) = (Proxy::to(broker.endpoint(0).port()), std::sync::mpsc::channel());
    plain.rewrite(Flow::ToBroker, move |bytes| _ = tell.send(std::mem::take(bytes)));
    let tls: Tls = tickmq_suite::certificates::Certificates::generate().tls();
    let config =
        Config::new(plain.endpoint()).password(PASSWORD).tls(tls).connect_timeout(millis(300));
    assert_eq!(rt.connect(config).await.unwrap_err().kind(), ErrorKind::Timeout);
    assert!(seen.try_iter().all(|bytes| !String::from_utf8_lossy(&bytes).contains(PASSWORD)));
    Ok(())
}

async fn dropping_the_handles_drains_without_blocking(rt: Runtime, broker: Broker) -> Outcome {
    let producer = broker.connect(rt).await?.producer("q").await?;
    drop(producer.send_batch(["x"; 1000]).await);
    drop(producer);
    let observer = broker.connect(rt).await?;
    rt.until(async || {
        observer.info("clients").await.unwrap().get("connected_clients") == Some("1")
    })
    .await;
    rt.until(async || observer.queue_len("q").await.unwrap() == 1000).await;
    Ok(())
}

async fn a_killed_and_restarted_node_loses_no_confirmed_job(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let client = broker.connect(rt).await?;
    let (producer, mut consumer) =
        (client.producer("q").retry(seconds(1)).await?, client.consumer("q").await?);
    let (mut confirms, mut received) = (Vec::new(), BTreeSet::new());
    for number in 0..600 {
        confirms.push((number.to_string().into_bytes(), producer.send(number.to_string()).await?));
        if number == 300 {
            drop(consumer.next().await.unwrap()?);
            broker.kill(0);
            broker.restart(0);
            rt.until(async || client.statistics().recoveries > 0).await;
        }
    }
    let mut confirmed = BTreeSet::new();
    for (body, confirm) in confirms {
        match confirm.await {
            Ok(()) => _ = confirmed.insert(body),
            Err(error) => assert_eq!(error.fate(), Some(Fate::Unknown)),
        }
    }
    assert!(confirmed.contains(&b"599"[..]));
    while !confirmed.is_subset(&received) {
        let job = consumer.next().await.unwrap()?;
        received.insert(job.body().to_vec());
        job.ack()?;
    }
    Ok(client.close().await?)
}

async fn a_frozen_node_is_noticed_and_work_resumes(rt: Runtime, broker: Broker) -> Outcome {
    let client = rt.connect(broker.config().heartbeat(millis(500))).await?;
    let (mut changes, waiting) =
        (client.state_changes(), rt.spawn(client.get_job(["q"]).into_future()));
    broker.set_frozen(0, true);
    assert_matches!(changes.next().await.unwrap().state, State::Recovering(_));
    broker.set_frozen(0, false);
    assert_matches!(changes.next().await.unwrap().state, State::Connected(_));
    let id = client.add_job("q", "x").retry(seconds(1)).await?;
    assert_eq!(waiting.await?[0].id(), id);
    Ok(client.close().await?)
}

async fn a_reply_that_is_too_large_leaves_a_blocked_fetch_its_job(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let client =
        rt.connect(broker.config().max_frame_bytes(1024).fetch_interval(seconds(60))).await?;
    client.producer("large").await?.send_batch([&[0; 1000]; 3]).await.await?;
    let waiting = rt.spawn(client.get_job(["q"]).into_future());
    rt.until(async || client.queue_stat("q").await.unwrap().is_some_and(|it| it.blocked == 1))
        .await;

    assert_eq!(client.queue_peek("large", 3).await.unwrap_err().kind(), ErrorKind::TooLarge);
    assert!(client.statistics().connections >= 2, "those for adding and fetching are kept");
    let id = client.add_job("q", "x").await?;
    assert_eq!(waiting.await?[0].id(), id);
    Ok(client.close().await?)
}
