//! Tests a consumer of your own through a broker's crash, on 100 seeds.

use std::time::Duration;

use tickmq_core::stream::{Client, Config, Offset};
use tickmq_sim::{Fault, Outcome, check, simulate, stream::Cluster};

/// The code under test. It takes the same `Client` in production.
async fn bill(client: Client, count: usize) -> Outcome<Vec<Vec<u8>>> {
    let mut consumer = client.consumer("orders").name("billing").start(Offset::First).await?;
    let mut billed = Vec::new();
    while billed.len() < count {
        let order = consumer.next().await.ok_or("the consumer ended")??;
        billed.push(order.body().to_vec());
        order.done();
    }
    Ok(billed)
}

fn main() {
    simulate(0..100, async |sim| {
        let broker = sim.start(Cluster::new(1));
        let client = sim.connect(Config::from_url(&broker.url())?).await?;
        client.create_stream("orders").await?;
        let producer = client.producer("orders").name("shop").await?;
        let orders: Vec<_> = (0..50).map(|number| format!("order {number}")).collect();
        let billing = sim.spawn(bill(client, orders.len()));

        producer.send_batch(&orders[..25]).await;
        sim.sleep_up_to(Duration::from_millis(20)).await;
        broker.suffer(Fault::Crash(0), Duration::from_secs(3)).await;
        producer.send_batch(&orders[25..]).await.await?;

        let billed = check::progress(&sim, "billing", Duration::from_secs(30), billing).await??;
        Ok(check::same_sequence(&orders, &billed)?)
    });
    println!("Every order was billed once, in order, on every seed.");
}
