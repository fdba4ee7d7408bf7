//! A broker that is killed, frozen or out of disk.

use std::collections::BTreeSet;
use std::time::Duration;

use tickmq_core::ErrorKind::*;
use tickmq_core::amqp::Settlement;
use tickmq_core::{SendLimits, State, Subject};
use tickmq_suite::{Outcome, Runtime, scenarios};

use crate::brokers::Broker;
use crate::fixtures::*;

scenarios!([model]:
    a_frozen_broker_is_noticed_and_work_resumes,
    a_restart_in_mid_flow_loses_nothing,
    an_alarm_stops_publishers_and_no_consumer,
);

mod real {
    use super::*;

    // They take turns at one node, so the runtimes share them out.
    scenarios!([own_rabbitmq] on [tokio_multi, blocking]: a_frozen_broker_is_noticed_and_work_resumes);
    scenarios!([own_rabbitmq] on [tokio_current]: a_restart_in_mid_flow_loses_nothing);
    scenarios!([own_rabbitmq] on [smol, async_std]: an_alarm_stops_publishers_and_no_consumer);
    scenarios!([rabbitmq] on [smol]: a_users_limits_are_named_and_end_no_consumer);
}

async fn a_restart_in_mid_flow_loses_nothing(rt: Runtime, broker: Broker) -> Outcome {
    const COUNT: usize = 3000;
    let _turn = broker.take_turn();
    let client = broker.connect(rt).await?;
    let queue = queue_with(&client, &[]).await?;
    let limits = SendLimits {
        max_messages: 200,
        timeout: Duration::from_secs(100),
        ..SendLimits::default()
    };
    let (producer, mut consumer) =
        (client.producer(&queue).limits(limits).await?, client.consumer(&queue).await?);
    let sending = rt.spawn(async move {
        for number in 0..COUNT {
            producer.send(number.to_string()).await?;
        }
        producer.close().await
    });

    let mut seen = BTreeSet::from_iter(receive(&mut consumer, 300).await?);
    broker.restart(rt).await;
    while seen.len() < COUNT {
        seen.extend(receive(&mut consumer, 1).await?);
    }
    sending.await?;
    assert!(client.statistics().recoveries >= 1);
    Ok(client.close().await?)
}

async fn a_frozen_broker_is_noticed_and_work_resumes(rt: Runtime, broker: Broker) -> Outcome {
    let _turn = broker.take_turn();
    let config =
        broker.config().heartbeat(Duration::from_secs(2)).request_timeout(Duration::from_secs(3));
    let client = rt.connect(config).await?;
    let queue = queue_with(&client, &[]).await?;
    let (producer, mut consumer) = (client.producer(&queue).await?, client.consumer(&queue).await?);
    let mut changes = client.state_changes();

    broker.set_frozen(true);
    let (confirm, asked) =
        (producer.send("patient").await?, rt.spawn(client.inspect_queue(&queue)));
    let is_noticed = |_: &_, is: &State| matches!(is, State::Recovering(_));
    let noticed = rt.timeout(Duration::from_secs(5), await_state(&mut changes, is_noticed)).await;
    broker.set_frozen(false);
    assert!(
        matches!(noticed, Some(State::Recovering(cause)) if cause.to_string().contains("heartbeat"))
    );
    assert!(asked.await.unwrap_err().is_retryable());
    confirm.await?;
    assert_eq!(receive(&mut consumer, 1).await?, ["patient"]);
    Ok(client.close().await?)
}

async fn an_alarm_stops_publishers_and_no_consumer(rt: Runtime, broker: Broker) -> Outcome {
    let _turn = broker.take_turn();
    let client = broker.connect(rt).await?;
    let (backlog, queue) =
        (queue_with(&client, &["body"; 20]).await?, queue_with(&client, &[]).await?);
    let limits = SendLimits {
        max_bytes: 100_000,
        timeout: Duration::from_secs(100),
        ..SendLimits::default()
    };
    let producer = client.producer(&queue).limits(limits).await?;
    let hasty = client.producer(&queue).limits(SendLimits { timeout: QUIET, ..limits }).await?;
    let mut changes = client.state_changes();

    broker.set_alarm(rt, true).await;
    let sending = rt.spawn(async move {
        for _ in 0..1000 {
            producer.send(&[0; 1000]).await?;
        }
        producer.flush().await
    });
    await_state(
        &mut changes,
        |_, is| matches!(is, State::Blocked(reason) if reason.contains("disk")),
    )
    .await;
    let mut consumer = client.consumer(&backlog).prefetch(1).await?;
    for _ in 0..20 {
        assert_eq!(next(&mut consumer).await?.ack(), Settlement::Accepted);
    }
    let (held, outcome) = (client.statistics().unconfirmed_bytes, hasty.send("hasty").await?.await);

    broker.set_alarm(rt, false).await;
    assert!((100_000..102_000).contains(&held), "{held}");
    fails(outcome, Timeout, "disk");
    await_state(&mut changes, |who, is| {
        matches!((who, is), (Subject::Connection, State::Connected(_)))
    })
    .await;
    sending.await?;
    Ok(client.close().await?)
}

async fn a_users_limits_are_named_and_end_no_consumer(rt: Runtime, broker: Broker) -> Outcome {
    let node = broker.node();
    let prepare = r#"
        rabbit_auth_backend_internal:add_user(<<"limited">>, <<"secret">>, <<"test">>),
        rabbit_auth_backend_internal:set_permissions(
            <<"limited">>, <<"/">>, <<".*">>, <<".*">>, <<".*">>, <<"test">>),
        rabbit_auth_backend_internal:set_user_limits(<<"limited">>,
            #{<<"max-connections">> => 2, <<"max-channels">> => 2}, <<"test">>)."#;
    rt.unblock(|| node.ctl(&["eval", prepare])).await;
    let config = broker.config().credentials("limited", "secret");
    let client = rt.connect(config.clone()).await?;
    let queue = queue_with(&client, &[]).await?;
    let mut consumer = client.consumer(&queue).await?;

    // The broker counts channels and connections a moment after they open.
    let mut extra = Vec::new();
    let refusal = loop {
        rt.sleep(QUIET).await;
        match client.consumer(&queue).priority(-1).await {
            Ok(consumer) => extra.push(consumer),
            Err(error) => break error,
        }
    };
    fails(Err::<(), _>(refusal), TooLarge, "number of channels");
    drop(extra);
    send_all(&broker.connect(rt).await?, &queue, &["goes on"]).await?;
    assert_eq!(receive(&mut consumer, 1).await?, ["goes on"]);

    // A lost connection counts until the broker notices, so this must not end a client.
    let mut others = Vec::new();
    while others.last().is_none_or(Result::is_ok) {
        others.push(rt.connect(config.clone()).await);
        rt.sleep(QUIET).await;
    }
    fails(others.pop().unwrap(), Unavailable, "connection limit");
    Ok(())
}
