//! The Markdown tables, and their place in `docs/performance.md`.

use super::target::Outcome;
use super::{Cell, Metric, Protocol, Result};

const COLUMNS: [Metric; 8] = {
    use Metric::*;
    [Rate, Cpu, Allocations, Memory, P50, P99, Batching, Wakeups]
};

/// One of the two tables that a group of cells gets. Every row starts with its cell's name.
#[derive(Clone, Copy)]
pub(super) enum Table {
    Targets,
    Figures,
}

impl Table {
    pub(super) const BOTH: [Self; 2] = [Self::Targets, Self::Figures];

    /// The whole table, or nothing if it has no rows.
    pub(super) fn with_rows(self, rows: impl Iterator<Item = String>) -> String {
        let rows: String = rows.collect();
        let names = match self {
            _ if rows.is_empty() => return rows,
            Self::Targets => vec!["Work", "Target", "Measured", "Verdict"],
            Self::Figures => [&["Work", "Client"][..], &COLUMNS.map(Metric::label)].concat(),
        };
        format!("{}{}|\n{rows}", row(&names), "|---".repeat(names.len()))
    }

    pub(super) fn rows(self, outcome: &Outcome<'_>) -> Vec<String> {
        let work = &outcome.cell.name;
        match self {
            Self::Targets => (outcome.verdicts().iter())
                .map(|verdict| {
                    let word = if verdict.is_met { "pass" } else { "**miss**" };
                    row(&[work, &verdict.target, &verdict.measured, word])
                })
                .collect(),
            Self::Figures => (outcome.cell.clients.iter().zip(&outcome.samples))
                .filter(|(_, samples)| !samples.is_empty())
                .map(|(client, _)| {
                    let figures = COLUMNS.map(|metric| figure(outcome, &client.name, metric));
                    row(&[work, &client.name, &figures.join(" | ")])
                })
                .collect(),
        }
    }

    /// Replaces the rows of `outcome` in `page`, keeps those of the other `cells`, and gives the table.
    pub(super) fn update(
        self,
        page: &mut String,
        group: &str,
        cells: &[&Cell],
        outcome: &Outcome<'_>,
    ) -> Result<String> {
        let kind = if matches!(self, Self::Targets) { "targets" } else { "figures" };
        replace_block(page, &format!("{group} {kind}"), |old| {
            self.with_rows(cells.iter().flat_map(|cell| {
                let start = format!("| {} |", cell.name);
                let kept = old.split_inclusive('\n').filter(|row| row.starts_with(&start));
                if cell.name == outcome.cell.name {
                    self.rows(outcome)
                } else {
                    kept.map(str::to_owned).collect()
                }
            }))
        })
    }
}

/// The name of the blocks of the page that hold a protocol's headline or matrix cells.
pub(super) fn group_name(protocol: &Protocol, is_headline: bool) -> String {
    format!("{} {}", protocol.name, if is_headline { "headline" } else { "matrix" })
}

/// Rewrites what stands between `<!-- name -->` and the next `<!-- end -->`.
pub(super) fn replace_block(
    page: &mut String,
    name: &str,
    rewrite: impl FnOnce(&str) -> String,
) -> Result<String> {
    let marker = format!("<!-- {name} -->\n");
    let missing = || format!("docs/performance.md has no block {:?}", marker.trim());
    let start = page.find(&marker).ok_or_else(missing)? + marker.len();
    let end = start + page[start..].find("<!-- end -->").ok_or_else(missing)?;
    let block = rewrite(&page[start..end]);
    page.replace_range(start..end, &format!("\n{block}\n"));
    Ok(block)
}

/// The median that a `table` of figures gives.
pub(super) fn read_figure(table: &str, work: &str, client: &str, metric: Metric) -> Option<f64> {
    let start = format!("| {work} | {client} | ");
    let figures = table.lines().find_map(|row| row.strip_prefix(&start))?;
    let (_, figure) = COLUMNS.iter().zip(figures.split(" | ")).find(|(m, _)| **m == metric)?;
    metric.parse(figure.split(" ±").next()?)
}

fn figure(outcome: &Outcome<'_>, client: &str, metric: Metric) -> String {
    let Some(median) = outcome.median(client, metric) else { return String::new() };
    match (metric, outcome.spread(client, metric)) {
        (Metric::Rate | Metric::Cpu | Metric::P50, Some(spread)) if spread > 0.0 => {
            format!("{} ±{:.0}%", metric.show(median), spread * 100.0)
        }
        _ => metric.show(median),
    }
}

fn row(fields: &[&str]) -> String {
    format!("| {} |\n", fields.join(" | "))
}
