//! End-to-end benchmarks beside Debezium and a poller. `docs/benchmarks.md` has the method.

mod cases;
mod chart;
mod claims;
mod debezium;
mod events;
mod features;
mod meter;
mod metric;
mod plan;
mod poller;
mod readback;
mod report;
mod rig;
mod tap;
mod workloads;
mod writers;

use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};

use crate::cases::Case;
use crate::plan::System;
use crate::report::Report;
use crate::workloads::Shared;

/// Run with: make bench ARGS='...'
#[derive(Parser)]
struct Options {
    /// Cases, groups (headline, table, wide, features) or "all"
    #[arg(default_value = "headline")]
    cases: Vec<String>,
    /// Lists the cases
    #[arg(long)]
    list: bool,
    /// Multiplies every size and duration, the warm-up's too
    #[arg(long, default_value_t = 1.0, value_parser = positive)]
    scale: f64,
    /// Runs of each side of each case
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Leaves out Debezium and the poller
    #[arg(long)]
    no_peers: bool,
    /// The folder for results.json and chart.svg
    #[arg(long, default_value = "target/bench")]
    out: PathBuf,
    /// Be the poller, on this database and these brokers
    #[arg(long, hide = true, num_args = 2)]
    poll: Option<Vec<String>>,
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&number: &f64| number > 0.0 && number.is_finite()).ok_or("not a positive number")
}

#[tokio::main]
async fn main() {
    let options = Options::parse();
    if let Some([url, brokers]) = options.poll.as_deref() {
        return poller::poll(url, brokers).await;
    }
    if options.list {
        return cases::all().iter().for_each(|case| println!("{:<9} {:<16} {}", case.group, case.name, case.title));
    }
    let cases = choose(&options.cases);

    let (mut shared, mut report) = (Shared::default(), Report::new(options.scale, options.runs));
    for case in cases {
        let peer = case.peer.as_ref().filter(|peer| !options.no_peers || matches!(peer.system, System::Outbox));
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for run in 1..=options.runs {
            for (plan, samples) in [(Some(&case.ours), &mut ours), (peer, &mut theirs)] {
                let Some(plan) = plan else { continue };
                eprintln!("==> {}, run {run} of {}: {}", case.name, options.runs, plan.label);
                samples.push(shared.run(plan, options.scale).await);
            }
        }
        report.add(&case, ours, theirs);
        report.save(&options.out);
    }
    println!("\n{report}\nThe figures of every run and the chart are in {}", options.out.display());
}

fn choose(names: &[String]) -> Vec<Case> {
    let picks = |name: &String, case: &Case| ["all", case.group, case.name].contains(&name.as_str());
    let mut cases = cases::all();
    if let Some(unknown) = names.iter().find(|name| !cases.iter().any(|case| picks(name, case))) {
        Options::command().error(ErrorKind::InvalidValue, format!("{unknown:?} is no case; see --list")).exit();
    }
    cases.retain(|case| names.iter().any(|name| picks(name, case)));
    cases
}
