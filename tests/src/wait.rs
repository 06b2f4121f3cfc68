//! Waits with deadlines.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

/// Long enough for a heavily loaded machine. Only a failing test waits for all of it.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Waits until `condition` holds: `eventually("the slot is gone", async || ...).await`.
pub async fn eventually(what: &str, condition: impl AsyncFnMut() -> bool) {
    eventually_within(PATIENCE, what, condition).await;
}

pub async fn eventually_within(patience: Duration, what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    let poll = async {
        while !condition().await {
            sleep((start.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(250))).await;
        }
    };
    timeout(patience, poll).await.unwrap_or_else(|_| panic!("waited {patience:?} in vain until {what}"));
}

/// Fails a step that hangs.
pub async fn in_time<T>(what: &str, step: impl Future<Output = T>) -> T {
    timeout(PATIENCE, step).await.unwrap_or_else(|_| panic!("waited {PATIENCE:?} in vain for {what}"))
}
