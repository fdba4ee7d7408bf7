//! The exchanges, queues and bindings that the client has declared and not deleted.

use std::collections::{BTreeMap, BTreeSet};

use super::Answer;
use crate::amqp::{Binding, Destination, Exchange, Queue, Request, Table};

/// A queue that the broker named is filed under its first name, which the application knows.
#[derive(Debug, Default)]
pub(super) struct Record {
    exchanges: BTreeMap<String, Exchange>,
    queues: BTreeMap<String, Queue>,
    bindings: BTreeSet<Binding>,
    /// From first names to current ones.
    renamed: BTreeMap<String, String>,
}

impl Record {
    pub(super) fn is_empty(&self) -> bool {
        self.exchanges.is_empty() && self.queues.is_empty() && self.bindings.is_empty()
    }

    pub(super) fn renamed(&self) -> &BTreeMap<String, String> {
        &self.renamed
    }

    pub(super) fn first_name<'a>(&'a self, queue: &'a str) -> &'a str {
        self.renamed.iter().find(|(_, current)| *current == queue).map_or(queue, |(first, _)| first)
    }

    pub(super) fn current_name<'a>(&'a self, queue: &'a str) -> &'a str {
        self.renamed.get(queue).map_or(queue, String::as_str)
    }

    pub(super) fn rename(&mut self, first: &str, current: String) {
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
            (Request::Bind(binding), _) => _ = self.bindings.insert(binding),
            (Request::Unbind(binding), _) => self.forget_binding(&binding),
            (Request::DeleteExchange { name, .. }, _) => self.forget_exchange(&name),
            (Request::DeleteQueue { name, .. }, _) => self.forget_queue(&name),
            _ => {}
        }
    }

    /// Drops what the broker has refused to restore. It may exist with other settings, so its
    /// bindings stay.
    pub(super) fn give_up(&mut self, name: &str, refused: &Request) {
        match refused {
            Request::Bind(binding) => _ = self.bindings.remove(binding),
            Request::DeclareExchange(_) => _ = self.exchanges.remove(name),
            _ => _ = self.queues.remove(name),
        }
    }

    pub(super) fn forget_queue(&mut self, name: &str) {
        self.queues.remove(name);
        self.renamed.remove(name);
        let first = Binding::new(Destination::Queue(name.to_owned()), "");
        let bound =
            self.bindings.range(&first..).take_while(|it| it.destination == first.destination);
        self.forget_bindings(bound.cloned().collect());
    }

    pub(super) fn forget_exchange(&mut self, name: &str) {
        self.exchanges.remove(name);
        let itself = Destination::Exchange(name.to_owned());
        let bound = self.bindings.iter().filter(|it| it.source == name || it.destination == itself);
        self.forget_bindings(bound.cloned().collect());
    }

    fn forget_binding(&mut self, gone: &Binding) {
        // To the broker the order of arguments makes no difference.
        let holds = |all: &Binding, some: &Binding| {
            some.arguments.iter().all(|(name, value)| all.arguments.get(name) == Some(value))
        };
        let bare = |binding: &Binding| Binding { arguments: Table::new(), ..binding.clone() };
        let alike = self.bindings.range(bare(gone)..).take_while(|it| bare(it) == bare(gone));
        self.forget_bindings(
            alike.filter(|it| holds(it, gone) && holds(gone, it)).cloned().collect(),
        );
    }

    /// An auto-delete exchange goes with its last binding, and may take others along.
    fn forget_bindings(&mut self, gone: Vec<Binding>) {
        gone.iter().for_each(|binding| _ = self.bindings.remove(binding));
        for Binding { source, .. } in gone {
            if self.exchange(&source).is_some_and(|exchange| exchange.auto_delete)
                && !self.bindings.iter().any(|binding| binding.source == source)
            {
                self.forget_exchange(&source);
            }
        }
    }
}
