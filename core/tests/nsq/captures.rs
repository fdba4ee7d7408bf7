//! The codec and the connection agree with what nsqd and nsqlookupd 1.3.0 really said.

use tickmq_core::bytes::BytesMut;
use tickmq_core::link::Link;
use tickmq_core::machine::Layer;
use tickmq_core::nsq::wire::lookup::{AnswerReader, Query};
use tickmq_core::nsq::wire::{Command, Frame, Identify, Identity, MAGIC, Name, SizeLimits};
use tickmq_core::nsq::{Compression, Config, Connection, ConnectionEvent, ServerError};
use tickmq_core::time::Time;
use tickmq_core::{Endpoint, ErrorKind, Tls};

use crate::script::{decode_answer, encoded, through};
use crate::support::{Captured, capture, captures_of};

/// One captured connection, with its compression undone.
struct Talk {
    title: String,
    lines: Vec<Captured>,
}

fn talks() -> Vec<Talk> {
    let mut talks: Vec<Talk> = Vec::new();
    let mut links = [Link::default(), Link::default()];
    let names = captures_of("nsq").into_iter().filter(|name| !name.contains("lookupd"));
    for mut line in names.flat_map(|name| capture(&name)) {
        for comment in &line.comments {
            let layer = match comment.split(' ').take(2).collect::<Vec<_>>()[..] {
                ["conn:", _] => {
                    talks.push(Talk { title: comment.clone(), lines: Vec::new() });
                    links = Default::default();
                    continue;
                }
                ["switch:", "snappy"] => Layer::Snappy,
                ["switch:", "deflate"] => Layer::Deflate(6),
                _ => continue,
            };
            links.iter_mut().for_each(|link| link.upgrade(&layer).unwrap());
        }
        line.bytes = through(&mut links[usize::from(line.from_client)], &line.bytes).unwrap();
        if let Some(plain) = line.comments.iter().find_map(|it| it.strip_prefix("plain: ")) {
            assert_eq!(hex::encode(&line.bytes), plain);
        }
        talks.last_mut().unwrap().lines.push(line);
    }
    talks
}

impl Talk {
    fn bytes(&self, from_client: bool) -> Vec<u8> {
        let lines = self.lines.iter().filter(|line| line.from_client == from_client);
        lines.flat_map(|line| line.bytes.clone()).collect()
    }

    fn fatal_error(&self) -> Option<ServerError> {
        frames(&self.bytes(false)).into_iter().find_map(|(frame, _)| match frame {
            Frame::Error(error) if error.is_fatal() => Some(error),
            _ => None,
        })
    }
}

fn frames(mut bytes: &[u8]) -> Vec<(Frame<'_>, &[u8])> {
    let mut frames = Vec::new();
    while !bytes.is_empty() {
        let (frame, len) = Frame::decode(bytes, usize::MAX).unwrap().unwrap();
        frames.push((frame, bytes.split_off(..len).unwrap()));
    }
    frames
}

/// The commands up to the first that is refused or unfinished, and the refusal.
fn commands(mut bytes: &[u8]) -> (Vec<(Command<'_>, &[u8])>, Option<ServerError>) {
    let mut commands = Vec::new();
    loop {
        match Command::decode(bytes, SizeLimits::default()) {
            Ok(Some((command, len))) => commands.push((command, bytes.split_off(..len).unwrap())),
            other => return (commands, other.err()),
        }
    }
}

#[test]
fn every_captured_frame_is_read_as_described_and_written_back_the_same() {
    let mut count = 0;
    for talk in talks() {
        let comments: Vec<_> = talk.lines.iter().flat_map(|line| &line.comments).collect();
        for (frame, bytes) in frames(&talk.bytes(false)) {
            assert_eq!(encoded(|out| frame.encode(out)), bytes, "{}", talk.title);
            let description = match &frame {
                Frame::Ok => "response OK".to_owned(),
                Frame::Heartbeat => "response _heartbeat_".to_owned(),
                Frame::CloseWait => "response CLOSE_WAIT".to_owned(),
                Frame::Json(json) => format!("response {}", String::from_utf8_lossy(json)),
                Frame::Error(error) => format!("error {error}"),
                Frame::Message(it, body) => format!(
                    "message timestamp={} attempts={} id={} body=\"{}",
                    it.timestamp_nanos,
                    it.attempts,
                    it.id,
                    body[..body.len().min(40)].escape_ascii()
                ),
            };
            let is_described = comments.iter().any(|it| it.contains(description.trim_end()));
            assert!(is_described, "{}: {description}", talk.title);
            count += 1;
        }
    }
    assert!(count > 120, "{count}");
}

#[test]
fn every_captured_command_is_written_back_the_same_or_refused_as_nsqd_did() {
    let mut refusals = 0;
    for talk in talks() {
        let bytes = talk.bytes(true);
        let Some(bytes) = bytes.strip_prefix(MAGIC) else { continue };
        let (commands, refusal) = commands(bytes);
        for (command, bytes) in commands {
            let written = encoded(|out| command.encode(out));
            let is_spelt_freely = matches!(command, Command::Identify(_))
                || bytes == b"RDY\n"
                || bytes.starts_with(b"PUB events\r\n");
            if is_spelt_freely {
                assert_eq!(self::commands(&written).0[0].0, command);
            } else {
                assert_eq!(written, bytes, "{}", talk.title);
            }
        }
        if let Some(refusal) = refusal {
            assert_eq!(Some(refusal.code), talk.fatal_error().map(|it| it.code), "{}", talk.title);
            refusals += 1;
        }
    }
    assert_eq!(refusals, 27);
}

fn config_for(identify: &Identify, has_secret: bool) -> Config {
    let config = Config::new(Endpoint::new("nsqd", 4150)).compression(match identify {
        Identify { snappy: true, .. } => Compression::Snappy,
        Identify { deflate: true, .. } => Compression::Deflate(6),
        _ => Compression::None,
    });
    let config = if identify.tls_v1 { config.tls(Tls::default()) } else { config };
    if has_secret { config.secret("good") } else { config }
}

#[test]
fn the_connection_follows_every_capture_to_its_end() {
    for talk in talks() {
        let (sent, mut heard) = (talk.bytes(true), BytesMut::new());
        let (commands, refusal) = commands(&sent[4..]);
        let mut commands: Vec<_> = commands.into_iter().map(|(command, _)| command).collect();
        let has_auth = commands.iter().any(|command| matches!(command, Command::Auth(_)));
        let identify = match commands.first() {
            Some(Command::Identify(identify)) => (**identify).clone(),
            // The connection always identifies itself, so give it the answer that is missing.
            _ => {
                let reply = format!(r#"{{"auth_required":{has_auth}}}"#);
                heard.extend(encoded(|out| Frame::Json(reply.as_bytes()).encode(out)));
                Identify::default()
            }
        };
        let config = config_for(&identify, has_auth);
        commands.retain(|command| !matches!(command, Command::Identify(_) | Command::Auth(_)));
        let nsqd = Endpoint::new("nsqd", 4150);
        let mut connection = Connection::new(&config, identify, nsqd, Time::ZERO);
        let requests = commands.iter().filter(|command| command.has_reply());
        let request_count = requests.enumerate().map(|(at, it)| connection.request(it, at)).count();

        let (mut upgrades, mut replies, mut messages, mut late) = (0, Vec::new(), 0, 0);
        let all = talk.bytes(false);
        let ending = all.iter().find_map(|&byte| {
            heard.extend([byte]);
            loop {
                match connection.receive(Time::ZERO, &mut heard) {
                    Ok(Some(ConnectionEvent::Upgrade(_))) => upgrades += 1,
                    Ok(Some(ConnectionEvent::Reply(tag))) => replies.push(tag),
                    Ok(Some(ConnectionEvent::Messages(batch))) => messages += batch.count(),
                    Ok(Some(ConnectionEvent::Late(it))) => late += it.message_id().iter().count(),
                    Ok(Some(_)) => {}
                    Ok(None) => return None,
                    Err(error) => return Some(error),
                }
            }
        });

        let title = &talk.title;
        if title.contains("features refused silently") {
            assert_eq!(ending.unwrap().kind(), ErrorKind::Tls);
            continue;
        }
        let said = |text: &str| {
            talk.lines.iter().flat_map(|it| &it.comments).filter(|it| it.contains(text)).count()
        };
        let counted =
            (said("switch:"), said("message timestamp="), said(" failed ID not in flight"));
        assert_eq!((upgrades, messages, late - said("does not own")), counted, "{title}");
        assert!(replies.iter().copied().eq(0..replies.len()), "{title}");
        assert_eq!(
            ending.as_ref().and_then(|it| it.detail()),
            talk.fatal_error().as_ref(),
            "{title}"
        );
        if talk.fatal_error().is_none() {
            assert!(ending.is_none() && refusal.is_none(), "{title}: {ending:?}");
            assert_eq!(replies.len(), request_count, "{title}");
        }
    }
}

#[test]
fn the_reply_to_auth_names_the_client() {
    let lines = capture("nsq/auth.txt");
    let [(Frame::Json(json), _)] = frames(&lines[4].bytes)[..] else { panic!() };
    let identity: Identity = serde_json::from_slice(json).unwrap();
    assert_eq!((identity.identity.as_str(), identity.permission_count), ("worker", 1));
}

#[test]
fn every_captured_lookup_gives_its_nsqd_and_only_once_it_is_whole() {
    let mut listings = Vec::new();
    for exchange in capture("nsq/lookupd.txt").chunks(2) {
        let (request, answer) = (&exchange[0].bytes, &exchange[1].bytes);
        let listed = decode_answer(answer, false);
        let Ok(query) = Query::decode(request) else {
            assert_eq!(listed.unwrap_err().kind(), ErrorKind::Protocol);
            continue;
        };
        let host = Endpoint::new("lookupd.example", 80);
        let written = encoded(|out| query.as_ref().unwrap().encode(&host, None, out));
        let first_line = |bytes: &[u8]| bytes.split(|&byte| byte == b'\r').next().unwrap().to_vec();
        assert_eq!(first_line(&written), first_line(request));
        assert!(
            (0..answer.len() - 2)
                .all(|len| decode_answer(&answer[..len], false).unwrap().is_none())
        );
        listings.push((query.unwrap(), listed.unwrap().unwrap().len()));
        if listings.len() == 1 {
            let nodes = decode_answer(answer, false).unwrap().unwrap();
            assert!(nodes.contains(&Endpoint::new("nsqd1.example", 4150)), "{nodes:?}");
        }
    }
    let topic = |name| Query::Topic(Name::new(name).unwrap());
    let expected = [
        (topic("events"), 2),
        (topic("empty"), 0),
        (topic("nope"), 0),
        (topic("tmp#ephemeral"), 1),
        (Query::Nodes, 2),
        (topic("events"), 1),
        (topic("wide"), 0),
    ];
    assert_eq!(listings, expected);
}

#[test]
fn an_answer_without_a_length_ends_with_its_connection() {
    let answer = br#"{"producers":[{"broadcast_address":"::1","tcp_port":7}]}"#;
    let answer = [b"HTTP/1.0 200 OK\r\n\r\n", &answer[..]].concat();
    assert_eq!(decode_answer(&answer, false).unwrap(), None);
    assert_eq!(decode_answer(&answer, true).unwrap(), Some(vec![Endpoint::new("::1", 7)]));
}

#[test]
fn an_answer_is_bounded_by_its_size_alone_and_fails_as_soon_as_that_is_announced() {
    let headers = "Via: a proxy\r\n".repeat(1000);
    let answer = format!("HTTP/1.1 200 OK\r\n{headers}\r\n{{\"producers\":[]}}");
    assert_eq!(decode_answer(answer.as_bytes(), true).unwrap(), Some(Vec::new()));
    for start in [&headers, "Content-Length: 1000\r\n", "Transfer-Encoding: chunked\r\n\r\n3e8\r\n"]
    {
        let mut bytes = format!("HTTP/1.1 200 OK\r\n{start}").as_str().into();
        let error = AnswerReader::new(1000).read(&mut bytes).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TooLarge);
        assert!(error.to_string().contains("max_frame_bytes (1000)"), "{error}");
    }
}
