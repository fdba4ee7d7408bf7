//! The examples, run as their users run them.

use std::io::Write;

use tickmq_core::stream::Message;
use tickmq_suite::programs::{Run, example};
use tickmq_suite::{Outcome, Runtime, free_port, scenarios, unique};

use crate::brokers::Broker;
use crate::fixture::{Fixture, assert_mentions, next};

scenarios!([rabbitmq] on [blocking]:
    the_tutorial_examples_print_what_they_promise,
    the_tls_example_connects_with_and_without_a_client_certificate,
    lines_of_any_bytes_and_either_ending_come_back,
    stream_receive_prints_before_it_waits_and_carries_on_past_a_bad_message,
    stream_send_fails_on_a_line_too_large_and_keeps_those_before,
    mistakes_are_one_line_on_standard_error,
);
scenarios!([rabbitmq_alone] on [blocking]: a_million_lines_survive_three_kills_of_the_broker);

async fn the_tutorial_examples_print_what_they_promise(_: Runtime, broker: Broker) -> Outcome {
    let printed = |name| example(name).arg(broker.url()).run(b"").success();
    for (name, expected) in [
        ("smol", "hello, smol\n"),
        ("async_std", "three\ntwo\none\n"),
        ("event_loop", "hello, core\n"),
        ("filtering", "offset 1: Oslo\noffset 3: Cairo\n"),
        (
            "deduplication",
            "last id so far: None\nlast id so far: Some(2)\n\
            stored: apples\nstored: pears\nstored: plums\nstored: figs\n",
        ),
        (
            "offset_tracking",
            "run 1 bills January\nrun 1 bills February\nrun 2 bills March\nrun 2 bills April\n",
        ),
        (
            "single_active_consumer",
            "first ships books\nfirst ships shoes\n\
            second is active: true\nsecond ships tea\nsecond ships tools\n",
        ),
    ] {
        assert_eq!(printed(name), expected, "{name}");
    }
    let payments = printed("super_stream");
    let ones =
        Vec::from_iter(payments.lines().filter_map(|line| line.split_once(": customer-1 pays ")));
    assert_eq!(
        (payments.lines().count(), &ones[..]),
        (4, &[(ones[0].0, "30"), (ones[0].0, "45")][..])
    );
    assert_mentions(printed("quickstart"), "100");
    Ok(())
}

async fn the_tls_example_connects_with_and_without_a_client_certificate(
    _: Runtime,
    broker: Broker,
) -> Outcome {
    let url = format!("rabbitmq-stream+tls://localhost:{}", broker.node().ports.stream_tls);
    let files = broker.node().certificates();
    let files = [&files.ca, &files.client.certificate, &files.client.key];
    for given in [&files[..1], &files[..]] {
        assert_eq!(example("tls").arg(&url).args(given).run(b"").success(), "confirmed over TLS\n");
    }
    assert_mentions(example("tls").arg(&url).run(b"").failure(), "UnknownIssuer");
    Ok(())
}

async fn lines_of_any_bytes_and_either_ending_come_back(_: Runtime, broker: Broker) -> Outcome {
    let (url, stream) = (broker.url(), unique("stream"));
    example("stream_send").args([&url, &stream]).run(b"unix\nwindows\r\n\n\xff\0\r\r\n").success();
    for input in [&b""[..], b"named\n", b"unterminated"] {
        example("stream_send").args([&url, &stream, "name"]).run(input).success();
    }
    let received = example("stream_receive").args([&url, &stream, "6"]).run(b"");
    received.success();
    assert_eq!(received.stdout, b"unix\nwindows\n\n\xff\0\r\nnamed\nunterminated\n");
    Ok(())
}

async fn stream_receive_prints_before_it_waits_and_carries_on_past_a_bad_message(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    let producer = it.producer().await?;
    let mut receiver = example("stream_receive").args([&broker.url(), &it.stream, "2"]).start();
    producer.send("first").await?;
    receiver.wait_for_output(|output| output == b"first\n");
    producer
        .send_batch([Message::raw("not AMQP"), Message::new("second"), Message::new("third")])
        .await;

    let received = receiver.finish();
    assert_eq!(received.success(), "first\nsecond\n");
    assert_mentions(received.stderr, "offset 1");
    Ok(())
}

async fn stream_send_fails_on_a_line_too_large_and_keeps_those_before(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let it = Fixture { client: rt.connect(broker.config()).await?, stream: unique("stream") };
    // A stream that exists is used as it is, whatever its options.
    it.client.create_stream(&it.stream).max_length_bytes(1 << 30).await?;
    let input = [&b"1\n"[..], &b"x".repeat(2 << 20), b"\n2\n"].concat();
    assert_mentions(
        example("stream_send").args([&broker.url(), &it.stream]).run(&input).failure(),
        "frame",
    );
    assert_eq!(next(&mut it.consumer().await?).await?.body(), b"1");
    assert_eq!(it.stored().await?, [1]);
    Ok(())
}

async fn mistakes_are_one_line_on_standard_error(_: Runtime, broker: Broker) -> Outcome {
    let (url, closed) = (broker.url(), format!("rabbitmq-stream://127.0.0.1:{}", free_port()));
    let mistakes: [(_, &[&str], _); 7] = [
        ("stream_send", &[], "usage"),
        ("stream_send", &["localhost", "a"], "rabbitmq-stream://"),
        ("stream_send", &[&closed, "a"], "refused"),
        ("stream_send", &[&url, "amq.a"], "amq."),
        ("stream_receive", &[&url, "a"], "usage"),
        ("stream_receive", &[&url, "a", "many"], "COUNT"),
        ("stream_receive", &[&url, "missing", "1"], "does not exist"),
    ];
    for (name, arguments, cause) in mistakes {
        assert_mentions(example(name).args(arguments).run(b"line\n").failure(), cause);
    }
    Ok(())
}

async fn a_million_lines_survive_three_kills_of_the_broker(rt: Runtime, broker: Broker) -> Outcome {
    let (it, url) = (Fixture::new(rt, &broker).await?, broker.url());
    // Otherwise the first kill waits for this, and the sender finishes meanwhile.
    broker.node().settle();
    let input = String::from_iter((0..1_000_000).map(|number| format!("{number}\n")));
    let mut receiver = example("stream_receive").args([&url, &it.stream, "1000000"]).start();
    let mut sender = example("stream_send").args([&url, &it.stream, "lines"]).start();
    let (mut stdin, lines) = (sender.stdin(), input.clone());
    let feeding = rt.unblock(move || stdin.write_all(lines.as_bytes()));

    for quarter in 1..=3 {
        receiver.wait_for_output(|output| output.len() >= quarter * input.len() / 4);
        broker.kill(0);
        assert!(sender.is_running(), "all was sent before kill {quarter}");
        broker.restart(rt, 0).await;
    }
    feeding.await?;
    sender.finish().success();
    assert!(receiver.finish().success() == input, "the output differs from the input");
    Ok(())
}
