//! The RDY, FIN, REQ and TOUCH that consumers write, and in which order.

use std::assert_matches;
use std::time::Duration;

use tickmq_core::machine::{ConnId, ConsumerId, Machine};
use tickmq_core::nsq::wire::Frame;
use tickmq_core::nsq::wire::lookup::encode_answer;
use tickmq_core::nsq::{AutoTouch, ConsumerOptions, ErrorCode, Event, Receipt, Source, Verdict};
use tickmq_core::{Endpoint, ErrorKind, Settlement, State};

use crate::script::{NOTHING, Script, encoded, error, message, url};

const SECOND: Duration = Duration::from_secs(1);
const MILLISECOND: Duration = Duration::from_millis(1);

/// A consumer that is subscribed to `N` nsqd. What it first wrote to them is discarded.
fn consuming<const N: usize>(
    max_in_flight: usize,
    edit: impl FnOnce(&mut ConsumerOptions),
) -> (Script, [ConnId; N], ConsumerId) {
    let config = url(&format!("nsq://{}?heartbeat=60", ["a", "b", "c"][..N].join(",")));
    let (mut script, _) = Script::connected(config.max_frame_bytes(1000));
    let mut options = ConsumerOptions::default();
    options.max_in_flight = max_in_flight;
    edit(&mut options);
    let (consumer, _) = script.machine.open_consumer(script.now, "t", "c", options).unwrap();
    let conns = [(); N].map(|()| subscribe(&mut script));
    assert_eq!(script.replies(), [Ok(()), Ok(())]);
    conns.iter().for_each(|&conn| drop(script.heard(conn)));
    (script, conns, consumer)
}

fn subscribe(script: &mut Script) -> ConnId {
    let conn = script.shake_hands();
    assert_eq!(script.heard(conn), ["SUB t c"]);
    script.say(conn, &[Frame::Ok]);
    conn
}

/// Takes all that has been delivered.
fn read(script: &mut Script) -> Vec<Receipt> {
    let batches = script.take(|event| match event {
        Event::Deliveries(consumer, batch) => Some((*consumer, batch.clone())),
        _ => None,
    });
    batches.iter().for_each(|(consumer, batch)| script.machine.note_taken(*consumer, batch));
    batches.into_iter().flat_map(|(_, batch)| batch.unwrap()).map(|it| it.receipt).collect()
}

fn deliver(script: &mut Script, conn: ConnId, digit: u8) -> Receipt {
    script.say(conn, &[message(digit, b"x")]);
    read(script)[0]
}

#[test]
fn slots_are_shared_in_full_and_survivors_get_those_of_a_lost_connection() {
    let (mut script, [a, b, c], consumer) = consuming(0, |_| {});
    script.machine.set_max_in_flight(consumer, 10);
    assert_eq!([a, b, c].map(|conn| script.heard(conn)), [["RDY 4"], ["RDY 3"], ["RDY 3"]]);
    script.cut(a);
    assert_eq!([b, c].map(|conn| script.heard(conn)), [["RDY 5"], ["RDY 5"]]);
    script.machine.set_max_in_flight(consumer, usize::MAX);
    assert_eq!([b, c].map(|conn| script.heard(conn)), [["RDY 2500"], ["RDY 2500"]]);
}

#[test]
fn a_single_slot_goes_round_and_moves_only_once_its_message_is_settled() {
    let (mut script, [a, b], _) = consuming(1, |_| {});
    let held = deliver(&mut script, a, 1);
    script.pass(3 * SECOND);
    assert_eq!((script.heard(a), script.heard(b)), (vec!["RDY 0".to_owned()], vec![]));
    script.machine.settle(held, Verdict::Finish);
    assert_eq!([script.heard(a), script.heard(b)], [["FIN #1"], ["RDY 1"]]);
    script.pass(200 * MILLISECOND);
    assert_eq!([script.heard(a), script.heard(b)], [["RDY 1"], ["RDY 0"]]);
}

#[test]
fn a_failure_pauses_then_probes_and_successes_lead_back() {
    let (mut script, [conn], _) = consuming(5, |_| {});
    let (first, second) = (deliver(&mut script, conn, 1), deliver(&mut script, conn, 2));
    script.machine.settle(first, Verdict::Requeue(None));
    script.machine.settle(second, Verdict::Finish);
    assert_eq!(script.heard(conn), ["RDY 0", "REQ #1 90000", "FIN #2"]);
    for (pause, verdict, written) in [
        (2, Verdict::Requeue(Some(SECOND)), ["RDY 0", "REQ #3 1000"]),
        (4, Verdict::Postpone(SECOND), ["RDY 0", "REQ #3 1000"]),
        (4, Verdict::Finish, ["RDY 0", "FIN #3"]),
        (2, Verdict::Finish, ["RDY 5", "FIN #3"]),
    ] {
        script.pass(pause * SECOND / 2 - MILLISECOND);
        assert_eq!(script.heard(conn), NOTHING);
        script.pass(pause * SECOND / 2 + MILLISECOND);
        assert_eq!(script.heard(conn), ["RDY 1"]);
        let probe = deliver(&mut script, conn, 3);
        script.machine.settle(probe, verdict);
        assert_eq!(script.heard(conn), written);
    }
}

#[test]
fn a_back_off_that_ends_without_a_connection_resumes_once_there_is_one() {
    let (mut script, [conn], _) = consuming(5, |_| {});
    let failed = deliver(&mut script, conn, 1);
    script.machine.settle(failed, Verdict::Requeue(None));
    script.cut(conn);
    script.pass(5 * SECOND);
    let conn = subscribe(&mut script);
    assert_eq!(script.heard(conn), ["RDY 1"]);
}

#[test]
fn a_delivery_settles_nothing_twice_or_on_a_later_connection() {
    let (mut script, [conn], _) = consuming(5, |_| {});
    let (old, copy) = (deliver(&mut script, conn, 1), deliver(&mut script, conn, 1));
    assert_eq!(script.machine.settle(copy, Verdict::Finish), Settlement::Accepted);
    assert_eq!(script.machine.settle(copy, Verdict::Finish), Settlement::Stale);
    script.cut(conn);
    script.pass(SECOND);
    let conn = subscribe(&mut script);
    deliver(&mut script, conn, 1);
    let settlements = [script.machine.settle(old, Verdict::Finish), script.machine.touch(old)];
    assert_eq!(settlements, [Settlement::Stale; 2]);
    assert_eq!(script.heard(conn), ["RDY 5"]);
}

#[test]
fn a_close_requeues_what_is_held_and_what_still_comes_and_waits_for_proof() {
    let (mut script, [conn], consumer) = consuming(5, |_| {});
    deliver(&mut script, conn, 1);
    script.machine.close_consumer(script.now, consumer);
    script.pass(10 * MILLISECOND);
    assert_eq!(script.heard(conn), ["RDY 0", "REQ #1 0", "CLS"]);
    script.say(conn, &[Frame::CloseWait, message(2, b"straggler")]);
    script.pass(SECOND);
    assert_eq!(script.heard(conn), ["REQ #2 0", "TOUCH 0000000000000000"]);
    assert!(script.replies().is_empty() && read(&mut script).is_empty());
    script.say(conn, &[error(ErrorCode::TouchFailed, "TOUCH 0000000000000000 failed")]);
    script.pass(10 * MILLISECOND);
    assert_eq!((script.replies(), script.closed), (vec![Ok(())], vec![conn]));
}

#[test]
fn a_close_that_nsqd_never_answers_ends_with_an_error() {
    let (mut script, [_], consumer) = consuming(5, |_| {});
    script.machine.close_consumer(script.now, consumer);
    script.pass(10 * SECOND);
    assert_eq!(script.replies(), [Err(ErrorKind::Timeout)]);
}

#[test]
fn messages_are_touched_as_the_mode_says() {
    for (mode, is_moving, touched) in [
        (AutoTouch::Never, true, &[][..]),
        (AutoTouch::Queued, false, &["TOUCH #2", "TOUCH #3"]),
        (AutoTouch::Queued, true, &["TOUCH #2", "TOUCH #3"]),
        (AutoTouch::All, false, &["TOUCH #1", "TOUCH #2", "TOUCH #3"]),
    ] {
        let (mut script, [conn], _) = consuming(5, |options| options.auto_touch = mode);
        let receipts = [1, 2, 3].map(|digit| deliver(&mut script, conn, digit));
        if is_moving {
            script.machine.settle(receipts[0], Verdict::Finish);
            script.heard(conn);
        }
        script.pass(20 * SECOND);
        assert_eq!(script.heard(conn), touched, "{mode:?}");
    }
}

#[test]
fn unread_bytes_stop_deliveries_by_rdy_first_and_by_pausing_only_if_that_fails() {
    let (mut script, [conn], _) = consuming(100, |options| options.max_unread_bytes = 1000);
    let body = [b'x'; 566];
    (0..2).for_each(|_| script.say(conn, &[message(1, &body)]));
    assert_eq!((script.heard(conn), script.paused.len()), (vec!["RDY 0".to_owned()], 0));
    (0..5).for_each(|_| script.say(conn, &[message(1, &body)]));
    assert_eq!((script.machine.statistics().unread_bytes, script.paused.len()), (4200, 1));
    read(&mut script);
    assert_eq!((script.heard(conn), script.paused.len()), (vec!["RDY 100".to_owned()], 0));
}

#[test]
fn a_message_over_the_frame_limit_is_one_error_and_the_next_arrives() {
    let (mut script, [conn], _) = consuming(5, |_| {});
    let huge = encoded(|out| message(1, &[0; 5000]).encode(out));
    huge.chunks(700).for_each(|read| script.say_bytes(conn, read));
    let errors = script.take(|event| match event {
        Event::Deliveries(_, Err(error)) => Some(error.kind()),
        _ => None,
    });
    assert_eq!(errors, [ErrorKind::BadMessage]);
    deliver(&mut script, conn, 2);
    assert_eq!(script.heard(conn), ["REQ #1 90000"]);
}

#[test]
fn a_consumer_is_starved_from_85_percent_of_a_share() {
    let (mut script, [conn], consumer) = consuming(20, |_| {});
    for held in 1..=17 {
        deliver(&mut script, conn, 1);
        assert_eq!(script.machine.consumer_statistics(consumer).unwrap().is_starved, held == 17);
    }
}

#[test]
fn discovery_joins_the_answers_and_redials_only_what_is_listed() {
    let answer = |script: &mut Script, hosts: &[&str]| {
        let nodes: Vec<_> = hosts.iter().map(|host| Endpoint::new(host, 1)).collect();
        let conn = script.accept();
        script.say_bytes(conn, &encoded(|out| encode_answer(Some(&nodes), out)));
    };
    let mut script = Script::start(url("nsqlookupd://x,y"));
    answer(&mut script, &[]);
    let mut options = ConsumerOptions::default();
    options.excluded = vec![Endpoint::new("d", 1)];
    let (consumer, _) = script.machine.open_consumer(script.now, "t", "c", options).unwrap();
    answer(&mut script, &["a", "b"]);
    answer(&mut script, &["b", "c", "d"]);
    assert_eq!(script.dialled(), ["a:1", "b:1", "c:1"]);
    let [a, b, _] = [(); 3].map(|()| subscribe(&mut script));
    assert_eq!(script.replies(), [Ok(()), Ok(())]);

    script.cut(a);
    script.cut(b);
    script.machine.remove_source(script.now, consumer, Source::Lookupd(Endpoint::new("y", 4161)));
    script.pass(50 * MILLISECOND);
    answer(&mut script, &["b"]);
    assert_eq!(script.dialled(), ["b:1"]);
    assert_eq!(script.machine.consumer_statistics(consumer).unwrap().connections, 1);
}

#[test]
fn a_consumer_opens_if_one_nsqd_takes_it_and_says_why_if_none_does() {
    let (mut script, _) = Script::connected(url("nsq://a,b"));
    script.machine.open_consumer(script.now, "t", "c", Default::default()).unwrap();
    script.refuse_dial();
    let conn = script.shake_hands();
    script.say(conn, &[error(ErrorCode::Unauthorized, "AUTH failed for SUB")]);
    assert_eq!(script.replies(), [Ok(()), Err(ErrorKind::AccessRefused)]);

    script.machine.open_consumer(script.now, "t", "c", Default::default()).unwrap();
    script.refuse_dial();
    subscribe(&mut script);
    assert_eq!(script.replies(), [Ok(())]);
    script.pass(SECOND);
    assert_eq!(script.dialled(), ["a:4150"]);
}

#[test]
fn in_a_burst_finishes_wait_for_half_the_window_the_next_read_or_five_milliseconds() {
    let (mut script, [conn], _) = consuming(10, |_| {});
    script.say(conn, &[1; 10].map(|digit| message(digit, b"x")));
    let mut receipts = read(&mut script).into_iter();
    let mut finish = |script: &mut Script, count| {
        receipts.by_ref().take(count).for_each(|it| _ = script.machine.settle(it, Verdict::Finish));
        script.heard(conn).len()
    };
    assert_eq!([5, 1, 2].map(|count| finish(&mut script, count)), [0, 6, 0]);
    deliver(&mut script, conn, 2);
    assert_eq!([0, 1].map(|count| finish(&mut script, count)), [2, 0]);
    script.pass(5 * MILLISECOND);
    assert_eq!([0, 1].map(|count| finish(&mut script, count)), [1, 1]);
}

#[test]
fn a_stuck_application_lets_its_messages_go_and_is_told_which_to_pass_over() {
    let (mut script, [conn], consumer) = consuming(5, |_| {});
    let [_, second, third] = [1, 2, 3].map(|digit| deliver(&mut script, conn, digit));
    script.pass(80 * SECOND);
    assert_eq!(script.heard(conn), ["TOUCH #2", "TOUCH #3"].repeat(2));
    let stale = script.take(|event| match event {
        Event::Stale(_, below) => Some(*below),
        _ => None,
    });
    assert_eq!(stale, [1, 3]);

    script.machine.discard(script.now, second);
    script.machine.discard(script.now + 20 * SECOND, third);
    // The third has timed out, and may be back.
    assert_eq!(script.heard(conn), ["RDY 2", "REQ #2 0", "RDY 1"]);
    let statistics = script.machine.consumer_statistics(consumer).unwrap();
    assert_eq!((statistics.stale, statistics.in_flight), (2, 1));
}

#[test]
fn a_listing_over_max_nodes_is_not_dialled_and_is_announced_once() {
    let answer = |script: &mut Script, count| {
        let nodes: Vec<_> = (0..count).map(|port| Endpoint::new("a", port)).collect();
        let conn = script.accept();
        script.say_bytes(conn, &encoded(|out| encode_answer(Some(&nodes), out)));
    };
    let mut script = Script::start(url("nsqlookupd://x").max_nodes(2));
    answer(&mut script, 0);
    script.machine.open_consumer(script.now, "t", "c", Default::default()).unwrap();
    answer(&mut script, 1);
    subscribe(&mut script);
    for _ in 0..2 {
        script.pass(SECOND);
        answer(&mut script, 3);
        assert_eq!(script.dialled(), NOTHING);
    }
    let troubles = script.take(|event| match event {
        Event::State(change) => match &change.state {
            State::Recovering(cause) => Some(cause.to_string()),
            _ => None,
        },
        _ => None,
    });
    assert_matches!(&troubles[..], [only] if only.contains("max_nodes (2)"));
}
