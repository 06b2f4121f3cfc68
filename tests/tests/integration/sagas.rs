//! Sagas: their definitions, their replies and their timers.

use outbox_tests::{Database, Endpoint, Kafka, Postgres, Stack};
use serde_json::{Value, json};
use tokio_postgres::error::SqlState;

use crate::inbox::{install, someone_waits_for_a_lock};

fn trip(timeout: &str) -> String {
    let steps = json!([
        {"name": "flight", "command": {"aggregate_type": "Flight", "event_type": "Book", "key": "seat", "schema_version": 3},
            "compensation": {"event_type": "Unbook", "attempts": 3}, "timeout": timeout},
        {"name": "mail", "command": {"aggregate_type": "Mail", "event_type": "Send"}, "timeout": timeout},
        {"name": "pay", "command": {"aggregate_type": "Payment", "event_type": "Charge"},
            "compensation": {"aggregate_type": "Refunds", "event_type": "Refund", "key": "seat"}, "timeout": timeout},
    ]);
    format!("SELECT outbox.define_saga('Trip', '{steps}')")
}

async fn start(db: &Database, id: &str) -> bool {
    db.one(&format!(r#"SELECT outbox.start_saga('Trip', '{id}', '{{"seat": "{id}-seat"}}')"#)).await
}

async fn show(db: &Database, id: &str, columns: &str) -> String {
    db.text(&format!("SELECT {columns} FROM outbox.sagas WHERE saga_id = '{id}'")).await
}

async fn wait_for(db: &Database, id: &str, condition: &str) {
    db.wait_for(&format!("SELECT {condition} FROM outbox.sagas WHERE saga_id = '{id}'")).await;
}

async fn reply(db: &Database, command: &str, rest: &str) -> String {
    db.text(&format!("SELECT result, state FROM outbox.saga_reply('{command}', {rest})")).await
}

async fn answer(db: &Database, id: &str, rest: &str) -> String {
    reply(db, &show(db, id, "command_id").await, rest).await
}

async fn emitted(db: &Database, id: &str) -> Vec<String> {
    db.column(&format!(
        "SELECT concat_ws(' ', aggregate_type, aggregate_id, event_type) FROM outbox.events
         WHERE headers ->> 'sagaId' = '{id}' ORDER BY created_at"
    ))
    .await
}

async fn pass(db: &Database, time: &str) -> i32 {
    db.one(&format!("SELECT outbox.fire_saga_timeouts('{time}')")).await
}

/// Returns when the keeper has done its rounds for this many seconds.
async fn keeper_runs_for(db: &Database, seconds: u32) {
    let now = db.text("SELECT now()").await;
    db.wait_for(&format!("SELECT ticked_at > '{now}'::timestamptz + '{seconds} s' FROM outbox._saga_clock")).await;
}

#[tokio::test]
async fn a_bad_definition_is_refused_with_its_step_named() {
    let (_postgres, _, app) = install(Postgres::options().without_preload()).await;
    let good = json!({"name": "one", "command": {"aggregate_type": "A", "event_type": "Do"}, "timeout": "1 min"});
    for (field, value, complaint) in [
        ("timeout", Value::Null, "timeout must be a duration"),
        ("timeout", json!("soon"), "timeout must be a duration"),
        ("timeout", json!("-1s"), "timeout must be a duration"),
        ("time_out", json!("1s"), r#"unknown field "time_out""#),
        ("command", Value::Null, "command must be a JSON object"),
        ("command", json!({"aggregate_type": "A"}), "command.event_type must be"),
        ("command", json!({"aggregate_type": "a b", "event_type": "Do"}), "topic's name"),
        ("command", json!({"aggregate_type": "A", "event_type": "Do", "schema_version": 1.5}), "whole number"),
        ("compensation", json!("Undo"), "compensation must be a JSON object"),
        ("compensation", json!({}), "compensation.event_type must be"),
        ("compensation", json!({"event_type": "Undo", "attempts": 0}), "attempts must be"),
        ("name", json!("one"), "an earlier step has the same name"),
    ] {
        let mut bad = good.clone();
        bad["name"] = json!("two");
        bad[field] = value;
        let error = app.error(&format!("SELECT outbox.define_saga('S', '{}')", json!([good, bad]))).await;
        assert_eq!(error.message(), format!(r#"step 2 ({}) of the saga "S" is not valid"#, bad["name"]));
        assert!(error.detail().unwrap().contains(complaint), "{error}");
    }
    for arguments in
        ["'S', '[]'".into(), "'S', '{}'".into(), format!("'S', '[{good}]', '0s'"), format!("'a b', '[{good}]'")]
    {
        let error = app.error(&format!("SELECT outbox.define_saga({arguments})")).await;
        assert!(error.message().starts_with("the saga"), "{error}");
    }
    assert_eq!(app.error("SELECT outbox.start_saga('S', 1)").await.code(), &SqlState::UNDEFINED_OBJECT);
}

#[tokio::test]
async fn a_saga_completes_with_its_own_definition_and_the_replies_data() {
    let (_postgres, db, app) = install(Postgres::options().without_preload()).await;
    assert_eq!([app.text(&trip("1 min")).await, app.text(&trip("60s")).await], ["1", "1"]);
    app.run(r#"BEGIN; SELECT outbox.start_saga('Trip', 'a', '{"seat": 1}'); ROLLBACK"#).await;
    assert_eq!([start(&app, "a").await, start(&app, "a").await], [true, false]);
    let other = r#"[{"command": {"aggregate_type": "Other", "event_type": "Do"}, "timeout": 5}]"#;
    let first = show(&app, "a", "command_id").await;
    for (call, complaint) in [
        ("start_saga('Trip', 'b')".into(), r#"no key for the step "flight""#),
        ("start_saga('Trip', 'b', '[]')".into(), "must be a JSON object"),
        ("saga_reply('nothing', true)".into(), "no saga sent"),
        ("abort_saga('Trip', 'b')".into(), "there is no saga"),
        (format!("saga_reply('{first}', NULL)"), "succeeded must not be NULL"),
        (format!("saga_reply('{first}', true, jsonb_build_object('x', repeat('x', 600000)))"), "too large"),
    ] {
        let error = app.error(&format!("SELECT outbox.{call}")).await;
        assert!(error.message().contains(complaint), "{error}");
    }
    assert_eq!(app.text(&format!("SELECT outbox.define_saga('Trip', '{other}')")).await, "2");

    assert_eq!(reply(&app, &first, r#"true, '{"price": 12345678901234567890.10}'"#).await, "applied|running");
    assert_eq!(reply(&app, &first, r#"true, '{"price": 0}'"#).await, "duplicate|running");
    assert_eq!(reply(&app, &first, "false").await, "late|running");
    assert_eq!(answer(&app, "a", "true").await, "applied|running");
    assert_eq!(answer(&app, "a", "true").await, "applied|completed");
    assert_eq!(app.text("SELECT outbox.abort_saga('Trip', 'a')").await, "completed");
    assert_eq!(
        emitted(&db, "a").await,
        ["Flight a-seat Book", "Mail a Send", "Payment a Charge", "Trip a SagaCompleted"]
    );
    let end = db.text("SELECT payload -> 'data' FROM outbox.events WHERE event_type = 'SagaCompleted'").await;
    assert_eq!(end, r#"{"seat": "a-seat", "price": 12345678901234567890.10}"#);
    start(&app, "b").await;
    assert_eq!(emitted(&db, "b").await, ["Other b Do"]);
}

#[tokio::test]
async fn failures_aborts_and_deadlines_compensate_in_reverse() {
    let (_postgres, db, app) = install(Postgres::options().without_preload()).await;
    app.run(&trip("1 hour").replace("]')", "]', deadline => '10 min')")).await;
    for id in ["failed", "aborted", "deadline"] {
        start(&app, id).await;
        answer(&app, id, r#"true, '{"seat": "moved"}'"#).await;
        answer(&app, id, "true").await;
    }
    let charge = show(&app, "deadline", "command_id").await;
    assert_eq!(answer(&app, "failed", "false").await, "applied|compensating");
    assert_eq!(app.text("SELECT outbox.abort_saga('Trip', 'aborted', 'changed her mind')").await, "compensating");
    assert_eq!([pass(&app, "5 min").await, pass(&app, "10 min").await], [0, 1]);
    for id in ["failed", "aborted", "deadline"] {
        let mut expected = vec![format!("Flight {id}-seat Unbook"), format!("Trip {id} SagaCompensated")];
        if id != "failed" {
            expected.insert(0, "Refunds moved Refund".into());
            assert_eq!(answer(&app, id, "true").await, "applied|compensating");
        }
        assert_eq!(answer(&app, id, "true").await, "applied|compensated");
        assert_eq!(emitted(&db, id).await[3..], expected);
        assert_eq!(show(&app, id, "reason").await, id);
    }

    assert_eq!(reply(&app, &charge, r#"true, '{"receipt": 7}'"#).await, "late|compensating");
    assert_eq!(show(&app, "deadline", "step, finished_at, data -> 'receipt'").await, "pay||7");
    assert_eq!(reply(&app, &charge, "true").await, "duplicate|compensating");
    assert_eq!(answer(&app, "deadline", "true").await, "applied|compensated");
    assert_eq!(emitted(&db, "deadline").await[6..], ["Refunds moved Refund", "Trip deadline SagaCompensated"]);
}

#[tokio::test]
async fn a_compensation_backs_off_gets_stuck_and_is_retried() {
    let (_postgres, db, app) = install(Postgres::options().without_preload()).await;
    app.run(&trip("1 min")).await;
    start(&app, "a").await;
    assert_eq!(app.text("SELECT outbox.fire_saga_timeouts()").await, "0");
    assert_eq!([pass(&app, "59s").await, pass(&app, "1 min").await], [0, 1]);
    let first = show(&app, "a", "command_id").await;
    assert_eq!(pass(&app, "1 min").await, 1);
    assert_eq!(show(&app, "a", "command_id, attempt").await, format!("{first}|2"));
    assert_eq!(reply(&app, &first, "false").await, "applied|compensating");
    assert_eq!([pass(&app, "119s").await, pass(&app, "2 min").await], [0, 1]);
    assert_ne!(show(&app, "a", "command_id").await, first, "the participant has claimed that id");
    assert_eq!([pass(&app, "239s").await, pass(&app, "4 min").await, pass(&app, "1 year").await], [0, 1, 0]);
    assert_eq!(show(&app, "a", "state, step, attempt").await, "stuck|flight|3");
    assert_eq!(db.text("SELECT stuck_sagas FROM outbox.status").await, "1");

    let retry = "SELECT outbox.retry_saga('Trip', 'a')";
    assert_eq!(app.error(retry).await.code(), &SqlState::INSUFFICIENT_PRIVILEGE);
    assert_eq!(db.text(retry).await, "compensating");
    assert_eq!(answer(&app, "a", "true").await, "applied|compensated");
    assert_eq!(db.text("SELECT stuck_sagas FROM outbox.status").await, "0");
    let unbook = "Flight a-seat Unbook";
    assert_eq!(
        emitted(&db, "a").await[1..],
        [unbook, unbook, unbook, "Trip a SagaStuck", unbook, "Trip a SagaCompensated"]
    );
    let history = app.column::<String>("SELECT jsonb_array_elements(history) ->> 'what' FROM outbox.sagas").await;
    assert_eq!(
        history.join(" "),
        "command_sent timed_out compensation_sent compensation_sent compensation_failed compensation_sent \
         compensation_exhausted stuck compensation_sent compensation_succeeded compensated"
    );
}

#[tokio::test]
async fn of_two_concurrent_replies_one_is_applied() {
    let (_postgres, db, app) = install(Postgres::options()).await;
    app.run(&trip("1 hour")).await;
    start(&app, "a").await;
    let (first, command) = (app.connect().await, show(&app, "a", "command_id").await);
    first.run(&format!("BEGIN; SELECT outbox.saga_reply('{command}', true)")).await;
    let (second, ()) = tokio::join!(reply(&app, &command, "true"), async {
        someone_waits_for_a_lock(&db).await;
        first.run("COMMIT").await;
    });
    assert_eq!(second, "duplicate|running");
    assert_eq!(emitted(&db, "a").await, ["Flight a-seat Book", "Mail a Send"]);
}

#[tokio::test]
async fn a_time_out_runs_from_delivery_and_not_while_the_command_is_a_dead_letter() {
    let stack = Stack::start().await;
    let db = &stack.db;
    stack.kafka.create_topic(&stack.topic("Flight"), 1, &[("max.message.bytes", "2000")]).await;
    db.run(&trip("1s")).await;
    start(db, "a").await;
    let noise = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 300) n)";
    db.run(&format!("SELECT outbox.start_saga('Trip', 'dead', jsonb_build_object('seat', 1, 'noise', {noise}))")).await;
    keeper_runs_for(db, 3).await;
    assert_eq!(db.text("SELECT DISTINCT state, times_out_at FROM outbox.sagas").await, "running|");

    let endpoint = Endpoint::reserve();
    let _relay = stack.relay().args(&["--listen", &endpoint.address()]).spawn();
    wait_for(db, "a", "state = 'stuck'").await;
    endpoint.wait_for_metric("outbox_stuck_sagas", 1.0).await;
    assert_eq!(show(db, "dead", "state, times_out_at").await, "running|");
    let records = stack.delivered().await;
    let types: Vec<_> = records.iter().map(|record| (record.key(), record.header("eventType").unwrap())).collect();
    let unbook = ("a-seat", "Unbook");
    assert_eq!(types, [("a-seat", "Book"), unbook, unbook, unbook, ("a", "SagaStuck")]);
    let headers = ["sagaName", "sagaId", "sagaStep", "sagaAction", "schemaVersion"];
    assert_eq!(headers.map(|name| records[1].header(name).unwrap()), ["Trip", "a", "flight", "compensation", "3"]);
    assert_eq!(reply(db, records[1].id(), "true").await, "applied|compensated");

    db.run("SELECT outbox.discard_dead_letters()").await;
    wait_for(db, "dead", "reason = 'timed_out'").await;
}

#[tokio::test]
async fn a_running_timer_stands_while_kafka_is_away() {
    let (postgres, kafka) = tokio::join!(Postgres::start(), Kafka::private().start());
    let stack = Stack::on(postgres, kafka).await;
    let (db, _relay) = (&stack.db, stack.relay().spawn());
    db.run(&trip("1 hour")).await;
    start(db, "a").await;
    wait_for(db, "a", "times_out_at IS NOT NULL").await;
    stack.kafka.broker(0).kill().await;
    db.wait_for("SELECT state = 'stalled' FROM outbox.status").await;
    keeper_runs_for(db, 0).await;
    let before = show(db, "a", "times_out_at").await;
    keeper_runs_for(db, 2).await;
    assert_eq!(show(db, "a", &format!("times_out_at > '{before}'::timestamptz + '2 s'")).await, "t");
}

#[tokio::test]
async fn the_keeper_outlasts_locks_and_bad_sagas_and_expires_finished_ones() {
    let (postgres, db, app) = install(Postgres::options().set("outbox.saga_retention", "1s")).await;
    db.wait_for("SELECT state = 'no_relay' FROM outbox.status").await;
    let keeper = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'outbox keeper'";
    let holder = db.connect().await;

    holder.run("BEGIN; LOCK outbox._claims, outbox._sagas, outbox._saga_commands, outbox._saga_clock").await;
    let locked_at = db.text("SELECT now()").await;
    db.wait_for(&format!(
        "SELECT count(outbox.emit('Tick', 1, 'Tick', '1')) = 1
             AND (outbox._newest_batch()).stamped_at > '{locked_at}'::timestamptz + '2.5 s'"
    ))
    .await;
    holder.run("ROLLBACK").await;

    postgres.set("outbox.workers", "off").await;
    db.wait_for(&format!("SELECT NOT EXISTS ({keeper})")).await;
    app.run(&trip("1 hour").replace("]')", "]', deadline => '1 ms')")).await;
    db.run(
        "SET outbox.max_event_bytes = '8MB';
         SELECT outbox.start_saga('Trip', 'large', jsonb_build_object('seat', 1, 'x', repeat('x', 2000000)))",
    )
    .await;
    start(&app, "locked").await;
    start(&app, "good").await;
    holder.run("BEGIN; SELECT FROM outbox._sagas WHERE saga_id = 'locked' FOR UPDATE").await;
    postgres.set("outbox.workers", "on").await;
    wait_for(&db, "good", "reason = 'deadline'").await;
    wait_for(&db, "large", "state = 'running' AND error LIKE 'event is too large%'").await;
    assert_eq!(db.text("SELECT stuck_sagas FROM outbox.status").await, "1");
    holder.run("ROLLBACK").await;
    wait_for(&db, "locked", "reason = 'deadline'").await;

    answer(&app, "good", "true").await;
    db.wait_for("SELECT array_agg(saga_id ORDER BY saga_id) = '{large, locked}' FROM outbox.sagas").await;
    let left = "SELECT saga_id FROM outbox._saga_commands UNION SELECT saga_id FROM outbox._saga_history ORDER BY 1";
    assert_eq!(db.text(left).await, "large\nlocked");
    postgres.set("outbox.max_event_bytes", "8MB").await;
    wait_for(&db, "large", "reason = 'deadline' AND error IS NULL").await;
    assert!(!postgres.log().contains("ERROR"));
}

#[tokio::test]
async fn unused_chores_write_nothing() {
    let (_postgres, db, _) = install(Postgres::options().without_preload()).await;
    let session = db.connect().await;
    session.run("BEGIN; SELECT outbox._saga_timers_step(), outbox.expire_sagas(), outbox.expire_claims()").await;
    assert!(session.one::<bool>("SELECT pg_current_xact_id_if_assigned() IS NULL").await);
}

#[tokio::test]
async fn claims_and_running_sagas_survive_a_dump() {
    let (postgres, _, app) = install(Postgres::options()).await;
    app.run(&format!("{}; SELECT outbox.claim('mail', 1)", trip("1 hour"))).await;
    start(&app, "a").await;
    let saga = "state, command_id, data, history";
    postgres.run_tool("pg_dump", &["-Fc", "-f", "dump"]).await;
    let copy = postgres.create_database("copy").await;
    postgres.run_tool("pg_restore", &["--exit-on-error", "-d", "copy", "dump"]).await;
    assert_eq!(show(&copy, "a", saga).await, show(&app, "a", saga).await);
    assert_eq!(answer(&copy, "a", "true").await, "applied|running");
    assert_eq!(copy.text("SELECT outbox.claim('mail', 1)").await, "f");
}
