//! The example programs, run as a user would run them.

use tickmq_suite::programs::{Run, example};
use tickmq_suite::{Outcome, Runtime, free_port, scenarios, unique};

use crate::brokers::Broker;

scenarios!([model, nsqd] on [blocking]:
    lines_that_are_sent_are_received_and_no_more_are_taken_than_asked,
    an_empty_line_is_reported_and_the_others_are_sent,
    the_discovery_example_finds_the_topic,
    a_mistake_is_one_line_and_a_failure,
);

fn receive(url: &str, topic: &str, count: usize) -> Vec<Vec<u8>> {
    let finished = example("nsq_receive").args([url, topic, &count.to_string()]).run(b"");
    finished.success();
    let mut lines: Vec<_> =
        finished.stdout.split_inclusive(|&byte| byte == b'\n').map(<[u8]>::to_vec).collect();
    lines.sort();
    lines
}

async fn lines_that_are_sent_are_received_and_no_more_are_taken_than_asked(
    _: Runtime,
    broker: Broker,
) -> Outcome {
    let (url, topic) = (format!("nsq://{}", broker.endpoint(0)), unique("lines"));
    example("nsq_send").args([&url, &topic]).run(b"a\r\nb \xff\nc\nlast").success();
    assert_eq!(receive(&url, &topic, 0), Vec::<Vec<u8>>::new());
    assert_eq!(receive(&url, &topic, 2), [&b"a\n"[..], b"b \xff\n"]);
    assert_eq!(receive(&url, &topic, 2), [&b"c\n"[..], b"last\n"]);
    Ok(())
}

async fn an_empty_line_is_reported_and_the_others_are_sent(_: Runtime, broker: Broker) -> Outcome {
    let (url, topic) = (format!("nsq://{}", broker.endpoint(0)), unique("empty"));
    let finished = example("nsq_send").args([&url, &topic]).run(b"a\n\nb\n");
    assert!(finished.failure().contains("empty"), "{}", finished.stderr);
    assert_eq!(receive(&url, &topic, 2), [b"a\n", b"b\n"]);
    Ok(())
}

async fn the_discovery_example_finds_the_topic(_: Runtime, broker: Broker) -> Outcome {
    let topic = unique("found");
    let mut worker =
        example("nsq_discovery").args([&broker.lookupd_url(), &topic, "workers"]).start();
    example("nsq_send").args([&broker.lookupd_url(), &topic]).run(b"hello\n").success();
    worker.wait_for_output(|output| String::from_utf8_lossy(output).contains("hello"));
    Ok(())
}

async fn a_mistake_is_one_line_and_a_failure(_: Runtime, broker: Broker) -> Outcome {
    let (url, closed) =
        (format!("nsq://{}", broker.endpoint(0)), format!("nsq://127.0.0.1:{}", free_port()));
    for (name, arguments, cause) in [
        ("nsq_send", &[&url[..]][..], "usage"),
        ("nsq_send", &[&url, "two words"], "name"),
        ("nsq_send", &[&closed, "topic"], "cannot connect"),
        ("nsq_receive", &[&url, "topic", "many"], "COUNT"),
    ] {
        let finished = example(name).args(arguments).run(b"x\n");
        assert!(finished.failure().contains(cause), "{}", finished.stderr);
    }
    Ok(())
}
