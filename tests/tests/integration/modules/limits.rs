use std::time::Duration;

use outbox_tests::Record;
use serde_json::json;

use super::{assert_contains, assert_failed, emit, reports, sample, stack_with};

#[tokio::test]
async fn under_the_default_limits_each_misdeed_costs_one_aggregate() {
    let stack = stack_with("puppet", "").await;
    let relay = stack.relay().spawn();
    let misdeeds = [
        ("Loop", json!({}), "ran for more than 1s", 3),
        ("Allocate", json!({"n": 1 << 30}), "128.0 MiB of memory", 3),
        ("Recurse", json!({}), "call stack exhausted", 3),
        ("Panic", json!({"text": "no such currency"}), ": no such currency", 3),
        ("Reject", json!({"text": "not wanted"}), "rejected: not wanted", 1),
        ("Copies", json!({"n": 101}), "more than 100 records", 1),
        ("Value", json!({"n": 20 << 20}), "--module-output", 3),
        ("SetHeader", json!({"text": "id"}), "the id header", 1),
        ("Topic", json!({"text": "not a topic"}), "not a topic", 1),
    ];
    for (event_type, payload, ..) in &misdeeds {
        emit(&stack, event_type, event_type, payload.clone()).await;
        emit(&stack, event_type, "Held", json!({})).await;
        stack.db.run("SELECT outbox.emit('Order', 'good', 'Plain', '{}') FROM generate_series(1, 200)").await;
    }

    let records = stack.delivered().await;
    assert_eq!(records.len(), 200 * misdeeds.len());
    assert!(records.iter().all(|record| record.key() == "good"));
    for (event_type, _, cause, attempts) in misdeeds {
        let letter = format!("FROM outbox.dead_letters WHERE event_type = '{event_type}'");
        assert_contains(&stack.db.text(&format!("SELECT error {letter}")).await, cause);
        let blamed = stack.db.text(&format!("SELECT module, module_version, attempts {letter}")).await;
        assert_eq!(blamed, format!("puppet|1|{attempts}"), "{event_type}");
    }
    relay.assert_running();
}

#[tokio::test]
async fn each_limit_has_a_setting_and_allows_what_is_within_it() {
    for (setting, event_type, within, past) in [
        ("--module-memory=4MiB", "Allocate", 1 << 20, 4 << 20),
        ("--module-records=3", "Copies", 3, 4),
        ("--module-output=10KiB", "Value", 9000, 11_000),
        ("--module-output=10KiB", "Copies", 10, 100),
    ] {
        let samples = [within, past, within].map(|n| sample(event_type, json!({"n": n})));
        let [before, over, after] = reports("puppet", samples, &[setting]).await;
        assert!(before["error"].is_null() && after["error"].is_null(), "{setting}");
        assert_failed(&over, setting.split('=').next().unwrap());
    }
    let [looped] = reports("puppet", [sample("Loop", json!({}))], &["--module-time=20ms"]).await;
    assert_failed(&looped, "ran for more than 20ms");
}

#[tokio::test]
async fn a_module_cannot_create_topics_without_end() {
    let stack = stack_with("puppet", "").await;
    let _relay = stack.relay().args(&["--max-new-topics", "2"]).spawn();
    for (aggregate, topic) in [("1", "a"), ("2", "b"), ("3", "c"), ("4", "a")] {
        emit(&stack, aggregate, "Topic", json!({"text": stack.topic(topic)})).await;
    }
    let topics: Vec<String> = stack.delivered().await.into_iter().map(|record| record.topic).collect();
    assert_eq!(topics, ["a", "a", "b"].map(|topic| stack.topic(topic)));
    assert_contains(&stack.db.one::<String>("SELECT error FROM outbox.dead_letters").await, "--max-new-topics");
}

#[tokio::test]
async fn a_leak_costs_an_instance_and_no_event() {
    let leaks = [(); 10].map(|()| sample("Leak", json!({"n": 1 << 20})));
    let forgiven = reports("puppet", leaks.clone(), &["--module-memory=4MiB"]).await;
    assert!(forgiven.iter().all(|report| report["error"].is_null()));
    let tried_once = reports("puppet", leaks, &["--module-memory=4MiB", "--module-attempts=1"]).await;
    assert!(tried_once.iter().any(|report| report["error"].is_string()));
}

#[tokio::test]
async fn a_module_s_text_is_short_and_has_no_control_characters() {
    let text = format!("\u{1b}[2J\0{}", "é".repeat(100_000));
    let samples = ["Panic", "Reject", "Log"].map(|event_type| sample(event_type, json!({"n": 1, "text": text})));
    let [panicked, rejected, logged] = reports("puppet", samples, &[]).await;
    for text in [&panicked["error"], &rejected["error"], &logged["log"][0]].map(|text| text.as_str().unwrap()) {
        assert!(text.ends_with("éé…") && text.chars().count() < 2100 && !text.contains(char::is_control), "{text:?}");
    }
}

#[tokio::test]
async fn a_flood_of_log_lines_is_cut_and_the_event_is_delivered() {
    let stack = stack_with("puppet", "").await;
    let relay = stack.relay().args(&["--module-log-rate", "5"]).spawn();
    emit(&stack, "1", "Log", json!({"n": 1000, "text": "chatter"})).await;
    assert_eq!(stack.delivered().await.len(), 1);
    let log = relay.log();
    assert!((5..100).contains(&log.matches("chatter").count()), "{log}");
    assert_contains(&log, "lines past 5 a second are left out");
}

#[tokio::test]
async fn time_spent_frozen_or_in_a_lookup_is_not_held_against_an_event() {
    let stack = stack_with("puppet", "").await;
    let gate = "SELECT $1::text AS key FROM pg_advisory_xact_lock_shared(1)";
    stack.db.run(&format!("SELECT outbox.create_lookup('gate', '{gate}', timeout => '1 minute')")).await;
    let keeper = stack.db.connect().await;
    keeper.run("SELECT pg_advisory_lock(1)").await;
    let relay = stack.relay().args(&["--module-time", "100ms", "--module-attempts", "1"]).spawn();
    emit(&stack, "1", "Lookup", json!({"name": "gate", "text": "k"})).await;
    stack.db.wait_for("SELECT true FROM pg_stat_activity WHERE wait_event = 'advisory'").await;

    // The passing of time is the subject: ten times the limit in the lookup, then as much again frozen.
    tokio::time::sleep(Duration::from_secs(1)).await;
    relay.freeze();
    drop(keeper);
    tokio::time::sleep(Duration::from_secs(1)).await;
    relay.thaw();
    assert_eq!(stack.delivered().await.iter().map(Record::json).collect::<Vec<_>>(), [json!({"key": "k"})]);
}
