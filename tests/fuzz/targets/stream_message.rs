//! AMQP 1.0 messages: every section reads or fails cleanly, and a copy says the same.

#![no_main]

use tickmq_core::stream::message::{Layout, MessageView};
use tickmq_fuzz::show;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Ok(view) = MessageView::parse(input) else { return };
    let content = describe(view);

    let joined = Layout::scan(input).unwrap().join_data(input);
    assert!(!Layout::scan(&joined).unwrap().is_split());
    assert_eq!(describe(MessageView::parse(&joined).unwrap()), content);

    let Ok(message) = view.to_message() else { return };
    if message.validate().is_ok() {
        let encoded = message.to_bytes();
        assert_eq!(encoded.len(), message.encoded_len());
        assert_eq!(describe(MessageView::parse(&encoded).unwrap()), content);
    }
    // Setters edit the encoded sections in place.
    let changed = message.subject("new").property("key", 7);
    if changed.validate().is_ok() {
        let encoded = changed.to_bytes();
        let view = MessageView::parse(&encoded).unwrap();
        assert_eq!(view.properties().unwrap().subject, Some("new"));
        assert_eq!(view.property("key").unwrap(), Some(7.into()));
    }
});

/// All that the message says, as text, in which a NaN equals itself.
fn describe(view: MessageView<'_>) -> String {
    let lists = view.sequences().filter(|list| !list.as_ref().is_ok_and(|list| list.is_empty()));
    show((
        (view.header(), view.properties(), view.application_properties(), view.property("key")),
        (view.annotations(), view.annotation("x-key"), view.delivery_annotations(), view.footer()),
        (view.value(), Vec::from_iter(lists), Vec::from_iter(view.data_sections()).concat()),
    ))
}
