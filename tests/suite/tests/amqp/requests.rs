//! Request and reply, and transactions.

use std::time::Duration;

use tickmq_core::ErrorKind::*;
use tickmq_core::amqp::{Message, Settlement, Target};
use tickmq_core::{Fate, SendLimits};
use tickmq_suite::{Outcome, Runtime, scenarios};

use crate::brokers::Broker;
use crate::fixtures::*;

scenarios!([model, rabbitmq]:
    each_reply_finds_its_request,
    a_late_reply_reaches_no_other_request,
    a_request_past_the_limit_fails_at_once,
    a_lost_connection_fails_the_requests_on_their_way,
    a_transaction_takes_effect_at_its_commit,
    a_transactional_consumer_settles_with_its_sends,
    a_transaction_whose_delivery_went_stale_commits_nothing,
);

async fn each_reply_finds_its_request(rt: Runtime, broker: Broker) -> Outcome {
    let (client, server) = (broker.connect(rt).await?, broker.connect(rt).await?);
    let queue = queue_with(&server, &[]).await?;
    let requester = client.requester(&queue).await?;
    let calls = ["a", "b", "c"].map(|body| {
        let requester = requester.clone();
        rt.spawn(async move { requester.request(body).await })
    });

    let (mut requests, replies) =
        (server.consumer(&queue).await?, server.producer(Target::exchange("")).await?);
    let all = [next(&mut requests).await?, next(&mut requests).await?, next(&mut requests).await?];
    for request in all.iter().rev() {
        replies
            .send(Message::new(text(request).to_uppercase()).in_reply_to(request)?)
            .await?
            .await?;
    }
    for (call, expected) in calls.into_iter().zip([b"A", b"B", b"C"]) {
        assert_eq!(call.await?.body(), expected);
    }
    fails(client.requester("nowhere").await?.request("lost").await, Unroutable, "nowhere");
    Ok(client.close().await?)
}

async fn a_late_reply_reaches_no_other_request(rt: Runtime, broker: Broker) -> Outcome {
    let client = broker.connect(rt).await?;
    let queue = queue_with(&client, &[]).await?;
    let (mut requests, replies) =
        (client.consumer(&queue).await?, client.producer(Target::exchange("")).await?);
    let requester = client.requester(&queue).await?;
    let slow = Message::new("slow").expiration(Duration::from_mins(1));
    fails(requester.with_timeout(QUIET).request(slow).await, Timeout, "no reply");

    let second = rt.spawn(async move { requester.request("second").await });
    for request in [next(&mut requests).await?, next(&mut requests).await?] {
        replies.send(Message::new(request.body()).in_reply_to(&request)?).await?.await?;
    }
    assert_eq!(second.await?.body(), b"second");
    Ok(client.close().await?)
}

async fn a_request_past_the_limit_fails_at_once(rt: Runtime, broker: Broker) -> Outcome {
    let client = broker.connect(rt).await?;
    let queue = queue_with(&client, &[]).await?;
    let limits = SendLimits { max_messages: 1, ..SendLimits::default() };
    let requester = client.requester(&queue).limits(limits).await?;
    let (first, replies) = (requester.clone(), client.producer(Target::exchange("")).await?);
    let first = rt.spawn(async move { first.request("first").await });
    let request = next(&mut client.consumer(&queue).await?).await?;
    fails(requester.request("second").await, Unavailable, "limits");
    replies.send(Message::new("reply").in_reply_to(&request)?).await?;
    assert_eq!(first.await?.body(), b"reply");
    Ok(client.close().await?)
}

async fn a_lost_connection_fails_the_requests_on_their_way(rt: Runtime, broker: Broker) -> Outcome {
    let (proxy, config) = broker.behind_proxy();
    let (client, server) = (rt.connect(config).await?, broker.connect(rt).await?);
    let queue = queue_with(&server, &[]).await?;
    let (mut requests, replies) =
        (server.consumer(&queue).await?, server.producer(Target::exchange("")).await?);
    let requester = client.requester(&queue).await?;
    let ask = |body: &'static str| {
        let requester = requester.clone();
        rt.spawn(async move { requester.request(body).await })
    };
    let first = ask("first");
    next(&mut requests).await?;
    proxy.cut();
    assert_eq!(fails(first.await, ConnectionLost, &queue).fate(), Some(Fate::Unknown));

    let second = ask("second");
    let request = next(&mut requests).await?;
    replies.send(Message::new(request.body()).in_reply_to(&request)?).await?;
    assert_eq!(second.await?.body(), b"second");
    Ok(client.close().await?)
}

async fn a_transaction_takes_effect_at_its_commit(rt: Runtime, broker: Broker) -> Outcome {
    let client = broker.connect(rt).await?;
    let (source, sink) = (queue_with(&client, &["order"]).await?, queue_with(&client, &[]).await?);
    let transaction = client.transaction().await?;
    transaction.get(&source).await?.unwrap().ack();
    transaction.send(&sink, "undone")?;
    transaction.rollback().await?;

    until_it_holds(rt, &client, &source, 1).await;
    transaction.get(&source).await?.unwrap().ack();
    transaction.send(&sink, "invoice")?;
    assert_eq!(client.inspect_queue(&sink).await?.messages, 0);
    transaction.commit().await?;
    assert_eq!(drain(&client, &sink).await?, ["invoice"]);

    transaction.send("nowhere", "dropped")?;
    fails(transaction.commit().await, Unroutable, "was committed");
    transaction.send(&sink, "refused with the next")?;
    transaction.send(Target::exchange("nowhere"), "refused")?;
    assert_eq!(fails(transaction.commit().await, NotFound, "nowhere").fate(), Some(Fate::Rejected));
    transaction.send(&sink, "again")?;
    transaction.commit().await?;
    transaction.close().await?;
    assert_eq!(
        (drain(&client, &source).await?.len(), drain(&client, &sink).await?),
        (0, vec!["again".into()])
    );
    Ok(client.close().await?)
}

async fn a_transactional_consumer_settles_with_its_sends(rt: Runtime, broker: Broker) -> Outcome {
    let client = broker.connect(rt).await?;
    let (source, sink) = (queue_with(&client, &["1", "2"]).await?, queue_with(&client, &[]).await?);
    let mut consumer = client.consumer(&source).transactional().await?;
    let transaction = consumer.transaction();
    for is_committed in [true, false] {
        let delivery = next(&mut consumer).await?;
        transaction.send(&sink, delivery.body())?;
        delivery.ack();
        if is_committed {
            transaction.commit().await?;
        }
    }
    consumer.close().await?;
    assert_eq!(
        (drain(&client, &source).await?, drain(&client, &sink).await?),
        (vec!["2".into()], vec!["1".into()])
    );
    let absent = client.consumer(&source).await?.transaction();
    fails(absent.commit().await, InvalidInput, "not transactional");
    fails(absent.get(&source).await, InvalidInput, "not transactional");
    Ok(client.close().await?)
}

async fn a_transaction_whose_delivery_went_stale_commits_nothing(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let (proxy, config) = broker.behind_proxy();
    let client = rt.connect(config).await?;
    let (source, sink) = (queue_with(&client, &["order"]).await?, queue_with(&client, &[]).await?);
    let mut consumer = client.consumer(&source).transactional().await?;
    let (transaction, stale) = (consumer.transaction(), next(&mut consumer).await?);
    proxy.cut();
    let again = next(&mut consumer).await?;

    transaction.send(&sink, "twice")?;
    assert_eq!(stale.ack(), Settlement::Stale);
    assert_eq!(
        fails(transaction.commit().await, ConnectionLost, "rolled back").fate(),
        Some(Fate::NotSent)
    );
    transaction.send(&sink, "once")?;
    again.ack();
    transaction.commit().await?;
    assert_eq!(drain(&client, &sink).await?, ["once"]);
    Ok(client.close().await?)
}
