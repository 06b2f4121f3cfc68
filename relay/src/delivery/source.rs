//! Fetches batches ahead of the thread that delivers them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::Health;
use super::store::{Batch, Store};

/// Each fetch is a few megabytes at most, so this bounds the memory that a backlog takes.
const FETCHES_AHEAD: usize = 2;
const WAIT_MILLISECONDS: i32 = 1000;

pub struct Source {
    fetched: mpsc::Receiver<Vec<Batch>>,
    task: JoinHandle<()>,
}

impl Source {
    pub fn start(store: Store, mut after: i64, health: &Arc<Health>, runtime: &Handle) -> Self {
        let (sender, fetched) = mpsc::channel(FETCHES_AHEAD);
        let health = health.clone();
        let task = runtime.spawn(async move {
            // Room comes first, so that all that piles up meanwhile arrives in one fetch.
            while let Ok(room) = sender.reserve().await {
                match store.fetch(Some(after), WAIT_MILLISECONDS).await {
                    Ok(batches) => {
                        if let Some(last) = batches.last() {
                            after = last.end_position;
                            room.send(batches);
                        }
                    }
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
