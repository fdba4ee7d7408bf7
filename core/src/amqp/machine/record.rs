//! The exchanges, queues and bindings that the client has declared and not deleted.

use std::collections::{BTreeMap, BTreeSet};

use super::Answer;
use crate::amqp::{Binding, Destination, Exchange, Queue, Request, Table, Text};

/// A queue that the broker named is filed under its first name, which the application knows.
#[derive(Debug, Default)]
pub(super) struct Record {
    exchanges: BTreeMap<String, Exchange>,
    queues: BTreeMap<String, Queue>,
    /// In the order of their destinations, each with its arguments sorted.
    bindings: BTreeSet<Binding>,
    /// The same bindings, under each exchange that is the source of some.
    by_source: BTreeMap<String, BTreeSet<Binding>>,
    /// From first names to current ones, and back.
    renamed: BTreeMap<String, String>,
    first_names: BTreeMap<String, String>,
}

impl Record {
    pub(super) fn is_empty(&self) -> bool {
        self.exchanges.is_empty() && self.queues.is_empty() && self.bindings.is_empty()
    }

    pub(super) fn renamed(&self) -> &BTreeMap<String, String> {
        &self.renamed
    }

    pub(super) fn first_name<'a>(&'a self, queue: &'a str) -> &'a str {
        self.first_names.get(queue).map_or(queue, String::as_str)
    }

    pub(super) fn current_name<'a>(&'a self, queue: &'a str) -> &'a str {
        self.renamed.get(queue).map_or(queue, String::as_str)
    }

    pub(super) fn rename(&mut self, first: &str, current: String) {
        self.forget_new_name(first);
        self.first_names.insert(current.clone(), first.to_owned());
        self.renamed.insert(first.to_owned(), current);
    }

    pub(super) fn queue(&self, name: &str) -> Option<&Queue> {
        self.queues.get(name)
    }

    pub(super) fn exchange(&self, name: &str) -> Option<&Exchange> {
        self.exchanges.get(name)
    }

    pub(super) fn has_binding(&self, binding: &Binding) -> bool {
        self.bindings.contains(binding)
    }

    pub(super) fn is_exclusive(&self, queue: &str) -> bool {
        self.queue(queue).is_some_and(|queue| queue.exclusive)
    }

    pub(super) fn exchanges(&self) -> impl Iterator<Item = &String> {
        self.exchanges.iter().filter(|(_, exchange)| exchange.recover).map(|(name, _)| name)
    }

    pub(super) fn queues(&self) -> impl Iterator<Item = (&String, &Queue)> {
        self.queues.iter().filter(|(_, queue)| queue.recover)
    }

    pub(super) fn bindings(&self) -> impl Iterator<Item = &Binding> {
        let keeps = |exchange: &str| self.exchange(exchange).is_none_or(|spec| spec.recover);
        self.bindings.iter().filter(move |binding| {
            keeps(&binding.source)
                && match &binding.destination {
                    Destination::Exchange(name) => keeps(name),
                    Destination::Queue(name) => self.queue(name).is_none_or(|spec| spec.recover),
                }
        })
    }

    /// Takes note of a request that succeeded.
    pub(super) fn note(&mut self, request: Request, answer: &Answer) {
        match (request, answer) {
            (Request::DeclareExchange(spec), _) => {
                _ = self.exchanges.insert(spec.name.clone(), spec)
            }
            (Request::DeclareQueue(spec), Answer::Queue(info)) => {
                self.queues.insert(info.name.clone(), spec);
            }
            (Request::Bind(binding), _) => {
                let binding = with_sorted_arguments(binding);
                self.by_source.entry(binding.source.clone()).or_default().insert(binding.clone());
                self.bindings.insert(binding);
            }
            (Request::Unbind(binding), _) => {
                self.forget_bindings(vec![with_sorted_arguments(binding)])
            }
            (Request::DeleteExchange { name, .. }, _) => self.forget_exchange(&name),
            (Request::DeleteQueue { name, .. }, _) => self.forget_queue(&name),
            _ => {}
        }
    }

    /// Drops what the broker has refused to restore. It may exist with other settings, so its
    /// bindings stay.
    pub(super) fn give_up(&mut self, name: &str, refused: &Request) {
        match refused {
            Request::Bind(binding) => _ = self.remove_binding(binding),
            Request::DeclareExchange(_) => _ = self.exchanges.remove(name),
            _ => _ = self.queues.remove(name),
        }
    }

    pub(super) fn forget_queue(&mut self, name: &str) {
        self.queues.remove(name);
        self.forget_new_name(name);
        self.forget_bindings(self.bindings_to(Destination::Queue(name.to_owned())));
    }

    pub(super) fn forget_exchange(&mut self, name: &str) {
        self.exchanges.remove(name);
        let mut bound = self.bindings_to(Destination::Exchange(name.to_owned()));
        bound.extend(self.by_source.get(name).into_iter().flatten().cloned());
        self.forget_bindings(bound);
    }

    fn forget_new_name(&mut self, first: &str) {
        if let Some(current) = self.renamed.remove(first) {
            self.first_names.remove(&current);
        }
    }

    fn bindings_to(&self, destination: Destination) -> Vec<Binding> {
        let first = Binding::new(destination, "");
        let from_first = self.bindings.range(&first..);
        from_first.take_while(|it| it.destination == first.destination).cloned().collect()
    }

    /// An auto-delete exchange goes with its last binding, and may take others along.
    fn forget_bindings(&mut self, gone: Vec<Binding>) {
        for binding in gone {
            if self.remove_binding(&binding)
                && self.exchange(&binding.source).is_some_and(|exchange| exchange.auto_delete)
            {
                self.forget_exchange(&binding.source);
            }
        }
    }

    /// Says whether it was the last binding of its source.
    fn remove_binding(&mut self, binding: &Binding) -> bool {
        self.bindings.remove(binding);
        let Some(siblings) = self.by_source.get_mut(&binding.source) else { return false };
        siblings.remove(binding);
        siblings.is_empty() && self.by_source.remove(&binding.source).is_some()
    }
}

/// To the broker the order of arguments makes no difference, and of duplicates the first counts.
fn with_sorted_arguments(binding: Binding) -> Binding {
    let mut entries = Vec::from_iter(binding.arguments.iter());
    entries.sort_by(|(one, _), (other, _)| one.as_bytes().cmp(other.as_bytes()));
    entries.dedup_by(|(one, _), (other, _)| one == other);
    let sorted =
        |table: Table<'static>, (name, value): (Text<'_>, _)| table.with(name.as_bytes(), value);
    Binding { arguments: entries.into_iter().fold(Table::new(), sorted), ..binding }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::amqp::ExchangeKind;

    fn bind(record: &mut Record, source: &str, destination: Destination) {
        let exchange =
            Exchange { auto_delete: true, ..Exchange::new(source, ExchangeKind::Direct) };
        record.note(Request::DeclareExchange(exchange), &Answer::Done);
        record.note(Request::Bind(Binding::new(destination, source)), &Answer::Done);
    }

    #[test]
    fn auto_delete_exchanges_go_with_their_last_binding_and_leave_nothing() {
        let mut record = Record::default();
        bind(&mut record, "outer", Destination::Exchange("inner".to_owned()));
        bind(&mut record, "inner", Destination::Exchange("leaf".to_owned()));
        bind(&mut record, "inner", Destination::Queue("q".to_owned()));
        bind(&mut record, "leaf", Destination::Queue("q".to_owned()));
        record.forget_exchange("leaf");
        assert_eq!(Vec::from_iter(record.exchanges()), ["inner", "outer"]);
        assert_eq!(record.bindings().count(), 2);
        record.forget_queue("q");
        assert!(record.is_empty() && record.by_source.is_empty(), "{record:?}");
    }

    #[test]
    fn an_unbind_matches_arguments_in_any_order() {
        let mut record = Record::default();
        let binding = |names: [&str; 2]| Binding {
            arguments: Table::new().with(names[0], true).with(names[1], true),
            ..Binding::new(Destination::Queue("q".to_owned()), "headers")
        };
        record.note(Request::Bind(binding(["b", "a"])), &Answer::Done);
        record.note(Request::Bind(binding(["a", "c"])), &Answer::Done);
        record.note(Request::Unbind(binding(["a", "b"])), &Answer::Done);
        assert_eq!(Vec::from_iter(record.bindings()), [&binding(["a", "c"])]);
    }

    #[test]
    fn only_a_queues_current_name_leads_to_its_first() {
        let mut record = Record::default();
        record.rename("first", "second".to_owned());
        record.rename("first", "third".to_owned());
        assert_eq!(["second", "third"].map(|it| record.first_name(it)), ["second", "first"]);
        record.forget_queue("first");
        assert_eq!(record.first_name("third"), "third");
    }
}
