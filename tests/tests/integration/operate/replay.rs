//! `outbox.replay()` and `outbox replay`.

use std::time::{Duration, Instant};

use outbox_tests::{Record, Stack};

use super::{emit, emit_huge, ids, outbox_as, small_topic, user_with};

fn copies(records: Vec<Record>) -> Vec<Record> {
    records.into_iter().filter(|record| record.header("replay").is_some()).collect()
}

#[tokio::test]
async fn copies_are_the_originals_with_a_header_in_commit_order() {
    let stack = Stack::start().await;
    small_topic(&stack, "Order").await;
    let _relay = stack.relay().spawn();
    let emits_first = stack.db.connect().await;
    emits_first.run(&format!("BEGIN; {}", emit("Order", "1", 1..=1200))).await;
    let kinds = r#"SELECT outbox.emit('Order', 1, 'A', ' {"n": 1.10} ', headers => ' {"x": "{", "y": null} ', schema_version => 3);
                   SELECT outbox.emit_bytes('Order', 1, 'B', '\x00ff', headers => '{ }');
                   SELECT outbox.emit_tombstone('Order', 1, 'C')"#;
    stack.db.run(kinds).await;
    emits_first.run("COMMIT").await;
    let originals = stack.delivered().await;

    let admin = user_with(&stack, "outbox_admin").await;
    assert_eq!(admin.one::<i64>("SELECT outbox.replay('-infinity', dry_run => true)").await, 1203);
    admin.run("BEGIN; SELECT outbox.replay('-infinity'); ROLLBACK").await;
    for _ in 0..2 {
        assert_eq!(admin.one::<i64>("SELECT outbox.replay(now() - interval '1 hour')").await, 1203);
    }
    let copies = copies(stack.delivered().await);
    assert_eq!(copies.len(), 2 * 1203);
    for (mut copy, original) in copies.into_iter().zip(originals.iter().cycle()) {
        copy.headers.retain(|(name, _)| name != "replay");
        assert_eq!((&copy.key, &copy.value, &copy.headers), (&original.key, &original.value, &original.headers));
    }
    let traced = "SELECT count(*), count(DISTINCT replayed_at) FROM outbox.trace('Order', 1) WHERE state = 'delivered'";
    assert_eq!(admin.text(traced).await, "3609|2");
}

#[tokio::test]
async fn pending_events_are_included_and_dead_letters_are_not() {
    let stack = Stack::start().await;
    small_topic(&stack, "Order").await;
    let _relay = stack.relay().spawn();
    stack.db.run(&[emit("Order", "1", 1..=1), emit_huge("Order", "2")].concat()).await;
    stack.drained().await;
    stack.db.run("SELECT outbox.pause()").await;
    stack.db.run(&emit("Order", "1", 2..=2)).await;

    assert_eq!(stack.db.one::<i64>("SELECT outbox.replay('-infinity')").await, 2);
    stack.db.run("SELECT outbox.resume()").await;
    assert_eq!(ids(&stack.delivered().await), ["Order-1-1", "Order-1-2", "Order-1-1", "Order-1-2"]);

    for (call, complaint) in [
        ("replay(NULL)", "not a range of time"),
        ("replay(now(), now() - interval '1 day')", "not a range of time"),
        ("replay('-infinity', topic => 'a b')", "cannot be replayed to the topic"),
        ("replay('-infinity', topic => 'outbox.state.x')", "cannot be replayed to the topic"),
        (
            r#"emit('Order', 1, 'Forged', '{}', headers => '{"replay":{"at":"x","topic":"y"}}')"#,
            "headers are not valid",
        ),
    ] {
        assert!(stack.db.error(&format!("SELECT outbox.{call}")).await.message().contains(complaint), "{call}");
    }
}

#[tokio::test]
async fn the_command_filters_paces_and_redirects_after_the_modules() {
    let stack = Stack::start().await;
    small_topic(&stack, "Other").await;
    let _relay = stack.relay().spawn();
    stack.db.run(&emit("Order", "1", 100..=100)).await;
    let since = stack.db.text("SELECT now()").await;
    stack.db.run(&[emit("Order", "1", 1..=21), emit("Order", "2", 1..=2), emit("Customer", "1", 1..=4)].concat()).await;
    stack.drained().await;
    stack.upload_module("router", "route_by_type").await;
    stack.upload_module("tagger", "puppet").await;
    let chain = r#"SELECT outbox.enable_module('router'), outbox.enable_module('tagger', config => '{"obey": false, "tag": "x"}')"#;
    stack.db.run(chain).await;

    let replay = async |arguments: &[&str]| outbox_as(&stack, "outbox_admin", &[&["replay"], arguments].concat()).await;
    for (filter, count) in [
        (&["--since", "1h"][..], 28),
        (&["--since", "-infinity", "--until", &since], 1),
        (&["--since", &since, "--aggregate-type", "Customer"], 4),
        (&["--since", &since, "--aggregate-id", "2"], 2),
        (&["--since", &since, "--event-type", "None"], 0),
    ] {
        assert_eq!(replay(&[filter, &["--dry-run"]].concat()).await.success(), format!("Would replay: {count}\n"));
    }
    assert!(replay(&["--since", "lunch"]).await.failure().contains("neither a timestamp nor a duration"));

    let (other, began) = (stack.topic("Other"), Instant::now());
    let filter = ["--since", &since, "--aggregate-type", "Order", "--aggregate-id", "1"];
    let printed = replay(&[&filter[..], &["--to-topic", &other, "--rate", "20"]].concat()).await.success();
    assert_eq!(printed, "Queued for the relay: 21\n");
    assert!(began.elapsed() >= Duration::from_secs(1));
    let copies = copies(stack.delivered().await);
    assert_eq!(ids(&copies), (1..=21).map(|n| format!("Order-1-{n}")).collect::<Vec<_>>());
    assert!(copies.iter().all(|copy| copy.topic == other && copy.header("tags") == Some("x")));
}
