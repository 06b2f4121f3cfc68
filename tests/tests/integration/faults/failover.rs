//! A synchronous standby takes over, or goes away.

use super::*;

async fn fail_over(relay_lags: bool) {
    let mut stack = Stack::start().await;
    let standby = stack.postgres.synchronous_standby("second").await;
    let _relays = [relay_for_both(&stack, &standby), relay_for_both(&stack, &standby)];
    let url = format!(
        "postgres://postgres@{},{}/postgres?target_session_attrs=read-write",
        stack.postgres.port, standby.port
    );
    let load = outbox_tests::Load::on(Database { url }).pause(Duration::from_millis(scale(30, 3)));
    let writers = load.start().await;
    emit_dead_letter(&stack).await;
    writers.advance(scale(300, 20_000)).await;
    stack.caught_up().await;
    if relay_lags {
        // Some events are in batches, and some only in the table.
        stack.db.run("SELECT outbox.pause()").await;
        writers.advance(300).await;
        stack.postgres.set("outbox.workers", "off").await;
        writers.advance(300).await;
    }
    stack.postgres.kill().await;
    standby.promote().await;
    stack.switch_to(standby);
    if relay_lags {
        stack.db.run("SELECT outbox.resume()").await;
    }
    stack.caught_up().await;
    writers.stop().await;
    deliver_dead_letter(&stack).await;
    assert_exactly_once(&stack).await;
    assert_eq!(stack.db.text("SELECT notice FROM outbox.status").await, "");
}

#[tokio::test]
async fn a_synchronous_standby_takes_over() {
    fail_over(false).await;
}

#[tokio::test]
async fn a_synchronous_standby_takes_over_while_delivery_lags() {
    fail_over(true).await;
}

#[tokio::test]
async fn nothing_that_the_synchronous_standby_lacks_is_published() {
    let mut stack = Stack::start().await;
    let mut standby = stack.postgres.synchronous_standby("second").await;
    let _relay = relay_for_both(&stack, &standby);
    emit(&stack.db, "replicated", 5).await;
    stack.drained().await;
    standby.stop().await;

    // Commits that are visible here alone: one that did not ask to wait, and one whose wait was cancelled.
    stack.db.run("SET synchronous_commit = local; SELECT ledger.emit('Order', 'local', 'Changed', '1')").await;
    let cancel = "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    tokio::join!(emit(&stack.db, "cancelled", 1), stack.db.wait_for(cancel));
    for _ in 0..2 {
        stack.db.wait_for("SELECT max(end_position) = 7 FROM outbox._batches").await;
        status(&stack, "state = 'stalled' AND problem LIKE '%synchronous standby%' AND relay IS NOT NULL").await;
        // Two heartbeats later, the relay has had every chance to fetch.
        let topic = state_topic(&stack).await;
        let heartbeats = stack.kafka.read(&topic).await.len();
        eventually("the relay goes on", async || stack.kafka.read(&topic).await.len() >= heartbeats + 2).await;
        assert_eq!(stack.records(Isolation::ReadUncommitted).await.len(), 5);
        stack.postgres.restart().await;
    }

    stack.postgres.kill().await;
    standby.start_again().await;
    standby.promote().await;
    stack.switch_to(standby);
    emit(&stack.db, "after", 5).await;
    assert_exactly_once(&stack).await;
}
