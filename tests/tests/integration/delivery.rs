//! `outbox relay`: its wire format, its start and its stop.

use std::time::{SystemTime, UNIX_EPOCH};

use outbox_tests::{Isolation, Kafka, Port, Postgres, RelayOptions, Stack, run};

#[tokio::test]
async fn records_have_the_documented_wire_format() {
    let stack = Stack::start().await;
    let json = r#"{ "big":12345678901234567890123, "price": 19.90, "none": null, "empty": [], "text": "주문 \u00e9" }"#;
    let headers = r#"{"traceparent": "00-a-b-01", "n": 1.50, "none": null}"#;
    stack
        .db
        .run(&format!(
            "SELECT outbox.emit('Order', '주문', 'Text', '{json}', '{headers}', 7, 'first'),
                    outbox.emit('Order', '주문', 'Json', '{json}'::json),
                    outbox.emit('Order', '주문', 'Jsonb', '{{\"b\":1,  \"a\":[]}}'::jsonb),
                    outbox.emit('Order', '주문', 'Bytes', '\\x00ff'::bytea),
                    outbox.emit_bytes('Order', '주문', 'Empty', ''),
                    outbox.emit_tombstone('Order', '주문', 'Gone', '{{\"why\": \"erased\"}}')"
        ))
        .await;
    let sql = r#"SELECT to_char(created_at, 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"') FROM outbox.events WHERE id = 'first'"#;
    let created_at = stack.db.text(sql).await;
    let relay_started = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as i64;
    let _relay = stack.relay().spawn();

    let records = stack.delivered().await;
    let values: Vec<Option<&[u8]>> = records.iter().map(|record| record.value.as_deref()).collect();
    let json = Some(json.as_bytes());
    assert_eq!(values, [json, json, Some(br#"{"a": [], "b": 1}"#), Some(b"\0\xff"), Some(b""), None]);
    assert!(records.iter().all(|record| record.topic == stack.topic("Order") && record.key() == "주문"));
    assert!(records.iter().all(|record| record.timestamp >= relay_started));
    let headers = records[0]
        .headers
        .iter()
        .map(|(name, value)| (name.as_str(), value.as_deref().map(|v| str::from_utf8(v).unwrap())));
    assert_eq!(
        headers.collect::<Vec<_>>(),
        [
            ("id", Some("first")),
            ("eventType", Some("Text")),
            ("createdAt", Some(created_at.as_str())),
            ("schemaVersion", Some("7")),
            ("traceparent", Some("00-a-b-01")),
            ("n", Some("1.50")),
            ("none", None),
        ]
    );
    assert_eq!((records[1].headers.len(), records[5].header("why")), (3, Some("erased")));
}

#[tokio::test(flavor = "multi_thread")]
async fn sigterm_ends_cleanly_so_that_even_at_least_once_repeats_nothing() {
    for delivery in ["exactly-once", "at-least-once"] {
        let stack = Stack::start().await;
        let writers = stack.load().start().await;
        let options = stack.relay().args(&["--delivery", delivery]);
        for _ in 0..3 {
            let before: i64 = stack.db.one("SELECT delivered_events FROM outbox.status").await;
            let relay = options.spawn();
            stack.db.wait_for(&format!("SELECT delivered_events > {before} FROM outbox.status")).await;
            assert!(relay.terminate().await.success());
            assert_eq!(stack.db.text("SELECT state FROM outbox.status").await, "no_relay");
        }
        writers.stop().await;
        let _relay = options.spawn();
        stack.check(Isolation::ReadUncommitted).await.assert_exactly_once();
    }
}

/// The relay's last line, once it has given up.
async fn refusal(options: RelayOptions) -> String {
    let stderr = run(options.args(&["--startup-timeout", "1s"]).command()).await.failure();
    stderr.lines().last().unwrap().to_owned()
}

#[tokio::test]
async fn a_relay_that_cannot_start_says_why_in_one_line() {
    let stack = Stack::start().await;
    let closed = Port::reserve();
    let says = async |options: RelayOptions, cause: &str| {
        let line = refusal(options).await;
        assert!(line.starts_with("outbox: ") && line.contains(cause), "{line}");
    };
    says(stack.relay().database_url(&format!("postgres://relay@{closed}/postgres")), "cannot connect to PostgreSQL")
        .await;
    says(stack.relay().database_url(&stack.postgres.create_database("empty").await.url), "run CREATE EXTENSION outbox")
        .await;
    stack.db.run("CREATE ROLE stranger LOGIN").await;
    says(stack.relay().database_url(&stack.postgres.database("postgres", "stranger").url), "GRANT outbox_relay").await;
    says(stack.relay().brokers(&closed.to_string()), "cannot reach Kafka").await;
    stack.db.run("CREATE OR REPLACE FUNCTION outbox._protocol() RETURNS integer LANGUAGE sql RETURN 99").await;
    says(stack.relay(), "version mismatch").await;
}

#[tokio::test]
async fn a_broker_that_cannot_do_transactions_is_named_and_serves_at_least_once() {
    let kafka = Kafka::private().set("transaction.state.log.replication.factor", "3").start().await;
    let stack = Stack::on(Postgres::start().await, kafka).await;
    let line = refusal(stack.relay()).await;
    assert!(line.contains("cannot do transactions: transaction.state.log.replication.factor is 3"), "{line}");

    let _relay = stack.relay().args(&["--delivery", "at-least-once"]).spawn();
    stack.db.run("SELECT outbox.emit('Order', 1, 'Placed', '{}')").await;
    assert_eq!(stack.delivered().await[0].topic, "outbox.event.Order");
}
