//! Has PostgreSQL index closed partitions, on a connection of its own so that delivery never waits for it.

use std::time::Duration;

use anyhow::Result;

use crate::database::Database;

const INTERVAL: Duration = Duration::from_secs(30);

pub async fn keep_indexing(database: Database) {
    loop {
        // An outage is the session's to report, and a missing index only makes `outbox.trace()` slower.
        if let Err(error) = index_all(&database).await {
            tracing::debug!("cannot index closed partitions: {error:#}");
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn index_all(database: &Database) -> Result<()> {
    let client = database.connect().await?;
    client.batch_execute("SET synchronous_commit = local; SET statement_timeout = 0").await?;
    while client.query_one("SELECT outbox._index_segment()", &[]).await?.get(0) {}
    Ok(())
}
