//! What producers write, and what each answer of nsqd does to their sends.

use std::time::Duration;

use tickmq_core::machine::{ConnId, Input, Machine, ProducerId};
use tickmq_core::nsq::wire::Frame;
use tickmq_core::nsq::wire::lookup::encode_answer;
use tickmq_core::nsq::{Config, ErrorCode, Event, Message};
use tickmq_core::{Endpoint, Error, ErrorKind, Fate, SendLimits, State, Tls};

use crate::script::{NOTHING, Script, encoded, error, url};

const SECOND: Duration = Duration::from_secs(1);

fn producing(config: Config) -> (Script, ConnId, ProducerId) {
    let (mut script, conn) = Script::connected(config);
    let producer = open(&mut script, "t");
    assert_eq!(script.replies(), [Ok(()), Ok(())]);
    (script, conn, producer)
}

fn open(script: &mut Script, topic: &str) -> ProducerId {
    script.machine.open_producer(script.now, topic, SendLimits::default()).unwrap().0
}

fn send(script: &mut Script, producer: ProducerId, bodies: &[&str]) {
    for body in bodies {
        script.machine.publish(producer, &mut Message::new(*body)).unwrap().unwrap();
    }
}

/// The fate of each send that has just got its outcome, or `None` for a confirm.
fn outcomes(script: &mut Script) -> Vec<Option<Fate>> {
    let each = script.take(|event| {
        let Event::Settled(_, settled) = event else { return None };
        let count = settled.tickets.end.0 - settled.tickets.start.0;
        Some(vec![settled.outcome.as_ref().err().map(|it| it.fate().unwrap()); count as usize])
    });
    each.concat()
}

#[test]
fn a_lone_send_goes_at_once_and_several_are_gathered_around_those_that_cannot_be() {
    let (mut script, conn, producer) = producing(url("nsq://a"));
    send(&mut script, producer, &["lone"]);
    assert_eq!(script.heard(conn), ["PUB t lone"]);

    send(&mut script, producer, &["a", "b"]);
    let mut later = Message::new("c").delay(Duration::from_micros(1500));
    script.machine.publish(producer, &mut later).unwrap();
    script.machine.publish_atomic(producer, &mut vec!["d".into(), "e".into()]).unwrap();
    send(&mut script, producer, &["f", "g"]);
    assert_eq!(script.heard(conn), ["MPUB t a b", "DPUB t 2 c", "MPUB t d e", "MPUB t f g"]);
    script.say(conn, &[Frame::Ok, Frame::Ok, Frame::Ok, Frame::Ok]);
    assert_eq!(outcomes(&mut script), [None; 5]);
}

#[test]
fn heartbeats_and_late_errors_between_replies_answer_no_publish() {
    let (mut script, conn, producer) = producing(url("nsq://a"));
    for body in ["a", "b"] {
        send(&mut script, producer, &[body]);
        script.heard(conn);
    }
    let late = |code| error(code, "FIN 0123456789abcdef failed ID not in flight");
    script.say(conn, &[Frame::Ok, late(ErrorCode::FinFailed), Frame::Heartbeat]);
    script.say(conn, &[late(ErrorCode::ReqFailed), late(ErrorCode::TouchFailed)]);
    assert_eq!(outcomes(&mut script), [None]);
    assert_eq!(script.heard_with_nops(conn), ["NOP"]);
    script.say(conn, &[Frame::Ok]);
    assert_eq!((outcomes(&mut script), &script.closed[..]), (vec![None], &[][..]));
}

#[test]
fn a_message_that_the_client_can_tell_is_invalid_is_refused_alone() {
    let (mut script, conn, producer) =
        producing(url("nsq://a").max_message_bytes(3).max_body_bytes(18));
    let mut refusal = |mut message: Message<'_>| {
        script.machine.publish(producer, &mut message).unwrap_err().kind()
    };
    assert_eq!(refusal("".into()), ErrorKind::InvalidInput);
    assert_eq!(refusal("four".into()), ErrorKind::TooLarge);
    assert_eq!(refusal(Message::new("x").delay(3601 * SECOND)), ErrorKind::InvalidInput);
    for bodies in [&["a", ""][..], &[], &["a", "b", "c"]] {
        let mut bodies = bodies.iter().map(|&body| body.into()).collect();
        assert!(script.machine.publish_atomic(producer, &mut bodies).is_err());
    }
    send(&mut script, producer, &["one", "two", "six"]);
    assert_eq!(script.heard(conn), ["MPUB t one two", "PUB t six"]);
}

#[test]
fn a_message_that_only_nsqd_refuses_fails_without_its_batch() {
    let (mut script, conn, producer) = producing(url("nsq://a,b").recovery(false));
    let too_big = || error(ErrorCode::BadMessage, "PUB message too big 3 > 2");
    send(&mut script, producer, &["a", "big", "c"]);
    script.say(conn, &[too_big()]);
    assert_eq!(script.dialled(), ["a:4150"]);
    let conn = script.shake_hands();
    assert_eq!(script.heard(conn), ["PUB t a", "PUB t big", "PUB t c"]);
    script.say(conn, &[Frame::Ok, too_big()]);
    send(&mut script, producer, &["d", "e"]);
    let conn = script.shake_hands();
    assert_eq!(script.heard(conn), ["PUB t c", "MPUB t d e"]);
    script.say(conn, &[Frame::Ok, Frame::Ok]);
    assert_eq!(outcomes(&mut script), [None, Some(Fate::Rejected), None, None, None]);
}

#[test]
fn batches_shrink_to_what_nsqd_takes() {
    let (mut script, conn, producer) = producing(url("nsq://a"));
    send(&mut script, producer, &["a", "b", "c", "d"]);
    script.say(conn, &[error(ErrorCode::BadBody, "MPUB body too big 24 > 20")]);
    let conn = script.shake_hands();
    assert_eq!(script.heard(conn), ["MPUB t a b", "MPUB t c d"]);
}

#[test]
fn a_topic_that_is_not_granted_ends_its_producer_and_no_other() {
    let (mut script, conn, denied) = producing(url("nsq://a"));
    let granted = open(&mut script, "ok");
    send(&mut script, denied, &["a"]);
    send(&mut script, granted, &["b"]);
    script.say(conn, &[error(ErrorCode::Unauthorized, "AUTH failed for PUB")]);
    assert_eq!(outcomes(&mut script), [Some(Fate::Rejected)]);
    let refusal = script.machine.publish(denied, &mut "c".into()).unwrap_err();
    assert_eq!((refusal.kind(), refusal.subject()), (ErrorKind::AccessRefused, Some("t")));
    let conn = script.shake_hands();
    assert_eq!(script.heard(conn), ["PUB ok b"]);
}

#[test]
fn unconfirmed_messages_go_to_the_next_nsqd_and_a_refusal_there_leaves_them_in_doubt() {
    let (mut script, conn, producer) = producing(url("nsq://a,b"));
    send(&mut script, producer, &["x"]);
    script.heard(conn);
    script.cut(conn);
    assert_eq!(script.dialled(), ["b:4150"]);
    let conn = script.shake_hands();
    assert_eq!(script.heard(conn), ["PUB t x"]);
    script.say(conn, &[error(ErrorCode::BadMessage, "PUB message too big")]);
    assert_eq!(outcomes(&mut script), [Some(Fate::Unknown)]);
}

#[test]
fn a_slow_upload_or_a_failing_disk_is_worth_a_resend() {
    for (code, text) in [
        (ErrorCode::BadMessage, "PUB failed to read message body"),
        (ErrorCode::PubFailed, "PUB failed exiting"),
        (ErrorCode::AuthFailed, "AUTH failed"),
    ] {
        let (mut script, conn, producer) = producing(url("nsq://a"));
        send(&mut script, producer, &["x"]);
        script.say(conn, &[error(code, text)]);
        assert_eq!(script.dialled(), NOTHING, "it waits before it tries again");
        script.pass(SECOND);
        let conn = script.shake_hands();
        assert_eq!(script.heard(conn), ["PUB t x"]);
    }
}

#[test]
fn an_nsqd_that_stops_answering_is_left_for_another_or_else_reported() {
    for (hosts, dialled) in [("nsq://a,b", &["b:4150"][..]), ("nsq://a", &[])] {
        let (mut script, _, producer) = producing(url(hosts));
        send(&mut script, producer, &["x"]);
        script.pass(10 * SECOND);
        assert_eq!(script.dialled(), dialled);
        let blocked = script.take(|event| match event {
            Event::State(change) => matches!(change.state, State::Blocked(_)).then_some(()),
            _ => None,
        });
        assert_eq!(blocked.len(), if dialled.is_empty() { 2 } else { 0 }, "connection, producer");
    }
}

#[test]
fn a_reply_that_comes_after_its_send_timed_out_confirms_no_other() {
    let (mut script, conn) = Script::connected(url("nsq://a"));
    let limits = SendLimits { timeout: SECOND, ..SendLimits::default() };
    let (producer, _) = script.machine.open_producer(script.now, "t", limits).unwrap();
    send(&mut script, producer, &["old"]);
    script.pass(2 * SECOND);
    send(&mut script, producer, &["new"]);
    script.say(conn, &[Frame::Ok]);
    assert_eq!(outcomes(&mut script), [Some(Fate::Unknown)]);
    script.say(conn, &[Frame::Ok]);
    assert_eq!(outcomes(&mut script), [None]);
}

#[test]
fn nothing_follows_identify_until_tls_and_compression_have_started() {
    let mut script = Script::start(url("nsq+tls://:hunter2@a?compression=snappy"));
    let producer = open(&mut script, "t");
    send(&mut script, producer, &["x"]);
    let conn = script.accept();
    script.say(conn, &[Frame::Json(br#"{"tls_v1":true,"snappy":true,"auth_required":true}"#)]);
    script.say(conn, &[Frame::Heartbeat, Frame::Ok]);
    assert_eq!(script.heard_with_nops(conn), NOTHING);
    script.say(conn, &[Frame::Ok]);
    assert_eq!(script.heard(conn), ["AUTH"]);
    script.say(conn, &[Frame::Json(b"{}")]);
    assert_eq!(script.heard(conn), ["PUB t x"]);
}

#[test]
fn a_handshake_that_goes_wrong_ends_the_first_connection_with_no_secret_sent() {
    let secret = || url("nsq://:hunter2@a");
    for (config, reply, kind) in [
        (secret().tls(Tls::default()), Frame::Json(br#"{"auth_required":true}"#), ErrorKind::Tls),
        (secret().tls(Tls::default()), Frame::Ok, ErrorKind::Tls),
        (secret(), Frame::Json(br#"{"snappy":true}"#), ErrorKind::Protocol),
        (secret(), Frame::Json(&[b'['; 9000]), ErrorKind::Protocol),
        (url("nsq://a"), Frame::Json(br#"{"auth_required":true}"#), ErrorKind::Authentication),
    ] {
        let mut script = Script::start(config);
        let conn = script.accept();
        script.say(conn, &[reply]);
        assert_eq!((script.replies(), script.heard(conn)), (vec![Err(kind)], vec![]));
        assert!(script.machine.is_finished());
    }
}

#[test]
fn an_absurd_length_or_a_reply_to_nothing_ends_the_connection_at_once() {
    for bytes in
        [b"\x7f\xff\xff\xff\0\0\0\0OK", b"\xff\xff\xff\xff\0\0\0\0OK", b"\0\0\0\x06\0\0\0\0OK"]
    {
        let (mut script, conn, _) = producing(url("nsq://a"));
        script.say_bytes(conn, bytes);
        assert_eq!(script.closed, [conn]);
    }
}

#[test]
fn an_abort_gives_every_send_and_request_its_outcome() {
    let (mut script, conn, producer) = producing(url("nsq://a"));
    send(&mut script, producer, &["sent"]);
    script.heard(conn);
    send(&mut script, producer, &["unsent"]);
    script.machine.close_producer(producer);
    script.machine.open_consumer(script.now, "t", "c", Default::default()).unwrap();
    script.machine.handle(script.now, Input::Abort(Error::closed("runtime")));
    assert_eq!(outcomes(&mut script), [Some(Fate::Unknown), Some(Fate::NotSent)]);
    assert_eq!(script.replies(), [Ok(()), Err(ErrorKind::Closed)]);
    assert!(script.machine.is_finished() && script.machine.deadline().is_none());
    assert!(script.machine.open_producer(script.now, "t", SendLimits::default()).is_err());
}

#[test]
fn a_send_that_times_out_names_its_nsqd_whether_that_is_silent_or_down() {
    for is_down in [false, true] {
        let (mut script, conn) = Script::connected(url("nsq://a"));
        let limits = SendLimits { timeout: SECOND, ..SendLimits::default() };
        let (producer, _) = script.machine.open_producer(script.now, "t", limits).unwrap();
        send(&mut script, producer, &["x"]);
        if is_down {
            script.cut(conn);
        }
        script.pass(2 * SECOND);
        let errors = script.take(|event| match event {
            Event::Settled(_, settled) => settled.outcome.clone().err(),
            _ => None,
        });
        let expected = (ErrorKind::Timeout, Some(&Endpoint::new("a", 4150)));
        assert_eq!((errors[0].kind(), errors[0].endpoint()), expected);
        assert_eq!(errors[0].to_string().ends_with("cut"), is_down);
    }
}

#[test]
fn losing_a_discovered_nsqd_after_the_last_producer_closed_is_no_interruption() {
    let mut script = Script::start(url("nsqlookupd://x"));
    let (producer, lookup) = (open(&mut script, "t"), script.accept());
    script.say_bytes(lookup, &encoded(|out| encode_answer(Some(&[Endpoint::new("a", 1)]), out)));
    let conn = script.shake_hands();
    script.machine.close_producer(producer);
    script.cut(conn);
    let changes = script.take(|event| match event {
        Event::State(change) => Some(change.to_string()),
        _ => None,
    });
    assert_eq!(
        changes,
        [
            "connection is at work with a:1",
            "producer for \"t\" is at work with a:1",
            "producer for \"t\" is closed"
        ]
    );
}

#[test]
fn an_nsqlookupd_that_answers_is_a_first_contact_even_if_an_early_producer_finds_no_nsqd() {
    let mut script = Script::start(url("nsqlookupd://x"));
    let (_, lookup) = (open(&mut script, "t"), script.accept());
    script.say_bytes(lookup, &encoded(|out| encode_answer(Some(&[]), out)));
    assert_eq!(script.replies(), [Ok(()), Err(ErrorKind::Unavailable)]);
    assert!(!script.machine.is_finished());
}
