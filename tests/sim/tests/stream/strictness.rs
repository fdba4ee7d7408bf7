//! The model and the checkers object to what they should.

use tickmq_core::stream::wire::{ClientFrame, Offset, Publish, PublishEntry, Request, ServerFrame};
use tickmq_sim::Sim;
use tickmq_sim::check::{self, Sends, Violation};
use tickmq_sim::stream::{Cluster, Defect};

use crate::fixtures::*;

fn subscribe(credit: u16) -> Request {
    let (stream, offset) = (STREAM.to_owned(), Offset::First);
    Request::Subscribe { subscription: 0, stream, offset, credit, properties: Vec::new() }
}

#[test]
fn what_would_trap_a_real_broker_is_a_breach() {
    let request = |request| ClientFrame::Request { correlation: 99, request };
    let publish = |version, entry| {
        ClientFrame::Publish(Publish { version, publisher: 0, entries: vec![entry] })
    };
    let arguments = vec![("max-age".to_owned(), "1d".to_owned())];
    let cases = [
        (ClientFrame::Credit { subscription: 0, credit: i16::MIN }, "grants nothing"),
        (request(subscribe(1)), "is in use"),
        (request(Request::Create { stream: "s".to_owned(), arguments }), "max-age cannot be"),
        (publish(2, PublishEntry::message(1, b"")), "null filter value"),
        (publish(2, batch(Default::default(), 1, 4, &[0; 4])), "may not hold a sub-entry"),
        (publish(1, batch(Default::default(), 0, 0, &[])), "is inconsistent"),
    ];
    for (frame, verdict) in cases {
        let run = Sim::new(0).try_run(async |sim| {
            let connection = sim.connect(start(&sim, Cluster::new(1))?.1.raw()).await?;
            connection.request(subscribe(1)).await?;
            match frame {
                ClientFrame::Request { request, .. } => _ = connection.request(request).await,
                frame => connection.send(frame).await?,
            }
            sim.sleep(SECOND).await;
            Ok(())
        });
        let reason = run.unwrap_err().reason;
        assert!(reason.contains(verdict), "{reason}");
    }
}

#[test]
fn the_model_delivers_again_only_above_half_of_the_initial_credit() {
    Sim::new(0).run(async |sim| {
        let (broker, config) = start(&sim, Cluster::new(1))?;
        numbers(0..30).iter().for_each(|body| append(&broker, [body]));
        let mut connection = sim.connect(config.raw()).await?;
        connection.request(subscribe(10)).await?;
        for (chunks, credit) in [(10, 5), (0, 1), (6, 1)] {
            let mut delivered = 0;
            while let Some(Some(frame)) = sim.timeout(SECOND, connection.next()).await {
                delivered += usize::from(matches!(frame?, ServerFrame::Deliver { .. }));
            }
            assert_eq!(delivered, chunks);
            connection.send(ClientFrame::Credit { subscription: 0, credit }).await?;
        }
        Ok(())
    });
}

#[test]
fn a_send_with_no_outcome_is_caught() {
    Sim::new(0).run(async |sim| {
        let (broker, client) = connect(&sim, Cluster::new(1)).await?;
        broker.with(|cluster, _| cluster.plant(Defect::WithholdConfirm));
        let (producer, mut sends) = (client.producer(STREAM).await?, Sends::default());
        sends.record("one", producer.send("one").await);
        assert!(matches!(sends.settle(&sim, 5 * SECOND).await, Err(Violation::Outcomes(_))));
        assert!(matches!(
            check::outcomes_add_up(client.statistics(), [&sends]),
            Err(Violation::Outcomes(_))
        ));
        Ok(())
    });
}

#[test]
fn a_buffer_above_its_bound_is_caught_at_the_moment_that_it_is() {
    let run = Sim::new(0).try_run(async |sim| {
        let (_, client) = connect(&sim, Cluster::new(1)).await?;
        let producer = client.producer(STREAM).await?;
        sim.always(move || check::within_bound("the window", client.statistics().unconfirmed, 2));
        Ok(producer.send_batch(numbers(0..3)).await.await?)
    });
    assert_eq!(run.unwrap_err().reason, "the window reached 3, above the bound of 2");
}

#[test]
fn each_way_in_which_two_sequences_differ_has_its_verdict() {
    let verdict =
        |found: &[&str]| check::same_sequence(&["a", "b", "c"], found).map_err(|it| it.to_string());
    assert_eq!(verdict(&["a", "b", "c"]), Ok(()));
    assert_eq!(verdict(&["a", "c"]).unwrap_err(), r#"message "b" was lost"#);
    assert_eq!(verdict(&["a", "a", "b", "c"]).unwrap_err(), r#"message "a" is there twice"#);
    assert_eq!(verdict(&["a", "c", "b"]).unwrap_err(), r#"message "b" is out of order"#);
    assert_eq!(verdict(&["a", "b", "c", "d"]).unwrap_err(), r#"message "d" should not be there"#);
}
