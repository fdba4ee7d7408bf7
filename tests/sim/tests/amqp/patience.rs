//! The settings that say when the client gives up.

use std::time::Duration;

use tickmq_core::amqp::Config;
use tickmq_core::{Error, ErrorKind, State, StateChange, StateChanges, Subject};
use tickmq_sim::amqp::Cluster;
use tickmq_sim::{Fault, Outcome, Sim, check, simulate};

use crate::{MINUTE, SECOND, start};

/// The first error that `pick` finds in a change. It must come `after` this long, or soon after.
async fn error_after(
    sim: &Sim,
    mut changes: StateChanges,
    after: Duration,
    pick: impl Fn(StateChange) -> Option<Error>,
) -> Outcome<Error> {
    let began = sim.elapsed();
    let first = async {
        loop {
            if let Some(error) = pick(changes.next().await.unwrap()) {
                return error;
            }
        }
    };
    let error = check::progress(sim, "giving up", after + 15 * SECOND, first).await?;
    assert!(sim.elapsed() - began >= after, "{error}");
    Ok(error)
}

#[test]
fn a_channel_without_a_reply_costs_its_connection_after_the_stall_timeout() {
    simulate(0..3, async |sim| {
        let (broker, owner) = start(&sim, Cluster::new(2), |config| config).await?;
        owner.declare_queue("homed").await?;
        let client =
            sim.connect(Config::new(broker.endpoint(1)).stall_timeout(30 * SECOND)).await?;
        let _consumer = client.consumer("homed").await?;
        broker.inject(Fault::Crash(0));
        let lost = |change: StateChange| match (change.subject, change.state) {
            (Subject::Connection, State::Recovering(cause)) => Some(cause),
            _ => None,
        };
        let cause = error_after(&sim, client.state_changes(), 30 * SECOND, lost).await?;
        assert!(cause.to_string().contains("stopped answering on a channel"), "{cause}");
        Ok(())
    });
}

#[test]
fn a_locked_queue_is_given_up_after_the_restore_timeout_or_four_heartbeats() {
    for (timeout, heartbeat, expected) in [(300, 10, 300), (5, 1, 5), (5, 20, 80)] {
        simulate(0..2, async |sim| {
            let adjust =
                |it: Config| it.restore_timeout(timeout * SECOND).heartbeat(heartbeat * SECOND);
            let (broker, client) = start(&sim, Cluster::new(1), adjust).await?;
            client.declare_queue("mine").exclusive(true).await?;
            let (first, changes) = (broker.connections()[0], client.state_changes());
            let rival = sim.connect(Config::new(broker.endpoint(0))).await?;
            broker.inject(Fault::Refuse(0));
            broker.inject(Fault::Reset(first));
            sim.sleep(SECOND).await;
            rival.declare_queue("mine").exclusive(true).await?;
            broker.heal(Fault::Refuse(0));
            let given_up = |change: StateChange| match (change.subject, change.state) {
                (Subject::Resource(_), State::Closed(cause)) => cause,
                _ => None,
            };
            let cause = error_after(&sim, changes, expected * SECOND, given_up).await?;
            assert_eq!(cause.kind(), ErrorKind::Conflict);
            Ok(())
        });
    }
}

#[test]
fn the_client_ends_at_max_refusals_in_a_row() {
    simulate(0..3, async |sim| {
        let (broker, client) = start(&sim, Cluster::new(1), |it| it.max_refusals(8)).await?;
        client.declare_queue("q").await?;
        let mut consumer = client.consumer("q").await?;
        for refusals in [7, 7, 8] {
            client.inspect_queue("q").await?;
            broker.with(|cluster, _| cluster.refuse_virtual_host(refusals));
            broker.reset_connections();
            sim.sleep(5 * MINUTE).await;
        }
        let error = consumer.next_timeout(SECOND).await.unwrap().unwrap_err();
        assert!(error.to_string().contains("vhost / not found"), "{error}");
        Ok(())
    });
}
