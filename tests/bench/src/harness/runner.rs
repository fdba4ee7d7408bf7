//! The command line, and the rounds of child processes that it asks for.

use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::{env, fs};

use tickmq_suite::Runtime;

use super::cell::{Client, Job};
use super::report::{Table, group_name, replace_block};
use super::target::Outcome;
use super::{Cell, Metric, Protocol, Result, Sample, Trial, chart};

const USAGE: &str = "\
Usage: tickmq-bench [OPTIONS] [FILTER]...

Runs the headline cells, or every cell whose name (as in --list) contains a FILTER.

  --matrix       also run the matrix of interfaces, bodies, features and loads
  --quick        one round of a few messages: checks the results, and judges no speed
  --rounds N     rounds for each cell (3)
  --client TEXT  only the clients whose name contains TEXT, or one of A|B
  --write        put the tables and charts in docs/performance.md
  --strict       exit with status 2 if a target is missed
  --list         print the names of the cells instead of running them
";

/// A trial that takes longer has hung.
const TRIAL_TIMEOUT_SECONDS: u32 = 120;
const QUICK_DIVISOR: u64 = 500;

struct Options {
    filters: Vec<String>,
    client: String,
    rounds: usize,
    matrix: bool,
    quick: bool,
    write: bool,
}

/// Runs what the command line asks for.
pub fn main(protocols: &[Protocol]) -> Result<ExitCode> {
    let mut args = pico_args::Arguments::from_env();
    if let Some(order) = args.opt_value_from_str::<_, String>("--trial")? {
        return run_child(protocols, serde_json::from_str(&order)?).map(|()| ExitCode::SUCCESS);
    }
    if args.contains(["-h", "--help"]) {
        print!("{USAGE}");
        return Ok(ExitCode::SUCCESS);
    }
    let (list, strict) = (args.contains("--list"), args.contains("--strict"));
    let options = Options::parse(args)?;
    let (mut chosen_cells, mut misses) = (0, 0);
    for protocol in protocols {
        let cells = (protocol.cells)();
        let chosen: Vec<_> = cells.iter().filter(|cell| options.wants(protocol, cell)).collect();
        chosen_cells += chosen.len();
        if list {
            let print = |cell: &&Cell| writeln!(io::stdout(), "{} {}", protocol.name, cell.name);
            chosen.iter().try_for_each(print)?;
        } else if !chosen.is_empty() {
            misses += run_protocol(protocol, &cells, &chosen, &options)?;
        }
    }
    if chosen_cells == 0 {
        return Err("no cell matches; see --list --matrix".into());
    }
    if !list && !options.quick {
        println!("Targets missed: {misses}");
    }
    Ok(ExitCode::from(if strict && misses > 0 { 2 } else { 0 }))
}

impl Options {
    fn parse(mut args: pico_args::Arguments) -> Result<Self> {
        let quick = args.contains("--quick");
        let options = Self {
            quick,
            matrix: args.contains("--matrix"),
            write: args.contains("--write"),
            rounds: args.opt_value_from_str("--rounds")?.unwrap_or(if quick { 1 } else { 3 }),
            client: args.opt_value_from_str("--client")?.unwrap_or_default(),
            filters: args.finish().iter().map(|arg| arg.to_string_lossy().into_owned()).collect(),
        };
        if let Some(unknown) = options.filters.iter().find(|filter| filter.starts_with('-')) {
            return Err(format!("unknown option {unknown}; see --help").into());
        }
        let is_partial = quick || options.rounds < 3 || !options.client.is_empty();
        if options.write && (is_partial || cfg!(debug_assertions)) {
            return Err("--write needs a release build, every client and at least 3 rounds".into());
        }
        Ok(options)
    }

    /// A filter that is a protocol's name leaves it to `--matrix` which of its cells run.
    fn wants(&self, protocol: &Protocol, cell: &Cell) -> bool {
        let name = format!("{} {}", protocol.name, cell.name);
        let by_default = cell.is_headline || self.matrix;
        let matches = |filter: &String| match filter == protocol.name {
            true => by_default,
            false => name.contains(filter),
        };
        if self.filters.is_empty() { by_default } else { self.filters.iter().any(matches) }
    }
}

/// Gives the number of targets missed.
fn run_protocol(
    protocol: &Protocol,
    cells: &[Cell],
    chosen: &[&Cell],
    options: &Options,
) -> Result<usize> {
    eprintln!("{}: starting the server", protocol.name);
    let Some(server) = (protocol.start)()? else {
        println!("## {}\n\nSkipped: its server is not installed.\n", protocol.title);
        return Ok(0);
    };
    let mut outcomes = Vec::new();
    for (index, cell) in chosen.iter().enumerate() {
        eprintln!("[{}/{}] {} {}", index + 1, chosen.len(), protocol.name, cell.name);
        let order = Order {
            protocol: protocol.name.to_owned(),
            cell: cell.name.clone(),
            client: 0,
            server: server.addresses.clone(),
            name: format!("bench-{}-{index}", std::process::id()),
            quick: options.quick,
        };
        let outcome = run_cell(cell, &order, options)
            .map_err(|error| format!("{} {}: {error}", protocol.name, cell.name))?;
        if options.write {
            write_docs(protocol, cells, &outcome)?;
        }
        outcomes.push(outcome);
    }
    drop(server);

    println!("## {}\n", protocol.title);
    for table in Table::BOTH.into_iter().skip(options.quick.into()) {
        println!("{}", table.with_rows(outcomes.iter().flat_map(|outcome| table.rows(outcome))));
    }
    let verdicts = outcomes.iter().flat_map(Outcome::verdicts);
    Ok(verdicts.filter(|verdict| !verdict.is_met && !options.quick).count())
}

fn run_cell<'c>(cell: &'c Cell, base: &Order, options: &Options) -> Result<Outcome<'c>> {
    let run_hook = |hook: &Option<Job<()>>, order: &Order| {
        let trial = Trial { runtime: Runtime::TokioCurrent, ..order.trial(cell) };
        hook.as_ref().map_or(Ok(()), |hook| hook(&trial))
    };
    let clients = || cell.clients.iter().enumerate();
    let largest = clients().max_by_key(|(_, client)| client.times).map_or(0, |(at, _)| at);
    let shared = Order { client: largest, ..base.clone() };
    let mut turns: Vec<_> = clients()
        .filter(|(_, c)| options.client.split('|').any(|text| c.name.contains(text)))
        .collect();
    let mut samples = vec![Vec::new(); cell.clients.len()];
    run_hook(&cell.hooks.before_all, &shared)?;
    for round in 1..=options.rounds {
        for &(at, client) in &turns {
            let mut order = Order { client: at, ..base.clone() };
            if cell.hooks.before_all.is_none() {
                order.name += &format!("-{round}-{at}");
            }
            run_hook(&cell.hooks.before_each, &order)?;
            let sample = order.run(client)?;
            run_hook(&cell.hooks.after_each, &order)?;
            let show = |metric: Metric| metric.of(&sample).map_or("-".into(), |v| metric.show(v));
            let (rate, cpu) = (show(Metric::Rate), show(Metric::Cpu));
            eprintln!("    round {round}  {:<36}{rate:>10}{cpu:>10}", client.name);
            samples[at].push(sample);
        }
        // So that no client always follows the same other.
        let shift = turns.len().min(1);
        turns.rotate_left(shift);
    }
    run_hook(&cell.hooks.after_all, &shared)?;
    Ok(Outcome { cell, samples })
}

fn write_docs(protocol: &Protocol, cells: &[Cell], outcome: &Outcome<'_>) -> Result {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs");
    let mut page = fs::read_to_string(docs.join("performance.md"))?;
    let cpus = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let cpu = model.map_or(env::consts::ARCH, |(_, model)| model);
    let cores = std::thread::available_parallelism()?;
    replace_block(&mut page, "hardware", |_| format!("Hardware: {cpu}, {cores} cores.\n"))?;
    let is_headline = outcome.cell.is_headline;
    let group: Vec<_> = cells.iter().filter(|cell| cell.is_headline == is_headline).collect();
    let name = group_name(protocol, is_headline);
    Table::Targets.update(&mut page, &name, &group, outcome)?;
    let figures = Table::Figures.update(&mut page, &name, &group, outcome)?;
    if is_headline {
        let path = docs.join(format!("charts/{}.svg", protocol.name));
        fs::create_dir_all(docs.join("charts"))?;
        fs::write(path, chart::draw(protocol.title, &group, &figures))?;
    }
    Ok(fs::write(docs.join("performance.md"), page)?)
}

/// What the parent tells a child to do.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
struct Order {
    protocol: String,
    cell: String,
    client: usize,
    server: Vec<String>,
    name: String,
    quick: bool,
}

impl Order {
    fn trial(&self, cell: &Cell) -> Trial {
        let client = &cell.clients[self.client];
        let few = (cell.messages / QUICK_DIVISOR).max(cell.messages.min(20));
        Trial {
            server: self.server.clone(),
            name: self.name.clone(),
            messages: if self.quick { few } else { cell.messages } * client.times,
            size: cell.size,
            load: cell.load,
            runtime: client.runtime,
        }
    }

    fn run(&self, client: &Client) -> Result<Sample> {
        let mut command = Command::new(env::current_exe()?);
        command.args(["--trial", &serde_json::to_string(self)?]).stderr(Stdio::inherit());
        let output = command.output()?;
        if !output.status.success() {
            return Err(format!("{} failed ({})", client.name, output.status).into());
        }
        // A peer may print lines of its own.
        let text = String::from_utf8_lossy(&output.stdout);
        Ok(serde_json::from_str(text.lines().last().unwrap_or_default())?)
    }
}

fn run_child(protocols: &[Protocol], order: Order) -> Result {
    // A watchdog thread would make the allocator take locks in clients that have one thread.
    nix::unistd::alarm::set(TRIAL_TIMEOUT_SECONDS);
    let protocol = protocols.iter().find(|protocol| protocol.name == order.protocol);
    let cells = protocol.map_or_default(|protocol| (protocol.cells)());
    let cell = cells.iter().find(|cell| cell.name == order.cell).ok_or("no such cell")?;
    let sample = (cell.clients[order.client].job)(&order.trial(cell))?;
    println!("{}", serde_json::to_string(&sample)?);
    Ok(())
}
