use std::collections::HashSet;
use std::time::Duration;

use outbox_tests::{Isolation, Ledger, Postgres, Record, Stack, environment, eventually, scale};
use serde_json::json;

use super::{assert_contains, emit, stack_with, wait_for_problem};

#[tokio::test]
async fn a_module_sees_the_whole_event_and_can_change_every_part_of_its_record() {
    let stack = stack_with("puppet", "").await;
    stack.kafka.create_topic(&stack.topic("Order"), 6, &[]).await;
    let _relay = stack.relay().spawn();
    stack
        .db
        .run(
            r#"SELECT outbox.emit('Order', 'a', 'Describe', '{}', '{"h": "1", "n": null}', 7, 'the-id');
               SELECT outbox.emit('Order', 'b', 'RemoveHeader', '{"text": "secret"}', '{"secret": "1", "kept": "2"}');
               SELECT outbox.emit('Order', 'c', 'Plain', '{"z":  1.10, "a":[]}');
               SELECT outbox.emit_tombstone('Order', 'd', 'Deleted')"#,
        )
        .await;
    emit(&stack, "order-1", "Partition", json!({"n": 5})).await;
    emit(&stack, "e", "Key", json!({"text": "order-2"})).await;
    emit(&stack, "f", "Topic", json!({"text": stack.topic("other")})).await;
    emit(&stack, "g", "SetHeader", json!({"text": "added"})).await;
    emit(&stack, "h", "Clear", json!({})).await;
    emit(&stack, "dropped", "Copies", json!({"n": 0})).await;

    let records = stack.delivered().await;
    assert_eq!(records.len(), 9, "{records:#?}");
    let of = |event_type| records.iter().find(|record| record.header("eventType") == Some(event_type)).unwrap();
    let mut seen = of("Describe").json();
    assert!(seen.as_object_mut().unwrap().remove("age_seconds").unwrap().as_u64().unwrap() < 3600);
    let headers = json!([["h", "1"], ["n", null]]);
    assert_eq!(seen, json!({"id": "the-id", "aggregate": ["Order", "a"], "schema_version": 7, "headers": headers}));
    assert_eq!((of("RemoveHeader").header("secret"), of("RemoveHeader").header("kept")), (None, Some("2")));
    assert_eq!(of("Plain").text(), r#"{"z":  1.10, "a":[]}"#);
    assert_eq!((of("Deleted").key(), &of("Deleted").value), ("d", &None));
    assert_eq!(of("Partition").partition, 5);
    assert_eq!((of("Key").key(), of("Key").partition), ("order-2", 3));
    assert_eq!(of("Topic").topic, stack.topic("other"));
    assert_eq!(of("SetHeader").header("added"), Some("set"));
    assert_eq!((&of("Clear").key, &of("Clear").value), (&None, &None));
}

#[tokio::test]
async fn the_ids_of_a_fan_out_differ_through_two_modules_and_are_the_same_each_time() {
    let stack = stack_with("puppet", "").await;
    stack.upload_module("second", "puppet").await;
    stack.db.run("SELECT outbox.enable_module('second')").await;
    let _relay = stack.relay().spawn();
    let twice = r#"SELECT outbox.emit('Order', 1, 'Copies', '{"n": 3}', id => 'same') FROM generate_series(1, 2)"#;
    stack.db.run(twice).await;

    let records = stack.delivered().await;
    let ids: Vec<&str> = records.iter().map(Record::id).collect();
    assert_eq!((ids.len(), ids.iter().collect::<HashSet<_>>().len()), (18, 9), "{ids:?}");
    assert_eq!(ids[..9], ids[9..]);
    // Version 5 UUIDs of "second/1/same" and "puppet/1/same". A replay by a later release must give these too.
    assert_eq!(
        [ids[0], ids[1], ids[3]],
        ["same", "31c8e6e1-390c-50b6-8905-ad5ab471e137", "b7008667-6a9c-546e-b66f-decaa023fc96"]
    );
}

#[tokio::test]
async fn modules_run_in_order_of_step_on_their_own_types_and_changes_are_transactional() {
    let stack = Stack::start().await;
    let _relay = stack.relay().spawn();
    for name in ["a", "b", "c"] {
        stack.upload_module(name, "puppet").await;
    }
    let tags_after = async |change: &str| {
        stack.db.run(change).await;
        let emit = "SELECT outbox.emit(type, 1, 'Changed', '{}') FROM unnest('{Order,Customer}'::text[]) type";
        let ids: Vec<String> = stack.db.column(emit).await;
        let records = stack.delivered().await;
        let tags = |id| records.iter().find(|record| record.id() == id).unwrap().header("tags").unwrap_or("-");
        format!("{} {}", tags(&ids[0]), tags(&ids[1]))
    };

    assert_eq!(tags_after("").await, "- -");
    let two = r#"SELECT outbox.enable_module('a', aggregate_types => '{Order}', config => '{"tag": "a"}');
                 SELECT outbox.enable_module('b', config => '{"tag": "b"}')"#;
    assert_eq!(tags_after(two).await, "ab b");
    assert_eq!(tags_after(r#"SELECT outbox.enable_module('c', config => '{"tag": "c"}', step => 1)"#).await, "cab cb");
    assert_eq!(tags_after("BEGIN; SELECT outbox.disable_module('c'); ROLLBACK").await, "cab cb");
    assert_eq!(tags_after("SELECT outbox.disable_module('a')").await, "cb cb");
    assert_eq!(tags_after("SELECT outbox.enable_module('a')").await, "cab cb");
    assert_eq!(tags_after("SELECT outbox.enable_module('a', aggregate_types => '{*}', step => 9)").await, "cba cba");
}

#[tokio::test]
async fn a_module_swapped_twenty_times_under_load_lets_nothing_through_unredacted() {
    let config = |swap: u32| format!(r#", config => '{{"fields": ["t"], "mask": "{swap}"}}'"#);
    let stack = stack_with("redact", &config(0)).await;
    let _relay = stack.relay().spawn();
    let writers = stack.load().writers(2).pause(Duration::from_millis(20)).start().await;
    let wasm = std::fs::read(environment::module("redact")).unwrap();
    let session = stack.db.connect().await;
    for swap in 1..=20_u8 {
        // A custom section makes each version other bytes, which the relay must compile.
        let version = [&wasm[..], &[0, 3, 1, b'v', swap]].concat();
        session.execute("SELECT outbox.upload_module('redact', $1)", &[&version]).await.unwrap();
        session
            .run(&format!(
                r#"SELECT outbox.disable_module('redact'); SELECT outbox.enable_module('redact'{});
                   SELECT ledger.emit('Marker', '{swap}', 'Swapped', '{{"t": "secret"}}')"#,
                config(swap.into())
            ))
            .await;
        writers.advance(100).await;
        let markers = async || stack.kafka.read(&stack.topic("Marker")).await.len();
        eventually("the swap's marker arrives", async || markers().await == usize::from(swap)).await;
    }
    writers.stop().await;

    let mut checker = Ledger::checker(&stack.db).await;
    for record in stack.delivered().await {
        let mask = record.json()["t"].as_str().unwrap().to_owned();
        assert!(mask.parse::<u8>().is_ok(), "{record:?}");
        assert!(record.header("eventType") != Some("Swapped") || mask == record.key(), "{record:?}");
        Ledger::show(&mut checker, &stack.topic_prefix, &record);
    }
    let verdict = checker.verdict();
    assert_eq!(verdict.counts(), [0, 0, 0, 0, verdict.committed], "all are altered and no more: {verdict:#?}");
}

#[tokio::test]
async fn a_backlog_keeps_its_order_and_its_bytes_on_all_cores() {
    let stack = stack_with("cloudevents", r#", config => '{"source": "/shop"}'"#).await;
    stack.load().write(scale(10_000, 200_000)).await;
    let _relay = stack.relay().spawn();
    stack.check(Isolation::ReadCommitted).await.assert_exactly_once();
    assert!(stack.delivered().await.iter().all(|record| record.header("ce_id") == Some(record.id())));
}

#[tokio::test]
async fn events_wait_while_their_module_cannot_load() {
    let stack = stack_with("redact", r#", config => '{"feilds": ["email"]}'"#).await;
    emit(&stack, "1", "Joined", json!({"email": "a@example.com"})).await;
    let _relay = stack.relay().spawn();
    wait_for_problem(&stack, "module redact version 1: cannot load: it refused its config: unknown field `feilds`")
        .await;

    stack.db.run("UPDATE outbox._module_versions SET wasm = 'damaged', sha256 = 'other'").await;
    stack.db.run(r#"SELECT outbox.enable_module('redact', config => '{"fields": ["email"]}')"#).await;
    wait_for_problem(&stack, "cannot load: it does not begin with").await;
    assert_eq!(stack.records(Isolation::ReadUncommitted).await, []);

    stack.upload_module("redact", "redact").await;
    stack.db.run("SELECT outbox.enable_module('redact')").await;
    let records = stack.delivered().await;
    assert_eq!(records.iter().map(Record::text).collect::<Vec<_>>(), [r#"{"email":"[redacted]"}"#]);
    assert_eq!(stack.db.text("SELECT count(*) FROM outbox.dead_letters").await, "0");
}

#[tokio::test]
async fn what_is_not_a_module_of_the_world_is_refused_with_the_reason() {
    let stack = Stack::start().await;
    let session = stack.db.connect().await;
    let good = std::fs::read(environment::module("puppet")).unwrap();
    let renamed = |from: &str, to: &str| {
        let mut wasm = good.clone();
        while let Some(at) = wasm.windows(from.len()).position(|window| window == from.as_bytes()) {
            wasm[at..at + to.len()].copy_from_slice(to.as_bytes());
        }
        wasm
    };
    for (wasm, reason) in [
        (b"".to_vec(), "magic number"),
        (b"(module)".to_vec(), "magic number"),
        (good[..good.len() / 2].to_vec(), "not valid WebAssembly"),
        (b"\0asm\x01\0\0\0".to_vec(), "not built with the outbox SDK"),
        (b"\0asm\x0d\0\x01\0".to_vec(), "does not export outbox:module/transformer@0.1.0"),
        (renamed("@0.1.0", "@0.9.0"), "does not export outbox:module/transformer@0.1.0"),
        (renamed("module/host", "module/disk"), "imports outbox:module/disk@0.1.0"),
        (renamed("remove-headers", "delete-headers"), "export outbox:module/transformer@0.1.0 has another type"),
    ] {
        let error = session.execute("SELECT outbox.upload_module('m', $1)", &[&wasm]).await.unwrap_err();
        assert_eq!(error.code().unwrap().code(), "22023");
        assert_contains(error.as_db_error().unwrap().detail().unwrap(), reason);
    }

    session.run("SET outbox.max_module_bytes = '10kB'").await;
    let error = session.execute("SELECT outbox.upload_module('m', $1)", &[&good]).await.unwrap_err();
    assert_eq!(error.code().unwrap().code(), "54000");
    assert_contains(error.as_db_error().unwrap().hint().unwrap(), "outbox.max_module_bytes");
    assert_eq!(session.text("SELECT count(*) FROM outbox.modules").await, "0");
}

#[tokio::test]
async fn bad_calls_and_other_roles_change_nothing() {
    let stack = stack_with("puppet", r#", config => '{"tag": "secret"}'"#).await;
    for (call, code) in [
        ("upload_module('m', NULL)", "22004"),
        ("upload_module('a b', '')", "42602"),
        ("upload_module(NULL, '')", "42602"),
        ("enable_module('missing')", "42704"),
        ("enable_module('puppet', 2)", "42704"),
        ("enable_module('puppet', aggregate_types => '{}')", "22023"),
        ("enable_module('puppet', aggregate_types => '{NULL}')", "22023"),
        ("enable_module('puppet', aggregate_types => ARRAY['Order, Customer'])", "22023"),
        ("enable_module('puppet', step => 0)", "22023"),
        ("disable_module('missing')", "42704"),
        ("drop_module('puppet')", "55006"),
    ] {
        assert_eq!(stack.db.error(&format!("SELECT outbox.{call}")).await.code().code(), code, "{call}");
    }
    for role in ["outbox_emitter", "outbox_relay", "outbox_monitor"] {
        for call in ["disable_module('puppet')", "upload_module('m', '')", "create_lookup('l', 'SELECT $1')"] {
            assert_eq!(stack.db.error(&format!("SET ROLE {role}; SELECT outbox.{call}")).await.code().code(), "42501");
        }
    }
    let listed = "SELECT name, version, enabled, config FROM outbox.modules";
    assert_eq!(stack.db.text(&format!("SET ROLE outbox_monitor; {listed}")).await, "puppet|1|t|");
    assert_eq!(stack.db.text(&format!("SET ROLE outbox_admin; {listed}")).await, r#"puppet|1|t|{"tag": "secret"}"#);
    stack.db.run("SET ROLE outbox_admin; SELECT outbox.disable_module('puppet'), outbox.drop_module('puppet')").await;
    assert_eq!(stack.db.text(listed).await, "");
}

#[tokio::test]
async fn modules_and_lookups_survive_a_dump_and_go_with_the_extension() {
    let mut stack = stack_with("enrich", ", aggregate_types => '{Order}'").await;
    stack
        .db
        .run(
            "CREATE TABLE customers AS SELECT 7 AS id, 'gold' AS tier;
             SELECT outbox.create_lookup('customer', 'SELECT tier FROM customers WHERE id = $1')",
        )
        .await;
    stack.postgres.run_tool("pg_dump", &["-Fc", "-f", "dump"]).await;
    let restored = Postgres::start().await;
    restored
        .run_tool("pg_restore", &["-e", "-d", "postgres", stack.postgres.dir().join("dump").to_str().unwrap()])
        .await;
    stack = Stack::on(restored, stack.kafka).await;

    emit(&stack, "1", "Placed", json!({"customer_id": 7})).await;
    let relay = stack.relay().spawn();
    assert_eq!(stack.delivered().await[0].json()["customer"], json!({"tier": "gold"}));
    relay.kill().await;
    stack.db.run("DROP EXTENSION outbox").await;
    assert!(stack.db.holds("SELECT to_regnamespace('outbox_lookups') IS NULL").await);
}
