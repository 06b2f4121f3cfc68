//! WebAssembly modules. Most tests use `puppet`, in guest-sdk/fixtures, which does what an event's type says.

mod chain;
mod commands;
mod examples;
mod languages;
mod limits;
mod lookups;

use std::fs;

use outbox_tests::{Finished, Stack, environment, outbox, run, scratch_dir};
use serde_json::{Value, json};

/// A stack whose chain is one example, with further arguments for `enable_module`.
async fn stack_with(example: &str, arguments: &str) -> Stack {
    let stack = Stack::start().await;
    stack.upload_module(example, example).await;
    stack.db.run(&format!("SELECT outbox.enable_module('{example}'{arguments})")).await;
    stack
}

async fn emit(stack: &Stack, aggregate_id: &str, event_type: &str, payload: Value) -> String {
    let session = stack.db.connect().await;
    let sql = "SELECT outbox.emit('Order', $1::text, $2, $3::jsonb)";
    session.query_one(sql, &[&aggregate_id, &event_type, &payload]).await.unwrap().get(0)
}

async fn wait_for_problem(stack: &Stack, text: &str) {
    stack.db.wait_for(&format!("SELECT problem LIKE '%{text}%' FROM outbox.status")).await;
}

#[track_caller]
fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in: {text}");
}

fn sample(event_type: &str, payload: Value) -> Value {
    json!({"aggregate_type": "Order", "aggregate_id": 42, "event_type": event_type, "payload": payload})
}

/// `outbox module test` on a built module.
async fn module_test(module: &str, arguments: &[&str]) -> Finished {
    let mut command = outbox(&["module", "test"]);
    command.arg(environment::module(module)).args(arguments);
    run(command).await
}

/// What `outbox module test --json` reports for each sample.
async fn reports<const N: usize>(module: &str, samples: [Value; N], arguments: &[&str]) -> [Value; N] {
    let dir = scratch_dir();
    let file = dir.path().join("events.json");
    fs::write(&file, Value::from(samples.to_vec()).to_string()).unwrap();
    let finished = module_test(module, &[&["--json", "--events", file.to_str().unwrap()], arguments].concat()).await;
    let reports: Vec<Value> = finished.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let all_passed = reports.iter().all(|report| report["error"].is_null());
    assert!(reports.len() == N && finished.status.success() == all_passed, "{finished:?}");
    reports.try_into().unwrap()
}

#[track_caller]
fn assert_failed(report: &Value, cause: &str) {
    assert_contains(report["error"].as_str().unwrap_or_else(|| panic!("it did not fail: {report:.500}")), cause);
}
