//! The cap on delivered events, the archive and `outbox.purge()`. None may touch a pending event.

use outbox_tests::{Postgres, Stack};

use super::{emit, user_with};

const STORED: &str = "SELECT string_agg(DISTINCT aggregate_id, ' ') FROM outbox.events";

/// Fills a partition of about 250 kB, and waits until it is closed.
async fn fill_partition(stack: &Stack, aggregate_id: &str) {
    stack.db.run(&emit("Order", aggregate_id, 1..=1500)).await;
    let open = "SELECT FROM outbox.events JOIN outbox._segments ON number = segment WHERE sealed_at IS NULL";
    stack.db.wait_for(&format!("SELECT NOT EXISTS ({open})")).await;
}

#[tokio::test]
async fn the_cap_removes_the_oldest_delivered_partitions_and_the_archive_keeps_them() {
    let stack = Stack::with(Postgres::options().set("outbox.segment_size", "64kB")).await;
    assert_eq!(stack.db.text("SHOW outbox.max_retained_size").await, "10GB");
    fill_partition(&stack, "a").await;
    let one = stack.db.one::<i64>("SELECT max(bytes) FROM outbox._segments").await;
    stack.postgres.set("outbox.max_retained_size", &format!("{}kB", one * 3 / 2 / 1024)).await;
    fill_partition(&stack, "b").await;
    fill_partition(&stack, "c").await;
    assert_eq!(stack.db.text(STORED).await, "a b c");

    let _relay = stack.relay().spawn();
    stack.db.wait_for(&format!("SELECT ({STORED}) = 'c'")).await;
    stack.postgres.set("outbox.archive", "on").await;
    fill_partition(&stack, "d").await;
    stack.db.wait_for(&format!("SELECT ({STORED}) = 'd'")).await;
    assert_eq!(stack.delivered().await.len(), 6000);

    let admin = user_with(&stack, "outbox_admin").await;
    let archive = admin.text("SELECT tablename FROM pg_tables WHERE tablename LIKE 'archived_events_%'").await;
    let archived = format!("SELECT count(*), min(aggregate_id) FROM outbox.{archive}");
    assert_eq!(admin.text(&archived).await, "1500|c");
    assert_eq!(admin.one::<i64>("SELECT outbox.erase('Order', 'c')").await, 1500);
    assert_eq!(admin.text(&archived).await, "0|");
}

#[tokio::test]
async fn purge_frees_what_is_delivered_at_once() {
    let stack = Stack::start().await;
    let admin = user_with(&stack, "outbox_admin").await;
    let purge = async || admin.one::<i64>("SELECT outbox.purge()").await;
    let _relay = stack.relay().spawn();
    stack.db.run(&emit("Order", "a", 1..=1500)).await;
    stack.drained().await;
    assert!(purge().await > 100_000);
    assert_eq!((stack.db.text(STORED).await, purge().await), (String::new(), 0));

    stack.db.run("SELECT outbox.pause()").await;
    stack.db.run(&emit("Order", "b", 1..=10)).await;
    assert_eq!((purge().await, stack.db.text(STORED).await), (0, "b".into()));
    stack.db.run("SELECT outbox.resume()").await;
    assert_eq!(stack.delivered().await.len(), 1510);

    let reader = stack.db.connect().await;
    reader.run("BEGIN; TABLE outbox.events").await;
    assert!(admin.error("SELECT outbox.purge()").await.message().contains("in use"));
}

#[tokio::test(flavor = "multi_thread")]
async fn purging_under_load_loses_nothing() {
    let stack = Stack::start().await;
    let _relay = stack.relay().spawn();
    let writers = stack.load().start().await;
    let mut freed = 0;
    for _ in 0..10 {
        writers.advance(200).await;
        stack.db.wait_for("SELECT delivered_events > 0 FROM outbox.status").await;
        freed += stack.db.one::<i64>("SELECT outbox.purge()").await;
    }
    writers.stop().await;
    stack.check(outbox_tests::Isolation::ReadCommitted).await.assert_exactly_once();
    assert!(freed + stack.db.one::<i64>("SELECT outbox.purge()").await > 0);
}
