//! Standbys take over, fall behind or go away, and history is rewound.

use std::fs;
use std::process::Command;

use outbox_tests::{Relay, run};

use super::*;

fn relay_for_both(stack: &Stack, standby: &Postgres) -> Relay {
    stack.relay().database_url(&format!("postgres://relay@{},{}/postgres", standby.port, stack.postgres.port)).spawn()
}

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

/// Writes and delivers the history that is about to be lost. Returns how many events are committed by then.
async fn doomed_history(stack: &Stack) -> usize {
    stack.load().write(scale(300, 20_000)).await;
    stack.check(Isolation::ReadCommitted).await.committed
}

/// The database reuses the lost positions before the relay looks. `unacknowledged` events may repeat.
async fn assert_rewound(stack: &Stack, relay: &Relay, published: usize) {
    let counts = "SELECT count(*) - (SELECT delivered_events FROM outbox.status), count(*) FROM ledger.events";
    let row = stack.db.rows(counts).await.remove(0);
    let (unacknowledged, kept) = (row.get::<_, i64>(0) as usize, row.get::<_, i64>(1) as usize);
    assert!(kept < published, "nothing was rewound");
    stack.load().write(published as u64).await;
    relay.thaw();
    status(stack, "notice LIKE 'history was rewound%'").await;
    let verdict = stack.check(Isolation::ReadCommitted).await;
    println!("{verdict:?}");
    assert_eq!(verdict.counts(), [0, published - kept, verdict.repeated, 0, 0], "{verdict:#?}");
    assert!(verdict.repeated <= unacknowledged, "{verdict:#?}");
}

#[tokio::test]
async fn a_failover_loses_commits() {
    let mut stack = Stack::start().await;
    let mut standby = stack.postgres.standby("second").await;
    let relay = relay_for_both(&stack, &standby);
    let writers = writers(&stack).await;
    stack.caught_up().await;
    writers.stop().await;
    let written = stack.db.text("SELECT pg_current_wal_insert_lsn()").await;
    standby.db().wait_for(&format!("SELECT pg_last_wal_replay_lsn() >= '{written}'")).await;
    standby.kill().await;

    let published = doomed_history(&stack).await;
    relay.freeze();
    stack.postgres.kill().await;
    standby.start_again().await;
    standby.promote().await;
    stack.switch_to(standby);
    assert_rewound(&stack, &relay, published).await;
}

#[tokio::test]
async fn a_point_in_time_is_restored() {
    let options = Postgres::options().set("archive_mode", "on").set("archive_command", "cp %p ../%f");
    let mut stack = Stack::with(options).await;
    let mut restored = stack.postgres.backup().await;
    let relay = relay_for_both(&stack, &restored);
    stack.load().write(300).await;
    status(&stack, "delivered_events > 0").await;
    stack.db.run("SELECT pg_create_restore_point('before')").await;

    let published = doomed_history(&stack).await;
    relay.freeze();
    stack.postgres.stop().await;
    restored.configure("restore_command", &format!("cp {}/%f %p", stack.postgres.dir().display()));
    restored.configure("recovery_target_name", "before");
    restored.configure("recovery_target_action", "promote");
    fs::write(restored.data_dir().join("recovery.signal"), "").unwrap();
    restored.start_again().await;
    restored.db().wait_for("SELECT NOT pg_is_in_recovery()").await;
    stack.switch_to(restored);
    assert_rewound(&stack, &relay, published).await;
}

#[tokio::test]
async fn a_file_system_snapshot_is_restored() {
    let mut stack = Stack::start().await;
    let relay = stack.relay().spawn();
    stack.load().write(300).await;
    status(&stack, "delivered_events > 0").await;
    let (data, snapshot) = (stack.postgres.data_dir(), stack.postgres.dir().join("snapshot"));
    stack.postgres.kill().await;
    let mut copy = Command::new("cp");
    copy.arg("-a").args([&data, &snapshot]);
    run(copy).await.success();
    stack.postgres.start_again().await;

    let published = doomed_history(&stack).await;
    relay.freeze();
    stack.postgres.kill().await;
    fs::remove_dir_all(&data).unwrap();
    fs::rename(snapshot, data).unwrap();
    stack.postgres.start_again().await;
    assert_rewound(&stack, &relay, published).await;
}

/// The backup has the very batch that Kafka's cursor names, and not the dead letter that came out of it.
#[tokio::test]
async fn a_dead_letter_that_a_backup_lacks_is_parked_again() {
    let mut stack = Stack::start().await;
    emit_dead_letter(&stack).await;
    stack.db.wait_for("SELECT max(end_position) = 2 FROM outbox._batches").await;
    let mut restored = stack.postgres.backup().await;
    let _relay = relay_for_both(&stack, &restored);
    status(&stack, "dead_letters = 1").await;
    stack.postgres.kill().await;
    restored.start_again().await;
    stack.switch_to(restored);
    deliver_dead_letter(&stack).await;
    assert_exactly_once(&stack).await;
}

/// Behind a pooler the relay's connection outlives the server, and would acknowledge positions that are now others.
#[tokio::test]
async fn a_lease_is_void_on_a_copy_of_its_server() {
    let stack = Stack::start().await;
    let _relay = stack.relay().spawn();
    status(&stack, "relay IS NOT NULL").await;
    let mut copy = stack.postgres.backup().await;
    copy.start_again().await;
    let error = copy.db().error("SELECT outbox._report(lease, 1000, NULL, false) FROM outbox._stream").await;
    assert_eq!(error.message(), "this relay no longer holds the lease");
}
