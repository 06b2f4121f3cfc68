//! `outbox status`, and `outbox monitor`, which serves the same over HTTP.

use std::io::{IsTerminal, Write};
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use tokio::runtime::Handle;

use super::Unwell;
use crate::database::Database;
use crate::monitor::{self, Status, StatusReader};
use crate::terminal::printable;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
#[command(after_help = "Exits with 0 if events flow, 3 if they do not, and 1 if the status cannot be read.")]
pub struct Command {
    #[command(flatten)]
    database: Database,
    /// Show it again every second, through outages too
    #[arg(long)]
    watch: bool,
    /// One line of JSON for each reading
    #[arg(long)]
    json: bool,
}

impl Command {
    pub async fn run(self) -> Result<()> {
        let mut reader = StatusReader::new(&self.database);
        let mut output = std::io::stdout();
        if !self.watch {
            let status = reader.read().await?;
            writeln!(output, "{}", self.show(&status))?;
            return if status.state() == "ok" { Ok(()) } else { Err(Unwell.into()) };
        }
        let separator = match (self.json, output.is_terminal()) {
            (true, _) => "",
            (false, true) => CLEAR_SCREEN,
            (false, false) => "\n",
        };
        loop {
            let shown = reader.read().await.map_or_else(|error| self.show_failure(&error), |status| self.show(&status));
            writeln!(output, "{separator}{shown}")?;
            tokio::time::sleep(WATCH_INTERVAL).await;
        }
    }

    fn show(&self, status: &Status) -> String {
        if self.json { serde_json::json!(status).to_string() } else { table(status) }
    }

    fn show_failure(&self, error: &anyhow::Error) -> String {
        let problem = format!("{error:#}");
        if self.json {
            serde_json::json!({"state": "stalled", "cause": "database", "problem": problem}).to_string()
        } else {
            printable(&problem)
        }
    }
}

fn table(status: &Status) -> String {
    let text = |column| status.text(column).map(str::to_owned);
    let count = |column| status.number(column) as u64;
    let bytes = |column| ByteSize(count(column));
    let detailed = |main, detail| match (text(main), text(detail)) {
        (Some(main), Some(detail)) if main != detail => Some(format!("{main} ({detail})")),
        (main, _) => main,
    };
    let age = humantime::format_duration(Duration::from_secs(count("oldest_pending_age")));
    let pending = match count("pending_events") {
        0 => "0".to_owned(),
        events => format!("{events} ({}), the oldest for {age}", bytes("backlog_bytes")),
    };
    let dead_letters = match (count("dead_letters"), count("held_events")) {
        (0, 0) => "0".to_owned(),
        (dead, held) => format!("{dead}, with {held} held behind them; see \"outbox dead-letters\""),
    };
    let lines = [
        ("State", detailed("state", "cause")),
        ("Problem", text("problem")),
        ("Pending", Some(pending)),
        ("Delivered", Some(count("delivered_events").to_string())),
        ("Dead letters", Some(dead_letters)),
        ("Stuck sagas", (count("stuck_sagas") > 0).then(|| format!("{}; see outbox.sagas", count("stuck_sagas")))),
        ("Relay", text("relay").or(Some("none".into()))),
        ("Reader", detailed("reader", "reader_reason")),
        ("Disk", Some(format!("{} of events, {} of WAL", bytes("table_bytes"), bytes("retained_wal_bytes")))),
        ("Notice", detailed("notice", "noticed_at")),
    ];
    let lines = lines.into_iter().filter_map(|(name, value)| Some(format!("{name:<14}{}", printable(&value?))));
    lines.collect::<Vec<_>>().join("\n")
}

#[derive(clap::Args)]
pub struct Monitor {
    #[command(flatten)]
    database: Database,
    /// Where to serve /metrics, /livez and /readyz; a port alone is on loopback
    #[arg(long, value_name = "ADDR", value_parser = monitor::parse_address)]
    listen: SocketAddr,
}

impl Monitor {
    pub async fn run(self) -> Result<()> {
        monitor::serve(self.listen, &self.database, None, &Handle::current())?;
        // In a container this is process 1, which ignores a signal that it does not handle.
        let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
        tokio::select! {
            _ = terminate.recv() => Ok(()),
            interrupted = tokio::signal::ctrl_c() => Ok(interrupted?),
        }
    }
}
