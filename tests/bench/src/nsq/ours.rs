//! tickmq's NSQ client, at its defaults.

use tickmq_core::Tls;
use tickmq_core::nsq::{Client, Compression, Config};

use super::CHANNEL;
use crate::harness::{Check, Result, Sample, Trial};

/// What lies between the frames and the socket.
#[derive(Debug, Clone, Copy)]
pub(super) enum Link {
    Plain,
    Tls,
    Compressed(Compression),
}

pub(super) fn publish(link: Link) -> impl AsyncFn(&Trial) -> Result<Sample> + Clone {
    async move |trial| {
        let client = connect(trial, link).await?;
        let producer = client.producer(&trial.name).await?;
        let mut meter = trial.meter();
        trial.publish(&mut meter, async |body| Ok(producer.send(body).await?)).await?;
        let sample = meter.stop().statistics(client.statistics());
        client.close().await?;
        Ok(sample)
    }
}

pub(super) async fn publish_shared(trial: &Trial) -> Result<Sample> {
    let client = connect(trial, Link::Plain).await?;
    let producer = client.producer(&trial.name).await?;
    let sample = trial.publish_shared(async |body| producer.send(body).await).await?;
    Ok(sample.statistics(client.statistics()))
}

pub(super) fn consume(link: Link) -> impl AsyncFn(&Trial) -> Result<Sample> + Clone {
    async move |trial| {
        let client = connect(trial, link).await?;
        let mut check = Check::any_order(trial.size, trial.messages);
        let mut consumer = client.consumer(&trial.name, CHANNEL).await?;
        let meter = trial.meter();
        while check.wants_more() {
            let delivery = consumer.next().await.ok_or("the consumer ended")??;
            check.body(delivery.body())?;
            delivery.finish();
        }
        let sample = meter.stop().statistics(client.statistics());
        consumer.close().await?;
        Ok(sample)
    }
}

async fn connect(trial: &Trial, link: Link) -> Result<Client> {
    let config = Config::from_url(&format!("nsq://{}", trial.server[0]))?;
    let config = match link {
        Link::Plain => config,
        Link::Tls => config.tls(Tls::default().ca_pem(std::fs::read(&trial.server[1])?)),
        Link::Compressed(compression) => config.compression(compression),
    };
    Ok(trial.runtime.connect(config).await?)
}
