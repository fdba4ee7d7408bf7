//! A client with a stream of its own, and messages whose bodies are numbers.

use std::fmt::Debug;
use std::time::Duration;

use tickmq_core::bytes::Bytes;
use tickmq_core::stream::wire::{ClientFrame, Publish, PublishEntry, Request, ServerFrame};
use tickmq_core::stream::{
    Client, Config, Consumer, ConsumerBuilder, Delivery, Offset, Producer, ProducerBuilder,
    RawConnection,
};
use tickmq_core::{Error, ErrorKind, Result, State, StateChange, StateChanges};
use tickmq_suite::{Outcome, Runtime, unique};

use crate::brokers::Broker;

/// Long enough for anything that is going to happen, on a loaded machine.
pub const PATIENCE: Duration = Duration::from_mins(1);
/// How long a test watches for what must not happen.
pub const MOMENT: Duration = Duration::from_millis(150);

#[derive(Clone)]
pub struct Fixture {
    pub client: Client,
    pub stream: String,
}

impl Fixture {
    pub async fn new(rt: Runtime, broker: &Broker) -> Outcome<Self> {
        Self::with(rt, broker.config()).await
    }

    pub async fn with(rt: Runtime, config: Config) -> Outcome<Self> {
        let (client, stream) = (rt.connect(config).await?, unique("stream"));
        client.create_stream(&stream).await?;
        Ok(Self { client, stream })
    }

    /// The same stream through another client.
    pub async fn through(&self, rt: Runtime, config: Config) -> Outcome<Self> {
        Ok(Self { client: rt.connect(config).await?, stream: self.stream.clone() })
    }

    pub fn producer(&self) -> ProducerBuilder {
        self.client.producer(&self.stream)
    }

    /// A consumer from the first message.
    pub fn consumer(&self) -> ConsumerBuilder {
        self.client.consumer(&self.stream).start(Offset::First)
    }

    pub async fn publish(&self, numbers: impl IntoIterator<Item = u64>) -> Outcome {
        let producer = self.producer().await?;
        send(&producer, numbers).await?;
        Ok(producer.close().await?)
    }

    /// Waits for each confirm, which makes each message a chunk.
    pub async fn publish_apart(&self, numbers: impl IntoIterator<Item = u64>) -> Outcome {
        let producer = self.producer().await?;
        for number in numbers {
            producer.send(number.to_string()).await?.await?;
        }
        Ok(producer.close().await?)
    }

    /// Everything in the stream. It appends a marker to know where that ends.
    pub async fn stored(&self) -> Outcome<Vec<u64>> {
        self.publish([u64::MAX]).await?;
        let (mut consumer, mut numbers) = (self.consumer().await?, Vec::new());
        loop {
            match number(&next(&mut consumer).await?) {
                u64::MAX => return Ok(numbers),
                number => numbers.push(number),
            }
        }
    }

    pub async fn stored_offset(&self, name: &str) -> Option<u64> {
        self.client.query_offset(&self.stream, name).await.expect("an answer")
    }

    /// A low-level connection with the publisher 0 declared for the stream.
    pub async fn raw_publisher(&self, rt: Runtime, config: Config) -> Outcome<RawConnection> {
        let connection = rt.connect(config.raw()).await?;
        let (reference, stream) = (String::new(), self.stream.clone());
        let declare = Request::DeclarePublisher { publisher: 0, reference, stream };
        connection.request(declare).await?.code.check()?;
        Ok(connection)
    }
}

/// Publishes one entry exactly as given, and gives the broker's answer.
pub async fn publish_entry(
    connection: &mut RawConnection,
    publisher: u8,
    entry: Bytes,
) -> Outcome<ServerFrame> {
    let entries = vec![PublishEntry { id: 1, filter_value: None, entry }];
    connection.send(ClientFrame::Publish(Publish { version: 1, publisher, entries })).await?;
    Ok(connection.next_timeout(PATIENCE).await.expect("an open connection")?)
}

/// Sends without waiting for confirms.
pub async fn send(producer: &Producer, numbers: impl IntoIterator<Item = u64>) -> Outcome {
    for number in numbers {
        producer.send(number.to_string()).await?;
    }
    Ok(())
}

pub fn number(delivery: &Delivery) -> u64 {
    let body = String::from_utf8_lossy(delivery.body());
    body.trim_end().parse().unwrap_or_else(|_| panic!("{body:?} is not a number"))
}

/// A body of `bytes` that [`number`] reads.
pub fn padded(number: u64, bytes: usize) -> Vec<u8> {
    let mut body = b" ".repeat(bytes);
    let digits = number.to_string();
    body[..digits.len()].copy_from_slice(digits.as_bytes());
    body
}

pub async fn next(consumer: &mut Consumer) -> Result<Delivery> {
    consumer.next_timeout(PATIENCE).await.expect("the consumer ended without an error")
}

/// Takes exactly these messages, in this order, and marks them done.
pub async fn expect(consumer: &mut Consumer, numbers: impl IntoIterator<Item = u64>) -> Outcome {
    for expected in numbers {
        let delivery = next(consumer).await?;
        assert_eq!(number(&delivery), expected, "at offset {}", delivery.offset());
        delivery.done();
    }
    Ok(())
}

pub async fn expect_silence(consumer: &mut Consumer) {
    fails(ErrorKind::Timeout, consumer.next_timeout(MOMENT).await.expect("an open consumer"));
}

/// The error in `result`, which must be of this kind.
#[track_caller]
pub fn fails<T: Debug>(kind: ErrorKind, result: Result<T>) -> Error {
    let error = result.expect_err("it should fail");
    assert_eq!(error.kind(), kind, "{error}");
    error
}

#[track_caller]
pub fn assert_mentions(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}

/// Skips to the next change to a state that is `wanted`.
pub async fn change_to(changes: &mut StateChanges, wanted: fn(&State) -> bool) -> StateChange {
    loop {
        let change = changes.next().await.expect("the client ended");
        if wanted(&change.state) {
            return change;
        }
    }
}
