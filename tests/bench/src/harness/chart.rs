//! The chart of a protocol's headline cells, as SVG.

use super::report::read_figure;
use super::{Cell, LIMIT, Load, Metric};

const WIDTH: usize = 880;
const ROW: usize = 18;
const LONGEST_BAR: f64 = 230.0;
/// Where the bars of each of the two panels start.
const PANELS: [usize; 2] = [200, 540];

/// A row of two panels for each cell: its rate or latency, and its CPU. Each has its own scale.
///
/// It is drawn from the table of `figures`, so that the two agree after a run of only some cells.
pub(super) fn draw(title: &str, cells: &[&Cell], figures: &str) -> String {
    let text = |x: usize, y: usize, style: &str, text: &str| {
        let text = text.replace('&', "&amp;").replace('<', "&lt;");
        format!("<text x=\"{x}\" y=\"{y}\" {style}>{text}</text>\n")
    };
    let (bold, faint) = ("font-weight=\"bold\"", "fill=\"#57606a\"");
    let mut y = 28;
    let mut shapes = text(16, y, "font-size=\"16\" font-weight=\"bold\"", title);
    for cell in cells {
        let figure = |client: &str, metric| read_figure(figures, &cell.name, client, metric);
        y += 2 * ROW;
        let speed = match cell.load {
            Load::FlatOut => (Metric::Rate, "Messages a second (longer is better)"),
            _ => (Metric::P50, "Median latency (shorter is better)"),
        };
        let panels = [speed, (Metric::Cpu, "CPU a message (shorter is better)")];
        shapes += &text(16, y, bold, &cell.name);
        y += ROW;
        for (x, (_, caption)) in PANELS.into_iter().zip(panels) {
            shapes += &text(x, y, faint, caption);
        }
        for client in &cell.clients {
            y += ROW;
            let colour = match &*client.name {
                LIMIT => "#afb8c1",
                _ if client.is_peer => "#d4a72c",
                _ => "#0969da",
            };
            shapes += &text(PANELS[0] - 8, y, "text-anchor=\"end\"", &client.name);
            for (x, (metric, _)) in PANELS.into_iter().zip(panels) {
                let Some(value) = figure(&client.name, metric) else { continue };
                let all = cell.clients.iter().filter_map(|c| figure(&c.name, metric));
                let width = (value / all.fold(value, f64::max) * LONGEST_BAR).ceil() as usize;
                let top = y - 11;
                shapes += &format!(
                    "<rect x=\"{x}\" y=\"{top}\" width=\"{width}\" height=\"13\" fill=\"{colour}\"/>\n"
                );
                shapes += &text(x + width + 6, y, "", &metric.show(value));
            }
        }
    }
    let height = y + ROW;
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {WIDTH} {height}\" \
         font-family=\"sans-serif\" font-size=\"12\" fill=\"#1f2328\">\n\
         <rect width=\"{WIDTH}\" height=\"{height}\" fill=\"white\"/>\n{shapes}</svg>\n"
    )
}
