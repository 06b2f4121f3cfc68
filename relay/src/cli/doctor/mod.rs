//! `outbox doctor`: checks the set-up that a relay with the same options would meet. It changes nothing, and
//! disturbs no relay that runs.

mod database;
mod kafka;

use anyhow::{Result, ensure};
use tokio::runtime::Handle;

use crate::delivery::Options;
use crate::terminal::printable;

#[derive(Default)]
struct Report {
    problems: usize,
    warnings: usize,
}

impl Report {
    fn ok(&mut self, subject: &str, finding: &str) {
        print("ok", subject, finding);
    }

    /// Events can flow, but something is at risk.
    fn warn(&mut self, subject: &str, finding: &str, remedy: &str) {
        self.warnings += 1;
        print("warn", subject, finding);
        print("", "  fix:", remedy);
    }

    fn fail(&mut self, subject: &str, finding: &str, remedy: &str) {
        self.problems += 1;
        print("FAIL", subject, finding);
        print("", "  fix:", remedy);
    }
}

fn print(verdict: &str, subject: &str, text: &str) {
    println!("{verdict:<5} {subject:<13} {}", printable(text));
}

pub fn run(options: &Options, runtime: &Handle) -> Result<()> {
    let mut report = Report::default();
    if let Err(error) = options.routing.check() {
        report.fail("routing", &format!("{error:#}"), "change these options; a relay does not start with them");
    }
    let stream = runtime.block_on(database::check(options, &mut report)).unwrap_or_else(|error| {
        report.fail("database", &format!("a check failed: {error:#}"), "mend the findings above, and run this again");
        None
    });
    if let Err(error) = kafka::check(options, stream.as_ref(), runtime, &mut report) {
        report.fail("brokers", &format!("{error:#}"), "check --brokers, and the -X settings for TLS and SASL");
    }
    let Report { problems, warnings } = report;
    ensure!(problems == 0, "problems: {problems}, warnings: {warnings}");
    println!("No problems; warnings: {warnings}");
    Ok(())
}
