//! What many scenarios begin or end with.

use std::time::Duration;

use tickmq_core::amqp::{Array, Client, Consumer, Delivery, Message, Properties, Table, Value};
use tickmq_core::{Error, ErrorKind, Result, State, StateChanges, Subject};
use tickmq_suite::{Outcome, Runtime, unique};

/// Long enough for a message that is wrongly on its way to arrive.
pub const QUIET: Duration = Duration::from_millis(150);

/// A new durable queue that holds `bodies`.
pub async fn queue_with(client: &Client, bodies: &[&str]) -> Outcome<String> {
    let queue = client.declare_queue(unique("queue")).await?.name;
    send_all(client, &queue, bodies).await?;
    Ok(queue)
}

pub async fn send_all(client: &Client, queue: &str, bodies: &[&str]) -> Outcome {
    if !bodies.is_empty() {
        client.producer(queue).await?.send_batch(bodies.iter().copied()).await.await?;
    }
    Ok(())
}

pub async fn next(consumer: &mut Consumer) -> Outcome<Delivery> {
    Ok(consumer.next_timeout(Duration::from_secs(30)).await.expect("the consumer goes on")?)
}

pub fn text(delivery: &Delivery) -> String {
    String::from_utf8_lossy(delivery.body()).into_owned()
}

/// Receives and acknowledges `count` messages.
pub async fn receive(consumer: &mut Consumer, count: usize) -> Outcome<Vec<String>> {
    let mut bodies = Vec::new();
    while bodies.len() < count {
        let delivery = next(consumer).await?;
        bodies.push(text(&delivery));
        delivery.ack();
    }
    Ok(bodies)
}

/// Takes every message that waits in `queue`.
pub async fn drain(client: &Client, queue: &str) -> Outcome<Vec<String>> {
    let mut bodies = Vec::new();
    while let Some(delivery) = client.get(queue).await? {
        bodies.push(text(&delivery));
        delivery.ack();
    }
    Ok(bodies)
}

pub async fn assert_quiet(consumer: &mut Consumer) {
    let item = consumer.next_timeout(QUIET).await.expect("the consumer goes on");
    fails(item, ErrorKind::Timeout, "nothing arrived");
}

pub async fn until_it_holds(rt: Runtime, client: &Client, queue: &str, messages: u32) {
    rt.until(async || client.inspect_queue(queue).await.is_ok_and(|it| it.messages == messages))
        .await;
}

/// The error of `result`, which must be of `kind` and say `words`.
#[track_caller]
pub fn fails<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, words: &str) -> Error {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    error
}

/// The next state that `is_wanted` accepts.
pub async fn await_state(
    changes: &mut StateChanges,
    is_wanted: impl Fn(&Subject, &State) -> bool,
) -> State {
    loop {
        let change = changes.next().await.expect("the client goes on");
        if is_wanted(&change.subject, &change.state) {
            return change.state;
        }
    }
}

/// All 14 properties, with a header of every type, in the order into which RabbitMQ sorts them.
pub fn every_property() -> Properties<'static> {
    let headers = Table::new()
        .with("a-void", Value::Void)
        .with("b-bool", true)
        .with("c-i8", -2i8)
        .with("d-u8", 254u8)
        .with("e-i16", -300i16)
        .with("f-u16", 65_000u16)
        .with("g-i32", -70_000)
        .with("h-u32", 4_000_000_000u32)
        .with("i-i64", -5_000_000_000i64)
        .with("j-f32", 1.5f32)
        .with("k-f64", -2.25)
        .with("l-decimal", Value::Decimal { scale: 2, value: 12_345 })
        .with("m-timestamp", Value::Timestamp(1_700_000_000))
        .with("n-text", "grüße")
        .with("o-not-utf8", Value::Text(b"\xff\xfe".into()))
        .with("p-bytes", &b"\x00\x01"[..])
        .with("q-array", Array::from_iter([Value::I32(1), "two".into()]))
        .with("r-table", Table::new().with("inner", Table::new().with("deep", false)));
    Properties {
        content_type: Some("application/json".into()),
        content_encoding: Some("identity".into()),
        headers: Some(headers),
        delivery_mode: Some(2),
        priority: Some(5),
        correlation_id: Some("call-1".into()),
        reply_to: Some("answers".into()),
        expiration: Some("600000".into()),
        message_id: Some("message-1".into()),
        timestamp: Some(1_700_000_001),
        kind: Some("order.placed".into()),
        user_id: Some("guest".into()),
        app_id: Some("shop".into()),
        cluster_id: Some("west".into()),
    }
}

pub fn keyed<'a>(key: &'a str) -> Message<'a> {
    Message::new(key).routing_key(key)
}
