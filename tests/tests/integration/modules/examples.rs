use outbox_tests::Stack;
use serde_json::json;

#[tokio::test]
async fn the_examples_work_together_in_one_chain() {
    let stack = Stack::start().await;
    let by_region = json!({"field": "region", "topics": {"eu": stack.topic("eu")}});
    for (example, config) in [
        ("route_and_enrich", json!({})),
        ("enrich", json!({})),
        ("redact", json!({"fields": ["email"]})),
        ("route_by_content", by_region),
        ("route_by_type", json!({})),
        ("cloudevents", json!({"source": "/shop"})),
    ] {
        stack.upload_module(example, example).await;
        stack.db.run(&format!("SELECT outbox.enable_module('{example}', config => '{config}')")).await;
    }
    stack
        .db
        .run(
            r#"CREATE TABLE customers AS SELECT 7 AS id, 'gold' AS tier, 'a@example.com' AS email;
               SELECT outbox.create_lookup('customer', 'SELECT tier, email FROM customers WHERE id = $1');
               SELECT outbox.emit('Order', 42, 'Placed',
                                  '{"total": 12345678901234567890.10, "region": "eu", "customer_id": 7, "a": []}');
               SELECT outbox.emit_tombstone('Order', 43, 'Deleted')"#,
        )
        .await;
    let _relay = stack.relay().spawn();

    let [deleted, placed] = stack.delivered().await.try_into().unwrap();
    assert_eq!((deleted.topic, deleted.value), (stack.topic("Order.Deleted"), None));
    assert_eq!(placed.topic, stack.topic("eu.Placed"));
    let expected = concat!(
        r#"{"total":12345678901234567890.10,"region":"eu","customer_id":7,"a":[],"order_id":"42","priority":"high","#,
        r#""customer":{"tier":"gold","email":"[redacted]"}}"#
    );
    assert_eq!(placed.text(), expected);
    assert_eq!((placed.header("ce_id"), placed.header("ce_time")), (Some(placed.id()), placed.header("createdAt")));
}
