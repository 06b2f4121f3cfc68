//! `outbox verify`: lists in PostgreSQL what Kafka should have and what it has, and compares the two there.

mod identity;

use std::collections::BTreeSet;
use std::io::Write;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use outbox_batch::Event;
use tokio::runtime::Handle;
use tokio_postgres::Row;
use tokio_postgres::types::ToSql;
use uuid::Uuid;

use self::identity::{Identity, place};
use super::Unwell;
use super::selection::{Chosen, Progress, Selection};
use crate::event_row::{EVENT_COLUMNS, event_of};
use crate::kafka::{Admin, Audit, KafkaOptions, is_compacted};
use crate::modules::{Chain, Limits, Outcome};
use crate::routing::Routing;
use crate::terminal::printable;

const EVENTS_AT_ONCE: i64 = 256;
const IDS_AT_ONCE: usize = 10_000;
/// A record has the time of the relay's or the broker's clock, which may be behind the database's.
const CLOCK_SKEW: Duration = Duration::from_secs(15 * 60);

/// `record` is a hash of the id in Kafka. `place` and `topic` are NULL for an event that the modules drop.
const TABLES: &str = "
    CREATE TEMPORARY TABLE expected (number bigint, id text, event text, record uuid, place uuid, topic text);
    CREATE TEMPORARY TABLE seen (record uuid, place uuid, is_copy boolean)";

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
    identity: Identity,
    chosen: Chosen,
    progress: Progress,
    topics: BTreeSet<String>,
    /// No expected record has an earlier timestamp.
    oldest: SystemTime,
}

/// An event's first record. Kafka took all of an event's records, or none.
struct Expected {
    record: Option<Uuid>,
    place: Option<Uuid>,
    topic: Option<String>,
}

/// Records that are not stored in `seen` yet, by column.
type Seen = (Vec<Uuid>, Vec<Uuid>, Vec<bool>);

impl Command {
    pub fn run(&self, runtime: &Handle) -> Result<()> {
        self.routing.check()?;
        let audit = Audit::new(&self.kafka)?;
        let mut verifier = Verifier {
            command: self,
            runtime,
            identity: Identity::under(&self.routing)?,
            chosen: runtime.block_on(self.selection.choose())?,
            progress: Progress::default(),
            topics: self.also_topic.iter().cloned().collect(),
            oldest: SystemTime::now(),
        };
        runtime.block_on(verifier.chosen.client.batch_execute(TABLES))?;
        verifier.list_expected()?;
        let compacted = verifier.list_seen(&audit)?;
        runtime.block_on(verifier.chosen.client.batch_execute("ANALYZE expected, seen"))?;
        verifier.query(include_str!("compare.sql"), &[&compacted, &!verifier.identity.marks_copies()])?;
        verifier.report()
    }
}

impl Verifier<'_> {
    fn query(&self, sql: &str, arguments: &[&(dyn ToSql + Sync)]) -> Result<Vec<Row>> {
        Ok(self.runtime.block_on(self.chosen.client.query(sql, arguments))?)
    }

    fn list_expected(&mut self) -> Result<()> {
        let Command { selection, routing, limits, .. } = self.command;
        let mut chain = Chain::new(limits, &selection.database, self.runtime.clone());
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
            let mut expected = Vec::new();
            while expected.len() < events.len() {
                let rest = &events[expected.len()..];
                for (outcome, event) in chain.run(rest, routing).into_iter().zip(rest) {
                    let first = self.expect(event, outcome);
                    expected.push(first.with_context(|| format!("cannot tell the record of {}", name(event)))?);
                }
            }
            self.oldest = rows.iter().map(|row| row.get("created_at")).fold(self.oldest, SystemTime::min);
            let numbers: Vec<i64> = rows.iter().map(|row| row.get("number")).collect();
            let (ids, names): (Vec<_>, Vec<_>) = events.iter().map(|event| (event.id, name(event))).unzip();
            let (records, places, topics): (Vec<_>, Vec<_>, Vec<_>) =
                expected.into_iter().map(|first| (first.record, first.place, first.topic)).collect();
            let insert = "INSERT INTO expected SELECT *
                          FROM unnest($1::bigint[], $2::text[], $3::text[], $4::uuid[], $5::uuid[], $6::text[])";
            self.query(insert, &[&numbers, &ids, &names, &records, &places, &topics])?;
            self.progress.show(format_args!("read {done} of {total} events from PostgreSQL"));
        }
        Ok(())
    }

    fn expect(&mut self, event: &Event, outcome: Outcome) -> Result<Expected> {
        // The event may have been delivered before the modules were enabled.
        let plain = self.command.routing.record(event);
        let (first, plain) = match outcome {
            Outcome::Untouched | Outcome::Failed(_) => (Some(plain?), None),
            Outcome::Records(records) => (records.into_iter().next(), plain.ok()),
            Outcome::Wait(reason) => bail!("{reason}"),
        };
        for record in first.iter().chain(&plain) {
            self.topics.insert(record.topic.to_string());
            if let Some(milliseconds) = record.timestamp {
                self.oldest = self.oldest.min(UNIX_EPOCH + Duration::from_millis(milliseconds.max(0).cast_unsigned()));
            }
        }
        Ok(Expected {
            record: first.iter().chain(&plain).find_map(|record| self.identity.id(record)),
            place: first.as_ref().map(place),
            topic: first.map(|record| record.topic.into_owned()),
        })
    }

    /// Returns the topics that are compacted.
    fn list_seen(&mut self, audit: &Audit) -> Result<Vec<String>> {
        let admin = Admin::new(&self.command.kafka, self.runtime)?;
        let (mut compacted, mut seen, mut count) = (Vec::new(), Seen::default(), 0);
        for topic in std::mem::take(&mut self.topics) {
            let reading = audit.read(&topic, self.oldest - CLOCK_SKEW, |record| {
                seen.extend(self.identity.id(record).map(|id| (id, place(record), self.identity.is_copy(record))));
                if seen.0.len() == IDS_AT_ONCE {
                    count += self.store_seen(&mut seen)?;
                    self.progress.show(format_args!("read {count} records from Kafka"));
                }
                Ok(())
            });
            let exists = reading.with_context(|| format!("cannot read the topic {topic}"))?;
            if exists && self.is_compacted(&admin, &topic)? {
                compacted.push(topic);
            }
        }
        self.store_seen(&mut seen)?;
        Ok(compacted)
    }

    /// To resend what compaction has removed would put old values over newer ones.
    fn is_compacted(&self, admin: &Admin, topic: &str) -> Result<bool> {
        let answer = admin.topic_settings(&[topic])?.first().and_then(is_compacted);
        ensure!(
            answer.is_some() || !self.command.resend,
            "--resend must know whether {topic} is compacted, which takes an ACL that allows DescribeConfigs on it"
        );
        Ok(answer == Some(true))
    }

    fn store_seen(&self, seen: &mut Seen) -> Result<usize> {
        let (records, places, copies) = std::mem::take(seen);
        let insert = "INSERT INTO seen SELECT * FROM unnest($1::uuid[], $2::uuid[], $3::boolean[])";
        self.query(insert, &[&records, &places, &copies])?;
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
