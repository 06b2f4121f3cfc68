//! The status, the metrics and the log while all is well.

use std::time::{Duration, Instant};

use outbox_tests::{Endpoint, Relay, Stack, eventually, outbox, run};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{emit, emit_huge, outbox_as, small_topic, user_with};

#[tokio::test]
async fn the_command_prints_the_backlog_for_people_and_scripts() {
    let stack = Stack::start().await;
    stack.db.run(&emit("Order", "1", 1..=5)).await;
    stack.db.wait_for("SELECT state = 'no_relay' FROM outbox.status").await;

    let printed = outbox_as(&stack, "outbox_monitor", &["status", "--json"]).await;
    let status: Value = serde_json::from_str(&printed.stdout).unwrap();
    assert_eq!((printed.status.code(), &status["pending_events"]), (Some(3), &5.into()));
    assert!(status["oldest_pending_age"].as_f64() > Some(0.0) && status["table_bytes"].as_u64() > Some(0), "{status}");
    assert!(outbox_as(&stack, "outbox_emitter", &["status"]).await.failure().contains("GRANT outbox_monitor"));
    let monitor = user_with(&stack, "outbox_monitor").await;
    for table in ["events", "dead_letters", "_batches"] {
        assert!(monitor.error(&format!("TABLE outbox.{table}")).await.message().contains("permission denied"));
    }

    let watch = Relay::spawn(outbox(&["status", "--watch", "--database-url", &monitor.url]));
    watch.wait_for_log("Pending       5 (").await;
    let _relay = stack.relay().spawn();
    watch.wait_for_log("State         ok\nPending       0\nDelivered     5\n").await;
    outbox_as(&stack, "outbox_monitor", &["status"]).await.success();
}

#[tokio::test]
async fn metrics_count_what_happened_and_the_log_is_json_without_payloads() {
    let stack = Stack::start().await;
    stack.upload_module("puppet", "puppet").await;
    let set_up = "SELECT outbox.create_lookup('echo', 'SELECT $1::text AS key', ttl => '1 hour');
                  SELECT outbox.enable_module('puppet', aggregate_types => '{Odd}')";
    stack.db.run(set_up).await;
    let (active, standby) = (Endpoint::reserve(), Endpoint::reserve());
    let relay = stack.relay().args(&["--listen", &active.address(), "--log-format", "json"]).spawn();
    active.wait_for_metric("outbox_relay_active", 1.0).await;
    let _standby = stack.relay().args(&["--listen", &standby.address()]).spawn();

    let traceparent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let events = format!(
        r#"{} {} SELECT outbox.emit('Odd', 1, 'Lookup', '{{"name": "echo", "text": "a", "n": 3}}',
               headers => '{{"traceparent": "{traceparent}"}}');
           SELECT outbox.emit('Odd', 2, 'Reject', '{{"text": "no", "card": "secret"}}') FROM generate_series(1, 3)"#,
        emit("Order", "1", 1..=30),
        emit("Customer", "1", 1..=4),
    );
    stack.db.run(&events).await;
    let records = stack.delivered().await;
    assert_eq!(records.iter().filter_map(|record| record.header("traceparent")).collect::<Vec<_>>(), [traceparent]);

    let published =
        |aggregate_type| format!(r#"outbox_events_published_total{{topic="{}"}}"#, stack.topic(aggregate_type));
    for (series, value) in [
        (published("Order").as_str(), 30),
        (&published("Customer"), 4),
        (&published("Odd"), 1),
        ("outbox_events_emitted_total", 38),
        ("outbox_events_delivered_total", 38),
        ("outbox_pending_events", 0),
        ("outbox_dead_letters", 1),
        ("outbox_held_events", 2),
        ("outbox_delivery_latency_seconds_count", 1),
        (r#"outbox_errors_total{kind="dead_letter"}"#, 1),
        (r#"outbox_lookup_hits_total{lookup="echo"}"#, 2),
        (r#"outbox_lookup_misses_total{lookup="echo"}"#, 1),
    ] {
        active.wait_for_metric(series, value.into()).await;
    }
    for name in ["calls", "failures", "seconds"] {
        assert!(
            active.metric(&format!(r#"outbox_module_{name}_total{{module="puppet"}}"#)).await > Some(0.0),
            "{name}"
        );
    }
    eventually("the standby is ready", async || standby.get("/readyz").await.0 == 200).await;
    assert_eq!(standby.metric("outbox_relay_active").await, Some(0.0));
    assert_eq!(active.get("/").await.0, 404);

    let lines: Vec<Value> = relay.log().lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    assert!(
        lines.iter().any(|line| line["level"] == "WARN" && line["message"].as_str().unwrap().contains("dead letter"))
    );
    assert!(!relay.log().contains("secret"));

    let taken = run(stack.relay().args(&["--listen", &active.address(), "--log-format", "json"]).command()).await;
    let complaint: Value = serde_json::from_str(&taken.failure()).unwrap();
    assert!(complaint["message"].as_str().unwrap().starts_with("cannot listen on 127.0.0.1:"), "{complaint}");
}

#[tokio::test]
async fn held_events_are_counted_exactly_without_reading_them() {
    let stack = Stack::start().await;
    small_topic(&stack, "Order").await;
    let _relay = stack.relay().spawn();
    stack.db.run(&emit_huge("Order", "1")).await;
    stack.db.run(&emit("Order", "1", 1..=12_000)).await;
    stack.drained().await;

    let session = stack.db.connect().await;
    session.run("BEGIN").await;
    assert_eq!(session.text("SELECT dead_letters, held_events FROM outbox.status").await, "1|12000");
    let read = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_all_tables WHERE relname = '_dead_letters'";
    assert!(session.one::<i64>(read).await < 10);
    session.run("COMMIT; SELECT outbox.discard_dead_letters('huge')").await;
    stack
        .db
        .wait_for("SELECT dead_letters + held_events = 0 AND NOT EXISTS (TABLE outbox.dead_letters) FROM outbox.status")
        .await;
}

#[tokio::test]
async fn the_debug_log_shows_no_payload_of_a_dead_letter() {
    let stack = Stack::start().await;
    small_topic(&stack, "Order").await;
    let relay = stack.relay().args(&["--log", "debug"]).spawn();
    stack.db.run(&emit_huge("Order", "1")).await;
    stack.db.wait_for("SELECT dead_letters = 1 FROM outbox.status").await;

    let log = relay.log();
    assert!(log.contains("DEBUG") && !log.contains("xxxx") && !log.contains("120, 120, 120"), "{log:.3000}");
}

#[tokio::test]
async fn a_client_that_stalls_keeps_no_other_waiting() {
    let stack = Stack::start().await;
    let endpoint = Endpoint::reserve();
    let _monitor = Relay::spawn(outbox(&["monitor", "--database-url", &stack.db.url, "--listen", &endpoint.address()]));
    endpoint.get("/livez").await;

    let mut stalled = TcpStream::connect(endpoint.address()).await.unwrap();
    stalled.write_all(b"POST /livez HTTP/1.1\r\nContent-Length: 100000\r\n\r\n").await.unwrap();
    stalled.read_u8().await.unwrap();
    let answer = tokio::time::timeout(Duration::from_secs(30), endpoint.get("/livez")).await;
    assert_eq!(answer.expect("an answer").0, 200);
}

#[tokio::test]
#[ignore = "make test-full"]
async fn the_status_of_ten_million_pending_events_reads_a_few_rows() {
    let stack = Stack::start().await;
    let session = stack.db.connect().await;
    for _ in 0..100 {
        session.run("SELECT count(outbox.emit('Order', n, 'Placed', '1')) FROM generate_series(1, 100000) n").await;
    }
    stack.db.wait_for("SELECT (outbox._newest_batch()).end_position = 1e7").await;

    let session = stack.db.connect().await;
    session.run("BEGIN").await;
    for reading in ["first", "second"] {
        let began = Instant::now();
        assert_eq!(session.text("SELECT state, pending_events FROM outbox.status").await, "no_relay|10000000");
        println!("the {reading} reading took {:?}", began.elapsed());
    }
    let read = "SELECT sum(seq_tup_read + coalesce(idx_tup_fetch, 0))::bigint FROM pg_stat_xact_all_tables
                WHERE schemaname = 'outbox'";
    assert!(session.one::<i64>(read).await < 1000, "{}", session.text(read).await);
}
