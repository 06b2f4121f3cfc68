//! The relay's calls to the database, as sql/60_relay.sql and sql/61_relay_dead_letters.sql define them.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result};
use outbox_batch::{Entries, PROTOCOL_VERSION, Payload};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Row, Statement};
use uuid::Uuid;

use crate::core::cursor::Cursor;
use crate::core::failure::Failure;
use crate::core::holds::Holds;
use crate::core::sift::Placed;
use crate::database::Database;
use crate::event_row::{EVENT_COLUMNS, event_of};
use crate::kafka::Delivery;
use crate::misfit::Misfit;
use crate::monitor::Cause;

/// No call waits long in the server, so a later answer means a dead connection.
const CALL_TIMEOUT: Duration = Duration::from_secs(15);
const FETCH_BYTES: i32 = 2 << 20;
const ROUND_EVENTS: i32 = 4096;

/// One connection, whose calls all carry one lease.
pub struct Store {
    client: Client,
    lease: Uuid,
    statements: Mutex<HashMap<String, Statement>>,
}

pub enum Acquired {
    Lease { stream: Uuid, server: String },
    Standby(String),
}

#[derive(Clone, Copy, Default)]
pub struct News {
    pub chain_version: i64,
    pub has_retries: bool,
}

pub struct Batch {
    pub end_position: i64,
    pub id: Uuid,
    /// The version of the module chain when the batch had been chosen.
    pub chain_version: i64,
    pub fetched_at: Instant,
    row: Row,
}

impl Batch {
    /// How long before it was fetched its first transaction committed.
    pub fn age(&self) -> Duration {
        Duration::try_from_secs_f64(self.row.get("age_seconds")).unwrap_or_default()
    }

    pub fn unpack(&self) -> Result<Entries> {
        Entries::unpack(self.row.get("body")).with_context(|| format!("cannot read the batch at {}", self.end_position))
    }
}

/// A dead letter that is released for a retry.
pub struct Letter(Row);

impl Letter {
    pub fn chain_version(&self) -> i64 {
        self.0.get("chain_version")
    }

    pub fn placed(&self) -> Placed<'_> {
        (self.0.get("position"), event_of(&self.0))
    }
}

impl Store {
    pub async fn connect(database: &Database, lease: Uuid) -> Result<Self> {
        let store = Self { client: database.connect().await?, lease, statements: Mutex::default() };
        // A commit that waited for a standby could not be interrupted. `await_standbys` can.
        let settings = "SELECT set_config('default_transaction_isolation', 'read committed', false),
                            set_config('synchronous_commit', 'local', false), set_config('statement_timeout', '14s', false),
                            (SELECT extversion FROM pg_extension WHERE extname = 'outbox'), current_database()::text";
        let row = store.one(settings, &[]).await?;
        let (version, name): (Option<&str>, &str) = (row.get(3), row.get(4));
        let version = version.ok_or_else(|| {
            Misfit(format!("the database {name:?} has no outbox extension; run CREATE EXTENSION outbox"))
        })?;
        // The server too must notice a dead peer, or its backend would keep a snapshot and a connection slot.
        let keepalives =
            "SELECT set_config('tcp_keepalives_idle', '10', false), set_config('tcp_keepalives_interval', '5', false),
                              set_config('tcp_user_timeout', '30s', false)";
        store.one(keepalives, &[]).await?;
        let protocol: i32 = store.one("SELECT outbox._protocol()", &[]).await.map_err(name_missing_role)?.get(0);
        if protocol != PROTOCOL_VERSION {
            let own = env!("CARGO_PKG_VERSION");
            let versions =
                format!("the extension {version} has protocol {protocol}, and this relay {own} has {PROTOCOL_VERSION}");
            return Err(Misfit(format!("version mismatch: {versions}; install both from one release")).into());
        }
        Ok(store)
    }

    async fn call(&self, sql: &str, arguments: &[&(dyn ToSql + Sync)]) -> Result<Vec<Row>> {
        let statements = || self.statements.lock().expect("no holder of the lock panics");
        let calling = async {
            let prepared = statements().get(sql).cloned();
            let statement = match prepared {
                Some(statement) => statement,
                None => {
                    let statement = self.client.prepare(sql).await?;
                    statements().insert(sql.to_owned(), statement.clone());
                    statement
                }
            };
            self.client.query(&statement, arguments).await
        };
        let answer = tokio::time::timeout(CALL_TIMEOUT, calling).await.context("PostgreSQL does not answer")?;
        answer.context("a call to PostgreSQL failed")
    }

    async fn one(&self, sql: &str, arguments: &[&(dyn ToSql + Sync)]) -> Result<Row> {
        self.call(sql, arguments).await?.pop().context("PostgreSQL returned no row")
    }

    pub async fn acquire(&self, name: &str) -> Result<Acquired> {
        let row = self.one("SELECT * FROM outbox._acquire($1, $2)", &[&self.lease, &name.as_bytes()]).await?;
        Ok(match row.get("standby_reason") {
            Some(reason) => Acquired::Standby(reason),
            None => Acquired::Lease { stream: row.get("stream_id"), server: row.get("server") },
        })
    }

    /// The position and its batch to go on from, given Kafka's cursor.
    pub async fn resume(&self, cursor: Option<&Cursor>) -> Result<(i64, Option<Uuid>)> {
        let (position, batch, round) =
            (cursor.map(|c| c.position), cursor.and_then(|c| c.batch), cursor.and_then(|c| c.round));
        let (sql, parked) = ("SELECT * FROM outbox._resume($1, $2, $3, $4, $5)", cursor.map(|c| c.parked));
        let row = self.one(sql, &[&self.lease, &position, &batch, &round, &parked]).await?;
        if let Some(warning) = row.get::<_, Option<&str>>("warning") {
            tracing::warn!("{warning}");
        }
        Ok((row.get("resume_position"), row.get("resume_batch")))
    }

    pub async fn report(&self, delivered: i64, problem: Option<&str>, releasing: bool) -> Result<News> {
        let sql = "SELECT * FROM outbox._report($1, $2, $3, $4, $5)";
        let cause = problem.map(|problem| Cause::of(problem).name());
        let row = self.one(sql, &[&self.lease, &delivered, &problem.map(str::as_bytes), &releasing, &cause]).await?;
        Ok(News { chain_version: row.get("chain_version"), has_retries: row.get("has_retries") })
    }

    /// With no position, the newest batch. At least once, batches come before they are flushed.
    pub async fn fetch(&self, after: Option<i64>, wait_milliseconds: i32, delivery: Delivery) -> Result<Vec<Batch>> {
        let (sql, durable) = ("SELECT * FROM outbox._fetch($1, $2, $3, $4, $5)", delivery == Delivery::ExactlyOnce);
        let rows = self.call(sql, &[&self.lease, &after, &FETCH_BYTES, &wait_milliseconds, &durable]).await?;
        let batch = |row: Row| Batch {
            end_position: row.get("end_position"),
            id: row.get("id"),
            chain_version: row.get("chain_version"),
            fetched_at: Instant::now(),
            row,
        };
        Ok(rows.into_iter().map(batch).collect())
    }

    /// Whether what was written so far would survive a failover.
    pub async fn await_standbys(&self) -> Result<bool> {
        Ok(self.one("SELECT outbox._await_standbys(500)", &[]).await?.get(0))
    }

    /// Leaves a notice in the status if a topic had another count before.
    pub async fn note_partitions(&self, counts: &[(String, i32)]) -> Result<()> {
        if counts.is_empty() {
            return Ok(());
        }
        let (topics, partitions) = (column(counts, |(topic, _)| topic), column(counts, |(_, count)| count));
        let row = self.one("SELECT outbox._note_partitions($1, $2, $3)", &[&self.lease, &topics, &partitions]).await?;
        row.get::<_, Option<&str>>(0).inspect(|notice| tracing::warn!("{notice}"));
        Ok(())
    }

    pub async fn holds(&self) -> Result<Holds> {
        let mut holds = Holds::default();
        for row in self.call("SELECT * FROM outbox._held_aggregates($1)", &[&self.lease]).await? {
            holds.insert(row.get(0), row.get(1));
        }
        Ok(holds)
    }

    pub async fn park(&self, events: &[Placed<'_>]) -> Result<()> {
        let json = |payload| if let Payload::Json(json) = payload { str::from_utf8(json).map(Some) } else { Ok(None) };
        let payloads = events.iter().map(|(_, event)| json(event.payload)).collect::<Result<Vec<_>, _>>()?;
        let sql = "SELECT outbox._park($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)";
        let arguments: [&(dyn ToSql + Sync); _] = [
            &self.lease,
            &column(events, |(position, _)| position),
            &column(events, |(_, event)| event.id),
            &column(events, |(_, event)| event.aggregate_type),
            &column(events, |(_, event)| event.aggregate_id),
            &column(events, |(_, event)| event.event_type),
            &payloads,
            &column(events, |(_, event)| if let Payload::Bytes(bytes) = event.payload { Some(bytes) } else { None }),
            &column(events, |(_, event)| event.headers),
            &column(events, |(_, event)| event.schema_version),
            &column(events, |(_, event)| UNIX_EPOCH + Duration::from_micros(event.created_at.unsigned_abs())),
        ];
        self.call(sql, &arguments).await.map(drop)
    }

    pub async fn blame(&self, failures: &[(i64, Failure)]) -> Result<()> {
        let arguments: [&(dyn ToSql + Sync); _] = [
            &self.lease,
            &column(failures, |(position, _)| position),
            &column(failures, |(_, failure)| failure.error.as_bytes()),
            &column(failures, |(_, failure)| failure.module.as_ref().map(|(name, _)| name)),
            &column(failures, |(_, failure)| failure.module.as_ref().map(|(_, version)| version)),
            &column(failures, |(_, failure)| failure.attempts),
        ];
        self.call("SELECT outbox._blame($1, $2, $3, $4, $5, $6)", &arguments).await.map(drop)
    }

    pub async fn release(&self, positions: &[i64]) -> Result<()> {
        self.call("SELECT outbox._release($1, $2)", &[&self.lease, &positions]).await.map(drop)
    }

    pub async fn take_retries(&self) -> Result<Vec<Letter>> {
        let retries = "(SELECT (letter).*, chain_version FROM outbox._take_retries($1, $2, $3)) AS retries";
        let sql = format!("SELECT position, chain_version, {EVENT_COLUMNS} FROM {retries}");
        Ok(self.call(&sql, &[&self.lease, &ROUND_EVENTS, &FETCH_BYTES]).await?.into_iter().map(Letter).collect())
    }

    pub async fn mark_round(&self, round: Uuid, sent: &[i64]) -> Result<()> {
        self.call("SELECT outbox._mark_round($1, $2, $3)", &[&self.lease, &round, &sent]).await.map(drop)
    }

    pub async fn finish_round(&self, round: Uuid) -> Result<()> {
        self.call("SELECT outbox._finish_round($1, $2)", &[&self.lease, &round]).await.map(drop)
    }
}

fn column<'a, R, T>(rows: &'a [R], field: impl Fn(&'a R) -> T) -> Vec<T> {
    rows.iter().map(field).collect()
}

fn name_missing_role(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref().and_then(tokio_postgres::Error::code) {
        Some(&SqlState::INSUFFICIENT_PRIVILEGE) => {
            Misfit("the relay's user lacks its role; run GRANT outbox_relay TO that user".into()).into()
        }
        _ => error,
    }
}
