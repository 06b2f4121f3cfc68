//! The launcher, the decoder, the keeper and its upkeep.

use outbox_tests::{Database, Isolation, Postgres, Record, Stack};

const DECODING: &str = "SELECT reader = 'decoder' FROM outbox.status";
const SEGMENTS: &str = "SELECT count(*) FROM outbox._segments";

async fn emit(db: &Database, from: u32, to: u32) {
    let sql = "SELECT count(outbox.emit('A', 1, 'E', json_build_object('n', n, 'pad', repeat('x', 200))))";
    db.run(&format!("{sql} FROM generate_series({from}, {to}) n")).await;
}

fn assert_counts_to(records: &[Record], last: u64) {
    let numbers: Vec<u64> = records.iter().map(|record| record.json()["n"].as_u64().unwrap()).collect();
    assert!(numbers.iter().copied().eq(1..=last), "{} records: {:?}", numbers.len(), &numbers[..numbers.len().min(50)]);
}

#[tokio::test]
async fn events_come_from_the_wal_once_the_decoder_runs() {
    let stack = Stack::start().await;
    stack.db.wait_for(DECODING).await;
    assert_eq!(stack.db.text("SELECT plugin, temporary, active FROM pg_replication_slots").await, "outbox|t|t");
    // The table reader could not find a row that its own transaction deleted.
    stack.db.run("SELECT outbox.emit('A', 1, 'E', '{\"n\": 1}'); DELETE FROM outbox.events").await;
    // A row that was copied in is not an event.
    emit(&stack.db, 2, 2).await;
    stack.db.run("INSERT INTO outbox.events SELECT * FROM outbox.events").await;
    // This transaction is too large for the decoder, and keeps its place all the same.
    emit(&stack.db, 3, 30_000).await;
    emit(&stack.db, 30_001, 30_001).await;
    stack
        .db
        .wait_for("SELECT pending_events = 30001 AND backlog_bytes > 0 AND state = 'no_relay' FROM outbox.status")
        .await;
    let _relay = stack.relay().spawn();
    assert_counts_to(&stack.delivered().await, 30_001);
}

#[tokio::test]
async fn the_table_reader_finds_rows_that_moved_while_the_workers_were_off() {
    let stack = Stack::with(Postgres::options().set("outbox.workers", "off")).await;
    for first in (1..20_000).step_by(2000) {
        stack.db.run("BEGIN; SELECT outbox.emit('A', 1, 'E', to_json(repeat('y', 500))) FROM generate_series(1, 500); ROLLBACK").await;
        emit(&stack.db, first, first + 1999).await;
    }
    assert_eq!(stack.db.text("SELECT state, pending_events FROM outbox.status").await, "workers_off|20000");
    stack.db.run("VACUUM FULL outbox.events").await;
    stack.postgres.set("outbox.workers", "on").await;
    let _relay = stack.relay().spawn();
    assert_counts_to(&stack.delivered().await, 20_000);
}

#[tokio::test]
async fn segments_roll_over_under_load_and_go_only_when_delivered() {
    let stack = Stack::with(Postgres::options().set("outbox.segment_size", "64kB").set("outbox.retention", "0")).await;
    let writers = stack.load().start().await;
    stack.db.wait_for("SELECT count(*) >= 3 FROM outbox._segments WHERE sealed_at IS NOT NULL").await;
    writers.stop().await;
    let kept = "SELECT (SELECT count(*) FROM outbox.events) = (SELECT count(*) FROM ledger.events)";
    assert!(stack.db.holds(kept).await, "undelivered events were dropped");

    let _relay = stack.relay().spawn();
    let writers = stack.load().start().await;
    let newest: i64 = stack.db.one("SELECT max(number) FROM outbox._segments").await;
    stack.db.wait_for(&format!("SELECT min(number) > {newest} FROM outbox._segments")).await;
    writers.stop().await;
    stack.check(Isolation::ReadCommitted).await.assert_exactly_once();
    stack.db.wait_for("SELECT NOT EXISTS (SELECT FROM outbox.events UNION ALL SELECT FROM outbox._batches WHERE body IS NOT NULL)").await;
    assert_eq!(stack.db.text(SEGMENTS).await, "1");
}

#[tokio::test]
async fn delivered_events_stay_for_the_retention() {
    let stack = Stack::with(Postgres::options().set("outbox.segment_size", "64kB")).await;
    let _relay = stack.relay().spawn();
    emit(&stack.db, 1, 1000).await;
    stack.db.wait_for("SELECT bool_or(delivered) FROM outbox._segments").await;
    assert_eq!(stack.db.text("SELECT count(*) FROM outbox.events").await, "1000");
    stack.postgres.set("outbox.retention", "1s").await;
    stack.db.wait_for("SELECT count(*) = 0 FROM outbox.events").await;
}

#[tokio::test]
async fn upkeep_waits_for_a_dump_and_an_open_transaction_and_emit_waits_for_neither() {
    let stack = Stack::with(Postgres::options().set("outbox.segment_size", "64kB").set("outbox.retention", "0")).await;
    stack
        .db
        .run("ALTER DATABASE postgres SET statement_timeout = '30s'; CREATE PUBLICATION everything FOR ALL TABLES")
        .await;
    let _relay = stack.relay().spawn();
    let (dump, slow) = (stack.db.connect().await, stack.db.connect().await);
    dump.run("BEGIN ISOLATION LEVEL REPEATABLE READ; LOCK outbox.events, outbox._stamps IN ACCESS SHARE MODE").await;
    slow.run("BEGIN; SELECT outbox.emit('A', 1, 'E', '{\"n\": 3001}')").await;
    for round in 0..3 {
        emit(&stack.db, round * 1000 + 1, round * 1000 + 1000).await;
        stack.db.wait_for(&format!("SELECT ({SEGMENTS}) = {}", round + 2)).await;
    }
    assert_counts_to(&stack.delivered().await, 3000);
    dump.run("COMMIT").await;
    stack.db.wait_for(&format!("SELECT ({SEGMENTS}) = 2")).await;
    slow.run("COMMIT").await;
    assert_counts_to(&stack.delivered().await, 3001);
    stack.db.wait_for(&format!("SELECT ({SEGMENTS}) = 1")).await;
    assert!(!stack.postgres.log().contains("ERROR"), "{}", stack.postgres.log());
}

#[tokio::test]
async fn workers_follow_databases_and_block_no_command() {
    let mut postgres = Postgres::start().await;
    let (admin, shop) = (postgres.db(), postgres.create_database("shop").await);
    shop.run("CREATE EXTENSION outbox").await;
    shop.wait_for(DECODING).await;
    admin.run("CREATE DATABASE copy TEMPLATE shop").await;
    admin.run("ALTER DATABASE copy RENAME TO other").await;
    let other = postgres.database("other", "postgres");
    other.wait_for(DECODING).await;
    admin.run("DROP DATABASE other").await;

    shop.wait_for(DECODING).await;
    emit(&shop, 1, 10).await;
    shop.run("DROP EXTENSION outbox").await;
    let workers = "SELECT count(*) FROM pg_stat_activity WHERE backend_type IN ('outbox keeper', 'outbox decoder')";
    admin.wait_for(&format!("SELECT ({workers}) = 0 AND NOT EXISTS (SELECT FROM pg_replication_slots)")).await;
    assert_eq!(shop.text("SELECT count(*) FROM pg_class WHERE relnamespace = 'outbox'::regnamespace").await, "0");

    shop.run("CREATE EXTENSION outbox").await;
    emit(&shop, 1, 3).await;
    shop.wait_for("SELECT max(end_position) = 3 FROM outbox._batches").await;
    // The decoder waits for this transaction, and must not hold up the shutdown.
    shop.run("BEGIN; SELECT outbox.emit('A', 1, 'E', '{}'); PREPARE TRANSACTION 'open'").await;
    postgres.restart().await;
    admin.wait_for(&format!("SELECT ({workers}) = 2")).await;
    postgres.stop().await;
}

#[tokio::test]
async fn a_running_relay_does_not_stop_drop_extension_and_serves_the_next_one() {
    let stack = Stack::start().await;
    let _relay = stack.relay().spawn();
    for n in 1..=3 {
        emit(&stack.db, n, n).await;
        stack.drained().await;
        stack.db.run("DROP EXTENSION outbox").await;
        stack.db.run("CREATE EXTENSION outbox").await;
    }
    assert_counts_to(&stack.records(Isolation::ReadCommitted).await, 3);
}

#[tokio::test]
async fn terminated_workers_come_back() {
    let stack = Stack::start().await;
    let _relay = stack.relay().spawn();
    for (round, worker) in (0..).zip(["outbox launcher", "outbox keeper", "outbox decoder"]) {
        stack.db.wait_for(DECODING).await;
        let pid = stack.postgres.signal_backend(worker, "TERM").await;
        emit(&stack.db, round * 10 + 1, round * 10 + 10).await;
        stack.db.wait_for(&format!("SELECT pid <> {pid} FROM pg_stat_activity WHERE backend_type = '{worker}'")).await;
    }
    assert_counts_to(&stack.delivered().await, 30);
}

#[tokio::test]
async fn a_reset_sequence_fails_commits_until_it_is_repaired_and_loses_nothing() {
    let stack = Stack::start().await;
    let _relay = stack.relay().spawn();
    for n in 1..=3 {
        emit(&stack.db, n, n).await;
    }
    stack.drained().await;
    stack.db.error("SELECT setval('outbox._stamp', 1); SELECT outbox.emit('A', 1, 'E', '{\"n\": 0}')").await;
    stack.db.wait_for("SELECT last_value >= 3 FROM outbox._stamp").await;
    emit(&stack.db, 4, 4).await;
    assert_counts_to(&stack.delivered().await, 4);
}

#[tokio::test]
async fn a_stamp_whose_transaction_failed_leaves_no_lasting_gap() {
    let stack = Stack::start().await;
    for name in ["commits", "fails"] {
        stack.db.run(&format!("BEGIN; SELECT outbox.emit('B', 1, 'E', '{{}}'); PREPARE TRANSACTION '{name}'")).await;
    }
    emit(&stack.db, 1, 1).await;
    stack.db.wait_for("SELECT covered = '{[3,4)}' FROM outbox._newest_batch()").await;
    stack.db.run("ROLLBACK PREPARED 'fails'").await;
    stack.db.run("COMMIT PREPARED 'commits'").await;
    // The closed gap is stored with the next batch.
    outbox_tests::eventually("the gap closes", async || {
        emit(&stack.db, 1, 1).await;
        stack.db.holds("SELECT covered @> int8range(1, 4) FROM outbox._newest_batch()").await
    })
    .await;
    let _relay = stack.relay().spawn();
    assert_eq!(stack.delivered().await.iter().filter(|record| record.topic == stack.topic("B")).count(), 1);
}
