//! A node behind a TLS terminator.

use std::mem;

use tickmq_core::disque::Config;
use tickmq_core::{Endpoint, ErrorKind, State};
use tickmq_suite::certificates::Certificates;
use tickmq_suite::{Flow, Outcome, Proxy, Runtime, Terminator, scenarios};

use crate::brokers::{Broker, PASSWORD};
use crate::millis;

scenarios!([model, disque_server] on [tokio_current, blocking]:
    a_node_behind_tls_is_verified_and_serves_every_kind_of_connection,
    a_damaged_tls_record_is_a_lost_connection_and_is_repaired,
);

fn config(front: Endpoint) -> Config {
    Config::new(front).password(PASSWORD).discovery(false).fetch_interval(millis(100))
}

async fn a_node_behind_tls_is_verified_and_serves_every_kind_of_connection(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let certificates = Certificates::generate();
    let front = Terminator::to(broker.endpoint(0).port(), &certificates);
    for tls in [Certificates::generate().tls(), certificates.tls().server_name("elsewhere")] {
        let error = rt.connect(config(front.endpoint()).tls(tls)).await.unwrap_err();
        assert_eq!((error.kind(), error.endpoint()), (ErrorKind::Tls, Some(&front.endpoint())));
        assert!(error.to_string().contains("not trusted"), "{error}");
    }

    let client = rt.connect(config(front.endpoint()).tls(certificates.tls())).await?;
    let id = client.add_job("q", "sealed").await?;
    assert_eq!(client.get_job(["q"]).await?[0].body(), b"sealed");
    assert_eq!(client.ack_job([id]).await?, 1);
    Ok(client.close().await?)
}

async fn a_damaged_tls_record_is_a_lost_connection_and_is_repaired(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let certificates = Certificates::generate();
    let front = Terminator::to(broker.endpoint(0).port(), &certificates);
    let network = Proxy::to(front.endpoint().port());
    let client = rt.connect(config(network.endpoint()).tls(certificates.tls())).await?;
    let (mut changes, mut damage) = (client.state_changes(), 1);
    network
        .rewrite(Flow::ToClient, move |bytes| *bytes.last_mut().unwrap() ^= mem::take(&mut damage));
    assert_eq!(client.queue_len("q").await?, 0);
    let change = changes.next().await.unwrap();
    let State::Recovering(cause) = &change.state else { panic!("{change}") };
    assert!(cause.kind() == ErrorKind::ConnectionLost && cause.to_string().contains("TLS record"));
    Ok(client.close().await?)
}
