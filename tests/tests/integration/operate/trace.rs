//! `outbox.trace()` and `outbox tail`.

use outbox_tests::{Postgres, Relay, Stack, outbox};
use serde_json::Value;

use super::{emit, emit_huge, small_topic, user_with};

#[tokio::test]
async fn trace_gives_each_event_its_state() {
    let stack = Stack::start().await;
    small_topic(&stack, "Order").await;
    let admin = user_with(&stack, "outbox_admin").await;
    let trace = async || admin.text("SELECT string_agg(id || ' ' || state, ', ') FROM outbox.trace('Order', 7)").await;
    stack.db.run(&[emit("Order", "7", 1..=1), emit("Order", "8", 1..=1), emit("Customer", "7", 1..=1)].concat()).await;
    assert_eq!(trace().await, "Order-7-1 pending");

    let _relay = stack.relay().spawn();
    stack.db.run(&[emit_huge("Order", "7"), emit("Order", "7", 2..=2)].concat()).await;
    stack.drained().await;
    assert_eq!(trace().await, "Order-7-1 delivered, huge dead, Order-7-2 held");
    assert!(admin.text("SELECT error FROM outbox.trace('Order', '7')").await.contains("too large"));

    admin.run("SELECT outbox.discard_dead_letters('huge')").await;
    admin.wait_for("SELECT NOT EXISTS (TABLE outbox.dead_letters)").await;
    assert_eq!(trace().await, "Order-7-1 delivered, huge discarded, Order-7-2 delivered");
    assert_eq!(admin.error("SELECT outbox.trace('Order', NULL)").await.code().code(), "22004");
}

#[tokio::test]
async fn trace_reads_only_the_aggregates_rows_of_closed_partitions() {
    let stack = Stack::with(Postgres::options().set("outbox.segment_size", "256kB")).await;
    for segments in 2..=3 {
        let each_its_own_transaction = "DO $$ BEGIN
            SET synchronous_commit = off;
            FOR n IN 1..3000 LOOP PERFORM outbox.emit('Order', n, 'Placed', '{}'); COMMIT; END LOOP;
        END $$";
        stack.db.run(each_its_own_transaction).await;
        stack.db.wait_for(&format!("SELECT count(sealed_at) + 1 >= {segments} FROM outbox._segments")).await;
    }
    stack.db.run("SELECT outbox._exclude_keeper(); SELECT outbox._add_segment()").await;
    stack.db.wait_for("SELECT count(*) - count(sealed_at) = 1 FROM outbox._segments").await;
    stack.db.run("UPDATE outbox._segments SET sealed_at = sealed_at - interval '2 minutes'").await;
    let _relay = stack.relay().spawn();
    let indexed = "SELECT bool_and(to_regclass(format('outbox.events_%s_aggregate', number)) IS NOT NULL)
                   FROM outbox._segments WHERE sealed_at IS NOT NULL";
    stack.db.wait_for(indexed).await;
    stack.drained().await;

    let session = stack.db.connect().await;
    session.run("BEGIN").await;
    assert_eq!(session.text("SELECT state FROM outbox.trace('Order', 1500)").await, "delivered\ndelivered");
    let read = "SELECT sum(seq_tup_read + coalesce(idx_tup_fetch, 0))::bigint FROM pg_stat_xact_all_tables
                WHERE relname ~ '^(events|_stamps)_'";
    assert!(session.one::<i64>(read).await < 20, "{}", session.text(read).await);
}

#[tokio::test]
async fn tail_follows_commits_in_any_order_and_keeps_the_terminal_safe() {
    let stack = Stack::start().await;
    let url = user_with(&stack, "outbox_admin").await.url;
    stack.db.run(&emit("Order", "old", 1..=1)).await;
    stack.db.run(&emit("Order", "recent", 1..=1)).await;
    let tail = |more: &[&str]| Relay::spawn(outbox(&[&["tail", "--database-url", &url, "--last", "1"], more].concat()));
    let (lines, json) = (tail(&[]), tail(&["--json", "--aggregate-type", "Order"]));
    lines.wait_for_log("Order recent  Changed  Order-recent-1  1\n").await;
    json.wait_for_log("Order-recent-1").await;

    stack.db.run(&format!("BEGIN; {} PREPARE TRANSACTION 'late'", emit("Order", "late", 1..=1500))).await;
    stack.db.run(&format!("BEGIN; {} ROLLBACK", emit("Order", "never", 1..=1))).await;
    let odd = r#"SELECT outbox.emit_bytes('Blob', E'\e[2J'::text, 'Made', '\x0102'), outbox.emit_tombstone('Blob', 1, 'Gone');
                 SELECT outbox.emit('Order', 1, 'Big', E'{\n"n": 12345678901234567890.10}', headers => '{"a": "b"}')"#;
    stack.db.run(&odd.replace(r"\e", r"\033")).await;
    lines.wait_for_log(r#"{ "n": 12345678901234567890.10}"#).await;
    stack.db.run("COMMIT PREPARED 'late'").await;
    lines.wait_for_log("Order-late-1500").await;
    json.wait_for_log(r#""payload":1500}"#).await;

    let log = lines.log();
    assert_eq!(log.lines().count(), 1504);
    assert!(log.contains("(2 bytes)") && log.contains("(tombstone)") && !log.contains('\x1b'), "{log:.1000}");
    let events: Vec<Value> = json.log().lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    assert_eq!(events.len(), 1502);
    assert!(json.log().contains(r#""headers":{"a": "b"},"payload":{ "n": 12345678901234567890.10}}"#));
}
