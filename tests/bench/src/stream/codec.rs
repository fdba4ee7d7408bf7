//! The message codec in memory, beside the official client's.

use std::hint::black_box;

use rabbitmq_stream_protocol::codec::{Decoder, Encoder};
use tickmq_core::buffer::WriteQueue;
use tickmq_core::bytes::Buf;
use tickmq_core::stream::message::MessageView;

use super::{Feature, PEER, ours, peer};
use crate::harness::{Cell, Check, Result, Sample, Size, TICKMQ, Trial};

/// Messages are written and read in runs of this many, which stay in the cache.
const RUN: u64 = 1000;

pub(super) fn cells() -> Vec<Cell> {
    let kinds = [("100 B", Feature::None), ("100 B with properties", Feature::Properties)];
    let pairs = kinds.map(|(name, feature)| {
        let cell = |verb| Cell::matrix(format!("{verb} {name}"), 2_000_000, Size::Bytes(100));
        [
            cell("encode")
                .plain(TICKMQ, move |trial| encode(trial, feature))
                .plain_peer(PEER, move |trial| peer_encode(trial, feature)),
            cell("decode")
                .plain(TICKMQ, move |trial| {
                    decode(trial, feature, |bytes, check| {
                        let view = MessageView::parse(bytes)?;
                        if feature == Feature::Properties {
                            ours::read_properties(view)?;
                        }
                        check.body(view.body())
                    })
                })
                .plain_peer(PEER, move |trial| {
                    decode(trial, feature, |bytes, check| {
                        let (_, message) = Decoder::decode(bytes).map_err(peer::debug)?;
                        check.body(peer::read(&message, feature)?)
                    })
                }),
        ]
    });
    pairs.into_iter().flatten().collect()
}

fn encode(trial: &Trial, feature: Feature) -> Result<Sample> {
    let (mut bodies, mut out, meter) = (trial.bodies(), WriteQueue::default(), trial.meter());
    for number in 0..trial.messages {
        let message = ours::message(bodies.next_body(), number, feature);
        message.validate()?;
        let size = message.encoded_len() as u32;
        message.write_to(&size.to_be_bytes(), black_box(&mut out));
        if number % RUN == 0 {
            out.advance(out.len());
        }
    }
    Ok(meter.stop())
}

fn peer_encode(trial: &Trial, feature: Feature) -> Result<Sample> {
    let (mut bodies, mut out, meter) = (trial.bodies(), Vec::new(), trial.meter());
    for number in 0..trial.messages {
        let message = peer::message(bodies.next_body(), number, feature);
        out.extend_from_slice(&message.encoded_size().to_be_bytes());
        message.encode(black_box(&mut out)).map_err(peer::debug)?;
        if number % RUN == 0 {
            out.clear();
        }
    }
    Ok(meter.stop())
}

fn decode(
    trial: &Trial,
    feature: Feature,
    read: impl Fn(&[u8], &mut Check) -> Result,
) -> Result<Sample> {
    let mut bodies = trial.bodies();
    let run: Vec<_> = (0..RUN)
        .map(|number| ours::message(bodies.next_body(), number, feature).to_bytes())
        .collect();
    let meter = trial.meter();
    for _ in 0..trial.messages / RUN {
        let mut check = Check::in_order(trial.size, RUN);
        run.iter().try_for_each(|bytes| read(black_box(bytes), &mut check))?;
    }
    Ok(meter.stop())
}
