//! Runs the queries that modules call by name, and caches their rows.

use std::collections::HashMap;
use std::error::Error;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::BytesMut;
use moka::sync::Cache;
use prometheus_client::metrics::counter::Counter;
use tokio::runtime::Handle;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{Format, IsNull, ToSql, Type, to_sql_checked};
use tokio_postgres::{Client, GenericClient};

use super::fault::Fault;
use super::limits::{Limits, in_bytes};
use crate::database::Database;
use crate::monitor::metrics::METRICS;

/// However many cores the relay has, lookups take no more connections than this.
const CONNECTIONS: usize = 4;

/// How long past a query's own time-out the database may stay silent.
const PATIENCE: Duration = Duration::from_secs(10);

/// About what the cache spends on an entry beside its text.
const ENTRY_BYTES: usize = 300;

pub trait Lookups: Send + Sync {
    /// The first row as a JSON object, if there is one.
    fn row(&self, name: String, key: String) -> Result<Option<String>, Fault>;
}

pub struct Definition {
    begin: String,
    select: String,
    ttl: Duration,
    timeout: Duration,
    hits: Counter,
    misses: Counter,
}

pub async fn read_definitions(
    client: &impl GenericClient,
) -> Result<HashMap<String, Definition>, tokio_postgres::Error> {
    let query = "SELECT name, format('SELECT left(outbox_lookups.%I($1)::text, $2)', name),
                        extract(epoch FROM ttl)::float8, extract(epoch FROM timeout)::float8
                 FROM outbox.lookups";
    let rows = client.query(query, &[]).await?;
    let definitions = rows.iter().map(|row| {
        let duration = |column| Duration::try_from_secs_f64(row.get(column)).unwrap_or_default();
        let milliseconds = duration(3).as_millis().max(2);
        // The shorter lock_timeout tells a table that a migration has locked from a query that is slow for this key.
        let begin = format!(
            "BEGIN READ ONLY; SET LOCAL statement_timeout = {milliseconds}; SET LOCAL lock_timeout = {}",
            milliseconds / 2
        );
        let (hits, misses) = (METRICS.lookup_hits.of(row.get(0)), METRICS.lookup_misses.of(row.get(0)));
        (row.get(0), Definition { begin, select: row.get(1), ttl: duration(2), timeout: duration(3), hits, misses })
    });
    Ok(definitions.collect())
}

#[derive(Clone)]
struct Cached {
    row: Option<Arc<str>>,
    read_at: Instant,
}

pub struct DatabaseLookups {
    definitions: HashMap<String, Definition>,
    cache: Cache<(String, String), Cached>,
    max_row_bytes: usize,
    connections: [Mutex<Option<Client>>; CONNECTIONS],
    database: Database,
    runtime: Handle,
}

impl DatabaseLookups {
    pub fn new(definitions: HashMap<String, Definition>, limits: &Limits, database: Database, runtime: Handle) -> Self {
        let weigh = |(name, key): &(String, String), cached: &Cached| {
            let bytes = ENTRY_BYTES + name.len() + key.len() + cached.row.as_deref().map_or(0, str::len);
            bytes.try_into().unwrap_or(u32::MAX)
        };
        Self {
            definitions,
            cache: Cache::builder().max_capacity(limits.lookup_cache.as_u64()).weigher(weigh).build(),
            max_row_bytes: in_bytes(limits.module_output),
            connections: Default::default(),
            database,
            runtime,
        }
    }

    fn read(&self, definition: &Definition, key: &str) -> Result<Option<String>, Fault> {
        let slot = rayon::current_thread_index().map_or(0, |index| (index + 1) % CONNECTIONS);
        let mut connection = self.connections[slot].lock().expect("a lookup does not panic");
        let client = connection.take().filter(|client| !client.is_closed());
        let exchange = async {
            let client = match client {
                Some(client) => client,
                None => self.database.connect().await.map_err(|error| Fault::Unavailable(format!("{error:#}")))?,
            };
            let result = self.query(&client, definition, key).await;
            *connection = Some(client);
            result.map_err(blame)
        };
        let row = self
            .runtime
            .block_on(async { tokio::time::timeout(definition.timeout + PATIENCE, exchange).await })
            .map_err(|_| Fault::Unavailable("the database does not answer".into()))??;
        if row.as_ref().is_some_and(|row| row.len() > self.max_row_bytes) {
            return Err(Fault::Crashed("its row is larger than --module-output".into()));
        }
        Ok(row)
    }

    /// The three statements are pipelined: one round trip.
    async fn query(
        &self,
        client: &Client,
        lookup: &Definition,
        key: &str,
    ) -> Result<Option<String>, tokio_postgres::Error> {
        let max_chars = i32::try_from(self.max_row_bytes.saturating_add(1)).unwrap_or(i32::MAX);
        let parameters: [(&(dyn ToSql + Sync), Type); 2] = [(&Untyped(key), Type::UNKNOWN), (&max_chars, Type::INT4)];
        let (begun, rows, ended) = tokio::join!(
            biased;
            client.batch_execute(&lookup.begin),
            client.query_typed(&lookup.select, &parameters),
            client.batch_execute("ROLLBACK"),
        );
        begun?;
        let row = rows?.first().and_then(|row| row.get(0));
        ended.map(|()| row)
    }
}

impl Lookups for DatabaseLookups {
    fn row(&self, name: String, key: String) -> Result<Option<String>, Fault> {
        let Some(definition) = self.definitions.get(&name) else {
            return Err(Fault::Crashed(format!("lookup {name:?} does not exist; outbox.create_lookup() declares one")));
        };
        let entry = (name, key);
        if let Some(cached) = self.cache.get(&entry).filter(|cached| cached.read_at.elapsed() < definition.ttl) {
            definition.hits.inc();
            return Ok(cached.row.as_deref().map(str::to_owned));
        }
        definition.misses.inc();
        let read_at = Instant::now();
        let row = self.read(definition, &entry.1).map_err(|mut fault| {
            let (Fault::Rejected(reason) | Fault::Crashed(reason) | Fault::Unavailable(reason)) = &mut fault;
            reason.insert_str(0, &format!("lookup {} failed: ", entry.0));
            fault
        })?;
        if !definition.ttl.is_zero() {
            self.cache.insert(entry, Cached { row: row.as_deref().map(Arc::from), read_at });
        }
        Ok(row)
    }
}

/// An event is blamed only for what its key can cause. Outages, locks, missing tables and privileges make it wait.
fn blame(error: tokio_postgres::Error) -> Fault {
    let Some(refusal) = error.as_db_error() else {
        return Fault::Unavailable(format!("{:#}", anyhow::Error::new(error)));
    };
    // Cardinality, data, a domain's constraint, a write, a routine's own error, a program limit, PL/pgSQL's RAISE.
    let key_may_cause = ["21", "22", "23", "25", "2F", "38", "39", "54", "P0"].contains(&&refusal.code().code()[..2]);
    if key_may_cause || *refusal.code() == SqlState::QUERY_CANCELED {
        Fault::Crashed(refusal.message().into())
    } else {
        Fault::Unavailable(refusal.message().into())
    }
}

/// Text that the server reads as whichever type the query wants.
#[derive(Debug)]
struct Untyped<'a>(&'a str);

impl ToSql for Untyped<'_> {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn Error + Sync + Send>> {
        out.extend_from_slice(self.0.as_bytes());
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        Format::Text
    }

    to_sql_checked!();
}
