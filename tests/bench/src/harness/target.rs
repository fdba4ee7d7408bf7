//! Figures from samples, and verdicts from figures.

use std::time::Duration;

use super::{Cell, LIMIT, Load, SHARED, Sample, TICKMQ};

/// A figure of one trial.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Metric {
    /// Messages a second.
    Rate,
    /// User and system time a message.
    Cpu,
    /// Allocations a message.
    Allocations,
    /// The peak resident memory of the process.
    Memory,
    /// The median latency, in seconds.
    P50,
    /// The 99th percentile of the latency, in seconds.
    P99,
    /// Messages for each socket read or write.
    Batching,
    /// Times a second that a thread slept and was woken.
    Wakeups,
}

impl Metric {
    /// The target that tickmq's figure is `bound` or more.
    pub fn at_least(self, bound: f64) -> Target {
        Target { is_floor: true, ..self.at_most(bound) }
    }

    /// The target that tickmq's figure is `bound` or less.
    pub fn at_most(self, bound: f64) -> Target {
        Target { metric: self, client: TICKMQ, is_floor: false, bound, against: None }
    }

    pub(super) fn label(self) -> &'static str {
        match self {
            Self::Rate => "Rate",
            Self::Cpu => "CPU",
            Self::Allocations => "Allocations",
            Self::Memory => "Peak memory",
            Self::P50 => "p50",
            Self::P99 => "p99",
            Self::Batching => "Messages a syscall",
            Self::Wakeups => "Wake-ups",
        }
    }

    pub(super) fn show(self, value: f64) -> String {
        let units = self.units();
        let (unit, name) =
            units.iter().find(|(unit, _)| value >= *unit).unwrap_or(&units[units.len() - 1]);
        digits(value / unit) + name
    }

    /// The reverse of [`Metric::show`].
    pub(super) fn parse(self, shown: &str) -> Option<f64> {
        let value = |(unit, name): &(f64, &str)| {
            Some(shown.strip_suffix(name)?.parse::<f64>().ok()? * unit)
        };
        self.units().iter().find_map(value)
    }

    fn units(self) -> &'static [(f64, &'static str)] {
        match self {
            Self::Rate | Self::Wakeups => &[(1e6, " M/s"), (1e3, " k/s"), (1.0, "/s")],
            Self::Cpu | Self::P50 | Self::P99 => {
                &[(1.0, " s"), (1e-3, " ms"), (1e-6, " µs"), (1e-9, " ns")]
            }
            Self::Memory => &[(1e6, " MB")],
            Self::Allocations | Self::Batching => &[(1.0, "")],
        }
    }

    pub(super) fn of(self, sample: &Sample) -> Option<f64> {
        let (messages, seconds) = (sample.messages as f64, sample.elapsed.as_secs_f64());
        let has_messages = sample.messages > 0;
        match self {
            Self::Rate => has_messages.then_some(messages / seconds),
            Self::Cpu => has_messages.then_some(sample.cpu.as_secs_f64() / messages),
            Self::Allocations => has_messages.then_some(sample.allocations as f64 / messages),
            Self::Memory => Some(sample.peak_bytes as f64),
            Self::P50 => sample.p50.as_ref().map(Duration::as_secs_f64),
            Self::P99 => sample.p99.as_ref().map(Duration::as_secs_f64),
            Self::Batching => sample.syscalls.map(|syscalls| messages / syscalls as f64),
            Self::Wakeups => Some(sample.wakeups as f64 / seconds),
        }
    }
}

/// Three significant digits, or four decimals.
fn digits(value: f64) -> String {
    let decimals = if value > 0.0 { 2 - value.log10().floor() as i32 } else { 0 };
    format!("{value:.*}", decimals.clamp(0, 4) as usize)
}

/// A bound on one client's median, such as `Metric::Cpu.at_most(0.1).of(PEER)`.
#[derive(Debug, Clone)]
pub struct Target {
    metric: Metric,
    client: &'static str,
    is_floor: bool,
    bound: f64,
    against: Option<&'static str>,
}

impl Target {
    /// Makes the bound a multiple of the figure of the client `other`.
    pub fn of(self, other: &'static str) -> Self {
        Self { against: Some(other), ..self }
    }

    /// Makes the target one for `client`, not for [`TICKMQ`].
    pub fn by(self, client: &'static str) -> Self {
        Self { client, ..self }
    }
}

/// What a target asked for, and what came of it.
pub(super) struct Verdict {
    pub(super) target: String,
    pub(super) measured: String,
    pub(super) is_met: bool,
}

fn whose(client: &str) -> String {
    if client == TICKMQ { String::new() } else { format!(" ({client})") }
}

/// The samples of one cell: a list for each of its clients, empty if that was left out.
pub(super) struct Outcome<'c> {
    pub(super) cell: &'c Cell,
    pub(super) samples: Vec<Vec<Sample>>,
}

impl Outcome<'_> {
    pub(super) fn median(&self, client: &str, metric: Metric) -> Option<f64> {
        let values = self.sorted(client, metric);
        Some((values.get(values.len() / 2)? + values[(values.len() - 1) / 2]) / 2.0)
    }

    /// Half the range of the rounds, as a share of their median.
    pub(super) fn spread(&self, client: &str, metric: Metric) -> Option<f64> {
        let values = self.sorted(client, metric);
        Some((values.last()? - values[0]) / 2.0 / self.median(client, metric)?)
    }

    pub(super) fn verdicts(&self) -> Vec<Verdict> {
        let own = self.cell.targets.iter().filter_map(|target| self.judge(target));
        let is_throughput = !self.cell.is_headline && self.cell.load == Load::FlatOut;
        let general = is_throughput.then(|| {
            [
                self.cpu_against_peers(TICKMQ),
                self.cpu_against_peers(SHARED),
                self.rate_against_peers(),
            ]
        });
        own.chain(general.into_iter().flatten().flatten()).collect()
    }

    fn judge(
        &self,
        &Target { metric, client, is_floor, bound, against }: &Target,
    ) -> Option<Verdict> {
        let mut value = self.median(client, metric)?;
        let (limit, measured) = match against {
            Some(other) => {
                value /= self.median(other, metric)?;
                (format!("{bound}x {other}"), digits(value) + "x")
            }
            None => (metric.show(bound), metric.show(value)),
        };
        let (sign, is_met) =
            if is_floor { ('≥', value >= bound) } else { ('≤', value <= bound) };
        Some(Verdict {
            target: format!("{}{} {sign} {limit}", metric.label(), whose(client)),
            measured,
            is_met,
        })
    }

    fn cpu_against_peers(&self, client: &str) -> Option<Verdict> {
        let (peer, peer_cpu) = self.peers(Metric::Cpu).min_by(|a, b| a.1.total_cmp(&b.1))?;
        let cpu = self.median(client, Metric::Cpu)?;
        let mut verdict = Verdict {
            target: format!("CPU{} ≤ 0.5x {peer}", whose(client)),
            measured: digits(cpu / peer_cpu) + "x",
            is_met: cpu <= peer_cpu / 2.0,
        };
        if !verdict.is_met
            && let Some(limit) = self.median(LIMIT, Metric::Cpu)
        {
            verdict.target += " or 1.2x limit";
            verdict.measured += &format!(", {}x", digits(cpu / limit));
            verdict.is_met = cpu <= limit * 1.2;
        }
        Some(verdict)
    }

    fn rate_against_peers(&self) -> Option<Verdict> {
        let (peer, peer_rate) = self.peers(Metric::Rate).max_by(|a, b| a.1.total_cmp(&b.1))?;
        let ratio = self.median(TICKMQ, Metric::Rate)? / peer_rate;
        let noise = self.spread(TICKMQ, Metric::Rate)? + self.spread(peer, Metric::Rate)?;
        Some(Verdict {
            target: format!("Rate ≥ 1x {peer}, less the spread"),
            measured: digits(ratio) + "x",
            is_met: ratio >= 1.0 - noise,
        })
    }

    fn peers(&self, metric: Metric) -> impl Iterator<Item = (&str, f64)> {
        let peers = self.cell.clients.iter().filter(|client| client.is_peer);
        peers.filter_map(move |peer| Some((&*peer.name, self.median(&peer.name, metric)?)))
    }

    fn sorted(&self, client: &str, metric: Metric) -> Vec<f64> {
        let at = self.cell.clients.iter().position(|known| known.name == client);
        let samples = at.map_or(&[][..], |at| &self.samples[at]);
        let mut values: Vec<_> = samples.iter().filter_map(|sample| metric.of(sample)).collect();
        values.sort_by(f64::total_cmp);
        values
    }
}
