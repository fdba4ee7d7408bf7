//! Logging in, TLS and secrets.

use std::time::Duration;

use tickmq_core::ErrorKind::*;
use tickmq_core::amqp::Config;
use tickmq_core::{Endpoint, Tls};
use tickmq_suite::rabbitmq::token;
use tickmq_suite::{Outcome, Runtime, free_port, scenarios};

use crate::brokers::Broker;
use crate::fixtures::*;

scenarios!([model, rabbitmq]: a_first_connection_that_fails_says_why, a_dead_first_host_is_passed_over);
scenarios!([rabbitmq]: tls_verifies_the_broker_and_can_identify_the_client);
scenarios!([rabbitmq] on [smol]: another_protocols_port_is_named_as_the_cause, a_token_is_renewed_on_every_connection);

async fn a_first_connection_that_fails_says_why(rt: Runtime, broker: Broker) -> Outcome {
    let wrong = fails(
        rt.connect(broker.config().credentials("guest", "hunter2")).await,
        Authentication,
        "password",
    );
    assert!(!wrong.is_retryable() && !format!("{wrong:?}").contains("hunter2"));
    fails(rt.connect(broker.config().virtual_host("elsewhere")).await, NotFound, "elsewhere");
    let closed = Config::new(Endpoint::new("127.0.0.1", free_port()));
    fails(rt.connect(closed).await, Connect, "refused");
    Ok(())
}

async fn a_dead_first_host_is_passed_over(rt: Runtime, broker: Broker) -> Outcome {
    let url = format!("amqp://127.0.0.1:{},127.0.0.1:{}", free_port(), broker.port());
    let client = rt.connect(Config::from_url(&url)?.connection_name("second choice")).await?;
    assert_eq!(drain(&client, &queue_with(&client, &["here"]).await?).await?, ["here"]);
    Ok(client.close().await?)
}

async fn tls_verifies_the_broker_and_can_identify_the_client(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let (ports, certificates) = (broker.node().ports, broker.node().certificates());
    let secure = Config::from_url(&format!("amqps://127.0.0.1:{}", ports.amqp_tls))?;
    let external = secure.clone().credentials("nobody", "").external_auth();
    for config in
        [secure.clone().tls(certificates.tls()), external.clone().tls(certificates.mutual_tls())]
    {
        let client = rt.connect(config).await?;
        assert_eq!(drain(&client, &queue_with(&client, &["secret"]).await?).await?, ["secret"]);
        client.close().await?;
    }
    fails(
        rt.connect(secure.clone().tls(Tls::default())).await,
        tickmq_core::ErrorKind::Tls,
        "certificate",
    );
    fails(
        rt.connect(secure.tls(certificates.tls().server_name("elsewhere"))).await,
        tickmq_core::ErrorKind::Tls,
        "elsewhere",
    );
    fails(rt.connect(external.tls(certificates.tls())).await, Authentication, "");
    fails(rt.connect(broker.config().external_auth()).await, InvalidInput, "needs TLS");
    Ok(())
}

async fn another_protocols_port_is_named_as_the_cause(rt: Runtime, broker: Broker) -> Outcome {
    let ports = broker.node().ports;
    for port in [ports.stream, ports.amqp_tls] {
        let config =
            Config::new(Endpoint::new("127.0.0.1", port)).connect_timeout(Duration::from_secs(1));
        let error = rt.connect(config).await.unwrap_err();
        assert!(error.to_string().contains("is this the right port"), "{error}");
    }
    Ok(())
}

async fn a_token_is_renewed_on_every_connection(rt: Runtime, broker: Broker) -> Outcome {
    let brief = Duration::from_secs(3);
    let client = rt.connect(broker.config().credentials("", token("app", brief))).await?;
    let queue = queue_with(&client, &[]).await?;
    let producer = client.producer(&queue).await?;
    client.update_secret(token("app", Duration::from_mins(10))).await?;
    rt.sleep(brief + Duration::from_secs(2)).await;
    producer.send("still here").await?.await?;
    assert_eq!(drain(&client, &queue).await?, ["still here"]);
    assert_eq!(client.statistics().recoveries, 0);

    fails(client.update_secret("no token").await, Authentication, "530");
    producer.send("back with the good token").await?.await?;
    Ok(client.close().await?)
}
