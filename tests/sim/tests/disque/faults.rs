//! Nodes and networks that fail in exact ways.

use std::assert_matches;
use std::cell::Cell;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;

use tickmq_core::disque::{Config, ErrorCode};
use tickmq_core::{ErrorKind, Fate, SendLimits, State, Subject};
use tickmq_sim::disque::Cluster;
use tickmq_sim::model::Direction;
use tickmq_sim::{Fault, Network, simulate};

use crate::{SEEDS, current, fill, millis, seconds, start};

#[test]
fn an_add_whose_reply_is_lost_is_unknown_or_else_resent() {
    simulate(SEEDS, async |sim| {
        let resend = sim.seed() % 2 == 0;
        let (broker, client) = start(&sim, 3, |it| it).await?;
        let producer = client.producer("q").resend(resend).await?;
        producer.send("first").await?.await?;
        let peers = broker.connections();
        let (control, adds) = (peers[0], peers[3]);
        [control, adds]
            .into_iter()
            .for_each(|peer| broker.inject(Fault::Stall(peer, Direction::ToClient)));
        let confirm = producer.send("bulk").await?;
        let single = sim.spawn(client.add_job("q", "single").resend(resend).into_future());

        let fates =
            [confirm.await.err(), single.await.err()].map(|error| error.and_then(|it| it.fate()));
        assert_eq!(fates, [(!resend).then_some(Fate::Unknown); 2]);
        assert_eq!(broker.with(|cluster, _| cluster.added().len()), if resend { 5 } else { 3 });
        Ok(())
    });
}

#[test]
fn an_add_that_waits_for_a_frozen_node_holds_up_no_other_command_and_has_a_deadline() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = start(&sim, 3, |it| it).await?;
        broker.inject(Fault::Freeze(2));
        let adding = sim.spawn(client.add_job("q", "x").into_future());
        sim.sleep(seconds(1)).await;
        sim.timeout(seconds(1), client.queue_len("q")).await.expect("a prompt reply")?;
        let error =
            sim.timeout(seconds(5), adding).await.expect("the replication timeout").unwrap_err();
        assert_eq!(
            (ErrorCode::of(&error), error.fate()),
            (Some(ErrorCode::NoReplication), Some(Fate::Unknown))
        );
        Ok(())
    });
}

#[test]
fn a_blocked_add_that_gets_leaving_is_resent_elsewhere_if_so_chosen() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = start(&sim, 4, |it| it).await?;
        let producer = client.producer("q").resend(true).await?;
        [2, 3].into_iter().for_each(|node| broker.inject(Fault::Freeze(node)));
        let confirm = producer.send("x").await?;
        sim.sleep(seconds(1)).await;
        broker.with(|cluster, host| cluster.set_leaving(host, 0, true));
        broker.heal(Fault::Freeze(2));
        broker.heal(Fault::Freeze(3));
        confirm.await?;
        assert_ne!(current(&client).unwrap(), broker.endpoint(0));
        assert_eq!(client.statistics().resent, 1);
        Ok(())
    });
}

#[test]
fn a_frozen_node_is_noticed_within_five_seconds_and_work_resumes_with_it() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = start(&sim, 1, |it| it.heartbeat(seconds(2))).await?;
        let (mut consumer, mut changes) = (client.consumer("q").await?, client.state_changes());
        assert!(sim.timeout(seconds(3), consumer.next()).await.is_none());
        broker.inject(Fault::Freeze(0));
        let change = sim.timeout(seconds(5), changes.next()).await.flatten().unwrap();
        assert_matches!(change.state, State::Recovering(_));

        let unsent = sim.timeout(seconds(16), client.add_job("q", "x")).await.unwrap().unwrap_err();
        assert_eq!((unsent.kind(), unsent.fate()), (ErrorKind::Timeout, Some(Fate::NotSent)));
        let fetch = client.get_job(["q"]).timeout(seconds(1));
        assert_eq!(
            sim.timeout(seconds(12), fetch).await.unwrap().unwrap_err().kind(),
            ErrorKind::Timeout
        );

        broker.heal(Fault::Freeze(0));
        client.add_job("q", "after").await?;
        assert_eq!(consumer.next().await.unwrap()?.body(), b"after");
        Ok(())
    });
}

#[test]
fn when_a_node_stops_reading_sends_wait_the_stall_shows_and_consumers_go_on() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = start(&sim, 1, |it| it).await?;
        let producer = client
            .producer("out")
            .limits(SendLimits { max_bytes: 10_000, ..SendLimits::default() })
            .await?;
        producer.send("first").await?.await?;
        let (mut changes, adds) = (client.state_changes(), *broker.connections().last().unwrap());
        broker.with(|_, host| host.set_paused(adds, true));
        let flat_out = async { while producer.send(&[0; 100]).await.is_ok() {} };
        assert!(sim.timeout(seconds(5), flat_out).await.is_none());
        assert!(client.statistics().unconfirmed_bytes < 10_200);
        let change = changes.next().await.unwrap();
        assert!(
            matches!((&change.subject, &change.state), (Subject::Producer(_), State::Blocked(_))),
            "{change}"
        );
        fill(&broker, 0, 1, 1);
        client.get_job(["q"]).await?[0].ack()?;

        broker.with(|_, host| host.set_paused(adds, false));
        Ok(client.close().await?)
    });
}

#[test]
fn a_late_reply_reaches_no_other_request() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = start(&sim, 1, |it| it.request_timeout(seconds(1))).await?;
        fill(&broker, 0, 3, 1);
        let stall = Fault::Stall(broker.connections()[0], Direction::ToClient);
        broker.inject(stall);
        assert_eq!(client.queue_len("q").await.unwrap_err().kind(), ErrorKind::Timeout);
        let next = sim.spawn(client.queue_len("empty"));
        sim.sleep(millis(100)).await;
        broker.heal(stall);
        assert_eq!((next.await?, client.statistics().recoveries), (0, 0));
        Ok(())
    });
}

#[test]
fn no_more_commands_are_pipelined_than_the_limits_allow() {
    simulate(SEEDS, async |sim| {
        let by_count = sim.seed() % 2 == 0;
        let limit = |config: Config| {
            if by_count { config.max_requests(4) } else { config.max_request_bytes(4000) }
        };
        let (broker, client) = start(&sim, 1, limit).await?;
        let stall = Fault::Stall(broker.connections()[0], Direction::ToClient);
        broker.inject(stall);
        let lengths = Vec::from_iter((0..20).map(|_| sim.spawn(client.queue_len([b'q'; 1000]))));
        sim.sleep(seconds(2)).await;
        assert_eq!(broker.with(|cluster, _| cluster.command_count(0, "QLEN")), 4);
        broker.heal(stall);
        for length in lengths {
            assert_eq!(length.await?, 0);
        }
        Ok(())
    });
}

#[test]
fn replies_that_arrive_a_byte_at_a_time_mean_the_same() {
    simulate(0..3, async |sim| {
        sim.set_network(Network { max_read_bytes: 1, ..Network::STEADY });
        let (_, client) = start(&sim, 3, |it| it).await?;
        let bodies = ["", "\r\n", "-ERR", "*1\r\n$1\r\nx\r\n"];
        client.producer("q").await?.send_batch(bodies).await.await?;
        let jobs = client.get_job(["q"]).count(9).with_counters().await?;
        assert_eq!(Vec::from_iter(jobs.iter().map(|job| job.body())), bodies.map(str::as_bytes));
        Ok(())
    });
}

#[test]
fn an_absurd_reply_fails_its_request_at_once_and_the_client_recovers() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = start(&sim, 1, |it| it).await?;
        for absurd in ["$500000000\r\n", "*2000000000\r\n", &"*1\r\n".repeat(100), "HTTP/1.1 400"] {
            client.hello().await?;
            let control = broker.connections()[0];
            broker.with(|_, host| host.set_paused(control, true));
            let request = sim.spawn(client.queue_len("q"));
            sim.sleep(millis(1)).await;
            broker.with(|_, host| host.send(control, absurd.as_bytes()));
            let error = sim.timeout(seconds(1), request).await.unwrap().unwrap_err();
            assert_matches!(error.kind(), ErrorKind::TooLarge | ErrorKind::Protocol, "{error:?}");
            sim.sleep(seconds(2)).await;
        }
        Ok(())
    });
}

#[test]
fn without_recovery_a_lost_node_ends_everything_with_its_cause() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = start(&sim, 3, |it| it.recovery(false)).await?;
        let (producer, mut consumer) = (client.producer("q").await?, client.consumer("q").await?);
        let pulling = sim.spawn(client.get_job(["q"]).into_future());
        sim.sleep(millis(500)).await;
        broker.inject(Fault::Crash(0));
        sim.sleep(millis(100)).await;
        assert_eq!(consumer.next().await.unwrap().unwrap_err().kind(), ErrorKind::ConnectionLost);
        assert!(consumer.next().await.is_none());
        assert_eq!(pulling.await.unwrap_err().kind(), ErrorKind::ConnectionLost);
        assert_eq!(producer.send("x").await.unwrap_err().fate(), Some(Fate::NotSent));
        assert_eq!(client.hello().await.unwrap_err().kind(), ErrorKind::ConnectionLost);
        Ok(())
    });
}

#[test]
fn closing_with_no_node_left_counts_the_jobs_that_were_not_added() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = start(&sim, 1, |it| it).await?;
        let producer = client.producer("q").await?;
        broker.inject(Fault::Crash(0));
        sim.sleep(seconds(1)).await;
        drop(producer.send_batch(["x"; 1000]).await);
        let error = sim.timeout(seconds(32), client.close()).await.unwrap().unwrap_err();
        assert_eq!((error.failed_sends(), error.fate()), (1000, Some(Fate::NotSent)));
        Ok(())
    });
}

#[test]
fn a_first_connection_that_fails_everywhere_names_the_most_telling_cause() {
    simulate(SEEDS, async |sim| {
        let broker = sim.start(Cluster::new(3).password(1, "right"));
        [0, 2].into_iter().for_each(|node| broker.inject(Fault::Crash(node)));
        let connecting = sim.connect(Config::from_url(&broker.url())?.password("hunter2"));
        let error = sim.timeout(seconds(2), connecting).await.unwrap().unwrap_err();
        assert_eq!(
            (error.kind(), error.endpoint()),
            (ErrorKind::Authentication, Some(&broker.endpoint(1)))
        );
        assert!(!format!("{error:?}").contains("hunter2"));
        Ok(())
    });
}

#[test]
fn losing_a_connection_that_nothing_needs_does_not_leave_the_client_recovering() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = start(&sim, 1, |it| it).await?;
        client.add_job("q", "x").await?;
        let mut changes = client.state_changes();
        broker.inject(Fault::Reset(broker.connections()[1]));
        assert_matches!(changes.next().await.unwrap().state, State::Recovering(_));
        let change = sim.timeout(seconds(1), changes.next()).await.flatten().unwrap();
        assert_matches!(change.state, State::Connected(_));
        Ok(())
    });
}

#[test]
fn a_resent_job_that_is_then_refused_is_unknown_since_the_first_attempt_may_stand() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = start(&sim, 3, |it| it).await?;
        let producer = client.producer("q").resend(true).await?;
        producer.send("first").await?.await?;
        let peers = broker.connections();
        [0, 3]
            .into_iter()
            .for_each(|at| broker.inject(Fault::Stall(peers[at], Direction::ToClient)));
        broker.with(|it, host| [1, 2].map(|node| it.set_out_of_memory(host, node, true)));
        let confirm = producer.send("bulk").await?;
        let single = client.add_job("q", "single").resend(true).await.unwrap_err();
        for error in [single, confirm.await.unwrap_err()] {
            assert_eq!(
                (ErrorCode::of(&error), error.fate()),
                (Some(ErrorCode::OutOfMemory), Some(Fate::Unknown))
            );
        }
        Ok(())
    });
}

#[test]
fn a_reply_that_is_too_large_fails_its_own_request_and_no_other_work() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = start(&sim, 1, |it| it.max_frame_bytes(1024)).await?;
        fill(&broker, 0, 5, 1000);
        let producer = client.producer("out").await?;
        producer.send("first").await?.await?;
        let stall = Fault::Stall(broker.connections()[1], Direction::ToClient);
        broker.inject(stall);
        let confirm = producer.send("under way").await?;

        let mut peek = client.queue_peek("q", 5);
        assert!(sim.timeout(millis(0), &mut peek).await.is_none());
        assert_eq!(client.queue_len("q").await?, 5);
        assert_eq!(peek.await.unwrap_err().kind(), ErrorKind::TooLarge);
        broker.heal(stall);
        Ok(confirm.await?)
    });
}

#[test]
fn commands_that_wait_for_room_are_not_all_woken_by_each_reply() {
    simulate(0..3, async |sim| {
        sim.set_network(Network::STEADY);
        let (_broker, client) = start(&sim, 1, |it| it.max_requests(2)).await?;
        let polls = Rc::new(Cell::new(0));
        let tasks = Vec::from_iter((0..300).map(|number| {
            let (mut length, polls, clock) = (client.queue_len("q"), polls.clone(), sim.clone());
            let counted = poll_fn(move |cx| {
                polls.set(polls.get() + 1);
                Pin::new(&mut length).poll(cx)
            });
            // Some give up, and must not take the turn of those behind with them.
            let patience = if number % 3 == 0 { millis(number / 30) } else { seconds(5) };
            sim.spawn(async move { clock.timeout(patience, counted).await.is_some() })
        }));
        for (number, task) in tasks.into_iter().enumerate() {
            assert!(task.await || number % 3 == 0);
        }
        assert!(polls.get() < 300 * 5, "{} polls", polls.get());
        Ok(())
    });
}

#[test]
fn single_adds_count_as_unconfirmed_and_producers_tell_of_their_end() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = start(&sim, 1, |it| it.recovery(false)).await?;
        let (_failing, closed) =
            (client.producer("failing").await?, client.producer("closed").await?);
        let mut changes = client.state_changes();
        closed.close().await?;
        broker.inject(Fault::Freeze(0));
        let mut adding = client.add_job("q", "x").into_future();
        assert!(sim.timeout(millis(1), &mut adding).await.is_none());
        assert_eq!(client.statistics().unconfirmed, 1);

        broker.inject(Fault::Crash(0));
        for told in ["producer for \"closed\" is closed", "producer for \"failing\" failed"] {
            let change = changes.next().await.unwrap().to_string();
            assert!(change.starts_with(told), "{change}");
        }
        Ok(())
    });
}

#[test]
fn adds_that_time_out_do_not_pile_up_behind_one_that_may_wait_for_a_day() {
    simulate(0..3, async |sim| {
        sim.set_network(Network { buffer_bytes: 4096, ..Network::STEADY });
        let (broker, client) = start(&sim, 1, |it| it.max_request_bytes(50_000)).await?;
        client.add_job("q", "first").await?;
        let adds = *broker.connections().last().unwrap();
        broker.with(|_, host| host.set_paused(adds, true));
        let patient = sim.spawn(client.add_job("q", "x").timeout(seconds(0)).into_future());
        sim.sleep(seconds(1)).await;
        let mut fates = Vec::new();
        for _ in 0..10 {
            fates.extend(client.add_job("q", &[0; 30_000]).await.unwrap_err().fate());
        }
        assert_eq!(fates[5..], [Fate::NotSent; 5]);

        let held_back = sim.spawn(client.add_job("q", "last").into_future());
        sim.sleep(seconds(1)).await;
        broker.with(|_, host| host.set_paused(adds, false));
        patient.await?;
        held_back.await?;
        let sent = fates.iter().filter(|&&fate| fate == Fate::Unknown).count();
        assert_eq!(broker.with(|cluster, _| cluster.added().len()), sent + 3);
        Ok(())
    });
}
