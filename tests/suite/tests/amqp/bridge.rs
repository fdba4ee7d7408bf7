//! The example that feeds a super stream from a work queue.

use std::collections::BTreeMap;

use tickmq_core::amqp::Message;
use tickmq_core::stream::{self, Offset, hash_partition};
use tickmq_suite::programs::{Run, example};
use tickmq_suite::{Flow, Outcome, Proxy, Runtime, scenarios, unique};

use crate::brokers::Broker;
use crate::fixtures::{QUIET, drain, until_it_holds};

scenarios!([rabbitmq] on [blocking]: the_order_bridge_moves_each_order_once_through_kills_and_cuts);

async fn the_order_bridge_moves_each_order_once_through_kills_and_cuts(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    const ROUND: u32 = 200;
    let (name, node) = (unique("orders"), broker.node());
    let (inbox, rejects) = (format!("{name}.in"), format!("{name}.rejected"));
    let [to_queues, to_streams] = [node.ports.amqp, node.ports.stream].map(Proxy::to);
    let start = || {
        let amqp_url = format!("amqp://{}", to_queues.endpoint());
        let stream_url = format!("rabbitmq-stream://{}", to_streams.endpoint());
        let mut service = example("order_bridge").args([&amqp_url, &stream_url, &name]).start();
        service.wait_for_output(|output| output.starts_with(b"moving"));
        service
    };
    let mut service = start();
    let queues = broker.connect(rt).await?;
    let streams = rt.connect(stream::Config::from_url(&node.stream_url())?).await?;
    let producer = queues.producer(&*inbox).await?;
    let mut consumer = streams.super_consumer(&name).start(Offset::First).await?;

    let customer = |number: u32| format!("customer-{}", number % 7);
    let mut orders = 1..;
    let mut place_orders = async || {
        let placed: Vec<u32> = orders.by_ref().take(ROUND as usize).collect();
        let order = |&number: &u32| {
            Message::new(number.to_string())
                .header("customer", customer(number))
                .header("number", number)
        };
        producer.send_batch(placed.iter().map(order)).await.await
    };
    let mut found = BTreeMap::<String, Vec<u32>>::new();
    let mut read = async |count| -> Outcome {
        for _ in 0..count {
            let delivery = consumer.next().await.expect("the consumer goes on")?;
            let number = str::from_utf8(delivery.body())?.parse()?;
            found.entry(delivery.stream().to_owned()).or_default().push(number);
        }
        Ok(())
    };

    // Killed with orders that never reached the stream, which must not be acknowledged.
    to_streams.hold(Flow::ToBroker);
    place_orders().await?;
    until_it_holds(rt, &queues, &inbox, 0).await;
    rt.sleep(QUIET).await;
    drop(service);
    to_streams.cut();
    to_streams.heal();
    until_it_holds(rt, &queues, &inbox, ROUND).await;

    // Stored orders can be read before the service has their confirms. It has them all by the
    // time that it rejects the next order.
    service = start();
    read(ROUND).await?;
    producer.send("no headers").await?.await?;
    until_it_holds(rt, &queues, &rejects, 1).await;

    // Killed with orders that are stored and not acknowledged.
    to_streams.hold(Flow::ToClient);
    place_orders().await?;
    read(1).await?;
    drop(service);
    to_streams.cut();
    to_streams.heal();

    // Cut off from both sides in mid-flow.
    let _service = start();
    place_orders().await?;
    to_queues.cut();
    to_streams.cut();
    place_orders().await?;
    read(3 * ROUND - 1).await?;

    let mut expected = BTreeMap::<String, Vec<u32>>::new();
    for number in 1..=4 * ROUND {
        let partition = hash_partition(&customer(number), 3);
        expected.entry(format!("{name}-{partition}")).or_default().push(number);
    }
    assert_eq!(found, expected);
    assert_eq!(drain(&queues, &rejects).await?, ["no headers"]);
    Ok(())
}
