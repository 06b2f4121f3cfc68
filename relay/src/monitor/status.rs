//! Reads `outbox.status`.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Map, Value};
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;

use crate::database::Database;

const READ_TIMEOUT: Duration = Duration::from_secs(5);

/// The view's columns by name, with `oldest_pending_age` in seconds.
#[derive(Clone, serde::Serialize)]
pub struct Status(Map<String, Value>);

impl Status {
    pub fn text(&self, column: &str) -> Option<&str> {
        self.0.get(column)?.as_str()
    }

    /// NULL is zero.
    pub fn number(&self, column: &str) -> f64 {
        self.0.get(column).and_then(Value::as_f64).unwrap_or_default()
    }

    pub fn state(&self) -> &str {
        self.text("state").unwrap_or_default()
    }
}

/// Keeps its connection for as long as that works.
pub struct StatusReader {
    database: Database,
    client: Option<Client>,
}

impl StatusReader {
    pub fn new(database: &Database) -> Self {
        Self { database: database.clone(), client: None }
    }

    pub async fn read(&mut self) -> Result<Status> {
        let client = match self.client.take().filter(|client| !client.is_closed()) {
            Some(client) => client,
            None => self.database.connect().await?,
        };
        let status = tokio::time::timeout(READ_TIMEOUT, query(&client)).await.context("PostgreSQL does not answer")?;
        self.client = Some(client);
        status.map_err(|error| {
            let advice = match error.code() {
                Some(&SqlState::UNDEFINED_TABLE) => "this database has no outbox; run CREATE EXTENSION outbox",
                Some(&SqlState::INSUFFICIENT_PRIVILEGE) => "this user lacks a role; GRANT outbox_monitor TO it",
                _ => "cannot read outbox.status from PostgreSQL",
            };
            anyhow::Error::new(error).context(advice)
        })
    }
}

async fn query(client: &Client) -> Result<Status, tokio_postgres::Error> {
    // The server gives up first, so that readings that wait for a lock do not pile up.
    let sql = "SELECT to_json(status), extract(epoch FROM oldest_pending_age)::float8 FROM outbox.status";
    let (begun, row, ended) = tokio::join!(
        biased;
        client.batch_execute("BEGIN; SET LOCAL statement_timeout = '4s'"),
        client.query_typed_one(sql, &[]),
        client.batch_execute("ROLLBACK"),
    );
    let row = begun.and(ended).and(row)?;
    let Value::Object(mut columns) = row.get(0) else { unreachable!("a row is an object") };
    columns.insert("oldest_pending_age".into(), row.get::<_, Option<f64>>(1).into());
    Ok(Status(columns))
}
