//! Topics, keys and headers, chosen by the relay's options.

use outbox_tests::{Stack, run};

#[tokio::test]
async fn options_shape_the_records_also_behind_a_module() {
    let stack = Stack::start().await;
    stack.upload_module("redact", "redact").await;
    stack.db.run(r#"SELECT outbox.enable_module('redact', aggregate_types => '{Customer}', config => '{"fields": ["pin"]}')"#).await;
    let exception = format!("Customer={}", stack.topic("people"));
    let options =
        ["--key", "{id}", "--add-header", "aggregateId", "--rename-header", "id=eventId", "--omit-header", "createdAt"];
    let relay = stack.relay().topic(&stack.topic("{aggregate_type:lower}.{event_type}")).args(&options);
    let relay = relay.args(&["--topic-for", &exception]).spawn();
    stack.db.run(r#"SELECT outbox.emit('Order', 42, 'Placed', '{}', id => 'e1'), outbox.emit('Customer', 7, 'Joined', '{"pin": 1234}', id => 'e2')"#).await;

    let records = stack.delivered().await;
    let seen: Vec<_> =
        records.iter().map(|record| (record.topic.clone(), record.key(), record.header("aggregateId"))).collect();
    assert_eq!(seen, [(stack.topic("order.Placed"), "e1", Some("42")), (stack.topic("people"), "e2", Some("7"))]);
    for record in &records {
        assert_eq!(
            record.headers.iter().map(|(name, _)| name).collect::<Vec<_>>(),
            ["eventId", "eventType", "aggregateId"]
        );
    }
    assert!(!records[1].text().contains("1234"));

    stack.db.run("SELECT outbox.emit('Customer', 7, 'Left', '{}')").await;
    stack.drained().await;
    assert!(!relay.log().contains("share the topic"));
    stack.db.run("SELECT outbox.emit('ORDER', n, 'Placed', '{}') FROM generate_series(1, 3) n").await;
    stack.drained().await;
    assert_eq!(relay.log().matches(r#""Order"/"Placed" and "ORDER"/"Placed""#).count(), 1, "{}", relay.log());

    let contradiction = run(stack.relay().args(&["--rename-header", "id=eventType"]).command()).await.failure();
    assert!(contradiction.contains("two headers would have the name eventType"), "{contradiction}");
}
