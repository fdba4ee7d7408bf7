//! Finding nodes, and moving between them.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use tickmq_core::ErrorKind;
use tickmq_core::disque::{Client, Config, NodeStatus, Strategy};
use tickmq_sim::disque::Cluster;
use tickmq_sim::{Fault, simulate};

use crate::{SEEDS, current, fill, millis, seconds, start};

#[test]
fn the_first_node_is_a_random_one_of_those_that_answer() {
    simulate(0..1, async |sim| {
        let broker = sim.start(Cluster::new(3));
        broker.inject(Fault::Crash(1));
        let mut chosen = BTreeSet::new();
        for _ in 0..20 {
            chosen.extend(current(&sim.connect(Config::from_url(&broker.url())?).await?));
        }
        assert_eq!(chosen, [broker.endpoint(0), broker.endpoint(2)].into());
        Ok(())
    });
}

#[test]
fn a_password_goes_only_to_its_own_node_and_a_refusal_is_not_retried() {
    simulate(SEEDS, async |sim| {
        let broker =
            sim.start(Cluster::new(3).password(0, "zero").password(1, "one").password(2, "two"));
        let config =
            Config::new(broker.endpoint(0)).endpoint_with_password(broker.endpoint(0), "zero");
        let client = sim.connect(config.endpoint_with_password(broker.endpoint(1), "one")).await?;
        sim.sleep(seconds(30)).await;
        assert_eq!(
            Vec::from_iter(client.nodes().iter().map(|node| node.is_connected)),
            [true, true, false]
        );
        assert_eq!(
            broker.with(|it, _| ["AUTH", "HELLO"].map(|name| it.command_count(2, name))),
            [0, 1]
        );
        Ok(())
    });
}

#[test]
fn only_the_default_strategy_follows_the_jobs_to_their_node() {
    simulate(SEEDS, async |sim| {
        let follows = sim.seed() % 2 == 0;
        let strategy = if follows { Strategy::default() } else { Strategy::NeverSwitch };
        let (broker, client) = start(&sim, 3, |it| it.strategy(strategy)).await?;
        fill(&broker, 2, 60, 1);
        for taken in 0..60 {
            assert_eq!(
                current(&client),
                Some(broker.endpoint(if follows && taken >= 50 { 2 } else { 0 }))
            );
            client.get_job(["q"]).await?[0].ack()?;
        }
        let origin =
            client.nodes().into_iter().find(|node| node.endpoint == broker.endpoint(2)).unwrap();
        assert_eq!(
            (origin.jobs_total, origin.jobs_since_switch),
            (60, if follows { 10 } else { 60 })
        );
        Ok(())
    });
}

#[test]
fn jobs_from_a_leaving_node_do_not_draw_the_client_there() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = start(&sim, 3, |it| it).await?;
        fill(&broker, 2, 100, 1);
        broker.with(|cluster, host| cluster.set_leaving(host, 2, true));
        sim.sleep(seconds(3)).await;
        assert_eq!(
            client.get_job(["q"]).count(100).await?.len()
                + client.get_job(["q"]).count(100).await?.len(),
            100
        );
        assert_eq!(current(&client), Some(broker.endpoint(0)));
        Ok(())
    });
}

#[test]
fn the_random_strategy_visits_every_node() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = start(&sim, 3, |it| it.strategy(Strategy::Random)).await?;
        fill(&broker, 0, 40, 1);
        let mut visited = BTreeSet::new();
        for _ in 0..40 {
            visited.insert(client.get_job(["q"]).await?[0].id().delivered_by());
        }
        assert_eq!(visited.len(), 3);
        Ok(())
    });
}

#[test]
fn a_custom_strategy_sees_latencies_and_may_use_the_client() {
    simulate(SEEDS, async |sim| {
        let shared = Arc::new(OnceLock::<Client>::new());
        let inside = shared.clone();
        let strategy = Strategy::custom(move |nodes: &[NodeStatus]| {
            // This would deadlock under the client's lock.
            inside.get()?.statistics();
            assert!(nodes.iter().all(|node| node.latency.is_some()));
            nodes.iter().position(|node| node.endpoint.host() == "disque1")
        });
        let (broker, client) = start(&sim, 3, |it| it.strategy(strategy)).await?;
        shared.set(client.clone()).unwrap();
        sim.sleep(seconds(3)).await;
        assert_eq!(current(&client), Some(broker.endpoint(1)));
        Ok(client.close().await?)
    });
}

#[test]
fn a_client_that_only_polls_learns_from_hello_that_its_node_is_leaving() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = start(&sim, 3, |it| it.strategy(Strategy::NeverSwitch)).await?;
        broker.with(|cluster, host| cluster.set_leaving(host, 0, true));
        for _ in 0..30 {
            assert!(client.get_job(["q"]).no_hang().await?.is_empty());
            sim.sleep(millis(100)).await;
        }
        assert_ne!(current(&client).unwrap(), broker.endpoint(0));
        Ok(())
    });
}

#[test]
fn a_consumer_of_a_lone_leaving_node_backs_off_and_resumes() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = start(&sim, 1, |it| it).await?;
        broker.with(|cluster, host| cluster.set_leaving(host, 0, true));
        assert_eq!(client.get_job(["q"]).await.unwrap_err().kind(), ErrorKind::Unavailable);
        let mut consumer = client.consumer("q").await?;
        assert!(sim.timeout(seconds(10), consumer.next()).await.is_none());
        assert!(broker.with(|cluster, _| cluster.command_count(0, "GETJOB")) < 30);

        broker.with(|cluster, host| cluster.set_leaving(host, 0, false));
        fill(&broker, 0, 1, 1);
        consumer.next_timeout(seconds(3)).await.unwrap()?;
        Ok(())
    });
}

#[test]
fn a_scan_stays_on_its_node_across_a_switch() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = start(&sim, 3, |it| it).await?;
        fill(&broker, 0, 10, 1);
        let mut scan = client.scan_jobs().count(3);
        scan.next().await.unwrap()?;
        client.switch_to(&broker.endpoint(1))?;
        while scan.next().await.transpose()?.is_some() {}
        assert_eq!(broker.with(|it, _| [0, 1].map(|node| it.command_count(node, "JSCAN"))), [4, 0]);
        Ok(())
    });
}

#[test]
fn without_discovery_or_beyond_max_nodes_no_other_address_is_dialled() {
    simulate(SEEDS, async |sim| {
        let broker = sim.start(Cluster::new(3));
        let config = Config::new(broker.endpoint(0));
        let clients = [
            sim.connect(config.clone().discovery(false)).await?,
            sim.connect(config.max_nodes(2)).await?,
        ];
        sim.sleep(seconds(10)).await;
        assert_eq!(clients.map(|client| client.statistics().connections), [1, 2]);
        Ok(())
    });
}

#[test]
fn work_that_is_tied_to_a_lost_node_names_it_and_its_consumer_tells_of_the_repair() {
    simulate(SEEDS, async |sim| {
        let (broker, client) = start(&sim, 2, |it| it.strategy(Strategy::NeverSwitch)).await?;
        let (tied, mut changes) = (client.on_node(&broker.endpoint(1))?, client.state_changes());
        let mut consumer = tied.consumer("q").await?;
        broker.inject(Fault::Crash(1));
        assert!(sim.timeout(seconds(2), consumer.next()).await.is_none());
        let error = tied.queue_len("q").await.unwrap_err();
        assert_eq!(
            (error.kind(), error.endpoint()),
            (ErrorKind::Timeout, Some(&broker.endpoint(1)))
        );

        broker.heal(Fault::Crash(1));
        for told in ["is at work", "is recovering", "is at work"] {
            let change = sim.timeout(seconds(5), changes.next()).await.flatten().unwrap();
            assert!(
                change.to_string().starts_with(&format!("consumer of \"q\" {told}")),
                "{change}"
            );
        }
        Ok(())
    });
}

#[test]
fn a_consumer_that_is_tied_to_a_node_which_refuses_the_password_ends_with_that_reason() {
    simulate(SEEDS, async |sim| {
        let broker = sim.start(Cluster::new(2).password(1, "unknown"));
        let client = sim.connect(Config::new(broker.endpoint(0))).await?;
        let mut consumer = client.on_node(&broker.endpoint(1))?.consumer("q").await?;
        let error = consumer.next_timeout(seconds(5)).await.unwrap().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Authentication);
        Ok(())
    });
}
