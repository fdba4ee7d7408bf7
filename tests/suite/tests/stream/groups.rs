//! Single active consumers.

use std::future::ready;

use tickmq_core::stream::{ConsumerBuilder, Offset, Resume};
use tickmq_suite::{Outcome, Runtime, scenarios};

use crate::brokers::Broker;
use crate::fixture::{Fixture, MOMENT, expect, expect_silence, next};

scenarios!([model, rabbitmq]:
    a_clean_hand_over_with_messages_buffered_has_no_gap_and_no_duplicate,
    a_successor_repeats_only_what_was_not_stored_when_the_active_member_is_cut_off,
    the_application_may_answer_an_activation_with_any_offset_type,
);

fn member(it: &Fixture) -> ConsumerBuilder {
    it.consumer().name("group").single_active()
}

async fn a_clean_hand_over_with_messages_buffered_has_no_gap_and_no_duplicate(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    it.publish(0..3000).await?;
    let mut active = member(&it).await?;
    expect(&mut active, [0]).await?;
    for first in [1, 1001] {
        let mut standby = member(&it.through(rt, broker.config()).await?).await?;
        expect(&mut active, first..first + 1000).await?;
        expect_silence(&mut standby).await;
        assert_eq!((active.is_active(), standby.is_active()), (true, false));
        std::mem::replace(&mut active, standby).close().await?;
    }
    expect(&mut active, 2001..3000).await
}

async fn a_successor_repeats_only_what_was_not_stored_when_the_active_member_is_cut_off(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    it.publish(0..10).await?;
    it.client.store_offset(&it.stream, "group", 2).await?;
    let (proxy, config) = broker.behind_proxy();
    let mut doomed = member(&it.through(rt, config).await?).manual_tracking().await?;
    expect(&mut doomed, 3..6).await?;
    let mut standby = member(&it).await?;

    proxy.refuse();
    proxy.cut();
    expect(&mut standby, 3..10).await?;
    rt.until(async || !doomed.is_active()).await;
    Ok(())
}

async fn the_application_may_answer_an_activation_with_any_offset_type(
    rt: Runtime,
    broker: Broker,
) -> Outcome {
    let it = Fixture::new(rt, &broker).await?;
    it.publish_apart(0..5).await?;
    let written = next(&mut it.consumer().await?).await?.timestamp().0;
    let answers = [
        (Resume::Stored, 4),
        (Resume::Subscription, 1),
        (Resume::At(Offset::First), 0),
        (Resume::At(Offset::Last), 4),
        (Resume::At(Offset::At(2)), 2),
        (Resume::At(Offset::Timestamp(written)), 0),
        (Resume::At(Offset::Next), 5),
    ];
    for (resume, first) in answers {
        let name = format!("{resume:?}");
        it.client.store_offset(&it.stream, &name, 3).await?;
        let builder = it.consumer().name(name).start(Offset::At(1)).on_update(move |update| {
            assert_eq!((update.is_active, update.stored_offset), (true, Some(3)));
            ready(resume)
        });
        let mut consumer = builder.await?;
        if first == 5 {
            // The handler runs inside `next`, and nothing tells when the broker has its answer.
            while consumer.next_timeout(MOMENT).await.is_some_and(|next| next.is_err()) {
                it.publish([5]).await?;
            }
            it.publish([5]).await?;
        }
        expect(&mut consumer, [first]).await?;
    }
    Ok(())
}
