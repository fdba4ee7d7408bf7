//! Connections that are cut, held up or corrupted on their way.

use std::time::Duration;

use tickmq_core::ErrorKind::{BadMessage, ConnectionLost, Protocol, Timeout, TooLarge};
use tickmq_core::stream::{Config, Offset};
use tickmq_core::{Endpoint, Fate, State, Subject};
use tickmq_suite::{Flow, Outcome, Proxy, Runtime, free_port, scenarios};

use crate::brokers::Broker;
use crate::fixture::{
    Fixture, assert_mentions, change_to, expect, expect_silence, fails, next, send,
};

scenarios!([model, rabbitmq]:
    a_cut_is_repaired_with_nothing_lost_and_the_application_sees_it,
    a_consumer_at_next_that_had_nothing_gets_what_was_written_while_it_was_away,
    without_recovery_a_cut_gives_every_waiting_call_an_outcome,
    a_late_reply_reaches_no_other_request,
    one_byte_at_a_time_gives_the_same_result,
    a_corrupt_chunk_is_reported_and_fetched_again,
    a_malformed_or_absurd_frame_is_a_typed_error,
    a_single_broker_that_advertises_an_unreachable_address_works,
);
scenarios!([model, rabbitmq] on [tokio_multi, blocking]:
    a_handler_that_takes_ten_heartbeats_keeps_its_connection,
);

/// Replaces the first `from` that the broker sends with `to`.
fn replace_once(proxy: &Proxy, from: &'static [u8], to: &'static [u8]) {
    let mut is_done = false;
    proxy.rewrite(Flow::ToClient, move |bytes| is_done = is_done || replace(bytes, from, to));
}

fn replace(bytes: &mut [u8], from: &[u8], to: &[u8]) -> bool {
    let found = bytes.windows(from.len()).position(|window| window == from);
    found.inspect(|&at| bytes[at..at + to.len()].copy_from_slice(to)).is_some()
}

async fn a_cut_is_repaired_with_nothing_lost_and_the_application_sees_it(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let (proxy, config) = broker.behind_proxy();
    let it = Fixture::with(rt, config).await?;
    let (producer, mut consumer) = (it.producer().name("once").await?, it.consumer().await?);
    send(&producer, 0..1000).await?;
    expect(&mut consumer, 0..500).await?;

    let mut changes = it.client.state_changes();
    proxy.refuse();
    proxy.cut();
    let lost = change_to(&mut changes, |state| matches!(state, State::Recovering(_))).await;
    assert!(
        matches!(&lost.state, State::Recovering(cause) if cause.kind() == ConnectionLost),
        "{lost}"
    );
    send(&producer, 1000..2000).await?;
    proxy.heal();

    let repaired = Subject::Producer(it.stream.clone());
    while change_to(&mut changes, |state| matches!(state, State::Connected(_))).await.subject
        != repaired
    {}
    producer.flush().await?;
    expect(&mut consumer, 500..2000).await?;
    expect_silence(&mut consumer).await;
    assert!(it.client.statistics().recoveries >= 2);
    Ok(())
}

async fn a_consumer_at_next_that_had_nothing_gets_what_was_written_while_it_was_away(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    for earlier in [0, 5] {
        let direct = Fixture::new(rt, &broker).await?;
        direct.publish(0..earlier).await?;
        let (proxy, config) = broker.behind_proxy();
        let mut consumer = direct.through(rt, config).await?.consumer().start(Offset::Next).await?;
        proxy.refuse();
        proxy.cut();
        direct.publish_apart(10..15).await?;
        proxy.heal();
        expect(&mut consumer, 10..15).await?;
    }
    Ok(())
}

async fn without_recovery_a_cut_gives_every_waiting_call_an_outcome(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let (proxy, config) = broker.behind_proxy();
    let it = Fixture::with(rt, config.recovery(false)).await?;
    let (producer, mut consumer) = (it.producer().await?, it.consumer().await?);
    proxy.hold(Flow::ToBroker);
    let writes = it.client.statistics().writes;
    let confirm = producer.send("lost").await?;
    let request = rt.spawn(it.client.metadata(&it.stream));
    rt.until(async || it.client.statistics().writes >= writes + 2).await;
    proxy.cut();

    assert_eq!(fails(ConnectionLost, confirm.await).fate(), Some(Fate::Unknown));
    fails(ConnectionLost, request.await);
    fails(ConnectionLost, next(&mut consumer).await);
    assert!(consumer.next().await.is_none());
    Ok(())
}

async fn a_late_reply_reaches_no_other_request(rt: Runtime, broker: Broker) -> Outcome {
    let direct = Fixture::new(rt, &broker).await?;
    direct.client.store_offset(&direct.stream, "slow", 1).await?;
    direct.client.store_offset(&direct.stream, "prompt", 2).await?;
    let (proxy, config) = broker.behind_proxy();
    let it = direct.through(rt, config.request_timeout(Duration::from_secs(1))).await?;

    proxy.hold(Flow::ToClient);
    fails(Timeout, it.client.query_offset(&it.stream, "slow").await);
    let writes = it.client.statistics().writes;
    let prompt = rt.spawn(it.client.query_offset(&it.stream, "prompt"));
    rt.until(async || it.client.statistics().writes > writes).await;
    proxy.heal();
    assert_eq!(prompt.await?, Some(2));
    Ok(())
}

async fn one_byte_at_a_time_gives_the_same_result(rt: Runtime, broker: Broker) -> Outcome {
    let (proxy, config) = broker.behind_proxy();
    proxy.trickle(Flow::ToClient);
    let it = Fixture::with(rt, config).await?;
    it.publish(0..50).await?;
    expect(&mut it.consumer().name("reader").await?, 0..50).await
}

async fn a_corrupt_chunk_is_reported_and_fetched_again(rt: Runtime, broker: Broker) -> Outcome {
    let (proxy, config) = broker.behind_proxy();
    let it = Fixture::with(rt, config).await?;
    it.publish_apart([1, 7_777_777_777, 3]).await?;
    replace_once(&proxy, b"7777777777", b"7777707777");

    let mut consumer = it.consumer().await?;
    expect(&mut consumer, [1]).await?;
    assert_mentions(fails(BadMessage, next(&mut consumer).await), "CRC");
    expect(&mut consumer, [7_777_777_777, 3]).await
}

async fn a_malformed_or_absurd_frame_is_a_typed_error(rt: Runtime, broker: Broker) -> Outcome {
    let frames: [(&[u8], _); 4] = [
        (b"\x7f\xff\xff\xff\x00\x08\x00\x01", TooLarge),
        (b"\x00\x00\x00\x04\x00\x7f\x00\x01", Protocol),
        // A Deliver that stops short, and a confirm of two billion ids that holds none.
        (b"\x00\x00\x00\x06\x00\x08\x00\x01\x00\x50", Protocol),
        (b"\x00\x00\x00\x09\x00\x03\x00\x01\x00\x7f\xff\xff\xff", Protocol),
    ];
    let direct = Fixture::new(rt, &broker).await?;
    for (frame, kind) in frames {
        let (proxy, config) = broker.behind_proxy();
        let it = direct.through(rt, config.recovery(false)).await?;
        proxy.rewrite(Flow::ToClient, |bytes| *bytes = frame.to_vec());
        assert_eq!(
            fails(kind, it.client.metadata(&it.stream).await).endpoint(),
            Some(&proxy.endpoint())
        );
    }
    Ok(())
}

async fn a_single_broker_that_advertises_an_unreachable_address_works(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    // As from a container whose port is published under another number.
    let (real, closed) = (broker.endpoint(0).port(), free_port());
    let proxy = Proxy::to(real);
    proxy.rewrite(Flow::ToClient, move |bytes| {
        let in_metadata = |port: u16| [&b"127.0.0.1\0\0"[..], &port.to_be_bytes()].concat();
        replace(bytes, &in_metadata(real), &in_metadata(closed));
        replace(bytes, real.to_string().as_bytes(), closed.to_string().as_bytes());
    });
    let it = Fixture::with(rt, Config::new(proxy.endpoint())).await?;
    assert_eq!(
        it.client.metadata(&it.stream).await?.leader,
        Some(Endpoint::new("127.0.0.1", closed))
    );
    it.publish(0..3).await?;
    expect(&mut it.consumer().await?, 0..3).await
}

async fn a_handler_that_takes_ten_heartbeats_keeps_its_connection(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let config = broker.config().heartbeat(Duration::from_secs(1)).recovery(false);
    let it = Fixture::with(rt, config).await?;
    let (producer, mut consumer) = (it.producer().await?, it.consumer().await?);
    send(&producer, 0..10).await?;
    expect(&mut consumer, [0]).await?;
    std::thread::sleep(Duration::from_secs(10));
    send(&producer, 10..20).await?;
    expect(&mut consumer, 1..20).await
}
