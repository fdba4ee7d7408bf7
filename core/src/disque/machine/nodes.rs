//! The table of nodes: their addresses, health, latency and job counts.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};
use std::time::Duration;

use super::Route;
use crate::disque::wire::{NodeId, NodePrefix};
use crate::disque::{Greeting, NodeStatus};
use crate::machine::ConnId;
use crate::{Endpoint, Error};

const HEALTHY: u32 = 1;
/// The priority of a node that has failed or is leaving.
pub(super) const RETIRED: u32 = 100;

/// Names one entry of the table, and is never used twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct NodeKey(u64);

#[derive(Debug)]
pub(super) struct Node {
    pub(super) endpoint: Endpoint,
    pub(super) id: Option<NodeId>,
    pub(super) is_configured: bool,
    pub(super) control: Control,
    /// The control connections that have failed in a row.
    pub(super) failures: u32,
    /// Why the last of them failed, until one is ready.
    pub(super) failure: Option<Error>,
    /// The connection for adding jobs.
    pub(super) adds: Option<ConnId>,
    /// Connections that are free for a GETJOB.
    pub(super) idle: Vec<ConnId>,
    /// The other connections that have failed in a row. None is opened while the node rests.
    pub(super) lane_failures: u32,
    pub(super) is_resting: bool,
    /// By its own word.
    pub(super) is_leaving: bool,
    /// By the word of the node in use.
    pub(super) reported_priority: u32,
    latency: Option<Duration>,
    jobs_total: u64,
    jobs_since_switch: u64,
}

/// The state of a node's control connection, which stands for the node's health.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Control {
    Down,
    Opening(ConnId),
    Ready(ConnId),
    /// Another address leads to the same node, and is connected.
    Alias,
    /// It refused the password or failed verification, which trying again would not change.
    Refused,
}

impl Node {
    #[inline]
    pub(super) fn ready_control(&self) -> Option<ConnId> {
        match self.control {
            Control::Ready(conn) => Some(conn),
            _ => None,
        }
    }

    pub(super) fn is_ready(&self) -> bool {
        self.ready_control().is_some()
    }

    #[inline]
    pub(super) fn prefix(&self) -> Option<NodePrefix> {
        self.id.as_ref().map(NodeId::prefix)
    }

    /// Takes in what the node says of itself.
    pub(super) fn note_greeting(&mut self, Greeting { hello, latency }: &Greeting) {
        self.id = hello.id;
        self.is_leaving =
            hello.nodes.iter().any(|node| Some(node.id) == hello.id && node.priority >= RETIRED);
        self.latency = Some(self.latency.map_or(*latency, |known| (known * 3 + *latency) / 4));
    }
}

#[derive(Debug, Default)]
pub(super) struct Nodes {
    table: BTreeMap<NodeKey, Node>,
    last_key: u64,
    /// Always a node that is ready.
    current: Option<NodeKey>,
}

impl Nodes {
    /// Adds a configured node, or with its id a discovered one.
    pub(super) fn add(&mut self, endpoint: Endpoint, id: Option<NodeId>) -> NodeKey {
        self.last_key += 1;
        let node = Node {
            endpoint,
            id,
            is_configured: id.is_none(),
            control: Control::Down,
            failures: 0,
            failure: None,
            adds: None,
            idle: Vec::new(),
            lane_failures: 0,
            is_resting: false,
            is_leaving: false,
            reported_priority: HEALTHY,
            latency: None,
            jobs_total: 0,
            jobs_since_switch: 0,
        };
        self.table.insert(NodeKey(self.last_key), node);
        NodeKey(self.last_key)
    }

    pub(super) fn remove(&mut self, key: NodeKey) {
        self.table.remove(&key);
    }

    pub(super) fn len(&self) -> usize {
        self.table.len()
    }

    #[inline]
    pub(super) fn find(&self, is_wanted: impl Fn(&Node) -> bool) -> Option<NodeKey> {
        self.table.iter().find(|(_, node)| is_wanted(node)).map(|(&key, _)| key)
    }

    #[inline]
    pub(super) fn at(&self, endpoint: &Endpoint) -> Option<NodeKey> {
        self.find(|node| node.endpoint == *endpoint)
    }

    pub(super) fn filter(&self, is_wanted: impl Fn(&Node) -> bool) -> Vec<NodeKey> {
        self.table.iter().filter(|(_, node)| is_wanted(node)).map(|(&key, _)| key).collect()
    }

    #[inline]
    pub(super) fn current(&self) -> Option<NodeKey> {
        self.current
    }

    pub(super) fn set_current(&mut self, key: Option<NodeKey>) {
        self.current = key;
        if key.is_some() {
            self.table.values_mut().for_each(|node| node.jobs_since_switch = 0);
        }
    }

    pub(super) fn disconnect_all(&mut self) {
        self.current = None;
        self.table.values_mut().for_each(|node| node.control = Control::Down);
    }

    /// The ready node that `route` leads to.
    #[inline]
    pub(super) fn resolve(&self, route: &Route) -> Option<NodeKey> {
        match route {
            Route::Current => self.current,
            Route::Prefer(prefix) => {
                self.find(|node| node.is_ready() && node.prefix() == Some(*prefix)).or(self.current)
            }
            Route::Only(endpoint) => {
                let key = self.at(endpoint)?;
                let id = self[key].id;
                match self[key].control {
                    Control::Ready(_) => Some(key),
                    Control::Alias => self.find(|node| node.is_ready() && node.id == id),
                    _ => None,
                }
            }
        }
    }

    /// The control connection of the node that `route` leads to.
    #[inline]
    pub(super) fn control_by(&self, route: &Route) -> Option<ConnId> {
        self[self.resolve(route)?].ready_control()
    }

    /// Counts a fetched job for the node that it was added on, if that is known.
    #[inline]
    pub(super) fn count_job(&mut self, origin: NodePrefix) {
        let is_origin =
            |node: &&mut Node| node.prefix() == Some(origin) && node.control != Control::Alias;
        if let Some(node) = self.table.values_mut().find(is_origin) {
            node.jobs_total += 1;
            node.jobs_since_switch += 1;
        }
    }

    pub(super) fn statuses(&self) -> Vec<NodeStatus> {
        let distinct = self.table.iter().filter(|(_, node)| node.control != Control::Alias);
        let status = |(&key, node): (&NodeKey, &Node)| NodeStatus {
            endpoint: node.endpoint.clone(),
            id: node.id,
            is_current: self.current == Some(key),
            is_connected: node.is_ready(),
            priority: if node.is_leaving { RETIRED } else { node.reported_priority },
            latency: node.latency,
            jobs_total: node.jobs_total,
            jobs_since_switch: node.jobs_since_switch,
        };
        distinct.map(status).collect()
    }
}

impl Index<NodeKey> for Nodes {
    type Output = Node;

    #[inline]
    fn index(&self, key: NodeKey) -> &Node {
        self.table.get(&key).expect(FORGOTTEN_LAST)
    }
}

impl IndexMut<NodeKey> for Nodes {
    fn index_mut(&mut self, key: NodeKey) -> &mut Node {
        self.table.get_mut(&key).expect(FORGOTTEN_LAST)
    }
}

const FORGOTTEN_LAST: &str = "a node is forgotten only after its connections and timers";
