//! TLS and AUTH, and the errors of a wrong address or secret.

use tickmq_core::nsq::{Compression, Config};
use tickmq_core::{Endpoint, ErrorKind, Fate};
use tickmq_suite::certificates::Certificates;
use tickmq_suite::nsq::{GRANTED, SECRET};
use tickmq_suite::{Outcome, Runtime, Terminator, free_port, scenarios, unique};

use crate::brokers::{Broker, CERTIFICATES};
use crate::{CHANNEL, finish};

scenarios!([model_cluster, nsqd_secured]:
    a_secret_inside_tls_and_compression_grants_its_topics_and_no_others,
    a_wrong_secret_or_certificate_is_named_at_once,
);
scenarios!([model, nsqd]: a_closed_port_is_named_at_once);
scenarios!([model, nsqd] on [smol, blocking]: nsqlookupd_behind_tls_is_verified_and_asked);
scenarios!([nsqd] on [smol]: another_port_of_the_server_is_named_at_once);

fn secured(broker: &Broker) -> Config {
    broker.only(0).tls(CERTIFICATES.mutual_tls())
}

async fn a_secret_inside_tls_and_compression_grants_its_topics_and_no_others(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let client =
        rt.connect(secured(&broker).secret(SECRET).compression(Compression::Snappy)).await?;
    let topic = unique(GRANTED);
    let (denied, granted) = (client.producer("other").await?, client.producer(&topic).await?);
    let (refused, taken) = (denied.send("no").await?, granted.send("yes").await?);
    let error = refused.await.unwrap_err();
    assert_eq!((error.kind(), error.fate()), (ErrorKind::AccessRefused, Some(Fate::Rejected)));
    taken.await?;
    assert_eq!(
        client.consumer("other", CHANNEL).await.unwrap_err().kind(),
        ErrorKind::AccessRefused
    );
    assert_eq!(finish(&mut client.consumer(&topic, CHANNEL).await?, 1).await?, ["yes"]);
    assert!(!format!("{client:?}{granted:?}").contains(SECRET));
    Ok(client.close().await?)
}

async fn a_wrong_secret_or_certificate_is_named_at_once(rt: Runtime, broker: Broker) -> Outcome {
    let stranger = Certificates::generate().mutual_tls();
    for (config, kind, cause) in [
        (secured(&broker), ErrorKind::Authentication, "requires a secret"),
        (secured(&broker).secret("hunter2"), ErrorKind::Authentication, "secret is wrong"),
        (broker.only(0).secret("hunter2"), ErrorKind::Tls, "TLS required"),
        (broker.only(0).secret("hunter2").tls(stranger), ErrorKind::Tls, "not trusted"),
    ] {
        let error = rt.connect(config).await.unwrap_err();
        let text = error.to_string();
        assert!(
            error.kind() == kind && text.contains(cause) && !text.contains("hunter2"),
            "{error:?}"
        );
        assert_eq!(error.endpoint(), Some(&broker.endpoint(0)));
    }
    Ok(())
}

async fn a_closed_port_is_named_at_once(rt: Runtime, broker: Broker) -> Outcome {
    let closed = Endpoint::new("127.0.0.1", free_port());
    for config in [Config::new(closed.clone()), Config::discover(closed.clone())] {
        let error = rt.connect(config).await.unwrap_err();
        assert_eq!((error.kind(), error.endpoint()), (ErrorKind::Connect, Some(&closed)));
    }
    Ok(rt.connect(Config::new(closed).nsqd(broker.endpoint(0))).await?.close().await?)
}

async fn another_port_of_the_server_is_named_at_once(rt: Runtime, broker: Broker) -> Outcome {
    let Broker::Real(daemons) = broker else { unreachable!() };
    let (nsqd, lookupd) = (&daemons[0], &daemons[2]);
    for (config, cause) in [
        (Config::new(nsqd.http.clone()), "TCP port of an nsqd"),
        (Config::new(lookupd.http.clone()), "TCP port of an nsqd"),
        (Config::new(lookupd.tcp.clone()), "TCP port of an nsqd"),
        (Config::discover(nsqd.http.clone()), "HTTP port of an nsqlookupd"),
        (Config::discover(nsqd.tcp.clone()), "HTTP port of an nsqlookupd"),
    ] {
        let error = rt.connect(config).await.unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
    Ok(())
}

async fn nsqlookupd_behind_tls_is_verified_and_asked(rt: Runtime, broker: Broker) -> Outcome {
    let fronts = [2, 3].map(|node| Terminator::to(broker.endpoint(node).port(), &CERTIFICATES));
    let config = Config::discover(fronts[0].endpoint()).lookupd(fronts[1].endpoint());
    let config = config.lookupd_token("hunter2");
    for tls in [Certificates::generate().tls(), CERTIFICATES.tls().server_name("elsewhere")] {
        let error = rt.connect(config.clone().lookupd_tls(tls)).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Tls && error.to_string().contains("not trusted"),
            "{error:?}"
        );
    }

    let (client, topic) =
        (rt.connect(config.lookupd_tls(CERTIFICATES.tls())).await?, unique("https"));
    client.producer(&topic).await?.send("found").await?.await?;
    assert_eq!(finish(&mut client.consumer(&topic, CHANNEL).await?, 1).await?, ["found"]);
    Ok(client.close().await?)
}
