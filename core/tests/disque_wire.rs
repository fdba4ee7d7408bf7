//! The Disque codec and connection against captures of real servers, and against seeded input.

#![cfg(feature = "disque")]

mod support;

use std::time::{Duration, SystemTime};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use support::{Captured, capture, captures_of};
use tickmq_core::buffer::WriteQueue;
use tickmq_core::bytes::{Buf, Bytes, BytesMut};
use tickmq_core::disque::wire::*;
use tickmq_core::disque::{
    Answer, ClientMachine, Config, Connection, ConnectionEvent, Fetch, Source,
};
use tickmq_core::machine::{Action, Input, Machine};
use tickmq_core::time::Time;
use tickmq_core::{Endpoint, Error, ErrorKind, Fate, Result};

const NOW: Time = Time::ZERO;

fn encoded(encode: impl FnOnce(&mut WriteQueue)) -> Bytes {
    let mut out = WriteQueue::default();
    encode(&mut out);
    out.copy_to_bytes(out.len())
}

fn frames(bytes: &[u8]) -> Vec<Frame> {
    let (mut framer, mut bytes) = (Framer::new(1 << 20), BytesMut::from(bytes));
    let frames = std::iter::from_fn(|| framer.split(&mut bytes).unwrap()).collect();
    assert!(bytes.is_empty());
    frames
}

/// Every well-formed command of every capture, with its reply if one came.
fn exchanges() -> Vec<(Frame, Option<Frame>)> {
    let mut all: Vec<(Frame, Option<Frame>)> = Vec::new();
    let mut answered = 0;
    for Captured { from_client, bytes, comments } in
        captures_of("disque").iter().flat_map(|n| capture(n))
    {
        let says = |start| comments.iter().any(|comment| comment.starts_with(start));
        if says("conn:") || from_client {
            answered = all.len();
        }
        if from_client && !says("raw bytes") {
            all.extend(frames(&bytes).into_iter().map(|command| (command, None)));
        } else if !from_client && answered < all.len() {
            all[answered].1 = frames(&bytes).pop();
            answered += 1;
        }
    }
    all
}

/// The first captured reply whose annotation starts with `start`.
fn reply(file: &str, start: &str) -> Frame {
    let lines = capture(&format!("disque/{file}.txt"));
    let is_it = |line: &&Captured| line.comments.last().is_some_and(|text| text.starts_with(start));
    frames(&lines.iter().find(is_it).unwrap().bytes).remove(0)
}

fn annotation(value: &Value) -> String {
    match value {
        Value::Simple(text) => format!("+{}", text.escape_ascii()),
        Value::Error(error) => format!("-{error}"),
        Value::Integer(number) => format!(":{number}"),
        Value::Bulk(bytes) => format!("\"{}\"", bytes.escape_ascii()),
        Value::Array(all) => format!("[{}]", Vec::from_iter(all.iter().map(annotation)).join(", ")),
        Value::NullBulk => "null-bulk".to_owned(),
        Value::NullArray => "null-array".to_owned(),
    }
}

fn opening(config: impl FnOnce(Config) -> Config) -> Connection<()> {
    let node = Endpoint::new("node", 7711);
    Connection::new(&config(Config::new(node.clone())), &node, NOW)
}

fn ready(config: impl FnOnce(Config) -> Config) -> Connection<()> {
    let mut connection = opening(config);
    feed(&mut connection, reply("connection", "[:1").as_bytes(), usize::MAX).unwrap();
    assert!(connection.is_open());
    connection
}

/// Everything that `bytes` give, when they arrive `step` at a time.
fn feed(connection: &mut Connection<()>, bytes: &[u8], step: usize) -> Result<Vec<Answer>> {
    let (mut buffer, mut answers) = (BytesMut::new(), Vec::new());
    for piece in bytes.chunks(step) {
        buffer.extend_from_slice(piece);
        while let Some(received) = connection.receive(NOW, &mut buffer)? {
            if let ConnectionEvent::Answer((), answer) = received {
                answers.push(answer);
            }
        }
    }
    Ok(answers)
}

fn get_job() -> Command {
    Command::GetJob { queues: vec!["q".into()], options: FetchOptions::default() }
}

#[test]
fn every_captured_reply_reads_as_annotated_and_encodes_to_the_same_bytes() {
    for line in
        captures_of("disque").iter().flat_map(|name| capture(name)).filter(|l| !l.from_client)
    {
        let value = frames(&line.bytes).remove(0).value();
        assert_eq!(annotation(&value).trim_end(), line.comments.last().unwrap());
        assert_eq!(encoded(|out| value.encode(out)), line.bytes);
    }
}

#[test]
fn every_captured_command_is_written_as_captured_or_refused_as_the_server_did() {
    let mut respelt = Vec::new();
    for (request, reply) in exchanges() {
        match Command::parse(request.value()) {
            Err(refusal) => assert_eq!(refusal.code(), reply.unwrap().error().unwrap().code()),
            Ok(command) => {
                let again = encoded(|out| command.encode(out));
                assert_eq!(Command::parse(frames(&again)[0].value()), Ok(command));
                if again != request.as_bytes() {
                    respelt.push(request.parse::<Vec<String>>().unwrap().join(" "));
                }
            }
        }
    }
    // These leave out a default, or spell a name or state another way.
    let expected = [
        "qlen q",
        "JSCAN 0",
        "QSCAN BUSYLOOP MINLEN 1 MAXLEN 5 IMPORTRATE 0",
        "JSCAN BUSYLOOP QUEUE q REPLY all",
        "JSCAN 0 STATE acked",
        "PAUSE q in out",
    ];
    assert_eq!(respelt, expected);
}

#[test]
fn a_connection_pairs_every_captured_command_with_its_typed_reply_however_it_is_split() {
    fn check<T: Reply>(frame: &Frame) {
        frame.parse::<T>().unwrap_or_else(|error| panic!("{error}: {:?}", frame.value()));
    }
    let exchanges = exchanges().into_iter();
    let exchanges =
        exchanges.filter_map(|(sent, got)| Some((Command::parse(sent.value()).ok()?, got?)));
    let exchanges: Vec<_> = exchanges.collect();
    assert!(exchanges.len() > 130);
    for step in [1, 7, usize::MAX] {
        let mut connection = ready(|config| config);
        exchanges.iter().for_each(|(command, _)| connection.send(NOW, command, ()));
        let replies: Vec<u8> =
            exchanges.iter().flat_map(|(_, got)| got.as_bytes()).copied().collect();
        let mut answers = feed(&mut connection, &replies, step).unwrap().into_iter();
        for (command, captured) in &exchanges {
            let mut jobs = Vec::new();
            let last = answers.find_map(|answer| match answer {
                Answer::Job(job) => {
                    jobs.push(job.detach());
                    None
                }
                other => Some(other),
            });
            match (last.unwrap(), command) {
                (Answer::Refused(refusal), _) => assert_eq!(Some(refusal), captured.error()),
                (Answer::EndOfJobs, _) => {
                    assert_eq!(
                        jobs,
                        captured.parse::<Option<_>>().unwrap().unwrap_or(Vec::<Job>::new())
                    );
                }
                (Answer::Reply(frame), command) => {
                    assert_eq!(&frame, captured);
                    match command {
                        Command::Hello => check::<Hello>(&frame),
                        Command::Time => check::<ServerTime>(&frame),
                        Command::Info(_) => check::<Info>(&frame),
                        Command::AddJob { .. } => check::<JobId>(&frame),
                        Command::Ids(..) | Command::QueueLen(_) => check::<u64>(&frame),
                        Command::Working(_) => check::<Duration>(&frame),
                        Command::Show(_) => check::<Option<JobInfo>>(&frame),
                        Command::QueuePeek { .. } => check::<Vec<Job>>(&frame),
                        Command::QueueStat(_) => check::<Option<QueueInfo>>(&frame),
                        Command::QueueScan(..) => check::<Page<Bytes>>(&frame),
                        Command::JobScan(_, it) if it.with_details => {
                            check::<Page<JobInfo>>(&frame)
                        }
                        Command::JobScan(..) => check::<Page<JobId>>(&frame),
                        Command::Pause { .. } => check::<Pause>(&frame),
                        _ => {}
                    }
                }
                other => panic!("{other:?}"),
            }
        }
        assert_eq!(connection.unanswered().count(), 0);
    }
}

#[test]
fn typed_replies_have_their_fields_in_the_right_places() {
    let hello: Hello = reply("cluster", "[:1").parse().unwrap();
    let second = &hello.nodes[1];
    assert_eq!(hello.id.unwrap().prefix().to_string(), "acea0996");
    assert_eq!((&*second.host, second.port, second.priority), ("127.0.0.1", 24081, 1));
    assert_eq!(reply("module", "[\"server\"").parse::<Hello>().unwrap(), Hello::default());

    for (file, start) in [("jobs", "[\"id\""), ("module", "[+id")] {
        let job: JobInfo = reply(file, start).parse().unwrap();
        assert_eq!(
            (job.state, job.ttl.as_secs(), job.retry.as_secs()),
            (JobState::Queued, 86_400, 300)
        );
        assert_eq!((job.queue, job.body), (Some("mail".into()), Some("hello".into())));
    }
    let shown = reply("jobs", "[\"id\"");
    assert_eq!(shown.parse::<JobInfo>().unwrap().to_value(), shown.value());
    let stat = reply("cluster", "[\"name\"");
    let queue: QueueInfo = stat.parse().unwrap();
    assert_eq!((queue.import_rate, queue.import_from[0]), (20, hello.id.unwrap()));
    assert_eq!(queue.to_value(), stat.value());
}

#[test]
fn each_refusal_has_its_code_its_kind_and_the_fate_of_its_job() {
    use {ErrorCode as Code, ErrorKind::*};
    for (file, start, code, kind, fate) in [
        ("errors", "-ERR syntax", Code::Generic, Rejected, Fate::Rejected),
        ("errors", "-ERR max number", Code::Generic, Unavailable, Fate::Rejected),
        ("connection", "-NOAUTH", Code::NoAuth, Authentication, Fate::Rejected),
        ("errors", "-BADID", Code::BadId, InvalidInput, Fate::Rejected),
        ("errors", "-NOJOB", Code::NoJob, NotFound, Fate::Rejected),
        ("errors", "-TOOLATE", Code::TooLate, Conflict, Fate::Rejected),
        ("errors", "-MAXLEN", Code::MaxLen, Unavailable, Fate::Rejected),
        ("errors", "-OOM", Code::OutOfMemory, Unavailable, Fate::Rejected),
        ("queues", "-PAUSED", Code::Paused, Unavailable, Fate::Rejected),
        ("cluster", "-NOREPL Not enough", Code::NoReplication, Unavailable, Fate::Rejected),
        ("cluster", "-NOREPL Timeout", Code::NoReplication, Unavailable, Fate::Unknown),
        ("cluster", "-NOREPL job removed", Code::NoReplication, Unavailable, Fate::Unknown),
        ("cluster", "-LEAVING", Code::Leaving, Unavailable, Fate::Unknown),
        ("module", "-CLUSTERDOWN", Code::ClusterDown, Unavailable, Fate::Rejected),
    ] {
        let refusal = reply(file, start).error().unwrap();
        let error = Error::from(refusal.clone());
        assert_eq!((ErrorCode::of(&error), error.kind(), refusal.fate()), (Some(code), kind, fate));
    }
}

#[test]
fn a_refused_handshake_names_its_cause() {
    for (password, (file, start), kind, cause) in [
        (
            "wrong",
            ("connection", "-ERR invalid"),
            ErrorKind::Authentication,
            "refused the password",
        ),
        ("spare", ("connection", "-ERR Client sent"), ErrorKind::Authentication, "has none"),
        ("", ("connection", "-NOAUTH"), ErrorKind::Authentication, "no password is set"),
        ("right", ("errors", "-ERR max"), ErrorKind::Unavailable, "max number of clients"),
    ] {
        let mut connection = opening(|config| config.password(password));
        let error = feed(&mut connection, reply(file, start).as_bytes(), 1).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(cause), "{error:?}");
    }
}

#[test]
fn an_absurd_length_count_or_depth_fails_at_once() {
    let (deep, endless) = ("*1\r\n".repeat(17), format!(":{}", "1".repeat(21)));
    for bytes in [
        "$999999999999\r\n",
        "$100000000\r\n",
        "*2000000000\r\n",
        "*-2\r\n",
        "HTTP",
        &deep,
        &endless,
    ] {
        assert!(Framer::new(64 << 20).split(&mut bytes.into()).is_err(), "{bytes:.20}");
    }
}

#[test]
fn a_line_is_bounded_by_max_frame_bytes_alone() {
    let line = format!("-ERR {}\r\n", "x".repeat(200_000));
    for (max_frame_bytes, is_read) in [(100_000, false), (300_000, true)] {
        let mut connection = ready(|config| config.max_frame_bytes(max_frame_bytes));
        connection.send(NOW, &Command::Ping, ());
        // A byte at a time, so that searching it afresh for each would not end.
        match feed(&mut connection, line.as_bytes(), 1) {
            Ok(answers) => assert!(is_read && matches!(answers[..], [Answer::Refused(_)])),
            Err(error) => assert!(!is_read && error.to_string().contains("max_frame_bytes")),
        }
    }
}

#[test]
fn a_fetch_takes_as_many_queues_as_the_server_does() {
    let mut machine = ClientMachine::new(Config::new(Endpoint::new("node", 7711)), 0, NOW).unwrap();
    let options =
        FetchOptions { timeout_ms: Some(1), count: Some(1), with_counters: true, no_hang: false };
    let most = (1 << 20) - Command::GetJob { queues: Vec::new(), options }.size().0;
    for (count, refusal) in [(most, None), (most + 1, Some(ErrorKind::TooLarge))] {
        let source = Source { queues: vec!["q".into(); count], ..Source::default() };
        let fetched = machine.fetch(NOW, source, Fetch::Once { count: 1, timeout: None });
        assert_eq!(fetched.err().map(|error| error.kind()), refusal);
    }
}

#[test]
fn the_depth_of_a_reply_can_be_set() {
    let deep = "*1\r\n".repeat(17) + ":7\r\n";
    for (max_nesting, is_read) in [(16, false), (17, true)] {
        let mut connection = ready(|config| config.max_nesting(max_nesting));
        connection.send(NOW, &Command::Ping, ());
        match feed(&mut connection, deep.as_bytes(), usize::MAX) {
            Ok(answers) => assert!(is_read && answers.len() == 1),
            Err(error) => assert!(!is_read && error.to_string().contains("max_nesting"), "{error}"),
        }
    }
}

#[test]
fn acknowledgements_past_their_limit_fail_at_once() {
    let config = Config::new(Endpoint::new("node", 7711)).max_settlements(1);
    let mut machine = ClientMachine::new(config, 0, NOW).unwrap();
    let id = reply("jobs", "+D-").parse().unwrap();
    machine.settle(IdVerb::Ack, id).unwrap();
    assert!(machine.settle(IdVerb::Ack, id).unwrap_err().to_string().contains("max_settlements"));
}

#[test]
fn an_id_that_the_node_may_refuse_shares_no_command_with_good_ones() {
    let mut machine = ClientMachine::new(Config::new(Endpoint::new("node", 7711)), 0, NOW).unwrap();
    let Some(Action::Connect(conn, _)) = machine.poll_action() else { panic!("no connection") };
    machine.handle(NOW, Input::Connected(conn));
    encoded(|out| machine.transmit(NOW, conn, out));
    let hello = Hello { id: NodeId::from_bytes(&[b'a'; 40]).ok(), nodes: Vec::new() };
    machine.receive(NOW, conn, &mut encoded(|out| hello.to_value().encode(out)).into());

    let (good, bad): (JobId, JobId) =
        (reply("jobs", "+D-").parse().unwrap(), "nope".parse().unwrap());
    [good, bad, good].into_iter().for_each(|id| machine.settle(IdVerb::Ack, id).unwrap());
    let expected = encoded(|out| {
        Command::Ids(IdVerb::Ack, vec![good, good]).encode(out);
        Command::Ids(IdVerb::Ack, vec![bad]).encode(out);
    });
    assert_eq!(encoded(|out| machine.transmit(NOW, conn, out)), expected);
}

#[test]
fn a_job_above_the_limit_is_skipped_and_the_next_one_arrives() {
    let id = reply("jobs", "+D-").parse().unwrap();
    let counters = Some(Counters { nacks: 2, additional_deliveries: 3 });
    let jobs = vec![Job::new(b"q", id, &[7; 1025], counters), Job::new(b"q", id, &[8; 1024], None)];
    for step in [1, 100, usize::MAX] {
        let mut connection = ready(|config| config.max_frame_bytes(1024));
        connection.send(NOW, &get_job(), ());
        match &feed(&mut connection, &encoded(|out| jobs.to_value().encode(out)), step).unwrap()[..]
        {
            [Answer::BadJob(bad), Answer::Job(good), Answer::EndOfJobs] => {
                assert_eq!(
                    (&bad.job, &good.detach()),
                    (&Job::new(b"q", id, b"", counters), &jobs[1])
                );
            }
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn options_that_a_cluster_would_mishandle_are_mended_or_refused() {
    let (options, days) = (AddOptions::default(), |days: u64| Duration::from_secs(days * 86_400));
    assert_eq!(options.retry(Duration::ZERO).checked().unwrap().replicate, Some(1));
    assert_eq!(options.retry(Duration::from_millis(1)).retry_secs, Some(1));
    for refused in [
        options.ttl(Duration::from_secs(4_000_000_000)),
        options.ttl(Duration::MAX),
        options.ttl(Duration::ZERO),
        options.delay(days(1)),
        options.retry(Duration::ZERO).replicate(2),
    ] {
        assert_eq!(refused.checked().unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    let now = SystemTime::UNIX_EPOCH + days(20_000);
    assert_eq!(options.scheduled(now + days(3), now).unwrap(), options.delay(days(3)).ttl(days(7)));
    assert_eq!(
        options.ttl(days(1)).scheduled(now + days(3), now).unwrap(),
        options.delay(days(3)).ttl(days(4))
    );
    assert!(options.scheduled(now - Duration::from_secs(6), now).is_err());
}

#[test]
fn an_id_of_another_layout_is_opaque() {
    let old: JobId = "DI0f0c644fd3ccb51c2cedbd47fcb6f312646c993c05a0SQ".parse().unwrap();
    assert_eq!((old.origin(), old.is_at_most_once()), (None, false));
    assert!("two words".parse::<JobId>().is_err());
}

fn any_value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        "[ -~]*".prop_map(|text| Value::Simple(text.into())),
        "[ -~]*".prop_map(|text| Value::Error(ServerError::new(text))),
        prop_oneof![any::<i64>(), Just(i64::MIN), Just(i64::MAX)].prop_map(Value::Integer),
        vec(any::<u8>(), 0..40).prop_map(Value::bulk),
        Just(Value::NullBulk),
        Just(Value::NullArray),
    ];
    leaf.prop_recursive(4, 32, 6, |inner| vec(inner, 0..6).prop_map(Value::Array))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn values_survive_any_splitting(values in vec(any_value(), 1..4), step in 1..40_usize) {
        let (mut framer, mut buffer, mut read) = (Framer::new(1 << 20), BytesMut::new(), Vec::new());
        for piece in encoded(|out| values.iter().for_each(|value| value.encode(out))).chunks(step) {
            buffer.extend_from_slice(piece);
            read.extend(std::iter::from_fn(|| framer.split(&mut buffer).unwrap()).map(|frame| frame.value()));
        }
        prop_assert_eq!(read, values);
    }

    #[test]
    fn any_name_and_body_stay_data(queue in vec(any::<u8>(), 0..20), body in "(\r\n|\\*1|\\$4|PING| )*", ttl: u32) {
        let options = AddOptions { timeout_ms: Some(ttl / 2), ttl_secs: Some(ttl), ..AddOptions::default() };
        let command = Command::AddJob { queue: queue.into(), body: body.into(), options };
        let read: Vec<_> = frames(&encoded(|out| command.encode(out))).iter().map(|it| Command::parse(it.value())).collect();
        prop_assert_eq!(read, [Ok(command)]);
    }

    #[test]
    fn a_damaged_fetch_gives_the_same_result_however_it_is_split(at: prop::sample::Index, byte: u8) {
        let mut bytes = reply("jobs", "[[\"qa\"").as_bytes().to_vec();
        *at.get_mut(&mut bytes) = byte;
        let [whole, trickled] = [usize::MAX, 1].map(|step| {
            let mut connection = ready(|config| config);
            connection.send(NOW, &get_job(), ());
            format!("{:?}", feed(&mut connection, &bytes, step))
        });
        prop_assert_eq!(whole, trickled);
    }
}
