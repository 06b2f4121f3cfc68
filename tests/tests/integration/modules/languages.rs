//! Modules in JavaScript and Python.

use outbox_tests::{PATIENCE, eventually_within};
use serde_json::json;

use super::{assert_contains, assert_failed, emit, reports, sample, stack_with};

async fn the_example_routes_rejects_and_reports_its_exception(language: &str, exception: &str) {
    let stack = stack_with(language, r#", config => '{"over": 100}'"#).await;
    for (aggregate, total) in [("small", 100), ("large", 101), ("negative", -1)] {
        emit(&stack, aggregate, "Placed", json!({"total": total})).await;
    }
    stack.db.run("SELECT outbox.emit_bytes('Order', 'binary', 'Placed', 'not JSON')").await;
    let relay = stack.relay().spawn();

    let compiled = async || relay.log().contains("order large is large");
    eventually_within(5 * PATIENCE, "the interpreter is compiled and the module logs", compiled).await;
    let [small, large] = stack.delivered().await.try_into().unwrap();
    assert_eq!((small.key(), &small.topic), ("small", &stack.topic("Order")));
    assert_eq!((large.text(), &large.topic), (r#"{"total": 101}"#, &stack.topic("Order.large")));
    assert_eq!(large.header("language"), Some(language));
    let errors: Vec<String> = stack.db.column("SELECT error FROM outbox.dead_letters ORDER BY aggregate_id").await;
    assert_contains(&errors[0], exception);
    assert_contains(&errors[1], "rejected: the total is negative");
}

#[tokio::test]
#[ignore = "run by make test-languages"]
async fn javascript() {
    the_example_routes_rejects_and_reports_its_exception("javascript", "SyntaxError").await;
}

#[tokio::test]
#[ignore = "run by make test-languages"]
async fn python() {
    the_example_routes_rejects_and_reports_its_exception("python", "JSONDecodeError").await;
}

#[tokio::test]
#[ignore = "run by make test-languages"]
async fn wasi_has_nothing_behind_it() {
    let samples = ["Environment", "Files", "Socket", "Sleep"].map(|event_type| sample(event_type, json!({})));
    let [environment, files, socket, sleep] = reports("curious", samples, &[]).await;
    assert_eq!(environment["log"], json!(["info: environment: {}"]));
    assert_failed(&files, "FileNotFoundError");
    assert_failed(&socket, "PermissionError");
    assert_failed(&sleep, "cannot sleep");
}
