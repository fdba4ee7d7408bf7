//! Fetching ahead, giving up on a fetch, and acknowledging.

use tickmq_core::ErrorKind;
use tickmq_core::disque::{BadJob, ErrorCode};
use tickmq_sim::model::Direction;
use tickmq_sim::{Fault, Sim, simulate};

use crate::{SEEDS, fill, millis, seconds, start};

#[test]
fn an_idle_consumer_never_times_out_and_holds_up_no_acknowledgement() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = start(&sim, 1, |it| it.fetch_interval(seconds(60))).await?;
        fill(&broker, 0, 1, 1);
        let mut consumer = client.consumer("q").await?;
        let job = consumer.next().await.unwrap()?;
        assert!(sim.timeout(seconds(200), consumer.next()).await.is_none());

        job.ack()?;
        sim.timeout(seconds(1), client.flush_acks()).await.expect("a prompt reply")?;
        assert!(broker.with(|cluster, _| cluster.unacknowledged().is_empty()));
        assert_eq!(client.statistics().recoveries, 0);
        Ok(())
    });
}

#[test]
fn fetches_that_are_cancelled_over_and_over_share_one_getjob_and_lose_nothing() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = start(&sim, 1, |it| it.fetch_interval(seconds(60))).await?;
        let fetch = || client.get_job(["q"]).with_counters();
        for _ in 0..50 {
            assert!(sim.timeout(millis(100), fetch()).await.is_none());
        }
        assert_eq!(broker.with(|cluster, _| cluster.command_count(0, "GETJOB")), 1);

        let waiting = sim.spawn(fetch().into_future());
        sim.sleep(millis(1)).await;
        fill(&broker, 0, 1, 1);
        assert_eq!(waiting.await?[0].counters(), Some(Default::default()));
        Ok(())
    });
}

#[test]
fn a_fetch_dropped_after_its_reply_came_gives_the_job_back() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = start(&sim, 1, |it| it).await?;
        let mut fetch = client.get_job(["q"]).into_future();
        assert!(sim.timeout(millis(1), &mut fetch).await.is_none());
        fill(&broker, 0, 1, 1);
        sim.sleep(seconds(2)).await;
        assert_eq!(broker.with(|cluster, _| cluster.queued()), 0);

        drop(fetch);
        client.flush_acks().await?;
        assert_eq!(broker.with(|cluster, _| cluster.queued()), 1);
        Ok(())
    });
}

#[test]
fn a_slow_worker_holds_one_job_and_its_connection_lives() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = start(&sim, 1, |it| it.heartbeat(seconds(1))).await?;
        fill(&broker, 0, 100, 1);
        let mut consumer = client.consumer("q").await?;
        for taken in 1..=5 {
            let job = consumer.next().await.unwrap()?;
            sim.sleep(seconds(10)).await;
            assert_eq!(broker.with(|cluster, _| cluster.queued()), 100 - taken);
            job.ack()?;
        }
        assert_eq!(client.statistics().recoveries, 0);
        Ok(())
    });
}

#[test]
fn a_stalled_consumer_stays_within_its_bytes_when_jobs_suddenly_grow() {
    simulate(0..3, async |sim| {
        let (broker, client) = start(&sim, 1, |it| it).await?;
        fill(&broker, 0, 400, 1);
        fill(&broker, 0, 100, 20_000);
        let mut consumer = client.consumer("q").max_unread_bytes(100_000).await?;
        for _ in 0..400 {
            consumer.next().await.unwrap()?.ack()?;
        }
        sim.sleep(seconds(100)).await;
        assert!((100_000..500_000).contains(&client.statistics().unread_bytes));
        client.add_job("other", "work goes on").await?;

        for _ in 0..100 {
            assert_eq!(consumer.next().await.unwrap()?.additional_deliveries(), 0);
        }
        assert_eq!(client.statistics().recoveries, 0);
        Ok(())
    });
}

#[test]
fn a_job_above_the_limit_fails_a_fetch_and_the_others_go_back() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = start(&sim, 1, |it| it.max_frame_bytes(1024)).await?;
        [1, 2000, 1].into_iter().for_each(|bytes| fill(&broker, 0, 1, bytes));
        let error = client.get_job(["q"]).count(3).await.unwrap_err();
        client.ack_job([error.detail::<BadJob>().unwrap().job.id()]).await?;
        client.flush_acks().await?;
        assert_eq!(client.get_job(["q"]).count(3).await?.len(), 2);
        Ok(())
    });
}

#[test]
fn acknowledgements_outlive_their_connection() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = start(&sim, 3, |it| it).await?;
        fill(&broker, 0, 5, 1);
        let jobs = client.get_job(["q"]).count(5).await?;
        broker.inject(Fault::Freeze(0));
        jobs.iter().try_for_each(|job| job.ack())?;
        sim.sleep(seconds(1)).await;
        broker.inject(Fault::Crash(0));
        client.close().await?;
        assert!(broker.with(|cluster, _| cluster.unacknowledged().is_empty()));
        assert_eq!(jobs[0].ack().unwrap_err().kind(), ErrorKind::Closed);
        Ok(())
    });
}

#[test]
fn a_refused_nack_is_reported_by_the_flushes_that_wait_for_it_and_not_again() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = start(&sim, 1, |it| it).await?;
        fill(&broker, 0, 1, 1);
        broker.with(|cluster, host| cluster.set_out_of_memory(host, 0, true));
        client.get_job(["q"]).await?[0].nack()?;
        for flush in [(); 2].map(|()| sim.spawn(client.flush_acks())) {
            assert_eq!(ErrorCode::of(&flush.await.unwrap_err()), Some(ErrorCode::OutOfMemory));
        }
        Ok(client.close().await?)
    });
}

#[test]
fn a_job_scheduled_days_ahead_comes_then_and_can_still_be_extended() {
    simulate(0..1, async |sim| {
        let (broker, client) = start(&sim, 1, |it| it).await?;
        let three_days = seconds(3 * 86_400);
        client.queue("q").schedule(&7, client.time().await? + three_days).await?;
        client.close().await?;

        sim.set_time_limit(three_days * 2);
        sim.sleep(three_days - seconds(10)).await;
        let client = sim.connect(tickmq_core::disque::Config::from_url(&broker.url())?).await?;
        let queue = client.queue::<u32>("q");
        assert!(queue.pull(seconds(5)).await?.is_none());
        let job = queue.pull(seconds(10)).await?.unwrap();
        assert_eq!((job.value, queue.processing(&job).await?), (7, seconds(300)));
        Ok(())
    });
}

#[test]
fn thousands_of_unread_at_most_once_jobs_go_back_in_work_that_grows_with_their_number() {
    Sim::new(1).run(async |sim| {
        const JOBS: usize = 4000;
        let (broker, client) = start(&sim, 1, |it| it).await?;
        let producer = client.producer("q").retry(seconds(0)).await?;
        producer.send_batch(["x"; JOBS]).await.await?;
        let mut fetch = client.get_job(["q"]).count(JOBS as u32).into_future();
        assert!(sim.timeout(millis(0), &mut fetch).await.is_none());
        sim.sleep(seconds(5)).await;
        assert_eq!(broker.with(|cluster, _| cluster.queued()), 0);

        drop(fetch);
        client.flush_acks().await?;
        assert_eq!(broker.with(|cluster, _| cluster.queued()), JOBS);
        Ok(())
    });
}

#[test]
fn a_low_max_settlements_holds_fetches_back_before_it_fails_an_acknowledgement() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = start(&sim, 1, |it| it.max_settlements(64)).await?;
        fill(&broker, 0, 100, 1);
        let stall = Fault::Stall(broker.connections()[0], Direction::ToClient);
        broker.inject(stall);
        let mut consumer =
            client.consumer("empty").and_queue("q").prefetch(10).total_jobs(100).await?;
        let working = sim.spawn(async move {
            while let Some(job) = consumer.next().await {
                job?.ack()?;
            }
            consumer.close().await
        });
        sim.sleep(seconds(5)).await;
        broker.heal(stall);
        Ok(working.await?)
    });
}
