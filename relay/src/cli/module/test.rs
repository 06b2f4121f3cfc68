//! `outbox module test`

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use outbox_batch::{Entries, Event};
use serde_json::{Value, json};

use super::project::Source;
use super::{parse_json, samples};
use crate::database::Database;
use crate::modules::trial::{FixedLookups, LookupsOnDemand, Trial};
use crate::modules::{Limits, Lookups, Outcome};
use crate::record::Record;
use crate::routing::Routing;
use crate::terminal::printable;
use crate::text_file::read_text;

/// How long the events are run again, since a first call is several times slower than the rest.
const TIMING: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Test {
    #[command(flatten)]
    source: Source,

    /// A JSON or JSON Lines file of events [default: events.jsonl beside the module]
    #[arg(long, value_name = "FILE", group = "samples")]
    events: Option<PathBuf>,

    /// The newest events in the database
    #[arg(long, value_name = "N", group = "samples", value_parser = clap::value_parser!(i64).range(1..=100_000))]
    recent: Option<i64>,

    /// The dead letter with this event id
    #[arg(long, value_name = "ID", group = "samples")]
    dead_letter: Option<String>,

    /// The module's config
    #[arg(long, value_name = "JSON", default_value = "{}", value_parser = parse_json)]
    module_config: String,

    /// Rows to use instead of the database's lookups, as {"lookup": {"key": {"column": 1}}}
    #[arg(long, value_name = "FILE")]
    lookups: Option<PathBuf>,

    /// Print a line of JSON for each event
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    routing: Routing,

    #[command(flatten)]
    database: Database,

    #[command(flatten)]
    limits: Limits,
}

/// What became of one event.
struct Report<'a> {
    event: Event<'a>,
    result: Result<Vec<Record<'a>>, String>,
    log: Vec<String>,
    took: Duration,
}

impl Test {
    pub async fn run(self) -> Result<()> {
        self.routing.check()?;
        let (name, wasm) = self.source.load()?;
        let entries = self.samples().await?;
        let lookups: Arc<dyn Lookups> = match &self.lookups {
            Some(path) => Arc::new(
                serde_json::from_str::<FixedLookups>(&read_text(path)?)
                    .with_context(|| format!("cannot read the lookups in {}", path.display()))?,
            ),
            None => Arc::new(LookupsOnDemand::new(&self.database, &self.limits)),
        };
        tokio::task::spawn_blocking(move || {
            let trial = Trial::start(&name, &wasm, &self.module_config, &self.limits, lookups)?;
            self.try_all(trial, &entries)
        })
        .await?
    }

    async fn samples(&self) -> Result<Entries> {
        let module = &self.source.path;
        match (&self.events, self.recent, &self.dead_letter) {
            (Some(path), ..) => samples::from_file(path),
            (_, Some(count), _) => samples::recent(&self.database, count).await,
            (.., Some(id)) => samples::dead_letter(&self.database, id).await,
            _ => {
                let path =
                    if module.is_dir() { module.join("events.jsonl") } else { module.with_file_name("events.jsonl") };
                ensure!(path.exists(), "there is no {}; give --events, --recent or --dead-letter", path.display());
                samples::from_file(&path)
            }
        }
    }

    fn try_all(&self, mut trial: Trial, entries: &Entries) -> Result<()> {
        let mut out = io::stdout().lock();
        let events: Vec<Event> = entries.events()?.into_iter().flatten().collect();
        let mut failed = 0;
        for &event in &events {
            let started = Instant::now();
            let outcome = trial.run(&event, &self.routing);
            let took = started.elapsed();
            let result = match outcome {
                Outcome::Records(records) => Ok(records),
                Outcome::Failed(failure) => Err(failure.error),
                Outcome::Wait(reason) => Err(reason),
                Outcome::Untouched => unreachable!("a module on trial sees every aggregate type"),
            };
            failed += usize::from(result.is_err());
            let report = Report { event, result, log: trial.take_log(), took };
            if self.json { writeln!(out, "{}", report.to_json()) } else { report.print(&mut out) }?;
        }
        ensure!(failed == 0, "{failed} of {} events failed", events.len());

        if !self.json {
            let started = Instant::now();
            let again = events.iter().cycle().take_while(|_| started.elapsed() < TIMING);
            let calls = again.fold(0, |calls, event| (trial.run(event, &self.routing), calls + 1).1);
            writeln!(
                out,
                "No event failed. Once warm, an event takes {:.1?}.",
                started.elapsed() / u32::max(calls, 1)
            )?;
        }
        Ok(())
    }
}

impl Report<'_> {
    fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let Event { aggregate_type, aggregate_id, event_type, .. } = self.event;
        writeln!(out, "{} ({:.1?})", printable(&format!("{aggregate_type} {aggregate_id} {event_type}")), self.took)?;
        self.log.iter().try_for_each(|line| writeln!(out, "  {line}"))?;
        let shown = |bytes: Option<&[u8]>| match to_json(bytes) {
            Value::String(text) => printable(&text),
            other => other.to_string(),
        };
        match &self.result {
            Err(error) => writeln!(out, "  failed: {error}")?,
            Ok(records) if records.is_empty() => writeln!(out, "  dropped")?,
            Ok(records) => {
                for record in records {
                    let partition = record.partition.map(|number| format!(", partition {number}")).unwrap_or_default();
                    writeln!(out, "  -> {}{partition}", printable(&record.topic))?;
                    writeln!(out, "     key     {}", shown(record.key.as_deref()))?;
                    for (name, value) in &record.headers {
                        writeln!(out, "     header  {}: {}", printable(name), shown(value.as_deref()))?;
                    }
                    writeln!(out, "     value   {}", shown(record.value.as_deref()))?;
                }
            }
        }
        writeln!(out)
    }

    fn to_json(&self) -> Value {
        let record = |record: &Record| {
            json!({
                "topic": record.topic,
                "partition": record.partition,
                "key": to_json(record.key.as_deref()),
                "headers": record.headers.iter().map(|(name, value)| (name, to_json(value.as_deref()))).collect::<Vec<_>>(),
                "value": to_json(record.value.as_deref()),
            })
        };
        json!({
            "id": self.event.id,
            "records": self.result.as_ref().ok().map(|records| records.iter().map(record).collect::<Value>()),
            "error": self.result.as_ref().err(),
            "log": self.log,
            "microseconds": self.took.as_micros(),
        })
    }
}

fn to_json(bytes: Option<&[u8]>) -> Value {
    bytes.map_or(Value::Null, |bytes| match str::from_utf8(bytes) {
        Ok(text) => text.into(),
        Err(_) => json!({ "base64": BASE64_STANDARD.encode(bytes) }),
    })
}
