//! Events that fail: what waits behind them, and how they come back.

use outbox_tests::{Isolation, Record, Stack, outbox, run};

const MENDED: &str = "SELECT outbox.enable_module('puppet', config => '{\"obey\": false}')";
const NO_LETTERS: &str = "SELECT NOT EXISTS (SELECT FROM outbox.dead_letters)";

/// With a module that rejects events of the type `Reject`.
async fn stack_with_module() -> Stack {
    let stack = Stack::start().await;
    stack.upload_module("puppet", "puppet").await;
    stack.db.run("SELECT outbox.enable_module('puppet')").await;
    stack
}

/// The aggregate may be any SQL expression of `n`.
async fn emit(stack: &Stack, aggregate: &str, event_type: &str, numbers: std::ops::RangeInclusive<u64>) {
    let (from, to) = numbers.into_inner();
    let call = format!("outbox.emit('A', {aggregate}, '{event_type}', json_build_object('seq', n, 'text', 'no good'))");
    stack.db.run(&format!("SELECT count({call}) FROM generate_series({from}, {to}) n")).await;
}

fn numbers(records: &[Record], key: &str) -> Vec<u64> {
    records.iter().filter(|record| record.key() == key).map(|record| record.json()["seq"].as_u64().unwrap()).collect()
}

fn first(count: u64) -> Vec<u64> {
    (1..=count).collect()
}

#[tokio::test]
async fn a_poisoned_aggregate_is_held_mended_and_retried_in_order_across_kills() {
    let stack = stack_with_module().await;
    let dies_at = async |step: &str| {
        let relay = stack.relay().failpoints(&format!("{step}=return")).spawn();
        assert!(!relay.exited().await.success());
    };
    emit(&stack, "'sick'", "Fine", 1..=1).await;
    emit(&stack, "'sick'", "Reject", 2..=2).await;
    emit(&stack, "'sick'", "Fine", 3..=10_000).await;
    emit(&stack, "'well'", "Fine", 1..=100).await;
    for step in ["AfterPark", "BeforeCommit", "AfterCommit"] {
        dies_at(step).await;
    }
    let relay = stack.relay().spawn();
    let records = stack.delivered().await;
    assert_eq!((numbers(&records, "sick"), numbers(&records, "well")), (first(1), first(100)));
    assert_eq!(stack.db.text("SELECT state, dead_letters, held_events FROM outbox.status").await, "ok|1|9998");
    let letter =
        "SELECT error LIKE '%no good%', module, module_version, attempts > 0, last_failed_at >= first_failed_at
                  FROM outbox.dead_letters WHERE state = 'dead'";
    assert_eq!(stack.db.text(letter).await, "t|puppet|1|t|t");

    // A retry that fails again leaves everything in its place.
    let attempts: i32 = stack.db.one("SELECT max(attempts) FROM outbox.dead_letters").await;
    assert_eq!(stack.db.text("SELECT outbox.retry_dead_letters('A', 'sick')").await, "1");
    stack.db.wait_for(&format!("SELECT attempts > {attempts} FROM outbox.dead_letters WHERE state = 'dead'")).await;
    relay.kill().await;

    stack.db.run(&format!("{MENDED}; SELECT outbox.retry_dead_letters()")).await;
    for (round, step) in (0..).zip(["AfterMarkRound", "BeforeFinishRound", "AfterMarkRound", "BeforeFinishRound"]) {
        emit(&stack, "'sick'", "Fine", 10_001 + round..=10_001 + round).await;
        emit(&stack, "'well'", "Fine", 101 + round..=101 + round).await;
        dies_at(step).await;
    }
    let _relay = stack.relay().spawn();
    stack.drained().await;
    stack.db.wait_for(NO_LETTERS).await;
    emit(&stack, "'sick'", "Fine", 10_005..=10_005).await;
    let records = stack.delivered().await;
    assert!(numbers(&records, "sick") == first(10_005) && numbers(&records, "well") == first(104));

    // A consumer outside the transactions sees repeats, but never an event before an earlier one.
    let mut highest = 0;
    for number in numbers(&stack.records(Isolation::ReadUncommitted).await, "sick") {
        assert!(number <= highest + 1, "{number} came after {highest}");
        highest = highest.max(number);
    }
}

#[tokio::test]
async fn discarding_releases_what_was_held() {
    let stack = stack_with_module().await;
    let _relay = stack.relay().spawn();
    for key in ["'a'", "'b'", "'c'"] {
        emit(&stack, key, "Reject", 0..=0).await;
        emit(&stack, key, "Fine", 1..=3).await;
    }
    stack.drained().await;
    let command = async |arguments: &[&str]| {
        run(outbox(&[&["dead-letters"], arguments, &["--database-url", &stack.db.url]].concat())).await
    };
    let listing = command(&[]).await.success();
    assert_eq!((listing.matches("no good").count(), listing.matches("3 held behind it").count()), (3, 3), "{listing}");
    assert!(command(&["discard"]).await.failure().contains("--all"));
    assert!(command(&["discard", "--id", "unknown"]).await.failure().contains("no dead letter matches"));
    assert!(stack.db.error("SELECT outbox.discard_dead_letters(NULL)").await.message().contains("must not be NULL"));

    let id = stack.db.text("SELECT id FROM outbox.dead_letters WHERE aggregate_id = 'a' AND state = 'dead'").await;
    assert_eq!(command(&["discard", "--id", &id]).await.success(), "Discarded: 1\n");
    assert_eq!(command(&["discard", "--aggregate", "A", "b"]).await.success(), "Discarded: 1\n");
    stack.db.wait_for("SELECT array_agg(DISTINCT aggregate_id) = '{c}' FROM outbox.dead_letters").await;
    assert_eq!(command(&["discard", "--all"]).await.success(), "Discarded: 1\n");
    stack.db.wait_for(NO_LETTERS).await;
    let records = stack.delivered().await;
    assert_eq!(["a", "b", "c"].map(|key| numbers(&records, key)), [first(3), first(3), first(3)]);
}

#[tokio::test]
async fn a_record_that_kafka_would_refuse_costs_only_its_own_aggregate() {
    let stack = Stack::start().await;
    stack.kafka.create_topic(&stack.topic("A"), 1, &[("max.message.bytes", "4000")]).await;
    stack.kafka.create_topic(&stack.topic("x.y"), 1, &[]).await;
    // Together these are far over the topic's limit, which applies to a whole batch.
    let neighbours = "SELECT outbox.emit('A', 'small', 'E', json_build_object('seq', n, 'noise', gen_random_uuid()))";
    stack
        .db
        .run(&format!(
            "{neighbours} FROM generate_series(1, 500) n;
             SELECT outbox.emit('A', 'large', 'E', json_build_object('seq', 1, 'pad', repeat('x', 5000)));
             SELECT outbox.emit('A', 'large', 'E', '{{\"seq\": 2}}'), outbox.emit_bytes('x_y', 'collides', 'E', '\\x00ff');
             {neighbours} FROM generate_series(501, 1000) n"
        ))
        .await;
    let _relay = stack.relay().spawn();
    let records = stack.delivered().await;
    assert!(numbers(&records, "small") == first(1000) && records.len() == 1000);
    let letters = "SELECT aggregate_id, state, substring(error, 'too large|collides with') FROM outbox.dead_letters ORDER BY position";
    assert_eq!(stack.db.text(letters).await, "large|dead|too large\nlarge|held|\ncollides|dead|collides with");

    stack.kafka.delete_topic(&stack.topic("x.y")).await;
    outbox_tests::eventually("the retry finds the name free", async || {
        stack.db.one::<i64>("SELECT outbox.retry_dead_letters('x_y', 'collides')").await == 0
    })
    .await;
    assert_eq!(stack.kafka.read(&stack.topic("x_y")).await[0].value.as_deref(), Some(&b"\0\xff"[..]));
}

const PAUSED: &str = "SELECT state = 'stalled' AND problem LIKE 'paused because%version 1 failed%' FROM outbox.status";

#[tokio::test]
async fn a_broken_module_pauses_the_relay_until_it_is_replaced() {
    for aggregates in [1000, 5] {
        let stack = stack_with_module().await;
        emit(&stack, &format!("n % {aggregates}"), "Reject", 0..=4999).await;
        let relay = stack.relay().spawn();
        stack.db.wait_for(PAUSED).await;
        relay.kill().await;
        let relay = stack.relay().spawn();
        relay.wait_for_log("paused because").await;
        // A module's own words may quote a payload.
        assert!(!(relay.log() + &stack.db.text("TABLE outbox.status").await).contains("no good"));
        assert!(stack.db.holds("SELECT bool_or(error LIKE '%no good%') FROM outbox.dead_letters").await);
        assert!(stack.db.holds("SELECT dead_letters <= 20 AND pending_events >= 4500 FROM outbox.status").await);

        stack.db.run(MENDED).await;
        stack.drained().await;
        stack.db.wait_for(NO_LETTERS).await;
        let records = stack.delivered().await;
        assert_eq!(records.len(), 5000);
        for key in 0..aggregates {
            assert_eq!(
                numbers(&records, &key.to_string()),
                (key..5000).step_by(aggregates as usize).collect::<Vec<_>>()
            );
        }
    }
}

#[tokio::test]
async fn a_burst_of_bad_events_does_not_hold_up_the_good_ones_behind_it() {
    let stack = stack_with_module().await;
    let _relay = stack.relay().spawn();
    emit(&stack, "n", "Reject", 1..=100).await;
    stack.db.wait_for(PAUSED).await;
    emit(&stack, "'well'", "Fine", 1..=50).await;
    assert_eq!(numbers(&stack.delivered().await, "well"), first(50));
    stack.db.wait_for("SELECT count(*) = 100 FROM outbox.dead_letters WHERE state = 'dead'").await;
    stack.db.wait_for("SELECT state = 'ok' FROM outbox.status").await;
}
