//! Three real nodes, of which the one in use is killed.

use std::collections::BTreeSet;
use std::time::Duration;

use tickmq_core::amqp::{Config, Target};
use tickmq_core::{ErrorKind, SendLimits};
use tickmq_suite::rabbitmq::Node;
use tickmq_suite::{Outcome, Runtime, scenarios};

use crate::fixtures::*;

scenarios!([rabbitmq_cluster] on [tokio_multi]: no_message_is_missing_when_the_node_in_use_is_killed);

async fn no_message_is_missing_when_the_node_in_use_is_killed(
    rt: Runtime,
    nodes: [Node; 3],
) -> Outcome {
    const COUNT: usize = 3000;
    let hosts = nodes.each_ref().map(|node| format!("127.0.0.1:{}", node.ports.amqp));
    let config = Config::from_url(&format!("amqp://{}", hosts.join(",")))?;
    let client = rt.connect(config).await?;
    // The first node has both connections, the leader of one queue and the whole of the others.
    client.declare_queue("replicated").quorum().quorum_group_size(3).await?;
    client.declare_queue("homed").classic().await?;
    client.bind_queue("replicated", "amq.fanout").await?;
    let temporary = client.temporary_queue().await?.name;
    let mut moved = client.consumer(&temporary).await?;
    let limits =
        SendLimits { max_messages: 100, timeout: Duration::from_mins(1), ..Default::default() };
    let producer = client.producer(Target::exchange("amq.fanout")).limits(limits).await?;
    let mut consumer = client.consumer("replicated").await?;
    let sending = rt.spawn(async move {
        for number in 0..COUNT {
            producer.send(number.to_string()).await?;
        }
        producer.close().await
    });

    let mut seen = BTreeSet::from_iter(receive(&mut consumer, 200).await?);
    nodes[0].kill();
    assert!(client.statistics().confirmed < COUNT as u64, "the kill came too late");
    while seen.len() < COUNT {
        seen.extend(receive(&mut consumer, 1).await?);
    }
    sending.await?;

    // The temporary queue has come back on another node, though the broker still knows the old one.
    client.producer(&temporary).await?.send("moved").await?.await?;
    assert_eq!(receive(&mut moved, 1).await?, ["moved"]);

    // The broker leaves a request about a queue whose node is down unanswered, and refuses messages.
    fails(client.inspect_queue("homed").await, ErrorKind::Timeout, "homed");
    client.bind_queue("homed", "amq.direct").await?;
    fails(
        client.producer("homed").await?.send("refused").await?.await,
        ErrorKind::Rejected,
        "homed",
    );
    Ok(())
}
