//! Choosing the node that a client adds to and fetches from.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::NodeId;
use crate::{Endpoint, Error, Result};

/// What a client knows of one node.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeStatus {
    /// The address that the client dials.
    pub endpoint: Endpoint,
    /// Its id, once known.
    pub id: Option<NodeId>,
    /// Whether it is the node in use.
    pub is_current: bool,
    /// Whether the client has a live connection to it.
    pub is_connected: bool,
    /// 1 if healthy, 5 if unlinked, 10 if suspected down, 100 if failed or leaving: the worse of
    /// its own word and that of the node in use.
    pub priority: u32,
    /// The smoothed round trip of HELLO.
    pub latency: Option<Duration>,
    /// The fetched jobs that were added on this node.
    pub jobs_total: u64,
    /// Those of them fetched since the last switch.
    pub jobs_since_switch: u64,
}

impl NodeStatus {
    /// Whether a strategy may move the client there.
    pub fn is_eligible(&self) -> bool {
        self.is_connected && self.priority < 10
    }
}

/// When to move to another node. Under all of them, a node that is lost or leaving is left.
///
/// ```
/// # use tickmq_core::disque::{NodeStatus, Strategy};
/// let nearest = Strategy::custom(|nodes: &[NodeStatus]| {
///     (0..nodes.len()).filter(|&at| nodes[at].is_eligible()).min_by_key(|&at| nodes[at].latency)
/// });
/// ```
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Strategy {
    /// Move to where most of the fetched jobs were added, which saves the cluster moving them.
    JobCount {
        /// The share by which another node must lead the one in use: 0.05 is 5%.
        margin: f64,
        /// The jobs to fetch after a switch before the counts are believed.
        min_sample: u64,
    },
    /// Move to a random node after each fetch.
    Random,
    /// Move only when there is no choice.
    NeverSwitch,
    /// Ask the application.
    Custom(Arc<dyn ChooseNode>),
}

/// The application's own [`Strategy`].
///
/// It is asked after each fetch, heartbeat and failover, on the client's task and outside its
/// lock. It should return quickly.
pub trait ChooseNode: Send + Sync + 'static {
    /// The index of the node to use, or `None` to stay. A node that is not eligible is ignored.
    fn choose(&self, nodes: &[NodeStatus]) -> Option<usize>;
}

impl<F: Fn(&[NodeStatus]) -> Option<usize> + Send + Sync + 'static> ChooseNode for F {
    fn choose(&self, nodes: &[NodeStatus]) -> Option<usize> {
        self(nodes)
    }
}

impl fmt::Debug for dyn ChooseNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ChooseNode")
    }
}

impl Strategy {
    /// [`Strategy::JobCount`] with this margin and a sample of 50 jobs. The default has 0.05.
    pub fn job_count(margin: f64) -> Self {
        Self::JobCount { margin, min_sample: 50 }
    }

    /// [`Strategy::Custom`].
    pub fn custom(chooser: impl ChooseNode) -> Self {
        Self::Custom(Arc::new(chooser))
    }

    pub(super) fn validate(&self) -> Result<()> {
        match self {
            Self::JobCount { margin, .. } if !(margin.is_finite() && *margin >= 0.0) => {
                Err(Error::invalid("the margin of a strategy must be a number, zero or above"))
            }
            _ => Ok(()),
        }
    }

    /// The node to move to of the client's own free will. It never runs the application's code.
    pub(super) fn prefer<'a>(
        &self,
        nodes: &'a [NodeStatus],
        rng: &mut Rng,
    ) -> Option<&'a NodeStatus> {
        let eligible = || nodes.iter().filter(|node| node.is_eligible());
        match *self {
            Self::JobCount { margin, min_sample } => {
                let sample: u64 = nodes.iter().map(|node| node.jobs_since_switch).sum();
                let to_beat = eligible().find(|node| node.is_current).map_or(0.0, score);
                let best = eligible().max_by(|a, b| score(a).total_cmp(&score(b)))?;
                (sample >= min_sample && score(best) > to_beat * (1.0 + margin)).then_some(best)
            }
            Self::Random => pick(eligible(), rng),
            Self::NeverSwitch | Self::Custom(_) => None,
        }
    }

    /// The node to move to when the one in use is lost or leaving: any that is connected will do.
    pub(super) fn replace<'a>(
        &self,
        nodes: &'a [NodeStatus],
        rng: &mut Rng,
    ) -> Option<&'a NodeStatus> {
        let others = || nodes.iter().filter(|node| node.is_connected && !node.is_current);
        let best_priority = others().map(|node| node.priority).min()?;
        let preferred = self.prefer(nodes, rng).filter(|node| !node.is_current);
        preferred.or_else(|| pick(others().filter(|node| node.priority == best_priority), rng))
    }
}

impl Default for Strategy {
    fn default() -> Self {
        Self::job_count(0.05)
    }
}

fn score(node: &NodeStatus) -> f64 {
    node.jobs_since_switch as f64 / (1.0 + f64::from(node.priority.max(1)).log10())
}

fn pick<T>(items: impl Iterator<Item = T>, rng: &mut Rng) -> Option<T> {
    rng.choice(items.collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The port of the node that the default strategy moves to from the first of `nodes`, which
    /// are given as their jobs since the last switch and their priority.
    fn moves_to(nodes: &[(u64, u32)]) -> Option<u16> {
        let status = |(port, &(jobs, priority))| NodeStatus {
            endpoint: Endpoint::new("node", port),
            id: None,
            is_current: port == 0,
            is_connected: true,
            priority,
            latency: None,
            jobs_total: jobs,
            jobs_since_switch: jobs,
        };
        let nodes: Vec<_> = (0..).zip(nodes).map(status).collect();
        Strategy::default().prefer(&nodes, &mut Rng::with_seed(1)).map(|node| node.endpoint.port())
    }

    #[test]
    fn another_node_must_lead_by_more_than_the_margin() {
        assert_eq!(moves_to(&[(100, 1), (100, 1)]), None);
        assert_eq!(moves_to(&[(100, 1), (105, 1)]), None);
        assert_eq!(moves_to(&[(100, 1), (106, 1), (3, 1)]), Some(1));
    }

    #[test]
    fn a_few_foreign_jobs_cause_no_switch() {
        assert_eq!(moves_to(&[(0, 1), (49, 1)]), None);
        assert_eq!(moves_to(&[(0, 1), (50, 1)]), Some(1));
    }

    #[test]
    fn an_unlinked_node_counts_for_less_and_a_suspected_one_for_nothing() {
        assert_eq!(moves_to(&[(100, 1), (170, 5)]), None);
        assert_eq!(moves_to(&[(100, 1), (180, 5)]), Some(1));
        assert_eq!(moves_to(&[(0, 1), (1000, 10), (1000, 100)]), None);
    }
}
