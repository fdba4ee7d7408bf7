//! The official client, `rabbitmq-stream-client`.

use futures_lite::{Stream, StreamExt};
use rabbitmq_stream_client::error::{ConsumerDeliveryError, ProducerPublishError};
use rabbitmq_stream_client::types::{
    Delivery, HashRoutingMurmurStrategy, Message, OffsetSpecification, RoutingStrategy, SimpleValue,
};
use rabbitmq_stream_client::{
    ConfirmationStatus, Consumer, Environment, FilterConfiguration, TlsConfiguration,
};
use tokio::sync::{Semaphore, oneshot};

use super::{Feature, HOST, REGIONS};
use crate::harness::{Load, Result, Sample, Trial};

type Status = std::result::Result<ConfirmationStatus, ProducerPublishError>;

/// How often it stores an offset, which it leaves to the application.
const STORE_EVERY: u64 = 10_000;

pub(super) async fn publish(trial: &Trial, feature: Feature) -> Result<Sample> {
    let environment = connect(trial, feature).await?;
    // Large batches are its fastest, but it does not split a frame that is over the broker's limit.
    let batch_size = ((512 << 10) / trial.size.mean().max(1)).clamp(1, 1000);
    let builder = environment.producer().batch_size(batch_size);

    // Its three kinds of producer share no trait.
    macro_rules! flat_out {
        ($builder:expr) => {{
            #[allow(unused_mut, reason = "two of the three need it")]
            let mut producer = $builder.build(&trial.name).await.map_err(debug)?;
            let send = async |message, room: &'static Semaphore| {
                let on_status = move |status| {
                    if is_confirmed(status) {
                        room.add_permits(1)
                    } else {
                        room.close()
                    }
                    async {}
                };
                producer.send(message, on_status).await.map_err(debug)
            };
            let sample = flat_out(trial, feature, send).await?;
            producer.close().await?;
            Ok(sample)
        }};
    }
    match feature {
        Feature::Deduplication => flat_out!(builder.name("bench")),
        Feature::Filter => flat_out!(builder.filter_value_extractor(owned_region)),
        Feature::SuperStream => {
            let hash = HashRoutingMurmurStrategy { routing_extractor: &owned_region };
            flat_out!(environment.super_stream_producer(RoutingStrategy::HashRoutingStrategy(hash)))
        }
        _ if trial.load == Load::FlatOut => flat_out!(builder),
        _ => {
            let (producer, mut meter) = (builder.build(&trial.name).await?, trial.meter());
            let send = async |body: &[u8]| {
                let (confirmed, confirm) = oneshot::channel();
                let on_status = move |status| {
                    is_confirmed(status).then(|| confirmed.send(()));
                    async {}
                };
                producer.send(message(body, 0, feature), on_status).await?;
                Ok(confirm)
            };
            trial.publish_within(trial.window(), &mut meter, send).await?;
            let sample = meter.stop();
            producer.close().await?;
            Ok(sample)
        }
    }
}

/// A semaphore that the callbacks refill is the cheapest window that it allows.
async fn flat_out(
    trial: &Trial,
    feature: Feature,
    mut send: impl AsyncFnMut(Message, &'static Semaphore) -> Result,
) -> Result<Sample> {
    static ROOM: Semaphore = Semaphore::const_new(0);
    let window = trial.window();
    ROOM.add_permits(window);
    let (mut bodies, meter) = (trial.bodies(), trial.meter());
    for number in 0..trial.messages {
        ROOM.acquire().await?.forget();
        send(message(bodies.next_body(), number, feature), &ROOM).await?;
    }
    ROOM.acquire_many(window as u32).await?.forget();
    Ok(meter.stop())
}

pub(super) async fn consume(trial: &Trial, feature: Feature) -> Result<Sample> {
    let environment = connect(trial, feature).await?;
    if feature == Feature::SuperStream {
        let mut builder = environment.super_stream_consumer().offset(OffsetSpecification::First);
        return drain(trial, feature, builder.build(&trial.name).await?, |_| None).await;
    }
    let mut builder = environment.consumer().offset(OffsetSpecification::First);
    if feature == Feature::Filter {
        let filter = FilterConfiguration::new(vec![REGIONS[0].to_owned()], false);
        builder = builder.filter_input(Some(filter.post_filter(|m| region(m) == Some(REGIONS[0]))));
    }
    let consumer = builder.name("peer").build(&trial.name).await?;
    drain(trial, feature, consumer, |this| (feature == Feature::OffsetTracking).then_some(this))
        .await
}

async fn drain<S>(
    trial: &Trial,
    feature: Feature,
    mut deliveries: S,
    tracker: impl Fn(&S) -> Option<&Consumer>,
) -> Result<Sample>
where
    S: Stream<Item = std::result::Result<Delivery, ConsumerDeliveryError>> + Unpin,
{
    let (mut check, meter) = (feature.check(trial), trial.meter());
    while check.wants_more() {
        let delivery = deliveries.next().await.ok_or("the consumer ended")??;
        feature.receive(read(delivery.message(), feature)?, &mut check)?;
        if let Some(consumer) =
            tracker(&deliveries).filter(|_| delivery.offset() % STORE_EVERY == 0)
        {
            consumer.store_offset(delivery.offset()).await?;
        }
    }
    Ok(meter.stop())
}

pub(super) fn message(body: &[u8], number: u64, feature: Feature) -> Message {
    let builder = Message::builder().body(body);
    let region = feature.region(number);
    match feature {
        Feature::Properties => (builder.properties().message_id(number))
            .content_type("application/json")
            .message_builder()
            .application_properties()
            .insert("region", region)
            .insert("attempt", 1)
            .message_builder(),
        Feature::Filter | Feature::SuperStream => {
            builder.application_properties().insert("region", region).message_builder()
        }
        _ => builder,
    }
    .build()
}

/// Reads what `feature` asks for, and gives the body.
pub(super) fn read(message: &Message, feature: Feature) -> Result<&[u8]> {
    if feature == Feature::Properties {
        let id = message.properties().and_then(|properties| properties.message_id.as_ref());
        id.and(region(message)).ok_or("a property is missing")?;
    }
    Ok(message.data().ok_or("a message has no data")?)
}

async fn connect(trial: &Trial, feature: Feature) -> Result<Environment> {
    let mut builder = Environment::builder().host(HOST).port(feature.port(trial)?);
    if feature == Feature::Tls {
        // The peer brings aws-lc and tickmq brings ring, so rustls cannot choose for the peer.
        rustls::crypto::aws_lc_rs::default_provider().install_default().map_err(debug)?;
        let tls = TlsConfiguration::builder().add_root_certificates(super::authority(trial));
        builder = builder.tls(tls.enable(true).build()?);
    }
    Ok(builder.build().await?)
}

fn region(message: &Message) -> Option<&str> {
    match message.application_properties()?.get("region")? {
        SimpleValue::String(region) => Some(region),
        _ => None,
    }
}

fn owned_region(message: &Message) -> String {
    region(message).unwrap_or_default().to_owned()
}

fn is_confirmed(status: Status) -> bool {
    status.is_ok_and(|status| status.confirmed())
}

/// Not all of its errors implement `Error`.
pub(super) fn debug(error: impl std::fmt::Debug) -> Box<dyn std::error::Error + Send + Sync> {
    format!("{error:?}").into()
}
