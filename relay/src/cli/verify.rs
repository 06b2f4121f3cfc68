//! `outbox verify`: lists in PostgreSQL what Kafka should have and what it has, and compares the two there.

use std::collections::BTreeSet;
use std::io::Write;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use outbox_batch::Event;
use tokio::runtime::Handle;
use tokio_postgres::Row;
use tokio_postgres::types::ToSql;
use uuid::Uuid;

use super::selection::{Chosen, Progress, Selection};
use super::{Unwell, printable};
use crate::event_row::{EVENT_COLUMNS, event_of};
use crate::kafka::{Audit, KafkaOptions};
use crate::modules::{Chain, Limits, Outcome};
use crate::record::Record;
use crate::routing::Routing;

const EVENTS_AT_ONCE: i64 = 256;
const IDS_AT_ONCE: usize = 10_000;
/// A record has the time of the relay's or the broker's clock, which may be behind the database's.
const CLOCK_SKEW: Duration = Duration::from_secs(15 * 60);

/// `record` is a hash of an id. `topic` is NULL for an event that the modules drop.
const TABLES: &str = "
    CREATE TEMPORARY TABLE expected (number bigint, event text, record uuid, topic text);
    CREATE TEMPORARY TABLE seen (record uuid, is_copy boolean)";

/// Events may share an id, so records are dealt out to them in order. A replay's copy mends a gap and is no repeat.
const COMPARE: &str = "
    CREATE TEMPORARY TABLE findings AS
    SELECT number, event, topic, CASE
        WHEN nth = 1 AND originals > sharing THEN 'repeated'
        WHEN nth <= records THEN 'found'
        WHEN topic IS NULL THEN 'dropped by a module'
        WHEN topic = ANY ($1) THEN 'absent from a compacted topic'
        ELSE 'missing'
    END AS finding
    FROM (
        SELECT *, row_number() OVER (PARTITION BY record ORDER BY number) AS nth,
            count(*) OVER (PARTITION BY record) AS sharing
        FROM expected
    ) AS expected LEFT JOIN (
        SELECT record, count(*) AS records, count(*) FILTER (WHERE NOT is_copy) AS originals FROM seen GROUP BY record
    ) AS seen USING (record)";

#[derive(clap::Args)]
#[command(after_help = "Give it the relay's routing options. Exits with 3 if an event is missing or repeated.")]
pub struct Command {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    kafka: KafkaOptions,
    #[command(flatten)]
    routing: Routing,
    /// Look in this topic too, as when an earlier module sent events there; may be repeated
    #[arg(long, value_name = "TOPIC")]
    also_topic: Vec<String>,
    /// Replay the missing events
    #[arg(long)]
    resend: bool,
    #[command(flatten)]
    limits: Limits,
}

struct Verifier<'a> {
    command: &'a Command,
    runtime: &'a Handle,
    chosen: Chosen,
    progress: Progress,
    topics: BTreeSet<String>,
    /// When the oldest delivered event was emitted.
    oldest: SystemTime,
}

impl Command {
    pub fn run(&self, runtime: &Handle) -> Result<()> {
        let audit = Audit::new(&self.kafka)?;
        let mut verifier = Verifier {
            command: self,
            runtime,
            chosen: runtime.block_on(self.selection.choose())?,
            progress: Progress::default(),
            topics: self.also_topic.iter().cloned().collect(),
            oldest: SystemTime::now(),
        };
        runtime.block_on(verifier.chosen.client.batch_execute(TABLES))?;
        verifier.list_expected()?;
        let compacted = verifier.list_seen(&audit)?;
        verifier.query(COMPARE, &[&compacted])?;
        verifier.report()
    }
}

impl Verifier<'_> {
    fn query(&self, sql: &str, arguments: &[&(dyn ToSql + Sync)]) -> Result<Vec<Row>> {
        Ok(self.runtime.block_on(self.chosen.client.query(sql, arguments))?)
    }

    fn list_expected(&mut self) -> Result<()> {
        let Command { selection, routing, limits, .. } = self.command;
        let mut chain = Chain::new(limits, &selection.database, self.runtime.clone())?;
        chain.refresh(0)?;
        let read = format!(
            "SELECT number, {EVENT_COLUMNS} FROM (
                 SELECT number, (event).* FROM outbox._events_at(
                     array(SELECT place FROM chosen WHERE number > $1 AND number <= $1 + $2 AND state = 'delivered'))
             ) AS events"
        );
        let total = self.runtime.block_on(self.chosen.count())?;
        for done in (0..total).step_by(EVENTS_AT_ONCE as usize) {
            let rows = self.query(&read, &[&done, &EVENTS_AT_ONCE])?;
            let events: Vec<Event> = rows.iter().map(event_of).collect();
            let mut outcomes = Vec::new();
            while outcomes.len() < events.len() {
                let rest = &events[outcomes.len()..];
                for (outcome, event) in chain.run(rest, routing).into_iter().zip(rest) {
                    outcomes.push(self.expect(event, outcome)?);
                }
            }
            self.oldest = rows.iter().map(|row| row.get("created_at")).fold(self.oldest, SystemTime::min);
            let numbers: Vec<i64> = rows.iter().map(|row| row.get("number")).collect();
            let names: Vec<String> = events.iter().map(name).collect();
            let (records, topics): (Vec<_>, Vec<_>) = outcomes.into_iter().unzip();
            let insert = "INSERT INTO expected SELECT * FROM unnest($1::bigint[], $2::text[], $3::uuid[], $4::text[])";
            self.query(insert, &[&numbers, &names, &records, &topics])?;
            self.progress.show(format_args!("read {done} of {total} events from PostgreSQL"));
        }
        Ok(())
    }

    /// The id and topic of the event's first record. Kafka took all of an event's records, or none.
    fn expect(&mut self, event: &Event, outcome: Outcome) -> Result<(Uuid, Option<String>)> {
        let plain = self.command.routing.record(event)?;
        let first = match &outcome {
            Outcome::Untouched | Outcome::Failed(_) => Some(&plain),
            Outcome::Records(records) => records.first(),
            Outcome::Wait(reason) => bail!("cannot tell what the modules make of an event: {reason}"),
        };
        // The event may have been delivered before the modules were enabled.
        self.topics.extend([&plain].into_iter().chain(first).map(|record| record.topic.to_string()));
        let id = first.and_then(id_of).unwrap_or(event.id.as_bytes());
        Ok((hash(id), first.map(|record| record.topic.to_string())))
    }

    /// Returns the topics that are compacted.
    fn list_seen(&mut self, audit: &Audit) -> Result<Vec<String>> {
        let (mut compacted, mut seen, mut count) = (Vec::new(), Vec::new(), 0);
        for topic in std::mem::take(&mut self.topics) {
            let reading = audit.read(&topic, self.oldest - CLOCK_SKEW, |id, is_copy| {
                seen.push((hash(id), is_copy));
                if seen.len() == IDS_AT_ONCE {
                    count += self.store_seen(&mut seen)?;
                    self.progress.show(format_args!("read {count} records from Kafka"));
                }
                Ok(())
            });
            reading.with_context(|| format!("cannot read the topic {topic}"))?;
            if self.runtime.block_on(audit.is_compacted(&topic))? {
                compacted.push(topic);
            }
        }
        self.store_seen(&mut seen)?;
        Ok(compacted)
    }

    fn store_seen(&self, seen: &mut Vec<(Uuid, bool)>) -> Result<usize> {
        let (records, copies): (Vec<_>, Vec<_>) = seen.drain(..).unzip();
        self.query("INSERT INTO seen SELECT * FROM unnest($1::uuid[], $2::boolean[])", &[&records, &copies])?;
        Ok(records.len())
    }

    fn report(&self) -> Result<()> {
        let (mut output, mut is_clean) = (std::io::stdout().lock(), true);
        let faults = "DECLARE faults CURSOR WITH HOLD FOR
                      SELECT format('%-9s %s  %s', finding, event, topic) FROM findings
                      WHERE finding IN ('missing', 'repeated') ORDER BY number";
        self.query(faults, &[])?;
        while let rows @ [_, ..] = &*self.query("FETCH 1000 FROM faults", &[])? {
            rows.iter().try_for_each(|row| writeln!(output, "{}", printable(row.get(0))))?;
            is_clean = false;
        }
        let summary = "SELECT concat('Events: ', coalesce(sum(events), 0), string_agg(format(', %s: %s', finding, events), '' ORDER BY finding))
                       FROM (SELECT coalesce(finding, nullif(state, 'delivered'), 'no longer stored') AS finding, count(*) AS events
                             FROM chosen LEFT JOIN findings USING (number) GROUP BY 1) AS counts";
        writeln!(output, "{}", self.query(summary, &[])?[0].get::<_, &str>(0))?;
        if self.command.resend {
            let others = "DELETE FROM chosen WHERE NOT EXISTS (SELECT FROM findings WHERE number = chosen.number AND finding = 'missing')";
            self.query(others, &[])?;
            writeln!(output, "Queued for the relay: {}", self.runtime.block_on(self.chosen.copy(None, None))?)?;
        }
        if is_clean { Ok(()) } else { Err(Unwell.into()) }
    }
}

fn name(event: &Event) -> String {
    format!("{:.200}  {} {:.200}  {:.200}", event.id, event.aggregate_type, event.aggregate_id, event.event_type)
}

fn id_of<'a>(record: &'a Record) -> Option<&'a [u8]> {
    record.headers.iter().find(|(name, _)| name == "id")?.1.as_deref()
}

/// An id in Kafka may be any bytes, of any length.
fn hash(id: &[u8]) -> Uuid {
    Uuid::new_v5(&Uuid::nil(), id)
}
