//! The database goes back to an earlier point, and Kafka does not.

use std::fs;
use std::process::Command;

use outbox_tests::run;

use super::*;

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
