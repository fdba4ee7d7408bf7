//! Handles that several tasks use at once, or that hold one another.

use std::cell::Cell;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use futures_lite::StreamExt;
use futures_lite::future::zip;
use tickmq_core::stream::wire::{Request, ServerFrame};
use tickmq_core::stream::{Client, Filter, Offset};
use tickmq_core::{Error, Fate, SendLimits, State};
use tickmq_sim::stream::Cluster;
use tickmq_sim::{Fault, Sim, check, simulate};

use crate::fixtures::{SECOND, STREAM, append, connect, start};

#[test]
fn a_waiting_send_gets_its_turn_beside_a_task_that_sends_flat_out() {
    simulate(0..3, async |sim| {
        let (_broker, client) = connect(&sim, Cluster::new(1)).await?;
        let limits = SendLimits { max_messages: 10, timeout: SECOND, ..SendLimits::default() };
        let producer = client.producer(STREAM).limits(limits).await?;
        let is_over = Cell::new(false);
        let flood = async { while !is_over.get() && producer.send("flood").await.is_ok() {} };
        let modest = async {
            let sent = producer.send("modest").await;
            is_over.set(true);
            sent
        };
        zip(flood, modest).await.1?.await?;
        Ok(())
    });
}

#[test]
fn flushes_that_wait_together_all_report_the_failure() {
    simulate(0..3, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        let producer = client.producer(STREAM).await?;
        broker.inject(Fault::Crash(0));
        producer.send("lost").await?;

        let (first, second) = zip(producer.flush(), producer.clone().flush()).await;
        assert_eq!((first.unwrap_err().failed_sends(), second.unwrap_err().failed_sends()), (1, 1));
        Ok(producer.flush().await?)
    });
}

#[test]
fn a_dropped_watcher_of_the_state_does_not_keep_its_task_in_memory() {
    struct Task;
    #[expect(clippy::manual_noop_waker, reason = "its references are counted")]
    impl Wake for Task {
        fn wake(self: Arc<Self>) {}
    }
    simulate(0..1, async |sim| {
        let (_broker, client) = connect(&sim, Cluster::new(1)).await?;
        let (task, mut changes) = (Arc::new(Task), client.state_changes());
        let polled =
            pin!(changes.next()).poll(&mut Context::from_waker(&Waker::from(task.clone())));
        assert!(polled.is_pending());
        drop(changes);
        assert_eq!(Arc::strong_count(&task), 1);
        Ok(())
    });
}

#[test]
fn a_filter_may_own_a_producer_of_the_same_client() {
    simulate(0..3, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        let producer = client.producer(STREAM).await?;
        let filter = Filter::new(["emea"], move |_| producer.stream() == STREAM);
        client.consumer(STREAM).filter(filter).await?.close().await?;

        let is_gone = || broker.with(|cluster, _| cluster.publishers(STREAM).is_empty());
        Ok(check::eventually(&sim, "the producer's close", SECOND, is_gone).await?)
    });
}

#[test]
fn a_failure_that_was_seen_after_its_producer_was_dropped_is_not_reported_again() {
    simulate(0..3, async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        let producer = client.producer(STREAM).await?;
        broker.inject(Fault::Freeze(0));
        let (seen, _unseen) = (producer.send("one").await?, producer.send("two").await?);
        drop(producer);

        assert_eq!(seen.await.unwrap_err().fate(), Some(Fate::Unknown));
        assert_eq!(client.close().await.unwrap_err().failed_sends(), 1);
        Ok(())
    });
}

#[test]
fn a_thousand_named_producers_and_consumers_share_nine_connections() {
    Sim::new(0).run(async |sim| {
        let (_broker, client) = connect(&sim, Cluster::new(1)).await?;
        let echo = async |client: Client, stream: String| {
            client.create_stream(&stream).await?;
            let mut consumer = client.consumer(&stream).name("reader").await?;
            let producer = client.producer(&stream).name("writer").await?;
            producer.send(&stream).await?;
            assert_eq!(consumer.next().await.expect("it is open")?.body(), stream.as_bytes());
            Ok::<_, Error>((producer, consumer))
        };
        let start = |number| sim.spawn(echo(client.clone(), format!("stream-{number}")));
        let mut open = Vec::new();
        for pair in Vec::from_iter((0..1000).map(start)) {
            open.push(pair.await?);
        }
        assert_eq!(client.statistics().connections, 9);
        Ok(client.close().await?)
    });
}

#[test]
fn a_watcher_that_falls_behind_gets_as_many_changes_as_it_asked_to_keep() {
    Sim::new(0).run(async |sim| {
        let (_broker, client) = connect(&sim, Cluster::new(1)).await?;
        let changes = client.state_changes().max_unread_changes(3);
        for _ in 0..5 {
            client.producer(STREAM).await?.close().await?;
        }
        client.close().await?;
        let kept: Vec<_> = changes.map(|change| change.state).collect().await;
        assert!(matches!(
            kept[..],
            [State::Connected(_), State::Closed(None), State::Closed(None)]
        ));
        Ok(())
    });
}

#[test]
fn a_raw_connection_stops_reading_at_its_bound_until_the_frames_are_taken() {
    Sim::new(0).run(async |sim| {
        let (broker, config) = start(&sim, Cluster::new(1))?;
        let mut raw = sim.connect(config.raw().max_queued_bytes(1000)).await?;
        let (stream, offset, properties) = (STREAM.to_owned(), Offset::First, Vec::new());
        raw.request(Request::Subscribe { subscription: 0, stream, offset, credit: 1, properties })
            .await?;
        append(&broker, [[0; 2000]]);
        sim.sleep(SECOND).await;

        let mut reply = raw.request(Request::Unsubscribe { subscription: 0 });
        assert!(sim.timeout(SECOND, &mut reply).await.is_none());
        assert!(matches!(raw.next().await, Some(Ok(ServerFrame::Deliver { .. }))));
        Ok(reply.await?.code.check()?)
    });
}
