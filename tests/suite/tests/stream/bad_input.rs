//! Mistakes get a typed error that names the cause, and no endless retry.

use std::time::Duration;

use tickmq_core::ErrorKind::{
    AccessRefused, Authentication, Connect, InvalidInput, NotFound, Timeout,
};
use tickmq_core::stream::{Code, Compression, Config, Filter, Message};
use tickmq_core::{Endpoint, SendLimits};
use tickmq_suite::{Flow, Outcome, Runtime, free_port, scenarios};

use crate::brokers::Broker;
use crate::fixture::{Fixture, assert_mentions, fails};

scenarios!([model, rabbitmq]:
    a_wrong_password_or_virtual_host_is_named_and_not_retried,
    a_closed_port_is_named_and_the_next_address_is_tried,
    a_peer_that_never_answers_times_out,
    a_missing_stream_is_named,
    unusable_names_and_settings_are_refused_before_they_are_sent,
);
scenarios!([rabbitmq]: the_port_of_another_protocol_is_named);

async fn a_wrong_password_or_virtual_host_is_named_and_not_retried(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let (proxy, config) = broker.behind_proxy();
    let wrong_password = config.clone().credentials("guest", "hunter2");
    let printed = format!("{wrong_password:?}");
    let wrong_host = rt.spawn(rt.connect(config.virtual_host("nowhere")));

    let error = fails(Authentication, rt.connect(wrong_password).await);
    assert_eq!(error.detail(), Some(&Code::AUTHENTICATION_FAILURE));
    assert_eq!((error.endpoint(), error.is_retryable()), (Some(&proxy.endpoint()), false));
    assert!(!format!("{printed} {error:?}").contains("hunter2"));
    assert_mentions(fails(AccessRefused, wrong_host.await), "virtual host");
    assert_eq!(proxy.accepted(), 2);
    Ok(())
}

async fn a_closed_port_is_named_and_the_next_address_is_tried(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let closed = Endpoint::new("127.0.0.1", free_port());
    let error = fails(Connect, rt.connect(Config::new(closed.clone())).await);
    assert_mentions(&error, &closed.to_string());
    assert_mentions(&error, "refused");

    let url = format!("rabbitmq-stream://{closed},{}", broker.endpoint(0));
    Fixture::with(rt, Config::from_url(&url)?).await?.publish([0]).await
}

async fn a_peer_that_never_answers_times_out(rt: Runtime, broker: Broker) -> Outcome {
    let (proxy, config) = broker.behind_proxy();
    proxy.hold(Flow::ToClient);
    let error =
        fails(Timeout, rt.connect(config.connect_timeout(Duration::from_millis(100))).await);
    assert_eq!(error.endpoint(), Some(&proxy.endpoint()));
    Ok(())
}

async fn the_port_of_another_protocol_is_named(rt: Runtime, broker: Broker) -> Outcome {
    let ports = broker.node().ports;
    for port in [ports.amqp, ports.stream_tls] {
        let error = rt.connect(Config::new(Endpoint::new("127.0.0.1", port))).await.unwrap_err();
        assert_mentions(&error, &port.to_string());
        assert_mentions(&error, "its port is usually 5552");
    }
    Ok(())
}

async fn a_missing_stream_is_named(rt: Runtime, broker: Broker) -> Outcome {
    let client = rt.connect(broker.config()).await?;
    let errors = [
        fails(NotFound, client.producer("missing").await),
        fails(NotFound, client.consumer("missing").await),
        fails(NotFound, client.consumer("missing").name("reader").await),
        fails(NotFound, client.metadata("missing").await),
        fails(NotFound, client.stream_statistics("missing").await),
        fails(NotFound, client.query_offset("missing", "reader").await),
        fails(NotFound, client.store_offset("missing", "reader", 1).await),
        fails(NotFound, client.last_publishing_id("missing", "writer").await),
    ];
    for error in errors {
        assert_eq!((error.subject(), error.is_retryable()), (Some("missing"), false), "{error}");
    }
    Ok(())
}

async fn unusable_names_and_settings_are_refused_before_they_are_sent(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    let producer = it.producer().await?;
    let (long, writes) = ("x".repeat(256), it.client.statistics().writes);
    for name in ["", "amq.mine", "two\nlines", &long[..240]] {
        fails(InvalidInput, it.client.create_stream(name).await);
    }
    fails(InvalidInput, it.client.create_stream("a").max_age(Duration::ZERO).await);
    fails(InvalidInput, it.client.create_stream("a").max_segment_bytes(3_000_000_001).await);
    fails(InvalidInput, it.client.create_super_stream("a", 0).await);
    fails(InvalidInput, it.client.store_offset(&it.stream, &long, 0).await);
    fails(InvalidInput, it.producer().name(&long).await);
    fails(
        InvalidInput,
        it.producer().limits(SendLimits { max_messages: 0, ..Default::default() }).await,
    );
    fails(InvalidInput, it.producer().sub_entries(Compression::None).filter_by_property("a").await);
    fails(InvalidInput, it.consumer().initial_credit(0).await);
    fails(InvalidInput, it.consumer().initial_credit(32_768).await);
    fails(InvalidInput, it.consumer().single_active().await);
    fails(InvalidInput, it.consumer().filter(Filter::by_property("a", [""])).await);
    fails(InvalidInput, producer.send("an id needs a name").id(1).await);
    fails(InvalidInput, producer.send(Message::new("").content_type("Grüße")).await);
    assert_eq!(it.client.statistics().writes, writes);
    Ok(producer.send("still usable").await?.await?)
}
