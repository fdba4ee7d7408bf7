//! Named producers store each message once.

use tickmq_core::ErrorKind::Conflict;
use tickmq_suite::{Flow, Outcome, Runtime, scenarios};

use crate::brokers::Broker;
use crate::fixture::{Fixture, expect, fails, send};

scenarios!([model, rabbitmq]:
    three_runs_with_one_new_message_each_store_three,
    a_replay_with_the_same_ids_is_confirmed_and_dropped,
    the_same_id_twice_in_flight_gives_both_sends_an_outcome,
    messages_whose_confirms_were_lost_are_stored_once,
    a_name_serves_one_producer_at_a_time,
);

async fn three_runs_with_one_new_message_each_store_three(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    for (run, last_id) in (0..).zip([None, Some(1), Some(2)]) {
        let it = it.through(rt, broker.config()).await?;
        let producer = it.producer().name("job").await?;
        assert_eq!(producer.last_publishing_id(), last_id);
        send(&producer, [run]).await?;
        it.client.close().await?;
    }
    assert_eq!(it.stored().await?, [0, 1, 2]);
    Ok(())
}

async fn a_replay_with_the_same_ids_is_confirmed_and_dropped(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    for ids in [&[10, 20][..], &[10, 20, 30]] {
        let producer = it.producer().name("import").await?;
        for &id in ids {
            producer.send(id.to_string()).id(id).await?;
        }
        producer.close().await?;
    }
    assert_eq!(it.client.last_publishing_id(&it.stream, "import").await?, Some(30));
    assert_eq!(it.client.last_publishing_id(&it.stream, "another").await?, None);
    assert_eq!(it.stored().await?, [10, 20, 30]);
    Ok(())
}

async fn the_same_id_twice_in_flight_gives_both_sends_an_outcome(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    let producer = it.producer().name("twice").await?;
    let (first, second) = (producer.send("1").id(5).await?, producer.send("2").id(5).await?);
    first.await?;
    second.await?;
    assert_eq!(it.stored().await?, [1]);
    Ok(())
}

async fn messages_whose_confirms_were_lost_are_stored_once(rt: Runtime, broker: Broker) -> Outcome {
    let direct = Fixture::new(rt, &broker).await?;
    let (proxy, config) = broker.behind_proxy();
    let it = direct.through(rt, config).await?;
    let (producer, mut witness) = (it.producer().name("once").await?, direct.consumer().await?);
    for first in [0, 100, 200] {
        proxy.hold(Flow::ToClient);
        send(&producer, first..first + 100).await?;
        expect(&mut witness, [first]).await?;
        proxy.cut();
        proxy.heal();
        producer.flush().await?;
        expect(&mut witness, first + 1..first + 100).await?;
    }
    assert_eq!(direct.stored().await?, Vec::from_iter(0..300));
    Ok(())
}

async fn a_name_serves_one_producer_at_a_time(rt: Runtime, broker: Broker) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    let first = it.producer().name("only").await?;
    fails(Conflict, it.producer().name("only").await);
    send(&first, 0..100).await?;
    // Its successor must not take the ids of messages that are still draining.
    drop(first);
    it.producer().name("only").await?.send("100").await?.await?;
    assert_eq!(it.stored().await?, Vec::from_iter(0..=100));
    Ok(())
}
