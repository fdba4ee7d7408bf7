//! Messages cross both ways with the official Rust client, properties included.

#![cfg(feature = "stream")]

use futures_lite::StreamExt;
use rabbitmq_stream_client::Environment;
use rabbitmq_stream_client::types::{Message as TheirMessage, OffsetSpecification, SimpleValue};
use tickmq_core::stream::message::{MessageId, Value};
use tickmq_core::stream::{Client, Config, Message, Offset};
use tickmq_suite::rabbitmq::Node;
use tickmq_suite::{Outcome, Runtime, scenarios, unique};

mod brokers {
    pub fn rabbitmq() -> &'static super::Node {
        super::Node::shared()
    }
}

scenarios!([rabbitmq] on [tokio_multi]:
    what_the_official_client_writes_is_read,
    the_official_client_reads_what_is_written,
);

/// On both sides of the switch from a one-byte length to a four-byte one.
const BODY_SIZES: [usize; 5] = [1, 100, 255, 256, 100_000];

async fn both_clients(rt: Runtime, node: &Node) -> Outcome<(Client, Environment, String)> {
    let (ours, stream) =
        (rt.connect(Config::from_url(&node.stream_url())?).await?, unique("stream"));
    ours.create_stream(&stream).await?;
    let theirs = Environment::builder().host("127.0.0.1").port(node.ports.stream).build().await?;
    Ok((ours, theirs, stream))
}

async fn what_the_official_client_writes_is_read(rt: Runtime, node: &Node) -> Outcome {
    let (ours, theirs, stream) = both_clients(rt, node).await?;
    let producer = theirs.producer().build(&stream).await?;
    let mut consumer = ours.consumer(&stream).start(Offset::First).await?;
    for size in BODY_SIZES {
        let properties = TheirMessage::builder().body(vec![7; size]).properties();
        let properties = properties.message_id(9_u64).subject("Grüße").content_type("text/plain");
        let message = properties.group_sequence(3).message_builder();
        let message = message.message_annotations().insert("x-route", "north").message_builder();
        let application = message.application_properties().insert("small", -7_i32);
        let message = application.insert("large", u64::MAX).message_builder().build();
        assert!(producer.send_with_confirm(message).await?.confirmed());

        let delivery = consumer.next().await.expect("an open consumer")?;
        let (message, properties) = (delivery.message(), delivery.message().properties()?);
        assert!(delivery.body() == vec![7; size]);
        assert_eq!(properties.message_id, Some(MessageId::from(9_u64)));
        assert_eq!(
            (properties.subject, properties.content_type),
            (Some("Grüße"), Some("text/plain"))
        );
        assert_eq!(properties.group_sequence, Some(3));
        assert_eq!(message.annotation("x-route")?, Some("north".into()));
        assert_eq!(message.property("small")?, Some(Value::Int(-7)));
        assert_eq!(message.property("large")?, Some(Value::Ulong(u64::MAX)));
    }
    Ok(())
}

async fn the_official_client_reads_what_is_written(rt: Runtime, node: &Node) -> Outcome {
    let (ours, theirs, stream) = both_clients(rt, node).await?;
    let producer = ours.producer(&stream).await?;
    let mut consumer = theirs.consumer().offset(OffsetSpecification::First).build(&stream).await?;
    for size in BODY_SIZES {
        let message = Message::new(vec![7; size]).priority(9).message_id(9_u64).subject("Grüße");
        let message = message.content_type("text/plain").annotation("x-route", "north");
        producer.send(message.property("small", -7).property("text", "emea")).await?.await?;

        let delivery = consumer.next().await.expect("an open consumer")?;
        let message = delivery.message();
        let properties = message.properties().expect("properties");
        assert!(message.data() == Some(&vec![7; size]));
        assert_eq!(message.header().map(|header| header.priority), Some(9));
        assert_eq!(properties.message_id, Some(9_u64.into()));
        assert_eq!(properties.subject.as_deref(), Some("Grüße"));
        assert_eq!(properties.content_type, Some("text/plain".into()));
        let annotations = message.message_annotations().expect("annotations");
        assert_eq!(annotations.get("x-route"), Some(&"north".into()));
        let application = message.application_properties().expect("application properties");
        assert_eq!(application.get("small"), Some(&SimpleValue::Int(-7)));
        assert_eq!(application.get("text"), Some(&"emea".into()));
    }
    Ok(())
}
