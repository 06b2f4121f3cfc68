//! Holds the lease: renews it, acknowledges with it, and hears what has changed in the database.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::store::{News, Store};
use crate::failpoint::{self, Step};
use crate::monitor::Health;

const RENEWAL: Duration = Duration::from_secs(1);
/// Each acknowledgement is a commit in the database, so a busy relay makes no more than ten a second.
const MIN_INTERVAL: Duration = Duration::from_millis(100);
const LAST_REPORT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Lease {
    pub store: Arc<Store>,
    health: Arc<Health>,
    delivered: watch::Sender<i64>,
    news: watch::Receiver<News>,
    task: JoinHandle<()>,
}

impl Lease {
    pub fn keep(store: Store, health: &Arc<Health>, runtime: &Handle) -> Self {
        let (store, health) = (Arc::new(store), health.clone());
        let (delivered, mut to_acknowledge) = watch::channel(0);
        let (to_tell, news) = watch::channel(News::default());
        let task = runtime.spawn({
            let (store, health) = (store.clone(), health.clone());
            async move {
                loop {
                    let position = *to_acknowledge.borrow_and_update();
                    match store.report(position, health.problem().as_deref(), false).await {
                        Ok(news) => _ = to_tell.send_replace(news),
                        Err(error) => return health.fail_session(&error),
                    }
                    tokio::time::sleep(MIN_INTERVAL).await;
                    if tokio::time::timeout(RENEWAL - MIN_INTERVAL, to_acknowledge.changed()).await.is_ok() {
                        failpoint::pass(Step::BeforeAcknowledge);
                    }
                }
            }
        });
        Self { store, health, delivered, news, task }
    }

    pub fn acknowledge_soon(&self, position: i64) {
        self.delivered.send_if_modified(|delivered| std::mem::replace(delivered, position) != position);
    }

    /// Acknowledges now. It fails if the lease is lost.
    pub async fn confirm(&self) -> Result<News> {
        self.report(false).await
    }

    /// Has news only once for each report.
    pub fn take_news(&mut self) -> Option<News> {
        self.news.has_changed().unwrap_or(false).then(|| *self.news.borrow_and_update())
    }

    /// Acknowledges, leaves the problem for the status, and lets a standby take over at once.
    pub async fn release(mut self) {
        self.task.abort();
        _ = (&mut self.task).await;
        // If this fails, the lease ends with the connection, and Kafka has the cursor.
        _ = tokio::time::timeout(LAST_REPORT_TIMEOUT, self.report(true)).await;
    }

    async fn report(&self, releasing: bool) -> Result<News> {
        let position = *self.delivered.borrow();
        self.store.report(position, self.health.problem().as_deref(), releasing).await
    }
}
