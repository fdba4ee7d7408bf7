//! AMQP 0-9-1 field tables: one that is built again, value by value, says the same.

#![no_main]

use tickmq_core::amqp::wire::{Properties, Table, Value};
use tickmq_fuzz::show;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Ok(table) = Table::decode(input) else { return };
    for (name, value) in table.iter() {
        let alone = Table::new().with(name.as_bytes(), rebuild(&value));
        let properties = Properties { headers: Some(alone.clone()), ..Properties::default() };
        match properties.encode(1, 0, &mut Vec::new()) {
            Ok(()) => assert_eq!(show(alone.get(name.as_bytes())), show(Some(value))),
            Err(error) => assert!(error.to_string().contains("NaN"), "{error}"),
        }
    }
    let Some((first, _)) = table.iter().next() else { return };
    let mut changed = table.clone();
    changed.insert(first.as_bytes(), 7);
    let others = table.iter().filter(|(name, _)| *name != first);
    let expected = Vec::from_iter(others.chain([(first.clone(), 7.into())]));
    assert_eq!(show(Vec::from_iter(changed.iter())), show(expected));
});

/// A table is passed on as it is, since building one drops repeated names.
fn rebuild<'a>(value: &Value<'a>) -> Value<'a> {
    match value {
        Value::Array(array) => Value::Array(array.iter().map(|item| rebuild(&item)).collect()),
        other => other.clone(),
    }
}
