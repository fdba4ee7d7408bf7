//! The single connection, through the adapters.

use std::time::Duration;

use tickmq_core::buffer::WriteQueue;
use tickmq_core::stream::wire::{ClientFrame, PublishEntry, Reply, Request, ServerFrame};
use tickmq_core::stream::{Code, Offset, RawConnection};
use tickmq_suite::{Flow, Outcome, Runtime, scenarios};

use crate::brokers::Broker;
use crate::fixture::{Fixture, PATIENCE, assert_mentions, publish_entry};

scenarios!([model, rabbitmq]:
    a_raw_connection_sends_commands_and_yields_what_the_broker_pushes,
    a_raw_connection_yields_heartbeats_and_the_brokers_close,
);

async fn pushed(connection: &mut RawConnection) -> Outcome<ServerFrame> {
    Ok(connection.next_timeout(PATIENCE).await.expect("an open connection")?)
}

async fn a_raw_connection_sends_commands_and_yields_what_the_broker_pushes(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    let mut raw = it.raw_publisher(rt, broker.config()).await?;
    assert_eq!(raw.server().advertised, Some(broker.endpoint(0)));
    let query = Request::QueryOffset { reference: "none".into(), stream: it.stream.clone() };
    let response = raw.request(query).await?;
    assert_eq!(
        (response.code, response.reply),
        (Code::NO_STORED_OFFSET, Reply::QueryOffset { offset: 0 })
    );

    let entry = PublishEntry::message(1, b"hello").entry;
    let confirm = publish_entry(&mut raw, 0, entry.clone()).await?;
    assert!(
        matches!(confirm, ServerFrame::PublishConfirm { publisher: 0, ids } if ids.iter().eq([1]))
    );

    let properties = [("name", "group"), ("single-active-consumer", "true")];
    let properties = properties.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
    let (stream, offset) = (it.stream.clone(), Offset::Next);
    raw.request(Request::Subscribe { subscription: 3, stream, offset, credit: 1, properties })
        .await?
        .code
        .check()?;
    let ServerFrame::ConsumerUpdate { correlation, subscription: 3, active: true } =
        pushed(&mut raw).await?
    else {
        panic!("no activation");
    };
    raw.send(ClientFrame::ConsumerUpdateReply {
        correlation,
        code: Code::OK,
        offset: Some(Offset::First),
    })
    .await?;
    assert!(
        matches!(pushed(&mut raw).await?, ServerFrame::Deliver { subscription: 3, chunk, .. } if chunk.data == entry)
    );

    it.client.delete_stream(&it.stream).await?;
    let update =
        ServerFrame::MetadataUpdate { code: Code::STREAM_NOT_AVAILABLE, stream: it.stream };
    assert_eq!(pushed(&mut raw).await?, update);
    let refusal =
        ServerFrame::PublishError { publisher: 0, errors: vec![(1, Code::NO_SUCH_PUBLISHER)] };
    assert_eq!(publish_entry(&mut raw, 0, entry).await?, refusal);
    Ok(raw.close().await?)
}

async fn a_raw_connection_yields_heartbeats_and_the_brokers_close(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let (proxy, config) = broker.behind_proxy();
    let mut raw = rt.connect(config.heartbeat(Duration::from_secs(1)).raw()).await?;
    assert_eq!(pushed(&mut raw).await?, ServerFrame::Heartbeat);

    let mut close = WriteQueue::default();
    let farewell = ServerFrame::Close {
        correlation: 1,
        code: Code::INTERNAL_ERROR,
        reason: "going down".into(),
    };
    farewell.encode(&mut close)?;
    let close = close.pop_segment().expect("one frame");
    // The broker did not send this Close, so it must not see the reply.
    proxy.hold(Flow::ToBroker);
    proxy.rewrite(Flow::ToClient, move |bytes| *bytes = close.to_vec());
    assert_eq!(pushed(&mut raw).await?, farewell);
    assert_mentions(raw.next().await.expect("a last error").unwrap_err(), "going down");
    assert!(raw.next().await.is_none());
    Ok(())
}
