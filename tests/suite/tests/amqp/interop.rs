//! Messages that cross to and from another client, and another protocol.

use tickmq_core::amqp::{Message, Value};
use tickmq_suite::programs::{Run, python};
use tickmq_suite::{Outcome, Runtime, scenarios};

use crate::brokers::Broker;
use crate::fixtures::*;

scenarios!([rabbitmq] on [tokio_current]: every_property_crosses_to_python_and_back);
#[cfg(feature = "stream")]
scenarios!([rabbitmq] on [tokio_current]: a_stream_is_shared_with_the_stream_protocol);

async fn every_property_crosses_to_python_and_back(rt: Runtime, broker: Broker) -> Outcome {
    let client = broker.connect(rt).await?;
    let (there, back) = (queue_with(&client, &[]).await?, queue_with(&client, &[]).await?);
    let message = Message::new(b"\x00to pika").properties(every_property());
    client.producer(&there).await?.send(message).await?.await?;
    python()
        .args(["-", &broker.port().to_string(), &there, &back])
        .run(include_bytes!("pika_peer.py"))
        .success();

    let delivery = client.get(&back).await?.expect("pika's message");
    let (mut properties, mut expected) = (delivery.properties()?, every_property());
    let (headers, sent) = (properties.headers.take().unwrap(), expected.headers.take().unwrap());
    assert_eq!((delivery.body(), properties), (&b"\x00from pika"[..], expected));
    for (name, value) in sent.iter() {
        // Python has one kind of integer, one of float, and no text that is not UTF-8.
        match (headers.get(&name), value) {
            (Some(Value::F64(found)), Value::F32(value)) => assert_eq!(found, f64::from(value)),
            (Some(Value::Bytes(bytes)), Value::Text(text)) => assert_eq!(bytes, text.as_bytes()),
            (Some(found), value) if value.as_i64().is_some() => {
                assert_eq!(found.as_i64(), value.as_i64())
            }
            (found, value) => assert_eq!(found, Some(value), "{name}"),
        }
    }
    Ok(client.close().await?)
}

#[cfg(feature = "stream")]
async fn a_stream_is_shared_with_the_stream_protocol(rt: Runtime, broker: Broker) -> Outcome {
    use tickmq_core::{amqp, stream};

    let client = broker.connect(rt).await?;
    let streams = rt.connect(stream::Config::from_url(&broker.node().stream_url())?).await?;
    let name = client.declare_queue(tickmq_suite::unique("shared")).stream().await?.name;
    let over_amqp = Message::new("over AMQP")
        .content_type("text/plain")
        .header("region", "eu")
        .header("small", -7);
    client.producer(&name).await?.send(over_amqp).await?.await?;
    let over_streams =
        stream::Message::new("over streams").content_type("text/csv").property("region", "us");
    streams.producer(&name).await?.send(over_streams).await?.await?;

    let mut consumer = streams.consumer(&name).start(stream::Offset::First).await?;
    let delivery = consumer.next().await.unwrap()?;
    let message = delivery.message();
    assert_eq!(
        (delivery.body(), message.properties()?.content_type),
        (&b"over AMQP"[..], Some("text/plain"))
    );
    assert_eq!(
        (message.property("region")?, message.property("small")?),
        (Some("eu".into()), Some((-7).into()))
    );

    let delivery = next(&mut client.consumer(&name).start(amqp::Offset::At(1)).await?).await?;
    let properties = delivery.properties()?;
    assert_eq!(
        (delivery.body(), properties.content_type),
        (&b"over streams"[..], Some("text/csv".into()))
    );
    assert_eq!(properties.headers.unwrap().get("region"), Some("us".into()));
    Ok(client.close().await?)
}
