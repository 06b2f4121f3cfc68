//! The stored events that `outbox replay` and `outbox verify` work on.
//!
//! They are listed in a temporary table and taken a few at a time, so neither the command's memory nor a
//! transaction's length grows with their number.

use std::num::NonZeroU32;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use tokio_postgres::Client;

use crate::database::Database;

const MAX_COPIES_AT_ONCE: u32 = 1000;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Filter {
    /// Only events of this aggregate type
    #[arg(long, value_name = "TYPE")]
    pub aggregate_type: Option<String>,
    /// Only events with this aggregate id
    #[arg(long, value_name = "ID")]
    pub aggregate_id: Option<String>,
    /// Only events of this event type
    #[arg(long, value_name = "TYPE")]
    pub event_type: Option<String>,
}

#[derive(clap::Args)]
pub struct Selection {
    #[command(flatten)]
    pub database: Database,
    /// Events emitted from this time on: a timestamp, or how long ago, such as 90m
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    since: String,
    /// And before this time
    #[arg(long, value_name = "TIME", default_value = "now")]
    until: String,
    #[command(flatten)]
    filter: Filter,
}

/// A connection that has the table `chosen (number, place, state)`, numbered in commit order.
pub struct Chosen {
    pub client: Client,
}

impl Selection {
    pub async fn choose(&self) -> Result<Chosen> {
        let client = self.database.connect().await?;
        client.batch_execute("SET default_transaction_isolation = 'read committed'; SET statement_timeout = 0").await?;
        let (since, until) = (timestamp(&client, &self.since).await?, timestamp(&client, &self.until).await?);
        let Filter { aggregate_type, aggregate_id, event_type } = &self.filter;
        let sql = "CREATE TEMPORARY TABLE chosen AS SELECT (place).number, place, state
                   FROM outbox._choose_events($1::text::timestamptz, $2::text::timestamptz, $3, $4, $5)";
        let chosen = client.execute(sql, &[&since, &until, aggregate_type, aggregate_id, event_type]).await;
        chosen.context("cannot choose the events, which takes the role outbox_admin")?;
        client.batch_execute("ALTER TABLE chosen ADD PRIMARY KEY (number); ANALYZE chosen (number, state)").await?;
        Ok(Chosen { client })
    }
}

/// By the database's clock, which is the one that events are stamped with.
async fn timestamp(client: &Client, text: &str) -> Result<String> {
    let row = match humantime::parse_duration(text) {
        Ok(ago) => client.query_one("SELECT (now() - make_interval(secs => $1))::text", &[&ago.as_secs_f64()]).await,
        Err(_) => client.query_one("SELECT $1::text::timestamptz::text", &[&text]).await,
    };
    Ok(row.with_context(|| format!("{text:?} is neither a timestamp nor a duration such as 90m"))?.get(0))
}

impl Chosen {
    pub async fn count(&self) -> Result<i64> {
        Ok(self.client.query_one("SELECT count(*) FROM chosen", &[]).await?.get(0))
    }

    /// Appends copies of the events that are left in `chosen` to the stream, and returns how many.
    pub async fn copy(&self, topic: Option<&str>, rate: Option<NonZeroU32>) -> Result<i64> {
        let sql = "SELECT max(number), count(*), outbox._copy_events(array_agg(place), $3, $4)
                   FROM (SELECT * FROM chosen WHERE number > $1 ORDER BY number LIMIT $2) AS next";
        let at_once = i64::from(rate.map_or(MAX_COPIES_AT_ONCE, |rate| (rate.get() / 10).clamp(1, MAX_COPIES_AT_ONCE)));
        let (total, replayed_at, began) = (self.count().await?, SystemTime::now(), tokio::time::Instant::now());
        let (mut progress, mut last, mut taken, mut copied) = (Progress::default(), 0_i64, 0, 0);
        while taken < total {
            if let Some(rate) = rate {
                tokio::time::sleep_until(began + Duration::from_secs(taken as u64) / rate.get()).await;
            }
            let row = self.client.query_one(sql, &[&last, &at_once, &replayed_at, &topic]).await;
            let row = row.with_context(|| format!("stopped after {copied} of {total} events"))?;
            (last, taken, copied) = (row.get(0), taken + row.get::<_, i64>(1), copied + row.get::<_, i64>(2));
            progress.show(format_args!("queued {taken} of {total} events"));
        }
        let gone = total - copied;
        ensure!(gone == 0, "{copied} events are queued, and {gone} were erased, moved or dropped before their turn");
        Ok(copied)
    }
}

/// Logs now and then, so a quick command says nothing.
pub struct Progress(Instant);

impl Default for Progress {
    fn default() -> Self {
        Self(Instant::now())
    }
}

impl Progress {
    pub fn show(&mut self, message: std::fmt::Arguments) {
        if self.0.elapsed() >= PROGRESS_INTERVAL {
            tracing::info!("{message}");
            self.0 = Instant::now();
        }
    }
}
