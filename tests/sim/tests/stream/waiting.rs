//! Sends and flushes that have to wait: for the socket, for room, and for each other.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;

use futures_lite::future::poll_once;
use tickmq_core::SendLimits;
use tickmq_sim::model::Direction;
use tickmq_sim::stream::Cluster;
use tickmq_sim::{Fault, Network, check, simulate};

use crate::fixtures::*;

async fn counted<T>(polls: Rc<Cell<u64>>, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    poll_fn(|cx| {
        polls.set(polls.get() + 1);
        work.as_mut().poll(cx)
    })
    .await
}

#[test]
fn a_flood_is_paced_by_the_socket_and_has_its_whole_window_when_that_stalls() {
    simulate(0..1, async |sim| {
        let window_bytes = SendLimits::default().max_bytes as u64;
        sim.set_network(Network::STEADY);
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        let producer = client.producer(STREAM).await?;
        let flood = sim.spawn(async move {
            for _ in 0..2000 {
                producer.send(&[7; 16_000]).await?;
            }
            producer.close().await
        });

        while client.statistics().confirmed < 1000 {
            sim.sleep(MILLISECOND / 10).await;
        }
        check::within_bound(
            "unconfirmed",
            client.statistics().unconfirmed_bytes,
            window_bytes / 2,
        )?;

        broker.inject(Fault::Stall(publisher(&broker), Direction::ToBroker));
        sim.sleep(SECOND).await;
        assert!(client.statistics().unconfirmed_bytes >= window_bytes);
        broker.heal_all();
        flood.await?;
        assert_eq!(stored(&broker).len(), 2000);
        Ok(())
    });
}

#[test]
fn a_crowd_of_flooding_tasks_is_not_woken_for_every_write() {
    simulate(0..1, async |sim| {
        sim.set_network(Network::STEADY);
        let (_broker, client) = connect(&sim, Cluster::new(1)).await?;
        let limits = SendLimits { max_bytes: 4 << 20, ..SendLimits::default() };
        let producer = client.producer(STREAM).limits(limits).await?;
        let polls = Rc::new(Cell::new(0));
        let tasks = [(); 200].map(|()| {
            let producer = producer.clone();
            sim.spawn(counted(polls.clone(), async move {
                for _ in 0..10 {
                    producer.send(&[7; 32_000]).await?;
                }
                producer.flush().await
            }))
        });
        for task in tasks {
            task.await?;
        }
        Ok(check::within_bound("polls", polls.get(), 10_000)?)
    });
}

#[test]
fn a_thousand_tasks_that_send_and_flush_go_in_turn_and_are_each_polled_a_few_times() {
    simulate(0..1, async |sim| {
        sim.set_network(Network::STEADY);
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        let limits = SendLimits { max_messages: 1, ..SendLimits::default() };
        let producer = client.producer(STREAM).limits(limits).await?;
        broker.inject(Fault::Freeze(0));
        let (polls, mut tasks) = (Rc::new(Cell::new(0)), Vec::new());
        for number in numbers(0..1000) {
            let producer = producer.clone();
            tasks.push(sim.spawn(counted(polls.clone(), async move {
                producer.send(number).await?;
                producer.flush().await
            })));
            sim.sleep(MILLISECOND / 10).await;
        }
        broker.heal_all();
        for task in tasks {
            task.await?;
        }
        assert!(stored(&broker) == numbers(0..1000), "the sends went out of turn");
        Ok(check::within_bound("polls", polls.get(), 10_000)?)
    });
}

#[test]
fn waiting_sends_that_are_left_alone_or_dropped_hold_up_no_other() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        let limits = SendLimits { max_messages: 1, ..SendLimits::default() };
        let producer = client.producer(STREAM).limits(limits).await?;
        broker.inject(Fault::Freeze(0));
        producer.send("first").await?;
        let mut neglected = [(); 3].map(|()| producer.send("never"));
        for send in &mut neglected {
            assert!(poll_once(&mut *send).await.is_none() && poll_once(send).await.is_none());
        }
        let [_left_alone, _left_alone_too, dropped] = neglected;
        let other = producer.clone();
        let last = sim.spawn(async move { other.send("last").await?.await });
        sim.sleep(MILLISECOND).await;
        drop(dropped);
        broker.heal_all();
        check::progress(&sim, "the last send", SECOND, last).await??;
        assert_eq!(stored(&broker), ["first", "last"]);
        Ok(())
    });
}
