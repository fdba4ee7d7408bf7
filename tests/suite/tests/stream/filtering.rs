//! Filtering by the broker, and the client's check behind it.

use tickmq_core::stream::{Filter, Message};
use tickmq_suite::{Outcome, Runtime, scenarios};

use crate::brokers::Broker;
use crate::fixture::{Fixture, expect, next, padded};

scenarios!([model, rabbitmq]:
    kept_messages_report_their_own_offsets,
    the_broker_skips_chunks_that_hold_nothing_wanted,
    messages_without_a_value_come_only_when_asked_for,
    a_named_consumer_resumes_past_what_its_filter_dropped,
);

/// Fifteen messages, of which 4, 9 and 14 are for `emea`.
async fn publish_mixed(it: &Fixture) -> Outcome {
    let region = |number| if number % 5 == 4 { "emea" } else { "apac" };
    let messages =
        (0..15).map(|number| Message::new(number.to_string()).property("region", region(number)));
    Ok(it.producer().filter_by_property("region").await?.send_batch(messages).await.await?)
}

fn emea() -> Filter {
    Filter::by_property("region", ["emea"])
}

async fn kept_messages_report_their_own_offsets(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    publish_mixed(&it).await?;
    let mut consumer = it.consumer().filter(emea()).await?;
    for offset in [4, 9, 14] {
        assert_eq!(next(&mut consumer).await?.offset(), offset);
    }
    Ok(())
}

async fn the_broker_skips_chunks_that_hold_nothing_wanted(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    let first_digit = |message: &Message<'_>| Some(char::from(message.body()[0]).to_string());
    let producer = it.producer().filter_by(first_digit).await?;
    for number in 10..40 {
        producer.send(padded(number, 10_000)).await?.await?;
    }
    let thirties = Filter::new(["3"], |message| message.body().starts_with(b"3"));
    expect(&mut it.consumer().filter(thirties).await?, 30..40).await?;
    // All thirty would be 300 kB, and a Bloom filter lets some through by mistake.
    assert!(it.client.statistics().bytes_read < 250_000, "{:?}", it.client.statistics());
    Ok(())
}

async fn messages_without_a_value_come_only_when_asked_for(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    it.producer().filter_by_property("region").await?.send("100").await?.await?;
    publish_mixed(&it).await?;
    expect(&mut it.consumer().filter(emea()).await?, [4, 9, 14]).await?;
    expect(&mut it.consumer().filter(emea().match_unfiltered()).await?, [100, 4, 9, 14]).await
}

async fn a_named_consumer_resumes_past_what_its_filter_dropped(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    publish_mixed(&it).await?;
    for wanted in [4, 9, 14] {
        let mut consumer = it.consumer().name("emea").filter(emea()).await?;
        expect(&mut consumer, [wanted]).await?;
        consumer.close().await?;
    }
    Ok(())
}
