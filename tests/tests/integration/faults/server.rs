//! PostgreSQL and its workers crash, restart and change their settings.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use outbox_tests::{environment, run, scratch_dir};

use super::*;

const WORKERS: [&str; 3] = ["outbox decoder", "outbox keeper", "outbox launcher"];

async fn decodes_again(stack: &Stack) {
    status(stack, "reader = 'decoder'").await;
    stack.caught_up().await;
}

#[tokio::test]
async fn each_worker_is_terminated_and_killed() {
    let stack = Stack::start().await;
    let (_relay, writers) = (stack.relay().spawn(), writers(&stack).await);
    for worker in WORKERS.repeat(scale(1, 3)) {
        decodes_again(&stack).await;
        let pid = stack.postgres.signal_backend(worker, "TERM").await;
        let replaced = format!("SELECT pid <> {pid} FROM pg_stat_activity WHERE backend_type = '{worker}'");
        stack.db.wait_for(&replaced).await;
        decodes_again(&stack).await;
        stack.postgres.crash_backend(worker).await;
    }
    decodes_again(&stack).await;
    writers.stop().await;
    assert_exactly_once(&stack).await;
}

#[tokio::test]
async fn the_server_crashes_restarts_and_changes_its_settings() {
    let mut stack = Stack::start().await;
    let (_relay, writers) = (stack.relay().spawn(), writers(&stack).await);
    for _ in 0..scale(1, 3) {
        decodes_again(&stack).await;
        stack.postgres.crash().await;
        decodes_again(&stack).await;
        stack.postgres.restart().await;
        decodes_again(&stack).await;

        stack.postgres.set("outbox.workers", "off").await;
        status(&stack, "state = 'workers_off' AND reader IS NULL AND pending_events > 100").await;
        stack.postgres.set("outbox.workers", "on").await;
        decodes_again(&stack).await;

        stack.postgres.configure("wal_level", "replica");
        stack.postgres.restart().await;
        status(&stack, "reader = 'table' AND reader_reason = 'wal_level is not logical'").await;
        stack.caught_up().await;
        stack.postgres.configure("wal_level", "logical");
        stack.postgres.restart().await;
    }
    decodes_again(&stack).await;
    writers.stop().await;
    assert_exactly_once(&stack).await;
}

/// A prepared transaction has its id, its time and its stamp long before it commits.
#[tokio::test]
async fn an_early_transaction_that_commits_late_is_not_passed_over() {
    for wal_level in ["logical", "replica"] {
        let mut stack = Stack::with(Postgres::options().set("wal_level", wal_level)).await;
        let _relay = stack.relay().spawn();
        emit(&stack.db, "first", 1).await;
        for crashes in [false, true] {
            stack
                .db
                .run("BEGIN; SELECT ledger.emit('Order', 'late', 'Changed', '5'); PREPARE TRANSACTION 'late'")
                .await;
            emit(&stack.db, "prompt", 1).await;
            stack.drained().await;
            if crashes {
                stack.postgres.crash().await;
                emit(&stack.db, "prompt", 1).await;
            }
            assert_exactly_once(&stack).await;
            stack.db.run("COMMIT PREPARED 'late'").await;
            assert_exactly_once(&stack).await;
        }
    }
}

#[tokio::test]
async fn payloads_that_json_libraries_mangle_pass_both_readers() {
    const PAYLOAD: &str = r#"{"a": [], "b": null, "c": {}, "n": 123456789012345678901234567890, "x": 0.10}"#;
    for (wal_level, reader) in [("logical", "decoder"), ("replica", "table")] {
        let stack = Stack::with(Postgres::options().set("wal_level", wal_level)).await;
        let _relay = stack.relay().spawn();
        status(&stack, &format!("reader = '{reader}'")).await;
        for payload_type in ["text", "json", "jsonb"] {
            stack.db.run(&format!("SELECT outbox.emit('Order', 1, 'Changed', '{PAYLOAD}'::{payload_type})")).await;
        }
        assert_eq!(stack.delivered().await.iter().map(|record| record.text()).collect::<Vec<_>>(), [PAYLOAD; 3]);
    }
}

#[tokio::test]
async fn the_library_is_reinstalled_while_it_is_loaded() {
    let stack = Stack::start().await;
    let (_relay, writers) = (stack.relay().spawn(), writers(&stack).await);
    stack.caught_up().await;
    let folder = stack.postgres.run_tool("pg_config", &["--pkglibdir"]).await;
    let library = format!("{}/outbox.so", folder.trim());
    let (loaded, original) = (fs::File::open(&library).unwrap(), fs::read(&library).unwrap());

    // Other tests start servers from this installation, so the new file works like the old one.
    let scratch = scratch_dir();
    for contents in [[&original[..], b"another build"].concat(), original] {
        let build = scratch.path().join("outbox.so");
        fs::write(&build, contents).unwrap();
        let mut install = Command::new(environment::in_checkout("scripts/install-extension"));
        install.arg(build).arg(folder.trim()).arg(stack.postgres.run_tool("pg_config", &["--sharedir"]).await.trim());
        run(install).await.success();
        assert_ne!(fs::metadata(&library).unwrap().ino(), loaded.metadata().unwrap().ino(), "it was written in place");
        stack.caught_up().await;
    }
    writers.stop().await;
    assert_exactly_once(&stack).await;
    assert!(!stack.postgres.log().contains("terminated by signal"));
}

/// With the WAL writer all but asleep, only the fetch itself can have flushed the batch.
#[tokio::test]
async fn a_batch_that_was_fetched_for_exactly_once_outlives_a_crash() {
    let mut stack = Stack::with(Postgres::options().set("wal_writer_delay", "10s")).await;
    status(&stack, "reader = 'decoder'").await;
    let (session, lease) = (stack.db.connect().await, uuid::Uuid::new_v4());
    session.run(&format!("SELECT outbox._acquire('{lease}', 'a test')")).await;
    session.run("SELECT outbox.emit('Order', 1, 'Placed', '{}')").await;
    let fetched = session.text(&format!("SELECT id FROM outbox._fetch('{lease}', 0, 1000, 10000, true)")).await;
    stack.postgres.crash().await;
    stack.db.wait_for("SELECT count(*) = 1 FROM outbox._batches").await;
    assert_eq!(stack.db.text("SELECT id FROM outbox._batches").await, fetched);
}

#[tokio::test]
async fn at_least_once_delivery_loses_nothing_with_the_batches_that_a_crash_takes() {
    let mut stack = Stack::with(Postgres::options().set("wal_writer_delay", "10s")).await;
    let (_relay, writers) = (stack.relay().args(AT_LEAST_ONCE).spawn(), writers(&stack).await);
    for _ in 0..scale(2, 6) {
        decodes_again(&stack).await;
        stack.postgres.crash().await;
    }
    writers.stop().await;
    assert_at_least_once(&stack).await;
    status(&stack, "notice IS NULL").await;
}
