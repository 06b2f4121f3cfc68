//! The relay's settings, prepared statements and lease belong to one backend, so it must keep that backend.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio_postgres::{Client, SimpleQueryMessage};

use crate::database::Database;
use crate::misfit::Misfit;

const ROUNDS: usize = 3;
const TIMEOUT: Duration = Duration::from_secs(15);

/// A pooler hides itself well, but it shows when two connections take turns: they share a backend, or change theirs.
pub async fn refuse_transaction_pooling(database: &Database) -> Result<()> {
    let clients = [database.connect().await?, database.connect().await?];
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        rounds.push([backend(&clients[0]).await?, backend(&clients[1]).await?]);
    }
    if rounds.iter().all(|backends| *backends == rounds[0] && backends[0] != backends[1]) {
        return Ok(());
    }
    Err(Misfit(
        "the database URL leads to a transaction pooler, such as PgBouncer, and the relay needs a direct connection; \
         give it PostgreSQL's own host and port"
            .into(),
    )
    .into())
}

/// Asks in a way that every pooler passes on, and that leaves nothing in the backend.
async fn backend(client: &Client) -> Result<String> {
    let answer = tokio::time::timeout(TIMEOUT, client.simple_query("SELECT pg_catalog.pg_backend_pid()")).await;
    let messages = answer.context("PostgreSQL does not answer")?.context("a call to PostgreSQL failed")?;
    let pid = messages.iter().find_map(|message| match message {
        SimpleQueryMessage::Row(row) => row.get(0),
        _ => None,
    });
    Ok(pid.context("PostgreSQL returned no row")?.to_owned())
}
