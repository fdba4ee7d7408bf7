//! The peer amqprs.

use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

use amqprs::callbacks::ChannelCallback;
use amqprs::channel::{
    BasicAckArguments, BasicCancelArguments, BasicConsumeArguments, BasicPublishArguments,
    BasicQosArguments, Channel, ConfirmSelectArguments,
};
use amqprs::connection::{Connection, OpenConnectionArguments};
use amqprs::error::Error;
use amqprs::{Ack, BasicProperties, Cancel, CloseChannel, FieldTable, FieldValue, Nack, Return};
use tickmq_core::handle::lock;

use super::{Feature, HOST, PREFETCH};
use crate::harness::{Result, Sample, Trial};

pub(super) async fn publish(trial: &Trial, feature: Feature) -> Result<Sample> {
    let ((connection, channel), confirms) = (connect(trial).await?, Confirms::default());
    channel.register_callback(confirms.clone()).await?;
    channel.confirm_select(ConfirmSelectArguments::default()).await?;
    let arguments = BasicPublishArguments::new("", &trial.name).mandatory(true).finish();
    let (mut numbers, mut meter) = (1.., trial.meter());
    let send = async |body: &[u8]| {
        channel.basic_publish(properties(feature)?, body.to_vec(), arguments.clone()).await?;
        Ok(confirms.of(numbers.next().unwrap_or_default()))
    };
    trial.publish_within(trial.window(), &mut meter, send).await?;
    finish(meter.stop(), connection, channel).await
}

pub(super) async fn consume(trial: &Trial, feature: Feature) -> Result<Sample> {
    let (connection, channel) = connect(trial).await?;
    let (mut check, meter) = (trial.check(), trial.meter());
    channel.basic_qos(BasicQosArguments::new(0, PREFETCH, false)).await?;
    let (_, mut messages) =
        channel.basic_consume_rx(BasicConsumeArguments::new(&trial.name, "bench")).await?;
    let region = "region".try_into()?;
    while check.wants_more() {
        let message = messages.recv().await.ok_or("the consumer ended")?;
        if feature == Feature::Properties {
            let properties = message.basic_properties.as_ref().ok_or("no properties")?;
            let region = properties.headers().and_then(|headers| headers.get(&region));
            region.and(properties.message_id()).ok_or("a property is missing")?;
        }
        check.body(message.content.as_deref().unwrap_or_default())?;
        let tag = message.deliver.ok_or("no delivery")?.delivery_tag();
        channel.basic_ack(BasicAckArguments::new(tag, false)).await?;
    }
    let sample = meter.stop();
    channel.basic_cancel(BasicCancelArguments::new("bench")).await?;
    finish(sample, connection, channel).await
}

fn properties(feature: Feature) -> Result<BasicProperties> {
    let mut properties = BasicProperties::default();
    if feature == Feature::Properties {
        let mut headers = FieldTable::new();
        headers.insert("region".try_into()?, "emea".into());
        headers.insert("attempt".try_into()?, FieldValue::I(1));
        properties
            .with_message_id("order-1")
            .with_content_type("application/json")
            .with_headers(headers);
    }
    Ok(properties)
}

async fn connect(trial: &Trial) -> Result<(Connection, Channel)> {
    let arguments = OpenConnectionArguments::new(HOST, super::port(trial)?, "guest", "guest");
    let connection = Connection::open(&arguments).await?;
    let channel = connection.open_channel(None).await?;
    Ok((connection, channel))
}

async fn finish(sample: Sample, connection: Connection, channel: Channel) -> Result<Sample> {
    channel.close().await?;
    connection.close().await?;
    Ok(sample)
}

/// The cheapest tracking of confirms, which amqprs leaves to its user. One queue confirms in order.
#[derive(Clone, Default)]
struct Confirms(Arc<Mutex<Progress>>);

#[derive(Default)]
struct Progress {
    confirmed: u64,
    failure: Option<&'static str>,
    waker: Option<Waker>,
}

impl Confirms {
    fn of(
        &self,
        number: u64,
    ) -> impl Future<Output = std::result::Result<(), &'static str>> + Unpin {
        poll_fn(move |cx| {
            let mut progress = lock(&self.0);
            if progress.confirmed < number && progress.failure.is_none() {
                progress.waker = Some(cx.waker().clone());
                return Poll::Pending;
            }
            Poll::Ready(progress.failure.map_or(Ok(()), Err))
        })
    }

    fn note(&self, confirmed: u64, failure: Option<&'static str>) {
        let mut progress = lock(&self.0);
        (progress.confirmed, progress.failure) =
            (confirmed.max(progress.confirmed), progress.failure.or(failure));
        progress.waker.take().into_iter().for_each(Waker::wake);
    }
}

#[async_trait::async_trait]
impl ChannelCallback for Confirms {
    async fn close(&mut self, _: &Channel, _: CloseChannel) -> std::result::Result<(), Error> {
        self.note(0, Some("the channel was closed"));
        Ok(())
    }

    async fn cancel(&mut self, _: &Channel, _: Cancel) -> std::result::Result<(), Error> {
        Ok(())
    }

    async fn flow(&mut self, _: &Channel, active: bool) -> std::result::Result<bool, Error> {
        Ok(active)
    }

    async fn publish_ack(&mut self, _: &Channel, ack: Ack) {
        self.note(ack.delivery_tag(), None);
    }

    async fn publish_nack(&mut self, _: &Channel, _: Nack) {
        self.note(0, Some("a message was refused"));
    }

    async fn publish_return(&mut self, _: &Channel, _: Return, _: BasicProperties, _: Vec<u8>) {
        self.note(0, Some("a message was returned"));
    }
}
