//! Exchanges, and which queues a message reaches through them.

use std::collections::{BTreeMap, BTreeSet};

use tickmq_core::amqp::{Destination, Table, Value};

use super::Cluster;

pub(super) const KINDS: [&str; 4] = ["direct", "fanout", "topic", "headers"];

#[derive(Debug, Default)]
pub(super) struct Exchange {
    pub(super) kind: String,
    pub(super) durable: bool,
    pub(super) auto_delete: bool,
    pub(super) internal: bool,
    pub(super) arguments: Table<'static>,
    pub(super) bindings: BTreeSet<Route>,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Route {
    pub(super) to: Destination,
    pub(super) key: Vec<u8>,
    pub(super) arguments: Table<'static>,
}

impl Exchange {
    pub(super) fn built_in() -> BTreeMap<String, Self> {
        let named = KINDS.map(|kind| (format!("amq.{kind}"), kind));
        let others = [(String::new(), "direct"), ("amq.match".to_owned(), "headers")];
        let exchange =
            |kind: &str| Self { kind: kind.to_owned(), durable: true, ..Self::default() };
        named.into_iter().chain(others).map(|(name, kind)| (name, exchange(kind))).collect()
    }

    fn matches(&self, route: &Route, key: &[u8], headers: &Table<'_>) -> bool {
        match self.kind.as_str() {
            "direct" => route.key == key,
            "topic" => topic_matches(&words(&route.key), &words(key)),
            "headers" => headers_match(&route.arguments, headers),
            _ => true,
        }
    }
}

impl Cluster {
    /// The queues that a message goes to, each once.
    pub(super) fn route(
        &self,
        exchange: &str,
        key: &[u8],
        headers: &Table<'_>,
    ) -> BTreeSet<String> {
        let mut keys = vec![key.to_vec()];
        for copies in ["CC", "BCC"].into_iter().filter_map(|name| headers.get(name)) {
            let Value::Array(copies) = copies else { continue };
            keys.extend(copies.iter().filter_map(|key| Some(key.as_str()?.into())));
        }
        if exchange.is_empty() {
            let names = keys.into_iter().filter_map(|key| String::from_utf8(key).ok());
            return names.filter(|name| self.queues.contains_key(name)).collect();
        }
        let (mut queues, mut visited, mut ahead) =
            (BTreeSet::new(), BTreeSet::new(), vec![exchange.to_owned()]);
        while let Some(name) = ahead.pop() {
            let Some(exchange) = self.exchanges.get(&name).filter(|_| visited.insert(name)) else {
                continue;
            };
            let is_match =
                |route: &&Route| keys.iter().any(|key| exchange.matches(route, key, headers));
            let mut routes = exchange.bindings.iter().filter(is_match).peekable();
            if routes.peek().is_none() {
                let alternate = exchange.arguments.get("alternate-exchange");
                ahead.extend(alternate.as_ref().and_then(Value::as_str).map(str::to_owned));
            }
            routes.for_each(|route| match route.to.clone() {
                Destination::Queue(name) => _ = queues.insert(name),
                Destination::Exchange(name) => ahead.push(name),
            });
        }
        queues
    }

    pub(super) fn delete_exchange(&mut self, name: &str) {
        if self.exchanges.remove(name).is_some() {
            self.remove_routes(|_, route| route.to == Destination::Exchange(name.to_owned()));
        }
    }

    /// Removes bindings, and the auto-delete exchanges that lose their last.
    pub(super) fn remove_routes(&mut self, is_gone: impl Fn(&str, &Route) -> bool) {
        let mut unused = Vec::new();
        for (name, exchange) in self.exchanges.iter_mut().filter(|(_, it)| !it.bindings.is_empty())
        {
            exchange.bindings.retain(|route| !is_gone(name, route));
            if exchange.auto_delete && exchange.bindings.is_empty() {
                unused.push(name.clone());
            }
        }
        unused.iter().for_each(|name| self.delete_exchange(name));
    }
}

fn words(key: &[u8]) -> Vec<&[u8]> {
    if key.is_empty() { Vec::new() } else { key.split(|&byte| byte == b'.').collect() }
}

fn topic_matches(pattern: &[&[u8]], key: &[&[u8]]) -> bool {
    match (pattern, key) {
        ([b"#", rest @ ..], _) => (0..=key.len()).any(|skip| topic_matches(rest, &key[skip..])),
        ([wanted, rest @ ..], [word, others @ ..]) => {
            (wanted == b"*" || wanted == word) && topic_matches(rest, others)
        }
        _ => pattern.is_empty() && key.is_empty(),
    }
}

fn headers_match(wanted: &Table<'_>, headers: &Table<'_>) -> bool {
    let mode = wanted.get("x-match");
    let mode = mode.as_ref().and_then(Value::as_str).unwrap_or("all");
    let counts =
        |name: &[u8]| name != b"x-match" && (mode.ends_with("with-x") || !name.starts_with(b"x-"));
    let mut hits =
        wanted.iter().filter(|(name, _)| counts(name.as_bytes())).map(|(name, value)| {
            headers.get(&name).is_some_and(|found| value == Value::Void || is_same(&found, &value))
        });
    if mode.starts_with("any") { hits.any(|hit| hit) } else { hits.all(|hit| hit) }
}

/// Compares as the broker does, to which the width of an integer makes no difference.
pub(super) fn is_same(left: &Value<'_>, right: &Value<'_>) -> bool {
    left == right || left.as_i64().is_some() && left.as_i64() == right.as_i64()
}
