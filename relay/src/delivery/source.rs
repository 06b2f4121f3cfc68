//! Fetches batches ahead of the thread that delivers them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::store::{Batch, Store};
use crate::kafka::Delivery;
use crate::monitor::Health;

/// Each fetch is a few megabytes at most, so this bounds the memory that a backlog takes.
const FETCHES_AHEAD: usize = 2;
const WAIT_MILLISECONDS: i32 = 1000;
/// While delivery is paused, a fetch comes back empty at once.
const MIN_EMPTY_FETCH: Duration = Duration::from_millis(200);

pub struct Source {
    fetched: mpsc::Receiver<Vec<Batch>>,
    task: JoinHandle<()>,
}

impl Source {
    pub fn start(store: Store, mut after: i64, delivery: Delivery, health: &Arc<Health>, runtime: &Handle) -> Self {
        let (sender, fetched) = mpsc::channel(FETCHES_AHEAD);
        let health = health.clone();
        let task = runtime.spawn(async move {
            // Room comes first, so that all that piles up meanwhile arrives in one fetch.
            while let Ok(room) = sender.reserve().await {
                let next_try = Instant::now() + MIN_EMPTY_FETCH;
                match store.fetch(Some(after), WAIT_MILLISECONDS, delivery).await {
                    Ok(batches) => match batches.last() {
                        Some(last) => {
                            after = last.end_position;
                            room.send(batches);
                        }
                        None => tokio::time::sleep_until(next_try).await,
                    },
                    Err(error) => return health.fail_session(&error),
                }
            }
        });
        Self { fetched, task }
    }

    /// Empty if nothing arrives in time.
    pub async fn next(&mut self, wait: Duration) -> Result<Vec<Batch>> {
        if wait.is_zero() {
            return Ok(self.fetched.try_recv().unwrap_or_default());
        }
        match tokio::time::timeout(wait, self.fetched.recv()).await {
            Ok(None) => bail!("fetching has stopped"),
            fetched => Ok(fetched.ok().flatten().unwrap_or_default()),
        }
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        self.task.abort();
    }
}
