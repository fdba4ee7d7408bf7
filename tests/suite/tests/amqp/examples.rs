//! The examples, run as their users run them.

use std::assert_matches;
use std::collections::BTreeSet;
use std::io::Write;
use std::thread;

use tickmq_suite::programs::{Run, example};
use tickmq_suite::{Outcome, Runtime, free_port, scenarios, unique};

use crate::brokers::Broker;

scenarios!([model, rabbitmq] on [blocking]: lines_pass_from_send_to_receive, each_pattern_does_what_it_says);
scenarios!([model] on [blocking]: a_failure_is_one_line_and_takes_no_message);
scenarios!([own_rabbitmq] on [blocking]: no_line_is_missing_after_kill_9);

async fn lines_pass_from_send_to_receive(_: Runtime, broker: Broker) -> Outcome {
    let (url, queue) = (broker.url(), unique("lines"));
    example("amqp_send").args([&url, &queue]).run(b"one\r\n\n\xff\nlast").success();
    let receive = |count: &str| example("amqp_receive").args([&url, &queue, count]).run(b"").stdout;
    assert_eq!(receive("3"), b"one\n\n\xff\n");
    assert_eq!(receive("1"), b"last\n");
    Ok(())
}

async fn each_pattern_does_what_it_says(_: Runtime, broker: Broker) -> Outcome {
    let run = |name| example(name).arg(broker.url()).run(b"").success();
    assert_eq!(run("amqp_fanout"), "mail: the bridge is open\narchive: the bridge is open\n");
    assert_eq!(run("amqp_request_reply"), "hello -> HELLO\nworld -> WORLD\n");
    let routed = "nobody wants network.info\n*.error got disk.error\n*.error got network.error\n\
                  disk.# got disk.error\ndisk.# got disk.sda.warning\n";
    assert_eq!(run("amqp_topics"), routed);
    let report = run("amqp_work_queue");
    let jobs: Vec<u32> = report.split(' ').filter_map(|word| word.parse().ok()).collect();
    assert_matches!(jobs[..], [slow, quick] if slow + quick == 10 && slow < quick);
    Ok(())
}

async fn a_failure_is_one_line_and_takes_no_message(rt: Runtime, broker: Broker) -> Outcome {
    let (url, closed) = (broker.url(), format!("amqp://127.0.0.1:{}", free_port()));
    assert!(
        example("amqp_send").args([&closed, "q"]).run(b"line").failure().contains("cannot connect")
    );
    assert!(example("amqp_send").args([&url, "amq.q"]).run(b"line").failure().contains("reserved"));
    assert!(example("amqp_receive").args([&url, "q", "many"]).run(b"").failure().contains("COUNT"));

    example("amqp_send").args([&url, "q"]).run(b"kept").success();
    let full = std::fs::File::options().write(true).open("/dev/full")?;
    let unwritten = example("amqp_receive").args([&url, "q", "1"]).stdout(full).output()?;
    assert!(!unwritten.status.success());
    crate::fixtures::until_it_holds(rt, &broker.connect(rt).await?, "q", 1).await;
    Ok(())
}

async fn no_line_is_missing_after_kill_9(rt: Runtime, broker: Broker) -> Outcome {
    const LINES: usize = 200_000;
    let _turn = broker.take_turn();
    let (url, queue) = (broker.url(), unique("numbers"));
    let mut sender = example("amqp_send").args([&url, &queue]).start();
    let mut receiver = example("amqp_receive").args([&url, &queue, &LINES.to_string()]).start();
    let mut input = sender.stdin();
    thread::spawn(move || {
        input.write_all((0..LINES).map(|n| format!("{n:06}\n")).collect::<String>().as_bytes())
    });
    for lines_before in [5_000, 40_000] {
        receiver.wait_for_output(|output| output.len() >= lines_before * 7);
        broker.restart(rt).await;
    }
    sender.finish().success();
    let mut output = receiver.finish().success();

    // A line that came twice has used up a place in the count.
    let left = broker.connect(rt).await?.inspect_queue(&queue).await?.messages.to_string();
    output += &example("amqp_receive").args([&url, &queue, &left]).run(b"").success();
    let numbers: BTreeSet<usize> = output.lines().map(str::parse).collect::<Result<_, _>>()?;
    println!("{} lines came twice", output.lines().count() - numbers.len());
    assert!(numbers.iter().copied().eq(0..LINES), "only {} lines came", numbers.len());
    Ok(())
}
