//! TLS, client certificates and changing secrets, against RabbitMQ itself.

use std::future::ready;
use std::time::Duration;

use tickmq_core::ErrorKind::{self, Authentication};
use tickmq_core::stream::{Config, Token};
use tickmq_core::{Endpoint, Tls};
use tickmq_suite::certificates::Certificates;
use tickmq_suite::rabbitmq::token;
use tickmq_suite::{Outcome, Runtime, scenarios, unique};

use crate::brokers::Broker;
use crate::fixture::{Fixture, MOMENT, assert_mentions, expect, fails, padded, send};

scenarios!([rabbitmq]:
    messages_cross_tls_with_an_authority_of_our_own,
    a_broker_that_cannot_be_verified_is_refused,
    a_client_certificate_logs_in_with_external,
);
// These wait for tokens to expire, or for a refusal.
scenarios!([rabbitmq] on [tokio_current, blocking]:
    an_updated_secret_keeps_open_connections_alive_and_opens_new_ones,
    a_token_is_refreshed_before_it_expires,
    a_refused_secret_leaves_the_old_one_in_use,
);

const SHORT_LIFE: Duration = Duration::from_secs(4);
const PAST_EXPIRY: Duration = Duration::from_secs(6);

fn secured(broker: &Broker, tls: Tls) -> Config {
    Config::new(Endpoint::new("127.0.0.1", broker.node().ports.stream_tls)).tls(tls)
}

async fn messages_cross_tls_with_an_authority_of_our_own(rt: Runtime, broker: Broker) -> Outcome {
    let url = format!("rabbitmq-stream+tls://localhost:{}", broker.node().ports.stream_tls);
    let it =
        Fixture::with(rt, Config::from_url(&url)?.tls(broker.node().certificates().tls())).await?;
    let producer = it.producer().await?;
    producer.send_batch((0..100).map(|number| padded(number, 20_000))).await.await?;
    expect(&mut it.consumer().await?, 0..100).await?;
    Ok(it.client.close().await?)
}

async fn a_broker_that_cannot_be_verified_is_refused(rt: Runtime, broker: Broker) -> Outcome {
    let trusting = broker.node().certificates().tls();
    for (tls, cause) in [
        (Tls::default(), "UnknownIssuer"),
        (Certificates::generate().tls(), "UnknownIssuer"),
        (trusting.clone().server_name("another.example"), "another.example"),
    ] {
        assert_mentions(fails(ErrorKind::Tls, rt.connect(secured(&broker, tls)).await), cause);
    }
    let plain_port = broker.config().tls(trusting).connect_timeout(MOMENT);
    assert_mentions(rt.connect(plain_port).await.unwrap_err(), "TLS");
    Ok(())
}

async fn a_client_certificate_logs_in_with_external(rt: Runtime, broker: Broker) -> Outcome {
    let config = secured(&broker, broker.node().certificates().mutual_tls());
    let it = Fixture::with(rt, config.credentials("nobody", "unused").external_auth()).await?;
    it.publish(0..3).await?;
    expect(&mut it.consumer().await?, 0..3).await
}

async fn an_updated_secret_keeps_open_connections_alive_and_opens_new_ones(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let (steady, user) = (Fixture::new(rt, &broker).await?, unique("user"));
    let config = broker.config().credentials(&user, token(&user, SHORT_LIFE)).recovery(false);
    let it = steady.through(rt, config).await?;
    let producer = it.producer().await?;
    it.client.update_secret(token(&user, Duration::from_mins(10))).await?;
    rt.sleep(PAST_EXPIRY).await;
    send(&producer, 0..3).await?;
    expect(&mut it.consumer().await?, 0..3).await
}

async fn a_token_is_refreshed_before_it_expires(rt: Runtime, broker: Broker) -> Outcome {
    let (steady, user) = (Fixture::new(rt, &broker).await?, unique("user"));
    let config = broker.config().recovery(false).token_source(user.clone(), move || {
        // It lasts longer than it says, so that a slow machine does not fail the test.
        let secret = token(&user, SHORT_LIFE).into();
        ready(Ok::<_, !>(Token { secret, lifetime: SHORT_LIFE / 2 }))
    });
    let it = steady.through(rt, config).await?;
    let (producer, mut consumer) = (it.producer().await?, it.consumer().await?);
    rt.sleep(PAST_EXPIRY).await;
    send(&producer, 0..3).await?;
    expect(&mut consumer, 0..3).await
}

async fn a_refused_secret_leaves_the_old_one_in_use(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    let producer = it.producer().await?;
    fails(Authentication, it.client.update_secret("wrong").await);
    send(&producer, 0..3).await?;
    expect(&mut it.consumer().await?, 0..3).await
}
