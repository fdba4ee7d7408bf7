//! Creating, describing and deleting streams.

use std::time::Duration;

use tickmq_core::ErrorKind::{Conflict, NotFound};
use tickmq_core::stream::LeaderLocator;
use tickmq_suite::{Outcome, Runtime, scenarios, unique};

use crate::brokers::Broker;
use crate::fixture::{Fixture, assert_mentions, expect, fails, next, padded, send};

scenarios!([model, rabbitmq]:
    creating_again_succeeds_only_with_the_same_options,
    metadata_and_statistics_describe_a_stream,
    deletion_ends_producers_and_consumers_with_an_error_that_says_so,
    a_name_with_spaces_and_accents_is_just_a_name,
);
scenarios!([rabbitmq] on [smol]:
    the_broker_understands_each_option,
    retention_drops_the_oldest_messages,
);

async fn creating_again_succeeds_only_with_the_same_options(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let (client, stream) = (rt.connect(broker.config()).await?, unique("stream"));
    client.create_stream(&stream).max_length_bytes(1 << 30).await?;
    client.create_stream(&stream).max_length_bytes(1 << 30).await?;
    fails(Conflict, client.create_stream(&stream).max_length_bytes(2 << 30).await);
    client.delete_stream(&stream).await?;
    fails(NotFound, client.delete_stream(&stream).await);
    Ok(())
}

async fn metadata_and_statistics_describe_a_stream(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    let topology = it.client.metadata(&it.stream).await?;
    assert_eq!((topology.leader, topology.replicas), (Some(broker.endpoint(0)), vec![]));
    assert_eq!(it.client.stream_statistics(&it.stream).await?.first_offset, None);

    it.publish_apart(0..3).await?;
    let extent = it.client.stream_statistics(&it.stream).await?;
    assert_eq!((extent.first_offset, extent.committed_chunk_id), (Some(0), Some(2)));
    Ok(())
}

async fn deletion_ends_producers_and_consumers_with_an_error_that_says_so(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    let (producer, mut consumer) = (it.producer().await?, it.consumer().await?);
    send(&producer, 0..10).await?;
    expect(&mut consumer, 0..10).await?;

    rt.connect(broker.config()).await?.delete_stream(&it.stream).await?;

    assert_mentions(fails(NotFound, next(&mut consumer).await), &it.stream);
    assert!(consumer.next().await.is_none());
    let outcome = async { producer.send("too late").await?.await };
    assert_mentions(fails(NotFound, outcome.await), &it.stream);
    Ok(())
}

async fn a_name_with_spaces_and_accents_is_just_a_name(rt: Runtime, broker: Broker) -> Outcome {
    let it =
        Fixture { client: rt.connect(broker.config()).await?, stream: unique(" Grüße/ 100%") };
    it.client.create_stream(&it.stream).await?;
    it.publish(0..3).await?;
    expect(&mut it.consumer().name("two\nlines").await?, 0..3).await
}

async fn the_broker_understands_each_option(rt: Runtime, broker: Broker) -> Outcome {
    let (client, stream) = (rt.connect(broker.config()).await?, unique("stream"));
    let create = client.create_stream(&stream).max_age(Duration::from_hours(1));
    let create = create.max_length_bytes(5_000_000).max_segment_bytes(1_000_000).filter_bytes(32);
    create.initial_cluster_size(1).leader_locator(LeaderLocator::Balanced).await?;

    let name = format!(r#"rabbit_misc:r(<<"/">>, queue, <<"{stream}">>)"#);
    let query = format!("{{ok, Q}} = rabbit_amqqueue:lookup({name}), amqqueue:get_arguments(Q).");
    let arguments = rt.unblock(move || broker.node().ctl(&["eval", &query])).await;
    for argument in [
        r#"x-max-age">>,longstr,<<"3600s"#,
        r#"x-max-length-bytes">>,long,5000000"#,
        r#"x-stream-max-segment-size-bytes">>,long,1000000"#,
        r#"x-stream-filter-size-bytes">>,long,32"#,
        r#"x-initial-cluster-size">>,long,1"#,
        r#"x-queue-leader-locator">>,longstr,<<"balanced"#,
    ] {
        assert_mentions(&arguments, argument);
    }
    Ok(())
}

async fn retention_drops_the_oldest_messages(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture { client: rt.connect(broker.config()).await?, stream: unique("stream") };
    it.client.create_stream(&it.stream).max_length_bytes(50_000).max_segment_bytes(10_000).await?;
    let producer = it.producer().await?;
    for number in 0..40 {
        producer.send(padded(number, 10_000)).await?.await?;
    }
    let first_offset = async || it.client.stream_statistics(&it.stream).await.unwrap().first_offset;
    rt.until(async || first_offset().await > Some(20)).await;
    assert!(next(&mut it.consumer().await?).await?.offset() > 20);
    Ok(())
}
