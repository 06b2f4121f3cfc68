//! `DROP DATABASE` waits until every process of the server has answered an interrupt, wherever that one is waiting.

use super::*;

async fn drop_another_database(stack: &Stack) {
    let session = stack.db.connect().await;
    session.run("SET statement_timeout = '60s'; SET synchronous_commit = local").await;
    session.run("CREATE DATABASE other").await;
    session.run("DROP DATABASE other").await;
}

async fn worker_waits_for_a_lock(stack: &Stack, worker: &str) {
    let sql = format!("SELECT wait_event_type = 'Lock' FROM pg_stat_activity WHERE backend_type = '{worker}'");
    stack.db.wait_for(&sql).await;
}

#[tokio::test]
async fn no_wait_of_a_worker_or_a_relay_holds_up_drop_database() {
    let stack = Stack::start().await;
    let _relay = stack.relay().spawn();
    emit(&stack.db, "1", 1).await;
    status(&stack, "state = 'ok' AND reader = 'decoder' AND pending_events = 0").await;
    drop_another_database(&stack).await;

    let blocker = stack.db.connect().await;
    blocker.run("BEGIN; LOCK outbox._batches IN SHARE MODE").await;
    emit(&stack.db, "1", 1).await;
    worker_waits_for_a_lock(&stack, "outbox keeper").await;
    drop_another_database(&stack).await;
    blocker.run("ROLLBACK").await;

    // A new slot waits for every open transaction.
    blocker.run("BEGIN; SELECT pg_current_xact_id()").await;
    stack.postgres.signal_backend("outbox keeper", "TERM").await;
    worker_waits_for_a_lock(&stack, "outbox decoder").await;
    drop_another_database(&stack).await;
    blocker.run("ROLLBACK").await;

    stack.postgres.set("synchronous_standby_names", "absent").await;
    stack.db.run("SET synchronous_commit = local; SELECT ledger.emit('Order', '1', 'Changed', '1')").await;
    status(&stack, "problem LIKE '%synchronous standby%'").await;
    drop_another_database(&stack).await;
    stack.postgres.set("synchronous_standby_names", "").await;
    assert_exactly_once(&stack).await;

    stack.postgres.set("outbox.workers", "off").await;
    status(&stack, "reader IS NULL").await;
    drop_another_database(&stack).await;
}
