//! The peer lapin.

use futures_lite::StreamExt;
use lapin::options::BasicPublishOptions;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection};

use super::{Feature, HOST, PREFETCH};
use crate::harness::{Result, Sample, Trial};

pub(super) async fn publish(trial: &Trial, feature: Feature) -> Result<Sample> {
    let (connection, channel) = connect(trial).await?;
    channel.confirm_select(Default::default()).await?;
    let (options, mut meter) =
        (BasicPublishOptions { mandatory: true, immediate: false }, trial.meter());
    let send = async |body: &[u8]| {
        let queue = trial.name.as_str().into();
        Ok(channel.basic_publish("".into(), queue, options, body, properties(feature)).await?)
    };
    trial.publish_within(trial.window(), &mut meter, send).await?;
    finish(meter.stop(), connection, channel).await
}

pub(super) async fn consume(trial: &Trial, feature: Feature) -> Result<Sample> {
    let (connection, channel) = connect(trial).await?;
    let (mut check, meter) = (trial.check(), trial.meter());
    channel.basic_qos(PREFETCH, Default::default()).await?;
    let queue = trial.name.as_str().into();
    let mut consumer = channel
        .basic_consume(queue, "bench".into(), Default::default(), Default::default())
        .await?;
    while check.wants_more() {
        let delivery = consumer.next().await.ok_or("the consumer ended")??;
        if feature == Feature::Properties {
            let headers = delivery.properties.headers().as_ref();
            let region = headers.and_then(|headers| headers.inner().get("region"));
            region.and(delivery.properties.message_id().as_ref()).ok_or("a property is missing")?;
        }
        check.body(&delivery.data)?;
        delivery.ack(Default::default()).await?;
    }
    let sample = meter.stop();
    channel.basic_cancel("bench".into(), Default::default()).await?;
    finish(sample, connection, channel).await
}

fn properties(feature: Feature) -> BasicProperties {
    if feature != Feature::Properties {
        return BasicProperties::default();
    }
    let mut headers = FieldTable::default();
    headers.insert("region".into(), AMQPValue::LongString("emea".into()));
    headers.insert("attempt".into(), AMQPValue::LongInt(1));
    let properties = BasicProperties::default().with_message_id("order-1".into());
    properties.with_content_type("application/json".into()).with_headers(headers)
}

async fn connect(trial: &Trial) -> Result<(Connection, Channel)> {
    let url = format!("amqp://{HOST}:{}/%2f", super::port(trial)?);
    let connection = Connection::connect(&url, Default::default()).await?;
    let channel = connection.create_channel().await?;
    Ok((connection, channel))
}

async fn finish(sample: Sample, connection: Connection, channel: Channel) -> Result<Sample> {
    channel.close(200, "done".into()).await?;
    connection.close(200, "done".into()).await?;
    Ok(sample)
}
