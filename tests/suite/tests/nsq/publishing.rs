//! Sends and their outcomes.

use std::time::{Instant, SystemTime};

use tickmq_core::nsq::{Compression, ErrorCode, Message, ServerError};
use tickmq_core::{ErrorKind, Fate, Settlement};
use tickmq_suite::{Outcome, Runtime, scenarios, unique};

use crate::brokers::{Broker, CERTIFICATES, MAX_MESSAGE_BYTES};
use crate::{CHANNEL, MILLISECOND, SECOND, finish, next, numbered};

scenarios!([model, nsqd]:
    a_message_arrives_with_its_bytes_and_its_envelope,
    a_close_straight_after_a_thousand_sends_stores_them_all,
    an_invalid_message_fails_alone,
    an_atomic_batch_is_taken_or_refused_as_a_whole,
    every_mix_of_tls_and_compression_carries_small_and_large_messages,
    dropped_handles_still_deliver_what_was_sent,
);
scenarios!([model, nsqd] on [smol]: a_deferred_message_comes_after_its_delay);

async fn a_message_arrives_with_its_bytes_and_its_envelope(rt: Runtime, broker: Broker) -> Outcome {
    let (client, topic) = (rt.connect(broker.only(0)).await?, unique("envelope"));
    let body = b"\0\nFIN 0123456789abcdef\r\n\xff";
    client.producer(&topic).await?.send(body).await?.await?;
    let mut consumer = client.consumer(&topic, CHANNEL).await?;
    let delivery = next(&mut consumer).await?.detach();
    assert_eq!((delivery.body(), delivery.attempts()), (&body[..], 1));
    assert_eq!(*delivery.nsqd(), broker.endpoint(0));
    assert!(SystemTime::now().duration_since(delivery.timestamp() - SECOND)? < 60 * SECOND);
    assert_eq!(delivery.finish(), Settlement::Accepted);
    client.close().await?;
    assert_eq!(broker.backlog(&topic), (0, 0));
    assert!(consumer.next().await.is_none());
    assert_eq!(client.producer(&topic).await.unwrap_err().kind(), ErrorKind::Closed);
    Ok(())
}

async fn a_close_straight_after_a_thousand_sends_stores_them_all(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let (client, topic) = (rt.connect(broker.only(0)).await?, unique("close"));
    let producer = client.producer(&topic).await?;
    for body in numbered(1000) {
        producer.send(body).await?;
    }
    producer.close().await?;
    assert_eq!(client.statistics().confirmed, 1000);
    assert_eq!(producer.send("late").await.unwrap_err().kind(), ErrorKind::Closed);
    let mut consumer = client.consumer(&topic, CHANNEL).await?;
    assert_eq!(finish(&mut consumer, 1000).await?, numbered(1000));
    Ok(client.close().await?)
}

async fn an_invalid_message_fails_alone(rt: Runtime, broker: Broker) -> Outcome {
    let (client, topic) = (rt.connect(broker.only(0)).await?, unique("invalid"));
    let producer = client.producer(&topic).await?;
    let (refused_there, refused_here) = ("x".repeat(MAX_MESSAGE_BYTES + 1), "x".repeat(2 << 20));
    let mut outcomes = Vec::new();
    for confirm in
        producer.send_batch(["a", "", "b", &refused_there, "c", &refused_here, "d"]).await
    {
        outcomes.push(confirm.await.err().map(|error| (error.kind(), error.fate().unwrap())));
    }
    let expected = [
        None,
        Some((ErrorKind::InvalidInput, Fate::NotSent)),
        None,
        Some((ErrorKind::TooLarge, Fate::Rejected)),
        None,
        Some((ErrorKind::TooLarge, Fate::NotSent)),
        None,
    ];
    assert_eq!(outcomes, expected);
    assert_eq!(client.producer("two words").await.unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(
        client.consumer(&topic, "c\nCLS").await.unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
    let mut consumer = client.consumer(&topic, CHANNEL).await?;
    assert_eq!(finish(&mut consumer, 4).await?, ["a", "b", "c", "d"]);
    client.close().await?;
    assert_eq!(broker.backlog(&topic), (0, 0));
    Ok(())
}

scenarios!([model, nsqd] on [tokio_current]: a_refusal_is_read_even_if_a_write_fails_first);

async fn a_refusal_is_read_even_if_a_write_fails_first(rt: Runtime, broker: Broker) -> Outcome {
    let client = rt.connect(broker.only(0)).await?;
    let producer = client.producer(unique("reset")).await?;
    for _ in 0..5 {
        producer.send("connected").await?.await?;
        // nsqd hangs up with most of it unread, which resets the connection.
        let refused = producer.send("x".repeat(MAX_MESSAGE_BYTES + 100_000)).await?;
        // This runs between two turns of the driver, before the runtime looks at its sockets.
        let other = producer.clone();
        let next = rt.spawn(async move {
            std::thread::sleep(std::time::Duration::from_millis(50));
            other.send("next").await?.await
        });
        assert_eq!(refused.await.unwrap_err().fate(), Some(Fate::Rejected));
        next.await?;
    }
    Ok(client.close().await?)
}

async fn an_atomic_batch_is_taken_or_refused_as_a_whole(rt: Runtime, broker: Broker) -> Outcome {
    let (client, topic) = (rt.connect(broker.only(0)).await?, unique("atomic"));
    let producer = client.producer(&topic).await?;
    let too_large = "x".repeat(MAX_MESSAGE_BYTES + 1);
    let error = producer.send_atomic(["never", &too_large]).await?.await.unwrap_err();
    assert_eq!(error.detail::<ServerError>().map(|it| it.code), Some(ErrorCode::BadMessage));
    producer.send_atomic(["one", "two"]).await?.await?;
    let mut consumer = client.consumer(&topic, CHANNEL).await?;
    assert_eq!(finish(&mut consumer, 2).await?, ["one", "two"]);
    client.close().await?;
    assert_eq!(broker.backlog(&topic), (0, 0));
    Ok(())
}

async fn a_deferred_message_comes_after_its_delay(rt: Runtime, broker: Broker) -> Outcome {
    let (client, topic) = (rt.connect(broker.only(0)).await?, unique("deferred"));
    let mut consumer = client.consumer(&topic, CHANNEL).await?;
    let (producer, start) = (client.producer(&topic).await?, Instant::now());
    producer
        .send_batch([Message::new("later").delay(700 * MILLISECOND), "now".into()])
        .await
        .await?;
    assert_eq!(
        [finish(&mut consumer, 1).await?, finish(&mut consumer, 1).await?],
        [["now"], ["later"]]
    );
    assert!(start.elapsed() >= 700 * MILLISECOND);
    Ok(client.close().await?)
}

async fn every_mix_of_tls_and_compression_carries_small_and_large_messages(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut bodies = numbered(50);
    bodies.push(std::iter::once('z').chain((0..100_000).map(|_| rng.alphanumeric())).collect());
    for config in [broker.only(0), broker.only(0).tls(CERTIFICATES.tls())] {
        for compression in [Compression::None, Compression::Snappy, Compression::Deflate(3)] {
            let client = rt.connect(config.clone().compression(compression)).await?;
            let topic = unique("layers");
            let producer = client.producer(&topic).await?;
            producer.send_batch(&bodies).await.await?;
            let mut consumer = client.consumer(&topic, CHANNEL).await?;
            assert!(finish(&mut consumer, bodies.len()).await? == bodies, "{compression:?}");

            let before = client.statistics().bytes_written;
            producer.send(&[b'a'; 20_000]).await?.await?;
            let is_compressed = client.statistics().bytes_written - before < 10_000;
            assert_eq!(is_compressed, compression != Compression::None);
            client.close().await?;
            assert_eq!(broker.backlog(&topic).1, 0);
        }
    }
    Ok(())
}

async fn dropped_handles_still_deliver_what_was_sent(rt: Runtime, broker: Broker) -> Outcome {
    let (client, topic) = (rt.connect(broker.only(0)).await?, unique("dropped"));
    let mut changes = client.state_changes();
    client.producer(&topic).await?.send_batch(numbered(100)).await;
    drop(client);
    while changes.next().await.is_some() {}
    let mut consumer = rt.connect(broker.only(0)).await?.consumer(&topic, CHANNEL).await?;
    assert_eq!(finish(&mut consumer, 100).await?, numbered(100));
    Ok(consumer.close().await?)
}
